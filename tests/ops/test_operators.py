"""What holds for all three operators, against the plain expressions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jdp._ops import affine, bilinear, gather

# These programs are tiny, so optimizing their machine code would take most of the tests' time.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

INDICES = np.array([[2, 0, 2], [-1, -4, 1]])


def plain_bilinear(x1, x2, weight, bias=0):
    return (x1[..., None, :, None] * weight * x2[..., None, None, :]).sum((-2, -1)) + bias


def bilinear_case(x1, x2, out):
    return bilinear, plain_bilinear, [x1, x2, (out, x1[-1], x2[-1]), (out,)]


CASES = {
    "bilinear": bilinear_case((2, 4), (2, 3), 2),
    "bilinear-crossed": bilinear_case((2, 1, 4), (3, 3), 2),
    "gather": (
        lambda x: gather(x, INDICES, axis=-2),
        lambda x: jnp.take(x, INDICES, axis=-2),
        [(2, 4, 3)],
    ),
    "affine": (
        functools.partial(affine, axis=1),
        lambda x, weight, bias: x * weight[:, None] + bias[:, None],
        [(2, 3, 4), (3,), (3,)],
    ),
}
MORE_CASES = {
    "long-out": bilinear_case((2,), (3,), 5),
    "long-in1": bilinear_case((2, 3, 5), (2, 3, 3), 2),
    "long-in2": bilinear_case((4, 3), (1, 4, 5), 2),
    "equal-sizes": bilinear_case((3, 3), (3, 3), 3),
    "equal-inputs": bilinear_case((3, 3), (3, 3), 2),
    "one-output": bilinear_case((3, 4), (3, 2), 1),
    "no-positions": bilinear_case((0, 4), (0, 2), 3),
    "one-against-none": bilinear_case((4,), (0, 2), 3),
    "one-against-many": bilinear_case((4,), (5, 2), 3),
    "interleaved-axes": bilinear_case((1, 2, 3, 1, 4), (5, 1, 3, 2, 2), 3),
    "bilinear-no-bias": (bilinear, plain_bilinear, [(2, 4), (2, 3), (2, 4, 3)]),
    "affine-no-bias": (lambda x, w: affine(x, w, None), jnp.multiply, [(3, 3), (3,)]),
    "affine-vector": (affine, lambda x, w, b: x * w + b, [(3,), (3,), (3,)]),
}
each_operator = pytest.mark.parametrize(("op", "plain", "shapes"), CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def draw(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return tuple(rng.normal(size=shape) for shape in shapes)


def loss(f):
    return lambda args: jnp.sin(f(*args)).real.sum()


def value_and_grads(f):
    return lambda args: (f(*args), jax.grad(loss(f))(args))


def reference(f, *args):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return jit(f)(*args)


def assert_same(got, expected, tolerance=1e-11):
    check = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    jax.tree.map(functools.partial(check, strict=True), got, expected)


@pytest.mark.parametrize(
    ("op", "plain", "shapes"), (CASES | MORE_CASES).values(), ids=CASES | MORE_CASES
)
def test_values_and_gradients(op, plain, shapes):
    args = draw(shapes)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jit(value_and_grads(op))(args)
    assert_same(got, reference(value_and_grads(plain), args))


@each_operator
def test_eager_and_remat(op, plain, shapes):
    args = draw(shapes)
    expected = reference(value_and_grads(plain), args)
    assert_same(op(*args), expected[0])
    assert_same(jit(value_and_grads(jax.checkpoint(op)))(args), expected)


@each_operator
def test_vmap_inside_and_outside_grad(op, plain, shapes):
    args = draw([(3, *shapes[0]), *shapes[1:]])
    axes = (0,) + (None,) * (len(shapes) - 1)

    def both(f, args):
        return value_and_grads(jax.vmap(f, axes))(args), jax.vmap(value_and_grads(f), (axes,))(args)

    assert_same(jit(lambda a: both(op, a))(args), reference(lambda a: both(plain, a), args))


@each_operator
def test_second_order_against_finite_differences(op, plain, shapes):
    check_grads(jax.jit(op), draw(shapes), order=2, modes=["rev"])


@each_operator
def test_hessian_vector_products(op, plain, shapes):
    args, directions = draw(shapes), draw(shapes, 1)

    def product(f):
        return lambda args: jax.jvp(jax.grad(loss(f)), (args,), (directions,))[1]

    assert_same(jit(product(op))(args), reference(product(plain), args))


@each_operator
def test_complex_beside_real(op, plain, shapes):
    args = [a + 0.3j * b for a, b in zip(draw(shapes), draw(shapes, 1), strict=True)]
    args[1:2] = [a.real for a in args[1:2]]
    assert_same(jit(value_and_grads(op))(args), reference(value_and_grads(plain), args))


@each_operator
def test_cotangents_have_their_inputs_dtypes(op, plain, shapes):
    dtypes = (np.float32, jnp.bfloat16, np.float64, np.float16)
    args = [a.astype(dtype) for a, dtype in zip(draw(shapes), dtypes, strict=False)]
    y, grads = jit(value_and_grads(op))(args)
    expected = reference(value_and_grads(plain), [a.astype(y.dtype) for a in args])
    assert y.dtype == jnp.result_type(*args)
    for grad, arg, wide in zip(grads, args, expected[1], strict=True):
        assert grad.dtype == arg.dtype
        assert_same(np.asarray(grad, y.dtype), wide, 4 * float(jnp.finfo(arg.dtype).eps))


@each_operator
def test_integers(op, plain, shapes):
    whole = [(3 * a).astype(np.int64) for a in draw(shapes)]
    assert_same(jit(op)(*whole), reference(plain, *whole), 0)

    def weight_grads(f):
        return jax.grad(lambda rest: jnp.sin(1.0 * f(whole[0], *rest)).sum())

    rest = draw(shapes[1:])
    assert_same(jit(weight_grads(op))(rest), reference(weight_grads(plain), rest))


@pytest.mark.parametrize(
    ("op", "plain", "shapes"),
    [
        bilinear_case((4, 3), (4, 2), 2),
        bilinear_case((4, 3), (2,), 2),
        (affine, lambda x, w, b: x * w + b, [(4, 3), (3,), (3,)]),
        (
            lambda x, table: gather(table, x.argmax(1)) * x,
            lambda x, table: table[x.argmax(1)] * x,
            [(4, 3), (3, 3)],
        ),
    ],
)
def test_shard_map_with_replicated_weights(op, plain, shapes):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    specs = tuple(jax.P("data") if shape[0] == 4 else jax.P() for shape in shapes)
    args = draw(shapes)
    expected = reference(value_and_grads(plain), args)
    outside = value_and_grads(jax.shard_map(op, mesh=mesh, in_specs=specs, out_specs=specs[0]))
    inside = jax.shard_map(
        value_and_grads(op), mesh=mesh, in_specs=(specs,), out_specs=(specs[0], specs)
    )
    assert_same(jit(outside)(args), expected)
    assert_same(jit(inside)(args), expected)


@pytest.mark.parametrize("shapes", [[(4, 3), (4, 2), (2, 3, 2)], [(4, 1, 3), (4, 5, 2), (2, 3, 2)]])
def test_bilinear_on_an_explicit_mesh(shapes):
    args = draw(shapes)
    expected = reference(value_and_grads(plain_bilinear), args)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        got = jit(value_and_grads(bilinear))(
            jax.device_put(args, (jax.P("data"), jax.P("data"), jax.P()))
        )
    assert_same(got, expected)


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        (bilinear, [(3,), (4,), (2, 4, 3)], r"\(3,\).*\(4,\).*\(2, 4, 3\)"),
        (bilinear, [(3,), (4,), (3, 4)], r"weight \(3, 4\)"),
        (bilinear, [(), (4,), (2, 1, 4)], r"x1 has shape \(\)"),
        (bilinear, [(2, 3), (5, 4), (2, 3, 4)], r"broadcast.*\(2, 3\).*\(5, 4\)"),
        (bilinear, [(3,), (4,), (2, 3, 4), (1,)], r"bias.*\(2,\).*\(1,\)"),
        (affine, [(2, 3), (2,), (3,)], r"weight.*\(3,\).*\(2, 3\).*\(2,\)"),
        (affine, [(2, 3), (3,), (1,)], r"bias.*\(3,\).*\(1,\)"),
        (affine, [(), (1,), (1,)], "at least one axis"),
        (functools.partial(affine, axis=-3), [(2, 3), (3,), (3,)], r"axis -3.*\(2, 3\)"),
        (functools.partial(gather, indices=0, axis=2), [(2, 3)], r"axis 2.*\(2, 3\)"),
    ],
)
def test_errors_name_the_shapes(op, shapes, message):
    with pytest.raises(ValueError, match=message):
        op(*map(np.ones, shapes))


@pytest.mark.parametrize("axis", [1.0, None, True, (0,)])
def test_axis_must_be_an_integer(axis):
    with pytest.raises(TypeError, match="axis must be an integer"):
        gather(np.ones((2, 2)), 0, axis)
