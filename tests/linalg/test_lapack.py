"""LAPACK, called from compiled code: its results, its workspaces and its threads."""

import threading

import numpy as np
import pytest
from helpers import assert_same, close, run_python
from threadpoolctl import ThreadpoolController

from nuvec import linalg as la


def matrix(*shape, dtype=np.float64):
    random = np.random.default_rng(0)
    values = random.standard_normal(shape)
    return (values + 1j * random.standard_normal(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def arrays(results):
    return map(np.asarray, results)


@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.complex128, marks=pytest.mark.long)])
@pytest.mark.parametrize("shape", [(90, 40), (40, 90)])
def test_rectangular_factorisations(shape, dtype):
    a = matrix(*shape, dtype=dtype)
    for mode, is_full in (("reduced", False), ("complete", True)):
        for got, want in zip(la.qr(a, mode), np.linalg.qr(a, mode), strict=True):
            close(got, want, 1e-10)
        u, s, vh = arrays(la.svd(a, is_full))
        close((u[:, :40] * s) @ vh[:40], a, 1e-10)
        close(u.T.conj() @ u, np.eye(u.shape[1]), 1e-10)
        close(vh @ vh.T.conj(), np.eye(len(vh)), 1e-10)
    close(la.svdvals(a), np.linalg.svdvals(a), 1e-10)


def test_eigenvectors_of_a_batch_in_which_one_matrix_is_not_finite():
    a = matrix(3, 40, 40)
    a[1, 7, 2] = np.inf
    for decompose, whole in ((la.eig, a), (la.eigh, np.tril(a) + np.tril(a, -1).mT)):
        values, vectors = arrays(decompose(a))
        close(whole[::2] @ vectors[::2], vectors[::2] * values[::2, None], 1e-10)
        assert np.isnan(values[1]).all() and np.isnan(vectors[1]).all()


def blas():
    la.eigvalsh(matrix(40, 40)).eval()
    libraries = ThreadpoolController().select(user_api="blas")
    return libraries, lambda: {library.get_num_threads() for library in libraries.lib_controllers}


def test_bits_do_not_depend_on_the_threads_of_blas():
    a, results, (libraries, counts) = matrix(2, 300, 300), [], blas()

    def work():
        results.append(la.eigvalsh(a).eval())

    with libraries.limit(limits=1):
        work()
    with libraries.limit(limits=2):
        before, workers = counts(), [threading.Thread(target=work) for _ in range(3)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        assert counts() == before
    assert_same(results[1:], results[:1] * 3)


def test_more_threads_can_be_asked_for():
    a, (_, counts), is_seen = matrix(200, 200), blas(), threading.Event()
    if not (before := counts()):
        pytest.skip("this BLAS has no setting for threads")
    wanted = max(before) + 1

    def work():
        for _ in range(1000):
            if not is_seen.is_set():
                la.eigvalsh(a).eval()

    la.set_num_threads(wanted)
    try:
        (worker := threading.Thread(target=work)).start()
        while worker.is_alive():
            if wanted in counts():
                is_seen.set()
    finally:
        la.set_num_threads(1)
    assert is_seen.is_set() and counts() == before
    with pytest.raises(ValueError, match="at least 1"):
        la.set_num_threads(0)


def test_scipy_waits_until_it_is_needed_and_a_forked_child_can_call_it():
    source = """
        import os, sys, numpy as np, nuvec as nv
        a = np.eye(40) + 1
        nv.linalg.cholesky(a).eval()
        assert "scipy.linalg" not in sys.modules
        assert round(nv.linalg.eigvalsh(a)[-1].item()) == 41
        if hasattr(os, "fork"):
            if not os.fork():
                os._exit(round(nv.linalg.eigvalsh(a)[-1].item()))
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 41
        print("done")
    """
    assert run_python(source, timeout=120) == "done\n"
