"""Evaluates the few primitives that would let one example reach another under `vmap`.

- When both operands of a convolution depend on the example, `vmap` makes the examples groups of one
  convolution. XLA may compute that as an ungrouped one with zeros between the groups, and 0 × NaN
  is NaN. One bad record would then cancel the whole batch.
- The "rbg" random generators, and any built on the same primitive, draw every row from the first
  row's key. One record would then set the randomness of the whole batch.

Either would move the sum by many times the bound.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.extend import core
from jax.extend.core import primitives

from jdp._gradients import compat
from jdp._gradients.lazy import Value

Run = Callable[[Any, Sequence[Value]], list[Value]]

_KEYED = (
    primitives.random_bits_p,
    primitives.random_fold_in_p,
    primitives.random_gamma_p,
    primitives.random_seed_p,
    primitives.random_split_p,
)


def draws_apart(key_dtype: Any) -> bool:
    """Whether a generator is known to draw each row from that row's key: Threefry and Philox."""
    return str(key_dtype) in ("key<fry>", "key<fry4>", "key<phx2>", "key<phx4>")


def _shares_randomness(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive in _KEYED:
        key = eqn.outvars[0] if eqn.primitive is primitives.random_seed_p else eqn.invars[0]
        return not draws_apart(getattr(key.aval, "dtype", None))
    return eqn.primitive is lax.rng_bit_generator_p


def _holds(eqn: core.JaxprEqn, test: Callable[[core.JaxprEqn], bool]) -> bool:
    programs = core.jaxprs_in_params(eqn.params)
    return any(test(inner) or _holds(inner, test) for jaxpr in programs for inner in jaxpr.eqns)


def hides_a_leak(eqn: core.JaxprEqn) -> bool:
    """Whether an equation holds a program with one of those primitives."""
    return _holds(eqn, lambda e: e.primitive is lax.conv_general_dilated_p or _shares_randomness(e))


def refuses_rows(eqn: core.JaxprEqn) -> bool:
    """Whether this is Equinox's check that a loop's counter is the same for all examples."""
    return eqn.primitive.name == "nonbatchable"


def _convolve(eqn: core.JaxprEqn, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Convolves all examples' finite entries at once, and settles the others' results apart."""

    def plain(pair: Sequence[jax.Array]) -> Any:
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
    def only_if_needed(rows: int, batched: list[Any], good: Any, pair: Any) -> tuple[Any, bool]:
        def row(i: jax.Array) -> Any:
            return plain(
                [x[i] if mapped else x for x, mapped in zip(pair, batched[1], strict=True)]
            )

        def one_by_one() -> Any:
            return lax.map(row, jnp.arange(rows))

        like = jax.eval_shape(one_by_one)
        return lax.cond(good.all(), lambda: jnp.zeros_like(like), one_by_one), True

    return jnp.where(good, result, apart(good, lax.stop_gradient([lhs, rhs])))


def _arrays(run: Run, jaxpr: Any, inputs: Sequence[Value]) -> list[Any]:
    return [output.array for output in run(jaxpr, inputs)]


def _cond(eqn: core.JaxprEqn, inputs: list[Value], run: Run) -> list[Any]:
    index, *operands = inputs
    branches = [partial(_arrays, run, jaxpr, operands) for jaxpr in eqn.params["branches"]]
    return list(lax.switch(index.array, branches))


def _while(eqn: core.JaxprEqn, inputs: list[Value], run: Run) -> list[Any]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]

    def test(carry: list[Any]) -> Any:
        return _arrays(run, eqn.params["cond_jaxpr"], [*inputs[:first], *map(Value, carry)])[0]

    def body(carry: list[Any]) -> list[Any]:
        return _arrays(run, eqn.params["body_jaxpr"], [*inputs[first:second], *map(Value, carry)])

    return lax.while_loop(test, body, [value.array for value in inputs[second:]])


def bind(eqn: core.JaxprEqn, inputs: Sequence[Value], run: Run) -> list[Any]:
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
    if not (_shares_randomness(eqn) or hides_a_leak(eqn)):
        return compat.bind(eqn, arrays)
    inputs = [Value(value.array, common=value.common) for value in inputs]
    if eqn.primitive is lax.cond_p and shared[0] and not eqn.params.get("branches_platforms"):
        return _cond(eqn, inputs, run)
    # Run one example at a time, such a loop would return a counter for each. One that the model
    # has mapped may have a test for each row, which lax refuses.
    is_loop = eqn.primitive is lax.while_p and not eqn.params["cond_jaxpr"].out_avals[0].shape
    if is_loop and _holds(eqn, refuses_rows):
        return _while(eqn, inputs, run)
    return list(sequential_vmap(lambda xs: compat.bind(eqn, xs))(arrays))
