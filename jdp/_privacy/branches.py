"""What several runs cost together, when some may be branches of one."""

import collections
import math
from collections.abc import Hashable, Iterator, Sequence

from jdp._privacy import strategy
from jdp._privacy.accountant import Event
from jdp._privacy.report import Report


def _event(report: Report, steps: int) -> Event:
    return strategy.event(
        dataset_size=report.dataset_size,
        batch_size=report.batch_size,
        noise_multiplier=report.noise_multiplier,
        steps=steps,
        bands=report.bands,
    )


def _families(reports: Sequence[Report]) -> list[list[Report]]:
    """The reports, grouped by the run that they may have come from.

    Branches share their plan's settings. A report with no name for its run may be a branch of any
    run with the same ones.
    """
    alike: dict[Hashable, list[Report]] = collections.defaultdict(list)
    for report in reports:
        alike[_event(report, report.planned_steps), report.bands].append(report)
    families: dict[Hashable, list[Report]] = collections.defaultdict(list)
    for settings, group in alike.items():
        is_known = all(report.run for report in group)
        for report in group:
            families[settings, is_known and report.run].append(report)
    return list(families.values())


def events(reports: Sequence[Report]) -> Iterator[Event]:
    """Events that cover all that the runs released, their uncounted steps included.

    After a fork, each branch draws its own batches and noise. With independent noise, that is all.
    With bands, an example's last step before the fork is released over the steps that follow it,
    so every branch gives another look at the same coin. k branches have at most k − 1 forks, and
    k looks are one release at σ / √k.
    """
    for report in reports:
        yield _event(report, report.steps)
        # Each stretch may begin a round of its own.
        rounding = max(report.forks - 1, 0) * (report.bands - 1)
        yield _event(report, report.uncounted_steps + rounding)
    for family in _families([r for r in reports if r.bands > 1 and r.fixed_secret is not None]):
        branches = sum(bool(report.steps) + report.forks for report in family)
        rate, sigma, _ = _event(family[0], 0)
        if branches > 1:
            yield Event(rate, sigma / math.sqrt(branches), branches - 1)


def shared_noise(reports: Sequence[Report]) -> Iterator[str]:
    """Warnings, if some of the runs may have had the same noise."""
    names = [report.run for report in reports if report.fixed_secret]
    if len(names) > 1 and not (all(names) and len(set(names)) == len(names)):
        which = "the same fixed secret, so" if all(names) else "a fixed secret. If it is the same,"
        yield (
            f"Several runs have {which} they share their noise, and this ε does not hold. Give "
            "each run a secret of its own, or leave secret out."
        )
    ends = [(report.branch, report.steps) for report in reports if report.branch]
    if len(set(ends)) < len(ends):
        yield (
            "Several runs ended on the very same batch. Unless one run is listed twice, they share "
            "their noise, and this ε does not hold. Call init and plan.batches anew for each run."
        )
