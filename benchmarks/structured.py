"""Workloads whose weights are routed, branched on, normalised or masked, in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import Workload

EXPERTS = 8


def _normal(seed: int, *shape: int) -> jax.Array:
    values = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    return jnp.asarray(values / np.sqrt(shape[-2], dtype=np.float32))


def mixture(params: Any, tokens: jax.Array) -> jax.Array:
    """The mean loss of any number of tokens, each of which goes to its best two experts."""
    x = tokens.reshape(-1, tokens.shape[-1])
    gates, chosen = lax.top_k(jax.nn.softmax(x @ params["router"]), 2)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=EXPERTS)
    hidden = jax.nn.gelu(lax.ragged_dot(x[order // 2], params["up"], sizes))
    y = lax.ragged_dot(hidden, params["down"], sizes)[jnp.argsort(order)]
    return jnp.square((gates[..., None] * y.reshape(len(x), 2, -1)).sum(1) - x).mean()


def experts(batch_size: int = 128, tokens: int = 16, width: int = 256) -> Workload:
    shapes = {"router": (width, EXPERTS), "up": (EXPERTS, width, 2 * width)}
    shapes["down"] = (EXPERTS, 2 * width, width)
    params = {name: _normal(i, *shape) for i, (name, shape) in enumerate(shapes.items())}
    return Workload(mixture, params, _normal(9, batch_size, tokens, width) * tokens**0.5)


def _ways(params: Any) -> list[Callable[[jax.Array], jax.Array]]:
    return [lambda x, w=w: jnp.tanh(x @ w[0]) @ w[1] for w in params]


def every_branch(params: Any, x: jax.Array) -> jax.Array:
    """The loss of `branches` for a batch. `vmap` of `switch` would copy weights for each row."""
    index = jnp.broadcast_to(x[:, :4].argmax(1, keepdims=True), x.shape)
    return jnp.square(lax.select_n(index, *(way(x) for way in _ways(params))) - x).mean()


def branches(batch_size: int = 256, width: int = 512) -> Workload:
    """Each example takes one of four pairs of layers."""

    def loss(params: Any, x: jax.Array) -> jax.Array:
        return jnp.square(lax.switch(x[:4].argmax(), _ways(params), x) - x).mean()

    params = [(_normal(k, width, width), _normal(4 + k, width, width)) for k in range(4)]
    return Workload(loss, params, _normal(9, batch_size, width) * batch_size**0.5)


def _perceptron(weight: Callable[[jax.Array, jax.Array], jax.Array], rows: int) -> Workload:
    def loss(params: Any, x: jax.Array) -> jax.Array:
        for kernel, gain in params:
            x = jnp.tanh(x @ weight(kernel, gain))
        return jnp.square(x - 0.5).mean()

    params = [(_normal(k, 1024, 1024), jnp.ones(1024)) for k in range(3)]
    return Workload(loss, params, _normal(9, rows, 1024) * rows**0.5)


def normalised(batch_size: int = 512) -> Workload:
    return _perceptron(lambda v, g: g * v / jnp.linalg.norm(v, axis=0), batch_size)


def masked(batch_size: int = 512) -> Workload:
    mask = _normal(8, 1024, 1024) > 0
    return _perceptron(lambda w, _: jnp.where(mask, w, 0), batch_size)


STRUCTURED = {f.__name__: f for f in (experts, branches, normalised, masked)}
BATCH_LOSSES = {"experts": mixture, "branches": every_branch}
"""How people train these without privacy, where that is not `vmap` of one example's loss."""
