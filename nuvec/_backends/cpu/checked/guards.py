"""Rewrites a kernel's finished IR, so that no way of building an access can avoid its check."""

from __future__ import annotations

import re
from collections.abc import Collection
from math import prod

from nuvec._backends.cpu.ir import BYTES, Function, Module

# An access is described by one word: these flags, then the size of an element, then the lanes.
WRITES, SCATTERED = 1, 2
SIZE_SHIFT, LANES_SHIFT = 4, 8
ARGS, FRAME, SCRATCH = range(3)  # the words behind `%own`, which every guarded function has

_TYPE = r"(?P<type><\d+ x \w+>|\w+)"
_PLACE = r"(?P<pointer>ptr|<\d+ x ptr>) (?P<place>%\w+)"
_MASK = r"i32 \d+, <\d+ x i1> (?P<mask>%\w+|<[^>]*>|splat \([^)]*\))"
_READS = [
    re.compile(rf"%\w+ = load {_TYPE}, {_PLACE}, align \d+"),
    re.compile(rf"%\w+ = call {_TYPE} @llvm\.masked\.(?:load|gather)[\w.]+\({_PLACE}, {_MASK}, .*\)"),
]
_WRITES = [
    re.compile(rf"store {_TYPE} .*, {_PLACE}, align \d+"),
    re.compile(rf"call void @llvm\.masked\.(?:store|scatter)[\w.]+\({_TYPE} .*, {_PLACE}, {_MASK}\)"),
]
_TOUCHES_MEMORY = re.compile(r"\b(load|store|atomicrmw|cmpxchg|asm) |@(?!llvm\.(prefetch|expect))llvm\.[^(]*\(.*ptr")
_DERIVED = re.compile(r"(%\w+) = (?:getelementptr \w+, (?:ptr|<\d+ x ptr>)|inttoptr i64) (%\w+).*")
_CELL = re.compile(r"(%\w+) = alloca (.*)")
_CALLED = re.compile(r" @(\w+)\(")


class GuardedModule(Module):
    """`reach_word` is where the frame holds the address of `reach`."""

    def __init__(self, reach_word: int) -> None:
        super().__init__()
        self._reach_word = reach_word

    def definitions(self) -> list[str]:
        guarded = ["body"]
        for name in guarded:
            guarded += set(_CALLED.findall(str(self.functions[name]))).intersection(self.functions).difference(guarded)
        pairs = self.functions.items()
        return [_Guard(fn, guarded, self._reach_word).text() if name in guarded else str(fn) for name, fn in pairs]


def _lanes_and_size(llvm_type: str) -> tuple[int, int]:
    *counts, element = (part.strip("<>[]") for part in llvm_type.split(" x "))
    return prod(map(int, counts)), BYTES[element]


class _Guard:
    def __init__(self, fn: Function, guarded: Collection[str], reach_word: int) -> None:
        self._fn, self._guarded, self._reach_word = fn, guarded, reach_word
        self._trusted = {"%p0", "%p1"} if fn.name == "body" else set()  # the call's arguments and its frame
        self._cells: dict[str, tuple[str, str]] = {}  # for a pointer into the stack, its cell and the cell's type
        self._lines: list[str] = []
        self._most_lanes = 1

    def text(self) -> str:
        head, *lines = str(self._fn).split("\n")
        for line in lines:
            self._add(line)
        if self._fn.name == "body":
            start = ["%own = alloca [3 x i64]"]
            for word, param in ((ARGS, "%p0"), (FRAME, "%p1"), (SCRATCH, "%p4")):
                start += [
                    f"%own.{word} = getelementptr i64, ptr %own, i64 {word}",
                    f"store i64 {param}, ptr %own.{word}",
                ]
        else:
            head, start = self._passing_own(head), []
        start += [f"%mask = alloca <{self._most_lanes} x i8>", f"%places = alloca <{self._most_lanes} x ptr>"]
        for name, base, word in (("%frame", "%own", FRAME), ("%reach", "%frame", self._reach_word)):
            start += [f"{name}.at = getelementptr i64, ptr {base}, i64 {word}", f"{name} = load ptr, ptr {name}.at"]
        return "\n".join([head, *start, *self._lines])

    def _passing_own(self, line: str) -> str:
        line = _CALLED.sub(lambda call: call[0] + "ptr %own, " * (call[1] in self._guarded), line)
        return line.replace("%own, )", "%own)")

    def _add(self, line: str) -> None:
        if cell := _CELL.fullmatch(line):
            self._cells[cell[1]] = cell[1], cell[2]
        elif derived := _DERIVED.fullmatch(line):
            if derived[2] in self._trusted:
                self._trusted.add(derived[1])
            elif derived[2] in self._cells:
                self._cells[derived[1]] = self._cells[derived[2]]
        elif _TOUCHES_MEMORY.search(line):
            access = next(filter(None, (form.fullmatch(line) for form in (*_READS, *_WRITES))), None)
            if access is None:
                raise NotImplementedError(f"the checked mode cannot guard `{line}`")
            place = access["place"]
            if place not in self._trusted and self._cells.get(place) != (place, access["type"]):
                line = line[: access.start("place")] + self._reached(access) + line[access.end("place") :]
        self._lines.append(self._passing_own(line))

    def _reached(self, access: re.Match[str]) -> str:
        """The name of the pointer, or of the vector of them, to use in place of the kernel's own."""
        name, place, mask = f"%reached{len(self._lines)}", access["place"], access.groupdict().get("mask")
        lanes, size = _lanes_and_size(access["type"])
        is_scattered = access["pointer"] != "ptr"
        self._most_lanes = max(self._most_lanes, lanes)
        how = WRITES * (access.re in _WRITES) | SCATTERED * is_scattered | size << SIZE_SHIFT | lanes << LANES_SHIFT
        cell, cell_type = self._cells.get(place, ("null", "i8"))
        cells, cell_size = _lanes_and_size(cell_type)
        rest = f"i64 {how}, ptr {'%mask' if mask else 'null'}, ptr {cell}, i64 {cells * cell_size}"
        if mask:
            self._lines.append(f"{name}.mask = zext <{lanes} x i1> {mask} to <{lanes} x i8>")
            self._lines.append(f"store <{lanes} x i8> {name}.mask, ptr %mask, align 1")
        if is_scattered:
            self._lines.append(f"store {access['pointer']} {place}, ptr %places, align 8")
            self._lines.append(f"call ptr %reach(ptr %own, ptr %places, {rest})")
            self._lines.append(f"{name} = load {access['pointer']}, ptr %places, align 8")
        else:
            self._lines.append(f"{name} = call ptr %reach(ptr %own, ptr {place}, {rest})")
        return name
