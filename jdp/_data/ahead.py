"""Reads the next batches while this one trains, with threads for a slow `__getitem__`."""

import contextvars
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from jdp._data import sources
from jdp._data.sources import Source
from jdp._factored.batch import Batch
from jdp._types import Examples

_DEPTH = 2  # Batches that are read before they are due.
_THREADS = 16
_MOST_ROWS = 8  # That a thread reads at a time. Closing waits for no more.
_ROUNDS = 4  # Readings of each probed row, at once, by which a dataset shows that it bears threads.
_SLOW_SECONDS = 5e-5  # For a row that is quicker than this, a thread costs more than it saves.


def _like_here(function: Callable[..., Examples]) -> Callable[..., Examples]:
    """A function for other threads, with this one's settings, which decide the batches' dtypes."""
    context, is_wide = contextvars.copy_context(), jax.config.values["jax_enable_x64"]

    def call(*args: object) -> Examples:
        with jax.enable_x64(is_wide), jax.transfer_guard("allow"):
            return context.copy().run(function, *args)

    return call


def threads_for(source: Source) -> int:
    """How many threads a steady source gains from: none, if they change or break its records."""
    if not source.is_lazy:
        return 1
    source = source.records
    rows = np.split(positions := source.probe()[0], len(positions))
    start, busy = time.perf_counter(), time.thread_time()
    expected = [sources.hashed(source.take(row)) for row in rows]
    alone, busy = time.perf_counter() - start, time.thread_time() - busy
    start = time.perf_counter()
    try:
        with ThreadPoolExecutor(_THREADS, "jdp-probe") as pool:
            found = list(map(sources.hashed, pool.map(_like_here(source.take), rows * _ROUNDS)))
    except Exception:  # Whatever the user's code raises, as SQLite does in another thread.
        return 0
    if found != expected * _ROUNDS:
        return 0
    gains = busy < alone / 2 or time.perf_counter() - start < alone * _ROUNDS / 1.5
    return _THREADS if gains and alone > _SLOW_SECONDS * len(rows) else 1


class _Threaded(Source):
    """Reads parts of a batch at once. An error is that of the first bad record, as without."""

    def __init__(self, source: Source, threads: int):
        self._source, self._threads = source, threads
        self.pool = ThreadPoolExecutor(threads, "jdp-reader")

    def __len__(self) -> int:
        return len(self._source)

    def take(self, positions: np.ndarray) -> Examples:
        count = min(max(self._threads, -(-len(positions) // _MOST_ROWS)), max(len(positions), 1))
        parts = self.pool.map(_like_here(self._source.take), np.array_split(positions, count))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


class Ahead:
    """Gives each step's batch, and meanwhile reads those of the next steps before `end`.

    Nothing shows of a batch before it is asked for, not even an error in reading it.
    """

    def __init__(
        self, load: Callable[[Source, int], Batch], source: Source, end: int, threads: int
    ):
        self._pools = [ThreadPoolExecutor(1, "jdp-ahead")] if threads else []
        if threads > 1:
            source = _Threaded(source, threads)
            self._pools.append(source.pool)
        self._load, self._end = functools.partial(load, source), end
        self._started: dict[int, Future[Batch]] = {}

    def __call__(self, step: int) -> Batch:
        if not self._pools:
            return self._load(step)
        for due in range(step, min(step + _DEPTH + 1, self._end)):
            if due not in self._started:
                self._started[due] = self._pools[0].submit(_like_here(self._load), due)
        return self._started.pop(step).result()

    def close(self, wait: bool = True) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        for pool in self._pools * wait:
            pool.shutdown()
        self._started.clear()
