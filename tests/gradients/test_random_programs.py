"""Random programs against the float64 loop. `JDP_CASES` sets how many."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from gradients.checks import cases, floats, loop, quick
from jax import lax

import jdp

SEEDS, SHARE = range(cases(6)), 50
D = 24
SHAPES = [
    (D, D),
    (D, D),
    (2 * D, D),
    (D, 3 * D),
    (3, D, D),
    (2, D, D),
    (D, 2, D // 2),
    (2 * D * D,),
]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def matrix(rng, params, ids):
    """A [D, D] matrix made from one parameter or two."""
    w = pick(rng, *params)
    if w.ndim == 1:
        start = pick(rng, 0, D * D, 5 * D, 7)
        w = w[start : start + D * D].reshape(D, D)
    elif w.shape[1] == 2:
        w = w.reshape(D, D)
    elif w.ndim == 3:
        w = pick(rng, lambda: w[0], lambda: w[-1], lambda: w[ids[0]], lambda: jnp.unstack(w)[1])()
    elif w.size > D * D:
        axis, start = int(np.argmax(w.shape)), pick(rng, 0, 3, D)
        w = pick(
            rng,
            lambda: lax.slice_in_dim(w, start, start + D, axis=axis),
            lambda: lax.slice_in_dim(w, 1, 2 * D, 2, axis),
            lambda: jnp.split(w, w.shape[axis] // D, axis)[1],
            lambda: lax.dynamic_slice_in_dim(w, ids[1], D, axis),
        )()
    for _ in range(rng.integers(3)):
        w = pick(
            rng,
            jnp.transpose,
            jnp.negative,
            lambda w: w / 1.5,
            lambda w: w * jnp.linspace(0.5, 1.5, D, dtype=w.dtype)[pick(rng, None, (..., None))],
            lambda w: w * (1 + (ids[0] > 0) / 2).astype(w.dtype),
            lambda w: w.at[pick(rng, 3, ids[0], ids, (..., ids[1]))].set(0),
            lambda w: jnp.where(pick(rng, ids[1] > 0, np.tri(D, dtype=bool)), w, 0),
            lambda w: jnp.concatenate([w[5:6] * 2, w[1:]]),
            lambda w: jnp.flip(w, pick(rng, 0, 1, (0, 1))),
            lambda w: jnp.roll(w, 5, pick(rng, 0, 1)),
            lambda w: lax.pad(w, w.dtype.type(0), [(2, -2, 0), (-1, 1, 0)]),
            lambda w: lax.pad(w[: D // 2], w.dtype.type(0), [(1, 0, 1), (0, 0, 0)]),
            lambda w: w.reshape(2, D // 2, D).swapaxes(0, 1).reshape(D, D),
            lambda w: jnp.stack([w, -w], pick(rng, 0, 1)).reshape(2, D, D)[1],
            lambda w: w / jnp.sqrt((w * w).sum(pick(rng, 0, 1, None), keepdims=True) + 1),
            lambda w: w - w.mean(pick(rng, 0, 1), keepdims=True) / 2,
            lambda w: w * np.cos(np.arange(D * D, dtype=np.float32)).reshape(D, D),
            lambda w: w + matrix(rng, params, ids) / 2,
            lambda w: w + w[:, :2] @ matrix(rng, params, ids)[:2],
        )(w)
    return w


def layer(rng, params, ids, h, depth):
    """Maps [T, D] to [T, D]."""

    def w():
        return matrix(rng, params, ids)

    def inner():
        # JAX may trace a body twice, so it starts from the same seed each time.
        seed = rng.integers(2**32)
        return lambda h, ws=params: layer(np.random.default_rng(seed), ws, ids, h, depth - 1)

    def look_up():
        rows = pick(rng, ids, ids[::-1] * 9)[: len(h)]
        return h + pick(
            rng,
            lambda t: t[rows],
            lambda t: t[rows[0]][None],
            lambda t: t[:, rows].T,
            lambda t: t[: len(h)],
            lambda t: t.take(rows, 0, mode=pick(rng, "clip", "wrap")),
            lambda t: jdp.gather(t, rows),
        )(w())

    def over_time(f):
        def step(state, x):
            state = f((state + x)[None])[0]
            return state, state

        return lax.scan(step, h[0], h, reverse=pick(rng, False, True))[1]

    def twice(f):
        return lax.fori_loop(0, 2, lambda _, h: f(h), h)

    def over_layers(f):
        stack = pick(rng, *[p for p in params if p.shape[1:] == (D, D)], jnp.stack([w(), w()]))
        return lax.scan(lambda h, w: (f(h, [w]), None), h, stack, reverse=pick(rng, False, True))[0]

    def experts():
        stack = pick(rng, *[p for p in params if p.shape[1:] == (D, D)], jnp.stack([w(), w()]))
        sizes = jnp.bincount(ids[: len(h)] % (len(stack) + 1), length=len(stack))
        return h + lax.ragged_dot(h, stack, sizes)

    def index():
        return pick(rng, ids[0], (h[0, 0] > 0).astype(int), (params[0].sum() > 0).astype(int))

    simple = [
        experts,
        lambda: h @ w() + h[0, 0] * jnp.sum(w() ** 2) / 50,
        lambda: h @ w(),
        lambda: (w() @ h.T).T,
        lambda: h + (h[0] @ w())[None],
        lambda: jnp.einsum("ti,ij,tj->t", h, w(), h)[:, None] / 4 + h,
        lambda: jnp.einsum("tgi,gij->tj", h.reshape(-1, 2, D // 2), w().reshape(2, -1, D)),
        lambda: lax.conv(h.T[None], jnp.stack([w(), w()], -1), (1,), [(1, 0)])[0].T,
        lambda: h @ w() + jnp.sum(w() ** 2) / 50,
        look_up,
        look_up,
    ]
    compound = [
        lambda: jax.jit(inner())(h),
        lambda: jax.checkpoint(inner())(h),
        lambda: over_time(inner()),
        lambda: over_time(inner()),
        lambda: over_layers(inner()),
        lambda: twice(inner()),
        lambda: lax.cond(ids[1] > 0, inner(), jnp.sin, h),
        lambda: lax.switch(index(), [inner(), inner(), jnp.sin], h),
    ]
    return jnp.tanh(pick(rng, *simple, *(compound * 2 if depth else ()))())


def program(seed):
    rng = np.random.default_rng(seed)
    shapes = [pick(rng, *SHAPES) for _ in range(rng.integers(1, 4))]
    params = [0.15 * floats(rng.integers(2**32), *shape) for shape in shapes]
    batch = floats(seed, 3, 2, D), rng.integers(-4, 5, (3, 2), dtype=np.int32)

    def loss(params, example):
        (h, ids), rng = example, np.random.default_rng([seed, 1])
        for _ in range(rng.integers(1, 3)):
            h = layer(rng, params, ids, h, 2)
        return jnp.sin(h + example[0]).sum()

    return loss, params, batch


def run(seed):
    """Checks one program, and returns whether a parameter that it uses was factored."""
    loss, params, batch = program(seed)
    # The XLA of JAX 0.10.2 merges nested dynamic slices without clamping the first one's start,
    # which changes the loss itself where it is not under `vmap`.
    simplify = jax.__version_info__ >= (0, 12)
    expected = loop(loss, params, batch, simplify=simplify)
    norms, factored = np.array([reference.norm(leaves) for leaves in expected]), []
    clip = float(np.median(norms)) or 1.0

    @quick
    def compute(params, batch):
        grads = jdp.per_example_grad(loss)(params, batch)
        factored[:] = ["factored" in repr(node) for node in grads]
        return jdp.norms(grads), jdp.to_dense(grads), reference.noiseless_sum(grads, params, clip)

    got_norms, dense, total = compute(params, batch)
    stacked = [np.stack(column) for column in zip(*expected, strict=True)]
    np.testing.assert_allclose(got_norms, norms, rtol=1e-4)
    reference.assert_close(dense, stacked)
    reference.assert_close(total, reference.clip_and_sum(expected, clip))

    grouped = quick(jdp.grouped_grad(loss, group_size=[None, 1, 3][seed % 3]), simplify=simplify)
    # In float64, since one example's gradient can cancel so far that `jax.grad` loses its digits.
    with jax.enable_x64(True):
        got = grouped(list(map(np.float64, params)), (np.float64(batch[0][0]), batch[1][0]))
    reference.assert_close(got, expected[0], 1e-9)
    return any(flag and grad.any() for flag, grad in zip(factored, stacked, strict=True))


@pytest.mark.parametrize("first", SEEDS[::SHARE])
def test_random_programs_equal_the_loop(first):
    seeds, factored, failures = SEEDS[first : first + SHARE], 0, {}
    for seed in seeds:
        try:
            factored += run(seed)
        except Exception as error:
            failures[seed] = error
    jax.clear_caches()
    print(f"Seeds {seeds[0]} to {seeds[-1]}: {factored} factored, {len(failures)} failed")
    assert not failures
    assert factored >= len(seeds) // 3
