"""`fit`: the private training loop."""

import collections
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from jdp._privacy import sources
from jdp._privacy.plan import Plan
from jdp._privacy.report import Report
from jdp._training import arguments, placement
from jdp._training.microbatches import clipped_grad
from jdp._training.progress import Bar, Progress
from jdp._training.step import Step


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FitResult:
    params: Any
    epsilon: float
    report: Report
    opt_state: Any


def fit(
    loss: Callable[..., Any],
    params: Any,
    data: Any,
    optimizer: optax.GradientTransformation,
    plan: Plan,
    *,
    clip: Any,
    loss_takes_key: bool = False,
    microbatch_size: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    secret: int | bytes | None = None,
    callback: Callable[[Progress], Any] | None = None,
    progress: bool = True,
    mesh: Mesh | None = None,
    batch_axis: str | tuple[str, ...] | None = None,
) -> FitResult:
    arguments.check(loss, params, optimizer, plan, callback)
    source = sources.as_source(data, plan.dataset_size)
    gradient = clipped_grad(loss, clip, microbatch_size=microbatch_size)
    privatize = plan.privatize(clip, secret=secret)
    where = placement.choose(params, mesh, batch_axis)
    multiple = where.row_multiple(microbatch_size)
    params = where.put(params, "params", copy=True)
    state = (privatize.init(params), arguments.optimizer_state(optimizer, params))
    state = where.put(state, "state", copy=True)
    step = Step(
        gradient,
        optax.chain(privatize, optimizer),
        where,
        takes_key=loss_takes_key,
        donate_params=callback is None,
    )
    bar = Bar(plan, 0) if progress and jax.process_index() == 0 else None
    pending: collections.deque[jax.Array] = collections.deque()
    for count, batch in enumerate(
        plan.batches(source, state, sharding=where.batch_sharding, multiple_of=multiple), 1
    ):
        params, state, done = step.compiled(params, state, batch)(params, state, batch)
        pending.append(done)
        if len(pending) > 2:
            pending.popleft().block_until_ready()
        if bar:
            bar.advance()
        if callback:
            callback(Progress(plan, count, params, lambda _: None))
    if bar:
        bar.close()
    report = plan.report(state)
    return FitResult(params, report.epsilon, report, state)
