"""The user's function, and its sensitivity equations of any order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from nuvec._core.control.branch import BRANCH
from nuvec._core.control.checkpoint import CHECKPOINT
from nuvec._core.control.lists import split, spread
from nuvec._core.control.loop import LOOP, all_equations, sub_tapes
from nuvec._core.graph.primitive import STEEP, Flags
from nuvec._core.graph.tape import Equation, Recording, Tape, keep_effect, trace
from nuvec._core.primitives.sources import or_zeros
from nuvec._core.primitives.views import STOP_GRADIENT
from nuvec._core.walks.activity import worst_hazard
from nuvec._core.walks.forward import push_forward
from nuvec._core.walks.reverse import pull_back_tape
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.transforms.solver_tapes import nodes_of

Leaves: TypeAlias = list[Array]
Function: TypeAlias = Callable[[Leaves], Leaves]
Derivatives: TypeAlias = Sequence[Array | None]  # None is zero


def traced(function: Function, like: Sequence[Array]) -> Recording:
    return trace("odeint", [x._type for x in like], lambda nodes: nodes_of(function(list(map(wrap, nodes)))))


def pushed(function: Function, inputs: Sequence[Array], tangents: Derivatives) -> tuple[Leaves, Leaves]:
    """The function's results, and their tangents."""
    tape, captured, _ = traced(function, inputs)
    values = tape.run([*nodes_of(inputs), *captured])
    given = [None if x is None else x._read() for x in tangents]
    dots = push_forward(tape, values, [*given, *(None for _ in captured)])
    return [wrap(values[v]) for v in tape.outputs], list(map(wrap, map(or_zeros, dots, tape.output_types)))


def pulled(function: Function, inputs: Sequence[Array], wanted: Flags, cotangents: Derivatives) -> Leaves:
    """The cotangents of the wanted inputs."""
    tape, captured, _ = traced(function, inputs)
    given = [None if x is None else x._read() for x in cotangents]
    found = pull_back_tape(tape, [*nodes_of(inputs), *captured], [*wanted, *(False for _ in captured)], given)
    return [wrap(or_zeros(node, x._type)) for node, x, flag in zip(found, inputs, wanted, strict=False) if flag]


def _hides_slope(equation: Equation) -> bool:
    prim = equation.prim
    return prim is STOP_GRADIENT or (prim.multi and bool(equation.types) and prim not in (LOOP, BRANCH, CHECKPOINT))


class System(NamedTuple):
    """Each derivative doubles the state, whose second half is the tangent of its first, and adds to the parameters.

    So the state is 2**order blocks like the user's, and a lower order has the first of the blocks and parameters.
    """

    tape: Tape  # from the time, the leaves of the user's state and the parameters to the slopes
    orders: tuple[tuple[bool, ...], ...] = ()  # for each derivative, the parameters that have a tangent

    @property
    def block(self) -> int:
        return len(self.tape.outputs)

    @property
    def leaves(self) -> int:
        return self.block << len(self.orders)

    @property
    def blocks(self) -> list[slice]:
        return [slice(first, first + self.block) for first in range(0, self.leaves, self.block)]

    @property
    def communicates(self) -> bool:
        return any(equation.prim.once for equation in self.tape.equations)

    @property
    def is_opaque(self) -> bool:
        """Whether the time or the state reaches an op whose derivative may be missing, or other than its slope."""
        tape = self.tape
        moves = [variable <= self.block for variable in range(len(tape.input_types))]
        for equation in tape.equations:
            is_reached = any(moves[variable] for variable in equation.inputs)
            moves += [is_reached] * len(equation.types)
            inner = (x for body in sub_tapes(equation.params) for x in all_equations(body))
            if is_reached and any(map(_hides_slope, (equation, *inner))):
                return True
        return False

    @property
    def lower(self) -> System:
        return System(self.tape, self.orders[:-1])

    def with_tangents(self, of_parameters: Flags) -> System:
        return System(self.tape, (*self.orders, tuple(of_parameters)))

    def halves(self, y: Leaves, parameters: Leaves) -> tuple[Leaves, Leaves, Leaves, Derivatives]:
        """The lower order's state and parameters, and the tangents of each."""
        own, dots = split(parameters, len(self.orders[-1]))
        return y[: len(y) // 2], own, y[len(y) // 2 :], spread(dots, self.orders[-1])

    def slopes(self, t: Array, y: Leaves, parameters: Leaves) -> Leaves:
        if not self.orders:
            return list(map(wrap, self.tape.replay(nodes_of([t, *y, *parameters]), keep_effect)))
        y, parameters, y_dots, parameter_dots = self.halves(y, parameters)
        slopes, dots = pushed(self.lower.of_inputs, [t, *y, *parameters], [None, *y_dots, *parameter_dots])
        return slopes + dots

    def without_poles(self, slopes: Leaves, is_start: Array) -> Leaves:
        """A root of a state that starts at zero has an infinite slope for that one instant, which adds nothing."""
        if worst_hazard(self.tape) != STEEP:
            return slopes
        return [ops.where(is_start & ~ops.isfinite(slope), 0, slope) for slope in slopes]

    def of_inputs(self, inputs: Leaves) -> Leaves:
        return self.slopes(inputs[0], *split(inputs[1:], self.leaves))
