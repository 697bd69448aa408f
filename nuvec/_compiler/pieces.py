"""Concatenations that get no buffer, such as the rolled or padded arrays of a stencil.

One is `CONCAT` applied to its position along the joined axis and to its parts, each of which is stretched over the
whole domain. A store cuts its domain into boxes, in each of which one part holds.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from operator import mul

from nuvec._compiler.expressions import Applied, Expression, Position, applied, parts, with_layouts
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.sizes import estimate
from nuvec._core.primitives.views import CONCAT

MIN_PIECED = 1 << 13  # elements; fewer are filled faster by one kernel than by one for each box
MIN_ROLLED = 1200  # the same for parts of one array, as in a roll, of which a stencil has several
MAX_BOXES = 27  # a stencil in three dimensions


def fills_much_of(whole: Shape, shape: Shape, steps: Shape) -> bool:
    """Whether a window is worth writing together with what lies around it."""
    return set(steps) == {1} and MIN_PIECED <= estimate(prod(whole)) <= 4 * estimate(prod(shape))


def joined(values: Sequence[Expression], extents: Sequence[int], axis: int, shape: Shape) -> Expression:
    def stretched(value: Expression, start: int) -> Expression:
        return with_layouts(value, lambda old: Layout(shape, old.strides, old.offset - start * old.strides[axis]))

    starts = [0, *accumulate(extents[:-1])]
    return applied(CONCAT, tuple(starts[1:]), (_counting(shape, axis), *map(stretched, values, starts)))


def inset(value: Expression, shape: Shape, around: Expression, starts: Shape, whole: Shape) -> Expression:
    """`around` with `value` in the window of that shape."""
    value = with_layouts(value, lambda old: Layout(whole, old.strides, old.offset - sum(map(mul, starts, old.strides))))
    for axis in reversed(range(len(whole))):
        if shape[axis] != whole[axis]:
            bounds = starts[axis], starts[axis] + shape[axis]
            value = applied(CONCAT, bounds, (_counting(whole, axis), around, value, around))
    return value


def _counting(shape: Shape, axis: int) -> Position:
    return Position(Layout(shape, tuple(int(other == axis) for other in range(len(shape)))))


def has_pieces(value: Expression) -> bool:
    return isinstance(value, Applied) and value.has_pieces


def _joins(value: Expression) -> Iterator[Applied]:
    found = parts(value) if has_pieces(value) else ()
    return (part for part in found if isinstance(part, Applied) and part.prim is CONCAT)


def _position(join: Applied) -> tuple[Layout, list[int]]:
    """With the axes that it moves along."""
    assert isinstance(join.args[0], Position)
    layout = join.args[0].layout
    return layout, [axis for axis, stride in enumerate(layout.strides) if stride and layout.shape[axis] > 1]


def falls_into_boxes(value: Expression) -> bool:
    """It does not once a reshape has split a joined axis."""
    return all(len(_position(join)[1]) < 2 for join in _joins(value))


def _cuts(join: Applied) -> list[tuple[int, int]]:
    """The axis and the index of each place where another part begins."""
    (shape, strides, offset), axes = _position(join)
    cuts = []
    for axis in axes:
        step = strides[axis]
        firsts = (-((offset - start) // step) if step > 0 else (offset - start) // -step + 1 for start in join.params)
        cuts += [(axis, first) for first in firsts if 0 < first < shape[axis]]
    return cuts


def all_cuts(value: Expression) -> set[tuple[int, int]]:
    return {cut for join in _joins(value) for cut in _cuts(join)}


def count_boxes(value: Expression) -> int:
    axes = [axis for axis, _ in all_cuts(value)]
    return prod(axes.count(axis) + 1 for axis in set(axes))


def resolved(value: Expression) -> Expression:
    """The value with each concatenation that lies within one part replaced by that part."""
    done: dict[int, Expression] = {}

    def visit(part: Expression) -> Expression:
        if not isinstance(part, Applied) or not part.has_pieces:
            return part
        if id(part) not in done:
            if part.prim is CONCAT and not _cuts(part):
                done[id(part)] = visit(part.args[1 + bisect_right(part.params, _position(part)[0].offset)])
            else:
                done[id(part)] = applied(part.prim, part.params, tuple(map(visit, part.args)), part.line)
        return done[id(part)]

    return visit(value)
