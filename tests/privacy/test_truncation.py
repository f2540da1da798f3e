"""`Plan(max_batch_size=...)`."""

import dp_accounting as dp
import jax
import numpy as np
import pytest
from privacy import toy
from scipy import stats

import jdp
from jdp._privacy.mechanisms.poisson import Poisson, TruncatedPoisson
from jdp._privacy.randomness import keys
from jdp._privacy.randomness.threefry import Threefry


@pytest.mark.parametrize(("rows", "expected"), [(600, 1.8387), (620, 1.8291)])
def test_the_published_figures(rows, expected):
    shape = {"dataset_size": 50_000, "batch_size": 500, "steps": 1000}
    assert toy.plan(**shape, max_batch_size=rows).epsilon == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("batch", "rows"), [(8, 8), (8, 16), (64, 64), (60, 63)])
def test_truncation_is_paid_for_as_dp_accounting_has_it(batch, rows):
    plan = toy.plan(batch_size=batch, max_batch_size=rows, noise_multiplier=3.0)
    event = dp.TruncatedSubsampledGaussianDpEvent(toy.SIZE, batch / toy.SIZE, rows, 3.0)
    for own in (dp.SelfComposedDpEvent(event, 4), plan.dp_event()):
        reference = dp.pld.PLDAccountant(value_discretization_interval=2e-3).compose(own)
        assert plan.epsilon == pytest.approx(reference.get_epsilon(1e-5), rel=2e-3)


def test_a_full_batch_is_a_uniform_subset_of_the_poisson_sample():
    whole, cut = Poisson(Threefry(), 0.5), TruncatedPoisson(Threefry(), 0.5, most=6)
    counts = np.zeros(16)
    for step in range(600):
        drawn, kept = (s.sample(keys.key_from(0), step, (0, 0), 16) for s in (whole, cut))
        assert len(kept) == min(len(drawn), 6) and set(kept) <= set(drawn)
        counts[kept] += 1
    assert stats.chisquare(counts).pvalue > 1e-3


def test_a_run_compiles_once():
    plan = toy.plan(batch_size=14, max_batch_size=16, steps=40, noise_multiplier=None, epsilon=8)
    tx, sizes = plan.privatize(1.0, secret=0), set()
    step = jax.jit(lambda state, batch: tx.update(toy.grad(toy.PARAMS, batch), state)[1])
    for batch in plan.batches(toy.DATA, state := tx.init(toy.PARAMS)):
        state = step(state, batch)
        sizes.add(batch.mask.sum())
    assert step._cache_size() == 1 and min(sizes) < 12 and max(sizes) == 16
    assert 7.92 < plan.spent(state) <= 8 and "truncated at 16" in plan.report(state).sampler


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_batch_size": 7}, "at least batch_size"),
        ({"exact_size": False}, "exact number of records"),
        ({"bands": 2}, "keep only one"),
    ],
)
def test_what_has_no_analysis_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        toy.plan(**{"max_batch_size": 16} | changes)


def test_a_budget_pays_for_it_and_a_search_is_refused():
    shape = {"dataset_size": 64, "batch_size": 8, "steps": 4, "epsilon": 3, "delta": 1e-5}
    cut, whole = (jdp.Budget(**shape, runs=2, max_batch_size=n).plan() for n in (10, None))
    assert cut.noise_multiplier > 1.2 * whole.noise_multiplier
    with pytest.raises(ValueError, match="no analysis of truncated"):
        jdp.Budget(**shape, runs=2, max_batch_size=10, search="geometric")
