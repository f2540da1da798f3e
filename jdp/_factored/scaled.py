"""Terms whose factors are scaled into a safe range, with a weight for each position."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jdp._factored import rounding
from jdp._factored.blocks import (
    STACK,
    Block,
    Layout,
    Term,
    assemble,
    is_index,
    term_sum,
)
from jdp._factored.patches import Patches

# Patches are scaled by their whole image, so theirs are the only lengths that can be near zero.
# This floor outweighs whatever their squares lose to underflow.
LEAST_SQUARE = 1e-18


class Scaled(NamedTuple):
    """A term as a weight for each position, times factors of unit L1 norm."""

    units: Term
    weight: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScaledBlock:
    """A `Block` of scaled terms. Orthogonal ones have no cross terms between positions."""

    terms: tuple[Scaled, ...]
    layout: Layout = dataclasses.field(metadata={"static": True})
    orthogonal: bool = dataclasses.field(metadata={"static": True})
    patches: Patches | None = dataclasses.field(metadata={"static": True})

    def in_full(self) -> "ScaledBlock":
        if self.patches is None:
            return self
        ((units, weight),), place = self.terms, self.patches.place
        cut = self.patches.cut(units[place])
        units = (*units[:place], cut.reshape(*weight.shape, cut.shape[-1]), *units[place + 1 :])
        return ScaledBlock((Scaled(units, weight),), self.layout, self.orthogonal, None)


def normalise(array: jax.Array, first_axis: int) -> tuple[jax.Array, jax.Array]:
    """Splits an array into a finite one and its L1 norm over the axes from `first_axis` on."""
    lead, rest = array.shape[:first_axis], array.shape[first_axis:]
    # A layer's own product reads these same rows, so XLA can compute them once for both. The
    # barrier keeps it from undoing the reshape.
    rows = lax.optimization_barrier(array.reshape(math.prod(lead), *rest))
    size = per_example(jnp.abs(rows))
    divisor = column(size, rows)
    # A second `abs` would be merged with the first, which XLA would then write out to memory.
    usable = (-2 * divisor < rows) & (rows < 2 * divisor)
    unit = jnp.where(usable, rows, 0) / jnp.where(usable, divisor, 1)
    # The compiler must not compute this twice, perhaps with different rounding. On a CPU it fuses
    # through the barrier, but it does not repeat a full division.
    return lax.optimization_barrier(unit).reshape(array.shape), size.reshape(lead)


def unit_length(unit: jax.Array, first_axis: int) -> jax.Array:
    return jnp.sqrt(rounding.total(jnp.square(unit), first_axis) + LEAST_SQUARE)


def per_example(array: jax.Array) -> jax.Array:
    """The sum over all axes but the first."""
    return array.sum(tuple(range(1, array.ndim)))


def column(values: jax.Array, like: jax.Array) -> jax.Array:
    """Adds trailing axes, so that `values` broadcasts along the leading ones of `like`."""
    return jnp.expand_dims(values, tuple(range(values.ndim, like.ndim)))


def length(array: jax.Array, first_axis: int) -> jax.Array:
    """The L2 norm over the axes from `first_axis` on, safe from overflow and underflow."""
    if array.ndim == first_axis:
        return jnp.abs(array)
    unit, size = normalise(array, first_axis)
    return size * unit_length(unit, first_axis)


def scale_block(block: Block, dtype: Any) -> ScaledBlock:
    """Scales a block's factors. Axes G and T of size one go, as XLA copies arrays to move them."""
    examples, stack = block.terms[0][0].shape[:2]
    counts = [max(factor.shape[2] for factor in term) for term in block.terms]
    terms = []
    for term, positions in zip(block.terms, counts, strict=True):
        lead = [examples, *[stack] * (stack > 1), *[positions] * (counts != [1])]
        units, weight, valid = [], jnp.ones(lead, dtype), jnp.ones(lead, bool)
        for place, factor in enumerate(term):
            is_image = block.patches is not None and place == block.patches.place
            own = [examples] if is_image else lead
            unit = factor.reshape(*own, *factor.shape[3:])
            if is_index(unit):
                valid &= unit >= 0
            else:
                unit, size = normalise(unit.astype(dtype), len(own))
                weight *= column(size, weight)
            units.append(unit)
        terms.append(Scaled(tuple(units), jnp.where(valid, weight, 0)))
    return ScaledBlock(tuple(terms), block.layout, block.distinct or counts == [1], block.patches)


def reweigh(blocks: Sequence[ScaledBlock], change: Any) -> list[ScaledBlock]:
    return [
        dataclasses.replace(b, terms=tuple(t._replace(weight=change(t.weight)) for t in b.terms))
        for b in blocks
    ]


def sum_blocks(blocks: Sequence[ScaledBlock], shape: tuple[int, ...], dtype: Any) -> jax.Array:
    windows = []
    for block in blocks:
        for units, weight in block.in_full().terms:
            stack = block.layout.size(STACK)
            lead = (len(weight), stack, math.prod(weight.shape[1:]) // stack)
            term = tuple(unit.reshape(*lead, *unit.shape[weight.ndim :]) for unit in units)
            total = term_sum(term, block.layout, rounding.PRECISION, weight.reshape(lead))
            windows.append((block.layout, total))
    return assemble(windows, shape, dtype)
