"""For a few rows of `x`. A panel is read as it lies, as one stream of groups, with a lane of the sums for each group.

Each 16 bits of the stream hold several levels, so a row of `x` is dealt into as many planes. A plane goes on with
its own start, since a step of the stream may pass the end of a row.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from nuvec._backends.cpu.ir import Module, Value
from nuvec._backends.cpu.kernels.loads import CACHE_LINE, RUN_BYTES, fenced, load_run, load_strided, prefetch_once
from nuvec._backends.cpu.kernels.quantized.panels import Form, Panels, dot_pairs, group_term
from nuvec._core.base.dtypes import float32

_BYTES_AHEAD = 2048
_RUN = RUN_BYTES // 4  # lanes, inside which shuffles are cheapest


def scratch_bytes(form: Form, rows: int, groups: int) -> int:
    """A panel's terms, and then each row's planes and sums."""
    return 4 * form.lanes * groups + rows * (groups + form.lanes) * (2 * form.group_size + CACHE_LINE)


class _Stream(Panels):
    def __init__(self, form: Form) -> None:
        super().__init__(form)
        self.shifts, self.terms = range(0, 16, form.bits), self.kernel.scratch
        self.plane_bytes = (self.groups + self.lanes) * form.group_bytes

    def planes(self, number: Value) -> list[Value]:
        """Of one of the task's rows. The last holds the groups' sums."""
        row_bytes = (self.groups + self.lanes) * (2 * self.form.group_size + CACHE_LINE)
        start = self.terms.at(self.groups * self.lanes, "float") + number * row_bytes
        return [start + self.plane_bytes * plane for plane in range(len(self.shifts) + 1)]

    def deal(self, row: Value, planes: Sequence[Value]) -> None:
        size, count, source = self.form.group_size, len(self.shifts), self.fn.variable(0)
        paired = [run + at + half for run in range(0, size, 2 * count) for at in range(count) for half in (0, count)]
        with self.fn.loop(0, self.groups + self.lanes) as group:
            place = row * self.groups + source.get()
            integers = self.integers.at(place * size, "i16").load("i16", size)
            pairs = fenced(integers.shuffle(paired).reinterpret("i32"))  # LLVM does the two steps in one badly
            for number, plane in enumerate(planes[:-1]):
                (plane + group * self.form.group_bytes).store(pairs.shuffle(range(number, size // 2, count)))
            planes[-1].at(group, "float").store(self.sums.at(place, "float").load("float"))
            source.set((source.get() + 1).eq(self.groups).select(0, source.get() + 1))

    def store_terms(self, planes: Sequence[Value]) -> None:
        fn, form, lanes, first = self.fn, self.form, self.lanes, self.first_group(self.panel)
        phase, advance = fn.variable(0), fn.const(lanes) % self.groups

        def dots(byte: int) -> Value:
            halves, mask = (words + byte).load("i16", 2 * lanes), (1 << form.bits) - 1
            factors = ((plane + start + byte).load("i16", 2 * lanes) for plane in planes)
            products = map(dot_pairs, (halves.binary("lshr", shift) & mask for shift in self.shifts), factors)
            return reduce(lambda a, b: fenced(a + b), products)  # or LLVM puts all additions last, and spills

        with fn.loop(0, self.groups * lanes, lanes) as group:
            words, start = self.words + (first + group) * form.group_bytes, phase.get() * form.group_bytes
            factors = [x.at(first + group, "i16") for x in (self.scales, self.biases)]
            for line in range(0, lanes * form.group_bytes, CACHE_LINE):
                prefetch_once(words + (_BYTES_AHEAD + line))
            for place in factors:
                prefetch_once(place.at(2 * _BYTES_AHEAD // form.group_bytes, "i16"))
            dot = _group_sums([dots(byte) for byte in range(0, lanes * form.group_bytes, 4 * lanes)])
            scale, bias = (form.widened(place.load("i16", lanes)) for place in factors)
            sums = planes[-1].at(phase.get(), "float").load("float", lanes)
            self.terms.at(group, "float").store(group_term(dot, scale, bias, sums))
            after = phase.get() + advance
            phase.set((after < self.groups).select(after, after - self.groups))

    def store_totals(self, row: Value) -> None:
        total, whole = self.zero("float"), self.groups & -_RUN
        offsets = [self.groups * (4 * lane) for lane in range(self.lanes)]
        with self.fn.loop(0, whole, _RUN) as group:
            for number, term in enumerate(load_run(self.terms.at(group, "float"), offsets, float32)):
                self.add_term(total, term, row, group + number)
        with self.fn.loop(whole, self.groups) as group:
            self.add_term(total, load_strided(self.terms.at(group, "float"), offsets, "float"), row, group)
        self.out.at(row * self.n + self.column(self.panel), "float").store(total.get())


def _group_sums(vectors: Sequence[Value]) -> Value:
    """Taken in order, each `len(vectors)` lanes are a group. Lanes are added in pairs, and put in order only once."""
    lanes, count = vectors[0].lanes, len(vectors)
    owners = [[(number * lanes + lane) // count for lane in range(lanes)] for number in range(count)]
    for level in range(count.bit_length() - 1):
        if level < 2:
            within = ((0, lanes, 1, lanes + 1), (0, 1, lanes, lanes + 1))[level]
            evens = [run + lane for run in range(0, lanes, _RUN) for lane in within]
            odds = [lane + 2 for lane in evens]
        else:  # a run now has four groups, each in one lane, and another run has more of the same
            both = [*owners[0], *owners[1]]
            places = [[lane for lane, owner in enumerate(both) if owner == group] for group in dict.fromkeys(both)]
            pairs = sorted(pair for own in places for pair in zip(own[::2], own[1::2], strict=True))
            evens, odds = ([pair[side] for pair in pairs] for side in range(2))
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
        owners = [[[*a, *b][lane] for lane in evens] for a, b in zip(owners[::2], owners[1::2], strict=True)]
    return vectors[0].shuffle([owners[0].index(group) for group in range(lanes)])


def kernel(form: Form) -> Module:
    stream = _Stream(form)
    fn, dealt = stream.fn, stream.fn.variable(-1)
    with fn.loop(stream.kernel.begin, stream.kernel.end) as task:
        top, bottom = stream.go_to(task)
        with fn.loop(top, bottom) as row:
            planes = stream.planes(row - top)
            with fn.when(dealt.get().ne(top)):
                stream.deal(row, planes)
            stream.store_terms(planes)
            stream.store_totals(row)
        dealt.set(top)
    return stream.kernel.module
