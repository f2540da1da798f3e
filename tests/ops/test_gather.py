"""`gather` against `numpy.take`, and its indices' edge cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jdp._ops import gather

X = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


@jax.jit
def value_and_counts(x, indices):
    y, pullback = jax.vjp(lambda x: gather(x, indices), x)
    return y, pullback(jnp.ones_like(y))[0]


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("indices", [1, -3, [], [[], []], [2, 0, 2], [[0, -1], [2, 2]], range(2)])
def test_matches_numpy(indices, axis):
    expected = np.take(X, np.array(indices, int), axis)
    got = jax.jit(lambda x: gather(x, indices, axis))(X)
    np.testing.assert_array_equal(got, expected, strict=True)


def test_repeated_indices_accumulate():
    weights = np.array([1.0, 10.0, 100.0, 1000.0])
    grad = jax.jit(jax.grad(lambda x: gather(x, [2, 0, 2, -1]) @ weights))(np.zeros(3))
    np.testing.assert_array_equal(grad, [10, 0, 1101])


@pytest.mark.parametrize(
    "indices", [3, -4, [0, 3], np.int64(2**32), np.uint64(2**64 - 1), np.uint8(255), [2**70]]
)
def test_concrete_index_out_of_range_raises(indices):
    with pytest.raises(IndexError, match=rf"Index {np.max(indices)} .*\(3, 4, 5\)"):
        gather(X, indices)


def test_concrete_index_raises_under_jit():
    closed_over = jnp.array([0, 7])
    with pytest.raises(IndexError, match="Index 7"):
        jax.jit(lambda x: gather(x, closed_over))(X)
    with pytest.raises(IndexError, match="Index 7"):
        jax.jit(lambda i: gather(X, [i, 7]))(0)


def test_lists_may_mix_traced_and_concrete_indices():
    got = jax.jit(lambda i: gather(X, [[i, -1], (0, i + 1)]))(np.uint8(1))
    np.testing.assert_array_equal(got, X[[[1, -1], [0, 2]]])


@pytest.mark.parametrize("size", [3, 200])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_traced_index_out_of_range_reads_zero_and_has_no_gradient(dtype, size):
    info = np.iinfo(dtype)
    edges = [info.min, info.max, 0, 2, -1, size - 1, size, -size, -size - 1, 2**32 + 1, -(2**32)]
    indices = [i for i in edges if info.min <= i <= info.max]
    x = np.arange(1.0, size + 1)
    with jax.enable_x64(info.bits == 64):
        y, counts = value_and_counts(x, np.array(indices, dtype))
    np.testing.assert_array_equal(y, [x[i] if -size <= i < size else 0 for i in indices])
    valid = [i % size for i in indices if -size <= i < size]
    np.testing.assert_array_equal(counts, np.bincount(valid, minlength=size))


def test_empty_axis():
    y, counts = value_and_counts(np.ones((0, 2)), np.array([0, -1]))
    np.testing.assert_array_equal(y, np.zeros((2, 2)))
    assert counts.shape == (0, 2)


def test_booleans_are_gathered():
    got = jax.jit(gather)(np.array([True, False]), np.array([1, 0, 5]))
    np.testing.assert_array_equal(got, [False, True, False], strict=True)


@pytest.mark.parametrize("indices", [1.0, [0.5], True, np.array([True, False]), np.zeros(0), None])
def test_indices_must_be_integers(indices):
    with pytest.raises(TypeError, match="indices must be integers"):
        gather(X, indices)
    with pytest.raises(TypeError, match="indices must be integers"):
        jax.jit(gather)(X, indices)
