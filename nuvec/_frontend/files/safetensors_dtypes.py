"""The dtype codes of safetensors, and arrays from the bytes that they describe."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import numpy as np

from nuvec._core.base import dtypes
from nuvec._core.base.dtypes import DType, NumpyArray
from nuvec._core.base.errors import FileError
from nuvec._core.base.layout import Shape
from nuvec._frontend.files.contents import Tensor

_FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def code_of(dtype: DType) -> str:
    if dtypes.is_bfloat16(dtype):
        return "BF16"
    return "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"


_NAMES = {code_of(dtype): dtype.name for dtype in dtypes.IN_NUMPY} | {"BF16": "bfloat16"}


def is_known(code: str) -> bool:
    return code in _NAMES or code in _FLOAT8


def stored_bytes(code: str, shape: Shape) -> int:
    """Each code but BOOL has its width in bits as its first number."""
    return math.prod(shape) * int(re.findall(r"\d+", f"{code} 8")[0]) // 8


def decoded(name: str, code: str, shape: Shape, read_bytes: Callable[[], NumpyArray]) -> Tensor:
    def shaped(elements: NumpyArray) -> NumpyArray:
        try:
            return elements.reshape(shape)
        except (ValueError, OverflowError) as error:
            raise FileError("", f"tensor '{name}' cannot be read in shape {shape}: {error}") from error

    if code in _FLOAT8:
        import ml_dtypes

        values = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, _FLOAT8[code])).astype(np.float32)
        halves = ("bfloat16",) if code == "F8_E8M0" else ("bfloat16", "float16")
        return Tensor(shape, dtypes.float32, lambda: shaped(values[read_bytes()]), also_fits=halves)
    if code not in _NAMES:
        return Tensor.unsupported(name, code)
    dtype = dtypes.canonical(_NAMES[code])
    return Tensor(shape, dtype, lambda: shaped(read_bytes() != 0 if code == "BOOL" else read_bytes().view(dtype)))
