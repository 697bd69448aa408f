"""Quantised weights, and their product with half floats, which is taken in integers.

Each group of a row of `x` becomes 16-bit integers times a step, with its largest size at `_TOP`. Its product with a
group's levels is then exact, and a result is one chain over the groups, in float32 and from +0.0:

    total = fma(fma(sum(integers * levels), scale, bias * sum(integers)), step, total)
"""

from __future__ import annotations

from functools import reduce as fold

from nuvec._core.base.dtypes import DType, accumulator, float32, int16, int32, int64, is_half, uint16, uint32
from nuvec._core.graph.node import Node, apply
from nuvec._core.graph.primitive import MULTIPLIES, Applied, Batched, Flags, Nodes, Partials, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_type
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import gather, guarded, positions_along, scatter
from nuvec._core.primitives.matmul import matmul
from nuvec._core.primitives.reductions import reduce, unreduced
from nuvec._core.primitives.sources import iota, or_zeros, zeros
from nuvec._core.primitives.views import broadcast, expand, move_axis, reshape, swap_last, with_batch

GROUP_SIZES, BITS, WORD_BITS = (32, 64, 128), (2, 3, 4, 5, 6, 8), 32
_TOP = 32767
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits
_LONGEST_ROW = 1 << 15  # a panel of such rows fits in a thread's scratch


def _levels(words: Node, bits: int) -> Node:
    """With the words of a group on the last axis, which becomes two."""
    per_word = 1 << ((WORD_BITS // bits).bit_length() - 1)
    words = words if per_word * bits == WORD_BITS else _realigned(words, bits, per_word)
    shape = (*words.shape, per_word)
    places = positions_along(words.ndim, shape, words.device)
    return ew.bit_field(broadcast(expand(words, words.ndim), shape), places, bits)


def _realigned(words: Node, bits: int, per_word: int) -> Node:
    """Words that each start with so many levels, so that none straddles two."""
    count, last = words.shape[-1], words.ndim - 1
    starts = ew.multiply(iota(count * WORD_BITS // (per_word * bits), words.device), per_word * bits)
    ends = starts, ew.add(starts, per_word * bits - 1)
    low, high = (move_axis(gather(words, [ew.floor_divide(x, WORD_BITS)], [last]), 0, last) for x in ends)
    shift = broadcast(
        reshape(ew.cast(ew.remainder(starts, WORD_BITS), uint32), (*[1] * last, *starts.shape)), low.shape
    )
    return ew.bitwise_or(ew.shift_right(low, shift), ew.shift_left(high, ew.subtract(WORD_BITS, shift)))


def _float_levels(words: Node, scales: Node, group_size: int, bits: int, dtype: DType) -> Node:
    return ew.cast(_levels(reshape(words, (*scales.shape, group_size * bits // WORD_BITS)), bits), accumulator(dtype))


def dequantized(words: Node, scales: Node, biases: Node, group_size: int, bits: int, dtype: DType) -> Node:
    """Rounded once, to `dtype` or to float32 if that is wider."""
    levels = _float_levels(words, scales, group_size, bits, dtype)
    factors = (broadcast(reshape(ew.cast(x, levels.dtype), (*x.shape, 1, 1)), levels.shape) for x in (scales, biases))
    return reshape(ew.fma(levels, *factors), (*scales.shape[:-1], scales.shape[-1] * group_size))


def takes_integers(dtype: DType, length: int, bits: int) -> bool:
    """A result of 16 bits hides the rounding of `x` to integers."""
    return is_half(dtype) and bits in (4, 8) and 0 < length <= _LONGEST_ROW


def packed_matmul(x: Node, words: Node, scales: Node, biases: Node, picks: Node, group_size: int, bits: int) -> Node:
    """`x[i] @ weights[picks[i]].T`, for stacks of matrices of one dtype that `takes_integers`. Picks are in range."""
    result = x.type.with_shape((*x.shape[:2], words.shape[1]))
    if result.size == 0:
        return zeros(result)
    return apply(QUANTIZED_MATMUL, (x, words, scales, biases, picks), (group_size, bits), result)


def _expand(inputs: Nodes, group_size: int, bits: int) -> Nodes:
    x, words, scales, biases, picks = inputs
    groups = reshape(ew.widen(x), (*x.shape[:2], scales.shape[2], group_size))
    largest = reduce("max", ew.absolute(groups), [3])
    ratios = ew.divide(groups, unreduced(ew.select(ew.equal(largest, 0), 1, largest), groups, 3))
    rounded = ew.add(ew.multiply(ratios, _TOP), _ROUNDER)
    integers = ew.cast(ew.bitcast(rounded, int32), int16)
    sums, steps = reduce("sum", ew.subtract(rounded, _ROUNDER), [3]), ew.divide(largest, _TOP)
    weights = words, ew.bitcast(scales, uint16), ew.bitcast(biases, uint16)
    operands = (reshape(integers, x.shape), sums, steps, *weights, picks)
    result = steps.type.with_shape((*x.shape[:2], words.shape[1]))
    total = apply(INTEGER_PRODUCT, operands, (group_size, bits, scales.dtype), result)
    return [ew.add(total, ew.subtract(total, total))]  # NaN for an infinity, since a term may overflow before its step


def _picked(parts: Nodes, picks: Node) -> list[Node]:
    return [gather(part, [picks], [0]) for part in parts]


def _weights(op: Applied, scales: Node, biases: Node) -> Node:
    words, scales, biases = _picked([op.inputs[1], scales, biases], op.inputs[4])
    return dequantized(words, scales, biases, op.params[0], op.params[1], float32)


def _jvp(op: Applied, tangents: Partials) -> Node:
    x, _, scales, biases, _ = op.inputs
    pairs = [] if tangents[0] is None else [(tangents[0], _weights(op, scales, biases))]
    if tangents[2] is not None or tangents[3] is not None:
        pairs.append((x, _weights(op, or_zeros(tangents[2], scales.type), or_zeros(tangents[3], biases.type))))
    return ew.cast(fold(ew.add, [matmul(ew.widen(a), swap_last(b)) for a, b in pairs]), x.dtype)


def _vjp(op: Applied, cotangent: Node, wanted: Flags) -> Partials:
    x, words, scales, biases, picks = op.inputs
    by_x = ew.cast(matmul(ew.widen(cotangent), _weights(op, scales, biases)), x.dtype) if wanted[0] else None
    if not (wanted[2] or wanted[3]):
        return by_x, None, None, None, None
    words, picked = _picked([words, scales], picks)
    levels = _float_levels(words, picked, op.params[0], op.params[1], float32)
    by_weights = reshape(matmul(swap_last(ew.widen(cotangent)), ew.widen(x)), levels.shape)
    by_scales, by_biases = (
        ew.cast(scatter("sum", zeros(scales.type.with_dtype(float32)), reduce("sum", y, [3, 4]), [picks], [0]), x.dtype)
        for y in (ew.multiply(by_weights, levels), by_weights)
    )
    return by_x, None, by_scales if wanted[2] else None, by_biases if wanted[3] else None, None


def _batch(op: Batched) -> Node:
    (count, rows, columns), (x, *weights, picks) = op.types[0].shape, with_batch(op)
    _, words, scales, biases, own_picks = op.inputs
    if not any(op.mapped[1:]):
        tall = reshape(move_axis(x, 0, 1), (count, op.size * rows, x.shape[-1]))
        product = packed_matmul(tall, words, scales, biases, own_picks, *op.params)
        return move_axis(reshape(product, (count, op.size, rows, columns)), 1, 0)
    if any(op.mapped[1:4]):
        picks = ew.add(picks, ew.multiply(positions_along(0, picks.shape, picks.device), weights[0].shape[1]))
        words, scales, biases = map(_flat, weights)
    product = packed_matmul(_flat(x), words, scales, biases, _flat(picks), *op.params)
    return reshape(product, (op.size, count, rows, columns))


def _flat(x: Node) -> Node:
    return reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def _read(fields: Fields, x: Node, words: Node, scales: Node, biases: Node, picks: Node) -> Node:
    group_size, bits = fields.integer("group_size"), fields.integer("bits")
    fits = x.ndim == words.ndim == 3 and group_size in GROUP_SIZES and x.shape[2] % group_size == 0
    require(fits and takes_integers(x.dtype, x.shape[2], bits), f"it does not take {x.type} in this format")
    require_type(words, x.type.with_shape((*words.shape[:2], x.shape[2] * bits // WORD_BITS)).with_dtype(uint32))
    for factor in (scales, biases):
        require_type(factor, x.type.with_shape((*words.shape[:2], x.shape[2] // group_size)))
    require_type(picks, x.type.with_shape(x.shape[:1]).with_dtype(int64))
    require(words.shape[0], "it has no weights")
    return packed_matmul(x, words, scales, biases, guarded(picks, words.shape[0]), group_size, bits)


QUANTIZED_MATMUL = Primitive(
    "quantized_matmul",
    expand=_expand,
    widens=False,
    jvp=_jvp,
    vjp=_vjp,
    hazard=MULTIPLIES,
    batch=_batch,
    costly=True,
    schema=OpSchema("quantized_matmul", 5, _read, "group_size bits"),
)
# Inputs: integers, sums and steps; words, and the bits of scales and biases; picks.
INTEGER_PRODUCT = Primitive("quantized_matmul", kernels="quantized", has_dense_inputs=True, costly=True)
