"""A general product: the loops around the micro-kernel, what they pack, and how the result is cut into tasks."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from nuvec._backends.cpu.ir import BYTES, Module, Value
from nuvec._backends.cpu.kernels.gemm import packing, pairs, tiles
from nuvec._backends.cpu.kernels.gemm.product import Batch, Fused, Product, batch_words, call_part, distance, divide
from nuvec._backends.cpu.kernels.gemm.tiles import Reach
from nuvec._backends.cpu.kernels.gemm.windows import Window, call_window, transposed_window, window, with_windows
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, has_free_masks, has_masked_loads, lane_count
from nuvec._backends.cpu.loader import Routine, routine
from nuvec._backends.cpu.runtime.frame import PARALLEL_NS, Call, KernelBuilder
from nuvec._backends.cpu.runtime.threads import get_num_threads
from nuvec._compiler.language import Operand
from nuvec._core.base.layout import ceil_div, round_up
from nuvec._core.base.sizes import deferred, estimate, estimates, is_at_most, is_symbolic, largest, smallest
from nuvec._core.scalar.orders import MATMUL_BLOCK

Word = TypeVar("Word")


class Blocking(NamedTuple, Generic[Word]):
    """The arguments after the windows and the addresses. Strides count bytes. A task is a rectangle of one result."""

    m: Word
    k: Word
    n: Word
    itemsize: Word
    a_row: Word
    a_step: Word
    b_step: Word
    b_column: Word
    added_row: Word
    is_upper: Word
    task_rows: Word
    task_columns: Word
    columns_outermost: Word  # the order of tasks
    outer_tasks: Word
    inner_tasks: Word
    strip_rows: Word  # rows of A that meet every panel of the task while they are in cache
    panel_columns: Word
    panel: Word  # routines: the micro-kernel, its variant for the last panel, and the packers (0 to read in place)
    last_panel: Word
    pack_a: Word
    pack_b: Word
    packed_depth: Word
    packed_a_row: Word
    packed_a_offset: Word
    sums_row: Word  # with an epilogue, sums wait in scratch: a task's, or a strip's if there is one k-block
    sums_offset: Word
    a_shrink: Word  # a fused factor's source is smaller by this power of two
    b_shrink: Word
    b_run_bytes: Word  # what to prefetch beside a panel: the next panel of B, or a share of the next strip of A
    b_run_stride: Word
    b_runs: Word
    a_run_bytes: Word
    a_run_stride: Word
    a_runs: Word


def blocked_kernel(has_pairs: bool) -> Module:
    kernel = KernelBuilder()
    fn = kernel.fn
    a_window, b_window, epilogue = (kernel.next_integer() for _ in range(3))
    a_base, b_base, out = (kernel.next_pointer() for _ in range(3))
    plan = Blocking(*(kernel.next_integer() for _ in Blocking._fields))
    paired = pairs.Pairs(kernel, plan.strip_rows, plan.panel_columns) if has_pairs else None
    batch = Batch(kernel)
    packs_a, packs_b, holds_sums = (plan.pack_a | a_window).ne(0), (plan.pack_b | b_window).ne(0), epilogue.ne(0)
    c_row = plan.added_row.ne(0).select(plan.added_row, plan.n * plan.itemsize)
    panel_bytes, below = plan.panel_columns * plan.itemsize, plan.is_upper.ne(0).select(0, plan.m)
    packed_a = kernel.scratch + plan.packed_a_offset

    def pack(routine: Value, window: Value, base: Value, words: Sequence[Value]) -> None:
        """The words are those of a routine in `packing`."""
        source, copy, _, stride, _, depth, width = words
        with fn.when(routine.ne(0)):
            call_part(kernel, routine, words)
        with fn.when(window.ne(0)):
            is_along = stride.eq(plan.itemsize)
            size = is_along.select(depth, width), is_along.select(width, depth)
            call_window(kernel, window, distance(base, source), *size, copy)

    with fn.loop(kernel.begin, kernel.end) as task:
        rest, inner = divide(task, plan.inner_tasks)
        product, outer = divide(rest, plan.outer_tasks)
        a, b = batch.locate(product, a_base, b_base)
        a_next, b_next = batch.locate(product + 1, a_base, b_base)
        top = plan.columns_outermost.ne(0).select(inner, outer) * plan.task_rows
        left = plan.columns_outermost.ne(0).select(outer, inner) * plan.task_columns
        right = plan.n.min(left + plan.task_columns)
        bottom = plan.m.min(top + plan.task_rows).min(right + below)
        with fn.loop(0, plan.k, MATMUL_BLOCK) as k, fn.loop(top, bottom, plan.strip_rows) as row:
            depth, rows = (plan.k - k).min(MATMUL_BLOCK), (bottom - row).min(plan.strip_rows)
            strip = a + row * plan.a_row + k * plan.a_step
            words = [strip, packed_a, plan.a_row, plan.a_step, plan.packed_a_row, rows, depth]
            pack(plan.pack_a, a_window, a_base, words)
            strip_read, a_row = packs_a.select(packed_a, strip), packs_a.select(plan.packed_a_row, plan.a_row)
            if paired:
                paired.narrow_strip(strip_read, a_row, rows, depth)
            corner = (product * plan.m + row) * c_row + left * plan.itemsize
            held = kernel.scratch + plan.sums_offset + (plan.k > MATMUL_BLOCK).select(row - top, 0) * plan.sums_row
            sums = holds_sums.select(held, out + corner)
            fetches_b = row.eq(top) & plan.b_runs.ne(0)
            goes_on = k + MATMUL_BLOCK < plan.k
            next_block = goes_on.select(a + (k + MATMUL_BLOCK) * plan.a_step, a_next) + top * plan.a_row
            next_strip = (row + rows < bottom).select(strip + rows * plan.a_row, next_block)
            a_ahead = fn.variable(a_base + (distance(a_base, next_strip) >> plan.a_shrink))
            with fn.loop(left, right, plan.panel_columns) as column:
                width = (right - column).min(plan.panel_columns)
                panel = b + k * plan.b_step + column * plan.b_column
                packed_b = kernel.scratch + (column - left) * plan.packed_depth * plan.itemsize
                panel_read, b_step = packs_b.select(packed_b, panel), packs_b.select(panel_bytes, plan.b_step)
                with fn.when(row.eq(top)):
                    words = [panel, packed_b, plan.b_step, plan.b_column, panel_bytes, depth, width]
                    pack(plan.pack_b, b_window, b_base, words)
                    if paired:
                        paired.narrow_panel(panel_read, b_step, column - left, depth, width)
                next_block = goes_on.select(b + (k + MATMUL_BLOCK) * plan.b_step, b_next) + left * plan.b_column
                b_ahead = (column + width < right).select(panel + width * plan.b_column, next_block)
                b_ahead = b_base + (distance(b_base, b_ahead) >> plan.b_shrink)
                b_lookahead = (b_ahead, plan.b_run_bytes, plan.b_run_stride, plan.b_runs)
                a_lookahead = (a_ahead.get(), plan.a_run_bytes, plan.a_run_stride, plan.a_runs)
                a_ahead.set(a_ahead.get() + plan.a_runs * plan.a_run_stride)
                words = [
                    *(strip_read, panel_read, sums + (column - left) * plan.itemsize),
                    *(a_row, packs_a.select(plan.itemsize, plan.a_step), b_step),
                    holds_sums.select(plan.sums_row, c_row),
                    *(rows.min(column + width + below - row).max(0), depth, width, k | plan.added_row),
                    *map(fetches_b.select, b_lookahead, a_lookahead),
                ]
                part = width.eq(plan.panel_columns).select(plan.panel, plan.last_panel)
                call_part(kernel, *(paired.substituted(part, words, column - left) if paired else (part, words)))
            with fn.when(holds_sums & ~goes_on):
                call_window(kernel, epilogue, corner, rows, right - left, held)
    return kernel.module


_L1_BYTES = 32 << 10
_L2_SHARE_BYTES = 448 << 10  # what one operand can count on keeping in a core's L2
_CROWDING_BYTES = 1024  # rows a multiple of this apart fall into few of a cache's sets
_PACKED_B_BYTES = 256 << 10
_STRIP_ROWS, _PACKED_STRIP_ROWS = 48, 64
_TASK_ROWS, _FEW_TASKS = 1024, 8
_ROW_UNIT = 16
_STREAM_COLUMNS = 48
_PREFETCHED_WORK = 1 << 15  # enough multiplications to hide fetching the next product of a batch
_L1_WORK = 1 << 17  # a product with fewer multiplications finds its operands in L1
_L2_CORE_BYTES = 1 << 20
_FMAS_PER_NS = 3.5

# What it costs a task to fetch an operand, in rows (for B) or columns (for A) of arithmetic.
_PACKED_COST, _CACHED_COST = 14.0, 1.5
_DISTANT_A_COST, _DISTANT_B_COST = 10.0, 6.0
_IMBALANCE = 0.2  # the part of a task's time that a thread expects to wait for the last one


def blocked_call(p: Product) -> Call:
    seen, reach = p.estimated, _reach(p)
    panel_columns = tiles.panel_width(seen.n, p.lanes)
    pack_a, pack_b = None if p.a_prologue else _a_packer(p, panel_columns), None if p.b_prologue else _b_packer(p)
    packs_a, packs_b = bool(pack_a or p.a_prologue), bool(pack_b or p.b_prologue)
    rows, columns = _task_shape(p, panel_columns, packs_a, packs_b)
    row_tasks, column_tasks = ceil_div(p.m, rows), ceil_div(p.n, columns)
    is_plain = not (packs_a or packs_b or p.epilogue or p.added_row or p.batch) and reach < Reach.MEMORY
    if is_plain and is_at_most(p.n, panel_columns) and row_tasks == 1 and p.k <= MATMUL_BLOCK:
        # The loops around the micro-kernel would run once, and take as long as a tiny product.
        args = [p.a, p.b, p.out, p.a_row, p.a_step, p.b_step, p.n * p.itemsize, p.m, p.k, p.n, 0]
        return Call(_panel_routine(p, reach, p.n), args, 1, _nanoseconds(p))
    columns_outermost = seen.n > seen.m and seen.k >= seen.m  # neighbouring tasks then share the largest matrix
    strip_rows = _strip_rows(seen, reach, rows, estimate(columns) > panel_columns, packs_a)

    depth = round_up(smallest(p.k, MATMUL_BLOCK), p.lanes)
    b_bytes = round_up(depth * columns * p.itemsize, CACHE_LINE) if packs_b else 0
    a_row = depth * p.itemsize + CACHE_LINE  # the padding spreads the rows over the cache's sets
    a_bytes = round_up(round_up(strip_rows, p.lanes) * a_row, CACHE_LINE) if packs_a else 0
    sums_row = round_up(columns * p.itemsize, CACHE_LINE) | CACHE_LINE
    sums_rows = strip_rows if is_at_most(p.k, MATMUL_BLOCK) else largest(rows, strip_rows)
    sums_bytes = smallest(sums_rows, p.m) * sums_row if p.epilogue else 0

    widths = p.n if is_at_most(p.n, panel_columns) else panel_columns, (p.n - 1) % panel_columns + 1
    parts = (*(_panel_routine(p, reach, width, packs_a, packs_b) for width in widths), pack_a, pack_b)
    (a, a_shrink), (b, b_shrink) = _source(p.a, p.a_prologue), _source(p.b, p.b_prologue)
    b_runs = _runs(p, p.b_step, p.b_column, panel_columns, 1, None if _is_read_once(seen, panel_columns) else b_shrink)
    a_runs = _runs(p, p.a_step, p.a_row, strip_rows, columns // panel_columns, a_shrink)
    blocking = Blocking(
        *(p.m, p.k, p.n, p.itemsize, p.a_row, p.a_step, p.b_step, p.b_column, p.added_row, p.is_upper, rows, columns),
        *((1, column_tasks, row_tasks) if columns_outermost else (0, row_tasks, column_tasks)),
        *(strip_rows, panel_columns, *(part.address if part else 0 for part in parts), depth, a_row, b_bytes),
        *(sums_row, a_bytes + b_bytes, a_shrink or 0, b_shrink or 0, *b_runs, *a_runs),
    )
    scratch_bytes, paired = a_bytes + b_bytes + sums_bytes, []
    args = [a, b, p.out, *blocking]
    if pairs.suits(p) and (packs_a or p.a_step == p.itemsize):
        paired = [_panel_routine(p, reach, width, True, True, paired=True) for width in widths]
        args += [scratch_bytes, *(part.address for part in paired)]
        scratch_bytes += pairs.scratch_bytes(strip_rows, columns)
    loops = routine(blocked_kernel, bool(paired))
    call = Call(
        Routine(loops.address, (loops, parts, paired)),
        [*args, *batch_words(p.batch)],
        p.products * row_tasks * column_tasks,
        _nanoseconds(p),
        scratch_bytes,
    )
    return with_windows(
        call,
        _packing_window(p, p.a_step, p.k, a_row, MATMUL_BLOCK),
        _packing_window(p.transposed(), p.b_column, p.n, panel_columns * p.itemsize, panel_columns),
        p.epilogue
        and window(p.epilogue, sums_row, p.n if is_at_most(column_tasks, 1) else columns, reach >= Reach.MEMORY),
    )


def _packing_window(p: Product, stride: int, extent: int, copy_step: int, width: int) -> Window | None:
    """For A's prologue. `stride` and `extent` are those of the axis that is contiguous in the copy."""
    if p.a_prologue is None:
        return None
    if stride != p.itemsize:
        return transposed_window(p.a_prologue, copy_step)
    matrices = [extent, *(axis.a // p.itemsize for axis in p.batch)]
    return window(p.a_prologue, copy_step, width, _reach(p) == Reach.MEMORY, matrices)


def _source(factor: int, prologue: Fused | None) -> tuple[int, int | None]:
    """The memory to prefetch for a factor, and the power of two by which its rows are shorter, if that is known."""
    if prologue is None:
        return factor, 0
    (kernel, _, operands, *_), axis = prologue.launch, -prologue.row_axes - 1

    def row_bytes(operand: Operand) -> int:
        return operand.strides[axis] * operand.buffer.dtype.itemsize if operand.buffer else 0

    loaded = [operands[instr.attr] for instr in kernel.code if instr.op == "load" and not instr.args]
    source, own = max(loaded, key=row_bytes, default=None), row_bytes(operands[prologue.tile])
    for shrink in range(5):
        if source and source.buffer and row_bytes(source) << shrink == own:
            return prologue.address(source.buffer, source.offset), shrink
    return factor, None


def _panel_routine(
    p: Product, reach: Reach, width: int, packs_a: bool = False, packs_b: bool = False, paired: bool = False
) -> Routine:
    ragged: tiles.Ragged = "padded" if packs_b else "overlapping"
    if has_free_masks() or (has_masked_loads() and (p.b_prologue if packs_b else p.n < p.lanes)):
        ragged = "masked"  # a prologue leaves its padding unwritten, and stale subnormals would be slow
    form = tiles.PanelForm(p.element, 0, ragged, reach, packs_a or p.a_step == p.itemsize, packs_b, paired)
    panel_columns = tiles.panel_width(estimate(p.n), p.lanes)
    b_row = 0 if reach != Reach.STREAM else panel_columns * p.itemsize if packs_b else p.b_step
    found = deferred(_fitted_panel, form, width, panel_columns, b_row)
    return Routine(deferred(attrgetter("address"), found), found)


def _fitted_panel(form: tiles.PanelForm, width: int, panel_columns: int, b_row: int) -> Routine:
    """`form` has what may be assumed of the operands. Only a panel that repays it gets a kernel for that."""
    lanes = lane_count(form.element)
    form = form._replace(vectors=ceil_div(width, lanes), ragged=form.ragged if width % lanes else None)
    if form.reach == Reach.STREAM:
        form = form._replace(unit_a=True, dense_b=b_row == form.vectors * lanes * BYTES[form.element])
    elif not (width == panel_columns >= tiles.widest_tile() * lanes and form.reach != Reach.L1 and form.unit_a):
        form = form._replace(unit_a=False, dense_b=False)
    return routine(tiles.panel_kernel, form)


def _strip_rows(p: Product, reach: Reach, rows: int, many_panels: bool, packs_a: bool) -> int:
    streams = reach >= Reach.MEMORY
    if estimate(rows) < 2 * _STRIP_ROWS or not (many_panels or packs_a or streams):
        return rows
    if packs_a:
        return _PACKED_STRIP_ROWS
    # A shallow product mostly writes, and the hardware follows only so many rows at once.
    return _STRIP_ROWS // 2 if streams and p.k <= MATMUL_BLOCK // 4 else _STRIP_ROWS


def _reach(p: Product) -> Reach:
    if _streams_a(p):
        return Reach.STREAM
    p = p.estimated
    work, size = p.m * p.k * p.n, (p.m * p.k + p.k * p.n + p.m * p.n) * p.itemsize
    # A layer on a few rows waits for its weight, which the other layers have evicted.
    is_weight = p.m <= _STRIP_ROWS and p.b_column != p.itemsize and p.k * p.n * p.itemsize >= _PACKED_B_BYTES
    is_part = bool(p.added_row)  # of a larger matrix
    if work >= _PREFETCHED_WORK and (is_weight or is_part or p.products * size > _L2_CORE_BYTES * get_num_threads()):
        return Reach.MEMORY
    return Reach.L1 if work < _L1_WORK else Reach.L2


def _streams_a(p: Product) -> bool:
    """Whether a large dense A meets a narrow B. Over several k-blocks a task has too few rows to repay packing B."""
    size, (m, k) = p.itemsize, estimates((p.m, p.k))
    if m * k * size < _PACKED_B_BYTES or not is_at_most(p.n, min(k, m // 4, _STREAM_COLUMNS)):
        return False
    reads_b = (p.b_step, p.b_column) == (p.n * size, size) and p.n >= p.lanes and not p.b_prologue
    is_dense = (p.a_row, p.a_step) == (p.k * size, size) and not p.a_prologue
    return is_dense and (reads_b or p.k <= MATMUL_BLOCK) and not p.added_row


def _runs(p: Product, step: int, stride: int, width: int, shares: int, shrink: int | None) -> tuple[int, ...]:
    """Bytes, stride and count of the contiguous runs in one of `shares` parts of an operand's k-block."""
    depth = smallest(p.k, MATMUL_BLOCK)
    if shrink is None:
        return 0, 0, 0
    if stride == p.itemsize:
        return width * p.itemsize >> shrink, step >> shrink, ceil_div(depth, shares)
    return depth * p.itemsize >> shrink, stride >> shrink, ceil_div(width, shares) if step == p.itemsize else 0


def _nanoseconds(p: Product) -> float:
    vectors = ceil_div(p.n, p.lanes)
    return p.products * (30 + (p.m + 4) * (p.k + 4) * largest(2 * vectors, 3) / 2 / _FMAS_PER_NS)


def _span(p: Product, step: int) -> int:
    """The bytes that one k-block of an operand is spread over.

    In a weight's gradient k is the batch size, so it is rounded up to a power of two: nearby sizes then share kernels.
    """
    return min(1 << (p.k - 1).bit_length(), MATMUL_BLOCK) * abs(step)


def _a_packer(p: Product, panel_columns: int) -> Routine | None:
    """A is read in place unless each step is a cache miss, and enough panels share the cost of a copy."""
    seen = p.estimated
    panels = 1 if seen.a_step % _CROWDING_BYTES == 0 else 2
    if _span(seen, seen.a_step) <= _L1_BYTES or seen.n <= panels * panel_columns or seen.m < _ROW_UNIT:
        return None
    return routine(packing.pack_columns if p.a_row == p.itemsize else packing.pack_strided, p.element)


def _b_packer(p: Product) -> Routine | None:
    if p.b_column != p.itemsize:
        return routine(packing.pack_columns if p.b_step == p.itemsize else packing.pack_strided, p.element)
    if _streams_a(p) and p.k > MATMUL_BLOCK:
        return None
    is_needed, p = p.added_row or (not has_masked_loads() and p.n < p.lanes), p.estimated
    span = _span(p, p.b_step)
    splits_lines = p.b_step % (p.lanes * p.itemsize) != 0 and p.n > p.lanes and span > _L1_BYTES
    is_crowded = p.b_step % _CROWDING_BYTES == 0 and span > _L1_BYTES and p.m >= 2 * _STRIP_ROWS
    worth_a_copy = p.m >= _STRIP_ROWS and (span > _L2_SHARE_BYTES or splits_lines or is_crowded)
    if worth_a_copy or is_needed:
        return routine(packing.pack_rows, p.element)
    return None


def _task_shape(p: Product, panel_columns: int, packs_a: bool, packs_b: bool) -> tuple[int, int]:
    """A symbolic extent that is cut into a few parts keeps their number, so that they stay equal."""
    if _streams_a(p) and p.k > MATMUL_BLOCK:
        return tiles.STREAM_ROWS, round_up(p.n, panel_columns)

    def kept(extent: int, part: int, unit: int) -> int:
        parts = ceil_div(estimate(extent), part)
        return round_up(ceil_div(extent, parts), unit) if is_symbolic(extent) and parts <= _FEW_TASKS else part

    rows, columns = _balanced_shape(p.estimated, panel_columns, packs_a, packs_b)
    return kept(p.m, rows, _ROW_UNIT), kept(p.n, columns, panel_columns)


def _balanced_shape(p: Product, panel_columns: int, packs_a: bool, packs_b: bool) -> tuple[int, int]:
    """Halve the tasks for as long as the better balance between threads outweighs fetching operands more often."""
    depth_bytes = min(p.k, MATMUL_BLOCK) * p.itemsize
    widest = max(panel_columns, (_PACKED_B_BYTES if packs_b else _L2_SHARE_BYTES) // max(depth_bytes, 256))
    rows, columns = _even_part(p.m, _TASK_ROWS, _ROW_UNIT), _even_part(p.n, widest, panel_columns)
    if _is_read_once(p, panel_columns) and not packs_b:
        return _ROW_UNIT, columns
    a_cost = _PACKED_COST if packs_a else _DISTANT_A_COST if _reach(p) >= Reach.MEMORY else _CACHED_COST
    b_cost = _PACKED_COST if packs_b else _DISTANT_B_COST if p.k * p.n * p.itemsize > _L2_SHARE_BYTES else _CACHED_COST
    nanoseconds, threads = _nanoseconds(p), get_num_threads()
    imbalance = _IMBALANCE * max(threads - 1, 1) * (1 + 3 * p.is_upper)
    while True:
        tasks = p.products * ceil_div(p.m, rows) * ceil_div(p.n, columns)
        options = []
        if rows > _ROW_UNIT:
            options.append((b_cost / rows, round_up(ceil_div(rows, 2), _ROW_UNIT), columns))
        if columns > panel_columns:
            options.append((a_cost / columns, rows, round_up(columns // 2, panel_columns)))
        if not options or nanoseconds / tasks < PARALLEL_NS or min(options)[0] > (imbalance + -tasks % threads) / tasks:
            return rows, columns
        _, rows, columns = min(options)


def _is_read_once(p: Product, panel_columns: int) -> bool:
    """Whether a large A meets one small panel. Its rows are then best read from end to end, a few at a time."""
    is_small = p.n <= panel_columns and p.k * round_up(p.n, p.lanes) * p.itemsize <= _L2_SHARE_BYTES
    return is_small and p.a_step == p.itemsize and p.k > MATMUL_BLOCK and _reach(p) == Reach.MEMORY


def _even_part(extent: int, limit: int, unit: int) -> int:
    return round_up(ceil_div(extent, ceil_div(extent, limit)), unit)
