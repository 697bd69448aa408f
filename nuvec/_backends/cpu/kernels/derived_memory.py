"""The arrays and the tape of one run of a derived kernel.

A slot is a block's address and its size in bytes. Each `alloc` has a few, and reuses their blocks. A block that is
too small is left where it is, since the backward sweep may go back to it, and all are freed at the end.
"""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable, Hashable, Sequence

from nuvec._backends.cpu.ir import Function, Value
from nuvec._njit.ir import Kind

_ALIGNMENT, _FIRST_TAPE_WORDS, _HUGE_BYTES = 64, 1 << 12, 4 << 20
_MARKS = {0: 0, 4: -(2**63) | 2**31, 8: -(2**63)}  # a word of structural zeros, by the size of one
_SLOTS, _TAPE = "slots", "tape"


def _advise_huge_pages(start: Value, nbytes: Value) -> None:
    """A long tape would spend half its time in faults of small pages."""
    if sys.platform == "linux":
        with start.fn.when(nbytes >= _HUGE_BYTES):
            address = start.convert("ptrtoint", "i64")
            first, advice = address & -mmap.PAGESIZE, start.fn.const(mmap.MADV_HUGEPAGE, "i32")
            start.fn.call("madvise", [first.convert("inttoptr", "ptr"), nbytes + (address - first), advice], "i32")


def _define_enlarge(fn: Function) -> None:
    """Gives a slot a larger block, and says whether it could. Each block starts with the address of the one before."""
    slot, nbytes, marks, keeps, newest = fn.params
    old, had = slot.load("ptr"), slot.at(1).load()
    size = (nbytes.max(had * 2) + 7) & -8
    raw = fn.call("malloc", [size + 2 * _ALIGNMENT], "ptr")
    with fn.when(raw.eq(0)):
        fn.ret(fn.const(0, "i1"))
    _advise_huge_pages(raw, size)
    raw.store(newest.load("ptr"))
    newest.store(raw)
    block = raw + (((raw.convert("ptrtoint", "i64") * -1) & (_ALIGNMENT - 1)) + _ALIGNMENT)
    with fn.when(marks.ne(0)), fn.loop(0, size >> 3) as word:
        block.at(word).store(marks)
    with fn.when(keeps & (had > 0)):
        fn.call("llvm.memcpy.p0.p0.i64", [block, old, had, fn.const(0, "i1")])
    slot.store(block)
    slot.at(1).store(size)
    fn.ret(fn.const(1, "i1"))


class Memory:
    """`refused` emits the way out, for when the system has no more."""

    def __init__(self, fn: Function, refused: Callable[[], None]) -> None:
        self._fn, self._refused, self._tags = fn, refused, dict[Hashable, int]()
        self._newest, self._adopters = self._cleared(1), list[Value]()
        self._tape, self._top, self._room = fn.variable(fn.const(0, "ptr")), fn.variable(0), fn.variable(0)
        _define_enlarge(fn.module.function("enlarge", ["ptr", "i64", "i64", "i1", "ptr"], "i1", "noinline cold"))
        fn.module.metadata.append('!0 = !{!"regions"}')

    def _cleared(self, words: int) -> Value:
        return self._fn.stack(f"[{words} x i64]", cleared=True)

    def _tag(self, region: Hashable) -> str:
        """Tells LLVM that regions do not overlap, as if each held a type of its own."""
        if region not in self._tags:
            n = self._tags[region] = 2 * len(self._tags) + 1
            self._fn.module.metadata += [f'!{n} = !{{!"r{n}", !0, i64 0}}', f"!{n + 1} = !{{!{n}, !{n}, i64 0}}"]
        return f"!tbaa !{self._tags[region] + 1}"

    def load(self, place: Value, element: str, region: Hashable) -> Value:
        stored = "i8" if element == "i1" else element
        value = self._fn.assign(f"load {stored}, {place}, {self._tag(region)}", stored)
        return value.ne(0) if element == "i1" else value

    def store(self, place: Value, value: Value, region: Hashable) -> None:
        stored = value.convert("zext", "i8") if value.element == "i1" else value
        self._fn.emit(f"store {stored}, {place}, {self._tag(region)}")

    def items(self, slot: Value) -> Value:
        return self.load(slot, "ptr", _SLOTS)

    def alloc(self, kind: Kind, count: Value, in_use: Sequence[Value], is_marked: bool) -> Value:
        """A list is its slot, since its block moves as it grows."""
        slots = self._cleared(2 * len(in_use) + 2)
        slot = slots.at(2 * len(in_use))
        for number in range(len(in_use)):
            other, is_taken = slots.at(2 * number), self._fn.const(0, "i1")
            for pointer in in_use:
                own = other if kind.holder == "list" else self.items(other)
                is_taken |= own.eq(pointer) & pointer.ne(0)
            slot = is_taken.select(slot, other)
        self.grow(slot, (count * kind.dtype.itemsize).max(1), is_marked * kind.dtype.itemsize, keeps=False)
        return slot if kind.holder == "list" else self.items(slot)

    def grow(self, slot: Value, nbytes: Value, mark_bytes: int, *, keeps: bool) -> None:
        fn = self._fn
        with fn.when((self.load(slot.at(1), "i64", _SLOTS) < nbytes).intrinsic("expect", 0)):
            args = [slot, nbytes, _MARKS[mark_bytes], fn.const(keeps, "i1"), self._newest]
            with fn.when(~fn.call("enlarge", args, "i1")):  # type: ignore[arg-type]
                self._refused()

    def adopter(self) -> Value:
        """A cell for memory that a wrapper gets from `malloc`. It frees what it held before."""
        self._adopters.append(cell := self._cleared(1))
        self._fn.call("free", [cell.load("ptr")])
        cell.store(0)
        return cell

    def reserve(self, words: Value) -> None:
        fn, needed = self._fn, self._top.get() + words
        with fn.when((needed > self._room.get()).intrinsic("expect", 0)):
            room = needed.max(self._room.get() * 2).max(_FIRST_TAPE_WORDS)
            tape = fn.call("realloc", [self._tape.get(), room * 8], "ptr")
            with fn.when(tape.eq(0)):
                self._refused()
            _advise_huge_pages(tape, room * 8)
            self._tape.set(tape)
            self._room.set(room)

    def _top_place(self) -> Value:
        return self._fn.assign(f"getelementptr inbounds i64, {self._tape.get()}, {self._top.get()}", "ptr")

    def push(self, value: Value) -> None:
        self.store(self._top_place(), value, _TAPE)
        self._top.set(self._top.get() + 1)

    def pop(self, element: str) -> Value:
        self._top.set(self._top.get() - 1)
        return self.load(self._top_place(), element, _TAPE)

    def release(self) -> None:
        fn = self._fn
        for pointer in (self._tape.get(), *(cell.load("ptr") for cell in self._adopters)):
            fn.call("free", [pointer])
        with fn.forever():
            fn.leave_if((block := self._newest.load("ptr")).eq(0))
            self._newest.store(block.load("ptr"))
            fn.call("free", [block])
