"""DP-SGD: Poisson batches, and noise that is new at each step (Abadi et al., arXiv:1607.00133)."""

from jdp._privacy.accounting.events import Event, Gaussian
from jdp._privacy.mechanisms.mechanism import Mechanism, Settings
from jdp._privacy.mechanisms.poisson import Poisson


class Independent(Mechanism):
    sampler: Poisson

    def __init__(self, settings: Settings):
        super().__init__(settings)
        self.sampler = Poisson(self.generator, settings.batch_size / settings.dataset_size)

    @staticmethod
    def serves(settings: Settings) -> bool:
        return settings.noise == "independent" and settings.bands == 1

    def events(self, steps: int) -> list[Event]:
        return [Gaussian(self.sampler.rate, self.settings.noise_multiplier, steps)]

    def forks(self, branches: int) -> list[Event]:
        return []  # After a fork, each branch draws its own batches and noise.
