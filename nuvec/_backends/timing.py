"""Collects the times of kernels for `nv.profile`."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from nuvec._core.base.dtypes import NumpyArray


class Label(NamedTuple):
    """Work with equal labels adds up in one row."""

    name: str
    lines: tuple[str, ...]


class Span(NamedTuple):
    """The counters of one step. Each of its instructions has its nanoseconds at its place, and then its count."""

    label: Label
    places: Sequence[int]


class Timings:
    def __init__(self) -> None:
        self._totals: dict[tuple[Label, bool], NumpyArray] = {}
        self._tables: dict[Hashable, tuple[Sequence[Span], str | None, NumpyArray]] = {}
        self._op_line: str | None = None  # of the uncompiled op that is running
        self._reports = 0

    def counters(self, table: Hashable, size: int, spans: Callable[[], Sequence[Span]]) -> NumpyArray:
        """For a back end that counts in native code: the int64 array to add to."""
        self._reports += 1
        key = table, self._op_line
        if key not in self._tables:
            self._tables[key] = spans(), self._op_line, np.zeros(size, np.int64)
        return self._tables[key][2]

    @contextmanager
    def timing(self, label: Label, wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Counts the block as one call, unless something inside reports for itself. `wait` awaits the device."""
        wait()
        reports, start = self._reports, time.perf_counter_ns()
        yield
        wait()
        if self._reports == reports:
            self.add(_placed(label, self._op_line), self._op_line is None, time.perf_counter_ns() - start, 1)

    @contextmanager
    def uncompiled(self, name: str, line: str) -> Iterator[None]:
        before, self._op_line = self._op_line, line
        try:
            with self.timing(Label(name, ())):
                yield
        finally:
            self._op_line = before

    def add(self, label: Label, is_compiled: bool, nanoseconds: int, calls: int) -> None:
        self._reports += 1
        self._totals.setdefault((label, is_compiled), np.zeros(2, np.int64))[:] += nanoseconds, calls

    def entries(self) -> Iterator[tuple[Label, bool, int, int]]:
        """As `add` takes them. A label may come more than once."""
        for (label, is_compiled), (nanoseconds, calls) in self._totals.items():
            yield label, is_compiled, int(nanoseconds), int(calls)
        for spans, op_line, counters in self._tables.values():
            for label, places in spans:
                if calls := int(counters[places[0] + 1]):
                    yield _placed(label, op_line), op_line is None, int(counters[places].sum()), calls


def _placed(label: Label, op_line: str | None) -> Label:
    """The program of an uncompiled op serves many lines, and knows none."""
    return Label(label.name, (op_line,)) if op_line and not label.lines else label
