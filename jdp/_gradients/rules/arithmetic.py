"""Rules for sums, scalings and casts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jdp._factored.blocks import widen, working_dtype
from jdp._gradients import cost
from jdp._gradients.lazy import Declined, Factor, Label, Settings, Term, Value, axis_of, factor
from jdp._gradients.rules.shapes import Params, terms_of


def identity(_: Params, xs: list[Value], ys: list[Value], __: Settings) -> list[Value]:
    """Casts and annotations. Factors keep their own dtype, and sums are at least float32."""
    return [y._replace(terms=terms_of(x)) for x, y in zip(xs, ys, strict=True)]


def add(_: Params, xs: list[Value], ys: list[Value], settings: Settings) -> list[Value]:
    if all(x.terms is None for x in xs):
        raise Declined
    xs = [x for x in xs if x.terms != ()]
    if any(jnp.shape(x.array) != ys[0].array.shape for x in xs):
        raise Declined
    if len(xs) == 1 and xs[0].terms is None:
        raise Declined
    terms = tuple(term for x in xs for term in x.as_terms())
    # One whole array may be a loop's accumulator. With two, the sum is dense for good.
    whole = [t for t in terms if t.is_plain and not t.common and t.shape == ys[0].array.shape]
    if len(whole) > 1 and not settings.grouping:
        raise Declined("several of its uses give dense gradients")
    return [ys[0]._replace(terms=terms)]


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


def subtract(params: Params, xs: list[Value], ys: list[Value], settings: Settings) -> list[Value]:
    if not any(x.terms for x in xs):
        raise Declined
    right = xs[1]._replace(terms=xs[1].as_terms())
    return add(params, [xs[0], *negate(params, [right], [right], settings)], ys, settings)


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


def _outer(xs: list[Value], y: Value) -> list[Value]:
    """A product that broadcasts both operands, as in `jnp.outer`."""
    labels = [Label(size) for size in y.array.shape]

    def own(x: Value) -> Factor:
        spanned = [label for label, n in zip(labels, x.array.shape, strict=True) if n > 1]
        return factor(x.array.reshape([label.size for label in spanned]), spanned)

    axes, exact = tuple(map(axis_of, labels)), jax.lax.Precision.HIGHEST
    term = Term(tuple(map(own, xs)), axes, (0,) * len(axes), precision=exact)
    if y.common or not cost.worth_tracking(term.entries, y.array.size):
        raise Declined
    return [y._replace(terms=(term,))]


def multiply(_: Params, xs: list[Value], ys: list[Value], __: Settings) -> list[Value]:
    if all(jnp.size(x.array) < jnp.size(ys[0].array) for x in xs):
        return _outer(xs, ys[0])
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
