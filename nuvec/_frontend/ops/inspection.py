"""Public names that compute no array: dtypes, questions about dtypes, shapes and devices, and print options."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy import dtype as Dtype
from numpy import get_printoptions, iscomplexobj, printoptions, set_printoptions

from nuvec._backends.backend import count_gpus
from nuvec._core.base import dtypes
from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU, Device, gpu, named_device, new_stream
from nuvec._core.base.dtypes import DType, canonical, complex64, complex128, float16, kind_of
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.base.limits import MAX_AXES
from nuvec._frontend.arrays.arguments import ShapeLike, as_axis, as_device, as_dtype, as_shape
from nuvec._frontend.arrays.array import API_VERSIONS, Array, ArrayLike
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node, common_shape, promoted_dtype

__all__ = [
    "ArrayLike", "Dtype", "__array_api_version__", "__array_namespace_info__", "broadcast_shapes", "can_cast",
    "complex64", "complex128", "complexfloating", "device_count", "finfo", "float16", "floating", "generic",
    "get_printoptions", "iinfo", "inexact", "integer", "is_available", "iscomplexobj", "isdtype", "issubdtype", "ndim",
    "new_stream", "number", "printoptions", "promote_types", "result_type", "set_printoptions", "shape",
    "signedinteger", "size", "unsignedinteger",
]  # fmt: skip

# The categories are NumPy's own, so either library's can be given to `issubdtype`.
generic, number, inexact, floating, complexfloating = np.generic, np.number, np.inexact, np.floating, np.complexfloating
integer, signedinteger, unsignedinteger = np.integer, np.signedinteger, np.unsignedinteger

_CATEGORIES = (generic, number, inexact, floating, complexfloating, integer, signedinteger, unsignedinteger)
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


class FloatInfo(NamedTuple):
    """The limits of a float type, as Python numbers."""

    dtype: DType
    bits: int
    nmant: int
    precision: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float
    resolution: float


class IntegerInfo(NamedTuple):
    """The limits of an integer type."""

    dtype: DType
    bits: int
    max: int
    min: int


def _dtype_of(x: Any, op_name: str) -> DType:
    if x is float or x is complex:
        return as_dtype(x)
    return canonical(x.dtype if isinstance(x, Array | np.ndarray | np.generic) else x, op_name)


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype or array. A complex type has those of its parts.

    >>> nv.finfo(nv.float16).max
    65504.0
    """
    dtype = dtypes.real_dtype(_dtype_of(type, "finfo"))
    if not dtypes.is_float(dtype):
        raise InvalidTypeError("finfo", f"needs a float or complex type, not {dtype}; see nv.iinfo")
    info = dtypes.float_info(dtype)
    limits = (float(getattr(info, name)) for name in FloatInfo._fields[4:])
    return FloatInfo(dtype, int(info.bits), int(info.nmant), int(info.precision), *limits)


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype or array.

    >>> nv.iinfo(nv.int8).min
    -128
    """
    dtype = _dtype_of(type, "iinfo")
    if not dtypes.is_integer(dtype):
        raise InvalidTypeError("iinfo", f"needs an integer type, not {dtype}; see nv.finfo")
    lowest, highest = dtypes.extremes(dtype)
    return IntegerInfo(dtype, 8 * dtype.itemsize, highest, lowest)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that an op on these arrays, dtypes and Python numbers gives. Python numbers are weak.

    >>> nv.result_type(nv.float16, nv.int64, 1.0)
    dtype('float16')
    """
    if not arrays_and_dtypes:
        raise InvalidValueError("result_type", "needs at least one array, dtype or number")
    weak = (bool, int, float, complex)
    typed = [_dtype_of(x, "result_type") for x in arrays_and_dtypes if type(x) not in weak]
    return promoted_dtype(typed, [type(x) for x in arrays_and_dtypes if type(x) in weak])


def promote_types(type1: Any, type2: Any, /) -> DType:
    """The dtype that an op on arrays of these two dtypes gives.

    >>> nv.promote_types(nv.int8, nv.uint8)
    dtype('int16')
    """
    return dtypes.promote(_dtype_of(type1, "promote_types"), _dtype_of(type2, "promote_types"))


def can_cast(from_: Any, to: Any, /, casting: str = "safe") -> bool:
    """Whether `to` holds the values of a dtype or array, by NumPy's rule of that name.

    >>> nv.can_cast(nv.float64, nv.float32)
    False
    """
    source, target = _dtype_of(from_, "can_cast"), _dtype_of(to, "can_cast")
    if casting not in ("no", "equiv", "safe", "same_kind", "unsafe"):
        raise InvalidValueError("can_cast", f"casting must be no, equiv, safe, same_kind or unsafe, not {casting!r}")
    if source is not target and dtypes.is_half(source) and dtypes.is_half(target):
        return casting in ("same_kind", "unsafe")
    source, target = (float16 if dtypes.is_half(d) else d for d in (source, target))  # to others, both are alike
    return np.can_cast(source, target, casting)  # type: ignore[arg-type]


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of a kind: a dtype, a name such as "integral" or "real floating", or a tuple of those.

    >>> nv.isdtype(nv.uint8, "integral")
    True
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return canonical(dtype, "isdtype") is canonical(kind, "isdtype")
    if kind not in _KINDS:
        raise InvalidValueError("isdtype", f"there is no kind {kind!r}; use one of {', '.join(map(repr, _KINDS))}")
    return kind_of(canonical(dtype, "isdtype")) in _KINDS[kind]


def issubdtype(arg1: Any, arg2: Any, /) -> bool:
    """Whether a dtype or category is, or lies within, another.

    >>> nv.issubdtype(nv.bfloat16, nv.floating)
    True
    """
    inner, outer = (
        x if any(x is category for category in _CATEGORIES) else _dtype_of(x, "issubdtype").type for x in (arg1, arg2)
    )
    return inner is outer or issubclass(floating if inner.__name__ == "bfloat16" else inner, outer)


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
