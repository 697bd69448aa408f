"""The kernels of a single thread that count loops and report to the host."""

from __future__ import annotations

from nuvec._backends.cuda.kernels import frame
from nuvec._backends.cuda.kernels.builder import GpuBuilder, KernelCall
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._core.base.dtypes import int64


def counter_call(counter: Address, value: int, *, adds: bool, can_fail: bool) -> KernelCall:
    """Set a loop's counter, or add to it. After a failure, this keeps the launch that failed from running again."""
    builder = GpuBuilder("counter_kernel")
    place, given = builder.pointer(counter, int64), builder.argument(value, int64)
    place.store(0, place.load() + given if adds else given)
    if can_fail:
        status = builder.frame()
        with builder.when(status.load(frame.FAILED_LAUNCH).ne(0)):
            status.store(frame.FAILED_LAUNCH, builder.literal(frame.SEALED, int64))
    return builder.finish(1, 1)


def report_call(word: Address) -> KernelCall:
    """Write the call's ticket to the host's memory if every check has passed, and else its negative."""
    builder = GpuBuilder("report_kernel")
    status = builder.frame()
    ticket = status.load(frame.TICKET)
    has_passed = status.load(frame.FAILED_LAUNCH).eq(0)
    builder.pointer(word, int64).store(0, has_passed.select(ticket, -ticket))
    return builder.finish(1, 1)
