"""Records that are built to make rounding errors add up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdp


@pytest.mark.parametrize(("width", "examples"), [(256, 2000), (768, 1000), (4096, 400)])
def test_norms_are_not_too_small_when_every_rounding_errs_one_way(width, examples):
    """After one large entry, a running sum rounds each of many equal small ones alike."""
    rng = np.random.default_rng(0)
    x = np.ones((examples, 2, width), np.float32)
    x[:, :, 0] = rng.uniform(1, 6000, (examples, 1)) ** rng.uniform(0.3, 1, (examples, 1))
    x[:, 1, 0] *= 1 + 10 ** rng.uniform(-3, -0.5, examples)
    signs = np.broadcast_to(np.float32([[1], [-1]]), (examples, 2, 16))
    grad = jdp.per_example_grad(lambda w, example: jnp.sum(example[0] @ w * example[1]))
    got = jax.jit(lambda *args: jdp.norms(grad(*args)))(jnp.zeros((width, 16)), (x, signs))
    true = 4 * np.linalg.norm(x[:, 0].astype(np.float64) - x[:, 1], axis=1)
    assert np.max(true / got) <= 1.001
