"""The Linen and NNX modules."""

import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optional
import pytest

import jdp.linen

nnx = optional.package("flax.nnx")
importlib.import_module("jdp.nnx")

RNG = np.random.default_rng(0)
X1, X2 = RNG.normal(size=(5, 3)).astype("float32"), RNG.normal(size=(5, 4)).astype("float32")
# Name: Linen's arguments, NNX's, options, inputs, the parameters' shapes, and the formula.
MODULES = {
    "Bilinear": (
        (2,),
        (3, 4, 2),
        {},
        (X1, X2),
        {"weight": (2, 3, 4), "bias": (2,)},
        lambda weight, bias=0: np.einsum("ni,kij,nj->nk", X1, weight, X2) + bias,
    ),
    "Gather": ((6, 2), (6, 2), {}, ([4, -1],), {"weight": (6, 2)}, lambda weight: weight[[4, 5]]),
    "Affine": (
        (),
        (5,),
        {"axis": 0},
        (X1,),
        {"weight": (5,), "bias": (5,)},
        lambda weight, bias=0: (X1.T * weight + bias).T,
    ),
}


@pytest.mark.parametrize(
    ("name", "extra"),
    [(name, extra) for name in MODULES for extra in ({}, {"dtype": jnp.bfloat16})]
    + [("Bilinear", {"use_bias": False}), ("Affine", {"use_bias": False})],
)
def test_both_apis_match_the_formula(name, extra):
    linen_args, nnx_args, options, inputs, shapes, formula = MODULES[name]
    shapes = shapes if extra.get("use_bias", True) else {"weight": shapes["weight"]}
    rng = np.random.default_rng(1)
    params = {key: rng.normal(size=shape).astype("float32") for key, shape in shapes.items()}

    linen = getattr(jdp.linen, name)(*linen_args, **options, **extra)
    linen_params = jax.eval_shape(lambda: linen.init(jax.random.key(0), *inputs))["params"]
    build = getattr(jdp.nnx, name)
    module = nnx.eval_shape(lambda: build(*nnx_args, **options, **extra, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(module, nnx.Param)
    for initial in (linen_params, nnx.to_pure_dict(state)):
        assert {key: value.shape for key, value in initial.items()} == shapes
        assert all(value.dtype == jnp.float32 for value in initial.values())

    nnx.replace_by_pure_dict(state, params)
    dtype = extra.get("dtype", jnp.float32)
    for y in (
        jax.jit(lambda p: linen.apply({"params": p}, *inputs))(params),
        jax.jit(lambda s: nnx.merge(graph, s)(*inputs))(state),
    ):
        assert y.dtype == dtype
        tolerance = 16 * float(jnp.finfo(dtype).eps)
        np.testing.assert_allclose(np.float32(y), formula(**params), atol=tolerance)


def test_initial_scales():
    rngs = nnx.Rngs(0)
    assert jdp.nnx.Bilinear(8, 32, 20, rngs=rngs).weight[...].std() == pytest.approx(1 / 16, 0.05)
    assert jdp.nnx.Gather(300, 16, rngs=rngs).weight[...].std() == pytest.approx(1 / 4, 0.05)
    np.testing.assert_array_equal(jdp.nnx.Affine(3, rngs=rngs)(X1), X1)
    np.testing.assert_array_equal(jdp.linen.Affine().init_with_output(rngs(), X1)[0], X1)


@pytest.mark.parametrize("module", ["jdp.linen", "jdp.nnx"])
def test_missing_flax_is_explained(module, monkeypatch):
    monkeypatch.setitem(sys.modules, "flax", None)
    monkeypatch.delitem(sys.modules, module)
    with pytest.raises(ImportError, match=f"{module} needs Flax"):
        importlib.import_module(module)
