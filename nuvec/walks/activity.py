"""What the derivative walks share: which variables carry a derivative, and whose line gets the blame for a NaN."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from nuvec.base.context import context
from nuvec.base.dtypes import is_inexact
from nuvec.graph.primitive import Flags
from nuvec.graph.tape import Equation, Tape

_UNWATCHED = nullcontext()


def active_variables(tape: Tape, active_inputs: Flags) -> list[bool]:
    active = [flag and is_inexact(kind.dtype) for flag, kind in zip(active_inputs, tape.input_types, strict=True)]
    for equation in tape.equations:
        flows = equation.prim.jvp is not None and any(active[variable] for variable in equation.inputs)
        active += [flows and is_inexact(result.dtype) for result in equation.types]
    return active


def active_outputs(tape: Tape, active_inputs: Flags) -> list[bool]:
    active = active_variables(tape, active_inputs)
    return [active[variable] for variable in tape.outputs]


def on_behalf_of(equation: Equation, derivative_pass: str | None = None) -> AbstractContextManager[None]:
    """Nodes made in this block have the equation's origin."""
    origin = equation.origin
    if origin is None:
        return _UNWATCHED
    if derivative_pass and origin.derivative is None:
        origin = origin._replace(derivative=(equation.name, derivative_pass))
    return context.holding("origin", origin)
