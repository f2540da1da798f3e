"""Names for the kinds of value that jdp passes around."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax import Array as Array
from jax.tree_util import PyTreeDef as PyTreeDef
from jax.typing import ArrayLike as ArrayLike
from jax.typing import DTypeLike as DTypeLike

# Any class can be registered as a node of a pytree, so no static type describes one.
PyTree: TypeAlias = Any
Params: TypeAlias = PyTree
"""Real float arrays."""
Example: TypeAlias = PyTree
"""One record's arrays."""
Examples: TypeAlias = PyTree
"""Arrays shaped [B, ...], with a row for each example."""
Grads: TypeAlias = PyTree
"""The structure of the parameters, with a `PerExample` or a `Clipped` for each leaf."""
OptState: TypeAlias = PyTree
"""An optax state, or a Flax `TrainState` or `nnx.Optimizer` that holds one."""

AnyArray: TypeAlias = Array | np.ndarray
Key: TypeAlias = Array
"""A JAX random key, for the model."""
Words: TypeAlias = AnyArray
"""uint32 [n]: a key or a nonce of jdp's own generator."""
Secret: TypeAlias = int | bytes | None
Shape: TypeAlias = tuple[int, ...]
AxisNames: TypeAlias = Hashable | Sequence[Hashable] | None

Loss: TypeAlias = Callable[..., ArrayLike | tuple[ArrayLike, PyTree]]
"""`loss(params, example)` or `loss(params, example, key)`: a scalar, perhaps with more."""
Function: TypeAlias = Callable[..., PyTree]
"""From pytrees of arrays to a pytree of arrays."""
Json: TypeAlias = dict[str, PyTree]
