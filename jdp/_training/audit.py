"""An empirical lower bound on ε from one run (Steinke, Nasr and Jagielski, arXiv:2305.08846)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jdp import _checks
from jdp._factored.batch import Records
from jdp._gradients.losses import average_views
from jdp._gradients.per_example import per_example_grad
from jdp._privacy import clipping, sources, streams
from jdp._privacy.plan import Plan
from jdp._privacy.report import round_up
from jdp._privacy.state import PrivatizeState, on_host, parts
from jdp._privacy.users import by_user
from jdp._training import power

_STRENGTH = 100  # A canary's norm, over the clip norm.
_RECORDS = 3  # The most that one user holds.


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Audit:
    """What an audit found: with this `confidence`, the true ε at `delta` is `epsilon` or more."""

    epsilon: float
    claimed: float
    delta: float
    confidence: float
    correct: int
    guesses: int
    canaries: int
    ceiling: float = math.inf
    """The bound that this audit would have found for a mechanism with no noise at all."""

    @property
    def conclusive(self) -> bool:
        """Whether the audit was able to exceed the claim."""
        return max(self.ceiling, self.epsilon) > self.claimed

    @property
    def passed(self) -> bool:
        """Whether the claim stood a test that could have refuted it. That is not proof."""
        return self.conclusive and self.epsilon <= self.claimed

    def __repr__(self) -> str:
        verdict, relation = ("passed", "within") if self.passed else ("FAILED", "above")
        advice = ""
        if not self.conclusive:
            verdict, relation = "inconclusive", "against"
            advice = (
                f" Even with no noise they could show only ε ≥ {_round_down(self.ceiling)}. Audit "
                "the same mechanism at a smaller ε or δ, or with more canaries and guesses."
            )
        return (
            f"Audit {verdict}: ε ≥ {_round_down(self.epsilon)} with "
            f"{100 * self.confidence:g}% confidence, {relation} the claimed ε = "
            f"{round_up(self.claimed)} at δ = {round_up(self.delta)}. {self.correct:,} of "
            f"{self.guesses:,} guesses were right, among {self.canaries:,} canaries.{advice}"
        )


def _round_down(value: float) -> str:
    return f"{np.floor(1000 * value) / 1000:g}"


class _Numbers(sources.Source):
    """Row i holds the number i, up to a ceiling. It takes no memory, whatever its length."""

    def __init__(self, length: int, ceiling: int):
        self._length, self._ceiling = length, ceiling

    def __len__(self) -> int:
        return self._length

    def take(self, positions: np.ndarray) -> np.ndarray:
        return np.minimum(positions, self._ceiling).astype(np.int32)


def _data(plan: Plan, canaries: int) -> sources.Source:
    """Each unit's canary number, which is `canaries` for the units that have none."""
    numbers = _Numbers(plan.dataset_size, canaries)
    if plan.unit != "user":
        return numbers
    users = np.arange(plan.dataset_size)
    owners = np.repeat(users, 1 + users % _RECORDS)
    return by_user(numbers.take(owners), owners, max_records=_RECORDS)


def _both(first: Any, second: Any) -> Any:
    """The least tree that two trees are prefixes of, with the leaves of the first."""
    if jax.tree_util.all_leaves([first]) or jax.tree_util.all_leaves([second]):
        return jax.tree.map(lambda _: first, second)
    return jax.tree.map(_both, first, second, is_leaf=lambda node: node is not first)


def _leaves(rule: clipping.Rule, count: int) -> tuple[Any, list[float]]:
    """Parameters for the rule, and the norm that a clipped canary has in each leaf or layer."""
    if not isinstance(rule, clipping.PerLayer):
        bound = clipping.total_bound(clipping.groups_of(rule, 0))
        return [jnp.zeros(count, jnp.float32)] * 2, [bound / math.sqrt(2)] * 2
    norms = _both(rule.clip, rule.stacked)
    norms = [norms] * 2 if isinstance(norms, float) else norms
    flags = _both(rule.stacked, norms)
    params = jax.tree.map(lambda flag: jnp.zeros((2, count) if flag else count, jnp.float32), flags)
    return params, jax.tree.leaves(norms)


def _evidence(plan: Plan, update: np.ndarray) -> np.ndarray:
    """One step's evidence for each canary, if updates go along gradients, and if against them."""
    if not np.isfinite(update).all():
        raise ValueError("The transformation gave an update that is not finite.")
    # The update's own spread stands in for that of the noise, which need not be what is claimed.
    z = np.stack([update, -update]) / (np.sqrt(np.mean(update**2)) or 1)
    rate = plan.batch_size / plan.dataset_size
    if plan.bands > 1 or rate == 1 or plan.noise_multiplier == 0:
        return z  # Correlated noise is made to cancel in the plain sum.
    shift = min(1 / plan.noise_multiplier, 4)
    return np.logaddexp(math.log1p(-rate), math.log(rate) + shift * z - shift**2 / 2)


def audit(
    plan: Plan,
    clip: Any = 1.0,
    *,
    canaries: int | None = None,
    guesses: int | None = None,
    confidence: float = 0.95,
    views: int = 1,
    secret: int | bytes | None = None,
    transformation: optax.GradientTransformation | None = None,
) -> Audit:
    """Attacks one run of a plan, through its real sampler, clipping and noise.

    A canary is a unit whose gradient is 100 times the clip norm, in coordinates of its own. A
    coin decides whether each is in the data. The attacker sees every update, and names the
    canaries with the most evidence for them. No real data or model takes part.

    Args:
        plan: The plan whose ε is the claim. All its steps are run.
        clip: The number or rule, as for `privatize`.
        canaries: How many to plant. By default 5,000, or as many more as it takes to be able to
            exceed the claim, up to 160,000 and at most `plan.dataset_size`.
        guesses: How many to name. By default a tenth, or more if the claim needs it. Choose it
            before seeing any result.
        confidence: The confidence of the lower bound.
        views: Above one, the loss is random and goes through `average_views`.
        secret: Fixes the coins and the batches, and the noise of the default transformation.
        transformation: A mechanism to audit in place of `plan.privatize(clip)`. It gets the
            result of `per_example_grad`, which `to_dense` turns into arrays.

    Returns:
        A printable result, with the lower bound `epsilon`, the plan's ε as `claimed`, `passed`,
        `conclusive`, `ceiling`, and the counts `correct`, `guesses` and `canaries`.

    Guarantee:
        A mechanism that keeps the plan's (ε, δ) fails with chance at most `1 - confidence`.
        Passing proves nothing: the audit finds gross faults, not an ε that is a little too low.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a jdp.Plan, but it is a {type(plan).__name__}.")
    size = plan.dataset_size
    canaries = None if canaries is None else _checks.integer("canaries", canaries)
    guesses = None if guesses is None else _checks.integer("guesses", guesses)
    confidence = _checks.probability("confidence", confidence)
    if (canaries or 0) > size:
        raise ValueError(
            f"canaries must be at most the plan's dataset_size ({size}), not {canaries}."
        )
    if (guesses or 0) > (canaries or size):
        raise ValueError(f"guesses must be at most canaries ({canaries or size}), not {guesses}.")
    rate, level = plan._event(1).sampling_rate, 1 - confidence
    sampled = 1 - (1 - rate) ** (plan.steps / plan.bands)
    count, guesses = power.choose(
        canaries,
        guesses,
        size=size,
        sampled=sampled,
        claim=plan.epsilon,
        delta=plan.delta,
        level=level,
    )
    params, weights = _leaves(clipping.as_rule(clip), count)

    def loss(params: Any, number: jax.Array, key: jax.Array) -> Any:
        pairs = zip(weights, jax.tree.leaves(params), strict=True)
        strength = _STRENGTH * (jax.random.uniform(key, minval=1, maxval=2) if views > 1 else 1)
        return strength * sum(weight * leaf[..., number].sum() for weight, leaf in pairs)

    grad = per_example_grad(average_views(loss, views))
    own = plan.privatize(clip, secret=secret)
    tx = own if transformation is None else transformation

    @jax.jit
    def step(state: Any, batch: Any) -> Any:
        return tx.update(grad(params, batch, key=jax.random.key(0)), state, params)

    state = tx.init(params)
    is_planned = any(np.any(part.plan) for part in parts(state, PrivatizeState))
    sampler = state if is_planned else own.init(params)
    key = on_host(sampler).key if secret is None else streams.key_from(secret)
    coins = np.random.default_rng(streams.derive(key, streams.Stream.CANARIES)).random(count) < 0.5
    present = np.append(coins, False)

    scores, seen = np.zeros((2, count)), np.zeros(count + 1, bool)
    for batch in map(plan._loader(_data(plan, count), sampler, None, None), range(plan.steps)):
        examples = batch.examples
        numbers = examples.values[:, 0] if isinstance(examples, Records) else examples
        # Masking removes a unit. A zero gradient would not: it votes on an adaptive threshold.
        mask = batch.mask & present[numbers]
        seen[numbers[mask]] = True
        updates, state = step(state, batch.replace(mask=mask))
        rows = [
            np.asarray(x, np.float64).reshape(-1, count).sum(0) for x in jax.tree.leaves(updates)
        ]
        scores += _evidence(plan, np.dot(weights, rows))
    if is_planned:
        plan._read(state)  # Raises if batches were refused, which would pass for privacy.

    named = np.argsort(-max(scores, key=np.sum), kind="stable")[:guesses]
    correct = int(coins[named].sum())
    return Audit(
        epsilon=power.lower_bound(count, guesses, correct, plan.delta, level),
        ceiling=power.ceiling(count, guesses, int(seen.sum()), plan.delta, level),
        claimed=plan.epsilon,
        delta=plan.delta,
        confidence=confidence,
        correct=correct,
        guesses=guesses,
        canaries=count,
    )
