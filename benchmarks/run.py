"""Time a private training step in jdp and its peers, each beside the non-private JAX step.

Prints a Markdown table, and writes JSON and a chart. A run of some models or contenders updates
their rows in the JSON file and keeps the rest. The peers are optional: install `jax-privacy`, and
`opacus` with `torch`.
"""

import argparse
import contextlib
import gc
import importlib.metadata
import importlib.util
import json
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil
from contenders import CONTENDERS, MODELS, batch_size, non_private, warm_up
from timing import (
    COLUMNS,
    Step,
    attempt,
    cells,
    compare,
    isolated,
    print_table,
    problem,
    require_a_chance,
)

RESULTS = Path(__file__).with_name("results.json")
NOT_INSTALLED = {"skipped": "not installed"}
PACKAGES = ("jdp-jax", "jax", "jaxlib", "flax", "optax", "jax-privacy", "opacus", "torch")


def hardware() -> dict[str, Any]:
    """Describes the machine. It starts JAX's backend, so call it through `isolated`."""
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line.partition(":")[2].strip() for line in lines if "model name" in line)
        # Virtual machines give very different processors one name.
        flags = next(line for line in lines if line.startswith("flags")).split()
        cpu += next(f" ({name.upper()})" for name in ("avx512f", "avx2") if name in flags)
    device = jax.devices()[0]
    return {
        "platform": device.platform,
        "device": cpu if device.platform == "cpu" else device.device_kind,
        "cpu": cpu,
        "cores": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": platform.system(),
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def measure_settings(
    model: str, contender: str, names: Sequence[str], seconds: float
) -> dict[str, Any]:
    """Times each named setting for `seconds`, beside the non-private step."""
    workload = MODELS[model]()
    warm_up(non_private)
    baseline = non_private(workload)
    sizes = {
        "batch_size": batch_size(workload),
        "parameter_bytes": sum(x.nbytes for x in jax.tree.leaves(workload.params)),
    }

    results: dict[str, dict[str, Any]] = {}

    def one(build: Callable[..., Step]) -> dict[str, Any]:
        gc.collect()  # Frees what the previous setting held.
        if contender == "opacus":  # It compiles nothing, and needs to know which twin to build.
            step = build(workload, model)
        else:
            warm_up(build)
            step = build(workload)
        if times := [result["seconds"] for result in results.values() if not problem(result)]:
            require_a_chance(step, min(times))
        return compare(baseline, step, seconds) | sizes

    for name in names:
        results[name] = attempt(one, CONTENDERS[contender].settings[name])
    return results


def fastest(settings: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The result of the fastest setting or, if none ran, of the first, with all under it."""
    best = min(settings, key=lambda name: settings[name].get("ratio", float("inf")))
    row = {**settings[best], "setting": best}
    return {**row, "settings": settings} if len(settings) > 1 else row


def measure(model: str, contender: str, seconds: float) -> dict[str, Any]:
    _, module, names = CONTENDERS[contender]
    if importlib.util.find_spec(module) is None:
        return NOT_INSTALLED
    seconds /= len(names)
    settings = isolated(measure_settings, model, contender, list(names), seconds)
    if problem(settings) and len(names) > 1:  # One setting ended the process: spare the others.
        settings = {}
        for name in names:
            alone = isolated(measure_settings, model, contender, [name], seconds)
            settings[name] = alone.get(name, alone)
    elif problem(settings):
        settings = dict.fromkeys(names, settings)
    for name, result in settings.items():
        print(f"{model}, {contender}, {name}: {cells(result)[0]}", file=sys.stderr)
    return {**fastest(settings), "versions": versions()}


def print_results(results: dict[str, dict[str, Any]]) -> None:
    rows, notes = [], []
    for model in filter(results.__contains__, MODELS):
        for contender in filter(results[model].__contains__, CONTENDERS):
            row, label = results[model][contender], CONTENDERS[contender].label
            for name, result in row.get("settings", {}).items():
                if problem(result):
                    notes.append(f"- {model}, {label} ({name}): {problem(result)}")
            if "settings" in row and not problem(row):
                label += f" ({row['setting']})"
            rows.append([model, label, *cells(row)])
    print_table(["Model", "Contender", *COLUMNS], rows)
    print("\nA pair is the contender's figure / that of the non-private JAX step timed beside it.")
    if notes:
        print("", *notes, sep="\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--out", type=Path, default=RESULTS, help="the chart goes beside it")
    parser.add_argument(
        "--seconds", type=float, default=8, help="of timing, for each contender on each model"
    )
    args = parser.parse_args(argv)

    machine = isolated(hardware)
    if problem(machine):
        parser.error(f"JAX could not start: {problem(machine)}")
    report = {"hardware": machine, "results": {}}
    if args.out.exists():
        try:
            report = json.loads(args.out.read_text())
            previous = report["hardware"]
        except (ValueError, KeyError, TypeError):
            parser.error(f"{args.out} is not a file of results. Give another --out.")
        if previous != machine:
            parser.error(f"{args.out} is from other hardware, {previous}. Give another --out.")
    args.out.parent.mkdir(parents=True, exist_ok=True)

    failed = False
    for model in args.models:
        rows = report["results"].setdefault(model, {})
        for contender in args.contenders:
            row = measure(model, contender, args.seconds)
            if row == NOT_INSTALLED and "ratio" in rows.get(contender, {}):
                print(f"{model}, {contender}: not installed; its old row stays", file=sys.stderr)
                continue
            failed |= any("failed" in result for result in (row, *row.get("settings", {}).values()))
            rows[contender] = row
            args.out.write_text(json.dumps(report, indent=1) + "\n")

    print_results(report["results"])
    if importlib.util.find_spec("matplotlib") is None:
        print("No chart: matplotlib is not installed.", file=sys.stderr)
    else:
        import chart

        chart.draw(report).savefig(args.out.with_suffix(".png"))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
