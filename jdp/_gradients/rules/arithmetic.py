"""Rules for sums, scalings and casts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jdp._factored.blocks import widen, working_dtype
from jdp._gradients.lazy import Declined, Factor, Label, Settings, Term, Value, factor
from jdp._gradients.rules.shapes import Params, terms_of


def identity(_: Params, xs: list[Value], ys: list[Value], __: Settings) -> list[Value]:
    """Casts and annotations. Factors keep their own dtype, and sums are at least float32."""
    return [y._replace(terms=terms_of(x)) for x, y in zip(xs, ys, strict=True)]


def add(_: Params, xs: list[Value], ys: list[Value], __: Settings) -> list[Value]:
    if all(x.terms is None for x in xs):
        raise Declined
    xs = [x for x in xs if x.terms != ()]
    if any(jnp.shape(x.array) != ys[0].array.shape for x in xs):
        raise Declined
    if len(xs) == 1 and xs[0].terms is None:
        raise Declined
    return [ys[0]._replace(terms=tuple(term for x in xs for term in x.as_terms()))]


def _change(term: Term, place: int, new: Factor) -> Term:
    return term.replace(factors=(*term.factors[:place], new, *term.factors[place + 1 :]))


def _smallest(term: Term, spanning: list[Label]) -> int:
    """The smallest float factor that spans the labels."""
    fitting = [
        k
        for k, f in enumerate(term.factors)
        if not f.hot and all(label in f.labels for label in spanning)
    ]
    if not fitting:
        raise Declined
    return min(fitting, key=lambda k: term.factors[k].array.size)


def negate(_: Params, xs: list[Value], ys: list[Value], __: Settings) -> list[Value]:
    def negated(term: Term) -> Term:
        place = _smallest(term, [])
        return _change(term, place, term.factors[place]._replace(array=-term.factors[place].array))

    return [ys[0]._replace(terms=tuple(map(negated, terms_of(xs[0]))))]


def _scale(x: Value, by: Value, y: Value, operation: Callable[[Any, Any], Any]) -> list[Value]:
    """Scales by an array that varies only along the axes of one factor."""
    if jnp.shape(x.array) != y.array.shape:
        raise Declined
    scale = widen(jnp.asarray(by.array))
    axes = [axis for axis, size in enumerate(scale.shape) if size > 1]

    def scaled(term: Term) -> Term:
        labels = [label for axis in axes for label in term.axes[axis]]
        place = _smallest(term, labels)
        old, part = term.factors[place], factor(scale, ()).array
        for axis in axes:
            start = term.start[axis]
            part = jax.lax.slice_in_dim(part, start, start + term.shape[axis], axis=axis)
        part = part.reshape([label.size for label in labels])
        part = Factor(part, tuple(labels)).arranged(*([label] for label in old.labels))
        dtype = working_dtype(old.array.dtype, part.dtype)
        new = old._replace(array=operation(old.array.astype(dtype), part.astype(dtype)))
        return _change(term, place, new).replace(common=term.common and by.common)

    return [y._replace(terms=tuple(map(scaled, terms_of(x))))]


def multiply(_: Params, xs: list[Value], ys: list[Value], __: Settings) -> list[Value]:
    x, by = sorted(xs, key=lambda v: (not v.terms, -jnp.size(v.array)))
    if not x.terms:  # Zeros times a NaN are not zeros.
        raise Declined
    return _scale(x, by, ys[0], jnp.multiply)


def divide(_: Params, xs: list[Value], ys: list[Value], __: Settings) -> list[Value]:
    if not xs[0].terms:
        raise Declined
    return _scale(xs[0], xs[1], ys[0], jnp.divide)


def reduce_sum(params: Params, xs: list[Value], ys: list[Value], _: Settings) -> list[Value]:
    left = [axis for axis in range(jnp.ndim(xs[0].array)) if axis not in params["axes"]]

    def reduced(term: Term) -> Term:
        # A label that factors share becomes a position. One factor's own is summed there.
        for label in [label for axis in params["axes"] for label in term.axes[axis]]:
            if term.is_hot(label):
                raise Declined
            if term.owner(label) is not None:
                term = term.relabel(label, [], lambda f, place: widen(f.array).sum(place))
        axes, start = tuple(term.axes[i] for i in left), tuple(term.start[i] for i in left)
        return term.replace(axes=axes, start=start)

    return [ys[0]._replace(terms=tuple(map(reduced, terms_of(xs[0]))))]
