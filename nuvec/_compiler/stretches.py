"""Finds the stretches of a loop's body that work on tiny arrays alone, as a solver's step control does.

Each is better off as one scalar kernel, although the body as a whole is too large for that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TypeAlias

from nuvec._compiler.serial import MAX_UNROLLED
from nuvec._core.base.sizes import is_at_most
from nuvec._core.control.loop import LOOP
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.reductions import REDUCE

Stretch: TypeAlias = Sequence[tuple[Equation, range]]

_LEAST_BREAKS = 3


def stretches(tape: Tape) -> Iterator[tuple[Stretch, bool]]:
    """All the equations in order, and whether each stretch of them should be a scalar kernel."""

    def is_tiny(numbered: tuple[Equation, range]) -> bool:
        equation, results = numbered
        is_serial = equation.prim is not LOOP or equation.params[0].carries > 0  # or else threads share it
        sizes = (tape.types[variable].size for variable in (*equation.inputs, *results))
        return is_serial and not equation.effect and all(is_at_most(size, MAX_UNROLLED) and size for size in sizes)

    for tiny, group in groupby(tape.numbered(), is_tiny):
        stretch = list(group)
        # Element-wise ops fuse anyway.
        breaks = sum(e.prim is REDUCE or e.prim.multi or e.prim.algorithm is not None for e, _ in stretch)
        yield stretch, tiny and breaks >= _LEAST_BREAKS


def cut_out(tape: Tape, stretch: Stretch) -> tuple[Tape, list[int], list[int]]:
    """As a tape of its own, with the variables that it reads from before it, and those that are read after it."""
    own = range(stretch[0][1].start, stretch[-1][1].stop)
    reads = list(dict.fromkeys(v for equation, _ in stretch for v in equation.inputs if v not in own))
    later = {*tape.outputs, *(v for e, results in tape.numbered() if results.start >= own.stop for v in e.inputs)}
    gives, number = [v for v in own if v in later], {v: n for n, v in enumerate((*reads, *own))}
    equations = tuple(e._replace(inputs=tuple(number[v] for v in e.inputs)) for e, _ in stretch)
    return Tape(tuple(tape.types[v] for v in reads), equations, tuple(number[v] for v in gives)), reads, gives
