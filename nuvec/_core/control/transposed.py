"""Derives a missing jvp rule from the vjp rule, or the reverse. Each is linear, and the other is its transpose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar

from nuvec._core.base.errors import TraceError
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.primitive import Flags, Nodes, Partials
from nuvec._core.graph.tape import Equation, Tape, trace
from nuvec._core.primitives.sources import zeros
from nuvec._core.walks.reverse import pull_back_tape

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
