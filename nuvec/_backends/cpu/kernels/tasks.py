"""Prints a job's task as LLVM IR, inside a loop over pieces of its grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from nuvec._backends.cpu.ir import Module, Value
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.gemm.product import unravel
from nuvec._backends.cpu.kernels.loads import load_strided
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import POLL_INTERVAL_NS, Call, KernelBuilder, resolve
from nuvec._compiler.language import View
from nuvec._core.base.dtypes import from_bits, int64
from nuvec._core.base.layout import ceil_div
from nuvec._core.base.sizes import estimate
from nuvec._core.scalar.code import Instr
from nuvec._kernels.builder import ENTRY_OPS, Builder
from nuvec._kernels.tasks import Job, Signature

_PIECE_NS = 2000  # of the tasks along the grid's last axis that a thread takes together


def job_call(job: Job, start: Callable[[View], int]) -> Call:
    lanes = max(job.lanes, 1)
    piece = lanes * ceil_div(_PIECE_NS * estimate(prod(job.grid)), lanes * max(int(estimate(job.nanoseconds)), 1))
    pieces = ceil_div(job.grid[-1], piece)
    code = routine(_job_module, job.signature(), len(job.grid), job.may_be_long)
    args = [piece, pieces, *job.grid, *job.arguments(start)]
    return Call(code, args, prod(job.grid[:-1]) * pieces, job.nanoseconds, job.scratch_bytes, polls=job.may_be_long)


def _job_module(signature: Signature, rank: int, polls: bool) -> Module:
    builder, kernel = Builder(), KernelBuilder()
    *point, end = (builder.effect("point", int64, (), axis) for axis in range(rank + 1))
    signature.build(builder, point, end)
    piece, pieces, *grid = (kernel.next_integer() for _ in range(2 + rank))
    fn, printer = kernel.fn, _Printer(kernel, builder, polls)

    def run_tasks(outer: Sequence[Value], first: Value, stop: Value) -> None:
        with fn.loop(first * piece, grid[-1].min(stop * piece), max(signature.lanes, 1)) as start:
            printer.values.update(enumerate([*outer, start, grid[-1]]))
            printer.run()

    if rank == 1:
        run_tasks([], kernel.begin, kernel.end)
        return kernel.module
    with fn.loop(kernel.begin, kernel.end) as flat:
        indices = unravel(flat, [*grid[:-1], pieces])
        run_tasks(indices[:-1], indices[-1], indices[-1] + 1)
    return kernel.module


class _Printer:
    """With `polls`, each loop lets Python see signals now and then."""

    def __init__(self, kernel: KernelBuilder, builder: Builder, polls: bool) -> None:
        self._kernel, self._fn, self._code = kernel, kernel.fn, builder.instrs
        self._words = [kernel.next_integer() for _ in range(builder.parameters)]
        self._passes_between_polls = max(1, POLL_INTERVAL_NS // len(self._code))
        self._fuel = self._fn.variable(self._passes_between_polls) if polls else None
        self.values: dict[int, Any] = {n: self._value(i, []) for n, i in enumerate(self._code) if i.op in ENTRY_OPS}
        self._remaining = ((n, i) for n, i in enumerate(self._code) if i.op not in (*ENTRY_OPS, "point"))

    def run(self) -> None:
        """Print up to the end of the current block."""
        fn = self._fn
        for number, instr in self._remaining:
            args = [self.values[arg] for arg in instr.args]
            match instr.op:
                case "end":
                    return
                case "if" | "loop":
                    with fn.when(args[0]) if args else fn.forever():
                        self.run()
                case "exit_unless":
                    fn.leave_if(~args[0])
                    self._poll()
                case "check":
                    with fn.when((~args[0]).intrinsic("expect", 0)):
                        self._kernel.fail(args[2], args[1])
                        fn.ret()
                case _:
                    self.values[number] = self._value(instr, args)

    def _value(self, instr: Instr, args: Sequence[Any]) -> Any:
        fn, (op, dtype, _, attr) = self._fn, instr
        match op:
            case "parameter":
                return self._words[attr]
            case "pointer":
                return resolve(self._kernel.frame, self._words[attr])
            case "local":
                return fn.stack(f"[{ceil_div(attr * dtype.itemsize, 64)} x <8 x i64>]")  # aligned to cache lines
            case "scratch":
                return self._kernel.scratch
            case "moved":
                return args[0].at(args[1], scalar_ops.memory_type(dtype))
            case "load" | "store":
                return self._access(instr, args)
            case "variable":
                return fn.variable(args[0])
            case "get" | "set" | "any" | "prefetch":
                return getattr(args[0], op)(*args[1:])
            case "steps":
                return args[0] + fn.constants(range(attr), args[0].element) * args[1]
            case "shuffle":
                return args[0].splat(1).shuffle(attr, *args[1:])
            case "lane":
                return args[0].lane(attr)
        return scalar_ops.emit_op(fn, instr, args, scalar_ops.source_dtype(self._code, instr))

    def _access(self, instr: Instr, args: Sequence[Value]) -> Value | None:
        """Neighbouring lanes take one vector instruction, and others a gather or a scatter."""
        is_store, element = instr.op == "store", scalar_ops.memory_type(instr.dtype)
        (pointer, index), mask = args[is_store:][:2], args[-1] if len(args) > is_store + 2 else None
        steps = self._code[instr.args[is_store + 1]]
        step = self._code[steps.args[1]] if steps.op == "steps" else None
        known = from_bits(step.attr, step.dtype) if step and step.op == "literal" else None
        is_run = known == 1 or (known == -1 and not is_store)
        if step and not is_run and mask is None:  # faster than a vector of addresses, and than the gather instruction
            first, stride = (self.values[arg] for arg in steps.args)
            place, offsets = (
                pointer.at(first, element),
                [stride * (n * instr.dtype.itemsize) for n in range(index.lanes)],
            )
            if not is_store:
                return load_strided(place, offsets, element)
            for lane, offset in enumerate(offsets):
                (place + offset).store(args[0].lane(lane))
            return None
        place = pointer.at(self.values[steps.args[0]] if is_run else index, element)
        if is_store:
            place.store(args[0].splat(index.lanes), mask)
            return None
        return (scalar_ops.load_backwards if known == -1 else scalar_ops.load)(place, instr.dtype, index.lanes, mask)

    def _poll(self) -> None:
        if (fuel := self._fuel) is not None:
            fuel.set(fuel.get() - 1)
            with self._fn.when(fuel.get().eq(0).intrinsic("expect", 0)):
                fuel.set(self._passes_between_polls)
                with self._fn.when(self._kernel.poll().ne(0)):
                    self._fn.ret()
