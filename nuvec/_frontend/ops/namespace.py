"""Public names that compute no array: the standard's inspection, and NumPy's print options, which arrays follow."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import dtype as Dtype
from numpy import get_printoptions, iscomplexobj, printoptions, set_printoptions

from nuvec._backends.backend import count_gpus
from nuvec._core.base import dtypes
from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU, Device, gpu, named_device, new_stream
from nuvec._core.base.dtypes import DType
from nuvec._core.base.layout import Shape
from nuvec._core.base.limits import MAX_AXES
from nuvec._frontend.arrays.arguments import ShapeLike, as_axis, as_device, as_shape
from nuvec._frontend.arrays.array import API_VERSIONS, ArrayLike
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node, common_shape
from nuvec._frontend.ops.dtypes import isdtype

__all__ = [
    "ArrayLike", "Dtype", "__array_api_version__", "__array_namespace_info__", "broadcast_shapes", "device_count",
    "get_printoptions", "is_available", "iscomplexobj", "ndim", "new_stream", "printoptions", "set_printoptions",
    "shape", "size",
]  # fmt: skip

__array_api_version__ = API_VERSIONS[-1]


class NamespaceInfo:
    """The array API standard's inspection namespace."""

    def capabilities(self) -> dict[str, Any]:
        """Masks and shapes that depend on values work wherever those values are not traced."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_AXES}

    def default_device(self) -> Device:
        return context.settings.device

    def devices(self) -> tuple[Device, ...]:
        return (CPU, *map(gpu, range(count_gpus())))

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        with errors_of("default_dtypes"):
            as_device(device)
        real = context.settings.default_float
        floats = {"real floating": real, "complex floating": dtypes.complex_dtype(real)}
        return floats | {"integral": dtypes.int64, "indexing": dtypes.int64}

    def dtypes(self, *, device: Device | None = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes by name, which leaves out the 16-bit floats. Every device has them all."""
        with errors_of("dtypes"):
            as_device(device)
        return {d.name: d for d in dtypes.IN_NUMPY if not dtypes.is_half(d) and (kind is None or isdtype(d, kind))}


def __array_namespace_info__() -> NamespaceInfo:
    """The capabilities, devices and dtypes of this namespace.

    >>> nv.__array_namespace_info__().default_dtypes()["indexing"]
    dtype('int64')
    """
    return NamespaceInfo()


def device_count(kind: Any, /) -> int:
    """How many devices of this kind can be used: `nv.cpu` or `nv.gpu`, or any one such device.

    >>> nv.device_count(nv.cpu)
    1
    """
    return 1 if named_device(kind, "device_count") is CPU else count_gpus()


def is_available(device: Any, /) -> bool:
    """Whether arrays on this device can be computed.

    >>> nv.is_available(nv.cpu())
    True
    """
    return named_device(device, "is_available").index < device_count(device)


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The shape to which all these broadcast.

    >>> nv.broadcast_shapes((3, 1), (2,))
    (3, 2)
    """
    with errors_of("broadcast_shapes"):
        return common_shape(*map(as_shape, shapes))


def shape(x: ArrayLike, /) -> Shape:
    """The shape of anything that can become an array.

    >>> nv.shape([[1, 2, 3]])
    (1, 3)
    """
    with errors_of("shape"):
        return tuple(x.shape) if hasattr(x, "shape") else as_node(x).shape


def ndim(x: ArrayLike, /) -> int:
    """The number of axes of anything that can become an array.

    >>> nv.ndim([[1, 2, 3]])
    2
    """
    return len(shape(x))


def size(x: ArrayLike, /, axis: int | None = None) -> int:
    """The number of elements, in all or along one axis.

    >>> nv.size([[1, 2, 3]])
    3
    """
    extents = shape(x)
    with errors_of("size"):
        return int(np.prod(extents)) if axis is None else extents[as_axis(axis, len(extents))]
