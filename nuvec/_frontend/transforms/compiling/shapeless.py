"""A trace whose arguments have symbolic sizes. For the sizes of a call it gives an ordinary trace."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from nuvec._backends.backend import Program
from nuvec._backends.families import Family
from nuvec._compiler.explain import describe_guard, describe_guards, describe_plan
from nuvec._compiler.lowering import count_ops
from nuvec._core.base.cached import cached_property
from nuvec._core.base.context import context
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import MIN_SYMBOL, Symbols, plain
from nuvec._core.base.templates import Template, are_symbol_values, guard_test
from nuvec._core.control.loop import all_equations
from nuvec._core.graph.node import Type, with_sizes
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.tape import Tape
from nuvec._frontend.arrays.array import Array, Param
from nuvec._frontend.transforms.compiling.calls import FlatCall, Key
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees.flat import Static, walk

Axes: TypeAlias = Collection[tuple[int, int]]  # each is the number of a call's leaf, and one of its axes
Shapes: TypeAlias = tuple[Shape, ...]

_MAX_OPS, _MIN_SIZED = 1 << 20, 64  # they bound the programs that a trace keeps
_SHARED = "result", "result_leaves", "result_marks", "changes", "hides_params", "plain_inputs", "donatable"


def input_axes(call: FlatCall) -> set[tuple[int, int]]:
    """Those of the arguments, but not of a model or a state, which get symbols only once they have changed."""
    in_state = {id(leaf) for leaf in call.state.leaves} if call.mutates else ()
    return {
        (place, axis)
        for place, leaf in list(enumerate(call.leaves))[call.named_leaves :]
        if not (isinstance(leaf, Param) or call.in_module[place] or id(leaf) in in_state)
        for axis in range(len(call.key.types[place].shape))
    }


def differing_axes(old: Key, new: Key) -> set[tuple[int, int]] | None:
    """None if the keys differ in more than sizes."""
    if old._replace(types=()) != new._replace(types=()):
        return None
    found = set()
    for place, (was, now) in enumerate(zip(old.types, new.types, strict=True)):
        if was != now:
            if was[1:] != now[1:] or len(was.shape) != len(now.shape):
                return None
            found |= {(place, axis) for axis, size in enumerate(now.shape) if size != was.shape[axis]}
    return found


class ShapelessTrace(Trace):
    """Its key is that of the call that was traced. Of the `free` axes, those of size 0 or 1 got no symbol."""

    sized_leaves: Sequence[int]

    @context.restoring
    def __init__(self, f: Callable[..., Any], call: FlatCall, free: Axes) -> None:
        types, paths = call.key.types, call.key.leaf_paths()
        self.free = free
        self._axes = sorted((place, axis) for place, axis in free if types[place].shape[axis] >= MIN_SYMBOL)
        self.sized_leaves = sorted({place for place, _ in self._axes})
        names = [f"{paths[place]}.shape[{axis}]" for place, axis in self._axes]
        with Symbols([types[place].shape[axis] for place, axis in self._axes], names, "trace") as symbols:
            given = with_sizes(types, self._axes, symbols.sizes)
            super().__init__(f, call, given[call.named_leaves :], symbols)
            self.tapes = Template(self.tape, symbols, (Primitive,))
            self._fix_what_python_keeps(symbols)
        self.symbols, self._broken = symbols, guard_test(symbols)
        self.signatures = Template((self.input_types, self.output_types, self.distance), symbols)
        self._shapes = Template(tuple(given[place].shape for place in self.sized_leaves), symbols)
        devices = {array_type.device for array_type in self.tape.types}
        self.family = Family(devices.pop(), self.tapes, symbols, self.donatable) if len(devices) == 1 else None
        self._sized: dict[Shapes, SizedTrace] = {}
        self._capacity = max(_MAX_OPS // count_ops(self.tape), _MIN_SIZED) if self.tape.equations else _MIN_SIZED

    def _fix_what_python_keeps(self, symbols: Symbols) -> None:
        """Numbers in the results and the state, and any that a callback may hold, cannot be filled in."""
        rules = {id(param) for op in all_equations(self.tape) if op.prim.inlined for param in op.params}
        self.has_rules = bool(self.tapes.opaque)
        if any(id(part) not in rules for part in self.tapes.opaque):
            plain(symbols.sizes)
        for structure in (self.result, *(part for _, part in self.changes.refilled)):
            for _, part in walk(structure):
                if isinstance(part, Static):
                    part.value, part.snapshot = plain(part.value), plain(part.snapshot)

    def _values(self, shapes: Shapes) -> list[int] | None:
        """Those of the symbols. None if an axis that has none differs."""
        given = dict(zip(self.sized_leaves, shapes, strict=True))
        values = [sum(given[place][axis : axis + 1]) for place, axis in self._axes]
        return values if are_symbol_values(values) and self._shapes.filled(values) == shapes else None

    def _shapes_in(self, key: Key) -> Shapes:
        return tuple([key.types[place].shape for place in self.sized_leaves])

    def for_shapes(self, shapes: Shapes) -> SizedTrace | None:
        """For those of the `sized_leaves`. None if they break a guard."""
        if (trace := self._sized.get(shapes)) is None:
            if (values := self._values(shapes)) is None or self._broken(*values):
                return None
            for oldest in list(self._sized)[: -self._capacity]:
                self._sized.pop(oldest, None)
            trace = self._sized[shapes] = SizedTrace(self, values)
        return trace

    def for_call(self, call: FlatCall) -> Trace:
        trace = self.for_shapes(self._shapes_in(call.key))
        assert trace is not None
        return trace

    def takes(self, call: FlatCall) -> bool:
        if self.has_rules and is_transformed(call, self._hidden):
            return False  # its custom rules would run, and may hold the sizes that were traced
        changed = differing_axes(self.key, call.key)
        return changed is not None and changed <= {*self._axes} and bool(self.for_shapes(self._shapes_in(call.key)))

    def explained(self, call: FlatCall) -> str:
        values = self._values(self._shapes_in(call.key))
        assert values is not None
        lines = ["symbols:", *(f"  {name} = {value}" for name, value in zip(self.symbols.names, values, strict=True))]
        lines += ["guards of the trace:", *describe_guards(self.symbols)]
        if self.family is None:
            return "\n".join([*lines, Trace.explained(self.for_call(call), call)])
        plan, symbols = self.family.whole_plan(values)
        names = call.key.leaf_paths()[call.named_leaves :]
        return "\n".join([*lines, "guards of the plan:", *describe_guards(symbols), describe_plan(plan, names)])

    def change_to(self, key: Key) -> str:
        change, changed = super().change_to(key), differing_axes(self.key, key)
        if not changed or not changed <= {*self.free}:
            return change
        if not changed <= {*self._axes} or (values := self._values(self._shapes_in(key))) is None:
            return f"{change}, and sizes 0 and 1 have traces of their own"
        guard = self._broken(*values)
        return f"{change}, but the trace assumed {describe_guard(guard)}" if guard else change


def is_transformed(call: FlatCall, hidden: Sequence[tuple[Any, Type]] = ()) -> bool:
    handles = (x for x in (*call.leaves, *(handle for handle, _ in hidden)) if isinstance(x, Array))
    return bool(context.scopes) or any(handle._node.scopes for handle in handles)


class SizedTrace(Trace):
    def __init__(self, general: ShapelessTrace, values: Sequence[int]) -> None:
        vars(self).update({name: getattr(general, name) for name in _SHARED})
        self._tapes, self._family, self.values = general.tapes, general.family, values
        inputs, outputs, self.distance = general.signatures.filled(values)
        self.input_types, self.output_types = inputs, outputs

    @cached_property
    def tape(self) -> Tape:  # type: ignore[override]
        return self._tapes.filled(self.values)

    @cached_property
    def program(self) -> Program | None:
        return None if self._family is None else self._family.program(self.values)

    @cached_property
    def reused(self) -> list[int] | None:
        """The inputs that it may write in place."""
        return None if self.program is None else [reuse.input for reuse in self.program.plan.reuses]
