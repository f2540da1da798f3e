"""The secret, and the independent streams of randomness that come from it."""

import enum
import hashlib
import itertools
import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback, multihost_utils

# The constants of Threefry-4x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_PARITY = np.uint32(0x1BD11BDA)


class Stream(enum.IntEnum):
    NOISE = 1
    SAMPLING = 2
    GROUPS = 3
    MODEL = 4
    RUN = 5
    CANARIES = 6
    MEMBERS = 7


def threefry(key: Any, counter: Sequence[Any]) -> tuple[Any, ...]:
    """Threefry-4x32-20 of four uint32 counter words, elementwise, on NumPy or JAX arrays.

    JAX has this generator too, but only behind an interface that picks the counters and keeps 32
    of the 128 bits. Here a value's counter is its index, whatever the sharding or JAX's settings.
    """
    keys = [key[0], key[1], key[2], key[3]]
    keys.append(keys[0] ^ keys[1] ^ keys[2] ^ keys[3] ^ _PARITY)

    def mix(x: Any, y: Any, turn: int) -> tuple[Any, Any]:
        x = x + y
        return x, ((y << np.uint32(turn)) | (y >> np.uint32(32 - turn))) ^ x

    with np.errstate(over="ignore"):
        a, b, c, d = (word + k for word, k in zip(counter, keys, strict=False))
        for step in range(20):
            first, second = _ROTATIONS[step % 8]
            (a, d), (c, b) = mix(a, b, first), mix(c, d, second)
            if step % 4 == 3:
                n = step // 4 + 1
                a, b, c, d = (word + keys[(n + i) % 5] for i, word in enumerate((a, b, c, d)))
                d = d + np.uint32(n)
    return a, b, c, d


def derive(key: Any, stream: Stream, step: Any = 0, nonce: Any = (0, 0)) -> Any:
    """The 128-bit key of one stream at one step."""
    if isinstance(key, np.ndarray):
        return np.array(threefry(key, list(np.array([stream, step, *nonce], np.uint32))))
    # Four lanes that each keep one word compile to one kernel. Stacked scalars take dozens.
    lanes = jnp.arange(4, dtype=jnp.int32)
    words = [jnp.asarray(word).astype(jnp.uint32) for word in (int(stream), step, *nonce)]
    counter = [jnp.broadcast_to(word, lanes.shape) for word in words]
    return jax.lax.select_n(lanes, *threefry(key, counter))


@jax.custom_batching.custom_vmap
def apart(key: Any, sums: Any) -> Any:
    """The key, except that each member of a `vmap` over different sums gets one of its own.

    A sweep that starts from shared parameters has one state, and so one secret, for all its runs.
    With the same noise, the difference of two of them would have none.
    """
    return key


@apart.def_vmap
def _apart_for_each(size: int, is_mapped: Any, key: Any, sums: Any) -> tuple[Any, bool]:
    if not is_mapped[0]:
        each = jax.vmap(lambda key, member: derive(key, Stream.MEMBERS, member), (0, None))
        keys = jax.vmap(each, (None, 0))(key.reshape(-1, 4), jnp.arange(size))
        key = keys.reshape(size, *key.shape)
    return apart(key, sums), True  # Again, for any vmap further out.


def key_from(secret: Any) -> np.ndarray:
    """The key for a secret that the user fixed. Every bit of the secret counts."""
    if isinstance(secret, numbers.Integral) and not isinstance(secret, bool):
        value = int(secret)
        material = b"int" + value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    elif isinstance(secret, bytes | bytearray) and secret:
        material = b"bytes" + bytes(secret)
    else:
        raise TypeError(
            f"secret must be an int or non-empty bytes, but it is of type {type(secret).__name__}. "
            "Leave it out to get one from the operating system."
        )
    return np.frombuffer(hashlib.blake2b(material, digest_size=16).digest(), "<u4").copy()


def _urandom(words: int) -> np.ndarray:
    return np.frombuffer(os.urandom(4 * words), np.uint32).copy()


def agreed(words: int) -> np.ndarray:
    """Fresh words from the operating system, the same in every process."""
    if jax.process_count() == 1:
        return _urandom(words)
    return np.asarray(multihost_utils.broadcast_one_to_all(_urandom(words)), np.uint32)


def _key_source() -> Callable[[Any], np.ndarray]:
    """A host function that gives a new key on each call, and the same keys in every process."""
    if jax.process_count() == 1:
        return lambda _: _urandom(4)
    # A callback cannot communicate, and under a jit on local devices each process runs its own.
    with jax.core.eval_context():
        seed, calls = agreed(4), itertools.count()
    return lambda _: key_from(seed.tobytes() + next(calls).to_bytes(8, "little"))


def fresh_key(params: Any) -> Any:
    """A key from the operating system, new on each call even when the call is compiled."""
    traced = [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.core.Tracer)]
    operand = jnp.zeros(())
    if not traced and not isinstance(operand + 0, jax.core.Tracer):
        return agreed(4)
    # Depending on the parameters gives each member of a vmapped ensemble its own key.
    for leaf in traced:
        operand = operand + jnp.any(jax.lax.stop_gradient(leaf) != 0).astype(operand.dtype)
    return io_callback(_key_source(), jax.ShapeDtypeStruct((4,), np.uint32), operand)


def run_name(key: np.ndarray) -> str:
    """A one-way name for the run with this secret. It is slow, to hinder guessing a fixed one."""
    return hashlib.pbkdf2_hmac("sha256", key.astype("<u4").tobytes(), b"jdp run", 20_000, 16).hex()
