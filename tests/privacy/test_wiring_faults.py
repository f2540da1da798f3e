"""Miswired optimizers raise, and the error says what to do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from privacy import toy

import jdp

REFUSAL = (TypeError, ValueError)
LABELS = {"b": "bias", "w": "weight"}


def test_an_ordinary_gradient_is_refused():
    ordinary = jax.tree.map(jnp.ones_like, toy.PARAMS)
    with pytest.raises(TypeError, match=r"per_example_grad.*grads\['b'\].*from_dense"):
        toy.once(toy.private(), ordinary)


def test_raw_gradients_cannot_be_applied():
    with pytest.raises(REFUSAL, match="privatize first"):
        optax.apply_updates(toy.PARAMS, toy.grad(toy.PARAMS, toy.first()))


MISWIRED = {
    "sgd alone": lambda dp: optax.sgd(0.1),
    "adam alone": lambda dp: optax.adam(0.1),
    "masked": lambda dp: optax.masked(dp, {"b": False, "w": True}),
    "global clip before": lambda dp: optax.chain(optax.clip_by_global_norm(1.0), dp),
    "clip before": lambda dp: optax.chain(optax.clip(1.0), dp),
    "scale before": lambda dp: optax.chain(optax.scale(2.0), dp),
    "decay before": lambda dp: optax.chain(optax.add_decayed_weights(0.1), dp),
    "ema before": lambda dp: optax.chain(optax.ema(0.9), dp),
    "apply_if_finite around": lambda dp: optax.apply_if_finite(dp, 3),
    "in branches": lambda dp: optax.multi_transform({"bias": dp, "weight": dp}, LABELS),
    "in one branch": lambda dp: optax.multi_transform(
        {"bias": optax.sgd(0.1), "weight": dp}, LABELS
    ),
}


@pytest.mark.parametrize("name", MISWIRED)
@pytest.mark.parametrize("summed", [False, True])
def test_privatize_must_come_first(name, summed, summed_grads):
    grads = summed_grads if summed else toy.grad(toy.PARAMS, toy.first())
    with pytest.raises(REFUSAL, match="privatize first"):
        jax.eval_shape(lambda grads: toy.once(MISWIRED[name](toy.private()), grads), grads)


@pytest.fixture(scope="module")
def summed_grads():
    return jax.eval_shape(jdp.clipped_grad(toy.loss, 1.0), toy.PARAMS, toy.first())


def test_multi_steps_points_to_clipped_grad():
    tx = optax.MultiSteps(toy.private(), 2)
    with pytest.raises(REFUSAL, match="clipped_grad"):
        toy.once(tx, toy.grad(toy.PARAMS, toy.first()))


def test_part_of_a_gradient_is_refused():
    grads = toy.grad(toy.PARAMS, toy.first())
    for part in ({"w": grads["w"]}, {"b": grads["w"], "w": grads["w"]}):
        with pytest.raises(ValueError, match="whole effect"):
            toy.once(toy.private(), part, dict.fromkeys(part, toy.PARAMS["w"]))


def test_clipped_sums_cannot_be_added(summed_grads):
    with pytest.raises(TypeError, match="microbatch_size"):
        jax.eval_shape(lambda g: jax.tree.map(jnp.add, g, g), summed_grads)
    with pytest.raises(TypeError, match="microbatch_size"):
        summed_grads["w"] + summed_grads["w"]


@pytest.mark.parametrize("clip", [0.5, jdp.PerLayer(1.0), jdp.Automatic(1.0)])
def test_clipped_sums_need_the_same_clip(clip, summed_grads):
    with pytest.raises(ValueError, match="same clip"):
        toy.once(toy.private(clip), summed_grads)


def test_the_mask_travels_with_the_batch():
    plan = toy.plan(noise_multiplier=0)
    tx = plan.privatize(1.0, secret=0)
    state = tx.init(toy.PARAMS)
    batch = next(toy.batches(plan, state))
    total = toy.clipped(toy.gradients(*batch.examples), 1.0)[batch.mask].sum(0)
    filled = jax.tree.map(lambda x: np.where(batch.mask[:, None], x, x[0]), batch.examples)
    careless = batch.replace(examples=filled, mask=np.ones(toy.ROWS, bool))
    updates, _ = tx.update(toy.grad(toy.PARAMS, careless), state)
    np.testing.assert_allclose(toy.flat(updates), total / 8, atol=1e-6)
    with pytest.raises(TypeError, match=r"Pass it whole.*batch\.examples"):
        _x, _y = batch


@pytest.mark.parametrize(
    ("loss", "params", "batch", "message"),
    [
        (toy.loss, toy.PARAMS, (toy.X, toy.Y[1:]), r"different lengths.*64.*63"),
        (lambda p, e: e[0] @ p["w"], toy.PARAMS, toy.DATA, r"loss must return one real scalar"),
        (toy.loss, {**toy.PARAMS, "b": np.zeros(5, int)}, toy.DATA, r"params\['b'\].*floats"),
        (toy.loss, toy.PARAMS, jdp.Batch(toy.DATA, np.ones(toy.SIZE)), "mask must be boolean"),
    ],
)
def test_bad_inputs_are_named(loss, params, batch, message):
    for function in (jdp.per_example_grad(loss), jdp.clipped_grad(loss, 1.0, microbatch_size=4)):
        with pytest.raises(REFUSAL, match=message):
            jax.eval_shape(function, params, batch)


@pytest.mark.parametrize("name", ["clip", "noise_multiplier", "expected_batch_size"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1, None, "1"])
def test_bad_settings_are_named(name, value):
    settings = {"clip": 1, "noise_multiplier": 1, "expected_batch_size": 8, name: value}
    with pytest.raises(REFUSAL, match=f"{name} must"):
        jdp.privatize(**settings)


def test_clipped_sums_that_were_scaled_behind_the_guard_release_nothing():
    params, batch = jnp.ones(3), jnp.ones((4, 3))
    grads = jdp.clipped_grad(jnp.vdot, 1.0)(params, batch)
    scaled = jax.tree.map(lambda x: 2 * x if x.dtype == jnp.float32 else x, grads)
    tx = jdp.privatize(clip=1.0, noise_multiplier=1.0, expected_batch_size=4)
    assert jnp.isfinite(tx.update(grads, tx.init(params))[0]).all()
    assert jnp.isnan(tx.update(scaled, tx.init(params))[0]).all()
