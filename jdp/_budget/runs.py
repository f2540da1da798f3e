"""Counts the plans that a budget hands out, and the runs that start under them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jdp import _slips
from jdp._budget.journal import Journal
from jdp._budget.terms import Terms
from jdp._privacy.account import Sponsor
from jdp._privacy.ledger import Ledger
from jdp._privacy.plan import Plan
from jdp._privacy.randomness import keys
from jdp._privacy.report import Report
from jdp._privacy.state import PrivatizeState
from jdp._types import Json

_SHARED_NOISE = (
    "Several runs of the budget have the same fixed secret, so they share their noise, and its ε "
    "does not hold. Give each run a secret of its own, or leave secret out."
)
_THE_REST = "the other runs and the statistics of its budget, whose own report covers them all"


def sponsored(terms: Terms, sponsor: Sponsor, ledger: Ledger) -> Plan:
    plan = terms.plan()
    account = dataclasses.replace(plan._account, sponsor=sponsor, ledger=ledger)
    object.__setattr__(plan, "_kept", account)
    return plan


def hand_out(entries: Json, runs: int, name: str | None) -> None:
    """Enters a plan. A plan that has served several runs counts once for each."""
    plans = entries["plans"]
    if name is not None and name in plans:
        return
    plans += [None] * (len(entries["runs"]) - len(plans))
    if len(plans) < runs:
        plans.append(name)
    elif name is not None and None in plans and len(entries["runs"]) < runs:
        plans[plans.index(None)] = name
    else:
        unused = (
            " If one was lost before its first step, and is not in use elsewhere, take it over "
            "with budget.plan(name='again')."
        )
        raise ValueError(
            f"The budget has runs={runs}, and has handed out a plan for each. Another would "
            "overspend it. To get a run's plan again after a restart, ask for it by one name both "
            "times." + unused * (None in plans and len(entries["runs"]) < runs)
        )


def add_warnings(entries: Json, warnings: Sequence[str]) -> None:
    entries["warnings"] = list(dict.fromkeys([*entries["warnings"], *warnings]))


@dataclasses.dataclass(eq=False)
class EqualRuns(Sponsor):
    """Pays for a fixed number of runs, whichever of the budget's plans they use."""

    journal: Journal
    runs: int
    released: Sequence[np.ndarray] = ()

    def admit(self, state: PrivatizeState, *, follows_a_peek: bool = False) -> None:
        name, is_fixed = keys.run_name(state.key), bool(state.fixed_secret)

        def enter(entries: Json) -> bool:
            is_known = any(run["name"] == name for run in entries["runs"])
            if is_known and (state.steps or follows_a_peek):
                return False
            if len(entries["runs"]) >= self.runs:
                raise ValueError(
                    f"The budget has runs={self.runs}, and as many have started, so this one would "
                    "overspend it. A plan pays for one run: to go on with an earlier one, resume "
                    "it from its checkpoint_dir or its optimizer state."
                )
            entries["runs"].append({"name": name, "fixed": is_fixed, "uncounted": 0, "forks": 0})
            add_warnings(entries, [_SHARED_NOISE] * (is_known and is_fixed))
            return is_known and is_fixed

        if self.journal.update(enter):
            _slips.flag(_SHARED_NOISE)

    def vouch(self, report: Report) -> Report:
        def enter(entries: Json) -> None:
            add_warnings(entries, report.warnings)
            for run in [run for run in entries["runs"] if run["name"] == report.run][-1:]:
                run["uncounted"] = max(run["uncounted"], report.uncounted_steps)
                run["forks"] = max(run["forks"], report.forks)

        if report.warnings:
            self.journal.note(enter)
        return dataclasses.replace(report, not_covered=(_THE_REST, *report.not_covered[1:]))
