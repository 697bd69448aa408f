"""Vector loads along an axis of any stride, for kernels that read their inputs where they lie."""

from __future__ import annotations

from nuvec.backends.cpu import scalar_ops
from nuvec.backends.cpu.ir import Value
from nuvec.base.dtypes import DType


def known_step(stride: int) -> int | None:
    """The strides that are worth a kernel of their own."""
    return stride if stride in (1, -1) else None


def load_along(pointer: Value, stride: Value, known: int | None, dtype: DType, mask: Value) -> Value:
    element = scalar_ops.memory_type(dtype)
    if known == -1:
        return scalar_ops.load_backwards(pointer, dtype, mask.lanes, mask)
    places = pointer if known else pointer.at(pointer.fn.constants(range(mask.lanes)) * stride, element)
    return places.load(element, mask.lanes, mask)
