"""Composes the privacy loss distributions (PLDs) of Poisson-subsampled Gaussian steps.

dp-accounting supplies each step's pair of output distributions. Its own composition has a rounding
error near `steps × 1e-16` in δ, of either sign, so the composition is done here, where every
approximation errs upwards:

- A step's losses are split between neighbouring grid points so that both distributions keep their
  mass, which dominates the true pair (Doroshenko et al., "Connect the Dots", arXiv:2207.04380).
- Steps are convolved by FFT after weighting loss l by exp(tilt × l). That moves the tail which
  decides δ to the middle, where rounding is relatively small, and is undone afterwards.
- What the grid leaves out, and an allowance for the FFT's rounding, are added to δ.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from dp_accounting.pld import privacy_loss_mechanism as mechanisms
from scipy import fft, optimize, special

from jdp._privacy.accounting.events import Gaussian

Events = Sequence[Gaussian]
Curve = Callable[[float], float]

_STEP_POINTS = 2**16
_TOTAL_POINTS = 2**19
_FINEST_SPACING = 1e-10
_OUTSIDE_WINDOW = 1e-18  # Tilted mass on each side of the FFT's window.
_CUT_SHARE = 1e-4  # The share of δ that is spent on cutting off each step's tail.
_ROUNDING = 2 * float(np.finfo(np.float64).eps)


class _Step(NamedTuple):
    first: int  # The grid index of `losses[0]`.
    losses: np.ndarray
    log_masses: np.ndarray
    infinite: float  # The mass of losses beyond the grid.
    repeats: int


def epsilon(events: Events, delta: float) -> float:
    """An upper bound on ε at `delta`, for adding or removing one example."""
    result = 0.0
    for remove in (True, False):
        curve, high = _curve(events, remove, delta, tilted=True)
        if curve(result) <= delta:
            continue
        if not curve(high) <= delta:
            return math.inf
        low = result
        while high - low > 1e-7 * high + 1e-15:
            middle = (low + high) / 2
            low, high = (low, middle) if curve(middle) <= delta else (middle, high)
        result = high
    return result


def total_variation(events: Events) -> float:
    """An upper bound on δ at ε = 0, which is the same for adding and for removing."""
    return _curve(events, True, 1e-8, tilted=False)[0](0.0)


def _loss(q: float, sigma: float, x: np.ndarray) -> np.ndarray:
    """The log of the likelihood ratio of (1 − q) N(0, σ²) + q N(1, σ²) to N(0, σ²), at `x`."""
    return np.logaddexp(math.log1p(-q) if q < 1 else -np.inf, math.log(q) + (x - 0.5) / sigma**2)


def _position(q: float, sigma: float, loss: np.ndarray) -> np.ndarray:
    """The inverse of `_loss`, and −∞ below its range."""
    if q == 1:
        return 0.5 + sigma**2 * loss
    with np.errstate(all="ignore"):
        small = np.log1p(np.maximum(np.expm1(loss) / q, -1))
        large = loss - math.log(q) + np.log1p((q - 1) * np.exp(-loss))
    return 0.5 + sigma**2 * np.where(loss < 1, small, large)


def _span(q: float, sigma: float, remove: bool, cut: float) -> tuple[float, float]:
    """The range of one step's loss, but for a mass of about `cut` on each side."""
    reach = -sigma * special.ndtri(cut)
    if remove:
        top = max(reach, 1 - sigma * special.ndtri(min(cut / q, 0.5)))
        low, high = _loss(q, sigma, np.array([-reach, top]))
    else:
        low, high = -_loss(q, sigma, np.array([reach, -reach]))
    return float(low), float(high)


def _variance(q: float, sigma: float) -> float:
    """Roughly the variance of one step's loss. It only sets the grid."""
    z = np.linspace(-8, 8, 161)
    weights = np.outer([1 - q, q], special.softmax(-(z**2) / 2))
    losses = _loss(q, sigma, np.stack([sigma * z, 1 + sigma * z]))
    return float(np.sum(weights * (losses - np.sum(weights * losses)) ** 2))


def _step(event: Gaussian, remove: bool, cut: float, spacing: float) -> _Step:
    q, sigma, repeats = event
    low, high = _span(q, sigma, remove, cut)
    first = math.floor(low / spacing)
    losses = np.arange(first, math.ceil(high / spacing) + 2) * spacing
    adjacency = mechanisms.AdjacencyType.REMOVE if remove else mechanisms.AdjacencyType.ADD
    pair = mechanisms.GaussianPrivacyLoss(sigma, sampling_prob=q, adjacency_type=adjacency)
    # dp-accounting orients the pair so that the loss falls as x rises.
    x = -_position(q, sigma, losses) if remove else _position(q, sigma, -losses)
    with np.errstate(all="ignore"):
        above = np.minimum.accumulate(np.asarray(pair.mu_upper_cdf(x)))
        log_other = np.asarray(pair.mu_lower_log_cdf(x))
        other = np.exp(losses[:-1] + log_other[:-1]) - np.exp(losses[:-1] + log_other[1:])
    between = above[:-1] - above[1:]
    raised = (between - other + _ROUNDING * above[:-1]) / -math.expm1(-spacing)
    raised = np.clip(raised, 0, between)
    masses = np.append(between - raised, 0) + np.append(max(1 - above[0], 0), raised)
    with np.errstate(divide="ignore"):
        return _Step(first, losses, np.log(masses), float(above[-1]), repeats)


def _log_moment(step: _Step, tilt: float) -> float:
    exponents = step.log_masses + tilt * step.losses
    peak = exponents.max()
    return float(peak + np.log(np.exp(np.maximum(exponents - peak, -100)).sum()))


def _cumulant(steps: Sequence[_Step], tilt: float) -> float:
    return sum(step.repeats * _log_moment(step, tilt) for step in steps)


def _chernoff(cumulant: Curve, mass: float, spacing: float) -> tuple[float, float]:
    """A point that a variable passes with chance at most `mass`, and the tilt that proves it."""
    best = optimize.minimize_scalar(
        lambda t: (cumulant(math.exp(t)) - math.log(mass)) / math.exp(t),
        bounds=(math.log(1e-7 / spacing), math.log(2 / spacing)),
        method="bounded",
        options={"xatol": 0.05},
    )
    return float(best.fun), math.exp(best.x)


def _window(steps: Sequence[_Step], tilt: float, spacing: float) -> tuple[int, int]:
    """The first grid index and the number of points that hold nearly all of the tilted sum."""
    scale = _cumulant(steps, tilt)
    high, _ = _chernoff(lambda t: _cumulant(steps, tilt + t) - scale, _OUTSIDE_WINDOW, spacing)
    depth, _ = _chernoff(lambda t: _cumulant(steps, tilt - t) - scale, _OUTSIDE_WINDOW, spacing)
    first = math.floor(-depth / spacing)
    return first, math.ceil(high / spacing) - first + 1


def _convolve(steps: Sequence[_Step], tilt: float, first: int, size: int) -> np.ndarray:
    """Upper bounds on the tilted sum's masses. What wraps around the window only adds to them."""
    spectrum = np.ones(size // 2 + 1, complex)
    amplification = np.ones(size // 2 + 1)
    shift = -first
    for step in steps:
        masses = np.exp(step.log_masses + tilt * step.losses - _log_moment(step, tilt))
        mode = int(masses.argmax())  # Centring keeps the phases, and so their errors, small.
        factor = fft.rfft(np.bincount((np.arange(len(masses)) - mode) % size, masses, size))
        spectrum *= factor**step.repeats
        amplification += step.repeats / np.maximum(np.abs(factor), _ROUNDING)
        shift += (step.first + mode) * step.repeats
    rounding = _ROUNDING * math.log2(size) * np.mean(np.abs(spectrum) * amplification)
    return np.maximum(np.roll(fft.irfft(spectrum, size), shift % size), 0) + rounding


def _curve(events: Events, remove: bool, delta: float, *, tilted: bool) -> tuple[Curve, float]:
    """An upper bound on δ(ε) that is tight near `delta`, and an ε past all its finite losses."""
    count = sum(repeats for _, _, repeats in events)
    cut = _CUT_SHARE * delta / count
    spread = math.sqrt(sum(repeats * _variance(q, sigma) for q, sigma, repeats in events))
    width = max(high - low for low, high in (_span(q, s, remove, cut) for q, s, _ in events))
    spacing = max(
        min(spread / math.sqrt(count) / 30, width / 2048),
        width / _STEP_POINTS,
        20 * spread / _TOTAL_POINTS,
        _FINEST_SPACING,
    )
    while True:
        steps = [_step(event, remove, cut, spacing) for event in events]
        tilt = _chernoff(functools.partial(_cumulant, steps), delta, spacing)[1] if tilted else 0.0
        first, size = _window(steps, tilt, spacing)
        if size <= 2 * _TOTAL_POINTS:
            break
        spacing *= size / _TOTAL_POINTS

    size = fft.next_fast_len(max(size, 16), real=True)
    losses = (first + np.arange(size)) * spacing
    scale = _cumulant(steps, tilt)
    # Where the cap on the exponent applies, the term for what is outside the window is above one.
    masses = _convolve(steps, tilt, first, size) * np.exp(np.minimum(scale - tilt * losses, 100))
    infinite = sum(step.repeats * step.infinite for step in steps)

    def curve(epsilon: float) -> float:
        start = np.searchsorted(losses, epsilon)
        inside = np.sum(masses[start:] * -np.expm1(epsilon - losses[start:]))
        outside = 2 * _OUTSIDE_WINDOW * math.exp(min(scale - tilt * epsilon, 100))
        # The factor covers the relative rounding of the masses, compounded over the steps.
        return float(inside + outside + infinite) * (1 + 1e-9 + 16 * _ROUNDING * count)

    return curve, max(float(losses[-1]), 0.0)
