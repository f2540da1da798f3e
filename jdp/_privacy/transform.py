"""The optax transformation that clips, sums and adds noise."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from jdp import _checks, _slips
from jdp._factored import mesh
from jdp._factored.blocks import working_dtype
from jdp._factored.nodes import Clipped, shape_of, shared_mask
from jdp._privacy import clipping, noise, notes, stamps, streams, wiring
from jdp._privacy.clipped_sum import Clipper, Tally
from jdp._privacy.ledger import Ledger
from jdp._privacy.state import RULE_BITS, RULES, Note, PrivatizeState, fingerprint_words


class Terms(NamedTuple):
    """What a plan holds its transformation to."""

    fingerprint: str
    steps: int
    strategy: np.ndarray
    ledger: Ledger


@dataclasses.dataclass(frozen=True)
class _Mechanism:
    rule: clipping.Rule
    noise_multiplier: float
    """σ of the whole release. With `Adaptive`, the next two share it."""
    gradient_noise: float
    count_noise: float
    batch_size: float
    axis_name: Any
    plan: Terms | None
    key: np.ndarray | None = dataclasses.field(repr=False)

    def init(self, params: Any) -> PrivatizeState:
        leaves, bound = (
            jax.tree.leaves(params),
            clipping.total_bound(clipping.groups_of(self.rule, params)),
        )
        strategy = history = None
        if self.plan is not None and len(self.plan.strategy) > 1:
            strategy = jnp.asarray(self.plan.strategy, jnp.float32)
            dtype = working_dtype(*(jax.typeof(leaf).dtype for leaf in leaves))
            history = tuple(_empty_history(leaf, len(strategy) - 1, dtype) for leaf in leaves)
        key = streams.fresh_key(params) if self.key is None else self.key
        if self.plan is not None and isinstance(key, np.ndarray):
            self.plan.ledger.begin(key)
        return PrivatizeState(
            key=jnp.array(key),
            steps=jnp.zeros((), jnp.int32),
            refused=jnp.zeros((), jnp.int32),
            bound=jnp.array(bound, jnp.float32),
            plan=jnp.array(fingerprint_words(self.plan and self.plan.fingerprint)),
            fixed_secret=jnp.array(self.key is not None, jnp.int32),
            rule=jnp.array(RULES.index(type(self.rule)), jnp.int32),
            views=jnp.ones((), jnp.int32),
            strategy=strategy,
            history=history,
        )

    def update(
        self, updates: Any, state: PrivatizeState, params: Any = None, **extra: object
    ) -> tuple[Any, PrivatizeState]:
        del params
        nodes, structure = wiring.nodes_of(updates, self.rule)
        wiring.check_wrappers()
        wiring.check_history(nodes, state.history)
        if names := notes.side_inputs(extra):
            _slips.flag(f"update got {', '.join(f'{n}=' for n in names)}. {notes.SIDE_INPUT}")
            state = state._replace(rule=state.rule | Note.SIDE_INPUT.value)
        if self.plan is not None:
            wiring.check_origin(nodes, self.plan.fingerprint)
        axes = wiring.summed_axes(nodes, self.axis_name)
        if mesh.varying_axes(state.key):
            raise ValueError("Inside shard_map, the optimizer state must be replicated: use P().")
        specs = [node._slot.spec for node in nodes]
        history = state.history and tuple(PartitionSpec(None, *spec) for spec in specs)
        state_specs = jax.tree.map(lambda _: PartitionSpec(), state)._replace(history=history)
        # Only explicit axes say which leaves are split alike.
        layouts = list(range(len(nodes))) if mesh.has_automatic_axes(nodes) else specs
        release = functools.partial(self._release, structure, axes, layouts)
        leaves, state = mesh.automatically(release, (specs, state_specs), nodes, state)
        return structure.unflatten(leaves), state

    def _release(
        self, structure: Any, axes: Any, layouts: list[Any], nodes: list[Any], state: PrivatizeState
    ) -> tuple[list[jax.Array], PrivatizeState]:
        is_adaptive = isinstance(self.rule, clipping.Adaptive)
        first = nodes[0]
        groups = clipping.groups(self.rule, structure, list(map(shape_of, nodes)))
        bound: Any = state.bound if is_adaptive else clipping.total_bound(groups)
        if isinstance(first, Clipped):
            sums, counts = [node._total for node in nodes], first._counts
            if is_adaptive:
                bound = first._bound
            else:
                # Whatever scales or adds the float leaves of these sums changes their bound too.
                # They would no longer keep to the one that the noise is for.
                intact = (jnp.stack([node._bound for node in nodes]) == np.float32(bound)).all()
                sums = [jnp.where(intact, total, jnp.nan) for total in sums]
        else:
            clip = Clipper(self.rule, groups, working_dtype(*(n._slot.dtype for n in nodes)), bound)
            totals, counts = clip(dict(enumerate(n._gradient for n in nodes)), shared_mask(nodes))
            sums = [totals[place] for place in range(len(nodes))]
        if axes:
            sums, counts = jax.lax.psum((sums, counts), axes)
            # `pmap(tx.init)` draws a secret for each device, and each would release its own sum.
            is_first = jax.lax.axis_index(axes) == 0
            state = state._replace(key=jax.lax.psum(jnp.where(is_first, state.key, 0), axes))

        tally = Tally.of(counts)
        votes = tally.votes
        nonce: Any
        accepted, nonce = None, (0, 0)
        if self.plan is not None:
            accepted, nonce = stamps.inspect(first._origin, state.key, state.steps, axes)
            accepted &= state.steps < self.plan.steps
            accepted &= (state.plan == fingerprint_words(self.plan.fingerprint)).all()

        after = state._replace(
            steps=state.steps + 1,
            # A plan does not vouch for a run in which plain `privatize` took a step.
            plan=jnp.zeros_like(state.plan) if self.plan is None else state.plan,
            rule=state.rule & ~RULE_BITS | notes.of_step(tally) | RULES.index(type(self.rule)),
            views=jnp.full_like(state.views, first._slot.views),
        )
        if self.noise_multiplier:
            key = streams.derive(state.key, streams.Stream.NOISE, state.steps, nonce)
            if self.key is None:
                key = streams.apart(key, jax.lax.stop_gradient(sums))
            like = [*sums, votes] if is_adaptive else sums
            draws = noise.standard_normal(key, like, self.noise_multiplier, [*layouts, None])
            if is_adaptive:
                votes = votes + self.count_noise * draws.pop()
            if state.history is not None:
                pairs = zip(draws, state.history, strict=True)
                rows = [noise.correlate(z, past, state.strategy, state.steps) for z, past in pairs]
                draws = [row for row, _ in rows]
                after = after._replace(history=tuple(past for _, past in rows))
            std = jnp.asarray(self.gradient_noise * bound, sums[0].dtype)
            sums = [total + std * z for total, z in zip(sums, draws, strict=True)]
        if isinstance(self.rule, clipping.Adaptive):
            bound = clipping.next_bound(self.rule, bound, votes, self.batch_size)
        after = after._replace(bound=jnp.asarray(bound, jnp.float32))

        leaves = [
            (total / self.batch_size).astype(node._slot.dtype)
            for total, node in zip(sums, nodes, strict=True)
        ]
        if accepted is None:
            return leaves, after
        refusal = ([jnp.zeros_like(x) for x in leaves], state._replace(refused=state.refused + 1))
        return jax.tree.map(functools.partial(jnp.where, accepted), (leaves, after), refusal)


def _empty_history(leaf: Any, rows: int, dtype: Any) -> jax.Array:
    """Zeros for `rows` copies of a leaf, split over devices as the leaf is."""
    shape = (rows, *jnp.shape(leaf))
    is_traced = isinstance(leaf, jax.core.Tracer)
    sharding = mesh.explicit_sharding(leaf) if is_traced else getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return jnp.zeros(shape, dtype)
    stacked = NamedSharding(sharding.mesh, PartitionSpec(None, *sharding.spec))
    if is_traced:
        return jnp.zeros(shape, dtype, out_sharding=stacked)
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=stacked)()


def transformation(
    clip: Any,
    noise_multiplier: float,
    batch_size: float,
    secret: Any,
    axis_name: Any,
    plan: Terms | None = None,
) -> optax.GradientTransformationExtraArgs:
    rule = clipping.as_rule(clip)
    if noise_multiplier and clipping.is_unbounded(rule):
        raise ValueError(
            f"clip must be finite, but it is {clip!r}. An infinite clip goes only with "
            "noise_multiplier=0, to compare with ordinary training."
        )
    if isinstance(rule, clipping.Adaptive) and plan is not None and len(plan.strategy) > 1:
        raise ValueError(
            "Adaptive clipping cannot be combined with bands > 1: the analysis of correlated "
            "noise needs one bound for all steps. Use a fixed clip or jdp.Automatic()."
        )
    key = None if secret is None else streams.key_from(secret)
    shares = clipping.split_noise(rule, noise_multiplier, batch_size)
    mechanism = _Mechanism(rule, noise_multiplier, *shares, batch_size, axis_name, plan, key)
    # Plain functions compare by identity, as a static field of a Flax TrainState needs.
    return optax.GradientTransformationExtraArgs(
        functools.partial(_Mechanism.init, mechanism),
        functools.partial(_Mechanism.update, mechanism),
    )


def privatize(
    *,
    clip: Any,
    noise_multiplier: float,
    expected_batch_size: float,
    secret: int | bytes | None = None,
    axis_name: Any = None,
) -> optax.GradientTransformation:
    """Clips each example's gradient, sums, adds Gaussian noise and divides by a public number.

    Put it first in `optax.chain`. Prefer `Plan.privatize`, which also checks the batches and
    keeps the account; this one is for a loader of your own.

    Args:
        clip: The L2 norm that each example's gradient is clipped to, or a rule: `PerLayer`,
            `Automatic` or `Adaptive`.
        noise_multiplier: The noise's standard deviation over the rule's total bound. Zero gives
            no privacy, and is for debugging.
        expected_batch_size: The divisor. It must not be the size of the batch at hand.
        secret: Fixes the noise, for experiments. Whoever knows it can remove the noise. By
            default, each `init` draws one from the operating system.
        axis_name: Inside `shard_map`, the axis or axes that the batch is split along.

    Returns:
        A transformation that takes the result of `per_example_grad`, or of `clipped_grad` with
        the same `clip`. Its state holds the secret.

    Guarantee:
        Each update is a Gaussian mechanism with this multiplier, for adding or removing one row.
        For `jdp.accounting.epsilon` to describe the run, you must see to it that each record
        enters each batch independently with the stated probability, at most once, and that this
        choice stays secret; that every update is counted; and that no state is used twice, since
        one state always gives the same noise.
    """
    return transformation(
        clip,
        _checks.number("noise_multiplier", noise_multiplier, allow_zero=True),
        _checks.number("expected_batch_size", expected_batch_size),
        secret,
        axis_name,
    )
