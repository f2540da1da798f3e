"""Shields `fit`'s own work from JAX's debugging settings, which are meant for the user's code."""

import contextlib
from collections.abc import Iterator, Sequence

import jax

_WAYS = ("host_to_device", "device_to_device", "device_to_host")
_NAMES = [*(f"transfer_guard_{way}" for way in _WAYS), "disable_jit"]


def current() -> list[object]:
    return [getattr(jax.config, f"jax_{name}") for name in _NAMES]


@contextlib.contextmanager
def applied(values: Sequence[object] = ("allow", "allow", "allow", False)) -> Iterator[None]:
    """By default, lets `fit` compile its step and move batches. It serves as a decorator too."""
    with contextlib.ExitStack() as stack:
        for name, value in zip(_NAMES, values, strict=True):
            stack.enter_context(getattr(jax, name)(value))
        yield
