"""Finds every array that a traced program closes over, however deeply it is nested.

`jit` keeps the arrays that it closes over inside its own program, where the compiler would bake
them in. Evaluating that program in line, and the loops around it anew, brings them to the top.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jdp._gradients import compat


def _hides_arrays(eqn: core.JaxprEqn) -> bool:
    values = jax.tree.leaves(list(eqn.params.values()))
    programs = [compat.open_jaxpr(value) for value in values if hasattr(value, "eqns")]
    return any(consts or any(map(_hides_arrays, jaxpr.eqns)) for jaxpr, consts in programs)


def _call(params: dict[str, Any], xs: list[Any]) -> list[Any]:
    return _evaluate(params.get("jaxpr") or params["call_jaxpr"], xs)


def _cond(params: dict[str, Any], xs: list[Any]) -> list[Any]:
    return lax.switch(xs[0], [lambda b=b: _evaluate(b, xs[1:]) for b in params["branches"]])


def _scan(params: dict[str, Any], xs: list[Any]) -> list[Any]:
    fixed, carried = compat.scan_counts(params)

    def body(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        ys = _evaluate(params["jaxpr"], [*xs[:fixed], *carry, *slices])
        return ys[:carried], ys[carried:]

    settings = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(body, xs[fixed : fixed + carried], xs[fixed + carried :], **settings)
    return [*carry, *ys]


def _while(params: dict[str, Any], xs: list[Any]) -> list[Any]:
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: _evaluate(params["cond_jaxpr"], [*xs[:middle], *carry])[0],
        lambda carry: _evaluate(params["body_jaxpr"], [*xs[middle:end], *carry]),
        xs[end:],
    )


# The program is differentiated already, so a function's own derivative rule is no longer needed.
_RULES = {
    primitives.jit_p: _call,
    primitives.custom_jvp_call_p: _call,
    primitives.custom_vjp_call_p: _call,
    primitives.cond_p: _cond,
    primitives.scan_p: _scan,
    primitives.while_p: _while,
}


def _evaluate(program: Any, args: Sequence[Any]) -> list[Any]:
    jaxpr, consts = compat.open_jaxpr(program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        xs = list(map(read, eqn.invars))
        is_per_platform = eqn.params.get("branches_platforms") is not None
        if eqn.primitive in _RULES and not is_per_platform and _hides_arrays(eqn):
            with eqn.ctx.manager:
                ys = _RULES[eqn.primitive](eqn.params, xs)
        else:
            ys = compat.bind(eqn, xs)
        values.update(zip(eqn.outvars, ys, strict=True))
    return list(map(read, jaxpr.outvars))


def trace(function: Callable[..., Any], *args: Any) -> compat.Program:
    """Traces a function into a program whose `consts` include those of nested programs."""
    program = compat.trace(function, *args)
    if not any(map(_hides_arrays, program.jaxpr.eqns)):
        return program
    return compat.trace(
        lambda *args: program.structure.unflatten(_evaluate(program, jax.tree.leaves(args))), *args
    )
