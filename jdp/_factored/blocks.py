"""The factored form of one parameter's per-example gradients, and sums over it.

A *term* is a tuple of factors that share the leading axes [B, G, T]: examples, stacked copies
(layers, groups or experts) and positions. It stands for

    gradient[b, g, i, j, ...] = Σₜ first[b, g, t, i] · second[b, g, t, j] · ...

A factor is a float array [B, G, T, d], or an integer array [B, G, T] that stands for one-hot
vectors, where -1 is the zero vector. A term has at most one integer factor.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jdp._factored.patches import Patches

Term = tuple[jax.Array, ...]

STACK = -1
"""The owner of an axis that all the factors of a term share."""


class Layout(NamedTuple):
    """How the axes of a term map onto a window of the parameter."""

    segments: tuple[tuple[int, int], ...]
    """(owner, size) for each run of axes, in row-major order. An owner is a factor, or STACK."""
    shape: tuple[int, ...]
    start: tuple[int, ...]

    def size(self, owner: int) -> int:
        return math.prod(size for other, size in self.segments if other == owner)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """A sum of terms with one layout."""

    terms: tuple[Term, ...]
    layout: Layout = dataclasses.field(metadata={"static": True})
    distinct: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether positions are known to be orthogonal, so that the norm has no cross terms."""
    patches: Patches | None = dataclasses.field(default=None, metadata={"static": True})
    """Set if the block is a convolution's one term, with its input in place of its patches."""

    def in_full(self) -> "Block":
        """The block with its patches cut."""
        if self.patches is None:
            return self
        factors = list(self.terms[0])
        factors[self.patches.place] = self.patches.cut(factors[self.patches.place])[:, None]
        return Block((tuple(factors),), self.layout)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gradient:
    """One parameter's per-example gradients: `dense`, or the sum of `blocks` and `common`."""

    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dense: Any = None
    blocks: tuple[Block, ...] = ()
    """Their windows do not overlap."""
    common: Any = None
    """A part that is the same for every example, such as weight decay. It has no example axis."""

    @property
    def is_dense(self) -> bool:
        """Whether each example's whole gradient is built, now or when it is measured."""
        return self.dense is not None or any(b.patches and b.patches.dense for b in self.blocks)


def is_index(factor: jax.Array) -> bool:
    return bool(jnp.issubdtype(factor.dtype, jnp.integer))


def _row_products(factors: Sequence[jax.Array]) -> jax.Array:
    """The Kronecker product of the factors, position by position."""

    def pair(left: jax.Array, right: jax.Array) -> jax.Array:
        product = left[..., :, None] * right[..., None, :]
        return product.reshape(*left.shape[:-1], left.shape[-1] * right.shape[-1])

    return functools.reduce(pair, factors)


def _contract(
    term: Term, layout: Layout, precision: Any, weight: jax.Array | None
) -> tuple[jax.Array, list[int]]:
    """Sums a term over examples and positions. Returns [G, ...] and the order of its factors."""
    sizes = [layout.size(k) for k in range(len(term))]
    floats = {k: factor for k, factor in enumerate(term) if not is_index(factor)}
    if weight is not None:
        smallest = min(floats, key=lambda k: (sizes[k], k))
        floats[smallest] = floats[smallest] * weight[..., None]
    if len(floats) < len(term):
        (hot,) = set(range(len(term))) - set(floats)
        if len(floats) == 1 or sizes[hot] > max(sizes[k] for k in floats):
            rows = _row_products(list(floats.values()))
            stack = lax.broadcasted_iota(term[hot].dtype, term[hot].shape, 1)
            table = jnp.zeros((rows.shape[1], sizes[hot], rows.shape[-1]), rows.dtype)
            total = table.at[stack, term[hot]].add(rows, mode="drop", wrap_negative_indices=False)
            return total, [hot, *floats]
        # Few rows of large values, such as a choice among experts: one product is cheaper.
        floats[hot] = jax.nn.one_hot(term[hot], sizes[hot], dtype=jnp.result_type(*floats.values()))
    if len(floats) == 1:
        return floats[0].sum((0, 2)), [0]
    # XLA copies the left operand to transpose it, so the largest factor goes on the right.
    last = max(floats, key=lambda k: (sizes[k], k))
    others = sorted(set(floats) - {last})
    left, right = _row_products([floats[k] for k in others]), floats[last]
    left, right = (x.astype(jnp.promote_types(left.dtype, right.dtype)) for x in (left, right))
    if left.shape[1] == 1:
        left, right = (x.reshape(x.shape[0] * x.shape[2], x.shape[3]) for x in (left, right))
        total = lax.dot_general(left, right, (((0,), (0,)), ((), ())), precision)[None]
    else:
        total = lax.dot_general(left, right, (((0, 2), (0, 2)), ((1,), (1,))), precision)
    return total, [*others, last]


def term_sum(
    term: Term, layout: Layout, precision: Any = None, weight: jax.Array | None = None
) -> jax.Array:
    """The sum of a term over its examples, in the shape of its window.

    `weight`, shaped [B, G, T], scales each position.
    """
    total, order = _contract(term, layout, precision, weight)
    places = [
        place
        for owner in (STACK, *order)
        for place, (other, _) in enumerate(layout.segments)
        if other == owner
    ]
    total = total.reshape([layout.segments[place][1] for place in places])
    return total.transpose([places.index(p) for p in range(len(places))]).reshape(layout.shape)


def assemble(
    windows: Sequence[tuple[Layout, jax.Array]], shape: tuple[int, ...], dtype: Any
) -> jax.Array:
    """Adds up windows into an array of the given shape."""
    parts = []
    for layout, value in windows:
        edges = zip(layout.start, layout.shape, shape, strict=True)
        padding = [(start, full - start - size, 0) for start, size, full in edges]
        value = value.astype(dtype)
        parts.append(value if layout.shape == shape else lax.pad(value, dtype.type(0), padding))
    return functools.reduce(operator.add, parts) if parts else jnp.zeros(shape, dtype)


def widen(factor: jax.Array) -> jax.Array:
    """Casts a float array to at least float32."""
    return factor if is_index(factor) or factor.itemsize >= 4 else factor.astype(jnp.float32)


def expand(gradient: Gradient, examples: int, dtype: Any) -> jax.Array:
    """The gradients as one array [B, *shape]."""
    if gradient.dense is not None:
        return gradient.dense.astype(dtype)

    def one(blocks: tuple[Block, ...]) -> jax.Array:
        windows = [
            (block.layout, term_sum(tuple(widen(f)[None] for f in term), block.layout, "highest"))
            for block in blocks
            for term in block.terms
        ]
        total = assemble(windows, gradient.shape, working_dtype(dtype))
        if gradient.common is not None:
            total = total + gradient.common.astype(total.dtype)
        return total.astype(dtype)

    return jax.vmap(one, axis_size=examples)(tuple(b.in_full() for b in gradient.blocks))


def working_dtype(*dtypes: Any) -> Any:
    """The dtype of norms, sums and noise: float64 if any of `dtypes` is, and float32 otherwise."""
    wide = any(jnp.dtype(dtype).itemsize > 4 for dtype in dtypes)
    return jnp.dtype(jnp.float64 if wide else jnp.float32)
