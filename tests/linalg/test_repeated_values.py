"""Where eigenvalues or singular values repeat, or nearly do, a derivative is right, NaN or an error."""

import numpy as np
import pytest
import scipy.linalg

import nuvec as nv
from nuvec import linalg as la

C = np.array([[1.0, 2, -1], [3, 1, 0.5], [-2, 0, 1]])
Q = np.linalg.qr(np.random.default_rng(0).standard_normal((3, 3))).Q
GAPS = {np.float32: [0, 1e-7, 2e-6, 5e-5], np.float64: [0, 1e-15, 1e-13, 1e-10]}


def by_eigh(f, a):
    w, v = la.eigh((a + a.T) / 2)
    return (v * f(w)) @ v.T


def by_two_calls(a):
    v = la.eigh((a + a.T) / 2).eigenvectors
    return (v * nv.log(la.eigvalsh((a + a.T) / 2))) @ v.T


def by_eig(f, a):
    w, v = la.eig(a)
    return nv.real((v * f(w)) @ la.inv(v))


def rebuilt(a):
    u, s, vh = la.svd(a, False)
    return (u * s) @ vh


def polar(a):
    u, _, vh = la.svd(a, False)
    return u @ vh


def projector(a):
    v = la.eigh((a + a.T) / 2).eigenvectors[:, :2]
    return v @ v.T


def slopes(f, a):
    """The gradient of `sum(f(a) * C)`, by central differences."""
    steps = 1e-5 * np.eye(a.size).reshape(-1, *a.shape)
    return np.array([((f(a + h) - f(a - h)) * C[:, : a.shape[1]]).sum() / 2e-5 for h in steps]).reshape(a.shape)


def numpy_log(a):
    w, v = np.linalg.eigh((a + a.T) / 2)
    return (v * np.log(w)) @ v.T


def numpy_projector(a):
    v = np.linalg.eigh((a + a.T) / 2).eigenvectors[:, :2]
    return v @ v.T


def outcomes(f, a, want):
    """Whether reverse and forward mode gave an answer. One that they give must be right."""
    for mode in (nv.grad, nv.jacfwd):
        try:
            got = np.asarray(mode(lambda a: (f(a) * C[:, : a.shape[1]].astype(a.dtype)).sum())(a))
        except la.LinAlgError:
            yield False
            continue
        known, tolerance = np.isfinite(got), 2e-2 if a.dtype == np.float32 else 1e-4
        np.testing.assert_allclose(got[known], want[known], atol=tolerance * np.linalg.norm(want))
        assert known.all() or mode is nv.jacfwd
        yield known.all()


FUNCTIONS = {
    "exp": (lambda a: by_eigh(nv.exp, a), lambda a: scipy.linalg.expm((a + a.T) / 2), False),
    "log": (lambda a: by_eigh(nv.log, a), numpy_log, False),
    "two calls": (by_two_calls, numpy_log, False),
    "exp by eig": (lambda a: by_eig(nv.exp, a), scipy.linalg.expm, False),
    "rebuilt": (rebuilt, lambda a: a, False),
    "polar": (polar, lambda a: scipy.linalg.polar(a)[0], True),
    "projector": (projector, numpy_projector, True),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("f", "oracle", "needs_no_gap"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_as_a_gap_closes(f, oracle, needs_no_gap, dtype):
    for basis in (np.eye(3), Q):
        want = slopes(oracle, (basis * [1, 1, 2]) @ basis.T)
        for gap in GAPS[dtype]:
            in_reverse, _ = outcomes(f, ((basis * [1, 1 + gap, 2]) @ basis.T).astype(dtype), want)
            assert in_reverse or not needs_no_gap
        a = (basis * [1, 1.001, 2]) @ basis.T
        assert all(outcomes(f, a.astype(dtype), slopes(oracle, a)))


def test_the_error_names_the_cause_when_compiled_too():
    gradient = nv.grad(lambda a: (by_eigh(nv.log, a) * C).sum())
    for way in (gradient, nv.compile(gradient)):
        with pytest.raises(la.LinAlgError, match=r"eigh.*values that repeat.*noise"):
            way(np.eye(3)).eval()


def test_a_vector_that_is_arbitrary_has_no_gradient():
    with pytest.raises(la.LinAlgError):
        nv.grad(lambda a: la.eigh(a).eigenvectors[1, 0])(np.eye(3)).eval()


def test_common_losses_at_an_orthogonal_matrix():
    a = Q.astype(np.float32)
    np.testing.assert_allclose(nv.grad(lambda a: ((la.svd(a).S - 1) ** 2).sum())(a), 0, atol=1e-5)
    np.testing.assert_allclose(nv.grad(lambda a: (polar(a) * a).sum())(a), a, atol=1e-5)


def test_a_matrix_that_where_drops_may_have_repeated_values():
    def loss(a):
        return nv.where(nv.array([True, False]), nv.vmap(lambda x: nv.trace(by_eigh(nv.exp, x)))(a), 0).sum()

    got = nv.grad(loss)(np.stack([np.diag([0.0, 1]), np.eye(2)]))
    np.testing.assert_allclose(got, [np.diag([1, np.e]), np.zeros((2, 2))])


@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (3, 4)])
@pytest.mark.parametrize("phase", [1, 1 + 1j])
def test_a_cutoff_that_drops_singular_values_which_are_not_zero(shape, phase):
    u, _, vh = np.linalg.svd(np.random.default_rng(1).standard_normal(shape), full_matrices=False)
    a, b = nv.array((u * [3, 2, 0.5]) @ vh * phase), np.arange(shape[0], dtype=float)
    nv.testing.check_gradients(lambda a: (la.pinv(a, 0.3), la.lstsq(a, b, 0.3)[0]), a)


def test_roots_and_norms_of_a_singular_matrix():
    def draw(variance):
        covariance = nv.diag(nv.stack([variance, variance + 1]))
        return nv.random.multivariate_normal(np.zeros(2), covariance, key=nv.random.key(0)).sum()

    for mode in (nv.grad, nv.jacfwd):
        assert nv.isnan(mode(draw)(np.float64(0)))
        assert not mode(lambda a: la.norm(a, "nuc") + la.norm(a, 2))(np.zeros((2, 2))).any()


def test_small_values_of_a_matrix_of_low_rank():
    a = np.outer(Q[0], Q[0])
    list(outcomes(lambda a: by_eigh(nv.exp, a), a.astype(np.float32), slopes(FUNCTIONS["exp"][1], a)))
    tall = np.array([[1.0, 0], [0, 0], [0, 0]])
    assert not any(outcomes(rebuilt, tall, C[:, :2]))


def test_values_that_where_drops_may_repeat():
    def leading(a):
        w, v = np.linalg.eigh((a + a.T) / 2)
        return np.outer(v[:, -1], v[:, -1]) / w[-1]

    a = np.diag([0.0, 0, 2])
    assert all(outcomes(lambda a: by_eigh(lambda w: nv.where(w > 0.1, 1 / w, 0), a), a, slopes(leading, a)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("nudge", [0, 1e-20, 1e-14, 1e-8, 1e-4])
def test_a_defective_matrix(nudge, dtype):
    a = np.array([[1.0, 1, 0], [nudge, 1, 0], [0, 0, 3]])
    list(outcomes(lambda a: nv.real((la.eigvals(a) ** 2).sum()) * nv.eye(3) / 3, a.astype(dtype), 2 * a.T))
    list(outcomes(lambda a: by_eig(nv.exp, a), a.astype(dtype), slopes(scipy.linalg.expm, a)))


@pytest.mark.parametrize("values", [la.eigvalsh, la.svdvals, lambda a: la.eigh(a)[0], lambda a: la.svd(a)[1]])
def test_second_derivatives_of_repeated_values(values):
    a, gradient = np.diag([2.0, 2, 5]), nv.grad(lambda a: (values(a) ** 3).sum())
    assert nv.isnan(nv.jacfwd(gradient)(a)[1, 0, 1, 0])
    with pytest.raises(la.LinAlgError):
        nv.jacrev(gradient)(a).eval()
