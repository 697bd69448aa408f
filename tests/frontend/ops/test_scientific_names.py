"""Further options of the functions in `op_table/scientific.py`, called through NumPy, whose results they must give."""

import numpy as np
import pytest
from helpers import Counted, close

import nuvec as nv

X, Y = np.random.default_rng(0).normal(size=(2, 7))
N, M = np.array([5, 1, 9, 1, 3]), np.array([3, 8, 5])


def filled(x):
    x = x.copy()
    np.fill_diagonal(x[1:], [7, 8])
    return x


TRACEABLE = {
    "correlate of complex numbers": (np.correlate, X + 1j * Y, Y[:3] * 1j),
    "correlate with a longer window": (lambda a, v: [np.correlate(a, v, mode) for mode in ("full", "same")], M[:2], N),
    "polyfit of years": (lambda x, y: np.polyfit(x, y, 1), 2000 + N, X[:5]),
    "polyfit of float32": (lambda x, y: np.polyfit(x, y, 1), np.float32(X), np.float32(Y)),
    "polyfit with weights": (lambda x, y: np.polyfit(x, y, 2, w=x * x, cov="unscaled"), X, Y),
    "polyfit of columns": (lambda x, y: np.polyfit(x, y, 2, cov=True), X, np.stack([Y, Y * X], 1)),
    "polyfit in full": (lambda x, y: np.polyfit(x, y, 2, full=True)[:2], X, Y),
    "histogram2d": (lambda x, y: np.histogram2d(x, y, 3, density=True), X, Y),
    "histogram2d with edges": (lambda x, y: np.histogram2d(x, y, [[1, 3, 9], 2]), N, X[:5]),
    "histogram2d with shared edges": (lambda x, y: np.histogram2d(x, y, np.array([-1, 0, 0.5])), X, Y),
    "frexp of integers": (np.frexp, N),
    "ldexp": (np.ldexp, N, 100 * N),
    "ldexp of a number": (lambda n: np.ldexp(0.1, n), 100 * N),
    "outer": (lambda n, m: [np.divide.outer(n, m), np.less.outer([2, 4], m)], N, M),
    "fill_diagonal of a view": (filled, np.outer(M, M)),
    "piecewise of integers": (lambda n: np.piecewise(n, n > 2, [lambda n, k: n / k], 2), N),
    "piecewise that guards an index": (lambda n, m: np.piecewise(n, [n < 3], [lambda n: m[n]]), N, M),
    "apply_along_axis": (lambda x: np.apply_along_axis(np.std, 0, x, ddof=1), np.outer(X, Y)),
}
SETS = {
    "intersect1d": (lambda a, b: np.intersect1d(a, b, return_indices=True), N, M),
    "setdiff1d in order": (lambda a, b: np.setdiff1d(a, b, True), N[::-1][:3], M),
    "setdiff1d keeps the dtype": (np.setdiff1d, N, M / 1),
    "setxor1d": (np.setxor1d, N, M),
    "union1d": (np.union1d, N + 2**30, np.float32(M)),
}


@pytest.mark.parametrize("name", TRACEABLE | SETS)
def test_numpy_reaches_ours_and_gets_its_own_results(name):
    f, *args = (TRACEABLE | SETS)[name]
    got = (nv.compile(f) if name in TRACEABLE else f)(*map(nv.array, args))
    for x, want in zip(nv.tree.leaves(got), nv.tree.leaves(f(*args)), strict=True):
        assert isinstance(x, nv.Array)
        close(x, want, 1e-10, strict=True)


def test_sets_need_a_size_in_a_trace_and_pad_with_their_first():
    assert nv.compile(lambda a, b: nv.intersect1d(a, b, size=3))(N, M).tolist() == [3, 5, 3]
    with pytest.raises(nv.Error, match="an empty result needs a fill_value"):
        nv.intersect1d(N, M + 10, size=3).eval()
    with pytest.raises(nv.Error, match=r"setdiff1d: .*give size="):
        nv.compile(lambda b: nv.setdiff1d(N, b))(M)


def test_coefficients_that_the_points_leave_open_have_no_covariance():
    assert nv.isnan(nv.polyfit(np.ones(7), Y, 2, cov="unscaled")[1]).all()


def test_vectorize_traces_once_and_takes_numpys_options():
    def f(x, powers, *, scale):
        return nv.cond(x > 0, lambda: x ** powers[0] * scale, lambda: -x), 1

    counted = Counted(f)
    got = nv.vectorize(counted, "di", excluded={1})(X[:, None], [2], scale=Y)
    close(got[0], np.where(X[:, None] > 0, np.outer(X * X, Y), -X[:, None]))
    close(got[1], np.ones((7, 7), np.int32), strict=True)
    assert counted.runs == 1
    assert nv.vectorize(nv.add)(nv.ones((0, 1)), nv.ones(3)).shape == (0, 3)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("n->n", "a signature looks like"),
        ("(n)->(n)", "has 1 arguments, not 2"),
        ("(n),(n)->(n)", r"argument 1 has shape \(3,\).*n=2"),
        ("(m,n),()->()", r"argument 0 has shape \(2,\)"),
        ("(n),(m)->(m)", r"result 0 has shape \(2,\)"),
        (None, "do not broadcast"),
    ],
)
def test_what_does_not_fit_a_signature_is_named(signature, message):
    with pytest.raises(nv.Error, match=f"vectorize: .*{message}"):
        nv.vectorize(lambda a, b: a, signature=signature)(nv.ones(2), nv.ones(3))


def test_outside_a_transform_numpy_may_apply_a_function_that_needs_values():
    assert np.apply_along_axis(lambda row: max(row), 1, nv.eye(2)).tolist() == [1, 1]


def test_fill_diagonal_refuses_what_it_cannot_change():
    for a, message in [(np.eye(2), r"needs an nv\.Array"), (nv.ones(2), "needs a matrix")]:
        with pytest.raises(nv.Error, match=f"fill_diagonal: .*{message}"):
            nv.fill_diagonal(a, 0)
