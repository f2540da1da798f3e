"""Buffered linear Toeplitz (BLT) noise (McMahan et al., arXiv:2408.08868).

The strategy C has the first column c₀ = 1, cₜ = Σⱼ ωⱼ θⱼ^(t−1), and the noise C⁻¹z needs one
buffer for each j. A strategy is written as its decays θ, and then its weights ω.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from jdp import _checks
from jdp._privacy.mechanisms import toeplitz
from jdp._privacy.mechanisms.mechanism import Noise
from jdp._types import Array

Strategy = tuple[float, ...]

_SAMPLES = 2**17  # What a search takes the accountant to draw. Its few samples foretell no more.
_GAIN = 2e-3  # A move must gain this much, so that rounding does not steer the search.
_MOST_TRIALS = 120


def checked(strategy: object) -> Strategy:
    """These conditions keep c from rising or going below zero, so C⁻¹ has no growing mode."""
    given = strategy if isinstance(strategy, Iterable) else [strategy]
    found = tuple(_checks.number("strategy", x, allow_zero=True) for x in given)
    if not found or len(found) % 2 or max(found) > 1 or sum(found[len(found) // 2 :]) > 1:
        raise ValueError(
            "strategy must hold some decays in [0, 1], and then as many weights that add up to at "
            f"most 1, but it is {strategy!r}. Leave it out to have one optimised."
        )
    return found


class Buffers(Noise):
    """It is scaled so that a record, in all its turns together, shifts z by at most 1."""

    def __init__(self, strategy: Sequence[float], steps: int, bins: int):
        # The analysis is of the very numbers that a step multiplies by.
        self._decays, self._weights = np.array(strategy, np.float32).astype(float).reshape(2, -1)
        self.copies, self._steps, self._bins = len(self._decays), steps, bins
        self.sensitivity = float(np.linalg.norm(self._response(steps)))

    def _response(self, steps: int) -> np.ndarray:
        """The sum of C's columns 0, b, 2b... Any other bin's is the same, later and so shorter."""
        period = min(self._bins, steps)
        length = -(-steps // period) * period
        column = np.append(1, self._weights @ self._decays[:, None] ** np.arange(length - 1))
        return column.reshape(-1, period).cumsum(0).ravel()[:steps]

    def shifts(self, steps: int) -> np.ndarray:
        return self._response(steps) / self.sensitivity

    def error(self) -> float:
        """The variance of the running sum of the noise, averaged over the steps."""
        below = np.poly(self._decays)
        terms = (
            w * np.atleast_1d(np.poly(np.delete(self._decays, j)))
            for j, w in enumerate(self._weights)
        )
        above = below + np.append(0, sum(terms))
        return self.sensitivity**2 * toeplitz.error(above, self._steps, below)

    def strategy(self) -> np.ndarray:
        return np.append(self._decays, self._weights)

    def shape(self, white: Array, past: Array, strategy: Array, step: Array) -> tuple[Array, Array]:
        """The plan's fingerprint fixes the strategy, so the state's copy is not read."""
        row = self.sensitivity * white - sum(
            w * past[j] for j, w in enumerate(self._weights.tolist())
        )
        decays = jnp.asarray(self._decays, past.dtype).reshape(-1, *(1,) * row.ndim)
        return row, decays * past + row[None]


def _strategy(point: Sequence[float]) -> Strategy:
    """From the log₂ of each 1 − θ, and then of each ω / √(1 − θ), which vary more freely."""
    rates, sizes = 2.0 ** np.reshape(point, (2, -1))
    rates = np.minimum(rates, 1)
    weights = sizes * np.sqrt(rates)
    weights /= max(weights.sum() / 0.99, 1)
    return tuple(
        [round(1 - float(f"{x:.3g}"), 12) for x in rates] + [float(f"{x:.3g}") for x in weights]
    )


@functools.lru_cache(maxsize=64)
def optimised(steps: int, bins: int, copies: int, sigma: float, delta: float) -> Strategy:
    """The strategy with about the least error, for the ε that a multiplier near `sigma` gives.

    A strategy whose ε is 1% higher needs nearly 1% more noise to make up for it. The search moves
    along a lattice, first without amplification, which is quick, and then with it.
    """
    from jdp._privacy.accounting import bins as accounting

    def cost(point: tuple[float, ...], is_amplified: bool) -> float:
        noise = Buffers(_strategy(point), steps, bins)
        epsilon = (
            accounting.estimate(noise.shifts(steps) / sigma, bins, _SAMPLES, delta)
            if is_amplified
            else 1
        )
        return math.log(noise.error()) / 2 + math.log(epsilon + 1e-9) / (1 + 0.1 / sigma)

    def descend(
        point: tuple[float, ...], strides: Sequence[float], is_amplified: bool
    ) -> tuple[float, ...]:
        costs = {point: cost(point, is_amplified)}
        for stride in strides:
            before = None
            while point != before:
                before = point
                for axis, move in itertools.product(range(len(point)), (stride, -stride)):
                    trial = (*point[:axis], point[axis] + move, *point[axis + 1 :])
                    if trial not in costs and not (is_amplified and len(costs) > _MOST_TRIALS):
                        costs[trial] = cost(trial, is_amplified)
                    if costs.get(trial, math.inf) < costs[point] - _GAIN:
                        point = trial
        return point

    slow = float(1 - min(bins, steps).bit_length())
    start = descend((slow, 0.0) if copies == 1 else (slow, slow // 3, 0.0, -1.0), (1, 0.5), False)
    return _strategy(
        descend(start, (1, 0.5, 0.25), True) if sigma < math.inf and bins > 1 else start
    )
