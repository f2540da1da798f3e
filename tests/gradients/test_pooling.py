import flax.linen as nn
import jax
import numpy as np
import pytest

import jdp


@pytest.mark.parametrize(
    ("window", "strides", "padding", "rewritten"),
    [
        ((2, 2), (1, 1), "VALID", True),
        ((2, 2), (2, 2), "VALID", True),
        ((3, 3), (2, 2), "SAME", True),
        ((3, 2), (1, 3), ((2, 0), (1, 1)), True),
        ((4, 4), (2, 2), "SAME", False),
    ],
)
def test_max_pooling_sends_gradients_where_jax_does(window, strides, padding, rewritten):
    def loss(offset, image):
        pooled = nn.max_pool(image + offset, window, strides, padding)
        return (pooled * np.arange(1, pooled.size + 1).reshape(pooled.shape)).sum()

    images = np.random.default_rng(0).integers(3, size=(4, 7, 8, 2)).astype(np.float32)  # Ties.
    offset = np.zeros(images.shape[1:], np.float32)
    ours = jax.jit(lambda *args: jdp.to_dense(jdp.per_example_grad(loss)(*args)))
    expected = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(offset, images)
    np.testing.assert_array_equal(ours(offset, images), expected)
    if jax.default_backend() == "cpu":
        assert ("select_and_scatter" not in str(ours.trace(offset, images).jaxpr)) == rewritten
