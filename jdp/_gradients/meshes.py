"""Losses that know about the mesh: those that name explicit axes, and those that communicate."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from jdp._factored import mesh
from jdp._gradients import compat

# These name an axis, but move no values along it.
_LOCAL = ("axis_index", "pvary")


def _collectives(jaxpr: Any, own: frozenset[Any]) -> Iterator[tuple[str, Any]]:
    """Each primitive that communicates along an axis bound outside the program, and that axis."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        if eqn.primitive.name not in _LOCAL:
            for axis in mesh.axes_in([eqn.params.get("axis_name"), eqn.params.get("axes")]):
                if not hasattr(axis, "__index__") and axis not in own:
                    yield eqn.primitive.name, axis
        bound = eqn.params.get("manual_axes") or eqn.params.get("newly_manual_axes") or ()
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _collectives(inner, own.union(bound))


def check_isolated(program: compat.Program, example: Any) -> None:
    """Refuses a loss that exchanges values with the examples on other devices."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    for name, axis in _collectives(program.jaxpr, frozenset()):
        if axis not in manual or axis in mesh.split_axes(example):
            raise ValueError(
                f"The loss calls `{name}` along {axis!r}, which may split the batch. That would "
                "mix examples before they are clipped. Take lax.pmean and the like, and BatchNorm "
                "with an axis_name, out of the loss: privatize(axis_name=...) does the summing."
            )


def _retype(aval: Any) -> Any:
    if not isinstance(aval, jax.core.ShapedArray):
        return aval
    return aval.update(sharding=NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec()))


def _convert(rows: tuple[Any, ...], value: Any) -> Any:
    """A parameter of an equation, for automatic axes."""
    if type(value) is tuple:
        return tuple(_convert(rows, item) for item in value)
    if isinstance(value, NamedSharding):
        return NamedSharding(mesh.made_automatic(value.mesh), PartitionSpec())
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        avals = [_retype(var.aval) for var in compat.open_jaxpr(value)[0].invars]
        closed = jax.make_jaxpr(functools.partial(_evaluate, rows, value))(*avals)
        return closed if isinstance(value, core.ClosedJaxpr) else closed.jaxpr
    return value


def _evaluate(rows: tuple[Any, ...], jaxpr: Any, *args: Any) -> list[Any]:
    """Evaluates under automatic axes a jaxpr that was traced under explicit ones."""
    jaxpr, consts = compat.open_jaxpr(jaxpr)
    scope = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*mesh.enter(consts), *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else scope[atom]

    for eqn in jaxpr.eqns:
        inputs, name = [read(atom) for atom in eqn.invars], eqn.primitive.name
        if name == "reshard":
            results = inputs
        else:
            if name == "shard_map":
                params = {**eqn.params, "mesh": mesh.made_automatic(eqn.params["mesh"])}
            else:
                params = {key: _convert(rows, value) for key, value in eqn.params.items()}
            results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(params))
            results = results if eqn.primitive.multiple_results else [results]
        if name in ("reshard", "dot_general"):
            wanted = mesh.without(eqn.outvars[0].aval.sharding.spec, rows)
            results = [jax.lax.with_sharding_constraint(results[0], wanted)]
        scope.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def without_explicit_axes(function: Callable[..., Any], params: Any, *batched: Any) -> Any:
    """Traces `function` on one row under explicit axes, and returns it for automatic ones.

    A function that names explicit axes, or closes over arrays that are split along them, cannot
    be traced in any other way. The shardings that it asks for become constraints, less the
    axes that the rows are split along.
    """

    def one_row(leaf: Any) -> Any:
        aval = jax.typeof(leaf)
        sharding = aval.sharding.update(spec=PartitionSpec(*aval.sharding.spec[1:]))
        return aval.update(shape=aval.shape[1:], sharding=sharding)

    with jax.sharding.use_abstract_mesh(mesh.explicit_mesh((params, batched))):
        program = compat.trace(function, params, *jax.tree.map(one_row, batched))
    rows = mesh.axes_in(mesh.row_spec(batched))

    def converted(*args: Any) -> Any:
        return program.structure.unflatten(_evaluate(rows, program, *jax.tree.leaves(args)))

    return converted
