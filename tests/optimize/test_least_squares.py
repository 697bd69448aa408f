"""Fits against NIST's certified values, and their derivatives against closed forms."""

import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv
from nuvec.optimize import least_squares
from optimize import nist

T = np.linspace(0, 4, 20)
Y = 2 * np.exp(-1.3 * T) + 0.3 * np.cos(5 * T)  # far from the model, so that the residuals' curvature counts
START = np.ones(2)
QUICK = ("BoxBOD", "MGH10")


def decay(p, y):
    return p[0] * nv.exp(-p[1] * T) - y


def fitted(y):
    return least_squares(decay, START, y).x


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.long) for x in nist.MODELS])
def test_nist_from_both_starts(name):
    residuals, starts, certified, deviations = nist.problem(name, nv)
    for start in starts:
        fit = least_squares(residuals, start)
        np.testing.assert_allclose(fit.x, certified, 1e-7)
    if name != "Lanczos1":  # whose residuals are rounding errors
        spread = np.linalg.norm(np.linalg.pinv(fit.jac, 0), axis=1)
        freedom = len(fit.fun) - len(certified)
        np.testing.assert_allclose(spread * np.sqrt(2 * float(fit.cost) / freedom), deviations, 1e-5)


def test_derivatives_count_the_curvature_of_the_residuals():
    a, k = np.array(fitted(Y))
    e = np.exp(-k * T)
    jac, r = np.stack([e, -a * T * e], 1), a * e - Y
    hessian = jac.T @ jac + np.array([[0, -r @ (T * e)], [-r @ (T * e), a * r @ (T * T * e)]])
    wanted = np.linalg.solve(hessian, jac.T)
    assert abs(wanted - np.linalg.pinv(jac)).max() > 1e-3
    np.testing.assert_allclose(nv.jacfwd(fitted)(Y), wanted, atol=1e-8)
    np.testing.assert_allclose(nv.jacrev(fitted)(Y), wanted, atol=1e-8)
    np.testing.assert_allclose(nv.grad(lambda y: least_squares(decay, START, y).cost)(Y), -r, atol=1e-7)


def test_a_failed_fit_is_nan_alone_and_the_others_keep_their_bits():
    ys = np.stack([Y, np.where(T > 2, np.nan, Y), 3 * Y])
    fits = nv.compile(nv.vmap(lambda y: least_squares(decay, START, y, throw=False)[:3]))(ys)
    assert fits[1].tolist() == [True, False, True] and np.isnan(fits[0][1]).all()
    assert_same(fits[0][2], fitted(3 * Y))
    with pytest.raises(nv.Error, match="least_squares: there is a NaN or an infinity at x0"):
        fitted(ys[1]).eval()


def test_a_start_on_a_saddle_or_a_maximum_is_left():
    assert np.isclose(least_squares(lambda p: p[0] * p[1] * T - T, np.zeros(2)).x.prod(), 1)
    found = least_squares(lambda p: nv.stack([p[0], 2 * p[0] ** 2 - 2, p[1] - 3]), np.zeros(2))
    np.testing.assert_allclose(abs(found.x), [(7 / 8) ** 0.5, 3])


@pytest.mark.long
def test_rounding_does_not_end_a_float32_fit_in_a_curved_valley():
    residuals, starts, certified, _ = nist.problem("Bennett5", nv, np.float32)
    starts = starts[0] * np.random.default_rng(0).normal(1, 0.01, (10, 3)).astype("f")
    np.testing.assert_allclose(nv.vmap(lambda start: least_squares(residuals, start).x)(starts) / certified, 1, 3e-3)


def test_the_far_end_of_a_valley_that_falls_for_ever_is_no_solution():
    with pytest.raises(nv.Error, match="run away towards infinity"):
        least_squares(lambda p: p[0] * (nv.exp(-p[1] * T) - 1) + 2 - Y, -START).x.eval()


def test_a_start_on_a_plateau_is_no_solution():
    with pytest.raises(nv.Error, match="flat"):
        least_squares(lambda p, y: p[0] * nv.exp(-p[1] * (T + 1)) - y, np.array([1, 1e4]), Y).x.eval()


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "columns", "tolerance"), [(np.float64, 14, 1e-5), (np.float32, 6, 3e-3)])
def test_an_ill_conditioned_fit_and_its_derivative_lose_the_condition_only_once(dtype, columns, tolerance):
    matrix = np.vander(np.linspace(0, 1, 40), columns).astype(dtype)
    y = matrix.sum(1)
    x, slope = nv.jvp(lambda y: least_squares(lambda p: matrix @ p - y, np.zeros(columns, dtype)).x, [y], [y])
    assert x.dtype == dtype and np.linalg.cond(matrix) ** 2 * np.finfo(dtype).eps > 1
    np.testing.assert_allclose([x, slope], 1, tolerance)


@pytest.mark.long
@pytest.mark.parametrize("unit", [1e-25, 1, 1e25])
def test_float32_in_any_units(unit):
    t, y, scales = T.astype("f"), (Y * unit).astype("f"), np.array([unit, 1e-9], "f")
    fit = least_squares(lambda p: p[0] * nv.exp(-p[1] * (t * 1e9)) - y, scales)
    np.testing.assert_allclose(fit.x / scales, fitted(Y), 1e-4)


@pytest.mark.long
def test_parameters_that_the_data_do_not_determine():
    slope = T @ Y / (T @ T)
    assert np.isclose(least_squares(lambda p: p[0] * p[1] * T - Y, START).x.prod(), slope)
    np.testing.assert_allclose(least_squares(lambda p: p[0] * T - Y, START).x, [slope, 1])
    assert np.isclose(np.hypot(*least_squares(lambda p: p @ p - 1, np.array([3.0, 2])).x), 1)


@pytest.mark.long
def test_trees_with_complex_numbers():
    def residuals(p):
        return {"wave": p["z"] * nv.exp(1j * p["w"] * T) - (1 + 2j) * np.exp(0.7j * T), "prior": p["w"] - 0.7}

    fit = least_squares(residuals, {"z": 1 + 1j, "w": 0.5})
    assert np.isclose(fit.x["z"], 1 + 2j, 1e-12) and np.isclose(fit.x["w"], 0.7, 1e-12)
    assert fit.fun["wave"].dtype == np.complex128 and fit.jac.shape == (41, 3)


@pytest.mark.long
def test_a_large_fit_builds_no_matrix():
    y = np.linspace(1, 2, 100_000)

    def total(y):
        fit = least_squares(lambda x: (nv.exp(x) - y, 0.1 * nv.diff(x)), np.zeros_like(y))
        assert fit.jac is None
        return nv.exp(fit.x).sum()

    value, gradient = nv.compile(nv.value_and_grad(total))(y)
    assert np.isclose(value, y.sum(), 1e-7) and np.allclose(gradient[9:-9], 1, 1e-6)


@pytest.mark.long
def test_a_fit_through_odeint():
    def solved(p, y):
        return nv.odeint(lambda y, t: -p[1] * y, p[0], T) - y

    np.testing.assert_allclose(least_squares(solved, START, Y).x, fitted(Y), 1e-6)
    slope = nv.grad(lambda y: least_squares(solved, START, y).x[1])(Y)
    np.testing.assert_allclose(slope, nv.jacrev(fitted)(Y)[1], atol=1e-5)
