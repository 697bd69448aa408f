"""A job as a kernel with a thread for each task."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from math import prod
from typing import Any

from nuvec._backends.cuda.kernels.body import is_run
from nuvec._backends.cuda.kernels.builder import GpuBuilder, KernelCall, reach
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._compiler.arena import aligned
from nuvec._compiler.language import View
from nuvec._core.base.dtypes import DType, int64, uint32
from nuvec._core.base.layout import ceil_div
from nuvec._kernels.builder import Pointer, Value
from nuvec._kernels.tasks import Job

_THREADS, _LONG_THREADS = 128, 64  # smaller blocks spread a few long tasks over more multiprocessors
_FEW_ELEMENTS, _RESIDENT_THREADS = 32, 1 << 18


def job_call(job: Job, start: Callable[[View], Address], scratch: Address, launch: int) -> tuple[KernelCall, int]:
    """With the bytes of scratch. `launch` is the kernel's number, if it may fail or must not run after a failure."""
    lanes, threads = max(job.lanes, 1), _LONG_THREADS if job.may_be_long else _THREADS
    grid = (*job.grid[:-1], ceil_div(job.grid[-1], lanes))
    largest = max([prod(grid) * lanes, *map(abs, job.sizes), *(reach(*view.layout[:2]) for view in job.arrays)])
    builder = _TaskBuilder(largest, prod(grid), threads, scratch, launch)
    *outer, last = builder.unravel(builder.task, grid)
    end = builder.argument(job.grid[-1]) if job.grid[-1] % lanes else None

    def is_aligned(view: View) -> bool:
        shape, strides, _ = view.layout
        return is_run(
            start(view), [stride * (extent > 1) for extent, stride in zip(shape, strides, strict=True)], job.lanes
        )

    builder.args += job.arguments(start)
    job.signature(is_aligned).build(builder, [*outer, last * lanes], end)
    return builder.finish(*builder.grid, threads), builder.scratch_bytes


class _TaskBuilder(GpuBuilder):
    def __init__(self, largest_index: int, tasks: int, threads: int, scratch: Address, launch: int) -> None:
        super().__init__("task_kernel", largest_index)
        self._count, self._scratch, self.scratch_bytes = tasks, scratch, 0
        if launch:
            self.return_after_failure(launch)
            self._checks, self._tasks = count(), self.argument(tasks, uint32)
        self.task, self.grid = self.thread_for_each(tasks, threads)

    def memory(self, op: str, dtype: DType, attr: Any) -> Pointer:
        """The driver sets local memory aside for all threads that the device can hold, however few a kernel has."""
        if op != "local" or attr <= _FEW_ELEMENTS or self._count >= _RESIDENT_THREADS:
            return super().memory(op, dtype, attr)
        start = self._scratch._replace(offset=self._scratch.offset + self.scratch_bytes)
        self.scratch_bytes += aligned(self._count * attr * dtype.itemsize)
        return self.pointer(start, dtype).moved(self.task.cast(int64) * attr)

    def check(self, valid: Value, culprit: Value, failure: Value) -> None:
        with self.when(~valid):
            self.report_failure(self._tasks * next(self._checks) + self.task.cast(uint32), valid, culprit, failure)
            self.effect("return")
