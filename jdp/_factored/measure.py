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
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jdp._factored.blocks import STACK, Block, Gradient, Layout, Term, assemble, is_index, term_sum

# GPUs and TPUs multiply float32 at reduced precision unless told otherwise.
_PRECISION = lax.Precision.HIGHEST

# A squared norm may fall this far short of its upper bound, so that ordinary norms stay exact.
_TOLERANCE = 1.001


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Measured:
    """Each example's norm, and the parts of a `Gradient` as that norm was taken from them."""

    norms: jax.Array
    """At most 0.05% under the truth, and non-finite where an entry is."""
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
    return jnp.sqrt(jnp.sum(jnp.square(unit), tuple(range(first_axis, unit.ndim))))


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
    examples, stack, positions = block.terms[0][0].shape[:3]
    orthogonal = block.distinct or (len(block.terms) == 1 and positions == 1)
    terms = []
    for term in block.terms:
        lead = [examples, *[stack] * (stack > 1)]
        lead += [] if orthogonal and positions == 1 else [term[0].shape[2]]
        factors = [factor.reshape(*lead, *factor.shape[3:]) for factor in term]
        pairs = [
            (f, None) if is_index(f) else _normalise(f.astype(dtype), len(lead)) for f in factors
        ]
        weight = functools.reduce(operator.mul, [size for _, size in pairs if size is not None])
        for factor in filter(is_index, factors):
            weight = jnp.where(factor >= 0, weight, 0)
        terms.append(_Scaled(tuple(unit for unit, _ in pairs), weight))
    return _ScaledBlock(tuple(terms), block.layout, orthogonal)


def _rounding(size: int, dtype: Any) -> float:
    """The error allowed for an inner product of `size` entries, over the product of the norms.

    This is the worst case up to 16 entries. Beyond that it grows with the square root.
    """
    return float(jnp.finfo(dtype).eps) / 2 * (min(size, 4 * math.sqrt(size)) + 4)


def _gram(left: jax.Array, right: jax.Array, dtype: Any) -> jax.Array:
    """Inner products between the positions of two factors, [..., T, S]."""
    if is_index(left) and is_index(right):
        return (left[..., :, None] == right[..., None, :]).astype(dtype)
    if is_index(left):
        return _gram(right, left, dtype).swapaxes(-1, -2)
    if is_index(right):
        return jnp.take_along_axis(left, right[..., None, :], axis=-1, mode="clip")
    return jnp.einsum("...ti,...si->...ts", left, right, precision=_PRECISION)


def _lengths(term: _Scaled) -> jax.Array:
    """The norm of each position's product."""
    lengths = [_unit_length(unit, unit.ndim - 1) for unit in term.units if not is_index(unit)]
    return math.prod(lengths, start=term.weight)


def _pair(left: _Scaled, right: _Scaled) -> tuple[jax.Array, jax.Array]:
    """The inner product of two terms, and a bound on its error."""
    dtype = left.weight.dtype
    grams, slack = [], []
    for a, b in zip(left.units, right.units, strict=True):
        grams.append(_gram(a, b, dtype))
        if is_index(a) or is_index(b):
            slack.append(_rounding(4, dtype) * jnp.abs(grams[-1]))
        else:
            rows, columns = _unit_length(a, a.ndim - 1), _unit_length(b, b.ndim - 1)
            slack.append(_rounding(a.shape[-1], dtype) * rows[..., :, None] * columns[..., None, :])
    # Each Gram matrix's error, times the largest that the others can be.
    largest = [jnp.abs(gram) + extra for gram, extra in zip(grams, slack, strict=True)]
    wrong = sum(math.prod(largest[:k] + largest[k + 1 :], start=s) for k, s in enumerate(slack))
    weights = left.weight[..., :, None] * right.weight[..., None, :]
    return _per_example(math.prod(grams, start=weights)), _per_example(weights * wrong)


def _square(block: _ScaledBlock) -> tuple[jax.Array, Any]:
    """A block's squared norm, and a bound on its error."""
    if block.orthogonal:
        return _per_example(jnp.square(_lengths(block.terms[0]))), 0
    square: Any = 0
    error: Any = 0
    for i, left in enumerate(block.terms):
        for j, right in enumerate(block.terms[: i + 1]):
            inner, wrong = _pair(left, right)
            square, error = square + (1 + (i != j)) * inner, error + (1 + (i != j)) * wrong
    return square, error


def _reweigh(blocks: Sequence[_ScaledBlock], change: Any) -> list[_ScaledBlock]:
    return [
        dataclasses.replace(b, terms=tuple(t._replace(weight=change(t.weight)) for t in b.terms))
        for b in blocks
    ]


def _sum_blocks(blocks: Sequence[_ScaledBlock], shape: tuple[int, ...], dtype: Any) -> jax.Array:
    windows = []
    for block in blocks:
        for units, weight in block.terms:
            stack = block.layout.size(STACK)
            lead = (len(weight), stack, math.prod(weight.shape[1:]) // stack)
            term = tuple(unit.reshape(*lead, *unit.shape[weight.ndim :]) for unit in units)
            total = term_sum(term, block.layout, _PRECISION, weight.reshape(lead))
            windows.append((block.layout, total))
    return assemble(windows, shape, dtype)


def _norms(blocks: list[_ScaledBlock], common: _Scaled | None, shape: tuple[int, ...]) -> jax.Array:
    if common is None and len(blocks) == 1 and blocks[0].orthogonal:
        return length(_lengths(blocks[0].terms[0]), 1)
    weights = [_per_example(term.weight) for block in blocks for term in block.terms]
    dtype = weights[0].dtype
    scale = sum(weights, start=jnp.finfo(dtype).tiny if common is None else common.weight)
    blocks = _reweigh(blocks, lambda weight: weight / _column(scale, weight))
    square, error = map(sum, zip(*map(_square, blocks), strict=True))

    # The weighted sum rounds too, by about eps × span. This keeps that far below the norm.
    span = sum(_per_example(_lengths(term)) for block in blocks for term in block.terms)
    error += float(jnp.finfo(dtype).eps) * jnp.square(span)
    if common is not None:
        (unit,), weight = common.units, common.weight / scale
        size = weight * _unit_length(unit, 0)
        factors = jnp.ones_like(scale)

        def inner_products(factors: jax.Array) -> jax.Array:
            weighted = _reweigh(blocks, lambda weight: weight * _column(factors, weight))
            return jnp.sum(_sum_blocks(weighted, shape, dtype) * unit)

        square += 2 * weight * jax.grad(inner_products)(factors) + size**2
        error += _rounding(unit.size, dtype) * size * (size + 2 * span)
    upper = (square + error) / _TOLERANCE
    return scale * jnp.sqrt(jnp.abs(jnp.where(square > upper, square, upper)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def measure(gradient: Gradient, examples: int, dtype: Any) -> Measured:
    """Takes each example's norm."""
    dense = common = None
    blocks = [_scale(block, dtype) for block in gradient.blocks]
    norms = jnp.zeros(examples, dtype)
    if gradient.dense is not None:
        unit, size = _normalise(gradient.dense.astype(dtype), 1)
        dense, norms = _Scaled((unit,), size), size * _unit_length(unit, 1)
    if gradient.common is not None:
        unit, size = _normalise(gradient.common.astype(dtype), 0)
        common = _Scaled((unit,), size + jnp.finfo(dtype).tiny)
        norms += common.weight * _unit_length(unit, 0)
    if blocks:
        norms = _norms(blocks, common, gradient.shape)
    return Measured(norms, dense, blocks, common, gradient.shape)


def _times(coefficients: jax.Array, weight: jax.Array) -> jax.Array:
    """A product in which a zero coefficient wins over a non-finite weight."""
    coefficients = _column(coefficients, weight)
    return jnp.where(coefficients == 0, 0, coefficients * weight)


@jax.jit
def weighted_sum(measured: Measured, coefficients: jax.Array) -> jax.Array:
    """The sum of each example's gradient times its coefficient."""
    if measured.dense is not None:
        (unit,), weight = measured.dense
        return jnp.tensordot(_times(coefficients, weight), unit, 1, precision=_PRECISION)
    blocks = _reweigh(measured.blocks, functools.partial(_times, coefficients))
    total = _sum_blocks(blocks, measured.shape, coefficients.dtype)
    if measured.common is not None:
        total += _times(coefficients.sum(), measured.common.weight) * measured.common.units[0]
    return total
