"""A merge sort in which each item finds its own place, by bisecting the run that its run is merged with.

A block sorts a tile in shared memory: several short rows, or a part of a long one. Longer runs take a launch a merge.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from nuvec._backends.cuda.kernels.builder import GpuBuilder, KernelCall, reach
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.dtypes import DType, extremes
from nuvec._core.base.layout import ceil_div, next_power_of_two, round_up
from nuvec._kernels.builder import Pointer, Value

_THREADS = 256
_PACK = 8
_TILE = _THREADS * _PACK


def calls(step: CustomCall, start: Callable[[View], Address]) -> Iterator[KernelCall]:
    (rows, length), words = step.inputs[0].layout.shape, len(step.inputs)
    run = min(next_power_of_two(length), _TILE)
    passes = (ceil_div(length, run) - 1).bit_length()
    results, spares = ([start(view) for view in views] for views in (step.outputs[:words], step.outputs[words:]))
    written, other = (spares, results) if passes % 2 else (results, spares)
    yield _tiles_call(step.inputs, start, written, run)
    for level in range(passes):
        yield _merge_call(written, other, step.inputs[0].buffer.dtype, rows, length, run << level)
        written, other = other, written


def _tiles_call(
    inputs: Sequence[View], start: Callable[[View], Address], results: Sequence[Address], run: int
) -> KernelCall:
    """Rows are padded to a whole number of runs, with items that sort last."""
    (rows, length), dtype = inputs[0].layout.shape, inputs[0].buffer.dtype
    span = round_up(length, run)
    tile = max(_PACK, min(next_power_of_two(rows * span), _TILE))
    builder = GpuBuilder("sort_kernel", max(rows * span, *(reach(*view.layout[:2]) for view in inputs)))
    memory = builder.shared(_TILE * len(inputs) * dtype.itemsize, dtype)
    shared = [memory.moved(builder.index(word * _TILE)) for word in range(len(inputs))]
    slots, columns = builder.thread.steps(builder.argument(tile // _PACK), _PACK), builder.argument(length)
    row, column = (builder.block_number * builder.argument(tile) + slots).divmod(builder.argument(span))
    is_real = (row < builder.argument(rows)) & (column < columns)
    for pointer, view in zip(shared, inputs, strict=True):
        down, across = map(builder.argument, view.layout.strides)
        loaded = builder.pointer(start(view), dtype).load(is_real.select(row * down + column * across, 0))
        pointer.store(slots, is_real.select(loaded, extremes(dtype)[1]))
    builder.barrier()
    with builder.loop(0, builder.argument(run.bit_length() - 1)) as level:
        items = [pointer.load(slots) for pointer in shared]
        places = _merged_places(shared, items, None, slots, builder.index(1) << level, None)
        builder.barrier()
        for pointer, word in zip(shared, items, strict=True):
            pointer.store(places, word)
        builder.barrier()
    for pointer, result in zip(shared, results, strict=True):
        builder.pointer(result, dtype).store(row * columns + column, pointer.load(slots), where=is_real)
    return builder.finish(ceil_div(rows * span, tile), tile // _PACK)


def _merge_call(
    sources: Sequence[Address], results: Sequence[Address], dtype: DType, rows: int, length: int, width: int
) -> KernelCall:
    """Lanes beyond the end repeat the last item."""
    builder = GpuBuilder("merge_kernel", 2 * rows * length)
    flat = (
        (builder.block_number * _TILE + builder.thread).steps(_THREADS, _PACK).min(builder.argument(rows * length - 1))
    )
    columns, runs = builder.argument(length), [builder.pointer(source, dtype) for source in sources]
    column, items = flat.divmod(columns)[1], [pointer.load(flat) for pointer in runs]
    places = _merged_places(runs, items, flat - column, column, builder.argument(width), columns)
    for result, word in zip(results, items, strict=True):
        builder.pointer(result, dtype).store(flat - column + places, word)
    return builder.finish(ceil_div(rows * length, _TILE), _THREADS)


def _merged_places(
    runs: Sequence[Pointer], items: Sequence[Value], row: Value | None, column: Value, width: Value, end: Value | None
) -> Value:
    """Where items go when runs of `width`, a power of two, merge in pairs. Ties put the first run first."""
    builder, within = column.code, column & (width - 1)
    other = (column - within) ^ width
    is_second, limit = other < column, other + width if end is None else (other + width).min(end)
    passed, steps = builder.variable(other), builder.variable(width)
    with builder.block("loop"):
        step = steps.get()
        builder.exit_unless(step > 0)
        probe = passed.get() + (step - 1)
        exists = probe < limit
        place = exists.select(probe, column)
        found = [pointer.load(place if row is None else row + place) for pointer in runs]
        goes_before = _precedes(found, items) | (is_second & ~_precedes(items, found))
        passed.set((exists & goes_before).select(probe + 1, passed.get()))
        steps.set(step >> 1)
    return (other & ~width) + within + (passed.get() - other)


def _precedes(a: Sequence[Value], b: Sequence[Value]) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0].eq(b[0]) & _precedes(a[1:], b[1:]))
