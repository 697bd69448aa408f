"""One pass that inlines, drops dead code, merges common subexpressions and hoists what a loop does not change."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from nuvec._compiler.matmul_rewrites import gains_from_panels, product_by_panels
from nuvec._compiler.rewrites import rewrite
from nuvec._core.base.context import context
from nuvec._core.base.dtypes import is_inexact
from nuvec._core.base.sizes import estimate
from nuvec._core.control.branch import BRANCH, bind_branch
from nuvec._core.control.lists import pick, split, spread
from nuvec._core.control.loop import LOOP, Loop, bind_loop, captured_first, has_effects
from nuvec._core.control.user_kernel import USER_KERNEL
from nuvec._core.graph.node import Node, outputs, placeholder
from nuvec._core.graph.primitive import Flags, Nodes, Partials, Primitive
from nuvec._core.graph.scope import Scope
from nuvec._core.graph.tape import Equation, Tape, keep_effect, record, trace
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.elementwise import CHECK, cast, widen
from nuvec._core.primitives.indexing import SCATTER
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.reductions import REDUCE
from nuvec._core.primitives.sources import CONSTANT, zeros
from nuvec._core.primitives.views import BROADCAST, ENTER, STOP_GRADIENT
from nuvec._core.walks.activity import on_behalf_of
from nuvec._core.walks.batching import example_types

# These may fail or never end, so they must not leave a loop that might not run.
_PINNED = (CHECK, LOOP, BRANCH, USER_KERNEL)
_MIN_WIDENED_BYTES, _MAX_WIDENING_OPS = 1 << 20, 8
_MANY_STEPS = 8


def live_variables(tape: Tape, used_outputs: Flags) -> list[bool]:
    """Which are needed, looking inside loops, branches and inlined tapes."""
    live = [False] * len(tape.types)
    for variable, is_used in zip(tape.outputs, used_outputs, strict=True):
        live[variable] |= is_used
    for equation, results in reversed(list(tape.numbered())):
        if not equation.prim.multi:
            for variable in equation.inputs if equation.effect or live[results.start] else ():
                live[variable] = True
        elif any(used := live[results.start : results.stop]) or equation.effect:
            for variable, is_needed in zip(equation.inputs, _needed_inputs(equation, used), strict=True):
                live[variable] |= is_needed
    return live


def _live_inputs(tape: Tape, used_outputs: Flags) -> list[bool]:
    if (key := tuple(used_outputs)) not in tape.live_inputs:
        tape.live_inputs[key] = live_variables(tape, used_outputs)[: len(tape.input_types)]
    return tape.live_inputs[key]


def live_in_loop(loop: Loop, used_results: Flags) -> tuple[list[bool], list[bool]]:
    """The body's needed inputs and outputs. A carry is needed if a result or a later step needs it."""
    carry, ys = split(used_results, loop.carries)
    if loop.is_while:
        carry[:2] = True, True
    while True:
        consts, read, xs = loop.parts(_live_inputs(loop.body, [*carry, *ys]))
        merged = [a or b for a, b in zip(carry, read, strict=True)]
        if merged == carry:
            return [*consts, *carry, *xs], [*carry, *ys]
        carry = merged


def _needed_inputs(equation: Equation, used: Flags) -> Flags:
    if equation.prim is LOOP:
        return [True, *live_in_loop(equation.params[0], used)[0]]
    if equation.prim is BRANCH:
        return [True, *map(any, zip(*(_live_inputs(tape, used) for tape in equation.params), strict=True))]
    if equation.prim.inlined:
        return _live_inputs(equation.params[0], used)
    return [True] * len(equation.inputs)


def can_make_nan(prim: Primitive) -> bool:
    """Whether the op computes, rather than moves or picks, its results."""
    computes = bool(prim.scalar or prim.expand or prim.host or prim.kernels) and prim not in (ew.SELECT, ew.BITCAST)
    return computes or prim in (REDUCE, MATMUL, SCATTER) or prim.name == "kernel"


def watch_for_nans(equation: Equation, results: Partials) -> None:
    """Add a check, in program order, after an op that was made inside `nv.debug.nans()`."""
    if equation.origin is None or not can_make_nan(equation.prim):
        return
    for result in results:
        if result is not None and is_inexact(result.dtype):
            re, im = ew.real(result), ew.imag(result)  # it is too late for an op that must be expanded
            valid = ew.bitwise_and(ew.equal(re, re), ew.equal(im, im)) if re is not result else ew.equal(re, re)
            keep_effect(ew.check(valid, valid, valid, equation.origin.nan_failure(equation.name)))


@context.restoring
def simplify(tape: Tape, rebuilder: type[Rebuilder] | None = None) -> Tape:
    with context.changed(watch_nans=False), context.holding("line", ""):
        used, rebuild = [True] * len(tape.outputs), (rebuilder or Rebuilder)().rebuild
        return trace("compile", tape.input_types, lambda inputs: rebuild(tape, inputs, used)).tape


class Rebuilder:
    """Replays a tape into the innermost scope. Dead variables are None.

    For another target than our kernels, a subclass has its own `key`, `definition` and `rewrite`.
    """

    def __init__(self, long_loop: Scope | None = None) -> None:
        self._long_loop = long_loop
        self._known: dict[Hashable, Sequence[Node | None]] = {}

    def rebuild(self, tape: Tape, inputs: Sequence[Node | None], used_outputs: Flags) -> list[Node]:
        """The used outputs."""
        live = live_variables(tape, used_outputs)
        values: list[Any] = list(inputs)
        for equation, results in tape.numbered():
            used = tuple(live[results.start : results.stop])
            arguments = tuple([values[variable] for variable in equation.inputs])
            if equation.effect:
                values += self._emit(equation, arguments, used)
            elif any(used):
                key = (equation.prim, arguments, self.key(equation), used)
                if (known := self._known.get(key)) is None:
                    known = self._known[key] = self._emit(equation, arguments, used)
                values += known
            else:
                values += [None] * len(results)
        return pick([values[variable] for variable in tape.outputs], used_outputs)

    def _emit(self, equation: Equation, inputs: Sequence[Any], used: Flags) -> Sequence[Node | None]:
        with on_behalf_of(equation):
            return self._rewritten(equation, inputs, used)

    def _rewritten(self, equation: Equation, inputs: Sequence[Any], used: Flags) -> Sequence[Node | None]:
        prim = equation.prim
        if prim is ENTER or prim is STOP_GRADIENT:
            return inputs
        if prim.inlined:
            return spread(self.rebuild(equation.params[0], inputs, used), used)
        if (define := self.definition(equation, inputs)) and (expansion := _traced(define, equation, inputs)).outputs:
            expanded = spread(self.rebuild(expansion, inputs, used), used)
            watch_for_nans(equation, expanded)
            return expanded
        if prim is LOOP:
            return _loop(type(self), equation, inputs, used)
        if prim is BRANCH:
            branches = [_branch(type(self), tape, inputs[1:], used) for tape in equation.params]
            return spread(_results(bind_branch(inputs[0], [], branches), equation), used)
        results = _results(self.rewrite(equation, inputs) or equation.bind(inputs), equation)
        watch_for_nans(equation, results)
        return results

    def key(self, equation: Equation) -> Hashable:
        """What tells apart two uses of a primitive on the same inputs."""
        return equation.params, equation.types

    def definition(self, equation: Equation, inputs: Nodes) -> Callable[..., Nodes | None] | None:
        """Like a primitive's `expand`."""
        return equation.prim.expand

    def rewrite(self, equation: Equation, inputs: Nodes) -> Node | None:
        is_packed = equation.prim is MATMUL and self._is_fixed(inputs[1]) and gains_from_panels(*inputs)
        return product_by_panels(equation, *inputs) if is_packed else rewrite(equation, inputs)

    def _is_fixed(self, factor: Node) -> bool:
        """Whether it is laid out once, before many steps."""
        return self._long_loop is not None and self._long_loop not in factor.scopes and not _widens_much(factor)


def _traced(define: Callable[..., Nodes | None], equation: Equation, inputs: Nodes) -> Tape:
    """The op in terms of other primitives. It has no outputs if the op stays as it is."""

    def rounded_once(operands: list[Node]) -> list[Node]:
        operands = list(map(widen, operands)) if equation.prim.widens else operands
        results = define(operands, *equation.params) or ()
        return [cast(result, array_type.dtype) for result, array_type in zip(results, equation.types, strict=False)]

    return trace(equation.name, [x.type for x in inputs], rounded_once).tape


def _results(node: Node, equation: Equation) -> list[Node]:
    if equation.effect or has_effects(node):
        keep_effect(node)
    may_fail = equation.prim.kernels and equation.prim.failures(node.inputs[0].shape, *equation.params)
    if equation.prim in _PINNED or equation.prim.host or may_fail:
        node.scopes |= {context.scopes[-1]}
    return outputs(node)


def _branch(cls: type[Rebuilder], tape: Tape, inputs: Sequence[Node | None], used: Flags) -> Any:
    return trace("cond", [], lambda _: cls().rebuild(tape, inputs, used))


def _loop(cls: type[Rebuilder], equation: Equation, inputs: Sequence[Any], used: Flags) -> Sequence[Node | None]:
    loop: Loop = equation.params[0]
    consts, carry, xs = loop.parts(inputs[1:])
    if loop.length == 0 and not loop.is_while:
        return [*carry, *map(zeros, equation.types[loop.carries :])]
    live_in, live_out = live_in_loop(loop, used)
    live_varying = live_in[loop.consts :]
    carry, xs = (pick(part, flags) for part, flags in zip((carry, xs), loop.parts(live_in)[1:], strict=True))
    with Scope("scan", abstract=True) as scope:
        types = [*(x.type for x in carry), *example_types(xs, [True] * len(xs))]
        varying = [placeholder(scope, array_type) for array_type in types]
        rebuilder = cls(scope if (estimate(loop.length) or 0) >= _MANY_STEPS else None)
        results = rebuilder.rebuild(loop.body, [*consts, *spread(varying, live_varying)], live_out)
        next_carry, rows = split(results, len(carry))
        stacks = {} if loop.is_partial else dict(zip(varying[len(carry) :], xs, strict=True))
        new = [row for row in dict.fromkeys(rows) if row not in stacks]  # no row is stacked twice
        body, invariant, _ = record(
            varying, next_carry + new, lambda x: scope in x.scopes or x.prim.is_source or _widens_much(x), scope.effects
        )
    loop = loop._replace(body=captured_first(body, len(invariant)), consts=len(invariant), carries=len(carry))
    final, ys = split(_results(bind_loop(loop, inputs[0], [*invariant, *carry, *xs]), equation), len(carry))
    stacks.update(zip(new, ys, strict=True))
    return spread([*final, *(stacks[row] for row in rows)], live_out)


def _widens_much(node: Node, depth: int = _MAX_WIDENING_OPS) -> bool:
    """Whether it is large, and a few cheap ops make it from far fewer bytes, which a loop had better read instead."""
    prim = node.prim
    if node.type.estimated.nbytes < _MIN_WIDENED_BYTES or not depth or prim.costly or prim is CHECK:
        return False
    if prim.view is not None:
        return prim is not BROADCAST and _widens_much(node.inputs[0], depth - 1)
    whole = [x for x in node.inputs if x.prim not in (BROADCAST, CONSTANT)]
    if prim.scalar is None or len(whole) > 1:
        return False
    return all(x.dtype.itemsize < node.dtype.itemsize or _widens_much(x, depth - 1) for x in whole)
