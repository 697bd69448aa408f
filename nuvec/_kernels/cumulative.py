"""One level of a scan, in the order of `nuvec._core.scalar.orders`.

An element has one word, or two for the "affine" kind. A task scans one group, and combines the scanned total of the
groups before it into the results. The first pass over the groups gives only their totals.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from nuvec._compiler.language import CustomCall, View
from nuvec._core.base.layout import ceil_div, next_power_of_two
from nuvec._core.scalar.arithmetic import combine
from nuvec._core.scalar.orders import SCAN_GROUP
from nuvec._kernels.builder import Value
from nuvec._kernels.tasks import Job, Span, Subscript, Task

Words: TypeAlias = Sequence[Value]


def jobs(step: CustomCall, vector_bytes: int) -> Iterator[Job]:
    (kind, words, gives_totals), (outer, length, inner) = step.params, step.inputs[0].layout.shape
    length = step.outputs[0].layout.shape[1] * SCAN_GROUP if gives_totals else length
    group = SCAN_GROUP if length > 4 else 4
    scan = _Scan(kind, words, gives_totals, len(step.inputs) > words, len(step.outputs), group)
    arrays, itemsize = [*step.inputs, *step.outputs], step.inputs[0].buffer.dtype.itemsize
    nanoseconds = outer * (5 + length * inner * words * itemsize / 16)
    if inner == 1:
        rows = [View(buffer, layout.pick([0, 1])) for buffer, layout in arrays]
        yield Job(_along_rows, (scan,), rows, [], (outer, length), scan.group, nanoseconds)
    else:
        grid = outer, ceil_div(length, scan.group), inner
        lanes = min(vector_bytes // itemsize, next_power_of_two(inner))
        yield Job(_down_columns, (scan,), arrays, [length], grid, lanes, nanoseconds)


class _Scan(NamedTuple):
    """A task's arrays are the elements' words, those of the scanned totals if any, and the results' last words."""

    kind: str
    words: int
    gives_totals: bool
    has_carries: bool
    results: int
    group: int  # less than SCAN_GROUP for a short axis

    def load(self, task: Task, at: Subscript) -> Words:
        return [array[at] for array in task.arrays[: self.words]]

    def store(self, task: Task, at: Subscript, words: Words) -> None:
        for array, word in zip(task.arrays[-self.results :], words[-self.results :], strict=True):
            array[at] = word

    def halves(self) -> list[int]:
        return [1 << level for level in range(self.group.bit_length() - 1)]

    def combine(self, earlier: Words, later: Words) -> Words:
        if self.kind != "affine":
            return [combine(self.kind, *earlier, *later)]
        # Two maps `h -> h * factor + term`, one after the other. A zero factor cuts off all before it, infinities too.
        next_factor, next_term = later
        factor, term = ((x.eq(0) | next_factor.eq(0)).select(0, x * next_factor) for x in earlier)
        return [factor, term + next_term]

    def carried(self, task: Task, group: Value, items: Sequence[Words], *across: Span) -> Sequence[Words]:
        """The items, with the total of the groups before theirs."""
        if not self.has_carries:
            return items
        before: Subscript = task.outer[0], (group - 1).max(0), *across
        carry = [array[before] for array in task.arrays[self.words : 2 * self.words]]
        return [list(map((group > 0).select, self.combine(carry, words), words)) for words in items]


def _along_rows(task: Task, scan: _Scan) -> None:
    """A group is one vector."""
    (row,), lanes = task.outer, range(scan.group)
    columns = task.span._replace(mask=None) if scan.gives_totals else task.span  # only whole groups have totals
    words, group = scan.load(task, (row, columns)), columns.start.divmod(SCAN_GROUP)[0]
    for half in scan.halves():
        earlier = [word.shuffle([(lane & -2 * half) + half - 1 for lane in lanes]) for word in words]
        in_upper_half = [lane + scan.group * bool(lane & half) for lane in lanes]
        words = [old.shuffle(in_upper_half, new) for old, new in zip(words, scan.combine(earlier, words), strict=True)]
    (words,) = scan.carried(task, group, [words])
    if scan.gives_totals:
        scan.store(task, (row, group), [word.lane(SCAN_GROUP - 1) for word in words])
    else:
        scan.store(task, (row, columns), words)


def _down_columns(task: Task, scan: _Scan) -> None:
    """A group is a vector from each of its rows. Rows beyond the end repeat the last."""
    (outer, group), columns, (length,) = task.outer, task.span, task.sizes
    rows = [(group * scan.group + n).min(length - 1) for n in range(scan.group)]
    items = [scan.load(task, (outer, row, columns)) for row in rows]
    for half in scan.halves():
        for n in (n for n in range(scan.group) if n & half):
            items[n] = scan.combine(items[(n & -2 * half) + half - 1], items[n])
    results = list(zip(rows, scan.carried(task, group, items, columns), strict=True))
    for row, words in [(group, items[-1])] if scan.gives_totals else results[::-1]:  # the last row's own result stays
        scan.store(task, (outer, row, columns), words)
