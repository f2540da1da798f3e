"""Draw the JSON file that `run.py` writes as a chart, with one panel for each model."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from contenders import CONTENDERS, MODELS
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS, PEER, INK = "#1565c0", "#b4bcc6", "#222222"


def _absence(row: dict[str, Any]) -> str:
    return row["skipped"].partition(":")[0].partition(",")[0] if "skipped" in row else "failed"


def _panel(axes: Axes, model: str, rows: dict[str, Any], contenders: list[str]) -> None:
    measured = [row for row in rows.values() if "ratio" in row]
    longest = max([1, *(row["ratio_quartiles"][1] for row in measured)])
    for y, name in enumerate(contenders):
        row = rows.get(name, {"skipped": "not run"})
        if "ratio" in row:
            ratio, (low, end) = row["ratio"], row["ratio_quartiles"]
            axes.barh(y, ratio, 0.68, color=OURS if name == "jdp" else PEER)
            axes.plot([low, end], [y, y], color=INK, linewidth=1)
            text = f"{ratio:.{2 if ratio < 10 else 0}f}×"
            style: dict[str, Any] = {"color": OURS, "weight": "bold"} if name == "jdp" else {}
        else:
            text, end, style = _absence(row), 1, {"color": "#666666", "style": "italic"}
        axes.annotate(
            text, (max(end, 1), y), (4, 0), textcoords="offset points", va="center", **style
        )
    axes.axvline(1, color=INK, linewidth=0.8, linestyle=(0, (3, 2)))
    axes.set(xlim=(0, 1.25 * longest), ylim=(len(contenders) - 0.45, -0.55), xticks=[])
    axes.set_yticks(range(len(contenders)), [CONTENDERS[name].label for name in contenders])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title(model, loc="left", weight="bold")
    if measured:
        baseline = f"1× = {1e3 * measured[0]['baseline_seconds']:.3g} ms"
        if measured[0]["baseline_seconds"] >= 0.9995:
            baseline = f"1× = {measured[0]['baseline_seconds']:.3g} s"
        axes.set_title(baseline, loc="right", size=9, color="#666666")


def draw(report: dict[str, Any]) -> Figure:
    results, machine = report["results"], report["hardware"]
    models = [model for model in MODELS if model in results]
    contenders = [name for name in CONTENDERS if any(name in results[m] for m in models)]
    lines = math.ceil(len(models) / 3)
    height = 1 + lines * (0.7 + 0.32 * len(contenders))
    figure = Figure(figsize=(11, height), dpi=130, layout="constrained")
    figure.set_layout_engine("constrained", hspace=0.1, wspace=0.06, w_pad=0.1, h_pad=0.08)
    for i, model in enumerate(models):
        axes = figure.add_subplot(lines, min(3, len(models)), i + 1)
        _panel(axes, model, results[model], contenders)

    device = machine["device"]
    if machine["platform"] == "cpu":
        device += f", {machine['cores']} cores"
    figure.suptitle(
        "Time of a private training step over the non-private JAX step (shorter is better)", size=14
    )
    figure.supxlabel(
        "Medians and quartiles; each peer at its fastest setting. The dashed line is the "
        f"non-private step, and each panel has its own scale.\n{device}",
        size=9,
        color="#666666",
    )
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", nargs="?", type=Path, default=Path(__file__).with_name("results.json")
    )
    parser.add_argument("--out", type=Path, help="default: a PNG beside the results")
    args = parser.parse_args()
    draw(json.loads(args.results.read_text())).savefig(args.out or args.results.with_suffix(".png"))
