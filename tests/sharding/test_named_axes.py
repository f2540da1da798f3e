"""Inside shard_map, pmap and vmap, where `axis_name` says what to sum over."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.sharding import PartitionSpec as P
from sharding import layouts
from sharding.layouts import MODELS, ROWS, cases

import jdp

MAPS = ("checked", "unchecked", "pmap", "vmap")
SHAPE = {"dataset_size": 96, "batch_size": ROWS, "steps": 3, "delta": 1e-5}
PLAN = jdp.Plan(**SHAPE, noise_multiplier=1.0)


def over_devices(how, function, kind="explicit"):
    """Calls `function(shared, batch)` on eight parts of the batch. Stacks their results."""
    if how in ("pmap", "vmap"):
        mapped = getattr(jax, how)(function, axis_name="data", in_axes=(None, 0))
        mapped = mapped if how == "pmap" else jax.jit(mapped)
        return lambda shared, batch: mapped(
            shared, jax.tree.map(lambda x: x.reshape(8, -1, *x.shape[1:]), batch)
        )
    mesh = layouts.make_mesh(kind)
    mapped = jax.shard_map(
        lambda *args: jax.tree.map(lambda x: x[None], function(*args)),
        mesh=mesh,
        in_specs=(P(), P("data")),
        out_specs=P("data"),
        check_vma=how == "checked",
    )
    return lambda shared, batch: jax.jit(mapped)(shared, layouts.by_rows(mesh, batch))


def assert_all_devices_have(stacked, expected):
    stacked = jax.device_get(stacked)
    assert all((leaf == leaf[0]).all() for leaf in jax.tree.leaves(stacked))
    reference.assert_close(jax.tree.map(lambda x: x[0], stacked), expected, 2e-5)


def update(model, axis_name, params, batch):
    tx = jdp.privatize(
        clip=2.0, noise_multiplier=1, expected_batch_size=ROWS, secret=7, axis_name=axis_name
    )
    return tx.update(jdp.per_example_grad(MODELS[model]()[0])(params, batch), tx.init(params))[0]


@functools.cache
def on_one_device(model):
    return jax.jit(functools.partial(update, model, None))(*MODELS[model]()[1:])


@pytest.mark.parametrize("model, how", cases([("mlp", "checked"), ("mlp", "vmap")], MODELS, MAPS))
def test_an_update_matches_one_device(model, how):
    loss, params, batch = MODELS[model]()

    def function(params, batch):
        assert reference.factored(loss, params, batch) == set(params) - {"bias"}
        return update(model, "data", params, batch)

    assert_all_devices_have(over_devices(how, function)(params, batch), on_one_device(model))


def noisy_loss(params, example, key):
    x, y = example
    return MODELS["mlp"]()[0](params, (x * jax.random.bernoulli(key, 0.5, x.shape), y))


def plan_update(axis_name, shared, batch):
    params, state = shared
    tx = PLAN.privatize(jdp.Adaptive(3.0), axis_name=axis_name)
    grad = jdp.clipped_grad(noisy_loss, jdp.Adaptive(3.0), microbatch_size=3)
    updates, state = tx.update(grad(params, batch, key=jax.random.key(0), state=state), state)
    return updates, state.bound, state.steps


@functools.cache
def plan_case():
    _, params, data = MODELS["mlp"](PLAN.dataset_size)
    state = PLAN.privatize(jdp.Adaptive(3.0), secret=7).init(params)
    args = (params, state), next(PLAN.batches(data, state))
    return args, jax.jit(functools.partial(plan_update, None))(*args)


@pytest.mark.parametrize("how", cases([("checked",)], MAPS))
def test_plan_batches_with_keys_microbatches_and_adaptive_clipping(how):
    args, expected = plan_case()
    assert expected[2] == 1
    assert_all_devices_have(
        over_devices(how, functools.partial(plan_update, "data"))(*args), expected
    )


@pytest.mark.filterwarnings("ignore:The plan has secure=True")
@pytest.mark.parametrize("how", cases([], MAPS))
def test_a_secure_plan_matches_one_device(how):
    plan, params = jdp.Plan(**SHAPE, noise_multiplier=1.0, secure=True), jnp.ones(3)
    state = plan.privatize(1.0, secret=7).init(params)
    batch = next(plan.batches(np.arange(96, dtype="f4"), state))

    def step(axis_name, state, batch):
        grads = jdp.per_example_grad(lambda w, x: x * w.sum())(params, batch)
        return plan.privatize(1.0, axis_name=axis_name).update(grads, state)[0]

    found = over_devices(how, functools.partial(step, "data"))(state, batch)
    assert_all_devices_have(found, jax.jit(functools.partial(step, None))(state, batch))


def random_losses(params, batch):
    grad = jdp.per_example_value_and_grad(lambda p, x, key: p * x * jax.random.uniform(key))
    return grad(params, batch, key=jax.random.key(0))[0]


@pytest.mark.parametrize("check_vma", [True, False])
def test_keys_are_those_of_one_device_when_two_axes_split_the_batch(check_vma):
    mesh, rows = layouts.make_mesh("auto", (4, 2)), P(("data", "model"))
    mapped = jax.shard_map(
        random_losses, mesh=mesh, in_specs=(P(), rows), out_specs=rows, check_vma=check_vma
    )
    values = np.asarray(jax.jit(mapped)(1.0, np.ones(16, "f4")))
    assert len(set(values)) == 16
    np.testing.assert_array_equal(values, jax.jit(random_losses)(1.0, np.ones(16, "f4")))


@pytest.mark.parametrize("how", MAPS)
def test_each_device_sees_the_gradients_of_its_own_examples(how):
    def dense(weight, batch):
        return jdp.to_dense(jdp.per_example_grad(lambda w, x: w @ x)(weight, batch))

    batch = np.arange(32, dtype="f4").reshape(16, 2)
    got = np.asarray(over_devices(how, dense)(np.ones(2, "f4"), batch))
    np.testing.assert_array_equal(got.reshape(16, 2), batch)


@pytest.mark.parametrize("how", MAPS)
def test_a_loss_that_communicates_with_other_examples_is_refused(how):
    def loss(weight, x):
        return weight @ (x - jax.jit(lambda x: jax.lax.pmean(x, "data"))(x))

    with pytest.raises(ValueError, match=r"`psum\w*` along 'data'.*mix examples"):
        over_devices(how, jdp.per_example_grad(loss))(np.ones(2, "f4"), np.ones((8, 2), "f4"))


def test_a_loss_may_communicate_along_axes_that_do_not_split_the_batch():
    def norms(frozen, batch):
        def loss(weight, x):
            return jax.lax.psum(weight * x.sum() * frozen[0], "model")

        return jdp.norms(jdp.per_example_grad(loss)(1.0, batch))

    mesh = layouts.make_mesh("auto", (4, 2))
    mapped = jax.shard_map(norms, mesh=mesh, in_specs=(P("model"), P("data")), out_specs=P("data"))
    batch = np.arange(8, dtype="f4").reshape(4, 2)
    np.testing.assert_allclose(jax.jit(mapped)(np.float32([2, 3]), batch), 5 * batch.sum(1))


@pytest.mark.parametrize("how", ["checked", "unchecked", "pmap"])
def test_forgetting_axis_name_is_an_error(how):
    with pytest.raises(ValueError, match=r"differ along \['data'\], which axis_name=None"):
        over_devices(how, functools.partial(update, "mlp", None))(*MODELS["mlp"]()[1:])


@pytest.mark.parametrize(
    "axis_name, message",
    [(("data", "model"), "once for each device"), ("batch", "no such axis")],
)
def test_a_wrong_axis_name_is_an_error(axis_name, message):
    function, mesh = functools.partial(update, "mlp", axis_name), layouts.make_mesh("auto", (4, 2))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    with pytest.raises(ValueError, match=message):
        jax.jit(mapped).trace(*MODELS["mlp"]()[1:])


@pytest.mark.parametrize("how", cases([("pmap",)], ("unchecked", "pmap", "vmap")))
def test_devices_that_hold_different_secrets_release_one_sum(how):
    tx = jdp.privatize(clip=1.0, noise_multiplier=1, expected_batch_size=8, axis_name="data")

    def function(weight, rows):
        state = tx.init(weight)._replace(key=rows[0])
        updates, state = tx.update(jdp.from_dense(jnp.zeros((1, 4))), state)
        return updates, state.key

    keys = np.arange(32, dtype="u4").reshape(8, 4)
    updates, after = jax.device_get(over_devices(how, function)(np.ones(4, "f4"), keys))
    assert (updates == updates[0]).all() and updates.all()
    assert (after == keys[0]).all()
