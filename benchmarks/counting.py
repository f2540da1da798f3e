"""Counts a traced program's products and memory traffic, as an H100 would run it. An estimate.

A product takes its operations over the dense peak for its operands' type. For traffic, every
elementwise or rearranging operation is taken to fuse into whatever needs its result in memory: a
product, a loop, a barrier or the program's output. A reduction fuses with what it reads.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

# NVIDIA's figures for the H100 SXM, without sparsity.
HALF, TF32, FLOAT32, BYTES_PER_SECOND = 989e12, 495e12, 67e12, 3.35e12

_VIEWS = {"reshape", "squeeze", "transpose", "copy", "name", "stop_gradient"}
_KERNELS = {"dot_general", "conv_general_dilated", "sort", "scatter", "scatter-add", "cumsum"}


class Value:
    """An array, with the arrays in memory that a fused kernel would read to compute it."""

    def __init__(self, size: int, sources: Iterable["Value"] | None = None):
        self.size = size
        self.sources = frozenset([self] if sources is None else sources)


def _bytes(var: Any) -> int:
    return math.prod(var.aval.shape) * var.aval.dtype.itemsize


def _product_seconds(eqn: core.JaxprEqn) -> float:
    left, right = (var.aval for var in eqn.invars)
    numbers = eqn.params["dimension_numbers"]
    if eqn.primitive is lax.dot_general_p:
        summed = math.prod(left.shape[axis] for axis in numbers[0][0])
    else:
        summed = right.size // right.shape[numbers.rhs_spec[0]]
    is_exact = lax.Precision.HIGHEST in jax.tree.leaves(eqn.params["precision"])
    is_half = max(left.dtype.itemsize, right.dtype.itemsize) <= 2
    return (
        2 * summed * eqn.outvars[0].aval.size / (HALF if is_half else FLOAT32 if is_exact else TF32)
    )


class Count:
    """The seconds in products, and the bytes moved, of the programs that it has walked."""

    def __init__(self) -> None:
        self.seconds = self.bytes = 0.0
        self._repeats = 1
        self._reduced: set[frozenset[Value]] = set()

    def _move(self, read: Iterable[Value], written: int) -> None:
        self.bytes += self._repeats * (sum(value.size for value in read) + written)

    def _store(self, value: Value) -> Value:
        if value.sources != {value}:
            self._move(value.sources, value.size)
            value.sources = frozenset([value])
        return value

    def _branch(self, eqn: core.JaxprEqn) -> Any:
        """The GPU's branch or, of a real choice, the one for true."""
        branches = eqn.params["branches"]
        platforms = eqn.params.get("branches_platforms") or ()
        own = (b for b, names in zip(branches, platforms, strict=False) if "cuda" in (names or ()))
        return next(own, branches[-1])

    def _apply(self, eqn: core.JaxprEqn, xs: list[Value]) -> list[Value]:
        name, sizes = eqn.primitive.name, list(map(_bytes, eqn.outvars))
        sources = frozenset().union(*(x.sources for x in xs))
        if name == "cond":
            return self.walk(self._branch(eqn), xs[1:])
        if name == "scan":
            body = getattr(eqn.params["jaxpr"], "jaxpr", eqn.params["jaxpr"])
            for x in xs:
                self._store(x)
            self._repeats *= eqn.params["length"]
            self.run(body)
            self._repeats //= eqn.params["length"]
            return list(map(Value, sizes))
        if name == "while":
            raise ValueError("A while loop's steps cannot be counted from its trace.")
        if name == "optimization_barrier":
            return list(map(self._store, xs))
        if name in _VIEWS:
            return xs
        if name in _KERNELS:
            self._move(set(map(self._store, xs)), sum(sizes))
            if "dimension_numbers" in eqn.params and "precision" in eqn.params:
                self.seconds += self._repeats * _product_seconds(eqn)
            return list(map(Value, sizes))
        if name.startswith(("reduce_", "argm")) and name != "reduce_precision":
            # Reductions of the same arrays share a pass.
            self._move(() if sources in self._reduced else sources, sum(sizes))
            self._reduced.add(sources)
            return list(map(Value, sizes))
        for inner in core.jaxprs_in_params(eqn.params):
            return self.walk(inner, xs)
        return [Value(size, sources) for size in sizes]

    def walk(self, program: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(program, "jaxpr", program)
        scope = {var: Value(_bytes(var)) for var in jaxpr.constvars}
        scope.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Value:
            return Value(0) if isinstance(atom, core.Literal) else scope[atom]

        for eqn in jaxpr.eqns:
            results = self._apply(eqn, list(map(read, eqn.invars)))
            scope.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def run(self, jaxpr: Any) -> None:
        """Walks a program whose arguments and results lie in memory."""
        for result in self.walk(jaxpr, [Value(_bytes(var)) for var in jaxpr.invars]):
            self._store(result)


def count(function: Any, *args: Any) -> Count:
    """Counts `function(*args)`, without its dead code."""
    traced = jax.make_jaxpr(function)(*args)
    jaxpr = getattr(traced, "jaxpr", traced)
    jaxpr, *_ = partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars))
    (total := Count()).run(jaxpr)
    return total
