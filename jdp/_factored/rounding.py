"""Sums and inner products with a worst-case bound on their rounding.

A backend may add n terms one after another, which can be off by n units of rounding, and hostile
values do come close to that. So long sums are taken in runs, which are then added up.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# GPUs and TPUs multiply float32 at reduced precision unless told otherwise.
PRECISION = lax.Precision.HIGHEST

# A float32 sum of this many squares is within 0.025%.
_LONGEST_SUM = 4096

# The error allowed for Gram matrices grows with the run's length times the number of positions.
# Below this product it seldom changes an ordinary norm. Cutting runs costs a copy of the factor.
_GRAM_BUDGET, _SHORTEST_RUN = 100_000, 256

# With so few positions the copy is cheap, and short runs keep partly cancelled norms exact.
_FEW_POSITIONS = 8


def unit(dtype: Any) -> float:
    """The largest relative error of one operation."""
    return float(jnp.finfo(dtype).eps) / 2


def _runs(array: jax.Array, longest: int) -> jax.Array:
    """Splits the last axis into runs, [..., runs, length], without padding if that is possible."""
    size = array.shape[-1]
    least = -(-size // longest)
    count = next((n for n in range(least, 2 * least) if size % n == 0), least)
    length = -(-size // count)
    array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count * length - size)])
    return array.reshape(*array.shape[:-1], count, length)


def roundings(entries: int) -> int:
    """The most roundings that any entry goes through when `total` adds up this many."""
    if entries <= _LONGEST_SUM:
        return entries
    return _LONGEST_SUM + roundings(2 * entries // _LONGEST_SUM)


def total(array: jax.Array, first_axis: int) -> jax.Array:
    """The sum over the axes from `first_axis` on."""
    while math.prod(array.shape[first_axis:]) > _LONGEST_SUM:
        if array.shape[-1] > _LONGEST_SUM:
            array = _runs(array, _LONGEST_SUM)
        axis = next(i for i in range(array.ndim) if math.prod(array.shape[i:]) <= _LONGEST_SUM)
        # Without the barrier, the compiler would merge the sums again.
        array = lax.optimization_barrier(array.sum(tuple(range(axis, array.ndim))))
    return array.sum(tuple(range(first_axis, array.ndim)))


def gram(left: jax.Array, right: jax.Array) -> tuple[jax.Array, float]:
    """Inner products [..., T, S], and their largest error over the product of the norms."""
    size, positions = left.shape[-1], max(left.shape[-2], right.shape[-2])
    budget = _GRAM_BUDGET // positions if positions > _FEW_POSITIONS else 0
    longest = min(max(budget, _SHORTEST_RUN, math.isqrt(size)), _LONGEST_SUM)
    if size <= longest:
        products = jnp.einsum("...ti,...si->...ts", left, right, precision=PRECISION)
        return products, size * unit(left.dtype)
    left, right = (_runs(side, longest).swapaxes(-2, -3) for side in (left, right))
    *lead, runs, _, length = left.shape
    left, right = (side.reshape(math.prod(lead) * runs, *side.shape[-2:]) for side in (left, right))
    parts = jnp.einsum("rti,rsi->rts", left, right, precision=PRECISION)
    parts = lax.optimization_barrier(parts.reshape(*lead, runs, *parts.shape[1:]))
    return parts.sum(-3), (runs + length) * unit(left.dtype)
