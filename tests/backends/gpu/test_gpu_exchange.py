"""DLPack and `__cuda_array_interface__`."""

import ctypes
import gc
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv
from gpu.targets import GPU, on_driver, runs_on
from nuvec._core.base import dtypes


class Exporter:
    """Another library's array, which knows DLPack only."""

    def __init__(self, array, *, is_old=False, copy=None):
        self.array, self.is_old, self.copy = array, is_old, copy
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream=None, **options):
        if self.is_old and options:
            raise TypeError("unexpected keyword")
        return self.array.__dlpack__(stream=stream, copy=self.copy, **options)


def _showing(array, **changes):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes, owner=array)


def _counting(*shape, dtype=nv.float32):
    return nv.array(np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype), device=GPU)


@on_driver
def test_round_trips():
    arrays = [_counting(2, 3, dtype=dtype) for dtype in dtypes.ALL] + [
        _counting(),
        _counting(0, 2),
        _counting(4, 6)[::-1, 1::2].T,
    ]
    for x in arrays:
        for exporter in (Exporter(x), Exporter(x, is_old=True), Exporter(x, copy=False)):
            assert_same(nv.from_dlpack(exporter), x)
        assert nv.array(_showing(x)).device is GPU
        assert_same(nv.array(_showing(x)), x)
    assert_same(np.from_dlpack(arrays[0], device="cpu"), np.asarray(arrays[0]))


@on_driver
def test_a_capsule_names_the_gpu():
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    class Tensor(ctypes.Structure):
        _fields_ = [("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2), ("ndim", ctypes.c_int32)]

    class Versioned(ctypes.Structure):
        _fields_ = [
            ("version", ctypes.c_uint32 * 2),
            ("owner", ctypes.c_void_p * 2),
            ("flags", ctypes.c_uint64),
            ("tensor", Tensor),
        ]

    x = _counting(2, 3, 4)
    old, new = x.__dlpack__(), x.__dlpack__(max_version=(1, 0), copy=False)
    versioned = Versioned.from_address(pointer(new, b"dltensor_versioned"))
    for tensor in (Tensor.from_address(pointer(old, b"dltensor")), versioned.tensor):
        assert (*tensor.device, tensor.ndim) == (*x.__dlpack_device__(), 3) == (2, 0, 3)
    assert versioned.flags & 1  # read-only


@on_driver
def test_shared_memory_outlives_its_first_owner_and_crosses_streams():
    with nv.stream(nv.Stream(GPU)):
        x = (_counting(6) + 1).eval()
        shown = _showing(x)
        capsule_source = Exporter((x * 2).eval(), copy=False)
    shared = nv.from_dlpack(capsule_source, copy=False)
    assert (shared + 0).tolist() == [2, 4, 6, 8, 10, 12]
    x += 1
    x.eval()
    del capsule_source
    gc.collect()
    nv.eval([_counting(6) * 0 for _ in range(9)])
    assert nv.array(shown).tolist() == [1, 2, 3, 4, 5, 6] and (shared // 2).tolist() == [1, 2, 3, 4, 5, 6]


@runs_on("simulator")
def test_an_export_cannot_change_a_value():
    x = _counting(4)
    ctypes.memset(x.__cuda_array_interface__["data"][0], 0, x.nbytes)
    assert x.tolist() == [0, 1, 2, 3]


@on_driver
def test_strides_are_read_and_bad_arrays_refused():
    x = _counting(2, 3)
    assert nv.array(_showing(x, shape=(3, 2), strides=(4, 12))).tolist() == x.T.tolist()
    for changes, message in [
        ({"mask": x}, "masked"),
        ({"typestr": "<M8"}, "datetime64"),
        ({"strides": (6, 2)}, "aligned"),
    ]:
        with pytest.raises(nv.Error, match=message):
            nv.array(_showing(x, **changes))
    with pytest.raises(ValueError, match="copy=False"):
        nv.array(_showing(x, shape=(3, 2), strides=(4, 12)), copy=False)


@runs_on("hardware")
def test_pytorch_both_ways():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    x = _counting(4, 5) * 2
    for theirs in (torch.from_dlpack(x), torch.as_tensor(x, device="cuda")):
        assert theirs.is_cuda and theirs.tolist() == x.tolist()
        assert nv.from_dlpack(theirs.T + 1).tolist() == nv.array(theirs.T + 1).tolist() == (x.T + 1).tolist()
