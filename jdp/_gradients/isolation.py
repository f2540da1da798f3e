"""Keeps one example's NaN or infinity from reaching the others.

When both operands of a convolution depend on the example, `vmap` makes the examples groups of one
convolution. XLA may compute that as an ungrouped one with zeros between the groups, and 0 × NaN is
NaN. One bad record would then cancel the whole batch, and so move the sum by many times the bound.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jdp._gradients import compat
from jdp._gradients.lazy import Value


def hides_convolution(eqn: core.JaxprEqn) -> bool:
    return any(
        inner.primitive is lax.conv_general_dilated_p or hides_convolution(inner)
        for jaxpr in core.jaxprs_in_params(eqn.params)
        for inner in jaxpr.eqns
    )


def bind(eqn: core.JaxprEqn, inputs: Sequence[Value]) -> list[Any]:
    """Evaluates an equation so that, under `vmap`, each row depends on its own example alone."""
    arrays = [value.array for value in inputs]
    if hides_convolution(eqn) and not all(value.common for value in inputs):
        return list(jax.custom_batching.sequential_vmap(lambda xs: compat.bind(eqn, xs))(arrays))
    if eqn.primitive is not lax.conv_general_dilated_p or any(value.common for value in inputs):
        return compat.bind(eqn, arrays)
    if not jnp.issubdtype(arrays[0].dtype, jnp.inexact):
        return compat.bind(eqn, arrays)
    finite = [jnp.isfinite(array) for array in arrays]
    (result,) = compat.bind(eqn, [jnp.where(f, x, 0) for f, x in zip(finite, arrays, strict=True)])
    return [jnp.where(finite[0].all() & finite[1].all(), result, jnp.nan)]
