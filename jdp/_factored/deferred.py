"""Builds dense gradients from their factors, where that is cheaper than the model's own way."""

import functools
import math

import jax
from jax import lax

from jdp._factored import cpu, mesh, units
from jdp._factored.blocks import Block, Gradient, multiply_out
from jdp._types import Array, DTypeLike

# On a CPU, this many entries of factors, or of a convolution's patches, stay in the cache.
_CACHED_ENTRIES = 2**20


@functools.partial(jax.jit, static_argnums=1)
def multiplied_out(gradient: Gradient, dtype: DTypeLike) -> Gradient:
    """The dense form of a deferred gradient. Nothing here needs to be exact."""
    unit = gradient.unit(dtype)
    stored = unit.dtype if unit == units.BFLOAT16 else unit.accumulator

    def product(left: Array, right: Array, axes: lax.DotDimensionNumbers) -> Array:
        return units.product(unit, left.astype(unit.dtype), right.astype(unit.dtype), axes)

    def whole(blocks: tuple[Block, ...]) -> Array:
        one = jax.vmap(lambda blocks: multiply_out(gradient, blocks, product, stored))
        return one([block.in_full() for block in blocks])

    factors = jax.tree.leaves(gradient.blocks)
    examples = len(factors[0])
    entries = sum(math.prod(factor.shape[1:]) for factor in factors)
    entries += sum(block.patches.size for block in gradient.blocks if block.patches)
    rows = max(n for n in range(1, max(_CACHED_ENTRIES // entries, 1) + 1) if examples % n == 0)
    if rows >= examples or mesh.has_automatic_axes(factors):
        return Gradient(gradient.shape, whole(gradient.blocks))

    def in_chunks(blocks: tuple[Block, ...]) -> Array:
        def step(_: None, chunk: tuple[Block, ...]) -> tuple[None, Array]:
            return None, whole(jax.tree.map(lambda x: x[0], chunk))

        chunks = jax.tree.map(lambda x: x.reshape(-1, rows, *x.shape[1:]), blocks)
        return cpu.scan(step, None, chunks, 0)[1].reshape(examples, *gradient.shape)

    dense = lax.platform_dependent(gradient.blocks, cpu=in_chunks, default=whole)
    return Gradient(gradient.shape, dense)
