"""Where the time goes: for each kernel, its time and the lines of source that it comes from."""

from __future__ import annotations

import linecache
import os
import time
from typing import NamedTuple, Self

from nuvec._backends.timing import Label, Timings
from nuvec._core.base.context import context
from nuvec._core.base.errors import InvalidValueError, shown_line
from nuvec._core.base.interrupts import completed

_PRINTED_ROWS, _PRINTED_LINES, _NAME_WIDTH = 20, 3, 100


class KernelRecord(NamedTuple):
    """All runs of one kernel, on one shape, from the same lines."""

    name: str
    lines: tuple[str, ...]  # as "file:number", for each op that is fused into it
    compiled: bool
    calls: int
    seconds: float


class Profile:
    """What `nv.profile()` gives. Print it for a table, or read `records`."""

    def __init__(self) -> None:
        self._timings = Timings()
        self._outer: Timings | None = None
        self._start: float | None = None
        self._elapsed = 0.0

    def __enter__(self) -> Self:
        if self._start is not None or self._elapsed:
            raise InvalidValueError("profile", "a profile serves one block; make another with nv.profile()")
        self._outer, self._start = context.timings, time.perf_counter()
        try:
            context.set_timings(self._timings)
        except BaseException:
            context.set_timings(self._outer)
            raise
        return self

    def __exit__(self, *error: object) -> None:
        completed(lambda: context.set_timings(self._outer))
        self._elapsed, self._start = self.wall_seconds, None
        if self._outer is not None:
            for entry in self._timings.entries():
                self._outer.add(*entry)

    @property
    def records(self) -> list[KernelRecord]:
        """One for each kernel that ran, the most costly first."""
        totals: dict[tuple[Label, bool], tuple[int, int]] = {}
        for label, is_compiled, nanoseconds, calls in self._timings.entries():
            so_far = totals.get((label, is_compiled), (0, 0))
            totals[label, is_compiled] = so_far[0] + nanoseconds, so_far[1] + calls
        found = [KernelRecord(*label, flag, calls, total / 1e9) for (label, flag), (total, calls) in totals.items()]
        return sorted(found, key=lambda record: -record.seconds)

    @property
    def kernel_seconds(self) -> float:
        """The time of all kernels."""
        return sum(record.seconds for record in self.records)

    @property
    def wall_seconds(self) -> float:
        """The time of the whole block, with its Python code, tracing and compiling."""
        return self._elapsed if self._start is None else time.perf_counter() - self._start

    def table(self, limit: int | None = _PRINTED_ROWS) -> str:
        """The `limit` most costly kernels, or with None all, each above its lines of source."""
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise InvalidValueError("profile", f"limit must be None or a whole number from 0, not {limit!r}")
        records, total = self.records, self.kernel_seconds
        if not records:
            return "No kernel ran. Arrays are lazy: call nv.eval on the results inside the block."
        shown = records[:limit]
        rows = [f"{_duration(total)} in {len(records)} kernels, of {_duration(self.wall_seconds)} in all"]
        rows.append(f"{'share':>6} {'total':>9} {'calls':>7} {'each':>9}  kernel")
        for record in shown:
            rows += _rows(record, total)
        if rest := records[len(shown) :]:
            seconds = sum(record.seconds for record in rest)
            rows.append(f"{seconds / (total or 1):6.1%} {_duration(seconds):>9} {'':17}  {len(rest)} more")
        return "\n".join(rows)

    def __repr__(self) -> str:
        return self.table()


def _rows(record: KernelRecord, total: float) -> list[str]:
    each = _duration(record.seconds / record.calls)
    figures = f"{record.seconds / (total or 1):6.1%} {_duration(record.seconds):>9} {record.calls:7} {each:>9}"
    name = record.name if len(record.name) <= _NAME_WIDTH else record.name[: _NAME_WIDTH - 3] + "..."
    sources = list(map(_with_source, record.lines[:_PRINTED_LINES]))
    if len(record.lines) > _PRINTED_LINES:
        sources.append(f"and {len(record.lines) - _PRINTED_LINES} more")
    heading = f"{figures}  {name}{'' if record.compiled else ' (uncompiled)'}"
    return [heading, *(f"{'':{len(figures)}}    {source}" for source in sources)]


def _with_source(line: str) -> str:
    path, _, number = line.rpartition(":")
    source = linecache.getline(path, int(number)).strip() if number.isdecimal() else ""
    return f"{os.path.basename(shown_line(line))}  {source[:_NAME_WIDTH]}".rstrip()


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"


def profile() -> Profile:
    """`with nv.profile() as p:` times each kernel that this thread runs in the block, compiled or not.

    `print(p)` shows the most costly with their lines of source, and `p.records` has them all. Nothing is retraced, and
    results keep their bits. Times are by the clock, not summed over threads. Blocks nest. Inside one, each call costs
    some microseconds more.

    >>> step = nv.compile(lambda x: nv.exp(x) + 1)
    >>> with nv.profile() as p:
    ...     nv.eval(step(nv.array([1.0, 2.0])))
    >>> [record.calls for record in p.records]
    [1]
    """
    return Profile()
