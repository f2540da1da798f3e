"""A small regression problem for the tests of `fit`.

As a script it trains with checkpoints in the given directory, for the tests that kill it.
"""

import sys

import jax.numpy as jnp
import numpy as np
import optax

import jdp

X = (np.arange(64 * 3).reshape(64, 3) * 7 % 11 - 5).astype(np.float32) / 4
Y = X @ np.float32([1, -2, 0.5]) + 1


def loss(params, example):
    x, y = example
    return (x @ params["w"] + params["b"] - y) ** 2


def make_plan(**changes):
    settings = {"dataset_size": 64, "batch_size": 4, "steps": 12, "noise_multiplier": 1.5}
    return jdp.Plan(**(settings | {"delta": 1e-5} | changes))


def make_optimizer(peak=0.1, warmup=3, **changes):
    schedule = optax.warmup_cosine_decay_schedule(0.01, peak, warmup, 12, 0.01)
    return optax.adamw(schedule, **changes)


def make_params():
    return {"w": jnp.array([0.1, 0.2, 0.3]), "b": jnp.zeros(())}


def fit(**changes):
    arguments = {
        "loss": loss,
        "params": make_params(),
        "data": (X, Y),
        "optimizer": make_optimizer(),
        "plan": make_plan(),
        "clip": 1.0,
        "secret": 7,
        "progress": False,
    }
    return jdp.fit(**(arguments | changes))


class Stop(Exception):
    pass


def stop_at(step):
    def callback(progress):
        if progress.step == step:
            raise Stop

    return callback


def long_run(**changes):
    return fit(plan=make_plan(steps=150, bands=2), optimizer=optax.adam(0.01), **changes)


if __name__ == "__main__":
    long_run(
        checkpoint_dir=sys.argv[1],
        checkpoint_every=3,
        callback=lambda progress: print(progress.step, flush=True),
    )
