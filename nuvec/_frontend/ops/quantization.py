"""Weights in MLX's affine layout: each group along the last axis is `levels * scale + bias`.

The levels of a row are one stream of bits, which fills uint32 words from their low ends.
"""

from __future__ import annotations

from functools import reduce
from math import prod
from operator import or_
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import DType, accumulator, is_float, uint32
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.sources import iota
from nuvec._core.primitives.views import expand, reshape, stop_gradient
from nuvec._frontend.arrays.arguments import as_dtype, as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import aligned, as_node, on_one_device, promoted_dtype
from nuvec._frontend.ops.elementwise import clip, maximum, where
from nuvec._frontend.ops.indexing import take
from nuvec._frontend.ops.joining import stack
from nuvec._frontend.ops.products import gather_mm, matmul

__all__ = ["dequantize", "gather_qmm", "quantize", "quantized_matmul"]

_GROUP_SIZES, _BITS = (32, 64, 128), (2, 3, 4, 5, 6, 8)
_WORD = 32  # bits
_LEAST_SCALE = 1e-7


def checked_format(group_size: Any, bits: Any, mode: str = "affine") -> tuple[int, int]:
    """None stands for the default, as in MLX."""
    group_size = 64 if group_size is None else as_int(group_size, "group_size")
    bits = 4 if bits is None else as_int(bits, "bits")
    if mode != "affine":
        raise InvalidValueError("", f"the only mode is 'affine', not {mode!r}")
    if group_size not in _GROUP_SIZES:
        raise InvalidValueError("", f"group_size must be one of {_GROUP_SIZES}, not {group_size}")
    if bits not in _BITS:
        raise InvalidValueError("", f"bits must be one of {_BITS}, not {bits}")
    return group_size, bits


@op
def quantize(
    w: ArrayLike, /, group_size: int | None = 64, bits: int | None = 4, mode: str = "affine"
) -> tuple[Array, Array, Array]:
    """Packed uint32 levels, scales and biases, for groups along the last axis. They carry no gradient.

    Groups hold 32, 64 or 128 weights of 2, 3, 4, 5, 6 or 8 bits. Scales and biases have the dtype of `w`.

    >>> [part.shape for part in nv.quantize(nv.ones((3, 128)), group_size=64, bits=4)]
    [(3, 16), (3, 2), (3, 2)]
    """
    node, (group_size, bits) = stop_gradient(as_node(w)), checked_format(group_size, bits, mode)
    if not is_float(node.dtype):
        raise InvalidTypeError("", f"needs real floats, not {node.dtype}")
    if node.ndim < 2 or node.shape[-1] % group_size:
        raise InvalidValueError("", f"needs matrices whose rows are whole groups of {group_size}, not {node.shape}")
    *rows, length = node.shape
    groups, top = wrap(ew.widen(reshape(node, (*rows, length // group_size, group_size)))), (1 << bits) - 1
    low, high = groups.min(-1), groups.max(-1)
    # Level 0 is the weight of the largest size, and the step is stretched so that zero falls on a level too.
    step, starts_low = maximum((high - low) / top, _LEAST_SCALE), abs(low) > abs(high)
    step, edge = where(starts_low, step, -step), where(starts_low, low, high)
    steps = (edge / step).round()
    scales = where(steps == 0, step, edge / steps).astype(node.dtype)
    biases = where(steps == 0, 0, edge).astype(node.dtype)
    levels = (groups - biases[..., None]) / scales[..., None]
    levels = clip(levels.round(), 0, top).astype(uint32).reshape(*rows, length // _WORD, _WORD)
    return _packed(levels, bits).reshape(*rows, length * bits // _WORD), scales, biases


def _packed(levels: Array, bits: int) -> Array:
    """Each 32 levels make `bits` words."""
    if _WORD % bits == 0:
        shifts = wrap(as_node(np.arange(0, _WORD, bits), uint32, levels.device))
        return (levels.reshape(*levels.shape[:-1], bits, _WORD // bits) << shifts).sum(-1, dtype=uint32)

    def word(number: int) -> Array:
        starts = ((levels[..., place], place * bits - number * _WORD) for place in range(_WORD))
        return reduce(or_, [x << at if at >= 0 else x >> -at for x, at in starts if -bits < at < _WORD])

    return stack([word(number) for number in range(bits)], -1)


def _levels(words: Node, bits: int) -> Node:
    """With the words of a group, or of 32 levels, on the last axis."""
    if _WORD % bits == 0:
        return ew.bit_field(*aligned([expand(words, words.ndim), iota(_WORD // bits, words.device)]), bits)
    blocks = wrap(reshape(words, (*words.shape[:-1], words.shape[-1] // bits, bits)))
    first, shift = (wrap(as_node(x, uint32, words.device)) for x in divmod(np.arange(_WORD) * bits, _WORD))
    both = (take(blocks, first, -1) >> shift) | (take(blocks, (first + 1) % bits, -1) << (_WORD - shift))
    return as_node(both & ((1 << bits) - 1))


def _weights(words: Node, scales: Node, biases: Node, group_size: int, bits: int, dtype: DType) -> Array:
    """Rounded once, to `dtype` or to float32 if that is wider."""
    grouped = reshape(words, (*scales.shape, group_size * bits // _WORD))
    levels = ew.cast(_levels(grouped, bits), accumulator(dtype))
    factors = [reshape(ew.cast(x, levels.dtype), (*x.shape, 1, 1)) for x in (scales, biases)]
    return wrap(reshape(ew.fma(*aligned([levels, *factors])), (*scales.shape[:-1], scales.shape[-1] * group_size)))


def _checked(words: Node, scales: Node, biases: Node, group_size: int, bits: int) -> DType:
    """The dtype of the weights."""
    if words.dtype is not uint32 or not is_float(scales.dtype) or not is_float(biases.dtype):
        found = f"{words.dtype}, {scales.dtype} and {biases.dtype}"
        raise InvalidTypeError("", f"needs uint32 words with float scales and biases, from nv.quantize, not {found}")
    if not scales.ndim or biases.shape != scales.shape:
        raise InvalidValueError(
            "", f"scales {scales.shape} and biases {biases.shape} must have one shape, with an axis"
        )
    needed = (*scales.shape[:-1], scales.shape[-1] * group_size * bits // _WORD)
    if words.shape != needed:
        problem = f"with group_size={group_size} and bits={bits}, scales {scales.shape} go with words {needed}"
        raise InvalidValueError("", f"{problem}, not {words.shape}; pass the values that were given to nv.quantize")
    return promoted_dtype([scales.dtype, biases.dtype], [])


@op
def dequantize(
    w: ArrayLike,
    /,
    scales: ArrayLike,
    biases: ArrayLike,
    group_size: int | None = 64,
    bits: int | None = 4,
    mode: str = "affine",
    *,
    dtype: Any = None,
) -> Array:
    """The weights that `quantize` packed, in `dtype` or that of the scales.

    >>> nv.dequantize(*nv.quantize(nv.arange(64.0)[None], bits=8), bits=8)[0, 21::21].round()
    array([21., 42., 63.], dtype=float32)
    """
    (words, scale, bias), layout = on_one_device([w, scales, biases]), checked_format(group_size, bits, mode)
    own = _checked(words, scale, bias, *layout)
    result = as_dtype(dtype, own)
    if not is_float(result):
        raise InvalidTypeError("", f"dtype must be a real float, not {result}")
    return _weights(words, scale, bias, *layout, promoted_dtype([own, result], [])).astype(result)


@op
def quantized_matmul(
    x: ArrayLike,
    w: ArrayLike,
    /,
    scales: ArrayLike,
    biases: ArrayLike,
    transpose: bool = True,
    group_size: int | None = 64,
    bits: int | None = 4,
    mode: str = "affine",
) -> Array:
    """`x @ dequantize(w, scales, biases).mT`, or without `.mT` unless `transpose`.

    Weights are computed as they are read, in at least float32, and `x` is not quantised. Gradients flow to `x`, the
    scales and the biases.

    >>> nv.quantized_matmul(nv.ones((2, 64)), *nv.quantize(nv.ones((3, 64)))).round()
    array([[64., 64., 64.],
           [64., 64., 64.]], dtype=float32)
    """
    left, right, dtype = _factors([x, w, scales, biases], None, transpose, *checked_format(group_size, bits, mode))
    return matmul(left, right).astype(dtype)


@op
def gather_qmm(
    x: ArrayLike,
    w: ArrayLike,
    /,
    scales: ArrayLike,
    biases: ArrayLike,
    lhs_indices: ArrayLike = None,
    rhs_indices: ArrayLike = None,
    transpose: bool = True,
    group_size: int | None = 64,
    bits: int | None = 4,
    mode: str = "affine",
    *,
    sorted_indices: bool = False,
) -> Array:
    """`gather_mm` with the weights of `quantized_matmul`. Only the chosen matrices are read.

    >>> nv.gather_qmm(nv.ones((2, 1, 64)), *nv.quantize(nv.ones((5, 3, 64))), rhs_indices=[4, 0]).shape
    (2, 1, 3)
    """
    layout = checked_format(group_size, bits, mode)
    left, right, dtype = _factors([x, w, scales, biases], rhs_indices, transpose, *layout)
    return gather_mm(left, right, lhs_indices).astype(dtype)


def _factors(
    operands: list[ArrayLike], picks: ArrayLike, transpose: bool, group_size: int, bits: int
) -> tuple[Array, Array, DType]:
    x, words, scales, biases = on_one_device(operands)
    dtype = promoted_dtype([x.dtype, _checked(words, scales, biases, group_size, bits)], [])
    if not is_float(dtype):
        raise InvalidTypeError("", f"needs real numbers, not {x.dtype}")
    if words.ndim < 2:
        raise InvalidValueError("", f"the weights must be matrices, not words of shape {words.shape}")
    if picks is not None:
        stacks = (wrap(reshape(part, (prod(part.shape[:-2]), *part.shape[-2:]))) for part in (words, scales, biases))
        words, scales, biases = (as_node(take(matrices, picks, 0)) for matrices in stacks)
    weights = _weights(words, scales, biases, group_size, bits, dtype)
    return wrap(ew.cast(x, weights.dtype)), weights.mT if transpose else weights, dtype
