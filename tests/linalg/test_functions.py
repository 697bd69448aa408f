"""Matrix functions where they are hard: stiff, defective and singular matrices, and repeated eigenvalues."""

import mpmath
import numpy as np
import pytest
import scipy.linalg
from helpers import close

import nuvec as nv
from nuvec import linalg as la

RANDOM = np.random.default_rng(0).standard_normal((3, 3, 3))
DIRECTION, BASIS = RANDOM[0], np.linalg.qr(RANDOM[1]).Q
JORDAN = 2 * np.eye(3) + np.eye(3, k=1)
REPEATED = (BASIS * [2, 2, 5]) @ BASIS.T


def slope(function, a):
    """Along DIRECTION, from the function of a block matrix."""
    return function(np.block([[a, DIRECTION], [0 * a, a]]))[:3, 3:]


def exact_expm(a):
    with mpmath.workdps(50):
        return np.array(mpmath.expm(mpmath.matrix(a.tolist())).tolist(), float)


def assert_near(got, want, tolerance):
    assert np.abs(np.asarray(got) - want).max() <= tolerance * np.abs(want).max()


def test_expm_and_its_gradient():
    stiff = np.array([[-1e7, 1e7, 0], [1, -1.01, 0.01], [0, 1e-3, -1e-3]])
    for a in (0 * JORDAN, np.eye(3), JORDAN, stiff, RANDOM[2] - 60 * np.eye(3), 20 * RANDOM[2]):
        assert_near(la.expm(a), exact_expm(a), 1e-13)
        assert_near(nv.grad(lambda a: (la.expm(a) * DIRECTION).sum())(a), slope(exact_expm, a.T), 1e-13)
    for a in (0 * JORDAN, JORDAN):
        nv.testing.check_gradients(la.expm, nv.array(a), order=2)
    assert np.isnan(np.asarray(la.expm(np.diag([1, np.inf, 1])))).all()


@pytest.mark.parametrize("name", ["sqrtm", "logm"])
def test_roots_and_logarithms_need_no_gaps(name):
    function, reference = getattr(la, name), getattr(scipy.linalg, name)
    for a in (np.eye(3), REPEATED, REPEATED + 1e-9 * DIRECTION @ DIRECTION.T, JORDAN):
        close(function(a), reference(a), 1e-12)
        close(nv.grad(lambda a: (function(a) * DIRECTION).sum())(a), slope(reference, a.T), 1e-7)


@pytest.mark.parametrize("name", ["sqrtm", pytest.param("logm", marks=pytest.mark.long)])
def test_second_derivatives_at_repeated_eigenvalues(name):
    for a in (np.eye(3), REPEATED):
        nv.testing.check_gradients(getattr(la, name), nv.array(a), order=2)


def test_singular_and_negative_matrices():
    projector = BASIS[:, :2] @ BASIS[:, :2].T
    close(la.sqrtm(projector), projector, 1e-7)
    for function, a in [(la.sqrtm, -REPEATED), (la.sqrtm, np.eye(3, k=1)), (la.logm, -JORDAN), (la.logm, 0 * JORDAN)]:
        with pytest.raises(la.LinAlgError, match=f"^{function.__name__}: .* zero or negative"):
            function(a).eval()
    assert np.isnan(np.asarray(la.sqrtm(-REPEATED, throw=False))).all()
    assert np.isnan(np.asarray(la.sqrtm(REPEATED * np.nan))).all()


@pytest.mark.long
@pytest.mark.parametrize("name", ["expm", "sqrtm", "logm"])
def test_complex_and_large_batches(name):
    function, reference = getattr(la, name), getattr(scipy.linalg, name)
    a = RANDOM[0] + 1j * RANDOM[1]
    close(function(np.stack([a, a + a.T.conj()]))[0], reference(a), 1e-12)
    close(function(np.diag([-4 + 0j, 1, 2])), np.diag(getattr(np, name[:-1])([-4 + 0j, 1, 2])), 1e-12)
    nv.testing.check_gradients(function, nv.array(a @ a.T.conj()), order=1)
    large = (np.random.default_rng(0).standard_normal((2, 50, 50)) / 10 + np.eye(50)).astype(np.float32)
    large[1] += large[1].T
    close(function(large), [reference(x.astype(float)) for x in large], 1e-5)
    assert function(np.zeros((0, 3, 3))).shape == (0, 3, 3) and function(np.zeros((0, 0))).shape == (0, 0)


def test_structured_matrices_take_batches_and_nothing():
    assert la.block_diag().shape == (1, 0)
    assert la.block_diag(np.ones((2, 0)), [1]).tolist() == [[0], [0], [1]]
    close(la.block_diag(RANDOM, [1, 2])[1], scipy.linalg.block_diag(RANDOM[1], [1, 2]), 0)
    close(la.toeplitz(DIRECTION * 1j)[2], scipy.linalg.toeplitz(DIRECTION[2] * 1j), 0)
    assert la.toeplitz([], [1, 2]).shape == (0, 2)
