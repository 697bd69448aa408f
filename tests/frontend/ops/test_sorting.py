"""Sorts at the edges of networks, blocks and merges, and what is built on them, against NumPy."""

import numpy as np
import pytest
from helpers import assert_same, run_python
from op_table.sorting import falling_order

import nuvec as nv


def tied(shape, dtype="float32"):
    """With many repeats, zeros of both signs, and values that sort last."""
    random = np.random.default_rng(5)
    x = (random.normal(size=shape) * 40).round().astype(dtype)
    rare = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0] if x.dtype.kind == "f" else [np.iinfo(dtype).max]
    x.flat[::7] = random.choice(np.array(rare, dtype), x.flat[::7].size)
    return x


def assert_equal(got, want):
    got, want = np.asarray(got), np.asarray(want)
    np.testing.assert_array_equal(got, want, strict=True)
    assert (np.signbit(got[got == 0].real) == np.signbit(want[want == 0].real)).all()


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("shape", [(3, 256), (3, 257), (4097,), (2, 140_001)])
def test_sorts_are_stable_across_blocks(shape, dtype):
    x = tied(shape, dtype)
    assert_equal(nv.sort(x), np.sort(x, kind="stable"))
    assert_equal(nv.argsort(x), np.argsort(x, kind="stable"))


def test_runs_that_do_not_interleave():
    rising = np.arange(140_001, dtype=np.float32)
    for x in (rising, rising[::-1], rising % 1000, rising * 0):
        assert_equal(nv.sort(x), np.sort(x))


def test_narrow_vectors_on_one_thread():
    program = """
        import numpy as np, nuvec as nv
        x = np.random.default_rng(0).integers(-99, 99, 9001, np.int32)
        assert np.array_equal(np.asarray(nv.sort(x)), np.sort(x))
    """
    run_python(program, NUMBA_CPU_NAME="generic", NUVEC_NUM_THREADS="1", PYTHONWARNINGS="ignore")


@pytest.mark.parametrize(("length", "k"), [(1024, 1), (5003, 7), (5003, 0), (40, 40)])
def test_top_k_gives_the_first_of_ties(length, k):
    x = np.clip(tied((2, length)), None, 60)
    x[1, :-3] = np.nan_to_num(x[1, :-3])
    values, places = nv.top_k(x, k)
    assert_equal(places, falling_order(x)[:, :k])
    assert_equal(values, np.take_along_axis(x, np.asarray(places), 1))


@pytest.mark.parametrize("kth", [5, -6, (1, 3), 500])
def test_partitions(kth):
    x = np.random.default_rng(1).integers(0, 300, (2, 1000))
    x[:, 1:3] = -1, 999  # one of the best is in place already
    order = np.asarray(nv.argpartition(x, kth))
    assert (np.sort(order) == np.arange(1000)).all()
    got = np.take_along_axis(x, order, 1)
    assert_equal(nv.partition(x, kth), got)
    for place in np.atleast_1d(kth):
        assert (got[:, :place] <= got[:, [place]]).all() and (got[:, place:] >= got[:, [place]]).all()


def test_halves_and_complex_numbers():
    x = tied(9, "float16")
    assert_equal(nv.sort(x), np.sort(x, kind="stable"))
    assert nv.topk(nv.array([1, 3, 2], nv.bfloat16), 2).tolist() == [3, 2]
    z = np.array([1 + 2j, 1 - 1j, -3j, 1 + 2j, 0], np.complex64)
    assert_equal(nv.sort(z), np.sort(z))
    assert_equal(nv.unique(z), np.unique(z))


def test_unique_slices_and_sizes():
    x = np.random.default_rng(2).integers(0, 2, (3, 9))
    for got, want in zip(nv.unique(x, True, True, True, 1), np.unique(x, True, True, True, 1), strict=True):
        assert_equal(got, want.reshape(got.shape))
    assert nv.unique([3, 1, 3, 2], 2).tolist() == [1, 2]
    assert nv.compile(lambda x: nv.unique_values(x, size=4))(nv.array([3, 1, 3])).tolist() == [1, 3, 1, 1]
    assert nv.grad(lambda x: nv.unique_values(x)[0])(nv.array([3.0, 1.0])).tolist() == [0, 1]
    for transform in (nv.compile, nv.vmap):
        with pytest.raises(nv.Error, match=r"unique_all.*size="):
            transform(nv.unique_all)(x)


def test_searching_with_a_sorter_and_in_rows():
    x, values = tied((2, 9)), tied((2, 4))
    order = np.argsort(x)
    want = [np.searchsorted(x[row], values[row], sorter=order[row]) for row in range(2)]
    assert_equal(nv.searchsorted(x, values, sorter=order), want)
    assert nv.searchsorted([1, 2, 3], 2.5).item() == 2


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "midpoint", "hazen", "weibull", "inverted_cdf"])
def test_methods_of_quantiles(method):
    x, q = np.random.default_rng(3).normal(size=(2, 10)), np.array([0, 0.03, 0.3, 0.5, 0.97, 1])
    np.testing.assert_allclose(nv.quantile(x, q, 1, method=method), np.quantile(x, q, 1, method=method), rtol=1e-14)


def test_medians_at_the_edges():
    assert nv.median([[3e38, 3e38], [1, np.inf]], 1).tolist() == [np.float32(3e38), np.inf]
    assert np.isnan([nv.median(nv.zeros(0)).item(), nv.nanmedian([np.nan]).item()]).all()
    assert nv.grad(nv.median)(nv.array([4.0, 1, 3, 9])).tolist() == [0.5, 0, 0.5, 0]
    with pytest.raises(ValueError, match="from 0 to 1"):
        nv.compile(nv.quantile)(nv.ones(3), nv.array(2.0))


def test_histograms():
    x, weights = np.random.default_rng(4).normal(size=(2, 50))
    for options in ({}, {"bins": [-1, 0, 0.5, 3], "weights": weights}, {"bins": 3, "density": True}):
        for got, want in zip(nv.histogram(x, **options), np.histogram(x, **options), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-13)
    for bad in ({"bins": [1, 0]}, {"range": (0, np.inf)}):
        with pytest.raises(ValueError, match="histogram"):
            nv.eval(nv.histogram(x, **bad))


def test_interp_with_a_period_and_one_point():
    args = np.array([-200.0, 10, 355]), np.array([190.0, -10, 30]), np.array([1.0, 5, 2])
    np.testing.assert_allclose(nv.interp(*args, period=360), np.interp(*args, period=360), rtol=1e-14)
    assert_same(nv.interp([0, 1, 2], [1], [7], left=3), nv.array([3.0, 7, 7]))


def test_isin_takes_numbers_that_the_dtype_cannot_hold():
    assert nv.isin(nv.array([200, 3], nv.uint8), [-56, 3, 456]).tolist() == [False, True]
