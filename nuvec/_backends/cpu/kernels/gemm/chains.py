"""Products with at most a few columns. Each lane of a vector runs the fma chain of one row, or of one k-block."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from nuvec._backends.cpu.ir import BYTES, Module, Value, Variable
from nuvec._backends.cpu.kernels.gemm.product import Batch, distance, divide
from nuvec._backends.cpu.kernels.gemm.reader import Reader, RowForm
from nuvec._backends.cpu.kernels.gemm.windows import call_window
from nuvec._backends.cpu.kernels.loads import clamped_offsets, has_masked_loads, load_strided, transpose
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._core.scalar.orders import MATMUL_BLOCK

MAX_COLUMNS = 4
_PREFETCH_BYTES = 256
HELD_GROUPS = 32  # whose sums wait in scratch for an epilogue

# An operand is contiguous along k, or across the lanes, or neither; or all lanes share it.
Access: TypeAlias = Literal["along", "across", "strided", "shared"]


class ChainForm(NamedTuple):
    element: str
    lanes: int
    a: Access | RowForm
    b: Access
    columns: int
    prefetch: Literal["near", "stream", "group"] | None  # along a row, further along a run of rows, or the next lanes
    transposes_result: bool = False
    has_epilogue: bool = False
    unit_b: bool = False  # B is contiguous along k

    @property
    def streams(self) -> bool:
        """Whether each lane takes a run of consecutive rows, instead of each group."""
        return self.prefetch == "stream"


class _Operand:
    """One side of a group of `count` chains."""

    def __init__(self, spec: ChainForm, access: Access, lane_stride: Value, step: Value, count: Value) -> None:
        self.element, self.lanes, self.access = spec.element, spec.lanes, access
        self.prefetches = spec.prefetch is not None
        self.ahead = lane_stride * spec.lanes if spec.prefetch == "group" else _PREFETCH_BYTES * (1 + spec.streams)
        self.step = step.like(BYTES[spec.element]) if access == "along" else step
        if access == "across":
            self.mask = count.fn.first_lanes(count, spec.lanes) if has_masked_loads() else None
        elif access != "shared":
            self.offsets = clamped_offsets(count, lane_stride, spec.lanes)

    def read(self, start: Value, k: Value, steps: int) -> list[Value]:
        """A vector for each of the next steps, which are one or as many as the lanes."""
        pointer = start + k * self.step
        if self.access == "along" and steps > 1:
            for offset in self.offsets if self.prefetches else ():
                (pointer + offset + self.ahead).prefetch()
            return transpose([(pointer + offset).load(self.element, self.lanes) for offset in self.offsets])
        vectors = []
        for _ in range(steps):
            vectors.append(self._read_step(pointer))
            pointer += self.step
        return vectors

    def _read_step(self, pointer: Value) -> Value:
        if self.access == "shared":
            return pointer.load(self.element)
        if self.access == "across":
            return pointer.load(self.element, self.lanes, self.mask)
        return load_strided(pointer, self.offsets, self.element)


class _Chains:
    def __init__(self, spec: ChainForm) -> None:
        self.spec, self.kernel = spec, KernelBuilder()
        self.epilogue = self.kernel.next_integer()
        self.a, self.b, self.out = (self.kernel.next_pointer() for _ in range(3))
        self.extent, self.a_lane, self.b_lane, self.groups = (self.kernel.next_integer() for _ in range(4))
        self.k, self.a_step, self.b_step, self.b_column = (self.kernel.next_integer() for _ in range(4))
        self.reader = Reader(self.kernel, spec.a, spec.lanes) if isinstance(spec.a, RowForm) else None
        self.batch = Batch(self.kernel)
        self.spacing = self.groups if spec.streams else self.groups.like(1)  # in rows, between a group's lanes

    def sums(self, a: Value, b: Value, count: Value, start: Value, stop: Value) -> list[Value]:
        """For each column, the chains from `start` to `stop` of the `count` lanes that begin at `a` and `b`."""
        spec, fn = self.spec, self.kernel.fn
        assert not isinstance(spec.a, RowForm)
        left = _Operand(spec, spec.a, self.a_lane * self.spacing, self.a_step, count)
        right = _Operand(spec, spec.b, self.b_lane, self.b_step, count)
        columns = [b + self.b_column * column for column in range(spec.columns)]
        totals = [fn.variable(fn.const(0, spec.element, spec.lanes)) for _ in columns]
        transposes = "along" in (spec.a, spec.b) and "strided" not in (spec.a, spec.b)
        steps = spec.lanes if transposes else 1

        def extend(k: Value, skipped: Value | None = None) -> None:
            factors = left.read(a, k, steps)
            for total, column in zip(totals, columns, strict=True):
                _extend(total, factors, right.read(column, k, steps), skipped)

        end = start + ((stop - start) & -steps)
        with fn.loop(start, end, steps) as k:
            extend(k)
        if transposes:
            with fn.when(end < stop):  # the last steps overlap the others
                extend(stop - steps, end + steps - stop)
        return [total.get() for total in totals]

    def add_computed(self, reader: Reader, left: Value, b: Value, totals: Sequence[Variable]) -> None:
        """Add all blocks of the reader's rows, in which k is 0 at column `left`."""
        spec, fn, start = self.spec, self.kernel.fn, self.kernel.fn.const(0)
        step = fn.const(BYTES[spec.element]) if spec.unit_b else self.b_step
        right = _Operand(spec, "shared", self.b_lane, step, left)

        def extend(chains: Sequence[Variable], column: Value, factor: Value) -> None:
            for number, chain in enumerate(chains):
                _extend(chain, [factor], right.read(b + self.b_column * number, column - left, 1), None)

        # Narrow elements are too few bytes for one chain to keep memory busy, so it takes two blocks at once.
        for blocks in (2, 1) if spec.columns == 1 else (1,):
            stop = self.k - self.k % (blocks * MATMUL_BLOCK) if blocks > 1 else self.k
            with fn.loop(start, stop, blocks * MATMUL_BLOCK) as k:
                sums = [[fn.variable(fn.const(0, spec.element, spec.lanes)) for _ in totals] for _ in range(blocks)]
                uses = [partial(extend, chains) for chains in sums]
                reader.sweep(left + k, left + stop.min(k + MATMUL_BLOCK), uses, prefetches=True)
                for chains in sums:
                    _add(totals, [chain.get() for chain in chains])
            start = stop

    def store(
        self, columns: Sequence[Value], out: Value, first: Value, spacing: Value, extent: Value, count: Value
    ) -> None:
        """Write `count` lanes to rows of a result that has `extent` of them."""
        spec, fn = self.spec, self.kernel.fn
        is_whole = fn.const(0, "i1") if spec.streams else count >= spec.lanes
        if not spec.streams:
            with fn.when(is_whole):
                out.at(first * spec.columns, spec.element).store(_interleave(columns))
        with fn.when(~is_whole):
            for number, column in enumerate(columns):
                spilled = fn.stack(column.type)
                spilled.store(column)
                with fn.loop(0, count) as lane:
                    row = first + lane * spacing
                    place = row + extent * number if spec.transposes_result else row * spec.columns + number
                    out.at(place, spec.element).store(spilled.at(lane, spec.element).load(spec.element))

    def run_epilogue(self, product: Value, first: Value, groups: Value) -> None:
        """On the sums of so many groups, the earliest of which starts at row `first`."""
        spec, fn, size = self.spec, self.kernel.fn, BYTES[self.spec.element]
        runs, length = (spec.lanes, groups) if spec.streams else (1, groups * spec.lanes)
        per_row = 1 if spec.transposes_result else spec.columns
        with fn.loop(first, self.extent.min(first + self.spacing * runs), self.spacing) as top:
            corner, rows = product * self.extent * spec.columns + top * per_row, length.min(self.extent - top)
            tile = self.kernel.scratch + (top - first) // self.spacing * (HELD_GROUPS * per_row * size)
            columns = fn.const(spec.columns)
            shape = (columns, rows) if spec.transposes_result else (rows, columns)
            call_window(self.kernel, self.epilogue, corner * size, *shape, tile)


def _add(totals: Sequence[Variable], blocks: Sequence[Value]) -> None:
    for total, block in zip(totals, blocks, strict=True):
        total.set(total.get() + block)


def _extend(chain: Variable, left: Sequence[Value], right: Sequence[Value], skipped: Value | None) -> None:
    total = chain.get()
    for step, (x, y) in enumerate(zip(left, right, strict=True)):
        longer = x.intrinsic("fma", y, total)
        total = longer if skipped is None else (skipped <= step).splat(total.lanes).select(longer, total)
    chain.set(total)


def lanes_kernel(spec: ChainForm) -> Module:
    chains = _Chains(spec)
    kernel, fn = chains.kernel, chains.kernel.fn
    reader, held, stride = chains.reader, fn.variable(0), 1 if spec.streams else spec.lanes
    with fn.loop(kernel.begin, kernel.end) as task:
        product, group = divide(task, chains.groups)
        a, b = chains.batch.locate(product, chains.a, chains.b)
        first = group * stride
        a, b, count = a + first * chains.a_lane, b + first * chains.b_lane, chains.extent - first
        count = (count + chains.spacing - 1) // chains.spacing
        # Adding the first block to -0.0 changes none of its bits.
        totals = [fn.variable(fn.const(-0.0, spec.element, spec.lanes)) for _ in range(spec.columns)]
        if reader:
            top, left = divide(distance(chains.a, a) // BYTES[spec.element], reader.length)
            reader.go_to_rows(top, chains.spacing, count)
            chains.add_computed(reader, left, b, totals)
        else:
            with fn.loop(0, chains.k, MATMUL_BLOCK) as k:
                _add(totals, chains.sums(a, b, count, k, chains.k.min(k + MATMUL_BLOCK)))
        columns = [total.get() for total in totals]
        if spec.has_epilogue:
            earlier, spacing = held.get(), fn.const(HELD_GROUPS if spec.streams else 1)
            chains.store(columns, kernel.scratch, earlier * stride, spacing, fn.const(HELD_GROUPS * spec.lanes), count)
            held.set(earlier + 1)
            with fn.when(held.get().eq(HELD_GROUPS) | (task + 1).eq(kernel.end) | (group + 1).eq(chains.groups)):
                chains.run_epilogue(product, first - earlier * stride, held.get())
                held.set(0)
        else:
            out = chains.out.at(product * chains.extent * spec.columns, spec.element)
            chains.store(columns, out, first, chains.spacing, chains.extent, count)
    return kernel.module


def _interleave(columns: Sequence[Value]) -> Value:
    lanes, both = columns[0].lanes, range(2 * columns[0].lanes)
    padded = [*columns, *[columns[0]] * (MAX_COLUMNS - len(columns))]
    picks = [column * lanes + lane for lane in range(lanes) for column in range(len(columns))]
    return padded[0].shuffle(both, padded[1]).shuffle(picks, padded[2].shuffle(both, padded[3]))


def blocks_kernel(spec: ChainForm) -> Module:
    chains = _Chains(spec)
    kernel, fn = chains.kernel, chains.kernel.fn
    spilled = fn.stack(f"[{spec.lanes} x {spec.element}]")
    with fn.loop(kernel.begin, kernel.end) as task:
        a, b = chains.batch.locate(task, chains.a, chains.b)
        total, done = fn.variable(fn.const(-0.0, spec.element)), fn.variable(0)
        with fn.forever():
            start = done.get()
            left = chains.k - start
            fn.leave_if(left <= 0)
            # A short last block has a round of its own.
            count, depth = (left // MATMUL_BLOCK).max(1).min(spec.lanes), left.min(MATMUL_BLOCK)
            spilled.store(chains.sums(a, b, count, start, start + depth)[0])
            with fn.loop(0, count) as lane:
                total.set(total.get() + spilled.at(lane, spec.element).load(spec.element))
            done.set(start + count * depth)
        chains.out.at(task, spec.element).store(total.get())
    return kernel.module
