"""What only XLA's CPU backend needs. Accelerators get the plain operations.

That backend fuses nothing into a product, and is slow to add along a leading axis: taking one slice
at a time keeps its copies small and in the cache. In JAX 0.10 it also drops barriers before it
fuses, so only a branch or a loop makes it compute an array once for all readers.

Each function here gives what the plain operation would. Where a loop changes the order of a sum,
the bounds on rounding still hold, since they allow for any order.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdp._core.factored import mesh
from jdp._types import Array, PyTree

Arrays = TypeVar("Arrays")
Carry = TypeVar("Carry")
Result = TypeVar("Result")

# Below this many entries in a slice, a loop's overhead outweighs the copies.
_WORTH_A_STEP = 2**16

# An operand of more entries than this has left the cache, and is taken a few examples at a time.
_LARGE_OPERAND = 2**22
_EXAMPLES_A_STEP = 4


def apart(function: Callable[[], Result]) -> Result:
    """Calls a function so that nothing is fused into it, or out of it.

    It runs in a branch that is always taken, though a CPU's compiler cannot tell. Other platforms
    see a constant condition, and remove it.
    """
    function = jax.jit(function)  # So that it is traced once, for its types and for the branch.
    types = jax.eval_shape(function)
    always = lax.platform_dependent(
        cpu=lambda: lax.optimization_barrier(np.True_), default=lambda: np.True_
    )
    return lax.cond(always, function, lambda: mesh.zeros_like(types))


def opaque(constants: Arrays) -> Arrays:
    """Constants that the compiler cannot fold, or write into the kernels that read them."""
    return apart(lambda: lax.optimization_barrier(constants))


def should_loop(arrays: object, axis: int) -> bool:
    """Whether a CPU is quicker to take these arrays one slice at a time along an axis."""
    leaves = jax.tree.leaves(arrays)
    steps = leaves[0].shape[axis]
    entries = sum(leaf.size for leaf in leaves)
    if steps <= 1 or entries < _WORTH_A_STEP * steps:
        return False
    # On a mesh, slicing could gather the arrays.
    return not mesh.has_automatic_axes(arrays)


def scan(
    step: Callable[[Carry, Arrays], tuple[Carry, Result]],
    carry: Carry,
    arrays: Arrays,
    axis: int,
    rows: int = 1,
) -> tuple[Carry, Result]:
    """`lax.scan` along any axis, in slices that keep that axis.

    Each slice has `rows`, which must divide the axis. Otherwise the last would overlap another.
    """
    leaves = jax.tree.leaves(arrays)
    # Narrow arrays that the loop seemed not to change would be converted to float32 ahead of it.
    # So they travel in its carry, through a barrier.
    is_narrow = any(leaf.itemsize < 4 for leaf in leaves)

    def body(state: tuple[Carry, Arrays | None], start: Array) -> tuple[PyTree, Result]:
        carry, carried = state
        carried = lax.optimization_barrier(carried)
        whole = carried if is_narrow else arrays
        part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, rows, axis), whole)
        carry, result = step(carry, part)
        return (carry, carried), result

    # Unsigned starts need no check for a negative index.
    starts = jnp.asarray(np.arange(0, leaves[0].shape[axis], rows, dtype=np.uint32))
    (carry, _), results = lax.scan(body, (carry, arrays if is_narrow else None), starts)
    return carry, results


def by_layer(function: Callable[[Arrays], Array], arrays: Arrays) -> Array:
    """`function(arrays)`, for a function that treats the leading axis of both as a stack."""
    if not should_loop(arrays, 0):
        return function(arrays)

    def looped(arrays: Arrays) -> Array:
        _, results = scan(lambda _, layer: (None, function(layer)[0]), None, arrays, 0)
        return results

    return lax.platform_dependent(arrays, cpu=looped, default=function)


def by_examples(product: Callable[[Arrays], Array], arrays: Arrays) -> Array:
    """`product(arrays)`, for a matrix product whose leading axis is a batch axis of it.

    In JAX 0.10, a float32 product first copies the whole of one operand, on one thread. For short
    sequences that takes several times as long as the product.
    """
    first = jax.tree.leaves(arrays)[0]
    is_slow = first.dtype == jnp.float32 and first.size > _LARGE_OPERAND
    # `jit` may split the examples over devices unseen, and slicing would then gather them.
    can_slice = jax.device_count() == 1 and len(first) % _EXAMPLES_A_STEP == 0
    if not (is_slow and can_slice and should_loop(arrays, 0)):
        return product(arrays)

    def looped(arrays: Arrays) -> Array:
        _, results = scan(lambda _, few: (None, product(few)), None, arrays, 0, _EXAMPLES_A_STEP)
        return lax.collapse(results, 0, 2)

    return lax.platform_dependent(arrays, cpu=looped, default=product)
