"""A plan's own count of the batches that it gave out, to hold an optimizer state to.

A step is a pure function, so the plan cannot see which batches were trained on. Sound programs
peek at a batch, compile with it, and read ahead. Those few are let pass, and the rest are counted.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import NamedTuple

_PEEKS = 8
"""Batches that may be used and then given out again."""
_READ_AHEAD = 32
"""Batches by which an iterator may be ahead of a state that is following it."""


class Uncounted(NamedTuple):
    """Steps that may have been released, besides those that a state counts."""

    steps: int = 0
    forks: int = 0
    """The number of separate stretches that they lie in."""

    def plus(self, other: "Uncounted") -> "Uncounted":
        return Uncounted(self.steps + other.steps, self.forks + other.forks)


@dataclasses.dataclass(eq=False)
class Loan:
    """What one call of `plan.batches` has given out."""

    steps: range
    given: int = 0
    used: int = 0
    is_open: bool = True
    unused: "weakref.WeakSet[Callable[[], None]]" = dataclasses.field(
        default_factory=weakref.WeakSet
    )
    """The batches that someone still holds, and has not used."""

    def give(self) -> Callable[[], None]:
        """Counts one more batch, and returns what to call when it is used."""
        self.given += 1
        self.unused.add(ticket := _Ticket(self))
        return ticket

    def close(self) -> None:
        self.is_open = False


class _Ticket:
    def __init__(self, loan: Loan):
        self._loan = loan

    def __call__(self) -> None:
        if self in self._loan.unused:
            self._loan.unused.discard(self)
            self._loan.used += 1


@dataclasses.dataclass
class _Run:
    loans: list[Loan] = dataclasses.field(default_factory=list)
    reached: int = 0
    """The most steps that any of its states has shown."""
    lost: Uncounted = dataclasses.field(default_factory=Uncounted)

    def uncounted(self, *, repeats_exactly: bool, is_final: bool) -> Uncounted:
        stalled = all(loan.steps.start >= self.reached for loan in self.loans)
        covered: list[range] = []
        total = idle = Uncounted()
        is_whole = False
        for loan in sorted(self.loans, key=lambda loan: -loan.used):
            count = loan.given - len(loan.unused) if stalled and is_final else loan.used
            taken = loan.steps[:count]
            behind = taken[: max(self.reached - taken.start, 0)]
            new = _outside(behind, covered)
            covered.append(behind)
            repeats, ahead = 0 if repeats_exactly else len(behind) - new, count - len(behind)
            if new:
                lost = repeats * (repeats > _PEEKS) + ahead * (ahead > _READ_AHEAD)
                total = total.plus(Uncounted(lost, int(lost > 0)))
            elif lost := repeats + ahead:
                idle = idle.plus(Uncounted(lost, 1))
                is_whole |= lost == len(loan.steps) and ((stalled and is_final) or lost > 1)
        return total.plus(idle) if idle.steps > _PEEKS or is_whole else total


def _outside(steps: range, others: list[range]) -> int:
    """How many of the steps lie in none of the other ranges."""
    count, start = 0, steps.start
    for other in sorted(filter(None, others), key=lambda other: other.start):
        count += max(min(other.start, steps.stop) - start, 0)
        start = max(start, other.stop)
    return count + max(steps.stop - start, 0)


class Ledger:
    """The runs that one `Plan` object has served, by their names. A copy starts empty."""

    def __init__(self) -> None:
        self._runs: dict[str, _Run] = {}
        self._latest: _Run | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Ledger, ()

    def begin(self, run: str) -> None:
        """Notes a new state. One that is made in mid-loop may be an optimizer's reset."""
        if self._latest is None or not any(loan.is_open for loan in self._latest.loans):
            self._runs[run] = _Run()

    def lend(self, run: str, steps: range) -> Loan:
        self._latest = self._runs.setdefault(run, _Run())
        self._latest.reached = max(self._latest.reached, steps.start)
        self._latest.loans.append(loan := Loan(steps))
        return loan

    def note_lost(self, run: str, lost: Uncounted) -> None:
        """Records the steps that a checkpoint knows to have been seen, and then lost."""
        self._runs.setdefault(run, _Run()).lost = lost

    def lost(self, run: str) -> Uncounted:
        return self._runs.get(run, _Run()).lost

    def uncounted(self, run: str, steps: int, *, fixed_secret: bool, is_final: bool) -> Uncounted:
        """The batches that were given out and that a state at `steps` does not count.

        Args:
            fixed_secret: If so, taking a step again gives the same batch and noise.
            is_final: Whether an ε is about to be reported. Then, if the state never moved, even
                batches that were not seen to be used count.
        """
        record = self._runs.get(run)
        if record is None and not steps and is_final:
            record = self._latest  # The state was made anew inside a step, with another secret.
        if record is None:
            return Uncounted()
        record.reached = max(record.reached, steps)
        return record.uncounted(repeats_exactly=fixed_secret, is_final=is_final)
