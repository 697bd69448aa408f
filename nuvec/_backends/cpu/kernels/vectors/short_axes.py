"""Very short axes, such as the coordinates of points. One is unrolled, so that vectors run across rows.

Its elements then lie a few apart, like those of a slice with a step. Whole vectors and shuffles move such strands
several times faster than a gather.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

from nuvec._backends.cpu.ir import Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.loads import has_free_masks
from nuvec._backends.cpu.kernels.vectors.passes import Level, split_passes
from nuvec._compiler.language import Kernel, Launch, Mode, Operand
from nuvec._core.base.dtypes import DType
from nuvec._core.base.sizes import estimate, estimates, formula, is_at_most, plain
from nuvec._core.scalar.arithmetic import combine
from nuvec._core.scalar.code import Code, Scalar
from nuvec._core.scalar.orders import reduce_in_order

_MAX_STEP = 12  # elements this far apart are loaded together and shuffled into their vectors
NEAR = 4  # elements this far apart still share cache lines
_MIN_POINTS = 1 << 13  # fewer do not repay a kernel for this one extent
_POINTS_PER_INSTRUCTION, _INSTRUCTIONS = 64, (300, 1500)  # more work repays more code, within these bounds
_FEW_ROWS, _MAX_ROWS, _MANY_POINTS = 3, 16, 1 << 19


def unrolled(launch: Launch, lanes: int) -> Launch:
    """`lanes` is the length of the target's vectors."""
    while (axis := _short_axis(launch, lanes)) is not None:
        launch = _without_axis(launch, axis)
    return launch


def _short_axis(launch: Launch, lanes: int) -> int | None:
    kernel, extents = launch.kernel, estimates(launch.extents)
    if kernel.mode not in ("map", "rows", "columns") or kernel.rank < 2 or prod(extents) < _MIN_POINTS:
        return None
    *_, rows, length = extents
    budget = min(max(_INSTRUCTIONS[0], prod(extents) // _POINTS_PER_INSTRUCTION), _INSTRUCTIONS[1])
    repeated = split_passes(kernel).levels.count(Level.ELEMENT)
    longest = max(8, lanes * 3 // 4) if kernel.mode == "rows" else max(4, lanes // 2)
    unrolls_next = kernel.rank > 2 and rows <= 4 and rows * length <= _MAX_STEP
    has_many_rows = rows > 2 * length or unrolls_next
    is_short = is_at_most(launch.extents[-1], longest) and length * repeated <= budget
    if is_short and has_many_rows and _loads_across_rows(launch):
        return kernel.rank - 1
    # Such a count often follows the batch.
    is_few = is_at_most(launch.extents[-2], _MAX_ROWS if prod(extents) >= _MANY_POINTS else _FEW_ROWS)
    if kernel.mode == "columns" and is_few and rows * repeated <= _INSTRUCTIONS[0]:
        return kernel.rank - 2
    return None


def _loads_across_rows(launch: Launch) -> bool:
    """Whether no row that is loaded or stored whole would have to be gathered or scattered."""
    for instr in launch.kernel.code:
        if instr.op in ("load", "store"):
            *_, step, inner = launch.operands[instr.attr].strides
            is_indexed = len(instr.args) > (instr.op == "store")
            if inner == 1 and (is_indexed or not -1 <= estimate(step) <= _MAX_STEP):
                return False
    return True


def _without_axis(launch: Launch, axis: int) -> Launch:
    kernel, extent = launch.kernel, launch.extents[axis]
    reduces_it = axis == kernel.rank - (2 if kernel.mode == "columns" else 1)
    code, operands, stores = Code(), list[Operand](), dict[tuple[int, ...], tuple[list[Scalar], int]]()
    numbers: dict[object, int] = {}
    values: list[list[Scalar]] = []

    def place(number: int, index: int) -> int:
        buffer, strides, offset = launch.operands[number]
        operand = Operand(buffer, strides[:axis] + strides[axis + 1 :], offset + index * strides[axis])
        key = operand if buffer else (number, operand)  # run-time integers stay apart, so their values alter no code
        if key not in numbers:
            numbers[key] = len(operands)
            operands.append(operand)
        return numbers[key]

    for op, dtype, sources, attr in kernel.code:
        if op == "reduce" and reduces_it:
            values.append([reduce_in_order(values[sources[0]], partial(combine, attr))] * extent)
            continue
        values.append([])
        for index in range(extent):
            args = [values[source][index] for source in sources]
            if op == "store":  # all loads come first, since the kernel may work in place
                number = place(attr, index)
                stores[number, *(arg.index for arg in args[1:])] = args, number
            else:
                values[-1].append(
                    code.pure(op, dtype, args, place(attr, index) if op in ("load", "position") else attr)
                )
    for args, number in stores.values():
        code.effect("store", args[0].dtype, args, number)
    mode: Mode = "map" if reduces_it else "rows"
    shorter = Kernel(mode, kernel.rank - 1, tuple(operand.access() for operand in operands), tuple(code.instrs))
    return launch._replace(
        kernel=shorter, extents=launch.extents[:axis] + launch.extents[axis + 1 :], operands=tuple(operands)
    )


class Strand(NamedTuple):
    """Every `step`th element, from `phase` elements behind the place of the operand `first`."""

    step: int
    first: int
    phase: int


def find_strands(launch: Launch, skipped: Collection[int]) -> tuple[Strand | None, ...]:
    """By operand. Those that interleave, like the x, y and z of points, have the same `first`."""
    alike, strands = defaultdict(list), {}
    for number, (buffer, strides, offset) in enumerate(launch.operands):
        if buffer is None or number in skipped:
            continue
        if strides[-1] == -1:
            strands[number] = Strand(-1, number, 0)
        elif is_at_most(strides[-1], _MAX_STEP) and strides[-1] > 1:
            alike[buffer, tuple(map(formula, strides)), strides[-1]].append((offset, number))  # a hash would fix sizes
    for (*_, step), places in alike.items():
        places.sort()
        while places:
            start, first = places[0]
            bundle = [(offset, number) for offset, number in places if offset < start + step]
            places = places[len(bundle) :]
            if step <= NEAR * len(bundle):
                strands |= {number: Strand(step, first, plain(offset - start)) for offset, number in bundle}
    return tuple(map(strands.get, range(len(launch.operands))))


def load_strands(
    start: Value, step: int, phases: Sequence[int], dtype: DType, lanes: int, mask: Value | None
) -> list[Value]:
    if step < 0:
        return [scalar_ops.load_backwards(start, dtype, lanes, mask)]
    span, picks = (lanes - 1) * step + max(phases) + 1, [range(phase, lanes * step, step) for phase in phases]
    if mask is not None or span == lanes * step:
        wanted = None if mask is None else _spread(start, step, phases, lanes, mask)
        return list(map(scalar_ops.load(start, dtype, lanes * step, wanted).shuffle, picks))
    # Masks are slow on many CPUs. The gaps may be read, but nothing past the last element, so two halves overlap.
    half = (lanes * step + 1) // 2
    low, high = (scalar_ops.load(start + first * dtype.itemsize, dtype, half) for first in (0, span - half))
    return [low.shuffle([i if i < half else i + 2 * half - span for i in pick], high) for pick in picks]


def store_strands(start: Value, step: int, values: Mapping[int, Value], mask: Value | None) -> None:
    """`values` are by phase."""
    phases, vectors = list(values), list(values.values())
    lanes = vectors[0].lanes
    if mask is None and len(phases) < step and not has_free_masks():
        for lane, phase in product(range(lanes), phases):
            place = start.at(lane * step + phase, "i8" if vectors[0].element == "i1" else vectors[0].element)
            scalar_ops.store(place, values[phase].lane(lane))
        return
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
    starts = [lanes * phases.index(phase) if phase in values else 0 for phase in range(step)]
    wide = vectors[0].shuffle([first + lane for lane in range(lanes) for first in starts])
    scalar_ops.store(start, wide, _spread(start, step, phases, lanes, mask))


def _spread(start: Value, step: int, phases: Sequence[int], lanes: int, mask: Value | None) -> Value | None:
    if mask is None and len(phases) == step:
        return None
    wanted, unwanted = start.fn.const(1, "i1", lanes) if mask is None else mask, start.fn.const(0, "i1", lanes)
    picks = [lane if phase in phases else lanes for lane in range(lanes) for phase in range(step)]
    return wanted.shuffle(picks, unwanted)
