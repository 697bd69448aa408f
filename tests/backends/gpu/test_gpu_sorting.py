"""Sorts and scans have the CPU's bits at the edges of their tiles and groups."""

from unittest import mock

import numpy as np
import pytest

import nuvec as nv
from gpu.targets import assert_as_on_cpu, is_hardware, needs_extra, on_gpu, runs_on
from gpu.test_gpu_machine_code import check_all, sources
from nuvec._backends.cuda.kernels import builder, sorting


def tied(shape, dtype):
    return (np.random.default_rng(3).normal(size=shape) * 9).round().astype(dtype)


def sorts(x):
    return nv.sort(x), nv.argsort(x, descending=True)


def scans(x):
    return nv.cumsum(x / 7, -1), nv.cumsum(x / 7, 0, reverse=True)


@pytest.mark.parametrize(("shape", "dtype"), [((9, 5), "float32"), ((2, 70), "float64"), ((33,), "int32")])
@on_gpu
def test_sorts_within_and_across_tiles(shape, dtype):
    with mock.patch.multiple(sorting, _THREADS=4, _TILE=32):
        assert_as_on_cpu(sorts, tied(shape, dtype), uncompiled=False)


@runs_on("simulator", "hardware")
def test_the_gradient_of_a_sort():
    assert_as_on_cpu(nv.grad(lambda x: (nv.sort(x) * x).sum()), tied((2, 5), "float32"), uncompiled=False)


@pytest.mark.parametrize("shape", [(300,), (2, 32), (17, 3)])
@on_gpu
def test_scans(shape):
    assert_as_on_cpu(scans, tied(shape, "float32"), uncompiled=False)


@on_gpu
def test_indices_of_64_bits_in_sorts_and_scans():
    def f(x):
        return nv.sort(x[::-1]), nv.grad(lambda x: nv.cumprod(x / 9).sum())(x.astype(nv.float32))

    with mock.patch.object(builder, "_NARROW_LIMIT", 0), mock.patch.multiple(sorting, _THREADS=2, _TILE=16):
        assert_as_on_cpu(f, tied((19,), "int32"), uncompiled=False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1_000_003,), (3, 50_257), (4096, 1024), (10_000, 17)])
@runs_on("hardware")
def test_full_sizes_of_sorts_and_scans(shape, dtype):
    def f(x):
        return sorts(x), scans(x), nv.top_k(x, 5), nv.logcumsumexp(x, -1), nv.searchsorted(nv.sort(x), x)

    assert_as_on_cpu(f, tied(shape, dtype))


@needs_extra
@pytest.mark.skipif(not is_hardware(), reason="the simulator cannot compile")
def test_the_kernels_of_long_rows_compile(tmp_path):
    check_all([*sources(sorts, [tied(5000, "float64")]), *sources(scans, [tied(4096, "float32")])], tmp_path)
