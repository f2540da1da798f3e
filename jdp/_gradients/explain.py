"""A table of how each parameter's gradient is held."""

import dataclasses
import html
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jdp._factored.blocks import is_index
from jdp._gradients import inputs, per_example


class Row(NamedTuple):
    """One parameter."""

    path: str
    shape: tuple[int, ...]
    form: str
    """"factored" or "dense"."""
    bytes_per_example: int
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. Print it, or read its `rows`."""

    rows: tuple[Row, ...]
    _all_dense: int

    def _cells(self) -> list[tuple[str, ...]]:
        header = ("parameter", "shape", "form", "bytes/example", "why")
        body = [
            (r.path, "×".join(map(str, r.shape)), r.form, f"{r.bytes_per_example:,}", r.reason)
            for r in self.rows
        ]
        return [header, *body]

    def _total(self) -> str:
        total = sum(row.bytes_per_example for row in self.rows)
        return f"Total: {total:,} bytes an example, against {self._all_dense:,} for vmap(grad)."

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        template = "{:<%d}  {:<%d}  {:<%d}  {:>%d}  {}" % tuple(widths[:4])  # noqa: UP031
        return "\n".join([*(template.format(*row) for row in cells), self._total()])

    def _repr_html_(self) -> str:
        lines = [
            "".join(f"<{tag} style='text-align:left'>{html.escape(cell)}</{tag}>" for cell in row)
            for i, row in enumerate(self._cells())
            for tag in ["td" if i else "th"]
        ]
        return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table><p>{self._total()}</p>"


def explain(
    loss: Callable[..., Any], params: Any, batch: Any, *, key: Any = None, has_aux: bool = False
) -> Explanation:
    """Shows the form of each parameter's gradient, what it costs, and why.

    It takes the arguments of `per_example_grad`, and only traces: it reads shapes, not values.

    Returns:
        A printable table. Each of its `rows` has a `path`, `shape`, `form` ("factored" or
        "dense"), `bytes_per_example` and `reason`.
    """
    inputs.check_params(params)
    reasons: list[str] = []

    def gradients(params: Any, batch: Any, key: Any) -> Any:
        result = per_example.compute(loss, has_aux, params, inputs.unpack(batch, key)[0])
        reasons[:] = result.reasons.values()
        return list(result.gradients.values())

    found = jax.eval_shape(gradients, params, batch, key)
    rows, all_dense = [], 0
    for (path, leaf), g, why in zip(jax.tree.leaves_with_path(params), found, reasons, strict=True):
        arrays = jax.tree.leaves((g.dense, g.blocks))
        size = sum(int(np.prod(x.shape[1:])) * x.dtype.itemsize for x in arrays)
        if g.deferred:
            size = int(np.prod(g.shape)) * max(x.dtype.itemsize for x in arrays if not is_index(x))
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "params"
        rows.append(Row(name, g.shape, "dense" if g.is_dense else "factored", size, why))
        all_dense += int(np.prod(g.shape)) * np.dtype(getattr(leaf, "dtype", "float32")).itemsize
    return Explanation(tuple(rows), all_dense)
