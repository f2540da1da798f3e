"""`grouped_grad` returns what `jax.grad` does, with fewer and larger products."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from gradients import test_constructs
from gradients.checks import equations, floats, quick
from jax import lax

import jdp
from jdp._gradients import compat

STEPS, BATCH, D = 7, 3, 10
W, X = 0.3 * floats(0, D, D), floats(1, STEPS, BATCH, D)


def step(w):
    return lambda h, x: (jnp.tanh(h @ w + x),) * 2


def forward(w, x, reverse=False):
    return jnp.sin(lax.scan(step(w), x[0], x, reverse=reverse)[1] * x).sum()


def backward(w, x):
    return forward(w, x, True)


def both_ways(w, x):
    return forward(w, x) * backward(w, x) / 10


def decayed(w, x):
    return forward(w, x) + 0.5 * jnp.sum(w**2)


def unrolled(w, x):
    h = x[0]
    for row in x:
        h, _ = step(w)(h, row)
    return h.sum() + jnp.sum(w**2)


def nested(w, x):
    return jnp.sin(
        lax.scan(lambda x, _: (lax.scan(step(w), x[0], x)[1], None), x, length=2)[0]
    ).sum()


def rematerialised(w, x):
    return jnp.sin(lax.scan(jax.checkpoint(step(w)), x[0], x)[1]).sum()


def weight_products(grad, *args, shape=(D, D)):
    """For each product shaped like the weight: the length that it sums, and the loops around it."""
    found = []
    for eqn, inside in equations(jax.make_jaxpr(grad)(*args)):
        if eqn.primitive is lax.dot_general_p and eqn.outvars[0].aval.shape == shape:
            (summed, _), _ = eqn.params["dimension_numbers"]
            length = math.prod(eqn.invars[0].aval.shape[axis] for axis in summed)
            found.append((length, inside.count("scan")))
    return sorted(found)


@pytest.mark.parametrize(
    ("loss", "group_size", "products"),
    [
        (forward, None, [(7, 0)]),
        (forward, 1, [(1, 1)]),
        (forward, 3, [(1, 0), (3, 1)]),
        (forward, 7, [(7, 0)]),
        (backward, None, [(7, 0)]),
        (backward, 4, [(3, 0), (4, 1)]),
        (both_ways, None, [(14, 0)]),
        (both_ways, 100, [(7, 0), (7, 0)]),
        (decayed, None, [(7, 0)]),
        (decayed, 5, [(2, 0), (5, 1)]),
        (unrolled, None, [(7, 0)]),
        (unrolled, 3, [(1, 0), (3, 0), (3, 0)]),
        (nested, None, [(14, 0)]),
        (nested, 4, [(3, 1), (4, 2)]),
        (rematerialised, None, [(7, 0)]),
    ],
)
def test_products_are_merged(loss, group_size, products):
    grad = jdp.grouped_grad(loss, group_size=group_size)
    assert weight_products(grad, W, X) == [(steps * BATCH, loops) for steps, loops in products]
    reference.assert_close(*quick(lambda w, x: (grad(w, x), jax.grad(loss)(w, x)))(W, X), 1e-5)


@pytest.mark.parametrize("group_size", [None, 2])
def test_flax_lstm(group_size):
    model = nn.RNN(nn.OptimizedLSTMCell(D), time_major=True)
    shapes = jax.eval_shape(model.init, jax.random.key(0), X)
    params = jax.tree.map(lambda leaf: 0.3 * floats(leaf.size, *leaf.shape), shapes)

    def loss(params):
        return jnp.sin(model.apply(params, X)).sum()

    grad = jdp.grouped_grad(loss, group_size=group_size)
    reference.assert_close(*quick(lambda p: (grad(p), jax.grad(loss)(p)))(params), 1e-5)
    expected = [(BATCH, 0), (2 * BATCH, 1)] if group_size else [(STEPS * BATCH, 0)]
    assert weight_products(grad, params) == sorted(8 * expected)


def test_extra_arguments_are_passed_on_untraced():
    def loss(w, x, steps, *, how):
        return {"forward": forward}[how](w, x[:steps])

    got = jdp.grouped_grad(loss, group_size=2)(W, X, 5, how="forward")
    reference.assert_close(got, quick(jax.grad(forward))(W, X[:5]), 1e-5)


@pytest.mark.parametrize("group_size", [None, 3])
def test_bfloat16(group_size):
    w, x = jnp.asarray(W, jnp.bfloat16), jnp.asarray(X, jnp.bfloat16)
    got = quick(jdp.grouped_grad(decayed, group_size=group_size))(w, x)
    assert got.dtype == jnp.bfloat16
    reference.assert_close(got, quick(jax.grad(decayed))(w, x), 2**-6)


def test_under_vmap_and_a_second_derivative():
    def curvature(grad):
        return jax.vmap(jax.grad(lambda w, x: jnp.sum(grad(rematerialised)(w, x) ** 2)), (None, 0))

    x = np.stack([X, -X[::-1]])
    reference.assert_close(
        quick(curvature(jdp.grouped_grad))(W, x), quick(curvature(jax.grad))(W, x)
    )


def _residual_layers(params, x):
    def layer(h, ws):
        return h + jnp.tanh(h @ ws[0]) @ ws[1], None

    return jnp.sin(lax.scan(layer, x, params)[0]).sum()


def _fused(params, x):
    return jnp.sin(jnp.tanh(x @ params[0, 0]) @ params[1, 1]).sum()


def _tied(params, x):
    table = params[0, 0]
    return jnp.sin((table[jnp.array([2, 0, 2])] + x) @ table.T).sum()


@pytest.mark.parametrize("loss", [_residual_layers, _fused, _tied])
@pytest.mark.parametrize("group_size", [None, 2])
def test_a_model_without_recurrence_keeps_its_program(loss, group_size):
    def program(grad):
        found = equations(jax.make_jaxpr(grad)(floats(0, 3, 2, D, D), X[0]))
        heavy = (lax.dot_general_p, lax.scan_p, lax.concatenate_p, lax.scatter_add_p)
        return [[v.aval.shape for v in e.outvars] for e, _ in found if e.primitive in heavy]

    plain = program(lambda *args: compat.trace(jax.grad(loss), *args)(*args))
    assert program(jdp.grouped_grad(loss, group_size=group_size)) == plain


def test_a_weight_is_not_copied_for_each_step():
    def loss(params, x):
        def step(h, x):
            return (jnp.tanh((h * x + params["shift"]) @ params["w"]),) * 2

        return jnp.sin(lax.scan(step, x[0], x)[1]).sum()

    params, grad = {"w": W, "shift": X[0]}, jdp.grouped_grad(loss)
    found = equations(jax.make_jaxpr(grad)(params, X))
    assert max(v.aval.size for eqn, _ in found for v in eqn.outvars) < STEPS * W.size
    reference.assert_close(*quick(lambda p: (grad(p, X), jax.grad(loss)(p, X)))(params), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in test_constructs.CASES if name[0] != "_"])
def test_every_construct(name):
    loss, params, batch, _ = test_constructs.build(name)

    def total(params):
        if "ragged" in name:  # JAX cannot map it.
            return jax.lax.map(lambda example: loss(params, example), batch).sum()
        return jax.vmap(loss, (None, 0))(params, batch).sum()

    grads = [jax.grad(total), jdp.grouped_grad(total), jdp.grouped_grad(total, group_size=2)]
    expected, *results = quick(lambda params: [grad(params) for grad in grads])(params)
    for result in results:
        reference.assert_close(result, expected)


@pytest.mark.parametrize("group_size", [0, -1, 1.5, "2"])
def test_a_bad_group_size_is_refused(group_size):
    with pytest.raises((TypeError, ValueError), match="group_size"):
        jdp.grouped_grad(forward, group_size=group_size)


@pytest.mark.parametrize("read", [lambda y: y if y.sum() > 0 else -y, lambda y: y[y > 0]])
def test_a_loss_that_cannot_be_jitted(read):
    def loss(w, x):
        return jnp.sin(read(x @ w)).sum()

    reference.assert_close(jdp.grouped_grad(loss)(W, X[0]), jax.grad(loss)(W, X[0]))
