"""Writes and reads a tree's arrays through orbax, by name, whatever devices they lie on."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from jdp._training.identity import named_leaves


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _stored(tree: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The leaves by name, and what orbax calls each. It takes neither any name nor empty arrays."""
    named = named_leaves(tree)
    return named, {name: str(i) for i, name in enumerate(sorted(named)) if named[name].size}


def _plain(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def write(path: Path, tree: Any) -> None:
    named, entries = _stored(tree)
    arrays = {entry: _plain(named[name]) for name, entry in entries.items()}
    with jax.set_mesh(None), ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(arrays))


def read(path: Path, like: Any) -> Any:
    """The saved tree, laid out as `like` is. It frees the arrays of `like` to make room."""
    named, entries = _stored(like)
    wanted = {}
    for name, entry in entries.items():
        leaf = _plain(named[name])
        wanted[entry] = ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape)
        if leaf is named[name]:
            leaf.delete()
    with jax.set_mesh(None), ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        arrays = checkpointer.restore(path, args=ocp.args.PyTreeRestore(restore_args=wanted))
    for name, entry in entries.items():
        old, new = named[name], arrays[entry]
        is_key = _is_key(old)
        named[name] = (
            jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if is_key else new
        )
    return jax.tree.unflatten(jax.tree.structure(like), named.values())
