"""The norm of a sum of terms, from Gram matrices, with an allowance for their rounding."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jdp._factored import rounding
from jdp._factored.blocks import is_index
from jdp._factored.scaled import (
    LEAST_SQUARE,
    Scaled,
    ScaledBlock,
    column,
    length,
    per_example,
    reweigh,
    sum_blocks,
    unit_length,
)

# A squared norm may fall this far short of its upper bound, so that ordinary norms stay exact.
_TOLERANCE = 1.0015

# No squared norm counts as less than this many roundings of its squared span. The weighted sum
# rounds in proportion to the span, and that must stay far below the norm.
_LEAST_SHARE_IN_ROUNDINGS = 128


def _gram(left: jax.Array, right: jax.Array, dtype: Any) -> tuple[jax.Array, float]:
    """Inner products between positions, [..., T, S], and their error over the lengths' product."""
    if is_index(left) and is_index(right):
        return (left[..., :, None] == right[..., None, :]).astype(dtype), 0
    if is_index(left):
        return _gram(right, left, dtype)[0].swapaxes(-1, -2), 0
    if is_index(right):
        return jnp.take_along_axis(left, right[..., None, :], axis=-1, mode="clip"), 0
    return rounding.gram(left, right)


def _grams(left: Scaled, right: Scaled) -> list[tuple[jax.Array, float]]:
    return [_gram(a, b, left.weight.dtype) for a, b in zip(left.units, right.units, strict=True)]


def _root_of_diagonal(gram: jax.Array) -> jax.Array:
    diagonal = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=bool), gram.shape)
    return jnp.sqrt(jnp.where(diagonal, gram, 0).sum(-1) + LEAST_SQUARE)


def _lengths(term: Scaled) -> jax.Array:
    """The norm of each position's product."""
    lengths = [unit_length(unit, unit.ndim - 1) for unit in term.units if not is_index(unit)]
    return math.prod(lengths, start=term.weight)


def _widths(term: Scaled) -> list[int]:
    return [unit.shape[-1] for unit in term.units if not is_index(unit)]


def _pair(
    grams: Sequence[tuple[jax.Array, float]], left: Scaled, right: Scaled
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
    stack = math.prod(left.weight.shape[1:-1])
    steps = left.weight.shape[-1] + right.weight.shape[-1] + rounding.roundings(stack) + 8
    wrong += steps * rounding.unit(products.dtype) * jnp.abs(products)

    def total(matrix: jax.Array) -> jax.Array:
        layers = (left.weight * (matrix * right.weight[..., None, :]).sum(-1)).sum(-1)
        return layers if stack == 1 else rounding.total(lax.optimization_barrier(layers), 1)

    return total(products), total(wrong)


def _square(block: ScaledBlock) -> tuple[Any, Any, Any]:
    """A block's squared norm, a bound on its error, and its squared span.

    The span is the norm that it would have if all the positions that add into the same entries
    pointed the same way. Those of different layers, or of different rows of a table, never meet.
    """
    if block.orthogonal:
        (term,) = block.terms
        square = rounding.total(jnp.square(_lengths(term)), 1)
        sums = [math.prod(term.weight.shape[1:]), *_widths(term)]
        steps = sum(rounding.roundings(entries) + 8 for entries in sums)
        return square, steps * rounding.unit(square.dtype) * square, square
    own = [_grams(term, term) for term in block.terms]
    sized = [
        Scaled(tuple(_root_of_diagonal(gram) for gram, _ in grams), term.weight)
        for grams, term in zip(own, block.terms, strict=True)
    ]
    parts = [_pair(grams, term, term) for grams, term in zip(own, sized, strict=True)]
    for i, j in itertools.combinations(range(len(sized)), 2):
        inner, error = _pair(_grams(block.terms[i], block.terms[j]), sized[i], sized[j])
        parts.append((2 * inner, 2 * error))
    spans = sum(math.prod(term.units, start=term.weight).sum(-1) for term in sized)
    return (
        sum(x for x, _ in parts),
        sum(error for _, error in parts),
        per_example(jnp.square(spans)),
    )


def _inner_product(blocks: list[ScaledBlock], unit: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each example's inner product with one array, and a bound on the error of its last sum."""

    def for_all(weights: list[jax.Array]) -> jax.Array:
        queue = iter(weights)
        weighted = reweigh(blocks, lambda _: next(queue))
        return jnp.sum(sum_blocks(weighted, unit.shape, unit.dtype) * unit)

    weights = [term.weight for block in blocks for term in block.terms]
    parts = list(map(operator.mul, weights, jax.grad(for_all)(weights)))
    steps = sum(math.prod(part.shape[1:]) for part in parts)
    sizes = functools.reduce(operator.add, [per_example(jnp.abs(part)) for part in parts])
    product = functools.reduce(operator.add, map(per_example, parts))
    return product, steps * rounding.unit(unit.dtype) * sizes


def norms(blocks: list[ScaledBlock], common: Scaled | None) -> jax.Array:
    """Each example's norm of the sum of the blocks and of the part that all examples share."""
    blocks = [block.in_full() for block in blocks]
    if common is None and len(blocks) == 1 and blocks[0].orthogonal:
        return length(_lengths(blocks[0].terms[0]), 1)
    weights = [per_example(term.weight) for block in blocks for term in block.terms]
    dtype = weights[0].dtype
    tiny = float(jnp.finfo(dtype).tiny)
    # A division may become a product with the reciprocal, which must not underflow.
    scale = jnp.clip(sum(weights, start=0 if common is None else common.weight), tiny, 0.5 / tiny)
    blocks = reweigh(blocks, lambda weight: weight / column(scale, weight))
    parts = zip(*map(_square, blocks), strict=True)
    square, error, squared_span = (functools.reduce(operator.add, part) for part in parts)
    if common is not None:
        (unit,), weight = common.units, common.weight / scale
        size = weight * unit_length(unit, 0)
        product, wrong = _inner_product(blocks, unit)
        square += 2 * weight * product + size**2
        # Each position's product with the shared part is summed over one factor at a time.
        widths = max(sum(_widths(term)) for block in blocks for term in block.terms)
        span = jnp.sqrt(squared_span + tiny)
        squared_span = jnp.square(span + size)
        steps = 2 * widths * size * span + rounding.roundings(unit.size) * size**2
        steps += (len(weights) + 16) * squared_span
        error += 2 * weight * wrong + steps * rounding.unit(dtype)
    least = _LEAST_SHARE_IN_ROUNDINGS * rounding.unit(dtype) * squared_span
    upper = (square + error) / _TOLERANCE
    square = jnp.maximum(jnp.maximum(square, upper), least)
    return scale * jnp.sqrt(jnp.where(jnp.isnan(upper), jnp.nan, square))
