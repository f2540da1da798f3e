"""What a release costs: jdp's own Gaussian events, or any `dp_accounting.DpEvent`."""

import collections
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from jdp import _checks

if TYPE_CHECKING:
    from dp_accounting import DpEvent

MOST_STEPS = 10**8
LARGEST_MULTIPLIER = 1e9
_SMALLEST_RATE = 1e-15


class Gaussian(NamedTuple):
    """`steps` Gaussian releases, each of a Poisson sample of the examples."""

    sampling_rate: float
    noise_multiplier: float
    steps: int

    def as_dp_event(self) -> "DpEvent":
        import dp_accounting as dp

        event = dp.GaussianDpEvent(self.noise_multiplier)
        if self.sampling_rate < 1:
            event = dp.PoissonSampledDpEvent(self.sampling_rate, event)
        return dp.SelfComposedDpEvent(event, self.steps)


Event: TypeAlias = "Gaussian | DpEvent"


def as_dp_event(events: Iterable[Event]) -> "DpEvent":
    """All the events as one that dp-accounting knows."""
    import dp_accounting as dp

    parts = [event.as_dp_event() if isinstance(event, Gaussian) else event for event in events]
    return parts[0] if len(parts) == 1 else dp.ComposedDpEvent(parts)


def _parts(event: Event, count: int = 1) -> Iterator[Event]:
    """Takes an event apart, into Gaussian ones and those that only dp-accounting knows."""
    import dp_accounting as dp

    match event:
        case Gaussian():
            yield event
        case dp.ComposedDpEvent(events=parts):
            yield from (found for part in parts for found in _parts(part, count))
        case dp.SelfComposedDpEvent():
            yield from _parts(event.event, count * event.count)
        case dp.PoissonSampledDpEvent(event=dp.GaussianDpEvent(noise_multiplier=sigma)):
            yield Gaussian(event.sampling_probability, sigma, count)
        case dp.GaussianDpEvent():
            yield Gaussian(1.0, event.noise_multiplier, count)
        case _:
            yield dp.SelfComposedDpEvent(event, count)


def sorted_out(events: Iterable[Event]) -> "tuple[tuple[Gaussian, ...], list[DpEvent]]":
    """The Gaussian events, checked and with the steps of equal ones added up, and the others."""
    counts: collections.Counter[tuple[float, float]] = collections.Counter()
    parts = [part for event in events for part in _parts(event)]
    for rate, sigma, steps in (part for part in parts if isinstance(part, Gaussian)):
        rate = _checks.probability("sampling_rate", rate, allow_one=True)
        sigma = _checks.number("noise_multiplier", sigma, allow_zero=True)
        # Both limits only raise ε, and they keep the arithmetic in range.
        key = max(rate, _SMALLEST_RATE), min(sigma, LARGEST_MULTIPLIER)
        counts[key] += _checks.integer("steps", steps, minimum=0)
    if counts.total() > MOST_STEPS:
        raise ValueError(f"steps must be at most {MOST_STEPS:,}, but it is {counts.total():,}.")
    gaussian = tuple(Gaussian(*key, steps) for key, steps in sorted(counts.items()) if steps)
    return gaussian, [part for part in parts if not isinstance(part, Gaussian)]
