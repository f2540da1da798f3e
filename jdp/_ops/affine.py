"""A scale and a shift for each channel."""

import jax
import jax.numpy as jnp

from jdp._ops.operands import canonical_axis, is_differentiable, promote
from jdp._types import Array, ArrayLike, PyTree


def affine(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None, axis: int = -1) -> Array:
    """Scales and shifts each channel: `y[..., c, ...] = x[..., c, ...] * weight[c] + bias[c]`.

    Args:
        x: An array with at least one axis.
        weight: The scales, of shape `[channels]`.
        bias: The shifts, of shape `[channels]`, or `None` for no shift.
        axis: The axis of `x` that holds the channels. Negative values count from the end.

    Returns:
        An array of the shape of `x`, in the common dtype of the arguments.

    Example:
        >>> import jax.numpy as jnp, jdp
        >>> print(jdp.affine(jnp.ones(2), jnp.array([2.0, 3.0]), jnp.ones(2)))
        [3. 4.]
    """
    inputs, scale, shift = promote(x, weight, bias)
    axis = canonical_axis(axis, inputs.shape)
    expected = (inputs.shape[axis],)
    for name, value in (("weight", scale), ("bias", shift)):
        if value is not None and value.shape != expected:
            raise ValueError(
                f"{name} must have shape {expected}, one entry for each channel on axis {axis} of "
                f"x of shape {inputs.shape}, but it has shape {value.shape}."
            )
    apply = _affine if is_differentiable(inputs) else _value
    return apply(axis, inputs, scale, shift)


def _other_axes(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(a for a in range(x.ndim) if a != axis)


def _value(axis: int, x: Array, weight: Array, bias: Array | None) -> Array:
    others = _other_axes(x, axis)
    y = x * jnp.expand_dims(weight, others)
    return y if bias is None else y + jnp.expand_dims(bias, others)


def _forward(axis: int, x: Array, weight: Array, bias: Array | None) -> PyTree:
    return _value(axis, x, weight, bias), (x, weight, bias)


def _backward(axis: int, saved: PyTree, g: Array) -> PyTree:
    x, weight, bias = saved
    others = _other_axes(x, axis)
    d_bias = None if bias is None else g.sum(others)
    return g * jnp.expand_dims(weight, others), (g * x).sum(others), d_bias


_affine = jax.custom_vjp(_value, nondiff_argnums=(0,))
_affine.defvjp(_forward, _backward)
