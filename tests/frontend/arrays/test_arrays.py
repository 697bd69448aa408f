"""Arrays as values: dtypes, laziness, handles, exchange with NumPy, devices and streams, and size."""

import copy
import pickle
import threading

import numpy as np
import pytest
from helpers import assert_same, bits, noise
from ways import both_ways

import nuvec as nv


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, nv.float32),
        (1, nv.int64),
        (True, nv.bool_),
        ([], nv.float32),
        ([[1, 2.5]], nv.float32),
        ([True, 2], nv.int64),
        (range(3), nv.int64),
        (np.float64(0.1), nv.float64),
        (np.ones(2), nv.float64),
        (np.ones(2, ">i2"), nv.int16),
        ([np.float64(1), 2.0], nv.float64),
        ([nv.array(1, nv.uint8), 2], nv.uint8),
    ],
)
def test_the_dtype_follows_the_data(data, dtype):
    x = nv.array(data)
    assert x.dtype is dtype
    assert x.tolist() == np.array(data).tolist()


@both_ways
@pytest.mark.parametrize(
    ("dtype", "other", "result"),
    [
        (nv.float32, 0.1, nv.float32),
        (nv.float64, 0.1, nv.float64),
        (nv.int8, 2, nv.int8),
        (nv.int8, 0.5, nv.float32),
        (nv.bool_, 2, nv.int64),
        (nv.float32, np.float64(0.1), nv.float64),
        (nv.int64, np.float32(0.1), nv.float32),
        (nv.int8, np.uint8(200), nv.int16),
        (nv.int32, np.array([2]), nv.int64),
    ],
)
def test_python_numbers_are_weak_and_numpy_values_are_typed(way, dtype, other, result):
    x = np.array([0, 3]).astype(dtype)
    want = nv.array(x.astype(result) * np.asarray(other).astype(result))
    assert_same(way(lambda x, other: (x * other, other * x))(x, other), (want, want))


@both_ways
def test_the_default_float_can_be_changed(way):
    f = way(lambda x: (x / 2, nv.zeros(1), nv.array(0.1), nv.random.normal(), nv.linspace(0, 1, 2), nv.arange(2.0)))
    with nv.default_dtype(nv.float64):
        assert {x.dtype for x in f(nv.arange(2))} == {nv.float64}
        assert f(nv.arange(2))[2].item() == 0.1
    assert {x.dtype for x in f(nv.arange(2))} == {nv.float32}
    with pytest.raises(TypeError, match="real float"):
        nv.set_default_dtype(nv.int32)


@both_ways
def test_integers_compare_exactly_with_numbers_beyond_their_dtype(way):
    x = np.array([-(2**63), 0, 2**63 - 1])
    results = way(lambda x: (x < 2**63, x != 2**63, x > -(2**63) - 1, x <= 10**400))(x)
    assert np.all(results)
    assert not way(nv.array_equal)(np.int64(2**62 + 1), np.uint64(2**62))
    assert way(lambda x: nv.clip(x, -1, 300))(np.uint8([0, 255])).tolist() == [0, 255]


@pytest.mark.parametrize("dtype", [nv.float32, nv.float64])
def test_logarithms_of_whole_powers_are_exact(dtype):
    twos, tens = np.arange(np.finfo(dtype).minexp - 20, np.finfo(dtype).maxexp), np.arange(-22, 23)
    assert nv.log2(np.ldexp(1.0, twos).astype(dtype)).tolist() == twos.tolist()
    assert nv.log10(np.array([float(f"1e{n}") for n in tens], dtype)).tolist() == tens.tolist()


def test_rounding_to_very_many_or_very_few_places():
    assert nv.round(np.array([1.25, 1e300]), 400).tolist() == [1.25, 1e300]
    assert nv.round(nv.array([1.25]), -400).tolist() == [0]
    assert nv.round(nv.array([2**62 + 1, 25, 35]), -1).tolist() == [round(2**62 + 1, -1), 20, 40]
    assert nv.round(nv.array([2**62]), -400).tolist() == [0]


def test_methods_and_other_spellings():
    x, host = noise(2, 3), np.asarray(noise(2, 3))
    assert_same((x.exp(), x.sum(0), x.add(x), x.matmul(x.T)), (nv.exp(x), nv.sum(x, axis=0), x + x, x @ x.mT))
    assert_same((x.reshape(3, 2), x.transpose(1, 0), x.ravel()), (x.reshape((3, 2)), x.T, x.reshape(-1)))
    assert_same((x.var(ddof=1), x.clip(0, 1)), (nv.var(x, correction=1), nv.clip(x, a_min=0, a_max=1)))
    assert_same((nv.sum(host), host + x, np.sum(x), np.float32(2) * x), (x.sum(), x + x, x.sum(), x + x))
    assert_same((*divmod(x, 2), round(x, 1), x.reshape(shape=6)), (x // 2, x % 2, x.round(1), x.flatten()))
    assert x.__array_namespace__() is nv
    assert (len(x), x.ndim, x.size, x.nbytes) == (2, 2, 6, 24)
    assert [row.tolist() for row in x] == host.tolist()
    assert host[1, 2] in x
    assert 99 not in x


def test_reading_values():
    assert (float(nv.array(2.5)), int(nv.array([2.5])), bool(nv.array(0)), nv.array([[7]]).item()) == (2.5, 2, False, 7)
    assert [10, 20][nv.array(1)] == 20
    assert repr(nv.arange(3)) == "array([0, 1, 2], dtype=int64)"
    assert repr(nv.zeros((0, 2))) == "array([], shape=(0, 2), dtype=float32)"
    assert f"{nv.array(0.5):.2f}" == "0.50"
    with pytest.raises(ValueError, match=r"\.any\(\)"):
        bool(nv.ones(2))


def test_nothing_runs_until_a_value_is_read():
    x = nv.ones(3)[nv.array([7])] + 1
    assert (x.shape, x.is_failed()) == ((1,), False)
    with pytest.raises(IndexError):
        nv.eval({"nested": [x]})
    y = nv.ones(3) + 1
    assert y.eval() is y


def test_in_place_syntax_changes_one_handle_only():
    x = nv.arange(4.0)
    same, others = x, [x[:], x.reshape(4), x + 0, nv.asarray(x), x.astype(x.dtype), copy.copy(x), +x, nv.clip(x)]
    x += 1
    x[0] = 9
    assert same is x
    assert x.tolist() == [9, 2, 3, 4]
    assert x.assign(5) is x
    assert x.tolist() == [5] * 4
    assert [other.tolist() for other in others] == [[0, 1, 2, 3]] * len(others)


def test_in_place_operators_keep_shape_and_dtype():
    x, whole = nv.ones(2), nv.arange(2)
    x *= np.array([2.0, 3.0])
    assert_same(x, nv.array([2.0, 3.0]))
    with pytest.raises(ValueError, match="cannot become"):
        x += nv.ones((2, 2))
    with pytest.raises(TypeError, match="cannot hold"):
        whole /= 2
    assert (x.tolist(), whole.tolist()) == ([2, 3], [0, 1])


def test_sharing_must_be_asked_for():
    source = np.arange(6.0)
    assert np.shares_memory(np.asarray(nv.asarray(source, copy=False)), source)
    with pytest.raises(ValueError, match="C-contiguous"):
        nv.asarray(source[::2], copy=False)


def test_an_export_cannot_change_the_value():
    x = nv.arange(3.0) * 1
    view = np.asarray(x)
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 9
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True
    for own in (np.array(x), np.from_dlpack(x)):
        assert not np.shares_memory(own, view)
    x[0] = 7
    assert (view.tolist(), x.tolist()) == ([0, 1, 2], [7, 1, 2])


def test_copies_and_pickles_keep_the_class():
    weight = nv.Param(noise(2, 3).T, frozen=True)
    for other in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert (type(other), other.frozen, bits(other)) == (nv.Param, True, bits(weight))
    assert type(weight + 1) is nv.Array


def test_devices_are_plain_values():
    assert nv.devices()[0] is nv.cpu() is nv.ones(1).device is nv.default_device()
    assert nv.gpu() is nv.gpu(0) is pickle.loads(pickle.dumps(nv.gpu(0)))
    assert (repr(nv.cpu()), repr(nv.gpu(1))) == ("cpu()", "gpu(1)")
    for call in (lambda: nv.gpu(-1), lambda: nv.gpu("0"), lambda: nv.set_default_device("cpu"), lambda: nv.Stream(0)):
        with pytest.raises(nv.Error):
            call()


def test_an_absent_gpu_can_be_chosen_but_not_used():
    absent = nv.gpu(99)
    with nv.stream(absent):
        x = nv.ones(2) + np.float32([1, 2])
    assert (x.device, nv.ones(2).device) == (absent, nv.cpu())
    with pytest.raises(nv.DeviceError):
        x.eval()
    for mixed in (
        lambda: x + nv.ones(2),
        lambda: nv.dynamic_update_slice(x, nv.ones(2), [0]),
        lambda: x.assign(noise(2)),
    ):
        with pytest.raises(nv.DeviceError, match="to_device"):
            mixed()


def test_derivatives_and_batches_cross_devices():
    def moved(x):
        return x.to_device(nv.gpu(99))

    x = noise(2, 3)
    result, pullback = nv.vjp(moved, x)
    assert pullback(result)[0].device is nv.cpu()
    assert nv.jvp(moved, (x,), (x,))[1].device is nv.vmap(moved)(x).device is nv.gpu(99)


def test_streams():
    first, other = nv.default_stream(nv.cpu()), nv.Stream(nv.cpu())
    assert first is nv.default_stream() is not other
    with nv.stream(other):
        assert nv.default_stream() is other
        x = nv.ones(2) + 1
        nv.async_eval(x)
        nv.synchronize()
    assert (nv.default_stream(), x.tolist()) == (first, [2, 2])
    seen = []

    def choose():
        nv.set_default_stream(chosen := nv.Stream(nv.gpu(99)))
        seen.extend([nv.default_device(), nv.default_stream() is chosen])

    (thread := threading.Thread(target=choose)).start()
    thread.join()
    assert seen == [nv.gpu(99), True]


def test_a_total_that_is_never_read_holds_a_bounded_graph():
    total = nv.zeros(2)
    for _ in range(6_000):
        total += 1
    node, depth = total._node, 0
    while node.inputs:
        node, depth = node.inputs[0], depth + 1
    assert depth < 4_500
    assert total.tolist() == [6_000] * 2
