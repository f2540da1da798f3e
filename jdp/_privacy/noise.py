"""Gaussian noise in which each value depends only on the key, the leaf and the index."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdp._privacy import tails
from jdp._privacy.streams import threefry

_WORD = 2**32

# The Taylor series of sin(πt) / t, which is within float32 rounding for |t| ≤ ½.
_SINE = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7)]


def normal_from_bits(words: Sequence[jax.Array], dtype: Any) -> jax.Array:
    """A standard normal value from 128 bits, by Box–Muller: 104 for the radius, 24 for the angle.

    Only one of the pair is used. That keeps the function elementwise, so it fuses and shards.
    """
    *radial, last = words
    uniform = (last & np.uint32(0xFF)).astype(dtype) * 2.0**-8 + 2.0**-9
    for word in reversed(radial):
        uniform = (word.astype(dtype) + uniform) * 2.0**-32
    radius = jnp.sqrt(jnp.maximum(-2 * jnp.log(uniform), 0))
    turn = ((last >> np.uint32(8)).astype(dtype) - (2**23 - 0.5)) * 2.0**-24
    if jnp.dtype(dtype).itemsize > 4:
        return radius * jnp.sin(math.pi * turn)
    # XLA's own sine is several times slower on a CPU.
    series = functools.reduce(lambda total, c: total * turn * turn + c, reversed(_SINE))
    return radius * turn * series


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


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _draw(key: Any, leaves: Any, shape: tuple[int, ...], dtype: Any, draws: int) -> jax.Array:
    """Noise for several leaves of one shape, stacked."""
    if any(size > _WORD for size in shape):
        size = math.prod(shape)
        flat = _draw(key, leaves, (-(-size // _WORD), _WORD), dtype, draws).reshape(len(leaves), -1)
        return flat[:, :size].reshape(len(leaves), *shape)
    counter = [*index_words(shape), leaves.reshape(-1, *(1,) * len(shape))]

    def one(draw: Any) -> jax.Array:
        return normal_from_bits(threefry(key, [*counter, jnp.uint32(draw)]), dtype)

    if draws == 1:
        return one(0)
    zeros = jnp.zeros_like(counter[0] + counter[2] + key[0], dtype)
    return lax.fori_loop(0, draws, lambda i, total: total + one(i), zeros) / math.sqrt(draws)


def standard_normal(key: Any, like: Sequence[Any], noise_multiplier: float) -> list[jax.Array]:
    """Independent standard normal noise for each array, with tails fit for the multiplier."""
    # Leaves of one shape share a kernel, because a kernel each would double the compile time.
    alike: dict[Any, list[int]] = {}
    for place, leaf in enumerate(like):
        alike.setdefault((leaf.shape, leaf.dtype), []).append(place)
    noise: dict[int, jax.Array] = {}
    for (shape, dtype), places in alike.items():
        stack = _draw(key, np.uint32(places), shape, dtype, tails.draws(noise_multiplier))
        noise.update(zip(places, jnp.unstack(stack), strict=True))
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
