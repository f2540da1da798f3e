"""The one pass over a gradient's factors that its ghost norm needs: their Gram matrices.

Each result comes with a bound on its rounding, which `bounds` turns into an allowance. An inner
product x·y of n terms is off by at most n roundings of ‖x‖ ‖y‖. So a wide one is taken in chunks:
k chunks of n / k terms are off by at most n / k + k.

Every result here has the leading axes [G, B], the order in which a loop over layers stores them. B
is always a batch axis of the products, so no example's factors meet another's.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdp._core.factored import cpu, matmul, mesh, pairs, rounding
from jdp._core.factored.blocks import Block, Factors, Layout, is_index, owners_along, split_window
from jdp._core.factored.held import DIRECTION_NORM, Held
from jdp._core.factored.matmul import MatmulMode
from jdp._core.factored.pairs import FactorNorms, Gram, PairSums
from jdp._core.factored.patches import Geometry
from jdp._types import Array, ArrayLike, PyTree

Result = TypeVar("Result")

# The next five numbers only choose the length of a chunk. Whatever that is, its error is charged,
# so they trade speed against how much is clipped, and cannot break the bound.

# The error allowed for a Gram matrix grows with the length of a chunk times the number of
# positions. While that is at most these, it seldom changes an ordinary norm in float32, and adds at
# most 1.6% to one in 16 bits. Cutting chunks costs a copy of the factor.
_CHUNK_TIMES_POSITIONS = 100_000
_NARROW_CHUNK_TIMES_POSITIONS = 2**18
_SHORTEST_CHUNK = 256

# One factor's errors count as far as the other's positions are parallel. Cotangents are much nearer
# to orthogonal than activations are, so activations may have chunks this many times as long.
_LONGER_FOR_ACTIVATIONS = 8

# With so few positions the copy is cheap, and short chunks keep partly cancelled norms exact.
_FEW_POSITIONS = 8

# Whatever an inner product loses to underflow counts as this many more roundings.
_UNDERFLOW_ROUNDINGS = 8


class BlockGrams(NamedTuple):
    """What is left of the inner products within a block, once the [T, T] matrices are summed."""

    factor_norms: list[list[FactorNorms]]
    """For each term, those of each factor, the widest last."""
    own_pairs: list[PairSums]
    """Of each term with itself. There are none if positions are orthogonal."""
    cross_pairs: list[PairSums]
    """Of each pair of terms, in the order of `itertools.combinations`."""
    with_common: list[Array]
    """For each term, each position's inner product with the direction of the common part."""
    kept_share: Gram | None
    """Under a mask on the weight, the squared norm over what it would be without the mask."""
    scales_wider: ArrayLike | None
    """As in `Block`."""

    @property
    def is_orthogonal(self) -> bool:
        return not self.own_pairs


class CommonNorm(NamedTuple):
    """The size of a gradient's common part, which is `scale` times a direction."""

    scale: Array
    direction_norm: Array
    square_roundings: ArrayLike
    """The error of its squared norm."""
    product_roundings: ArrayLike
    """The error of its inner product with one position."""
    underflow: ArrayLike
    """What underflow can do to an example's own multiple of it."""


class Grams(NamedTuple):
    """All that is needed of a gradient to bound its norm.

    Even the counts of roundings are arrays, so that gradients of different widths can be stacked.
    """

    blocks: list[BlockGrams]
    root_size: ArrayLike
    """The root of the parameter's number of entries."""
    common: CommonNorm | None


def chunk_count(width: int, positions: int, mode: MatmulMode, of_activations: bool) -> int:
    """The number of chunks that inner products of this width are taken in."""
    allowed = _NARROW_CHUNK_TIMES_POSITIONS if mode.is_narrow else _CHUNK_TIMES_POSITIONS
    longest = allowed // positions if positions > _FEW_POSITIONS else 0
    # The error n / k + k is least at chunks of √n, so shorter ones gain nothing.
    longest = max(longest, _SHORTEST_CHUNK, math.isqrt(width))
    longest = min(longest, rounding.LONGEST_SUM)
    if of_activations:
        longest = min(_LONGER_FOR_ACTIVATIONS * longest, 2 * rounding.LONGEST_SUM)
    return rounding.chunk_count(width, longest)


def _with_underflow(roundings: int, width: int, dtype: np.dtype) -> tuple[ArrayLike, ArrayLike]:
    """The roundings and the floor of a `Gram`, from the roundings that it has without underflow.

    Underflow is an absolute error. The floor makes every squared norm so large that this is no more
    than a few roundings of it, and so can be charged as a relative one.
    """
    lost = 2 * width * rounding.tiny(dtype)  # In each product and each addition.
    floor = lost / (_UNDERFLOW_ROUNDINGS * rounding.roundoff(dtype))
    return dtype.type(roundings + _UNDERFLOW_ROUNDINGS), dtype.type(floor)


def _inner_products(mode: MatmulMode, sides: Factors) -> Array:
    """[..., T, d] and [..., S, d] give [..., T, S]. One side alone stands for both."""
    *leading, _, last = range(sides[0].ndim)
    return matmul.product(mode, sides[0], sides[-1], (((last,), (last,)), (leading, leading)))


def _in_chunks(mode: MatmulMode, sides: Factors, count: int) -> Array:
    """`_inner_products`, as a sum over chunks of the last axis."""
    chunked = tuple(rounding.chunks(side, count) for side in sides)  # [..., T, count, length]
    chunk_axis = sides[0].ndim - 1

    def at_once(chunked: Factors) -> Array:
        parts = _inner_products(mode, tuple(side.swapaxes(-2, -3) for side in chunked))
        # The compiler would merge the product and the sum into one long sum again. The barrier
        # stops that on an accelerator. A CPU drops barriers, and is stopped by the `where`.
        parts = lax.optimization_barrier(parts)
        total = jnp.where(jnp.isfinite(parts), parts, jnp.nan).sum(-3)
        return lax.optimization_barrier(total)  # So that the parts are freed at once.

    def in_turn(chunked: Factors) -> Array:
        def add(total: Array, chunk: Factors) -> tuple[Array, None]:
            return total + _inner_products(mode, tuple(side.squeeze(-2) for side in chunk)), None

        zeros = mesh.zeros_like(jax.eval_shape(at_once, chunked))
        total, _ = cpu.scan(add, zeros, chunked, chunk_axis)
        return total

    if not cpu.should_loop(chunked, chunk_axis):
        return at_once(chunked)
    return lax.platform_dependent(chunked, cpu=in_turn, default=at_once)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _gram(left: Array, right: Array, mode: MatmulMode, is_same: bool, of_activations: bool) -> Gram:
    """The Gram matrix of two factors. `is_same` says that they are one, which saves a copy."""
    left, right = left.swapaxes(0, 1), right.swapaxes(0, 1)
    dtype = mode.accumulator

    # With a one-hot vector, an inner product is a comparison or a look-up, and so is exact. An
    # index of −1 is treated as any other, since the float factors beside it are zero.
    if is_index(left) and is_index(right):
        return Gram((left[..., :, None] == right[..., None, :]).astype(dtype))
    if is_index(left):
        picked = jnp.take_along_axis(right, left[..., None, :], axis=-1, mode="clip")
        return Gram(picked.swapaxes(-1, -2).astype(dtype))
    if is_index(right):
        picked = jnp.take_along_axis(left, right[..., None, :], axis=-1, mode="clip")
        return Gram(picked.astype(dtype))

    width = left.shape[-1]
    count = chunk_count(width, max(left.shape[-2], right.shape[-2]), mode, of_activations)

    def multiply(sides: Factors) -> Array:
        if count > 1:
            return _in_chunks(mode, sides, count)
        return cpu.by_examples(functools.partial(_inner_products, mode), sides)

    def multiply_stack(sides: Factors) -> Array:
        if len(sides[0]) == 1:
            # A stack of one is left out of the product, which then has a single batch axis.
            return multiply(tuple(side[0] for side in sides))[None]
        return multiply(sides)

    products = cpu.by_layer(multiply_stack, (left,) if is_same else (left, right))
    roundings = math.ceil(width / count) + count
    return Gram(products, *_with_underflow(roundings, width, dtype))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _gram_of_patches(images: Array, geometry: Geometry, mode: MatmulMode) -> Gram:
    """The Gram matrix of a convolution's patches, from that of its pixels."""
    *grid, channels = geometry.shape
    pixels = images.reshape(len(images), 1, math.prod(grid), channels)
    of_pixels = _gram(pixels, pixels, mode, True, False)
    products = jax.vmap(geometry.patch_products)(of_pixels.products[0])[None]
    # Each of the kernel's taps is a chunk of a patch, so the errors add up as those of chunks do.
    taps = math.prod(geometry.taps)
    return Gram(products, of_pixels.roundings + taps, of_pixels.floor * taps)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _norms_without_gram(factor: Array, mode: MatmulMode, is_only_float: bool) -> FactorNorms:
    """A factor's norms, where positions are orthogonal and only the diagonal is needed."""
    factor = factor.swapaxes(0, 1)
    dtype = mode.accumulator
    if is_index(factor):
        return pairs.from_squares(jnp.ones(factor.shape, dtype), None, None)

    *leading, width = factor.shape
    rows = factor.reshape(*(size for size in leading if size != 1), width)
    roundings = rounding.roundings(width)
    if is_only_float:
        # Such a factor has the whole range of a gradient, which its square would leave.
        norms = rounding.l2_norm(rows, rows.ndim - 1, dtype).reshape(leading)
        with_floor = norms + rounding.norm_underflow(width, dtype)
        shares = jnp.square(norms / with_floor)
        return FactorNorms(with_floor, shares, dtype.type(roundings + _UNDERFLOW_ROUNDINGS))
    squares = rounding.total(jnp.square(rows.astype(dtype)), rows.ndim - 1)
    return pairs.from_squares(squares.reshape(leading), *_with_underflow(roundings, width, dtype))


def _scales_along(place: int, scales: Array, layout: Layout, factors: int) -> Array:
    """Each example's scales of the common part, as [G, B, d] along the factor they vary with."""
    others = [other for other in range(factors) if other != place]

    def one_example(scales: Array) -> Array:
        window = split_window(jnp.broadcast_to(scales, layout.shape), layout, [place, *others])
        # They are constant along the other factors, so the first entry stands for all.
        return window[(slice(None), slice(None), *(0 for _ in others))]

    return jax.vmap(one_example, out_axes=1)(scales)


def _products_with_common(
    term: Factors, layout: Layout, direction: Array, scales: Array | None, mode: MatmulMode
) -> Array:
    """Each position's inner product with an array W: aₜᵀ W gₜ, if there are two factors.

    Each example may multiply W by `scales` of its own, which vary along one factor at most.
    """
    factors = [factor.swapaxes(0, 1) for factor in term]
    dtype = mode.accumulator
    varied = set() if scales is None else owners_along(layout, scales.shape[1:])

    # One factor meets W in a look-up or a matrix product. An index must be that one. Otherwise it
    # is the widest that the scales leave alone, since scaling it would spoil it as an operand.
    def priority(place: int) -> tuple[bool, bool, int, int]:
        return is_index(term[place]), place not in varied, layout.size(place), place

    first = max(range(len(term)), key=priority)
    others = [place for place in range(len(term)) if place != first]
    window = split_window(direction, layout, [first, *others])
    if is_index(term[first]):
        look_up = jax.vmap(lambda table, index: table.at[index].get(mode="clip"))
        rows = look_up(window, factors[first])
    else:
        rows = matmul.product(mode, factors[first], window, (((3,), (1,)), ((0,), (0,))))

    # Scaling W along a factor's axis is the same as scaling that factor.
    if scales is not None:
        # If they vary along no factor, any of the others can take them.
        (place,) = varied or {others[0]}
        along = _scales_along(place, scales, layout, len(term))
        if place == first:
            # An index cannot be scaled, so the scale that it picks goes into a neighbour.
            picked = jnp.take_along_axis(along, factors[first], 2, mode="clip")
            factors[others[0]] = factors[others[0]].astype(dtype) * picked[..., None]
        else:
            factors[place] = factors[place].astype(dtype) * along[:, :, None]

    for place in reversed(others):
        factor = jnp.expand_dims(factors[place], tuple(range(3, rows.ndim - 1)))
        rows = (rows.astype(dtype) * factor.astype(dtype)).sum(-1)
    return rows


def _kept_share(term: Factors, norms: list[FactorNorms], mask: Array) -> Gram:
    """Σᵢⱼ maskᵢⱼ² aᵢ² gⱼ², for two factors at one position, each scaled to a norm of one.

    All that is added is positive, so the errors are relative to the result.
    """
    dtype = mask.dtype
    left, right = (
        jnp.square(factor.swapaxes(0, 1).astype(dtype) * (1 / norm.values)[..., None])
        for factor, norm in zip(term, norms, strict=True)
    )
    axes = ((3,), (2,)), ((0,), (0,))
    rows = lax.dot_general(right, jnp.square(mask), axes, lax.Precision.HIGHEST)

    _, height, width = mask.shape
    # Two roundings for each addition, since a product may truncate, and some for the squares.
    roundings = 2 * (height + width) + 32
    lost = 8 * height * width * rounding.tiny(dtype)  # In up to eight operations for each entry.
    return Gram((rows * left).sum(-1), dtype.type(roundings), dtype.type(lost))


def _common_norm(gradient: Held) -> tuple[CommonNorm, Array | None]:
    """The size of the common part, and any scales of each example's own, divided by that size."""
    assert gradient.common is not None
    scale, direction = gradient.common
    dtype = gradient.mode.accumulator
    number = dtype.type

    # `_products_with_common` adds along each float factor in turn, without chunks.
    widths = [
        sum(block.layout.size(place) for place, factor in enumerate(term) if not is_index(factor))
        for block in gradient.blocks
        for term in block.terms
    ]
    product_roundings = max(widths, default=0) + _UNDERFLOW_ROUNDINGS
    # `held` has scaled the direction, so its squares are in range.
    squares = jnp.square(direction.astype(dtype))
    if scale.ndim == 0:
        norm = jnp.sqrt(rounding.total(squares, 0))
        roundings = number(rounding.roundings(squares.size))
        return CommonNorm(scale, norm, roundings, number(product_roundings), number(0)), None

    # Each example has a scale for each column, so its part has a norm of its own. That norm becomes
    # the scale, which leaves a direction of norm one, or of zeros.
    squares = rounding.by_column(squares, scale.shape[1:])
    column_norms = scale.reshape(len(scale), -1) * jnp.sqrt(rounding.total(squares, 1))[None]
    norm = rounding.l2_norm(column_norms, 1, dtype) + rounding.norm_underflow(len(squares), dtype)
    common = CommonNorm(
        scale=norm,
        direction_norm=(scale != 0).reshape(len(scale), -1).any(1).astype(dtype),
        # The 16 and the 4 are for the roots, and for multiplying by the scales.
        square_roundings=number(sum(map(rounding.roundings, squares.shape)) + 16),
        product_roundings=number(product_roundings + 4),
        # A scale that is flushed to zero takes its whole column with it.
        underflow=number(16 * DIRECTION_NORM * math.sqrt(squares.size) * rounding.tiny(dtype)),
    )
    return common, scale * rounding.with_trailing_axes(1 / norm, scale)


class GramCache:
    """Takes inner products, once for a factor that weights share, as queries and keys do."""

    def __init__(self) -> None:
        self._done: dict[Hashable, tuple[object, PyTree]] = {}

    def grams_of(self, gradient: Held) -> Grams:
        """All the inner products that a gradient's norm needs."""
        common, scales = (None, None) if gradient.common is None else _common_norm(gradient)
        blocks = [self._block_grams(block, gradient, scales) for block in gradient.blocks]
        root_size = gradient.mode.accumulator.type(math.sqrt(math.prod(gradient.shape)))
        return Grams(blocks, root_size, common)

    def _once(self, function: Callable[..., Result], arrays: PyTree, *static: Hashable) -> Result:
        """`function(*arrays, *static)`, or its earlier result for the very same arrays."""
        key = function, *map(id, arrays), *static
        if key not in self._done:
            # The arrays are kept, since an id lasts only as long as they do.
            self._done[key] = function(*arrays, *static), arrays
        result, _ = self._done[key]
        return cast(Result, result)

    def _block_grams(self, block: Block, gradient: Held, scales: Array | None) -> BlockGrams:
        mode = gradient.mode
        terms = block.with_patches_cut().terms
        # `bounds` and `sums` agree on which factor is the widest by this order.
        order = sorted(range(len(terms[0])), key=block.layout.size)

        def gram(i: int, j: int, place: int) -> Gram:
            patches = block.patches
            if patches is not None and patches.place == place and patches.overlap_much:
                images = block.terms[0][place]
                return self._once(_gram_of_patches, (images,), patches.geometry, mode)
            sides = terms[i][place], terms[j][place]
            return self._once(_gram, sides, mode, i == j, block.holds_activations(place))

        def grams(i: int, j: int) -> list[Gram]:
            return [gram(i, j, place) for place in order]

        def factor_norms(i: int) -> list[FactorNorms]:
            if not block.is_orthogonal:
                return [self._once(pairs.diagonal, (matrix,)) for matrix in grams(i, i)]
            factors = [terms[i][place] for place in order]
            one_float = sum(not is_index(factor) for factor in factors) == 1
            return [self._once(_norms_without_gram, (f,), mode, one_float) for f in factors]

        numbers = range(len(terms))
        norms = [factor_norms(i) for i in numbers]

        def pair_sums(i: int, j: int) -> PairSums:
            row_norms = [factor.values for factor in norms[i]]
            column_norms = [factor.values for factor in norms[j]]
            return pairs.pair_sums(grams(i, j), row_norms, column_norms, mode)

        own_pairs, cross_pairs = [], []
        if not block.is_orthogonal:
            own_pairs = [pair_sums(i, i) for i in numbers]
            cross_pairs = [pair_sums(i, j) for i, j in itertools.combinations(numbers, 2)]

        kept_share = None
        if gradient.weight_mask is not None:
            mask = split_window(gradient.weight_mask, block.layout, order)
            kept_share = _kept_share(tuple(terms[0][place] for place in order), norms[0], mask)

        with_common = []
        if gradient.common is not None:
            direction = gradient.common.direction
            for term in terms:
                with_common.append(
                    _products_with_common(term, block.layout, direction, scales, mode)
                )

        scales_wider = None if block.scales_wider is None else np.bool_(block.scales_wider)
        return BlockGrams(norms, own_pairs, cross_pairs, with_common, kept_share, scales_wider)
