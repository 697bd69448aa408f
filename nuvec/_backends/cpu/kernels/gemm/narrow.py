"""Plans a product with at most a few columns: what the lanes of `chains` stand for, and how they load."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec._backends.cpu.kernels.gemm.chains import HELD_GROUPS, Access, ChainForm, blocks_kernel, lanes_kernel
from nuvec._backends.cpu.kernels.gemm.product import STREAMED_BYTES, Axis, Product, batch_words
from nuvec._backends.cpu.kernels.gemm.reader import RowForm
from nuvec._backends.cpu.kernels.gemm.windows import window, with_windows
from nuvec._backends.cpu.kernels.loads import has_masked_loads
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import Call
from nuvec._core.base.layout import ceil_div
from nuvec._core.scalar.orders import MATMUL_BLOCK

_PREFETCHED_BYTES = 1 << 17


def rows_call(p: Product) -> Call:
    """A lane for each row of A."""
    if is_streamed(p):
        return streamed_call(p)
    axis = Axis(p.m, p.a_row, 0)
    spec = _specify(p, axis)
    if spec.a == "along" and p.k < MATMUL_BLOCK and p.products * p.m * p.k * p.itemsize >= _PREFETCHED_BYTES:
        spec = spec._replace(prefetch="group")
    return _lanes_call(p, spec, axis, p.batch)


def is_streamed(p: Product) -> bool:
    """Whether the time goes into reading a large A with contiguous rows from memory, or into computing it."""
    least = STREAMED_BYTES // 4 if p.n == 1 else STREAMED_BYTES  # a model's other weights evict even a smaller one
    if not (p.a_step == p.itemsize != p.a_row and 2 * p.n <= p.lanes):
        return False
    return bool(p.a_prologue) or (p.m * p.k * p.itemsize >= least and min(p.m, p.k) >= MATMUL_BLOCK)


def streamed_call(p: Product, *, transposes_result: bool = False) -> Call:
    """A lane for each run of rows, since the hardware fetches ahead best along a few long streams."""
    axis = Axis(p.m, p.a_row, 0)
    spec = _specify(p, axis)._replace(prefetch="stream", transposes_result=transposes_result)
    return _lanes_call(p, spec._replace(lanes=p.lanes) if p.a_row % 4096 else spec, axis, p.batch)


def dots_call(p: Product) -> Call:
    """A lane for each product in a batch of dot products."""
    return _lanes_call(p, _specify(p, p.batch[-1]), p.batch[-1], p.batch[:-1])


def long_dots_call(p: Product) -> Call:
    """For one column: a task for each element of the result, and a lane for each of its k-blocks."""
    blocks = Axis(max(1, p.k // MATMUL_BLOCK), p.a_step * MATMUL_BLOCK, p.b_step * MATMUL_BLOCK)
    spec = _specify(p, blocks)
    args = _arguments(p, blocks, 1, (*p.batch, Axis(p.m, p.a_row, 0)))
    call = Call(routine(blocks_kernel, spec), args, p.products * p.m, p.products * p.m * (20 + p.k / 2))
    return with_windows(call, None)


def _lanes_call(p: Product, spec: ChainForm, axis: Axis, batch: Sequence[Axis]) -> Call:
    groups = ceil_div(axis.extent, spec.lanes) | spec.streams  # an odd distance spreads streams over the sets of L1
    tasks = p.products * p.m // axis.extent * groups
    form, reading = RowForm.of(p.a_prologue) if p.a_prologue else (spec.a, [])
    spec = spec._replace(a=form, has_epilogue=bool(p.epilogue), transposes_result=spec.transposes_result or p.n == 1)
    spec = spec._replace(unit_b=bool(p.a_prologue) and p.b_step == p.itemsize)
    call = Call(
        routine(lanes_kernel, spec), _arguments(p, axis, groups, batch, reading), tasks, tasks * (20 + 2.5 * p.k)
    )
    held = HELD_GROUPS * spec.lanes * p.itemsize
    tile_row, width = (held, 1) if spec.transposes_result else (p.n * p.itemsize, p.n)
    epilogue = p.epilogue and window(p.epilogue, tile_row, width, False)
    return with_windows(call._replace(scratch_bytes=held * p.n if epilogue else 0), epilogue)


def _specify(p: Product, axis: Axis) -> ChainForm:
    # Rows that lie a multiple of 1 KiB apart crowd into a few sets of L1, so fewer are read at once.
    crowded = p.a_step == p.itemsize and axis.a % 1024 == 0 and p.k >= MATMUL_BLOCK
    lanes = min(p.lanes, 8) if crowded else p.lanes
    while lanes >= 2 * axis.extent and lanes * p.itemsize > 16:
        lanes //= 2

    def access(lane_stride: int, step: int) -> Access:
        if lane_stride == p.itemsize and (has_masked_loads() or axis.extent % lanes == 0):
            return "across"
        return "along" if step == p.itemsize and p.k >= lanes else "strided"

    b: Access = "shared" if axis.b == 0 else access(axis.b, p.b_step)
    return ChainForm(p.element, lanes, access(axis.a, p.a_step), b, p.n, "near" if crowded else None)


def _arguments(p: Product, axis: Axis, groups: int, batch: Sequence[Axis], reading: Sequence[int] = ()) -> list[int]:
    return [p.a, p.b, p.out, *axis, groups, p.k, p.a_step, p.b_step, p.b_column, *reading, *batch_words(batch)]
