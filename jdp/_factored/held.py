"""Fixes the values of gradients, so that a norm and the sum that relies on it read the same bits.

A compiler may compute an array again for each reader, and round it differently each time. Where
its terms cancel, the two versions can differ by any factor.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jdp._factored import cpu, mesh, rounding, units
from jdp._factored.blocks import Block, Gradient, is_index
from jdp._factored.deferred import multiplied_out
from jdp._factored.units import Unit
from jdp._types import Array, DTypeLike, PyTreeDef

Result = TypeVar("Result")

# The length that a shared part's direction is given, within a factor of two. Its entries then lie
# in the range of float16.
DIRECTION = 2.0**12


class Shared(NamedTuple):
    """A part that is the same for every example, as a power of two times an operand."""

    scale: Array
    """A scalar. If examples have multiples of their own, it is those, [B, ...]."""
    direction: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Held:
    """A `Gradient` as its unit reads it. From here on, these values are the gradient."""

    dense: Array | None
    blocks: tuple[Block, ...]
    common: Shared | None
    mask: Array | None
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    unit: Unit = dataclasses.field(metadata={"static": True})
    looped: bool = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stored:
    """An array in the shape that its maker gave it, so that fixing it takes no copy."""

    array: Array
    axis: int = dataclasses.field(metadata={"static": True})
    """Where the examples are, perhaps merged with the axes after them."""
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """Without that merging."""

    @classmethod
    def of(cls, array: Array, axis: int, merged: int) -> "_Stored":
        array = array.swapaxes(0, axis)
        shape, rows = array.shape, math.prod(array.shape[axis : axis + merged])
        array = array.reshape(*shape[:axis], rows, *shape[axis + merged :])
        return cls(lax.optimization_barrier(array), axis, shape)

    def value(self) -> Array:
        return self.array.reshape(self.shape).swapaxes(0, self.axis)


@jax.jit
def _zeroed(stored: _Stored, bad: Array) -> _Stored:
    flags = lax.broadcast_in_dim(bad, stored.shape, (stored.axis,)).reshape(stored.array.shape)
    zeroed = lax.select(flags, jnp.zeros_like(stored.array), stored.array)
    return dataclasses.replace(stored, array=zeroed)


def _all_zeroed(arrays: list[_Stored], bad: list[Array]) -> list[_Stored]:
    return list(map(_zeroed, arrays, bad))


@jax.custom_jvp
def _zeroed_if_needed(arrays: list[_Stored], bad: list[Array], needed: Array) -> list[_Stored]:
    """The same in place, by a loop that nearly always takes no step."""
    start = needed, mesh.vary(arrays, mesh.varying_axes(needed))
    end = lax.while_loop(lambda s: s[0], lambda s: (s[0] & False, _all_zeroed(s[1], bad)), start)
    return end[1]


@_zeroed_if_needed.defjvp
def _zeroed_jvp(
    primals: tuple[list[_Stored], list[Array], Array], tangents: tuple[list[_Stored], ...]
) -> tuple[list[_Stored], list[_Stored]]:
    return _zeroed_if_needed(*primals), _all_zeroed(tangents[0], primals[1])


def _shared(array: Array, unit: Unit) -> Shared:
    array = array.astype(unit.accumulator)
    length = rounding.length(array, 0, array.dtype)
    length = jnp.maximum(length / DIRECTION, rounding.tiny(array.dtype))
    scale = lax.reduce_precision(length, jnp.finfo(array.dtype).nexp, 0)
    return Shared(scale, units.operand(unit, array / scale))


def _multiples(array: Array, scales: Array, unit: Unit) -> Shared:
    """The same, with a power of two for each column that has a scale of its own."""
    array, sizes = array.astype(unit.accumulator), scales.shape[1:]
    lengths = rounding.length(rounding.by_column(array, sizes), 1, array.dtype).reshape(sizes)
    powers = jnp.maximum(lengths / DIRECTION, rounding.tiny(array.dtype))
    powers = lax.reduce_precision(powers, jnp.finfo(array.dtype).nexp, 0)
    own = scales.astype(array.dtype) * jnp.where(lengths == 0, 0, powers)[None]
    return Shared(own, units.operand(unit, array / powers))


def _mask(array: Array, unit: Unit) -> Array:
    return jnp.clip(array.astype(unit.accumulator), -1, 1)


def _fixed(function: Callable[..., Result], *args: Array | Unit) -> Result:
    return lax.optimization_barrier(cpu.apart(functools.partial(function, *args)))


class Holder:
    """Holds gradients for a sum in `dtype`. A factor that several share stays one array."""

    def __init__(self, gradients: Sequence[Gradient], dtype: DTypeLike):
        self._gradients = [multiplied_out(g, dtype) if g.deferred else g for g in gradients]
        self._units = [gradient.unit(dtype) for gradient in self._gradients]
        self._common: list[Shared | None] = []
        self._masks: list[Array | None] = []
        self._stored: dict[tuple[int, Unit], _Stored] = {}
        self._readers: dict[tuple[int, Unit], list[int]] = {}
        for place, (gradient, unit) in enumerate(zip(self._gradients, self._units, strict=True)):
            self._masks.append(
                None if gradient.mask is None else _fixed(_mask, gradient.mask, unit)
            )
            self._common.append(None)
            if gradient.common is not None and gradient.scales is not None:
                self._common[place] = own = _fixed(
                    _multiples, gradient.common, gradient.scales, unit
                )
                self._readers[id(own.scale), unit] = [place]
                self._stored[id(own.scale), unit] = _Stored.of(own.scale, 0, 1)
            elif gradient.common is not None:
                self._common[place] = _fixed(_shared, gradient.common, unit)
            for array in jax.tree.leaves((gradient.dense, gradient.blocks)):
                if not is_index(array):
                    self._hold(array, place)

    def _hold(self, array: Array, place: int) -> None:
        gradient, unit = self._gradients[place], self._units[place]
        key = id(array), unit
        self._readers.setdefault(key, []).append(place)
        if key in self._stored:
            return
        if gradient.dense is not None:
            self._stored[key] = _Stored.of(array, int(gradient.looped), 1)
        else:
            axis = int(array.shape[1] > 1)
            self._stored[key] = _Stored.of(units.operand(unit, array), axis, 3 - axis)

    def _one(self, place: int, values: dict[tuple[int, Unit], Array]) -> Held:
        gradient, unit = self._gradients[place], self._units[place]
        parts = gradient.dense, gradient.blocks, self._common[place]
        dense, blocks, common = jax.tree.map(lambda x: values.get((id(x), unit), x), parts)
        return Held(
            dense, blocks, common, self._masks[place], gradient.shape, unit, gradient.looped
        )

    def read(self, function: Callable[[list[Held]], Result]) -> Result:
        """Calls a function on the held gradients."""

        def call() -> Result:
            values = {key: stored.value() for key, stored in self._stored.items()}
            return function([self._one(place, values) for place in range(len(self._gradients))])

        return cpu.apart(call)

    def without(self, bad: Array, columns: Sequence[int]) -> list[Held]:
        """The held gradients with zeros in their bad rows, since 0 × NaN would be NaN.

        Each gradient's bad rows are its column of `bad`.
        """
        readers = self._readers.items()
        versions = list(dict.fromkeys((key, columns[p]) for key, places in readers for p in places))
        each = lax.unstack(bad, 1)
        arrays, flags = [self._stored[key] for key, _ in versions], [each[c] for _, c in versions]
        cleaned = lax.platform_dependent(
            cpu=lambda: _zeroed_if_needed(arrays, flags, bad.any()),
            default=lambda: _all_zeroed(arrays, flags),
        )
        values: list[dict[tuple[int, Unit], Array]] = [{} for _ in each]
        for (key, column), stored in zip(versions, cleaned, strict=True):
            values[column][key] = stored.value()
        return [self._one(place, values[column]) for place, column in enumerate(columns)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _jitted(
    function: Callable[..., Result],
    setting: Hashable,
    structure: PyTreeDef,
    firsts: tuple[int, ...],
    arrays: dict[int, Array],
    *args: Array,
) -> Result:
    return function(jax.tree.unflatten(structure, [arrays[i] for i in firsts]), setting, *args)


def jitted(
    function: Callable[..., Result], gradients: list[Gradient], setting: Hashable, *args: Array
) -> Result:
    """`function(gradients, setting, *args)` under `jit`, with shared factors still one array."""
    structure: PyTreeDef
    leaves, structure = jax.tree.flatten(gradients)
    places: dict[int, int] = {}
    firsts = tuple(places.setdefault(id(leaf), i) for i, leaf in enumerate(leaves))
    return _jitted(function, setting, structure, firsts, {i: leaves[i] for i in firsts}, *args)
