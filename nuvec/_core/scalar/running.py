"""The steps of running sums and their like, and the order that they are taken in on every device.

Elements form groups of GROUP. Within a group, each half is scanned, and the last result of the first half is combined
into all of the second. The groups' totals are scanned by the same rule, and each is combined into the next group.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

from nuvec._core.base.dtypes import DType
from nuvec._core.scalar.arithmetic import combine
from nuvec._core.scalar.code import Instr, Scalar, function_of, select

GROUP = 16


def _step(kind: str, *words: Scalar) -> list[Scalar]:
    if kind != "affine":
        return [combine(kind, *words)]
    # Two maps `h -> h * factor + term`, one after the other. A zero factor cuts off all before it, infinities too.
    factor, term, next_factor, next_term = words
    factor, term = (select(x.eq(0) | next_factor.eq(0), 0, x * next_factor) for x in (factor, term))
    return [factor, term + next_term]


def _word_of_step(kind: str, word: int, *words: Scalar) -> Scalar:
    return _step(kind, *words)[word]


@cache
def step_code(kind: str, dtype: DType, words: int) -> Sequence[Sequence[Instr]]:
    """For each word of a step's result, a function of the earlier element's words and then the later one's."""
    return [function_of(partial(_word_of_step, kind, word), [dtype] * 2 * words) for word in range(words)]


def combine_code(kind: str, dtype: DType) -> Sequence[Instr]:
    """One step of a reduction, as a function of two elements."""
    return step_code(kind, dtype, 1)[0]
