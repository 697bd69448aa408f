"""DLPack on the CPU, against the layout and the rules of its specification."""

import ctypes

import numpy as np
import pytest

import nuvec as nv
from nuvec._core.base.cpython import capsule_pointer

READ_ONLY, IS_COPIED = 1, 2


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


@pytest.mark.parametrize("dtype", [nv.float32, nv.bfloat16])
@pytest.mark.parametrize(("copy", "flags"), [(None, IS_COPIED), (True, IS_COPIED), (False, READ_ONLY)])
def test_an_export_is_marked_as_a_copy_or_as_read_only(dtype, copy, flags):
    capsule = nv.array([1, 2], dtype).__dlpack__(max_version=(1, 0), copy=copy)
    assert Versioned.from_address(capsule_pointer(capsule, b"dltensor_versioned")).flags == flags


@pytest.mark.parametrize("copy", [None, False])
def test_a_reversed_array_leaves_with_positive_strides(copy):
    x = nv.array(np.arange(6.0).reshape(2, 3))[::-1, ::-1]
    exported = np.from_dlpack(x, copy=copy)
    assert (exported.tolist(), min(exported.strides)) == ([[5, 4, 3], [2, 1, 0]], 8)
    assert np.shares_memory(exported, np.asarray(x)) == (copy is False)


@pytest.mark.parametrize("options", [{"copy": False}, {"dl_device": (2, 0)}, {"stream": 1}])
def test_an_export_that_cannot_be_made_is_a_buffer_error(options):
    with pytest.raises(BufferError) as raised:
        nv.ones(2).__dlpack__(**options)
    assert isinstance(raised.value, nv.Error)


@pytest.mark.parametrize("device_type", [3, 11], ids=["CUDA", "ROCm"])
def test_pinned_memory_is_the_hosts(device_type):
    class Pinned:
        __dlpack__ = np.arange(3.0).__dlpack__

        def __dlpack_device__(self):
            return device_type, 0

    x = nv.from_dlpack(Pinned())
    assert (x.device, x.tolist()) == (nv.cpu(), [0, 1, 2])
