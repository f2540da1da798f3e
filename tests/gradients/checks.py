"""Helpers that the tests of gradients share."""

import contextlib
import os

import jax
import numpy as np
import reference
from jax.extend import core

import jdp


def floats(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def cases(default):
    """How many cases a property test runs."""
    return int(os.environ.get("JDP_CASES", default))


def quick(function, *, simplify=True):
    """`jax.jit` without the optimisation of machine code, which tiny programs don't repay.

    Without `simplify`, XLA's algebraic rewrites are off too, so the program runs as written.
    """
    options = {"xla_backend_optimization_level": 0}
    if not simplify:
        options["xla_disable_hlo_passes"] = "algsimp"
    elif jax.__version_info__ < (0, 11):  # The older emitters rely on those rewrites.
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(function, compiler_options=options)


def loop(loss, params, batch, float64=True, simplify=True):
    """Each example's gradient leaves in float64, from `jax.grad` on one example at a time."""

    def widen(x):
        return np.asarray(x, np.float64) if jax.numpy.issubdtype(x.dtype, np.floating) else x

    with jax.enable_x64(True) if float64 else contextlib.nullcontext():
        with jax.numpy_dtype_promotion("standard"):
            if float64:
                params, batch = jax.tree.map(widen, (params, batch))
            grad, batch = quick(jax.grad(loss), simplify=simplify), jax.device_get(batch)
            rows = range(len(jax.tree.leaves(batch)[0]))
            grads = [grad(params, jax.tree.map(lambda x, i=i: x[i], batch)) for i in rows]
        return [[np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(g)] for g in grads]


def compare(loss, params, batch, *, tolerance=1e-4, float64=True):
    """Compares norms, dense gradients and a clipped sum with the loop. Returns what is factored."""
    expected = loop(loss, params, batch, float64)
    norms = [reference.norm(leaves) for leaves in expected]
    clip = float(np.median(norms)) or 1.0
    factored = set()

    def compute(params, batch):
        grads = jdp.per_example_grad(loss)(params, batch)
        for path, node in jax.tree.leaves_with_path(grads, lambda x: isinstance(x, jdp.PerExample)):
            if "factored" in repr(node):
                factored.add(jax.tree_util.keystr(path, simple=True, separator="/"))
        return jdp.norms(grads), jdp.to_dense(grads), clipped_sum(grads)

    tx = jdp.privatize(clip=clip, noise_multiplier=0, expected_batch_size=1, secret=0)

    def clipped_sum(grads):
        return tx.update(grads, tx.init(params))[0]

    got_norms, dense, total = quick(compute)(params, batch)
    np.testing.assert_allclose(got_norms, norms, rtol=tolerance, atol=tolerance * clip / 100)
    reference.assert_close(dense, [np.stack(x) for x in zip(*expected, strict=True)], tolerance)
    reference.assert_close(total, reference.clip_and_sum(expected, clip), tolerance)
    return factored


def check(loss, params, batch, factored, **options):
    found = compare(loss, params, batch, **options)
    assert found == factored, f"{sorted(found)} are factored, not {sorted(factored)}"


def equations(jaxpr, inside=()):
    """Every equation of a program, with the names of the primitives that hold it."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn, inside
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner, (*inside, eqn.primitive.name))


def private_step(loss, clip=1.0):
    """A function of parameters and a batch that returns the clipped sum."""

    def step(params, batch):
        return reference.noiseless_sum(jdp.per_example_grad(loss)(params, batch), params, clip)

    return step


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes
