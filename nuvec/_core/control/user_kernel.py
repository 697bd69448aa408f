"""Users' own Numba functions, and the derivatives that `nuvec._njit` derives from their code.

A derivative of any order is some steps of forward mode and at most one of reverse mode, which comes last. That is
enough, because mixed derivatives do not depend on their order. So no tape is ever differentiated.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import attrs

from nuvec._core.base.errors import TraceError
from nuvec._core.control.lists import pick, present, split, spread
from nuvec._core.control.loop import map_examples
from nuvec._core.graph.node import Node, Type, apply_multi, outputs
from nuvec._core.graph.primitive import STEEP, Applied, Flags, Marked, MarkedPartials, Needs, Nodes, Partials, Primitive
from nuvec._core.primitives.elementwise import add
from nuvec._core.primitives.zeros import marked


@attrs.frozen(eq=False)
class UserKernel:
    """A Numba function. It fills output arrays that follow its inputs or, if it `returns`, gives them back.

    Inputs of shape () reach it as scalars, and outputs start as zeros. For a `@cuda.jit` function, `grid` maps the
    output types to (blocks, threads); None stands for one thread per element of the first output.
    """

    name: str
    function: Any
    returns: bool
    derive: Callable[[Derivative], Any] | None  # gives a derivative's code, or raises
    grid: Callable[[Sequence[Type]], tuple[Any, Any]] | None = None
    known: dict[Hashable, Any] = attrs.Factory(dict)  # what has been compiled or derived from it


class Step(NamedTuple):
    """Which inputs and which outputs have a derivative."""

    inputs: tuple[bool, ...]
    outputs: tuple[bool, ...]


@attrs.frozen
class Derivative:
    """A forward step adds the inputs' tangents to the inputs, and gives the outputs' tangents instead of the outputs.

    The reverse step adds the outputs' cotangents, and gives the inputs'. All of these are `Marked`.
    """

    kernel: UserKernel
    inputs: tuple[Type, ...]  # the kernel's own, as are the outputs
    outputs: tuple[Type, ...]
    forward: tuple[Step, ...] = ()
    reverse: Step | None = None

    @property
    def name(self) -> str:
        return f"{self.kernel.name} ({', '.join(['jvp'] * len(self.forward) + ['vjp'] * bool(self.reverse))})"

    @property
    def code(self) -> Any:
        if self.kernel.derive is None:
            name = self.kernel.name
            raise TraceError(name, f"a GPU kernel has no derivative; give it one with @{name}.vjp or @{name}.jvp")
        return self.kernel.derive(self)

    def bind(self, inputs: Nodes, types: Sequence[Type]) -> Nodes:
        assert self.code  # so that an error comes at the user's call
        return outputs(apply_multi(USER_KERNEL, inputs, (self,), types))

    def then_forward(self, tangents: Partials, kept: Flags) -> Derivative:
        return attrs.evolve(self, forward=(*self.forward, Step(tuple(present(tangents)), tuple(kept))))

    def push(self, inputs: Nodes, tangents: Partials, kept: Flags, types: Sequence[Type]) -> Partials:
        """The `types` are those of the kept outputs."""
        if not (any(tangents) and any(kept)):
            return [None] * len(kept)
        return spread(self.then_forward(tangents, kept).bind([*inputs, *filter(None, tangents)], types), kept)

    def pull(self, inputs: Nodes, cotangents: Partials, wanted: Flags) -> Partials:
        if not (any(cotangents) and any(wanted)):
            return [None] * len(wanted)
        own = attrs.evolve(self, reverse=Step(tuple(wanted), tuple(present(cotangents))))
        return spread(own.bind([*inputs, *filter(None, cotangents)], [x.type for x in pick(inputs, wanted)]), wanted)

    def pull_tangent(self, inputs: Nodes, tangents: Partials, cotangents: Partials, wanted: Flags) -> Partials:
        """The product of the Hessian of (cotangents . outputs) with the tangents."""
        if not any(tangents):
            return [None] * len(wanted)
        given, pushed = [*filter(None, tangents)], self.then_forward(tangents, present(cotangents))
        found = pushed.pull([*inputs, *given], [*filter(None, cotangents)], [*wanted, *[False] * len(given)])
        return found[: len(wanted)]


def _forward_part(op: Applied) -> tuple[Derivative, Step | None]:
    if isinstance(own := op.params[0], Derivative):
        return attrs.evolve(own, reverse=None), own.reverse
    inputs, results = (tuple(x.type.with_shape(tuple(map(int, x.shape))) for x in own) for own in (op.inputs, op.outs))
    return Derivative(op.params[0], inputs, results), None


def _with_marks(partials: MarkedPartials) -> list[Node | None]:
    return [x and marked(x).node for x in partials]


def _as_needed(partials: Partials, needs: Needs) -> MarkedPartials:
    return [x and (Marked(x) if need else add(x, 0.0)) for x, need in zip(partials, needs, strict=True)]


def _jvp(op: Applied, given: MarkedPartials) -> MarkedPartials:
    (function, reverse), tangents = _forward_part(op), _with_marks(given)
    kept = [is_used and x.dtype.kind in "fc" for x, is_used in zip(op.outs, op.used, strict=True)]
    if reverse is None:
        return _as_needed(function.push(op.inputs, tangents, kept, [x.type for x in pick(op.outs, kept)]), op.needs)
    (inputs, cotangents), (of_inputs, of_cotangents) = (split(x, len(reverse.inputs)) for x in (op.inputs, tangents))
    wanted = [bool(flag) for flag in spread(kept, reverse.inputs)]
    first = function.pull_tangent(inputs, of_inputs, spread(cotangents, reverse.outputs), wanted)  # type: ignore[arg-type]
    second = function.pull(inputs, spread(of_cotangents, reverse.outputs), wanted)  # type: ignore[arg-type]
    sums = [add(a, b) if a and b else a or b for a, b in zip(first, second, strict=True)]
    return _as_needed(pick(sums, reverse.inputs), op.needs)


def _vjp(op: Applied, given: MarkedPartials, wanted: Flags) -> MarkedPartials:
    (function, reverse), incoming = _forward_part(op), _with_marks(given)
    if reverse is None:
        return _as_needed(function.pull(op.inputs, incoming, wanted), op.needs)
    inputs, cotangents = split(op.inputs, len(reverse.inputs))
    for_inputs, for_cotangents = split(wanted, len(reverse.inputs))
    tangents, kept = spread(incoming, reverse.inputs), [bool(x) for x in spread(for_cotangents, reverse.outputs)]
    first = function.pull_tangent(inputs, tangents, spread(cotangents, reverse.outputs), for_inputs)
    second = function.push(inputs, tangents, kept, [x.type for x in pick(cotangents, for_cotangents)])
    return _as_needed([*first, *pick(second, reverse.outputs)], op.needs)


# params: (a UserKernel or a Derivative,).
USER_KERNEL: Primitive = Primitive(
    "kernel",
    multi=True,
    jvp=_jvp,
    vjp=_vjp,
    takes_marks=True,
    hazard=STEEP,
    batch=lambda op: map_examples(USER_KERNEL, op),
    unsaved_as="a kernel",
)
