"""Everything that touches JAX's program representation and differs between its versions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

_REARRANGEMENTS = (
    lax.broadcast_in_dim_p,
    lax.concatenate_p,
    lax.convert_element_type_p,
    lax.reshape_p,
    lax.slice_p,
    lax.transpose_p,
)


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """Splits a jaxpr, closed or not, or a `Program`, into its equations and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def feeds_only_itself(body: Any, place: int, offset: int) -> bool:
    """Whether output `place` of a jaxpr is the only one that reads input `offset + place`."""
    jaxpr, _ = open_jaxpr(body)
    others = [i != place for i in range(len(jaxpr.outvars))]
    _, _, used = partial_eval.dce_jaxpr_consts(jaxpr, others)
    return not used[offset + place]


def bind(eqn: core.JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    """Evaluates an equation as JAX would."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


class Program(NamedTuple):
    """A traced function without its dead code."""

    jaxpr: Any
    consts: list[Any]
    """The arrays that it closes over."""
    structure: Any
    """The tree structure of its result."""

    def __call__(self, *args: Any) -> Any:
        results = jax.core.eval_jaxpr(self.jaxpr, self.consts, *jax.tree.leaves(args))
        return self.structure.unflatten(results)


def trace(function: Callable[..., Any], *args: Any) -> Program:
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, consts = open_jaxpr(closed)
    kept = [False] * len(consts) + [True] * len(jaxpr.invars)
    jaxpr, used, _ = partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars), kept)
    consts = [const for const, needed in zip(consts, used, strict=True) if needed]
    return Program(jaxpr, consts, jax.tree.structure(shapes))


def first_equals(program: Program) -> list[int]:
    """For each result, the first that is made from the same values by the same rearrangements."""
    first: dict[Any, Any] = {}
    made: dict[Any, Any] = {}

    def name(atom: Any) -> Any:
        return object() if isinstance(atom, core.Literal) else first.get(atom, atom)

    for eqn in program.jaxpr.eqns:
        if eqn.primitive in _REARRANGEMENTS:
            recipe = (eqn.primitive, *map(name, eqn.invars), *eqn.params.items())
            first[eqn.outvars[0]] = made.setdefault(recipe, eqn.outvars[0])
    places: dict[Any, int] = {}
    return [places.setdefault(name(atom), i) for i, atom in enumerate(program.jaxpr.outvars)]
