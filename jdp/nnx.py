"""Flax NNX modules for `jdp.bilinear`, `jdp.gather` and `jdp.affine`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.nn import initializers

from jdp import _ops
from jdp._ops import layers
from jdp._types import Array, ArrayLike, DTypeLike

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ImportError('jdp.nnx needs Flax: install it with `pip install "flax>=0.12"`.') from error
except ImportError as error:
    raise ImportError(
        f"Flax's NNX does not import with JAX {jax.__version__}. Upgrade Flax, or install jdp with "
        "its `flax` extra, which picks a JAX that Flax supports."
    ) from error

__all__ = ["Affine", "Bilinear", "Gather"]


class Bilinear(nnx.Module):
    """`jdp.bilinear` with a `weight` of shape `[out, in1, in2]` and a `bias`.

    Args:
        in1_features: The number of features of the first input.
        in2_features: The number of features of the second input.
        out_features: The number of output features.
        use_bias: Whether to add a bias.
        dtype: The dtype of the computation. By default, that of inputs and parameters promoted.
        param_dtype: The dtype of the parameters.
        weight_init: The weight's initializer. By default its variance is `1 / (in1 * in2)`.
        bias_init: The bias's initializer.
        rngs: The source of the initializers' keys.

    Example:
        >>> import jax.numpy as jnp, jdp.nnx
        >>> from flax import nnx
        >>> jdp.nnx.Bilinear(2, 3, 4, rngs=nnx.Rngs(0))(jnp.ones(2), jnp.ones(3)).shape
        (4,)
    """

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        weight_init: initializers.Initializer = layers.bilinear_init,
        bias_init: initializers.Initializer = initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        shape = layers.sizes(
            out_features=out_features, in1_features=in1_features, in2_features=in2_features
        )
        self.dtype = dtype
        self.weight = nnx.Param(weight_init(rngs.params(), shape, param_dtype))
        bias = nnx.Param(bias_init(rngs.params(), shape[:1], param_dtype)) if use_bias else None
        self.bias = nnx.data(bias)

    def __call__(self, x1: ArrayLike, x2: ArrayLike) -> Array:
        """Maps `[..., in1_features]` and `[..., in2_features]` to `[..., out_features]`."""
        bias = None if self.bias is None else self.bias[...]
        return _ops.bilinear(*layers.cast(self.dtype, x1, x2, self.weight[...], bias))


class Gather(nnx.Module):
    """`jdp.gather` from the rows of a `weight` of shape `[num_embeddings, features]`.

    Args:
        num_embeddings: The number of rows.
        features: The length of a row.
        dtype: The dtype of the result. By default, that of the weight.
        param_dtype: The dtype of the weight.
        weight_init: The weight's initializer. By default its variance is `1 / features`.
        rngs: The source of the initializer's key.

    Example:
        >>> import jax.numpy as jnp, jdp.nnx
        >>> from flax import nnx
        >>> jdp.nnx.Gather(10, 4, rngs=nnx.Rngs(0))(jnp.array([1, 7])).shape
        (2, 4)
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        weight_init: initializers.Initializer = layers.gather_init,
        rngs: nnx.Rngs,
    ) -> None:
        shape = layers.sizes(num_embeddings=num_embeddings, features=features)
        self.dtype = dtype
        self.weight = nnx.Param(weight_init(rngs.params(), shape, param_dtype))

    def __call__(self, indices: ArrayLike | Sequence[object]) -> Array:
        """Maps integers of shape `[...]` to rows of shape `[..., features]`."""
        return jnp.asarray(_ops.gather(self.weight[...], indices), self.dtype)


class Affine(nnx.Module):
    """`jdp.affine` with a `weight` and a `bias` for each channel. It starts as the identity.

    Args:
        num_features: The number of channels.
        axis: The axis of the input that holds the channels.
        use_bias: Whether to add a bias.
        dtype: The dtype of the computation. By default, that of input and parameters promoted.
        param_dtype: The dtype of the parameters.
        weight_init: The weight's initializer.
        bias_init: The bias's initializer.
        rngs: The source of the initializers' keys.

    Example:
        >>> import jax.numpy as jnp, jdp.nnx
        >>> from flax import nnx
        >>> jdp.nnx.Affine(3, rngs=nnx.Rngs(0))(jnp.ones((2, 3))).shape
        (2, 3)
    """

    def __init__(
        self,
        num_features: int,
        *,
        axis: int = -1,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        weight_init: initializers.Initializer = initializers.ones,
        bias_init: initializers.Initializer = initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        shape = layers.sizes(num_features=num_features)
        self.axis, self.dtype = axis, dtype
        self.weight = nnx.Param(weight_init(rngs.params(), shape, param_dtype))
        bias = nnx.Param(bias_init(rngs.params(), shape, param_dtype)) if use_bias else None
        self.bias = nnx.data(bias)

    def __call__(self, x: ArrayLike) -> Array:
        """Scales and shifts each channel of `x`."""
        bias = None if self.bias is None else self.bias[...]
        inputs, scale, shift = layers.cast(self.dtype, x, self.weight[...], bias)
        return _ops.affine(inputs, scale, shift, self.axis)
