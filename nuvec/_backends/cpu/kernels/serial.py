"""Prints serial kernels: scalar code with its own loops and branches."""

from __future__ import annotations

from contextlib import AbstractContextManager

from nuvec._backends.cpu.ir import Module, Value, Variable
from nuvec._backends.cpu.kernels import scalar_ops
from nuvec._backends.cpu.kernels.operands import read_arguments
from nuvec._backends.cpu.runtime import frame as frames
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._compiler.language import Kernel


def serial_module(kernel: Kernel) -> Module:
    builder = KernelBuilder()
    fn, code = builder.fn, kernel.code
    _, places = read_arguments(builder, kernel)
    passes_between_polls = max(1, frames.POLL_INTERVAL_NS // max(len(code), 1))
    fuel = fn.variable(passes_between_polls)
    values: dict[int, Value] = {}
    variables: dict[int, Variable] = {}
    blocks: list[AbstractContextManager[None]] = []

    def poll() -> None:
        fuel.set(fuel.get() - 1)
        with fn.when(fuel.get().eq(0).intrinsic("expect", 0)):
            fuel.set(passes_between_polls)
            with fn.when(builder.poll().ne(0)):
                fn.ret()

    with fn.loop(builder.begin, builder.end) as task:
        for i, instr in enumerate(code):
            args = [values[arg] for arg in instr.args if arg not in variables]
            match instr.op:
                case "position":
                    values[i] = places[instr.attr].at(task, 0)
                case "load":
                    values[i] = scalar_ops.load(places[instr.attr].at(task, 0, *args), instr.dtype)
                case "store":
                    scalar_ops.store(places[instr.attr].at(task, 0, *args[1:]), args[0])
                case "check":
                    with fn.when((~args[0]).intrinsic("expect", 0)):
                        builder.fail(args[2], args[1])
                        fn.ret()
                case "variable":
                    variables[i] = fn.variable(args[0])
                case "get":
                    values[i] = variables[instr.args[0]].get()
                case "set":
                    variables[instr.args[0]].set(args[0])
                case "if" | "loop":
                    blocks.append(fn.when(args[0]) if args else fn.forever())
                    blocks[-1].__enter__()
                case "exit_unless":
                    fn.leave_if(~args[0])
                    poll()
                case "end":
                    blocks.pop().__exit__(None, None, None)
                case _:
                    values[i] = scalar_ops.emit_op(fn, instr, args, scalar_ops.source_dtype(code, instr))
    return builder.module
