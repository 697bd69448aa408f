"""A serial launch, whose scalar code has its own loops and branches, as a job."""

from __future__ import annotations

from nuvec._compiler.language import Kernel, Launch, Stride, View
from nuvec._core.base.dtypes import int64
from nuvec._core.base.layout import Layout
from nuvec._kernels.builder import Pointer, Value
from nuvec._kernels.tasks import Job, Task


def serial_job(launch: Launch) -> Job:
    arrays, sizes = [], []
    for buffer, strides, offset in launch.operands:
        if buffer is None:
            sizes += [offset] if strides[0] in (0, 1) else [offset, strides[0]]
        else:
            arrays.append(View(buffer, Layout(launch.extents, strides, offset)))
    nanoseconds = launch.extents[0] * launch.trips * len(launch.kernel.code) * 0.3
    return Job(_serial, (launch.kernel,), arrays, sizes, launch.extents, 0, nanoseconds, "loop" in launch.ops)


def _serial(task: Task, kernel: Kernel) -> None:
    """The code is the builder's own already, but for its operands."""
    builder, index, arrays, sizes = task.builder, task.span.start, iter(task.arrays), iter(task.sizes)
    pointers, positions, values = dict[int, Pointer](), dict[int, Value](), dict[int, Value]()
    for operand, access in enumerate(kernel.accesses):
        if access.dtype is not None:
            array = next(arrays)
            pointers[operand] = array.pointer.moved(index * array.strides[0])
        else:
            start = next(sizes).cast(int64)
            step = next(sizes) if access.inner is Stride.ANY else int(access.inner)
            positions[operand] = start + (index * step).cast(int64) if access.inner else start
    remaining = enumerate(kernel.code)

    def add_block() -> None:
        for number, (op, dtype, sources, attr) in remaining:
            args = [values[source] for source in sources]
            match op:
                case "end":
                    return
                case "if" | "loop":
                    with builder.block(op, *args):
                        add_block()
                case "position":
                    values[number] = positions[attr]
                case "load":
                    values[number] = pointers[attr].load(*args)
                case "store":
                    pointers[attr].store(args[1] if args[1:] else 0, args[0])
                case "check":
                    builder.check(*args)
                case "variable" | "get" | "set" | "exit_unless":
                    values[number] = builder.effect(op, dtype, args)
                case _:
                    values[number] = builder.pure(op, dtype, args, attr)

    add_block()
