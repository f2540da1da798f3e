"""Times a step of `jdp.keras.fit` over one of Keras's own `fit`, on twins of `mlp` and `cnn`."""

import argparse
import os
import time

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from keras import layers
from timing import print_table

import jdp
import jdp.keras

STEPS = 60


def mlp() -> tuple[keras.Model, int]:
    hidden = [layers.Dense(1024, "relu") for _ in range(3)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)]), 512


def cnn() -> tuple[keras.Model, int]:
    body = [layers.ZeroPadding2D(2), layers.Conv2D(16, 8, 2, activation="tanh")]
    body += [layers.MaxPooling2D(2, 1), layers.Conv2D(32, 4, 2, activation="tanh")]
    body += [layers.MaxPooling2D(2, 1), layers.Flatten(), layers.Dense(32, "tanh")]
    return keras.Sequential([keras.Input((28, 28, 1)), *body, layers.Dense(10)]), 256


def step_seconds(model: keras.Model, batch_size: int, *, private: bool) -> float:
    """The time of a step in two epochs that follow the first, which compiles."""
    rng, clocks, size = np.random.default_rng(0), [], STEPS * batch_size
    data = rng.random((size, *model.input_shape[1:]), np.float32), rng.integers(10, size=size)

    def record(*_: object) -> None:
        model.get_weights()
        clocks.append(time.perf_counter())

    options = {"callbacks": [keras.callbacks.LambdaCallback(on_epoch_end=record)], "verbose": 0}
    if private:
        shape = {"dataset_size": size, "batch_size": batch_size, "epochs": 3}
        plan = jdp.Plan(noise_multiplier=1, delta=1e-6, **shape)
        jdp.keras.fit(model, data, plan, clip=1.0, **options)
    else:
        model.fit(*data, batch_size=batch_size, epochs=3, **options)
    return (clocks[-1] - clocks[0]) / (2 * STEPS)


def row(make, rounds: int) -> list[str]:
    model, size = make()
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    times = [[step_seconds(model, size, private=p) for p in (True, False)] for _ in range(rounds)]
    own, baseline = 1e3 * np.median(times, axis=0)
    ratio = np.median([first / second for first, second in times])
    return [make.__name__, f"{ratio:.2f}×", f"{own:.1f} / {baseline:.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print_table(["Model", "Time ratio", "Step, ms"], (row(make, rounds) for make in (mlp, cnn)))
