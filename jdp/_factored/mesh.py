"""What the rest of jdp needs to know about meshes and sharding."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def explicit_sharding(array: Any) -> NamedSharding | None:
    """The sharding in an array's type, if it lies on a mesh with explicit axes."""
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


def explicit_mesh(tree: Any) -> Any:
    """The mesh with explicit axes that is in force or that `tree` lies on, if there is one."""
    current = jax.sharding.get_abstract_mesh()
    if not current.empty:
        return current if current.explicit_axes else None
    shardings = (explicit_sharding(leaf) for leaf in jax.tree.leaves(tree))
    return next((sharding.mesh for sharding in shardings if sharding is not None), None)


def spec(array: Any) -> PartitionSpec:
    """How an array's type says it is split over explicit axes."""
    sharding = explicit_sharding(array)
    return PartitionSpec() if sharding is None else PartitionSpec(*sharding.spec)


def row_spec(tree: Any) -> PartitionSpec:
    """How the leading axis of the leaves is split over explicit axes."""
    leading = (spec(leaf)[:1] for leaf in jax.tree.leaves(tree))
    return next((PartitionSpec(*first) for first in leading if any(first)), PartitionSpec())


def automatically(function: Callable[..., Any], specs: Any, *args: Any, axes: Any = None) -> Any:
    """Calls `function` with the compiler choosing shardings, then splits its results by `specs`.

    Without explicit axes this is a plain call.
    """
    mesh = explicit_mesh(args)
    if mesh is None or axes == ():
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        axes = mesh.explicit_axes if axes is None else axes
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=specs)(*args)


def varying_axes(tree: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which some leaf differs between devices."""
    types = (jax.typeof(leaf) for leaf in jax.tree.leaves(tree))
    return frozenset().union(*(t.manual_axis_type.varying for t in types))


def vary(tree: Any, axes: frozenset[Any]) -> Any:
    """Marks every leaf as differing between devices along `axes`."""

    def mark(leaf: Any) -> Any:
        missing = tuple(axes - varying_axes(leaf))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree) if axes else tree
