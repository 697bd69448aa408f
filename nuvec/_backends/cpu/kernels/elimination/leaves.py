"""The kernels for what is too small or too serial for the GEMM. They take rows a cache line at a time."""

from __future__ import annotations

from enum import IntEnum
from math import inf

from nuvec._backends.cpu.ir import BYTES, Module, Value, Variable
from nuvec._backends.cpu.kernels.gemm.product import divide
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, clamped_offsets
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._backends.cpu.target import target


class Mode(IntEnum):
    UPDATE = 0  # c += a @ x
    UNIT = 1  # forward substitution, in which x is c
    DIVIDE = 2  # the same, with the diagonal of a
    ROOT = 3  # Cholesky: a is c.T as well. The diagonal gets -inf for a pivot up to 0, and NaN for one not finite


def _final(negated: Value) -> Value:
    return negated.like(0) - negated  # unlike a change of sign, this makes no -0.0


def substitution_kernel(element: str, lanes: int) -> Module:
    """A task has some rows of `lanes` columns. With `is_upper` it leaves out the lines below the diagonal."""
    kernel, registers = KernelBuilder(), target().vector_registers * target().vector_bytes
    fn, height = kernel.fn, 8 if 16 * lanes * BYTES[element] <= registers else 4
    a, x, c = (kernel.next_pointer() for _ in range(3))
    a_row, a_step, x_row, rows, depth, task_rows, lines, mode, is_upper = (kernel.next_integer() for _ in range(9))

    def unknowns(k: Value, left: Value) -> Value:
        return (x + k * x_row).at(left, element).load(element, lanes)

    def finish(row: Value, top: Value, left: Value, total: Variable) -> None:
        place, diagonal = (c + row * x_row).at(left, element), a + row * (a_row + a_step)
        with fn.loop(top, mode.eq(Mode.UPDATE).select(top, row)) as k:
            total.set((a + row * a_row + k * a_step).load(element).intrinsic("fma", unknowns(k, left), total.get()))
        updated = place.load(element, lanes) + total.get()
        place.store(mode.eq(Mode.UPDATE).select(updated, _final(updated)))
        with fn.when(mode >= Mode.DIVIDE):
            found, makes_pivot = diagonal.load(element), mode.eq(Mode.ROOT) & (row >= left)
            pivot = fn.variable(found)
            with fn.when(makes_pivot):
                pivot.set((found > 0).select(found.intrinsic("sqrt"), -inf) + (found - found))
            place.store(_final(updated).binary("fdiv", pivot.get()))
            with fn.when(makes_pivot):
                diagonal.store(pivot.get())

    def tile(top: Value, stop: Value, left: Value) -> None:
        a_rows = [a + top * a_row + offset for offset in clamped_offsets(stop - top, a_row, height)]
        totals = [fn.variable(fn.const(0, element, lanes)) for _ in a_rows]
        with fn.loop(0, mode.eq(Mode.UPDATE).select(depth, top)) as k:
            (a_rows[0] + a_row * (2 * height) + k * a_step).prefetch()
            known = unknowns(k, left)
            for start, total in zip(a_rows, totals, strict=True):
                total.set((start + k * a_step).load(element).intrinsic("fma", known, total.get()))
        spilled = fn.stack(f"[{height * lanes} x {element}]")
        for number, total in enumerate(totals):
            spilled.at(number * lanes, element).store(total.get())
        with fn.loop(top, stop.min(top + height)) as row:
            finish(row, top, left, fn.variable(spilled.at((row - top) * lanes, element).load(element, lanes)))

    # Each line of a Cholesky factor needs those before it, so one task has them all.
    with fn.loop(kernel.begin, mode.eq(Mode.ROOT).select(lines, kernel.end)) as task:
        part, line = divide(task, lines)
        left, first = line * lanes, part * task_rows
        stop = is_upper.ne(0).select(left + lanes, rows).min(rows).min(first + task_rows)
        with fn.loop(first, stop, height) as top:
            tile(top, stop, left)
    return kernel.module


def pivoting_kernel(element: str) -> Module:
    """LU of the columns from `left` to `right`, which lie in one line. Whole rows are swapped."""
    kernel, lanes = KernelBuilder(), CACHE_LINE // BYTES[element]
    fn, matrix, pivots = kernel.fn, kernel.next_pointer(), kernel.next_pointer()
    row_bytes, rows, columns, left, right = (kernel.next_integer() for _ in range(5))
    best, largest = fn.variable(left), fn.variable(fn.const(-1, element))

    def at(row: Value, column: Value) -> Value:
        return (matrix + row * row_bytes).at(column, element)

    def consider(row: Value, column: Value) -> None:
        size = at(row, column).load(element).intrinsic("fabs")
        best.set((size > largest.get()).select(row, best.get()))
        largest.set(size.max(largest.get()))

    with fn.loop(left, rows) as row:
        consider(row, left)
    with fn.loop(left, right) as column:
        pivots.at(column, "i32").store(best.get().convert("trunc", "i32"))
        with fn.loop(0, best.get().ne(column).select(columns, 0), lanes) as start:
            places = at(column, start), at(best.get(), start)
            for place, line in zip(places[::-1], [place.load(element, lanes) for place in places], strict=True):
                place.store(line)
        is_after, line = ~fn.first_lanes(column - left, lanes), at(column, left).load(element, lanes)
        at(column, left).store(is_after.select(_final(line), line))
        pivot, factors = at(column, column).load(element), _final(line)
        divisor, is_after = pivot.eq(0).select(1, pivot), ~fn.first_lanes(column - left + 1, lanes)
        best.set(column + 1)
        largest.set(-1)
        with fn.loop(column + 1, rows) as row:
            factor = _final(at(row, column).load(element)).binary("fdiv", divisor)
            line = at(row, left).load(element, lanes)
            at(row, left).store(is_after.select(factor.intrinsic("fma", factors, line), line))
            at(row, column).store(factor)
            consider(row, (column + 1).min(right - 1))
    return kernel.module


def symmetric_kernel(element: str) -> Module:
    """Back substitution with a small upper triangle, for unknowns that are symmetric."""
    kernel = KernelBuilder()
    fn, a, x = kernel.fn, kernel.next_pointer(), kernel.next_pointer()
    a_row, a_step, x_row, size = (kernel.next_integer() for _ in range(4))
    with fn.loop(0, size) as done, fn.loop(0, done + 1) as from_last:
        row, column = size - 1 - done, size - 1 - from_last
        total, factors, unknowns = fn.variable(fn.const(0, element)), a + row * a_row, x.at(column, element)
        with fn.loop(row + 1, size) as k:
            factor, known = (factors + k * a_step).load(element), (unknowns + k * x_row).load(element)
            total.set(factor.intrinsic("fma", known, total.get()))
        place, pivot = unknowns + row * x_row, (factors + row * a_step).load(element)
        place.store(found := _final(place.load(element) + total.get()).binary("fdiv", pivot))
        (x + column * x_row).at(row, element).store(found)
    return kernel.module


def diagonal_kernel(element: str) -> Module:
    """Writes two flags: whether a diagonal shows a failure, and whether it is that of a spoiled Cholesky factor."""
    kernel = KernelBuilder()
    fn, a, flags = kernel.fn, kernel.next_pointer(), kernel.next_pointer()
    step, size, is_factor = kernel.next_integer(), kernel.next_integer(), kernel.next_integer().ne(0)
    is_failed, is_spoiled = (fn.variable(fn.const(0, "i1")) for _ in range(2))
    with fn.loop(0, size) as row:
        pivot = (a + row * step).load(element)
        is_failed.set(is_failed.get() | is_factor.select(pivot < 0, pivot.eq(0)))
        is_spoiled.set(is_spoiled.get() | (is_factor & pivot.ne(pivot)))
    flags.store((is_failed.get() & ~is_spoiled.get()).convert("zext", "i8"))
    (flags + 1).store(is_spoiled.get().convert("zext", "i8"))
    return kernel.module
