"""Whole runs under a plan, on a mesh."""

import contextlib
import functools

import jax
import numpy as np
import optax
import pytest
import reference
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sharding import layouts
from sharding.layouts import KINDS, LAYOUTS, MODELS, cases

import jdp

SIZE = 96
FALLING = optax.linear_schedule(2.0, 1.0, 4)
VARIANTS = {
    "plain": ({}, 2.0),
    "bands": ({"bands": 3}, jdp.PerLayer(1.0)),
    "adaptive": ({}, jdp.Adaptive(2.0)),
    "blt": ({"noise": "blt", "strategy": (0.9, 0.4, 0.3, 0.2)}, 2.0),
    "the rest": ({"secure": True, "max_batch_size": 18, "noise_schedule": FALLING}, FALLING),
}
pytestmark = pytest.mark.filterwarnings("ignore:The plan has secure=True")
OPTIMIZER = optax.sgd(0.3, momentum=0.5)


def setup(model, variant):
    plain, params, data = MODELS[model](SIZE)
    options, clip = VARIANTS[variant]
    plan = jdp.Plan(
        dataset_size=SIZE, batch_size=16, steps=4, noise_multiplier=1.0, delta=1e-5, **options
    )

    def loss(params, example, key):
        return plain(params, example) * jax.random.uniform(key, minval=0.5, maxval=1.5)

    return loss, params, data, plan, clip


def own_loop(loss, params, data, plan, clip, place=lambda batch: batch, **options):
    tx = optax.chain(plan.privatize(clip, secret=7), OPTIMIZER)

    @jax.jit
    def step(params, state, batch):
        grads = jdp.per_example_grad(loss)(params, batch, key=jax.random.key(0))
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for batch in plan.batches(data, state, multiple_of=32, **options):
        params, state = jax.block_until_ready(step(params, state, place(batch)))
    assert plan.spent(state) == plan.epsilon
    assert step._cache_size() <= 2
    return params, state


@functools.cache
def on_one_device(model, variant):
    return own_loop(*setup(model, variant))[0]


@pytest.mark.parametrize(
    "variant, kind, layout, is_set",
    cases([], VARIANTS, KINDS, ("fsdp", "tensor"), (False, True)),
)
def test_a_loop_matches_one_device(variant, kind, layout, is_set):
    loss, params, data, plan, clip = setup("mlp", variant)
    mesh, params, _ = layouts.lay_out(layout, kind, params, data)
    options = {"sharding": NamedSharding(mesh, P("data"))}
    if layout == "tensor":
        options = {"place": functools.partial(layouts.by_rows, mesh)}
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        after, state = own_loop(loss, params, data, plan, clip, **options)
    reference.assert_close(after, on_one_device("mlp", variant), 1e-5)
    if variant in ("bands", "blt"):
        for past, leaf in zip(state[0].history, jax.tree.leaves(params), strict=True):
            assert past.addressable_data(0).shape == (2, *leaf.addressable_data(0).shape)


FITS = [("mlp", "bands", "explicit", "tensor")]


@pytest.mark.parametrize(
    "model, variant, kind, layout",
    cases(FITS, MODELS, ["bands"], KINDS, LAYOUTS)
    + cases([], ["mlp"], ["adaptive"], KINDS, ["fsdp"]),
)
def test_fit_matches_one_device(model, variant, kind, layout):
    loss, params, data, plan, clip = setup(model, variant)
    _, params, _ = layouts.lay_out(layout, kind, params, data)
    options = {"loss_takes_key": True, "microbatch_size": 16, "secret": 7}
    result = jdp.fit(loss, params, data, OPTIMIZER, plan, clip=clip, **options)
    reference.assert_close(result.params, on_one_device(model, variant), 1e-5)
    for name, leaf in params.items():
        assert result.params[name].sharding.is_equivalent_to(leaf.sharding, leaf.ndim)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_fit_with_frozen_weights_that_are_split(kind):
    _, whole, data, plan, clip = setup("mlp", "plain")

    def fit(weights, **options):
        def loss(down, example):
            hidden = jax.numpy.tanh(example[0] @ weights["up"])
            return -jax.nn.log_softmax(jax.numpy.dot(hidden, down, **options))[example[1]]

        return jdp.fit(loss, weights["down"], data, OPTIMIZER, plan, clip=clip, secret=7).params

    _, placed, _ = layouts.lay_out("tensor", kind, whole, data)
    options = {"out_sharding": P()} if kind == "explicit" else {}
    reference.assert_close(fit(placed, **options), fit(whole), 1e-5)


@pytest.mark.parametrize("devices", [3, 7, 8])
def test_batches_divide_over_the_devices_and_hold_the_same_records(devices):
    _, params, _, plan, clip = setup("mlp", "plain")
    state, data = plan.privatize(clip, secret=7).init(params), np.arange(1, SIZE + 1)
    sharding = NamedSharding(layouts.make_mesh("explicit", (devices,)), P("data"))
    pairs = zip(
        plan.batches(data, state, sharding=sharding), plan.batches(data, state), strict=True
    )
    for split, whole in pairs:
        assert all(leaf.sharding == sharding for leaf in jax.tree.leaves(split))
        examples, mask = jax.device_get((split.examples, split.mask))
        np.testing.assert_array_equal(examples[mask], whole.examples[whole.mask])
        assert not examples[~mask].any()


@pytest.mark.parametrize("spec", [P(None, "data"), "data"])
def test_batches_are_split_along_their_rows_only(spec):
    _, params, data, plan, clip = setup("mlp", "plain")
    sharding = NamedSharding(layouts.make_mesh("auto"), spec) if isinstance(spec, P) else spec
    with pytest.raises(ValueError, match="splits only the example axis"):
        plan.batches(data, plan.privatize(clip).init(params), sharding=sharding)
