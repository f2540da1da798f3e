"""Train a small CNN on Fashion-MNIST with differential privacy.

The model and the settings are those of the end-to-end CNN of Tramèr and Boneh (arXiv:2011.11660),
who report 86.0% at "ε = 3". That ε is an older bound: the same run is ε = 2.38 at δ = 1e-5 by
privacy loss distributions.
"""

import argparse
import sys
import time
from pathlib import Path

import flax.linen as nn
import idx
import jax
import numpy as np
import optax

import jdp

HOW_TO_GET = (
    "On Debian or Ubuntu, `apt install dataset-fashion-mnist` installs the data. Elsewhere, get "
    "the four files from https://github.com/zalandoresearch/fashion-mnist and pass their folder."
)


class SmallCNN(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.Conv(16, (8, 8), strides=2, padding=2)(images)
        x = nn.max_pool(nn.tanh(x), (2, 2))
        x = nn.Conv(32, (4, 4), strides=2, padding="VALID")(x)
        x = nn.max_pool(nn.tanh(x), (2, 2))
        x = nn.tanh(nn.Dense(32)(x.reshape(len(x), -1)))
        return nn.Dense(10)(x)


def load(folder, split):
    images = idx.read(idx.find(folder, f"{split}-images-idx3-ubyte"))
    labels = idx.read(idx.find(folder, f"{split}-labels-idx1-ubyte"))
    if labels.ndim != 1 or images.shape != (len(labels), 28, 28):
        raise ValueError(
            f"The {split} files in {folder} must hold images of 28×28 and a label for each, but "
            f"their shapes are {images.shape} and {labels.shape}."
        )
    return images[..., None], labels.astype(np.int32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--steps", type=int, default=1160)
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--microbatch-size", type=int, help="rows in memory at once")
    parser.add_argument("--checkpoint-dir", type=Path, help="saves the run, and resumes it")
    parser.add_argument("--secret", type=int, help="fixes the noise, for experiments only")
    args = parser.parse_args()
    try:
        train, (images, labels) = load(args.folder, "train"), load(args.folder, "t10k")
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n{HOW_TO_GET}")

    model = SmallCNN()
    params = model.init(jax.random.key(0), images[:1] / 255)

    def loss(params, example):
        image, label = example
        logits = model.apply(params, image[None] / 255)[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, label)

    plan = jdp.Plan(
        dataset_size=len(train[0]),
        batch_size=args.batch_size,
        steps=args.steps,
        noise_multiplier=2.15,
        delta=1e-5,
    )
    start = time.perf_counter()
    result = jdp.fit(
        loss,
        params,
        train,
        optax.sgd(4.0, momentum=0.9),
        plan,
        clip=0.1,
        microbatch_size=args.microbatch_size,
        checkpoint_dir=args.checkpoint_dir,
        secret=args.secret,
    )
    print(f"Trained in {time.perf_counter() - start:.0f} s.")

    predictions = jax.jit(model.apply)(result.params, images / 255).argmax(axis=1)
    print(f"Test accuracy: {np.mean(predictions == labels):.2%}")
    print(result.report)


if __name__ == "__main__":
    main()
