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
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jdp._factored import rounding
from jdp._factored.blocks import (
    STACK,
    Block,
    Gradient,
    Layout,
    Term,
    assemble,
    expand,
    is_index,
    term_sum,
)
from jdp._factored.patches import Patches

# A squared norm may fall this far short of its upper bound, so that ordinary norms stay exact.
_TOLERANCE = 1.0015

# No norm counts as less than this share of the sum of its positions' norms. The weighted sum
# rounds in proportion to that sum, and its error must stay far below the norm.
_LEAST_SHARE_IN_ROUNDINGS = 128

# Patches are scaled by their whole image, so theirs are the only lengths that can be near zero.
# This floor outweighs whatever their squares lose to underflow.
_LEAST_SQUARE = 1e-18

# On a CPU, patches are cut for a few examples at a time, so that they stay in the cache.
_CACHED_ENTRIES = 2**20


class _Scaled(NamedTuple):
    """A term as a weight for each position, times factors of unit L1 norm."""

    units: Term
    weight: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ScaledBlock:
    terms: tuple[_Scaled, ...]
    layout: Layout = dataclasses.field(metadata={"static": True})
    orthogonal: bool = dataclasses.field(metadata={"static": True})
    patches: Patches | None = dataclasses.field(metadata={"static": True})

    def in_full(self) -> "_ScaledBlock":
        if self.patches is None:
            return self
        ((units, weight),), place = self.terms, self.patches.place
        cut = self.patches.cut(units[place])
        units = (*units[:place], cut.reshape(*weight.shape, cut.shape[-1]), *units[place + 1 :])
        return _ScaledBlock((_Scaled(units, weight),), self.layout, self.orthogonal, None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Measured:
    """Each example's norm, and the parts of a `Gradient` as that norm was taken from them."""

    norms: jax.Array
    """At most 0.075% under the truth, and non-finite where an entry is."""
    dense: _Scaled | None
    blocks: list[_ScaledBlock]
    common: _Scaled | None
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def _normalise(array: jax.Array, first_axis: int) -> tuple[jax.Array, jax.Array]:
    """Splits an array into a finite one and its L1 norm over the axes from `first_axis` on."""
    # The first barrier lets XLA's CPU backend take `abs` inside the sum, and not in a pass before.
    array = lax.optimization_barrier(array)
    axes = tuple(range(first_axis, array.ndim))
    size = jnp.sum(jnp.abs(array), axes)
    usable = jnp.abs(array) < 2 * jnp.expand_dims(size, axes)
    unit = jnp.where(usable, array, 0) / jnp.where(usable, jnp.expand_dims(size, axes), 1)
    # The compiler must not compute this twice, perhaps with different rounding. On a CPU it fuses
    # through the barrier, but it does not repeat a full division.
    return lax.optimization_barrier(unit), size


def _unit_length(unit: jax.Array, first_axis: int) -> jax.Array:
    return jnp.sqrt(rounding.sum_of_squares(unit, first_axis) + _LEAST_SQUARE)


def _per_example(array: jax.Array) -> jax.Array:
    return array.sum(tuple(range(1, array.ndim)))


def _column(values: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.expand_dims(values, tuple(range(values.ndim, like.ndim)))


def length(array: jax.Array, first_axis: int) -> jax.Array:
    """The L2 norm over the axes from `first_axis` on, safe from overflow and underflow."""
    if array.ndim == first_axis:
        return jnp.abs(array)
    unit, size = _normalise(array, first_axis)
    return size * _unit_length(unit, first_axis)


def _scale(block: Block, dtype: Any) -> _ScaledBlock:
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
                unit, size = _normalise(unit.astype(dtype), len(own))
                weight *= _column(size, weight)
            units.append(unit)
        terms.append(_Scaled(tuple(units), jnp.where(valid, weight, 0)))
    return _ScaledBlock(tuple(terms), block.layout, block.distinct or counts == [1], block.patches)


def _gram(left: jax.Array, right: jax.Array, dtype: Any) -> tuple[jax.Array, float]:
    """Inner products between positions, [..., T, S], and their error over the lengths' product."""
    if is_index(left) and is_index(right):
        return (left[..., :, None] == right[..., None, :]).astype(dtype), 0
    if is_index(left):
        return _gram(right, left, dtype)[0].swapaxes(-1, -2), 0
    if is_index(right):
        return jnp.take_along_axis(left, right[..., None, :], axis=-1, mode="clip"), 0
    return rounding.gram(left, right)


def _grams(left: _Scaled, right: _Scaled) -> list[tuple[jax.Array, float]]:
    return [_gram(a, b, left.weight.dtype) for a, b in zip(left.units, right.units, strict=True)]


def _root_of_diagonal(gram: jax.Array) -> jax.Array:
    diagonal = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=bool), gram.shape)
    return jnp.sqrt(jnp.where(diagonal, gram, 0).sum(-1) + _LEAST_SQUARE)


def _lengths(term: _Scaled) -> jax.Array:
    """The norm of each position's product."""
    lengths = [_unit_length(unit, unit.ndim - 1) for unit in term.units if not is_index(unit)]
    return math.prod(lengths, start=term.weight)


def _pair(
    grams: Sequence[tuple[jax.Array, float]], left: _Scaled, right: _Scaled
) -> tuple[jax.Array, jax.Array]:
    """The inner product of two terms, and a bound on its error. They hold lengths for units."""
    products = functools.reduce(operator.mul, [gram for gram, _ in grams])
    errors = [
        error * rows[..., :, None] * columns[..., None, :] if error else 0
        for (_, error), rows, columns in zip(grams, left.units, right.units, strict=True)
    ]
    # Each Gram matrix's error times the largest that the others can be, then that of the sums.
    largest = [jnp.abs(gram) + error for (gram, _), error in zip(grams, errors, strict=True)]
    wrong = sum(math.prod(largest[:k] + largest[k + 1 :], start=e) for k, e in enumerate(errors))
    steps = left.weight.shape[-1] + right.weight.shape[-1] + 8
    wrong += steps * rounding.unit(products.dtype) * jnp.abs(products)

    def total(matrix: jax.Array) -> jax.Array:
        return _per_example(left.weight * (matrix * right.weight[..., None, :]).sum(-1))

    return total(products), total(wrong)


def _square(block: _ScaledBlock) -> tuple[Any, Any, Any]:
    """A block's squared norm, a bound on its error, and the sum of its positions' norms."""
    if block.orthogonal:
        lengths = _lengths(block.terms[0])
        return _per_example(jnp.square(lengths)), 0, _per_example(lengths)
    own = [_grams(term, term) for term in block.terms]
    sized = [
        _Scaled(tuple(_root_of_diagonal(gram) for gram, _ in grams), term.weight)
        for grams, term in zip(own, block.terms, strict=True)
    ]
    parts = [_pair(grams, term, term) for grams, term in zip(own, sized, strict=True)]
    for i, j in itertools.combinations(range(len(sized)), 2):
        inner, error = _pair(_grams(block.terms[i], block.terms[j]), sized[i], sized[j])
        parts.append((2 * inner, 2 * error))
    span = sum(_per_example(math.prod(term.units, start=term.weight)) for term in sized)
    return sum(inner for inner, _ in parts), sum(error for _, error in parts), span


def _reweigh(blocks: Sequence[_ScaledBlock], change: Any) -> list[_ScaledBlock]:
    return [
        dataclasses.replace(b, terms=tuple(t._replace(weight=change(t.weight)) for t in b.terms))
        for b in blocks
    ]


def _sum_blocks(blocks: Sequence[_ScaledBlock], shape: tuple[int, ...], dtype: Any) -> jax.Array:
    windows = []
    for block in blocks:
        for units, weight in block.in_full().terms:
            stack = block.layout.size(STACK)
            lead = (len(weight), stack, math.prod(weight.shape[1:]) // stack)
            term = tuple(unit.reshape(*lead, *unit.shape[weight.ndim :]) for unit in units)
            total = term_sum(term, block.layout, rounding.PRECISION, weight.reshape(lead))
            windows.append((block.layout, total))
    return assemble(windows, shape, dtype)


def _norms(blocks: list[_ScaledBlock], common: _Scaled | None, shape: tuple[int, ...]) -> jax.Array:
    blocks = [block.in_full() for block in blocks]
    if common is None and len(blocks) == 1 and blocks[0].orthogonal:
        return length(_lengths(blocks[0].terms[0]), 1)
    weights = [_per_example(term.weight) for block in blocks for term in block.terms]
    dtype = weights[0].dtype
    tiny = float(jnp.finfo(dtype).tiny)
    # A division may become a product with the reciprocal, which must not underflow.
    scale = jnp.clip(sum(weights, start=0 if common is None else common.weight), tiny, 0.5 / tiny)
    blocks = _reweigh(blocks, lambda weight: weight / _column(scale, weight))
    parts = zip(*map(_square, blocks), strict=True)
    square, error, span = (functools.reduce(operator.add, part) for part in parts)
    if common is not None:
        (unit,), weight = common.units, common.weight / scale
        size = weight * _unit_length(unit, 0)
        factors = jnp.ones_like(scale)

        def inner_products(factors: jax.Array) -> jax.Array:
            weighted = _reweigh(blocks, lambda weight: weight * _column(factors, weight))
            return jnp.sum(_sum_blocks(weighted, shape, dtype) * unit)

        square += 2 * weight * jax.grad(inner_products)(factors) + size**2
        error += 2 * sum(shape) * rounding.unit(dtype) * size * span
        span += size
    least = _LEAST_SHARE_IN_ROUNDINGS * rounding.unit(dtype) * jnp.square(span)
    upper = (square + error) / _TOLERANCE
    square = jnp.maximum(jnp.maximum(square, upper), least)
    return scale * jnp.sqrt(jnp.where(jnp.isnan(upper), jnp.nan, square))


def _measure_dense(gradient: Gradient, examples: int, dtype: Any) -> tuple[jax.Array, _Scaled]:
    def whole(own: Gradient, rows: int) -> tuple[jax.Array, _Scaled]:
        array = expand(dataclasses.replace(own, common=gradient.common), rows, dtype)
        unit, size = _normalise(array, 1)
        return size * _unit_length(unit, 1), _Scaled((unit,), size)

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
    blocks = [_scale(block, dtype) for block in gradient.blocks]
    norms, common = jnp.zeros(examples, dtype), None
    if gradient.common is not None:
        unit, size = _normalise(gradient.common.astype(dtype), 0)
        norms, common = norms + size * _unit_length(unit, 0), _Scaled((unit,), size)
    if blocks:
        norms = _norms(blocks, common, gradient.shape)
    return Measured(norms, None, blocks, common, gradient.shape)


def _times(coefficients: jax.Array, weight: jax.Array) -> jax.Array:
    """A product in which a zero coefficient wins over a non-finite weight."""
    coefficients = _column(coefficients, weight)
    return jnp.where(coefficients == 0, 0, coefficients * weight)


def _afresh(block: _ScaledBlock, coefficients: jax.Array) -> _ScaledBlock:
    """Makes an image depend on the coefficients, so that its patches are cut again, not kept."""
    if block.patches is None:
        return block
    ((units, weight),), place = block.terms, block.patches.place
    image = jnp.where(coefficients[:, None] == 0, 0, units[place])
    units = (*units[:place], image, *units[place + 1 :])
    return dataclasses.replace(block, terms=(_Scaled(units, weight),))


@jax.jit
def weighted_sum(measured: Measured, coefficients: jax.Array) -> jax.Array:
    """The sum of each example's gradient times its coefficient."""
    if measured.dense is not None:
        (unit,), weight = measured.dense
        return jnp.tensordot(_times(coefficients, weight), unit, 1, precision=rounding.PRECISION)
    blocks = _reweigh(measured.blocks, functools.partial(_times, coefficients))
    blocks = [_afresh(block, coefficients) for block in blocks]
    total = _sum_blocks(blocks, measured.shape, coefficients.dtype)
    if measured.common is not None:
        total += _times(coefficients.sum(), measured.common.weight) * measured.common.units[0]
    return total
