"""nuvec as an array API namespace, for SciPy and scikit-learn, and the spellings of NumPy, MLX and JAX."""

import numpy as np
import pytest
from helpers import assert_same, noise, run_python
from ways import both_ways

import nuvec as nv


def test_inspection():
    info = nv.__array_namespace_info__()
    assert nv.ones(1).__array_namespace__(api_version=nv.__array_api_version__) is nv
    assert (info.default_device(), info.devices()[0], info.capabilities()["boolean indexing"]) == (
        nv.cpu(),
        nv.cpu(),
        True,
    )
    assert info.dtypes(kind=("bool", "real floating")) == {
        "bool": nv.bool,
        "float32": nv.float32,
        "float64": nv.float64,
    }
    with nv.default_dtype(nv.float64):
        assert info.default_dtypes()["complex floating"] is nv.complex128
    assert (nv.broadcast_shapes((3, 1), (2,)), nv.shape([[1, 2]]), nv.ndim(1), nv.size(np.ones((2, 3)))) == (
        (3, 2),
        (1, 2),
        0,
        6,
    )
    for call in (lambda: nv.ones(1).__array_namespace__(api_version="1999.12"), lambda: nv.broadcast_shapes(2, 3)):
        with pytest.raises(nv.Error):
            call()


def run_consumer(source):
    """SciPy reads its switch for the array API when it is imported."""
    prelude = """
        import numpy as np, nuvec as nv
        host = np.random.default_rng(0).standard_normal((24, 3))
        def check(f):
            got = f(nv.array(host))
            assert isinstance(got, nv.Array), type(got)
            np.testing.assert_allclose(np.asarray(got), f(host), rtol=1e-9, atol=1e-12)
    """
    assert run_python(prelude + source + "\n        print('done')", timeout=300, SCIPY_ARRAY_API="1") == "done\n"


def test_scipy_computes_with_nuvec_arrays():
    run_consumer("""
        from scipy import cluster, fft, special, stats
        check(lambda x: special.softmax(x, axis=1))
        check(lambda x: special.logsumexp(x, axis=1))
        check(lambda x: stats.skew(x, axis=0))
        check(cluster.vq.whiten)
        check(fft.rfft)
        slope = nv.grad(lambda x: special.softmax(x)[0])(np.zeros(2))
        assert slope.tolist() == [0.25, -0.25]""")


def test_scikit_learn_fits_nuvec_arrays():
    run_consumer("""
        import sklearn
        from sklearn import decomposition, linear_model
        sklearn.set_config(array_api_dispatch=True)
        check(lambda x: linear_model.Ridge(solver="svd").fit(x[:, :2], x[:, 2]).predict(x[:, :2]))
        check(lambda x: decomposition.PCA(2, svd_solver="full").fit_transform(x))""")


def test_every_method_is_an_op():
    docs = [getattr(nv.Array, name).__doc__ or "" for name in dir(nv.Array) if hasattr(nv.Array, name)]
    names = [doc.split("`")[1].removeprefix("nv.") for doc in docs if doc.endswith("` of this array.")]
    assert len(names) > 60
    assert set(names) <= set(nv.__all__)


def test_ops_take_a_stream():
    x = noise(2, 3)
    assert_same(
        (nv.sum(x, stream=nv.cpu), x.exp(stream=None), x.reshape(6, stream=nv.Stream())), (x.sum(), x.exp(), x.ravel())
    )
    assert nv.zeros(2, stream=nv.new_stream(nv.gpu(99))).device is nv.gpu(99)
    assert (nv.device_count(nv.cpu), nv.is_available(nv.cpu()), nv.is_available(nv.gpu(99))) == (1, True, False)


X = np.random.default_rng(0).integers(-9, 9, (3, 4)).astype(np.float64)
SPELT_AS_IN_NUMPY = {
    "pad": lambda xp, x: [
        xp.pad(x, ((2, 7), (0, 1)), mode) for mode in ("reflect", "symmetric", "wrap", "edge", "linear_ramp", "median")
    ],
    "pad options": lambda xp, x: [xp.pad(x, 1, constant_values=((1, 2), (3, 4))), xp.pad(x, 2, "mean", stat_length=2)],
    "pad integers": lambda xp, x: [xp.pad(x.astype(xp.int64), 3, mode) for mode in ("mean", "linear_ramp")],
    "shapes": lambda xp, x: [x.reshape(2, 6, order="F"), *(xp.rot90(x, k) for k in range(4)), xp.array(x, ndmin=3)],
    "conversions": lambda xp, x: [x.flatten("F"), xp.concat([x, x], dtype="f4"), xp.asarray(bytearray(b"ab"))],
    "take": lambda xp, x: [xp.take(x, [-20, -1, 30], mode=mode) for mode in ("clip", "wrap")],
    "insert": lambda xp, x: [
        xp.insert(x, 1, [7, 8, 9], 1),
        xp.insert(x, [-1], [[7], [8]], 0),
        xp.insert(x, np.s_[::3], 0),
    ],
    "delete": lambda xp, x: [xp.delete(x, np.s_[::2], 1), xp.delete(x, x[:, 0] > 0, 0)],
    "where": lambda xp, x: [xp.sum(x, 1, where=x > 0, initial=2), xp.var(x, where=x != 0, ddof=1), *xp.where(x > 0)],
    "gradient": lambda xp, x: [*xp.gradient(x, 2, [0, 1, 3, 7]), xp.diff(x > 0, axis=0, append=True)],
    "statistics": lambda xp, x: [
        *xp.average(x, (1, 0), abs(x.T), True),
        xp.cov(x[0], x[1], bias=True),
        xp.corrcoef(x, rowvar=False),
    ],
    "complex": lambda xp, x: [f(x + 1j * x[::-1]) for f in (xp.mean, xp.var, xp.cov)],
    "magnitudes": lambda xp, x: [xp.fabs(x), xp.tri(2, M=3, dtype="f8"), xp.hstack([x, x], dtype="f4")],
    "skipping NaN": lambda xp, x: [
        xp.nansum(holed := xp.where(x > 5, np.nan, x), 1, where=x != -9, initial=2),
        xp.nanprod(holed, 0, where=x > 0, initial=2),
        *(f(holed, where=x != 0) for f in (xp.nanmean, xp.nanvar, xp.nanstd)),
        xp.nancumsum(holed, 0, np.float32),
    ],
    "ranges": lambda xp, x: [
        xp.logspace(x[0] / 9, 1, 3, axis=1),
        xp.geomspace(abs(x[0]) + 1, 20, 3, axis=-1),
        *xp.linspace(x[0], 1, 3, retstep=True, axis=1),
        *xp.meshgrid(x[0], x[1], x[2], sparse=True),
    ],
}


@pytest.mark.parametrize("call", SPELT_AS_IN_NUMPY.values(), ids=SPELT_AS_IN_NUMPY)
def test_options_mean_what_they_do_in_numpy(call):
    for got, want in zip(call(nv, nv.array(X)), call(np, X), strict=True):
        np.testing.assert_allclose(np.asarray(got), want, atol=1e-12, strict=True)


def test_arange_reaches_the_ends_of_64_bits():
    assert nv.arange(2**64 - 2, 2**64, dtype=nv.uint64).tolist() == [2**64 - 2, 2**64 - 1]
    assert nv.arange(-(2**63), 2**63 - 1, 2**63 + 1).tolist() == [-(2**63), 1]
    with pytest.raises(OverflowError):
        nv.arange(2**63, 2**63 + 1)


def test_arange_keeps_gradients():
    slopes = nv.grad(lambda start, step: nv.arange(start, 2, step).sum(), (0, 1))(0.0, 0.5)
    assert [slope.item() for slope in slopes] == [4, 6]


def test_a_traced_shift():
    assert nv.vmap(lambda shift: nv.roll(X, shift, 1))(np.array([-1, 6])).tolist() == [
        np.roll(X, n, 1).tolist() for n in (-1, 6)
    ]


def test_halves_are_reduced_in_float32():
    x = np.tile(np.float16([300, -100]), 40_000)  # the count, the sum and the squares all overflow float16
    results = nv.mean(x), nv.std(x), nv.nanmean(x), nv.logsumexp(x)
    assert_same(results, tuple(nv.array(value, nv.float16) for value in (100, 200, 100, 300 + np.log(40_000))))


@both_ways
def test_the_first_extreme_of_long_axes(way):
    f, length = way(lambda x: (x.argmax(1), (-x).T.argmin(0), x[0].argmax())), 9_000
    x = np.zeros((5, length), np.float32)
    for row, places in zip(x, [[length - 1], [8_000, 8_500], [1_023, 1_024], [8_192], [5]], strict=True):
        row[places] = 1
    x[4, [7_000, 8_999]] = np.nan
    want = [length - 1, 8_000, 1_023, 8_192, 7_000]
    assert [found.tolist() for found in f(x)] == [want, want, length - 1]
