"""`nv.special` against mpmath, and at its edges against SciPy. The op table has the transforms."""

import re
from pathlib import Path

import mpmath as mp
import numpy as np
import pytest
import scipy.special
from helpers import assert_same, close
from special.derivatives import assert_derivatives, by_each
from tools.measure_special import CASES, largest_error, ours

import nuvec as nv
from nuvec import special

inf, nan = np.inf, np.nan
each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@each_float
@pytest.mark.parametrize("name", CASES)
def test_errors_stay_within_their_limits(name, dtype):
    error, point = largest_error(name, dtype, 6 if "inc" in name else 16)
    assert error <= CASES[name].limit, point


def test_the_manual_has_a_figure_for_every_case():
    page = (Path(__file__).parents[2] / "docs" / "accuracy.md").read_text(encoding="utf-8")
    rows = {name: figures for name, *figures in re.findall(r"(?m)^\| `(.+)` \| ([\d.]+) \| ([\d.]+) \|$", page)}
    assert all(max(map(float, rows[name])) <= case.limit for name, case in CASES.items())


EDGES = [0, -0.0, 1e-20, 0.5, 1, 2, 30.5, 200, -0.5, -1, -2, -30.5, -200, inf, -inf, nan]
UNARY = ["gamma", "erfcx", "ndtr", "log_ndtr", "ndtri", "expit", "logit", "entr", "i0e", "i1e", "j0", "j1", "zeta"]
BINARY = ["gammainc", "gammaincc", "xlogy", "xlog1py", "rel_entr"]


@each_float
@pytest.mark.parametrize(("name", "count"), [*((x, 1) for x in UNARY), *((x, 2) for x in BINARY), ("betainc", 3)])
def test_edges_are_scipys(name, count, dtype):
    args = np.array(np.meshgrid(*[EDGES] * count), dtype).reshape(count, -1)
    with np.errstate(all="ignore"):
        want = getattr(scipy.special, name)(*args.astype(np.float64)).astype(dtype)
    close(getattr(special, name)(*args), want, 1e-12 if dtype is np.float64 else 1e-5, np.finfo(dtype).tiny)


def test_poles_signs_and_overflows():
    a, b = np.array([[-3, 2], [-3, 3], [-1.3, 0.5], [-0.5, 0.5], [1e6, -200.5], [-2, 2.5], [0, 1], [nan, 1]]).T.copy()
    close(special.beta(a, b), scipy.special.beta(a, b))
    close(special.betaln(a, b), scipy.special.betaln(a, b), 1e-9)
    s, q = np.array([[1, 2], [0.5, 2], [2, 0], [2, -1], [3, -1.5], [2.5, -1.5], [2, inf]]).T.copy()
    close(special.zeta(s, q), scipy.special.zeta(s, q))
    close(special.betainc(*np.array([[0.3], [1], [5e-324]])), [5e-324**0.3], 1e-12, 0)
    x = np.array([-inf, -800, 800, inf])
    assert (special.i0(x).tolist(), special.i1(x).tolist()) == ([inf] * 4, [-inf, -inf, inf, inf])


LINE = [0, 1e-3, -1, 3, 4.9, -5.1, 9.1, -20]
TAILS = [(1e-5, 0.5), (1, 1), (2, 0.25), (5, 45), (40, 5), (1000, 1010)]
POINTS = {
    **dict.fromkeys(["ndtr", "expit", "i0", "i1", "j0", "j1"], LINE),
    **dict.fromkeys(["i0e", "i1e", "erfcx"], (*LINE[1:], 1e6)),
    "log_ndtr": [*LINE, -40, -1e8],
    "ndtri": [1e-100, 1e-5, 0.3, 0.9999],
    "gamma": [1e-5, 1, 7, 100, -0.5, -7.3],
    "beta": [(1e-3, 0.5), (1, 1), (8, 100), (-1.3, 0.5), (1e8, 2)],
    "gammaincc": TAILS,
    "betainc": [(1e-3, 3, 1e-4), (1, 1, 0.25), (2, 3, 0.9), (30, 0.5, 0.5), (1000, 900, 0.52)],
    "zeta(x, q)": [(1.01, 0.01), (2, 1), (7, 1e4)],
    "zeta(x)": [-20.5, -2, -0.125, 0, 1.1, 10],
}


@pytest.mark.parametrize("name", POINTS)
def test_two_orders_of_derivatives_in_the_tails_and_where_methods_meet(name):
    assert_derivatives(ours(name), CASES[name].exact, POINTS[name])


def test_slopes_at_edges():
    by_a, by_x = by_each(special.gammainc, (0, 1))(*np.array([[0.5, 1, 2, 1, 0], [0, 0, 0, inf, 1]]))
    close(by_a, [0, 0, 0, 0, -scipy.special.exp1(1)])
    close(by_x, [inf, 1, 0, 0, 0])
    close(nv.grad(special.log_ndtr)(-40.0), float(mp.npdf(40) / mp.ncdf(-40)), 1e-6)
    for f, x in [(special.i1, 800.0), (special.erfcx, -50.0)]:  # their recipes clamp these inputs
        assert not nv.isfinite(nv.grad(f)(x))
    for f in (special.xlogy, special.rel_entr):
        assert [x.item() for x in nv.grad(f, (0, 1))(0.0, 0.0)] == [0, 0]


def test_too_high_an_order_is_refused():
    f = special.erfcx
    for _ in range(5):
        f = nv.grad(f)
    with pytest.raises(nv.Error, match="erfcx: has derivatives up to order 4"):
        f(1.0)


@pytest.mark.parametrize(("name", "count"), [*((x, 1) for x in UNARY), ("zeta", 2), ("betaln", 2), ("betainc", 3)])
def test_scipys_ufuncs_reach_ours(name, count):
    args = [np.array([0.25, 0.5])] * count
    assert_same(nv.compile(getattr(scipy.special, name))(*args), getattr(special, name)(*args))


def test_what_is_no_ufunc_names_its_replacement():
    with pytest.raises(nv.Error, match=r"use nv\.special\.logsumexp"):
        nv.grad(scipy.special.logsumexp)(nv.ones(2))


def test_integers_and_python_numbers_are_not_rounded_first():
    close(special.j0(nv.array(2**24 + 1)), float(mp.j0(2**24 + 1)), 1e-6, 0)
    assert_same(special.gamma(nv.array([1, 5])), nv.array([1.0, 24.0]))
    assert_same(special.xlogy(nv.ones(1, nv.float16), 1e-30), nv.array([np.log(1e-30)], nv.float16))


def test_polygamma_of_many_orders():
    n, x = np.array([0, 1, 2, 30, -1, 0.5, 200, 100]), np.array([1.5, -1.5, 0, 2, 2, 2, 2, 5000])
    close(special.polygamma(n, x), [*scipy.special.polygamma(n[:4], x[:4]), nan, nan, nan, nan], atol=0)


def test_multigammaln_outside_its_domain():
    assert nv.isnan(special.multigammaln(0.5, 2))
    with pytest.raises(nv.Error, match="d must be at least 1"):
        special.multigammaln(3.0, 0)


def test_logsumexp_with_weights():
    a = [[1000, 1000, 0], [0, -40, -inf], [1, 1, -30], [inf, 1, 1], [-inf] * 3, [0, -120, -200], [1, 2, 0]]
    b = [[3, -2, 1], [1, 1, 1], [1, -1, 1], [0, 1, 1], [1, 1, 1], [1e-38, 1e30, 1], [1, -1, 0]]
    size, sign = special.logsumexp(a, 1, nv.array(b), return_sign=True)
    close(size, [1000, np.exp(-40), -30, 1 + np.log(2), -inf, np.log(1e30) - 120, np.log(np.e**2 - np.e)], 1e-6, 0)
    assert sign.tolist() == [1, 1, 1, 1, 0, 1, -1]
    assert nv.isnan(special.logsumexp(a, 1, nv.array(b))).tolist() == [False] * 6 + [True]
