"""Learn synthetic ratings privately, with embeddings from `jdp.gather` and a `jdp.bilinear` score.

The guarantee protects one rating. To protect all of a person's ratings, group them with
`jdp.by_user`; the model can then learn about items, but has no embedding for each person.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jdp

USERS, ITEMS, TASTES, WIDTH = 500, 300, 3, 8


def make_ratings(count):
    """Rows of (user, item, stars), where stars follow a few hidden tastes."""
    rng = np.random.default_rng(0)
    likes, traits = rng.normal(size=(USERS, TASTES)), rng.normal(size=(ITEMS, TASTES))
    users, items = np.divmod(rng.permutation(USERS * ITEMS)[:count], ITEMS)
    match = (likes[users] * traits[items]).sum(axis=1) / np.sqrt(TASTES)
    stars = np.clip(3 + match + rng.normal(0, 0.3, count), 1, 5)
    return users, items, stars.astype(np.float32)


def init(key):
    for_users, for_items = jax.random.split(key)
    return {
        "users": 0.1 * jax.random.normal(for_users, (USERS, WIDTH)),
        "items": 0.1 * jax.random.normal(for_items, (ITEMS, WIDTH)),
        "weight": jnp.eye(WIDTH)[None],
        "bias": jnp.full(1, 3.0),
    }


def predict(params, user, item):
    tastes, traits = jdp.gather(params["users"], user), jdp.gather(params["items"], item)
    return jdp.bilinear(tastes, traits, params["weight"], params["bias"])[..., 0]


def loss(params, example):
    user, item, stars = example
    return (predict(params, user, item) - stars) ** 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--epochs", type=float, default=20)
    parser.add_argument("--secret", type=int, help="fixes the noise, for experiments only")
    args = parser.parse_args()

    ratings, size = make_ratings(110_000), 100_000
    train = tuple(column[:size] for column in ratings)
    users, items, stars = (column[size:] for column in ratings)

    params = init(jax.random.key(0))
    print(jdp.explain(loss, params, tuple(column[:8] for column in train)))
    plan = jdp.Plan(
        dataset_size=size, batch_size=4096, epochs=args.epochs, epsilon=args.epsilon, delta=1e-6
    )
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, plan.steps))
    result = jdp.fit(loss, params, train, optimizer, plan, clip=1.0, secret=args.secret)

    error = np.sqrt(np.mean((predict(result.params, users, items) - stars) ** 2))
    print(f"Test RMSE: {error:.3f} stars, against {stars.std():.3f} for the best constant guess")
    print(result.report)


if __name__ == "__main__":
    main()
