"""Batches, and the private fields by which a plan recognises its own."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

Array = jax.Array | np.ndarray


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, repr=False)
class Origin:
    """Where a batch came from.

    Every array has one row for each row of the batch, so that whatever shards a batch, or pads
    it further with zeros, can treat all its leaves alike.
    """

    ids: Array
    """uint32 [B, 2]: each record's position plus one, low word first. Zero in the padding."""
    stamp: Array
    """uint32 [B, words]: the same in every row; see `jdp._privacy.stamps`."""
    seed: Array
    """uint32 [B, 2]: the same in every row; secret randomness for the model's keys."""
    plan: str
    """The fingerprint of the plan."""
    on_use: Callable[[], None] | None = dataclasses.field(default=None, compare=False)
    """Tells the plan that the batch was flattened, as it is on its way into any step."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Array]], str]:
        if self.on_use is not None:
            self.on_use()
        names = ("ids", "stamp", "seed")
        return [(GetAttrKey(name), getattr(self, name)) for name in names], self.plan

    @classmethod
    def tree_unflatten(cls, plan: str, arrays: Sequence[Array]) -> "Origin":
        ids, stamp, seed = arrays
        return cls(ids, stamp, seed, plan)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        entries, plan = self.tree_flatten_with_keys()
        return Origin, (*(array for _, array in entries), plan)

    @property
    def sampled(self) -> jax.Array:
        """Which rows hold a record."""
        return jnp.any(self.ids != 0, axis=-1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Examples with a mask. Rows whose mask is false contribute nothing.

    Attributes:
        examples: A pytree of arrays with a leading example axis.
        mask: One boolean for each row.
    """

    examples: Any
    mask: Any
    _origin: Origin | None = dataclasses.field(default=None, repr=False)

    def replace(self, **changes: Any) -> "Batch":
        """Returns a copy with other `examples` or `mask`, which its plan still accepts.

        Row i of the new examples must depend on row i of the old ones alone.
        """
        return dataclasses.replace(self, **changes)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A Batch cannot be unpacked, because its mask must stay with its examples. Pass it "
            "whole, as in jdp.per_example_grad(loss)(params, batch), and unpack each example "
            "inside the loss. To look at the padded arrays, use batch.examples."
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Records:
    """The records of each user in a batch. Their losses are averaged before clipping."""

    values: Any
    """A pytree of arrays shaped [users, records, ...]."""
    mask: Any
    """Booleans shaped [users, records]."""
