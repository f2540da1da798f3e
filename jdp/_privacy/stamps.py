"""How a plan marks its batches, and how the update recognises them.

The marks guard against slips, such as replaying, slicing or joining batches. They are not meant
to withstand someone who sets out to forge them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdp._factored.batch import Origin
from jdp._privacy.streams import Stream, derive

_STEP, _RUN, _NONCE, _COUNT, _CHECKSUM = 0, 1, slice(2, 4), 4, 5


def mark(key: np.ndarray, step: int, nonce: Any, ids: np.ndarray, rows: int, plan: str) -> Origin:
    """The origin of a batch with the records `ids` in its first rows."""
    words = np.zeros((rows, 2), np.uint32)
    words[: len(ids)] = (ids + 1).astype("<u8").view("<u4").reshape(-1, 2)
    checksum = words[:, 0].sum(dtype=np.uint32)
    stamp = np.array([step + 1, derive(key, Stream.RUN)[0], *nonce, len(ids), checksum], np.uint32)
    seed = derive(key, Stream.MODEL, step, nonce)[:2]
    return Origin(words, np.tile(stamp, (rows, 1)), np.tile(seed, (rows, 1)), plan)


def inspect(origin: Origin, key: Any, step: Any, axes: Any) -> tuple[jax.Array, jax.Array]:
    """Whether this is the whole batch that the run with `key` drew for `step`, and its nonce."""
    stamp = origin.stamp.max(0, initial=0)
    if axes:
        stamp = jax.lax.pmax(stamp, axes)
    is_padding = (origin.stamp == 0).all(1) & ~origin.sampled
    strays = ~((origin.stamp == stamp[None]).all(1) | is_padding)
    columns = [strays.astype(jnp.uint32), origin.sampled.astype(jnp.uint32), origin.ids[:, 0]]
    totals = jnp.stack(columns, axis=1).sum(0, dtype=jnp.uint32)
    if axes:
        totals = jax.lax.psum(totals, axes)
    is_whole = (totals[0] == 0) & (totals[1] == stamp[_COUNT]) & (totals[2] == stamp[_CHECKSUM])
    is_due = stamp[_STEP] == step.astype(jnp.uint32) + 1
    return is_whole & is_due & (stamp[_RUN] == derive(key, Stream.RUN)[0]), stamp[_NONCE]
