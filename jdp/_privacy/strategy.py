"""Banded Toeplitz strategies for correlated noise, and what they cost in privacy.

A strategy is the lower-triangular matrix C with `coefficients[k]` on its k-th diagonal, and the
noise that is added to the gradients is C⁻¹z. If an example takes part at most once in any `bands`
consecutive steps, its columns of C do not overlap, and with unit norm each is one Gaussian release
(Choquette-Choo et al., arXiv:2306.08153; McKenna, arXiv:2405.15913).
"""

import functools
import math

import numpy as np

from jdp import _checks
from jdp._privacy import accountant

MOST_BANDS = 1024


def coefficients(steps: int, bands: int) -> np.ndarray:
    """The `bands` coefficients, of unit L2 norm, with the least `error` over `steps` steps.

    They are non-negative and never rise, so by the Eneström–Kakeya theorem the recursion that
    applies C⁻¹ has no growing mode. The array is shared, and read-only.
    """
    return _coefficients(_checks.integer("steps", steps), _checked_bands(bands))


def error(coefficients: np.ndarray, steps: int) -> float:
    """The variance of the running sum of C⁻¹z, averaged over `steps` steps, for unit normal z."""
    steps = _checks.integer("steps", steps)
    values = np.asarray(coefficients, np.float64)
    if values.ndim != 1 or not values.size or values[0] == 0 or not np.isfinite(values).all():
        raise ValueError(
            f"coefficients must be a finite vector whose first entry isn't 0, but it is {values}."
        )
    return float(np.sum(_weights(steps, steps) * _solve(values, np.ones(steps)) ** 2))


def event(
    *, dataset_size: int, batch_size: int, noise_multiplier: float, steps: int, bands: int
) -> accountant.Event:
    """What `steps` steps cost, when step t Poisson-samples only the examples of group t mod b."""
    dataset_size = _checks.integer("dataset_size", dataset_size)
    batch_size = _checks.integer("batch_size", batch_size)
    bands = _checked_bands(bands)
    if bands * batch_size > dataset_size:
        raise ValueError(
            f"bands × batch_size must be at most dataset_size={dataset_size}, but bands={bands} "
            f"and batch_size={batch_size}. Lower one of them."
        )
    return accountant.Event(
        bands * batch_size / dataset_size,
        _checks.number("noise_multiplier", noise_multiplier, allow_zero=True),
        -(-_checks.integer("steps", steps, minimum=0) // bands),
    )


def best_bands(
    *, dataset_size: int, batch_size: int, steps: int, epsilon: float, delta: float, most: int
) -> int:
    """The number of bands, up to `most`, with the least σ² × `error` at the given ε and δ.

    It tries powers of two, and then narrows down around the best count so far. The cost is nearly
    flat there, so a count further off may be a little better.
    """
    steps = _checks.integer("steps", steps)
    event_for = functools.partial(
        event, dataset_size=dataset_size, batch_size=batch_size, noise_multiplier=1, steps=steps
    )
    event_for(bands=1)  # Checks the sizes.
    top = min(_checks.integer("most", most), int(dataset_size // batch_size), steps, MOST_BANDS)

    def cost(bands: int) -> float:
        rate, _, rounds = event_for(bands=bands)
        sigma = accountant.calibrate(sampling_rate=rate, steps=rounds, epsilon=epsilon, delta=delta)
        return sigma**2 * error(coefficients(steps, bands), steps)

    costs: dict[int, float] = {}
    for bands in sorted({min(2**k, top) for k in range(top.bit_length() + 1)}):
        costs[bands] = cost(bands)
        if costs[bands] > 1.5 * min(costs.values()):
            break
    while True:
        best = min(costs, key=costs.__getitem__)
        below = max((bands for bands in costs if bands < best), default=best)
        above = min((bands for bands in costs if bands > best), default=best)
        nearby = {(below + best) // 2, (best + above + 1) // 2}
        # The cost is jagged: it drops wherever one more band saves a round.
        rounds = math.ceil(steps / best)
        for change in range(-3, 4):
            nearby.add(max(best + change, 1))
            nearby.add(math.ceil(steps / max(rounds + change, 1)))
        untried = sorted(bands for bands in nearby if bands <= top and bands not in costs)
        if not untried:
            return best
        costs.update((bands, cost(bands)) for bands in untried)


def _checked_bands(bands: int) -> int:
    bands = _checks.integer("bands", bands)
    if bands > MOST_BANDS:
        raise ValueError(f"bands must be at most {MOST_BANDS}, but it is {bands}.")
    return bands


def _solve(values: np.ndarray, right: np.ndarray) -> np.ndarray:
    """C⁻¹ times `right`."""
    from scipy import signal  # Slow to import, and most runs have one band.

    return signal.lfilter([1.0], values, right)


def _weights(steps: int, horizon: int) -> np.ndarray:
    """The share of the steps in which each diagonal of a Toeplitz matrix has an entry."""
    return 1 - np.arange(horizon) / steps


def _objective(values: np.ndarray, steps: int, horizon: int) -> tuple[float, np.ndarray]:
    """The log of the error once `values` is normalised, and its gradient.

    The running sum's response to one draw settles at 1 / sum(values), and is taken to have done so
    after `horizon` steps.
    """
    from scipy import signal

    with np.errstate(all="ignore"):
        response = _solve(values, np.ones(horizon))
        weighted = _weights(steps, horizon) * response
        settled = (steps - horizon) * (steps - horizon + 1) / (2 * steps) / values.sum() ** 2
        total = np.sum(weighted * response) + settled
    if not total < 1e100:  # An unstable trial point, from which the line search backs off.
        return math.log(1e100), np.zeros_like(values)
    adjoint = np.pad(_solve(values, weighted[::-1])[::-1], (0, len(values) - 1))
    slope = -2 * (signal.correlate(adjoint, response, "valid") + settled / values.sum())
    square = np.sum(values**2)
    return math.log(total * square), slope / total + 2 * values / square


@functools.lru_cache(maxsize=256)
def _coefficients(steps: int, bands: int) -> np.ndarray:
    used = min(bands, steps)
    # The search starts from the square root of the running-sum matrix, cut to the band.
    values = np.cumprod(np.append(1.0, 1 - 0.5 / np.arange(1, used)))
    if used > 1:
        from scipy import optimize

        horizon = min(steps, 8 * math.isqrt(steps * used))
        values = optimize.minimize(
            _objective,
            values,
            args=(steps, horizon),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": 200, "ftol": 1e-11, "gtol": 1e-8},
        ).x
    values = np.pad(np.minimum.accumulate(np.maximum(values, 0)), (0, bands - used))
    values /= np.linalg.norm(values)
    values.flags.writeable = False
    return values
