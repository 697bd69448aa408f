"""Primitives that ONNX lacks, or has in another form, in terms of other ops. Each takes what an `expand` does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from nuvec._core.base.dtypes import bool_, float32, float64, int64, is_complex
from nuvec._core.base.errors import Failure, InvalidIndexError
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import plain
from nuvec._core.control.loop import build_loop, loop_of, trip_count
from nuvec._core.graph.node import Node, apply, outputs
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import quantization, sorting
from nuvec._core.primitives.complex_parts import as_pairs, from_pairs
from nuvec._core.primitives.cumulative import accumulate, backwards
from nuvec._core.primitives.indexing import gather, positions_along, scatter, within
from nuvec._core.primitives.matmul import matmul
from nuvec._core.primitives.reductions import reduce, unreduced
from nuvec._core.primitives.sources import full, iota, zeros
from nuvec._core.primitives.views import broadcast, concat, move_axis, reshape, slice_axis, swap_last
from nuvec._kernels.sparse import DATA, LEFT

NATIVE = Primitive("onnx")  # params: the op's type, its further inputs as vectors of sizes, and its attributes


def native(op_type: str, inputs: Nodes, shape: Sequence[int], *vectors: Shape, **attributes: Any) -> Node:
    """One of ONNX's own ops. Sizes among its attributes cannot stay free."""
    params = op_type, vectors, plain(tuple(attributes.items()))
    return apply(NATIVE, tuple(inputs), params, inputs[0].type.with_shape(shape))


def repeat(count: int, step: Callable[..., Nodes], *carry: Node) -> list[Node]:
    """A loop of `step(number, *carry)`."""
    device = carry[0].device
    like, numbers = loop_of(count), [iota(count, device)]
    return outputs(build_loop(like, trip_count(count, device), [], carry, numbers, lambda _, xs, n: step(*n, *xs)))


def running(inputs: Nodes, kind: str, axis: int) -> Nodes:
    """A scan, in steps that each double the length of what is combined."""
    x, rank = inputs[-1], inputs[-1].ndim
    combine = {"sum": ew.add, "prod": ew.multiply, "max": ew.maximum, "min": ew.minimum, "affine": ew.multiply}[kind]
    if x.dtype is bool_:
        combine = ew.maximum if kind in ("sum", "max") else ew.minimum
    if x.dtype.kind in "fc" and kind in ("prod", "affine"):  # a part of a product could overflow, where none does here
        return [_in_order(inputs, axis)]
    places = iota(x.shape[axis], x.device)

    def step(number: Node, y: Node) -> Nodes:
        earlier = ew.subtract(places, broadcast(ew.shift_left(1, number), places.shape))
        is_first = broadcast(reshape(ew.less(earlier, 0), (*places.shape, *[1] * (rank - 1))), y.shape)
        return [ew.select(is_first, y, combine(gather(y, [ew.maximum(earlier, 0)], [0]), y))]

    return [move_axis(repeat(x.shape[axis].bit_length(), step, move_axis(x, axis, 0))[0], 0, axis)]


def _in_order(inputs: Nodes, axis: int) -> Node:
    rows = [move_axis(x, axis, 0) for x in inputs]
    length, first = rows[0].shape[0], slice_axis(rows[-1], 0, 0, 1)

    def step(_: Nodes, carry: Nodes, row: Nodes) -> Nodes:
        product = ew.multiply(carry[0], row[0])
        return [ew.add(product, row[1]) if row[1:] else product] * 2

    rest, count = [slice_axis(x, 0, 1, length) for x in rows], trip_count(length - 1, first.device)
    loop = build_loop(loop_of(length - 1), count, [], [reshape(first, first.shape[1:])], rest, step)
    return move_axis(concat([first, outputs(loop)[1]], 0), 0, axis)


def integer_product(inputs: Nodes, kind: str, axis: int) -> Nodes:
    """ONNX Runtime's `ReduceProd` does not wrap."""
    products = accumulate(kind, axis, *inputs)
    return [gather(products, [trip_count(products.shape[axis] - 1, products.device)], [axis])]


def bisect(inputs: Nodes, after_equals: bool) -> Nodes:
    ordered, values = inputs
    length = ordered.shape[1]

    def is_before(a: Node, b: Node) -> Node:
        return ew.bitwise_or(ew.less(a, b), ew.bitwise_and(ew.equal(a, a), ew.not_equal(b, b)))

    def step(_: Node, low: Node, high: Node) -> Nodes:
        middle = ew.shift_right(ew.add(low, high), 1)
        found = sorting.pick(ordered, ew.minimum(middle, length - 1))
        passes = ew.invert(is_before(values, found)) if after_equals else is_before(found, values)
        return ew.select(passes, ew.minimum(ew.add(middle, 1), high), low), ew.select(passes, high, middle)

    places = values.type.with_dtype(int64)
    return repeat(length.bit_length(), step, zeros(places), full(places, length))[:1]


def quantized_matmul(inputs: Nodes, group_size: int, bits: int) -> Nodes:
    x, *parts, picks = inputs
    words, scales, biases = (gather(part, [picks], [0]) for part in parts)
    return [matmul(ew.widen(x), swap_last(quantization.dequantized(words, scales, biases, group_size, bits, float32)))]


def sparse_product(inputs: Nodes, result: int, columns: int) -> Nodes:
    indices, indptr, a, b = inputs
    (batch, _, width), entries, rows = b.shape, indices.shape[1], indptr.shape[1] - 1
    indices, indptr = (broadcast(ew.cast(x, int64), (batch, x.shape[1])) for x in (indices, indptr))
    out_of_range = Failure(InvalidIndexError, "csr_array", "a column's index is out of range")
    examples, numbers = (positions_along(axis, indices.shape, b.device) for axis in (0, 1))
    in_row = ew.subtract(sorting.bisect(_checked_indptr(indptr, entries), numbers, True), 1)
    by_column, by_row = [examples, within(indices, columns, indices, out_of_range)], [examples, in_row]
    if result == DATA:
        return [reduce("sum", ew.multiply(gather(a, by_column, (0, 1)), gather(b, by_row, (0, 1))), [2])]
    read, written, length = (by_column, by_row, rows) if result == LEFT else (by_row, by_column, columns)
    terms = ew.multiply(unreduced(a, picked := gather(b, read, (0, 1)), 2), picked)
    return [scatter("sum", zeros(b.type.with_shape((batch, length, width))), terms, written, (0, 1))]


def _checked_indptr(indptr: Node, entries: int) -> Node:
    ends = indptr.type.with_shape((indptr.shape[0], 1))
    rest = slice_axis(indptr, 1, 0, indptr.shape[1] - 1)
    rises = ew.less_equal(concat([zeros(ends), rest], 1), indptr)
    places = positions_along(1, indptr.shape, indptr.device)
    starts_right = ew.bitwise_or(ew.not_equal(places, 0), ew.equal(indptr, 0))
    ends_right = ew.bitwise_or(ew.not_equal(places, rest.shape[1]), ew.equal(indptr, entries))
    failure = Failure(InvalidIndexError, "csr_array", "indptr must rise from 0 to the number of entries")
    return ew.check(indptr, ew.bitwise_and(rises, ew.bitwise_and(starts_right, ends_right)), indptr, failure)


def fft(inputs: Nodes, kind: str, axes: tuple[int, ...], length: int, norm: str) -> Nodes:
    """ONNX's `DFT` on the last axis: in float64 and forwards only, since ONNX Runtime's others lose digits."""
    x, is_inverse = inputs[0], kind.startswith("i")
    x = ew.make_complex(ew.cast(ew.real(x), float64), ew.cast(ew.imag(x), float64))
    steps = list(enumerate(reversed(axes)))
    for number, axis in steps[::-1] if kind == "irfft" else steps:
        lines = move_axis(x, x.ndim + axis, x.ndim - 1)
        outer, half = lines.shape[:-1], length // 2 + 1
        if kind == "irfft" and not number:
            mirrored = backwards(slice_axis(lines, len(outer), 1, length - half + 1), len(outer))
            lines = concat([lines, ew.conj(mirrored)], len(outer))
        points = lines.shape[-1]
        pairs = reshape(as_pairs(ew.conj(lines) if is_inverse else lines), (math.prod(outer), points, 2))
        pairs = native("DFT", [pairs], pairs.shape)
        if norm == "ortho" or (norm == "backward") == is_inverse:
            pairs = ew.divide(pairs, points**0.5 if norm == "ortho" else points)
        lines = from_pairs(reshape(pairs, (*outer, points, 2)))
        lines = ew.conj(lines) if is_inverse else lines
        lines = slice_axis(lines, len(outer), 0, half) if kind == "rfft" and not number else lines
        x = move_axis(lines, x.ndim - 1, x.ndim + axis)
    return [ew.real(x) if kind == "irfft" else x]


def complex_matmul(inputs: Nodes, fast: bool) -> Nodes:
    parts = [part(z) for z in inputs for part in (ew.real, ew.imag)]
    return [ew.make_complex(*ew.complex_product(matmul, *parts))]


def scattered_product(inputs: Nodes, kind: str, axes: Sequence[int]) -> Nodes:
    """Of complex numbers, one index after another."""
    x, values, *indices = inputs
    assert is_complex(x.dtype)
    count, rank = indices[0].type.size, indices[0].ndim
    rows = [reshape(y, (count, *y.shape[rank:])) for y in (values, *indices)]

    def step(number: Node, y: Node) -> Nodes:
        factor, *place = (gather(row, [number], [0]) for row in rows)
        return [scatter("set", y, ew.multiply(gather(y, place, axes), factor), place, axes)]

    return repeat(count, step, x)
