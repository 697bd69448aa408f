"""One stage of a Fourier transform: some passes of Cooley and Tukey's decimation in time.

A task copies a few lines into local memory, each to one lane, and runs the passes there in place. A pass does the same
arithmetic in whichever stage it is, so how a transform is cut into stages changes no bit. Lengths, strides and the
list of passes arrive at run time. An inverse transform is a forward one with the real and imaginary parts swapped.

A real signal counts as a complex one of half its length, whose spectrum is then *untangled*, or first tangled.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.dtypes import int32
from nuvec._core.scalar.code import fma
from nuvec._kernels.builder import Builder, Index, Pointer, Value
from nuvec._kernels.tasks import Array, Job, Span, Subscript, Task

MAX_RADIX = 100  # a stage with no vector unit has no more points than that
TWIDDLE_BYTES = 64  # of neighbouring terms' twiddles that lie together, where each lane has its own
DONE_AXIS, PASS_WORDS = 2, 5
UNTWIDDLED = 0  # in a plan, for a first pass of radix 4, whose twiddles are all 1


class Stage(NamedTuple):
    """From (outer, points, rest, done, inner, 2) to (outer, rest, points, done, inner, 2).

    `done` is the length that earlier stages have reached. For the further inputs, see `nuvec.fft.tables`.
    """

    radices: tuple[int, ...]  # with none, it only tangles or untangles
    is_inverse: bool
    is_real: bool
    lane_axis: int  # among outer, rest, done and inner


def jobs(step: CustomCall, vector_bytes: int) -> Iterator[Job]:
    (stage,), (x, *tables), (out,) = step.params, step.inputs, step.outputs
    order = sorted(range(4), key=lambda axis: (axis == stage.lane_axis, axis != DONE_AXIS))
    x = View(x.buffer, x.layout.pick([*((0, 2, 3, 4)[axis] for axis in order), 1, 5]))
    out = View(out.buffer, out.layout.pick([*((0, 1, 3, 4)[axis] for axis in order), 2, 5]))
    (*grid, loaded, _), stored = x.layout.shape, out.layout.shape[-2]
    points, lanes = min(loaded, stored), vector_bytes // x.buffer.dtype.itemsize
    if stage.is_real and not stage.radices:
        grid = [prod(grid[:-1]), grid[-1], points // 2 + 1]
        arrays = [View(buffer, layout.pick([order.index(0), 3, 4, 5])) for buffer, layout in (x, out)]
        yield Job(_tangle_alone, (stage.is_inverse,), [*arrays, tables[0]], [points], tuple(grid), 0, 3 * prod(grid))
        return
    # A kernel has the code for whole families of radices, so that few are compiled. 0 stands for any.
    radices = (2, 4) + (3, 5) * any(r in (3, 5) for r in stage.radices) + (0,) * any(r > 5 for r in stage.radices)
    sizes = [grid[-1], points, loaded, stored, (tables[1].layout.size - points) // PASS_WORDS, stage.is_inverse]
    nanoseconds = prod(grid[:-1]) * max(grid[-1], lanes) * points * (4 + sum(stage.radices) / 2) / max(lanes, 1) / 2
    params = radices, stage.lane_axis == DONE_AXIS
    job = Job(_stage, params, [x, out, *tables], list(map(int, sizes)), tuple(grid), lanes, nanoseconds)
    yield job._replace(scratch_bytes=2 * (points + 1) * vector_bytes)


@attrs.frozen
class _Complex:
    re: Value
    im: Value

    def __add__(self, other: _Complex) -> _Complex:
        return _Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: _Complex) -> _Complex:
        return _Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: _Complex) -> _Complex:
        return _Complex(fma(-self.im, other.im, self.re * other.re), fma(self.re, other.im, self.im * other.re))

    def plus_and_minus_i(self, other: _Complex) -> tuple[_Complex, _Complex]:
        return _Complex(self.re - other.im, self.im + other.re), _Complex(self.re + other.im, self.im - other.re)


@attrs.frozen
class _Points:
    """Complex numbers, each a vector of real parts and, `width` elements on, one of imaginary parts."""

    pointer: Pointer
    lanes: int
    width: int
    swapped: Value | int = 0

    def moved(self, count: Index) -> _Points:
        offset = self.pointer.address.code.index(2 * self.width) * count
        return attrs.evolve(self, pointer=self.pointer.moved(offset))

    def __getitem__(self, index: Index) -> _Complex:
        pointer = self.moved(index).pointer
        return _Complex(*(pointer.load((self.swapped ^ part) * self.width, run=self.lanes) for part in (0, 1)))

    def __setitem__(self, index: Index, value: _Complex) -> None:
        for part, x in enumerate((value.re, value.im)):
            self.moved(index).pointer.store((self.swapped ^ part) * self.width, x, run=self.lanes)


_Get: TypeAlias = Callable[[Index], _Complex]
_Put: TypeAlias = Callable[[Index, _Complex], None]


def _stage(task: Task, radices: Sequence[int], has_own_twiddles: bool) -> None:
    builder, lanes, (x, out, coefficients, plan, twiddles) = task.builder, task.span.lanes, task.arrays
    lines, points, loaded, stored, passes, is_inverse = task.sizes
    memory = builder.memory("scratch" if lanes else "local", x.pointer.dtype, 2 * (MAX_RADIX + 1))
    work = _Points(memory, lanes, max(lanes, 1))
    outside, factors = attrs.evolve(work, swapped=is_inverse), _Points(coefficients.pointer, 0, 1)

    def planned(index: Value) -> Value:
        return plan.pointer.load(index).cast(index.dtype)

    def place(point: Index) -> Value:
        return planned(points.like(point))

    def put_in_place(point: Index, value: _Complex) -> None:
        outside[place(point)] = value

    count = (lines - task.span.start).min(max(lanes, 1))
    _Lines(task, x, count, loaded).load(outside, place)
    if not has_own_twiddles:
        with builder.when(loaded > points), builder.loop(0, (points >> 1) + 1) as k:
            _tangle(lambda j: outside[place(j)], put_in_place, factors, k, points, True)
    width = TWIDDLE_BYTES // x.pointer.dtype.itemsize
    block, lane = task.span.start.divmod(width) if has_own_twiddles else (task.outer[0], builder.index(0))
    first_twiddle = twiddles.pointer.moved(block * twiddles.strides[0] + lane)
    own = _Points(first_twiddle, lanes, width) if has_own_twiddles else _Points(first_twiddle, 0, 1)
    with builder.loop(0, passes) as number:
        entry = points + 1 + number * PASS_WORDS
        radix, span, roots, start, stop = (planned(entry + word) for word in range(PASS_WORDS))
        with builder.when(radix.eq(UNTWIDDLED)), builder.loop(start, stop, 4) as first:
            for j, value in enumerate(_even_butterfly([work.moved(first)[j] for j in range(4)])):
                work.moved(first)[j] = value
        for known in radices:
            size, applies = known or radix, radix.eq(known) if known else radix > 5
            with builder.when(applies), builder.loop(start, stop, span * size) as first, builder.loop(0, span) as k:
                turns = own.moved(span + k * (size - 1) - 2)
                _butterfly(builder, work.moved(first + k), size, span, turns, factors.moved(roots))
    if not has_own_twiddles:
        with builder.when(stored > points), builder.loop(0, (points >> 1) + 1) as k:
            _tangle(work.__getitem__, work.__setitem__, factors, k, points, False)
    _Lines(task, out, count, stored).store(outside, coefficients.pointer.load())


def _butterfly(builder: Builder, work: _Points, radix: Index, span: Value, twiddles: _Points, roots: _Points) -> None:
    """Merges one term each of `radix` neighbouring transforms of length `span`."""

    def get(j: Index) -> _Complex:
        return work[span * j] * twiddles[j]

    def put(j: Index, value: _Complex) -> None:
        work[span * j] = value

    if isinstance(radix, int) and radix % 2 == 0:
        for j, value in enumerate(_even_butterfly([work[0], *map(get, range(1, radix))])):
            put(j, value)
    else:
        _odd_butterfly(builder, work[0], get, put, radix, roots)


def _even_butterfly(x: Sequence[_Complex]) -> Sequence[_Complex]:
    if len(x) == 2:
        return x[0] + x[1], x[0] - x[1]
    even, odd = x[0] + x[2], x[1] + x[3]
    last, second = (x[0] - x[2]).plus_and_minus_i(x[1] - x[3])
    return even + odd, second, even - odd, last


def _odd_butterfly(builder: Builder, first: _Complex, get: _Get, put: _Put, radix: Index, roots: _Points) -> None:
    """Sums of mirrored points meet cosines, and their differences sines. A known radix is unrolled."""
    half, zero = radix >> 1, first.re.like(0).spread(first.re.lanes)
    count, width = radix if isinstance(radix, int) else MAX_RADIX, max(zero.lanes, 1)
    terms = _Points(builder.memory("local", zero.dtype, 2 * count * width), zero.lanes, width)

    def first_half() -> Iterator[Index]:
        if isinstance(half, int):
            yield from range(1, half + 1)
        else:
            with builder.loop(1, half + 1) as j:
                yield j

    terms[0] = first
    for j in first_half():
        a, b = get(j), get(radix - j)
        terms[j], terms[radix - j], terms[0] = a + b, a - b, terms[0] + (a + b)
    put(0, terms[0])
    for k in first_half():
        sums = list(map(builder.variable, (first.re, first.im, zero, zero)))
        for j in first_half():
            root, even, odd = roots[(k - 1) * half + j - 1], terms[j], terms[radix - j]
            for total, term in zip(sums, (even.re, even.im, odd.re, odd.im), strict=True):
                total.set(fma(root.re if total in sums[:2] else root.im, term, total.get()))
        cosines, sines = (_Complex(re.get(), im.get()) for re, im in (sums[:2], sums[2:]))
        for j, value in zip((k, radix - k), cosines.plus_and_minus_i(sines), strict=True):
            put(j, value)


def _tangle(get: _Get, put: _Put, factors: _Points, k: Value, points: Value, is_inverse: bool) -> None:
    """Between terms `k` and `points - k` of a real signal's spectrum, and those of the packed signal's.

    The inverse gives twice those, as its transform has half the length.
    """
    mirror, is_end = points - k, k.eq(0)
    wrapped = is_end.select(0, mirror)
    a, b = get(k), get(mirror if is_inverse else wrapped)
    a, b = (_Complex(z.re, is_end.select(0, z.im)) if is_inverse else _Complex(z.re * 0.5, z.im * 0.5) for z in (a, b))
    total, factor = _Complex(a.re + b.re, a.im - b.im), factors[k + 1]
    turned = _Complex(a.re - b.re, a.im + b.im) * factor
    put(wrapped if is_inverse else mirror, _Complex(total.re - turned.re, turned.im - total.im))
    put(k, total + turned)


def _tangle_alone(task: Task, is_inverse: bool) -> None:
    (x, out, coefficients), line, (points,) = task.arrays, tuple(task.outer), task.sizes
    scale = coefficients.pointer.load()

    def put(j: Index, z: _Complex) -> None:
        out[*line, j, 0], out[*line, j, 1] = z.re * scale, z.im * scale

    factors = _Points(coefficients.pointer, 0, 1)
    _tangle(lambda j: _Complex(x[*line, j, 0], x[*line, j, 1]), put, factors, task.span.start, points, is_inverse)


class _Lines:
    """Moves a task's `count` lines between an array of pairs and local memory.

    Where each line is contiguous, or the lines are neighbours, whole vectors move, so that no cache line is needed
    twice: lines that are a power of two apart evict each other.
    """

    def __init__(self, task: Task, array: Array, count: Value, points: Value) -> None:
        self._task, self._array, self._count, self._points = task, array, count, points
        self._lanes, self._run = task.span.lanes, 16 // array.pointer.dtype.itemsize

    def _at(self, lane: Index, point: Value) -> Subscript:
        return *self._task.outer, self._task.span.start + lane, point

    def _tiles(self) -> Iterator[tuple[Value, list[Subscript]]]:
        """In a loop for each layout: a tile's first point, and the places of its vectors."""
        if not self._lanes:
            return
        builder, (*_, line_stride, stride, _), half = self._task.builder, self._array.strides, self._lanes // 2
        vector = Span(builder.index(0), self._lanes)
        are_neighbours, is_full = line_stride.eq(2), self._count.eq(self._lanes)
        with builder.when(are_neighbours & is_full), builder.loop(0, self._points) as point:
            yield point, [(*self._at(lane, point), vector) for lane in (0, half)]
        with builder.when(are_neighbours & ~is_full), builder.loop(0, self._points) as point:  # masks may be slow
            numbers = (2 * self._count).cast(int32)
            masks = [numbers.like(first).steps(1, self._lanes) < numbers for first in (0, self._lanes)]
            yield point, [(*self._at(n * half, point), vector._replace(mask=mask)) for n, mask in enumerate(masks)]
        are_contiguous = stride.eq(2) & (self._points >= half)
        with builder.when(are_contiguous), builder.loop(0, self._points, half) as start:
            point = start.min(self._points - half)  # the last tile overlaps, and spare lanes go to the last line
            yield point, [(*self._at((self._count - 1).min(lane), point), vector) for lane in range(self._lanes)]
        self._count = (are_neighbours | are_contiguous).select(0, self._count)

    def _others(self, work: _Points) -> Iterator[tuple[Value, _Points, Subscript]]:
        """In a loop over what is in no tile: a point, its lane of local memory, and its place."""
        with self._task.builder.loop(0, self._count) as lane, self._task.builder.loop(0, self._points) as point:
            yield point, attrs.evolve(work, pointer=work.pointer.moved(lane), lanes=0), self._at(lane, point)

    def load(self, work: _Points, place: Callable[[Value], Value]) -> None:
        for point, places in self._tiles():
            parts = _transposed([self._array[at] for at in places], self._lanes)
            for n in range(len(parts) // 2):
                work[place(point + n)] = _Complex(*parts[2 * n : 2 * n + 2])
        builder = self._task.builder
        with builder.when((self._count > 0) & (self._count < self._lanes)), builder.loop(0, self._points) as point:
            work[point] = _Complex(*[builder.literal(0, work.pointer.dtype)] * 2)  # subnormals would slow spare lanes
        for point, line, pair in self._others(work):
            line[place(point)] = _Complex(self._array[*pair, 0], self._array[*pair, 1])

    def store(self, work: _Points, scale: Value) -> None:
        for point, places in self._tiles():
            values = [work[point + n] for n in range(len(places) // 2)]
            parts = [part * scale for z in values for part in (z.re, z.im)]
            for at, vector in zip(places[::-1], _transposed(parts, len(parts))[::-1], strict=True):
                self._array[at] = vector  # backwards, so that the last line overwrites the spare lanes
        for point, line, pair in self._others(work):
            z = line[point]
            self._array[*pair, 0], self._array[*pair, 1] = z.re * scale, z.im * scale


def _transposed(vectors: list[Value], rows: int) -> list[Value]:
    """Of a matrix that fills the vectors row by row."""
    lanes, count = vectors[0].lanes, len(vectors)
    if count < lanes:
        picks = np.arange(2 * lanes).reshape(rows, -1).T.reshape(2, lanes).tolist()
        return [vectors[0].shuffle(each, vectors[1]) for each in picks]
    vectors = list(vectors)
    for bit in (1 << n for n in range(lanes.bit_length() - 1)):
        low = [lane ^ bit | lanes if lane & bit else lane for lane in range(lanes)]
        for n in (n for n in range(lanes) if not n & bit):
            a, b = vectors[n], vectors[n + bit]
            vectors[n], vectors[n + bit] = a.shuffle(low, b), a.shuffle([pick + bit for pick in low], b)
    return vectors
