"""Derivatives of JAX functions with NumPy in and NumPy out, for SciPy and Pymanopt.

These are ordinary derivatives: nothing here is private.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from jdp._types import Function, PyTree

__all__ = ["gradient", "hessian_vector_product"]


def gradient(f: Function) -> Function:
    """Returns `g(*points)`, the gradient of `f` with respect to all of its arguments.

    `g` is compiled once for each set of shapes and dtypes. If any point is float64 or complex128,
    it computes in 64 bits, and leaves JAX's global setting alone. Integers and Python floats count
    as float64. For a complex `z = x + iy` the gradient is `∂f/∂x + i ∂f/∂y`, as in Pymanopt: the
    conjugate of what `jax.grad` returns.

    Args:
        f: A JAX function that returns a real scalar. Each of its arguments is an array, or a nested
            tuple or list of arrays.

    Returns:
        A function whose result is made of NumPy arrays, grouped like its arguments: one result for
        one argument, and a tuple for several. An argument that `f` doesn't use gets zeros.

    Example:
        >>> import numpy as np, jdp
        >>> jdp.autodiff.gradient(lambda x: x @ x)(np.array([1.0, 2.0]))
        array([2., 4.])
    """
    compiled = jax.jit(_ascent_direction(f))

    def g(*points: PyTree) -> PyTree:
        if not points:
            raise TypeError("The gradient takes one point for each argument of f, but got none.")
        return _run(compiled, _as_point(points))

    return g


def hessian_vector_product(f: Function) -> Function:
    """Returns `h(*points, *directions)`, the derivative of `gradient(f)` along the directions.

    The cross terms between arguments are included, and the Hessian is never formed. Compilation,
    precision and complex numbers are as in `gradient`.

    Args:
        f: A function as for `gradient`.

    Returns:
        A function of the points followed by one direction for each. A direction has the nesting
        and the shapes of its point, and is cast to its dtypes. The result is grouped as in
        `gradient`.

    Example:
        >>> import numpy as np, jdp
        >>> jdp.autodiff.hessian_vector_product(lambda x: x @ x)(np.ones(2), np.array([1.0, 0]))
        array([2., 0.])
    """
    ascent = _ascent_direction(f)
    compiled = jax.jit(lambda points, directions: jax.jvp(ascent, (points,), (directions,))[1])

    def h(*arguments: PyTree) -> PyTree:
        count, odd = divmod(len(arguments), 2)
        if odd or not count:
            raise TypeError(
                "The Hessian-vector product takes the points and then one direction for each, "
                f"but got {len(arguments)} argument(s)."
            )
        points = _as_point(arguments[:count])
        return _run(compiled, points, _as_direction(arguments[count:], points, "directions"))

    return h


def _ascent_direction(f: Function) -> Function:
    if not callable(f):
        raise TypeError(f"f must be a function, but it is {f!r}.")
    grad = jax.grad(lambda points: f(*points))
    return lambda points: jax.tree.map(jnp.conj, grad(points))


def _run(compiled: Function, *arguments: PyTree) -> PyTree:
    wide = any(x.dtype in (np.float64, np.complex128) for x in jax.tree.leaves(arguments))
    with jax.enable_x64(True) if wide else contextlib.nullcontext():
        # A copy, since optimizers write into their gradients and a view would be read-only.
        results = jax.tree.map(np.array, compiled(*arguments))
    return results[0] if len(results) == 1 else results


def _as_array(value: object) -> np.ndarray:
    array = np.asarray(value)
    if jnp.issubdtype(array.dtype, jnp.integer):
        return array.astype(np.float64)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(f"Expected real or complex numbers, but got {value!r}.")
    return array


def _as_point(tree: PyTree) -> PyTree:
    """Converts the leaves to NumPy, and enters the list subclasses that JAX takes for leaves."""

    def convert(leaf: object) -> PyTree:
        if isinstance(leaf, list | tuple):
            return _as_point(list(leaf) if isinstance(leaf, list) else tuple(leaf))
        return _as_array(leaf)

    return jax.tree.map(convert, tree)


def _as_direction(direction: PyTree, point: PyTree, name: str) -> PyTree:
    """Gives `direction` the containers and dtypes of `point`. A list may stand for a tuple."""
    if isinstance(point, np.ndarray):
        array = _as_array(direction)
        if array.shape != point.shape:
            raise ValueError(f"{name} has shape {array.shape}, but its point has {point.shape}.")
        if np.iscomplexobj(array) and not np.iscomplexobj(point):
            raise TypeError(f"{name} is {array.dtype}, but its point is real ({point.dtype}).")
        return array.astype(point.dtype, copy=False)
    if isinstance(point, list | tuple):
        if not isinstance(direction, list | tuple) or len(direction) != len(point):
            raise ValueError(
                f"{name} must be a tuple or list of {len(point)} items, like its point, but has "
                f"the shapes {jax.tree.map(np.shape, _as_point(direction))}."
            )
        parts = [_as_direction(direction[i], p, f"{name}[{i}]") for i, p in enumerate(point)]
        return jax.tree.unflatten(jax.tree.structure(point), jax.tree.leaves(parts))
    return jax.tree.map_with_path(
        lambda path, p, d: _as_direction(d, p, name + jax.tree_util.keystr(path)), point, direction
    )
