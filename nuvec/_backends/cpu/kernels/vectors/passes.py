"""Splits a vector kernel into what is done once, once a row, and in each pass along the row."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from nuvec._compiler.language import Kernel, Stride

_RECOMPUTED_INSTRUCTIONS = 5  # a later pass redoes this much rather than read it from scratch memory


class Level(IntEnum):
    KERNEL = 0
    ROW = 1
    ELEMENT = 2


class Pass(NamedTuple):
    before: list[int]  # once a row
    recalled: list[int]  # from scratch memory
    body: list[int]
    reductions: list[int]


class Passes(NamedTuple):
    levels: list[Level]
    passes: list[Pass]
    remembered: list[int]  # values that a later pass recalls


@lru_cache(256)
def split_passes(kernel: Kernel) -> Passes:
    code = kernel.code
    levels: list[Level] = []
    stages: list[int] = []  # how many passes must end before the instruction can run
    for instr in code:
        level = max([levels[arg] for arg in instr.args], default=Level.KERNEL)
        if instr.op in ("load", "store", "position"):
            access = kernel.accesses[instr.attr]
            own = Level.ELEMENT if access.inner is not Stride.ZERO else Level(access.moves_outer)
            # A scatter must see its own earlier writes, and a store stays after the loads around it.
            is_fixed = instr.op == "store" or (instr.op == "load" and bool(instr.args))
            level = max(level, own, Level(is_fixed))
        levels.append(Level.ROW if instr.op == "reduce" else level)
        stages.append(max([stages[arg] for arg in instr.args], default=0) + (instr.op == "reduce"))

    passes: list[Pass] = []
    remembered: list[int] = []
    computed: set[int] = set()
    for stage in range(max(stages) + 1):
        here = [i for i in range(len(code)) if stages[i] == stage]
        before = [i for i in here if levels[i] is Level.ROW and code[i].op != "reduce"]
        reductions = [i for i, instr in enumerate(code) if instr.op == "reduce" and stages[i] == stage + 1]
        wanted = [i for i in here if code[i].op in ("store", "check")] + [code[i].args[0] for i in reductions]
        body, recalled = set(), set()
        while wanted:
            i = wanted.pop()
            if levels[i] is Level.ELEMENT and i not in body:
                if i in computed and _work(kernel, levels, i) > _RECOMPUTED_INSTRUCTIONS:
                    recalled.add(i)
                else:
                    body.add(i)
                    wanted += code[i].args
        computed |= body
        remembered += sorted(recalled.difference(remembered))
        passes.append(Pass(before, sorted(recalled), sorted(body), reductions))
    return Passes(levels, passes, remembered)


def row_offset_code(kernel: Kernel, access: int) -> list[int] | None:
    """The instructions that give the offset of a load or store, if they run once a row and are safe to run early."""
    code, levels = kernel.code, split_passes(kernel).levels
    needed, pending = set(), [code[access].args[-1]]
    while pending:
        i = pending.pop()
        if levels[i] is Level.ELEMENT or code[i].op == "reduce" or (code[i].op == "load" and code[i].args):
            return None
        if levels[i] is Level.ROW and i not in needed:
            needed.add(i)
            pending += code[i].args
    return sorted(needed)


def dependents(kernel: Kernel, sources: Iterable[int]) -> set[int]:
    """Those instructions, and all that need one of them."""
    found = set(sources)
    for i, instr in enumerate(kernel.code):
        if found.intersection(instr.args):
            found.add(i)
    return found


def _work(kernel: Kernel, levels: list[Level], root: int) -> int:
    seen, pending, work = set(), [root], 0
    while pending and work <= _RECOMPUTED_INSTRUCTIONS:
        i = pending.pop()
        if levels[i] is Level.ELEMENT and i not in seen:
            seen.add(i)
            instr = kernel.code[i]
            is_gather = instr.op == "load" and (instr.args or kernel.accesses[instr.attr].inner is Stride.ANY)
            work += 8 if is_gather or instr.op in ("div", "sqrt", "rem", "quot", "call") else 1
            pending += instr.args
    return work
