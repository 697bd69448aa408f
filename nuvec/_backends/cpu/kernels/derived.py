"""Prints the derivative of a user's `@njit` function (see `nuvec._njit.ir`) as a kernel, which LLVM vectorises."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from nuvec._backends.cpu.ir import Function, Module, Value, Variable
from nuvec._backends.cpu.kernels.derived_memory import Memory
from nuvec._backends.cpu.kernels.numba_wrappers import opaque_wrapper
from nuvec._backends.cpu.kernels.scalar_ops import emit_op, emit_recipe, memory_type, register_type
from nuvec._backends.cpu.loader import Routine, routine
from nuvec._backends.cpu.runtime.frame import Call, KernelBuilder
from nuvec._backends.cpu.runtime.table import Table
from nuvec._compiler.language import Foreign, View
from nuvec._core.base.errors import Failure, OutOfMemoryError
from nuvec._core.control.user_kernel import Derivative
from nuvec._core.scalar import special
from nuvec._core.scalar.code import Instr
from nuvec._njit import ir
from nuvec._njit.analysis import Regions
from nuvec._njit.scalars import LIBM

_NANOSECONDS = 200_000  # unknown, as for the function itself
_NO_MEMORY = "the system refused memory for the derivative; call the function on shorter runs, in nv.scan"
_INTRINSICS = {"exp", "exp2", "log", "log2", "log10", "sin", "cos", "pow", "copysign"}


def add_derived_call(table: Table, step: Foreign, derivative: Derivative, start: Callable[[View], int]) -> None:
    program: ir.Program = derivative.code.program
    failing = [op for op in program.body.walk() if op.name in ("fail", "call")]
    failures = [op.detail.failure if op.name == "call" else op.detail for op in failing]
    wrappers = [opaque_wrapper(op.detail) for op in failing if op.name == "call"]
    args = [table.add_failures([Failure(OutOfMemoryError, derivative.kernel.name, _NO_MEMORY), *failures])]
    args += [n for x in (*derivative.inputs, *derivative.outputs) for n in x.shape]
    args += map(start, (*step.inputs, *step.outputs))
    args += [*(content.ctypes.data for _, content in program.builder.tables), *(x.address for x in wrappers)]
    own = routine(_module, program)
    table.call(Call(Routine(own.address, (own, program, wrappers)), args, 1, _NANOSECONDS, polls=True))


def _module(program: ir.Program) -> Module:
    kernel = KernelBuilder(is_checked=False)
    kernel.module.is_scalar = True
    _Printer(kernel, program)
    return kernel.module


def _type(kind: ir.Kind) -> str:
    return "ptr" if kind.holder else register_type(kind.dtype)


def _has_pushes(block: ir.Block) -> bool:
    return any(op.name == "push" for op in block.walk())


class _Printer:
    def __init__(self, kernel: KernelBuilder, program: ir.Program) -> None:
        self._fn: Function = kernel.fn
        self._regions, first_failure = Regions(program.body), kernel.next_integer()
        self._values = {x: kernel.next_integer() for x in program.extents}
        self._values |= {x.pointer: kernel.next_pointer() for x in (*program.inputs, *program.outputs)}
        self._values |= {x.pointer: kernel.next_integer().convert("inttoptr", "ptr") for x, _ in program.builder.tables}
        failing = [op for op in program.body.walk() if op.name in ("fail", "call")]
        self._callees = {op: kernel.next_integer().convert("inttoptr", "ptr") for op in failing if op.name == "call"}
        self._failures = {op: number for number, op in enumerate(failing, 1)}
        self._status = self._fn.variable(-1)
        self._memory = Memory(self._fn, partial(self._leave, 0))
        self._block(program.body)
        self._fn.emit("br label %leave\nleave:")
        self._memory.release()
        with self._fn.when(self._status.get() >= 0):
            kernel.fail(first_failure + self._status.get(), self._fn.const(0))

    def _leave(self, failure: int) -> None:
        self._status.set(failure)
        self._fn.jump("leave")

    def _value(self, x: ir.Value) -> Value:
        return self._values[x] if x.block is not None else self._fn.const(x.number.item(), _type(x.kind))

    def _block(self, block: ir.Block, has_room: bool = False) -> list[Value]:
        for is_push, run in itertools.groupby(block.ops, lambda op: op.name == "push"):
            ops = [*run]
            if is_push and not has_room:
                self._memory.reserve(self._fn.const(len(ops)))
            for op in ops:
                self._values |= zip(op.results, self._op(op, [*map(self._value, op.args)]), strict=True)
        return [*map(self._value, block.results)]

    def _variables(self, values: Sequence[ir.Value]) -> list[Variable]:
        return [self._fn.variable(self._fn.const(0, _type(x.kind))) for x in values]

    def _op(self, op: ir.Op, args: list[Value]) -> Sequence[Value]:
        memory = self._memory
        match op.name:
            case "if":
                results = self._variables(op.results)
                self._fn.branch(args[0], *(partial(self._into, results, block) for block in op.blocks))
                return [x.get() for x in results]
            case "loop":
                return self._loop(op, args)
            case "load":
                return [memory.load(self._place(op, args), _type(op.results[0].kind), self._regions[op.args[0]])]
            case "store":
                memory.store(self._place(op, args), args[2], self._regions[op.args[0]])
            case "add_to":
                place, region = self._place(op, args), self._regions[op.args[0]]
                memory.store(place, memory.load(place, "double", region).binary("fadd reassoc", args[2]), region)
            case "alloc":
                return [memory.alloc(op.results[0].kind, args[0], args[1:], op.detail)]
            case "grow":
                memory.grow(
                    args[0], args[1] * op.args[0].dtype.itemsize, op.detail * op.args[0].dtype.itemsize, keeps=True
                )
            case "push":
                memory.push(args[0])
            case "pop":
                return [memory.pop(_type(op.results[0].kind))]
            case "fail":
                self._leave(self._failures[op])
            case "call":
                return self._call(op, args)
            case _:
                return [self._pure(op, args)]
        return []

    def _into(self, variables: Sequence[Variable], block: ir.Block, has_room: bool = False) -> None:
        for variable, value in zip(variables, self._block(block, has_room), strict=True):
            variable.set(value)

    def _loop(self, op: ir.Op, args: list[Value]) -> list[Value]:
        fn, (block,) = self._fn, op.blocks
        # With room for all its pushes, a loop has no branch for them, and may be vectorised.
        has_room = not ir.may_stop(block) and not any(_has_pushes(x) for own in block.ops for x in own.blocks)
        if has_room and _has_pushes(block):
            self._memory.reserve(args[0] * sum(own.name == "push" for own in block.ops))
        trips, stop, carries = fn.variable(0), fn.variable(fn.const(0, "i1")), [*map(fn.variable, args[1:])]
        with fn.forever():
            trip = trips.get()
            if op.args[0].number != ir.ENDLESS:
                fn.leave_if(trip >= args[0])
            self._values |= zip(block.params, [trip, *(x.get() for x in carries)], strict=True)
            self._into([stop, *carries], block, has_room)
            trips.set(trip.binary("add nuw nsw", 1))
            fn.leave_if(stop.get())
        return [x.get() for x in (trips, *carries)]

    def _place(self, op: ir.Op, args: Sequence[Value]) -> Value:
        base = self._memory.items(args[0]) if op.args[0].kind.holder == "list" else args[0]
        return self._fn.assign(f"getelementptr inbounds {memory_type(op.args[0].dtype)}, {base}, {args[1]}", "ptr")

    def _call(self, op: ir.Op, args: list[Value]) -> list[Value]:
        """A wrapper takes each array's first element and extents, and then a cell for each result."""
        fn, passed, pairs = self._fn, [], zip(op.args, args, strict=True)
        for x, arg in pairs:
            passed.append(arg.at(next(pairs)[1], memory_type(x.dtype)) if x.kind.holder else _in_memory(arg))
        cells = [self._memory.adopter() if x.kind.holder else fn.stack("i64") for x in op.results]
        with fn.when(fn.call(self._callees[op], [*passed, *cells], "i64").eq(0)):
            self._leave(self._failures[op])
        loaded = [
            cell.load("i8" if x.kind == ir.FLAG else _type(x.kind)) for x, cell in zip(op.results, cells, strict=True)
        ]
        return [value.ne(0) if x.kind == ir.FLAG else value for x, value in zip(op.results, loaded, strict=True)]

    def _pure(self, op: ir.Op, args: list[Value]) -> Value:
        name, dtype, first = op.name, op.results[0].dtype, args[0]
        if name == "eq" and op.args[0].kind.holder:
            return first.eq(args[1])
        if name == "accumulate":
            return first.binary("fadd reassoc", args[1])
        if name in ("scale", "both"):
            return self._scaled(op, *args)
        if name == "polygamma":
            return emit_recipe(
                partial(special.polygamma, order=op.detail) if op.detail else special.digamma, first, dtype
            )
        if name in _INTRINSICS:  # the library that Numba calls, so the derivative takes the function's own path
            return first.intrinsic(name, *args[1:])
        if name in LIBM:
            symbol = name + "f" * (dtype.itemsize == 4)
            result = self._fn.call(symbol, args, first.element)
            self._fn.module.declared[symbol] += " memory(none) nounwind willreturn"
            return result
        result = emit_op(self._fn, Instr(name, dtype), args, op.args[0].dtype)
        return self._fn.assign(f"freeze {result}", result.element) if name == "cast" and first.is_float else result

    def _scaled(self, op: ir.Op, derivative: Value, slope: Value) -> Value:
        if op.name == "scale" and op.args[1].block is None and 0 < op.args[1].number < math.inf:
            return derivative * slope  # which keeps the sign of a zero
        product, mark = derivative.intrinsic("fmuladd", slope, 0.0), derivative.like(-0.0)
        # As a rare case it becomes a branch, which keeps the test out of a chain of derivatives.
        chosen = f"select {self._is_structural(op.results[0])}, {mark}, {product}"
        return self._fn.assign(f'{chosen}, !prof !{{!"branch_weights", i32 1, i32 2000}}', product.element)

    def _is_structural(self, x: ir.Value) -> Value:
        """A product is one if its derivative is, so a chain of products needs one test."""
        if x.op is not None and x.op.name in ("scale", "both"):
            first = self._is_structural(x.op.args[0])
            return first if x.op.name == "scale" else first | self._is_structural(x.op.args[1])
        bits = 8 * x.dtype.itemsize
        return self._value(x).convert("bitcast", f"i{bits}").eq(-(2 ** (bits - 1)))


def _in_memory(x: Value) -> Value:
    return x.convert("zext", "i8") if x.element == "i1" else x
