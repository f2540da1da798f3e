"""Records that add nothing, that are random, or that are held in other ways."""

import decimal
import random
import unicodedata

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tiny_run
from privacy import toy
from tiny_run import X, Y

import jdp

SOME = np.arange(64) % 4 == 0


def spoiled(value, dtype=np.float32):
    x = X.astype(dtype)
    x[SOME, 1] = value
    return x


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(
    "x",
    [spoiled(np.nan), spoiled(1e300, np.float64), pd.DataFrame(spoiled(np.nan)).convert_dtypes()],
    ids=["NaN", "beyond float32", "pd.NA"],
)
def test_dropped_examples_are_flagged_to_the_operator_alone(x):
    with pytest.warns(jdp.PrivacyWarning, match="gradient that is not finite") as caught:
        result = tiny_run.fit(data=(x, Y))
    assert len([w for w in caught if w.category is jdp.PrivacyWarning]) == 1
    assert result.report.to_json() == tiny_run.fit().report.to_json()

    def skipping(params, example):
        is_clean = jnp.isfinite(example[0]).all()
        return is_clean * tiny_run.loss(params, (jnp.where(is_clean, example[0], 0), example[1]))

    handled = tiny_run.fit(data=(x, Y), loss=skipping)
    chex.assert_trees_all_close(result.params, handled.params, atol=1e-6)


def badly_masked(params, example):
    return jnp.where(False, jnp.sqrt(-1 - toy.loss(params, example)), toy.loss(params, example))


def scaled_float16(scale):
    def loss(params, example):
        params, (x, y) = jax.tree.map(lambda a: a.astype(jnp.float16), (params, example))
        error = (x @ params["w"] + params["b"]).astype(jnp.float32) - y
        return scale * jnp.sum(error**2) / 2

    return loss


STACKED = jdp.PerLayer(1.0, stacked=True)


@pytest.mark.parametrize(
    ("loss", "clip", "cause"),
    [
        (badly_masked, 1.0, "At least half"),
        (badly_masked, STACKED, "At least half"),
        (scaled_float16(2.0**16), 2.0**16, "loss scale"),
        (lambda p, e: jax.nn.relu(-toy.loss(p, e)), 1.0, "has been zero so far"),
    ],
)
def test_a_loop_of_ones_own_is_told_with_its_epsilon(loss, clip, cause):
    plan = toy.plan()
    tx, grad = plan.privatize(clip, secret=0), jdp.clipped_grad(loss, clip, microbatch_size=16)
    state = tx.init(toy.PARAMS)
    batch = next(toy.batches(plan, state))
    _, state = jax.jit(lambda: tx.update(grad(toy.PARAMS, batch), state))()
    with pytest.warns(jdp.PrivacyWarning, match=cause):
        plan.spent(state)
    with pytest.warns(jdp.PrivacyWarning, match=cause):
        assert plan.report(state).warnings == ()


def test_the_recipe_for_loss_scaling_gives_the_unscaled_step():
    scale = 2.0**6
    tx = optax.chain(toy.private(clip=scale), optax.scale(1 / scale))
    grads = jdp.per_example_grad(scaled_float16(scale))(toy.PARAMS, toy.first())
    expected = toy.clipped(toy.gradients(*toy.first().examples), 1.0).sum(0)
    assert np.linalg.norm(toy.flat(toy.once(tx, grads)) - expected) < 0.01 * np.linalg.norm(
        expected
    )


class Augmented:
    def __init__(self, draw, chance=0.5):
        self.draw, self.chance = draw, chance

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index, :: -1 if self.draw(index) < self.chance else 1], Y[index]


def batches_of(data, **changes):
    plan = toy.plan(**changes)
    return plan.batches(data, plan.privatize(1.0).init(toy.PARAMS))


def test_a_source_that_draws_from_one_stream_is_flagged():
    own = np.random.default_rng(0)
    for source in (
        Augmented(lambda _: np.random.rand()),
        Augmented(lambda _: random.random(), chance=1e-9),
        (Augmented(lambda _: own.random()), Y),
    ):
        with pytest.warns(jdp.PrivacyWarning, match="augment in the loss"):
            batches_of(source)
    users = jdp.by_user(Augmented(lambda _: np.random.rand()), np.arange(64), max_records=1)
    with pytest.warns(jdp.PrivacyWarning, match="augment in the loss"):
        batches_of(users, unit="user")
    assert len(batches_of(Augmented(lambda index: np.random.default_rng(index).random()))) == 4


@pytest.mark.parametrize(
    "ids",
    [
        ["Ann@x.org", "bo", "ann@x.org"],
        np.array(["ann@x.org", "bo", "ann@x.org "]),
        pd.Series([unicodedata.normalize(form, "Zoë") for form in ("NFC", "NFC", "NFD")]),
        pl.Series(["ann", "bo", "\ufeffann"]),
        pa.array(["7", "70", "007"]),
        [b"42", b"420", b"42.0"],
    ],
)
def test_ids_that_may_be_one_persons_are_flagged(ids):
    with pytest.warns(jdp.PrivacyWarning, match=r"user_ids\[0\] and user_ids\[2\]") as caught:
        jdp.by_user(X[:3], ids, max_records=2)
    assert "ann" not in str(caught[0].message).lower()


def test_missing_ids_are_flagged_or_refused():
    with pytest.raises(ValueError, match=r"user_ids\[1\] is masked"):
        jdp.by_user(X[:3], np.ma.array([1, 2, 3], mask=[0, 1, 0]), max_records=2)
    with pytest.warns(jdp.PrivacyWarning, match=r"user_ids\[2\] looks like a missing"):
        jdp.by_user(X[:3], ["ann", "bo", "nan"], max_records=2)
    assert len(jdp.by_user(X[:4], ["Zoë", "Zoe", "10", "100"], max_records=2)) == 4


COLUMNS = {"a": X[:, 0], "b": X[:, 1] > 0, "c": np.arange(64)}
FRAMES = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
}


def everything(data):
    return next(batches_of(data, batch_size=64)).examples


@pytest.mark.parametrize("make", FRAMES.values(), ids=FRAMES)
def test_frames_of_any_library_are_read_alike(make):
    frame = make(COLUMNS)
    table, column = everything((frame, frame["c"]))
    np.testing.assert_array_equal(table, np.column_stack(list(COLUMNS.values())))
    np.testing.assert_array_equal(column, COLUMNS["c"])

    ids = 20_000_000 + np.arange(64)
    with pytest.raises(ValueError, match=r"data\['id'\] holds integers .* Pass that column apart"):
        everything(make(COLUMNS | {"id": ids}))
    np.testing.assert_array_equal(everything(make({"id": ids, "c": ids}))[:, 0], ids)
    with pytest.raises(TypeError, match=r"data\['t'\] holds str values, such as '\?' in row 63"):
        everything(make(COLUMNS | {"t": ["1.5"] * 63 + ["?"]}))
    with pytest.raises(TypeError, match=r"data\['t'\] holds a missing value .* in row 63"):
        everything(make(COLUMNS | {"t": [True] * 63 + [None]}))


def test_what_only_some_frames_can_hold():
    twice = pd.DataFrame(X, columns=["a", "a", "b"])
    np.testing.assert_array_equal(everything(twice), X)
    cleaned = pd.DataFrame({"a": pd.Series(list(Y), dtype=object), "b": [decimal.Decimal(2)] * 64})
    np.testing.assert_array_equal(everything(cleaned), np.c_[Y, np.full(64, 2)])
    with pytest.raises(TypeError, match=r"data\['t'\] holds str values, such as '\?' in row 63"):
        everything(pd.DataFrame({"t": [1.5] * 63 + ["?"]}))
    with pytest.raises(TypeError, match=r"data\['t'\] holds a missing value \(<NA>\) in row 63"):
        everything(pd.DataFrame({"t": pd.array([True] * 63 + [None], "boolean")}))
    with pytest.raises(ValueError, match="would be rounded"):
        everything(pd.DataFrame({"id": pd.array([20_000_001] * 63 + [None], "Int64")}))
    with pytest.raises(TypeError, match="collect"):
        everything(pl.DataFrame(COLUMNS).lazy())
