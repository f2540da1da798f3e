"""What the tests compare with: a plain loop over examples, in float64."""

import jax
import jax.numpy as jnp
import numpy as np

import jdp


def _widen(tree):
    def widen(leaf):
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.asarray(np.asarray(leaf, np.float64) if is_float else leaf)

    return jax.tree.map(widen, tree)


def loop_gradients(loss, params, batch, *, float64=True):
    """Each example's gradient leaves as float64 NumPy arrays, by `jax.grad` alone."""
    with jax.enable_x64(float64):
        if float64:
            params, batch = _widen((params, batch))
        grad = jax.jit(jax.grad(loss))
        rows = range(len(jax.tree.leaves(batch)[0]))
        grads = [grad(params, jax.tree.map(lambda x, i=i: x[i], batch)) for i in rows]
        return [[np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(g)] for g in grads]


def norm(leaves):
    return np.sqrt(sum(np.sum(np.square(np.asarray(leaf, np.float64))) for leaf in leaves))


def clip_and_sum(gradients, clip):
    scales = [clip / max(norm(leaves), clip) for leaves in gradients]
    return [
        sum(scale * leaf for scale, leaf in zip(scales, column, strict=True))
        for column in zip(*gradients, strict=True)
    ]


def noiseless_sum(grads, params, clip):
    """What `privatize` makes of gradients with σ = 0 and a divisor of one."""
    tx = jdp.privatize(clip=clip, noise_multiplier=0, expected_batch_size=1, secret=0)
    return tx.update(grads, tx.init(params))[0]


def assert_close(actual, expected, tolerance=1e-4):
    """Compares each leaf in L2 norm, relative to its own size or a hundredth of the whole's."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    floor = norm(expected) / 100
    for place, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert np.shape(got) == np.shape(wanted)
        error = norm([np.asarray(got, np.float64) - np.asarray(wanted, np.float64)])
        assert error <= tolerance * max(norm([wanted]), floor), f"leaf {place} is off by {error}"


def assert_matches_loop(loss, params, batch, *, tolerance=1e-4, float64=True):
    """Checks norms, dense gradients and the clipped sum, with about half the examples clipped."""
    expected = loop_gradients(loss, params, batch, float64=float64)
    norms = [norm(leaves) for leaves in expected]
    clip = float(np.median(norms)) or 1.0

    @jax.jit
    def compute(params, batch):
        grads = jdp.per_example_grad(loss)(params, batch)
        return jdp.norms(grads), jdp.to_dense(grads), noiseless_sum(grads, params, clip)

    got_norms, dense, total = compute(params, batch)
    np.testing.assert_allclose(got_norms, norms, rtol=tolerance)
    assert_close(dense, [np.stack(column) for column in zip(*expected, strict=True)], tolerance)
    assert_close(total, clip_and_sum(expected, clip), tolerance)


def factored(loss, params, batch):
    """The paths of the parameters whose gradients are factored."""
    return {row.path for row in jdp.explain(loss, params, batch).rows if row.form == "factored"}
