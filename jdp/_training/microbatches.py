"""Gradient accumulation: clipping and summing inside a loop over microbatches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jdp import _checks
from jdp._factored import mesh
from jdp._factored.blocks import working_dtype
from jdp._factored.nodes import Clipped, Slot, guard
from jdp._gradients import inputs, losses, per_example
from jdp._gradients.inputs import Rows
from jdp._privacy import clipping
from jdp._privacy import state as private_state


def _deal(rows: Rows, size: int) -> Rows:
    """Splits rows into microbatches as one deals cards, so that each spans every device."""
    total = len(rows.mask)
    count = -(-total // size)

    def deal(leaf: Any) -> Any:
        if spare := count * size - total:
            leaf = jnp.concatenate([leaf, jnp.zeros_like(leaf, shape=(spare, *leaf.shape[1:]))])
        return leaf.reshape(size, count, *leaf.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(deal, rows)


def _collect(tree: Any, total: int) -> Any:
    """Undoes `_deal`."""

    def collect(leaf: jax.Array) -> jax.Array:
        count, size, *rest = leaf.shape
        return leaf.swapaxes(0, 1).reshape(count * size, *rest)[:total]

    return jax.tree.map(collect, tree)


def _check_fit(rows: Rows, size: int) -> None:
    shards = mesh.row_shards(rows)
    if size % shards:
        raise ValueError(
            f"microbatch_size is {size}, but the batch is split over {shards} devices. It counts "
            f"rows on all of them together, so make it a multiple of {shards}."
        )


def _bound(rule: clipping.Rule, structure: Any, state: Any) -> jax.Array:
    if not isinstance(rule, clipping.Adaptive):
        return jnp.asarray(clipping.total_bound(rule, structure), jnp.float32)
    if state is None:
        raise TypeError(
            "Adaptive clipping keeps its threshold in the optimizer state: call the function as "
            "f(params, batch, state=opt_state)."
        )
    return jnp.asarray(private_state.find(state).bound)


def clipped_value_and_grad(
    loss: Callable[..., Any],
    clip: Any,
    *,
    microbatch_size: int | None = None,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """Like `clipped_grad`, with each example's loss, as `per_example_value_and_grad` gives it."""
    rule = clipping.as_rule(clip)
    size = None if microbatch_size is None else _checks.integer("microbatch_size", microbatch_size)

    def value_and_grad(params: Any, batch: Any, *, key: Any = None, state: Any = None) -> Any:
        inputs.check_params(params)
        rows, origin = inputs.unpack(batch, key)
        structure: Any
        leaves, structure = jax.tree.flatten(params)
        slots, bound = Slot.of(leaves, losses.view_count(loss)), _bound(rule, structure, state)
        specs = ([slot.spec for slot in slots], PartitionSpec())

        def clip_and_sum(nodes: Any, bound: jax.Array) -> Any:
            return clipping.clip_and_sum(nodes, structure, rule, bound)

        def one_pass(rows: Rows) -> tuple[Any, Any]:
            result = per_example.compute(loss, has_aux, params, rows)
            nodes = per_example.wrap(result.gradients, slots, result.mask, None)
            totals = mesh.automatically(clip_and_sum, specs, nodes, bound)
            return totals, (result.values, result.aux)

        def accumulate(totals: Any, rows: Rows) -> tuple[Any, Any]:
            more, outputs = one_pass(rows)
            return jax.tree.map(jnp.add, totals, more), outputs

        total, row_spec = len(rows.mask), mesh.row_spec(rows)
        if size is None or size >= total:
            (sums, votes), (values, aux) = one_pass(rows)
        else:
            _check_fit(rows, size)
            dtype = working_dtype(*(slot.dtype for slot in slots))
            zeros = [jnp.zeros_like(leaf, dtype) for leaf in leaves], jnp.zeros((), jnp.float32)
            zeros = mesh.vary(zeros, mesh.varying_axes((rows, params)))
            dealt = mesh.automatically(
                lambda r: _deal(r, size), PartitionSpec(None, *row_spec), rows
            )
            (sums, votes), outputs = jax.lax.scan(accumulate, zeros, dealt)
            values, aux = mesh.automatically(lambda o: _collect(o, total), row_spec, outputs)

        mark = guard()
        grads = structure.unflatten(
            Clipped(mark, leaf, bound, votes, origin, slot, rule)
            for leaf, slot in zip(sums, slots, strict=True)
        )
        return ((values, aux) if has_aux else values), grads

    return value_and_grad


def clipped_grad(
    loss: Callable[..., Any],
    clip: Any,
    *,
    microbatch_size: int | None = None,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """Clips and sums gradients one microbatch at a time. This is jdp's gradient accumulation.

    Args:
        loss: As for `per_example_grad`.
        clip: The same number or rule that `privatize` gets.
        microbatch_size: How many rows, over all devices, are in memory at once. It changes
            neither the result nor the privacy. By default, the whole batch.
        has_aux: Whether `loss` returns a pair of the loss and something else.

    Returns:
        `f(params, batch, *, key=None, state=None)`, where `state` is the optimizer state, which
        `Adaptive` needs. The result has a `Clipped` node for each leaf of `params`. It has no
        noise yet: pass it to `privatize`, which adds noise once for the whole batch.
    """
    value_and_grad = clipped_value_and_grad(
        loss, clip, microbatch_size=microbatch_size, has_aux=has_aux
    )

    def grad(params: Any, batch: Any, *, key: Any = None, state: Any = None) -> Any:
        value, grads = value_and_grad(params, batch, key=key, state=state)
        return (grads, value[1]) if has_aux else grads

    return grad
