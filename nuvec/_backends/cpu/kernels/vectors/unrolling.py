"""Writes out a very short axis of a launch, such as the coordinates of points, so that vectors run across rows."""

from __future__ import annotations

from functools import partial
from math import prod

from nuvec._backends.cpu.kernels.vectors.passes import Level, split_passes
from nuvec._compiler.language import Kernel, Launch, Mode, Operand
from nuvec._core.scalar.arithmetic import combine
from nuvec._core.scalar.code import Code, Scalar
from nuvec._core.scalar.orders import reduce_in_order

MAX_STEP = 12  # elements this far apart are loaded together and shuffled into their vectors
_MIN_POINTS = 1 << 13  # fewer do not repay a kernel for this one extent
_POINTS_PER_INSTRUCTION, _INSTRUCTIONS = 64, (300, 1500)  # more work repays more code, within these bounds
_FEW_ROWS, _MAX_ROWS, _MANY_POINTS = 3, 16, 1 << 19


def unrolled(launch: Launch, lanes: int) -> Launch:
    """`lanes` is the length of the target's vectors."""
    while (axis := _short_axis(launch, lanes)) is not None:
        launch = _without_axis(launch, axis)
    return launch


def _short_axis(launch: Launch, lanes: int) -> int | None:
    kernel, extents = launch.kernel, launch.extents
    if kernel.mode not in ("map", "rows", "columns") or kernel.rank < 2 or prod(extents) < _MIN_POINTS:
        return None
    *_, rows, length = extents
    budget = min(max(_INSTRUCTIONS[0], prod(extents) // _POINTS_PER_INSTRUCTION), _INSTRUCTIONS[1])
    repeated = split_passes(kernel).levels.count(Level.ELEMENT)
    longest = max(8, lanes * 3 // 4) if kernel.mode == "rows" else max(4, lanes // 2)
    if length <= longest and rows > 2 * length and length * repeated <= budget and _loads_across_rows(launch):
        return kernel.rank - 1
    is_few = rows <= (_MAX_ROWS if prod(extents) >= _MANY_POINTS else _FEW_ROWS)  # such a count often follows the batch
    if kernel.mode == "columns" and is_few and rows * repeated <= _INSTRUCTIONS[0]:
        return kernel.rank - 2
    return None


def _loads_across_rows(launch: Launch) -> bool:
    """Whether no row that is loaded or stored whole would have to be gathered or scattered."""
    for instr in launch.kernel.code:
        if instr.op in ("load", "store"):
            *_, step, inner = launch.operands[instr.attr].strides
            is_indexed = len(instr.args) > (instr.op == "store")
            if inner == 1 and (is_indexed or not -1 <= step <= MAX_STEP):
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
