"""What the op table cannot say about `nv.linalg`: complex and degenerate matrices, failures, loops and threads."""

import pickle

import numpy as np
import pytest
import scipy.linalg
from helpers import assert_same, close, run_python

import nuvec as nv
from nuvec import linalg as la

SINGULAR = np.array([[1.0, 2, 3], [2, 4, 6], [1, 0, 1]])


def matrix(*shape, dtype=np.float64, seed=0):
    random = np.random.default_rng(seed)
    values = random.standard_normal(shape)
    return (values + 1j * random.standard_normal(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def polar(a, full_matrices=False):
    u, s, vh = la.svd(a, full_matrices)
    rank = s.shape[-1]
    return u[:, :rank] @ vh[:rank], s, u[:, rank:] @ u[:, rank:].mT.conj(), vh[rank:].mT.conj() @ vh[rank:]


def complete_qr(a):
    q, r = la.qr(a, "complete")
    return q[:, :2], r, q[:, 2:] @ q[:, 2:].mT.conj()


def magnitudes(decompose):
    """The phases of vectors are arbitrary."""
    return lambda a: (decompose(a)[0], abs(decompose(a)[1]))


SQUARE, TALL, WIDE = (3, 3), (4, 2), (2, 4)
COMPLEX_CASES = {
    "solve": (la.solve, SQUARE, (3, 2)),
    "solve_triangular": (lambda a, b: la.solve_triangular(a, b, upper=True), SQUARE, (3,)),
    "inv": (la.inv, SQUARE),
    "det": (la.det, SQUARE),
    "slogdet": (la.slogdet, SQUARE),
    "cholesky": (lambda a: la.cholesky(a + 9 * np.eye(3), upper=True), SQUARE),
    "cholesky_inv": (la.cholesky_inv, SQUARE),
    "tall qr": (complete_qr, TALL),
    "wide qr": (la.qr, WIDE),
    "tall lu": (lambda a: la.lu(a)[1:], TALL),
    "wide lu": (lambda a: la.lu(a)[1:], WIDE),
    "eigh": (magnitudes(la.eigh), SQUARE),
    "eig": (magnitudes(la.eig), SQUARE),
    "tall svd": (lambda a: polar(a, True), TALL),
    "wide svd": (lambda a: polar(a, True), WIDE),
    "tall pinv": (la.pinv, TALL),
    "wide lstsq": (lambda a, b: la.lstsq(a, b)[0], WIDE, (2,)),
    "tall lstsq": (lambda a, b: la.lstsq(a, b)[:2], TALL, (4, 2)),
    "norms": (lambda a: (la.norm(a), la.norm(a, "nuc"), la.norm(a[0], 3)), TALL),
}


@pytest.mark.parametrize("name", COMPLEX_CASES)
def test_complex_derivatives_match_finite_differences(name):
    function, *shapes = COMPLEX_CASES[name]
    point = [nv.array(matrix(*shape, dtype=complex, seed=seed)) for seed, shape in enumerate(shapes)]
    nv.testing.check_gradients(function, *point, order=2 if name in ("det", "solve") else 1)


def test_complex_values():
    a, b = matrix(2, 3, 3, dtype=complex), matrix(3, 2, dtype=complex, seed=1)
    for name in ("inv", "det", "pinv", "svdvals", "eigvals", "eigvalsh", "matrix_norm", "cond"):
        close(getattr(la, name)(a), getattr(np.linalg, name)(a), 1e-10)
    close(la.solve(a, b), np.linalg.solve(a, b), 1e-10)
    close(abs(la.eigh(a, "U")[1]), abs(np.linalg.eigh(a, "U")[1]), 1e-10)
    values, vectors = map(np.asarray, la.eigh(a + a.mT.conj(), "U"))
    close((a + a.mT.conj()) @ vectors, vectors * values[:, None], 1e-10)
    positive = a @ a.mT.conj()
    close(la.cholesky(np.triu(positive), upper=True), np.linalg.cholesky(positive, upper=True), 1e-10)
    close(la.cholesky_inv(la.cholesky(positive, True), True), np.linalg.inv(positive), 1e-10)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("shape", [(70, 70), (100, 40), (40, 100)])
def test_lu_over_several_blocks(shape, dtype):
    a = matrix(2, *shape, dtype=dtype)
    packed, pivots = la.lu_factor(a)
    for got, swaps, one in zip(np.asarray(packed), np.asarray(pivots), a, strict=True):
        want = scipy.linalg.lu_factor(one)
        close(got, want[0], 1e-10)
        assert swaps.tolist() == want[1].tolist()


def test_lu_of_a_singular_matrix():
    p, lower, upper = map(np.asarray, la.lu(SINGULAR * [0, 1, 1]))
    close(lower[p] @ upper, SINGULAR * [0, 1, 1], 1e-10)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("unit", [False, True])
def test_triangular_solves_over_several_blocks(lower, unit):
    a, b = matrix(101, 101) / 10 + 2 * np.eye(101), matrix(101, 3, seed=1)
    a[(0, -1) if lower else (-1, 0)] = np.nan  # in the triangle that is not read
    want = scipy.linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit, check_finite=False)
    close(la.solve_triangular(a, b, lower=lower, unit_diagonal=unit), want, 1e-10)


def test_lstsq_is_accurate_when_ill_conditioned():
    a = np.vander(np.linspace(0, 1, 50), 14)
    assert np.abs(a @ np.asarray(la.lstsq(a, a.sum(1))[0]) - a.sum(1)).max() < 1e-12


@pytest.mark.parametrize("a", [SINGULAR, np.ones((3, 3)), np.zeros((2, 2)), np.arange(9.0).reshape(3, 3) / 7])
def test_det_has_two_derivatives_at_singular_matrices(a):
    nv.testing.check_gradients(la.det, nv.array(a), order=2)


def test_det_has_a_third_derivative_at_repeated_singular_values():
    nv.testing.check_gradients(la.det, nv.eye(3, dtype=nv.float64), order=3)


@pytest.mark.parametrize(
    "values", [lambda a: la.eigh(a)[0], la.eigvalsh, lambda a: la.svd(a)[1], la.svdvals, lambda a: la.eig(a)[0].real]
)
def test_repeated_values_give_the_right_gradient(values):
    def looped(a):
        return nv.scan(lambda total, _: (total + (values(a) ** 2).sum(), None), 0 * a[0, 0], nv.arange(1))[0]

    a = 2 * np.eye(3)
    close(nv.grad(lambda a: (values(a) ** 2).sum())(a), 2 * a, 1e-10)
    close(nv.grad(looped)(a), 2 * a, 1e-10)


def test_a_projector_has_a_gradient_where_rounding_parts_equal_values():
    def projector(a):
        vectors = la.eigh(a).eigenvectors[:, :3]
        return vectors @ vectors.mT

    q = np.linalg.qr(matrix(4, 4)).Q
    nv.testing.check_gradients(projector, nv.array((q * [1, 1, 1, 3]) @ q.T), order=1)


def test_repeated_values_that_a_loss_does_not_tell_apart_stay_harmless():
    def leading(a):
        values, vectors = la.eigh(a)
        return values[-1] * vectors[0, -1] * vectors[1, -1]

    q = np.linalg.qr(matrix(3, 3)).Q
    a = nv.array((q * [2, 2, 5]) @ q.T)
    nv.testing.check_gradients(leading, a, order=1)
    nv.testing.check_gradients(lambda a: la.eigvalsh(a)[-1] ** 2, a)

    def with_total(a):
        values, vectors = la.eigh(a)
        return values.sum() + vectors[0, -1] ** 2

    close(nv.grad(with_total)(a), np.eye(3) + nv.grad(lambda a: la.eigh(a)[1][0, -1] ** 2)(a), 1e-10)


def test_pinv_and_the_polar_factor_need_no_gaps():
    nv.testing.check_gradients(lambda a: (la.pinv(a), polar(a)[0]), nv.eye(3, 2, dtype=nv.float64), order=1)


FAILURES = {
    "solve": lambda a: la.solve(a, a[0]),
    "inv": la.inv,
    "cholesky": la.cholesky,
    "matrix_power": lambda a: la.matrix_power(a, -1),
    "solve_triangular": lambda a: la.solve_triangular(a * 0, a),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_singular_matrix_is_an_error_of_both_kinds(name):
    for function in (FAILURES[name], nv.compile(FAILURES[name])):
        with pytest.raises(np.linalg.LinAlgError, match=f"^{name}: .*(singular|not positive definite)") as raised:
            function(nv.array(SINGULAR)).eval()
        assert isinstance(raised.value, nv.Error)
        assert pickle.loads(pickle.dumps(raised.value)).op_name == name


def test_code_that_is_not_reached_does_not_fail():
    def guarded(a):
        return nv.cond(la.det(a) != 0, la.inv, la.pinv, a)

    def never(a):
        return nv.while_loop(lambda x: x[0, 0] < 0, lambda x: x + la.inv(a), a)

    close(nv.compile(nv.vmap(guarded))(np.stack([SINGULAR, np.eye(3)])), [np.linalg.pinv(SINGULAR), np.eye(3)], 1e-10)
    close(nv.compile(never)(SINGULAR), SINGULAR, 1e-10)


def test_factorisations_in_a_loop():
    def step(p, y):
        p = la.inv(la.inv(p) + nv.outer(y, y))
        return p, la.slogdet(p).logabsdet

    def total(p, ys):
        return nv.scan(step, p, ys)[1].sum()

    p, ys = nv.eye(3, dtype=nv.float64), matrix(4, 3)
    precisions = np.eye(3) + np.cumsum(ys[:, :, None] * ys[:, None], 0)
    value, gradient = nv.value_and_grad(total)(p, ys)
    close(value, -np.linalg.slogdet(precisions)[1].sum(), 1e-10)
    close(gradient, np.linalg.inv(precisions).sum(0), 1e-10)
    assert_same(nv.compile(nv.value_and_grad(total))(p, ys), (value, gradient))


def test_values_that_are_not_finite_spoil_only_their_own_matrix():
    source = """
        import numpy as np, nuvec as nv
        from nuvec import linalg as la
        for bad in (np.nan, np.inf):
            a = np.stack([np.eye(4) + 1] * 2)
            a[1, 0, 0] = bad
            for f in (la.svd, la.svdvals, la.eig, la.eigh, la.cholesky, la.pinv, la.qr, la.inv, la.det, la.lu_factor):
                result = np.asarray(nv.tree.leaves(f(a))[0])
                assert np.isfinite(result[0]).all() and (bad == np.inf or np.isnan(result[1]).any()), f
        print("done")
    """
    assert run_python(source, timeout=60) == "done\n"


def test_empty_matrices():
    for shape in [(0, 0), (0, 3), (3, 0)]:
        a = np.zeros(shape)
        for name in ("svd", "qr", "pinv", *(("det", "slogdet", "inv", "eigh", "cholesky") * (shape == (0, 0)))):
            got, want = (nv.tree.leaves(getattr(module, name)(a)) for module in (la, np.linalg))
            assert [np.shape(x) for x in got if np.ndim(x)] == [np.shape(x) for x in want if np.ndim(x)]
        assert la.matrix_rank(a).item() == la.norm(a, 2).item() == 0
        close(la.lstsq(a, np.ones(shape[0]))[0], np.zeros(shape[1]), 1e-10)
    assert la.det(np.zeros((0, 0))).item() == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_norms_neither_overflow_nor_underflow(dtype):
    info = np.finfo(dtype)
    for size in (2.0 ** (info.maxexp - 4), float(info.tiny)):
        x = np.array([3 * size, -4 * size], dtype)
        value, gradient = nv.value_and_grad(la.norm)(x)
        assert value.item() == 5 * size
        close(gradient, [0.6, -0.8], 1e-6)
        close(la.norm(x, 3).item() / size, 91 ** (1 / 3), 1e-6)
    assert la.norm(np.array([np.inf, 1], dtype)).item() == np.inf


def test_halves_are_computed_in_single_precision():
    a = nv.array([[300, 400], [0, 500]], nv.float16)
    for function in (la.norm, la.inv, la.svdvals):
        assert_same(function(a), function(a.astype(nv.float32)).astype(nv.float16))
    assert la.eigvals(a).dtype == nv.complex64
