"""Which rows microbatches compute on, and how `fit` picks their size."""

import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from privacy import toy

import jdp
from jdp._training import sizing


def test_no_arithmetic_is_done_on_microbatches_of_padding():
    seen = []

    def loss(w, x):
        jax.debug.callback(seen.append, x)
        return w * x

    grad = jax.jit(jdp.clipped_value_and_grad(loss, 100.0, microbatch_size=32))
    rows = np.arange(1, 41, dtype=np.float32)
    for count, computed in ((40, 48), (25, 48), (24, 24), (0, 0)):
        seen.clear()
        values, grads = grad(1.0, jdp.Batch(rows, rows <= count))
        jax.effects_barrier()
        assert len(seen) == computed  # Two of 24, and not two of 32.
        np.testing.assert_array_equal(values, rows * (rows <= count))
        assert toy.once(toy.private(100.0), grads, 1.0) == rows[:count].sum()


def test_rows_that_only_jit_splits_are_still_computed_on_every_device():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    grad = jdp.clipped_grad(lambda w, x: jnp.tanh(x @ w).sum(), 1.0, microbatch_size=16)
    program = jax.jit(grad, in_shardings=(None, split)).lower(np.ones((6, 5), "f4"), toy.X)
    lines = [line for line in program.compile().as_text().splitlines() if " tanh(" in line]
    assert lines and all("f32[2,5]" in line for line in lines)


def test_microbatches_divide_over_a_mesh_of_only_some_devices():
    mesh = jax.make_mesh((3,), ("data",), devices=jax.devices()[:3])
    rows = np.arange(42, dtype=np.float32)
    split = jax.device_put(rows, jax.NamedSharding(mesh, jax.P("data")))
    grads = jax.jit(jdp.clipped_grad(jnp.multiply, 100.0, microbatch_size=18))(1.0, split)
    assert toy.once(toy.private(100.0), grads, 1.0) == rows.sum()


def test_microbatches_of_a_loss_with_io_can_be_mapped():
    seen = []

    def loss(w, x):
        jax.experimental.io_callback(seen.append, None, x)
        return w * x

    def total(count):
        rows = jnp.arange(1.0, 25)
        grads = jdp.clipped_grad(loss, 100.0, microbatch_size=8)(
            1.0, jdp.Batch(rows, rows <= count)
        )
        return toy.once(toy.private(100.0), grads, 1.0)

    np.testing.assert_array_equal(jax.jit(jax.vmap(total))(np.array([2, 9])), [3, 45])
    jax.effects_barrier()
    assert len(seen) == 24


def compiler(need, calls):
    def compile_step(size):
        calls.append(size)
        if need(size) is None:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        names = ["argument_size_in_bytes", "output_size_in_bytes", "alias_size_in_bytes"]
        memory = types.SimpleNamespace(**dict.fromkeys(names, 50), temp_size_in_bytes=need(size))
        return types.SimpleNamespace(memory_analysis=lambda: memory)

    return compile_step


@pytest.mark.parametrize(
    ("need", "most_calls"),
    [(lambda n: n, 4), (lambda n: n * n / 100, 11), (lambda n: n if n < 300 else None, 9)],
)
@pytest.mark.parametrize("shards", [1, 3])
def test_the_search_finds_the_fewest_microbatches_that_fit(need, most_calls, shards):
    for free in (60, 100, 333, 800, 10**6):
        calls = []
        size = sizing.largest(compiler(need, calls), 960, shards, free)
        step = 8 * shards if size >= 64 * shards else shards
        fitting = [
            n for n in range(step, 961, step) if need(n) is not None and need(n) + 50 <= free
        ]
        assert size in fitting and -(-960 // size) == -(-960 // fitting[-1])
        assert len(calls) <= most_calls


def test_auto_fits_the_memory_whatever_the_records_are(monkeypatch, caplog):
    def loss(w, x):
        wide = jnp.sin(x[0] * w * jnp.arange(2**15, dtype=np.float32)[:, None] / 2**15)
        # The compiler cannot fuse a loop's carry away.
        return jax.lax.scan(lambda h, _: (jnp.sin(h), None), wide, length=2)[0].sum()

    plan = toy.plan(batch_size=32, steps=2)

    def fit(size, data=toy.X, secret=0):
        options = {"clip": 1.0, "microbatch_size": size, "secret": secret, "progress": False}
        return jdp.fit(loss, jnp.ones(8), data, optax.sgd(0.1), plan, **options).params

    caplog.set_level(logging.INFO, "jdp")
    whole = fit("auto")
    monkeypatch.setattr(sizing, "free_bytes", lambda devices: 20 * 2**20)
    np.testing.assert_allclose(fit("auto"), whole, rtol=1e-5)
    fit("auto", -toy.X, secret=1)
    roomy, tight, other = (record.args[0] for record in caplog.records if record.name == "jdp")
    assert roomy == 56 and tight == other < 20
    monkeypatch.setattr(sizing, "free_bytes", lambda devices: 2**10)
    with pytest.raises(ValueError, match=r"even a step of 1 row.*jax\.checkpoint"):
        fit("auto")


def test_an_accelerator_is_sized_by_what_is_free_on_its_fullest_device():
    def device(**stats):
        return types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats)

    devices = [device(bytes_limit=1000, bytes_in_use=used) for used in (100, 300)]
    assert sizing.free_bytes(devices) == 600
    with pytest.raises(ValueError, match="does not tell its memory"):
        sizing.free_bytes([device()])


def test_other_words_are_refused():
    with pytest.raises(TypeError, match=r"Only jdp\.fit takes 'auto'"):
        jdp.clipped_grad(toy.loss, 1.0, microbatch_size="auto")
    with pytest.raises(ValueError, match="an integer or 'auto', but it is 'max'"):
        options = {"clip": 1.0, "microbatch_size": "max"}
        jdp.fit(toy.loss, toy.PARAMS, toy.DATA, optax.sgd(1), toy.plan(), **options)
