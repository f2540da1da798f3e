"""One small linear model, so that the tests share their compilations, and its NumPy twin."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import linalg

import jdp

SIZE, ROWS = 64, 32
_rng = np.random.default_rng(0)
X = (_rng.normal(size=(SIZE, 6)) * np.exp(_rng.normal(size=(SIZE, 1)))).astype(np.float32)
Y = _rng.normal(size=(SIZE, 5)).astype(np.float32)
DATA = (X, Y)
PARAMS = {"b": jnp.zeros(5), "w": jnp.asarray(_rng.normal(size=(6, 5)) / 4, jnp.float32)}


def loss(params, example):
    x, y = example
    return jnp.sum((x @ params["w"] + params["b"] - y) ** 2) / 2


grad = jax.jit(jdp.per_example_grad(loss))


def plan(**changes):
    settings = {"dataset_size": SIZE, "batch_size": 8, "steps": 4, "noise_multiplier": 1.0}
    return jdp.Plan(**{**settings, "delta": 1e-5, **changes})


def batches(plan, state, data=DATA):
    return plan.batches(data, state, multiple_of=ROWS)


def first(mask=None):
    """A batch of the first rows, from no plan."""
    return jdp.Batch((X[:ROWS], Y[:ROWS]), np.ones(ROWS, bool) if mask is None else mask)


def private(clip=1.0, sigma=0.0, divisor=1, secret=0):
    return jdp.privatize(
        clip=clip, noise_multiplier=sigma, expected_batch_size=divisor, secret=secret
    )


def once(tx, grads, params=PARAMS):
    return tx.update(grads, tx.init(params), params)[0]


def train(tx, batches, params, state):
    for batch in batches:
        updates, state = tx.update(grad(params, batch), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def flat(tree):
    return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])


def gradients(x, y, params=PARAMS):
    """Each example's gradient by hand, in float64, in the order of `flat`."""
    error = x.astype(np.float64) @ np.asarray(params["w"]) + np.asarray(params["b"]) - y
    return np.hstack([error, (x[:, :, None] * error[:, None, :]).reshape(len(x), 30)])


def clipped(rows, clip):
    return rows * clip / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), clip)


def blt_matrix(strategy, steps):
    decays, weights = np.reshape(strategy, (2, -1))
    column = [1, *(weights @ decays**t for t in range(steps - 1))]
    return linalg.toeplitz(column, np.zeros(steps))


WIDE = jnp.zeros(20_000)
_still = jax.jit(jdp.per_example_grad(lambda params, x: 0 * params[x]))


def noise_of(plan, tx):
    """The updates, [steps, entries], of a run whose gradients are zero."""
    state, rows, update = tx.init(WIDE), [], jax.jit(tx.update)
    for batch in batches(plan, state, np.arange(SIZE)):
        updates, state = update(_still(WIDE, batch), state)
        rows.append(updates)
    assert state.steps == plan.steps
    return np.array(rows, float)
