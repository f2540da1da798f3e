"""Checks of scalar arguments, with errors that name the argument and its value."""

import math
import numbers
from typing import cast

import numpy as np

_LARGEST_BOUND = 1e30


def _scalar(value: object) -> object:
    """Unwraps a concrete NumPy or JAX scalar."""
    if getattr(value, "shape", None) == ():
        try:
            return np.asarray(value).item()
        except TypeError:  # A tracer: the caller reports it as not being a number.
            pass
    return value


def _real(name: str, value: object, kind: str) -> float:
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {kind}, but it is {value!r}.")
    return cast(float, value)


def integer(name: str, value: object, *, minimum: int = 1) -> int:
    """Returns `value` as an int, if it is a whole number of at least `minimum`."""
    real = _real(name, value, "an integer")
    if not (math.isfinite(real) and real == int(real) and real >= minimum):
        raise ValueError(f"{name} must be an integer of at least {minimum}, but it is {real!r}.")
    return int(real)


def optional_integer(name: str, value: object) -> int | None:
    return None if value is None else integer(name, value)


def number(name: str, value: object, *, allow_zero: bool = False, allow_inf: bool = False) -> float:
    """Returns `value` as a float, if it is finite and positive, or else what is allowed."""
    real = _real(name, value, "a number")
    if not (0 < real < math.inf or (allow_zero and real == 0) or (allow_inf and real > 0)):
        wanted = "zero or more" if allow_zero else "greater than zero"
        raise ValueError(f"{name} must be a finite number, {wanted}, but it is {real!r}.")
    return float(real)


def probability(name: str, value: object, *, allow_one: bool = False) -> float:
    """Returns `value` as a float, if it lies in (0, 1), or in (0, 1] where allowed."""
    real = _real(name, value, "a number")
    if not (0 < real < 1 or (allow_one and real == 1)):
        raise ValueError(f"{name} must lie in (0, 1{']' if allow_one else ')'}, but it is {real}.")
    return float(real)


def bounds(name: str, value: object) -> tuple[np.ndarray, np.ndarray]:
    """Returns a pair of public limits, each a number or an array, as float64 of one shape."""
    try:
        low, high = np.broadcast_arrays(*(np.asarray(limit, float) for limit in value))  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be a pair (low, high), but it is {value!r}. Take the limits from what is "
            "public, such as the range of a scale, and never from the data."
        ) from None
    if not (np.abs([low, high]) <= _LARGEST_BOUND).all():
        raise ValueError(f"{name} must be finite, within ±{_LARGEST_BOUND}, but it is {value!r}.")
    if not (low < high).all():
        raise ValueError(f"{name} must be (low, high) with low below high, but it is {value!r}.")
    return low, high
