"""Gaussian noise in which each value depends only on the key, the leaf and the index."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jdp._factored import mesh
from jdp._privacy.accounting import tails
from jdp._privacy.randomness.generator import Generator
from jdp._types import AnyArray, Array, ArrayLike, DTypeLike, Shape, Words

_WORD = 2**32

_ROW = 64

# Leaves of up to this many values are drawn together, in whole rows. The pool is not split over
# devices, so when there are several it takes only vectors that are not split either.
_POOLED = 2**15

# A Padé approximant of sin(x) / x in powers of x², good to 1e-9 for |x| ≤ π/2.
_ABOVE = (1, -29593 / 207636, 34911 / 7613320, -479249 / 11511339840)
_BELOW = (1, 1671 / 69212, 97 / 351384, 2623 / 1644477120)


def _polynomial(coefficients: Sequence[float], x: Array) -> ArrayLike:
    return functools.reduce(lambda total, c: total * x + c, coefficients[::-1])  # type: ignore


def normal_from_bits(words: Sequence[AnyArray], dtype: DTypeLike) -> Array:
    """A standard normal value from 128 bits, by Box–Muller: 104 for the radius, 24 for the angle.

    The point's other coordinate must not be used, though it would halve the cost. Together the two
    show the grid of angles and radii, and so which sum the noise was added to.
    """
    *radial, last = words
    uniform = (last & np.uint32(0xFF)).astype(dtype) * 2.0**-8 + 2.0**-9
    for word in reversed(radial):
        uniform = (word.astype(dtype) + uniform) * 2.0**-32
    radius = jnp.sqrt(jnp.maximum(-2 * jnp.log(uniform), 0))
    angle = ((last >> np.uint32(8)).astype(dtype) - (2**23 - 0.5)) * (math.pi * 2.0**-24)
    # XLA's own sine is several times slower on a CPU. And since XLA does not repeat a division,
    # ending with one keeps it from running the whole generator again for each reader.
    return radius * angle * _polynomial(_ABOVE, angle**2) / _polynomial(_BELOW, angle**2)


def index_words(shape: tuple[int, ...]) -> list[Array]:
    """Two words that tell apart all the entries of a leaf, with a leading axis of size one."""
    words = [jnp.zeros((1, *shape), jnp.uint32)] * 2
    word, stride = 0, 1
    for axis in reversed(range(len(shape))):
        if stride * shape[axis] > _WORD:
            word, stride = word + 1, 1
        index = lax.broadcasted_iota(jnp.uint32, (1, *shape), axis + 1)
        words[word] = words[word] + index * np.uint32(stride % _WORD)
        stride *= shape[axis]
    return words


class _Kind(NamedTuple):
    generator: Generator
    dtype: DTypeLike
    draws: int


def _normal(key: Words, counter: Sequence[AnyArray], kind: _Kind) -> Array:
    """The noise at a counter of three words: two for the index, and the leaf's place."""

    def one(draw: ArrayLike) -> Array:
        words = kind.generator.block(key, [*counter, jnp.uint32(draw)])
        return normal_from_bits(words[:4], kind.dtype)

    if kind.draws == 1:
        return one(0)
    zeros = mesh.zeros_like(jax.eval_shape(one, 0))
    total = lax.fori_loop(0, kind.draws, lambda i, total: total + one(i), zeros)
    return total / math.sqrt(kind.draws)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draw(key: Words, leaves: AnyArray, shape: tuple[int, ...], kind: _Kind) -> Array:
    """Noise for several leaves of one shape, stacked. It is elementwise, so it fuses and shards."""
    if any(size > _WORD for size in shape):
        size = math.prod(shape)
        flat = _draw(key, leaves, (-(-size // _WORD), _WORD), kind).reshape(len(leaves), -1)
        return flat[:, :size].reshape(len(leaves), *shape)
    return _normal(key, [*index_words(shape), leaves.reshape(-1, *(1,) * len(shape))], kind)


def _offsets(key: Words, heights: Iterable[int]) -> Iterator[Array]:
    """The running sum of the heights, from zero, as values that the compiler cannot fold.

    With a constant for each leaf's place in an array, it would compile each leaf's update
    separately, at 20 ms a leaf. This way, leaves of one shape share the code.
    """
    odd = key[0] | np.uint32(1)
    one, top = lax.div(odd, odd), lax.rem(odd, odd)
    for height in heights:
        yield top
        top = lax.div(top + np.uint32(height), one)


def _rows(array: Array, top: Array, height: int) -> Array:
    return lax.dynamic_slice_in_dim(array, top, height, allow_negative_indices=False)


@functools.partial(jax.jit, static_argnums=2)
def _cut(pool: Array, top: Array, shape: Shape) -> Array:
    size = math.prod(shape)
    return _rows(pool, top, -(-size // _ROW)).ravel()[:size].reshape(shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw_pool(key: Words, shapes: tuple[tuple[int, Shape], ...], kind: _Kind) -> dict[int, Array]:
    """Noise for leaves, by place and shape, from one array in which each takes whole rows."""
    heights = {place: -(-math.prod(shape) // _ROW) for place, shape in shapes}
    leaves = np.repeat(np.array(list(heights), np.uint32), list(heights.values()))[:, None]
    starts = np.concatenate([_ROW * np.arange(n, dtype=np.uint32) for n in heights.values()])
    columns = lax.broadcasted_iota(jnp.uint32, (len(starts), _ROW), 1)
    pool = _normal(key, [columns + starts[:, None], np.zeros((), np.uint32), leaves], kind)
    tops = zip(shapes, _offsets(key, heights.values()), strict=False)
    return {place: _cut(pool, top, shape) for (place, shape), top in tops}


def standard_normal(
    generator: Generator,
    key: Words,
    like: Sequence[Array],
    noise_multiplier: float,
    layouts: Sequence[Hashable] | None = None,
) -> list[Array]:
    """Independent standard normal noise for each array, with tails fit for the multiplier.

    Each copy of the generator takes a tenth of a second to compile, so arrays share one where
    they can, which does not change their values. A stack has one sharding, so only arrays with
    equal `layouts` are stacked. The largest stand alone, so that their noise is never stored.
    """
    draws = tails.draws(noise_multiplier)
    pools: dict[_Kind, list[tuple[int, Shape]]] = {}
    stacks: dict[tuple[Shape, _Kind, Hashable], list[int]] = {}
    for place, leaf in enumerate(like):
        layout = layouts[place] if layouts else PartitionSpec()
        kind = _Kind(generator, leaf.dtype, draws)
        is_whole = isinstance(layout, PartitionSpec) and not any(layout)
        if leaf.size > _POOLED:
            stacks[leaf.shape, kind, (None, place)] = [place]
        elif leaf.size and (jax.device_count() == 1 or (is_whole and leaf.ndim < 2)):
            pools.setdefault(kind, []).append((place, leaf.shape))
        else:
            stacks.setdefault((leaf.shape, kind, layout), []).append(place)
    noise: dict[int, Array] = {}
    for kind, pool in pools.items():
        noise.update(_draw_pool(key, tuple(pool), kind))
    for (shape, kind, _), places in stacks.items():
        stack = _draw(key, np.array(places, np.uint32), shape, kind)
        for place, top in zip(places, _offsets(key, itertools.repeat(1)), strict=False):
            noise[place] = stack[0] if len(places) == 1 else _rows(stack, top, 1)[0]
    return [noise[place] for place in range(len(like))]


def coarse(value: Array, deviation: ArrayLike) -> Array:
    """A noisy value on a public grid of about 2⁻¹⁰ deviations, so that its last bits are zero."""
    grid = jnp.ldexp(jnp.ones((), value.dtype), jnp.frexp(deviation)[1] - 11)
    return jnp.round(value / grid) * grid
