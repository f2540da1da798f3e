"""Takes the steps of a run, and saves it on the way and when it is stopped."""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax

from jdp import _processes, _slips
from jdp._factored.batch import Batch
from jdp._privacy import notes
from jdp._privacy.account import Account
from jdp._privacy.state import Note, noted, on_host
from jdp._training import interrupts
from jdp._training.progress import Progress, Reader, Watcher
from jdp._training.step import News, Step
from jdp._types import OptState, Params

if TYPE_CHECKING:
    from jdp._training.checkpoints import Checkpoints

# The host prepares the next batch while these steps run. More would only hold more memory.
_IN_FLIGHT = 2

# A gradient may be zero for a while, as under a margin that the first parameters already meet.
_PATIENCE = 3


def _note_seen(checkpoints: "Checkpoints | None", count: int) -> None:
    if checkpoints is not None:
        checkpoints.note_seen(count)


@dataclasses.dataclass(repr=False)
class Loop:
    """A run in progress: the parameters and the state after `count` steps."""

    account: Account
    params: Params
    state: OptState
    count: int
    checkpoints: "Checkpoints | None"
    save_every: int
    may_stop: bool
    """Whether some process has a callback."""
    told: set[Note] = dataclasses.field(default_factory=set)
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)
    is_admitted: bool = False

    def run(self, step: Step, load: Callable[[int], Batch], watch: Watcher | None) -> None:
        pending: collections.deque[News] = collections.deque()
        last = self.account.mechanism.settings.steps
        # A budget has paid for this run, and would take a fresh start for another.
        first_save = 1 if self.account.sponsor else None
        with contextlib.ExitStack() as stack:
            is_preempted = self.checkpoints and stack.enter_context(interrupts.termination())
            try:
                while self.count < last:
                    # Agreeing waits for the devices, so the batch is read while they still work.
                    batch = None if self.stop.is_set() else load(self.count)
                    if (self.may_stop and _processes.anywhere(batch is None)) or batch is None:
                        self._save()
                        self.state = noted(self.state, Note.STOPPED)
                        break
                    pending.append(self._advance(step, batch))
                    if len(pending) > _IN_FLIGHT:
                        self._tell(pending.popleft(), self.count > _PATIENCE + _IN_FLIGHT)
                    if self.count % self.save_every == 0 or self.count in (last, first_save):
                        self._save()
                    if watch is not None:
                        watch(self._progress(pending[-1]))
                    if is_preempted and is_preempted():
                        self._save()
                        if jax.process_count() > 1:
                            raise interrupts.Terminated(interrupts.STATUS)
                jax.block_until_ready(self.params)
                self._tell(pending.pop(), True)
            except BaseException as error:
                self._save_after(error)
                raise

    def _advance(self, step: Step, batch: Batch) -> News:
        update = step.compiled(self.params, self.state, batch)
        if self.account.sponsor and not self.is_admitted:  # A loss that fails has cost nothing.
            self.account.sponsor.admit(on_host(self.state))
            self.is_admitted = True
        with interrupts.deferred():  # The call uses up the old state.
            self.params, self.state, news = update(self.params, self.state, batch)
            self.count += 1
        return news

    def _progress(self, news: News) -> Progress:
        seen = functools.partial(_note_seen, self.checkpoints, self.count)
        return Progress(
            self.count, self.params, Reader(news.metrics, seen), self.account, self.stop
        )

    def _tell(self, news: News, is_overdue: bool) -> None:
        """Waits for a step, and gives the operator each of its warnings once."""
        for note, warning in notes.for_operator(~int(_processes.local_value(news.unnoted))).items():
            if note not in self.told and (is_overdue or note != Note.STILL):
                self.told.add(note)
                _slips.flag(warning)

    def _save(self) -> None:
        if self.checkpoints is not None:
            with interrupts.deferred():
                self.checkpoints.save(self.count, self.params, self.state)

    def _save_after(self, error: BaseException) -> None:
        if self.checkpoints is None:
            return
        # A save needs every process, and the others may not have stopped at this step.
        if jax.process_count() == 1:
            try:
                self._save()
            except Exception as failure:
                error.add_note(f"Step {self.count} could not be saved: {failure}")
        if self.checkpoints.step:
            error.add_note(f"Call fit again to resume from step {self.checkpoints.step}.")
