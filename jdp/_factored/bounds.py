"""From inner products to a norm, and to a bound on what an example adds to the weighted sum.

The argument is in docs/privacy.md, under "One unit moves the sum by at most the bound". Positions
are described by their lengths and cosines, so that nothing overflows or underflows here.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jdp._factored import rounding
from jdp._factored.grams import BlockGrams, Grams, Inner
from jdp._factored.grams import lengths as _lengths
from jdp._factored.grams import squares as _squares
from jdp._factored.units import FLOAT16, Unit
from jdp._types import Array

# A norm may fall this far short of its upper bound, so that ordinary norms stay exact.
_TOLERANCE = 1.00075

# Covers the rounding of the allowances themselves, and lengths that came out a little short.
_HEADROOM = 1 + 2**-7

# No squared norm counts as less than this many roundings of its squared span, which in float32
# keeps the span within 362 times the norm.
_LEAST_SHARE_IN_ROUNDINGS = 128

# The operations that make a coefficient and multiply it into a factor, before that is rounded.
_SCALING_ROUNDINGS = 16


Swap = Array | None


class Size(NamedTuple):
    """With a coefficient c, an example adds at most `c · reach + dust` to the sum."""

    norm: Array
    """The gradient's norm. It is not finite if an entry is not, or if it is out of range."""
    reach: Array
    dust: Array
    """What underflow can do, whatever c is. While c · dust ≤ 0.1, no operand overflows."""


class Advice(NamedTuple):
    """What the weighted sum needs to know of a term."""

    swap: Swap
    """[G, B]: where the coefficient must go into the wider of two factors."""
    lengths: list[Array]
    """In float16, [G, B, T] for each factor, the widest last."""


class _Term(NamedTuple):
    lengths: list[Array]
    weight: Array
    """The product of the lengths, over the sum of these for the whole gradient."""


class _Square(NamedTuple):
    """Squared quantities of a block, [B], which add up over blocks."""

    norm: Array
    error: Array
    span: Array
    """The norm if all the positions that add into the same entries pointed the same way."""
    exposed: Array
    """The norm of the sum's error, per unit of relative error in the factor that is rounded."""


def _add(arrays: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, arrays)


def _times(arrays: Iterable[Array]) -> Array:
    return functools.reduce(operator.mul, arrays)


def _by_example(array: Array) -> Array:
    """Sums [G, B, ...] to [B]."""
    if len(array) == 1:
        return rounding.total(array[0], 1)
    return rounding.total(lax.optimization_barrier(array.swapaxes(0, 1)), 1)


def _pair(
    inners: list[Inner], left: _Term, right: _Term, addition: Array
) -> tuple[Array, Array, dict[int, Array]]:
    """Two terms' inner product, a bound on its error, and each rounded factor's mass, as [G, B].

    A factor's mass is what the inner product would be at most, whatever the directions of the other
    float factors.
    """

    def total(matrix: Array) -> Array:
        # The choice changes nothing, but keeps a CPU from a fused kernel that is 30 times slower.
        weight = right.weight[..., None, :]
        return (left.weight * jnp.where(weight == 0, 0, matrix * weight).sum(-1)).sum(-1)

    cosines = [
        inner.products * (1 / rows)[..., :, None] * (1 / columns)[..., None, :]
        for inner, rows, columns in zip(inners, left.lengths, right.lengths, strict=True)
    ]
    errors = {k: x.roundings * addition for k, x in enumerate(inners) if x.roundings is not None}
    exact = [jnp.abs(cosine) for k, cosine in enumerate(cosines) if k not in errors]
    masses = {k: total(_times([jnp.abs(cosines[k]) + e, *exact])) for k, e in errors.items()}

    def least(without: int | None) -> Array:
        others = [mass for k, mass in masses.items() if k != without]
        if others:
            return functools.reduce(jnp.minimum, others)
        return total(_times(exact) if exact else jnp.ones_like(cosines[0]))

    stack, _, rows, columns = cosines[0].shape
    steps = rows + columns + rounding.roundings(stack) + 8 * len(inners)
    error = steps * rounding.unit(addition.dtype) * least(None)
    return total(_times(cosines)), _add([error, *(e * least(k) for k, e in errors.items())]), masses


def _orthogonal(inners: list[Inner], term: _Term) -> _Square:
    span = _by_example(jnp.square(term.weight))
    steps = rounding.roundings(len(term.weight) * term.weight.shape[2]) + 8 * len(inners)
    error, shares = jnp.asarray(steps, span.dtype), []
    for products, roundings, floor, scale in inners:
        if roundings is not None and floor is not None:
            error += roundings
            shares.append(products / (products + floor) if scale is None else products)
    square = _by_example(_times([jnp.square(term.weight), *shares]))
    error *= rounding.unit(span.dtype) * span
    return _Square(square, error, span, span if len(shares) > 1 else jnp.zeros_like(span))


def _masked(share: Inner, term: _Term) -> _Square:
    """With one position, rounding a factor changes each entry by a share of itself."""
    assert share.roundings is not None and share.floor is not None
    weights = jnp.square(term.weight)
    span, square = _by_example(weights), _by_example(weights * share.products)
    steps = share.roundings + rounding.roundings(len(weights))
    error = steps * rounding.unit(span.dtype) * square + share.floor * span
    return _Square(square, error, span, square + error)


def _block(block: BlockGrams, terms: list[_Term], unit: Unit) -> tuple[_Square, list[Swap]]:
    if block.unmasked is not None:
        return _masked(block.unmasked, terms[0]), [None]
    if block.own[0][0].products.ndim == 3:
        return _orthogonal(block.own[0], terms[0]), [None]
    addition, parts, exposed = unit.addition_error(), [], []
    swaps: list[Swap] = []
    for inners, term in zip(block.own, terms, strict=True):
        square, error, masses = _pair(inners, term, term, addition)
        parts.append((square, error))
        swap, mass = None, masses[max(masses)]  # The sum reads the widest float factor unchanged.
        if len(masses) == len(inners) == 2:
            # Usually this puts the coefficient into the activations. Their positions are far from
            # orthogonal, so the errors of the output gradients would add up.
            swap = (masses[0] < mass) & unit.rounds()
            mass = jnp.where(swap, masses[0], mass)
        swaps.append(swap)
        exposed += [mass] * (len(masses) > 1)
    for inners, pair in zip(block.cross, itertools.combinations(terms, 2), strict=True):
        product, error, _ = _pair(inners, *pair, addition)
        parts.append((2 * product, 2 * error))
    square, error = map(_add, zip(*parts, strict=True))
    span = jnp.square(_add(term.weight.sum(-1) for term in terms))
    most = len(exposed) * _add(exposed) if exposed else jnp.zeros_like(span)
    return _Square(*map(_by_example, (square, error, span, most))), swaps


def _with_common(found: _Square, grams: Grams, scale: Array, unit: Unit) -> _Square:
    assert grams.common is not None
    common, nearest = grams.common, rounding.unit(scale.dtype)
    weight = common.scale / scale
    size, span = weight * common.length, jnp.sqrt(found.span + rounding.tiny(scale.dtype))
    parts = [part for block in grams.blocks for part in block.with_common]
    product = _add(map(_by_example, parts)) / scale * weight
    sizes = _add(_by_example(jnp.abs(part)) for part in parts) / scale * weight
    steps = sum(rounding.roundings(len(part) * part.shape[2]) + 1 for part in parts)
    error = 2 * common.product_roundings * unit.addition_error() * size * span
    error += nearest * (2 * steps * sizes + common.length_roundings * size**2)
    error += nearest * (len(parts) + 16) * (span + size) ** 2
    square = found.norm + 2 * product + size**2
    return _Square(square, found.error + error, (span + size) ** 2, found.exposed)


def _dust(inners: list[Inner], lengths: list[Array], root_size: Array) -> Array:
    """Each operation can flush an entry to zero, which all factors but one may then magnify."""
    pairs = zip(inners, lengths, strict=True)
    gains = [jnp.maximum(length, 1) for inner, length in pairs if inner.floor is not None]
    each = 2 * (len(gains) + 2) * root_size * rounding.tiny(gains[0].dtype)
    return _by_example(_times([each, *gains]) / functools.reduce(jnp.minimum, gains))


def size(grams: Grams, unit: Unit) -> tuple[Size, list[Advice]]:
    """Each example's `Size`, and advice on each term, for a gradient with at least one block."""
    dtype, common = unit.accumulator, grams.common
    tiny, nearest = rounding.tiny(dtype), rounding.unit(dtype)
    own = [inners for block in grams.blocks for inners in block.own]
    lengths = [list(map(_lengths, inners)) for inners in own]
    scale = _add(_by_example(_times(each)) for each in lengths)
    if common is not None:
        scale += common.scale * common.length
    # A division may become a product with the reciprocal, which must not underflow.
    scale = jnp.clip(scale, tiny, 0.5 / tiny)
    terms = (_Term(each, _times(each) * (1 / scale)[None, :, None]) for each in lengths)

    squares, swaps, depth = [], [], 0
    for block in grams.blocks:
        square, more = _block(block, list(itertools.islice(terms, len(block.own))), unit)
        squares.append(square)
        swaps += more
        depth = max(depth, sum(math.prod(inners[0].products.shape[3:]) + 1 for inners in block.own))
    found = _Square(*map(_add, zip(*squares, strict=True)))
    found = found._replace(error=found.error + len(squares) * nearest * jnp.abs(found.norm))
    if common is not None:
        found = _with_common(found, grams, scale, unit)

    upper = jnp.sqrt(jnp.maximum(found.norm + _HEADROOM * found.error, 0))
    least = _LEAST_SHARE_IN_ROUNDINGS * nearest * found.span
    norm = jnp.maximum(jnp.sqrt(jnp.maximum(found.norm, least)), upper / _TOLERANCE)
    allowance = unit.operand_error() * jnp.sqrt(found.exposed)
    allowance += (depth + _SCALING_ROUNDINGS) * unit.addition_error() * jnp.sqrt(found.span)
    reach = jnp.maximum(norm, (upper + _HEADROOM * allowance) / _TOLERANCE)
    dust = _add(map(_dust, own, lengths, itertools.repeat(jnp.asarray(grams.root_size))))
    dust = dust if common is None else dust + common.dust

    # The floors under the lengths would give a gradient of zeros a norm.
    used = (_times((_squares(inner) != 0).astype(dtype) for inner in inners) for inners in own)
    is_zero = (_add(map(_by_example, used)) == 0) & (common is None or common.length == 0)
    norm = jnp.where(jnp.isfinite(found.norm + found.error), jnp.where(is_zero, 0, norm), jnp.nan)
    advice = list(map(Advice, swaps, lengths if unit == FLOAT16 else [[]] * len(swaps)))
    return Size(scale * norm, scale * reach + dust, dust), advice
