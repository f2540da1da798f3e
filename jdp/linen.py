"""Flax Linen modules for `jdp.bilinear`, `jdp.gather` and `jdp.affine`."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.nn import initializers

from jdp import _ops
from jdp._ops import layers
from jdp._ops.operands import canonical_axis
from jdp._types import Array, ArrayLike, DTypeLike

try:
    from flax import linen as nn
except ModuleNotFoundError as error:
    raise ImportError('jdp.linen needs Flax: run `pip install "flax>=0.12"`.') from error

__all__ = ["Affine", "Bilinear", "Gather"]


class Bilinear(nn.Module):
    """`jdp.bilinear` with a `weight` of shape `[features, in1, in2]` and a `bias`.

    Args:
        features: The number of output features.
        use_bias: Whether to add a bias.
        dtype: The dtype of the computation. By default, that of inputs and parameters promoted.
        param_dtype: The dtype of the parameters.
        weight_init: The weight's initializer. By default its variance is `1 / (in1 * in2)`.
        bias_init: The bias's initializer.

    Example:
        >>> import jax, jax.numpy as jnp, jdp.linen
        >>> layer = jdp.linen.Bilinear(4)
        >>> layer.init_with_output(jax.random.key(0), jnp.ones(2), jnp.ones(3))[0].shape
        (4,)
    """

    features: int
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    weight_init: initializers.Initializer = layers.bilinear_init
    bias_init: initializers.Initializer = initializers.zeros

    @nn.compact
    def __call__(self, x1: ArrayLike, x2: ArrayLike) -> Array:
        """Maps `[..., in1]` and `[..., in2]` to `[..., features]`."""
        x1, x2 = jnp.asarray(x1), jnp.asarray(x2)
        if not (x1.ndim and x2.ndim):
            raise ValueError(
                f"x1 and x2 each need a feature axis, but have shapes {x1.shape} and {x2.shape}."
            )
        shape = (*layers.sizes(features=self.features), x1.shape[-1], x2.shape[-1])
        weight = self.param("weight", self.weight_init, shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape[:1], self.param_dtype)
        return _ops.bilinear(*layers.cast(self.dtype, x1, x2, weight, bias))


class Gather(nn.Module):
    """`jdp.gather` from the rows of a `weight` of shape `[num_embeddings, features]`.

    Args:
        num_embeddings: The number of rows.
        features: The length of a row.
        dtype: The dtype of the result. By default, that of the weight.
        param_dtype: The dtype of the weight.
        weight_init: The weight's initializer. By default its variance is `1 / features`.

    Example:
        >>> import jax, jax.numpy as jnp, jdp.linen
        >>> layer = jdp.linen.Gather(10, 4)
        >>> layer.init_with_output(jax.random.key(0), jnp.array([1, 7]))[0].shape
        (2, 4)
    """

    num_embeddings: int
    features: int
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    weight_init: initializers.Initializer = layers.gather_init

    @nn.compact
    def __call__(self, indices: ArrayLike | Sequence[object]) -> Array:
        """Maps integers of shape `[...]` to rows of shape `[..., features]`."""
        shape = layers.sizes(num_embeddings=self.num_embeddings, features=self.features)
        weight = self.param("weight", self.weight_init, shape, self.param_dtype)
        return jnp.asarray(_ops.gather(weight, indices), self.dtype)


class Affine(nn.Module):
    """`jdp.affine` with a `weight` and a `bias` of shape `[channels]`. It starts as the identity.

    Args:
        axis: The axis of the input that holds the channels.
        use_bias: Whether to add a bias.
        dtype: The dtype of the computation. By default, that of input and parameters promoted.
        param_dtype: The dtype of the parameters.
        weight_init: The weight's initializer.
        bias_init: The bias's initializer.

    Example:
        >>> import jax, jax.numpy as jnp, jdp.linen
        >>> layer = jdp.linen.Affine()
        >>> layer.init_with_output(jax.random.key(0), jnp.ones((2, 3)))[0].shape
        (2, 3)
    """

    axis: int = -1
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    weight_init: initializers.Initializer = initializers.ones
    bias_init: initializers.Initializer = initializers.zeros

    @nn.compact
    def __call__(self, x: ArrayLike) -> Array:
        """Scales and shifts each channel of `x`."""
        x = jnp.asarray(x)
        shape = (x.shape[canonical_axis(self.axis, x.shape)],)
        weight = self.param("weight", self.weight_init, shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape, self.param_dtype)
        inputs, scale, shift = layers.cast(self.dtype, x, weight, bias)
        return _ops.affine(inputs, scale, shift, self.axis)
