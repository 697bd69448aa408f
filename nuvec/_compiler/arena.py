"""Places every temporary buffer in one arena, reusing the room of those that are dead."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from nuvec._compiler.language import Buffer, Launch, Repeat, Step, all_steps, bodies, touched
from nuvec._core.base.dtypes import uint8
from nuvec._core.base.layout import round_up
from nuvec._core.base.sizes import estimate, is_symbolic, largest

ALIGNMENT = 64
_MIN_REPLACED_BYTES = 1 << 14

Spans: TypeAlias = dict[Buffer, tuple[int, int]]  # the first and the last time that each is used


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def plan_arena(steps: Sequence[Step]) -> int:
    """Sets each arena buffer's place, and gives the arena's size. A loop's private buffers lie in one block."""
    lifetimes, loops = _Lifetimes(steps), [step for step in all_steps(steps) if isinstance(step, Repeat)]
    counters = {buffer: loop.counter.buffer for loop in reversed(loops) for buffer in loop.private}  # the outermost's
    groups: defaultdict[Buffer | None, Spans] = defaultdict(dict)
    for buffer, span in lifetimes.spans.items():
        if buffer.home == "arena" and buffer.size:
            groups[counters.get(buffer)][buffer] = span
    blocks = {counter: Buffer(uint8, _place(spans, lifetimes.steps)) for counter, spans in groups.items() if counter}
    shared = groups[None] | {block: lifetimes.spans[counter] for counter, block in blocks.items()}
    size = _place(shared, lifetimes.steps)
    for buffer, counter in counters.items():
        buffer.place += blocks[counter].place
    return size


def _place(spans: Spans, steps: Sequence[Step]) -> int:
    born: defaultdict[int, list[Buffer]] = defaultdict(list)
    dead: defaultdict[int, list[Buffer]] = defaultdict(list)
    for buffer, (first, last) in spans.items():
        born[first].append(buffer)
        dead[last].append(buffer)
    arena, heirs = _Arena(), dict[Buffer, Buffer]()
    for time in sorted({*born, *dead}):
        for buffer in born[time]:
            older = (other for other in dead[time] if spans[other][0] < time)
            if replaced := next((other for other in older if _may_replace(steps[time], buffer, other)), None):
                buffer.place, heirs[replaced] = replaced.place, buffer
                dead[time].remove(replaced)
            else:
                buffer.place = arena.take(aligned(estimate(buffer.nbytes)))
        for buffer in dead[time]:
            arena.give_back(buffer.place, aligned(estimate(buffer.nbytes)))
    return _stack(spans, heirs, len(steps)) if any(is_symbolic(buffer.size) for buffer in spans) else arena.size


def _stack(spans: Spans, heirs: Mapping[Buffer, Buffer], end: int) -> int:
    """For symbolic sizes, each buffer goes on top of those that lie below it at the sizes of this call."""
    tops: list[Any] = [0] * end  # at each time
    for buffer in sorted(spans.keys() - heirs.values(), key=lambda buffer: (buffer.place, spans[buffer])):
        sharers = [buffer]
        while sharers[-1] in heirs:
            sharers.append(heirs[sharers[-1]])
        first, last = spans[buffer][0], spans[sharers[-1]][1] + 1
        place = largest(*tops[first:last])
        tops[first:last] = [place + aligned(buffer.nbytes)] * (last - first)
        for sharer in sharers:
            sharer.place = place
    return largest(*tops)


def _may_replace(step: Step, new: Buffer, old: Buffer) -> bool:
    """Whether each element of `new` can be written over the element of `old` that it comes from, while in cache."""
    if not isinstance(step, Launch) or step.kernel.mode != "map" or estimate(new.nbytes) < _MIN_REPLACED_BYTES:
        return False
    places = set()
    for op, dtype, args, number in step.kernel.code:
        if op in ("load", "store") and (buffer := step.operands[number].buffer) and buffer.root in (new, old):
            if len(args) > (op == "store") or (op == "store") != (buffer.root is new):
                return False
            places.add((dtype.itemsize, buffer.root.nbytes, *step.operands[number][1:]))
    return len(places) == 1


class _Lifetimes:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.spans: Spans = {}
        self.steps: list[Step] = []  # by time
        # A buffer that is also used outside a loop must last through all of it.
        for start, end, used in self._walk(steps, set()):
            for buffer in used:
                first, last = self.spans[buffer]
                if first <= start or last >= end:
                    self.spans[buffer] = min(first, start), max(last, end)

    def _touch(self, step: Step) -> set[Buffer]:
        used, time = {buffer.root: None for buffers in touched(step) for buffer in buffers}, len(self.steps)
        self.steps.append(step)
        for buffer in used:
            self.spans[buffer] = self.spans.get(buffer, (time,))[0], time
        return set(used)

    def _walk(self, steps: Sequence[Step], used: set[Buffer]) -> list[tuple[int, int, set[Buffer]]]:
        nested = []
        for step in steps:
            inside = self._touch(step)
            if bodies(step):
                start = len(self.steps) - 1
                for body in bodies(step):
                    nested += self._walk(body, inside)
                self._touch(step)
                nested.append((start, len(self.steps) - 1, inside))
            used |= inside
        return nested


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # start and end, sorted

    def take(self, size: int) -> int:
        fitting = [(end - start, index) for index, (start, end) in enumerate(self._gaps) if end - start >= size]
        if not fitting:
            start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
            self.size = start + size
            return start
        index = min(fitting)[1]
        start, end = self._gaps[index]
        self._gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
        return start

    def give_back(self, start: int, size: int) -> None:
        end, index = start + size, bisect_left(self._gaps, (start, 0))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))
