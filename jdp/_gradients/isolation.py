"""Evaluates the few primitives that would let one example reach another under `vmap`.

- When both operands of a convolution depend on the example, `vmap` makes the examples groups of one
  convolution. XLA may compute that as an ungrouped one with zeros between the groups, and 0 × NaN
  is NaN. One bad record would then cancel the whole batch.
- The "rbg" random generators, and any built on the same primitive, draw every row from the first
  row's key. One record would then set the randomness of the whole batch.

Either would move the sum by many times the bound. `ragged_dot` cannot be mapped at all, so where
its rule does not reach it, it runs one example at a time too.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.extend import core
from jax.extend.core import primitives

from jdp._gradients import compat
from jdp._gradients.lazy import Value
from jdp._types import Array, PyTree

Run = Callable[[object, Sequence[Value]], list[Value]]

RAGGED_DOT = "ragged_dot_general"

_KEYED = (
    primitives.random_bits_p,
    primitives.random_fold_in_p,
    primitives.random_gamma_p,
    primitives.random_seed_p,
    primitives.random_split_p,
)


def draws_apart(key_dtype: object) -> bool:
    """Whether a generator is known to draw each row from that row's key: Threefry and Philox."""
    return str(key_dtype) in ("key<fry>", "key<fry4>", "key<phx2>", "key<phx4>")


def _shares_randomness(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive in _KEYED:
        key = eqn.outvars[0] if eqn.primitive is primitives.random_seed_p else eqn.invars[0]
        return not draws_apart(getattr(key.aval, "dtype", None))
    return eqn.primitive is lax.rng_bit_generator_p


def _runs_alone(eqn: core.JaxprEqn) -> bool:
    return _shares_randomness(eqn) or eqn.primitive.name == RAGGED_DOT


def _holds(eqn: core.JaxprEqn, test: Callable[[core.JaxprEqn], bool]) -> bool:
    programs = core.jaxprs_in_params(eqn.params)
    return any(test(inner) or _holds(inner, test) for jaxpr in programs for inner in jaxpr.eqns)


def hides_a_leak(eqn: core.JaxprEqn) -> bool:
    """Whether an equation holds a program with one of those primitives."""
    return _holds(eqn, lambda e: e.primitive is lax.conv_general_dilated_p or _runs_alone(e))


def refuses_rows(eqn: core.JaxprEqn) -> bool:
    """Whether this is Equinox's check that a loop's counter is the same for all examples."""
    return eqn.primitive.name == "nonbatchable"


def _convolve(eqn: core.JaxprEqn, lhs: Array, rhs: Array) -> Array:
    """Convolves all examples' finite entries at once, and settles the others' results apart."""

    def plain(pair: Sequence[Array]) -> Array:
        return compat.bind(eqn, pair)[0]

    finite = jnp.isfinite(lhs), jnp.isfinite(rhs)
    result = plain([jnp.where(finite[0], lhs, 0), jnp.where(finite[1], rhs, 0)])
    good = finite[0].all() & finite[1].all()
    _, rhs_spec, out_spec = eqn.params["dimension_numbers"]
    window = math.prod(rhs.shape[axis] for axis in rhs_spec[2:])
    if window >= math.prod(result.shape[axis] for axis in out_spec[2:]):
        # As in a kernel's gradient, where one non-finite entry cancels the example in any case.
        return jnp.where(good, result, jnp.nan)

    # A filter slides over a signal, and the model may go on to drop the entries that it spoils.
    apart = custom_vmap(lambda _, pair: plain(pair))

    @apart.def_vmap
    def only_if_needed(rows: int, batched: PyTree, good: Array, pair: PyTree) -> PyTree:
        def row(i: Array) -> Array:
            return plain([x[i] if batched[1][k] else x for k, x in enumerate(pair)])

        def one_by_one() -> Array:
            return lax.map(row, jnp.arange(rows))

        like = jax.eval_shape(one_by_one)
        return lax.cond(good.all(), lambda: jnp.zeros_like(like), one_by_one), True

    return jnp.where(good, result, apart(good, lax.stop_gradient([lhs, rhs])))


def bind(eqn: core.JaxprEqn, inputs: Sequence[Value], run: Run) -> list[Array]:
    """Evaluates an equation so that, under `vmap`, each row depends on its own example alone.

    `run` evaluates a program that the equation holds, in the same way.
    """
    arrays, shared = [value.array for value in inputs], [value.common for value in inputs]
    if all(shared):
        return compat.bind(eqn, arrays)
    if eqn.primitive is lax.conv_general_dilated_p:
        if any(shared) or not jnp.issubdtype(arrays[0].dtype, jnp.inexact):
            return compat.bind(eqn, arrays)
        return [_convolve(eqn, *arrays)]
    if not (_runs_alone(eqn) or hides_a_leak(eqn)):
        return compat.bind(eqn, arrays)
    is_branch = eqn.primitive is lax.cond_p and not eqn.params.get("branches_platforms")
    # Run one example at a time, such a loop would return a counter for each. One that the model
    # has mapped may have a test for each row, which lax refuses.
    is_loop = eqn.primitive is lax.while_p and not eqn.params["cond_jaxpr"].out_avals[0].shape
    if (is_branch and shared[0]) or (is_loop and _holds(eqn, refuses_rows)):

        def inner(program: object, own: slice, more: Sequence[Array]) -> list[Array]:
            fixed = (Value(x.array, common=x.common) for x in inputs[own])
            return [y.array for y in run(program, [*fixed, *map(Value, more)])]

        return compat.rebuilt(eqn, arrays, inner)
    return list(sequential_vmap(lambda xs: compat.bind(eqn, xs))(arrays))
