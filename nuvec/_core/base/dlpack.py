"""NumPy makes and reads our DLPack capsules, and sees to their lifetimes. What it cannot say is rewritten in them."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from nuvec._core.base import dtypes
from nuvec._core.base.cpython import capsule_name, capsule_pointer
from nuvec._core.base.dtypes import NumpyArray, is_bfloat16, uint16
from nuvec._core.base.errors import Error

DLPACK_CPU, DLPACK_CUDA = 1, 2
_HOST_DEVICES = (DLPACK_CPU, 3, 11)  # the others are host memory that CUDA and ROCm have pinned
_FLAGS_OFFSET, _IS_COPIED = 24, 2  # in the versioned struct
_UNSIGNED, _BFLOAT = 1, 4  # type codes
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}  # in the struct behind a capsule


class ExportError(Error, BufferError):
    """An array cannot be exported as the importer asks."""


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
    name = capsule_name(capsule)
    return Description.from_address(capsule_pointer(capsule, name) + _DEVICE_OFFSETS[name])


def to_capsule(array: NumpyArray, max_version: tuple[int, int] | None, *, is_copy: bool) -> object:
    """An array that is not a copy of its own must be read-only."""
    is_versioned = max_version is not None and max_version[0] >= 1
    if not (is_copy or is_versioned):
        raise ExportError("dlpack", "before version 1.0, DLPack cannot mark memory as read-only; drop copy=False")
    is_bfloat = is_bfloat16(array.dtype)
    capsule = (array.view(uint16) if is_bfloat else array).__dlpack__(max_version=max_version)
    if is_bfloat:
        description(capsule).type_code = _BFLOAT
    if is_copy and is_versioned:
        flags = ctypes.c_uint64.from_address(capsule_pointer(capsule, b"dltensor_versioned") + _FLAGS_OFFSET)
        flags.value |= _IS_COPIED
    return capsule


def from_capsule(capsule: object) -> NumpyArray:
    fields = description(capsule)
    if is_bfloat := fields.type_code == _BFLOAT:
        fields.type_code = _UNSIGNED
    array = np.from_dlpack(_Exporter(capsule))
    return array.view(dtypes.bfloat16) if is_bfloat else array


def is_on_host(exporter: Any) -> bool:
    return hasattr(exporter, "__dlpack_device__") and exporter.__dlpack_device__()[0] in _HOST_DEVICES


def resolved(exporter: Any) -> Any:
    """PyTorch would export a lazily negated tensor without its sign."""
    return exporter.resolve_neg() if hasattr(type(exporter), "resolve_neg") else exporter


def host_array_of(exporter: Any) -> NumpyArray:
    exporter = resolved(exporter)
    try:
        return np.from_dlpack(exporter)
    except (BufferError, RuntimeError):  # NumPy does not know bfloat16
        return from_capsule(exporter.__dlpack__())
