"""Rules for the gradients of look-ups: values added into rows that indices choose."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jdp._gradients import windows
from jdp._gradients.lazy import Declined, Label, Settings, Term, Terms, Value, axis_of, factor
from jdp._gradients.rules import arithmetic
from jdp._gradients.rules.shapes import Params, terms_of


def _clamp(index: Any, last: int) -> tuple[Any, Any]:
    """An index clamped to [0, last] as int32, and whether it lay there already."""
    if last >= 2**31:
        raise Declined("it has too many rows for 32-bit indices")
    index = factor(index, ()).array
    top = index.dtype.type(min(last, jnp.iinfo(index.dtype).max))
    clamped = jnp.clip(index, index.dtype.type(0), top)
    return clamped.astype(jnp.int32), clamped == index


def _source(updates: Value, placed: Sequence[int]) -> Terms:
    """The updates as terms. They keep their own if they are whole matrices, such as experts."""
    if updates.terms:
        try:
            terms = tuple(windows.fill(term, updates.array.shape) for term in updates.terms)
        except Declined:
            return (updates.plain(),)

        def stays_apart(term: Term) -> bool:
            moved = [label for axis in placed for label in term.axes[axis]]
            owners = {term.owner(label) for label in term.kept if label not in moved}
            simple = all(len(term.axes[axis]) <= 1 for axis in placed)
            return simple and len(owners - {None}) > 1 and not any(f.hot for f in term.factors)

        if all(map(stays_apart, terms)):
            return terms
    return (updates.plain(),)


def dynamic_update_slice(_: Params, xs: list[Value], ys: list[Value], __: Settings) -> list[Value]:
    operand, updates, *starts = xs
    shape = ys[0].array.shape
    if operand.terms != () or jnp.size(updates.array) == 0:
        raise Declined
    partial = [axis for axis, size in enumerate(shape) if updates.array.shape[axis] < size]
    terms = _source(updates, partial)
    for axis in partial:
        start, _valid = _clamp(starts[axis].array, shape[axis] - updates.array.shape[axis])
        terms = tuple(windows.as_rows(term, axis, shape[axis], start) for term in terms)
    return [ys[0]._replace(terms=terms)]


def scatter(params: Params, xs: list[Value], ys: list[Value], _: Settings) -> list[Value]:
    """Rows set to zero, which is the gradient of `table.at[0].set(0)`."""
    operand, indices, updates = xs
    numbers = params["dimension_numbers"]
    by_row = set(numbers.scatter_dims_to_operand_dims) == set(numbers.inserted_window_dims)
    sets_zeros = updates.terms == () and params["update_jaxpr"] is None  # Not `.at[].apply`.
    if not (operand.terms and sets_zeros and by_row) or numbers.operand_batching_dims:
        raise Declined
    shape, window = list(operand.array.shape), list(updates.array.shape)
    whole = [axis for axis in range(len(shape)) if axis not in numbers.inserted_window_dims]
    for axis, source in zip(whole, numbers.update_window_dims, strict=True):
        if window[source] == shape[axis]:
            shape[axis] = window[source] = 1
    rows = factor(indices.array, ()).array
    kept = lax.scatter(
        jnp.ones(shape, bool), rows, jnp.zeros(window, bool), numbers, mode=params["mode"]
    )
    return arithmetic.mask(operand, Value(kept, common=indices.common), ys[0])


def scatter_add(params: Params, xs: list[Value], ys: list[Value], _: Settings) -> list[Value]:
    operand, indices, updates = xs
    before, shape, numbers = terms_of(operand), ys[0].array.shape, params["dimension_numbers"]
    if jnp.size(updates.array) == 0:
        return [ys[0]._replace(terms=before)]
    mode = lax.GatherScatterMode
    if params["mode"] not in (mode.CLIP, mode.FILL_OR_DROP, mode.PROMISE_IN_BOUNDS):
        raise Declined

    # Which axis of the updates goes with each axis of the operand, and with each of the indices.
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    present = [axis for axis in range(len(shape)) if axis not in absent]
    window = dict(zip(present, numbers.update_window_dims, strict=True))
    looped = [axis for axis in range(jnp.ndim(updates.array)) if axis not in window.values()]
    batched = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    whole = {axis: looped[place] for axis, place in batched}
    sizes = [updates.array.shape[window[a]] if a in window else 1 for a in range(len(shape))]
    partial = [a for a in range(len(shape)) if a not in whole and sizes[a] < shape[a]]
    whole |= {axis: source for axis, source in window.items() if axis not in partial}
    if not partial:
        raise Declined

    # Unless it is clamped, a window that sticks out along any axis is dropped whole.
    starts = dict.fromkeys(partial, jnp.zeros(indices.array.shape[:-1], jnp.int32))
    valid = jnp.ones(indices.array.shape[:-1], bool)
    for column, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        starts[axis], inside = _clamp(indices.array[..., column], shape[axis] - sizes[axis])
        valid = valid if params["mode"] == mode.CLIP else valid & inside

    def place(term: Term) -> Term:
        loop = [label for axis in looped for label in term.axes[axis]]
        axes = [term.axes[whole[axis]] if axis in whole else () for axis in range(len(shape))]
        factors = list(term.factors)
        for axis in partial:
            offsets = term.axes[window[axis]] if axis in window else ()
            rows = starts[axis][..., None] + lax.broadcasted_iota(
                jnp.int32, (*valid.shape, sizes[axis]), valid.ndim
            )
            rows = jnp.where(valid[..., None], rows, -1)
            labels, hot = [*loop, *offsets], Label(shape[axis])
            factors.append(factor(rows.reshape([label.size for label in labels]), labels, hot))
            axes[axis] = axis_of(hot)
        return term.replace(
            factors=tuple(factors), axes=tuple(axes), start=(0,) * len(axes), common=False
        )

    sources = _source(updates, [*looped, *(window[axis] for axis in partial if axis in window)])
    return [ys[0]._replace(terms=before + tuple(map(place, sources)))]
