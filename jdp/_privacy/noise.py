"""Gaussian noise in which each value depends only on the key, the leaf and the index."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdp._privacy import tails
from jdp._privacy.streams import threefry

_WORD = 2**32

# A Padé approximant of sin(x) / x in powers of x², good to 1e-9 for |x| ≤ π/2.
_ABOVE = (1, -29593 / 207636, 34911 / 7613320, -479249 / 11511339840)
_BELOW = (1, 1671 / 69212, 97 / 351384, 2623 / 1644477120)


def _polynomial(coefficients: Sequence[float], x: jax.Array) -> Any:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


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


def _count(key: Any) -> Iterator[jax.Array]:
    """0, 1, 2... as values that the compiler cannot fold.

    With a constant for each row of a stack, it would compile each leaf's update separately, at
    20 ms a leaf. This way, leaves of one shape share the code.
    """
    one = jnp.minimum(key[0] | np.uint32(1), np.uint32(1))
    value = one - one
    while True:
        yield value
        value = lax.div(value + one, one)


def _row(stack: jax.Array, row: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(stack, row, keepdims=False, allow_negative_indices=False)


def standard_normal(key: Any, like: Sequence[Any], noise_multiplier: float) -> list[jax.Array]:
    """Independent standard normal noise for each array, with tails fit for the multiplier."""
    # Leaves of one shape share a kernel, because a kernel each would double the compile time.
    alike: dict[Any, list[int]] = {}
    for place, leaf in enumerate(like):
        alike.setdefault((leaf.shape, leaf.dtype), []).append(place)
    noise: dict[int, jax.Array] = {}
    for (shape, dtype), places in alike.items():
        stack = _draw(key, np.uint32(places), shape, dtype, tails.draws(noise_multiplier))
        for place, row in zip(places, _count(key), strict=False):
            noise[place] = stack[0] if len(places) == 1 else _row(stack, row)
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
