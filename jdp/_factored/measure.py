"""Norms that never come out too small, and the weighted sums that go with them.

Three things protect the bound.

- Range. Each factor is divided, position by position, by its L1 norm, so that no square
  overflows or underflows. Those norms multiply into one weight for each position.
- Cancellation. A norm from Gram matrices carries an allowance for their rounding, which takes
  effect only where the terms nearly cancel.
- Consistency. The sum reads the same scaled factors and weights as the norm, so whatever is lost
  to rounding or underflow on the way is lost to both.

A non-finite entry makes its weight, and so the norm, non-finite. The caller then gives the example
a coefficient of zero. Scaled factors are always finite, since 0 × NaN would be NaN.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jdp._factored import gram, rounding
from jdp._factored.blocks import (
    Gradient,
    expand,
)
from jdp._factored.scaled import (
    Scaled,
    ScaledBlock,
    column,
    normalise,
    reweigh,
    scale_block,
    sum_blocks,
    unit_length,
)

# On a CPU, patches are cut for a few examples at a time, so that they stay in the cache.
_CACHED_ENTRIES = 2**20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Measured:
    """Each example's norm, and the parts of a `Gradient` as that norm was taken from them."""

    norms: jax.Array
    """At most 0.075% under the truth, and non-finite where an entry is."""
    dense: Scaled | None
    blocks: list[ScaledBlock]
    common: Scaled | None
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def _measure_dense(gradient: Gradient, examples: int, dtype: Any) -> tuple[jax.Array, Scaled]:
    def whole(own: Gradient, rows: int) -> tuple[jax.Array, Scaled]:
        array = expand(dataclasses.replace(own, common=gradient.common), rows, dtype)
        unit, size = normalise(array, 1)
        return size * unit_length(unit, 1), Scaled((unit,), size)

    own, devices = dataclasses.replace(gradient, common=None), jax.device_count()
    entries = sum(block.patches.size for block in gradient.blocks if block.patches)
    share = examples // devices
    if not (entries and share) or examples % devices or jax.default_backend() != "cpu":
        return whole(own, examples)
    most = max(_CACHED_ENTRIES // entries, 1)
    rows = max(n for n in range(1, min(most, share) + 1) if share % n == 0)

    def regroup(array: jax.Array, *lead: int) -> jax.Array:
        """Each chunk takes rows from every device, in case the batch is split over them."""
        return array.reshape(*lead, rows, *array.shape[1:]).swapaxes(0, 1)

    def chunks(x: jax.Array) -> jax.Array:
        return regroup(x, devices, share // rows).reshape(-1, devices * rows, *x.shape[1:])

    def joined(x: jax.Array) -> jax.Array:
        x = x.reshape(examples, *x.shape[2:])
        return regroup(x, share // rows, devices).reshape(x.shape)

    results = lax.map(lambda part: whole(part, devices * rows), jax.tree.map(chunks, own))
    return jax.tree.map(joined, results)


@functools.partial(jax.jit, static_argnums=(1, 2))
def measure(gradient: Gradient, examples: int, dtype: Any) -> Measured:
    """Takes each example's norm."""
    if gradient.is_dense:
        return Measured(*_measure_dense(gradient, examples, dtype), [], None, gradient.shape)
    blocks = [scale_block(block, dtype) for block in gradient.blocks]
    norms, common = jnp.zeros(examples, dtype), None
    if gradient.common is not None:
        unit, size = normalise(gradient.common.astype(dtype), 0)
        norms, common = norms + size * unit_length(unit, 0), Scaled((unit,), size)
    if blocks:
        norms = gram.norms(blocks, common)
    return Measured(norms, None, blocks, common, gradient.shape)


def _times(coefficients: jax.Array, weight: jax.Array) -> jax.Array:
    """A product in which a zero coefficient wins over a non-finite weight."""
    coefficients = column(coefficients, weight)
    return jnp.where(coefficients == 0, 0, coefficients * weight)


def _afresh(block: ScaledBlock, coefficients: jax.Array) -> ScaledBlock:
    """Makes an image depend on the coefficients, so that its patches are cut again, not kept."""
    if block.patches is None:
        return block
    ((units, weight),), place = block.terms, block.patches.place
    image = jnp.where(coefficients[:, None] == 0, 0, units[place])
    units = (*units[:place], image, *units[place + 1 :])
    return dataclasses.replace(block, terms=(Scaled(units, weight),))


@jax.jit
def weighted_sum(measured: Measured, coefficients: jax.Array) -> jax.Array:
    """The sum of each example's gradient times its coefficient."""
    if measured.dense is not None:
        (unit,), weight = measured.dense
        return jnp.tensordot(_times(coefficients, weight), unit, 1, precision=rounding.PRECISION)
    blocks = reweigh(measured.blocks, functools.partial(_times, coefficients))
    blocks = [_afresh(block, coefficients) for block in blocks]
    total = sum_blocks(blocks, measured.shape, coefficients.dtype)
    if measured.common is not None:
        total += _times(coefficients.sum(), measured.common.weight) * measured.common.units[0]
    return total
