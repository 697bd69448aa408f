"""A call that a transform cannot follow raises an error that names it, the user's line and the way out."""

import math
import re

import numpy as np
import pytest
import scipy.linalg
from scipy import integrate, interpolate, ndimage, optimize, sparse, special, stats
from scipy.linalg import solve as imported_under_another_name

import nuvec as nv

T, X = np.arange(3.0), np.array([0.5, 1.2, 2.0])
SPLINE, SPARSE, CALLBACK = interpolate.CubicSpline(T, X), sparse.eye(3).tocsr(), "nv.pure_callback("


def assign(x):
    np.zeros(3)[1] = x[0]


def assign_flat(x):
    np.zeros(3).flat[1] = x[0]


def add_in_place(x, total=T):
    total += x


CALLS = [
    (lambda x: np.array([x[0], x[1]]), "numpy.array", "nv.array([...])"),
    (lambda x: np.asarray(x), "numpy.asarray", "use nv.asarray"),
    (lambda x: np.sum([x[0], x[1]]), "numpy.sum", "use nv.sum"),
    (lambda x: np.vectorize(abs)(x), "numpy.vectorize", "use nv.vectorize"),
    (lambda x: np.roots(x), "numpy.roots", CALLBACK),
    (lambda x: np.add.reduceat(x, [0]), "numpy.add.reduceat", CALLBACK),
    (lambda x: np.array_equal([x[0]], [0.5]), "numpy.array_equal", "use nv.array_equal"),  # which catches all errors
    (lambda x: T.dot(x), "numpy.ndarray.dot", "use nv.dot"),
    (assign, "an assignment into a NumPy array", "nv.zeros"),
    (assign_flat, "an assignment into a NumPy array", "nv.array([...])"),
    (add_in_place, "in-place operator of a NumPy array", "nv.array"),
    (lambda x: math.exp(x[0]), "math.exp", "use nv.exp"),
    (lambda x: imported_under_another_name(nv.diag(x), T), "scipy.linalg.solve", "use nv.linalg.solve"),
    (lambda x: scipy.linalg.hankel(x), "scipy.linalg.hankel", CALLBACK),
    (lambda x: special.airy(x), "scipy.special.airy", CALLBACK),
    (lambda x: stats.weibull_min.logpdf(T, x[0]), "scipy.stats.weibull_min.logpdf", CALLBACK),
    (lambda x: integrate.quad(lambda t: x[0] * t, 0, 1), "scipy.integrate.quad", CALLBACK),
    (lambda x: integrate.quad(math.exp, 0, x[0]), "scipy.integrate.quad", CALLBACK),
    (lambda x: integrate.solve_ivp(lambda t, y: x[0] * y, (0, 1), [1.0]), "scipy.integrate.solve_ivp", "nv.odeint"),
    (lambda x: optimize.fsolve(lambda t: t - x[0], 1.0), "scipy.optimize.fsolve", "nv."),
    (lambda x: interpolate.interp1d(T, x)(0.5), "scipy.interpolate.interp1d", "nv.interp"),
    (lambda x: SPARSE * x, "operator of a SciPy matrix", "A @ x"),
    (lambda x: SPLINE(x), "scipy.interpolate.CubicSpline", CALLBACK),
    (lambda x: ndimage.gaussian_filter1d(T, x[0]), "scipy.ndimage.gaussian_filter1d", CALLBACK),
]
TRANSFORMS = [lambda f: nv.grad(f)(X), lambda f: nv.vmap(f)(X[None]), lambda f: nv.compile(f)(X)]


@pytest.mark.parametrize(("f", "name", "way_out"), CALLS, ids=[name for _, name, _ in CALLS])
def test_the_call_its_line_and_the_way_out_are_named(f, name, way_out):
    line = max(number for *_, number in f.__code__.co_lines() if number)
    for transform in TRANSFORMS:
        with pytest.raises(nv.Error, match=rf"{name} .*{re.escape(way_out)}.*test_refusals\.py:{line}\)"):
            transform(f)


@pytest.mark.parametrize("f", [np.roots, special.airy, scipy.linalg.hankel])
def test_a_function_that_is_given_to_the_transform_itself_is_named(f):
    for transform in TRANSFORMS:
        with pytest.raises(nv.Error, match=rf"py\.\S*{f.__name__} .*test_refusals\.py"):
            transform(f)


def test_the_users_own_handler_has_the_last_word():
    def f(x):
        try:
            return np.asarray(x)
        except nv.Error as error:
            if x.size > 1:
                raise KeyError("mine") from error
        return x

    assert nv.grad(f)(1.0).item() == 1
    with pytest.raises(KeyError, match="mine"):
        nv.grad(f)(X)
