"""Metrics in `fit`, stopping early, and a loss that takes the step."""

import functools
import pickle
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny_run
from tiny_run import make_plan

import jdp
from jdp._training.checkpoints import Checkpoints

BOUNDS = {"loss": (0.0, 9.0), "is_near": (0, 1)}


def loss(params, example):
    value = tiny_run.loss(params, example)
    return value, {"is_near": value < 1}


fit = functools.partial(tiny_run.fit, loss=loss, metrics=BOUNDS)


def stop_at(step):
    return lambda progress: progress.step == step and progress.stop()


@pytest.fixture(scope="module")
def whole():
    return fit()


def test_the_callback_the_bar_and_the_result_agree(whole, capsys):
    kept = []
    fit(callback=kept.append, progress=True)
    assert set(whole.history) == {"loss", "is_near", "clipped", "dropped"}
    shown = capsys.readouterr().err.split("\r")[-1]
    for name, curve in whole.history.items():
        np.testing.assert_allclose([progress.metrics[name] for progress in kept], curve, rtol=1e-6)
        figure = re.search(rf"{name} (-?[\d.]+)", shown)[1]
        assert float(figure) == pytest.approx(curve.mean(), rel=0.01)
    assert whole.epsilon == make_plan().epsilon
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(whole)).history, whole.history)


def test_without_metrics_there_are_none():
    kept = []
    assert tiny_run.fit(callback=kept.append).history == kept[0].metrics == {}


def test_a_stopped_run_has_the_whole_epsilon_and_can_go_on(whole, tmp_path, capsys):
    plan = make_plan()
    stopped = fit(callback=stop_at(5), checkpoint_dir=tmp_path, plan=plan, progress=True)
    assert (stopped.report.steps, stopped.report.stopped) == (5, True)
    assert stopped.epsilon == plan.epsilon == plan.spent(stopped.opt_state)
    stored = jdp.Report.from_json(stopped.report.to_json())
    assert jdp.accounting.compose([stored]) == plan.epsilon and "stopped early" in repr(stored)
    assert re.search(r"5/12 .*ε ≤ ([\d.]+) of \1,", capsys.readouterr().err)
    np.testing.assert_array_equal(stopped.history["loss"], whole.history["loss"][:5])

    steps = []
    resumed = fit(callback=lambda progress: steps.append(progress.step), checkpoint_dir=tmp_path)
    assert steps == list(range(6, 13)) and not resumed.report.stopped
    for result in (resumed, fit(checkpoint_dir=tmp_path)):
        chex.assert_trees_all_equal((result.params, result.history), (whole.params, whole.history))
    for metrics in (None, {"loss": (0, 1)}):
        with pytest.raises(ValueError, match=r"different run:\n  metrics: .*was"):
            tiny_run.fit(checkpoint_dir=tmp_path, metrics=metrics)


def test_stopping_at_the_last_step_changes_nothing(whole):
    assert fit(callback=stop_at(12)).report == whole.report


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"callback": lambda progress: progress.step == 4 and progress.metrics}, [4]),
        ({"progress": True}, list(range(1, 13))),
        ({"progress": True, "metrics": None, "loss": tiny_run.loss}, []),
    ],
)
def test_a_step_whose_metrics_are_shown_is_noted_in_case_of_a_crash(
    options, seen, tmp_path, monkeypatch
):
    noted = []
    monkeypatch.setattr(Checkpoints, "note_seen", lambda _, step: noted.append(step))
    fit(checkpoint_dir=tmp_path, checkpoint_every=12, **options)
    assert noted == seen


def test_the_loss_gets_the_step_through_views_and_a_resume(tmp_path):
    def timed(w, x, key, *, step):
        return w[step] * x + 0 * jax.random.uniform(key), {"step": step}

    plan = make_plan(dataset_size=8, batch_size=8, steps=4, noise_multiplier=0)
    arguments = jdp.average_views(timed, 2), jnp.zeros(4), np.ones(8), optax.scale(1.0), plan
    options = {"loss_takes_key": True, "loss_takes_step": True, "metrics": {"step": (0, 4)}}
    options |= {"clip": 2.0, "progress": False, "checkpoint_dir": tmp_path}
    assert jdp.fit(*arguments, **options, callback=stop_at(2)).params.tolist() == [1, 1, 0, 0]
    result = jdp.fit(*arguments, **options)
    assert result.params.tolist() == [1] * 4 and result.history["step"].tolist() == [0, 1, 2, 3]
    assert "augmentation multiplicity 2" in result.report.mechanisms


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_takes_step": True}, r"must take \(params, example, step\)"),
        ({"loss": lambda params, example, step: 0.0}, "loss_takes_step=True"),
        ({"metrics": None}, "pass metrics"),
        ({"loss": lambda *args: (tiny_run.loss(*args), 1.0)}, "a pair of it and a dict"),
        ({"loss": tiny_run.loss}, "metrics names 'is_near'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)
