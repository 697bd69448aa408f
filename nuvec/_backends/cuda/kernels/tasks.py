"""A job as a kernel with a thread for each task."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from math import prod

from nuvec._backends.cuda.kernels.body import is_run
from nuvec._backends.cuda.kernels.builder import GpuBuilder, KernelCall, reach
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._compiler.language import View
from nuvec._core.base.dtypes import uint32
from nuvec._core.base.layout import ceil_div
from nuvec._kernels.builder import Value
from nuvec._kernels.tasks import Job

_THREADS, _LONG_THREADS = 128, 64  # smaller blocks spread a few long tasks over more multiprocessors


def job_call(job: Job, start: Callable[[View], Address], launch: int = 0) -> KernelCall:
    """`launch` is the kernel's number, if it may fail or must not run after a failure."""
    lanes, threads = max(job.lanes, 1), _LONG_THREADS if job.may_be_long else _THREADS
    grid = (*job.grid[:-1], ceil_div(job.grid[-1], lanes))
    largest = max([prod(grid) * lanes, *map(abs, job.sizes), *(reach(*view.layout[:2]) for view in job.arrays)])
    builder = _TaskBuilder(largest, prod(grid), threads, launch)
    *outer, last = builder.unravel(builder.task, grid)
    end = builder.argument(job.grid[-1]) if job.grid[-1] % lanes else None

    def is_aligned(view: View) -> bool:
        shape, strides, _ = view.layout
        return is_run(
            start(view), [stride * (extent > 1) for extent, stride in zip(shape, strides, strict=True)], job.lanes
        )

    builder.args += job.arguments(start)
    job.signature(is_aligned).build(builder, [*outer, last * lanes], end)
    return builder.finish(*builder.grid, threads)


class _TaskBuilder(GpuBuilder):
    def __init__(self, largest_index: int, tasks: int, threads: int, launch: int) -> None:
        super().__init__("task_kernel", largest_index)
        if launch:
            self.return_after_failure(launch)
            self._checks, self._tasks = count(), self.argument(tasks, uint32)
        self.task, self.grid = self.thread_for_each(tasks, threads)

    def check(self, valid: Value, culprit: Value, failure: Value) -> None:
        with self.when(~valid):
            self.report_failure(self._tasks * next(self._checks) + self.task.cast(uint32), valid, culprit, failure)
            self.effect("return")
