"""Graphs, streams, the memory pool and the driver's faults."""

import ctypes
import gc
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from helpers import assert_same, run_python

import nuvec as nv
from gpu.shapes import arguments
from gpu.targets import GPU, needs_extra, on_driver, runs_on
from nuvec._backends.cuda import backend, cublas, driver, schedule, toolchain
from nuvec._backends.cuda.driver import DenseArray
from nuvec._core.graph.node import Type

on_mock = runs_on("mock")


def _mock():
    return sys.modules["gpu.mock_driver"].MOCK


@contextmanager
def _counting():
    before, made = Counter(_mock().calls), Counter()
    yield made
    made.update(_mock().calls - before)


def _several_kernels(x):
    return (x @ x.T).sum(0) * 2


@on_mock
def test_a_compiled_call_is_one_graph_launch_whatever_its_inputs():
    f, xs = nv.compile(_several_kernels), [nv.array(x).to_device(GPU).eval() for x in arguments([(5, 7)] * 3)]
    for x in xs:
        f(x)
    with _counting() as calls:
        result = f(xs[2])
    assert calls.keys() <= {"cuCtxSetCurrent", "cuMemcpyHtoDAsync", "cuGraphLaunch"}
    assert calls["cuGraphLaunch"] == calls["cuMemcpyHtoDAsync"] == 1
    assert_same(result, _several_kernels(xs[2].to_device(nv.cpu())))
    with _counting() as calls:
        del f
        gc.collect()
    assert calls["cuGraphExecDestroy"] >= 1


@pytest.mark.parametrize(("steps", "graphs"), [(4, 1), (9, 9)])
@on_mock
@mock.patch.object(schedule, "_MAX_UNROLLED_CALLS", 16)
def test_a_loop_of_known_length_never_waits(steps, graphs):
    f = nv.compile(lambda x: nv.fori_loop(0, steps, lambda i, y: y + x, x))
    with _counting() as calls:
        result = f(nv.ones(20, device=GPU))
    assert calls["cuGraphLaunch"] == graphs and not calls["cuStreamSynchronize"] + calls["cuCtxSynchronize"]
    assert result.tolist() == [steps + 1] * 20


@on_mock
def test_independent_kernels_share_a_launch():
    def f(xs):
        return [(x @ x.T).sum(0) for x in xs]

    xs, kernels = arguments([(5, 7), (16, 40), (3, 2)]), []
    for inputs in (xs[:1], xs):
        with nv.stream(GPU), _counting() as calls:
            results = nv.compile(f)(inputs)
        kernels.append(calls["cuGraphAddKernelNode"])
        assert_same(results, f(list(map(nv.array, inputs))))
    assert kernels == [2, 2]


@on_mock
def test_a_call_returns_once_its_checks_have_passed():
    f, (x,), rows = nv.compile(lambda x, rows: _several_kernels(x[rows])), arguments([(25, 7)]), np.arange(20)
    with nv.stream(GPU), _counting() as calls:
        result = f(x, rows)
    assert any(_mock().pending.values()) and not calls["cuStreamSynchronize"]
    assert_same(result, _several_kernels(nv.array(x[rows])))


@on_driver
def test_streams_wait_for_each_other():
    producer, consumer, f = nv.Stream(GPU), nv.Stream(GPU), nv.compile(_several_kernels)
    (data,) = arguments([(5, 7)])
    with nv.stream(producer):
        x = nv.array(data) + 1
        nv.async_eval(x)
    with nv.stream(consumer):
        result = f(x)
    del x
    with nv.stream(producer):  # these take the memory of `x`, which the consumer may not have read yet
        nv.async_eval([nv.array(np.zeros_like(data)) for _ in range(8)])
    nv.synchronize(producer)
    assert_same(result, _several_kernels(nv.array(data) + 1))


@on_driver
def test_threads_share_a_compiled_function():
    f, inputs = nv.compile(_several_kernels), arguments([(3, 7)] * 6)

    def work(number):
        with nv.stream(nv.Stream(GPU) if number % 2 else GPU):
            return [f(inputs[number]) for _ in range(3)]

    with ThreadPoolExecutor(3) as pool:
        for results, x in zip(pool.map(work, range(6)), inputs, strict=True):
            assert_same(results, [_several_kernels(nv.array(x))] * 3)


@on_driver
def test_an_array_may_change_once_it_has_been_passed():
    """Small uploads share a staging buffer, and large ones go round both several times."""
    sizes = [3, 5, driver._STAGING_BYTES - 64, 7, 5 * driver._STAGING_BYTES + 1, 3]
    wanted = [np.random.default_rng(size).integers(256, size=size, dtype=np.uint8) for size in sizes]
    results = []
    for data in map(np.copy, wanted):
        results.append(nv.array(data, device=GPU))
        nv.async_eval(results[-1])
        data[:] = 0
    assert all(map(np.array_equal, results, wanted))


@on_mock
def test_a_compiled_call_has_read_its_numpy_arguments_without_waiting():
    f, data = nv.compile(nv.negative), np.ones(3, np.float32)
    with nv.stream(GPU), _counting() as calls:
        results = [f(data) for _ in range(4)]
    data[:] = 0
    assert not calls["cuStreamSynchronize"] and [result.tolist() for result in results] == [[-1] * 3] * 4


@on_mock
def test_unused_memory_goes_back_to_the_driver_when_it_runs_out():
    with mock.patch.object(_mock(), "room", 3 << 20):
        for size in (2 << 20, 5 << 19, 3 << 19):
            assert np.asarray(nv.array(np.ones(size, np.uint8), device=GPU)).all()


@on_driver
def test_running_out_of_memory_changes_nothing():
    @nv.compile_mut
    def step(state, size):
        state["x"] += 1
        return nv.arange(size) * state["x"]

    with nv.stream(GPU):
        state = {"x": nv.ones(())}
        with pytest.raises(nv.DeviceError, match=r"gpu\(0\) is out of memory"):
            step(state, 1 << 39)
        assert step(state, 3).tolist() == [0, 2, 4]


@pytest.mark.parametrize("fault", ["old driver", "CUDA 12", "old GPU", "no GPU", "mismatch", "other GPU"])
@on_mock
def test_a_device_that_cannot_be_opened(fault):
    status = _mock().CUresult
    changes, message = {
        "old driver": ({"version": 11080}, "supports CUDA 11.*update the driver$"),
        "CUDA 12": ({"version": 12080, "CUDA_VERSION": 13000}, r"pip uninstall nvidia-nvvm .*'\.\[cuda12\]'"),
        "old GPU": ({"capability": (6, 1)}, "capability 6.1"),
        "no GPU": ({"faults": {"cuInit": status.CUDA_ERROR_NO_DEVICE}}, "CUDA_VISIBLE_DEVICES"),
        "mismatch": ({"faults": {"cuInit": status.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH}}, "do not work together"),
        "other GPU": ({"faults": {}}, r"no gpu\(1\)"),
    }[fault]
    driver._initialised.cache_clear()
    with mock.patch.multiple(_mock(), **changes), pytest.raises(nv.DeviceError, match=message):
        backend.open_device(nv.gpu(fault == "other GPU"))
    assert nv.devices() == [nv.cpu(), GPU]


@on_mock
def test_cuda_12_works_only_without_the_wheels_of_13():
    all_installed = mock.patch.object(toolchain, "installed", lambda *names: names)
    with mock.patch.multiple(_mock(), version=12080, CUDA_VERSION=12090):
        driver._initialised.cache_clear()
        with all_installed, pytest.raises(nv.DeviceError, match="pip uninstall"):
            driver.device_count()
        with mock.patch.object(toolchain, "installed", lambda *names: []):
            assert driver.device_count() == 1


@on_mock
def test_a_device_describes_itself():
    with mock.patch.object(_mock(), "version", 13020):
        assert driver.CudaDriver(0).description() == "Mock, compute capability 9.0, driver for CUDA 13.2"


@on_mock
def test_a_fault_does_not_stick_to_the_array():
    x = nv.arange(3, device=GPU).astype(nv.int16) ^ 5
    faults = {"cuModuleLoadData": _mock().CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU}
    with mock.patch.object(_mock(), "faults", faults), pytest.raises(nv.DeviceError, match="update the driver"):
        x.eval()
    assert x.tolist() == [5, 4, 7]


@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        ("ctypes.CDLL = without(ctypes.CDLL, 'cuda', OSError)", "no GPU driver; install NVIDIA's driver"),
        (
            "driver.ctypes = SimpleNamespace(CDLL=str); metadata.version = without(metadata.version, 'cuda', MISSING)",
            "pip install '.[cuda]'",
        ),
    ],
    ids=["no driver", "no extra"],
)
def test_an_absent_gpu_is_cheap_and_says_what_to_install(setup, advice):
    source = f"""
        import ctypes, sys
        from importlib import metadata
        from types import SimpleNamespace
        import nuvec as nv
        from nuvec._backends.cuda import driver

        def without(function, word, error):
            def changed(name, *args, **options):
                if word in str(name):
                    raise error(name)
                return function(name, *args, **options)
            return changed

        MISSING = metadata.PackageNotFoundError
        {setup}
        assert nv.devices() == [nv.cpu()]
        x = nv.ones(2, device=nv.gpu(0)) + 1
        try:
            x.eval()
        except nv.DeviceError as error:
            print(error)
        assert not {{"numba.cuda", "cuda.bindings"}} & set(sys.modules)
        assert (nv.ones(2) + 1).tolist() == [2, 2]
    """
    assert advice in run_python(source, NUMBA_ENABLE_CUDASIM="0")


def _column_major_gemm(handle, op_a, op_b, m, n, k, alpha, *rest):
    """cublasGemmStridedBatchedEx for float32, as its manual defines it."""
    a, b, (beta, *c), (batches, compute, algorithm) = rest[:4], rest[4:8], rest[8:13], rest[13:]
    assert (alpha._obj.value, beta._obj.value, compute, algorithm) == (1, 0, 77, -1)
    nv.synchronize(GPU)

    def matrices(address, element, leading, batch_stride, rows, columns, transposed):
        rows, columns = (columns, rows) if transposed else (rows, columns)
        assert element == 0 and leading >= rows
        first = np.ctypeslib.as_array((ctypes.c_float * 1).from_address(address))
        stored = np.lib.stride_tricks.as_strided(first, (batches, rows, columns), (4 * batch_stride, 4, 4 * leading))
        return stored.mT if transposed else stored

    matrices(*c, m, n, False)[:] = matrices(*a, m, k, op_a) @ matrices(*b, k, n, op_b)
    return 0


@on_mock
def test_cublas_gets_every_layout_that_it_can_read():
    gemm = mock.Mock(side_effect=_column_major_gemm)
    library = SimpleNamespace(
        cublasCreate_v2=lambda handle: 0, cublasSetStream_v2=lambda handle, stream: 0, cublasGemmStridedBatchedEx=gemm
    )
    products = [
        lambda a, b: a @ b,
        lambda a, b: b.mT @ a.mT,
        lambda a, b: a[0, 1:, :4] @ b[1, 1:].mT.mT,
        lambda a, b: a[0] @ a[1].T,
        lambda a, b: a[0] @ b[0, :, 1],
        lambda a, b: a[0, 1] @ b[0],
    ]
    a, b = arguments([(2, 3, 5), (2, 5, 4)])
    with mock.patch.object(cublas, "_library", lambda: library), nv.stream(GPU), nv.fast_matmul():
        for f in [*products, lambda a, b: a[0, ::-1, ::2] @ b[0, ::2]]:
            np.testing.assert_allclose(nv.compile(f)(a, b), f(a, b), atol=1e-5)
    assert gemm.call_count == len(products)


@on_mock
def test_a_users_kernel_is_launched_by_numba_on_our_stream():
    cuda, function, x = mock.MagicMock(), mock.MagicMock(), DenseArray(4096, Type((300,), nv.float32, GPU))
    with mock.patch.object(toolchain, "numba_cuda", lambda: cuda):
        driver.CudaDriver(0).launch_foreign(
            SimpleNamespace(function=function, grid=None), (2, 256), [x, np.float64(2)], 77
        )
    cuda.external_stream.assert_called_once_with(77)
    described = {"shape": (300,), "typestr": "<f4", "data": (4096, False), "version": 3}
    cuda.from_cuda_array_interface.assert_called_once_with(described)
    function.__getitem__.assert_called_once_with((2, 256, cuda.external_stream.return_value))
    function.__getitem__.return_value.assert_called_once_with(cuda.from_cuda_array_interface.return_value, 2)


@needs_extra
def test_only_a_grid_that_the_user_chose_warns():
    """With Numba's real dispatcher, which the simulator replaces."""
    source = """
        import warnings
        from nuvec._backends.cuda import driver, toolchain

        cuda = toolchain.numba_cuda()
        cuda.external_stream, function = int, cuda.jit(lambda out: None)
        for is_default_grid in (True, False):
            with warnings.catch_warnings(record=True) as caught:
                driver._configured(function, (2 + is_default_grid, 256), 0, is_default_grid)
            print([warning.category.__name__ for warning in caught])
    """
    assert run_python(source, NUMBA_ENABLE_CUDASIM="0").split() == ["[]", "['NumbaPerformanceWarning']"]


@on_driver
def test_active_memory_counts_the_devices_arrays():
    gc.collect()
    nv.reset_peak_memory(GPU)
    start, x = nv.get_active_memory(GPU), nv.array(np.ones(4096, np.uint8), device=GPU).eval()
    assert nv.get_active_memory(GPU) == start + 4096
    del x
    assert nv.get_active_memory(GPU) == start and nv.get_peak_memory(GPU) == start + 4096
