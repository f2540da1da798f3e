"""The sizes of what `bilinear` computes on the way."""

import itertools

import jax
import jax.numpy as jnp
import pytest

from jdp._ops import bilinear


def loss(x1, x2, weight):
    return jnp.tanh(bilinear(x1, x2, weight)).sum()


def specs(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def largest_intermediate(f, *shapes):
    jaxpr = jax.make_jaxpr(f)(*specs(*shapes))
    return max(v.aval.size for eqn in jaxpr.eqns for v in eqn.outvars)


@pytest.mark.parametrize(("out", "in1", "in2"), [*itertools.permutations((2, 5, 20)), (1, 9, 9)])
def test_intermediates_lack_the_longest_axis(out, in1, in2):
    n = 100
    largest = largest_intermediate(jax.grad(loss, (0, 1, 2)), (n, in1), (n, in2), (out, in1, in2))
    longest = max(out, in1, in2)
    assert largest == n * max(out * in1 * in2 // longest, longest)


def test_all_pairs_are_not_expanded():
    largest = largest_intermediate(jax.grad(loss, (0, 1, 2)), (200, 1, 16), (300, 16), (8, 16, 16))
    assert largest == 200 * 300 * 8


def test_the_backward_keeps_at_most_two_matrices_for_each_example():
    args = specs((1024, 256), (1024, 256), (256, 256, 256))
    compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 1024 * 256 * 256 * 4
