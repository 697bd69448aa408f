"""Generates the checks that a call has a trace's key and Python state, and the lines that then read its values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from nuvec._backends.backend import backend_for
from nuvec._core.base.context import DEFAULTS, context, threads_off_fast_path
from nuvec._core.base.devices import CPU
from nuvec._core.base.habits import UncalledSlot
from nuvec._core.base.sizes import is_symbolic
from nuvec._core.graph.node import Type, shared_type
from nuvec._core.graph.scope import still_open
from nuvec._frontend.arrays.array import Array, Param
from nuvec._frontend.arrays.operands import refuse_masked
from nuvec._frontend.arrays.scalars import mark_of
from nuvec._frontend.arrays.unread_writes import used
from nuvec._frontend.transforms.captures.checks import Check
from nuvec._frontend.transforms.compiling.calls import FlatCall
from nuvec._frontend.transforms.compiling.shapeless import ShapelessTrace
from nuvec._frontend.transforms.compiling.source import Source
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.transforms.keys import key_source
from nuvec._frontend.trees.flat import ARRAY, FROZEN_PARAM, NUMPY_LEAVES, Container, Leaf, Same, Static, Structure
from nuvec._frontend.trees.kinds import RecordKind
from nuvec._frontend.trees.statics import equal_match, freeze, is_immutable, shallow_match
from nuvec._runtime.donation import are_unshared
from nuvec._runtime.evaluate import dense_values

_MAX_COMPARED_IN_PAIRS = 5  # a set is faster for more


class Miss(Exception):
    """A guard failed, so the general path decides."""


class Input(NamedTuple):
    """The variables of one of the tape's inputs."""

    value: str
    handle: str = ""
    node: str = ""  # only for an array of the state that is not written in place, which a reference would prevent


def _slot_name(cls: type, key: Any) -> Any:
    field = getattr(cls, str(key), None)
    return field.alias if isinstance(field, UncalledSlot) else key


def _is_not(variable: str, cls: str) -> str:
    """A watched handle gets its own class back once it is used."""
    return f"(type({variable}) is not {cls} and type(used({variable})) is not {cls})"


class Guards:
    """The lines leave each leaf and container in a variable."""

    def __init__(self, source: Source, trace: Trace, call: FlatCall) -> None:
        source.names |= {"Array": Array, "Param": Param, "Miss": Miss, "freeze": freeze}
        source.names |= {"context": context, "threads_off_fast_path": threads_off_fast_path, "used": used}
        self._source, self._constant, self._trace, self._call = source, source.constant, trace, call
        self._miss_if = source.miss_if
        program = trace.for_call(call).program
        assert program is not None
        self.program = program  # for a shapeless trace, that of this call
        self.in_state = {id(item) for item in call.state.objects} if call.mutates else set()
        self.parameters = source.fresh(call.key.positional)
        self.objects: list[str] = []  # the variable of each leaf and container, by number
        self.leaves: list[tuple[str, Leaf]] = []
        self.children: dict[int, list[str]] = {}  # of each container, with "None" for a static value
        self._guard_key()
        self._guard_handles()
        self.donatable = self._find_donatable()
        self._guard_distinct()
        self.sized = self._find_sized_trace() if isinstance(trace, ShapelessTrace) else ""
        self.inputs = self._read_inputs()

    def _guard_key(self) -> None:
        call, key = self._call, self._call.key
        differ = f"tuple(options) != {self._constant(tuple(call.options))}" if call.options else "options"
        is_unusual = "threads_off_fast_path and " * (key.settings is DEFAULTS)
        self._miss_if(f"{differ} or rest or ({is_unusual}context.untraced is not {self._constant(key.settings)})")
        for check in self._trace.checks:
            self._check(check)
        values = [*map(self._source.read, call.names), *self.parameters]
        values += self._source.unpack("options.values()", len(call.options)) if call.options else []
        for variable, part in zip(values, key.parts, strict=True):
            self._guard(variable, part)

    def _check(self, check: Check) -> None:
        value, constant = self._source.read(check.place), self._constant
        if check.view is type:
            self._miss_if(f"type({value}) is not {constant(check.expected)}")
        elif check.is_by_identity:
            self._miss_if(f"{value} is not {constant(check.held)} and not {constant(check.passes)}({value})")
        elif check.size is not None:
            self._miss_if(f"len({value}) != {check.size} and not {constant(check.passes)}({value})")
        else:
            self._miss_if(f"{constant(check.expected)} != {constant(check.view)}({value})")

    def _guard(self, variable: str, part: Structure) -> None:
        if isinstance(part, Same):
            self._miss_if(f"{variable} is not {self.objects[part.number]}")
        elif isinstance(part, Static) and (part.value is None or type(part.value) is bool):
            self._miss_if(f"{variable} is not {part.value}")
        elif isinstance(part, Static):
            is_other = f"{variable} is not {self._constant(part.value)} and " if is_immutable(part.value) else ""
            if matches := equal_match(part.value) if is_other else shallow_match(part.value, part.snapshot):
                is_other += f"not {self._constant(matches)}({variable}) and "
            self._miss_if(f"{is_other}freeze({variable}, []) != {self._constant(part.snapshot)}")
        elif isinstance(part, Leaf):
            self.objects.append(variable)
            self.leaves.append((variable, part))
            if part is not ARRAY:
                self._miss_if(f"{_is_not(variable, 'Param')} or {'not ' * (part is FROZEN_PARAM)}{variable}.frozen")
        else:
            instance = self._call.objects[len(self.objects)]
            number = len(self.objects)
            self.objects.append(variable)
            self._miss_if(f"type({variable}) is not {self._constant(part.kind.cls)}")
            children = list(zip(self._children(variable, part, instance), part.children, strict=True))
            self.children[number] = ["None" if isinstance(child, Static) else name for name, child in children]
            for child_variable, child in children:
                self._guard(child_variable, child)

    def _children(self, variable: str, part: Container, instance: Any) -> list[str]:
        tree_kind, count = part.kind, len(part.keys)
        if issubclass(tree_kind.cls, tuple | list) and not isinstance(tree_kind, RecordKind):
            return self._source.unpack(variable, count)
        if isinstance(tree_kind, RecordKind):
            if hasattr(instance, "__dict__"):
                self._miss_if(f"len({variable}.__dict__) != {len(vars(instance))}")
            names = (_slot_name(tree_kind.cls, key) for key in part.keys)
            fields = (self._source.attribute(variable, name, hasattr(instance, str(name))) for name in names)
            pairs = zip(fields, part.children, strict=True)  # a static value is mostly read once, so needs no variable
            return [field if isinstance(child, Static) else self._source.bind(field) for field, child in pairs]
        if tree_kind.cls is dict and not count:
            self._miss_if(variable)
            return []
        keys, values = f"tuple({variable})", f"{variable}.values()"
        if tree_kind.cls is not dict:
            keys, values = self._source.unpack(f"{self._constant(tree_kind.split)}({variable})", 2)
        if part.key_snapshot is None:
            self._miss_if(f"{keys} != {self._constant(part.keys)}")
        else:
            self._miss_if(f"freeze({keys}, []) != {self._constant(part.key_snapshot)}")
        return self._source.unpack(values, count)

    def _guard_handles(self) -> None:
        """Only inputs may be NumPy data. A captured array that is not read may still have lent its shape."""
        call, read = self._call, {capture for capture in self._trace.captures if isinstance(capture, int)}
        read_variables, stores_inputs = {self.objects[number] for number in read}, self._trace.stores_inputs
        for position, ((variable, role), leaf) in enumerate(zip(self.leaves, call.leaves, strict=True)):
            if role is ARRAY and (id(leaf) in self.in_state or position < call.named_leaves or stores_inputs):
                self._miss_if(_is_not(variable, "Array"))
            if role is ARRAY and (mark := self._trace.leaf_marks.get(position)) is not None:
                own = f"getattr({variable}, '_in_place', None) if type({variable}) is Array"
                self._miss_if(f"{'not ' * mark}({own} else {self._constant(mark_of)}({variable}))")
            if position < call.named_leaves and variable not in read_variables:
                self._miss_if(f"{variable}._node.type != {self._constant(call.key.types[position])}")

    def _find_donatable(self) -> list[tuple[str, str]]:
        """For each write that could be in place: the handle, and whether nothing else holds what is dropped with it.

        It counts references, so it comes before any further variable holds a handle.
        """
        found = []
        for reuse in self.program.plan.reuses:
            handle, dropped = self._trace.donatable[reuse.input]
            holders = "".join(f"{self.objects[number]}, " for number in dropped)
            test = f"{self._constant(are_unshared)}(({holders}))"
            found.append((self.objects[handle], self._source.bind(test) if dropped else "True"))
        return found

    def _guard_distinct(self) -> None:
        """Objects whose sharing is in the key must still be distinct, also from what the trace holds by handle."""
        call, trace, constant = self._call, self._trace, self._constant
        captured = zip(trace.captures, trace.tape.input_types[len(call.leaves) - call.named_leaves :], strict=False)
        held = [(handle, array_type) for handle, array_type in captured if not isinstance(handle, int)]
        hidden = [(handle, array_type) for handle, array_type in held if call.mutates or isinstance(handle, Param)]
        for handle, _ in hidden:
            if id(handle) in call.numbered:
                self._miss_if(f"{self.objects[call.numbered[id(handle)]]} is not {constant(handle)}")

        # Other guards tell apart objects of different classes or array types, so only those of one sort are compared.
        def told_by(array_type: Type) -> object:
            return array_type if trace.sized_leaves is None else (array_type.dtype, len(array_type.shape))

        leaves = zip(self.leaves, call.key.types, strict=True)
        leaf_sorts = {variable: (role is not ARRAY, told_by(array_type)) for (variable, role), array_type in leaves}
        objects = zip(self.objects, call.objects, strict=True)
        sorted_objects = [(leaf_sorts.get(variable, type(item)), variable) for variable, item in objects]
        is_covered = call.numbered.keys() <= call.named_ties.keys() and not (call.mutates or hidden)
        for ties in [call.named_ties] if is_covered else [call.named_ties, call.numbered]:
            members, others = [sorted_objects[number] for number in ties.values()], []
            if ties is call.numbered:
                outside = [(handle, array_type) for handle, array_type in hidden if id(handle) not in ties]
                members += [((isinstance(handle, Param), told_by(t)), constant(handle)) for handle, t in outside]
            if ties is call.numbered and call.mutates:  # no input may be an object of the state
                given = zip(sorted_objects, call.objects, strict=True)
                others = [entry for entry, item in given if id(item) not in ties and not isinstance(item, tuple)]
            others_of = _by_sort(others)
            for sort, variables in _by_sort(members).items():
                self._guard_apart(variables, others_of[sort], are_leaves=not isinstance(sort, type))

    def _guard_apart(self, members: list[str], others: list[str], are_leaves: bool) -> None:
        """The members must be distinct, and none of the others may be one of them."""
        if len(members) <= _MAX_COMPARED_IN_PAIRS:
            for first, second in (*combinations(members, 2), *product(members, others)):
                self._miss_if(f"{first} is {second}")
            return
        identities = members if are_leaves else [f"id({member})" for member in members]  # handles hash by identity
        tracked = self._source.bind(f"{{{', '.join(identities)}}}")
        self._miss_if(f"len({tracked}) != {len(members)}")
        for other in others:
            self._miss_if(
                f"type({other}) is Array and {other} in {tracked}" if are_leaves else f"id({other}) in {tracked}"
            )

    def _find_sized_trace(self) -> str:
        trace, reused = self._trace, [reuse.input for reuse in self.program.plan.reuses]
        assert isinstance(trace, ShapelessTrace)
        leaves = (self.leaves[place][0] for place in trace.sized_leaves)
        shapes = "".join(f"getattr({leaf}, '_node', {leaf}).shape, " for leaf in leaves)  # NumPy data has no node
        sized = self._source.bind(f"{self._constant(trace.for_shapes)}(({shapes}))")
        self._miss_if(f"{sized} is None or {sized}.reused != {reused}")
        return sized

    def _read_inputs(self) -> list[Input]:
        source, trace, call = self._source, self._trace, self._call
        source.names |= {"handle_value": _handle_value, "argument_value": _argument_value}
        inputs: list[Input] = []
        types, passed_through = enumerate(trace.input_types), set(self.program.plan.results)
        changed = {self.objects[number] for number in trace.changes.written}
        written = changed - {handle for handle, _ in self.donatable}

        def read(handle: str, may_be_numpy: bool = False) -> None:
            place, array_type = next(types)
            wanted = (
                f"{self.sized}.input_types[{place}]"
                if is_symbolic(array_type)
                else source.constant(shared_type(array_type))
            )
            node = source.fresh(1)[0] if handle in written else ""
            name = node or "node"
            is_ready = f"(({name} := {handle}._node).ready is {wanted} or {name}.ready == {wanted})"
            if may_be_numpy:
                otherwise = f"argument_value({handle}, {wanted}, {len(inputs) in passed_through})"
                value = f"{name}.value if type({handle}) is Array and {is_ready} else {otherwise}"
            else:
                value = f"{name}.value if {is_ready} else handle_value({handle}, {wanted}, {handle in changed})"
            inputs.append(Input(source.bind(value), handle, node))

        for (variable, role), leaf in list(zip(self.leaves, call.leaves, strict=True))[call.named_leaves :]:
            read(variable, role is ARRAY and id(leaf) not in self.in_state)
        for capture in trace.captures:
            read(self.objects[capture] if isinstance(capture, int) else source.constant(capture))
        if trace.draws:
            inputs.append(Input(source.bind(f"{source.constant(_position_value)}({source.constant(next(types)[1])})")))
        return [*inputs, *(Input(source.constant(value)) for value in dense_values(trace.constants))]


def _by_sort(variables: Iterable[tuple[object, str]]) -> defaultdict[object, list[str]]:
    groups = defaultdict(list)
    for sort, variable in variables:
        groups[sort].append(variable)
    return groups


def _handle_value(handle: Any, array_type: Type, is_written: bool = False) -> Any:
    """The value of an array that is not evaluated or not dense yet."""
    if not isinstance(handle, Array) or (is_written and getattr(handle, "_base", None)):  # `_write` tells a view's base
        raise Miss
    node = handle._node
    if node.type != array_type or node.error is not None or still_open(node.scopes):
        raise Miss
    return dense_values([node])[0]


def _argument_value(leaf: Any, array_type: Type, must_copy: bool) -> Any:
    """NumPy data is read where it lies, since the call ends before the caller can change it."""
    if type(used(leaf)) is Array:
        return _handle_value(leaf, array_type)
    if not isinstance(leaf, NUMPY_LEAVES) or leaf.shape != array_type.shape or leaf.dtype != array_type.dtype:
        raise Miss
    if array_type.device is not context.settings.device:
        raise Miss
    if must_copy or type(leaf) is not np.ndarray or not (leaf.flags.c_contiguous and leaf.flags.aligned):
        refuse_masked(leaf)
        leaf = np.array(leaf, order="C")
    return leaf if array_type.device is CPU else backend_for(array_type.device).from_host(leaf, array_type)


def _position_value(array_type: Type) -> Any:
    keys = key_source()
    if keys.base is None and array_type.device is CPU:
        return np.array(keys.offset, array_type.dtype)
    return dense_values([keys.position(array_type.device)])[0]
