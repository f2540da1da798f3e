"""Reads the next batches while this one trains, with threads for a slow `__getitem__`."""

import contextvars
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
_THREADS = 32
_MOST_ROWS = 8  # That a thread reads at a time. Closing waits for no more.
_ROUNDS = 8  # Readings of each probed row, at once, by which a dataset shows that it bears threads.
_SLOW_SECONDS = 5e-5  # For a row that is quicker than this, a thread costs more than it saves.


def _like_here(function: Callable[..., Examples]) -> Callable[..., Examples]:
    """A function for other threads, with this one's settings, which decide the batches' dtypes."""
    context, is_wide = contextvars.copy_context(), jax.config.values["jax_enable_x64"]

    def call(*args: object) -> Examples:
        with jax.enable_x64(is_wide), jax.transfer_guard("allow"):
            return context.copy().run(function, *args)

    return call


def is_worth_threads(source: Source) -> bool:
    """Whether a steady source is slow, and comes through a short trial of threads unchanged."""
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
        return False
    gains = busy < alone / 2 or time.perf_counter() - start < alone * _ROUNDS / 1.5
    return found == expected * _ROUNDS and gains and alone > _SLOW_SECONDS * len(rows)


class _Race(Exception):
    """Two readings of one record differed."""


class _Threaded(Source):
    """Reads parts of a batch at once. An error is that of the first bad record, as without.

    No trial can prove a dataset thread-safe, and a race would put one record in another's row. So
    unless the user vouches for it, each row is read twice, beside other rows each time.
    """

    def __init__(self, source: Source, threads: int | None):
        self._source, self._threads, self._is_trusted = source, threads or _THREADS, bool(threads)
        self.pool = ThreadPoolExecutor(self._threads, "jdp-reader")

    def __len__(self) -> int:
        return len(self._source)

    def _read(self, positions: np.ndarray) -> Examples:
        count = min(max(self._threads, -(-len(positions) // _MOST_ROWS)), max(len(positions), 1))
        parts = self.pool.map(_like_here(self._source.take), np.array_split(positions, count))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def take(self, positions: np.ndarray) -> Examples:
        rows = self._read(positions)
        if not self._is_trusted:
            order = np.random.default_rng().permutation(len(positions))
            expected = jax.tree.map(lambda leaf: leaf[order], rows)
            if sources.hashed(self._read(positions[order])) != sources.hashed(expected):
                raise _Race
        return rows


class Ahead:
    """Gives each step's batch, and meanwhile reads those of the next steps before `end`.

    Nothing shows of a batch before it is asked for, not even an error in reading it. With `threads`
    of None, threads are on trial: after one race, everything is read when it is due.
    """

    def __init__(
        self, load: Callable[[Source, int], Batch], source: Source, end: int, threads: int | None
    ):
        self._load, self._source, self._shared, self._end = load, source, source, end
        self._pools = [] if threads == 0 else [ThreadPoolExecutor(1, "jdp-ahead")]
        if self._pools and source.is_lazy:
            self._shared = _Threaded(source, threads)
            self._pools.append(self._shared.pool)
        self._started: dict[int, Future[Batch]] = {}

    def __call__(self, step: int) -> Batch:
        if not self._pools:
            return self._load(self._source, step)
        for due in range(step, min(step + _DEPTH + 1, self._end)):
            if due not in self._started:
                self._started[due] = self._pools[0].submit(
                    _like_here(self._load), self._shared, due
                )
        try:
            return self._started.pop(step).result()
        except _Race:
            self.close()
        return self(step)

    def close(self, wait: bool = True) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        for pool in self._pools * wait:
            pool.shutdown()
        self._pools, self._started = [], {}
