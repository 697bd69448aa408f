"""Element-wise kernels. A thread takes four points, so that enough loads are in flight to fill the memory bus."""

from __future__ import annotations

from math import prod

from nuvec._backends.cuda.kernels.body import Body, Site, is_run
from nuvec._backends.cuda.kernels.builder import WARP, KernelCall
from nuvec._compiler.language import Launch
from nuvec._core.base.layout import ceil_div

_THREADS = 256
_POINTS = 4
_TILE = 32
_MIN_TILED = 12


def map_call(launch: Launch, site: Site) -> KernelCall:
    body, size = Body.of_kernel("map_kernel", launch, site), prod(launch.extents)
    if (axis := _transposed_axis(launch)) is not None:
        return _tiled_call(body, axis, in_runs=_moves_in_runs(launch, site))
    builder = body.builder
    points = _POINTS if size >= WARP // 2 else 1
    tasks = ceil_div(size, points)
    threads = min(tasks, _THREADS)
    if points == 1 or _moves_in_runs(launch, site):
        task, _ = builder.thread_for_each(tasks, _THREADS)
        first = task if points == 1 else task * points
        body.go_to(builder.unravel(first, launch.extents), run=0 if points == 1 else points)
    else:
        # The threads of a warp take neighbours. A lane beyond the end repeats its own thread's first point, and not
        # another's, which that thread may have overwritten already.
        first, end = builder.block_number * (_THREADS * points) + builder.thread, builder.argument(size)
        builder.return_if(first >= end)
        flat = first.steps(builder.argument(threads), points)
        body.go_to(builder.unravel((flat < end).select(flat, first), launch.extents))
    body.emit(range(len(body.code)))
    return builder.finish(ceil_div(tasks, _THREADS), threads)


def _transposed_axis(launch: Launch) -> int | None:
    """An axis along which an operand is dense that is far from dense along the last."""
    for buffer, strides, _ in launch.operands:
        for axis, stride in enumerate(strides[:-1]):
            is_wide = min(launch.extents[axis], launch.extents[-1], abs(strides[-1])) >= _MIN_TILED
            if buffer is not None and abs(stride) == 1 and is_wide:
                return axis
    return None


def _tiled_call(body: Body, axis: int, *, in_runs: bool) -> KernelCall:
    """A warp takes 8 by 16 points of a square, so that it uses whole sectors of memory along both axes."""
    builder, extents = body.builder, body.launch.extents
    counts = [ceil_div(n, _TILE) if at in (axis, len(extents) - 1) else n for at, n in enumerate(extents)]
    indices = builder.unravel(builder.block_number, counts)
    warp, lane = builder.thread.divmod(WARP)
    indices[axis] = indices[axis] * _TILE + (warp >> 1) * 8 + (lane >> 2)
    first, width = indices[-1] * _TILE + (warp & 1) * 16 + (lane & 3) * _POINTS, builder.argument(extents[-1])
    builder.return_if(~((indices[axis] < builder.argument(extents[axis])) & (first < width)))
    indices[-1] = first if in_runs else first.steps(1, _POINTS).min(width - 1)
    body.go_to(indices, run=_POINTS if in_runs else 0)
    body.emit(range(len(body.code)))
    return builder.finish(prod(counts), _THREADS)


def _moves_in_runs(launch: Launch, site: Site) -> bool:
    """Whether each operand that is dense along the last axis is aligned, so that four neighbours take one load."""
    return launch.extents[-1] % _POINTS == 0 and all(
        is_run(site.address(buffer, offset), strides, _POINTS)
        for buffer, strides, offset in launch.operands
        if buffer is not None and strides[-1] == 1
    )
