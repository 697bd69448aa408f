"""Compiled functions go straight into SciPy's optimizers."""

import numpy as np
import pytest
from scipy import optimize

import nuvec as nv

GUESS, UNRAVEL = nv.tree.ravel({"head": np.float64(0.8), "tail": np.array([1.2, 0.7])})


def rosenbrock(vector):
    tree = UNRAVEL(vector)
    x = nv.concat([tree["head"][None], tree["tail"]])
    return nv.sum(100 * nv.square(x[1:] - nv.square(x[:-1])) + nv.square(1 - x[:-1]))


VALUE, GRADIENT, BOTH, HESSIAN = (
    nv.compile(transform(rosenbrock)) for transform in (lambda f: f, nv.grad, nv.value_and_grad, nv.hessian)
)
PRODUCT = nv.compile(lambda x, direction: nv.jvp(nv.grad(rosenbrock), (x,), (direction,))[1])

TIMES = np.linspace(0, 4, 30)
MEASURED = 2.5 * np.exp(-1.3 * TIMES) + 0.5 + 0.01 * np.random.default_rng(0).standard_normal(30)
MEASURED[7] += 1


def residuals(x, times, measured, xp=nv):
    return x[0] * xp.exp(-x[1] * times) + x[2] - measured


def exact_jacobian(x, times, measured, xp):
    return np.stack([np.exp(-x[1] * times), -x[0] * times * np.exp(-x[1] * times), np.ones_like(times)], 1)


RESIDUALS, JACOBIAN = nv.compile(residuals), nv.compile(nv.jacfwd(residuals))


def assert_solved(result, tolerance=1e-3):
    assert result.success, result.message
    assert result.x.dtype == np.float64
    np.testing.assert_allclose(result.x, 1, atol=tolerance)
    assert float(result.fun) < tolerance


@pytest.mark.parametrize("method", ["Nelder-Mead", "Powell", "COBYLA", "COBYQA", "BFGS", "L-BFGS-B"])
def test_minimize_with_values_alone(method):
    assert_solved(optimize.minimize(nv.compile(lambda x: nv.sum(nv.square(x - 1))), GUESS, method=method))


@pytest.mark.parametrize("method", ["CG", "BFGS", "L-BFGS-B", "TNC", "SLSQP", "Newton-CG", "trust-constr"])
@pytest.mark.parametrize(("fun", "jac"), [(VALUE, GRADIENT), (BOTH, True)])
def test_minimize_with_a_gradient(method, fun, jac):
    tol = 1e-12 if method == "TNC" else None  # by default it stops early in this valley
    assert_solved(optimize.minimize(fun, GUESS, jac=jac, method=method, tol=tol))


@pytest.mark.parametrize("method", ["Newton-CG", "dogleg", "trust-ncg", "trust-krylov", "trust-exact", "trust-constr"])
def test_minimize_with_a_hessian(method):
    start = nv.array(np.array([0.9, 0.7, 0.4]))  # dogleg needs it to be positive definite
    assert_solved(optimize.minimize(VALUE, start, jac=GRADIENT, hess=HESSIAN, method=method))


@pytest.mark.parametrize("method", ["Newton-CG", "trust-ncg", "trust-krylov", "trust-constr"])
def test_minimize_with_hessian_products(method):
    assert_solved(optimize.minimize(BOTH, GUESS, jac=True, hessp=PRODUCT, method=method))


@pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
def test_minimize_with_constraints_and_bounds(method):
    def on_sphere(x):
        return nv.sum(x * x, keepdims=True) - 3

    constraint = {"type": "eq", "fun": nv.compile(on_sphere), "jac": nv.compile(nv.jacrev(on_sphere))}
    bounds = [(0, 2)] * 3
    assert_solved(optimize.minimize(BOTH, GUESS, jac=True, method=method, constraints=constraint, bounds=bounds), 1e-2)


@pytest.mark.parametrize(
    ("method", "loss"),
    [("lm", "linear"), *((m, loss) for m in ("trf", "dogbox") for loss in ("linear", "soft_l1", "huber", "cauchy"))],
)
def test_least_squares_finds_what_it_does_with_numpy(method, loss):
    options = {"method": method, "loss": loss, "f_scale": 0.1}
    want = optimize.least_squares(residuals, np.ones(3), exact_jacobian, args=(TIMES, MEASURED, np), **options)
    for jac in (JACOBIAN, "2-point"):
        got = optimize.least_squares(RESIDUALS, nv.ones(3, nv.float64), jac, args=(TIMES, MEASURED), **options)
        np.testing.assert_allclose(got.x, want.x, rtol=1e-5)
        np.testing.assert_allclose(got.jac, want.jac, atol=1e-4)
    assert RESIDUALS.cache_info().misses == 1


@pytest.mark.parametrize("method", ["hybr", "lm"])
def test_root_finding(method):
    found = optimize.root(GRADIENT, np.array([1.05, 1.1, 1.2]), jac=HESSIAN, method=method)
    np.testing.assert_allclose(found.x, 1, atol=1e-6)


def test_curve_fit():
    def model(times, *x):
        return residuals(x, times, 0)

    got = optimize.curve_fit(nv.compile(model), TIMES, MEASURED, np.ones(3))[0]
    want = optimize.least_squares(residuals, np.ones(3), args=(TIMES, MEASURED, np)).x
    np.testing.assert_allclose(got, want, rtol=1e-4)


def test_raveling_python_floats_keeps_their_precision_in_scipy():
    guess, unravel = nv.tree.ravel({"a": 3.0, "b": [2.0]})
    both = nv.compile(nv.value_and_grad(lambda x: (unravel(x)["a"] - 0.1) ** 2 + (unravel(x)["b"][0] - 0.3) ** 2))
    found = optimize.minimize(both, guess.astype(nv.float64), jac=True, method="BFGS").x
    np.testing.assert_allclose(found, [0.1, 0.3], rtol=1e-12)
