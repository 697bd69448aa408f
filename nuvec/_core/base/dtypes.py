"""Dtypes are NumPy's own dtype objects, one per type, so `is` compares them.

Importing `ml_dtypes` can take a second, so `bfloat16` and `ALL` are made on first use. Never import them by name.
"""

from __future__ import annotations

from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.base.lazy import imported
from nuvec._core.base.sizes import SYMBOLIC, deferred

DType: TypeAlias = np.dtype[Any]
NumpyArray: TypeAlias = np.ndarray[Any, Any]

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

NATIVE = (bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64)  # what kernels work on
IN_NUMPY = (*NATIVE, float16, complex64, complex128)
_CANONICAL = {dtype: dtype for dtype in IN_NUMPY}

if TYPE_CHECKING:
    bfloat16: DType
    ALL: tuple[DType, ...]
else:

    def __getattr__(name):
        if name in ("bfloat16", "ALL"):
            return _bfloat16() if name == "bfloat16" else (*IN_NUMPY, _bfloat16())
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@cache
def _bfloat16() -> DType:
    dtype: DType = np.dtype(imported("ml_dtypes").bfloat16)
    return _CANONICAL.setdefault(dtype, dtype)


def canonical(dtype: Any, op_name: str = "dtype") -> DType:
    """The one nuvec dtype that `dtype` spells."""
    try:
        return _CANONICAL[dtype]
    except (KeyError, TypeError):
        pass
    if "bfloat16" in str(dtype):
        _bfloat16()
    try:
        return _CANONICAL[np.dtype("O" if dtype is None else dtype).newbyteorder("=")]  # to NumPy, None is float64
    except (KeyError, TypeError, ValueError, SyntaxError):
        raise InvalidTypeError(
            op_name,
            f"dtype {dtype} is not supported; use bool, an integer, a float of up to 64 bits or a complex",
        ) from None


def is_bfloat16(dtype: DType) -> bool:
    return dtype.char in "E"  # NumPy's type hints know only its own codes


def kind_of(dtype: DType) -> str:
    """One of "biufc". To NumPy, bfloat16 is of no numeric kind."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def is_float(dtype: DType) -> bool:
    """Whether this is a real float, of any width."""
    return dtype.char in "fdeE"


def is_half(dtype: DType) -> bool:
    return dtype.char in "eE"


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    """Whether this is a float or complex type. These are the types that carry derivatives."""
    return dtype.char in "fdeEFD"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_native(dtype: DType) -> bool:
    return not (is_half(dtype) or is_complex(dtype))


def accumulator(dtype: DType) -> DType:
    """The dtype in which values of this one are computed and added up."""
    return float32 if is_half(dtype) else dtype


def real_dtype(dtype: DType) -> DType:
    """The dtype of a number's real part."""
    return float32 if dtype is complex64 else float64 if dtype is complex128 else dtype


def complex_dtype(dtype: DType) -> DType:
    """The narrowest complex type that holds the values of a float or complex type."""
    return complex128 if real_dtype(dtype) is float64 else complex64


def float_info(dtype: DType) -> Any:
    return (imported("ml_dtypes") if is_bfloat16(dtype) else np).finfo(dtype)


def promote(a: DType, b: DType) -> DType:
    """NumPy's promotion, except that an integer with a float or complex type gives that type."""
    if a is b:
        return a
    if is_inexact(a) != is_inexact(b):
        return a if is_inexact(a) else b
    return canonical(np.promote_types(accumulator(a), accumulator(b)))


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The smallest and largest value, infinities included."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype is bool_:
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def rounded(values: Any, dtype: DType) -> NumpyArray:
    """Numbers as a new array, rounded once. What is too large for a float type becomes infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        if not is_bfloat16(dtype):
            return np.array(values, dtype)
        # ml_dtypes goes through float32. Rounding to odd on the way keeps the second rounding right.
        exact = np.array(values, float64)
        near = exact.astype(float32)
        odd = (near.view(uint32) - (abs(near) > abs(exact))) | (near != exact)
        return np.asarray(odd).view(float32).astype(dtype)


def to_bits(value: Any, dtype: DType) -> int:
    """`value` rounded to `dtype`, as its bit pattern: unlike floats, patterns tell -0.0 from 0.0 and equal NaN."""
    if type(value) is int or (type(value) is float and value):
        return _number_bits(value, dtype)
    return deferred(bits_of, value, dtype) if type(value) in SYMBOLIC else bits_of(value, dtype)


def bits_of(value: Any, dtype: DType) -> int:
    is_plain = -3e38 < float(value) < 3e38 if dtype is float32 else is_native(dtype)
    return int.from_bytes((dtype.type(value) if is_plain else rounded(value, dtype)).tobytes(), "little")


_number_bits = lru_cache(256, typed=True)(bits_of)  # not for 0.0, which equals -0.0


def from_bits(bits: int, dtype: DType) -> Any:
    return np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), dtype)[0]
