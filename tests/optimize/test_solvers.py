"""Roots, fixed points and minima, and the implicit derivatives that all solvers share."""

import numpy as np
import pytest
import scipy.optimize
from helpers import assert_same

import nuvec as nv
from nuvec.autograd import Graph
from nuvec.optimize import fixed_point, least_squares, minimize, root

long = pytest.mark.long
ONE, A = np.float64(1), np.float64(8)
CUBE_ROOTS = {
    "root": lambda a, **o: root(lambda x, a: x**3 - a, ONE, a, **o),
    "fixed_point": lambda a, **o: fixed_point(lambda x: nv.sqrt(a / x), ONE, **o),
    "minimize": lambda a, **o: minimize(lambda x: x**4 / 4 - a * x, ONE, **o),
    "least_squares": lambda a, **o: least_squares(lambda x: x**3 - a, ONE, **o),
}


def rosenbrock(x):
    return nv.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("name", CUBE_ROOTS)
def test_derivatives_in_both_modes_to_second_order(name):
    def x(a):
        return CUBE_ROOTS[name](a).x

    for first in (nv.jacfwd, nv.grad):
        assert np.isclose(first(x)(A), 1 / 12, 1e-9)
        for second in (nv.jacfwd, nv.grad):
            assert np.isclose(second(first(x))(A), -1 / 144, 1e-9)


@pytest.mark.parametrize("name", [x if x == "root" else pytest.param(x, marks=long) for x in CUBE_ROOTS])
def test_a_failed_example_spoils_no_other_gradient(name):
    solve = CUBE_ROOTS[name]

    def total(shift, a):
        found = nv.vmap(lambda a: solve(shift + a, throw=False))(a)
        return nv.where(found.success, found.x**2 + 0 * found.fun, 0).sum()

    a = np.array([8, np.nan, 1])
    by_shift, by_a = nv.compile(nv.grad(total, (0, 1)))(0 * ONE, a)
    assert np.isclose(by_shift, 1) and np.allclose(by_a, [1 / 3, 0, 2 / 3])
    assert np.isnan(nv.grad(lambda a: solve(a, throw=False).x)(a[1]))


@long
def test_a_failed_example_spoils_no_other_second_derivative():
    def x(a):
        return root(lambda x: x * x - a, ONE, throw=False).x

    def total(scale):
        found = nv.vmap(x)(scale * np.array([4.0, -1]))
        return nv.where(nv.isnan(found), 0, found).sum()

    for first in (nv.jacfwd, nv.grad):
        for second in (nv.jacfwd, nv.grad):
            assert np.isclose(second(first(total))(ONE), -0.5) and np.isnan(second(first(x))(-ONE))


HARD_ROOTS = [
    (nv.arctan, 10, 0),
    (nv.log, 10, 1),
    (lambda x: x * x - 4, 0, 2),
    (lambda x: x**3 - 2 * x + 4, 0.8, 2),
    (lambda x: x * x - 1e-20, 1, 1e-10),
    (lambda x: x * x - 1e20, 1, 1e10),
    (lambda x: (x + 1e3) - 1e3 - 0.01, 1, 0.01),
]
NO_ROOTS = [lambda x: x * x + 1, lambda x: (x - 1000) ** 2 + 0.01, lambda x: x + nv.where(x > 0, 1, -1), nv.reciprocal]


@long
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hard_roots_are_found_and_no_others(dtype):
    for f, start, size in HARD_ROOTS:
        assert np.isclose(abs(root(f, dtype(start)).x), size, 1e5 * np.finfo(dtype).eps, 1e-30)
    assert not any(root(f, dtype(3), throw=False).success for f in NO_ROOTS)


def test_neither_a_pole_nor_an_underflow_is_a_root():
    assert root(lambda x: 1 / (x - 1) - 2, ONE + 1e-13).x == 1.5
    assert not root(nv.exp, 0.0, throw=False).success
    assert root(lambda x: nv.exp(x) - 1, 1e-17).success


def test_errors_name_the_cause():
    def solve(a, **options):
        return root(lambda x, a: x**3 - a, ONE, a, **options).x

    with pytest.raises(nv.Error, match=r"root: there is a NaN or an infinity at x0.*test_solvers\.py"):
        solve(A * np.nan).eval()
    with pytest.raises(nv.Error, match="has not converged after max_steps=2 steps"):
        solve(A, max_steps=2).eval()
    with pytest.raises(nv.Error, match="there may be no root near x0"):
        root(lambda x: x * x + 1, ONE).nit.eval()
    with pytest.raises(nv.Error, match=r"derivative.*singular"):
        nv.grad(lambda a: root(lambda x: x**3 - a, 0 * ONE).x)(0 * A).eval()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: root(3, 1.0), "needs a function"),
        (lambda: root(lambda x: x, 1.0, 2), r"it calls f\(x, \*args\), but .* takes 1 positional"),
        (lambda: root(nv.sin, {}), "x0 holds no number"),
        (lambda: root(lambda x: (x, x), 1.0), "2 real numbers for 1 unknowns"),
        (lambda: root(nv.sin, 1.0, rtol=-1), "rtol must be at least 0"),
        (lambda: root(nv.sin, 1.0, max_steps=0.5), "max_steps"),
        (lambda: minimize(nv.sin, nv.ones(2)), "one real number"),
        (lambda: least_squares(lambda x: None, 1.0), "0 real numbers"),
        (lambda: fixed_point(lambda x: x[:1], nv.ones(2)), r"is float32 \(1,\), but should be like float32 \(2,\)"),
        (lambda: fixed_point(lambda x: {"b": x["a"]}, {"a": 1.0}), "should have a dict with keys"),
        (lambda: root(lambda x: x - np.random.rand(), 1.0), "draws from"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(nv.Error, match=message):
        call()


def test_python_numbers_take_the_precision_of_the_function():
    found = root(lambda p: {"b": p["b"] - p["a"], "a": p["a"] ** 2 - 0.1 * ONE}, {"a": 1, "b": 0.1})
    assert found.x["b"].dtype == np.float64 and np.isclose(found.x["b"], 0.1**0.5, 1e-15, 0)


@long
def test_a_fixed_point_is_the_one_that_attracts_and_is_accurate_when_slow():
    wanted = scipy.optimize.brentq(lambda m: np.tanh(2 * m) - m, 0.5, 1)
    assert np.isclose(fixed_point(lambda m: nv.tanh(2 * m), 0.01 * ONE).x, wanted, 1e-12)
    assert np.isclose(fixed_point(lambda x: 0.99999 * x + 1, ONE).x, 1e5, 1e-10)
    for f in (lambda x: x + 1, lambda x: x + nv.exp(-x)):
        assert not fixed_point(f, ONE, throw=False).success


def test_a_markov_chain_ends_in_its_stationary_distribution():
    chain = np.array([[0.9, 0.1, 0], [0.3, 0.3, 0.4], [0.1, 0.7, 0.2]])
    found = fixed_point(lambda p: p @ chain, np.array([1.0, 0, 0]))
    np.testing.assert_allclose(found.x, np.linalg.matrix_power(chain, 200)[0], 1e-13)


@long
@pytest.mark.parametrize("size", [200, 100_000])
def test_a_large_system_and_its_derivatives(size):
    def equations(x, b):
        padded = nv.pad(x, 1)
        return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + b

    def solved(b):
        return root(equations, -np.ones(size), b).x

    b, v = np.ones(size), np.random.default_rng(0).normal(size=size)
    x, slope = nv.jvp(solved, [b], [v])
    assert abs(equations(x, b)).max() < 1e-12 and abs(nv.jvp(equations, [x, b], [slope, v])[1]).max() < 1e-7
    assert np.isclose(nv.grad(lambda b: solved(b) @ x)(b) @ v, slope @ x, 1e-7)


@long
@pytest.mark.parametrize("size", [300, 3000])
def test_an_ill_conditioned_boundary_value_problem(size):
    def middle(rate):
        return root(lambda u: nv.diff(nv.pad(u, 1), 2) * size**2 + rate * nv.exp(u), np.zeros(size - 1)).x.max()

    value, slope = nv.value_and_grad(middle)(ONE)
    assert np.isclose(value, 0.1405392, 1e-5) and np.isclose(slope, 0.15920, 1e-3)


def test_a_minimum_and_its_gradient_by_what_is_captured():
    def lowest(shift):
        return minimize(lambda x: rosenbrock(x - shift), np.array([-1.2, 1]))

    found, shift = lowest(np.zeros(2)), np.array([0.5, 0.25])
    assert found.success and np.allclose(found.x, 1, 1e-9) and found.fun < 1e-18 and abs(found.jac).max() < 1e-7
    assert np.allclose(nv.grad(lambda shift: lowest(shift).x @ np.array([2.0, 3]))(shift), [2, 3])


@long
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_minima_are_found_in_any_units_and_no_saddles(dtype):
    scales, start = np.array([1e6, 1e-6], dtype), np.array([1, 0], dtype)
    assert np.allclose(minimize(lambda x: 1 + nv.sum((x / scales - 1) ** 2), start).x / scales, 1, 1e-4)
    assert np.allclose(minimize(lambda x: 1e-20 * rosenbrock(x), -start).x, 1, 1e-3)
    assert np.allclose(abs(minimize(lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2, start).x), [0, 1], atol=1e-4)
    for f in (nv.sum, lambda x: x[0] ** 2 - x[1] ** 2, lambda x: nv.exp(-x).sum(), lambda x: -nv.exp(-1e4 * x[0] ** 2)):
        assert not minimize(f, start, throw=False).success


@long
def test_a_valley_that_falls_for_ever_has_no_minimum_unlike_one_that_rises_again_or_is_level():
    def lowest(ridge, across):
        def f(p):
            return across * (p[0] - p[1]) ** 2 + nv.exp(-p.sum()) + ridge * p.sum()

        return minimize(f, np.array([1.0, 0.5]))

    found = nv.compile(lambda *settings: lowest(*settings).x.sum())
    for across in (0.0, 1.0):
        assert np.isclose(found(np.array(1e-12), np.array(across)), np.log(1e12))
    with pytest.raises(nv.Error, match="run away towards infinity"):
        found(np.array(0.0), np.array(1.0)).item()


def test_a_point_on_the_sloping_floor_of_a_narrow_valley_is_no_minimum_in_float32():
    def f(x, is_powells):
        """Both are sums of squares that vanish together. The second valley runs along neither axis."""
        powells = (1e4 * x[0] * x[1] - 1) ** 2 + (nv.exp(-x).sum() - 1.0001) ** 2
        along, across = 0.6 * x[0] + 0.8 * x[1], 0.8 * x[0] - 0.6 * x[1]
        return nv.where(is_powells, powells, 1e6 * (across - along**2 / 4) ** 2 + (along - 1) ** 2)

    lowest = nv.compile(lambda x, is_powells: minimize(f, x, is_powells, throw=False))
    starts = np.vstack([[1, 2], np.random.default_rng(0).uniform(0, 5, (40, 2))]).astype(np.float32)
    for is_powells, bound in ((True, 1e-7), (False, 1e-3)):
        values = [found.fun.item() for x in starts if (found := lowest(x, np.array(is_powells))).success]
        assert len(values) >= 10 and max(values) < bound


@long
def test_neither_an_inflection_nor_a_point_on_a_falling_kink_is_a_minimum():
    assert not minimize(lambda x: x**3, ONE, throw=False).success
    assert not minimize(
        lambda p: 100 * abs(p[1] - p[0] ** 2) + (1 - p[0]) ** 2, np.array([-1.2, 1.3]), throw=False
    ).success


@long
def test_a_model_is_fitted_but_for_its_frozen_parameters():
    model, x = nv.nn.Linear(3, 1), nv.random.normal((50, 3))
    model.bias.frozen = True
    found = minimize(lambda m: nv.mean((m(x)[:, 0] - m.bias - x.sum(1)) ** 2), model).x
    assert np.allclose(found.weight, 1, 1e-4)
    assert_same(found.bias, model.bias)


def test_implicit_steps_in_a_scan_are_one_kernel():
    def final(rate):
        return nv.scan(lambda y, _: (root(lambda z: z - y + rate * z, y).x, None), ONE, length=10)[0]

    slope = nv.compile(nv.grad(final))
    assert np.isclose(slope(ONE), -10 / 2**11) and "while" not in slope.explain(ONE).partition("kernels:")[2]


def test_a_saved_graph_keeps_the_implicit_derivative(tmp_path):
    a = nv.autograd.tracked(A)
    Graph(a, root(lambda x, a: x**3 - a, ONE, a).x).save(tmp_path / "root.nvgraph")
    a = nv.autograd.trained(27 * ONE)
    Graph.load(tmp_path / "root.nvgraph")(a).backward()
    assert np.isclose(a.grad, 1 / 27)
