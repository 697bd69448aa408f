"""One pass that inlines, drops dead code, merges common subexpressions and hoists what a loop does not change."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from nuvec._compiler.liveness import live_in_loop, live_variables
from nuvec._compiler.nan_checks import watch_for_nans
from nuvec._compiler.rewrites import rewrite
from nuvec._core.base.context import context
from nuvec._core.control.branch import BRANCH, bind_branch
from nuvec._core.control.foreign import USER_KERNEL
from nuvec._core.control.lists import pick, spread
from nuvec._core.control.loop import LOOP, Loop, bind_loop, captured_first, has_effects
from nuvec._core.graph.node import Node, outputs, placeholder
from nuvec._core.graph.primitive import Flags
from nuvec._core.graph.scope import Scope
from nuvec._core.graph.tape import Equation, Tape, keep_effect, record, trace
from nuvec._core.primitives.elementwise import CHECK, cast, widen
from nuvec._core.primitives.sources import CONSTANT, zeros
from nuvec._core.primitives.views import BROADCAST, ENTER, STOP_GRADIENT
from nuvec._core.walks.activity import on_behalf_of
from nuvec._core.walks.batching import example_types

# These may fail or never end, so they must not leave a loop that might not run.
_PINNED = (CHECK, LOOP, BRANCH, USER_KERNEL)
_MIN_WIDENED_BYTES, _MAX_WIDENING_OPS = 1 << 20, 8


@context.restoring
def simplify(tape: Tape) -> Tape:
    with context.changed(watch_nans=False), context.holding("line", ""):
        used = [True] * len(tape.outputs)
        return trace("compile", tape.input_types, lambda inputs: _Rebuilder().rebuild(tape, inputs, used)).tape


class _Rebuilder:
    """Replays a tape into the innermost scope. Dead variables are None."""

    def __init__(self) -> None:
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
                key = (equation.prim, arguments, equation.params, equation.types, used)
                if key not in self._known:
                    self._known[key] = self._emit(equation, arguments, used)
                values += self._known[key]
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
        if prim.expand is not None and (expansion := _expansion(equation, inputs)).outputs:
            expanded = spread(self.rebuild(expansion, inputs, used), used)
            watch_for_nans(equation, expanded)
            return expanded
        if prim is LOOP:
            return _loop(equation, inputs, used)
        if prim is BRANCH:
            branches = [_branch(tape, inputs[1:], used) for tape in equation.params]
            return spread(_results(bind_branch(inputs[0], [], branches), equation), used)
        results = _results(rewrite(equation, inputs) or equation.bind(inputs), equation)
        watch_for_nans(equation, results)
        return results


def _expansion(equation: Equation, inputs: Sequence[Node]) -> Tape:
    """The op in terms of other primitives. It has no outputs if the op stays as it is."""

    def rounded_once(operands: list[Node]) -> list[Node]:
        assert equation.prim.expand is not None
        operands = list(map(widen, operands)) if equation.prim.widens else operands
        results = equation.prim.expand(operands, *equation.params) or ()
        return [cast(result, kind.dtype) for result, kind in zip(results, equation.types, strict=False)]

    return trace(equation.name, [x.type for x in inputs], rounded_once).tape


def _results(node: Node, equation: Equation) -> list[Node]:
    if equation.effect or has_effects(node):
        keep_effect(node)
    if equation.prim in _PINNED or equation.prim.host:
        node.scopes |= {context.scopes[-1]}
    return outputs(node)


def _branch(tape: Tape, inputs: Sequence[Node | None], used: Flags) -> Any:
    return trace("cond", [], lambda _: _Rebuilder().rebuild(tape, inputs, used))


def _loop(equation: Equation, inputs: Sequence[Any], used: Flags) -> Sequence[Node | None]:
    loop: Loop = equation.params[0]
    consts, carry, xs = loop.parts(inputs[1:])
    if loop.length == 0 and not loop.is_while:
        return [*carry, *map(zeros, equation.types[loop.carries :])]
    live_in, live_out = live_in_loop(loop, used)
    live_varying = live_in[loop.consts :]
    carry, xs = (pick(part, flags) for part, flags in zip((carry, xs), loop.parts(live_in)[1:], strict=True))
    with Scope("scan", abstract=True) as scope:
        types = [*(x.type for x in carry), *example_types(xs, [True] * len(xs))]
        varying = [placeholder(scope, kind) for kind in types]
        results = _Rebuilder().rebuild(loop.body, [*consts, *spread(varying, live_varying)], live_out)
        body, invariant, _ = record(
            varying, results, lambda x: scope in x.scopes or x.prim.is_source or _widens_much(x), scope.effects
        )
    loop = loop._replace(body=captured_first(body, len(invariant)), consts=len(invariant), carries=len(carry))
    return spread(_results(bind_loop(loop, inputs[0], [*invariant, *carry, *xs]), equation), live_out)


def _widens_much(node: Node, depth: int = _MAX_WIDENING_OPS) -> bool:
    """Whether it is large, and a few cheap ops make it from far fewer bytes, which a loop had better read instead."""
    prim = node.prim
    if node.type.nbytes < _MIN_WIDENED_BYTES or not depth or prim.costly or prim is CHECK:
        return False
    if prim.view is not None:
        return prim is not BROADCAST and _widens_much(node.inputs[0], depth - 1)
    whole = [x for x in node.inputs if x.prim not in (BROADCAST, CONSTANT)]
    if prim.scalar is None or len(whole) > 1:
        return False
    return all(x.dtype.itemsize < node.dtype.itemsize or _widens_much(x, depth - 1) for x in whole)
