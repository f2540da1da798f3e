"""Checks of scalar arguments, with errors that name the argument and its value."""

import math
import numbers
from typing import Any

import numpy as np


def _scalar(value: Any) -> Any:
    """Unwraps a concrete NumPy or JAX scalar."""
    if getattr(value, "shape", None) == ():
        try:
            return np.asarray(value).item()
        except TypeError:  # A tracer: the caller reports it as not being a number.
            pass
    return value


def is_infinite(value: object) -> bool:
    value = _scalar(value)
    return isinstance(value, float) and value == math.inf


def integer(name: str, value: Any, *, minimum: int = 1) -> int:
    """Returns `value` as an int, if it is a whole number of at least `minimum`."""
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be an integer, but it is {value!r}.")
    if not (math.isfinite(value) and value == math.floor(value) and float(value) >= minimum):
        raise ValueError(f"{name} must be an integer of at least {minimum}, but it is {value!r}.")
    return int(math.floor(value))  # noqa: RUF046


def number(name: str, value: Any, *, allow_zero: bool = False) -> float:
    """Returns `value` as a float, if it is finite and positive (or zero, where allowed)."""
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but it is {value!r}.")
    result = float(value)
    if not math.isfinite(result) or result < 0 or (result == 0 and not allow_zero):
        wanted = "zero or more" if allow_zero else "greater than zero"
        raise ValueError(f"{name} must be a finite number, {wanted}, but it is {value!r}.")
    return result


def probability(name: str, value: Any, *, allow_one: bool = False) -> float:
    """Returns `value` as a float, if it lies in (0, 1), or in (0, 1] where allowed."""
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but it is {value!r}.")
    result = float(value)
    if not (0 < result < 1 or (allow_one and result == 1)):
        interval = "(0, 1]" if allow_one else "(0, 1)"
        raise ValueError(f"{name} must lie in {interval}, but it is {value!r}.")
    return result
