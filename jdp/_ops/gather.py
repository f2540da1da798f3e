"""Indexing along one axis, with a scatter-add as its backward."""

import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdp._ops.operands import canonical_axis, is_differentiable, vary_alike
from jdp._types import Array, ArrayLike, PyTree

_SKIP_OUT_OF_RANGE = lax.GatherScatterMode.FILL_OR_DROP


def gather(x: ArrayLike, indices: ArrayLike | Sequence[object], axis: int = 0) -> Array:
    """Takes slices of `x` along an axis, like `numpy.take` and ONNX Gather.

    The gradient of a slice that is taken several times is the sum over its uses.

    Args:
        x: An array with at least one axis.
        indices: Integers of any rank: a scalar, an array or nested lists. On an axis of length
            `n` they lie in `[-n, n)`, and negative ones count from the end. A traced index outside
            that range reads zeros and adds nothing to the gradient.
        axis: The axis of `x` to index. Negative values count from the end.

    Returns:
        An array of shape `x.shape[:axis] + indices.shape + x.shape[axis + 1:]`.

    Raises:
        IndexError: If an index is concrete and out of range.
        TypeError: If the indices are not integers.

    Example:
        >>> import jax.numpy as jnp, jdp
        >>> print(jdp.gather(jnp.array([10, 20, 30]), [2, -3]))
        [30 10]
    """
    table = jnp.asarray(x)
    axis = canonical_axis(axis, table.shape)
    size = table.shape[axis]
    rows = _rows(_checked(indices, table.shape, axis), size)
    shape = table.shape[:axis] + rows.shape + table.shape[axis + 1 :]
    table, rows = vary_alike(table, rows.reshape(rows.size, 1))
    if size == 0:
        return jnp.zeros_like(table, shape=shape)
    apply = _gather if is_differentiable(table) else _value
    return apply(axis, size, table, rows).reshape(shape)


def _index_dtype(size: int) -> type:
    return np.int32 if size <= np.iinfo(np.int32).max else np.int64


def _is_concrete(value: object) -> bool:
    if isinstance(value, jax.core.Tracer):
        return False
    return not isinstance(value, Array) or value.is_fully_addressable


def _checked(indices: PyTree, shape: tuple[int, ...], axis: int) -> Array:
    """Returns `indices` as an integer array, after checking every value that can be read."""
    if not all(map(_is_concrete, jax.tree.leaves(indices))):
        if isinstance(indices, list | tuple):
            return jnp.stack([_rows(_checked(part, shape, axis), shape[axis]) for part in indices])
        if not jnp.issubdtype(indices.dtype, jnp.integer):
            raise TypeError(f"indices must be integers, but their dtype is {indices.dtype}.")
        return indices

    # NumPy does the check, since JAX would first wrap 64-bit values to 32 bits.
    values, size = np.asarray(indices), shape[axis]
    empty_list = values.size == 0 and not hasattr(indices, "dtype")
    big_ints = values.dtype == object and all(isinstance(v, numbers.Integral) for v in values.flat)
    if not (jnp.issubdtype(values.dtype, jnp.integer) or empty_list or big_ints):
        raise TypeError(
            f"indices must be integers, but their dtype is {values.dtype}: "
            f"{np.array2string(values, threshold=8)}."
        )
    for value in (int(values.min()), int(values.max())) if values.size else ():
        if not -size <= value < size:
            raise IndexError(
                f"Index {value} is out of range for axis {axis} of x of shape {shape}: "
                f"indices must lie in [{-size}, {size})."
            )
    if isinstance(indices, Array):
        return indices
    return jnp.asarray(values, _index_dtype(size))


def _rows(indices: Array, size: int) -> Array:
    """Maps valid indices into `[0, size)`, and all others to `size`."""
    dtype = _index_dtype(size)
    if jnp.iinfo(indices.dtype).max < np.iinfo(dtype).max:
        indices = indices.astype(dtype)
    # Compare before narrowing, which could wrap an index back into range.
    valid = indices < size
    if jnp.issubdtype(indices.dtype, jnp.signedinteger):
        valid &= indices >= -size
        indices = jnp.where(indices < 0, indices + size, indices)
    return jnp.where(valid, indices, size).astype(dtype)


def _value(axis: int, size: int, x: Array, rows: Array) -> Array:
    others = tuple(a for a in range(x.ndim) if a != axis)
    return lax.gather(
        x,
        rows,
        lax.GatherDimensionNumbers(others, (axis,), (axis,)),
        (*x.shape[:axis], 1, *x.shape[axis + 1 :]),
        mode=_SKIP_OUT_OF_RANGE,
        fill_value=0,
    )


def _forward(axis: int, size: int, x: Array, rows: Array) -> PyTree:
    return _value(axis, size, x, rows), rows


def _backward(axis: int, size: int, rows: Array, g: Array) -> PyTree:
    others = tuple(a for a in range(g.ndim) if a != axis)
    zeros = jnp.zeros((*g.shape[:axis], size, *g.shape[axis + 1 :]), g.dtype)
    dimensions = lax.ScatterDimensionNumbers(others, (axis,), (axis,))
    return lax.scatter_add(zeros, rows, g, dimensions, mode=_SKIP_OUT_OF_RANGE), None


_gather = jax.custom_vjp(_value, nondiff_argnums=(0, 1))
_gather.defvjp(_forward, _backward)
