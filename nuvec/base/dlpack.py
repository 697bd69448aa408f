"""NumPy makes and reads our DLPack capsules, and sees to their lifetimes. What it cannot say is rewritten in them."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from nuvec.base import dtypes
from nuvec.base.dtypes import NumpyArray, is_bfloat16, uint16

DLPACK_CPU, DLPACK_CUDA = 1, 2
_UNSIGNED, _BFLOAT = 1, 4  # type codes
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}  # in the struct behind a capsule

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Description(ctypes.Structure):
    """The fields of a DLTensor that follow its data pointer."""

    _fields_ = (
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _Exporter(NamedTuple):
    capsule: object

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule


def description(capsule: object) -> Description:
    name = _capsule_name(capsule)
    return Description.from_address(capsule_pointer(capsule, name) + _DEVICE_OFFSETS[name])


def to_capsule(array: NumpyArray, **options: Any) -> object:
    if not is_bfloat16(array.dtype):
        return array.__dlpack__(**options)
    capsule = array.view(uint16).__dlpack__(**options)
    description(capsule).type_code = _BFLOAT
    return capsule


def from_capsule(capsule: object) -> NumpyArray:
    fields = description(capsule)
    if is_bfloat := fields.type_code == _BFLOAT:
        fields.type_code = _UNSIGNED
    array = np.from_dlpack(_Exporter(capsule))
    return array.view(dtypes.bfloat16) if is_bfloat else array


def host_array_of(exporter: Any) -> NumpyArray:
    try:
        return np.from_dlpack(exporter)
    except (BufferError, RuntimeError):  # NumPy does not know bfloat16
        return from_capsule(exporter.__dlpack__())
