"""The rule for a convolution that computes a kernel's gradient.

Such a convolution slides the output's gradient over the input. It is a product between that
gradient and the input's patches, summed over the output's positions.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jdp._gradients import cost, pack
from jdp._gradients.lazy import Declined, Label, Settings, Term, Value, axis_of, extent, factor
from jdp._gradients.rules.shapes import Params

# The dense gradient is faster from patches too, while they are at most this many times the size
# of the convolution's operands and result.
_PATCH_GROWTH = 16


def _patches(params: Params, lhs: jax.Array, window: list[Label], out: list[Label]) -> jax.Array:
    """What each result position reads, as [feature, *window, *out, batch]."""
    batch, feature, *spatial = params["dimension_numbers"].lhs_spec
    lhs = lhs.transpose(feature, *spatial, batch)
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    widths = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in edges), (0, 0, 0)]
    lhs = lax.pad(lhs, lhs.dtype.type(0), widths)
    for i in reversed(range(len(spatial))):
        stride, dilation = params["window_strides"][i], params["rhs_dilation"][i]
        reach = (window[i].size - 1) * dilation + 1
        starts = range(0, out[i].size * stride, stride)
        slices = [lax.slice_in_dim(lhs, s, s + reach, dilation, axis=1 + i) for s in starts]
        lhs = jnp.stack(slices, axis=1 + len(spatial))
    return lhs


def convolution(
    params: Params, xs: list[Value], ys: list[Value], settings: Settings
) -> list[Value]:
    (lhs, rhs), (y,) = (x.array for x in xs), ys
    _, rhs_spec, out_spec = params["dimension_numbers"]
    window = [Label(rhs.shape[axis]) for axis in rhs_spec[2:]]
    out = [Label(y.array.shape[axis]) for axis in out_spec[2:]]
    # In the forward pass, and in an input's gradient, the right operand is the kernel.
    is_kernel = xs[1].common and (
        extent(window) <= extent(out) or lhs.shape[params["dimension_numbers"].lhs_spec[0]] == 1
    )
    if settings.grouping or y.common or is_kernel or not lhs.size or not rhs.size:
        raise Declined
    if not jnp.issubdtype(lhs.dtype, jnp.floating):
        raise Declined

    feature_groups, batch_groups = params["feature_group_count"], params["batch_group_count"]
    group = Label(feature_groups * batch_groups)
    summed, rows = Label(rhs.shape[rhs_spec[1]]), Label(y.array.shape[out_spec[0]])
    columns = Label(rhs.shape[rhs_spec[0]] // group.size)
    positions = summed.size * extent(window)
    patch_entries = group.size * positions * extent(out) * rows.size
    entries, size = patch_entries + rhs.size, y.array.size
    tracked = cost.worth_tracking(entries, size)
    modest = group.size == 1 and patch_entries <= _PATCH_GROWTH * (lhs.size + rhs.size + size)
    why = None if tracked else cost.too_large(positions, entries, size)
    if not (tracked or modest):
        raise Declined(why)

    if feature_groups > 1:
        left = [group, summed, *window, *out, rows]
    else:
        left = [summed, *window, *out, group, rows]
    right = [summed, *window, group, columns]
    patches = _patches(params, factor(lhs, ()).array, window, out)
    cotangent = factor(rhs, ()).array.transpose(*rhs_spec[1:], rhs_spec[0])
    factors = tuple(
        factor(array.reshape([label.size for label in labels]), labels)
        for array, labels in ((patches, left), (cotangent, right))
    )
    in_order = [axis_of(rows), axis_of(group, columns), *map(axis_of, out)]
    axes = tuple(in_order[out_spec.index(axis)] for axis in range(len(out_spec)))
    term = Term(factors, axes, (0,) * len(axes), precision=params["precision"])
    array = pack.evaluate([term], y.array) if modest else y.array
    return [y._replace(array=array, terms=(term,) if tracked else None, why=why)]
