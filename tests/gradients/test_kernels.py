"""What the compiler is given to build: how many kernels, and which. No time is measured."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gradients.checks import check, equations, floats, private_step, quick

import jdp
from jdp._core.factored.patches import Geometry


def distinct_kernels(text):
    """Fused computations that differ in more than their names. XLA builds each once."""

    def renamed(body):
        names = {}
        body = re.sub(r", metadata=\{.*?\}|to_apply=%\S+", "", body)
        return re.sub(r"%[\w.-]+", lambda name: str(names.setdefault(name[0], len(names))), body)

    bodies = dict(re.findall(r"^%(\S+) \([^\n]*\n(.*?)^\}", text, re.DOTALL | re.MULTILINE))
    return len({renamed(bodies[name]) for name in re.findall(r"calls=%([\w.-]+)", text)})


def test_more_layers_of_one_shape_need_no_more_kernels():
    def loss(params, x):
        for w, b in params:
            x = jnp.tanh(x @ w.astype(x.dtype) + b.astype(x.dtype))
        return x.sum(dtype=jnp.float32)

    private = jdp.privatize(clip=1.0, noise_multiplier=1.0, expected_batch_size=8, secret=0)
    tx = optax.chain(private, optax.adam(1e-3))

    def step(params, state, x):
        updates, state = tx.update(jdp.clipped_grad(loss, 1.0)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    def kernels(layers):
        params = [(np.zeros((256, 256), "f4"), np.zeros(256, "f4"))] * layers
        args = params, jax.eval_shape(tx.init, params), jnp.zeros((8, 4, 256), jnp.bfloat16)
        return distinct_kernels(quick(step).lower(*args).compile().as_text())

    assert kernels(8) <= kernels(3) + 2  # A layer of its own would add at least five.


def test_a_loss_that_ignores_the_example_is_clipped_too():
    w = floats(0, 3)
    total = quick(private_step(lambda w, x: jnp.sum(w**2), 0.5))(w, np.zeros(4))
    np.testing.assert_allclose(total, 4 * 0.5 * w / np.linalg.norm(w), rtol=1e-5)


def test_a_labels_cotangent_needs_no_scatter():
    def loss(w, example):
        x, labels = example
        logits = x @ w
        picked = jnp.take_along_axis(logits, labels[:, None], 1, mode="fill", fill_value=0)
        return jnp.sum(jax.nn.logsumexp(logits, 1) - picked[:, 0])

    w, batch = floats(0, 16, 32), (floats(1, 2, 3, 16), np.array([[0, 31, -2], [5, 32, 5]]))
    check(loss, w, batch, {""})
    program = jax.make_jaxpr(jdp.per_example_grad(loss))(w, batch)
    assert not any("scatter" in eqn.primitive.name for eqn, _ in equations(program))


GEOMETRIES = [
    Geometry((1, 4, 5, 3), ((1, 1, 0), (1, 1, 0)), (4, 5), (1, 1), (3, 3), (1, 1)),
    Geometry((2, 7, 3), ((-1, 2, 0),), (3,), (2,), (2,), (3,)),
    Geometry((1, 3, 4, 2), ((2, 1, 1), (0, 0, 0)), (6, 2), (1, 2), (3, 2), (1, 1)),
    Geometry((2, 7, 6, 2), ((0, 0, 0), (0, 0, 0)), (2, 3), (3, 2), (3, 2), (1, 1)),
]


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_patches_and_their_inner_products_are_those_of_a_plain_loop(geometry):
    image = floats(0, *geometry.shape)

    def pixel(copy, position, tap):
        steps = zip(position, geometry.position_steps, tap, geometry.tap_steps, strict=True)
        index = [copy]
        for axis, (p, step, t, gap) in enumerate(steps):
            low, _, holes = geometry.padding[axis]
            place, between = divmod(p * step + t * gap - low, holes + 1)
            if between or not 0 <= place < image.shape[1 + axis]:
                return np.zeros(image.shape[-1])
            index.append(place)
        return image[tuple(index)]

    places = itertools.product(range(len(image)), np.ndindex(geometry.positions))
    patches = np.array([[pixel(*at, tap) for tap in np.ndindex(geometry.taps)] for at in places])
    patches, pixels = patches.reshape(len(patches), -1), image.reshape(-1, image.shape[-1])
    cut, products = quick(lambda x, y: (geometry.cut(x), geometry.patch_products(y)))(
        image, pixels @ pixels.T
    )
    np.testing.assert_array_equal(np.reshape(cut, patches.shape), patches)
    np.testing.assert_allclose(products, patches @ patches.T, atol=1e-5)


def wide_layer_norms(w, x):
    return jdp.norms(jdp.per_example_grad(lambda w, x: jnp.tanh(x @ w / 64).sum())(w, x))


def test_on_one_device_a_large_factor_is_taken_a_few_examples_at_a_time(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    w, x = floats(0, 4096, 40), floats(1, 72, 16, 4096)
    x *= np.linspace(0.5, 2, len(x), dtype="f4")[:, None, None]  # So that a change of order shows.
    norms = jax.jit(wide_layer_norms)
    assert "f32[4,16,4096]" in norms.lower(w, x).compile().as_text()

    wide = x.astype("f8")
    cotangents = (1 - np.tanh(wide @ w / 64) ** 2) / 64
    expected = np.linalg.norm(wide.mT @ cotangents, axis=(1, 2))
    ratios = norms(w, x) / expected
    assert 1 <= ratios.min() <= ratios.max() < 1.002  # Sums this long get an allowance of 0.1%.

    # Examples share a step of the loop, and still none can change another's norm.
    others = np.delete(norms(w, x), 5)
    for extreme in (np.nan, np.inf, 1e30):
        x[5] = extreme
        np.testing.assert_array_equal(np.delete(norms(w, x), 5), others)


def test_a_large_factor_that_only_jit_splits_is_not_gathered():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    layouts = [jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data"))]
    types = [jax.ShapeDtypeStruct(shape, "f4") for shape in [(4096, 40), (144, 16, 4096)]]
    compiled = jax.jit(wide_layer_norms, in_shardings=layouts).lower(*types).compile()
    assert "all-gather" not in compiled.as_text()
