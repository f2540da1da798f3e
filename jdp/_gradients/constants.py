"""Finds every array that a traced program closes over, however deeply it is nested.

`jit` keeps the arrays that it closes over inside its own program, where the compiler would bake
them in. Evaluating that program in line, and the loops around it anew, brings them to the top.
"""

import functools

import jax
from jax.extend import core

from jdp._gradients import compat
from jdp._types import Array, Function, PyTree


def _hides_arrays(eqn: core.JaxprEqn) -> bool:
    values = jax.tree.leaves(list(eqn.params.values()))
    programs = [compat.open_jaxpr(value) for value in values if hasattr(value, "eqns")]
    return any(consts or any(map(_hides_arrays, jaxpr.eqns)) for jaxpr, consts in programs)


# The program is differentiated already, so a function's own derivative rule is no longer needed.
_ENTERED = {"jit", "custom_jvp_call", "custom_vjp_call", "cond", "scan", "while"}


def _apply(eqn: core.JaxprEqn, xs: list[Array]) -> list[Array]:
    is_per_platform = eqn.params.get("branches_platforms") is not None
    if eqn.primitive.name not in _ENTERED or is_per_platform or not _hides_arrays(eqn):
        return compat.bind(eqn, xs)
    with eqn.ctx.manager:
        return compat.rebuilt(eqn, xs, lambda inner, own, more: _evaluate(inner, [*xs[own], *more]))


_evaluate = functools.partial(compat.evaluate, apply=_apply, constant=lambda array: array)


def trace(function: Function, *args: PyTree) -> compat.Program:
    """Traces a function into a program whose `consts` include those of nested programs."""
    program = compat.trace(function, *args)
    if not any(map(_hides_arrays, program.jaxpr.eqns)):
        return program
    rebuild = program.structure.unflatten
    return compat.trace(lambda *args: rebuild(_evaluate(program, jax.tree.leaves(args))), *args)
