"""Per-example gradients through `bilinear`, `gather` and `affine`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from gradients.checks import floats, loop, private_step, quick, temporary_bytes

import jdp

ROWS = 4
IDS = np.array([[2, 0, 2], [-1, 29, 5], [7, 30, -31], [-30, 2**31 - 1, -(2**31)]], np.int32)


def plain_bilinear(x1, x2, weight, bias):
    return (x1[..., None, :, None] * weight * x2[..., None, None, :]).sum((-2, -1)) + bias


def plain_gather(x, indices, axis):
    return jnp.take(x, indices, axis, mode="fill", fill_value=0)


def plain_affine(x, weight, bias, axis):
    return jnp.moveaxis(jnp.moveaxis(x, axis, -1) * weight + bias, -1, axis)


def bilinear(shape, left=(), right=()):
    params = {"weight": 0.1 * floats(0, *shape), "bias": floats(1, shape[0])}
    batch = floats(2, ROWS, *left, shape[1]), floats(3, ROWS, *right, shape[2])
    return jdp.bilinear, plain_bilinear, lambda f, p, x: f(*x, **p), params, batch, {"weight"}


def gather(shape, axis, indices):
    def apply(f, params, ids):
        return f(params["table"], ids, axis) * params["scale"]

    params = {"table": floats(0, *shape), "scale": floats(1)}
    return jdp.gather, plain_gather, apply, params, indices, {"table"}


def affine(shape, axis):
    params = {"weight": floats(0, shape[axis]), "bias": floats(1, shape[axis])}
    batch = floats(2, ROWS, *shape)
    return jdp.affine, plain_affine, lambda f, p, x: f(x, **p, axis=axis), params, batch, set()


CASES = {
    "bilinear_many_outputs": bilinear((40, 6, 7)),
    "bilinear_long_first_input": bilinear((5, 20, 7), (3,), (3,)),
    "bilinear_long_second_input": bilinear((5, 7, 20), (2, 2), (2, 2)),
    "bilinear_crossed": bilinear((12, 13, 14), (2, 1), (3,)),
    "gather_rows": gather((30, 8), 0, IDS),
    "gather_one_column": gather((8, 30), -1, IDS[:, 1]),
    "gather_middle_axis": gather((3, 30, 4), 1, IDS[:, None]),
    "gather_vector": gather((30,), 0, IDS),
    "affine_channels_last": affine((4, 5, 3), -1),
    "affine_channels_first": affine((3, 4, 5), 0),
}


@pytest.mark.parametrize("name", CASES)
def test_norms_and_clipped_sums_equal_the_loop(name):
    operator, plain, apply, params, batch, factored = CASES[name]

    def loss_with(f):
        return lambda params, example: jnp.sin(apply(f, params, example) + 0.5).sum()

    expected = loop(loss_with(plain), params, batch)
    norms = [reference.norm(leaves) for leaves in expected]
    clip = float(np.median(norms))
    layer_clip = float(np.median([reference.norm([leaves[0]]) for leaves in expected]))

    @quick
    def compute(params, batch):
        grads = jdp.per_example_grad(loss_with(operator))(params, batch)
        rules = clip, jdp.PerLayer(layer_clip)
        return jdp.norms(grads), *(reference.noiseless_sum(grads, params, r) for r in rules)

    got_norms, whole, by_layer = compute(params, batch)
    np.testing.assert_allclose(got_norms, norms, rtol=1e-4)
    reference.assert_close(whole, reference.clip_and_sum(expected, clip))
    layers = [[[leaf] for leaf in column] for column in zip(*expected, strict=True)]
    reference.assert_close(by_layer, [reference.clip_and_sum(g, layer_clip) for g in layers])
    assert reference.factored(loss_with(operator), params, batch) == factored


@pytest.mark.parametrize("shape", [(64, 32, 16), (16, 64, 32), (32, 16, 64)])
def test_a_bilinear_weight_is_held_as_three_vectors(shape):
    operator, _, apply, params, batch, _ = bilinear(shape)
    rows = jdp.explain(lambda p, x: jnp.sin(apply(operator, p, x)).sum(), params, batch).rows
    assert rows[1].bytes_per_example == 4 * sum(shape)


def test_a_large_bilinear_step_fits_in_a_gibibyte():
    def loss(weight, example):
        return jnp.tanh(jdp.bilinear(*example, weight)).sum()

    weight, x = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((256, 256, 256), (1024, 256)))
    assert temporary_bytes(private_step(loss), weight, (x, x)) < 2**30


def test_a_step_on_a_million_rows_fits_in_a_gibibyte():
    def loss(table, ids):
        return jnp.tanh(jdp.gather(table, ids)).sum()

    table = jax.ShapeDtypeStruct((1_000_000, 16), jnp.float32)
    ids = jax.ShapeDtypeStruct((1024, 20), jnp.int32)
    assert temporary_bytes(private_step(loss), table, ids) < 2**30
