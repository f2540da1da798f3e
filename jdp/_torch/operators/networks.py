"""Convolutions, pooling, normalisation and the cross-entropy."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdp._torch.operators.table import Result, rule, widened
from jdp._types import Array, Function

Sizes = tuple[int, ...]


def _by_channel(vector: Array, rank: int) -> Array:
    """Shaped to go with [batch, channel, ...]."""
    return vector.reshape(1, -1, *[1] * (rank - 2))


def _per_axis(sizes: Sizes, rank: int) -> np.ndarray:
    return np.broadcast_to(sizes, rank)


@rule("convolution")
def convolution(
    out: Result,
    x: Array,
    kernel: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    rank = x.ndim - 2
    steps, low, gaps = (_per_axis(sizes, rank) for sizes in (stride, padding, dilation))
    high, spread = low, np.ones(rank, int)
    if transposed:  # This is a plain convolution of the spread-out input with the mirrored kernel.
        window = kernel.shape[2:]
        kernel = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
        kernel = jnp.flip(kernel.reshape(out.shape[1], -1, *window), range(2, 2 + rank))
        low = gaps * (np.array(window) - 1) - low
        high = low + _per_axis(output_padding, rank)
        steps, spread = spread, steps
    pads = list(zip(low.tolist(), high.tolist(), strict=True))
    y = lax.conv_general_dilated(
        x, kernel, steps.tolist(), pads, spread.tolist(), gaps.tolist(), feature_group_count=groups
    )
    return y if bias is None else y + _by_channel(bias, y.ndim)


def _pooled(out: Result, x: Array, start: float, join: Function, *geometry: np.ndarray) -> Array:
    """Joins the entries of each window. With `ceil_mode`, the last may hang over the edge."""
    window, steps, low, gaps = geometry
    rank = len(window)
    reach = (np.array(out.shape[-rank:]) - 1) * steps + (window - 1) * gaps + 1
    high = np.maximum(reach - low - x.shape[-rank:], 0)
    outer = [1] * (x.ndim - rank)
    pads = [(0, 0)] * len(outer) + list(zip(low.tolist(), high.tolist(), strict=True))
    shape, strides, dilation = (outer + sizes.tolist() for sizes in (window, steps, gaps))
    result: Array = lax.reduce_window(x, start, join, shape, strides, pads, None, dilation)
    return result


def _max_pool(
    rank: int,
    out: Result,
    x: Array,
    window: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Array:
    geometry = (_per_axis(sizes, rank) for sizes in (window, stride or window, padding, dilation))
    return _pooled(out, x, -math.inf, lax.max, *geometry)


def _average_pool(
    rank: int,
    out: Result,
    x: Array,
    window: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Array:
    geometry = [_per_axis(sizes, rank) for sizes in (window, stride or window, padding, (1,))]
    total = _pooled(out, widened(x), 0.0, lax.add, *geometry)
    if divisor:
        return total / divisor
    counts = np.ones((), total.dtype)
    for n, results, size, step, pad, _ in zip(
        x.shape[-rank:], out.shape[-rank:], *geometry, strict=True
    ):
        starts = np.arange(results) * step - pad
        first, last = (-pad, n + pad) if count_include_pad else (0, n)
        counts = np.multiply.outer(counts, (starts + size).clip(None, last) - starts.clip(first))
    return total / jnp.broadcast_to(counts.astype(total.dtype), out.shape)


def _adaptive_pool(reduce: Function, out: Result, x: Array, sizes: Sizes) -> Array:
    x = widened(x)
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        n = x.shape[axis]
        if n % size == 0:
            x = reduce(x.reshape(*x.shape[:axis], size, -1, *x.shape[axis + 1 :]), axis + 1)
        else:
            bounds = [(i * n // size, math.ceil((i + 1) * n / size)) for i in range(size)]
            windows = [lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in bounds]
            x = jnp.stack([reduce(window, axis) for window in windows], axis)
    return x


def _first_largest(x: Array, axis: int) -> Array:
    """As `jnp.max`, but of entries that tie, the first gets the whole gradient."""
    return jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis).squeeze(axis)


for _rank in 2, 3:  # PyTorch pools a sequence as an image of one row.
    rule(f"max_pool{_rank}d_with_indices", results=1)(functools.partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    rule(f"_adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_pool, jnp.mean))
    rule(f"adaptive_max_pool{_rank}d", results=1)(functools.partial(_adaptive_pool, _first_largest))


def _standardised(x: Array, axes: Sequence[int], eps: float) -> Array:
    x = widened(x)
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + eps)


def _affine(x: Array, weight: Array | None, bias: Array | None, shaped: Function) -> Array:
    x = x if weight is None else x * shaped(weight)
    return x if bias is None else x + shaped(bias)


@rule("native_layer_norm", results=1)
def layer_norm(
    out: Result, x: Array, shape: Sizes, weight: Array | None, bias: Array | None, eps: float
) -> Array:
    y = _standardised(x, range(x.ndim - len(shape), x.ndim), eps)
    # Spread as in `entrywise._multiply`, and widened first so that its gradient is a wide sum.
    return _affine(y, weight, bias, lambda vector: jnp.broadcast_to(widened(vector), x.shape))


@rule("native_group_norm", results=1)
def group_norm(
    out: Result, x: Array, weight: Array | None, bias: Array | None, *rest: int
) -> Array:
    batch, _, _, groups, eps = rest
    y = _standardised(x.reshape(batch, groups, -1), [2], eps).reshape(x.shape)
    return _affine(y, weight, bias, lambda vector: _by_channel(vector, x.ndim))


@rule("native_batch_norm", results=1)
def batch_norm(
    out: Result,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> Array:
    shaped = functools.partial(_by_channel, rank=x.ndim)
    if training:  # `InstanceNorm` is written so.
        y = _standardised(x, [0, *range(2, x.ndim)], eps)
    else:
        y = (widened(x) - shaped(mean)) * lax.rsqrt(shaped(widened(variance)) + eps)
    return _affine(y, weight, bias, shaped)


@rule("_softmax")
def softmax(out: Result, x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.softmax(widened(x), dim)


@rule("_safe_softmax")
def safe_softmax(out: Result, x: Array, dim: int, dtype: object = None) -> Array:
    """A row that is masked throughout gives zeros, as a query in the left padding does."""
    x = widened(x)
    largest = lax.stop_gradient(x.max(dim, keepdims=True))
    is_masked = largest == -jnp.inf
    weights = jnp.exp(x - jnp.where(is_masked, 0, largest))
    return weights / jnp.where(is_masked, 1, weights.sum(dim, keepdims=True))


@rule("_log_softmax")
def log_softmax(out: Result, x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(widened(x), dim)


@rule("nll_loss_forward nll_loss2d_forward", results=1)
def nll_loss(
    out: Result, scores: Array, labels: Array, weight: Array | None, reduction: int, ignored: int
) -> Array:
    axis, counts = min(1, scores.ndim - 1), labels != ignored
    labels = jnp.where(counts, labels, 0)
    picked = jnp.take_along_axis(widened(scores), jnp.expand_dims(labels, axis), axis).squeeze(axis)
    weights = jnp.where(counts, 1 if weight is None else weight[labels], 0).astype(picked.dtype)
    losses = jnp.where(counts, -picked * weights, 0)
    return (losses, losses.sum() / weights.sum(), losses.sum())[reduction]  # None, mean or sum.
