"""Takes the steps of a run, and saves it on the way and when it is stopped."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from jdp import _slips
from jdp._factored.batch import Batch
from jdp._privacy import notes
from jdp._privacy.plan import Plan
from jdp._privacy.state import Note
from jdp._training import interrupts, processes
from jdp._training.progress import Bar, Progress
from jdp._training.step import Step

if TYPE_CHECKING:
    from jdp._training.checkpoints import Checkpoints

# The host prepares the next batch while these steps run. More would only hold more memory.
_IN_FLIGHT = 2

# A gradient may be zero for a while, as under a margin that the first parameters already meet.
_PATIENCE = 3


@dataclasses.dataclass(repr=False)
class Loop:
    """A run in progress: the parameters and the state after `count` steps."""

    plan: Plan
    params: Any
    state: Any
    count: int
    checkpoints: "Checkpoints | None"
    save_every: int
    told: set[Note] = dataclasses.field(default_factory=set)

    def run(
        self,
        step: Step,
        load: Callable[[int], Batch],
        callback: Callable[[Progress], Any] | None,
        bar: Bar | None,
    ) -> None:
        pending: collections.deque[jax.Array] = collections.deque()
        with contextlib.ExitStack() as stack:
            is_preempted = self.checkpoints and stack.enter_context(interrupts.termination())
            try:
                while self.count < self.plan.steps:
                    pending.append(self._advance(step, load(self.count)))
                    if len(pending) > _IN_FLIGHT:
                        self._tell(pending.popleft(), self.count > _PATIENCE + _IN_FLIGHT)
                    if self.count % self.save_every == 0 or self.count == self.plan.steps:
                        self._save()
                    if bar is not None:
                        bar.advance()
                    if callback is not None:
                        callback(Progress(self.plan, self.count, self.params, self._note_seen))
                    if is_preempted and is_preempted():
                        self._save()
                        if jax.process_count() > 1:
                            raise interrupts.Terminated
                jax.block_until_ready(self.params)
                self._tell(pending.pop(), True)
            except BaseException as error:
                self._save_after(error)
                raise

    def _advance(self, step: Step, batch: Batch) -> jax.Array:
        update = step.compiled(self.params, self.state, batch)
        with interrupts.deferred():  # The call uses up the old state.
            self.params, self.state, noted = update(self.params, self.state, batch)
            self.count += 1
        return noted

    def _tell(self, noted: jax.Array, is_overdue: bool) -> None:
        """Waits for a step, and gives the operator each of its warnings once."""
        for note, warning in notes.for_operator(~int(processes.local_value(noted))).items():
            if note not in self.told and (is_overdue or note != Note.STILL):
                self.told.add(note)
                _slips.flag(warning)

    def _note_seen(self, count: int) -> None:
        if self.checkpoints is not None:
            self.checkpoints.note_seen(count)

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
