"""Poisson sampling, and the few shapes that its batches are padded to."""

import math
from typing import Any

import numpy as np

from jdp._privacy.streams import Stream, derive, threefry


def sample(
    key: np.ndarray, step: int, nonce: Any, records: int, rate: float, bands: int
) -> np.ndarray:
    """The sorted positions of one step's records, in time proportional to their number.

    A binomial count and then a uniform subset of that size is the same as a coin for each record.
    With b bands, only the records of group `step mod b` are kept.
    A record's group depends on the secret alone, so it survives a resume.
    """
    generator = np.random.Generator(np.random.PCG64DXSM(derive(key, Stream.SAMPLING, step, nonce)))
    count = generator.binomial(records, rate)
    ids = np.sort(generator.choice(records, count, replace=False, shuffle=False))
    return ids if bands == 1 else ids[groups(key, ids, bands) == step % bands]


def groups(key: np.ndarray, ids: np.ndarray, bands: int) -> np.ndarray:
    """Each record's group, uniform and independent of the others'."""
    low, high = ids.astype("<u8").view("<u4").reshape(-1, 2).T
    zeros = np.zeros_like(low)
    first, second, *_ = threefry(derive(key, Stream.GROUPS), (low, high, zeros, zeros))
    return (first.astype(np.uint64) << np.uint64(32) | second) % np.uint64(bands)


def padded_size(count: int, dataset_size: int, batch_size: float, multiple: int) -> int:
    """The number of rows for a batch of `count` records.

    Each shape costs a compilation. The sizes lie 1, 4.5, 9, 18... standard deviations above the
    mean, so about 85% of batches take the first and all but a few in 100,000 the second.
    """
    spread, deviations = math.sqrt(batch_size * (1 - batch_size / dataset_size)), 1.0
    while True:
        rows = min(batch_size + deviations * spread, dataset_size)
        rows = multiple * math.ceil(rows / multiple)
        if count <= rows:
            return rows
        deviations = max(4.5, 2 * deviations)
