"""Places every temporary buffer in one arena, reusing the room of those that are dead."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

from nuvec._compiler.language import Buffer, Launch, Step, bodies, touched
from nuvec._core.base.layout import round_up

ALIGNMENT = 64
_MIN_REPLACED_BYTES = 1 << 14


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def plan_arena(steps: Sequence[Step]) -> int:
    """Sets each arena buffer's place, and gives the arena's size."""
    born: defaultdict[int, list[Buffer]] = defaultdict(list)
    dead: defaultdict[int, list[Buffer]] = defaultdict(list)
    lifetimes = _Lifetimes(steps)
    for buffer, (first, last) in lifetimes.spans.items():
        if buffer.home == "arena" and buffer.size:
            born[first].append(buffer)
            dead[last].append(buffer)
    arena = _Arena()
    for time in sorted({*born, *dead}):
        for buffer in born[time]:
            older = (other for other in dead[time] if lifetimes.spans[other][0] < time)
            if replaced := next((other for other in older if _may_replace(lifetimes.steps[time], buffer, other)), None):
                buffer.place = replaced.place
                dead[time].remove(replaced)
            else:
                buffer.place = arena.take(aligned(buffer.nbytes))
        for buffer in dead[time]:
            arena.give_back(buffer.place, aligned(buffer.nbytes))
    return arena.size


def packed_places(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Places for some of an arena's buffers without the gaps between them, and the size of them all."""
    places, end, gaps = {}, 0, 0
    for buffer in sorted(buffers, key=lambda buffer: buffer.place):
        gaps += max(buffer.place - end, 0)
        places[buffer], end = buffer.place - gaps, max(end, buffer.place + aligned(buffer.nbytes))
    return places, end - gaps


def _may_replace(step: Step, new: Buffer, old: Buffer) -> bool:
    """Whether each element of `new` can be written over the element of `old` that it comes from, while in cache."""
    if not isinstance(step, Launch) or step.kernel.mode != "map" or new.nbytes < _MIN_REPLACED_BYTES:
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
        self.spans: dict[Buffer, tuple[int, int]] = {}
        self.steps: list[Step] = []  # by time
        nested = self._walk(steps)
        # A buffer that is also used outside a loop must last through all of it.
        for start, end, used in nested:
            for buffer in used:
                first, last = self.spans[buffer]
                if first <= start or last >= end:
                    self.spans[buffer] = min(first, start), max(last, end)

    @property
    def _time(self) -> int:
        return len(self.steps) - 1

    def _touch(self, step: Step) -> set[Buffer]:
        self.steps.append(step)
        used = {buffer.root: None for buffers in touched(step) for buffer in buffers}
        for buffer in used:
            self.spans[buffer] = self.spans.get(buffer, (self._time,))[0], self._time
        return set(used)

    def _walk(self, steps: Sequence[Step], used: set[Buffer] | None = None) -> list[tuple[int, int, set[Buffer]]]:
        nested = []
        for step in steps:
            inside = self._touch(step)
            if bodies(step):
                start = self._time
                for body in bodies(step):
                    nested += self._walk(body, inside)
                self._touch(step)
                nested.append((start, self._time, inside))
            if used is not None:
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
