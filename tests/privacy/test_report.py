import dataclasses
import json
import math
import types
from xml.etree import ElementTree

import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from privacy import toy
from scipy import stats

import jdp
from jdp._privacy.report import round_up

PLAN = toy.plan()


def words(report):
    return " ".join(str(report).split())


def after(steps, plan=PLAN, secret=None):
    state = plan.privatize(0.5, secret=secret).init(toy.PARAMS)
    return plan.report(state._replace(steps=state.steps + steps))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (3, "3"),
        (2.9985, "3"),
        (3.0000000001, "3.01"),
        (0.07, "0.07"),
        (99.99, "100"),
        (12345.6, "12400"),
        (1e-5, "1e-05"),
        (1 / 30_000, "3.34e-05"),
        (math.inf, "∞"),
    ],
)
def test_bounds_read_well(value, text):
    assert round_up(value) == text


@given(st.floats(1e-30, 1e30))
def test_bounds_round_up(value):
    assert value <= float(round_up(value)) <= 1.01 * value


def test_the_text_states_the_whole_guarantee():
    report = after(3)
    assert report.epsilon < PLAN.epsilon
    for part in (
        f"Differentially private: ε = {round_up(report.epsilon)} at δ = 1e-05",
        "add or remove one example",
        "Poisson at rate 0.125",
        "Accountant PLD",
        "3 of 4",
        "clipping to norm 0.5",
        "membership-inference advantage",
        "drawn from the operating system",
        *("tuning", "losses, norms", "checkpoints", "floating-point"),
    ):
        assert part in words(report)
    assert "whoever knows it can remove the noise" in words(after(3, secret=0))
    assert "as planned" in words(PLAN.report())


def test_no_noise_is_reported_as_not_private():
    assert words(toy.plan(noise_multiplier=0, steps=100).report()).startswith("Not private")
    assert "at most 100% of the time" in words(toy.plan(noise_multiplier=0, steps=100).report())
    assert after(1, toy.plan(noise_multiplier=0)).epsilon == math.inf


def test_the_advantage_against_the_closed_form():
    exact = 2 * stats.norm.cdf(0.5) - 1
    assert toy.plan(batch_size=64, noise_multiplier=2).report().advantage == pytest.approx(exact)
    assert exact / 8 <= toy.plan(steps=1).report().advantage <= 1.01 * exact / 8


def test_every_mechanism_is_named():
    plan = toy.plan(unit="user", bands=2)
    tx = optax.chain(plan.privatize(jdp.Automatic()), jdp.corrected_adam(0.1, noise_std=0.1))
    text = words(plan.report(tx.init(toy.PARAMS)))
    for part in ("add or remove one user", "2 bands", "automatic clipping", "Adam corrected"):
        assert part in text
    for clip, part in [(jdp.PerLayer(1.0), "total norm of 1.414"), (jdp.Adaptive(), "adaptive")]:
        assert part in words(PLAN.report(PLAN.privatize(clip).init(toy.PARAMS)))


def test_html_is_escaped_and_says_what_the_text_says():
    report = dataclasses.replace(after(2), warnings=("<b> & co",))
    page = ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
    assert " ".join(page.itertext()) == words(report)


@pytest.mark.parametrize("sigma", [0, 1])
def test_json_is_strict_and_round_trips(sigma):
    report = after(2, toy.plan(noise_multiplier=sigma))
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["steps"] == 2
    assert jdp.Report.from_json(report.to_json()) == report


@pytest.mark.parametrize("text", ['{"format": 2}', "{}", "[]"])
def test_other_json_is_refused(text):
    with pytest.raises(ValueError, match="reports of format 1"):
        jdp.Report.from_json(text)


def test_composing_runs_equals_one_longer_run():
    stored = jdp.Report.from_json(after(1).to_json())
    runs = [PLAN, stored, types.SimpleNamespace(report=after(3))]
    assert jdp.accounting.compose(runs) == toy.plan(steps=8).epsilon


def test_composing_different_runs_against_the_closed_form():
    runs = [toy.plan(batch_size=64, steps=1, noise_multiplier=sigma) for sigma in (3, 4)]
    epsilon, shift = jdp.accounting.compose(runs, delta=1e-6), 5 / 12
    tails = stats.norm.cdf([shift / 2 - epsilon / shift, -shift / 2 - epsilon / shift])
    assert tails[0] - math.exp(epsilon) * tails[1] == pytest.approx(1e-6, rel=1e-4)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        (PLAN, "list of plans"),
        ([], "must hold plans"),
        ([PLAN, 3.0], "must hold plans"),
        ([PLAN, toy.plan(unit="user")], "mixes examples and users"),
        ([PLAN, toy.plan(delta=1e-6)], "pass delta"),
    ],
)
def test_runs_that_cannot_be_composed(runs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jdp.accounting.compose(runs)


def test_composing_runs_with_fixed_secrets_warns():
    with pytest.warns(UserWarning, match="share their noise"):
        jdp.accounting.compose([after(1, secret=0)] * 2)
