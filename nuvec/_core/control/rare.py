"""Code that most runs never reach, such as an ODE solver's stiff method. It need not be compiled until one does."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from nuvec._core.base.dtypes import bool_, int64
from nuvec._core.base.errors import Failure, TraceError
from nuvec._core.control.loop import all_equations, map_sub_tapes
from nuvec._core.graph.node import Node, Type, apply
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.graph.tape import Tape, trace
from nuvec._core.primitives.elementwise import cast, check
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import broadcast

_RARE = Primitive(
    "rare", expand=lambda inputs, _: inputs, batch=lambda op: rare(op.inputs[0], *op.params), is_identity=True
)


class LeftOut(TraceError):
    """A run has reached rare code. Its `op_name` is the subject."""


def rare(x: Node, subject: str) -> Node:
    """Marks the loop's body or the branch that uses the result. It has no derivative.

    All the code of one subject is compiled together.
    """
    return apply(_RARE, (x,), (subject,), x.type)


def rare_subjects(tape: Tape) -> set[str]:
    return {equation.params[0] for equation in all_equations(tape) if equation.prim is _RARE}


def without_rare_code(subjects: Collection[str], tape: Tape) -> Tape:
    """Each body that is marked with one of them only fails with `LeftOut`."""
    marks = [e.params[0] for e in tape.equations if e.prim is _RARE and e.params[0] in subjects]

    def stub(_: Nodes) -> Nodes:
        no = zeros(Type((), bool_, tape.types[-1].device))
        no = check(no, no, zeros(no.type.with_dtype(int64)), Failure(LeftOut, marks[0], "it was left out"))
        return [broadcast(cast(no, result.dtype), result.shape) for result in tape.output_types]

    if marks:
        return trace("rare", tape.input_types, stub).tape
    without = partial(without_rare_code, subjects)
    inner = (e._replace(params=map_sub_tapes(without, e.params)) if e.prim.multi else e for e in tape.equations)
    return Tape(tape.input_types, tuple(inner), tape.outputs)
