"""Serial kernels, with a thread for each task, and the single threads that count loops and report to the host."""

from __future__ import annotations

from nuvec._backends.cuda.kernels import frame
from nuvec._backends.cuda.kernels.body import Body, Site
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._backends.cuda.kernels.source import Builder, Call
from nuvec._compiler.language import Launch
from nuvec._core.base.dtypes import int64
from nuvec._core.base.layout import ceil_div

_THREADS = 64


def serial_call(launch: Launch, site: Site) -> Call:
    body, (tasks,) = Body("serial_kernel", launch, site), launch.extents
    builder, values = body.builder, body.values
    task = builder.block * _THREADS + builder.thread
    builder.return_if(~(task < builder.argument(tasks)))
    body.go_to([task])
    for number, instr in enumerate(body.code):
        match instr.op:
            case "variable" | "get":
                values[number] = values[instr.args[0]].copy()
            case "set":
                values[instr.args[0]].set(values[instr.args[1]])
            case "if":
                builder.open(f"if {values[instr.args[0]]}:")
            case "loop":
                builder.open("while True:")
            case "exit_unless":
                with builder.when(~values[instr.args[0]]):
                    builder.line("break")
            case "end":
                builder.close()
            case _:
                body.emit([number])
    return builder.finish(ceil_div(tasks, _THREADS), min(tasks, _THREADS), _THREADS)


def counter_call(counter: Address, value: int, *, adds: bool, can_fail: bool) -> Call:
    """Set a loop's counter, or add to it. After a failure, this keeps the launch that failed from running again."""
    builder = Builder("counter_kernel")
    place, given = builder.pointer(counter, int64), builder.argument(value, int64)
    place.store(0, place.load() + given if adds else given)
    if can_fail:
        status = builder.frame()
        with builder.when(status.load(frame.FAILED_LAUNCH).ne(0)):
            status.store(frame.FAILED_LAUNCH, builder.constant(frame.SEALED, int64))
    return builder.finish(1, 1)


def report_call(word: Address) -> Call:
    """Write the call's ticket to the host's memory if every check has passed, and else its negative."""
    builder = Builder("report_kernel")
    status = builder.frame()
    ticket = status.load(frame.TICKET)
    has_passed = status.load(frame.FAILED_LAUNCH).eq(0)
    builder.pointer(word, int64).store(0, has_passed.select(ticket, builder.apply("neg", ticket)))
    return builder.finish(1, 1)
