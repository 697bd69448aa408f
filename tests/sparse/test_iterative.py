"""Conjugate gradients and GMRES against dense solves."""

import numpy as np
import pytest
import scipy.sparse

import nuvec as nv
from nuvec.sparse import cg, csr_array, gmres

long = pytest.mark.long


def banded(size, above=-1.0, middle=2.5):
    return scipy.sparse.diags_array([-1, middle, above], offsets=[-1, 0, 1], shape=(size, size)).tocsr()


B = np.random.default_rng(0).normal(size=100)
SYSTEMS = pytest.mark.parametrize(("solve", "a"), [(cg, banded(100)), (gmres, banded(100, -1.4))], ids=["cg", "gmres"])


@SYSTEMS
def test_solutions_and_gradients(solve, a):
    x, multiplier = np.linalg.solve(a.toarray(), B), np.linalg.solve(a.toarray().T, B)
    found, pull = nv.vjp(solve, csr_array(a), B)
    by_a, by_b = pull(B)
    assert np.allclose(found, x, 0, 1e-8) and np.allclose(by_b, multiplier, 0, 1e-8)
    assert np.allclose(by_a.data, -np.outer(multiplier, x)[a.nonzero()], 0, 1e-7)


def test_the_gradient_is_right_where_cg_solves_a_system_that_is_not_symmetric():
    a = banded(100, -0.9, 7.0)
    by_b = nv.vjp(cg, csr_array(a), B)[1](B)[1]
    assert np.allclose(by_b, np.linalg.solve(a.toarray().T, B), 0, 1e-9)


@SYSTEMS
def test_right_sides_of_any_size_and_failures(solve, a):
    def solved(b):
        return solve(csr_array(a), b)

    assert np.allclose(solved(1e-200 * B) * 1e200, solved(B)) and not solved(0 * B).any()
    with pytest.raises(nv.Error, match="NaN or an infinity in b"):
        solved(B * np.nan).eval()
    with pytest.raises(nv.Error, match=r"a has shape \(100, 100\) and b has \(3,\)"):
        solved(B[:3])


@long
@SYSTEMS
def test_a_preconditioner_serves_the_derivatives_too(solve, a):
    inverse = np.linalg.inv(a.toarray())

    def total(shift, M=inverse):
        return solve(lambda x: a @ x + shift * x, B, M=M, max_steps=2) @ B

    zero, powers = np.float64(0), [B @ np.linalg.matrix_power(inverse, n) @ B for n in (1, 2, 3)]
    assert np.allclose([total(zero), -nv.grad(total)(zero), nv.hessian(total)(zero) / 2], powers)
    with pytest.raises(nv.Error, match="has not converged after max_steps=2"):
        total(zero, None).eval()


@long
@SYSTEMS
def test_a_singular_system_fails_alone(solve, a):
    diagonals = np.stack([1 + B * B, np.where(B > 1, 0, 1 + B * B)])
    found = nv.vmap(lambda d: solve(lambda x: d * x, B, throw=False))(diagonals)
    assert np.allclose(found[0], B / diagonals[0]) and np.isnan(found[1]).all()


@long
@pytest.mark.parametrize(("solve", "above"), [(cg, -1j), (gmres, 0.5 + 1j)])
def test_complex_systems(solve, above):
    a = 3 * np.eye(100) + above * np.eye(100, k=1) + 1j * np.eye(100, k=-1)
    found, wanted = (nv.value_and_grad(lambda b, f=f: abs(f(a, b)[0] + 1j))(B + 1j) for f in (solve, nv.linalg.solve))
    assert np.isclose(found[0], wanted[0]) and np.allclose(found[1], wanted[1])


@long
def test_float32_ends_where_rounding_does():
    a = banded(300, middle=2.0)
    found = cg(a.astype("f"), np.ones(300, "f"))
    assert found.dtype == np.float32 and np.allclose(found, np.linalg.solve(a.toarray(), np.ones(300)), 1e-3)


@long
def test_trees_starts_and_restarts():
    found = gmres(lambda x: {"u": x["v"].sum() + x["u"], "v": 2 * x["v"]}, {"v": B[:2], "u": 1.0}, restart=2)
    assert np.allclose(found["v"], B[:2] / 2) and np.isclose(found["u"], 1 - B[:2].sum() / 2)
    assert np.allclose(cg(banded(100), banded(100) @ B, B, max_steps=1), B)
    with pytest.raises(nv.Error, match="larger restart"):
        gmres(lambda x: nv.roll(x, 1), np.eye(100)[0], restart=5).eval()
