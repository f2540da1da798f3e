"""Takes the steps of a run, and saves it on the way and when it is stopped."""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax

from jdp._factored.batch import Batch
from jdp._privacy.plan import Plan
from jdp._training import interrupts
from jdp._training.progress import Bar, Progress
from jdp._training.step import Step

if TYPE_CHECKING:
    from jdp._training.checkpoints import Checkpoints

# The host prepares the next batch while these steps run. More would only hold more memory.
_IN_FLIGHT = 2


@dataclasses.dataclass(repr=False)
class Loop:
    """A run in progress: the parameters and the state after `count` steps."""

    plan: Plan
    params: Any
    state: Any
    count: int
    checkpoints: "Checkpoints | None"
    save_every: int

    def run(
        self,
        step: Step,
        batches: Iterable[Batch],
        callback: Callable[[Progress], Any] | None,
        bar: Bar | None,
    ) -> None:
        pending: collections.deque[jax.Array] = collections.deque()
        try:
            for batch in batches:
                pending.append(self._advance(step, batch))
                if len(pending) > _IN_FLIGHT:
                    pending.popleft().block_until_ready()
                if self.count % self.save_every == 0 or self.count == self.plan.steps:
                    self._save()
                if bar is not None:
                    bar.advance()
                if callback is not None:
                    callback(Progress(self.plan, self.count, self.params, self._note_seen))
            jax.block_until_ready(self.params)
        except BaseException as error:
            self._save_after(error)
            raise

    def _advance(self, step: Step, batch: Batch) -> jax.Array:
        update = step.compiled(self.params, self.state, batch)
        with interrupts.deferred():  # The call uses up the old state.
            self.params, self.state, done = update(self.params, self.state, batch)
            self.count += 1
        return done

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
