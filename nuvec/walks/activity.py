"""What the derivative walks share: which variables carry a derivative, and whose line new nodes get."""

from __future__ import annotations

from nuvec.base.context import context
from nuvec.base.dtypes import is_inexact
from nuvec.graph.primitive import Flags
from nuvec.graph.tape import Equation, Tape


def active_variables(tape: Tape, active_inputs: Flags) -> list[bool]:
    active = [flag and is_inexact(kind.dtype) for flag, kind in zip(active_inputs, tape.input_types, strict=True)]
    for equation in tape.equations:
        flows = equation.prim.jvp is not None and any(active[variable] for variable in equation.inputs)
        active += [flows and is_inexact(result.dtype) for result in equation.types]
    return active


def active_outputs(tape: Tape, active_inputs: Flags) -> list[bool]:
    active = active_variables(tape, active_inputs)
    return [active[variable] for variable in tape.outputs]


class on_behalf_of:
    """Nodes made in this block have the equation's origin and line. A generator would cost more than many ops."""

    def __init__(self, equation: Equation, derivative_pass: str | None = None) -> None:
        origin = equation.origin
        if origin and derivative_pass and origin.derivative is None:
            origin = origin._replace(derivative=(equation.name, derivative_pass))
        self._origin, self._line = origin, equation.line

    def __enter__(self) -> None:
        self._before = origin, line = context.origin, context.line
        context.origin, context.line = self._origin or origin, self._line or line

    def __exit__(self, *error: object) -> None:
        context.origin, context.line = self._before
