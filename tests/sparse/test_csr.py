"""Sparse products against SciPy's, and SciPy's matrices under transforms."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, close, noise

import nuvec as nv
from nuvec._frontend.arrays import handle
from nuvec._kernels import sparse as kernels
from nuvec.sparse import csr_array


def uneven(lengths, columns):
    """With unsorted and repeated indices."""
    random, indptr = np.random.default_rng(0), np.cumsum([0, *lengths], dtype=np.int32)
    indices = random.integers(0, columns, indptr[-1], np.int32)
    return scipy.sparse.csr_array((random.standard_normal(indptr[-1]), indices, indptr), (len(lengths), columns))


def dense(*shape):
    return noise(*shape, dtype=np.float64)


SMALL = uneven([2, 0, 3, 1], 4)
SKEWED = uneven([0, 16_384, 1, 70_000, 16_385, *[0] * 5000, *[3] * 3000, 32_768, 0], 500)
FORMS = ["csr_matrix", "csc_array", "coo_array", "lil_array", "dok_array", "dia_matrix", "bsr_array"]


@pytest.mark.parametrize("width", [(), (3,), (35,)])
def test_rows_of_unequal_length(width):
    matrix, x, y = csr_array(SKEWED), dense(500, *width), dense(SKEWED.shape[0], *width)
    close(matrix @ x, SKEWED @ np.asarray(x), atol=1e-10)
    close(matrix.T @ y, SKEWED.T @ np.asarray(y), atol=1e-10)
    terms = np.repeat(np.asarray(y), np.diff(SKEWED.indptr), 0) * np.asarray(x)[SKEWED.indices]
    close(nv.grad(lambda a: nv.sum(y * (a @ x)))(matrix).data, terms.reshape(SKEWED.nnz, -1).sum(1), atol=1e-12)


def test_bits_depend_on_neither_threads_nor_batch(restore_threads):
    def both(a, x):
        return (a @ x) @ a

    matrix, xs = csr_array(SKEWED), dense(3, 500)
    want = nv.stack([both(matrix, x) for x in xs]).eval()
    for threads in (1, 5):
        nv.set_num_threads(threads)
        assert_same(nv.compile(nv.vmap(both, (None, 0)))(matrix, xs), want)


def test_a_batch_of_matrices_with_their_own_patterns():
    def stacked(trees):
        return nv.tree.map(lambda *leaves: nv.stack(leaves), *trees)

    matrices, x = [csr_array(SMALL), csr_array(uneven([1, 4, 0, 1], 4))], dense(4)
    slopes = nv.grad(lambda a, x: nv.sum((a @ x) ** 2), (0, 1))
    assert_same(nv.vmap(slopes, (0, None))(stacked(matrices), x), stacked(slopes(a, x) for a in matrices))


def test_stacks_scalars_and_pickles():
    matrix, x = pickle.loads(pickle.dumps(csr_array(SMALL[:3]))), dense(3, 4, 1)
    close((-2 * matrix / 4) @ x, -0.5 * SMALL[:3].toarray() @ np.asarray(x))
    close(np.asarray(x).mT @ matrix.T, np.asarray(x).mT @ SMALL[:3].toarray().T)
    assert (csr_array(([], [], [0, 0]), shape=(1, 2)) @ nv.ones(2)).tolist() == [0]


def test_toarray_keeps_an_infinity_in_its_place():
    matrix = SMALL[:3].copy()
    matrix.data[0] = np.inf
    close(csr_array(matrix).toarray(), matrix.toarray())
    close(csr_array(matrix).T.toarray(), matrix.toarray().T)
    close(nv.grad(lambda a: a.toarray()[2].sum())(csr_array(matrix)).data, np.array([0.0, 0, 1, 1, 1]))


def test_prefetching_changes_no_bit_and_skips_no_check(monkeypatch):
    def slopes(a):
        return nv.compile(nv.grad(lambda a, x: nv.sum((a @ x) ** 2), (0, 1)))(a, dense(500))

    matrix = csr_array(SKEWED)
    want = slopes(matrix)
    monkeypatch.setattr(kernels, "_CACHED_NUMBERS", 0)
    assert_same(slopes(matrix), want)
    matrix.indices[-1] = 2**31 - 1
    with pytest.raises(IndexError, match="out of range"):
        slopes(matrix)


def test_a_list_of_arrays_is_left_to_scipy():
    close(SMALL @ list(dense(4)), SMALL @ np.asarray(dense(4)))


def test_a_product_that_scipy_keeps_to_itself_is_right_or_refused(monkeypatch):
    monkeypatch.setattr(handle, "_is_in_sparse_product", lambda x, frame: False)
    close(SMALL @ dense(4), SMALL.toarray() @ np.asarray(dense(4)))
    for transform in (nv.grad, nv.compile):
        with pytest.raises(nv.Error, match=r"SciPy matrix .*nv\.sparse\.csr_array"):
            transform(lambda x: (SMALL @ x).sum())(dense(4))


@pytest.mark.parametrize("form", FORMS)
def test_scipys_matrices_under_transforms(form):
    matrix, x, full = getattr(scipy.sparse, form)(SMALL.toarray()), dense(4), SMALL.toarray()

    def f(x, a=matrix):
        return a @ x + x @ a + a.T @ x

    want = full + 2 * full.T
    for got in (f(x), nv.compile(f)(x), nv.compile(f)(x, matrix), nv.jvp(f, [x], [x])[1], nv.vmap(f)(x[None])[0]):
        close(nv.tree.leaves(got)[0], want @ np.asarray(x))
    close(nv.grad(lambda x, a: f(x, a).sum())(x, matrix), want.sum(0))
    close(nv.scan(lambda x, _: (f(x), None), x, None, length=2)[0], want @ want @ np.asarray(x))


def test_a_later_change_does_not_reach_a_product():
    matrix, x = SMALL.copy(), dense(4)
    product, (_, pullback) = matrix @ x, nv.vjp(lambda x: matrix @ x, x)
    matrix.data[:] = 0
    close(product, SMALL @ np.asarray(x))
    close(pullback(x)[0], SMALL.T @ np.asarray(x))


@pytest.mark.parametrize("form", ["csr", "lil", "dok"])
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_a_compiled_function_notices_a_change(form):
    matrix, x = scipy.sparse.csr_array(SMALL.toarray()).asformat(form), dense(4)
    captured, passed = nv.compile(lambda x: matrix @ x), nv.compile(lambda a, x: a @ x)
    for value in (0, 2, 3):
        matrix[1, 1] = value
        for _ in range(3):
            close(captured(x), matrix.toarray() @ np.asarray(x))
            close(passed(matrix, x), matrix.toarray() @ np.asarray(x))


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [("indices", 20_000, 500), ("indices", 0, -1), ("indptr", 0, 1), ("indptr", -1, 2**30), ("indptr", 6000, -5),
     ("indptr", 4004, 2**31 - 1), ("indptr", 7000, 0)],
)  # fmt: skip
def test_bad_indices_raise(name, place, value):
    matrix, x, y = csr_array(SKEWED), dense(500), dense(SKEWED.shape[0])
    getattr(matrix, name)[place] = value
    for product in (lambda a: a @ x, lambda a: y @ a, nv.grad(lambda a: y @ (a @ x)), csr_array.toarray):
        with pytest.raises(IndexError, match="out of range" if name == "indices" else "indptr must rise"):
            nv.eval(product(matrix))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: csr_array(np.eye(2)), "needs a SciPy matrix"),
        (lambda: csr_array(([1.0], [0], [0, 1])), "shape="),
        (lambda: csr_array(([1.0], [0.0], [0, 1]), shape=(1, 1)), "must be integers"),
        (lambda: csr_array(([1.0], [0, 0], [0, 1]), shape=(1, 1)), "one length"),
        (lambda: csr_array(([1.0], [0], [0, 1]), shape=(2, 1)), "indptr must have shape"),
        (lambda: csr_array(SMALL) @ nv.ones(3), "do not fit"),
        (lambda: nv.grad(lambda a: (a @ dense(4)).sum())(SMALL), "convert it with nv.sparse.csr_array"),
        (lambda: (csr_array(([], [], [0, 5]), shape=(1, 4)) @ dense(4)).eval(), "indptr must rise"),
        (lambda: csr_array(scipy.sparse.coo_array(np.ones(3))), "two axes"),
        (lambda: np.dot(csr_array(SMALL), np.ones(4)), "write A @ x"),
        (lambda: nv.matmul(csr_array(SMALL), nv.ones(4)), "write A @ x"),
        (lambda: csr_array(SMALL) @ SMALL, "must be dense"),
        (lambda: csr_array(SMALL) * nv.ones(4), "only a scalar"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(nv.Error, match=message):
        call()
