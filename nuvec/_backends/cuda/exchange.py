"""DLPack and `__cuda_array_interface__`, both ways.

NumPy makes and reads the DLPack capsules, and so sees to their lifetimes: only their device field is rewritten here.
The NumPy arrays involved describe device memory, and must never be read or printed.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from nuvec._backends.backend import backend_for
from nuvec._backends.cuda.backend import CudaBackend, device_of
from nuvec._backends.cuda.memory import Allocation, DeviceArray
from nuvec._core.base.devices import Device, gpu
from nuvec._core.base.dlpack import DLPACK_CPU, DLPACK_CUDA, ExportError, description, from_capsule, to_capsule
from nuvec._core.base.dtypes import canonical
from nuvec._core.base.errors import DeviceError, InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import Layout
from nuvec._core.graph.node import Node, Type, data

_CUDA_MANAGED = 13  # one of DLPack's device types
_LEGACY_STREAM, _NO_STREAM = 1, -1

_held: dict[int, set[Allocation]] = {}  # by the id of the handle that showed them


class _Described:
    """Memory as NumPy takes it, and what keeps it alive."""

    def __init__(self, interface: dict[str, Any], owner: Any) -> None:
        self.__array_interface__, self.owner = interface, owner


def _on_device(capsule: object, device_type: int, index: int) -> object:
    fields = description(capsule)
    fields.device_type, fields.device_index = device_type, index
    return capsule


def _backend(device: Device) -> CudaBackend:
    backend = backend_for(device)
    assert isinstance(backend, CudaBackend)
    return backend


def _interface(value: DeviceArray, array_type: Type, *, read_only: bool = False) -> dict[str, Any]:
    strides = value.strides and tuple(stride * array_type.dtype.itemsize for stride in value.strides)
    described = {"shape": array_type.shape, "typestr": array_type.dtype.str, "strides": strides}
    return described | {"data": (value.address, read_only), "version": 3}


def export_dlpack(
    value: DeviceArray,
    array_type: Type,
    *,
    stream: int | None = None,
    copy: bool | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
) -> object:
    """A copy, unless `copy=False` asks for a view. That is marked read-only."""
    if dl_device is not None and tuple(dl_device) != (DLPACK_CUDA, array_type.device.index):
        raise ExportError(
            "dlpack", f"an array on {array_type.device} cannot be exported to the DLPack device {dl_device}"
        )
    backend = _backend(array_type.device)
    value = value if copy is False else backend.dense(value, array_type)
    value.allocation.is_exported = True
    if stream != _NO_STREAM:
        backend.driver.activate()
        backend.driver.order(value.allocation.queue.stream, stream or _LEGACY_STREAM)
    described = _Described(_interface(value, array_type, read_only=copy is False), value)
    capsule = to_capsule(np.asarray(described).view(array_type.dtype), max_version, is_copy=copy is not False)
    return _on_device(capsule, DLPACK_CUDA, array_type.device.index)


def cuda_array_interface(value: DeviceArray, array_type: Type, holder: object) -> dict[str, Any]:
    """Shows a copy, since importers ignore or refuse the read-only flag.

    An importer keeps only `holder` alive, which may be given another value; so the copy lives as long as that does.
    """
    if not hasattr(value, "exported"):
        copy = _backend(array_type.device).dense(value, array_type)
        copy.allocation.is_exported = True
        copy.allocation.queue.driver.synchronize(copy.allocation.queue.stream)  # some importers ignore the stream too
        value.exported = copy
    shown = value.exported
    if id(holder) not in _held:
        weakref.finalize(holder, _held.pop, id(holder))
    _held.setdefault(id(holder), set()).add(shown.allocation)
    return _interface(shown, array_type) | {"data": (shown.address if array_type.size else 0, False), "stream": None}


def import_array(array: Any, *, copy: bool) -> Node:
    """DLPack comes first, since it orders streams for every library that has it."""
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        backend, interface, lender = _from_dlpack(array)
    else:
        backend, interface, lender = _from_interface(array)
    array_type = Type(tuple(interface["shape"]), _dtype(interface["typestr"]), backend.device)
    if array_type.size == 0:
        return data(backend.from_host(np.empty(array_type.shape, array_type.dtype), array_type), array_type)
    address, queue = interface["data"][0], backend.queue()
    layout = _layout(array_type, address, interface.get("strides"))
    value = DeviceArray(Allocation(queue, address, 0, lender), address).viewed(layout, array_type.dtype.itemsize)
    if copy:
        value = backend.dense(value, array_type)
        backend.driver.synchronize(queue.stream)  # the lender may change its array as soon as this returns
    elif not backend.is_dense(value):
        raise InvalidValueError("array", "copy=False needs a C-contiguous GPU array that is aligned to 16 bytes")
    return data(value, array_type)


def _from_dlpack(array: Any) -> tuple[CudaBackend, dict[str, Any], object]:
    device_type, index = array.__dlpack_device__()
    if device_type not in (DLPACK_CUDA, _CUDA_MANAGED):
        raise DeviceError("from_dlpack", f"DLPack device type {int(device_type)} is neither the CPU nor a CUDA GPU")
    backend = _backend(gpu(index))
    stream = backend.queue().stream
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # an exporter from before DLPack 1.0
        capsule = array.__dlpack__(stream=stream)
    try:
        # Wrapped at once, since a traceback that prints local variables would read the array.
        lender = _Described({}, from_capsule(_on_device(capsule, DLPACK_CPU, 0)))
    except (BufferError, RuntimeError) as error:
        raise InvalidTypeError("from_dlpack", f"{error} Convert the array to one of nuvec's dtypes first") from None
    return backend, lender.owner.__array_interface__, lender


def _from_interface(array: Any) -> tuple[CudaBackend, dict[str, Any], object]:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise InvalidTypeError("array", "a masked GPU array cannot be imported; fill it first")
    address = interface["data"][0]
    backend = _backend(gpu(device_of(address) if address else 0))
    queue = backend.queue()
    # Before version 3 an exporter names no stream, and most work on the default one.
    if stream := interface.get("stream", _LEGACY_STREAM):
        backend.driver.order(stream, queue.stream)
    return backend, interface, array


def _dtype(typestr: str) -> Any:
    """As in PyTorch, two bytes of no stated type are a bfloat16."""
    if not np.dtype(typestr).isnative:
        raise InvalidTypeError("array", f"a GPU array must have this machine's byte order, not {typestr}")
    return canonical("bfloat16" if typestr == "<V2" else np.dtype(typestr), "array")


def _layout(array_type: Type, address: int, byte_strides: Sequence[int] | None) -> Layout:
    itemsize = array_type.dtype.itemsize
    if any(count % itemsize for count in (address, *(byte_strides or ()))):
        raise InvalidValueError("array", "the elements of this GPU array are not aligned to their size")
    if byte_strides is None:
        return Layout.dense(array_type.shape)
    return Layout(array_type.shape, tuple(stride // itemsize for stride in byte_strides))
