"""What a run shows while it trains: nothing that is computed from the data without noise."""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any

from jdp._privacy.plan import Plan
from jdp._privacy.report import round_up

_ACCOUNTING_SHARE = 0.02  # Of the run's time, which the bar may spend on computing ε.


def _spent(plan: Plan, step: int) -> float:
    return plan.epsilon if step == plan.steps else min(plan._bound(step).epsilon, plan.epsilon)


class Progress:
    """What the callback of `fit` gets after each step. It stays valid if it is kept."""

    def __init__(self, plan: Plan, step: int, params: Any, on_read: Callable[[int], None]):
        self._plan, self._step, self._params, self._on_read = plan, step, params, on_read

    @property
    def step(self) -> int:
        """The number of steps taken, counting from the start of the plan."""
        return self._step

    @property
    def params(self) -> Any:
        """The parameters after that step."""
        self._on_read(self._step)
        return self._params

    @property
    def epsilon(self) -> float:
        """The ε spent so far. Reading it runs the accountant, which can cost more than a step."""
        return _spent(self._plan, self._step)

    def __repr__(self) -> str:
        return f"Progress(step={self._step})"


class Bar:
    """A progress bar with a bound on the ε spent.

    The accountant is too slow to run at every step, so it runs for a step a little way ahead. The
    figure on show is then never below the truth.
    """

    def __init__(self, plan: Plan, first: int):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress not found")  # It falls back to text.
            from tqdm.auto import tqdm

        self._plan, self._step = plan, first
        self._horizon, self._cost, self._since = first, 0.0, (first, time.perf_counter())
        self._bar = tqdm(total=plan.steps, initial=first, unit="step", dynamic_ncols=True)

    def advance(self) -> None:
        self._step += 1
        if self._step > self._horizon:
            self._look_ahead()
        self._bar.update()

    def _look_ahead(self) -> None:
        now, (step, then) = time.perf_counter(), self._since
        rate = (self._step - step) / max(now - then, 1e-6)
        stride = max(self._plan.steps / 100, rate * self._cost / _ACCOUNTING_SHARE)
        stride = min(stride, self._plan.steps / 20)
        self._show(min(self._step + math.ceil(stride), self._plan.steps))
        self._since = self._step, time.perf_counter()
        self._cost = self._since[1] - now

    def _show(self, step: int) -> None:
        self._horizon = step
        spent, whole = round_up(_spent(self._plan, step)), round_up(self._plan.epsilon)
        self._bar.set_postfix_str(f"ε ≤ {spent} of {whole}", refresh=False)

    def close(self) -> None:
        try:
            if self._horizon != self._step:
                self._show(self._step)
        finally:
            self._bar.close()
