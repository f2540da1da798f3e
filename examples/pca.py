"""Private principal components, by gradient descent on a Grassmann manifold from Pymanopt.

jdp makes each Euclidean gradient private. The manifold then projects it and takes the step, which
is post-processing. Pymanopt's own optimizers are not used: their line searches and stopping rules
read the cost, which is not private.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from pymanopt.manifolds import Grassmann

import jdp

DIMENSION, COMPONENTS = 30, 3


def make_data(count, rng):
    """Centred points that vary most along a few hidden directions."""
    directions, _ = np.linalg.qr(rng.normal(size=(DIMENSION, DIMENSION)))
    spread = np.r_[np.linspace(4, 3, COMPONENTS), np.ones(DIMENSION - COMPONENTS)]
    return rng.normal(size=(count, DIMENSION)) * spread @ directions.T


def loss(basis, point):
    """Minus the variance that the subspace keeps of one point."""
    return -jnp.sum((point @ basis) ** 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, default=1.0)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--secret", type=int, help="fixes the noise, for experiments only")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    points = make_data(20_000, rng)
    plan = jdp.Plan(
        dataset_size=len(points), batch_size=512, steps=args.steps, epsilon=args.epsilon, delta=1e-5
    )
    # Importing Pymanopt turns on JAX's 64-bit mode, so everything here is float64.
    manifold = Grassmann(DIMENSION, COMPONENTS)
    basis, _ = np.linalg.qr(rng.normal(size=(DIMENSION, COMPONENTS)))
    privatize = plan.privatize(clip=1.0, secret=args.secret)

    @jax.jit
    def private_gradient(basis, state, batch):
        return privatize.update(jdp.per_example_grad(loss)(basis, batch), state)

    state = privatize.init(basis)
    for step, batch in enumerate(plan.batches(points, state)):
        gradient, state = private_gradient(basis, state, batch)
        direction = manifold.euclidean_to_riemannian_gradient(basis, np.asarray(gradient))
        basis = manifold.retraction(basis, -(1 - step / plan.steps) * direction)

    # The comparison reads the data without noise, which only synthetic data allows.
    covariance = points.T @ points / len(points)
    best = np.linalg.eigvalsh(covariance)[-COMPONENTS:].sum()
    print(f"Variance kept: {np.trace(basis.T @ covariance @ basis) / best:.1%} of exact PCA's")
    print(plan.report(state))


if __name__ == "__main__":
    main()
