"""Remembers which values repeat a smaller array, so that rules can read that one instead."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jdp._gradients.lazy import Broadcast, Label, Term, Value, axis_of, factor
from jdp._types import Array


def followed(eqn: core.JaxprEqn, xs: Sequence[Value], y: Value) -> Value:
    """An equation's one result, with the array that it repeats if that is known."""
    name, known = eqn.primitive.name, xs[0].broadcast if xs else None
    if name == "broadcast_in_dim" and (known or np.size(xs[0].array) < y.array.size):
        source, axes = known or (xs[0].array, range(np.ndim(xs[0].array)))
        known = Broadcast(source, tuple(int(eqn.params["broadcast_dimensions"][i]) for i in axes))
    elif known and name == "transpose":
        known = known._replace(axes=tuple(map(eqn.params["permutation"].index, known.axes)))
    elif known and name == "convert_element_type" and jnp.issubdtype(y.array.dtype, jnp.floating):
        known = known._replace(source=lax.convert_element_type(known.source, y.array.dtype))
    elif name != "stop_gradient":
        return y
    return y._replace(broadcast=known)


def are_equal(xs: Sequence[Value]) -> bool:
    """Whether the values are known to repeat one array in the same way."""
    first = xs[0].broadcast
    others = (x.broadcast for x in xs)
    return bool(first) and all(
        first and other and other.source is first.source and other.axes == first.axes
        for other in others
    )


def compact(x: Value) -> Array:
    """The value's array, with size one along each axis that only repeats."""
    if x.broadcast is None:
        return jnp.asarray(x.array)
    source, axes = jnp.asarray(x.broadcast.source), x.broadcast.axes
    others = [axis for axis in range(x.array.ndim) if axis not in axes]
    return lax.expand_dims(source.transpose(np.argsort(axes).tolist()), others)


def as_product(x: Value) -> Term:
    """A value that repeats a vector, as the outer product of that with ones."""
    array, labels = compact(x), list(map(Label, x.array.shape))
    own = [label for label, size in zip(labels, array.shape, strict=True) if size > 1]
    others = [label for label in labels if label not in own]
    ones = jnp.ones([label.size for label in others], array.dtype)
    factors = factor(ones, others), factor(array.reshape([label.size for label in own]), own)
    return Term(factors, tuple(map(axis_of, labels)), (0,) * len(labels))
