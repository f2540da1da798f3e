"""The plan: one object that binds the sampler, the noise and the accountant."""

import dataclasses
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import optax
from jax.sharding import NamedSharding

from jdp import _checks, _slips
from jdp._factored.batch import Batch
from jdp._privacy import (
    accountant,
    branches,
    clipping,
    loading,
    notes,
    sampling,
    sources,
    stamps,
    strategy,
    streams,
    transform,
)
from jdp._privacy.adam import CorrectedAdamState
from jdp._privacy.ledger import Ledger, Uncounted
from jdp._privacy.report import Report, round_up
from jdp._privacy.state import (
    RULE_BITS,
    RULES,
    Note,
    PrivatizeState,
    fingerprint_words,
    on_host,
    parts,
)

_CLIPPING = {
    float: "clipping to norm {:.4g}",
    clipping.PerLayer: "per-layer clipping to a total norm of {:.4g}",
    clipping.Automatic: "automatic clipping to norm {:.4g}",
    clipping.Adaptive: "adaptive clipping, now to norm {:.4g}, with its count paid from ε",
}

_UNCOUNTED = (
    "The plan gave out {steps} batches that this state does not count, so if they were trained on, "
    "ε is too low. Keep the state that each step returns, call plan.batches once for all epochs, "
    "and put whatever resets the optimizer, such as optax.lookahead, after privatize. Batches that "
    "were only read far ahead cost nothing."
)
_REORDERED = (
    "The records, or their order, have changed since this run's last call of plan.batches. With "
    "bands > 1 a record's turn goes by its position, so ε does not hold if records move. Pass the "
    "same data each time: the plan samples it at random, so it needs no shuffling."
)
_LOST = (
    "A callback read parameters from up to {steps} steps that were then lost in a crash and taken "
    "again with new noise. ε does not cover what it saw of them: discard what it made from them, "
    "or count them too."
)


def _one_of(**pair: Any) -> None:
    count = sum(value is not None for value in pair.values())
    if count != 1:
        given = " and ".join(f"{name}={value!r}" for name, value in pair.items())
        fix = " With dataclasses.replace, pass None for the one to work out anew." if count else ""
        raise ValueError(f"Give exactly one of {' and '.join(pair)}, but got {given}.{fix}")


class _Ledgered:
    """Gives an immutable object a ledger, which is no part of its value, copies or pickles."""

    __slots__ = ("_kept",)
    _kept: Ledger

    @property
    def _ledger(self) -> Ledger:
        if not hasattr(self, "_kept"):
            object.__setattr__(self, "_kept", Ledger())
        return self._kept

    def __getstate__(self) -> dict[str, object]:
        return vars(self)


@dataclasses.dataclass(frozen=True, init=False)
class Plan(_Ledgered):
    """A privacy budget, and the sampler and noise that keep to it.

    Args:
        dataset_size: The number of examples, or of users. It is treated as public.
        batch_size: The expected number in a batch.
        delta: δ. Choose it well below `1 / dataset_size`.
        epochs: The expected number of passes, rounded up to whole steps. Give this or `steps`.
        steps: The number of updates.
        epsilon: The ε to calibrate the noise to. Give this or `noise_multiplier`.
        noise_multiplier: σ. Zero is for debugging, and gives ε = ∞.
        bands: Above one, noise is correlated between steps by a banded Toeplitz strategy, and
            the state holds `bands - 1` float32 copies of the parameters. "auto" picks the count
            with the least expected error.
        max_bands: The most that "auto" may pick, which caps that memory.
        unit: "example", or "user" for data grouped by `jdp.by_user`.
        exact_size: False if `dataset_size` is a rounded or noisy figure, so that the true number
            stays unpublished. Each record is sampled at the rate `batch_size / dataset_size`.

    Attributes:
        epsilon: The ε of the whole plan: at most the target and, below the thousands, within 1%.

    Guarantee:
        The updates of one run are together (ε, δ)-differentially private for adding or removing
        one unit, provided that the loss closes over no private data and the optimizer state
        stays secret.
    """

    dataset_size: int
    batch_size: int
    steps: int
    noise_multiplier: float
    epsilon: float = dataclasses.field(compare=False)
    delta: float
    bands: int
    unit: str
    exact_size: bool = True

    def __init__(
        self,
        *,
        dataset_size: int,
        batch_size: int,
        delta: float,
        epochs: float | None = None,
        steps: int | None = None,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        bands: int | Literal["auto"] = 1,
        max_bands: int = 32,
        unit: Literal["example", "user"] = "example",
        exact_size: bool = True,
    ):
        size = _checks.integer("dataset_size", dataset_size)
        batch = _checks.integer("batch_size", batch_size)
        delta = _checks.probability("delta", delta)
        max_bands = _checks.integer("max_bands", max_bands)
        if batch > size:
            raise ValueError(f"batch_size must be at most dataset_size ({size}), not {batch}.")
        if unit not in ("example", "user"):
            raise ValueError(f"unit must be 'example' or 'user', but it is {unit!r}.")
        if not isinstance(exact_size, bool):
            raise TypeError(f"exact_size must be True or False, but it is {exact_size!r}.")
        _one_of(epochs=epochs, steps=steps)
        _one_of(epsilon=epsilon, noise_multiplier=noise_multiplier)
        if epochs is not None:
            steps = math.ceil(Fraction(str(_checks.number("epochs", epochs))) * size / batch)
        steps = _checks.integer("steps", steps)
        if epsilon is not None:
            epsilon = _checks.number("epsilon", epsilon)
            accountant.check_needs_noise(batch / size, steps, delta)

        shape = {"dataset_size": size, "batch_size": batch, "steps": steps}
        if isinstance(bands, str):
            if bands != "auto":
                raise ValueError(f"bands must be an integer or 'auto', but it is {bands!r}.")
            if epsilon is None:
                raise ValueError("bands='auto' compares errors at one ε, so it needs epsilon.")
            bands = strategy.best_bands(**shape, epsilon=epsilon, delta=delta, most=max_bands)
        bands = _checks.integer("bands", bands)
        if epsilon is not None:
            rate, _, rounds = strategy.event(**shape, noise_multiplier=1.0, bands=bands)
            noise_multiplier = accountant.calibrate(
                sampling_rate=rate, steps=rounds, epsilon=epsilon, delta=delta
            )
        multiplier = _checks.number("noise_multiplier", noise_multiplier, allow_zero=True)
        vars(self).update(shape, noise_multiplier=multiplier, delta=delta, bands=bands, unit=unit)
        vars(self).update(epsilon=self._bound(steps).epsilon)
        if not exact_size:
            vars(self).update(exact_size=False)
        _slips.flag(*self._warnings())

    def _event(self, steps: int) -> accountant.Event:
        return strategy.event(
            dataset_size=self.dataset_size,
            batch_size=self.batch_size,
            noise_multiplier=self.noise_multiplier,
            steps=steps,
            bands=self.bands,
        )

    def _bound(self, steps: int) -> accountant.Bound:
        return accountant.bound([self._event(steps)], self.delta)

    def _warnings(self) -> tuple[str, ...]:
        if self.delta < 1 / self.dataset_size:
            return ()
        return (
            f"delta={self.delta:g} is at least 1/dataset_size, so publishing a random "
            f"{self.unit} outright would meet it. Choose δ well below {1 / self.dataset_size:.2g}.",
        )

    @property
    def _fingerprint(self) -> str:
        """Stored states hold a hash of this text, so it must never change."""
        return (
            f"dataset_size={self.dataset_size}, batch_size={self.batch_size}, steps={self.steps}, "
            f"noise_multiplier={self.noise_multiplier!r}, bands={self.bands}, unit={self.unit}"
        ) + ("" if self.exact_size else ", exact_size=False")

    def _read(self, state: Any) -> PrivatizeState:
        """The state of a run under this plan in which nothing was refused."""
        found = on_host(state)
        if (found.plan != fingerprint_words(self._fingerprint)).any():
            maker = "another plan's privatize" if found.plan.any() else "jdp.privatize"
            raise ValueError(
                f"This state was made by {maker}, so this plan ({self._fingerprint}) cannot vouch "
                "for it. Build the optimizer with plan.privatize(clip) from the same plan. To make "
                "a stored run's plan again exactly, give the noise_multiplier in its report."
            )
        if found.refused:
            raise RuntimeError(
                f"The plan refused {found.refused} batches, and released nothing for them. They "
                "were replayed, out of order, cut, joined, from another run, or past the last "
                "step, or the state was reset, as by optax.lookahead(reset_state=True). Use each "
                "batch of plan.batches(data, state) once, whole and in order. The "
                f"{found.steps} steps that this state counts spent "
                f"ε = {round_up(self._bound(int(found.steps)).epsilon)}."
            )
        return found

    def privatize(
        self, clip: Any, *, secret: int | bytes | None = None, axis_name: Any = None
    ) -> optax.GradientTransformation:
        """`jdp.privatize` with this plan's noise and divisor, for this plan's batches only.

        A batch from elsewhere raises when the step is traced. One that is replayed, out of order
        or past the last step gives an update of zeros, after which `spent` and `report` raise.
        """
        coefficients = strategy.coefficients(self.steps, self.bands)
        terms = transform.Terms(self._fingerprint, self.steps, coefficients, self._ledger)
        return transform.transformation(
            clip, self.noise_multiplier, self.batch_size, secret, axis_name, terms
        )

    def batches(
        self,
        data: Any,
        state: Any,
        *,
        sharding: NamedSharding | None = None,
        multiple_of: int | None = None,
    ) -> loading.Batches:
        """An iterator over the Poisson batches of the steps that remain, for all epochs.

        Args:
            data: A pytree of arrays, or any object with `__len__` and `__getitem__`.
            state: The whole optimizer state, which holds the secret and the step.
            sharding: Splits each batch over devices. Each process reads only its own rows. By
                default batches are NumPy arrays.
            multiple_of: Pads the number of rows to a multiple of this. The default divides
                evenly over all devices.
        """
        source = sources.as_source(data, self.dataset_size)
        load = self._loader(source, state, sharding, multiple_of)
        found = on_host(state)
        if (uncounted := self._ledger.uncounted(found, is_final=False)).steps:
            _slips.flag(_UNCOUNTED.format(steps=uncounted.steps))
        if self.bands > 1:
            run, glimpse = self._ledger[found.key], source.records.glimpse()
            if found.steps and run.glimpse not in (None, glimpse):
                _slips.flag(_REORDERED)
            run.glimpse = glimpse
        remaining = range(int(found.steps), self.steps)
        return loading.Batches(load, self._ledger.lend(found.key, remaining))

    def _loader(
        self,
        source: sources.Source,
        state: Any,
        sharding: NamedSharding | None,
        multiple_of: int | None,
    ) -> Callable[[int], Batch]:
        """Checks the data and the state, and returns a function from a step to its batch."""
        found = on_host(state)
        if multiple_of is not None:
            multiple_of = _checks.integer("multiple_of", multiple_of)
        multiple = loading.row_multiple(sharding, multiple_of)
        key, first, run = found.key, int(found.steps), streams.derive(found.key, streams.Stream.RUN)
        words = [*fingerprint_words(self._fingerprint), run[0], first, len(source) % 2**32]
        loading.check_agreement(f"{self._fingerprint} at step {first}", np.array(words, np.uint32))
        self._read(state)
        self._check_data(source)
        if first >= self.steps:
            raise RuntimeError(
                f"This state has taken all {self.steps} steps of the plan, so its budget is spent. "
                "One call of plan.batches covers every epoch: do not call it again for each."
            )
        loading.check_source(source)
        nonce = np.zeros(2, np.uint32) if found.fixed_secret else streams.agreed(2)
        rate = self._event(1).sampling_rate

        def load(step: int) -> Batch:
            ids = sampling.sample(key, step, nonce, len(source), rate, self.bands)
            rows = sampling.padded_size(len(ids), *self._sizes(source), multiple)
            origin = stamps.mark(key, step, nonce, ids, rows, self._fingerprint)
            return loading.load(source, ids, origin, sharding)

        return load

    def _sizes(self, source: sources.Source) -> tuple[int, float]:
        """The number of records, and the number expected in a batch."""
        return len(source), self.batch_size * len(source) / self.dataset_size

    def _check_data(self, source: sources.Source) -> None:
        if source.unit != self.unit:
            raise ValueError(
                "A plan with unit='user' goes with data from jdp.by_user, and only with that. This "
                f"plan has unit={self.unit!r}, and data is {'not ' * (self.unit == 'user')}grouped."
            )
        is_near = not self.exact_size and 0.5 <= len(source) / self.dataset_size <= 2
        if len(source) != self.dataset_size and not is_near:
            raise ValueError(
                f"data has {len(source)} {self.unit}s, but the plan has dataset_size="
                f"{self.dataset_size}. Make a plan for this data. With exact_size=False, "
                "dataset_size may be a rounded or noisy figure within a factor of two."
            )

    def spent(self, state: Any) -> float:
        """The ε that the run with this optimizer state has spent so far.

        It gives a `PrivacyWarning` if the plan gave out batches that the state does not count, or
        if examples have added nothing because their gradients were not finite.
        """
        found = self._read(state)
        if self._ledger.uncounted(found, is_final=True).steps:
            return self.report(state).epsilon
        _slips.flag(*notes.for_operator(int(found.rule)).values())
        return min(self._bound(int(found.steps)).epsilon, self.epsilon)

    def noise_std(self, clip: Any, params: Any = None) -> float:
        """The standard deviation of the noise in each entry of an update, for `corrected_adam`.

        `PerLayer` needs `params`, to count the layers.
        """
        rule = clipping.as_rule(clip)
        if isinstance(rule, clipping.Adaptive) or self.bands > 1:
            raise ValueError(
                "With adaptive clipping or bands > 1 the noise has no one standard deviation, so "
                "corrected_adam's analysis does not apply. Use optax.adam."
            )
        if isinstance(rule, clipping.PerLayer) and params is None:
            raise ValueError("noise_std needs params to find the total bound of PerLayer.")
        bound = clipping.total_bound(clipping.groups_of(rule, 0 if params is None else params))
        return self.noise_multiplier and self.noise_multiplier * bound / self.batch_size

    def report(self, state: Any = None) -> Report:
        """The guarantee of the run with this optimizer state, or without one, of the whole plan.

        It warns as `spent` does.
        """
        if state is None:
            return self._report(self.steps, [])
        report = self._run_report(state)
        _slips.flag(*report.warnings[len(self._warnings()) :])
        _slips.flag(*notes.for_operator(int(on_host(state).rule)).values())
        return report

    def _run_report(self, state: Any) -> Report:
        found = self._read(state)
        bound = float(found.bound)
        clips = _CLIPPING[RULES[int(found.rule) & RULE_BITS]].format(bound)
        mechanisms = [clips if math.isfinite(bound) else "no clipping"]
        if found.views > 1:
            mechanisms.append(f"augmentation multiplicity {found.views}")
        if parts(state, CorrectedAdamState):
            mechanisms.append("Adam corrected for the noise")
        given, run = self._ledger.uncounted(found, is_final=True), self._ledger[found.key]
        if not found.fixed_secret and (later := run.reached - int(found.steps)):
            given = given.plus(Uncounted(later, 1))  # Picking an early state can depend on them.
        lost = run.lost
        report = dataclasses.replace(
            self._report(int(found.steps), mechanisms),
            run=streams.run_name(found.key),
            branch=run.lender(int(found.steps)),
            fixed_secret=bool(found.fixed_secret),
            uncounted_steps=given.steps + lost.steps,
            forks=given.forks + lost.forks,
        )
        slips = [notes.SIDE_INPUT] if int(found.rule) & Note.SIDE_INPUT else []
        if report.uncounted_steps:
            whole = accountant.bound(list(branches.events([report])), self.delta).epsilon
            cost = f" With them, ε is at most {round_up(whole)}, as jdp.accounting.compose gives."
            causes = ((_UNCOUNTED, given.steps), (_LOST, lost.steps))
            slips += [text.format(steps=steps) + cost for text, steps in causes if steps]
        return dataclasses.replace(report, warnings=(*report.warnings, *slips))

    def _report(self, steps: int, mechanisms: list[str]) -> Report:
        sampler = f"Poisson at rate {self._event(1).sampling_rate:.4g}"
        if self.unit == "user":
            mechanisms.append("each user's records averaged before clipping")
        if self.bands > 1:
            sampler += f" from {self.bands} random groups in turn"
            mechanisms.append(f"noise correlated by a Toeplitz strategy with {self.bands} bands")
        bound = self._bound(steps)
        return Report(
            epsilon=min(bound.epsilon, self.epsilon),
            delta=self.delta,
            unit=self.unit,
            adjacency=f"add or remove one {self.unit}",
            sampler=sampler,
            accountant=bound.accountant,
            steps=steps,
            planned_steps=self.steps,
            dataset_size=self.dataset_size,
            batch_size=self.batch_size,
            noise_multiplier=self.noise_multiplier,
            bands=self.bands,
            advantage=accountant.advantage([self._event(steps)]),
            fixed_secret=None,
            mechanisms=tuple(mechanisms),
            warnings=self._warnings(),
            exact_size=self.exact_size,
        )
