"""Generates straight-line Python that repeats one trace: guards, one native call, and the write-back.

It is an optimisation only. Whenever a guard fails, the general path decides. Users' values reach the source only as
numbered constants, and field names only if they are plain identifiers.
"""

from __future__ import annotations

import keyword
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from nuvec.arrays.array import Array, Param
from nuvec.backends.backend import backend_for
from nuvec.backends.cpu.memory import allocate
from nuvec.backends.cpu.program import CpuProgram
from nuvec.backends.evaluate import dense_values
from nuvec.base.context import DEFAULTS, context, unusual_threads
from nuvec.base.devices import CPU
from nuvec.base.errors import Error
from nuvec.graph.node import BY_GRADIENT, Node, Type, shared_type
from nuvec.graph.scope import still_open
from nuvec.structure.flat import NUMPY_LEAVES
from nuvec.structure.kinds import UNSET, RecordKind
from nuvec.structure.nodes import ARRAY, FROZEN_PARAM, Container, Leaf, Same, Static, Structure
from nuvec.structure.statics import freeze, is_immutable, private_copy
from nuvec.transforms.compiling.calls import Call, NumpyCapture, numpy_snapshot
from nuvec.transforms.compiling.direct_call import direct_call
from nuvec.transforms.compiling.names import Name
from nuvec.transforms.compiling.spare import are_unshared, is_spare
from nuvec.transforms.compiling.tracing import Trace
from nuvec.transforms.keys import key_source

_STAND_IN_CONTAINERS = (list, dict, tuple)


class _Miss(Exception):
    pass


def _handle_value(handle: Any, kind: Type) -> Any:
    """The value of an array that is not evaluated or not dense yet."""
    if not isinstance(handle, Array):
        raise _Miss
    node = handle._node
    if node.type != kind or node.error is not None or still_open(node.scopes):
        raise _Miss
    return dense_values([node])[0]


def _argument_value(leaf: Any, kind: Type, must_copy: bool) -> Any:
    """NumPy data is read where it lies, since the call ends before the caller can change it."""
    if type(leaf) is Array:
        return _handle_value(leaf, kind)
    if not isinstance(leaf, NUMPY_LEAVES) or leaf.shape != kind.shape or leaf.dtype != kind.dtype:
        raise _Miss
    if kind.device is not context.settings.device:
        raise _Miss
    if must_copy or type(leaf) is not np.ndarray or not (leaf.flags.c_contiguous and leaf.flags.aligned):
        leaf = np.array(leaf, order="C")
    return leaf if kind.device is CPU else backend_for(kind.device).from_host(leaf, kind)


def _position_value(kind: Type) -> Any:
    keys = key_source()
    if keys.base is None and kind.device is CPU:
        return np.array(keys.offset, kind.dtype)
    return dense_values([keys.position(kind.device)])[0]


_HELPERS = {
    "Array": Array,
    "Param": Param,
    "Node": Node,
    "Error": Error,
    "Miss": _Miss,
    "missed": lambda args, options: UNSET,
    "UNSET": UNSET,
    "new": object.__new__,
    "context": context,
    "unusual_threads": unusual_threads,
    "given": lambda *args: tuple([arg for arg in args if arg is not UNSET]),
    "allocate": allocate,
    "are_unshared": are_unshared,
    "is_spare": is_spare,
    "freeze": freeze,
    "private_copy": private_copy,
    "numpy_snapshot": numpy_snapshot,
    "handle_value": _handle_value,
    "argument_value": _argument_value,
    "position_value": _position_value,
    "key_source": key_source,
}


class FastCall(NamedTuple):
    trace: Trace
    call: Callable[..., Any]  # hands a miss to the general path
    attempt: Callable[..., Any]  # gives UNSET for a miss


def fast_call(trace: Trace, call: Call, names: Sequence[Name], owner: Any) -> FastCall:
    """`owner` has `_hits`, `_direct_hits`, `_general_call(args, options)` and `_failed_call(trace, error)`."""
    counted = {id(name) for name in call.names}
    vacant = {i: name for i, name in enumerate(names) if id(name) not in counted and _may_become_array(name)}
    variant: Any = tuple((i, type(name.value())) for i, name in vacant.items())
    if variant not in trace.fast_calls:
        attempt = _generate(trace, call, list(vacant.values()), owner)
        scope = attempt.__globals__ | {"missed": owner._general_call}
        general = FunctionType(attempt.__code__.replace(), scope, None, attempt.__defaults__)
        entry = general if vacant else direct_call(trace, general, owner._direct_hits)
        trace.fast_calls[variant] = FastCall(trace, entry, attempt)
    return trace.fast_calls[variant]  # type: ignore[no-any-return]


def _may_become_array(name: Name) -> bool:
    """Whether the name holds a stand-in, which is worth a guard: None, a number, or an empty container."""
    value = name.value()
    if type(value) in _STAND_IN_CONTAINERS:
        return not value
    return not isinstance(name.holder, tuple) and (value is None or isinstance(value, int | float))


def _generate(trace: Trace, call: Call, vacant: Sequence[Name], owner: Any) -> Callable[..., Any]:
    writer = _Writer(trace, call)
    guards = writer.guards(vacant)
    run, finish = writer.run(), writer.finish()
    named = "".join(f"{name}=UNSET, " for name in writer.parameters) + "/, " * bool(writer.parameters)
    source = [
        f"def call({named}*rest, **options):",
        "    try:",
        *(f"        {line}" for line in guards),
        "    except Error as error:",
        "        return owner._failed_call(trace, error)",
        "    except (Miss, AttributeError, KeyError, ValueError):",
        "        pass",
        "    else:",
        "        owner._hits += 1",
        *(f"        {line}" for line in (*run, *finish)),
        f"    {' = '.join(writer.held())} = None",
        f"    return missed(given({', '.join(writer.parameters)}) + rest, options)",
    ]
    scope = {**_HELPERS, **writer.constants, "owner": owner, "trace": trace}
    exec(compile("\n".join(source), "<nuvec compiled call>", "exec"), scope)
    return scope["call"]  # type: ignore[no-any-return]


class _Writer:
    def __init__(self, trace: Trace, call: Call) -> None:
        self._trace, self._call = trace, call
        self._in_state = {id(item) for item in call.state.objects} if call.mutates else set()
        self.constants: dict[str, Any] = {}
        self._lines: list[str] = []
        self._count = 0
        self._objects: list[str] = []  # the variable of each leaf and container, by number
        self._leaves: list[tuple[str, Leaf]] = []
        self._inputs: list[str] = []
        self._spare: list[str] = []
        self._outputs: list[str] = []
        self._nodes: list[str] = []
        self.parameters = self._variables(call.key.positional)

    def _constant(self, value: Any) -> str:
        self.constants[f"k{len(self.constants)}"] = value
        return f"k{len(self.constants) - 1}"

    def _variables(self, count: int) -> list[str]:
        self._count += count
        return [f"v{number}" for number in range(self._count - count, self._count)]

    def _bind(self, expression: str) -> str:
        (variable,) = self._variables(1)
        self._lines.append(f"{variable} = {expression}")
        return variable

    def _unpack(self, expression: str, count: int) -> list[str]:
        variables = self._variables(count)
        self._lines.append(f"[{', '.join(variables)}] = {expression}")
        return variables

    def _miss_if(self, condition: str) -> None:
        self._lines.append(f"if {condition}: raise Miss")

    def guards(self, vacant: Sequence[Name]) -> list[str]:
        call, key = self._call, self._call.key
        differ = f"tuple(options) != {self._constant(tuple(call.options))}" if call.options else "options"
        is_unusual = "unusual_threads and " * (key.settings is DEFAULTS)
        self._miss_if(f"{differ} or rest or ({is_unusual}context.untraced is not {self._constant(key.settings)})")
        for name in vacant:  # a name that comes to hold an array starts to count
            value, cls = self._read(name), type(name.value())
            is_filled = f" or {value}" if cls in _STAND_IN_CONTAINERS else ""
            self._miss_if(f"type({value}) is not {self._constant(cls)}{is_filled}")
        values = [self._bind(self._read(name)) for name in call.names] + self.parameters
        values += self._unpack("options.values()", len(call.options)) if call.options else []
        for variable, part in zip(values, key.parts, strict=True):
            self._guard(variable, part)
        self._guard_handles()
        self._find_spare()
        self._guard_distinct()
        self._read_inputs()
        return self._take_lines()

    def _read(self, name: Name) -> str:
        holder = self._constant(name.holder)
        if isinstance(name.holder, tuple | dict):
            return f"{holder}[{0 if isinstance(name.holder, tuple) else self._constant(name.label)}]"
        return f"{holder}.cell_contents"

    def _guard(self, variable: str, part: Structure) -> None:
        if isinstance(part, Same):
            self._miss_if(f"{variable} is not {self._objects[part.number]}")
        elif isinstance(part, NumpyCapture):
            self._miss_if(f"type({variable}) is not {self._constant(type(part.value))}")
            self._miss_if(f"numpy_snapshot({variable}) != {self._constant(part.snapshot)}")
        elif isinstance(part, Static):
            is_other = f"{variable} is not {self._constant(part.value)} and " if is_immutable(part.value) else ""
            self._miss_if(f"{is_other}freeze({variable}, []) != {self._constant(part.snapshot)}")
        elif isinstance(part, Leaf):
            self._objects.append(variable)
            self._leaves.append((variable, part))
            if part is not ARRAY:
                self._miss_if(f"type({variable}) is not Param or {'not ' * (part is FROZEN_PARAM)}{variable}.frozen")
        else:
            instance = self._call.objects[len(self._objects)]
            self._objects.append(variable)
            self._miss_if(f"type({variable}) is not {self._constant(part.kind.cls)}")
            for child_variable, child in zip(self._children(variable, part, instance), part.children, strict=True):
                self._guard(child_variable, child)

    def _children(self, variable: str, part: Container, instance: Any) -> list[str]:
        kind, count = part.kind, len(part.keys)
        if issubclass(kind.cls, tuple | list) and not isinstance(kind, RecordKind):
            return self._unpack(variable, count)
        if isinstance(kind, RecordKind):
            if hasattr(instance, "__dict__"):
                self._miss_if(f"len({variable}.__dict__) != {len(vars(instance))}")
            return [self._bind(self._field(variable, key, hasattr(instance, str(key)))) for key in part.keys]
        keys, values = f"tuple({variable})", f"{variable}.values()"
        if kind.cls is not dict:
            keys, values = self._unpack(f"{self._constant(kind.split)}({variable})", 2)
        if part.key_snapshot is None:
            self._miss_if(f"{keys} != {self._constant(part.keys)}")
        else:
            self._miss_if(f"freeze({keys}, []) != {self._constant(part.key_snapshot)}")
        return self._unpack(values, count)

    def _field(self, variable: str, name: Any, is_set: bool) -> str:
        if is_set and name.isidentifier() and name.isascii() and not keyword.iskeyword(name):
            return f"{variable}.{name}"
        return f"getattr({variable}, {self._constant(name)}, UNSET)"

    def _guard_handles(self) -> None:
        """Only inputs may be NumPy data. A captured array that is not read may still have lent its shape."""
        call, read = self._call, {capture for capture in self._trace.captures if isinstance(capture, int)}
        read_variables = {self._objects[number] for number in read}
        for position, ((variable, role), leaf) in enumerate(zip(self._leaves, call.leaves, strict=True)):
            if role is ARRAY and (id(leaf) in self._in_state or position < call.named_leaves):
                self._miss_if(f"type({variable}) is not Array")
            if position < call.named_leaves and variable not in read_variables:
                self._miss_if(f"{variable}._node.type != {self._constant(call.key.types[position])}")

    def _find_spare(self) -> None:
        """It counts references, so it comes before any further variable holds a handle or a value."""
        assert self._trace.program is not None
        for reuse in self._trace.program.plan.reuses:
            handle, dropped = self._trace.spare[reuse.input]
            holders = "".join(f"{self._objects[number]}, " for number in dropped)
            unshared = f" and are_unshared(({holders}))" if dropped else ""
            self._spare.append(self._bind(f"is_spare({self._objects[handle]}){unshared}"))

    def _guard_distinct(self) -> None:
        """Objects whose sharing is in the key must still be distinct, also from what the trace holds by handle."""
        call = self._call
        hidden = [handle for handle in self._trace.captures if call.mutates and not isinstance(handle, int)]
        for handle in hidden:
            if id(handle) in call.numbered:
                self._miss_if(f"{self._objects[call.numbered[id(handle)]]} is not {self._constant(handle)}")
        is_covered = call.numbered.keys() <= call.named_ties.keys() and not call.mutates
        for ties in [call.named_ties] if is_covered else [call.named_ties, call.numbered]:
            members = [self._identity(number) for number in ties.values()]
            members += [self._constant(handle) for handle in hidden if ties is call.numbered and id(handle) not in ties]
            if len(members) > (not call.mutates):
                tracked = self._bind(f"{{{', '.join(members)}}}")
                self._miss_if(f"len({tracked}) != {len(members)}")
                self._guard_apart(tracked, ties)

    def _guard_apart(self, tracked: str, ties: dict[int, int]) -> None:
        """No input may be an object of the state."""
        if not self._call.mutates:
            return
        for number, item in enumerate(self._call.objects):
            variable = self._objects[number]
            if id(item) not in ties and isinstance(item, (Array, *NUMPY_LEAVES)):
                self._miss_if(f"type({variable}) is Array and {variable} in {tracked}")
            elif id(item) not in ties and not isinstance(item, tuple):
                self._miss_if(f"id({variable}) in {tracked}")

    def _identity(self, number: int) -> str:
        """Handles hash by identity already."""
        variable = self._objects[number]
        return variable if isinstance(self._call.objects[number], Array) else f"id({variable})"

    def _read_inputs(self) -> None:
        trace, call = self._trace, self._call
        assert trace.program is not None
        types, passed_through = iter(trace.tape.input_types), set(trace.program.plan.results)
        for (variable, role), leaf in list(zip(self._leaves, call.leaves, strict=True))[call.named_leaves :]:
            may_be_numpy = role is ARRAY and id(leaf) not in self._in_state
            self._read_input(variable, next(types), may_be_numpy, len(self._inputs) in passed_through)
        for capture in trace.captures:
            handle = self._objects[capture] if isinstance(capture, int) else self._constant(capture)
            self._read_input(handle, next(types))
        if trace.draws:
            self._inputs.append(self._bind(f"position_value({self._constant(next(types))})"))
        self._inputs += map(self._constant, dense_values(trace.constants))

    def _read_input(self, variable: str, kind: Type, may_be_numpy: bool = False, must_copy: bool = False) -> None:
        wanted = self._constant(shared_type(kind))
        is_ready = f"((node := {variable}._node).ready is {wanted} or node.ready == {wanted})"
        if may_be_numpy:
            otherwise = f"argument_value({variable}, {wanted}, {must_copy})"
            value = f"node.value if type({variable}) is Array and {is_ready} else {otherwise}"
        else:
            value = f"node.value if {is_ready} else handle_value({variable}, {wanted})"
        self._inputs.append(self._bind(value))

    def held(self) -> list[str]:
        """The variables that a miss must clear, or they would keep another trace from writing in place."""
        return ["node", *(f"v{number}" for number in range(len(self.parameters), self._count) if self._call.mutates)]

    def run(self) -> list[str]:
        """Runs the program and makes its results' nodes. The state is untouched if any of that raises."""
        program, before, undo = self._trace.program, [], []
        if isinstance(program, CpuProgram) and self._spare:
            before = [
                f"arrays = {self._constant(program.prepare)}([{', '.join(self._inputs)}], [{', '.join(self._spare)}])"
            ]
            undo = [f"    {self._constant(program.undo)}(arrays)"]
        self._lines.append(self._call_program())
        for value, kind in zip(self._outputs, self._trace.tape.output_types, strict=True):
            self._nodes.append(node := self._bind("Node()"))
            self._lines.append(f"{node}.type = {node}.ready = {self._constant(shared_type(kind))}")
            self._lines.append(f"{node}.value = {value}")
        handlers = ["except Error as error:", *undo, "    return owner._failed_call(trace, error)"]
        handlers += ["except BaseException:", *undo, "    raise"] if undo else []
        return [*before, "try:", *(f"    {line}" for line in self._take_lines()), *handlers]

    def _call_program(self) -> str:
        program = self._trace.program
        assert program is not None
        if not isinstance(program, CpuProgram):
            self._outputs = self._variables(len(self._trace.tape.outputs))
            return f"[{', '.join(self._outputs)}] = {self._constant(program.run)}([{', '.join(self._inputs)}])"
        pooled, made = self._variables(len(program.pooled)), self._variables(program.returned)
        arrays = [*self._inputs, *pooled, *made]
        self._outputs = [arrays[place] for place in program.results]
        if self._spare:
            return f"[{', '.join(arrays)}] = *arrays, *{self._constant(program.native)}(*arrays)"
        fresh = [
            f"({v} := allocate({self._constant(s)}, {self._constant(d)}))"
            for v, (s, d) in zip(pooled, program.pooled, strict=True)
        ]
        return f"[{', '.join(made)}] = {self._constant(program.native)}({', '.join([*self._inputs, *fresh])})"

    def finish(self) -> list[str]:
        trace, changes = self._trace, self._trace.changes
        results, changed = iter(self._nodes[: trace.result_leaves]), iter(self._nodes[trace.result_leaves :])
        self._lines += [f"{self._objects[number]}._node = {next(changed)}" for number in changes.written]
        if trace.hides_params and self._nodes:
            marked = "".join(f"{node}.from_param = " for node in self._nodes)
            self._lines.append(f"if not context.no_grad: {marked}{BY_GRADIENT}")
        known = list(self._objects)
        for number, part in changes.refilled:
            values = ", ".join([self._build(child, changed, known) for child in part.children])
            self._lines.append(
                f"{self._constant(part.kind.refill)}({known[number]}, {self._constant(part.keys)}, [{values}])"
            )
        self._lines += [f"{self._objects[number]}.frozen = {flag}" for number, flag in changes.frozen]
        if trace.distance is None:
            self._lines.append(f"key_source().move_to({self._nodes[-1]})")
        elif trace.distance:
            self._lines.append(f"key_source().advance({trace.distance})")
        result = self._build(trace.result, results, [])
        return [*self._take_lines(), f"return {result}"]

    def _build(self, part: Structure, nodes: Iterator[str], known: list[str]) -> str:
        if isinstance(part, Same):
            return known[part.number]
        if isinstance(part, Static):
            value = self._constant(part.value)
            return value if is_immutable(part.value) else f"private_copy({value})"
        if isinstance(part, Leaf):
            known.append(handle := self._bind(f"new({'Array' if part is ARRAY else 'Param'})"))
            self._lines.append(f"{handle}._node = {next(nodes)}")
            self._lines += [] if part is ARRAY else [f"{handle}.frozen = {part is FROZEN_PARAM}"]
            return handle
        number = len(known)
        known.append("")
        values = "".join([f"{self._build(child, nodes, known)}, " for child in part.children])
        general = f"{self._constant(part.kind.build)}({self._constant(part.keys)}, [{values}])"
        known[number] = self._bind(f"({values})" if part.kind.cls is tuple else general)
        return known[number]

    def _take_lines(self) -> list[str]:
        lines, self._lines = self._lines, []
        return lines
