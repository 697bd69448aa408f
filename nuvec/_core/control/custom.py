"""A tape with the user's own derivative or batching rules.

One derivative rule serves both modes: each is linear, and the other is its transpose. With neither, and without a
batching rule, transforms go through the tape.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import attrs

from nuvec._core.base.errors import TraceError
from nuvec._core.control.lists import present, split
from nuvec._core.graph.node import Node, Type, apply_multi, outputs
from nuvec._core.graph.primitive import Applied, Batched, Flags, MultiBatch, Nodes, Partials, Primitive
from nuvec._core.graph.tape import Equation, Tape, trace
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.sources import or_zeros, zeros
from nuvec._core.walks.batching import batch_tape, made_mapped, map_function
from nuvec._core.walks.forward import push_forward
from nuvec._core.walks.reverse import pull_back_tape


@attrs.frozen(eq=False)
class Rules:
    """The rules see the first `arguments` inputs; the others were captured."""

    name: str
    arguments: int
    owner: object  # the user's function or class
    jvp: Callable[[Nodes, Nodes], Nodes] | None = None  # (arguments, tangents)
    vjp: Callable[[Nodes, Nodes, Nodes], Nodes] | None = None  # (arguments, cotangents, results)
    vmap: Callable[[Nodes, Flags, int], tuple[Nodes, Flags]] | None = None


class _Custom(NamedTuple):
    tape: Tape
    rules: Rules


def bind_custom(tape: Tape, rules: Rules, inputs: Nodes) -> Node:
    return apply_multi(CUSTOM, inputs, (tape, rules), tape.output_types)


def _refuse_captured(rules: Rules, carries_derivative: Flags) -> None:
    if any(carries_derivative[rules.arguments :]):
        raise TraceError(
            rules.name,
            "the function captures an array that is being differentiated, and its custom rule would drop that "
            "gradient; pass the array as an argument, or wrap it in nv.stop_gradient",
        )


def _jvp(op: Applied, tangents: Partials) -> Partials:
    tape, rules = _Custom(*op.params)
    if not (rules.jvp or rules.vjp):
        return push_forward(tape, tape.run(op.inputs), tangents)
    _refuse_captured(rules, present(tangents))
    arguments, tangents = op.inputs[: rules.arguments], tangents[: rules.arguments]
    if rules.jvp:
        return rules.jvp(arguments, [or_zeros(tangent, x.type) for tangent, x in zip(tangents, arguments, strict=True)])
    vjp = rules.vjp
    assert vjp is not None
    return transposed(
        rules.name, rules.owner, "vjp", lambda bars: vjp(arguments, bars, op.outs), tape.output_types, tangents
    )


def _vjp(op: Applied, cotangents: Partials, wanted: Flags) -> Partials:
    tape, rules = _Custom(*op.params)
    if not (rules.jvp or rules.vjp):
        return pull_back_tape(tape, op.inputs, wanted, cotangents)
    _refuse_captured(rules, wanted)
    arguments, captured = split(op.inputs, rules.arguments)
    pulled: Partials
    if rules.vjp:
        dense = [or_zeros(cotangent, out.type) for cotangent, out in zip(cotangents, op.outs, strict=True)]
        pulled = rules.vjp(arguments, dense, op.outs)
    else:
        assert rules.jvp is not None
        types = [x.type for x in arguments]
        pulled = transposed(rules.name, rules.owner, "jvp", partial(rules.jvp, arguments), types, cotangents)
    return [*pulled, *(None for _ in captured)]


def _batched_rules(rules: Rules, mapped: Flags, size: int) -> Rules:
    """The derivative rules for a batch whose results are all mapped."""
    count, jvp, vjp = rules.arguments, rules.jvp, rules.vjp

    def batched_jvp(arguments: Nodes, tangents: Nodes) -> Nodes:
        assert jvp is not None
        return map_function(lambda nodes: jvp(*split(nodes, count)), [*arguments, *tangents], [*mapped, *mapped], size)

    def batched_vjp(arguments: Nodes, cotangents: Nodes, results: Nodes) -> Nodes:
        assert vjp is not None
        inputs, flags = [*arguments, *cotangents, *results], [*mapped, *[True] * (2 * len(results))]
        each = map_function(lambda nodes: vjp(*split(nodes, count, len(results))), inputs, flags, size)
        return [node if flag else reduce("sum", node, [0]) for node, flag in zip(each, mapped, strict=True)]

    return Rules(rules.name, count, rules.owner, jvp and batched_jvp, vjp and batched_vjp)


def _batch(op: Batched) -> MultiBatch:
    tape, rules = _Custom(*op.params)
    mapped, every = op.mapped[: rules.arguments], [True] * len(op.types)
    inputs, vmap = list(op.inputs), rules.vmap
    if vmap is None or any(op.mapped[rules.arguments :]):
        tape = batch_tape(tape, op.mapped, op.size, every)[0]
    else:

        def by_rule(nodes: list[Node]) -> Nodes:
            return made_mapped(*vmap(nodes[: rules.arguments], mapped, op.size), every, op.size)

        tape, captured, _ = trace(rules.name, [x.type for x in inputs], by_rule)
        inputs += captured
    node = bind_custom(tape, _batched_rules(rules, mapped, op.size), inputs)
    return MultiBatch(node, outputs(node), every)


CUSTOM = Primitive("custom_function", multi=True, jvp=_jvp, vjp=_vjp, batch=_batch, inlined=True)


_under_way: ContextVar[tuple[object, ...]] = ContextVar("rules being transposed", default=())
# Besides the transcendental functions, which are the costly element-wise ones.
_NOT_LINEAR = {"abs", "sign", "copysign", "sqrt", "ceil", "floor", "round", "trunc", "less", "less_equal"}
_NOT_LINEAR |= {"maximum", "minimum", "max", "min", "prod", "norm"}


def transposed(
    name: str, owner: object, given: str, rule: Callable[[list[Node]], Nodes], types: Sequence[Type], incoming: Partials
) -> Partials:
    """The transpose of the `given` rule, applied to `incoming`. `owner` identifies the user's function across calls."""
    if owner in _under_way.get():
        raise TraceError(name, f"its {given} rule calls it on the derivative")
    try:
        body, fixed, _ = trace(name, types, rule)
        wanted = [True] * len(types) + [False] * len(fixed)
        _require_linear(body, wanted)
        token = _under_way.set((*_under_way.get(), owner))
        try:
            return pull_back_tape(body, [*map(zeros, types), *fixed], wanted, incoming)[: len(types)]
        finally:
            _under_way.reset(token)
    except TraceError as error:
        missing = "jvp" if given == "vjp" else "vjp"
        problem = f"there is no {missing} rule, and the {given} rule cannot be transposed ({error})"
        raise TraceError(name, f"{problem}; give it one with @{name}.{missing}") from None


def _require_linear(body: Tape, wanted: Flags) -> None:
    """Refuses a nonlinear rule, such as one that clips. Transposing it would silently use its slope at zero.

    Tests for zero or NaN only guard a linear rule, and the results of loops and kernels are taken on trust.
    """
    varies = list(wanted)
    culprits: list[str | None] = [None] * len(wanted)
    for equation in body.equations:
        flags = [varies[variable] for variable in equation.inputs]
        is_followed = any(flags) and not equation.prim.multi and equation.name not in ("equal", "not_equal")
        own = None if not is_followed or _is_linear(equation, flags) else equation.name
        inherited = (culprits[variable] for variable in equation.inputs if is_followed)
        varies += [is_followed] * len(equation.types)
        culprits += [next(filter(None, inherited), own)] * len(equation.types)
    for variable in body.outputs:
        if (culprit := culprits[variable]) is not None:
            raise TraceError(culprit, "it is not linear in the derivative")


def _is_linear(equation: Equation, varies: Flags) -> bool:
    if equation.name in ("multiply", "matmul"):
        return sum(varies) < 2
    if equation.name == "divide":
        return not varies[1]
    return not (equation.name in _NOT_LINEAR or (equation.prim.scalar and equation.prim.costly))
