"""Small matrices run in our own kernels: their accuracy, their bits on each route, and their failures."""

from pathlib import Path

import mpmath
import numpy as np
import pytest
import scipy.linalg
from helpers import assert_same, close, noise

import nuvec as nv
from nuvec import linalg as la
from nuvec.autograd import Graph

EPS = np.finfo(float).eps
long = pytest.mark.long


def hard_matrices(m, n, seed=0):
    random, rank = np.random.default_rng(seed), min(m, n)
    a, steps = random.standard_normal((m, n)), np.arange(rank)
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    rows, columns = (10.0 ** -np.linspace(0, 140, size) for size in (m, n))
    spectra = [10.0 ** (-18 * steps / rank), 0.75**steps, steps % 2, steps < 1, 1 + 1e-14 * steps, steps > 0]
    found = [a, 0 * a, 1 + 0 * a, a * 1e306 / n, a * 1e-300, np.eye(m, n, 1), np.eye(m, n)[::-1], np.triu(a, 1)]
    found += [(u * s) @ vh for s in spectra] + [np.triu(np.tril(a, 1), -1), random.integers(-1, 2, (m, n))]
    for order in (lambda x: x, np.flip, random.permutation):
        graded = order(rows)[:, None] * a * order(columns)
        found += [order(rows)[:, None] * a, a * order(columns), graded, np.triu(np.tril(graded, 1), -1)]
    return np.stack(found)


def assert_small(error, a, factor=1):
    """Beside each matrix's largest element."""
    largest = np.abs(a).max((-2, -1), keepdims=True)
    assert (np.abs(error) <= 8 * factor * max(a.shape[-2:]) * EPS * largest).all()


def assert_orthonormal(q):
    assert_small(q.mT @ q - np.eye(q.shape[-1]), np.ones_like(q))


def arrays(results):
    return [np.asarray(x) for x in nv.tree.leaves(results)]


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 3), (7, 7), (16, 16), (32, 32), (9, 4), (3, 8)], ids=str)
def test_hard_matrices_are_factorised_to_rounding(shape):
    a, rank = np.concatenate([hard_matrices(*shape, seed) for seed in range(8)]), min(shape)
    q, r = arrays(la.qr(a, "complete"))
    assert_small(q @ r - a, a)
    assert_orthonormal(q)
    assert (np.tril(r, -1) == 0).all()
    u, s, vh = arrays(la.svd(a))
    assert_small((u[..., :rank] * s[:, None]) @ vh[:, :rank] - a, a)
    assert_small((s - np.linalg.svdvals(a))[:, None], a, 4)
    assert_orthonormal(u)
    assert_orthonormal(vh)
    places, lower, upper = arrays(la.lu(a))
    assert_small(np.take_along_axis(lower, places[..., None], 1) @ upper - a, a)
    a = np.tril(a[:, :rank, :rank]) + np.tril(a[:, :rank, :rank], -1).mT
    w, v = arrays(la.eigh(a))
    assert_small((v * w[:, None]) @ v.mT - a, a)
    assert_small((w - np.linalg.eigvalsh(a))[:, None], a, 4)
    assert_orthonormal(v)


@pytest.mark.parametrize("flip", [1, -1])
def test_graded_matrices_keep_their_small_values(flip):
    grades, a = (1e-9 ** np.arange(6.0))[::flip], noise(6, 6, dtype=float)
    positive, bidiagonal = grades[:, None] * (a @ a.T + np.eye(6)) * grades, np.triu(np.tril(a, 1)) * grades
    with mpmath.workdps(130):
        values = mpmath.eigsy(mpmath.matrix(positive), eigvals_only=True)
        singular = mpmath.svd_r(mpmath.matrix(bidiagonal), compute_uv=False)
    close(la.eigh(positive).eigenvalues, [*map(float, values)], 1e-10, 0)
    close(la.svd(bidiagonal).S, [*map(float, singular)], 1e-13, 0)
    close(la.cholesky(positive), np.linalg.cholesky(positive), 1e-13, 0)


def test_a_determinant_overflows_only_if_its_value_does():
    diagonals = [[1e200, 1e200, 1e-300], [1e-200, 1e-200, 1e300], [1e-310, 1e300, -2], [1e200, 1e200, 0], [1e200] * 3]
    got = [la.det(np.diag(diagonal)).item() for diagonal in diagonals]
    assert got == pytest.approx([1e100, 1e-100, -2e-10, 0, np.inf], rel=1e-13, abs=0)
    a = np.stack([*map(np.diag, [*diagonals, [1 - 1e-10, 1, -1]])])
    close(nv.stack(la.slogdet(a)), np.linalg.slogdet(a), 1e-13, 0)
    close(la.slogdet(1e-320 * np.eye(32)).logabsdet, 32 * np.log(1e-320))
    assert [x.item() for x in la.slogdet(np.zeros((0, 0)))] == [1, 0]


def test_rows_that_are_multiples_are_found_singular():
    for a in ([[1, 2], [3, 6]], [[49, 7], [49, 7]], [[1, 2, 3], [3, 6, 9], [1, 0, 1]]):
        assert la.det(np.array(a, float)).item() == 0


def eliminations(a):
    positive = a @ a.mT + nv.eye(a.shape[-1], dtype=a.dtype)
    factors = la.lu_factor(a)
    solved = la.solve(a, positive), la.lu_solve(factors, a[..., :1], 1), la.solve_triangular(a, a, upper=True)
    return la.cholesky(positive), factors, la.det(a), la.slogdet(a), solved


ROUTED = {"eliminations": eliminations, "qr": la.qr, "eigh": la.eigh, "svd": la.svd}


@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=long)])
@pytest.mark.parametrize("size", [3, *(pytest.param(size, marks=long) for size in (1, 2, 4, 6, 9, 17))])
@pytest.mark.parametrize("name", ROUTED)
def test_every_route_gives_the_same_bits(name, size, dtype):
    """Alone, in the lanes of loops and of unrolled code, and in a tiny loop's one kernel."""
    function, a = ROUTED[name], noise(259, size, size, dtype=dtype)
    if name != "eliminations":
        with np.errstate(over="ignore"):
            a[:28] = hard_matrices(size, size)
    whole = function(a)
    looped = nv.compile(lambda a: nv.scan(lambda _, x: (None, function(x)), None, a)[1])
    assert_same(looped(a), whole)
    assert size > 4 or "kernels: 1" in looped.explain(a) or name == "eliminations"
    for part in (slice(1, 30), 0, 5, 9, 20, 258):
        assert_same(function(a[part]), nv.tree.map(lambda x: x[part], whole))  # noqa: B023


def test_a_kalman_filter_and_its_gradient_are_two_scalar_kernels():
    def loss(noise, ys):
        def step(covariance, y):
            spread = covariance + noise
            term = y @ la.solve(spread, y) + nv.log(la.diagonal(la.cholesky(spread))).sum()
            return covariance - covariance @ la.solve(spread, covariance), term

        return nv.scan(step, noise, ys)[1].sum()

    plan = nv.compile(nv.grad(loss)).explain(nv.eye(2), nv.ones((100, 2))).split("kernels:")[1]
    assert "repeat" not in plan
    assert (plan.count("lu_factor"), plan.count("lu_solve")) == (1, 2)  # the way back reuses the factors


FAILING = {
    "cholesky": la.cholesky,
    "solve": lambda a, **throw: la.solve(a, a, **throw),
    "lu_solve": lambda a, **throw: la.lu_solve(la.lu_factor(a, **throw), a, **throw),
    "cho_solve": lambda a, **throw: la.cho_solve((a, True), a, **throw),
    "solve_tridiagonal": lambda a, **throw: la.solve_tridiagonal(
        a[..., 0, 1:], la.diagonal(a), a[..., 0, 1:], a, **throw
    ),
}


@pytest.mark.parametrize("name", FAILING)
def test_a_failure_raises_or_spoils_only_its_own_matrix(name):
    function, a = FAILING[name], np.stack([np.eye(2) * 3 + 1] * 9)
    a[6] = np.diag([1, 0])
    for run in (function, lambda a, **throw: nv.scan(lambda _, x: (None, function(x, **throw)), None, a)[1]):
        with pytest.raises(la.LinAlgError, match=f"^{name}: "):
            run(a).eval()
        got = np.asarray(run(a, throw=False))
        assert np.isnan(got[6]).all()
        assert_same(np.delete(got, 6, 0), np.asarray(function(np.delete(a, 6, 0))))
    gradient = np.asarray(nv.grad(lambda a: function(a, throw=False).sum())(a))
    assert np.isnan(gradient).any((1, 2)).tolist() == [n == 6 for n in range(9)]


def test_without_throw_an_unknown_gradient_is_nan():
    def loss(a):
        w, v = la.eigh(a, throw=False)
        return ((v * nv.exp(w)[:, None]) @ v.mT).sum()

    gradient = np.asarray(nv.grad(loss)(np.array([np.eye(2), [[1, 2], [2, 3]]])))
    assert np.isnan(gradient).any((1, 2)).tolist() == [True, False]


@pytest.mark.parametrize("trans", [0, 1, 2])
@pytest.mark.parametrize("dtype", [float, complex])
def test_lu_solve_agrees_with_scipy_and_has_derivatives_by_the_factors(dtype, trans):
    a, b = (noise(4, n, dtype=float) + (dtype is complex and 1j) * noise(4, n, seed=1, dtype=float) for n in (4, 2))
    packed, pivots = scipy.linalg.lu_factor(a)
    close(la.lu_solve((packed, pivots), b, trans), scipy.linalg.lu_solve((packed, pivots), b, trans), 1e-11)
    if trans:
        nv.testing.check_gradients(
            lambda *x: la.lu_solve((x[0], pivots), x[1], trans), *map(nv.array, (packed, b)), order=1
        )


def test_a_cholesky_factor_passes_through_vmap_with_its_flag():
    a, b = np.array([[[4.0, 2], [2, 10]], [[1, 0], [0, 2]]]), np.ones(2)
    close(nv.vmap(lambda factor: la.cho_solve(factor, b))(nv.vmap(la.cho_factor)(a)), np.linalg.solve(a, b))


@pytest.mark.parametrize("pivots", [[2, 1], [1, 0], [-1, 1], [2**32, 1]])
def test_pivots_that_lu_factor_cannot_give_are_refused(pivots):
    with pytest.raises(IndexError, match="not from lu_factor"):
        la.lu_solve((np.eye(2), np.array(pivots)), np.ones(2)).eval()


@pytest.mark.parametrize(("size", "dtype"), [(1, float), (300, float), (300, complex)])
def test_tridiagonal_systems_need_no_dominant_diagonal(size, dtype):
    dl, d, du, b = noise(4, size, dtype=float) + (dtype is complex and 1j) * noise(4, size, seed=1, dtype=float)
    d[: size - 1 : 3] = 0
    want = scipy.linalg.solve_banded((1, 1), [np.roll(du, 1), d, np.roll(dl, -1)], b)
    dl[0] = du[-1] = np.nan  # JAX's convention ignores them
    close(la.solve_tridiagonal(dl, d, du, b), want, 1e-9)
    close(la.solve_tridiagonal(dl[1:], d, du[:-1], b), want, 1e-9)


def test_a_graph_file_keeps_throw(tmp_path):
    Graph.trace(lambda a: la.inv(a, throw=False), np.eye(2)).save(tmp_path / "inv.nvgraph")
    assert np.isnan(np.asarray(Graph.load(tmp_path / "inv.nvgraph")(np.zeros((2, 2))))).all()


def test_a_file_with_the_first_ops_on_matrices_opens():
    a, b = noise(3, 3, dtype=float), noise(3, dtype=float)
    got = Graph.load(Path(__file__).parents[1] / "fixtures" / "version1-linalg.nvgraph")(a, b)
    want = [*scipy.linalg.lu(a, p_indices=True), np.linalg.solve(a, b), np.linalg.solve(np.triu(a), b)]
    want += [np.linalg.inv(a), *np.linalg.slogdet(a), np.linalg.det(a) * np.linalg.inv(a).T]
    for x, y in zip(got, want, strict=True):
        close(x, y, 1e-11)
