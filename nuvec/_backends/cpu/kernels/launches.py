"""Chooses how each launch is vectorised and shared between threads, and lists its arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import product
from math import prod

import attrs

from nuvec._backends.cpu.kernels.loads import has_free_masks
from nuvec._backends.cpu.kernels.vectors import scatters, tiles
from nuvec._backends.cpu.kernels.vectors.columns import column_depth, columns_module, columns_scratch_bytes
from nuvec._backends.cpu.kernels.vectors.passes import Level, row_offset_code, split_passes
from nuvec._backends.cpu.kernels.vectors.printer import VectorSchedule
from nuvec._backends.cpu.kernels.vectors.rows import row_blocks_module, rows_module, rows_scratch_bytes
from nuvec._backends.cpu.kernels.vectors.short_axes import NEAR, find_strands, unrolled
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import BALANCED, MAX_SCRATCH_BYTES, PARALLEL_NS, Call
from nuvec._backends.cpu.runtime.threads import get_num_threads
from nuvec._backends.cpu.target import target
from nuvec._compiler.language import Buffer, Kernel, Launch, Stride, touched
from nuvec._core.base.layout import ceil_div, next_power_of_two, round_up
from nuvec._core.base.sizes import divides, estimate, estimates, is_at_most, is_symbolic
from nuvec._core.scalar.code import written_out
from nuvec._core.scalar.orders import LANES

_PIECE = 2048  # elements of a long row that make one task
_COLUMN_PIECE_BYTES = (128, 4096)  # the unit, which holds whole vectors, and the most
_NARROW_BYTES = 1024
_BLOCKED_ROW = 160  # elements; a longer row has enough independent work
_MANY_ROWS = 1 << 10  # so many short ones repay a kernel for their length, whose tail needs no masks
_FEW_LANES = 16  # a sum of no more elements would spend most of its time on folding the 64 lanes
_CACHED_BYTES = 1 << 20  # by each core
_DISTANT_BYTES = 1 << 19
_HEAVY_INSTRUCTIONS = 16  # such a body has long dependency chains
_LONG_INSTRUCTIONS = 200  # but this one would run out of registers
_GATHER_INSTRUCTIONS = 24  # so would an index and its check, with their 64-bit lanes, so they do not count
_PADDING = 1.1  # what wider vectors may add to a row
_MIN_TILED, _MAX_TILES = 1 << 11, 8
_MIN_SORTED = 1 << 15  # elements of a scatter; fewer do not repay two kernels
_SCATTERED_PIECE = 512  # elements; with shorter parts of rows, threads contend for the cache lines between them
_SCATTERED_NS, _SORTING_NS = 0.25, 7  # for an element, and for a row
_MISS_NS = {_DISTANT_BYTES: 2, 1 << 23: 10}  # what a target of over so many bytes adds to each row


def launch_call(launch: Launch, address: Callable[[Buffer, int], int]) -> Call:
    launch = unrolled(launch, native_lanes(launch.kernel)) if _shuffles() else launch
    launch, transposed = _transposed(_with_many_rows(launch))
    kernel, (*outer, length) = launch.kernel, launch.extents
    piece = tiles.TILE_COLUMNS if transposed else _piece(launch)
    schedule = _schedule(launch, piece, transposed)
    args, pieces = launch_arguments(launch, address) + [piece] * schedule.is_cut, ceil_div(length, piece or length)
    if kernel.mode == "columns":
        module, rows = columns_module, prod(outer[:-1])
        scratch = columns_scratch_bytes(kernel, schedule, outer[-1], piece)
    elif transposed:
        rows = prod(outer[:-1]) * ceil_div(outer[-1], tiles.TILE_ROWS)
        module, scratch = tiles.tiles_module, len(transposed) * tiles.TILE_BYTES
    elif height := schedule.block_rows:
        rows = prod(outer[:-1]) * ceil_div(outer[-1], height)
        module, scratch = row_blocks_module, height * rows_scratch_bytes(kernel, length)
    else:
        module, rows, scratch = rows_module, prod(outer), rows_scratch_bytes(kernel, length)
    return Call(routine(module, kernel, schedule), args, rows * pieces, launch_time(launch), scratch)


def launch_arguments(launch: Launch, address: Callable[[Buffer, int], int]) -> list[int]:
    args = list(launch.extents)
    for (buffer, strides, offset), access in zip(launch.operands, launch.kernel.accesses, strict=True):
        args.append(offset if buffer is None else address(buffer, offset))
        args += strides[:-1] if access.moves_outer else ()
        args += strides[-1:] if access.inner is Stride.ANY else ()
    return args


def scatter_calls(launch: Launch, address: Callable[[Buffer, int], int]) -> list[Call]:
    """By columns if rows are long enough for all threads, or if sorting them would cost more than threads gain."""
    by_rows = _with_unit_axis(launch) if launch.kernel.ordered_axes == launch.kernel.rank else launch
    kernel, (*outer, length), threads = by_rows.kernel, by_rows.extents, get_num_threads()
    args, rows = launch_arguments(by_rows, address), prod(outer)
    target, (*_, step), _ = by_rows.operands[kernel.code[-1].attr]
    assert target is not None
    per_row = 1 + estimate(length) * _SCATTERED_NS
    per_row += sum(ns for size, ns in _MISS_NS.items() if estimate(target.nbytes) > size)
    pieces = min(threads, max(1, estimate(length) // (_SCATTERED_PIECE if step == 1 else LANES // 2)))
    can_sort = kernel.ordered_axes == len(outer) and row_offset_code(kernel, len(kernel.code) - 1)
    if (
        can_sort
        and estimate(rows * length) >= _MIN_SORTED
        and (per_row + _SORTING_NS) / threads < BALANCED * per_row / pieces
    ):
        factor = ((threads << scatters.OWNER_SHIFT) - 1) // (target.size - (length - 1) * step)
        spec, calls = (kernel, _schedule(by_rows, 0, ())), []
        most = MAX_SCRATCH_BYTES // scatters.BATCH_BYTES * scatters.BATCH_ROWS
        for first in range(0, ceil_div(rows, most) * most, most):
            some = min(most, rows - first)
            batches, words = ceil_div(some, scatters.BATCH_ROWS), [*args, first, first + some, threads, factor]
            scratch = batches * scatters.BATCH_BYTES
            calls.append(Call(routine(scatters.sorting_module, *spec), words, batches, some * _SORTING_NS, scratch))
            calls.append(
                Call(routine(scatters.by_places_module, *spec), [*args, batches], threads, some * per_row, scratch)
            )
        return calls
    if by_rows is not launch and estimate(rows) >= _MANY_ROWS:
        code = routine(scatters.elements_module, launch.kernel, VectorSchedule(0))
        return [Call(code, launch_arguments(launch, address), 1, rows * per_row)]
    piece = round_up(ceil_div(length, pieces), LANES // 2)
    code = routine(scatters.by_columns_module, kernel, _schedule(by_rows, piece, ()))
    return [Call(code, [*args, piece], ceil_div(length, piece), launch_time(by_rows))]


def _with_unit_axis(launch: Launch) -> Launch:
    """Each element becomes a row."""
    operands = tuple(operand._replace(strides=(*operand.strides, 0)) for operand in launch.operands)
    kernel = attrs.evolve(launch.kernel, rank=launch.kernel.rank + 1, accesses=tuple(o.access() for o in operands))
    return launch._replace(kernel=kernel, extents=(*launch.extents, 1), operands=operands)


def _transposed(launch: Launch) -> tuple[Launch, tuple[int, ...]]:
    """The launch with the axis along which its transposed operands lie closest last but one, and those operands."""
    kernel, extents, operands = launch.kernel, launch.extents, launch.operands
    if kernel.mode != "map" or estimate(prod(extents)) < _MIN_TILED or extents[-1] <= 4:
        return launch, ()
    loads = {instr.attr for instr in kernel.code if instr.op == "load"}
    others = {instr.attr for instr in kernel.code if instr.op == "store" or (instr.op == "load" and instr.args)}
    inner = {number: abs(estimate(operands[number].strides[-1])) for number in sorted(loads - others)}
    far = [number for number, stride in inner.items() if stride > NEAR]
    widest = 2 * NEAR if all(inner[number] >= LANES for number in far) else NEAR
    for step, axis in product(range(1, widest + 1), reversed(range(kernel.rank - 1))) if far else ():
        found = [
            number for number in far if is_at_most(own := operands[number].strides[axis], step) and abs(own) == step
        ]
        if found and extents[axis] > 4:
            return _with_rows_along(launch, axis), tuple(found[:_MAX_TILES])
    return launch, ()


def _with_many_rows(launch: Launch) -> Launch:
    """Short rows share their steps with those that follow, of which a short axis has too few."""
    extents = estimates(launch.extents)
    if launch.kernel.mode not in ("map", "rows") or len(extents) < 3 or prod(extents) < _MIN_TILED:
        return launch
    is_better = extents[-1] <= LANES // 4 and extents[-2] <= NEAR and extents[-3] > 2 * extents[-2]
    return _with_rows_along(launch, len(extents) - 3) if is_better else launch


def _with_rows_along(launch: Launch, axis: int) -> Launch:
    order = [*range(axis), *range(axis + 1, launch.kernel.rank - 1), axis, -1]
    moved = tuple(o._replace(strides=tuple(o.strides[a] for a in order)) for o in launch.operands)
    return launch._replace(extents=tuple(launch.extents[a] for a in order), operands=moved)


def _piece(launch: Launch) -> int:
    """The length of the tasks that rows are cut into, or 0."""
    kernel, length = launch.kernel, launch.extents[-1]
    if kernel.mode == "columns":
        return _column_piece(launch)
    return _PIECE if kernel.mode == "map" and length > 1 and (kernel.rank == 1 or estimate(length) > 2 * _PIECE) else 0


def _column_piece(launch: Launch) -> int:
    """The one with which the busiest thread ends first. Each row of a piece costs about half a unit more."""
    unit, most = (size // _element_bytes(launch.kernel) for size in _COLUMN_PIECE_BYTES)
    rows, length = estimates((prod(launch.extents[:-2]), launch.extents[-1]))
    threads = min(get_num_threads(), 1 + int(estimate(launch_time(launch)) / PARALLEL_NS))

    def time(piece: int) -> int:
        return ceil_div(rows * ceil_div(length, piece), threads) * (min(piece, length) + unit // 2)

    return min(range(unit, min(most, round_up(length, unit)) + 1, unit), key=time)


def _shuffles() -> bool:
    """Whether elements that lie a few apart can be moved by masked vectors."""
    return target().has("avx2")


@lru_cache(256)
def _element_bytes(kernel: Kernel) -> int:
    """The size of the elements that most of the work is on."""
    levels = split_passes(kernel).levels
    dtypes = [instr.dtype for instr, level in zip(kernel.code, levels, strict=True) if level is Level.ELEMENT]
    floats = [dtype.itemsize for dtype in dtypes if dtype.kind == "f"]
    return max([4, *(floats or (instr.dtype.itemsize for instr in kernel.code if instr.op == "store"))])


def native_lanes(kernel: Kernel) -> int:
    return target().vector_bytes // _element_bytes(kernel)


def _schedule(launch: Launch, piece: int, transposed: tuple[int, ...]) -> VectorSchedule:
    kernel, length = launch.kernel, launch.extents[-1]
    if length == 1 or (not transposed and _walks_columns(launch)):
        return VectorSchedule(0, is_cut=piece > 0, alike=_stencil_operands(launch))
    native = native_lanes(kernel)
    strands = find_strands(launch, transposed) if _shuffles() else ()
    interleaves = any(strand and strand.step > 1 for strand in strands)
    is_long = interleaves or written_out(kernel.code) > _LONG_INSTRUCTIONS
    is_many_short = is_at_most(length, LANES) and estimate(prod(launch.extents[:-1])) >= _MANY_ROWS
    is_fixed = is_many_short and not has_free_masks()
    if (kernel.rank == 1 or kernel.mode == "ordered") and estimate(length) <= _PIECE and not is_fixed:
        length = LANES + 1  # it often follows the batch, and one form serves all these lengths
    lanes = native if is_long else widened_lanes(kernel, estimate(length), native)
    is_blocked = kernel.mode == "rows" and kernel.rank > 1 and length <= _BLOCKED_ROW
    may_overlap = not (is_fixed or transposed or has_free_masks() or is_symbolic(length))
    if is_symbolic(length):
        length = 2 * LANES * lanes + (not divides(lanes, length))  # likewise
    reached = next_power_of_two(length) if is_many_short else _FEW_LANES if lanes < length <= _FEW_LANES else LANES
    has_tail = length % lanes != 0
    overlaps = has_tail and length > lanes and may_overlap and _may_redo(launch)
    has_tail &= not overlaps
    whole = (o.buffer for o in launch.operands if o.buffer and o.strides[-1] == 1 and 0 not in o.strides)
    streamed = min(sum(estimate(x.nbytes) for x in whole), estimate(prod(launch.extents)) * 4 * len(launch.operands))
    distant = () if transposed else _distant_loads(launch)
    return VectorSchedule(
        lanes,
        has_body=not has_tail or (length > lanes and (interleaves or not has_free_masks())),
        has_tail=has_tail,
        overlaps=overlaps,
        length=length if is_fixed and has_tail else 0,
        is_cut=piece > 0,
        is_short=kernel.mode == "rows" and length <= lanes < LANES,
        sum_lanes=max(lanes, reached) if kernel.mode == "rows" else LANES,
        block_rows=native if is_blocked else 0,
        prefetches=streamed > _CACHED_BYTES * get_num_threads(),
        is_narrow=kernel.mode == "columns" and estimate(piece) * _element_bytes(kernel) <= _NARROW_BYTES,
        depth=column_depth(kernel, launch.extents) if kernel.mode == "columns" and not distant else 1,
        strands=strands,
        transposed=transposed,
        distant=distant,
        alike=() if transposed else _stencil_operands(launch),
    )


def _stencil_operands(launch: Launch) -> tuple[int, ...]:
    """Those of a map that are shifted windows of one array, if there are enough to run out of registers."""
    moving = [
        (o.buffer, o.strides) if o.buffer and o.strides[-1] and o.strides != (1,) else None for o in launch.operands
    ]
    most = max(filter(None, moving), key=moving.count, default=None)
    is_stencil = launch.kernel.mode == "map" and most is not None and moving.count(most) > 3
    return tuple(number for number, own in enumerate(moving) if own == most) if is_stencil else ()


def _walks_columns(launch: Launch) -> bool:
    """Whether it is a map that does little but move elements that lie far apart, as on a stencil's edges. Vectors
    would be no faster, and take ten times as long to compile.
    """
    far = sum(abs(estimate(operand.strides[-1])) > LANES // 4 for operand in launch.operands if operand.buffer)
    return launch.kernel.mode == "map" and far > 3 and written_out(launch.kernel.code) <= 10 * far


def _may_redo(launch: Launch) -> bool:
    """Whether it is a map over many rows that reads nothing of what it writes, so that a point may run twice."""
    reads, writes = ([(buffer.root.home, buffer.root.place) for buffer in side] for side in touched(launch))
    return launch.kernel.mode == "map" and launch.kernel.rank > 1 and not any(place in reads for place in writes)


def widened_lanes(kernel: Kernel, length: int, native: int) -> int:
    """The lanes of several vectors at once, whose chains of dependent steps overlap, if the row can fill them."""
    heavy = _HEAVY_INSTRUCTIONS + _GATHER_INSTRUCTIONS * _gathers(kernel)
    if kernel.mode == "rows":
        most, may_pad = min(LANES, 4 * native), kernel.rank == 1
    elif kernel.mode == "map" and written_out(kernel.code) > heavy:
        most, may_pad = native * target().vector_registers // 8, length >= 16 * native
    elif kernel.mode in ("columns", "ordered"):
        most, may_pad = native * (2 if len(split_passes(kernel).passes[0].reductions) <= 3 else 1), False
    else:
        return native
    lanes = native
    while lanes < min(length, most) and (may_pad or round_up(length, 2 * lanes) <= _PADDING * round_up(length, native)):
        lanes *= 2
    return lanes


@lru_cache(256)
def _gathers(kernel: Kernel) -> int:
    levels = split_passes(kernel).levels
    return sum(op == "load" and levels[args[0]] is Level.ELEMENT for op, _, args, _ in kernel.code if args)


def _distant_loads(launch: Launch) -> tuple[int, ...]:
    """Those of rows that a varying index picks from an array that is not in the core's caches."""
    found = []
    for i, instr in enumerate(launch.kernel.code):
        if instr.op == "load" and instr.args and launch.kernel.rank > 1:
            buffer, strides, _ = launch.operands[instr.attr]
            if (
                buffer
                and estimate(buffer.nbytes) > _DISTANT_BYTES
                and strides[-2:] == (0, 1)
                and row_offset_code(launch.kernel, i)
            ):
                found.append(i)
    return tuple(found)


def launch_time(launch: Launch) -> float:
    """Rough nanoseconds on one core."""
    kernel = launch.kernel
    per_vector = 0.25 * written_out(kernel.code) + 4 * _gathers(kernel)
    streams = {operand.buffer for operand in launch.operands if operand.strides[-1] == 1}  # a stencil reads one
    per_vector += len(streams - {None}) + 8 * sum(a.inner is Stride.ANY for a in kernel.accesses if a.dtype)
    vectors = ceil_div(launch.extents[-1] * _element_bytes(kernel), target().vector_bytes)
    return prod(launch.extents[:-1]) * (vectors * per_vector + 3)
