"""Ordinary ways to call jdp that must work, or fail with their cause in the first line."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny_run
from privacy import toy

import jdp


@pytest.mark.parametrize("clip", [math.inf, jdp.PerLayer(jnp.inf)], ids=str)
def test_an_infinite_clip_without_noise_is_plain_sgd(clip):
    plan = tiny_run.make_plan(batch_size=64, steps=1, noise_multiplier=0)
    result = tiny_run.fit(plan=plan, clip=clip, optimizer=optax.sgd(1.0))
    params, data = tiny_run.make_params(), (tiny_run.X, tiny_run.Y)
    grads = jax.grad(lambda p: tiny_run.loss(p, data).mean())(params)
    chex.assert_trees_all_close(result.params, optax.tree.sub(params, grads), rtol=1e-5)
    assert result.report.mechanisms == ("no clipping",) and result.epsilon == math.inf
    assert plan.noise_std(clip, params) == 0
    with pytest.raises(ValueError, match="only with noise_multiplier=0"):
        toy.plan().privatize(clip)


def test_a_layer_added_in_a_banded_run_is_named():
    plan = toy.plan(bands=2)
    tx, params = plan.privatize(1.0), toy.PARAMS | {"new": jnp.zeros((7, 2))}
    state = tx.init(toy.PARAMS)
    grads = jax.eval_shape(toy.grad, params, next(toy.batches(plan, state)))
    with pytest.raises(ValueError, match=r"from 2 leaves to 3 \(shapes added: \[\(7, 2\)\]"):
        jax.eval_shape(tx.update, grads, state)


def test_apply_if_finite_around_the_chain_is_named_in_the_first_line():
    grads = toy.grad(toy.PARAMS, toy.first())
    with pytest.raises(TypeError, match=r"^optax\.apply_if_finite cannot go around privatize"):
        toy.once(optax.apply_if_finite(optax.chain(toy.private(), optax.sgd(1.0)), 3), grads)
    inside = optax.chain(toy.private(), optax.apply_if_finite(optax.identity(), 3))
    np.testing.assert_array_equal(*(toy.flat(toy.once(t, grads)) for t in (inside, toy.private())))


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        (jax.disable_jit, "jax_disable_jit"),
        (lambda: jax.transfer_guard("disallow"), "jax_transfer_guard_host_to_device"),
    ],
)
def test_fit_runs_under_debugging_settings_and_leaves_them_to_the_callback(setting, name, tmp_path):
    expected, params, seen = tiny_run.fit().params, tiny_run.make_params(), set()
    plan, optimizer = tiny_run.make_plan(), tiny_run.make_optimizer()
    with setting():
        wanted = getattr(jax.config, name)
        result = jdp.fit(
            *(tiny_run.loss, params, (tiny_run.X, tiny_run.Y), optimizer, plan),
            clip=1.0,
            secret=7,
            checkpoint_dir=tmp_path,
            checkpoint_every=12,
            callback=lambda _: seen.add(getattr(jax.config, name)),
        )
    chex.assert_trees_all_equal(result.params, expected)
    assert seen == {wanted}
