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
import scattering

import jdp

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import fashion_mnist

TRAIN, BATCH = 55_000, 1024
EPOCHS = {"scattering": 20, "cnn": 5}

# Each row's model, its changes to plain DP-SGD, and the learning rates to choose from.
ROWS = {
    "Linear, DP-SGD": ("scattering", {}, (0.2, 0.4, 0.8)),
    "Linear, automatic clipping": ("scattering", {"clip": "automatic"}, (0.2, 0.4, 0.8)),
    "Linear, adaptive clipping": ("scattering", {"clip": "adaptive"}, (0.03, 0.1, 0.3)),
    "Linear, per-layer clipping": ("scattering", {"clip": "per layer"}, (0.2, 0.4, 0.8)),
    "Linear, correlated noise": ("scattering", {"bands": "auto"}, (0.2, 0.4, 0.8)),
    "Linear, Adam": ("scattering", {"optimizer": "adam"}, (3e-3, 1e-2, 3e-2)),
    "Linear, corrected Adam": ("scattering", {"optimizer": "corrected"}, (3e-4, 1e-3, 3e-3)),
    "CNN, DP-SGD": ("cnn", {}, (0.4,)),
    "CNN, correlated noise": ("cnn", {"bands": "auto"}, (0.4,)),
    "CNN, two shifted views": ("cnn", {"views": 2}, (0.4,)),
}


class OnPixels(nn.Module):
    @nn.compact
    def __call__(self, image):
        return fashion_mnist.SmallCNN()(image[None] / 255)[0]


def shifted(image, key):
    """The image moved by up to a pixel each way."""
    row, column = jax.random.randint(key, (2,), 0, 3)
    padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)))
    return jax.lax.dynamic_slice(padded, (row, column, 0), image.shape)


def train(splits, *, model, rate, clip="fixed", optimizer="sgd", bands=1, views=0):
    """Trains one candidate, and scores an average of its last iterates, which costs no privacy."""
    network = OnPixels() if model == "cnn" else nn.Dense(10, kernel_init=nn.initializers.zeros)
    params = network.init(jax.random.key(0), splits["train"][0][0])

    def loss(params, example, key=None):
        image, label = example
        logits = network.apply(params, image if key is None else shifted(image, key))
        return optax.softmax_cross_entropy_with_integer_labels(logits, label)

    plan = jdp.Plan(
        dataset_size=TRAIN,
        batch_size=BATCH,
        epochs=EPOCHS[model],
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
    blend = jax.jit(lambda new, old: optax.incremental_update(new, old, 10 / plan.steps))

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
        microbatch_size=128 if model == "cnn" else None,
        callback=track,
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
    pixels = {
        "train": (images[:TRAIN], labels[:TRAIN]),
        "validation": (images[TRAIN:], labels[TRAIN:]),
        "test": test,
    }
    inputs = {"cnn": pixels}

    print("| Model and mechanism | Learning rates | Validation | Test |\n|---|---|---|---|")
    for row in args.rows:
        model, changes, rates = ROWS[row]
        runs = {}
        for rate in rates:
            settings = {"model": model, "rate": rate, **changes}
            if (name := json.dumps(settings, sort_keys=True)) not in done:
                if model not in inputs:
                    inputs[model] = {k: (scattering.features(x), y) for k, (x, y) in pixels.items()}
                done[name] = train(inputs[model], **settings)
                args.out.write_text(json.dumps(done, indent=1) + "\n")
            runs[rate] = done[name]
        best = max(runs, key=lambda rate: runs[rate]["validation"])
        tried = ", ".join(f"**{rate:g}**" if rate == best else f"{rate:g}" for rate in runs)
        scores = f"{runs[best]['validation']:.1%} | {runs[best]['test']:.1%}"
        print(f"| {row} | {tried} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
