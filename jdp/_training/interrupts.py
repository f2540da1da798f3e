"""Lets Ctrl-C and SIGTERM stop a run only where it can be saved."""

import contextlib
import itertools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import jax
from jax.experimental import multihost_utils

Handler = Callable[[int, FrameType | None], object]

# JAX's preemption service wants one count for the life of the process, over all calls of `fit`.
_SYNC_POINTS = itertools.count()
STATUS = 128 + signal.SIGTERM


class Terminated(SystemExit):
    """Unwinds a run that got SIGTERM, with the status that a shell gives to that signal."""


@contextlib.contextmanager
def _handled(number: int, handler: Handler) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def _handler(number: int) -> object:
    """What handles a signal, or None in a thread that cannot change that."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(number) if is_main else None


@contextlib.contextmanager
def _deferred(number: int) -> Iterator[None]:
    if not callable(handler := _handler(number)):
        yield
        return
    held: list[FrameType | None] = []

    def hold(_: int, frame: FrameType | None) -> None:
        if held and number == signal.SIGINT:
            handler(number, held.pop())
        else:
            held.append(frame)

    try:
        with _handled(number, hold):
            yield
    finally:
        if held:
            handler(number, held.pop())


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Delivers either signal when the block ends. A second Ctrl-C is delivered at once."""
    with _deferred(signal.SIGINT), _deferred(signal.SIGTERM):
        yield


@contextlib.contextmanager
def termination() -> Iterator[Callable[[], bool]]:
    """Lets a run be saved on SIGTERM. Yields what to ask after each step: whether to save now.

    In one process, SIGTERM raises `Terminated`, and is sent again once that has left the block. A
    handler of the user's own is still called, and decides whether the run goes on. With several
    processes, JAX's preemption service catches the signal and names a step for all of them.
    """
    if jax.process_count() > 1:
        is_on = jax.config.values["jax_enable_preemption_service"]
        yield lambda: is_on and multihost_utils.reached_preemption_sync_point(next(_SYNC_POINTS))
        return
    own, received = _handler(signal.SIGTERM), []
    if not (callable(own) or own == signal.SIG_DFL):
        yield lambda: False
        return

    def handle(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if callable(own):
            own(number, frame)
        elif len(received) == 1:
            raise Terminated(STATUS)

    def is_due() -> bool:
        if received and not callable(own):  # Someone swallowed the exception.
            raise Terminated(STATUS)
        return bool(received and received.pop())

    try:
        with _handled(signal.SIGTERM, handle):
            yield is_due
    except Terminated as stop:
        print("Stopped by SIGTERM.", *getattr(stop, "__notes__", ()), file=sys.stderr, flush=True)
        raise
    finally:
        if received and not callable(own):
            sys.stdout.flush()
            signal.raise_signal(signal.SIGTERM)
