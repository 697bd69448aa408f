"""Moves element-wise launches into matmuls: those that make a factor, and those that use the product."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from math import prod

from nuvec._compiler.fusion import item_touches, uses_of
from nuvec._compiler.language import (
    Buffer,
    CustomCall,
    FusedMap,
    Kernel,
    Launch,
    Matmul,
    Operand,
    Step,
    View,
)
from nuvec._core.base.layout import Layout
from nuvec._core.base.sizes import divides, estimate, is_symbolic
from nuvec._core.scalar.code import Instr, written_out

MIN_FACTOR = 1 << 14  # elements; a smaller factor is stored, which costs little and keeps kernels shared
_THIN, _SHORT_ROW, _FULL_ROW = 32, 4, 16
# A factor is computed again for each few hundred rows or columns of the other one, which bounds its instructions.
_CAST_WORK, _DEQUANTISING_WORK = 8, 48
_COMPUTED_ONCE, _COMPUTED_SELDOM = 256, 1024


def fuse_matmuls(
    steps: Sequence[Step],
    temporaries: Collection[Buffer],
    fusible: Mapping[Buffer, float],
    aliases: Mapping[Buffer, Buffer],
) -> list[Step]:
    """A temporary is a buffer that nothing outside these steps uses.

    `fusible` has the products of the matmuls that may change, with the most instructions of their epilogues.
    A write to one of the `aliases` changes its input too.
    """
    if fusible:
        steps = _small_maps_first(steps, temporaries)
        products = {at: _product(step).buffer for at, step in enumerate(steps) if isinstance(step, Matmul | CustomCall)}
        chosen = {at: fusible[product] for at, product in products.items() if product in fusible}
        steps = _with_epilogues(steps, chosen, temporaries, has_undo_records=bool(aliases))
        steps = _with_prologues(steps, {at for at in chosen if isinstance(steps[at], Matmul)}, temporaries, aliases)
    return [step for step in steps if not isinstance(step, Launch) or step.kernel.code]


def _product(step: Matmul | CustomCall) -> View:
    return step.out if isinstance(step, Matmul) else step.outputs[0]


def _small_maps_first(steps: Sequence[Step], temporaries: Collection[Buffer]) -> list[Step]:
    """What an epilogue would wait for, such as a norm's scale or the margins of an image, goes before the product."""
    ordered: list[Step] = []
    for step in steps:
        before, goes_first = ordered[-1] if ordered else None, False
        if isinstance(step, Launch) and isinstance(before, Matmul | CustomCall) and _is_fusible(step):
            (reads, writes), (factors, products) = item_touches(step), item_touches(before)
            is_free = products.isdisjoint(reads | writes) and all(b in temporaries and b not in factors for b in writes)
            goes_first = is_free and 4 * estimate(prod(step.extents)) <= estimate(_product(before).buffer.size)
        ordered.insert(len(ordered) - goes_first, step)
    return ordered


def _with_epilogues(
    steps: Sequence[Step], longest: Mapping[int, float], temporaries: Collection[Buffer], *, has_undo_records: bool
) -> list[Step]:
    """A launch moves up to the last step that it must follow, if that is a matmul whose product it reads.

    A call that stops must not have filled an undo record's places before its elements. So with such records, no launch
    passes one that can stop the call.
    """
    fused, readers, barrier = list(steps), uses_of(steps)[0], -1
    last_read: dict[Buffer, int] = {}
    last_write: dict[Buffer, int] = {}
    for at, step in enumerate(steps):
        reads, writes = item_touches(step)
        earliest = max(
            [barrier, *(last_write.get(b, -1) for b in reads | writes), *(last_read.get(b, -1) for b in writes)]
        )
        before = fused[earliest]
        fits = isinstance(step, Launch) and _length(step.kernel.code) <= longest.get(earliest, -1)
        if fits and isinstance(step, Launch) and isinstance(before, Matmul | CustomCall) and not before.epilogue:
            product = _product(before).buffer.root
            is_kept = readers[product] != [at] or product not in temporaries
            # It may fill the inside of a padded temporary, but no part of what may be a donated input.
            is_free = all(
                b.size == product.size or (estimate(b.size) > estimate(product.size) and b in temporaries)
                for b in writes
            )
            is_free = is_free and writes.isdisjoint(set.union(*item_touches(before)))
            if is_free and (both := _with_epilogue(before, step, is_kept)):
                fused[earliest], fused[at], at = both, _pruned(step, ()), earliest
        may_stop = isinstance(step, Launch) and any(instr.op in ("check", "loop") for instr in step.kernel.code)
        may_stop |= isinstance(step, CustomCall) and bool(step.failures)
        if not isinstance(step, Launch | Matmul | CustomCall) or (has_undo_records and may_stop):
            barrier = at
        last_read |= {buffer: max(at, last_read.get(buffer, at)) for buffer in reads}
        last_write |= dict.fromkeys(writes, at)
    return fused


def _with_epilogue(step: Matmul | CustomCall, launch: Launch, is_kept: bool) -> Step | None:
    (product, layout), code = _product(step), launch.kernel.code
    *_, m, n = layout.shape
    whole = Operand(product, Layout.dense(launch.extents).strides, 0)
    loads = [i for i, instr in enumerate(code) if instr.op == "load" and _root(launch, instr) is product.root]
    if (
        not _is_fusible(launch)
        or len(loads) != 1
        or code[loads[0]].args
        or launch.operands[code[loads[0]].attr][1:] != whole[1:]
    ):
        return None
    is_wide = n >= _FULL_ROW or n == 1 or (n > _SHORT_ROW and launch.kernel.rank > 1)
    if (n <= _FULL_ROW and m <= _FULL_ROW) or not is_wide or prod(launch.extents) != product.size:
        return None
    sums, operands = Buffer(product.dtype, product.size, "fused"), list(launch.operands)
    operands[code[loads[0]].attr] = whole._replace(buffer=sums)
    if is_kept:
        code += (Instr("store", product.dtype, (loads[0],), len(operands)),)
        operands.append(whole)
    epilogue = _by_rows(_rebuilt(launch, code, operands), n if n > 1 else m)
    out = View(sums, layout)
    step = step._replace(out=out) if isinstance(step, Matmul) else step._replace(outputs=[out])
    return epilogue and step._replace(epilogue=epilogue, lines=_lines(step, launch))


def _with_prologues(
    steps: Sequence[Step], products: Collection[int], temporaries: Collection[Buffer], aliases: Mapping[Buffer, Buffer]
) -> list[Step]:
    """A stored factor is computed where it is read instead, if every step that reads it is a matmul that can."""
    fused, (reads, writes) = list(steps), uses_of(steps)
    for buffer, (source, *others) in list(writes.items()):
        launch, readers = fused[source], reads[buffer]
        if others or not readers or estimate(buffer.size) < MIN_FACTOR or buffer not in temporaries:
            continue
        if not isinstance(launch, Launch) or not _is_fusible(launch) or not all(at in products for at in readers):
            continue
        stores = [i for i, instr in enumerate(launch.kernel.code) if instr.op == "store"]
        own = [i for i in stores if _root(launch, launch.kernel.code[i]) is buffer]
        prologue = _pruned(launch, own)
        sources = (aliases.get(read, read).root for read in item_touches(prologue)[0])
        overwritten = (source <= at <= readers[-1] for read in sources for at in writes[read])
        if len(own) > 1 or any(overwritten):
            continue
        changed = {at: _with_prologue(fused[at], prologue, buffer) for at in readers}
        if all(changed.values()):
            fused[source] = _pruned(launch, [i for i in stores if i not in own])
            for at, step in changed.items():
                fused[at] = step or fused[at]
    return fused


def _with_prologue(step: Step, launch: Launch, buffer: Buffer) -> Matmul | None:
    assert isinstance(step, Matmul)
    *operands, target = launch.operands
    if target[1:] != (Layout.dense(launch.extents).strides, 0) or prod(launch.extents) != buffer.size:
        return None
    unstored = Buffer(buffer.dtype, buffer.size, "fused")
    launch = launch._replace(operands=(*operands, target._replace(buffer=unstored)))
    factors, prologues, (*_, m, n) = [step.a, step.b], list(step.prologues), step.out.layout.shape
    for side, (own, other) in enumerate([(m, n), (n, m)]):
        layout = factors[side].layout
        if factors[side].buffer.root is buffer and not step.shifts[side]:
            length = _row_length(layout)
            is_worth_it = length and own > _THIN and _is_cheap(launch, estimate(other))
            if not is_worth_it or not (prologue := _by_rows(launch, length)) or not _gathers_rows(prologue):
                return None
            factors[side], prologues[side] = View(unstored, layout), prologue
    step = step._replace(a=factors[0], b=factors[1], prologues=tuple(prologues), lines=_lines(step, launch))
    return None if buffer in item_touches(step)[0] else step


def _row_length(factor: Layout) -> int:
    """The length of the buffer's rows, if each matrix is a window of them. Otherwise 0."""
    (step, width), (length, height) = sorted(zip(factor.strides[-2:], factor.shape[-2:], strict=True))
    if step != 1 or factor.offset or min(factor.strides) < 0 or min(width, height) < _FULL_ROW:
        return 0
    left = sum(
        stride % length * (extent - 1) for stride, extent in zip(factor.strides[:-2], factor.shape, strict=False)
    )
    return length if left + width <= length else 0


def _is_cheap(launch: Launch, other_extent: int) -> bool:
    work = written_out([i for i in launch.kernel.code if i.op not in ("load", "store", "literal", "position")])
    *read, written = (buffer.dtype.itemsize for buffer, strides, _ in launch.operands if buffer and 0 not in strides)
    if work > _CAST_WORK:  # only worth it to read fewer bytes
        return work <= _DEQUANTISING_WORK and sum(read) < written and other_extent <= _COMPUTED_SELDOM
    return sum(read) <= written or other_extent <= _COMPUTED_ONCE


def _gathers_rows(fused: FusedMap) -> bool:
    """Whether every gather picks whole rows, and the row's inner axes are powers of two."""
    (kernel, extents, operands, *_), moves = fused.launch, list[bool]()
    for op, _, args, attr in kernel.code:
        moves.append(any(moves[arg] for arg in args))
        if op in ("rare", "call") or (op == "load" and moves[-1]):
            return False
        moves[-1] |= op in ("load", "position") and any(operands[attr].strides[-fused.row_axes :])
    return not any(
        is_symbolic(extent) or extent & (extent - 1) for extent in extents[kernel.rank - fused.row_axes + 1 :]
    )


def _length(code: Sequence[Instr]) -> int:
    return sum(_length(instr.attr) if instr.op in ("rare", "call") else instr.op != "literal" for instr in code)


def _is_fusible(launch: Launch) -> bool:
    code = launch.kernel.code
    return launch.kernel.mode == "map" and not any(i.op == "check" or (i.op == "store" and i.args[1:]) for i in code)


def _by_rows(launch: Launch, length: int) -> FusedMap | None:
    """The launch with an axis split where need be, so that its last axes make rows of this length."""
    if any(operand.strides[-1] not in (0, 1) for operand in launch.operands):
        return None
    extents, axis = launch.extents, launch.kernel.rank - 1
    while axis and divides(extents[axis], length) and length > 1:
        length, axis = length // extents[axis], axis - 1
    if not divides(length, extents[axis]):
        return None
    row_axes = len(extents) - axis - (length == 1)
    if length > 1:
        extents = (*extents[:axis], extents[axis] // length, length, *extents[axis + 1 :])
        split = [(*o.strides[:axis], o.strides[axis] * length, *o.strides[axis:]) for o in launch.operands]
        operands = [o._replace(strides=strides) for o, strides in zip(launch.operands, split, strict=True)]
        launch = _rebuilt(launch._replace(extents=extents), launch.kernel.code, operands)
    return FusedMap(launch, row_axes) if row_axes == 1 or extents[-1] >= _SHORT_ROW else None


def _lines(step: Matmul | CustomCall, launch: Launch) -> tuple[str, ...]:
    return tuple(dict.fromkeys(step.lines + launch.lines))


def _root(launch: Launch, access: Instr) -> Buffer:
    buffer: Buffer | None = launch.operands[access.attr].buffer
    assert buffer is not None
    return buffer.root


def _rebuilt(launch: Launch, code: Sequence[Instr], operands: Sequence[Operand]) -> Launch:
    kernel = Kernel("map", len(launch.extents), tuple(operand.access() for operand in operands), tuple(code))
    return launch._replace(kernel=kernel, operands=tuple(operands))


def _pruned(launch: Launch, stores: Collection[int]) -> Launch:
    """The launch with only these stores, and what they need. Operands are numbered in the order of their use."""
    old, live = launch.kernel.code, set(stores)
    for i in reversed(range(len(old))):
        if i in live:
            live.update(old[i].args)
    places = {i: place for place, i in enumerate(sorted(live))}
    numbers: dict[int, int] = {}
    code = []
    for op, dtype, args, attr in map(old.__getitem__, places):
        attr = numbers.setdefault(attr, len(numbers)) if op in ("load", "store", "position") else attr
        code.append(Instr(op, dtype, tuple(places[arg] for arg in args), attr))
    return _rebuilt(launch, code, [launch.operands[number] for number in numbers])
