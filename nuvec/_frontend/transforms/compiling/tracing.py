"""Traces a call. The function works on copies of its arguments, and whatever it did to captures is undone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nuvec._backends.backend import Program
from nuvec._backends.cache import program_for
from nuvec._compiler.explain import describe_plan
from nuvec._compiler.planner import make_plan
from nuvec._core.base.cached import cached_property
from nuvec._core.base.context import context
from nuvec._core.base.dtypes import is_inexact
from nuvec._core.base.errors import TraceError
from nuvec._core.base.interrupts import completed
from nuvec._core.base.sizes import Symbols
from nuvec._core.control.foreign import CALLBACK, PURE_CALLBACK
from nuvec._core.control.lists import split
from nuvec._core.control.loop import all_equations
from nuvec._core.graph.node import BY_GRADIENT, Node, Type, data, placeholder
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.scope import Scope, UserScope, still_open
from nuvec._core.graph.tape import Tape, made_in, record
from nuvec._frontend.arrays.array import Array, Param
from nuvec._frontend.arrays.handle import Handle
from nuvec._frontend.arrays.scalars import Assumption, mark_of
from nuvec._frontend.arrays.trainable import is_parameter, mark_as_parameters
from nuvec._frontend.transforms.captures.checks import Before, Check
from nuvec._frontend.transforms.captures.discovery import Discovery
from nuvec._frontend.transforms.captures.host_random import without_host_draws
from nuvec._frontend.transforms.captures.probes import ATOMS, Place
from nuvec._frontend.transforms.compiling.calls import FlatCall, Key
from nuvec._frontend.transforms.keys import MASK, KeySource, key_source, position_type
from nuvec._frontend.trees import commits
from nuvec._frontend.trees.changes import Changes, Watch
from nuvec._frontend.trees.flat import (
    Container,
    Flat,
    Leaf,
    Same,
    Static,
    Structure,
    build,
    difference,
    handles,
    leaf_paths,
    shown,
    walk,
)
from nuvec._frontend.trees.statics import is_immutable
from nuvec._runtime.evaluate import dense_values, emit_effect, interpret
from nuvec._runtime.native_calls import LastUse

_FIXES_OF_CHANGES = {
    "compile_mut": "pass it in the state, the first argument",
    "export_onnx": "put a model in eval(), or change a copy.deepcopy of an argument and return that",
}


class Recorder:
    """Stands between a trace and the handles that were there before it, so that those are never touched."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.inputs: dict[int, tuple[Handle, Node]] = {}  # by the handle's id
        self.arguments: dict[int, Node] = {}  # the placeholders of the arguments, likewise
        self.writes: dict[int, tuple[Handle, Node]] = {}
        self._last_read: dict[int, Node] = {}

    def read(self, handle: Handle) -> Node:
        node = self._last_read[id(handle)] = self._node_of(handle)
        return node

    def was_read_as_it_is(self, item: Any) -> bool:
        return isinstance(item, Handle) and self._last_read.get(id(item)) is self.latest(item)

    def _node_of(self, handle: Handle) -> Node:
        if getattr(handle, "_born", 0) > self.scope.start or handle._node.error is not None:
            return handle._node
        known = self.writes.get(id(handle)) or self.inputs.get(id(handle))
        if known is None:
            known = self.inputs[id(handle)] = handle, placeholder(self.scope, handle._node.type)
        return known[1]

    def write(self, handle: Handle, node: Node) -> None:
        self.writes[id(handle)] = handle, node

    def as_arguments(self) -> dict[Node, Node]:
        """For each captured array that this call also got as an argument, the argument's placeholder."""
        return {node: self.arguments[key] for key, (_, node) in self.inputs.items() if key in self.arguments}

    def latest(self, handle: Handle) -> Node:
        """Changes exactly when the handle is written, and counts as no read."""
        return self.writes[id(handle)][1] if id(handle) in self.writes else handle._node


def _refuse_replaced_scalars(state: Flat, marks: Sequence[Assumption | None], label: str) -> None:
    replaced = {id(scalar) for mark in marks if mark is not None for scalar in mark.replaced}
    for position, leaf in enumerate(state.leaves if replaced else ()):
        if id(leaf) in replaced:
            path = shown(leaf_paths(state.structure, label)[position])
            problem = f"{path} is an element or a computed number, which `+=` replaces, so the state would not change"
            fix = "make it with nv.array(...), or write `t = t + ...` if that is meant"
            raise TraceError(state.op_name, f"{problem}; {fix}")


class Trace:
    """The tape's inputs are the arguments' leaves, the captured handles that were read, the random position if it
    draws, and constants. Its outputs are the result's leaves, the changes, and the position if that is not fixed.
    """

    sized_leaves: Sequence[int] | None = None  # if it is shapeless, those of the key that may have other shapes

    @context.restoring
    def __init__(
        self, f: Callable[..., Any], call: FlatCall, types: Sequence[Type] = (), symbols: Symbols | None = None
    ) -> None:
        """With `symbols`, the arguments have the given `types`."""
        self.key = key = call.key
        self.key_hash, self.names = call.key_hash, tuple(call.names)
        self.checks: Sequence[Check] = ()  # of the Python state that the function could read
        self.new_state: Structure | None = None  # if the call changes the state's structure
        with UserScope(call.op_name, abstract=True) as scope:
            recorder, start = Recorder(scope), placeholder(scope, position_type(key.settings.device))
            keys = KeySource(start, 0, scope.start)
            if symbols:
                symbols.scope = scope
            holding = context.holding
            with holding("recorder", recorder), holding("random", keys), holding("symbols", symbols or context.symbols):
                inputs = [placeholder(scope, x) for x in types or [node.type for node in call.argument_nodes]]
                recorder.arguments = dict(zip(map(id, call.leaves[call.named_leaves :]), inputs, strict=True))
                outputs = self._run(f, call, inputs, recorder)
                self.draws = keys.was_read or keys.base is not start
                self.distance = keys.offset if keys.base is start else None
                outputs += [keys.position(start.device)] if self.distance is None else []
            read = list(recorder.inputs.values())
            inputs += [*(node for _, node in read), *([start] if self.draws else [])]
            self.tape, self.constants, _ = record(inputs, outputs, made_in(scope), scope.effects)
        self.input_types, self.output_types = self.tape.input_types, self.tape.output_types
        numbers = {id(item): number for number, item in enumerate(call.objects[: call.named_objects])}
        # A named capture goes by its number, since it may be rebound; any other is read from its very handle.
        self.captures: list[int | Handle] = [numbers.get(id(handle), handle) for handle, _ in read]
        self._hidden = [(handle, node.type) for handle, node in read if id(handle) not in numbers]
        self.errors = [node.error for node in outputs]
        self.has_failed = any(self.errors)
        outside = [*(handle._node for handle, _ in read), *self.constants]
        self.is_reusable = not any(still_open(node.scopes) for node in outside)
        # The results of a native call have no history, which a graph of variables must be able to tell.
        leaves = [*call.leaves, *(handle for handle, _ in read)]
        stepped = {id(call.objects[number]) for number in self.changes.written}  # their old values are constants
        self.hides_params = any(isinstance(x, Param) and not x.frozen and id(x) not in stepped for x in leaves)
        in_state = {id(leaf) for leaf in call.state.leaves} if call.mutates else set()
        kept = {part.number for _, new in self.changes.refilled for _, part in walk(new) if isinstance(part, Same)}
        self.stores_inputs = any(number in kept for number in range(call.first_input, len(call.objects)))
        given = zip([*call.leaves[call.named_leaves :], *(handle for handle, _ in read)], inputs, strict=False)
        # The inputs that may have been computed from a Param.
        self.plain_inputs = [
            place
            for place, (leaf, node) in enumerate(given)
            if is_inexact(node.dtype) and not isinstance(leaf, Param) and id(leaf) not in in_state
        ]
        self.donatable = _donatable_inputs(call, self.changes)
        self.last_use = LastUse()

    def _run(self, f: Callable[..., Any], call: FlatCall, inputs: Nodes, recorder: Recorder) -> list[Node]:
        marks = [None if mark is None else Assumption(mark) for mark in call.marks(call.named_leaves)]
        key, objects, next_leaf = call.key, call.objects[: call.named_objects], handles(inputs, marks)
        args, named = split(
            [build(part, next_leaf, objects, private=True) for part in key.parts[key.named :]], key.positional
        )
        watch, originals = Watch(objects, recorder.latest), Watch(call.objects, recorder.latest)
        try:
            result = Flat(f(*args, **dict(zip(call.options, named, strict=True))), call.op_name)
            mark_as_parameters(own for own, copy in zip(call.objects, objects, strict=True) if is_parameter(copy))
            self.result, self.result_leaves = result.structure, len(result.leaves)
            self.changes, changed = watch.changes(call.op_name)
            read = [n for n, x in enumerate(objects) if self.changes.written and recorder.was_read_as_it_is(x)]
            self.changes = self.changes._replace(marks=list(map(bool, self.changes.marks)), read=read)
            self.result_marks = list(map(bool, result.marks()))
            numbered = enumerate(marks, call.named_leaves)
            # The leaves with no axes for which it mattered whether `+=` changes them in place.
            self.leaf_marks = {n: bool(x.mark) for n, x in numbered if x is not None and x.was_asked}
            if call.op_name != "eval_shape":
                self._refuse_changes(call, recorder)
            if call.mutates:
                state = Flat(args[0], call.op_name)
                _refuse_replaced_scalars(state, marks, key.labels[key.named])
                after = state.structure
                self.state_change = difference(call.state.structure, after, exact=False, path=key.labels[key.named])
                self.new_state = after if self.state_change else None
            outputs = [*result.nodes(), *changed]
            watch.restore_containers()
            bypassed = originals.restore_containers()
        except BaseException:
            originals.restore_containers()
            raise
        if bypassed and call.op_name != "eval_shape":
            path, fix = shown(key.object_paths()[bypassed[0]]), "reach it through the argument only"
            raise TraceError(call.op_name, f"{path} is also captured, and the function changes it that way; {fix}")
        return outputs

    def _refuse_changes(self, call: FlatCall, recorder: Recorder) -> None:
        in_state = {id(item) for item in call.state.objects} if call.mutates else set()
        numbers = [number for number in self.changes.numbers() if id(call.objects[number]) not in in_state]
        if numbers or not recorder.writes.keys() <= in_state & set(map(id, call.objects[: call.named_objects])):
            what = shown(call.key.object_paths()[numbers[0]]) if numbers else "a captured array"
            fix = _FIXES_OF_CHANGES.get(call.op_name, "use nv.compile_mut, with it in the state")
            raise TraceError(call.op_name, f"the function changes {what}, which is not written back; {fix}")

    def takes(self, call: FlatCall) -> bool:
        return call.key_hash == self.key_hash and call.key == self.key

    def explained(self, call: FlatCall) -> str:
        plan = make_plan(self.tape, donatable=self.donatable)
        return describe_plan(plan, call.key.leaf_paths()[call.named_leaves :])

    def change_to(self, key: Key) -> str:
        return key.change_from(self.key)

    def for_call(self, call: FlatCall) -> Trace:
        """The trace to run for a call that this one takes."""
        return self

    def refuse_hidden_sharing(self, call: FlatCall) -> None:
        """The trace read such an array through its handle, and would not see the step's change to it."""
        hidden = {id(handle) for handle, _ in self._hidden}
        if not hidden or not call.mutates:
            return
        at_risk = range(len(call.objects)) if self.changes.refilled else self.changes.written
        in_state = {id(item) for item in call.state.objects}
        for number in at_risk:
            if id(call.objects[number]) in hidden & in_state:
                path = shown(call.key.object_paths()[number])
                fix = "reach it through the state argument only"
                raise TraceError(
                    call.op_name, f"{path} is in the state, which the step changes, and is also captured; {fix}"
                )

    def hidden_ties(self, call: FlatCall) -> list[Param]:
        """The call's `Param`s that the trace also read through their handles, and so took for other parameters."""
        return [x for x, _ in self._hidden if isinstance(x, Param) and id(x) in call.numbered]

    def fits_captures(self, call: FlatCall) -> bool:
        """Whether the handles that no key covers still have the types they were traced with, and no new ties."""
        is_typed_so = all(handle._node.type == array_type or handle.is_failed() for handle, array_type in self._hidden)
        is_marked_so = all(bool(mark_of(call.leaves[n])) is mark for n, mark in self.leaf_marks.items())
        return is_typed_so and is_marked_so and not self.hidden_ties(call)

    @cached_property
    def program(self) -> Program | None:
        """None for a tape on several devices, which runs op by op."""
        is_on_one = len({array_type.device for array_type in self.tape.types}) <= 1
        return program_for(self.tape, donatable=self.donatable, is_owned=True) if is_on_one else None

    def input_nodes(self, call: FlatCall) -> list[Node]:
        captured = [(call.objects[c] if isinstance(c, int) else c)._peek() for c in self.captures]
        position = [key_source().position(self.key.settings.device)] if self.draws else []
        return [*call.argument_nodes, *captured, *position, *self.constants]

    def compute(self, inputs: Nodes) -> list[Node]:
        """Natively, unless an enclosing transform must see the ops."""
        if any(scope.abstract for scope in context.scopes) or any(still_open(node.scopes) for node in inputs):
            return self.tape.replay(inputs, emit_effect)
        values = dense_values(inputs)
        results = interpret(self.tape, values, dense=True) if self.program is None else self.program.run(values)
        nodes = list(map(data, results, self.output_types))
        is_from_param = self.hides_params or any(inputs[n].from_param == BY_GRADIENT for n in self.plain_inputs)
        if is_from_param and not context.no_grad:
            for node in nodes[: self.result_leaves]:
                node.from_param = BY_GRADIENT
        return nodes

    def finish(self, call: FlatCall, outputs: Nodes) -> Any:
        objects = call.objects
        results, changed, position = split(outputs, self.result_leaves, self.changes.leaf_count)
        result = build(self.result, handles(results, self.result_marks), private=True)
        write_state = self.changes.writer(objects, changed)
        keys = key_source()
        offset = (keys.offset + (self.distance or 0)) & MASK

        def write() -> None:
            if self.distance is None:
                keys.move_to(position[0])
            else:
                keys.offset = offset
            write_state()

        with commits.LOCK:
            if self.changes.numbers():
                call.state_as_read.require_in(call.args[0])
            completed(write)
        return result


def _donatable_inputs(call: FlatCall, changes: Changes) -> dict[int, tuple[int, tuple[int, ...]]]:
    """For each input that the step replaces: its handle's number, and those of the objects that are dropped with it."""
    if not call.mutates:
        return {}
    refilled = {number for number, _ in changes.refilled}
    kept = {part.number for _, new in changes.refilled for _, part in walk(new) if isinstance(part, Same)}
    numbers, written = iter(range(call.named_objects, len(call.objects))), set(changes.written)

    def leaves(part: Structure, dropped: tuple[int, ...] | None) -> Iterator[tuple[int, tuple[int, ...] | None]]:
        """`dropped` has the objects since the last refilled container, or is None if one of them stays."""
        if isinstance(part, Leaf | Container):
            number = next(numbers)
            dropped = None if dropped is None or number in kept else (*dropped, number)
            if isinstance(part, Leaf):
                yield number, () if number in written else dropped
            for child in part.children if isinstance(part, Container) else ():
                yield from leaves(child, () if number in refilled else dropped)

    found = enumerate(leaves(call.key.parts[call.key.named], None))
    return {place: (number, dropped) for place, (number, dropped) in found if dropped is not None}


def guarded_trace(
    f: Callable[..., Any],
    call: FlatCall,
    with_names: Callable[[Sequence[Place]], FlatCall],
    make: Callable[[FlatCall, Discovery], Trace],
) -> tuple[Trace, FlatCall]:
    """The trace that `make` gives, with the checks on the Python state that it could read.

    `call` has the trees that `f` names directly. The one that comes back also has the arrays that it can reach.
    """
    found, direct = _discover(f, call), call
    fixed = {id(name.value()) for name in call.names if name.parent is None}
    further = [p for p in found.arrays if p not in call.names and not (p.parent is None and id(p.value()) in fixed)]
    if further:
        call = with_names([*call.names, *further])
    before = Before(found)
    trace = without_host_draws(call.op_name, found, lambda: make(call, found))
    written, callbacks = before.written(), _callbacks(trace.tape)
    if written or callbacks or found.may_grow:
        trace.checks = before.without(written, _discover(f, direct, callbacks))
    else:
        trace.checks = list(before.checks.values())
    return trace, call


def _discover(f: Callable[..., Any], call: FlatCall, callbacks: Sequence[Any] = ()) -> Discovery:
    """Besides `f`, the functions and classes in the call's trees may run."""
    labelled = zip(call.key.labels, call.key.parts, strict=True)
    parts = [found for label, part in labelled for found in walk(part, label)]
    statics = [(path, part.value) for path, part in parts if isinstance(part, Static) and type(part.value) not in ATOMS]
    classes = dict.fromkeys(part.kind.cls for _, part in parts if isinstance(part, Container))
    leaves = zip(call.key.leaf_paths(), call.leaves[: call.named_leaves], strict=False)
    whole = [*call.objects[: call.named_objects], *(call.state.objects if call.mutates else ())]
    keyed = {id(item) for item in whole if not isinstance(item, Array) and not is_immutable(item)}
    return Discovery(keyed, callbacks).run([("self", f), *statics], classes, leaves)


def _callbacks(tape: Tape) -> list[Any]:
    calls = [op.params[0] for op in all_equations(tape) if op.prim is CALLBACK or op.prim is PURE_CALLBACK]
    return [getattr(call, "__wrapped__", None) for call in calls]
