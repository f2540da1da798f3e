"""What a sampler, a noise and a mechanism must supply. A new one is a subclass, in its own file."""

import abc
from typing import ClassVar, NamedTuple

import numpy as np

from jdp._privacy.accounting import accountant
from jdp._privacy.accounting.events import Event
from jdp._privacy.randomness.threefry import Threefry
from jdp._types import Array, Words


class Settings(NamedTuple):
    """All that a mechanism depends on. `Plan` and `Report` have fields of the same names."""

    dataset_size: int
    batch_size: int
    steps: int
    noise_multiplier: float = 1.0
    bands: int = 1
    unit: str = "example"
    exact_size: bool = True
    noise: str = "independent"

    @classmethod
    def of(cls, owner: object) -> "Settings":
        return cls(*(getattr(owner, name) for name in cls._fields))

    @property
    def options(self) -> dict[str, object]:
        """What is stored of them: the first six, and any later one that is not at its default."""
        pairs = enumerate(self._asdict().items())
        return {k: v for i, (k, v) in pairs if i < 6 or v != self._field_defaults[k]}

    def check_data(self, owner: str, unit: str, name: str, length: int, fix: str) -> None:
        """Refuses data of another unit or length than its `owner`, a plan or a budget, is for."""
        if unit != self.unit:
            raise ValueError(
                f"A {owner} with unit='user' goes with data from jdp.by_user, and only with that. "
                f"This {owner} has unit={self.unit!r}, and data is "
                f"{'not ' * (unit != 'user')}grouped."
            )
        is_near = not self.exact_size and 0.5 <= length / self.dataset_size <= 2
        if length != self.dataset_size and not is_near:
            raise ValueError(
                f"{name} has {length} {unit}s, but the {owner} has dataset_size="
                f"{self.dataset_size}. {fix} With exact_size=False, dataset_size may be a rounded "
                "or noisy figure within a factor of two."
            )


class Sampler(abc.ABC):
    """Picks each step's records."""

    adjacency = "add or remove"

    @abc.abstractmethod
    def sample(self, key: Words, step: int, nonce: Words, records: int) -> np.ndarray:
        """The sorted, distinct positions of one step's records, among this many."""

    @abc.abstractmethod
    def rows(self, count: int, records: int, multiple: int) -> int:
        """The rows, of few possible numbers, that a batch of `count` records is padded to."""

    @abc.abstractmethod
    def __str__(self) -> str:
        """Its description, for the report."""


class Noise(abc.ABC):
    """Turns white noise into noise that is correlated between steps."""

    copies: int
    """How many arrays of each parameter's shape it keeps in the state."""

    @abc.abstractmethod
    def strategy(self) -> np.ndarray:
        """Numbers that the state keeps for it, so that they cannot change during a run."""

    @abc.abstractmethod
    def shape(self, white: Array, past: Array, strategy: Array, step: Array) -> tuple[Array, Array]:
        """One leaf's noise, and its next history, [copies, ...]."""


class Mechanism(abc.ABC):
    """A sampler and a noise, with what they cost together. A subclass's `__init__` sets them."""

    kinds: ClassVar[list[type["Mechanism"]]] = []
    sampler: Sampler
    noise: Noise | None = None
    """None if white noise is added as it is."""
    description: tuple[str, ...] = ()
    """What the report says of it, besides its sampler."""

    def __init__(self, settings: Settings):
        self.settings, self.generator = settings, Threefry()
        # Stored states hold a hash of this text, so it must never change.
        self.fingerprint = ", ".join(f"{name}={value}" for name, value in settings.options.items())

    def __init_subclass__(cls) -> None:
        cls.kinds.append(cls)

    @staticmethod
    @abc.abstractmethod
    def serves(settings: Settings) -> bool:
        """Whether its analysis covers these settings."""

    @abc.abstractmethod
    def events(self, steps: int) -> list[Event]:
        """What the first steps of a run cost, if one unit moves each step's sum by at most 1."""

    def forks(self, branches: int) -> list[Event]:
        """What this many branches of one run cost, beyond what each would as a separate run."""
        raise ValueError(f"There is no analysis for branches of a run with {self.settings}.")


def pick(settings: Settings) -> Mechanism:
    for kind in Mechanism.kinds:
        if kind.serves(settings):
            return kind(settings)
    raise ValueError(f"No mechanism has an analysis for {settings}. Leave out noise or bands.")


def calibrated(settings: Settings, epsilon: float, delta: float) -> Settings:
    """The settings, with the noise multiplier that meets a target."""

    def events_at(sigma: float) -> list[Event]:
        return pick(settings._replace(noise_multiplier=sigma)).events(settings.steps)

    return settings._replace(noise_multiplier=accountant.calibrate(events_at, epsilon, delta))
