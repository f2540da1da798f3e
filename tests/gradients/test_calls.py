"""The ways in which `per_example_grad` can be called."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from gradients.checks import check, floats, private_step, quick
from jax import lax

import jdp

PARAMS = {"w": 0.3 * floats(0, 12, 12), "table": floats(1, 30, 12)}
BATCH = floats(2, 3, 2, 12), np.array([[2, 2], [0, -1], [5, 9]], np.int32)


def loss(params, example):
    @jax.checkpoint
    def step(h, pair):
        return jnp.tanh(h @ params["w"] + pair[0] + params["table"][pair[1]]), None

    return jnp.sin(lax.scan(step, example[0][0], example)[0] @ params["table"].T).sum()


def plain_norms(params, batch):
    grads = jax.vmap(jax.grad(loss), (None, 0))(params, batch)
    return jnp.sqrt(sum(jnp.sum(g**2, (1, 2)) for g in grads.values()))


def norms(params, batch):
    return jdp.norms(jdp.per_example_grad(loss)(params, batch))


def test_without_jit():
    values, grads = jdp.per_example_value_and_grad(loss)(PARAMS, BATCH)
    assert "factored" in repr(grads["w"])
    np.testing.assert_allclose(values, quick(jax.vmap(loss, (None, 0)))(PARAMS, BATCH), rtol=1e-5)
    np.testing.assert_allclose(jdp.norms(grads), quick(plain_norms)(PARAMS, BATCH), rtol=1e-5)


def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert jax.eval_shape(norms, PARAMS, BATCH).shape == (3,)
        example = jax.tree.map(lambda x: x[0], BATCH)
        assert jax.eval_shape(jdp.grouped_grad(loss), PARAMS, example)["w"].shape == (12, 12)


def test_under_vmap_over_parameters():
    ensemble = jax.tree.map(lambda x: np.stack([x, -0.5 * x]), PARAMS)
    got, wanted = (quick(jax.vmap(f, (0, None)))(ensemble, BATCH) for f in (norms, plain_norms))
    np.testing.assert_allclose(got, wanted, rtol=1e-5)


@pytest.mark.parametrize("read", ["dense", pytest.param("norms", marks=pytest.mark.slow)])
def test_under_grad(read):
    def penalty(params):
        grads = jdp.per_example_grad(loss)(params, BATCH)
        parts = jax.tree.leaves(jdp.to_dense(grads)) if read == "dense" else [jdp.norms(grads)]
        return sum(jnp.sum(part**2) for part in parts)

    wanted = quick(jax.grad(lambda params: jnp.sum(plain_norms(params, BATCH) ** 2)))(PARAMS)
    reference.assert_close(quick(jax.grad(penalty))(PARAMS), wanted)


def test_an_empty_batch_sums_to_zero():
    empty = jax.tree.map(lambda x: x[:0], BATCH)
    total, none = quick(lambda *args: (private_step(loss)(*args), norms(*args)))(PARAMS, empty)
    assert none.shape == (0,)
    jax.tree.map(lambda t, p: np.testing.assert_array_equal(t, 0 * p), total, PARAMS)


def test_float64():
    with jax.enable_x64(True):
        params = jax.tree.map(np.float64, PARAMS)
        check(loss, params, (np.float64(BATCH[0]), BATCH[1]), {"w", "table"}, tolerance=1e-12)


def test_python_scalars_and_constant_gradients():
    def loss(params, x):
        a, b, c, vector = params
        return a * x.sum() + b + 0 * c + vector[jnp.argmax(x)] + vector.at[1].get(mode="clip")

    grads = jdp.per_example_grad(loss)((2.0, 3.0, 4.0, jnp.ones(9)), np.float32([[1, 2], [5, 0]]))
    rows = np.eye(9)[[1, 0]] + np.eye(9)[[1, 1]]
    reference.assert_close(jdp.to_dense(grads), [np.array([3, 5]), np.ones(2), np.zeros(2), rows])
    np.testing.assert_allclose(jdp.norms(grads), np.sqrt([14, 28]), rtol=1e-6)


def test_auxiliary_results_have_a_row_for_each_example():
    def with_aux(w, x):
        return jnp.sin(x @ w).sum(), {"product": x @ w, "constant": 7, "nothing": None}

    grad = jdp.per_example_grad(with_aux, has_aux=True)
    _, aux = quick(grad)(PARAMS["w"], BATCH[0])
    np.testing.assert_allclose(aux["product"], BATCH[0] @ PARAMS["w"], atol=1e-5)
    assert aux["constant"].tolist() == [7, 7, 7]


@pytest.mark.parametrize("grouped", [False, True])
def test_an_effect_in_a_loop_happens_once_a_step(grouped):
    seen = []

    def noisy(w, x):
        def step(h, x):
            jax.debug.callback(seen.append, h)
            return jnp.tanh(h @ w + x), None

        return lax.scan(step, x[0], x)[0].sum()

    grad = jdp.grouped_grad(noisy, group_size=1) if grouped else jdp.per_example_grad(noisy)
    quick(grad)(PARAMS["w"], BATCH[0][0] if grouped else BATCH[0][:1])
    jax.effects_barrier()
    assert len(seen) == 2


@pytest.mark.parametrize("transform", [jdp.per_example_grad, jdp.grouped_grad])
def test_a_stencil_does_not_multiply_terms(transform):
    def smoothed(w, x, steps=5):
        h = x.reshape(-1) @ w
        for _ in range(steps):  # Each doubles the number of paths.
            h = (h + jnp.pad(h, (1, 0))[:-1]) / 2
        return jnp.sin(h).sum()

    w, x = floats(0, 5, 60), floats(1, 1, 5)
    long = jax.make_jaxpr(transform(lambda w, x: smoothed(w, x, 40)))(w, x)
    assert len(long.eqns) < 40 * 20
    got = quick(transform(smoothed))(w, x)
    got = got if transform is jdp.grouped_grad else jdp.to_dense(got)[0]
    reference.assert_close(got, quick(jax.grad(smoothed))(w, x))


def test_repeated_rows_get_both_contributions():
    def loss(table, ids):
        return (table[ids] * jnp.array([[1.0], [10.0], [100.0]])).sum()

    total = quick(private_step(loss, 1e6))(np.zeros((20, 2), np.float32), np.array([[2, 0, 2]]))
    np.testing.assert_allclose(total[:, 0], [10, 0, 101] + 17 * [0], rtol=1e-6)


def test_a_scale_over_a_map_is_measured_after_the_sum_over_positions():
    grad = jdp.per_example_grad(lambda scale, x: jdp.affine(x, scale, None).sum())
    got = quick(lambda *args: jdp.norms(grad(*args)))(np.ones(4, "f"), np.ones((1, 5, 7, 4), "f"))
    np.testing.assert_allclose(got, [35 * 2], rtol=1e-6)
