"""Operators that treat each entry by itself, and random draws."""

import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from jdp._torch.operators.table import Number, Result, cast, rule, wide, widened
from jdp._types import Array, Function

Term: TypeAlias = Array | Number


def _abs(x: Array) -> Array:
    """PyTorch's slope at zero is 0, and JAX's is 1."""
    return x * jnp.sign(x) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.abs(x)


def _clamp(x: Array, low: Array | None, high: Array | None) -> Array:
    """At a bound, the whole gradient goes to `x`, where `jnp.clip` would give it half."""
    x = x if low is None else jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def _multiply(x: Array, y: Array) -> Array:
    """A vector, such as a norm's scale, is first spread along all the axes of a batch of one.

    Its gradient is then summed over the first axis too. A sum of products that leaves that axis in
    takes XLA 80 times as long on a CPU.
    """
    vector, other = sorted((x, y), key=jnp.ndim)
    if vector.ndim == 1 and other.ndim > 2 and len(other) == 1:
        x, y = jnp.broadcast_arrays(x, y)
    return x * y


def _softplus(x: Array, beta: Array, threshold: Array) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _elu(x: Array, alpha: Array, scale: Array, input_scale: Array) -> Array:
    negative = jnp.where(x > 0, 0, x)  # Or the branch that is not taken could overflow.
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(negative * input_scale))


_AS_IN_NUMPY = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    cos cosh exp exp2 expm1 floor floor_divide fmax fmin fmod hypot log log10 log1p log2
    logaddexp maximum minimum reciprocal remainder sign sin sinh sqrt tan tanh trunc
"""
# These compute in the dtype of their result.
_ARITHMETIC: dict[str, Function] = {name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()} | {
    "_to_copy clone": lambda x: x,
    "_prelu_kernel leaky_relu": lambda x, slope: jnp.where(x > 0, x, slope * x),
    "copy fill": lambda _, x, *is_asynchronous: x,
    "bitwise_left_shift __lshift__": jnp.left_shift,
    "bitwise_right_shift __rshift__": jnp.right_shift,
    "clamp": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "clamp_min": lambda x, low: _clamp(x, low, None),
    "complex": lambda real, imag: real + 1j * imag,
    "digamma": special.digamma,
    "elu": _elu,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "hardtanh": lambda x, low, high: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "lgamma": special.gammaln,
    "mul": _multiply,
    "neg": jnp.negative,
    "polar": lambda size, angle: size * jnp.exp(1j * angle),
    "relu": jax.nn.relu,
    "round": jnp.round,
    "rsqrt": lax.rsqrt,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": _softplus,
    "xlogy": special.xlogy,
}
# These compute in the dtype that their operands share.
_TESTS: dict[str, Function] = {
    "abs": _abs,
    "eq": jnp.equal,
    "ge": jnp.greater_equal,
    "gt": jnp.greater,
    "isinf": jnp.isinf,
    "isnan": jnp.isnan,
    "le": jnp.less_equal,
    "logical_and": jnp.logical_and,
    "logical_not": jnp.logical_not,
    "logical_or": jnp.logical_or,
    "logical_xor": jnp.logical_xor,
    "lt": jnp.less,
    "ne": jnp.not_equal,
    "signbit": jnp.signbit,
}


def _arithmetic(function: Function, out: Result, *args: Term | None, **named: Number) -> Array:
    result: Array = function(*(x if x is None else cast(x, wide(out.dtype)) for x in args), **named)
    return result


def _test(function: Function, out: Result, *args: Term) -> Array:
    dtype = jnp.result_type(*args)
    result: Array = function(*(cast(x, dtype) for x in args))
    return result


for _apply, _table in (_arithmetic, _ARITHMETIC), (_test, _TESTS):
    for _names, _function in _table.items():
        rule(_names)(functools.partial(_apply, _function))


@rule("add")
def add(out: Result, x: Term, y: Term, alpha: Number = 1) -> Array:
    return _arithmetic(lambda x, y: x + (y if alpha == 1 else alpha * y), out, x, y)


@rule("sub")
def sub(out: Result, x: Term, y: Term, alpha: Number = 1) -> Array:
    return _arithmetic(lambda x, y: x - (y if alpha == 1 else alpha * y), out, x, y)


@rule("div")
def div(out: Result, x: Term, y: Term, *, rounding_mode: str | None = None) -> Array:
    def truncated(x: Array, y: Array) -> Array:
        return (x - jnp.fmod(x, y)) // y

    ways: dict[str | None, Function] = {"floor": jnp.floor_divide, "trunc": truncated}
    return _arithmetic(ways.get(rounding_mode, jnp.true_divide), out, x, y)


@rule("pow")
def power(out: Result, x: Term, exponent: Term) -> Array:
    if isinstance(exponent, int | float) and float(exponent).is_integer():
        return lax.integer_pow(cast(x, wide(out.dtype)), int(exponent))
    return _arithmetic(jnp.power, out, x, exponent)


@rule("gelu")
def gelu(out: Result, x: Array, *, approximate: str = "none") -> Array:
    x = widened(x)
    return jax.nn.gelu(x) if approximate == "tanh" else x * (1 + lax.erf(x * 0.5**0.5)) / 2


@rule("log_sigmoid_forward", results=1)
def log_sigmoid(out: Result, x: Array) -> Array:
    return jax.nn.log_sigmoid(widened(x))


@rule("where")
def where(out: Result, condition: Array, x: Term, y: Term) -> Array:
    return jnp.where(condition, cast(x, out.dtype), cast(y, out.dtype))


@rule("masked_fill")
def masked_fill(out: Result, x: Array, mask: Array, value: Term) -> Array:
    return jnp.where(mask, cast(value, out.dtype), x)


@rule("stop_gradient")
def stop_gradient(out: Result, x: Array) -> Array:
    return lax.stop_gradient(x)


@rule("view_as_complex")
def view_as_complex(out: Result, x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@rule("view_as_real")
def view_as_real(out: Result, x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


# `draws.py` writes every other distribution in terms of these three.


@rule("rand", is_random=True)
def rand(out: Result, size: object) -> Term:
    if out.key is None:
        return 0.5
    return jax.random.uniform(out.key, out.shape, out.dtype)


@rule("randn", is_random=True)
def randn(out: Result, size: object) -> Term:
    if out.key is None:
        return 0.0
    return jax.random.normal(out.key, out.shape, wide(out.dtype))


@rule("bernoulli", is_random=True)
def bernoulli(out: Result, chance: Array) -> Term:
    if out.key is None:
        return chance
    return jax.random.bernoulli(out.key, widened(chance), out.shape)
