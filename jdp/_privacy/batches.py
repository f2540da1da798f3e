"""A plan's batches: drawn by its sampler, stamped, read from the data, and counted."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator

from jax.sharding import NamedSharding

from jdp import _processes, _slips
from jdp._data import loading
from jdp._data.sources import Source
from jdp._factored.batch import Batch
from jdp._privacy import stamps
from jdp._privacy.account import TRIAL, UNCOUNTED, Account
from jdp._privacy.mechanisms.settings import Settings
from jdp._privacy.randomness import keys
from jdp._privacy.randomness.generator import NO_NONCE
from jdp._privacy.state import on_host
from jdp._types import OptState

_REORDERED = (
    "The records, or their order, have changed since this run's last call of plan.batches. With "
    "correlated noise a record's turn goes by its position, so ε does not hold if records move. "
    "Pass the same data each time: the plan samples it at random, so it needs no shuffling."
)


Load = Callable[[int], Batch]


def check_data(settings: Settings, source: Source) -> None:
    settings.check_data("plan", source.unit, "data", len(source), "Make a plan for this data.")


def loader(
    account: Account, source: Source, state: OptState, sharding: NamedSharding | None, multiple: int
) -> Load:
    """Checks the data and the state, and returns a function from a step to its batch."""
    mechanism, found = account.mechanism, on_host(state)
    plan, length = mechanism.fingerprint, len(source)
    _processes.check_same(plan=plan, secret=found.key, step=found.steps, length_of_data=length)
    account.read(state)
    if TRIAL.get() not in (None, account.sponsor):
        raise ValueError(
            "A trial must train under the plan that it is given, since the search pays for no "
            "other. Its steps and batch size cannot be varied, but a callback may stop it early."
        )
    check_data(mechanism.settings, source)
    if found.steps >= mechanism.settings.steps:
        raise RuntimeError(
            f"This state has taken all {found.steps} steps of the plan, so its budget is spent. "
            "One call of plan.batches covers every epoch: do not call it again for each."
        )
    loading.check_source(source)
    sampler, nonce = mechanism.sampler, NO_NONCE if found.fixed_secret else keys.agreed(2)
    sample = sampler.of_run(found.key, nonce, len(source))

    def load(step: int) -> Batch:
        ids = sample(step)
        rows = sampler.rows(len(ids), len(source), multiple)
        origin = stamps.mark(mechanism, found.key, step, nonce, ids, rows)
        return loading.load(source, ids, origin, sharding)

    return load


class Batches(Iterator[Batch]):
    """The batches of the steps that remain, entered in the ledger. Its length is their number."""

    def __init__(self, account: Account, source: Source, state: OptState, load: Load):
        found, ledger = on_host(state), account.ledger
        if uncounted := ledger.uncounted(found, is_final=False).steps:
            _slips.flag(UNCOUNTED.format(steps=uncounted))
        if account.mechanism.noise:
            run, glimpse = ledger[found.key], source.records.glimpse()
            if found.steps and run.glimpse not in (None, glimpse):
                _slips.flag(_REORDERED)
            run.glimpse = glimpse
        self._load, self._sponsor, self._first = load, account.sponsor, found
        self._follows_a_peek = ledger[found.key].was_only_peeked_at()
        self._loan = ledger.lend(found.key, range(found.steps, account.mechanism.settings.steps))
        weakref.finalize(self, self._loan.close)

    def __len__(self) -> int:
        return len(self._loan.steps) - self._loan.given

    def __next__(self) -> Batch:
        if not len(self):
            self._loan.close()
            raise StopIteration
        # A new state's first batch may be only a peek, to compile with or to explain.
        if self._sponsor and (self._first.steps or self._loan.given or len(self) == 1):
            self._sponsor.admit(self._first, follows_a_peek=self._follows_a_peek)
            self._sponsor = None
        batch = self._load(self._loan.steps[self._loan.given])
        assert batch._origin is not None
        return batch.replace(_origin=dataclasses.replace(batch._origin, on_use=self._loan.give()))
