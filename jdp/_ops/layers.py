"""What the Linen and NNX modules have in common."""

from typing import Any

import jax.numpy as jnp
from jax.nn import initializers

from jdp import _checks
from jdp._types import DTypeLike, Shape

bilinear_init = initializers.lecun_normal(in_axis=(1, 2), out_axis=0)
gather_init = initializers.variance_scaling(1.0, "fan_in", "normal", in_axis=1, out_axis=0)


def sizes(**given: int) -> Shape:
    return tuple(_checks.integer(name, size) for name, size in given.items())


def cast(dtype: DTypeLike | None, *arrays: Any) -> list[Any]:
    """Casts the arrays to `dtype`, if there is one. `None` passes through."""
    return [x if x is None or dtype is None else jnp.asarray(x, dtype) for x in arrays]
