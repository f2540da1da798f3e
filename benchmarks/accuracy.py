"""Accuracy of each mechanism on Fashion-MNIST at ε = 3, δ = 1e-5.

Every candidate trains on 55,000 images. The other 5,000 training images choose one candidate for
each row, whose test accuracy is reported. That choice is not counted in ε. Finished runs are kept
in a JSON file, so the script can be stopped and started again.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jdp

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import fashion_mnist

TRAIN, BATCH = 55_000, 1024

# Each row's changes to four epochs of DP-SGD on the shallow CNN, and the learning rates to try.
ROWS = {
    "DP-SGD": ({}, (0.2, 0.4, 0.8)),
    "Automatic clipping": ({"clip": "automatic"}, (0.2, 0.4, 0.8)),
    "Adaptive clipping": ({"clip": "adaptive"}, (0.03, 0.1, 0.8)),
    "Per-layer clipping": ({"clip": "per layer"}, (0.8,)),
    "Correlated noise": ({"bands": "auto"}, (0.8,)),
    "Two shifted views": ({"views": 2}, (0.8,)),
    "Adam": ({"optimizer": "adam"}, (1e-2, 3e-2)),
    "Corrected Adam": ({"optimizer": "corrected"}, (1e-3, 3e-3)),
    "Correlated noise, 12 epochs": ({"bands": "auto", "epochs": 12}, (0.4,)),
    "DP-SGD on the small tanh CNN": ({"model": "small"}, (0.4,)),
}


class ShallowCNN(nn.Module):
    """Learned filters, their pooled moduli standardised within the image, and a linear layer."""

    @nn.compact
    def __call__(self, image):
        x = jnp.abs(nn.Conv(24, (4, 4), use_bias=False)(image[None] / 85 - 1))
        x = x.reshape(1, 7, 4, 7, 4, 24).mean((2, 4))
        x = nn.GroupNorm(24, use_scale=False, use_bias=False, epsilon=1e-3)(x)
        return nn.Dense(10, kernel_init=nn.initializers.zeros)(x.ravel())


class SmallCNN(nn.Module):
    @nn.compact
    def __call__(self, image):
        return fashion_mnist.SmallCNN()(image[None] / 255)[0]


def shifted(image, key):
    """The image moved by up to a pixel each way."""
    row, column = jax.random.randint(key, (2,), 0, 3)
    padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)))
    return jax.lax.dynamic_slice(padded, (row, column, 0), image.shape)


def train(
    splits, *, rate, model="shallow", epochs=4, clip="fixed", optimizer="sgd", bands=1, views=0
):
    """Trains one candidate, and scores an average of its last iterates, which costs no privacy."""
    network = {"shallow": ShallowCNN, "small": SmallCNN}[model]()
    params = network.init(jax.random.key(0), splits["train"][0][0])

    def loss(params, example, key=None):
        image, label = example
        logits = network.apply(params, image if key is None else shifted(image, key))
        return optax.softmax_cross_entropy_with_integer_labels(logits, label)

    plan = jdp.Plan(
        dataset_size=len(splits["train"][1]),
        batch_size=BATCH,
        epochs=epochs,
        epsilon=3.0,
        delta=1e-5,
        bands=bands,
    )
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

    start = time.process_time()
    jdp.fit(
        jdp.average_views(loss, views) if views else loss,
        params,
        splits["train"],
        tx,
        plan,
        clip=rule,
        loss_takes_key=bool(views),
        microbatch_size=128,
        callback=track,
        secret=0,  # For an experiment only: whoever knows it can remove the noise.
        progress=False,
    )
    result = {"cpu_seconds": round(time.process_time() - start), "bands": plan.bands}
    predict = jax.jit(jax.vmap(network.apply, (None, 0)))
    for name in ("validation", "test"):
        inputs, labels = splits[name]
        result[name] = round(float(np.mean(predict(average[0], inputs).argmax(1) == labels)), 4)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()
    done = json.loads(args.out.read_text()) if args.out.exists() else {}
    (images, labels), test = (fashion_mnist.load(args.folder, s) for s in ("train", "t10k"))
    splits = {
        "train": (images[:TRAIN], labels[:TRAIN]),
        "validation": (images[TRAIN:], labels[TRAIN:]),
        "test": test,
    }

    print("| Mechanism | Learning rates | Validation | Test |\n|---|---|---|---|")
    for row in args.rows:
        changes, rates = ROWS[row]
        runs = {}
        for rate in rates:
            settings = {"rate": rate, **changes}
            if (name := json.dumps(settings, sort_keys=True)) not in done:
                done[name] = train(splits, **settings)
                args.out.write_text(json.dumps(done, indent=1) + "\n")
            runs[rate] = done[name]
        best = max(runs, key=lambda rate: runs[rate]["validation"])
        tried = ", ".join(f"**{rate:g}**" if rate == best else f"{rate:g}" for rate in runs)
        scores = f"{runs[best]['validation']:.1%} | {runs[best]['test']:.1%}"
        print(f"| {row} | {tried} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
