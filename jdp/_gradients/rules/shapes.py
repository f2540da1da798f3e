"""Rules for primitives that only move entries around."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jdp._gradients import pack, windows
from jdp._gradients.lazy import Declined, Factor, Label, Settings, Term, Terms, Value

Params = dict[str, Any]

# A part that is at most this share of an array is computed from its terms, not cut from the whole.
_SMALL_PART = 1 / 8


def terms_of(value: Value) -> Terms:
    if value.terms is None:
        raise Declined
    return value.terms


def _permute(term: Term, order: Sequence[int]) -> Term:
    axes, start = tuple(term.axes[i] for i in order), tuple(term.start[i] for i in order)
    return term.replace(axes=axes, start=start)


def _reshape(terms: Terms, old: Sequence[int], new: Sequence[int]) -> Terms:
    return tuple(windows.reshape(term, old, new) for term in terms)


def _crop(terms: Terms, axis: int, low: int, high: int) -> Terms:
    cropped = (windows.crop(term, axis, int(low), int(high)) for term in terms)
    return tuple(term for term in cropped if term is not None)


def _part(x: Value, y: Value, terms: Terms, settings: Settings) -> Value:
    """A part of `x`. If it ends up dense, as a few new rows of a frozen table do, `x` need not."""
    size, whole = jnp.size(x.array), terms_of(x)
    held = sum(term.entries for term in whole if not term.common)
    as_written = settings.grouping or y.common or any(term.activation for term in whole)
    if terms and held < size and y.array.size <= _SMALL_PART * size and not as_written:
        return y._replace(array=pack.evaluate(terms, y.array), terms=terms)
    return y._replace(terms=terms)


def transpose(params: Params, xs: list[Value], ys: list[Value], _: Settings) -> list[Value]:
    terms = tuple(_permute(term, params["permutation"]) for term in terms_of(xs[0]))
    return [ys[0]._replace(terms=terms)]


def reshape(params: Params, xs: list[Value], ys: list[Value], _: Settings) -> list[Value]:
    terms, shape = terms_of(xs[0]), jnp.shape(xs[0].array)
    if "new_sizes" in params and (order := params["dimensions"]) is not None:
        terms, shape = tuple(_permute(t, order) for t in terms), tuple(shape[i] for i in order)
    return [ys[0]._replace(terms=_reshape(terms, shape, ys[0].array.shape))]


def broadcast(params: Params, xs: list[Value], ys: list[Value], settings: Settings) -> list[Value]:
    if not terms_of(xs[0]):
        return [ys[0]._replace(terms=())]
    order = list(params["broadcast_dimensions"])
    if jnp.size(xs[0].array) != ys[0].array.size or order != sorted(order):
        raise Declined
    return reshape({}, xs, ys, settings)


def reverse(params: Params, xs: list[Value], ys: list[Value], _: Settings) -> list[Value]:
    shape = ys[0].array.shape

    def flip(term: Term) -> Term:
        for axis in params["dimensions"]:
            term = windows.shift(term, axis, shape[axis] - 2 * term.start[axis] - term.shape[axis])
            for label in term.axes[axis]:

                def change(f: Factor, place: int | None, size: int = label.size) -> Any:
                    if place is None:
                        return jnp.where(f.array >= 0, size - 1 - f.array, -1)
                    return lax.rev(f.array, (place,))

                term = term.relabel(label, [Label(label.size)], change)
        return term

    return [ys[0]._replace(terms=tuple(map(flip, terms_of(xs[0]))))]


def slice_(params: Params, xs: list[Value], ys: list[Value], settings: Settings) -> list[Value]:
    terms = terms_of(xs[0])
    if any(stride != 1 for stride in params["strides"] or ()):
        raise Declined
    for axis, edges in enumerate(
        zip(params["start_indices"], params["limit_indices"], strict=True)
    ):
        terms = _crop(terms, axis, *edges)
    return [_part(xs[0], ys[0], terms, settings)]


def split(params: Params, xs: list[Value], ys: list[Value], settings: Settings) -> list[Value]:
    edges = itertools.pairwise(itertools.accumulate(params["sizes"], initial=0))
    return [
        _part(xs[0], y, _crop(terms_of(xs[0]), params["axis"], low, high), settings)
        for y, (low, high) in zip(ys, edges, strict=True)
    ]


def unstack(params: Params, xs: list[Value], ys: list[Value], _: Settings) -> list[Value]:
    axis, shape = params["axis"], ys[0].array.shape
    thick = (*shape[:axis], 1, *shape[axis:])
    return [
        y._replace(terms=_reshape(_crop(terms_of(xs[0]), axis, i, i + 1), thick, shape))
        for i, y in enumerate(ys)
    ]


def pad(params: Params, xs: list[Value], ys: list[Value], settings: Settings) -> list[Value]:
    x, filler = xs
    if filler.terms != ():
        raise Declined
    if jnp.size(x.array) == 0:
        return [ys[0]._replace(terms=())]
    shape, terms = ys[0].array.shape, x.as_terms()
    padded = [axis for axis, widths in enumerate(params["padding_config"]) if any(widths)]
    for axis in padded:
        before, _, between = map(int, params["padding_config"][axis])
        terms = tuple(
            windows.shift(
                windows.spread(term, axis, 0, 0, between), axis, before + term.start[axis] * between
            )
            for term in terms
        )
        terms = _crop(terms, axis, 0, shape[axis])
    # A few rows of a table, taken by a slice, must combine with look-ups in the same table.
    if x.terms is None and terms and len(padded) == 1 and len(shape) > 1:
        (term,), (axis,) = terms, padded
        if not (settings.grouping or term.common) and shape[axis] > 1:
            terms = (windows.as_rows(term, axis, shape[axis], term.start[axis]),)
    return [ys[0]._replace(terms=terms)]


def _side_by_side(xs: list[Value], parts: list[Terms], sizes: list[int], axis: int) -> Terms:
    if not any(x.terms for x in xs):
        raise Declined
    offsets = itertools.accumulate(sizes, initial=0)
    return tuple(
        windows.shift(term, axis, offset)
        for terms, offset in zip(parts, offsets, strict=False)
        for term in terms
    )


def concatenate(params: Params, xs: list[Value], ys: list[Value], _: Settings) -> list[Value]:
    axis = params["dimension"]
    xs = [x for x in xs if x.array.size]
    sizes = [x.array.shape[axis] for x in xs]
    return [ys[0]._replace(terms=_side_by_side(xs, [x.as_terms() for x in xs], sizes, axis))]


def stack(params: Params, xs: list[Value], ys: list[Value], _: Settings) -> list[Value]:
    axis, shape = params["axis"], jnp.shape(xs[0].array)
    parts = [_reshape(x.as_terms(), shape, (*shape[:axis], 1, *shape[axis:])) for x in xs]
    return [ys[0]._replace(terms=_side_by_side(xs, parts, [1] * len(xs), axis))]
