"""The NumPy bridge, against closed forms and with its real clients."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

from jdp.autodiff import gradient, hessian_vector_product


@pytest.fixture
def pymanopt():
    """Importing Pymanopt turns on 64-bit JAX for the whole process: this turns it back."""
    before = jax.config.jax_enable_x64
    import pymanopt

    jax.config.update("jax_enable_x64", before)
    return pymanopt


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_float64_without_the_global_setting():
    x, v = np.random.default_rng(0).normal(size=(2, 6))
    with jax.enable_x64(False):
        g, h = gradient(rosenbrock)(x), hessian_vector_product(rosenbrock)(x, v)
        assert jnp.ones(1).dtype == jnp.float32
    assert_allclose(g, scipy.optimize.rosen_der(x), rtol=1e-13, strict=True)
    assert_allclose(h, scipy.optimize.rosen_hess_prod(x, v), rtol=1e-13, strict=True)
    assert all(type(r) is np.ndarray and r.flags.writeable for r in (g, h))


def test_results_have_their_points_dtypes():
    def f(x, y):
        return jnp.sum(x**2) + jnp.sum(y**3)

    single = np.ones(2, np.float32)
    assert [g.dtype for g in gradient(f)(single, single)] == [np.float32] * 2
    assert [g.dtype for g in gradient(f)(single, 2)] == [np.float32, np.float64]
    hx, hy = hessian_vector_product(f)(single, 2, np.ones(2), np.int8(1))
    assert_allclose(hx, 2 * single, strict=True)
    assert_allclose(hy, np.float64(12), strict=True)


def test_nesting_cross_terms_and_unused_arguments():
    class Tangent(list):
        pass

    pair = collections.namedtuple("pair", "a b")

    def f(x, nested, unused):
        return x @ nested[0] * nested[1].a

    x, y, u, v = np.random.default_rng(0).normal(size=(4, 3))
    points = (x, [y, pair(2.0, 5.0)], np.ones((2, 2)))
    zeros = np.zeros((2, 2))
    jax.tree.map(assert_allclose, gradient(f)(*points), (2 * y, [2 * x, pair(x @ y, 0)], zeros))
    got = hessian_vector_product(f)(*points, u, Tangent([v, [3.0, 1.0]]), np.ones((2, 2)))
    expected = (2 * v + 3 * y, [2 * u + 3 * x, pair(u @ y + x @ v, 0)], zeros)
    jax.tree.map(assert_allclose, got, expected)


def test_complex_convention():
    rng = np.random.default_rng(0)
    a, z, v = (rng.normal(size=s) + 1j * rng.normal(size=s) for s in ((4, 3), 3, 3))

    def f(z):
        return jnp.sum(jnp.abs(a @ z) ** 2)

    assert_allclose(gradient(f)(z), 2 * a.conj().T @ a @ z, rtol=1e-13)
    assert_allclose(hessian_vector_product(f)(z, v), 2 * a.conj().T @ a @ v, rtol=1e-13)


def test_traced_once_and_without_a_hessian():
    traces = []

    def f(x):
        traces.append(x.shape)
        return jnp.sum(x**3)

    g, h = gradient(f), hessian_vector_product(f)
    for scale in (1.0, 2.0):
        x = np.full(500_000, scale)  # Its Hessian would take 2 TB.
        assert_allclose(g(x), 3 * x**2)
        assert_allclose(h(x, x), 6 * x**2)
    assert len(traces) == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((), TypeError, "got 0"),
        ((np.ones(2),) * 3, TypeError, "got 3"),
        ((np.ones(2), np.ones(3)), ValueError, r"directions\[0\] has shape \(3,\).*\(2,\)"),
        (([1.0, 2.0], [1.0]), ValueError, "2 items"),
        ((np.ones(2), 1j * np.ones(2)), TypeError, "point is real"),
        (("x", "y"), TypeError, "'x'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        hessian_vector_product(jnp.sum)(*arguments)


def test_scipy_trust_ncg():
    result = scipy.optimize.minimize(
        scipy.optimize.rosen,
        np.zeros(8),
        method="trust-ncg",
        jac=gradient(rosenbrock),
        hessp=hessian_vector_product(rosenbrock),
        options={"gtol": 1e-10},
    )
    assert result.success
    assert_allclose(result.x, 1, atol=1e-9)


def solve(pymanopt, manifold, cost, start):
    wrap = pymanopt.function.numpy(manifold)
    problem = pymanopt.Problem(
        manifold,
        wrap(cost),
        euclidean_gradient=wrap(gradient(cost)),
        euclidean_hessian=wrap(hessian_vector_product(cost)),
    )
    optimizer = pymanopt.optimizers.TrustRegions(
        verbosity=0, min_gradient_norm=1e-9, max_iterations=30
    )
    result = optimizer.run(problem, initial_point=start)
    assert result.gradient_norm < 1e-9
    return result.point


def test_pymanopt_on_a_sphere(pymanopt):
    a = np.random.default_rng(0).normal(size=(9, 9))
    a += a.T
    x = solve(pymanopt, pymanopt.manifolds.Sphere(9), lambda x: -x @ a @ x, np.ones(9) / 3)
    top = np.linalg.eigh(a)[1][:, -1]
    assert_allclose(x * np.sign(x @ top), top, atol=1e-8)


def test_pymanopt_on_a_product(pymanopt):
    a = np.random.default_rng(0).normal(size=(9, 4))
    spheres = pymanopt.manifolds.Product([pymanopt.manifolds.Sphere(n) for n in a.shape])
    u, v = solve(pymanopt, spheres, lambda u, v: -u @ a @ v, [np.ones(9) / 3, np.ones(4) / 2])
    left, _, right = np.linalg.svd(a)
    assert_allclose(np.outer(u, v), np.outer(left[:, 0], right[0]), atol=1e-8)


def test_pymanopt_on_a_complex_manifold(pymanopt):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(6, 6)) + 1j * rng.normal(size=(6, 6))
    a += a.conj().T
    manifold = pymanopt.manifolds.ComplexGrassmann(6, 2)
    x = solve(pymanopt, manifold, lambda x: -(x.conj() * (a @ x)).sum().real, np.eye(6, 2) + 0j)
    top = np.linalg.eigh(a)[1][:, -2:]
    assert_allclose(x @ x.conj().T, top @ top.conj().T, atol=1e-8)
