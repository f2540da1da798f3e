"""Under jit on a mesh: the result of one device, and what the compiled program communicates."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sharding import layouts
from sharding.layouts import KINDS, MODELS, ROWS, cases

import jdp

CLIP = {"mlp": 4.0, "transformer": 4.0, "lstm": 1.3}


def privatize(model):
    return jdp.privatize(clip=CLIP[model], noise_multiplier=1, expected_batch_size=ROWS, secret=7)


def private_step(model, microbatch_size=None):
    loss, tx = MODELS[model]()[0], privatize(model)
    grad = jdp.per_example_grad(loss)
    if microbatch_size:
        grad = jdp.clipped_grad(loss, CLIP[model], microbatch_size=microbatch_size)

    def step(params, batch):
        updates, _ = tx.update(grad(params, batch), tx.init(params), params)
        return optax.apply_updates(params, updates)

    return jax.jit(step)


@functools.cache
def on_one_device(model):
    return private_step(model)(*MODELS[model]()[1:])


@functools.cache
def compiled(model, kind, layout, microbatch_size=None):
    _, *args = layouts.lay_out(layout, kind, *MODELS[model]()[1:])
    return private_step(model, microbatch_size).lower(*args).compile(), args


def assert_like_one_device(model, after):
    before = MODELS[model]()[1]
    moves = [jax.tree.map(np.subtract, p, before) for p in (after, on_one_device(model))]
    reference.assert_close(*moves, 2e-5)


def assert_split_alike(actual, expected):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)


def noise_shapes(program):
    """The shapes in which one device computes matrices' noise, known by its logarithm."""
    lines = [line for line in program.as_text().splitlines() if " log(" in line and "_draw" in line]
    shapes = [layouts.shapes_in(line.split(" log(")[0])[0] for line in lines]
    return [shape for shape in shapes if len(shape) > 2]


QUICK = [
    ("mlp", "auto", "data"),
    ("mlp", "explicit", "tensor"),
    ("transformer", "explicit", "data"),
    ("lstm", "explicit", "fsdp"),
]


@pytest.mark.parametrize("model, kind, layout", cases(QUICK, MODELS, KINDS, layouts.LAYOUTS))
def test_a_step_matches_one_device_and_splits_its_noise(model, kind, layout):
    program, (params, batch) = compiled(model, kind, layout)
    after = program(params, batch)
    assert_like_one_device(model, after)
    assert_split_alike(after, params)
    shards = {leaf.addressable_data(0).shape for leaf in params.values() if leaf.ndim > 1}
    assert {shape[1:] for shape in noise_shapes(program)} == shards


@pytest.mark.parametrize(
    "model, kind, layout, size",
    cases(
        [("mlp", "auto", "data", 8), ("mlp", "explicit", "fsdp", 16)],
        MODELS,
        KINDS,
        layouts.LAYOUTS,
        (8, 16),
    ),
)
def test_microbatches_match_one_device(model, kind, layout, size):
    program, args = compiled(model, kind, layout, size)
    assert_like_one_device(model, program(*args))


@pytest.mark.parametrize("model, kind, layout", cases(QUICK, MODELS, KINDS, layouts.LAYOUTS))
def test_the_weights_stay_factored(model, kind, layout):
    loss, params, batch = MODELS[model]()
    _, *args = layouts.lay_out(layout, kind, params, batch)
    assert reference.factored(loss, *args) == set(params) - {"bias"}


@pytest.mark.parametrize(
    "model, kind", cases([("mlp", "auto"), ("transformer", "explicit")], MODELS, KINDS)
)
def test_data_parallel_communicates_no_more_than_without_privacy(model, kind):
    loss = MODELS[model]()[0]
    _, *args = layouts.lay_out("data", "auto", *MODELS[model]()[1:])
    plain = jax.jit(jax.grad(lambda p, batch: jax.vmap(loss, (None, 0))(p, batch).mean()))
    program, _ = compiled(model, kind, "data")
    assert set(layouts.collectives(program)) == {"all-reduce"}
    assert 0 < layouts.traffic(program) <= layouts.traffic(plain.lower(*args).compile()) + ROWS


@pytest.mark.parametrize("kind", ["explicit", pytest.param("auto", marks=pytest.mark.slow)])
def test_the_factors_of_split_weights_are_not_gathered(kind):
    moved = layouts.collectives(compiled("mlp", kind, "tensor")[0])
    assert moved.pop("all-reduce")
    assert moved == {}


@pytest.mark.parametrize("model", cases([("mlp",)], MODELS))
def test_explicit_fsdp_gathers_the_weights_and_not_a_large_batch(model):
    rows = 8 * 1009
    _, *args = layouts.lay_out("fsdp", "explicit", *MODELS[model](rows)[1:])
    moved = layouts.collectives(private_step(model).lower(*args).compile())
    assert moved["all-gather"]
    assert not any(math.prod(shape) % 1009 == 0 for shapes in moved.values() for shape in shapes)


@pytest.mark.parametrize("kind, size", cases([("auto", 8)], KINDS, (8, 16)))
def test_every_device_has_its_share_of_each_microbatch(kind, size):
    text = compiled("mlp", kind, "data", size)[0].as_text()
    hidden = [line.split(" tanh(")[0] for line in text.splitlines() if " tanh(" in line]
    assert {math.prod(layouts.shapes_in(line)[0]) for line in hidden} == {size // 8 * 32}


@pytest.mark.parametrize("kind", KINDS)
def test_leaves_of_one_shape_each_get_noise_in_their_own_sharding(kind):
    mesh = layouts.make_mesh(kind, (8,), ("model",))
    specs = P("model", None), P(None, "model"), P(None, "model")
    params = [jax.device_put(np.ones((64, 64), "f4"), NamedSharding(mesh, s)) for s in specs]
    tx = privatize("mlp")

    def update(params, rows):
        grads = jdp.from_dense([rows[:, None, None] * leaf for leaf in params])
        return tx.update(grads, tx.init(params), params)[0]

    program = jax.jit(update).lower(params, np.ones(1, "f4")).compile()
    assert {shape[-2:] for shape in noise_shapes(program)} == {(8, 64), (64, 8)}
    assert set(layouts.collectives(program)) <= {"all-reduce"}
    updates = program(params, np.zeros(1, "f4"))
    assert_split_alike(updates, params)
    assert len({shard.data.tobytes() for u in updates for shard in u.addressable_shards}) == 24


@pytest.mark.parametrize(
    "kind, layout, is_set",
    cases([("explicit", "tensor", False)], KINDS, layouts.LAYOUTS, (False, True)),
)
def test_gradients_can_be_read_outside_the_jit_that_made_them(kind, layout, is_set):
    loss, params, batch = MODELS["mlp"]()
    expected = reference.loop_gradients(loss, params, batch)
    mesh, params, batch = layouts.lay_out(layout, kind, params, batch)
    tx = privatize("mlp")
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        grads = jax.jit(jdp.per_example_grad(loss))(params, batch)
        norms, dense = jdp.norms(grads), jdp.to_dense(grads)
        after = optax.apply_updates(params, jax.jit(tx.update)(grads, tx.init(params))[0])
    np.testing.assert_allclose(norms, list(map(reference.norm, expected)), rtol=1e-5)
    reference.assert_close(dense, [np.stack(column) for column in zip(*expected, strict=True)])
    assert_like_one_device("mlp", after)
    assert len(norms.addressable_data(0)) == ROWS // mesh.shape["data"]
    if kind == "explicit":
        assert dense["up"].addressable_data(0).shape[2] == (16 if layout == "tensor" else 32)


@pytest.mark.parametrize("kind, is_set", cases([("explicit", False)], KINDS, (False, True)))
def test_a_step_runs_without_jit(kind, is_set):
    mesh, *args = layouts.lay_out("fsdp", kind, *MODELS["mlp"]()[1:])
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        assert_like_one_device("mlp", private_step("mlp").__wrapped__(*args))


def annotated_mlp(kind, sharding):
    """The MLP as one writes it for tensor parallelism, with a nested jit and remat."""

    def dot(x, weight, *spec):
        if kind == "explicit":
            return jnp.dot(x, weight, out_sharding=sharding(*spec))
        return jax.lax.with_sharding_constraint(x @ weight, sharding(*spec))

    def loss(p, example):
        x, y = example
        hidden = jax.checkpoint(lambda w: jnp.tanh(dot(x, w, "model") + p["bias"]))(p["up"])
        return -jax.nn.log_softmax(jax.jit(dot)(hidden, p["down"]))[y]

    return loss


@pytest.mark.parametrize(
    "kind, is_set, frozen",
    cases(
        [("explicit", False, "up"), ("auto", True, "down")],
        KINDS,
        (False, True),
        ("", "up", "down"),
    ),
)
def test_annotated_models_and_frozen_weights(kind, is_set, frozen):
    plain, whole, batch = MODELS["mlp"]()
    mesh, placed, rows = layouts.lay_out("tensor", kind, whole, batch)
    annotated = annotated_mlp(kind, P if is_set else lambda *s: NamedSharding(mesh, P(*s)))

    def close_over(loss, weights):
        trained = {name: leaf for name, leaf in weights.items() if name != frozen}
        return (lambda p, example: loss({**weights, **p}, example)), trained

    @jax.jit
    def clipped_sum(weights, batch):
        loss, trained = close_over(annotated, weights)
        grads = jdp.clipped_grad(loss, 2.0, microbatch_size=12)(trained, batch)
        return reference.noiseless_sum(grads, trained, 2.0)

    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        factored = reference.factored(*close_over(annotated, placed), rows)
        program = clipped_sum.lower(placed, rows).compile()
    assert factored == {"up", "down"} - {frozen}
    assert set(layouts.collectives(program)) == {"all-reduce"}
    expected = reference.loop_gradients(*close_over(plain, whole), batch)
    reference.assert_close(program(placed, rows), reference.clip_and_sum(expected, 2.0))


@pytest.mark.parametrize("model", cases([], MODELS))
def test_a_loss_that_gathers_its_weights_under_explicit_axes(model):
    plain, whole, batch = MODELS[model]()
    mesh, params, rows = layouts.lay_out("fsdp", "explicit", whole, batch)

    def loss(params, example):
        return plain(jax.sharding.reshard(params, NamedSharding(mesh, P())), example)

    assert reference.factored(loss, params, rows) == set(params) - {"bias"}
    dense = jax.jit(lambda *args: jdp.to_dense(jdp.per_example_grad(loss)(*args)))(params, rows)
    reference.assert_close(dense, jax.jit(jax.vmap(jax.grad(plain), (None, 0)))(whole, batch))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_with_a_shard_map_of_its_own(kind):
    plain, whole, batch = MODELS["mlp"]()
    mesh, params, rows = layouts.lay_out("tensor", kind, whole, batch)

    @jax.shard_map(
        mesh=mesh, in_specs=(P(), P(None, "model"), P("model"), P("model")), out_specs=P()
    )
    def logits(x, up, bias, down):
        return jax.lax.psum(jnp.tanh(x @ up + bias) @ down, "model")

    def loss(p, example):
        return -jax.nn.log_softmax(logits(example[0], p["up"], p["bias"], p["down"]))[example[1]]

    dense = jax.jit(lambda *args: jdp.to_dense(jdp.per_example_grad(loss)(*args)))(params, rows)
    reference.assert_close(dense, jax.vmap(jax.grad(plain), (None, 0))(whole, batch))


def test_a_microbatch_that_does_not_fit_the_mesh_is_refused():
    _, *args = layouts.lay_out("data", "explicit", *MODELS["mlp"]()[1:])
    with pytest.raises(ValueError, match=r"microbatch_size is 12.* multiple of 8"):
        private_step("mlp", 12).trace(*args)
