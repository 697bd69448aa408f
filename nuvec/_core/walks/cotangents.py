"""The sum of one variable's cotangents, kept so that a term or an overwrite costs only as much as the part it touches.

Each `update` or `scatter` copies its array, so a Python loop over n rows would take n copies. After the first few,
small windows are collected in slabs along one axis, and scatters in lists, and each of those is joined once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from nuvec._core.base.dtypes import to_bits
from nuvec._core.base.layout import Shape
from nuvec._core.graph.node import Node, Type
from nuvec._core.primitives.elementwise import add, cast
from nuvec._core.primitives.indexing import SCATTER, scatter
from nuvec._core.primitives.sources import CONSTANT, full
from nuvec._core.primitives.views import UPDATE, concat, expand, slice_axis, update, window
from nuvec._core.primitives.zeros import Marked, Partial, marked, unmarked

_DIRECT_STEPS = 8  # these work in place when compiled, and fuse better
_MIN_SLABS, _MAX_SPANNED = 4, 4


class _Window(NamedTuple):
    starts: Shape
    steps: Shape
    shape: Shape

    def span(self, axis: int) -> int:
        return (self.shape[axis] - 1) * abs(self.steps[axis]) + 1


class _Cut(NamedTuple):
    """Divides an array into slabs."""

    axis: int
    height: int

    def pieces(self, place: _Window) -> Iterator[tuple[int, int, _Window]]:
        """For each slab that the window meets: its number, where its share starts in the window, and that share."""
        axis, height = self
        step, done = place.steps[axis], 0
        while done < place.shape[axis]:
            number, start = divmod(place.starts[axis] + done * step, height)
            count = min(len(range(start, height if step > 0 else -1, step)), place.shape[axis] - done)
            yield number, done, _Window(_with(place.starts, axis, start), place.steps, _with(place.shape, axis, count))
            done += count


class CotangentSum:
    """The first term sets the dtype, which may be float32 where later ones are 16-bit floats."""

    __slots__ = ("_cleared", "_dense", "_is_marked", "_scatters", "_slabs", "_steps")

    def __init__(self, first: Partial) -> None:
        self._dense, self._is_marked, self._steps = unmarked(first), type(first) is Marked, 0
        self._slabs: dict[_Cut, dict[int, Node]] = {}
        self._scatters: dict[tuple[Shape, Shape], list[tuple[Node, ...]]] = {}
        self._cleared: tuple[_Cut, set[int]] | None = None  # the slabs of `_dense` that no longer count

    def add(self, term: Partial) -> None:
        node, dtype = unmarked(term), self._dense.dtype
        self._is_marked = self._is_marked and term is not node
        is_sparse = node.prim in (UPDATE, SCATTER) and bool(node.inputs) and _is_blank(node.inputs[0])
        if is_sparse and node.prim is UPDATE:
            part = cast(node.inputs[1], dtype)
            self._add_window(_Window(node.params[0], node.params[1], part.shape), part)
        elif is_sparse and node.params[0] == "sum":
            self._add_scatter(cast(node.inputs[1], dtype), node.inputs[2:], node.params[1])
        else:
            self._dense = add(self._cleared_dense(), cast(node, dtype))

    def take(self, starts: Shape, steps: Shape, shape: Shape, need: int) -> Partial:
        """Gives a window of the sum, and leaves structural zeros there. `need` is that of what is left."""
        if need and not self._is_marked:
            self._dense, self._is_marked = marked(self._flushed()).node, True
        was_marked, self._is_marked = self._is_marked, bool(need)
        place = _Window(starts, steps, shape)
        if (cut := self._cut_for(place)) is None:
            part, self._dense = self._taken(self._flushed(), place)
            return Marked(part) if was_marked else part
        if self._scatters or self._slabs.keys() - {cut}:
            self._flushed()
        self._cleared = self._cleared or (cut, set())
        slabs, cleared, parts = self._slabs.setdefault(cut, {}), self._cleared[1], []
        for number, _, share in cut.pieces(place):
            if number not in cleared:
                cleared.add(number)
                old = self._rows(cut, number, number + 1)
                slabs[number] = add(old, slabs[number]) if number in slabs else old
            part, slabs[number] = self._taken(slabs[number], share)
            parts.append(part)
        return Marked(concat(parts, cut.axis)) if was_marked else concat(parts, cut.axis)

    def total(self) -> Partial:
        node = self._flushed() if self._steps > _DIRECT_STEPS else self._dense
        return Marked(node) if self._is_marked else node

    def _blank(self, kind: Type) -> Node:
        return full(kind, -0.0 if self._is_marked else 0.0)

    def _taken(self, x: Node, place: _Window) -> tuple[Node, Node]:
        part = window(x, *place)
        return part, update(x, self._blank(part.type), place.starts, place.steps)

    def _cut_for(self, place: _Window) -> _Cut | None:
        """The slabs to collect the window in, or None if it should be added at once."""
        self._steps += 1
        shape = self._dense.shape
        if self._steps <= _DIRECT_STEPS or not shape or 0 in place.shape:
            return None
        for cut in self._slabs:
            if place.span(cut.axis) <= _MAX_SPANNED * cut.height:
                return cut
        axis = min(range(len(shape)), key=lambda axis: place.span(axis) / shape[axis])
        return _Cut(axis, place.span(axis)) if _MIN_SLABS * place.span(axis) <= shape[axis] else None

    def _add_window(self, place: _Window, part: Node) -> None:
        if (cut := self._cut_for(place)) is None:
            self._dense = _added_in(self._cleared_dense(), place, part)
            return
        slabs = self._slabs.setdefault(cut, {})
        for number, start, share in cut.pieces(place):
            piece = slice_axis(part, cut.axis, start, start + share.shape[cut.axis])
            if number in slabs:
                slabs[number] = _added_in(slabs[number], share, piece)
            else:
                blank = self._blank(self._type_of_rows(cut, number, number + 1))
                slabs[number] = update(blank, piece, share.starts, share.steps)

    def _add_scatter(self, values: Node, indices: tuple[Node, ...], axes: Shape) -> None:
        self._steps += 1
        if self._steps <= _DIRECT_STEPS:
            self._dense = scatter("sum", self._dense, values, indices, axes)
        else:
            self._scatters.setdefault((axes, values.shape), []).append((values, *indices))

    def _type_of_rows(self, cut: _Cut, first: int, stop: int) -> Type:
        shape = self._dense.shape
        count = min(stop * cut.height, shape[cut.axis]) - first * cut.height
        return self._dense.type.with_shape(_with(shape, cut.axis, count))

    def _rows(self, cut: _Cut, first: int, stop: int) -> Node:
        start = first * cut.height
        return slice_axis(self._dense, cut.axis, start, start + self._type_of_rows(cut, first, stop).shape[cut.axis])

    def _assembled(self, cut: _Cut, slabs: dict[int, Node], *, on_dense: bool) -> Node:
        """The slabs, with the rows of `_dense` or zeros between them."""
        parts, first = [], 0
        for number in [*sorted(slabs), -(-self._dense.shape[cut.axis] // cut.height)]:
            if first < number:
                gap = self._type_of_rows(cut, first, number)
                parts.append(self._rows(cut, first, number) if on_dense else self._blank(gap))
            parts += [slabs[number]] if number in slabs else []
            first = number + 1
        return concat(parts, cut.axis)

    def _cleared_dense(self) -> Node:
        """`_dense` with the slabs that replace parts of it put in."""
        if self._cleared is not None:
            (cut, numbers), self._cleared = self._cleared, None
            self._dense = self._assembled(cut, {n: self._slabs[cut].pop(n) for n in numbers}, on_dense=True)
        return self._dense

    def _flushed(self) -> Node:
        dense = self._cleared_dense()
        for cut, slabs in self._slabs.items():
            dense = add(dense, self._assembled(cut, slabs, on_dense=False)) if slabs else dense
        for (axes, _), terms in self._scatters.items():
            values, *indices = (concat([expand(x, 0) for x in column], 0) for column in zip(*terms, strict=True))
            dense = scatter("sum", dense, values, indices, axes)
        self._dense, self._slabs, self._scatters = dense, {}, {}
        return dense


def _with(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis + 1 :])


def _is_blank(x: Node) -> bool:
    return x.prim is CONSTANT and x.params[0] in (0, to_bits(-0.0, x.dtype))


def _added_in(x: Node, place: _Window, part: Node) -> Node:
    return update(x, add(window(x, *place), part), place.starts, place.steps)
