"""Accuracy of each mechanism on Fashion-MNIST at ε = 3, δ = 1e-5.

Candidates train on 55,000 images, and the other 5,000 choose among them. Each row's learning rate
is doubled or halved until the best has a worse one on both sides. For each kind of input, the best
row is then trained three times on all 60,000, and scored on the test set. The tuning is not counted
in ε. Finished runs are kept in a JSON file, so the script can be stopped and started again.
"""

import argparse
import functools
import json
import sys
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scattering

import jdp

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import fashion_mnist

TRAIN = 55_000

# Each row's changes to the defaults of `train`, and the learning rate to start from.
ROWS = {
    "features": {
        "BLT, 10 epochs": ({"noise": "blt", "epochs": 10}, 0.8),
        "BLT, 20 epochs": ({"noise": "blt", "epochs": 20}, 0.4),
        "BLT, 40 epochs": ({"noise": "blt", "epochs": 40, "batch": 2048}, 0.4),
        "Bands, 20 epochs": ({"bands": "auto", "epochs": 20}, 0.4),
        "DP-SGD, 20 epochs": ({"epochs": 20}, 0.4),
    },
    "pixels": {
        "BLT, 24 epochs, 6 × 6 filters": ({"noise": "blt", "epochs": 24, "width": 6}, 0.4),
        "BLT, 24 epochs": ({"noise": "blt", "epochs": 24}, 0.8),
        "BLT, 12 epochs": ({"noise": "blt", "epochs": 12}, 0.8),
        "DP-SGD": ({}, 0.8),
        "Automatic clipping": ({"clip": "automatic"}, 0.8),
        "Adaptive clipping": ({"clip": "adaptive"}, 0.1),
        "Per-layer clipping": ({"clip": "per layer"}, 0.8),
        "Two shifted views": ({"views": 2}, 0.8),
        "Adam": ({"optimizer": "adam"}, 0.01),
        "Corrected Adam": ({"optimizer": "corrected"}, 0.003),
    },
}


class ShallowCNN(nn.Module):
    """Learned filters, their pooled moduli standardised within the image, and a linear layer."""

    filters: int
    width: int

    @nn.compact
    def __call__(self, image):
        x = jnp.abs(
            nn.Conv(self.filters, (self.width, self.width), use_bias=False)(image[None] / 85 - 1)
        )
        x = x.reshape(1, 7, 4, 7, 4, -1).mean((2, 4))
        x = nn.GroupNorm(self.filters, use_scale=False, use_bias=False, epsilon=1e-3)(x)
        return nn.Dense(10, kernel_init=nn.initializers.zeros)(x.ravel())


def shifted(image, key):
    """The image moved by up to a pixel each way."""
    row, column = jax.random.randint(key, (2,), 0, 3)
    padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)))
    return jax.lax.dynamic_slice(padded, (row, column, 0), image.shape)


def train(
    data,
    held_out,
    *,
    rate,
    epochs=4,
    batch=1024,
    clip="fixed",
    optimizer="sgd",
    views=0,
    filters=24,
    width=4,
    secret=0,
    **noise,
):
    """Trains one candidate, and scores an average of its last iterates, which costs no privacy."""
    linear = nn.Dense(10, kernel_init=nn.initializers.zeros)
    network = linear if data[0].ndim == 2 else ShallowCNN(filters, width)
    params = network.init(jax.random.key(0), data[0][0])

    def loss(params, example, key=None):
        image, label = example
        logits = network.apply(params, image if key is None else shifted(image, key))
        return optax.softmax_cross_entropy_with_integer_labels(logits, label)

    start = time.perf_counter()
    shape = {"dataset_size": len(data[1]), "batch_size": batch, "epochs": epochs}
    plan = jdp.Plan(epsilon=3.0, delta=1e-5, **shape, **noise)
    rule = {
        "fixed": 1.0,
        "automatic": jdp.Automatic(),
        "adaptive": jdp.Adaptive(initial=1.0),
        "per layer": jdp.PerLayer(len(jax.tree.leaves(params)) ** -0.5),
    }[clip]
    tx = {
        "sgd": lambda: optax.sgd(rate, momentum=0.9),
        "adam": lambda: optax.adam(rate),
        "corrected": lambda: jdp.corrected_adam(rate, plan.noise_std(rule)),
    }[optimizer]()
    average = [params]
    blend = jax.jit(lambda new, old: optax.incremental_update(new, old, min(10 / plan.steps, 1)))

    def track(progress):
        average[0] = blend(progress.params, average[0])

    jdp.fit(
        jdp.average_views(loss, views) if views else loss,
        params,
        data,
        tx,
        plan,
        clip=rule,
        loss_takes_key=bool(views),
        microbatch_size=None if network is linear else 128,
        callback=track,
        secret=secret,  # For an experiment only: whoever knows it can remove the noise.
        progress=False,
    )
    seconds = round(time.perf_counter() - start)
    predict = jax.jit(jax.vmap(network.apply, (None, 0)))
    right = predict(average[0], held_out[0]).argmax(1) == held_out[1]
    return {"accuracy": round(float(np.mean(right)), 4), "seconds": seconds}


def tuned(score, rate):
    """The accuracy at each rate that was tried, on the way to one that beats both neighbours."""
    found = {}
    while untried := [r for r in (rate, rate / 2, rate * 2) if r not in found]:
        found[untried[0]] = score(rate=untried[0])
        rate = max(found, key=found.get)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--inputs", nargs="*", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
    done = json.loads(args.out.read_text()) if args.out.exists() else {}

    @functools.cache
    def load(inputs, split):
        images, labels = fashion_mnist.load(args.folder, split)
        return scattering.features(images) if inputs == "features" else images, labels

    def score(inputs, on, **settings):
        name = json.dumps({"inputs": inputs, "on": on, **settings}, sort_keys=True)
        if name not in done:
            x, y = load(inputs, "train")
            parts = (x[:TRAIN], y[:TRAIN]), (x[TRAIN:], y[TRAIN:])
            parts = ((x, y), load(inputs, "t10k")) if on == "test" else parts
            done[name] = train(*parts, **settings)
            args.out.write_text(json.dumps(done, indent=1) + "\n")
        return done[name]["accuracy"]

    for inputs in args.inputs:
        print(f"\n| From {inputs} | Learning rates | Validation |\n|---|---|---|")
        candidates = []
        for row, (changes, start) in ROWS[inputs].items():
            runs = tuned(functools.partial(score, inputs, "validation", **changes), start)
            best = max(runs, key=runs.get)
            tried = ", ".join(f"**{r:g}**" if r == best else f"{r:g}" for r in sorted(runs))
            print(f"| {row} | {tried} | {runs[best]:.1%} |", flush=True)
            candidates.append((runs[best], row, {**changes, "rate": best}))
        _, row, settings = max(candidates)
        finals = [score(inputs, "test", secret=secret, **settings) for secret in (1, 2, 3)]
        print(f"\nTest accuracy of {row}: {np.mean(finals):.2%}, the mean of {finals}")


if __name__ == "__main__":
    main()
