"""One level of a scan, in the order of `nuvec._core.scalar.running`. A thread holds a group in its registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from nuvec._backends.cuda.kernels.body import emit_function, is_run
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._backends.cuda.kernels.source import Builder, Call, Pointer, Value, reach
from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.layout import ceil_div
from nuvec._core.scalar.running import GROUP, step_code

_THREADS = 128


def calls(step: CustomCall, start: Callable[[View], Address]) -> Iterator[Call]:
    (kind, words, gives_totals), (outer, length, inner) = step.params, step.inputs[0].layout.shape
    groups, dtype = ceil_div(length, GROUP) - gives_totals, step.inputs[0].buffer.dtype
    builder = Builder("scan_kernel", max(reach(*view.layout[:2]) for view in (*step.inputs, *step.outputs)))
    threads, flat = outer * groups * inner, builder.block * _THREADS + builder.thread
    builder.return_if(~(flat < builder.argument(threads)))
    row, group, column = builder.unravel(flat, (outer, groups, inner))
    first, last = group * GROUP, builder.argument(length - 1)
    places = first.steps(1, GROUP)

    def line(view: View) -> tuple[Pointer, Value]:
        """Where this thread's line along the scanned axis starts, and its stride."""
        down, along, across = map(builder.argument, view.layout.strides)
        return builder.pointer(start(view), dtype).moved(row * down + column * across), along

    def is_aligned(view: View) -> bool:
        return (
            inner == 1
            and length % GROUP == 0
            and is_run(start(view), (outer > 1 and view.layout.strides[0], view.layout.strides[1]), GROUP)
        )

    def combine(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        return [emit_function(builder, function, [*earlier, *later]) for function in step_code(kind, dtype, words)]

    def scanned(packs: Sequence[Value]) -> Sequence[Value]:
        if not (half := packs[0].lanes // 2):
            return packs
        low, high = (scanned([pack.part(at, half) for pack in packs]) for at in (0, half))
        return list(map(Value.join, low, combine([pack.lane(half - 1) for pack in low], high)))

    def load(view: View) -> Value:
        pointer, along = line(view)
        return pointer.load(first, run=GROUP) if is_aligned(view) else pointer.load(places.at_most(last) * along)

    packs = scanned(list(map(load, step.inputs[:words])))
    if carries := list(map(line, step.inputs[words:])):
        has_carry = group.ne(0)
        carry = [pointer.load(has_carry.select(group - 1, 0) * along) for pointer, along in carries]
        packs = list(map(has_carry.select, combine(carry, packs), packs))
    for view, pack in zip(step.outputs, packs[-len(step.outputs) :], strict=True):
        pointer, along = line(view)
        if gives_totals:
            pointer.store(group * along, pack.lane(GROUP - 1))
        elif is_aligned(view):
            pointer.store(first, pack, run=GROUP)
        else:
            pointer.store(places * along, pack, where=~(last < places))
    yield builder.finish(ceil_div(threads, _THREADS), min(threads, _THREADS))
