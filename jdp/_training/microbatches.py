"""Gradient accumulation: clipping and summing inside a loop over microbatches."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jdp import _checks
from jdp._factored import mesh
from jdp._factored.blocks import working_dtype
from jdp._factored.nodes import Clipped, Slot, guard
from jdp._gradients import inputs, losses, per_example
from jdp._gradients.inputs import Rows
from jdp._gradients.layerwise import Gradients, Request, Sums
from jdp._privacy import clipping
from jdp._privacy import state as private_state
from jdp._privacy.clipped_sum import Clipper, Tally


def _even_size(total: int, most: int, shards: int) -> int:
    """The size, at most `most`, that covers the rows in as few microbatches with least to spare."""
    step = math.gcd(most, math.lcm(8, shards))
    return step * math.ceil(total / math.ceil(total / most) / step)


def _deal(rows: Rows, size: int, *, in_order: bool) -> Rows:
    """Splits rows into microbatches, [count, size, ...], each of which spans every device.

    On a mesh they are dealt as cards are, which moves nothing between devices. Otherwise they stay
    in order, so that the padding at the end fills microbatches of its own.
    """
    total = len(rows.mask)
    count = -(-total // size)

    def split(leaf: Any) -> Any:
        if spare := count * size - total:
            leaf = jnp.concatenate([leaf, jnp.zeros_like(leaf, shape=(spare, *leaf.shape[1:]))])
        if in_order and jax.device_count() == 1:
            return leaf.reshape(count, size, *leaf.shape[1:])
        if in_order:
            # The `in_shardings` of a `jit` can split rows without their type saying so. So they
            # are sorted for dealing, and a choice that cannot be folded keeps them split as before.
            order = np.arange(count * size, dtype=np.int32).reshape(count, size).T.ravel()
            leaf = lax.select(lax.optimization_barrier(np.True_), jnp.asarray(leaf)[order], leaf)
        return leaf.reshape(size, count, *leaf.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(split, rows)


def _collect(tree: Any, total: int, *, in_order: bool) -> Any:
    """Undoes `_deal`."""

    def collect(leaf: jax.Array) -> jax.Array:
        count, size, *rest = leaf.shape
        return (leaf if in_order else leaf.swapaxes(0, 1)).reshape(count * size, *rest)[:total]

    return jax.tree.map(collect, tree)


def _accumulate(
    one_pass: Callable[[Rows], tuple[Any, Any]], zeros: Any, rows: Rows, size: int
) -> tuple[Any, Any]:
    """The sum of `one_pass`'s first results over microbatches, and its second for every row."""
    _check_fit(rows, size)
    total, row_spec = len(rows.mask), mesh.row_spec(rows)
    in_order = mesh.explicit_mesh(rows) is None and not mesh.has_automatic_axes(rows)
    shards = math.lcm(jax.device_count(), *mesh.sizes(rows))
    deal = functools.partial(_deal, size=_even_size(total, size, shards), in_order=in_order)

    def step(totals: Any, rows: Rows) -> tuple[Any, Any]:
        @jax.jit
        def add(totals: Any) -> tuple[Any, Any]:
            more, outputs = one_pass(rows)
            return jax.tree.map(jnp.add, totals, more), outputs

        traced = add.trace(totals)
        if any("IO" in type(effect).__name__ for effect in traced.jaxpr.effects):
            return add(totals)  # JAX cannot `vmap` a branch that holds an `io_callback`.
        _, outputs = jax.eval_shape(add, totals)
        return lax.cond(rows.mask.any(), add, lambda t: (t, mesh.zeros_like(outputs)), totals)

    dealt = mesh.automatically(deal, PartitionSpec(None, *row_spec), rows)
    totals, outputs = lax.scan(step, zeros, dealt)
    collect = functools.partial(_collect, total=total, in_order=in_order)
    return totals, mesh.automatically(collect, row_spec, outputs)


def _check_fit(rows: Rows, size: int) -> None:
    shards = mesh.row_shards(rows)
    if size % shards:
        raise ValueError(
            f"microbatch_size is {size}, but the batch is split over {shards} devices. It counts "
            f"rows on all of them together, so make it a multiple of {shards}."
        )


def _bound(rule: clipping.Rule, groups: list[clipping.Group], state: Any) -> jax.Array:
    if not isinstance(rule, clipping.Adaptive):
        return jnp.asarray(clipping.total_bound(groups), jnp.float32)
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
    if isinstance(microbatch_size, str):
        raise TypeError(
            f"microbatch_size must be an integer, but it is {microbatch_size!r}. Only jdp.fit "
            "takes 'auto', since it compiles the whole step."
        )
    size = None if microbatch_size is None else _checks.integer("microbatch_size", microbatch_size)

    def value_and_grad(params: Any, batch: Any, *, key: Any = None, state: Any = None) -> Any:
        inputs.check_params(params)
        rows, origin = inputs.unpack(batch, key)
        structure: Any
        leaves, structure = jax.tree.flatten(params)
        slots, groups = Slot.of(leaves, losses.view_count(loss)), clipping.groups_of(rule, params)
        bound, dtype = _bound(rule, groups, state), working_dtype(*(slot.dtype for slot in slots))
        clip = functools.partial(Clipper, rule, groups, dtype)
        stacked = [group.members for group in groups if group.layers is not None]
        request = Request(stacked, clip(0.0).layer, dtype) if stacked else None

        def finish(
            gradients: Gradients, done: Sums, mask: jax.Array, values: jax.Array, bound: jax.Array
        ) -> tuple[list[jax.Array], jax.Array]:
            sums, counts = clip(bound)(gradients, mask, values if done else None)
            sums |= done
            return [sums[slot.place] for slot in slots], counts

        def one_pass(rows: Rows) -> tuple[Any, Any]:
            found = per_example.compute(loss, has_aux, params, rows, request)
            specs = ([slot.spec for slot in slots], PartitionSpec())
            args = found.gradients, found.sums, found.mask, found.values, bound
            return mesh.automatically(finish, specs, *args), (found.values, found.aux)

        if size is None or size >= len(rows.mask):
            (sums, counts), (values, aux) = one_pass(rows)
        else:
            counts = jnp.zeros(len(Tally._fields), jnp.float32)
            zeros = [jnp.zeros_like(leaf, dtype) for leaf in leaves], counts
            zeros = mesh.vary(zeros, mesh.varying_axes((rows, params)))
            (sums, counts), (values, aux) = _accumulate(one_pass, zeros, rows, size)

        mark = guard()
        grads = structure.unflatten(
            Clipped(mark, leaf, bound, counts, origin, slot, rule)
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
        microbatch_size: The most rows, over all devices, that are in memory at once. It changes
            neither the result nor the privacy. By default, the whole batch. Rows are shared out
            evenly, and a microbatch that holds only padding is skipped.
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
