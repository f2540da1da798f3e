"""`from_batch_loss`, and `from_dense` with a batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from gradients.checks import floats, private_step, quick

import jdp

W, X = floats(0, 12, 12), floats(1, 5, 12)


def batch_loss(w, x):
    assert x.ndim == 2
    return jnp.tanh(x @ w).sum(1).mean(0)


def test_the_examples_gradients_average_to_that_of_the_batch_loss():
    loss = jdp.from_batch_loss(batch_loss)
    reference.assert_close(quick(private_step(loss, 1e6))(W, X) / 5, jax.grad(batch_loss)(W, X))
    assert reference.factored(loss, W, X)


def test_a_batch_loss_keeps_its_key_and_its_second_result():
    def loss(w, x, key):
        return batch_loss(w, x), {"draws": jax.random.uniform(key, x.shape[:1])}

    grad = jdp.per_example_grad(jdp.from_batch_loss(loss), has_aux=True)
    draws = quick(lambda: grad(W, X, key=jax.random.key(0))[1])()["draws"]
    assert draws.shape == (5, 1) and len(np.unique(draws)) == 5


def test_a_plan_clips_any_vectors_and_its_padding_counts_for_nothing():
    plan = jdp.Plan(dataset_size=40, batch_size=5, steps=2, noise_multiplier=0, delta=1e-5)
    tx, updates = plan.privatize(1.0, secret=0), floats(2, 40, 3)
    state = tx.init(np.zeros(3, "f4"))

    @quick
    def step(state, batch, filler):
        rows = jnp.where(batch.mask[:, None], batch.examples, filler)
        return tx.update(jdp.from_dense(rows, batch=batch), state)

    for batch, filler in zip(
        plan.batches(updates, state, multiple_of=32), (np.nan, 1e9), strict=True
    ):
        assert not batch.mask.all()
        mean, state = step(state, batch, filler)
        rows = [[row] for row in batch.examples[batch.mask]]
        reference.assert_close(5 * mean, reference.clip_and_sum(rows, 1.0))
    assert plan.report(state).steps == 2

    with pytest.raises(ValueError, match=r"pass batch= to jdp\.from_dense"):
        tx.update(jdp.from_dense(batch.examples), state)
    with pytest.raises(ValueError, match="padding included"):
        jdp.from_dense(batch.examples[batch.mask], batch=batch)
    with pytest.raises(TypeError, match=r"must be the jdp\.Batch"):
        jdp.from_dense(batch.examples, batch=batch.mask)
