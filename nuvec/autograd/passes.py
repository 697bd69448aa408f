"""The forward and backward passes of one root."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nuvec._core.base.cpython import seldom_collecting
from nuvec._core.base.dtypes import is_inexact
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.control.lists import pick
from nuvec._core.control.modes import in_mode, refuse_to_switch
from nuvec._core.graph.node import Node, Type, data
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.scope import NO_SCOPES, serials
from nuvec._core.graph.tape import Tape, record
from nuvec._core.graph.variables import Draws, alias
from nuvec._core.primitives.elementwise import add
from nuvec._core.primitives.sources import is_zeros
from nuvec._core.walks.activity import active_variables
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.trainable import GradState, at_once, freed_gradient, plain, store_of
from nuvec._runtime.evaluate import dense_values, evaluate
from nuvec.autograd.guards import Guards, log_of, reads_in_force
from nuvec.autograd.history import History, fresh_positions, is_trainable, move_statistics
from nuvec.autograd.programs import TracedRuns, programs_for, pulled_back

_new, _multiplied, _added = object.__new__, at_once(np.multiply), at_once(np.add)


class Gradient(Array):
    """A leaf's gradient. `rate * p.grad` skips the lazy graph, which would cost more than a small model's step."""

    __slots__ = ()

    def __mul__(self, other: Any, /) -> Any:
        if type(other) is float and (node := _multiplied(self._node, other)):
            result = _new(Array)
            result._node = node
            return result
        return super().__mul__(other)

    def __rmul__(self, other: Any, /) -> Any:
        return self.__mul__(other) if type(other) is float else super().__rmul__(other)


class Pass(NamedTuple):
    """A backward pass that has run. The gradient of a computed variable is worked out from it when that is read."""

    tape: Tape
    numbers: dict[int, int]  # by the node's id
    inputs: Nodes
    wanted: Sequence[bool]
    seed: Node | None
    keeps_graph: bool

    def gradient_of(self, node: Node) -> Node | None:
        variable = self.numbers[id(node)]
        if not active_variables(self.tape, self.wanted)[variable]:
            return None
        own = self.tape.run(self.inputs)[variable]
        start = next(serials)
        later = self.tape.run(self.inputs, known={variable: own})
        tape, _, values = record([own], [later[self.tape.outputs[0]]], lambda x: x.serial > start)
        return pulled_back(tape, values, [not place for place in range(len(tape.input_types))], self.seed)[0]


class Passes:
    """Kept on the root, to which it has no reference: a graph is freed as soon as its last variable is dropped."""

    # Graphs overlap, so a change to one may concern any other.
    changes: ClassVar[list[int]] = [0, 0]  # to the nodes themselves, and to their values

    def __init__(self, op_name: str, root: Node) -> None:
        history = History(op_name, [root], changes=True)
        self._version, self._programs = self.changes[0], programs_for(history.tape)
        self._uses, leaves = history.uses, history.leaves
        self._inner = [node for node in history.computed if node is not root]
        self._metas = [node.own_meta() for node in self._inner]
        self._numbers = {id(node): number for node, number in history.numbers.items()}
        self._saved = [history.values[variable] for variable in self._programs.saved]
        self._stateful = [None if node is root else node for node in history.stateful]
        self._draws = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Draws)}
        self._holders = [store if (store := store_of(leaf)) is not None else leaf for leaf in leaves]
        pairs = zip(map(store_of, leaves), history.tape.input_types, strict=True)
        self._stores = [store if is_inexact(array_type.dtype) else None for store, array_type in pairs]
        self._guards: Guards | None = None
        self._runs: TracedRuns | None = None
        self.handles: list[Any] = []  # the leaves, once somebody has asked
        self._replayed: tuple[int, list[Node], list[Any]] | None = None  # the last forward pass: when, inputs, values

    @classmethod
    def of(cls, op_name: str, root: Node) -> Passes:
        passes: Passes | None = root.meta.history
        if passes is None or passes._version != cls.changes[0]:
            with seldom_collecting():
                passes = cls(op_name, root)
            root.own_meta().history = passes if root.meta.leaf is None else None
        return passes

    def forward(self, root: Node) -> None:
        programs = self._programs
        if self._replayed is None:
            self._prepare_replay(root)
        if self._runs is not None:
            self._runs.check()
        inputs = self._current_inputs()
        if (guards := self._guards) is not None:
            positions = {leaf: inputs[place] for place, leaf in self._draws.items()}
            guards.check(positions)
        values = [
            node.value if node.ready is array_type else _checked_value(node, array_type)
            for node, array_type in zip(inputs, programs.input_types, strict=True)
        ]
        results = programs.forward(values)
        if self._replayed is None:
            for node in (root, *self._inner):
                node.own_meta().is_replayed = True
        for uses, source in zip(self._uses, inputs, strict=True):
            for node in uses if uses[0] is not source else ():
                node.inputs, node.value = (source,), source.value
        for node in self._inner:
            node.value = node.error = None
        root.value, root.error, count = results[0], None, len(programs.tape.outputs)
        for node, value in zip(self._saved, results[count:], strict=True):
            node.value = value
        self.changes[1] += 1
        self._replayed = self.changes[1], inputs, [*values, *results[count:]]
        if self._stateful:
            self._change_state(root, results[1:count])
        if guards is not None:
            guards.call_back(positions)

    def _prepare_replay(self, root: Node) -> None:
        history = History("forward", [root], changes=True)
        history.refuse_to_replay("forward")
        self._guards = Guards.of(history)
        self._runs = TracedRuns(self._programs.rule_ops) if self._programs.rule_ops else None
        for leaf in history.leaves:
            if leaf is not None and hasattr(leaf, "_param"):
                leaf._is_replayed = True

    def _current_inputs(self) -> list[Node]:
        pairs = zip(self._holders, self._uses, strict=True)
        inputs = [holder._node if isinstance(holder, Array) else uses[0] for holder, uses in pairs]
        if self._draws:
            array_types = [inputs[place].type for place in self._draws]
            for place, node in zip(self._draws, fresh_positions([*self._draws.values()], array_types), strict=True):
                inputs[place] = node
        return inputs

    def _change_state(self, root: Node, values: Sequence[Any]) -> None:
        remaining = iter(values)
        for node in (node or root for node in self._stateful):
            running, momentum, arguments = node.meta.on_forward
            seen = [data(next(remaining), argument.type) for argument in arguments]
            if node.params[0]:  # it is in training mode
                move_statistics(running, momentum, seen)

    def _wanted(self, root: Node) -> tuple[bool, ...]:
        wanted = tuple([store is not None and not store.frozen for store in self._stores])
        if True not in wanted or not is_inexact(root.type.dtype):
            why = f"is of {root.dtype}" if True in wanted else "depends on no trained variable and no trainable Param"
            raise InvalidValueError("backward", f"this variable {why}, so it is a constant and has no gradient")
        if root.meta.gradient is GradState.FREED:
            raise freed_gradient("backward")
        return wanted

    def backward(self, root: Node, seed: Node | None, retain_graph: bool) -> None:
        wanted, replayed, values = self._wanted(root), self._replayed, None
        if replayed is not None and replayed[0] == self.changes[1]:
            (_, inputs, values), has_saved = replayed, True
        else:
            inputs = [uses[0] if uses[0].meta.leaf is None else uses[0].inputs[0] for uses in self._uses]
            has_saved = root.value is not None and all(node.value is not None for node in self._saved)
        is_compiled = replayed is not None or self._programs.rebuilds.is_hot()
        program = self._programs.backward(wanted, has_saved, seed is not None) if is_compiled else None
        done = Pass(self._programs.tape, self._numbers, inputs, wanted, seed, False)
        if program is None:
            del replayed, values
            gradients = self._op_by_op(root, done, retain_graph)
        else:
            if values is None:
                values = dense_values([*inputs, *map(alias, self._saved if has_saved else ())])
            run, rest = program[0], program[1] if seed is None else [seed, *program[1]]
            results = run([*values, *dense_values(rest)] if rest else values)
            if not has_saved:
                root.value = results[-1]
            gradients = []
            for value, array_type in zip(results, pick(self._programs.input_types, wanted), strict=False):
                gradients.append(node := Node())
                node.type = node.ready = array_type
                node.value = value
            self._finish(root, done, retain_graph)
        for store, node in zip(pick(self._stores, wanted), gradients, strict=True):
            _add_gradient(store, node)

    @seldom_collecting()
    def _op_by_op(self, root: Node, done: Pass, retain_graph: bool) -> list[Node]:
        saved = zip(self._programs.saved, self._saved, strict=True)
        known = {variable: alias(node) for variable, node in saved if node.value is not None}
        nodes = done.tape.run(list(map(alias, done.inputs)), known=known)
        *gradients, result = pulled_back(done.tape, nodes, done.wanted, done.seed)
        del known, nodes, saved  # now each value goes as soon as the last op that needs it is done
        if not retain_graph:
            self._finish(root, done, retain_graph)
        evaluate(gradients if root.value is not None else [*gradients, result])
        if root.value is None:
            root.value = result.value
        if retain_graph:
            self._finish(root, done, retain_graph)
        elif root.meta.is_freed:
            root.inputs = ()
        return [alias(plain(node)) for node in gradients]

    @seldom_collecting()
    def backward_as_graph(self, root: Node, seed: Node | None) -> None:
        """The gradients are variables of the same graph."""
        self._wanted(root)
        history = History("backward", [root], changes=True)
        wanted = list(map(is_trainable, history.leaves))
        gradients = pulled_back(history.tape, history.values, wanted, seed)[:-1]
        numbers = {id(node): number for node, number in history.numbers.items()}
        self._finish(root, Pass(history.tape, numbers, history.values[: len(wanted)], wanted, seed, True), True)
        logs = (node.meta.reads for node in history.computed if node.meta.reads)  # not what was read since
        log = log_of(reads_in_force(logs))
        for store, node in zip(map(store_of, pick(history.leaves, wanted)), gradients, strict=True):
            total = node if (old := _held_gradient(store)) is None else add(old, node)
            if total.serial > root.serial:
                total.own_meta().reads = log
            store._grad = wrap(total)

    def reset(self, root: Node) -> None:
        for store in self._stores:
            if store is not None and not store.frozen and getattr(store, "_grad", None) is not GradState.FREED:
                store._grad = GradState.ZERO
        for meta in (root.meta, *self._metas):
            if type(meta.gradient) is Pass:
                meta.gradient = GradState.ZERO

    def _finish(self, root: Node, done: Pass, retain_graph: bool) -> None:
        root.own_meta().gradient = done
        for meta in self._metas:
            meta.gradient = done
        if retain_graph:
            return
        # What carried a gradient becomes part of the plain lazy graph, so a variable that is still held can be read.
        active = active_variables(done.tape, done.wanted)
        for node in (root, *self._inner):
            is_active = node is root or (id(node) in done.numbers and active[done.numbers[id(node)]])
            if is_active and node.meta.leaf is None:
                node.meta.is_freed, node.scopes, node.meta.history = True, NO_SCOPES, None
                node.inputs = node.inputs if node.value is None else ()
        self._inner, self._metas, self._saved, self._stateful, self._replayed = [], [], [], [], None
        self.changes[0] += 1


def _checked_value(node: Node, array_type: Type) -> Any:
    if node.type != array_type and node.error is None:
        raise InvalidValueError("forward", f"the graph was built for a leaf of {array_type}, which now is {node.type}")
    return dense_values([node])[0]


def _held_gradient(store: Any) -> Node | None:
    """None for zeros, since adding to those would turn -0.0 into 0.0."""
    grad = getattr(store, "_grad", None)
    return None if grad is None or type(grad) is GradState or is_zeros(grad._node) else grad._node


def _add_gradient(store: Any, node: Node) -> None:
    if (old := _held_gradient(store)) is not None:
        total = _added(old, node.value) if old.ready is node.ready else None
        node = total or add(plain(old), node)
        dense_values([node])
    store._grad = handle = _new(Gradient)
    handle._node = node


def set_mode(op_name: str, root: Node, training: bool) -> None:
    history = History(op_name, [root], changes=True)
    refuse_to_switch(op_name, history.tape, training)
    for node in history.computed:
        node.inputs, node.params = in_mode(node, training)
        node.value = node.error = None
        if node.meta.step is not None:
            node.meta.step.inputs, node.meta.step.params = in_mode(node.meta.step, training)
    for leaf in history.leaves:
        if isinstance(leaf, Draws) and leaf.training is not None:
            leaf.training = training
    Passes.changes[0] += 1
