"""`fit`: private training in one call."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any, Literal

import jax
import optax
from jax.sharding import Mesh

from jdp import _checks, _slips
from jdp._privacy import sampling, sources
from jdp._privacy import state as private_state
from jdp._privacy.plan import Plan
from jdp._privacy.report import Report, round_up
from jdp._training import arguments, identity, placement, preflight, processes, settings, sizing
from jdp._training.loop import Loop
from jdp._training.microbatches import clipped_grad
from jdp._training.progress import Bar, Progress
from jdp._training.step import Room, Step


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FitResult:
    """What `fit` returns.

    Attributes:
        params: The trained parameters, which may be published.
        epsilon: The ε spent, at the plan's δ.
        report: The guarantee in full, which may be published.
        opt_state: The state of `optax.chain(plan.privatize(clip), optimizer)`. It holds the
            secret, so it must not be published.
    """

    params: Any
    epsilon: float
    report: Report
    opt_state: Any

    def __repr__(self) -> str:
        size = sum(leaf.size for leaf in jax.tree.leaves(self.params))
        return (
            f"FitResult(params=<{size:,} values>, epsilon={round_up(self.epsilon)}, "
            f"report=<{self.report.steps:,} steps>, opt_state=<secret>)"
        )


def _room(plan: Plan, layout: placement.Placement, multiple: int) -> Room:
    """The rows that all but a few batches in 100,000 keep to, and the memory that is free now."""
    padded = functools.partial(
        sampling.padded_size,
        dataset_size=plan.dataset_size,
        batch_size=plan.batch_size,
        multiple=multiple,
    )
    rows = padded(min(padded(0) + 1, plan.dataset_size))
    devices = list(layout.replicated.addressable_devices)
    return Room(rows, processes.on_first(lambda: sizing.free_bytes(devices)))


def fit(
    loss: Callable[..., Any],
    params: Any,
    data: Any,
    optimizer: optax.GradientTransformation,
    plan: Plan,
    *,
    clip: Any,
    loss_takes_key: bool = False,
    microbatch_size: int | Literal["auto"] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    secret: int | bytes | None = None,
    callback: Callable[[Progress], Any] | None = None,
    progress: bool = True,
    mesh: Mesh | None = None,
    batch_axis: str | tuple[str, ...] | None = None,
) -> FitResult:
    """Trains a model with differential privacy, for all the steps of a plan.

    Args:
        loss: `loss(params, example)`, the scalar loss of one example. It may close over public
            arrays, such as frozen weights, which become arguments of the compiled step.
        params: The trainable parameters, a pytree of float arrays. They are left as they are.
        data: A pytree of arrays with a leading example axis, or any object with `__len__` and
            `__getitem__`. Every process passes all of it, and reads only its own rows.
        optimizer: The optax transformation to apply to the private gradient.
        plan: The budget, with its batch size and number of steps.
        clip: The L2 norm that each example's gradient is clipped to, or a rule: `PerLayer`,
            `Automatic` or `Adaptive`.
        loss_takes_key: Calls `loss(params, example, key)`, with a key for each example and step.
        microbatch_size: The most rows, over all devices, that are in memory at once. It changes
            neither the result nor the privacy. By default, the whole batch. "auto" takes the
            largest that fits, by the compiled step's memory and the device's, at the cost of a
            few more compilations.
        checkpoint_dir: Saves the run here, and resumes the one that is here already. A finished
            run is returned without another step. Checkpoints hold the secret.
        checkpoint_every: The steps between saves. By default a tenth of the plan, or 1000 if that
            is fewer. The last step is saved too, and so is the one at which SIGTERM stops the run,
            or Ctrl-C or an exception stops a run of one process.
        secret: Fixes the sampling, the noise and the model's keys, for experiments. Whoever
            knows it can remove the noise. By default it comes from the operating system.
        callback: Called after each step, in every process, with a `Progress`, which has `.step`,
            `.params` and `.epsilon`. Its result is ignored.
        progress: Whether process 0 shows a bar with the ε spent.
        mesh: The devices to train on. By default, the mesh that `params` lie on, or the one in
            force, or all devices if there are several processes, or else one device. Parameters
            that are split over it stay so, and the others are replicated.
        batch_axis: The axis or axes of the mesh that split the batch. By default the one named
            "data", "batch", "dp" or "fsdp", or else the first.

    Guarantee:
        The result's parameters, together with all that the callback sees, have the plan's (ε, δ)
        guarantee, provided that the loss, the optimizer and the first parameters do not depend on
        private data. If a run without `secret` is killed, the steps since its last save are taken
        again with new noise. What the callback saw of the lost ones is not covered, and the
        resumed run warns of it.
    """
    arguments.check(loss, params, optimizer, plan, callback)
    arguments.check_loss(loss, loss_takes_key)
    if checkpoint_every is None:
        checkpoint_every = min(math.ceil(plan.steps / 10), 1000)
    elif checkpoint_dir is None:
        raise ValueError(f"checkpoint_every is {checkpoint_every}, but checkpoint_dir is not set.")
    save_every = _checks.integer("checkpoint_every", checkpoint_every)
    size = arguments.microbatch_size(microbatch_size)
    privatize = plan.privatize(clip, secret=secret)
    callback = None if callback is None else settings.as_now(callback)

    with settings.own(), contextlib.ExitStack() as stack:
        source = sources.as_source(data, plan.dataset_size)
        layout = placement.choose(params, mesh, batch_axis)
        processes.check_same(
            {
                "plan": (plan._fingerprint, plan.delta),
                "clip": clip,
                "secret": secret,
                "length of data": len(source),
                "microbatch_size": microbatch_size,
                "checkpoint_dir or checkpoint_every": checkpoint_dir is not None and save_every,
                "value of params": params,
            }
        )
        plan._check_data(source)
        multiple = layout.row_multiple(size)
        room = _room(plan, layout, multiple) if microbatch_size == "auto" else None

        params = layout.put(params, "params", copy=True)
        with layout.context():
            state = privatize.init(params), arguments.optimizer_state(optimizer, params)
        state = layout.put(state, "The optimizer state", copy=True)

        saved, bar = None, None
        if checkpoint_dir is not None:
            from jdp._training import checkpoints  # Importing orbax takes a second.

            run = identity.describe(plan, clip, optimizer, params, state, source)
            saved = stack.enter_context(checkpoints.opened(checkpoint_dir, run))
            params, state = saved.resume(params, state)
            plan._ledger[private_state.on_host(state).key].lost = saved.lost
            if saved.lost.steps:
                _slips.flag(*plan._run_report(state).warnings)
        with layout.context():
            findings = preflight.check(loss, params, data, source, loss_takes_key)
        _slips.flag(*findings.public, *findings.private)
        loop = Loop(plan, params, state, saved.step if saved else 0, saved, save_every)
        del params, state  # Or the first copy would live as long as the run.
        if loop.count < plan.steps:
            step = Step(
                lambda size: clipped_grad(loss, clip, microbatch_size=size),
                optax.chain(privatize, optimizer),
                layout,
                room or size,
                takes_key=loss_takes_key,
                donate_params=callback is None,  # A callback may keep them.
            )
            load = plan._loader(source, loop.state, layout.batch_sharding, multiple)
            if progress and jax.process_index() == 0:
                bar = stack.enter_context(contextlib.closing(Bar(plan, loop.count)))
            loop.run(step, load, callback, bar)

        report = plan._run_report(loop.state)
    report = dataclasses.replace(report, warnings=(*report.warnings, *findings.public))
    return FitResult(loop.params, report.epsilon, report, loop.state)
