"""Train a small Flax network on scikit-learn's handwritten digits, with differential privacy."""

import argparse
import itertools

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jdp


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(10)(nn.tanh(nn.Dense(32)(x)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--epochs", type=float, default=40)
    parser.add_argument("--secret", type=int, help="fixes the noise, for experiments only")
    args = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    # Each image is scaled by itself. Statistics of the whole dataset would not be private.
    images = (images - images.mean(axis=1, keepdims=True)).astype(np.float32) / 8
    x, x_test, y, y_test = train_test_split(images, labels, test_size=0.2, random_state=0)

    model = Network()
    params = model.init(jax.random.key(0), x[0])

    def loss(params, example):  # The loss of one example.
        image, label = example
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, image), label)

    plan = jdp.Plan(
        dataset_size=len(x), batch_size=256, epochs=args.epochs, epsilon=args.epsilon, delta=1e-5
    )
    optimizer = optax.sgd(optax.linear_schedule(2.0, 0.0, plan.steps))
    options = {"clip": 1.0, "metrics": {"loss": (0.0, 2.5)}, "secret": args.secret}
    result = jdp.fit(loss, params, (x, y), optimizer, plan, **options)

    print("Training loss, with noise, averaged over steps:")
    curve = result.history["loss"]
    # The stretches grow longer as the loss levels off.
    edges = np.unique(np.round(plan.steps * np.linspace(0, 1, 8) ** 2).astype(int))
    for start, end in itertools.pairwise(edges):
        mean = curve[start:end].mean()
        print(f"{start + 1:>6}–{end:<6}{mean:5.2f} {'█' * round(20 * mean)}")

    accuracy = np.mean(model.apply(result.params, x_test).argmax(axis=1) == y_test)
    print(f"Test accuracy: {accuracy:.1%}")
    print(result.report)


if __name__ == "__main__":
    main()
