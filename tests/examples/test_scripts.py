"""Each training example runs as a user would run it, and learns."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jdp

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def run(name, *args):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", "--secret=0", *args]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")


def figures(result, pattern):
    assert result.returncode == 0, result.stderr
    return [float(text) for text in re.search(pattern, result.stdout, re.DOTALL).groups()]


def test_digits():
    result = run("digits")
    accuracy, epsilon = figures(result, r"accuracy: ([\d.]+)%.*ε = ([\d.]+) at δ = 1e-05")
    first, *_, last = map(float, re.findall(r"\d–\d+ +(-?[\d.]+)", result.stdout))
    assert first > 1.5 and last < 0.5
    assert accuracy >= 90
    assert epsilon <= 3


def test_fashion_mnist(tmp_path):
    """The files hold noise with a bright row whose place is the label."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 4000), ("t10k", 200)):
        labels = rng.integers(10, size=count, dtype=np.uint8)
        images = rng.integers(50, size=(count, 28, 28), dtype=np.uint8)
        images[np.arange(count), 2 * labels + 4] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    result = run("fashion_mnist", tmp_path, "--steps=20", "--batch-size=256")
    accuracy, epsilon = figures(result, r"accuracy: ([\d.]+)%.*ε = ([\d.]+)")
    assert accuracy >= 80
    plan = jdp.Plan(dataset_size=4000, batch_size=256, steps=20, noise_multiplier=2.15, delta=1e-5)
    assert epsilon == pytest.approx(plan.epsilon, rel=0.01)


def test_fashion_mnist_says_how_to_get_the_data(tmp_path):
    result = run("fashion_mnist", tmp_path)
    assert result.returncode == 1
    assert "dataset-fashion-mnist" in result.stderr and "Traceback" not in result.stderr


def test_recommender():
    error, constant = figures(run("recommender", "--epochs=10"), r"RMSE: ([\d.]+).*?([\d.]+) for")
    assert error < 0.6 * constant


def test_pca():
    (kept,) = figures(run("pca", "--steps=60"), r"kept: ([\d.]+)%")
    assert 98 <= kept <= 100
