"""Gaussian noise in which each value depends only on the key, the leaf and the index."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jdp._privacy import tails
from jdp._privacy.streams import threefry

_WORD = 2**32

# Leaves of up to this many values are drawn together, in rows of `_ROW`. The pool is not split
# over devices, so when there are several it takes only vectors that are not split either.
_SMALL, _ROW = 2**15, 64

# A Padé approximant of sin(x) / x in powers of x², good to 1e-9 for |x| ≤ π/2.
_ABOVE = (1, -29593 / 207636, 34911 / 7613320, -479249 / 11511339840)
_BELOW = (1, 1671 / 69212, 97 / 351384, 2623 / 1644477120)


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def normal_from_bits(words: Sequence[jax.Array], dtype: Any) -> jax.Array:
    """A standard normal value from 128 bits, by Box–Muller: 104 for the radius, 24 for the angle.

    Only one of the pair is used. That keeps the function elementwise, so it fuses and shards.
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


def index_words(shape: tuple[int, ...]) -> list[jax.Array]:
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


def _normal(key: Any, counter: Sequence[Any], dtype: Any, draws: int) -> jax.Array:
    """The noise at a counter of three words: two for the index, and the leaf's place."""

    def one(draw: Any) -> jax.Array:
        return normal_from_bits(threefry(key, [*counter, jnp.uint32(draw)]), dtype)

    if draws == 1:
        return one(0)
    zeros = jnp.zeros_like(counter[0] + counter[2] + key[0], dtype)
    return lax.fori_loop(0, draws, lambda i, total: total + one(i), zeros) / math.sqrt(draws)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _draw(key: Any, leaves: Any, shape: tuple[int, ...], dtype: Any, draws: int) -> jax.Array:
    """Noise for several leaves of one shape, stacked."""
    if any(size > _WORD for size in shape):
        size = math.prod(shape)
        flat = _draw(key, leaves, (-(-size // _WORD), _WORD), dtype, draws).reshape(len(leaves), -1)
        return flat[:, :size].reshape(len(leaves), *shape)
    counter = [*index_words(shape), leaves.reshape(-1, *(1,) * len(shape))]
    return _normal(key, counter, dtype, draws)


def _offsets(key: Any, heights: Iterable[int]) -> Iterator[jax.Array]:
    """The running sum of the heights, from zero, as values that the compiler cannot fold.

    With a constant for each leaf's place in an array, it would compile each leaf's update
    separately, at 20 ms a leaf. This way, leaves of one shape share the code.
    """
    odd = key[0] | np.uint32(1)
    one, top = lax.div(odd, odd), lax.rem(odd, odd)
    for height in heights:
        yield top
        top = lax.div(top + np.uint32(height), one)


def _rows(array: jax.Array, top: jax.Array, height: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, top, height, allow_negative_indices=False)


def _draw_pool(key: Any, like: dict[int, Any], dtype: Any, draws: int) -> dict[int, jax.Array]:
    """Noise for small leaves of any shapes, from one array in which each takes whole rows."""
    heights = {place: -(-leaf.size // _ROW) for place, leaf in like.items()}
    leaves = np.repeat(np.array(list(heights), np.uint32), list(heights.values()))[:, None]
    starts = np.concatenate([_ROW * np.arange(n, dtype=np.uint32) for n in heights.values()])
    index = starts[:, None] + lax.broadcasted_iota(jnp.uint32, (len(starts), _ROW), 1)
    pool = _normal(key, [index, np.uint32(0), leaves], dtype, draws)
    noise, tops = {}, _offsets(key, heights.values())
    for (place, leaf), top in zip(like.items(), tops, strict=False):
        noise[place] = _rows(pool, top, heights[place]).ravel()[: leaf.size].reshape(leaf.shape)
    return noise


def standard_normal(
    key: Any,
    like: Sequence[Any],
    noise_multiplier: float,
    layouts: Sequence[Hashable] | None = None,
) -> list[jax.Array]:
    """Independent standard normal noise for each array, with tails fit for the multiplier.

    Each copy of the generator takes a tenth of a second to compile, so arrays share one where
    they can, which does not change their values. A stack has one sharding, so only arrays with
    equal `layouts` are stacked.
    """
    draws = tails.draws(noise_multiplier)
    pools: dict[Any, dict[int, Any]] = {}
    stacks: dict[Any, list[int]] = {}
    for place, leaf in enumerate(like):
        layout = layouts[place] if layouts else PartitionSpec()
        is_whole = isinstance(layout, PartitionSpec) and not any(layout)
        if 0 < leaf.size <= _SMALL and (jax.device_count() == 1 or (is_whole and leaf.ndim < 2)):
            pools.setdefault(leaf.dtype, {})[place] = leaf
        else:
            stacks.setdefault((leaf.shape, leaf.dtype, layout), []).append(place)
    noise: dict[int, jax.Array] = {}
    for dtype, pool in pools.items():
        noise.update(_draw_pool(key, pool, dtype, draws))
    for (shape, dtype, _), places in stacks.items():
        stack = _draw(key, np.array(places, np.uint32), shape, dtype, draws)
        for place, top in zip(places, _offsets(key, itertools.repeat(1)), strict=False):
            noise[place] = stack[0] if len(places) == 1 else _rows(stack, top, 1)[0]
    return [noise[place] for place in range(len(like))]


def correlate(
    white: jax.Array, history: jax.Array, strategy: jax.Array, step: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The next row of C⁻¹z for a banded Toeplitz C, and the history with it put in.

    `history` is a ring of the last rows. C is scaled to unit norm here, so that the size of the
    coefficients cannot change the amount of noise.
    """
    strategy = (strategy / jnp.linalg.norm(strategy)).astype(white.dtype)
    kept = len(history)
    ages = (step - 1 - jnp.arange(kept, dtype=step.dtype)) % kept
    earlier = jnp.tensordot(strategy[1:][ages], history, 1, precision="highest")
    row = (white - earlier) / strategy[0]
    return row, lax.dynamic_update_index_in_dim(history, row, step % kept, 0)
