"""Privacy accounting without a plan, and for several runs on the same data.

`epsilon` and `noise_multiplier` describe `steps` updates of `jdp.privatize` on Poisson batches:
each record enters each batch independently, with probability `sampling_rate`. They do not hold
for shuffled batches of a fixed size, whose true ε can be several times larger.
"""

from collections.abc import Iterable
from typing import Any

from jdp import _checks, _slips
from jdp._privacy import accountant, branches
from jdp._privacy.plan import Plan
from jdp._privacy.report import Report

__all__ = ["compose", "epsilon", "noise_multiplier"]


def epsilon(*, sampling_rate: float, noise_multiplier: float, steps: int, delta: float) -> float:
    """An upper bound on ε at `delta`, for adding or removing one example."""
    event = accountant.Event(sampling_rate, noise_multiplier, steps)
    return accountant.bound([event], delta).epsilon


def noise_multiplier(*, sampling_rate: float, epsilon: float, steps: int, delta: float) -> float:
    """A noise multiplier whose ε is at most `epsilon`, and within 1% of it."""
    rate = _checks.probability("sampling_rate", sampling_rate, allow_one=True)
    steps, delta = _checks.integer("steps", steps), _checks.probability("delta", delta)
    accountant.check_needs_noise(rate, steps, delta)
    return accountant.calibrate(sampling_rate=rate, steps=steps, epsilon=epsilon, delta=delta)


def compose(runs: Iterable[Any], *, delta: float | None = None) -> float:
    """One ε for several runs on the same data, which is less than the sum of theirs.

    Args:
        runs: Plans, which count in full, or reports or results of `fit`, which count the steps
            that were taken, and any `uncounted_steps`. Their warnings are given again.
        delta: The δ of the whole. By default the one that all the runs share.

    Guarantee:
        Plans count as separate runs, so give branches of one run as reports. It holds if no two
        runs share a fixed secret or a batch, and their rates, multipliers and numbers of steps were
        not chosen by looking at each other's results.
    """
    if not isinstance(runs, Iterable):
        raise TypeError(f"runs must be a list of plans or reports, not a {type(runs).__name__}.")
    settings = [run if isinstance(run, Plan) else getattr(run, "report", run) for run in runs]
    if not settings or not all(isinstance(run, Plan | Report) for run in settings):
        kinds = [type(run).__name__ for run in settings]
        raise TypeError(f"runs must hold plans, reports or results of fit, but it holds {kinds}.")
    if len({run.unit for run in settings}) > 1:
        raise ValueError("runs mixes examples and users as the unit, so they have no one ε.")
    deltas = sorted({run.delta for run in settings})
    if delta is None and len(deltas) > 1:
        raise ValueError(f"The runs have different values of δ, {deltas}, so pass delta.")
    delta = deltas[0] if delta is None else _checks.probability("delta", delta)
    reports = [run for run in settings if isinstance(run, Report)]
    passed_on = dict.fromkeys(warning for report in reports for warning in report.warnings)
    _slips.flag(*branches.shared_noise(reports), *passed_on)
    planned = [run._event(run.steps) for run in settings if isinstance(run, Plan)]
    return accountant.bound([*planned, *branches.events(reports)], delta).epsilon
