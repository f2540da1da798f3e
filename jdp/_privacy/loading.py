"""Turns sampled positions into padded batches, on the host or across devices."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from jdp._factored.batch import Batch, Origin
from jdp._privacy.sources import Source


class Batches(Iterator[Batch]):
    """The batches of the steps that remain. Its length is their number."""

    def __init__(self, load: Callable[[int], Batch], first: int, last: int):
        self._load, self._next, self._last = load, first, last

    def __len__(self) -> int:
        return self._last - self._next

    def __next__(self) -> Batch:
        if self._next >= self._last:
            raise StopIteration
        batch = self._load(self._next)
        self._next += 1
        return batch


def row_multiple(sharding: NamedSharding | None, multiple_of: int | None) -> int:
    """What the number of rows must be a multiple of, to divide evenly over the devices."""
    if sharding is None:
        return multiple_of or math.lcm(8, jax.device_count())
    if not isinstance(sharding, NamedSharding) or any(sharding.spec[1:]):
        raise ValueError(
            "sharding must be a NamedSharding that splits only the example axis, such as "
            f"NamedSharding(mesh, PartitionSpec('data')), but it is {sharding!r}."
        )
    shards = math.prod(sharding.mesh.shape[a] for a in jax.tree.leaves(tuple(sharding.spec[:1])))
    return math.lcm(multiple_of or 8, shards)


def check_agreement(description: str, words: np.ndarray) -> None:
    """Refuses to go on unless every process has the same plan, secret and step."""
    if jax.process_count() == 1:
        return
    everyone = np.asarray(multihost_utils.process_allgather(words))
    if others := np.flatnonzero((everyone != words).any(axis=1)).tolist():
        raise ValueError(
            f"Processes {others} have a different plan, secret, step or length of data from "
            f"process {jax.process_index()}, which has {description}. Give them all the same."
        )


def _read(source: Source, ids: np.ndarray, rows: int) -> Any:
    """The records, then rows of zeros."""

    def pad(leaf: np.ndarray) -> np.ndarray:
        padded = np.zeros((rows, *leaf.shape[1:]), jax.dtypes.canonicalize_dtype(leaf.dtype))
        padded[: len(leaf)] = leaf
        return padded

    return jax.tree.map(pad, source.take(ids))


def load(source: Source, ids: np.ndarray, origin: Origin, sharding: NamedSharding | None) -> Batch:
    """A batch of NumPy arrays, or of arrays over devices of which this process reads its share."""
    rows = len(origin.ids)
    marks = (np.arange(rows) < len(ids), origin)
    if sharding is None:
        return Batch(_read(source, ids, rows), *marks)

    sharding = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:1]))
    indices: Any = sharding.addressable_devices_indices_map((rows,)).values()
    shares = {}
    for low, high, _ in sorted({index.indices(rows) for (index,) in indices}):
        share = jax.tree.map(lambda x, part=slice(low, high): x[part], marks)
        shares[low] = Batch(_read(source, ids[low:high], high - low), *share)

    def place(*leaves: np.ndarray) -> jax.Array:
        by_start = dict(zip(shares, leaves, strict=True))
        shape = (rows, *leaves[0].shape[1:])

        def part_at(index: Any) -> np.ndarray:
            return by_start[index[0].start or 0]

        return jax.make_array_from_callback(shape, sharding, part_at)

    return jax.tree.map(place, *shares.values())
