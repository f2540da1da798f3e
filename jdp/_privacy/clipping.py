"""Clipping rules, and the clipped sum of a batch's gradients."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jdp import _checks
from jdp._factored import measure
from jdp._factored.blocks import working_dtype
from jdp._factored.convert import joint_norm
from jdp._factored.nodes import PerExample, shared_mask

# Outside this range, float32 could not hold the noise or the coefficients to full precision.
SMALLEST, LARGEST = 1e-30, 1e30


def _norm(name: str, value: Any) -> float:
    result = _checks.number(name, value)
    if not SMALLEST <= result <= LARGEST:
        raise ValueError(f"{name} must lie between {SMALLEST} and {LARGEST}, but it is {value!r}.")
    return result


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class PerLayer:
    """Clips each parameter, or each group of parameters, to a norm of its own.

    Args:
        clip: One number, which applies to every leaf separately; or a prefix of the parameter
            tree with a number for each subtree, whose leaves are clipped together.

    Guarantee:
        The bound is the root of the sum of the groups' squared norms: c√L for L leaves at c.
    """

    clip: Any

    def __post_init__(self) -> None:
        def check(path: Any, value: Any) -> float:
            return _norm(f"PerLayer's clip{jax.tree_util.keystr(path)}", value)

        if not jax.tree.leaves(self.clip):
            raise ValueError(f"PerLayer needs a number or a tree of numbers, not {self.clip!r}.")
        object.__setattr__(self, "clip", jax.tree.map_with_path(check, self.clip))

    def _identity(self) -> Any:
        values, structure = jax.tree.flatten(self.clip)
        return tuple(values), structure

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PerLayer) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"PerLayer({self.clip!r})"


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
    return _norm("clip", clip)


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


def _groups(rule: Rule, structure: Any) -> list[tuple[list[int], float]]:
    """The leaves that are clipped together, with the norm of each such group."""
    places = list(range(structure.num_leaves))
    if isinstance(rule, Automatic):
        return [(places, rule.norm)]
    if isinstance(rule, Adaptive):
        return [(places, rule.initial)]
    if not isinstance(rule, PerLayer):
        return [(places, rule)]
    if isinstance(rule.clip, float):
        return [([place], rule.clip) for place in places]
    prefix: Any
    norms, prefix = jax.tree.flatten(rule.clip)
    try:
        subtrees = prefix.flatten_up_to(structure.unflatten(places))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"PerLayer's tree must be a prefix of the parameters, but it is {prefix} and they are "
            f"{structure}."
        ) from error
    groups = zip(map(jax.tree.leaves, subtrees), norms, strict=True)
    return [(members, norm) for members, norm in groups if members]


def total_bound(rule: Rule, structure: Any) -> float:
    """The L2 bound on one example's contribution. For `Adaptive`, the first one."""
    return math.hypot(*(norm for _, norm in _groups(rule, structure)))


def clip_and_sum(
    nodes: list[PerExample], structure: Any, rule: Rule, bound: Any
) -> tuple[list[jax.Array], jax.Array]:
    """Each leaf's sum of clipped gradients, and the sum of the votes on an adaptive threshold.

    Guarantee:
        One row changes the sums by at most `bound`, within 0.1%, and the votes by at most ½. A
        row that is masked, or has a non-finite entry in any leaf, adds nothing to the sums.
    """
    groups, mask = _groups(rule, structure), shared_mask(nodes)
    dtype = working_dtype(*(node._slot.dtype for node in nodes))
    measured = [measure.measure(node._gradient, len(mask), dtype) for node in nodes]
    norms = [joint_norm([measured[place].norms for place in members]) for members, _ in groups]
    usable = mask & jnp.isfinite(jnp.stack(norms)).all(0)
    sums = {}
    for (members, limit), norm in zip(groups, norms, strict=True):
        limit = bound.astype(dtype) if isinstance(rule, Adaptive) else limit
        if isinstance(rule, Automatic):
            scale = limit / (norm + rule.stability)
        else:
            scale = jnp.where(norm > limit, limit / norm, 1)
        # A subnormal coefficient could round upwards by much more than 0.1%.
        scale = jnp.where(usable & (scale >= jnp.finfo(dtype).tiny) & (scale < jnp.inf), scale, 0)
        sums.update({p: measure.weighted_sum(measured[p], scale) for p in members})
    votes = jnp.zeros((), jnp.float32)
    if isinstance(rule, Adaptive):
        ballots = jnp.where(norms[0] <= bound.astype(dtype), jnp.float32(0.5), jnp.float32(-0.5))
        votes = jnp.where(mask, ballots, 0).sum()
    return [sums[place] for place in range(len(nodes))], votes


def next_bound(rule: Adaptive, bound: jax.Array, votes: jax.Array, batch_size: float) -> jax.Array:
    """The next threshold, from the noisy votes and the public batch size."""
    unclipped = votes / batch_size + 0.5
    moved = bound * jnp.exp(-rule.learning_rate * (unclipped - rule.quantile))
    return jnp.clip(moved, SMALLEST, LARGEST)
