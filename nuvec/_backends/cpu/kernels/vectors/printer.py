"""What the printers of all vector kernels share: tasks, sweeps along a row, and instructions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

from nuvec._backends.cpu.ir import Value, Variable
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, has_free_masks, load_strided
from nuvec._backends.cpu.kernels.operands import Place, read_arguments
from nuvec._backends.cpu.kernels.vectors.passes import Level, row_offset_code, split_passes
from nuvec._backends.cpu.kernels.vectors.short_axes import Strand, load_strands, store_strands
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._backends.cpu.target import target
from nuvec._compiler.language import Kernel, Stride
from nuvec._core.base.dtypes import bool_
from nuvec._core.scalar.arithmetic import combine_code, neutral
from nuvec._core.scalar.code import Instr
from nuvec._core.scalar.orders import LANES

ROWS_AHEAD = 8  # of the row whose gathered operands are prefetched
_GATHERED_BYTES = 512  # by then the hardware has seen where a row lies
_DIRECT = (("load", 0), ("store", 1))  # ops with their counts of arguments when they have no offset


class VectorSchedule(NamedTuple):
    """What a kernel's machine code assumes about its extents and strides."""

    lanes: int  # 0 for scalar code
    has_body: bool = True  # a loop over full vectors
    has_tail: bool = False  # a loop over masked ones
    overlaps: bool = False  # instead, the last vector overlaps the one before it
    length: int = 0  # of every row, if the code is made for just that; the tail then moves memory without a mask
    is_cut: bool = False  # rows are cut into tasks, whose length is the last argument
    is_short: bool = False  # a row to reduce fits one vector
    sum_lanes: int = LANES  # of the 64 in the order of a sum, those that a row can reach
    block_rows: int = 0  # so many rows are reduced together
    prefetches: bool = False  # the operands do not fit the core's own caches
    is_narrow: bool = False  # the running results of all lanes of a column reduction fit the first cache
    depth: int = 1  # so many rows of such a lane are added at once
    strands: tuple[Strand | None, ...] = ()  # by operand
    transposed: tuple[int, ...] = ()  # operands whose elements lie close along the last axis but one
    distant: tuple[int, ...] = ()  # loads of rows that an index picks from a large array
    alike: tuple[int, ...] = ()  # operands with the same strides, which one set of registers can hold


def _as_bits(mask: Value) -> Value:
    bits = mask.fn.assign(f"bitcast {mask} to i{mask.lanes}", f"i{mask.lanes}")
    return bits if mask.lanes == 64 else bits.convert("zext", "i64")


def _resized(value: Value, lanes: int) -> Value:
    """The first lanes of a vector, or all of them and then zeros. A scalar stands for all lanes."""
    if not lanes or value.lanes in (0, lanes):
        return value if lanes else value.lane(0)
    return value.shuffle([min(lane, value.lanes) for lane in range(lanes)], value.like(0))


class Printer:
    def __init__(self, kernel: Kernel, schedule: VectorSchedule) -> None:
        self.kernel, self.schedule, self.lanes = kernel, schedule, schedule.lanes
        self.builder = KernelBuilder()
        self.fn = self.builder.fn
        self.extents, self.places = read_arguments(self.builder, kernel)
        for earlier, place in pairwise(self.places[number] for number in schedule.alike):
            place.outer, place.step = earlier.outer, earlier.step
        if schedule.length:
            self.extents[-1] = self.fn.const(schedule.length)
        self.piece = self.builder.next_integer() if schedule.is_cut else self.extents[-1]
        self.levels, self.passes, self.remembered = split_passes(kernel)
        self.values: dict[int, Value] = {}
        self.emit([i for i, level in enumerate(self.levels) if level is Level.KERNEL])

    @contextmanager
    def tasks(self, outer: Sequence[Value]) -> Iterator[tuple[list[Value], Value, Value]]:
        """Loop over the tasks, giving each one's outer indices and its range of the last axis."""
        length, piece, begin, end = self.extents[-1], self.piece, self.builder.begin, self.builder.end
        if not self.schedule.is_cut:
            with self.points(outer, begin, end) as indices:
                yield indices, self.fn.const(0), length
        elif self.kernel.mode == "map" and not outer:
            yield [], begin * piece, length.min(end * piece)
        else:
            with self.points([*outer, (length + (piece - 1)) // piece], begin, end) as indices:
                first = indices[-1] * piece
                yield indices[:-1], first, length.min(first + piece)

    @contextmanager
    def points(self, extents: Sequence[Value], begin: Value, end: Value) -> Iterator[list[Value]]:
        """Loop over a range of a grid. Its last axis has a loop of its own, which the others' addresses stay out of."""
        fn = self.fn
        if len(extents) < 2:
            with fn.loop(begin, end) as index:
                yield [index][: len(extents)]
            return
        counters, rest, left = list[Variable](), begin, fn.variable(end - begin)
        for extent in reversed(extents[1:]):
            counters.insert(0, fn.variable(rest % extent))
            rest = rest // extent
        counters.insert(0, fn.variable(rest))
        with fn.forever():
            fn.leave_if(left.get() <= 0)
            *indices, first = (counter.get() for counter in counters)
            with fn.loop(first, extents[-1].min(first + left.get())) as index:
                yield [*indices, index]
            left.set(left.get() - (extents[-1] - first))
            counters[-1].set(0)
            carry = fn.const(1)
            for position in reversed(range(len(indices))):
                moved = indices[position] + carry
                wraps = moved.eq(extents[position])
                counters[position].set(wraps.select(0, moved) if position else moved)
                carry = wraps.convert("zext", "i64")

    def go_to_row(self, indices: Sequence[Value]) -> None:
        for place in self.places:
            place.go_to_row(indices)

    def prefetch_gathered(self, row: Sequence[Value], start: Value, stop: Value) -> None:
        """Fetch what the indices of a later row pick. This leaves the places at that row."""
        self.go_to_row(row)
        for load in self.schedule.distant:
            _, dtype, (offset,), operand = self.kernel.code[load]
            self.emit(row_offset_code(self.kernel, load) or ())
            first = self.places[operand].at(start, 0, self.values[offset])
            with self.fn.loop(0, ((stop - start) * dtype.itemsize).min(_GATHERED_BYTES), CACHE_LINE) as line:
                (first + line).prefetch()

    def prefetch_ahead(self, column: Value, distance: Callable[[Place], Value | None]) -> None:
        """Fetch a vector of each streamed operand, that many elements on, unless that is None."""
        results = {i.attr for i in self.kernel.code if i.op == "store" and self.kernel.mode == "columns"}
        for place in (place for number, place in enumerate(self.places) if number not in results):
            dtype, inner, moves_outer = place.access
            is_streamed = inner is Stride.UNIT and (moves_outer or self.kernel.rank == 1)
            if dtype is not None and is_streamed and (elements := distance(place)) is not None:
                ahead = place.at(column + elements, 0)
                for line in range(0, max(self.lanes, 1) * dtype.itemsize, CACHE_LINE):
                    (ahead + line).prefetch()

    def sweep(self, start: Value, stop: Value, body: Callable[[Value, Value | None], None]) -> None:
        fn, lanes = self.fn, max(self.lanes, 1)
        if self.schedule.is_short:
            body(start, self._mask(stop) if self.schedule.has_tail else None)
            return
        if self.schedule.overlaps:
            with fn.loop(start, stop, lanes) as column:
                body(column.min(stop - lanes), None)
            return
        if self.schedule.has_body:
            full_stop = stop - ((stop - start) & (lanes - 1)) if self.schedule.has_tail else stop
            with fn.loop(start, full_stop, lanes) as column:
                body(column, None)
            start = full_stop
        if self.schedule.has_tail:
            with fn.loop(start, stop, lanes) as column:
                body(column, self._mask(stop - column))

    def _mask(self, remaining: Value) -> Value:
        if self.schedule.length:
            return self.fn.first_lanes(self.schedule.length % self.lanes, self.lanes)
        if not has_free_masks():
            return self.fn.first_lanes(remaining, self.lanes)
        bits = self.fn.const(-1).binary("lshr", self.fn.const(64) - remaining.min(self.lanes))
        word = bits if self.lanes == 64 else bits.convert("trunc", f"i{self.lanes}")
        return self.fn.assign(f"bitcast {word} to <{self.lanes} x i1>", "i1", self.lanes)

    def neutral(self, reduction: Instr) -> Value:
        element = scalar_ops.register_type(reduction.dtype)
        return self.fn.const(neutral(reduction.attr, reduction.dtype), element, self.lanes)

    def combine(self, reduction: Instr, a: Value, b: Value) -> Value:
        return scalar_ops.emit_function(self.fn, combine_code(reduction.attr, reduction.dtype), [a, b])

    def emit(self, indices: Sequence[int], column: Value | None = None, mask: Value | None = None) -> None:
        """Without a column, the instructions are the same for the whole row."""
        code, lanes = self.kernel.code, 0 if column is None else self.lanes
        column = self.fn.const(0) if column is None else column
        moved, guard = lanes, mask
        if mask is not None and self.schedule.length:
            tail = self.schedule.length % lanes
            moved, guard = (tail if tail > 1 else 0), None  # LLVM 22 aborts on some shuffles that give one lane
        bundles = defaultdict(list)
        for i in indices:
            if strand := self._strand(i):
                bundles[code[i].op, strand.first].append(i)
        for i in indices:
            instr = code[i]
            args = [self.values[arg] for arg in instr.args]
            if instr.op == "position":
                self.values[i] = self.places[instr.attr].at(column, lanes)
            elif moved and (strand := self._strand(i)):
                bundle = bundles[instr.op, strand.first]
                if i == bundle[0 if instr.op == "load" else -1]:
                    self._move_strands(bundle, column, moved, guard)
            elif instr.op == "load":
                place = self.places[instr.attr]
                offsets = [_resized(offset, moved) for offset in args]
                pointer = place.at(column, moved, *offsets)
                if pointer.lanes > has_free_masks() * target().vector_bytes // 4:
                    loaded = self._gather(place, column, offsets, moved, guard)
                elif pointer.lanes or place.access.inner is Stride.UNIT:
                    loaded = scalar_ops.load(pointer, instr.dtype, moved, guard)
                else:
                    loaded = scalar_ops.load(pointer, instr.dtype)
                self.values[i] = _resized(loaded, lanes) if moved else loaded.splat(lanes)
            elif instr.op == "store":
                value, *offset = (_resized(arg, moved) for arg in args)
                scalar_ops.store(self.places[instr.attr].at(column, moved, *offset), value.splat(moved), guard)
            elif instr.op == "check":
                self._check(*args, mask=mask)
            else:
                self.values[i] = scalar_ops.emit_op(self.fn, instr, args, scalar_ops.source_dtype(code, instr))

    def _gather(self, place: Place, column: Value, offsets: Sequence[Value], lanes: int, mask: Value | None) -> Value:
        """Lane by lane, which beats the gather instruction except on AVX-512. Masked lanes repeat the first."""
        dtype, steps = place.access.dtype, sum(offsets, self.fn.constants(range(lanes)) * place.step)
        assert dtype is not None
        steps = steps if mask is None else mask.select(steps, steps.lane(0))
        distances = [steps.lane(lane) * dtype.itemsize for lane in range(lanes)]
        gathered = load_strided(place.at(column, 0), distances, scalar_ops.memory_type(dtype))
        return gathered.ne(0) if dtype is bool_ else gathered

    def _strand(self, index: int) -> Strand | None:
        op, _, args, operand = self.kernel.code[index]
        strand = self.schedule.strands[operand] if self.schedule.strands and (op, len(args)) in _DIRECT else None
        return None if strand and op == "store" and strand.step < 0 else strand

    def _move_strands(self, bundle: Sequence[int], column: Value, lanes: int, mask: Value | None) -> None:
        instrs = [self.kernel.code[i] for i in bundle]
        strands = [strand for strand in map(self._strand, bundle) if strand]
        step, phases = strands[0].step, [strand.phase for strand in strands]
        start = self.places[strands[0].first].at(column, 0)
        if instrs[0].op == "load":
            loaded = load_strands(start, step, phases, instrs[0].dtype, lanes, mask)
            self.values.update((i, _resized(value, self.lanes)) for i, value in zip(bundle, loaded, strict=True))
        else:
            values = [_resized(self.values[instr.args[0]], lanes).splat(lanes) for instr in instrs]
            store_strands(start, step, dict(zip(phases, values, strict=True)), mask)

    def _check(self, valid: Value, culprit: Value, number: Value, *, mask: Value | None) -> None:
        invalid = (~valid if mask is None else ~valid & mask).splat(culprit.lanes)
        with self.fn.when(invalid.any().intrinsic("expect", 0)):
            if culprit.lanes:
                culprit = culprit.lane(
                    self.fn.call("llvm.cttz.i64", [_as_bits(invalid), self.fn.const(0, "i1")], "i64")
                )
            self.builder.fail(number, culprit)
            if self.kernel.mode == "ordered":  # then LLVM knows that the index is valid from here on
                self.fn.ret()
