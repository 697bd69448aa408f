"""The one primitive behind `scan`, `fori_loop` and `while_loop`.

Its inputs are (count, *consts, *carry, *xs) and its results (*carry, *ys). The body takes (*consts, *carry, *rows of
xs) and gives (*carry, *rows of ys). It runs for the rows below `count`; any further rows of ys are zero. A while loop
has no xs: it runs while carry[0] is true, and carry[1] counts its steps. With a length it may have ys.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import accumulator, bool_, int64
from nuvec._core.base.errors import TraceError
from nuvec._core.control.deferred_products import DeferredSum, deferred_sum, weights_of
from nuvec._core.control.lists import marks_of, packed, pick, present, split, unpacked
from nuvec._core.graph.node import Node, Type, apply_multi, outputs
from nuvec._core.graph.primitive import (
    HARMLESS,
    STEEP,
    Applied,
    Batched,
    Flags,
    MarkedPartials,
    MultiBatch,
    Needs,
    Nodes,
    Primitive,
    Pullback,
)
from nuvec._core.graph.schema import MANY, Fields, OpSchema, require, require_type
from nuvec._core.graph.tape import Equation, Tape, keep_effect, trace
from nuvec._core.primitives.elementwise import bitwise_and, cast, less
from nuvec._core.primitives.indexing import guarded
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import move_axis
from nuvec._core.walks.activity import (
    active_outputs,
    active_variables,
    forward_needs,
    inputs_of_lossy_ops,
    reverse_needs,
    worst_hazard,
)
from nuvec._core.walks.batching import batch_tape, example_types, made_mapped
from nuvec._core.walks.forward import push_forward
from nuvec._core.walks.reverse import Linearized

T = TypeVar("T")


class Loop(NamedTuple):
    body: Tape
    consts: int
    carries: int
    length: int | None  # for a while loop, its max_steps
    reverse: bool = False
    is_while: bool = False
    is_partial: bool = False  # count may be below length
    clears: bool = True  # if not, nothing may read the further rows of ys, whose memory is left untouched

    def parts(self, per_body_input: Sequence[T]) -> list[list[T]]:
        return split(per_body_input, self.consts, self.carries)

    def without_effects(self) -> Loop:
        return self._replace(body=self.body.without_effects())


def loop_of(length: int | None, *, reverse: bool = False, is_while: bool = False) -> Loop:
    """A loop that has no body yet."""
    return Loop(Tape((), (), ()), 0, 0, length, reverse, is_while)


def bind_loop(loop: Loop, count: Node, operands: Nodes) -> Node:
    carry, rows = split(loop.body.output_types, loop.carries)
    return apply_multi(LOOP, [count, *operands], (loop,), [*carry, *(row.stacked(loop.length or 0) for row in rows)])


def trip_count(length: int, device: Device) -> Node:
    return full(Type((), int64, device), length)


def build_loop(
    like: Loop, count: Node, consts: Nodes, carry: Nodes, xs: Nodes, step: Callable[..., Nodes], name: str = "scan"
) -> Node:
    """Trace `step(consts, carry, rows)` into a loop that runs as `like` does."""
    types = [*(x.type for x in (*consts, *carry)), *example_types(xs, [True] * len(xs))]
    body, captured, _ = trace(name, types, lambda inputs: step(*split(inputs, len(consts), len(carry))))
    loop = like._replace(body=captured_first(body, len(captured)), consts=len(captured) + len(consts))
    return bind_loop(loop._replace(carries=len(carry)), count, [*captured, *consts, *carry, *xs])


def captured_first(tape: Tape, count: int) -> Tape:
    """Move the last `count` inputs to the front."""
    own = len(tape.input_types) - count
    return tape.with_inputs([*range(own, own + count), *range(own)])


def map_examples(prim: Primitive, op: Batched) -> MultiBatch:
    """Batch an op by running it for one example after another, so that each takes its own branches and steps."""

    def step(consts: Nodes, carry: Nodes, rows: Nodes) -> Nodes:
        fixed, varying = iter(consts), iter(rows)
        inputs = [next(varying if flag else fixed) for flag in op.mapped]
        return outputs_with_effects(apply_multi(prim, inputs, op.params, op.types))

    consts, xs = pick(op.inputs, [not flag for flag in op.mapped]), pick(op.inputs, op.mapped)
    node = build_loop(loop_of(op.size), trip_count(op.size, xs[0].device), consts, [], xs, step)
    return MultiBatch(node, outputs(node), [True] * len(op.types))


def sub_tapes(params: tuple[object, ...]) -> list[Tape]:
    return [p.body if isinstance(p, Loop) else p for p in params if isinstance(p, Loop | Tape)]


def all_equations(tape: Tape) -> Iterator[Equation]:
    """Those in the bodies of its loops and branches too."""
    for equation in tape.equations:
        yield equation
        for inner in sub_tapes(equation.params) if equation.prim.multi else ():
            yield from all_equations(inner)


def map_sub_tapes(change: Callable[[Tape], Tape], params: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(
        p._replace(body=change(p.body)) if isinstance(p, Loop) else change(p) if isinstance(p, Tape) else p
        for p in params
    )


def has_effects(node: Node) -> bool:
    is_effect = node.prim.once or (node.prim.multi and not node.types)
    return is_effect or any(tape.has_effects for tape in sub_tapes(node.params))


def outputs_with_effects(node: Node) -> list[Node]:
    """The node's results. A derivative has effects where a custom rule calls back, or ranks communicate."""
    from nuvec._core.control.once import results_in_order  # here, since it imports this module

    return results_in_order(node, keep_effect)


def _settled(loop: Loop, flags: Flags, propagate: Callable[[Flags], Flags]) -> tuple[list[bool], list[bool]]:
    """Flags on the body's inputs and outputs, propagated through the carry to a fixed point."""
    consts, carry, xs = loop.parts(flags)
    while True:
        next_carry, ys = split(propagate([*consts, *carry, *xs]), loop.carries)
        merged = [a or b for a, b in zip(carry, next_carry, strict=True)]
        if merged == carry:
            return [*consts, *carry, *xs], [*carry, *ys]
        carry = merged


def _settled_needs(needs: Needs, first: int, of_next_step: Callable[[Needs], Needs]) -> list[int]:
    """The needs, once those of the carry, which starts at `first`, cover what all further steps need."""
    settled = list(needs)
    while True:
        before = list(settled)
        for place, need in enumerate(of_next_step(before), first):
            settled[place] = max(settled[place], need)
        if settled == before:
            return settled


def _jvp(op: Applied, tangents: MarkedPartials) -> MarkedPartials:
    (count, *operands), (loop,), body = op.inputs, op.params, op.params[0].body
    active_in, active_out = _settled(loop, present(tangents[1:]), lambda flags: active_outputs(body, flags))
    active, carried = active_variables(body, active_in), slice(loop.consts, loop.consts + loop.carries)
    needs = _settled_needs(op.needs, 0, lambda found: forward_needs(body, active, found)[carried])
    marks: list[int] = [*marks_of(tangents[1:])]
    marks[carried] = needs[: loop.carries]
    primal_parts = loop.parts(operands)
    columns = (tangents[1:], [x.type for x in operands], active_in, marks)
    tangent_parts = [packed(*part) for part in zip(*map(loop.parts, columns), strict=True)]

    def step(*parts: Nodes) -> Nodes:
        halves = [split(part, len(primals)) for part, primals in zip(parts, primal_parts, strict=True)]
        values = body.run([node for primals, _ in halves for node in primals])
        pushed = push_forward(body, values, unpacked((x for _, dots in halves for x in dots), active_in, marks), needs)
        carry = [values[variable] for variable in body.outputs[: loop.carries]]
        return [*carry, *packed(pushed, body.output_types, active_out, needs)]

    consts, carry, xs = (primals + dots for primals, dots in zip(primal_parts, tangent_parts, strict=True))
    results = outputs_with_effects(build_loop(loop, count, consts, carry, xs, step))
    return unpacked(results[loop.carries :], active_out, needs)


def _saved_variables(loop: Loop) -> list[int]:
    """The carry and the costly values that change from step to step. The rest is recomputed on the way back."""
    body = loop.body
    varies = [variable >= loop.consts for variable in range(len(body.input_types))]
    saved = list(range(loop.consts, loop.consts + loop.carries))
    for equation, results in body.numbered():
        changes = any(varies[variable] for variable in equation.inputs)
        varies += [changes] * len(results)
        if changes and equation.prim.costly:
            saved += results
    return saved


def _cotangent_needs(loop: Loop, active_inputs: Flags, outside: Needs) -> list[int]:
    """For the body's inputs. Marking the cotangent that a matmul gives would take a further kernel in each step."""
    body = loop.body
    active = active_variables(body, active_inputs)

    def of_next_step(needs: Needs) -> Needs:
        inner = reverse_needs(body, active, needs)
        return [inner[variable] for variable in body.outputs[: loop.carries]]

    lossy = inputs_of_lossy_ops(body, active)
    needs = _settled_needs(outside, loop.consts, of_next_step)
    return [HARMLESS if variable in lossy and need != STEEP else need for variable, need in enumerate(needs)]


def _needs_max_steps(cotangents: MarkedPartials) -> MarkedPartials:
    raise TraceError(
        "while_loop",
        "reverse mode must store every step, so it needs a bound: pass max_steps=n (to fori_loop too, if its bounds "
        "are arrays), or use forward mode",
    )


def _linearize(op: Applied, wanted: Flags) -> tuple[Nodes, Pullback]:
    (count, *operands), (loop,), body = op.inputs, op.params, op.params[0].body
    if loop.length is None:
        return op.outs, _needs_max_steps
    active_in, active_out = _settled(loop, wanted[1:], lambda flags: active_outputs(body, flags))
    saved = _saved_variables(loop)
    saving = loop._replace(body=body.with_outputs([*body.outputs, *saved]))
    results, histories = split(outputs(bind_loop(saving, count, operands)), len(op.outs))
    if loop.is_while:
        count, loop = results[1], loop._replace(is_while=False, is_partial=True)
    consts, carry, xs = loop.parts(operands)
    active_consts, active_carry, _ = loop.parts(active_in)
    needs = _cotangent_needs(loop, active_in, op.needs[1:])
    const_needs, carry_needs, _ = loop.parts(needs)
    # A partial loop may take far fewer steps than it has rows.
    weights = set() if loop.is_partial else weights_of(body, loop.consts, saved)

    def pullback(cotangents: MarkedPartials) -> MarkedPartials:
        of_carry, of_ys = split(cotangents, loop.carries)
        live_ys = [flag and y is not None for flag, y in zip(active_out[loop.carries :], of_ys, strict=True)]
        deferred: dict[int, DeferredSum] = {}

        def step(fixed: Nodes, sums: Nodes, rows: Nodes) -> Nodes:
            totals, carried = split(sums, sum(active_consts))
            x_rows, history, y_rows = split(rows, len(xs), len(saved))
            values = body.run([*fixed, *history[: loop.carries], *x_rows], known=dict(zip(saved, history, strict=True)))
            pulled = Linearized(body, values, active_in, needs).pull_back(
                [*unpacked(carried, active_carry, carry_needs), *unpacked(y_rows, live_ys, marks_of(of_ys))],
                unpacked(totals, active_consts, const_needs),
            )
            new = packed(pulled, body.input_types, active_in, needs)
            for number, const in enumerate(pick(range(loop.consts), active_consts)):
                if const in weights and (later := deferred_sum(totals[number], new[number])):
                    new[number], deferred[number] = totals[number], later
            return [*new, *(factor for later in deferred.values() for factor in later.factors())]

        wide = [x.type.with_dtype(accumulator(x.dtype)) for x in consts]
        sums = packed([None] * len(consts), wide, active_consts, const_needs)
        sums += packed(of_carry, [x.type for x in carry], active_carry, carry_needs)
        rows = [*xs, *histories, *packed(of_ys, [y.type for y in results[loop.carries :]], live_ys, marks_of(of_ys))]
        backward = build_loop(loop._replace(reverse=not loop.reverse), count, consts, sums, rows, step)
        found, stacks = split(outputs_with_effects(backward), sum(active_in))
        unread = iter(stacks)
        for number, later in deferred.items():
            found[number] = later.total(sums[number], unread)
        pairs = zip(found, pick(operands, active_in), strict=True)
        return [None, *unpacked([cast(cotangent, x.dtype) for cotangent, x in pairs], active_in, needs)]

    return results, pullback


def _batch(op: Batched) -> MultiBatch:
    (count, *operands), (loop,) = op.inputs, op.params
    if op.mapped[0]:
        return map_examples(LOOP, op)
    mapped_in, mapped_out = _settled(loop, op.mapped[1:], lambda flags: batch_tape(loop.body, flags, op.size)[1])
    if loop.is_while and mapped_out[0]:
        return map_examples(LOOP, op)
    body, _ = batch_tape(loop.body, mapped_in, op.size, mapped_out)
    consts, carry, xs = loop.parts(made_mapped(operands, op.mapped[1:], mapped_in, op.size))
    xs = [move_axis(x, 0, 1) if flag else x for x, flag in zip(xs, loop.parts(mapped_in)[2], strict=True)]
    node = bind_loop(loop._replace(body=body), count, [*consts, *carry, *xs])
    is_stacked = [flag and index >= loop.carries for index, flag in enumerate(mapped_out)]
    results = [move_axis(y, 1, 0) if flag else y for y, flag in zip(outputs(node), is_stacked, strict=True)]
    return MultiBatch(node, results, mapped_out)


def _loop_fields(op: Equation) -> dict[str, Any]:
    loop: Loop = op.params[0]
    kind = "while" if loop.is_while else "partial" if loop.is_partial else "scan"
    counts = {"consts": loop.consts, "carries": loop.carries, "length": loop.length}
    return {"kind": kind, **counts, "reverse": loop.reverse, "body": loop.body}


def _read_loop(fields: Fields, count: Node, *operands: Node) -> Nodes:
    kind, body = fields.choice("kind", ("scan", "partial", "while")), fields.body("body")
    length = None if kind == "while" and fields.is_null("length") else fields.integer("length")
    const_count, counter = fields.integer("consts", 0, len(operands)), Type((), int64, count.device)
    consts, carry, xs = split(operands, const_count, fields.integer("carries", 0, len(operands) - const_count))
    require(all(x.shape[:1] == (length,) for x in xs), f"what it scans must have {length} rows")
    require_type(count, counter)
    like = loop_of(length, reverse=fields.flag("reverse"), is_while=kind == "while")
    if like.is_while:
        is_while = [x.type for x in carry[:2]] == [counter.with_dtype(bool_), counter] and not (xs or like.reverse)
        require(is_while, "a while loop runs forwards, scans nothing, and first carries a flag and a count")

    def counted(carry: Nodes) -> list[Node]:
        """A while loop writes the row that its count names, and reverse mode reads as many."""
        if not like.is_while or length is None:
            return [*carry]
        steps = guarded(carry[1], length + 1)
        return [bitwise_and(carry[0], less(steps, length)), steps, *carry[2:]]

    def step(*parts: Nodes) -> Nodes:
        carried, rows = split(body([x for part in parts for x in part]), len(carry))
        require([x.type for x in carried] == [x.type for x in carry], "its body changes the types of the carry")
        require(length is not None or not rows, "a loop without a length gives no rows")
        return [*counted(carried), *rows]

    count = guarded(count, (length or 0) + 1) if kind == "partial" else trip_count(length or 0, count.device)
    return outputs(build_loop(like._replace(is_partial=kind == "partial"), count, consts, counted(carry), xs, step))


LOOP = Primitive(
    "loop",
    multi=True,
    jvp=_jvp,
    linearize=_linearize,
    takes_marks=True,
    hazard=lambda loop: worst_hazard(loop.body),
    batch=_batch,
    schema=OpSchema("loop", range(1, MANY), _read_loop, _loop_fields),
)
