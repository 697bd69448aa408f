"""Bitonic networks on items held in vector registers.

Every comparison is between two whole vectors. Before it, shuffles bring the wires that meet into the same lanes of a
pair of vectors, and nothing is moved back until the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from nuvec._backends.cpu.ir import Value

Items: TypeAlias = Sequence[Value]  # a vector or a scalar for each word, the most significant first


class _Register(NamedTuple):
    items: Items
    wires: list[int]  # the network's wire in each lane


def precedes(a: Items, b: Items) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0].eq(b[0]) & precedes(a[1:], b[1:]))


def sort_vectors(vectors: Sequence[Items]) -> list[Items]:
    """The numbers of vectors and of lanes are powers of two, from 2 up."""
    count, size = len(vectors), len(vectors) * vectors[0][0].lanes
    # Any order will do to begin with. In this one, the most frequent comparisons need no shuffle.
    registers = [_Register(items, list(range(number, size, count))) for number, items in enumerate(vectors)]
    for level in range(size.bit_length() - 1):
        registers = _merge_runs(registers, 1 << level)
    return _in_order(registers)


def merge_vectors(vectors: Sequence[Items]) -> list[Items]:
    """Each half of the vectors is sorted already."""
    lanes = vectors[0][0].lanes
    registers = [_Register(items, list(range(n * lanes, (n + 1) * lanes))) for n, items in enumerate(vectors)]
    return _in_order(_merge_runs(registers, len(vectors) * lanes // 2))


def _merge_runs(registers: list[_Register], width: int) -> list[_Register]:
    registers = _compare(registers, width, 2 * width - 1)
    while width := width // 2:
        registers = _compare(registers, width, width)
    return registers


def _compare(registers: list[_Register], bit: int, flip: int) -> list[_Register]:
    """Each wire without `bit` meets the wire `^ flip`, and takes the smaller item."""
    # If the two share a register, it is paired along the bit that will not be compared for longest.
    offset = next(bits for bits in [flip, *_bits_above(registers, bit)] if _is_outside(registers, bits))
    compared = []
    for pair in _pairs(registers, offset):
        lower = [wire for register in pair for wire in register.wires if not wire & bit]
        upper = [wire ^ flip for wire in lower]
        a, b = _gathered(pair, lower), _gathered(pair, upper)
        if len(a) == 1:
            low, high = [a[0].intrinsic("smin", b[0])], [a[0].intrinsic("smax", b[0])]
        else:
            is_first = precedes(a, b)
            low, high = (list(map(is_first.select, *sides)) for sides in ((a, b), (b, a)))
        compared += [_Register(low, lower), _Register(high, upper)]
    return compared


def _in_order(registers: list[_Register]) -> list[Items]:
    lanes = len(registers[0].wires)
    for bit in _bits_above(registers, 0):
        if bit >= lanes and len({wire & bit for wire in registers[0].wires}) > 1:
            offset = next(low for low in range(1, lanes) if _is_outside(registers, low))
            pairs, registers = _pairs(registers, offset), []
            for pair in pairs:
                for side in (0, bit):
                    wires = sorted(wire for register in pair for wire in register.wires if wire & bit == side)
                    registers.append(_Register(_gathered(pair, wires), wires))
    return [_gathered((one, one), sorted(one.wires)) for one in sorted(registers, key=lambda one: one.wires[0])]


def _bits_above(registers: list[_Register], bit: int) -> list[int]:
    """All bits of a wire's number: those above `bit` going up, then the others going down."""
    bits = [1 << n for n in range((len(registers) * len(registers[0].wires)).bit_length() - 1)]
    return [above for above in bits if above > bit] + [below for below in reversed(bits) if below <= bit]


def _is_outside(registers: list[_Register], offset: int) -> bool:
    """Whether the wires `^ offset` of one register are in another. The answer is the same for all."""
    return registers[0].wires[0] ^ offset not in registers[0].wires


def _pairs(registers: list[_Register], offset: int) -> list[tuple[_Register, _Register]]:
    holder = {wire: number for number, register in enumerate(registers) for wire in register.wires}
    partners = [holder[register.wires[0] ^ offset] for register in registers]
    return [(registers[own], registers[other]) for own, other in enumerate(partners) if own < other]


def _gathered(pair: tuple[_Register, _Register], wires: list[int]) -> Items:
    for register in pair:
        if register.wires == wires:
            return register.items
    picks = list(map((pair[0].wires + pair[1].wires).index, wires))
    return [first.shuffle(picks, second) for first, second in zip(pair[0].items, pair[1].items, strict=True)]
