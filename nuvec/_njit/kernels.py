"""The programs of a user's kernel and of its derivatives, and what they tell about it. Each is made once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import attrs

from nuvec._core.base.errors import TraceError
from nuvec._core.base.layout import Shape
from nuvec._core.control.user_kernel import Derivative, Step, UserKernel
from nuvec._core.graph.node import Type
from nuvec._njit.analysis import Regions, protect_carried_arrays, require_seeded_draws, written_inputs
from nuvec._njit.fission import with_stencils_split
from nuvec._njit.forward import simplified, tangent_program
from nuvec._njit.ir import Program, Unsupported
from nuvec._njit.reader import read_kernel
from nuvec._njit.reverse import adjoint_program
from nuvec._njit.shapes import ResultShapes
from nuvec._njit.signatures import WRITES_TO_INPUT, Form, forms, signature_of, specialized
from nuvec._njit.text import program_lines

T = TypeVar("T")
Forms = tuple[Form, ...]


def _once(build: Callable[..., T]) -> Callable[..., T]:
    """Keeps the result, or the refusal, for as long as the kernel lives."""

    @functools.wraps(build)
    def kept(kernel: UserKernel, *key: Hashable) -> T:
        if (build, key) not in kernel.known:
            try:
                kernel.known[build, key] = build(kernel, *key)
            except Unsupported as reason:
                kernel.known[build, key] = Unsupported(reason.what, reason.line)
        if isinstance(found := kernel.known[build, key], Unsupported):
            raise Unsupported(found.what, found.line)
        return found  # type: ignore[no-any-return]

    return kept


@_once
def _read(kernel: UserKernel, inputs: Forms, outputs: Forms) -> Program:
    function, signature = specialized(kernel, inputs, outputs)[0], signature_of(kernel, inputs, outputs)
    return read_kernel(kernel.name, function, signature, inputs, outputs, kernel.returns)


def inputs_written(kernel: UserKernel, inputs: Forms, outputs: Forms) -> list[bool] | None:
    """None if the function cannot be read."""
    try:
        return written_inputs(_read(kernel, inputs, outputs))
    except Unsupported:
        return None


@_once
def _shapes(kernel: UserKernel, inputs: Forms, outputs: Forms) -> ResultShapes:
    return ResultShapes(_read(kernel, inputs, outputs))


def result_shapes(
    kernel: UserKernel, inputs: Sequence[Type], outputs: Forms, number: Callable[[int], Any]
) -> list[Shape | None]:
    """Those that follow from the inputs' shapes, and from each `number` that is known."""
    if not any(form.rank for form in outputs):
        return [()] * len(outputs)
    try:
        shapes = _shapes(kernel, forms(inputs), outputs)
    except Unsupported:
        return [None if form.rank else () for form in outputs]
    numbers = [number(place) if matters else None for place, matters in enumerate(shapes.numbers)]
    extents = iter(shapes.extents([tuple(map(int, x.shape)) for x in inputs], numbers))
    found: list[Any] = [tuple(next(extents) for _ in range(form.rank)) for form in outputs]
    return [None if None in shape else shape for shape in found]


@_once
def _forward(kernel: UserKernel, inputs: Forms, outputs: Forms, steps: tuple[Step, ...]) -> Program:
    if steps:
        inner = _forward(kernel, inputs, outputs, steps[:-1])
        return tangent_program(simplified(inner, steps[-1].outputs), steps[-1].inputs)
    program = _read(kernel, inputs, outputs)
    if any(written_inputs(program)):
        raise TraceError(kernel.name, WRITES_TO_INPUT)
    require_seeded_draws(program.body)
    return program


@attrs.frozen(eq=False)
class Derived:
    """A program that is ready to print."""

    program: Program

    def lines(self) -> list[str]:
        return program_lines(self.program)


@_once
def _derived(kernel: UserKernel, inputs: Forms, outputs: Forms, steps: tuple[Step, ...], last: Step | None) -> Derived:
    if last is None:
        program = _forward(kernel, inputs, outputs, steps)
        program = simplified(program, [True] * len(program.outputs))
    else:
        program = adjoint_program(simplified(_forward(kernel, inputs, outputs, steps), last.outputs), last.inputs)
        program = with_stencils_split(program)
    protect_carried_arrays(program.body, Regions(program.body))
    return Derived(program)


def derive(derivative: Derivative) -> Derived:
    kernel, inputs, outputs = derivative.kernel, forms(derivative.inputs), forms(derivative.outputs)
    try:
        return _derived(kernel, inputs, outputs, derivative.forward, derivative.reverse)
    except Unsupported as reason:
        fix = f"rewrite that, or make the function an op with k = nv.kernel({kernel.name}) and give it a @k.vjp rule"
        raise TraceError(kernel.name, f"cannot differentiate {reason.what}; {fix}", reason.line or None) from None
