"""Evaluates a jaxpr, keeping for each value that it can a list of terms that sum to it.

Every equation is also evaluated as it stands. Whoever reads only the terms leaves that as dead
code, which `compat.trace` removes. So a primitive without a rule, or a rule that declines, costs
speed and never correctness.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jdp._gradients import compat, isolation
from jdp._gradients.lazy import Declined, Settings, Value
from jdp._gradients.rules import control, table

_MOST_COPIES = 8


def _literal(value: Any) -> Value:
    is_zero = np.ndim(value) == 0 and jnp.issubdtype(jax.typeof(value).dtype, jnp.floating)
    return Value(value, () if is_zero and value == 0 else None, common=True)


def _is_real(var: Any) -> bool:
    aval = var.aval
    return (
        isinstance(aval, jax.core.ShapedArray)
        and jnp.issubdtype(aval.dtype, jnp.floating)
        and aval.size > 0
    )


def _untangled(value: Value) -> Value:
    """Gives up on terms that multiply, as they would exponentially in `x = x + shift(x)`."""
    copies = collections.Counter(term.source for term in value.terms or ())
    if max(copies.values(), default=0) > _MOST_COPIES:
        raise Declined(f"one product reaches its gradient along more than {_MOST_COPIES} paths")
    return value


def _why(eqn: core.JaxprEqn, inputs: list[Value]) -> str | None:
    """Why the results of an equation that no rule took are dense."""
    dtypes = [getattr(var.aval, "dtype", None) for var in eqn.outvars]
    if any(dtype is not None and jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes):
        return "its gradient comes from complex numbers"
    if eqn.primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
        return None
    if any(core.jaxprs_in_params(eqn.params)) and "update_jaxpr" not in eqn.params:
        return f"its gradient comes out of `{eqn.primitive.name}`, which is not entered"
    if any(not term.activation for value in inputs for term in value.terms or ()):
        return f"its gradient passes through `{eqn.primitive.name}`, which needs the whole array"
    return next((value.why for value in inputs if value.why), None)


def _after_cast(x: Value, y: Value) -> Value:
    """Remembers a half-precision gradient, which is cast only because its parameter is wider."""
    narrow = x.array if x.narrow is None else x.narrow
    is_half = jax.typeof(narrow).dtype in (jnp.bfloat16, jnp.float16)
    is_widened = is_half and y.array.dtype in (jnp.float32, jnp.float64)
    return y._replace(narrow=narrow if is_widened else None, looped=x.looped)


def _apply(eqn: core.JaxprEqn, inputs: list[Value], settings: Settings) -> list[Value]:
    if eqn.primitive in control.RULES:
        inside = settings._replace(path=(*settings.path, id(eqn)))
        return control.RULES[eqn.primitive](eqn, inputs, inside, interpret)

    common = all(value.common for value in inputs) and not eqn.effects
    common |= isolation.refuses_rows(eqn)
    if settings.grouping:
        arrays = compat.bind(eqn, [value.array for value in inputs])
    else:
        arrays = isolation.bind(eqn, inputs, functools.partial(interpret, settings=settings))
    outputs = [Value(array, common=common) for array in arrays]
    if eqn.primitive is lax.convert_element_type_p:
        outputs = [_after_cast(*inputs, *outputs)]
    rule = table.RULES.find(eqn.primitive)
    if rule is not None and all(map(_is_real, eqn.outvars)):
        try:
            return list(map(_untangled, rule(eqn.params, inputs, outputs, settings)))
        except Declined as declined:
            if str(declined):
                return [output._replace(why=str(declined)) for output in outputs]
    return [output._replace(why=_why(eqn, inputs)) for output in outputs]


def interpret(jaxpr: Any, inputs: Sequence[Value], settings: Settings) -> list[Value]:
    """Evaluates a jaxpr, whose constants do not depend on the example."""
    jaxpr, constants = compat.open_jaxpr(jaxpr)
    values = [*(Value(constant, common=True) for constant in constants), *inputs]
    scope = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

    def read(atom: Any) -> Value:
        return _literal(atom.val) if isinstance(atom, core.Literal) else scope[atom]

    for eqn in jaxpr.eqns:
        outputs = _apply(eqn, [read(atom) for atom in eqn.invars], settings)
        scope.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
