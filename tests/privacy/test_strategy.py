import numpy as np
import pytest
from scipy import linalg

from jdp._privacy import strategy
from jdp._privacy.accountant import Event, calibrate


def sigma_for(epsilon, **sizes):
    rate, _, rounds = strategy.event(noise_multiplier=1, **sizes)
    return calibrate(sampling_rate=rate, steps=rounds, epsilon=epsilon, delta=1e-5)


@pytest.mark.parametrize(
    ("bands", "error", "sigma"), [(4, 130.67, 1.529), (16, 39.42, 2.785), (64, 16.28, 5.269)]
)
def test_matches_jax_privacy(bands, error, sigma):
    assert strategy.error(strategy.coefficients(1000, bands), 1000) == pytest.approx(error, 1e-3)
    found = sigma_for(2, dataset_size=10_000, batch_size=100, steps=1000, bands=bands)
    assert found == pytest.approx(sigma, 2e-3)


def test_error_against_dense_matrices():
    values, steps = np.array([0.9, 0.5, -0.1]), 40
    matrix = linalg.toeplitz(np.pad(values, (0, steps - 3)), np.zeros(steps))
    sums = np.cumsum(np.linalg.inv(matrix), axis=0)
    assert strategy.error(values, steps) == pytest.approx(np.sum(sums**2) / steps, 1e-12)


@pytest.mark.parametrize(
    ("steps", "bands"), [(1, 1), (50, 1), (2, 2), (3, 8), (100, 100), (10**5, 64), (10**6, 2)]
)
def test_unit_norm_stable_and_locally_best(steps, bands):
    values = strategy.coefficients(steps, bands)
    assert values.shape == (bands,)
    assert not values.flags.writeable
    assert np.linalg.norm(values) == pytest.approx(1, abs=1e-15)
    assert np.all(np.abs(np.roots(values)) < 1)
    least = strategy.error(values, steps)
    for change in 1e-4 * np.random.default_rng(0).normal(size=(3, bands)):
        for other in (values + change, values - change):
            assert strategy.error(other / np.linalg.norm(other), steps) >= least * (1 - 1e-9)


def test_event():
    sizes = {"dataset_size": 1000, "batch_size": 10, "noise_multiplier": 2.0}
    assert strategy.event(**sizes, steps=101, bands=4) == Event(0.04, 2.0, 26)
    assert strategy.event(**sizes, steps=100, bands=100) == Event(1, 2.0, 1)
    assert strategy.event(**sizes, steps=0, bands=1) == Event(0.01, 2.0, 0)
    with pytest.raises(ValueError, match="bands=101"):
        strategy.event(**sizes, steps=100, bands=101)


@pytest.mark.parametrize(
    ("batch_size", "steps", "epsilon", "most"),
    [(10, 300, 2, 14), (10, 300, 8, 5), (80, 50, 8, 64), (10, 300, 0.2, 6), (10, 3, 4, 64)],
)
def test_best_bands_against_trying_every_count(batch_size, steps, epsilon, most):
    sizes = {"dataset_size": 1000, "batch_size": batch_size, "steps": steps}
    costs = {
        bands: sigma_for(epsilon, bands=bands, **sizes) ** 2
        * strategy.error(strategy.coefficients(steps, bands), steps)
        for bands in range(1, min(most, 1000 // batch_size, steps) + 1)
    }
    found = strategy.best_bands(epsilon=epsilon, delta=1e-5, most=most, **sizes)
    assert found == min(costs, key=costs.get)


@pytest.mark.parametrize("bands", [0, 2.5, strategy.MOST_BANDS + 1])
def test_bad_bands_are_named(bands):
    with pytest.raises(ValueError, match="bands"):
        strategy.coefficients(100, bands)
