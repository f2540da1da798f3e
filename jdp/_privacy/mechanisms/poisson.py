"""Poisson sampling, from all records or from groups of them in turn."""

import dataclasses
import math

import numpy as np

from jdp._privacy.mechanisms.mechanism import Sampler
from jdp._privacy.randomness.generator import Generator, Stream
from jdp._types import Words


@dataclasses.dataclass(frozen=True)
class Poisson(Sampler):
    """Each record of the group whose turn it is takes part by a coin of its own."""

    generator: Generator
    rate: float
    groups: int = 1

    def sample(self, key: Words, step: int, nonce: Words, records: int) -> np.ndarray:
        """A binomial count and then a uniform subset of that size is the same as the coins."""
        stream = self.generator.on_host(self.generator.derive(key, Stream.SAMPLING, step, nonce))
        count = stream.binomial(records, self.rate)
        ids = np.sort(stream.choice(records, count, replace=False, shuffle=False))
        return ids if self.groups == 1 else ids[self.group_of(key, ids) == step % self.groups]

    def group_of(self, key: Words, ids: np.ndarray) -> np.ndarray:
        """Uniform and independent. It depends on the secret alone, so it survives a resume."""
        low, high = ids.astype("<u8").view("<u4").reshape(-1, 2).T
        key, zeros = self.generator.derive(key, Stream.GROUPS), np.zeros_like(low)
        first, second, *_ = map(np.asarray, self.generator.block(key, (low, high, zeros, zeros)))
        return (first.astype(np.uint64) << np.uint64(32) | second) % np.uint64(self.groups)

    def rows(self, count: int, records: int, multiple: int) -> int:
        """Each shape costs a compilation. The sizes lie 1, 4.5, 9, 18... standard deviations above
        the mean, so about 85% of batches take the first and all but a few in 100,000 the second.
        """
        mean, deviations = round(records * self.rate / self.groups, 6), 1.0
        while True:
            rows = min(mean + deviations * math.sqrt(mean * (1 - mean / records)), records)
            if count <= (rows := multiple * math.ceil(rows / multiple)):
                return rows
            deviations = max(4.5, 2 * deviations)

    def __str__(self) -> str:
        turns = f" from {self.groups} random groups in turn" * (self.groups > 1)
        return f"Poisson at rate {self.rate:.4g}{turns}"
