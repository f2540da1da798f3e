"""What a generator must supply, and the independent streams of keys that come from one."""

import abc
import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jdp._types import AnyArray, ArrayLike, PyTree, Words

NO_NONCE = np.zeros(2, np.uint32)


class Stream(enum.IntEnum):
    NOISE = 1
    SAMPLING = 2
    GROUPS = 3
    MODEL = 4
    RUN = 5
    CANARIES = 6
    MEMBERS = 7


class Generator(abc.ABC):
    """A keyed function from counters to bits. Instances must be hashable."""

    @abc.abstractmethod
    def block(self, key: Words, counter: Sequence[AnyArray]) -> Sequence[AnyArray]:
        """Four uint32 words from four, elementwise, on NumPy or JAX arrays.

        Without the key, they must not be distinguishable from random.
        """

    @abc.abstractmethod
    def on_host(self, key: Words) -> np.random.Generator:
        """A stream for NumPy's samplers."""

    def derive(
        self, key: Words, stream: Stream, step: ArrayLike = 0, nonce: Words = NO_NONCE
    ) -> Words:
        """The key of one stream at one step."""
        if isinstance(key, np.ndarray):
            return np.array(self.block(key, list(np.array([stream, step, *nonce], np.uint32))))
        # Four lanes that each keep one word compile to one kernel. Stacked scalars take dozens.
        lanes = jnp.arange(4, dtype=jnp.int32)
        words = [jnp.asarray(word).astype(jnp.uint32) for word in (int(stream), step, *nonce)]
        return jax.lax.select_n(lanes, *self.block(key, [jnp.broadcast_to(w, 4) for w in words]))

    def apart(self, key: Words, sums: PyTree) -> Words:
        """The key, except that each member of a `vmap` over different sums gets one of its own.

        A sweep that starts from shared parameters has one state, and so one secret, for all its
        runs. With the same noise, the difference of two of them would have none.
        """
        same = jax.custom_batching.custom_vmap(lambda key, sums: key)

        @same.def_vmap
        def for_each(size: int, mapped: PyTree, key: Words, sums: PyTree) -> tuple[Words, bool]:
            if not mapped[0]:
                each = jax.vmap(lambda key, i: self.derive(key, Stream.MEMBERS, i), (0, None))
                keys = jax.vmap(each, (None, 0))(key.reshape(-1, 4), jnp.arange(size))
                key = keys.reshape(size, *key.shape)
            return same(key, sums), True  # Again, for any vmap further out.

        return same(key, sums)
