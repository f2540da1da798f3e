"""Names for the leaves of a pytree."""

import jax

from jdp._types import PyTree


def named_leaves(tree: PyTree) -> dict[str, PyTree]:
    """The leaves in their order, each under a name of its own."""
    named: dict[str, PyTree] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        while name in named:
            name += "'"
        named[name] = leaf
    return named
