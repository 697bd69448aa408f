"""Reverse mode, and the sums of cotangents that it keeps."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from nuvec._core.base.context import context
from nuvec._core.base.dtypes import to_bits
from nuvec._core.base.layout import Shape, ceil_div, is_same_shape
from nuvec._core.graph.node import Node, Type, outputs
from nuvec._core.graph.primitive import Applied, Flags, MarkedPartials, Needs, Nodes, Pullback
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.elementwise import add, cast
from nuvec._core.primitives.indexing import GATHER, SCATTER, scatter
from nuvec._core.primitives.sources import CONSTANT, full, zeros
from nuvec._core.primitives.views import RESHAPE, SLICE, TRANSPOSE, UPDATE, concat, expand, slice_axis, update, window
from nuvec._core.primitives.zeros import Marked, Partial, marked, unmarked
from nuvec._core.walks.activity import active_variables, on_behalf_of, remarked, reverse_needs


class Linearized:
    """A tape at one point, ready to pull cotangents back any number of times.

    Loops are redone so that they save what their pullbacks need, and so is all that follows from them. Callers
    should take the tape's results from `outputs`, or the loops will run twice.
    """

    @context.restoring
    def __init__(self, tape: Tape, values: Nodes, active_inputs: Flags, input_needs: Needs = ()) -> None:
        self._tape, self._values = tape, list(values)
        self._active = active_variables(tape, active_inputs)
        self._needs = reverse_needs(tape, self._active, input_needs)
        self._steps: list[tuple[Equation, range, Pullback | None]] = []
        redone: set[int] = set()
        for equation, results in tape.numbered():
            is_active = True in self._active[results.start : results.stop]
            pullback, fresh = None, None
            if is_active and equation.prim.linearize is not None:
                with on_behalf_of(equation):
                    fresh, pullback = equation.prim.linearize(self._applied(equation, results), self._wanted(equation))
            elif redone and not redone.isdisjoint(equation.inputs):
                fresh = outputs(equation.bind([self._values[variable] for variable in equation.inputs]))
            if fresh is not None:
                self._values[results.start : results.stop] = fresh
                redone.update(results)
            if is_active:
                self._steps.append((equation, results, pullback))
        self.outputs = [self._values[variable] for variable in tape.outputs]
        self._forget_written()
        self._share_views()

    def _forget_written(self) -> None:
        """Lets go of the versions of an array whose rules need only its type, so that writes can reuse its memory."""
        written = {results.start for equation, results, _ in self._steps if _is_write(equation)}
        for equation, _, _ in self._steps if written else ():
            if not (_is_write(equation) or equation.prim is SLICE or equation.prim is GATHER):
                written.difference_update(equation.inputs)
        for variable in written:
            self._values[variable] = zeros(self._values[variable].type)

    def _share_views(self) -> None:
        """A loop over `x.T[i]` makes the same view each time. Its parts all send their cotangents to the first."""
        first: dict[int, int] = {}
        known: dict[Hashable, list[tuple[Shape, int]]] = {}  # not by shape, since a hash would fix symbolic sizes
        for place, (equation, results, pullback) in enumerate(self._steps):
            prim = equation.prim
            if prim is RESHAPE or prim is TRANSPOSE:
                source = first.get(equation.inputs[0], equation.inputs[0])
                views, shape = known.setdefault((prim, source, equation.params), []), equation.types[0].shape
                first[results.start] = next((v for own, v in views if is_same_shape(own, shape)), results.start)
                views += [(shape, results.start)] * (first[results.start] == results.start)
            elif (prim is SLICE or prim is GATHER) and equation.inputs[0] in first:
                inputs = (first[equation.inputs[0]], *equation.inputs[1:])
                self._steps[place] = equation._replace(inputs=inputs), results, pullback

    def _applied(self, equation: Equation, results: range) -> Applied:
        inputs = [self._values[variable] for variable in equation.inputs]
        needs = [self._needs[variable] for variable in equation.inputs]
        used = [variable in self._tape.used for variable in results] if equation.prim.multi else (True,)
        return Applied(inputs, self._values[results.start : results.stop], equation.params, used, needs, self._tape)

    def _wanted(self, equation: Equation) -> list[bool]:
        return [self._active[variable] for variable in equation.inputs]

    def pull_back(self, output_cotangents: MarkedPartials, totals: MarkedPartials = ()) -> list[Any]:
        """The cotangents of the tape's inputs, added to `totals` for as many inputs as that has.

        Each is None, a node, or, if it has a need, maybe `Marked`.
        """
        found: dict[int, Any] = {}  # a variable's first term, and from the second on a `CotangentSum`
        active, needs = self._active, self._needs

        def summed(variable: int) -> CotangentSum:
            if type(found[variable]) is not CotangentSum:
                found[variable] = CotangentSum(found[variable])
            return found[variable]  # type: ignore[no-any-return]

        def taken(variable: int) -> Any:
            total = found.pop(variable, None)
            return total.total() if type(total) is CotangentSum else total

        def send(variables: Sequence[int], terms: MarkedPartials) -> None:
            for variable, term in zip(variables, terms, strict=True):
                if term is not None and active[variable]:
                    needed = term.node if type(term) is Marked and not needs[variable] else term
                    if variable in found:
                        summed(variable).add(needed)
                    else:
                        found[variable] = needed

        send(range(len(totals)), totals)
        send(self._tape.outputs, output_cotangents)
        for equation, results, pullback in reversed(self._steps):
            if found.keys().isdisjoint(results):
                continue
            with on_behalf_of(equation, "backward pass"):
                if equation.prim is UPDATE and active[source := equation.inputs[0]] and source not in found:
                    # The sum goes on to the older array as it is, so that a run of writes does not copy it each time.
                    found[source], shape = found.pop(results.start), self._values[equation.inputs[1]].shape
                    starts, steps = equation.params
                    send(equation.inputs[1:], [summed(source).take(starts, steps, shape, needs[source])])
                else:
                    incoming = [*map(taken, results)]
                    send(equation.inputs, pullback(incoming) if pullback else self._pulled(equation, results, incoming))
        return [*map(taken, range(len(self._tape.input_types)))]

    def _pulled(self, equation: Equation, results: range, incoming: MarkedPartials) -> MarkedPartials:
        prim, op, wanted = equation.prim, self._applied(equation, results), self._wanted(equation)
        if prim.vjp is None:
            return [None] * len(equation.inputs)
        if prim.takes_marks or Marked not in map(type, incoming):
            return prim.vjp(op, incoming if prim.multi else incoming[0], wanted)
        op, given = op._replace(marks=[type(x) is Marked for x in incoming]), [x and unmarked(x) for x in incoming]
        outgoing = prim.vjp(op, given if prim.multi else given[0], wanted)
        return remarked(equation, incoming, outgoing, op.needs, is_reverse=True)


def _is_write(equation: Equation) -> bool:
    return equation.prim is UPDATE or (equation.prim is SCATTER and equation.params[0] in ("set", "sum"))


def pull_back_tape(
    tape: Tape, inputs: Nodes, wanted: Flags, cotangents: MarkedPartials, input_needs: Needs = ()
) -> list[Any]:
    """Recompute a tape and pull cotangents back through it."""
    tape = tape.without_effects()
    return Linearized(tape, tape.run(inputs), wanted, input_needs).pull_back(cotangents)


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
    """One variable's cotangents, kept so that a term or an overwrite costs only as much as the part it touches.

    Each `update` or `scatter` copies its array, so a Python loop over n rows would take n copies. After the first few,
    small windows are collected in slabs along one axis, and scatters in lists, and each of those is joined once.
    The first term sets the dtype, which may be float32 where later ones are 16-bit floats.
    """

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

    def _blank(self, array_type: Type) -> Node:
        return full(array_type, -0.0 if self._is_marked else 0.0)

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
        for number in [*sorted(slabs), ceil_div(self._dense.shape[cut.axis], cut.height)]:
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
