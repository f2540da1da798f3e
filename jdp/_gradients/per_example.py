"""Per-example gradients: trace one example, rewrite its gradient, and map that over the batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jdp._factored import mesh
from jdp._factored.batch import Origin
from jdp._factored.blocks import Gradient
from jdp._factored.convert import zero_masked
from jdp._factored.nodes import PerExample, Slot, guard
from jdp._gradients import compat, inputs, losses, meshes, pack
from jdp._gradients.inputs import Rows
from jdp._gradients.interpreter import interpret
from jdp._gradients.lazy import Settings, Value


class Result(NamedTuple):
    values: jax.Array
    aux: Any
    mask: jax.Array
    gradients: list[Gradient]
    reasons: list[str]


def _one_example(
    grad: Callable[..., Any], reasons: list[str], params: Any, example: Any, key: Any
) -> tuple[Any, list[Any]]:
    """Returns ((loss, aux, gradients), the parts of the gradients common to all examples)."""
    args = (params, example, key)
    program = compat.trace(grad, *args)
    meshes.check_isolated(program, (example, key))

    def rewritten(params: Any, *own: Any) -> Any:
        values = [Value(leaf, common=True) for leaf in jax.tree.leaves(params)]
        outputs = interpret(program, [*values, *map(Value, jax.tree.leaves(own))], Settings())
        gradients, reasons[:] = zip(*map(pack.gradient, outputs[-len(values) :]), strict=True)
        (value, aux), _ = program.structure.unflatten([output.array for output in outputs])
        common = [gradient.common for gradient in gradients]
        return (value, aux, [Gradient(g.shape, g.dense, g.blocks) for g in gradients]), common

    # Tracing once more drops the dense values that nothing reads, also outside jit.
    return compat.trace(rewritten, *args)(*args)


def compute(loss: Callable[..., Any], has_aux: bool, params: Any, rows: Rows) -> Result:
    """Each row's loss and gradients."""
    reasons: list[str] = []
    grad = jax.value_and_grad(losses.unit_loss(loss, has_aux), has_aux=True)
    # Inside shard_map, the gradient of a replicated parameter would be summed across devices.
    params = mesh.vary(params, mesh.varying_axes(rows))
    row_spec = mesh.row_spec(rows)

    def mapped(grad: Callable[..., Any], params: Any, rows: Rows) -> Any:
        one = jax.vmap(functools.partial(_one_example, grad, reasons), (None, 0, 0), (0, None))
        (value, aux, gradients), common = one(params, rows.examples, rows.keys)
        value, aux = jax.tree.map(functools.partial(zero_masked, rows.mask), (value, aux))
        pairs = zip(mesh.split_rows(gradients, row_spec), common, strict=True)
        return (value, aux, rows.mask), [Gradient(g.shape, g.dense, g.blocks, c) for g, c in pairs]

    def run(grad: Callable[..., Any]) -> Result:
        # The factors stay as the compiler has them: a spec would gather those of a split weight.
        function = functools.partial(mapped, grad)
        (value, aux, mask), gradients = mesh.automatically(function, (row_spec, None), params, rows)
        return Result(value, aux, mask, gradients, reasons)

    try:
        return run(grad)
    except (TypeError, ValueError):
        if mesh.explicit_mesh((params, rows)) is None:
            raise
        return run(meshes.without_explicit_axes(grad, params, rows.examples, rows.keys))


def wrap(gradients: list[Gradient], slots: list[Slot], mask: Any, origin: Origin | None) -> Any:
    key = guard(len(mask))
    return [PerExample(key, g, mask, origin, s) for g, s in zip(gradients, slots, strict=True)]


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
        grads = structure.unflatten(wrap(result.gradients, slots, result.mask, origin))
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
