"""Code that most runs never reach, such as an ODE solver's stiff method. It need not be compiled until one does."""

from __future__ import annotations

from nuvec._core.base.dtypes import bool_, int64
from nuvec._core.base.errors import Failure, TraceError
from nuvec._core.control.loop import all_equations, map_sub_tapes
from nuvec._core.graph.node import Node, Type, apply
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.graph.tape import Tape, trace
from nuvec._core.primitives.elementwise import cast, check
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import broadcast

REACHED = Failure(TraceError, "compile", "the program reached code that was left out")
_RARE = Primitive("rare", expand=lambda inputs: inputs, batch=lambda op: rare(op.inputs[0]), is_identity=True)


def rare(x: Node) -> Node:
    """Marks the loop's body or the branch that uses the result. It has no derivative."""
    return apply(_RARE, (x,), (), x.type)


def has_rare_code(tape: Tape) -> bool:
    return any(equation.prim is _RARE for equation in all_equations(tape))


def without_rare_code(tape: Tape) -> Tape:
    """Each marked body only fails with `REACHED`."""

    def stub(_: Nodes) -> Nodes:
        no = zeros(Type((), bool_, tape.types[-1].device))
        no = check(no, no, zeros(no.type.with_dtype(int64)), REACHED)
        return [broadcast(cast(no, result.dtype), result.shape) for result in tape.output_types]

    if any(equation.prim is _RARE for equation in tape.equations):
        return trace("rare", tape.input_types, stub).tape
    inner = (
        e._replace(params=map_sub_tapes(without_rare_code, e.params)) if e.prim.multi else e for e in tape.equations
    )
    return Tape(tape.input_types, tuple(inner), tape.outputs)
