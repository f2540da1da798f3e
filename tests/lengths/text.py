"""A small model of token sequences with labels, and its update by a plain loop in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jdp

LENGTHS, SIZE = (3, 8), 48
_rng = np.random.default_rng(0)
RECORDS = [
    {"tokens": _rng.integers(1, 20, size), "label": np.float32(_rng.normal())}
    for size in _rng.choice([0, 1, 2, 3, 3, 4, 8, 11], SIZE)
]
PARAMS = {"table": jnp.asarray(_rng.normal(size=(20, 8)), jnp.float32), "w": jnp.linspace(-1, 1, 8)}
DATA = jdp.by_length(RECORDS, lengths=LENGTHS)


def loss(params, example):
    """It reads the length that it is run at, so that a wrong class shows."""
    record, mask = example
    pooled = jnp.where(mask[:, None], params["table"][record["tokens"]], 0).sum(0) / mask.sum()
    return (pooled @ params["w"] - record["label"] - len(mask) / 10) ** 2 / 2


def gradient(record):
    tokens = record["tokens"][: LENGTHS[-1]]
    table, w = (np.asarray(PARAMS[name], float) for name in ("table", "w"))
    shares = np.bincount(tokens, minlength=20) / max(len(tokens), 1)
    error = shares @ table @ w - record["label"] - min(n for n in LENGTHS if n >= len(tokens)) / 10
    return error * np.append(np.outer(shares, w), shares @ table)


def clipped_sum(rows, clip=1.0):
    return sum(row * clip / max(np.linalg.norm(row), clip) for row in rows)


def flat(tree):
    return np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])


def plan(**changes):
    shape = {"dataset_size": SIZE, "batch_size": SIZE, "steps": 1, "noise_multiplier": 0}
    return jdp.Plan(**shape | {"delta": 1e-5} | changes)


def batch(data=DATA, **options):
    whole = plan(dataset_size=len(data), batch_size=len(data), unit=data.unit)
    return next(whole.batches(data, whole.privatize(1.0, secret=0).init(PARAMS), **options))


def fit(data=DATA, run=None, function=loss, params=PARAMS, **options):
    options = {"clip": 1.0, "secret": 0, "progress": False} | options
    return jdp.fit(function, params, data, optax.sgd(1.0), run or plan(), **options)
