"""Temporary memory, as the compiler plans it."""

import jax
import jax.numpy as jnp
import pytest
import structured
from gradients.checks import check, equations, floats, private_step, temporary_bytes
from jax import lax

BATCH, D = 64, 512
BATCH_OF_WEIGHTS = 4 * BATCH * D * D


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@pytest.mark.parametrize("merged", [True, False])
def test_lora_never_holds_a_gradient_of_the_frozen_weight(merged):
    def step(frozen, params, batch):
        def loss(params, x):
            down, up = params
            return jnp.sin(
                x @ (frozen + 2 * down @ up) if merged else x @ frozen + x @ down @ up
            ).sum()

        return private_step(loss)(params, batch)

    arguments = shaped(D, D), (shaped(D, 4), shaped(4, D)), shaped(BATCH, 8, D)
    assert temporary_bytes(step, *arguments) < BATCH_OF_WEIGHTS / 8


def test_merged_lora_on_an_input_that_all_examples_share():
    def step(frozen, params, batch):
        def loss(params, x):
            return jnp.sin(frozen[:8] @ (frozen + params[0] @ params[1]) @ x.T).sum()

        return private_step(loss)(params, batch)

    arguments = shaped(D, D), (shaped(D, 4), shaped(4, D)), shaped(BATCH, 8, D)
    assert temporary_bytes(step, *arguments) < BATCH_OF_WEIGHTS / 8


@pytest.mark.parametrize("rows", [1, 5])
def test_new_rows_of_a_frozen_table_never_hold_its_gradient(rows):
    def step(frozen, new, batch):
        def loss(new, ids):
            table = jnp.concatenate([frozen, new])
            return jnp.sin(jnp.tanh(table[ids]) @ table.T).sum()

        return private_step(loss)(new, batch)

    ids = jax.ShapeDtypeStruct((BATCH, 8), jnp.int32)
    assert temporary_bytes(step, shaped(D, D), shaped(rows, D), ids) < BATCH_OF_WEIGHTS / 4


def test_weight_decay_is_held_once_for_the_batch():
    def loss(w, x):
        states = lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, x[0], x)[1]
        return states.sum() + 1e-3 * jnp.sum(w**2)

    used = temporary_bytes(private_step(loss), shaped(D, D), shaped(BATCH, 4, D))
    assert used < BATCH_OF_WEIGHTS / 4


def _branches_in_a_scan(stack, x):
    def layer(h, w):
        return lax.cond(h[0] > 0, lambda: jnp.tanh(h @ w.T), lambda: h), None

    return lax.scan(layer, x, stack)[0].sum()


def _branch_for_each_token(w, x):
    def token(x):
        return lax.cond(x[0] > 0, lambda: jnp.tanh(x @ w.T), lambda: x)

    return jax.vmap(token)(jnp.tanh(x @ w)).sum()


STRUCTURES = {
    "experts": lambda: structured.experts(BATCH, 16, 128),
    "branches": lambda: structured.branches(BATCH, 128),
    "normalised": lambda: structured.normalised(BATCH),
    "masked": lambda: structured.masked(BATCH),
    "scanned": lambda: (_branches_in_a_scan, shaped(3, D, D), shaped(BATCH, D)),
    "mapped": lambda: (_branch_for_each_token, shaped(D, D), shaped(BATCH, 3, D)),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_routed_branched_and_reparametrised_weights_are_not_held_for_each_example(name):
    loss, params, batch = STRUCTURES[name]()
    dense = 4 * BATCH * sum(leaf.size for leaf in jax.tree.leaves(params))
    assert temporary_bytes(private_step(loss), params, batch) < dense / 5


def test_remat_still_saves_memory():
    def used(wrap):
        def layer(h, w):
            h = h @ w
            return h + jax.nn.softmax(h @ h.T) @ h, None

        def loss(stack, x):
            return jnp.sin(lax.scan(wrap(layer), x, stack)[0]).sum()

        return temporary_bytes(private_step(loss), shaped(16, 8, 8), shaped(4, 256, 8))

    assert used(jax.checkpoint) < used(lambda f: f) / 3


def test_remat_keeps_its_barrier_behind_a_low_rank_cotangent():
    def loss(params, x):
        for w in params[:2]:
            x = x + jax.checkpoint(lambda x, w: jnp.tanh(x @ w))(x, w)
        return jnp.sin(x @ params[2]).sum()

    params = shaped(32, 32), shaped(32, 32), shaped(32, 1)
    text = jax.jit(private_step(loss)).lower(params, shaped(3, 8, 32)).as_text()
    barriers = [line for line in text.splitlines() if "optimization_barrier" in line]
    # Only a cotangent beside the input stops the first layer from being recomputed early.
    assert any(line.count("3x8x32x") == 2 and "<32x32x" in line for line in barriers)


@pytest.mark.parametrize(("order", "stacks"), [(1, 2), (-1, 4)])
def test_fused_kernels_share_stacked_cotangents_only_if_their_gates_match(order, stacks):
    def gates(x, kernels):
        return jnp.split(x @ jnp.concatenate(kernels, 1), 2)

    def loss(params, xs):
        def step(h, x):
            (a, b), (c, d) = gates(h, params[:2]), gates(x, params[2:])[::order]
            return jnp.tanh(a + c) * jnp.sin(b + d), None

        return lax.scan(step, xs[0], xs)[0].sum()

    params, batch = list(0.3 * floats(0, 4, 16, 16)), floats(1, 5, 3, 16)
    check(loss, params, batch, {"0", "1", "2", "3"})
    program = jax.make_jaxpr(private_step(loss))(params, batch)
    (backward,) = (eqn for eqn, _ in equations(program) if eqn.params.get("reverse"))
    assert sum(var.aval.shape == (3, 5, 16) for var in backward.outvars) == stacks
