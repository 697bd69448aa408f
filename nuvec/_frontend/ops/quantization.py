"""Weights in MLX's affine layout: each group along the last axis is `levels * scale + bias`.

The levels of a row are one stream of bits, which fills uint32 words from their low ends.
"""

from __future__ import annotations

from functools import reduce
from math import prod
from operator import or_
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import DType, is_float, uint32
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.quantization import BITS, GROUP_SIZES, WORD_BITS, dequantized, packed_matmul, takes_integers
from nuvec._core.primitives.sources import iota
from nuvec._core.primitives.views import broadcast_into, reshape, stop_gradient
from nuvec._frontend.arrays.arguments import as_dtype, as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_node, common_shape, device_of, on_one_device, promoted_dtype
from nuvec._frontend.ops.elementwise import clip, maximum, where
from nuvec._frontend.ops.indexing import take
from nuvec._frontend.ops.joining import stack
from nuvec._frontend.ops.products import matmul, picked_matrices

__all__ = ["dequantize", "gather_qmm", "quantize", "quantized_matmul"]

_LEAST_SCALE = 1e-7


def checked_format(group_size: Any, bits: Any, mode: str = "affine") -> tuple[int, int]:
    """None stands for the default, as in MLX."""
    group_size = 64 if group_size is None else as_int(group_size, "group_size")
    bits = 4 if bits is None else as_int(bits, "bits")
    if mode != "affine":
        raise InvalidValueError("", f"the only mode is 'affine', not {mode!r}")
    if group_size not in GROUP_SIZES:
        raise InvalidValueError("", f"group_size must be one of {GROUP_SIZES}, not {group_size}")
    if bits not in BITS:
        raise InvalidValueError("", f"bits must be one of {BITS}, not {bits}")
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
    levels = clip(levels.round(), 0, top).astype(uint32).reshape(*rows, length // WORD_BITS, WORD_BITS)
    return _packed(levels, bits).reshape(*rows, length * bits // WORD_BITS), scales, biases


def _packed(levels: Array, bits: int) -> Array:
    """Each 32 levels make `bits` words."""
    if WORD_BITS % bits == 0:
        shifts = wrap(as_node(np.arange(0, WORD_BITS, bits), uint32, levels.device))
        return (levels.reshape(*levels.shape[:-1], bits, WORD_BITS // bits) << shifts).sum(-1, dtype=uint32)

    def word(number: int) -> Array:
        starts = ((levels[..., place], place * bits - number * WORD_BITS) for place in range(WORD_BITS))
        return reduce(or_, [x << at if at >= 0 else x >> -at for x, at in starts if -bits < at < WORD_BITS])

    return stack([word(number) for number in range(bits)], -1)


def _checked(words: Node, scales: Node, biases: Node, group_size: int, bits: int) -> DType:
    """The dtype of the weights."""
    if words.dtype is not uint32 or not is_float(scales.dtype) or not is_float(biases.dtype):
        found = f"{words.dtype}, {scales.dtype} and {biases.dtype}"
        raise InvalidTypeError("", f"needs uint32 words with float scales and biases, from nv.quantize, not {found}")
    if not scales.ndim or biases.shape != scales.shape:
        raise InvalidValueError(
            "", f"scales {scales.shape} and biases {biases.shape} must have one shape, with an axis"
        )
    needed = (*scales.shape[:-1], scales.shape[-1] * group_size * bits // WORD_BITS)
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
    return wrap(dequantized(words, scale, bias, *layout, promoted_dtype([own, result], []))).astype(result)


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

    Weights are computed as they are read, in at least float32. Fastest are 4 and 8 bits with `x` and the scales in one
    half float: each group of `x` is then held as 16-bit integers. Gradients flow to `x`, the scales and the biases.

    >>> nv.quantized_matmul(nv.ones((2, 64)), *nv.quantize(nv.ones((3, 64)))).round()
    array([[64., 64., 64.],
           [64., 64., 64.]], dtype=float32)
    """
    return _product([x, w, scales, biases], None, transpose, *checked_format(group_size, bits, mode))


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
    left = as_node(x, None, device_of(w))
    if left.ndim < 2:
        raise InvalidValueError("", f"x must hold matrices, not have shape {left.shape}")
    picked = picked_matrices(wrap(left), lhs_indices)
    return _product([picked, w, scales, biases], rhs_indices, transpose, *checked_format(group_size, bits, mode))


def _stacked(matrices: Node) -> Node:
    return reshape(matrices, (prod(matrices.shape[:-2]), *matrices.shape[-2:]))


def _product(operands: list[ArrayLike], indices: ArrayLike, transpose: bool, group_size: int, bits: int) -> Array:
    x, words, scales, biases = on_one_device(operands)
    dtype = promoted_dtype([x.dtype, _checked(words, scales, biases, group_size, bits)], [])
    if not is_float(dtype):
        raise InvalidTypeError("", f"needs real numbers, not {x.dtype}")
    if words.ndim < 2:
        raise InvalidValueError("", f"the weights must be matrices, not words of shape {words.shape}")
    length = scales.shape[-1] * group_size
    if transpose and takes_integers(dtype, length, bits) and x.shape[-1:] == (length,):
        return wrap(_integer_product(ew.cast(x, dtype), words, scales, biases, indices, group_size, bits))
    words, scales, biases = (as_node(picked_matrices(wrap(part), indices)) for part in (words, scales, biases))
    weights = wrap(dequantized(words, scales, biases, group_size, bits, dtype))
    return matmul(wrap(ew.cast(x, weights.dtype)), weights.mT if transpose else weights).astype(dtype)


def _integer_product(
    x: Node, words: Node, scales: Node, biases: Node, indices: ArrayLike, group_size: int, bits: int
) -> Node:
    numbers = iota(prod(words.shape[:-2]), x.device)
    picks = reshape(numbers, words.shape[:-2]) if indices is None else as_node(take(wrap(numbers), indices, 0))
    batch, (*_, m, k) = common_shape(x.shape[:-2], picks.shape), (1, *x.shape)
    if numbers.shape == (1,) and indices is None:
        rows, picks = reshape(x, (1, prod(x.shape[:-1]), k)), numbers
    else:
        left = reshape(x, (*x.shape[:-2], m, k))
        rows, picks = (
            _stacked(broadcast_into(left, (*batch, m, k))),
            reshape(broadcast_into(picks, batch), [prod(batch)]),
        )
    product = packed_matmul(rows, _stacked(words), _stacked(scales), _stacked(biases), picks, group_size, bits)
    return reshape(product, (*batch, *x.shape[-2:-1], words.shape[-2]))
