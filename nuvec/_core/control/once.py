"""Effects that have results, such as collectives, which derivatives and checkpoints must not compute again.

So each comes as two nodes. The first, whose primitive is marked `once`, does the work, and transforms take its results
as constants. The second, a `KNOWN` node, passes those results on and holds their derivative. A loop or branch around
such an effect is split in the same way: it runs once and logs what arrived, and its derivative is that of a copy
which reads the log. The compiler drops a log that nothing reads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, Protocol

from nuvec._core.base.errors import TraceError
from nuvec._core.control.branch import BRANCH
from nuvec._core.control.lists import split
from nuvec._core.control.loop import Loop, all_equations, bind_loop, has_effects, sub_tapes
from nuvec._core.graph.node import Node, Type, apply_multi, outputs
from nuvec._core.graph.primitive import Applied, Batched, Flags, MarkedPartials, MultiBatch, Nodes, Partials, Primitive
from nuvec._core.graph.scope import innermost_abstract
from nuvec._core.graph.tape import Tape, keep_effect, trace
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.zeros import unmarked
from nuvec._core.walks.batching import batch_tape, made_mapped
from nuvec._core.walks.forward import push_forward
from nuvec._core.walks.reverse import pull_back_tape


class Derivative(Protocol):
    def jvp(self, inputs: Nodes, results: Nodes, tangents: Partials) -> Partials: ...

    def vjp(self, inputs: Nodes, results: Nodes, cotangents: Partials, wanted: Flags) -> Partials: ...

    def batched(self, inputs: Flags, results: Flags, size: int) -> tuple[Derivative, Flags, Flags]:
        """The derivative for a batch, and the inputs and results that it needs to be mapped."""


def with_derivative(derivative: Derivative, inputs: Nodes, results: Nodes) -> Node:
    types = tuple(node.type for node in (*inputs, *results))
    passing_on = Tape(types, (), tuple(range(len(inputs), len(types))))
    return apply_multi(KNOWN, [*inputs, *results], (passing_on, derivative), passing_on.output_types)


def _jvp(op: Applied, tangents: MarkedPartials) -> Partials:
    derivative, count = op.params[1], len(op.inputs) - len(op.outs)
    return list(derivative.jvp(op.inputs[:count], op.outs, [x and unmarked(x) for x in tangents[:count]]))


def _vjp(op: Applied, cotangents: MarkedPartials, wanted: Flags) -> Partials:
    derivative, count = op.params[1], len(op.inputs) - len(op.outs)
    plain = [x and unmarked(x) for x in cotangents]
    return [*derivative.vjp(op.inputs[:count], op.outs, plain, wanted[:count]), *(None for _ in op.outs)]


def _batch_known(op: Batched) -> MultiBatch:
    count = len(op.inputs) - len(op.types)
    derivative, mapped_in, mapped_out = op.params[1].batched(*split(op.mapped, count), op.size)
    node = with_derivative(
        derivative, *split(made_mapped(op.inputs, op.mapped, [*mapped_in, *mapped_out], op.size), count)
    )
    return MultiBatch(node, outputs(node), mapped_out)


def _bind_once(tape: Tape, inputs: Nodes) -> Node:
    return apply_multi(ONCE, inputs, (tape,), tape.output_types)


def _batch_once(op: Batched) -> MultiBatch:
    tape, mapped = batch_tape(op.params[0], op.mapped, op.size)
    node = _bind_once(tape, op.inputs)
    return MultiBatch(node, outputs(node), mapped)


# params: (a tape that gives its last inputs, a Derivative). Marks end here, since other ranks add to a zero.
KNOWN = Primitive(
    "collective",
    multi=True,
    jvp=_jvp,
    vjp=_vjp,
    takes_marks=True,
    batch=_batch_known,
    inlined=True,
    unsaved_as="a collective",
)
# params: (a tape of one loop or branch,).
ONCE = Primitive("collectives", multi=True, batch=_batch_once, inlined=True, once=True, unsaved_as="a collective")


class _OfTape(NamedTuple):
    tape: Tape

    def jvp(self, inputs: Nodes, results: Nodes, tangents: Partials) -> Partials:
        return push_forward(self.tape, self.tape.run(inputs), tangents)

    def vjp(self, inputs: Nodes, results: Nodes, cotangents: Partials, wanted: Flags) -> Partials:
        return pull_back_tape(self.tape, inputs, wanted, cotangents)

    def batched(self, inputs: Flags, results: Flags, size: int) -> tuple[Derivative, Flags, Flags]:
        tape, mapped = batch_tape(self.tape, inputs, size, results)
        return _OfTape(tape), inputs, mapped


class Refusal(NamedTuple):
    """Stands in for the derivative of an op that has none, and raises."""

    op_name: str
    detail: str

    def jvp(self, *arguments: object) -> NoReturn:
        raise TraceError(*self)

    def vjp(self, *arguments: object) -> NoReturn:
        raise TraceError(*self)

    def batched(self, inputs: Flags, results: Flags, size: int) -> tuple[Derivative, Flags, Flags]:
        return self, inputs, results


_UNBOUNDED = Refusal("while_loop", "a derivative must store what each step's collectives gave: pass max_steps=n")


def results_in_order(node: Node, on_effect: Callable[[Node], None]) -> list[Node]:
    """The node's results. If it has effects, `on_effect` puts it in order."""
    if not has_effects(node):
        return outputs(node)
    is_once = any(equation.prim.once for tape in sub_tapes(node.params) for equation in tape.equations)
    if not is_once or not (node.scopes or innermost_abstract()):
        on_effect(node)
        return outputs(node)

    def logging(inputs: list[Node]) -> Nodes:
        return _logging_branch(node, inputs) if node.prim is BRANCH else _logging_loop(node.params[0], inputs)

    once = _bind_once(trace(node.prim.name, [x.type for x in node.inputs], logging).tape, node.inputs)
    on_effect(once)
    results, log = split(outputs(once), len(node.types))

    def reading(inputs: list[Node]) -> Nodes:
        parts = split(inputs, len(node.inputs))
        return outputs(_reading_branch(node, *parts) if node.prim is BRANCH else _reading_loop(node.params[0], *parts))

    if node.prim is not BRANCH and node.params[0].length is None:
        return outputs(with_derivative(_UNBOUNDED, node.inputs, results))
    inputs = [*node.inputs, *log]
    if node.prim is not BRANCH and node.params[0].is_while:
        inputs[0] = results[1]  # the steps that it took
    tape = trace(node.prim.name, [x.type for x in inputs], reading).tape
    return outputs(with_derivative(_OfTape(tape), inputs, results))


def refuse_to_replay(op_name: str, tape: Tape) -> None:
    """A graph of variables holds what its collectives gave as constants, which new inputs would not change."""
    if any(equation.prim is KNOWN for equation in all_equations(tape)):
        fix = "build it again for each input, or use nv.compile"
        raise TraceError(op_name, f"a graph in which ranks communicate cannot be replayed; {fix}")


def _logged(tape: Tape) -> list[int]:
    return [variable for equation, results in tape.numbered() if equation.prim.once for variable in results]


def _log_types(tape: Tape) -> list[Type]:
    return [tape.types[variable] for variable in _logged(tape)]


def _reading(tape: Tape, before: Sequence[Type] = (), after: Sequence[Type] = ()) -> Tape:
    """The tape without effects. Its further inputs are its log, between two runs that it ignores."""

    def replay(nodes: list[Node]) -> Nodes:
        inputs, _, log = split(nodes, len(tape.input_types), len(before))
        values = tape.run(inputs, known=dict(zip(_logged(tape), log, strict=False)))
        return [values[variable] for variable in tape.outputs]

    return trace("log", [*tape.input_types, *before, *_log_types(tape), *after], replay).tape


def _kept(node: Node) -> list[Node]:
    keep_effect(node)
    return outputs(node)


def _logging_branch(node: Node, inputs: Nodes) -> Nodes:
    def logging(tape: Tape, before: Sequence[Type], after: Sequence[Type]) -> Tape:
        def replay(nodes: list[Node]) -> Nodes:
            both = tape.with_outputs([*tape.outputs, *_logged(tape)]).replay(nodes, keep_effect)
            results, log = split(both, len(tape.outputs))
            return [*results, *map(zeros, before), *log, *map(zeros, after)]

        return trace("cond", tape.input_types, replay).tape

    first, second = node.params
    tapes = logging(first, (), _log_types(second)), logging(second, _log_types(first), ())
    return _kept(apply_multi(BRANCH, inputs, tapes, tapes[0].output_types))


def _reading_branch(node: Node, inputs: Nodes, log: Nodes) -> Node:
    first, second = node.params
    tapes = _reading(first, (), _log_types(second)), _reading(second, _log_types(first), ())
    return apply_multi(BRANCH, [*inputs, *log], tapes, node.types)


def _logging_loop(loop: Loop, inputs: Nodes) -> Nodes:
    (count, *operands), body = inputs, loop.body
    if loop.length is None:
        return _kept(bind_loop(loop, count, operands))
    return _kept(bind_loop(loop._replace(body=body.with_outputs([*body.outputs, *_logged(body)])), count, operands))


def _reading_loop(loop: Loop, inputs: Nodes, log: Nodes) -> Node:
    if loop.is_while:
        loop = loop._replace(is_while=False, is_partial=True)
    return bind_loop(loop._replace(body=_reading(loop.body)), inputs[0], [*inputs[1:], *log])
