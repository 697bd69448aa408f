"""A transform in terms of the stages of `nuvec._kernels.fft`. Complex numbers are pairs, along a last axis."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod, sqrt

from nuvec._core.base.devices import preferences
from nuvec._core.base.dtypes import int32
from nuvec._core.base.layout import ceil_div, next_power_of_two
from nuvec._core.graph.node import Node, apply
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.complex_parts import as_pairs, from_pairs
from nuvec._core.primitives.cumulative import backwards
from nuvec._core.primitives.indexing import positions_along
from nuvec._core.primitives.sources import full, table, zeros
from nuvec._core.primitives.views import broadcast, concat, move_axis, reshape, slice_axis, swap_last
from nuvec._kernels.fft import DONE_AXIS, MAX_RADIX, PASS_WORDS, TWIDDLE_BYTES, Stage
from nuvec.fft import tables

_FEW_LINES = 4  # fewer leave most of a vector idle
_WORTH_TRANSPOSING = 64  # from this length on, so few interleaved lines are quicker apart
_WORTH_SPLITTING = (64, _FEW_LINES), (512, 16)  # from this length on, so few lines leave lanes or threads idle

_STAGE = Primitive("fft", kernels="fft", has_dense_inputs=True, costly=True)


def expand(inputs: Nodes, kind: str, axes: tuple[int, ...], length: int, norm: str) -> Nodes:
    """One axis at a time. The real one is nearest to the real array."""
    (x,), is_inverse = inputs, kind.startswith("i")
    steps = list(enumerate(reversed(axes)))
    for number, axis in steps[::-1] if kind == "irfft" else steps:
        axis, points = x.ndim + axis, x.shape[axis] if number else length
        scale = 1 / sqrt(points) if norm == "ortho" else 1 / points if (norm == "backward") == is_inverse else 1
        lines = reshape(x, (prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :])))
        if number or "r" not in kind:
            lines = from_pairs(_complex(as_pairs(lines), is_inverse, scale))
        else:
            lines = _to_real(lines, points, scale) if is_inverse else _from_real(lines, scale)
        x = reshape(lines, (*x.shape[:axis], lines.shape[1], *x.shape[axis + 1 :]))
    return [x]


def by_multiplicity(half: Node, axis: int, length: int, factor: float) -> Node:
    """Scales those terms of half a spectrum that stand for two, because their mirror image is left out."""
    places = positions_along(half.ndim + axis, half.shape, half.device)
    is_paired = ew.bitwise_and(ew.less(0, places), ew.less(places, (length + 1) // 2))
    weights = ew.select(is_paired, full(ew.real(half).type, factor), 1)
    return ew.make_complex(ew.multiply(ew.real(half), weights), ew.multiply(ew.imag(half), weights))


def _from_real(x: Node, scale: float) -> Node:
    outer, length, inner = x.shape
    if length % 2:
        spectrum = from_pairs(_complex(as_pairs(ew.make_complex(x)), False, scale))
        return _with_real_mean(slice_axis(spectrum, 1, 0, length // 2 + 1))
    return from_pairs(_complex(swap_last(reshape(x, (outer, length // 2, 2, inner))), False, scale, is_real=True))


def _to_real(x: Node, length: int, scale: float) -> Node:
    outer, _, inner = x.shape
    if length % 2 == 0:
        return reshape(swap_last(_complex(as_pairs(x), True, scale, is_real=True)), (outer, length, inner))
    half = by_multiplicity(_with_real_mean(x), -2, length, 2)
    return ew.real(from_pairs(_complex(_padded(as_pairs(half), length), True, scale)))


def _with_real_mean(spectrum: Node) -> Node:
    is_mean = ew.equal(positions_along(1, spectrum.shape, spectrum.device), 0)
    return ew.make_complex(ew.real(spectrum), ew.select(is_mean, 0, ew.imag(spectrum)))


def _padded(x: Node, length: int) -> Node:
    return concat([x, zeros(x.type.with_shape((x.shape[0], length - x.shape[1], *x.shape[2:])))], 1)


def _radices(length: int) -> list[int] | None:
    """None if a prime factor is too large for a pass."""
    found = []
    for radix in (4, 2, *range(3, MAX_RADIX, 2)):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def _groups(radices: list[int], stages: int, most: int) -> Iterator[tuple[int, ...]]:
    """About so many stages of like sizes, or more if one would have over `most` points."""
    while radices:
        while most**stages < prod(radices):
            stages += 1
        goal = min(most, 2 * prod(radices) ** (1 / stages))
        count = max(1, sum(prod(radices[: n + 1]) <= goal for n in range(len(radices))))
        yield tuple(radices[:count])
        radices, stages = radices[count:], max(1, stages - 1)


def _complex(x: Node, is_inverse: bool, scale: float, *, is_real: bool = False) -> Node:
    """Along the second axis of (outer, points, inner, 2). With `is_real` the signal is a packed real one."""
    outer, length, inner, _ = x.shape
    if 1 < inner < _FEW_LINES and length >= _WORTH_TRANSPOSING:
        lines = reshape(move_axis(x, 2, 1), (outer * inner, length, 1, 2))
        result = _complex(lines, is_inverse, scale, is_real=is_real)
        return move_axis(reshape(result, (outer, inner, result.shape[1], 2)), 1, 2)
    length -= is_real and is_inverse
    radices, stages = _radices(length), 1 + any(length >= n and outer * inner < lines for n, lines in _WORTH_SPLITTING)
    groups = list(_groups(radices or [], stages, preferences(x.device).fft_points))
    if len(groups) == 1:
        return _stage(x, 1, groups[0], is_inverse, is_real, scale)
    if is_real and is_inverse:
        return _complex(_stage(x, 1, (), True, True, 1), True, scale)
    if is_real:
        return _stage(_complex(x, False, 1), 1, (), False, True, scale)
    if radices is None:
        return _bluestein(x, is_inverse, scale)
    for number, group in enumerate(groups, 1):
        done = prod(map(prod, groups[: number - 1]))
        x = _stage(x, done, group, is_inverse, False, scale if number == len(groups) else 1)
    return x if groups else ew.multiply(x, scale)


def _stage(x: Node, done: int, radices: tuple[int, ...], is_inverse: bool, is_real: bool, scale: float) -> Node:
    outer, loaded, inner, _ = x.shape
    length = loaded - (is_real and is_inverse)
    points, tangled = prod(radices) if radices else length, length * is_real
    extents = outer, length // (done * points), done, inner
    lane_axis = max(range(4), key=lambda axis: (min(extents[axis], _FEW_LINES), axis))
    pairs = tables.square_places(radices, tangled)[-1]
    constants = [table(x.type, (pairs, 2), tables.coefficients, scale, radices, tangled, is_inverse and is_real)]
    if radices:
        words = points + 1 + PASS_WORDS * len(tables.passes(radices, tangled, done))
        lanes = TWIDDLE_BYTES // x.dtype.itemsize if lane_axis == DONE_AXIS else 1
        constants += [
            table(x.type.with_dtype(int32), (words,), tables.plan, radices, tangled, done),
            table(x.type, (ceil_div(done, lanes), points * 2 * lanes), tables.twiddles, radices, done, lanes, x.dtype),
        ]
    source = reshape(x, (outer, points + loaded - length, *extents[1:], 2))
    extra = is_real and not is_inverse
    result = x.type.with_shape((*extents[:2], points + extra, done, inner, 2))
    stage = Stage(radices, is_inverse, is_real, lane_axis if radices else 3)
    return reshape(apply(_STAGE, (source, *constants), (stage,), result), (outer, length + extra, inner, 2))


def _bluestein(x: Node, is_inverse: bool, scale: float) -> Node:
    """As a convolution with a chirp, by transforms of a length that has only small factors."""
    length = x.shape[1]
    size = min(odd * next_power_of_two(ceil_div(2 * length - 1, odd)) for odd in (1, 3, 5, 9, 15, 25))
    chirp = table(x.type, (1, length, 1, 2), tables.chirp, length, is_inverse)

    def times(a: Node, b: Node) -> Node:
        return as_pairs(ew.multiply(from_pairs(a), broadcast(from_pairs(b), a.shape[:-1])))

    mirrored = concat([_padded(chirp, size - length + 1), backwards(slice_axis(chirp, 1, 1, length), 1)], 1)
    spectrum = _complex(as_pairs(ew.conj(from_pairs(mirrored))), False, 1 / size)
    convolved = _complex(times(_complex(_padded(times(x, chirp), size), False, 1), spectrum), True, scale)
    return times(slice_axis(convolved, 1, 0, length), chirp)
