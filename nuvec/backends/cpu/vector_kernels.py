"""Prints map, row, column and scatter kernels as loops over explicit vectors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, TypeVar

from nuvec.backends.cpu import scalar_ops
from nuvec.backends.cpu.frame import KernelBuilder
from nuvec.backends.cpu.interleaving import Strand, load_strands, store_strands
from nuvec.backends.cpu.ir import Module, Value, Variable
from nuvec.backends.cpu.operands import read_arguments
from nuvec.backends.cpu.passes import Level, Pass, split_passes
from nuvec.backends.cpu.target import target
from nuvec.base.dtypes import DType
from nuvec.compiler.language import Kernel, Stride
from nuvec.scalar.arithmetic import combine, neutral
from nuvec.scalar.code import Code, Instr
from nuvec.scalar.orders import LANES

_COLUMN_ROW_BYTES = 2048  # room for one lane's running results

_PREFETCH_BYTES, _LINE_BYTES = 2048, 64
_DIRECT = (("load", 0), ("store", 1))  # ops with their counts of arguments when they have no offset
_Count = TypeVar("_Count", int, Value)


class Shaping(NamedTuple):
    """What a kernel's machine code assumes about the length of its last axis."""

    lanes: int  # 0 for scalar code
    has_body: bool  # a loop over full vectors
    has_tail: bool  # a loop over masked ones
    piece: int  # if not 0, rows are cut into tasks of this length
    is_short: bool = False  # a row to reduce fits one vector
    prefetches: bool = False  # the operands do not fit the core's own caches
    is_tiled: bool = False  # tasks run down a piece of all rows, so that a transposed operand's lines are used up
    is_narrow: bool = False  # the running results of all lanes of a column reduction fit the first cache
    strands: tuple[Strand | None, ...] = ()  # by operand


def scratch_bytes(kernel: Kernel, length: int) -> int:
    if kernel.mode == "columns":
        return LANES * min(_COLUMN_ROW_BYTES, _row_bytes(length))
    return len(split_passes(kernel).remembered) * _row_bytes(length) if kernel.mode == "rows" else 0


def _row_bytes(length: _Count) -> _Count:
    """Room for a row of any dtype, in whole vectors."""
    return (length + (LANES - 1)) // LANES * LANES * 8


def vector_module(kernel: Kernel, shaping: Shaping) -> Module:
    printer = _Printer(kernel, shaping)
    if kernel.mode == "columns":
        printer.print_columns()
    else:
        printer.print_rows()
    return printer.builder.module


@cache
def _combiner(kind: str, dtype: DType) -> Sequence[Instr]:
    code = Code()
    code.effect("result", dtype, [combine(kind, *(code.pure("argument", dtype, (), n) for n in range(2)))])
    return code.instrs


class _Printer:
    def __init__(self, kernel: Kernel, shaping: Shaping) -> None:
        self.kernel, self.shaping, self.lanes = kernel, shaping, shaping.lanes
        self.builder = KernelBuilder()
        self.fn = self.builder.fn
        self.extents, self.places = read_arguments(self.builder, kernel)
        self.levels, self.passes, self.remembered = split_passes(kernel)
        self.values: dict[int, Value] = {}
        self._emit([i for i, level in enumerate(self.levels) if level is Level.KERNEL])

    def print_rows(self) -> None:
        with self._tasks(self.extents[:-1]) as (row, start, stop):
            for place in self.places:
                place.go_to_row(row)
            stored: set[int] = set()
            for one_pass in self.passes:
                self._emit(one_pass.before)
                if one_pass.body or one_pass.reductions:
                    self._pass(one_pass, start, stop, [i for i in self.remembered if i not in stored])
                    stored.update(one_pass.body)

    def _pass(self, one_pass: Pass, start: Value, stop: Value, to_remember: Sequence[int]) -> None:
        """Each vector goes to the oldest accumulator, which then becomes the newest.

        That leaves the lanes rotated, but folding halves gives the same result for every rotation.
        """
        code, count = self.kernel.code, 1 if self.shaping.is_short else LANES // max(self.lanes, 1)
        sums = {i: [self.fn.variable(self._neutral(code[i])) for _ in range(count)] for i in one_pass.reductions}

        def body(column: Value, mask: Value | None) -> None:
            for i in one_pass.recalled:
                self.values[i] = scalar_ops.load(self._scratch(i, column), code[i].dtype, self.lanes)
            if self.shaping.prefetches and one_pass is max(self.passes, key=lambda other: len(other.body)):
                self._prefetch(column)
            self._emit(one_pass.body, column, mask)
            for i in to_remember:
                if i in one_pass.body:
                    scalar_ops.store(self._scratch(i, column), self.values[i])
            for i, accumulators in sums.items():
                self._accumulate(code[i], accumulators, mask)

        self._sweep(start, stop, body)
        for i, accumulators in sums.items():
            self.values[i] = self._fold(code[i], [accumulator.get() for accumulator in accumulators])

    def _prefetch(self, column: Value) -> None:
        """Hardware stops fetching at each page, and idles while later passes work in the cache. So the longest pass
        fetches the next row of every operand.
        """
        for place in self.places:
            dtype, inner, moves_outer = place.access
            if dtype is not None and inner is Stride.UNIT and (moves_outer or self.kernel.rank == 1):
                row_bytes = self.extents[-1] * (dtype.itemsize if self.kernel.mode == "rows" else 0)
                ahead = place.at(column, 0) + row_bytes.max(_PREFETCH_BYTES)
                for line in range(0, self.lanes * dtype.itemsize, _LINE_BYTES):
                    (ahead + line).prefetch()

    def _accumulate(self, reduction: Instr, accumulators: Sequence[Variable], mask: Value | None) -> None:
        oldest, *others = (accumulator.get() for accumulator in accumulators)
        newest = self._combine(reduction, oldest, self.values[reduction.args[0]])
        rotated = [*others, newest if mask is None else mask.select(newest, oldest)]
        for accumulator, value in zip(accumulators, rotated, strict=True):
            accumulator.set(value)

    def _fold(self, reduction: Instr, vectors: list[Value]) -> Value:
        while half := len(vectors) // 2:
            vectors = [self._combine(reduction, vectors[i], vectors[i + half]) for i in range(half)]
        (vector,) = vectors
        while half := vector.lanes // 2:
            vector = self._combine(reduction, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
        return vector.lane(0)

    def print_columns(self) -> None:
        """Vectors run across the reduced axis. Each of the 64 lanes has a row of running results in scratch memory."""
        fn, first, length = self.fn, self.passes[0], self.extents[-2]
        (reduced,) = first.reductions
        reduction = self.kernel.code[reduced]
        vectors = (self.extents[-1] + (self.lanes - 1)) // self.lanes
        row_bytes = (vectors * (self.lanes * reduction.dtype.itemsize)).min(_COLUMN_ROW_BYTES)
        with self._tasks(self.extents[:-2]) as (outer, start, stop):

            def slot(lane: Value | int, column: Value) -> Value:
                return (self.builder.scratch + row_bytes * lane).at(
                    column - start, scalar_ops.memory_type(reduction.dtype)
                )

            def running(lane: Value | int, column: Value) -> Value:
                return scalar_ops.load(slot(lane, column), reduction.dtype, self.lanes)

            def add_row(column: Value, mask: Value | None) -> None:
                self._emit(first.body, column, mask)
                so_far = (row >= LANES).select(running(lane, column), self._neutral(reduction))
                scalar_ops.store(slot(lane, column), self._combine(reduction, so_far, self.values[reduction.args[0]]))

            def finish(column: Value, mask: Value | None) -> None:
                self.values[reduced] = running(0, column)
                self._emit(range(reduced + 1, len(self.kernel.code)), column, mask)

            with self._rows_by_lanes(length) as (lane, row):
                for place in self.places:
                    place.go_to_row([*outer, row])
                self._emit(first.before)
                self._sweep(start, stop, add_row)
            with fn.loop(1, LANES.bit_length()) as level:
                half = fn.const(LANES) >> level
                with fn.loop(0, half.min(length - half)) as lane, fn.loop(start, stop, self.lanes) as column:
                    folded = self._combine(reduction, running(lane, column), running(lane + half, column))
                    scalar_ops.store(slot(lane, column), folded)
            for place in self.places:
                place.go_to_row(outer)
            self._sweep(start, stop, finish)

    @contextmanager
    def _rows_by_lanes(self, length: Value) -> Iterator[tuple[Value, Value]]:
        """Narrow rows are read in order. Wide ones go lane by lane, which keeps one row of results in the cache."""
        if self.shaping.is_narrow:
            with self.fn.loop(0, length) as row:
                yield row & (LANES - 1), row
        else:
            with self.fn.loop(0, length.min(LANES)) as lane, self.fn.loop(lane, length, LANES) as row:
                yield lane, row

    @contextmanager
    def _tasks(self, outer: Sequence[Value]) -> Iterator[tuple[list[Value], Value, Value]]:
        """Loop over the tasks, giving each one's outer indices and its range of the last axis."""
        fn, length, piece = self.fn, self.extents[-1], self.shaping.piece
        begin, end = self.builder.begin, self.builder.end
        if self.kernel.mode == "map" and piece and not outer:
            yield [], begin * piece, length.min(end * piece)
            return
        if self.kernel.mode == "ordered":  # its one task is all of it
            for extent in outer:
                end = end * extent
        extents = [*outer, (length + (piece - 1)) // piece] if piece else list(outer)
        if self.shaping.is_tiled:
            extents[-2:] = extents[-1], extents[-2]
        counters, rest = [], begin
        for extent in reversed(extents[1:]):
            counters.append(fn.variable(rest % extent))
            rest = rest // extent
        counters = [fn.variable(rest), *reversed(counters)] if extents else []
        with fn.loop(begin, end):
            indices = [counter.get() for counter in counters]
            if piece:
                row = list(indices)
                first = row.pop(-2 if self.shaping.is_tiled else -1) * piece
                yield row, first, length.min(first + piece)
            else:
                yield indices, fn.const(0), length
            carry = fn.const(1)
            for position in reversed(range(len(counters))):
                moved = indices[position] + carry
                wraps = moved.eq(extents[position])
                counters[position].set(wraps.select(0, moved) if position else moved)
                carry = wraps.convert("zext", "i64")

    def _sweep(self, start: Value, stop: Value, body: Callable[[Value, Value | None], None]) -> None:
        fn, lanes = self.fn, max(self.lanes, 1)
        if self.shaping.is_short:
            body(start, self._mask(stop) if self.shaping.has_tail else None)
            return
        if self.shaping.has_body:
            full_stop = stop - ((stop - start) & (lanes - 1)) if self.shaping.has_tail else stop
            with fn.loop(start, full_stop, lanes) as column:
                body(column, None)
            start = full_stop
        if self.shaping.has_tail:
            with fn.loop(start, stop, lanes) as column:
                body(column, self._mask(stop - column))

    def _mask(self, remaining: Value) -> Value:
        if not target().has("avx512bw"):
            return self.fn.first_lanes(remaining, self.lanes)
        bits = self.fn.const(-1).binary("lshr", self.fn.const(64) - remaining.min(self.lanes))
        word = bits if self.lanes == 64 else bits.convert("trunc", f"i{self.lanes}")
        return self.fn.assign(f"bitcast {word} to <{self.lanes} x i1>", "i1", self.lanes)

    def _scratch(self, index: int, column: Value) -> Value:
        row = self.builder.scratch + _row_bytes(self.extents[-1]) * self.remembered.index(index)
        return row.at(column, scalar_ops.memory_type(self.kernel.code[index].dtype))

    def _neutral(self, reduction: Instr) -> Value:
        element = scalar_ops.register_type(reduction.dtype)
        return self.fn.const(neutral(reduction.attr, reduction.dtype), element, self.lanes)

    def _combine(self, reduction: Instr, a: Value, b: Value) -> Value:
        return scalar_ops.emit_function(self.fn, _combiner(reduction.attr, reduction.dtype), [a, b])

    def _emit(self, indices: Sequence[int], column: Value | None = None, mask: Value | None = None) -> None:
        """Without a column, the instructions are the same for the whole row."""
        code, lanes = self.kernel.code, 0 if column is None else self.lanes
        column = self.fn.const(0) if column is None else column
        bundles = defaultdict(list)
        for i in indices:
            if strand := self._strand(i):
                bundles[code[i].op, strand.first].append(i)
        for i in indices:
            instr = code[i]
            args = [self.values[arg] for arg in instr.args]
            if instr.op == "position":
                self.values[i] = self.places[instr.attr].at(column, lanes)
            elif lanes and (strand := self._strand(i)):
                bundle = bundles[instr.op, strand.first]
                if i == bundle[0 if instr.op == "load" else -1]:
                    self._move_strands(bundle, column, mask)
            elif instr.op == "load":
                place = self.places[instr.attr]
                pointer = place.at(column, lanes, *args)
                if pointer.lanes or place.access.inner is Stride.UNIT:
                    self.values[i] = scalar_ops.load(pointer, instr.dtype, lanes, mask)
                else:
                    self.values[i] = scalar_ops.load(pointer, instr.dtype)
            elif instr.op == "store":
                scalar_ops.store(self.places[instr.attr].at(column, lanes, *args[1:]), args[0].splat(lanes), mask)
            elif instr.op == "check":
                self._check(*args, mask=mask)
            else:
                self.values[i] = scalar_ops.emit_op(self.fn, instr, args, scalar_ops.source_dtype(code, instr))

    def _strand(self, index: int) -> Strand | None:
        op, _, args, operand = self.kernel.code[index]
        strand = self.shaping.strands[operand] if self.shaping.strands and (op, len(args)) in _DIRECT else None
        return None if strand and op == "store" and strand.step < 0 else strand

    def _move_strands(self, bundle: Sequence[int], column: Value, mask: Value | None) -> None:
        instrs = [self.kernel.code[i] for i in bundle]
        strands = [strand for strand in map(self._strand, bundle) if strand]
        step, phases = strands[0].step, [strand.phase for strand in strands]
        start = self.places[strands[0].first].at(column, 0)
        if instrs[0].op == "load":
            self.values.update(
                zip(bundle, load_strands(start, step, phases, instrs[0].dtype, self.lanes, mask), strict=True)
            )
        else:
            values = [self.values[instr.args[0]].splat(self.lanes) for instr in instrs]
            store_strands(start, step, dict(zip(phases, values, strict=True)), mask)

    def _check(self, valid: Value, culprit: Value, number: Value, *, mask: Value | None) -> None:
        invalid = (~valid if mask is None else ~valid & mask).splat(culprit.lanes)
        with self.fn.when(invalid.any()):
            if culprit.lanes:
                bits = self.fn.assign(f"bitcast {invalid} to i{invalid.lanes}", f"i{invalid.lanes}")
                culprit = culprit.lane(
                    self.fn.call(f"llvm.cttz.{bits.suffix}", [bits, self.fn.const(0, "i1")], bits.element)
                )
            self.builder.fail(number, culprit)
