"""Scatters, in parallel and without atomics.

Each place has one owner, which does its updates in order. Few updates are dealt out by a hash, and each owner reads all
indices; many are sorted by their place first. The axes that are not indexed get a thread for each element.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from nuvec._backends.cuda.kernels import sorting
from nuvec._backends.cuda.kernels.body import Body, Site, largest_index
from nuvec._backends.cuda.kernels.builder import WARP, GpuBuilder, KernelCall
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._compiler.arena import aligned
from nuvec._compiler.language import Buffer, CustomCall, Launch, View
from nuvec._core.base.dtypes import int64, uint32
from nuvec._core.base.layout import Layout, ceil_div
from nuvec._core.control.lists import split
from nuvec._core.primitives.sorting import SORT_WORDS
from nuvec._core.scalar.code import Instr
from nuvec._kernels.builder import Value

_THREADS = 256
_MAX_HASHED = 256
_LOOK_AHEAD = 8  # indices that an owner reads at once
_UPDATES_PER_OWNER = 8
_MAX_WARPS = 4096  # about what a large GPU runs at once
_GOLDEN = 0x9E3779B1  # 2**32 over the golden ratio, which spreads strided offsets evenly


def scatter_calls(launch: Launch, site: Site, scratch: Address) -> tuple[list[KernelCall], int]:
    """The calls, and the bytes of scratch memory that they need."""
    updates = prod(launch.extents[: launch.kernel.ordered_axes])
    largest = max(operand.buffer.size for operand in launch.operands if operand.buffer)
    if updates <= _MAX_HASHED or max(updates, largest) >> 31:
        return [_hashed_call(_Scatter("scatter_kernel", launch, site))], 0
    size = aligned(8 * updates)
    views = [View(Buffer(int64, updates, place=part * size), Layout.dense((1, updates))) for part in range(3)]

    def start(view: View) -> Address:
        return scratch._replace(offset=scratch.offset + view.buffer.place)

    return [
        _keys_call(_Scatter("scatter_keys_kernel", launch, site), start(views[0])),
        *sorting.calls(CustomCall(SORT_WORDS, (), views[:1], views[1:]), start),
        _sorted_call(_Scatter("sorted_scatter_kernel", launch, site), start(views[1])),
    ], 3 * size


class _Scatter(Body):
    def __init__(self, name: str, launch: Launch, site: Site) -> None:
        super().__init__(GpuBuilder(name, largest_index(launch)), launch, site)
        self._ordered, self.free = split(launch.extents, launch.kernel.ordered_axes)
        self.updates, self.width = prod(self._ordered), prod(self.free)
        (self._offset,) = (instr.args[1] for instr in self.code if instr.op == "store")
        self._finding = _needed_for(self.code, self._offset)

    def find(self, update: Value, across: Sequence[Value | None]) -> Value:
        """Go to an update, and give the place that its indices pick."""
        self.go_to([*self.builder.unravel(update, self._ordered), *across])
        self.emit(self._finding)
        return self.values[self._offset]

    def apply(self) -> None:
        self.emit(number for number in range(len(self.code)) if number not in self._finding)


def _hashed_call(scatter: _Scatter) -> KernelCall:
    builder, width = scatter.builder, scatter.width
    owners = max(1, min(scatter.updates // _UPDATES_PER_OWNER, _MAX_WARPS // ceil_div(width, WARP)))
    pieces = ceil_div(width, _THREADS)
    owner, piece = builder.block_number.divmod(builder.argument(pieces))
    element, end = piece * _THREADS + builder.thread, builder.argument(scatter.updates)
    builder.return_if(element >= builder.argument(width))
    across = builder.unravel(element, scatter.free)

    def is_mine(update: Value) -> Value:
        mixed = scatter.find(update, across).cast(uint32) * _GOLDEN >> 16
        return (mixed * builder.argument(owners, uint32) >> 16).eq(owner.cast(uint32))

    with builder.loop(0, end, _LOOK_AHEAD) as start:
        has_work = is_mine(start.steps(1, _LOOK_AHEAD).min(end - 1)).any()
        stop = (start + _LOOK_AHEAD).min(end)
        with builder.when(has_work), builder.loop(start, stop, 1) as update, builder.when(is_mine(update)):
            scatter.apply()
    return builder.finish(owners * pieces, min(width, _THREADS))


def _keys_call(scatter: _Scatter, keys: Address) -> KernelCall:
    """A key is an update's place followed by its number."""
    builder = scatter.builder
    update, grid = builder.thread_for_each(scatter.updates, _THREADS)
    place = scatter.find(update, [None] * len(scatter.free))
    builder.pointer(keys, int64).store(update, place << 32 | update.cast(int64))
    return builder.finish(*grid)


def _sorted_call(scatter: _Scatter, sorted_keys: Address) -> KernelCall:
    """The threads of the first key of each place go through all its keys."""
    builder = scatter.builder
    task, grid = builder.thread_for_each(scatter.updates * scatter.width, _THREADS)
    keys = builder.pointer(sorted_keys, int64)
    first, *across = builder.unravel(task, [scatter.updates, *scatter.free])
    place = keys.load(first) >> 32
    with builder.when(first.ne(0)):
        builder.return_if((keys.load(first - 1) >> 32).eq(place))
    with builder.loop(first, builder.argument(scatter.updates), 1) as position:
        key = keys.load(position)
        builder.return_if((key >> 32).ne(place))
        scatter.find((key & 0xFFFFFFFF).cast(builder.index_dtype), across)
        scatter.apply()
    return builder.finish(*grid)


def _needed_for(code: Sequence[Instr], result: int) -> list[int]:
    needed = {result}
    for number in reversed(range(result + 1)):
        if number in needed:
            needed.update(code[number].args)
    return sorted(needed)
