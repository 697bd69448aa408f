"""Cholesky, LU and triangular solves above the small sizes: their accuracy, bits, failures and derivatives."""

import numpy as np
import pytest
import scipy.linalg
from helpers import assert_same, close, run_python
from threadpoolctl import threadpool_limits

import nuvec as nv
from nuvec import linalg as la
from nuvec.autograd import Graph


def matrix(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def conditioned(size, dtype, *, is_symmetric):
    """With a condition number that leaves two digits."""
    u, v = (np.linalg.qr(matrix(size, size, seed=seed)).Q for seed in (0, not is_symmetric))
    a = (u * np.geomspace(1, 100 * np.finfo(dtype).eps, size)) @ v.T
    return ((a + a.T) / 2 if is_symmetric else a).astype(dtype)


def miss(left, right, product):
    """On a sample, in extended precision where there is any: the BLAS would repeat LAPACK's own roundings."""
    left, right = (np.asarray(x).astype(np.longdouble) for x in (left[::4], right[:, ::4]))
    return np.linalg.norm(left @ right - product[::4, ::4]) / (np.linalg.norm(left) * np.linalg.norm(right))


WIDER = [pytest.param(n, t, marks=pytest.mark.long) for n in (33, 128, 129, 1024) for t in (np.float32, np.float64)]


@pytest.mark.parametrize(("size", "dtype"), [(387, np.float64), *WIDER])
@threadpool_limits.wrap(1)
def test_backward_errors_are_those_of_lapack(size, dtype):
    a, s = (conditioned(size, dtype, is_symmetric=flag) for flag in (False, True))
    b, lower, theirs = matrix(size, 150, dtype=dtype), np.asarray(la.cholesky(s)), scipy.linalg.cholesky(s, True)
    assert miss(lower, lower.T, s) < 3 * miss(theirs, theirs.T, s) + np.finfo(dtype).eps / 4
    assert miss(a, la.solve(a, b), b) < 3 * miss(a, scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b), b)
    for triangle, is_lower in ((lower, True), (lower.T, False)):
        got, want = (module.solve_triangular(triangle, b, lower=is_lower) for module in (la, scipy.linalg))
        assert miss(triangle, got, b) < 3 * miss(triangle, want, b)
    assert_same(la.inv(a), la.solve(a, np.eye(size, dtype=dtype)))


def test_no_bit_depends_on_the_threads_the_batch_or_the_other_columns():
    a, b, before = matrix(2, 387, 387), matrix(387, 150, seed=1), nv.get_num_threads()
    solve, results = nv.compile(la.solve), []
    try:
        for count in (1, 3):
            nv.set_num_threads(count)
            results.append(solve(a[1], b))
    finally:
        nv.set_num_threads(before)
    assert_same(results[0], results[1])
    assert_same(la.solve(a, b[:, 7])[1], results[0][:, 7])


@pytest.mark.long
def test_no_bit_depends_on_the_vector_width_and_no_kernel_leaves_its_buffers():
    source = """
        import hashlib, numpy as np, nuvec as nv
        from nuvec import linalg as la
        a = np.random.default_rng(0).standard_normal((387, 387)).astype(np.float32)
        loss = lambda a: (la.cholesky(a + 60 * nv.eye(387)) * a).sum() + la.slogdet(a)[1] + la.solve(a, a[0]).sum()
        print(hashlib.sha256(np.asarray(nv.compile(nv.grad(loss))(a))).hexdigest())
        assert abs(la.eigvalsh(np.ones((40, 40)))[-1].item() - 40) < 1e-10
    """
    older = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    assert len({run_python(source, timeout=600, **more) for more in ({}, older, {"NUVEC_CHECKED": "1"})}) == 1


def test_a_failure_or_a_nan_stays_in_its_own_matrix():
    a = np.stack([np.eye(140) + 1] * 5)
    a[0, 3, 100], a[1, 139, 3], a[2, 139, 139], a[3, 135, 135], a[4] = np.nan, np.inf, np.inf, -1, 0
    for factors in (np.asarray(la.cholesky(a[:3])), np.asarray(la.cholesky(a, throw=False))):
        close(factors[0], np.linalg.cholesky(np.eye(140) + 1), 1e-12)
        assert np.isnan(factors[1:]).all()
    for bad in a[3:]:
        with pytest.raises(la.LinAlgError, match=r"^cholesky: .*\(140, 140\) is not positive definite"):
            la.cholesky(bad).eval()
    with pytest.raises(la.LinAlgError, match=r"^solve: .* is singular"):
        la.solve(a[3:], np.ones(140)).eval()
    assert np.isnan(np.asarray(la.solve(a[3:], np.ones(140), throw=False))).all(1).tolist() == [False, True]


def test_the_gradient_of_a_gaussian_likelihood():
    def by_cholesky(k):
        root = la.cholesky(k)
        return (la.solve_triangular(root, y) ** 2).sum() + 2 * nv.log(la.diagonal(root)).sum()

    def by_lu(k):
        return y @ la.solve(k, y) + la.slogdet(k).logabsdet

    x, y = matrix(387, 400), matrix(387, seed=1)
    inverse = np.linalg.inv(x @ x.T)
    want = inverse - np.outer(inverse @ y, inverse @ y)
    close(nv.compile(nv.grad(by_lu))(x @ x.T), want, 1e-9)
    close(nv.compile(nv.grad(by_cholesky))(x @ x.T), np.tril(want) + np.tril(want, -1), 1e-9)


def test_second_derivatives_and_a_saved_gradient(tmp_path):
    def along(t):
        a = nv.tensordot(t, matrix(2, 35, 35), 1) + 20 * np.eye(35)
        return ((la.cholesky(a) + la.inv(a)) * matrix(35, 35, seed=1)).sum() + la.slogdet(a).logabsdet

    t = nv.array(np.array([0.5, -0.4]))
    nv.testing.check_gradients(along, t, order=2)
    Graph.trace(nv.grad(along), t).save(tmp_path / "slope.nvgraph")
    assert_same(Graph.load(tmp_path / "slope.nvgraph")(t), nv.grad(along)(t))
