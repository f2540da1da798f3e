"""Clipping rules, and the groups of parameters that each clips together."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef, keystr

from jdp import _checks

# Outside this range, float32 could not hold the noise or the coefficients to full precision.
SMALLEST, LARGEST = 1e-30, 1e30

Shape = tuple[int, ...]


def _norm(name: str, value: Any) -> float:
    result = _checks.number(name, value)
    if not SMALLEST <= result <= LARGEST:
        raise ValueError(f"{name} must lie between {SMALLEST} and {LARGEST}, but it is {value!r}.")
    return result


def _limit(name: str, value: object) -> float:
    """A norm to clip to, or infinity for none."""
    return math.inf if _checks.is_infinite(value) else _norm(name, value)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class PerLayer:
    """Clips each parameter, or each group of parameters, to a norm of its own.

    Args:
        clip: One number, which applies to every leaf separately; or a prefix of the parameter
            tree with a number for each subtree, whose leaves are clipped together.
        stacked: Marks the leaves whose leading axis counts separate layers, as under a scan: a
            bool for all, or a prefix of the parameter tree. Each layer is clipped alone. `fit`
            and `clipped_grad` then finish each layer inside the backward pass, and free its
            factors at once. So where any leaf is stacked, a gradient that is not finite drops the
            example from that layer or group only.

    Guarantee:
        The bound is the root of the sum of the groups' squared norms, with a stacked group counted
        once for each layer: c√L for L of them at c.
    """

    clip: Any
    stacked: Any = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        def check(path: Any, value: Any) -> float:
            return _limit(f"PerLayer's clip{keystr(path)}", value)

        def flag(path: jax.tree_util.KeyPath, value: object) -> bool:
            if not isinstance(value, bool | np.bool_):
                raise TypeError(
                    f"PerLayer's stacked{keystr(path)} must be True or False, but it is {value!r}."
                )
            return bool(value)

        if not jax.tree.leaves(self.clip):
            raise ValueError(f"PerLayer needs a number or a tree of numbers, not {self.clip!r}.")
        flags = jax.tree.map_with_path(flag, self.stacked)
        object.__setattr__(self, "clip", jax.tree.map_with_path(check, self.clip))
        object.__setattr__(self, "stacked", flags if any(jax.tree.leaves(flags)) else False)

    def _identity(self) -> Any:
        values, structure = jax.tree.flatten((self.clip, self.stacked))
        return tuple(values), structure

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PerLayer) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        stacked = "" if self.stacked is False else f", stacked={self.stacked!r}"
        return f"PerLayer({self.clip!r}{stacked})"


@dataclasses.dataclass(frozen=True)
class Automatic:
    """Scales every gradient g to `norm · g / (‖g‖ + stability)` (Bu et al., arXiv:2206.07136).

    There is no threshold to tune: `norm` only rescales the learning rate.

    Guarantee:
        The bound is `norm`.
    """

    norm: float = 1.0
    stability: float = 0.01

    def __post_init__(self) -> None:
        object.__setattr__(self, "norm", _norm("norm", self.norm))
        object.__setattr__(self, "stability", _norm("stability", self.stability))


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """Moves the threshold towards a quantile of the norms (Andrew et al., arXiv:1905.03871).

    Args:
        initial: The first threshold.
        quantile: The share of gradients that should pass unclipped.
        learning_rate: Each step multiplies the threshold by
            `exp(-learning_rate · (noisy share unclipped − quantile))`.
        count_noise: The standard deviation of the noise on the count. It must exceed half the
            noise multiplier σ. The default is the larger of a twentieth of the batch and 2.5σ.

    Guarantee:
        The bound is the current threshold. Each example votes ±½, and the gradient's noise
        multiplier rises to `(σ⁻² − (2 · count_noise)⁻²)^-½`, so that gradient and count together
        cost what σ costs.
    """

    initial: float = 0.1
    quantile: float = 0.5
    learning_rate: float = 0.2
    count_noise: float | None = None

    def __post_init__(self) -> None:
        checked = {
            "initial": _norm("initial", self.initial),
            "quantile": _checks.probability("quantile", self.quantile),
            "learning_rate": _checks.number("learning_rate", self.learning_rate),
        }
        if self.count_noise is not None:
            checked["count_noise"] = _checks.number("count_noise", self.count_noise)
        for name, value in checked.items():
            object.__setattr__(self, name, value)


Rule = float | PerLayer | Automatic | Adaptive


def as_rule(clip: Any) -> Rule:
    if isinstance(clip, PerLayer | Automatic | Adaptive):
        return clip
    if isinstance(clip, dict | list | tuple | type):
        raise TypeError(
            "clip must be a number, or a rule such as jdp.PerLayer(tree) or jdp.Automatic(), but "
            f"it is {clip!r}."
        )
    return _limit("clip", clip)


def is_unbounded(rule: Rule) -> bool:
    return math.inf in jax.tree.leaves(rule.clip if isinstance(rule, PerLayer) else rule)


def split_noise(rule: Rule, noise_multiplier: float, batch_size: float) -> tuple[float, float]:
    """The gradient's noise multiplier, and the standard deviation of the noise on the count."""
    if not isinstance(rule, Adaptive) or noise_multiplier == 0:
        return noise_multiplier, 0.0
    count_noise = rule.count_noise or max(batch_size / 20, 2.5 * noise_multiplier)
    if 2 * count_noise <= noise_multiplier:
        raise ValueError(
            f"Adaptive's count_noise is {count_noise}, so the count alone would spend the whole "
            f"budget. At noise_multiplier={noise_multiplier:.4g} it must exceed "
            f"{noise_multiplier / 2:.4g}; leave it out for a good value."
        )
    return (noise_multiplier**-2 - (2 * count_noise) ** -2) ** -0.5, count_noise


class Group(NamedTuple):
    """Leaves that are clipped together, by their places in the parameter tree."""

    members: tuple[int, ...]
    norm: float
    layers: int | None = None
    """If the leaves are stacked, the number of layers, each of which is clipped alone."""


def _subtrees(name: str, tree: Any, structure: PyTreeDef) -> list[tuple[tuple[int, ...], Any]]:
    """Each value in a prefix of the parameters, with the places of the leaves under it."""
    prefix: Any
    values, prefix = jax.tree.flatten(tree)
    try:
        subtrees = prefix.flatten_up_to(jax.tree.unflatten(structure, range(structure.num_leaves)))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"PerLayer's {name} must be a prefix of the parameters, but it is {prefix} and they "
            f"are {structure}."
        ) from error
    pairs = zip(map(jax.tree.leaves, subtrees), values, strict=True)
    return [(tuple(members), value) for members, value in pairs if members]


def _per_layer(rule: PerLayer, structure: PyTreeDef, shapes: Sequence[Shape]) -> list[Group]:
    def name(place: int) -> str:
        paths = jax.tree.leaves_with_path(jax.tree.unflatten(structure, range(len(shapes))))
        return f"params{keystr(paths[place][0])}"

    layers: list[int | None] = [None] * len(shapes)
    for members, is_stacked in _subtrees("stacked", rule.stacked, structure):
        for place in members if is_stacked else ():
            if not shapes[place]:
                raise ValueError(
                    f"{name(place)} is a scalar, so it has no axis of layers. Give PerLayer's "
                    "stacked a tree that is False for it."
                )
            layers[place] = shapes[place][0]
    if isinstance(rule.clip, float):
        return [Group((place,), rule.clip, count) for place, count in enumerate(layers)]
    found = []
    for members, norm in _subtrees("tree", rule.clip, structure):
        for first, other in ((members[0], place) for place in members):
            if layers[other] != layers[first]:
                one, two = (
                    f"{name(p)} " + ("is not stacked" if n is None else f"has {n} layers")
                    for p, n in ((first, layers[first]), (other, layers[other]))
                )
                raise ValueError(
                    f"{one} and {two}, so PerLayer cannot clip them together. Give each a number "
                    "of its own in clip."
                )
        found.append(Group(members, norm, layers[members[0]]))
    return found


def groups(rule: Rule, structure: PyTreeDef, shapes: Sequence[Shape]) -> list[Group]:
    """What a rule clips together, in parameters of this structure and these shapes."""
    if isinstance(rule, PerLayer):
        return _per_layer(rule, structure, shapes)
    everything = tuple(range(len(shapes)))
    if isinstance(rule, Automatic):
        return [Group(everything, rule.norm)]
    return [Group(everything, rule.initial if isinstance(rule, Adaptive) else rule)]


def groups_of(rule: Rule, params: Any) -> list[Group]:
    leaves, structure = jax.tree.flatten(params)
    return groups(rule, structure, list(map(np.shape, leaves)))


def total_bound(found: Sequence[Group]) -> float:
    """The L2 bound on one example's contribution. For `Adaptive`, the first one."""
    return math.hypot(*(g.norm * math.sqrt(1 if g.layers is None else g.layers) for g in found))


def next_bound(rule: Adaptive, bound: jax.Array, votes: jax.Array, batch_size: float) -> jax.Array:
    """The next threshold, from the noisy votes and the public batch size."""
    unclipped = votes / batch_size + 0.5
    moved = bound * jnp.exp(-rule.learning_rate * (unclipped - rule.quantile))
    return jnp.clip(moved, SMALLEST, LARGEST)
