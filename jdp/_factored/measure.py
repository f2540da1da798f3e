"""Norms that never come out too small, and the weighted sums that go with them.

Three things protect the bound.

- Range. Each factor is divided, position by position, by a power of two near its largest entry.
  That is exact, and no square then overflows or underflows. The powers multiply into one weight
  for each position.
- Cancellation. A norm from Gram matrices carries an allowance for their rounding, which takes
  effect only where the terms nearly cancel.
- Consistency. The sum uses the same powers and weights as the norm, so whatever is lost to
  underflow is lost to both.

A non-finite entry makes the norm non-finite, and the caller then gives the example a coefficient
of zero, which removes its factors from the sum.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jdp._factored.blocks import Block, Gradient, Term, assemble, is_index, term_sum

# GPUs and TPUs multiply float32 at reduced precision unless told otherwise.
_PRECISION = lax.Precision.HIGHEST

# A squared norm may fall this far short of its upper bound, so that ordinary norms stay exact.
_TOLERANCE = 1.001


class _Scaled(NamedTuple):
    """A term as `weight` times the product of `factors[k] * inverses[k]`."""

    factors: Term
    inverses: tuple[Any, ...]
    weight: jax.Array

    def unit(self, k: int) -> jax.Array:
        factor = self.factors[k]
        if is_index(factor):
            return factor
        return factor.astype(self.weight.dtype) * self.inverses[k][..., None]


def _power_of_two(value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A power of two within a factor of four below `value`, and its inverse.

    Both are zero for a zero or subnormal value. A non-finite value gets a finite power, so the
    entry that caused it stays non-finite when it is scaled.
    """
    info = jnp.finfo(value.dtype)
    bits = lax.bitcast_convert_type(value, jnp.dtype(f"int{info.bits}"))
    exponent = jnp.minimum((bits >> info.nmant) & (2 * info.maxexp - 1), 2 * info.maxexp - 3)
    opposite = jnp.where(exponent == 0, 0, 2 * info.maxexp - 2 - exponent)
    return (
        lax.bitcast_convert_type(exponent << info.nmant, value.dtype),
        lax.bitcast_convert_type(opposite << info.nmant, value.dtype),
    )


def _largest(array: jax.Array, axes: Any) -> jax.Array:
    return jnp.max(jnp.abs(array), axis=axes, initial=0)


def _scale(term: Term, dtype: Any) -> _Scaled:
    powers, inverses = [], []
    for factor in term:
        power, inverse = None, None
        if not is_index(factor):
            power, inverse = _power_of_two(_largest(factor.astype(dtype), -1))
            powers.append(power)
        inverses.append(inverse)
    weight = functools.reduce(operator.mul, powers)
    for factor in filter(is_index, term):
        weight = jnp.where(factor >= 0, weight, 0)
    return _Scaled(term, tuple(inverses), weight)


def length(array: jax.Array, first_axis: int) -> jax.Array:
    """The L2 norm over the axes from `first_axis` on, safe from overflow and underflow."""
    axes = tuple(range(first_axis, array.ndim))
    power, inverse = _power_of_two(_largest(array, axes))
    return power * jnp.sqrt(jnp.sum(jnp.square(array * jnp.expand_dims(inverse, axes)), axes))


def _rounding(size: int, dtype: Any) -> float:
    """The error allowed for an inner product of `size` entries, over the product of the norms.

    This is the worst case up to 16 entries. Beyond that it grows with the square root.
    """
    return float(jnp.finfo(dtype).eps) / 2 * (min(size, 4 * math.sqrt(size)) + 4)


def _gram(left: jax.Array, right: jax.Array, dtype: Any) -> jax.Array:
    """Inner products between the positions of two factors, [B, G, T, S]."""
    if is_index(left) and is_index(right):
        return (left[..., :, None] == right[..., None, :]).astype(dtype)
    if is_index(left):
        return _gram(right, left, dtype).swapaxes(-1, -2)
    if is_index(right):
        return jax.vmap(jax.vmap(lambda x, i: jnp.take(x, i, axis=1, mode="clip")))(left, right)
    return jnp.einsum("bgti,bgsi->bgts", left, right, precision=_PRECISION)


def _block_square(
    block: Block, terms: Sequence[_Scaled], dtype: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A block's squared norm, a bound on its error, and the sum of its positions' norms."""
    arity = range(len(terms[0].factors))
    units = [[term.unit(k) for k in arity] for term in terms]
    if block.distinct or (len(terms) == 1 and terms[0].weight.shape[-1] == 1):
        squares = [jnp.sum(jnp.square(unit), -1) for unit in units[0] if not is_index(unit)]
        square = math.prod(squares, start=jnp.square(terms[0].weight))
        return square.sum((1, 2)), jnp.zeros((), dtype), jnp.sqrt(square).sum((1, 2))

    own = [[_gram(unit, unit, dtype) for unit in term] for term in units]
    norms = [[jnp.sqrt(jnp.diagonal(gram, 0, -2, -1)) for gram in grams] for grams in own]
    errors = [_rounding(block.layout.size(k), dtype) for k in arity]
    square = error = jnp.zeros((), dtype)
    for i, left in enumerate(terms):
        for j, right in enumerate(terms[: i + 1]):
            grams = own[i] if i == j else [_gram(units[i][k], units[j][k], dtype) for k in arity]
            weights = (1 if i == j else 2) * left.weight[..., :, None] * right.weight[..., None, :]
            slack = []
            for k in arity:
                exact = is_index(units[i][k]) or is_index(units[j][k])
                sizes = norms[i][k][..., :, None] * norms[j][k][..., None, :]
                slack.append(_rounding(4, dtype) * abs(grams[k]) if exact else errors[k] * sizes)
            # Each Gram matrix's error, times the largest that the others can be.
            largest = [jnp.abs(gram) + extra for gram, extra in zip(grams, slack, strict=True)]
            wrong = sum(math.prod(largest[:k] + largest[k + 1 :], start=slack[k]) for k in arity)
            square = square + math.prod(grams, start=weights).sum((1, 2, 3))
            error = error + (weights * wrong).sum((1, 2, 3))
    spans = [math.prod(n, start=term.weight).sum(2) for n, term in zip(norms, terms, strict=True)]
    span = functools.reduce(operator.add, spans)
    # The weighted sum rounds too, by about eps × span. This keeps that far below the norm.
    error = error + float(jnp.finfo(dtype).eps) * jnp.square(span).sum(1)
    return square, error, span.sum(1)


def _sum_blocks(
    gradient: Gradient, scaled: Sequence[Sequence[_Scaled]], weights: Any, dtype: Any
) -> jax.Array:
    """The sum over examples of the blocks, with `weights` in place of the terms' own."""
    windows = []
    for block, terms, block_weights in zip(gradient.blocks, scaled, weights, strict=True):
        for term, weight in zip(terms, block_weights, strict=True):
            floats = [k for k, factor in enumerate(term.factors) if not is_index(factor)]
            smallest = min(floats, key=block.layout.size)
            # 0 × NaN is NaN, so a dropped position's factors are replaced, not multiplied.
            kept = (term.weight != 0)[..., None]
            factors = list(term.factors)
            for k in floats:
                factors[k] = jnp.where(kept, term.unit(k), 0)
            factors[smallest] = factors[smallest] * weight[..., None]
            windows.append((block.layout, term_sum(tuple(factors), block.layout, _PRECISION)))
    return assemble(windows, gradient.shape, dtype)


def _scale_all(gradient: Gradient, dtype: Any) -> list[list[_Scaled]]:
    return [[_scale(term, dtype) for term in block.terms] for block in gradient.blocks]


def _reweigh(scaled: Sequence[Sequence[_Scaled]], by: jax.Array) -> list[list[_Scaled]]:
    """Multiplies each example's weights by a number. Zero wins over a non-finite weight."""
    by = by[:, None, None]
    return [
        [term._replace(weight=jnp.where(by == 0, 0, by * term.weight)) for term in terms]
        for terms in scaled
    ]


def _weights(scaled: Sequence[Sequence[_Scaled]]) -> list[list[jax.Array]]:
    return [[term.weight for term in terms] for terms in scaled]


@functools.partial(jax.jit, static_argnums=(1, 2))
def norm(gradient: Gradient, examples: int, dtype: Any) -> jax.Array:
    """Each example's gradient norm, at most 0.05% under the truth. Non-finite if an entry is."""
    if gradient.dense is not None:
        return length(gradient.dense.astype(dtype), 1)
    scaled = _scale_all(gradient, dtype)
    common = None if gradient.common is None else gradient.common.astype(dtype)
    common_norm = jnp.zeros((), dtype) if common is None else length(common, 0)
    if not scaled:
        return jnp.broadcast_to(common_norm, (examples,))

    peaks = [term.weight.max((1, 2)) for terms in scaled for term in terms]
    power, inverse = _power_of_two(functools.reduce(jnp.maximum, peaks, common_norm))
    scaled = _reweigh(scaled, inverse)
    parts = [_block_square(*pair, dtype) for pair in zip(gradient.blocks, scaled, strict=True)]
    square, error, span = (functools.reduce(operator.add, p) for p in zip(*parts, strict=True))

    if common is not None:
        size = common_norm * inverse
        common_power, common_inverse = _power_of_two(common_norm)
        weights = _weights(scaled)
        _, pull_back = jax.vjp(lambda w: _sum_blocks(gradient, scaled, w, dtype), weights)
        (products,) = pull_back(common * common_inverse)
        inner = sum(
            jax.tree.leaves(jax.tree.map(lambda p, w: (p * w).sum((1, 2)), products, weights))
        )
        square = square + 2 * inner * (common_power * inverse) + size**2
        error = error + _rounding(common.size, dtype) * size * (size + 2 * span)
    upper = (square + error) / _TOLERANCE
    return power * jnp.sqrt(jnp.abs(jnp.where(square > upper, square, upper)))


@jax.jit
def weighted_sum(gradient: Gradient, coefficients: jax.Array) -> jax.Array:
    """The sum of each example's gradient times its coefficient, in the coefficients' dtype."""
    dtype = coefficients.dtype
    if gradient.dense is not None:
        column = jnp.expand_dims(coefficients, tuple(range(1, gradient.dense.ndim)))
        return jnp.where(column == 0, 0, column * gradient.dense.astype(dtype)).sum(0)
    scaled = _reweigh(_scale_all(gradient, dtype), coefficients)
    total = _sum_blocks(gradient, scaled, _weights(scaled), dtype)
    if gradient.common is not None:
        share = coefficients.sum()
        total = total + jnp.where(share == 0, 0, share * gradient.common.astype(dtype))
    return total
