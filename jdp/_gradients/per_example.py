"""Per-example gradients: trace one example, rewrite its gradient, and map that over the batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jdp._factored import mesh
from jdp._factored.convert import zero_masked
from jdp._factored.nodes import PerExample, Slot, guard
from jdp._gradients import compat, inputs, losses, meshes, pack
from jdp._gradients.inputs import Rows
from jdp._gradients.interpreter import interpret
from jdp._gradients.layerwise import Finisher, Gradients, Request, Sums, joined, split_common
from jdp._gradients.lazy import Settings, Value


class Result(NamedTuple):
    values: jax.Array
    aux: Any
    mask: jax.Array
    gradients: Gradients
    """By the parameter's place, for all that are not in `sums`."""
    sums: Sums
    """What a `Request` has finished."""
    reasons: dict[int, str]


@dataclasses.dataclass
class _Notes:
    """What tracing one example finds out."""

    reasons: dict[int, str] = dataclasses.field(default_factory=dict)
    firsts: list[int] = dataclasses.field(default_factory=list)
    """For each array of the gradients, the first that equals it."""


def _one_example(
    grad: Callable[..., Any], request: Request | None, notes: _Notes, params: Any, row: Rows
) -> tuple[Any, Any]:
    """Returns (gradients, (loss, aux)), and what has no example axis: common parts and sums."""
    program = compat.trace(grad, params, row.examples, row.keys)
    meshes.check_isolated(program, (row.examples, row.keys))

    def rewritten(params: Any, row: Rows) -> Any:
        values = [Value(leaf, common=True) for leaf in jax.tree.leaves(params)]
        own = map(Value, jax.tree.leaves((row.examples, row.keys)))
        layers = request and Finisher(request, program, len(values), row.mask)
        outputs = interpret(program, [*values, *own], Settings(layers=layers))
        sums, gradients = layers.sums if layers else {}, {}
        for place, output in enumerate(outputs[-len(values) :]):
            if place not in sums:
                gradients[place], notes.reasons[place] = pack.gradient(output)
        results, _ = program.structure.unflatten([output.array for output in outputs])
        gradients, common = split_common(gradients)
        return (gradients, results), (common, sums)

    # Tracing once more drops the dense values that nothing reads, also outside jit.
    final = compat.trace(rewritten, params, row)
    mapped, shared = final(params, row)
    notes.firsts = compat.first_equals(final)[: len(jax.tree.leaves(mapped[0]))]
    return mapped, shared


def compute(
    loss: Callable[..., Any], has_aux: bool, params: Any, rows: Rows, request: Request | None = None
) -> Result:
    """Each row's loss and gradients."""
    notes = _Notes()
    grad = jax.value_and_grad(losses.unit_loss(loss, has_aux), has_aux=True)
    # Inside shard_map, the gradient of a replicated parameter would be summed across devices.
    params = mesh.vary(params, mesh.varying_axes(rows))
    row_spec = mesh.row_spec(rows)

    def mapped(grad: Callable[..., Any], params: Any, rows: Rows) -> Any:
        one = jax.vmap(functools.partial(_one_example, grad, request, notes), (None, 0), (0, None))
        (own, results), (common, sums) = one(params, rows)
        value, aux = jax.tree.map(functools.partial(zero_masked, rows.mask), results)
        gradients = joined(mesh.split_rows(own, row_spec), common, notes.firsts)
        return (value, aux, rows.mask), (gradients, sums)

    def run(grad: Callable[..., Any]) -> Result:
        # The factors stay as the compiler has them: a spec would gather those of a split weight.
        function = functools.partial(mapped, grad)
        (value, aux, mask), (gradients, sums) = mesh.automatically(
            function, (row_spec, None), params, rows
        )
        return Result(value, aux, mask, gradients, sums, notes.reasons)

    try:
        return run(grad)
    except (TypeError, ValueError):
        if mesh.explicit_mesh((params, rows)) is None:
            raise
        return run(meshes.without_explicit_axes(grad, params, rows.examples, rows.keys))


def per_example_value_and_grad(
    loss: Callable[..., Any], *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `per_example_grad`, with each example's loss.

    Returns:
        A function that gives `(losses, grads)`, or `((losses, aux), grads)` with `has_aux`.
        Losses and auxiliary results are zero in masked rows, and are not private.
    """

    def value_and_grad(params: Any, batch: Any, *, key: Any = None) -> Any:
        inputs.check_params(params)
        rows, origin = inputs.unpack(batch, key)
        result = compute(loss, has_aux, params, rows)
        structure: Any
        leaves, structure = jax.tree.flatten(params)
        slots = Slot.of(leaves, losses.view_count(loss))
        mark = guard(len(result.mask))
        grads = structure.unflatten(
            PerExample(mark, result.gradients[slot.place], result.mask, origin, slot)
            for slot in slots
        )
        return ((result.values, result.aux) if has_aux else result.values), grads

    return value_and_grad


def per_example_grad(loss: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """Differentiates a loss for each example of a batch, keeping the gradients factored.

    Args:
        loss: `loss(params, example)`, the scalar loss of one example. It may close over public
            values, such as frozen weights, but never over private data.
        has_aux: Whether `loss` returns a pair of the loss and something else.

    Returns:
        `f(params, batch, *, key=None)`. `batch` is a pytree with a leading example axis, or a
        `Batch`. With `key`, the loss is called as `loss(params, example, key)`, with a key for
        each example. The result has the structure of `params`, with a `PerExample` for each
        leaf; with `has_aux` it is `(grads, aux)`.

    Guarantee:
        The loss is traced on one example and mapped with `jax.vmap`, so no example's gradient
        depends on another's, whatever the model does.
    """
    value_and_grad = per_example_value_and_grad(loss, has_aux=has_aux)

    def grad(params: Any, batch: Any, *, key: Any = None) -> Any:
        value, grads = value_and_grad(params, batch, key=key)
        return (grads, value[1]) if has_aux else grads

    return grad
