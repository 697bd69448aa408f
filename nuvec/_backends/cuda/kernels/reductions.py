"""Row and column kernels, in the order of `nuvec._core.scalar.orders`. An empty lane holds the neutral value."""

from __future__ import annotations

from math import gcd, prod

from nuvec._backends.cuda.kernels.body import Body, Site
from nuvec._backends.cuda.kernels.builder import WARP, KernelCall
from nuvec._compiler.language import Launch
from nuvec._core.base.layout import ceil_div, next_power_of_two, round_up
from nuvec._core.scalar.arithmetic import combine
from nuvec._core.scalar.code import Instr
from nuvec._core.scalar.orders import LANES
from nuvec._kernels.builder import Value

_THREADS = 256
_SHORT_ROW_PACK = 4
_MAX_ROW_PACK = 16
_CHAINED_AT_ONCE = 16
_COLUMN_PACK = 16
_MAX_COLUMN_LANES = 8  # whose running results one thread keeps
_BUSY_THREADS = 1 << 16


def rows_call(launch: Launch, site: Site) -> KernelCall:
    """A row is read once and stays in the registers of a team of threads: part of a warp, a warp or a block.

    Lanes and teams beyond the end repeat the last element. That is harmless, since no row kernel works in place.
    """
    body, (*outer, length) = Body.of_kernel("rows_kernel", launch, site), launch.extents
    builder, rows, padded = body.builder, prod(outer), next_power_of_two(length)
    team = max(1, min(WARP, padded // _SHORT_ROW_PACK), padded // _MAX_ROW_PACK)
    teams = _THREADS // team if team <= WARP else 1
    if padded >= 8 * LANES:  # a few lengths share a kernel, and little of it is padding
        padded = round_up(length, max(team, padded // 8))
    seat, member = builder.thread.divmod(team)
    row = (builder.block_number * teams + seat).min(builder.argument(rows - 1))
    columns, last = member.steps(team, padded // team), builder.argument(length - 1)
    is_beyond = last < columns if length < padded else None
    body.go_to([*builder.unravel(row, outer), columns if is_beyond is None else is_beyond.select(last, columns)])
    widest = max((instr.dtype.itemsize for instr in body.code if instr.op == "reduce"), default=0)
    for number, instr in enumerate(body.code):
        if instr.op == "reduce":
            pack = body.values[instr.args[0]]
            pack = pack.spread(columns.lanes) if is_beyond is None else is_beyond.select(body.neutral(instr), pack)
            if team <= WARP:
                body.values[number] = _reduce_in_warp(body, instr, pack, team)
            else:
                body.values[number] = _reduce_in_block(body, instr, pack, columns, padded, widest)
        elif instr.op == "store" and launch.operands[instr.attr].strides[-1] == 0:
            with builder.when(member.eq(0)):
                body.emit([number])
        else:
            body.emit([number])
    return builder.finish(ceil_div(rows, teams), team * min(rows, teams))


def _chain(body: Body, reduction: Instr, pack: Value, width: int, total: Value | None = None) -> Value:
    """Combine successive parts of a pack, in order."""
    for start in range(0, pack.lanes, width):
        total = pack.part(start, width) if total is None else combine(reduction.attr, total, pack.part(start, width))
    assert total is not None
    return total


def _fold(body: Body, reduction: Instr, pack: Value) -> Value:
    while half := pack.lanes // 2:
        pack = combine(reduction.attr, pack.part(0, half), pack.part(half, half))
    return pack.lane(0)


def _reduce_in_warp(body: Body, reduction: Instr, pack: Value, team: int) -> Value:
    """Member m has the lanes m, m + team, ..., so the first folds are within a thread and the rest are shuffles."""
    total = _fold(body, reduction, _chain(body, reduction, pack, min(pack.lanes, LANES // team)))
    while team := team // 2:
        total = combine(reduction.attr, total, body.builder.effect("shuffle_xor", total.dtype, [total], team))
    return total


def _reduce_in_block(body: Body, reduction: Instr, pack: Value, columns: Value, padded: int, widest: int) -> Value:
    """A lane's chain cannot be split, so the row goes through shared memory to the first warp."""
    builder, row_bytes = body.builder, padded * widest
    at_once = gcd(padded // WARP, _CHAINED_AT_ONCE)
    shared, result = builder.shared(row_bytes + 8, reduction.dtype), row_bytes // reduction.dtype.itemsize
    shared.store(columns, pack)
    builder.barrier()
    with builder.when(builder.thread < WARP):
        lanes = builder.variable(body.neutral(reduction).spread(LANES // WARP))
        with builder.loop(builder.thread, padded, WARP * at_once) as start:
            lanes.set(_chain(body, reduction, shared.load(start.steps(WARP, at_once)), LANES // WARP, lanes.get()))
        total = _reduce_in_warp(body, reduction, lanes.get(), WARP)
        with builder.when(builder.thread.eq(0)):
            shared.store(result, total)
    builder.barrier()
    return shared.load(result)


def columns_call(launch: Launch, site: Site) -> KernelCall:
    """Neighbouring threads take neighbouring columns. The fewer there are, the more threads share a column's lanes."""
    body, (*outer, length, width) = Body.of_kernel("columns_kernel", launch, site), launch.extents
    builder, columns = body.builder, prod(outer) * width
    reduced, reduction = next((number, instr) for number, instr in enumerate(body.code) if instr.op == "reduce")
    lanes = min(LANES, next_power_of_two(length))
    team = max(1, lanes // _MAX_COLUMN_LANES)
    while lanes == LANES and team < WARP and team * columns < _BUSY_THREADS:
        team *= 2
    at_once = min(_COLUMN_PACK, next_power_of_two(length) // team)
    teams = min(columns, _THREADS // team)
    member, seat = builder.thread.divmod(builder.argument(teams))
    column = (builder.block_number * (_THREADS // team) + seat).min(builder.argument(columns - 1))
    *leading, across = builder.unravel(column, [*outer, width])
    totals, last = builder.variable(body.neutral(reduction).spread(lanes // team)), builder.argument(length - 1)
    with builder.loop(member, builder.argument(length), team * at_once) as start:
        rows = start.steps(team, at_once)
        is_beyond = last < rows
        body.go_to([*leading, is_beyond.select(last, rows), across])
        body.emit(range(reduced))
        pack = is_beyond.select(body.neutral(reduction), body.values[reduction.args[0]])
        totals.set(_chain(body, reduction, pack, lanes // team, totals.get()))
    total = _fold(body, reduction, totals.get())
    if team > 1:
        shared = builder.shared(_THREADS * reduction.dtype.itemsize, reduction.dtype)
        shared.store(builder.thread, total)
        builder.barrier()
        builder.return_if(member.ne(0))
        total = _fold(body, reduction, shared.load(seat.steps(builder.argument(teams), team)))
    body.values[reduced] = total
    body.go_to([*leading, None, across])
    body.emit(range(reduced + 1, len(body.code)))
    return builder.finish(ceil_div(columns, teams), team * teams)
