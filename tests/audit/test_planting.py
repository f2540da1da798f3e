"""The rows of data with canaries, in each form, and a budget's statistics of them."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from audit.planted import coins_of, first_batch, full_batch, numbered
from lazy import Lazy
from optional import package

import jdp
from jdp._data import fingerprints

X, Y = np.arange(30, dtype=np.float32).reshape(10, 3) + 1, np.arange(10, dtype=np.uint8)
CX, CY = -np.arange(120.0).reshape(40, 3) - 1, np.arange(40) + 10
COINS = coins_of(numbered(40))


def listed(x, y):
    return list(zip(x.tolist(), y.tolist(), strict=True))


@pytest.mark.parametrize("records", [(X, Y), Lazy(X, Y), listed(X, Y)])
@pytest.mark.parametrize("canaries", [(CX, CY), Lazy(CX, CY), listed(CX, CY)])
def test_a_row_holds_its_canary_or_is_masked_zeros(records, canaries):
    data = jdp.with_canaries(records, canaries, secret=0)
    batch = first_batch(data)
    assert len(data) == 50 and batch.mask.tolist() == [True] * 10 + COINS.tolist()
    np.testing.assert_array_equal(batch.examples[0], [*X, *(CX * COINS[:, None])])
    np.testing.assert_array_equal(batch.examples[1], [*Y, *(CY * COINS)])
    np.testing.assert_array_equal(data.canaries[0], CX)


def test_sampled_rows_keep_their_places_on_threads():
    data = jdp.with_canaries(Lazy(X, Y), (CX, CY), secret=0)
    plan = jdp.Plan(dataset_size=50, batch_size=20, steps=3, noise_multiplier=1, delta=1e-5)
    state = plan.privatize(1.0, secret=0).init(np.zeros(1, np.float32))
    for batch in plan.batches(data, state, readers=3):
        positions = batch._origin.ids[:, 0].astype(int) - 1
        expected = np.append(np.ones(10, bool), [*COINS, False])[positions]
        np.testing.assert_array_equal(batch.mask, expected)
        np.testing.assert_array_equal(batch.examples[1], positions * expected)


def test_the_coins_are_fair_and_follow_their_secret():
    coins = [coins_of(numbered(4000, secret), secret=0) for secret in (0, 0, 1, None, None)]
    assert (coins[0] == coins[1]).all()
    for one, other in itertools.pairwise(coins[1:]):
        assert abs(one.mean() - 0.5) < 0.05 and abs((one == other).mean() - 0.5) < 0.05


def test_later_runs_and_copies_keep_the_coins():
    data = numbered(40, None)
    copy = pickle.loads(pickle.dumps(data))
    assert coins_of(data).tolist() == coins_of(data).tolist() == coins_of(copy).tolist()


@pytest.mark.parametrize(("cap", "records"), [(None, 1), (1, 1), (3, 2)])
def test_with_users_a_coin_decides_for_a_whole_user(cap, records):
    users = jdp.by_user(Y, Y // 3, max_records=2)
    canaries = jdp.by_user(np.tile(CY, 3), [*CY] * 3, max_records=cap) if cap else CY
    batch = first_batch(jdp.with_canaries(users, canaries, secret=0))
    assert batch.mask.tolist() == [True] * 4 + COINS.tolist()
    assert batch.examples.values[:4].tolist() == [[0, 1], [3, 4], [6, 7], [9, 9]]
    np.testing.assert_array_equal(batch.examples.values[4:, 0], CY * COINS)
    np.testing.assert_array_equal(batch.examples.mask[4:].sum(1), COINS * records)


TEXTS = [{"tokens": np.ones(1 + k % 4, np.int32), "label": k % 2} for k in range(10)]


@pytest.mark.parametrize("is_grouped", [False, True])
def test_canaries_are_padded_as_the_records_are(is_grouped):
    records = jdp.by_length(TEXTS, lengths=(2, 4), pad_value=-1)
    records = jdp.by_user(records, range(10), max_records=1) if is_grouped else records
    data = jdp.with_canaries(records, [{"tokens": [7, 8, 9], "label": 5}] * 40, secret=0)
    record, mask = data.canaries
    assert record["tokens"].tolist() == [[7, 8, 9, -1]] * 40 and (mask.sum(1) == 3).all()
    assert first_batch(data).mask[10:].tolist() == COINS.tolist()


def test_canaries_get_a_mask_for_each_length_if_the_records_do():
    pairs = jdp.by_length(
        [(np.ones(1 + k % 3), np.ones(1 + k % 2)) for k in range(10)], lengths=(3,)
    )
    data = jdp.with_canaries(pairs, [([7, 8], [9, 9])] * 40, secret=0)
    masks = first_batch(data).examples[1]
    assert [mask[10:].sum() for mask in masks] == [2 * COINS.sum()] * 2


def test_a_tables_text_is_left_out():
    tables = [{"text": ["words"] * len(y), "label": y.tolist()} for y in (Y, CY)]
    data = jdp.with_canaries(*map(package("datasets").Dataset.from_dict, tables))
    assert data.canaries.keys() == {"label"} and len(data) == 50


def test_a_checkpoint_sees_users_regrouped_as_it_does_without_canaries():
    def fingerprint(owners):
        users = jdp.by_user(Lazy(np.ones((2000, 3)), np.ones(2000)), owners, max_records=2)
        return fingerprints.fingerprint(jdp.with_canaries(users, (CX, CY)))

    owners = np.arange(2000) // 2
    moved = np.where(np.arange(2000) == 3, 2, owners)  # Neither user is among the rows it reads.
    assert fingerprint(owners) == fingerprint(owners) != fingerprint(moved)


FRAME = pd.DataFrame({"age": np.full(10, 30.0), "kind": np.arange(10) % 2})
BY_LENGTH = jdp.by_length(TEXTS, lengths=(4,))


@pytest.mark.parametrize(
    ("records", "canaries", "message"),
    [
        ((X, Y), CX, r"a canary is float64\[3\] and a record is \(float32\[3\], uint8\[\]\)"),
        ({"x": X}, {"z": CX}, "structure and shapes of the records"),
        (X, CX[:, :2], r"a canary is float64\[2\]"),
        ((X, Y), (CX, CY[:5]), r"canaries\[0\] has 40 rows"),
        ((X, Y), (CX, CY + 0.5), r"canaries\[1\] holds 10.5, but in the records it is uint8"),
        ((X, Y), (CX, CY + 300), "holds 310"),
        (X, [], "canaries is empty"),
        (X, CX[:0], "canaries is empty"),
        (X, ["some text"], r"canaries\[0\] holds"),
        (FRAME, FRAME[["kind", "age"]], "same columns, in the same order"),
        (BY_LENGTH, [[1, 2]], r"canaries\[0\] has the structure"),
        (BY_LENGTH, [{"tokens": [[1, 2]], "label": 0}], "structure and shapes"),
        (BY_LENGTH, jdp.by_length(TEXTS, lengths=(2, 4)), r"lengths=\(2, 4\)"),
        (Y, jdp.by_user(CY, CY, max_records=1), "grouped by user, but the records are not"),
        (numbered(4), np.ones(4), "has canaries already"),
    ],
)
def test_canaries_that_do_not_fit_are_named(records, canaries, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jdp.with_canaries(records, canaries)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: jdp.by_user(data, range(14), max_records=1),
        lambda data: jdp.by_length(data, lengths=(2,)),
        lambda data: full_batch(14).batches((data, np.ones(14)), None),
    ],
)
def test_canaries_cannot_be_wrapped_in_what_would_lose_their_coins(wrap):
    with pytest.raises(TypeError, match="must be planted last"):
        wrap(numbered(4))


@pytest.fixture
def exact_budget(monkeypatch):
    """Makes budgets whose statistics have no noise."""
    monkeypatch.setattr("jdp._budget.budget.fresh_draws", lambda secure: np.zeros)
    terms = {"steps": 1, "epsilon": 8, "delta": 1e-5, "statistics": 0.9}
    return lambda size, **more: jdp.Budget(dataset_size=size, batch_size=size, **terms, **more)


def test_statistics_are_of_the_records_alone(exact_budget):
    canaries = pd.DataFrame({"age": np.full(40, 100.0), "kind": np.ones(40)})
    data, budget = jdp.with_canaries(FRAME, canaries), exact_budget(50)
    ages = {"bounds": {"age": (0, 100)}, "share": 0.1}
    assert budget.mean(data, **ages)["age"] == pytest.approx(30, abs=0.2)
    assert budget.std(data, **ages)["age"] < 0.5
    assert budget.quantile(data, **ages)["age"] == pytest.approx(30, abs=0.2)
    counts = {"bins": {"kind": 2}, "share": 0.1}
    np.testing.assert_allclose(budget.histogram(data, **counts)["kind"], [5, 5], atol=0.1)

    texts = jdp.with_canaries(BY_LENGTH, [{"tokens": [7], "label": 1}] * 40)
    found = budget.histogram(texts, bins={"label": 2}, share=0.1)
    np.testing.assert_allclose(found["label"], [5, 5], atol=0.1)
    with pytest.raises(ValueError, match="If the size counts canaries"):
        budget.histogram(FRAME, **counts)
    with pytest.raises(ValueError, match="data has 14 examples"):
        budget.mean(numbered(4), bounds=(0, 1), share=0.1)


def test_statistics_of_users_leave_out_the_canaries(exact_budget):
    data = jdp.with_canaries(jdp.by_user([1.0, 3.0, 8.0], [0, 0, 1], max_records=2), np.zeros(6))
    found = exact_budget(8, unit="user").mean(data, bounds=(0, 10), share=1)
    assert found == pytest.approx(5, abs=0.01)
