"""Checks and conversions that layers share."""

from __future__ import annotations

import math
import numbers
from typing import Any

from nuvec._core.base.dtypes import DType, float32, int64, is_float, is_half, is_integer
from nuvec._core.base.errors import Failure, InvalidTypeError, InvalidValueError, user_line
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import deferred
from nuvec._core.primitives import elementwise as ew
from nuvec._frontend.arrays.arguments import as_dtype, as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.operands import as_node


def positive_size(value: Any, what: str) -> int:
    size = as_int(value, what)
    if size < 1:
        raise InvalidValueError("", f"{what} must be at least 1, not {size}")
    return size


def float_dtype(dtype: Any) -> DType:
    chosen = as_dtype(dtype)
    if not is_float(chosen):
        raise InvalidTypeError("", f"parameters need a float dtype, not {chosen}")
    return chosen


def fraction(value: Any, what: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise InvalidValueError("", f"{what} must be a number from 0 to 1, not {value!r}")
    return float(value)


def finite_number(value: Any, what: str) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InvalidValueError("", f"{what} must be a finite number, not {value!r}")
    return float(value)


def widened(x: Array) -> Array:
    """Half floats as float32. Any other array is given back itself."""
    return x.astype(float32) if is_half(x.dtype) else x


def layer_input(x: ArrayLike, weight: Array | None) -> Array:
    """Host data goes to the weight's device, and Python numbers take its dtype."""
    if weight is None:
        return wrap(as_node(x))
    return wrap(as_node(x, None if hasattr(x, "dtype") else weight.dtype, weight.device))


def require_features(x: Array, count: int) -> None:
    if x.shape[-1:] != (count,):
        raise InvalidValueError("", f"the input's last axis must have size {count}, but its shape is {x.shape}")


def require_unstacked(weight: Array, rank: int) -> None:
    if weight.ndim != rank:
        raise InvalidValueError("", f"a weight has shape {weight.shape}; call a stacked model under nv.vmap")


def checked_lengths(op_name: str, what: str, given: ArrayLike, shape: Shape, most: int, like: Array) -> Array:
    """One length for each sequence, as int64. They fail when they are computed if one is not from 0 to `most`."""
    lengths = wrap(as_node(given, None, like.device))
    if not is_integer(lengths.dtype):
        raise InvalidTypeError("", f"{what} must be integers, not {lengths.dtype}")
    if lengths.shape != shape:
        raise InvalidValueError("", f"{what} needs shape {shape}, one for each sequence, not {lengths.shape}")
    lengths = lengths.astype(int64)
    template = deferred("{} must be from 0 to the padded length {}, but one is {{}}".format, what, most)
    is_valid, failure = (lengths >= 0) & (lengths <= most), Failure(InvalidValueError, op_name, template, user_line())
    return wrap(ew.check(lengths._read(), is_valid._read(), lengths._read(), failure))
