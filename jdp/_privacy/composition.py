"""What several runs cost together, when some may be branches of one."""

import collections
from collections.abc import Iterator, Sequence

from jdp._privacy.accounting.events import Event
from jdp._privacy.mechanisms.mechanism import Settings, pick
from jdp._privacy.report import Report


def events(reports: Sequence[Report]) -> Iterator[Event]:
    """Events that cover all that the runs released, their uncounted steps included."""
    branches: dict[Settings, collections.Counter[str | None]] = {}
    for report in reports:
        settings = Settings.of(report)._replace(steps=report.planned_steps)
        mechanism = pick(settings)
        yield from mechanism.events(report.steps)
        if report.forks:  # Stretches cost the most if all but one are a single step long.
            yield from mechanism.events(report.uncounted_steps - report.forks + 1)
            yield from mechanism.events(1) * (report.forks - 1)
        if report.fixed_secret is not None:
            runs = branches.setdefault(settings, collections.Counter())
            runs[report.run] += bool(report.steps) + report.forks
    for settings, runs in branches.items():
        # A report with no name for its run may be a branch of any run with the same settings.
        for count in [runs.total()] if None in runs else runs.values():
            yield from pick(settings).forks(count) if count > 1 else ()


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
