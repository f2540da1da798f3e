"""The large workloads: `estimate` their cost on any machine, or `measure` it on a GPU or TPU.

`estimate` runs nothing. It counts each traced step's products and memory traffic at an H100's peak
rates, checks that the step lowers for cuda and tpu, and asks this machine's compiler for its
temporary memory. JAX Privacy is included if it is installed.
"""

import argparse
import importlib.util
import io
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import counting
import jax
from contenders import CLIP, Update, against_non_private, non_private, with_jax_privacy, with_jdp
from jax.sharding import AbstractDevice, AbstractMesh
from large_workloads import LARGE_WORKLOADS
from timing import COLUMNS, Skipped, cells, isolated, print_table, problem
from workloads import Workload

H100 = AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100", None, "cuda"))
ESTIMATES = ("Time in products", "Bytes moved", "Products and traffic", "Temporary GiB")


def per_layer(workload: Workload, **options: Any) -> Any:
    import jdp

    if "layers" not in workload.params or not hasattr(jdp.PerLayer, "stacked"):
        raise Skipped("no stacked layers")
    stacked = {name: name == "layers" for name in workload.params}
    return with_jdp(workload, jdp.PerLayer(CLIP, stacked=stacked), **options)


CONTENDERS: dict[str, Callable[..., Any]] = {"jdp": with_jdp, "jdp-stacked": per_layer}
if importlib.util.find_spec("jax_privacy"):
    CONTENDERS["jax-privacy"] = partial(with_jax_privacy, microbatch_size=None)


def shapes_of(build: Callable[[], Workload]) -> Workload:
    """A workload with the shapes of its arrays in their place."""
    losses = []

    def arrays() -> Any:
        loss, *rest = build()
        losses.append(loss)
        return rest

    params, batch = jax.eval_shape(arrays)
    return Workload(losses[0], params, batch)


def _figures(update: Update, tx: Any, workload: Workload, *, memory: bool) -> list[float]:
    args = workload.params, jax.eval_shape(tx.init, workload.params), workload.batch
    with jax.sharding.use_abstract_mesh(H100):
        total = counting.count(update, *args)
    traced = jax.jit(update).trace(*args)
    for platform in ("cuda", "tpu"):
        traced.lower(lowering_platforms=(platform,))
    held = traced.lower().compile().memory_analysis().temp_size_in_bytes if memory else 0
    both = total.seconds + total.bytes / counting.BYTES_PER_SECOND
    return [total.seconds, total.bytes, both, held]


def estimate(model: str, contender: str, memory: bool) -> dict[str, Any]:
    workload, make = shapes_of(LARGE_WORKLOADS[model]), partial(_figures, memory=memory)
    *own, held = CONTENDERS[contender](workload, make=make)
    *plain, plain_held = non_private(workload, make=make)
    ratios = [f"{x / y:.2f}×" for x, y in zip(own, plain, strict=True)]
    return {"cells": ratios + [f"{held / 2**30:.1f} / {plain_held / 2**30:.1f}"] * memory}


def measure(model: str, contender: str, seconds: float) -> dict[str, Any]:
    if jax.default_backend() == "cpu":
        raise Skipped("JAX found no GPU or TPU")
    result = against_non_private(LARGE_WORKLOADS[model](), CONTENDERS[contender], seconds)
    return {"cells": cells(result)}


def _check_out(commit: str, folder: str) -> None:
    """Has the processes that follow import the jdp of another commit."""
    command = ["git", "archive", commit, "jdp"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        sys.exit(f"No jdp at commit {commit}: {archive.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    sys.path.insert(0, folder)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["estimate", "measure"])
    parser.add_argument("--models", nargs="+", choices=LARGE_WORKLOADS, default=LARGE_WORKLOADS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--commit", help="of jdp; by default, the installed one")
    parser.add_argument("--no-memory", action="store_true", help="estimate without compiling")
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each row")
    args = parser.parse_args(argv)
    is_estimate = args.mode == "estimate"
    task, option = (estimate, not args.no_memory) if is_estimate else (measure, args.seconds)
    results = []

    def rows() -> Iterator[list[str]]:
        for model in args.models:
            for contender in args.contenders:
                results.append(result := isolated(task, model, contender, option))
                yield [model, contender, *result.get("cells", [problem(result)])]

    with tempfile.TemporaryDirectory() as folder:
        if args.commit:
            _check_out(args.commit, folder)
        print(
            "Estimates, not runs," if is_estimate else "Measured,", "beside the non-private step:"
        )
        print_table(["Model", "Contender", *(ESTIMATES if is_estimate else COLUMNS)], rows())
    return int(any("failed" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())
