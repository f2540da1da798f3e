"""Shields `fit`'s own work from JAX's debugging settings, which are meant for the user's code."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

Argument = TypeVar("Argument")

_NEEDED = {
    jax.disable_jit: ("jax_disable_jit", False),
    jax.transfer_guard_host_to_device: ("jax_transfer_guard_host_to_device", "allow"),
    jax.transfer_guard_device_to_device: ("jax_transfer_guard_device_to_device", "allow"),
    jax.transfer_guard_device_to_host: ("jax_transfer_guard_device_to_host", "allow"),
}


@contextlib.contextmanager
def _applied(values: list[object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for setting, value in zip(_NEEDED, values, strict=True):
            stack.enter_context(setting(value))  # type: ignore[operator]
        yield


def own() -> contextlib.AbstractContextManager[None]:
    """Lets `fit` compile its step and move batches, whatever is in force around it."""
    return _applied([value for _, value in _NEEDED.values()])


def as_now(function: Callable[[Argument], object]) -> Callable[[Argument], None]:
    """A function that will run under the settings that are in force now."""
    values = [getattr(jax.config, name) for name, _ in _NEEDED.values()]

    def call(argument: Argument) -> None:
        with _applied(values):
            function(argument)

    return call
