"""A faster gradient of max pooling on a CPU. It makes no terms.

XLA's CPU backend finds each window's winner with index arrays and a scatter, which can take most
of a small CNN's step. For a small window, comparing shifted slices does the same far faster.
"""

import functools
import itertools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdp._gradients import cost
from jdp._gradients.lazy import Declined, Value
from jdp._gradients.rules.table import Op, rule

_LARGEST_WINDOW = 9


@rule(lax.select_and_scatter_add_p)
def max_pool_gradient(op: Op) -> list[Value]:
    cotangent, operand = (x.array for x in op.xs)
    window, strides = op.params["window_dimensions"], op.params["window_strides"]
    if op.settings.grouping or cost.target() != "cpu" or cotangent.size == 0:
        raise Declined
    if op.params["select_prim"] is not lax.ge_p or math.prod(window) > _LARGEST_WINDOW:
        raise Declined

    zero, padding = operand.dtype.type(0), op.params["padding"]
    margins = [(low, high, 0) for low, high in padding]
    padded = lax.pad(operand, operand.dtype.type(-jnp.inf), margins)
    reach = [(size - 1) * stride + 1 for size, stride in zip(cotangent.shape, strides, strict=True)]
    offsets = list(itertools.product(*map(range, window)))

    # The earliest of equal entries wins, as in the original.
    best, *others = (lax.slice(padded, at, np.add(at, reach).tolist(), strides) for at in offsets)
    winner = jnp.zeros_like(best)
    for place, entry in enumerate(others, 1):
        stays = best >= entry
        best, winner = jnp.where(stays, best, entry), jnp.where(stays, winner, place)

    def share(place: int, at: tuple[int, ...]) -> jax.Array:
        edges = zip(at, reach, operand.shape, padding, strides, strict=True)
        widths = [(i - low, size + low - i - n, step - 1) for i, n, size, (low, _), step in edges]
        return lax.pad(jnp.where(winner == place, cotangent, zero), zero, widths)

    total = functools.reduce(operator.add, itertools.starmap(share, enumerate(offsets)))
    return [op.y._replace(array=total)]
