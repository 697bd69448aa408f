"""Plans as text for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nuvec._compiler.language import (
    Branch,
    Callback,
    CustomCall,
    Foreign,
    Launch,
    Matmul,
    Plan,
    Repeat,
    Step,
    all_steps,
    bodies,
)
from nuvec._core.base.dtypes import from_bits
from nuvec._core.base.errors import shown_line
from nuvec._core.base.sizes import Guard, Symbols, estimate, formula
from nuvec._core.base.templates import guard_source
from nuvec._core.control.loop import sub_tapes
from nuvec._core.control.user_kernel import Derivative
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.sources import CONSTANT

_LIMIT = 1 << 24
_MODES = {"map": "element-wise", "rows": "by rows", "columns": "by columns", "ordered": "in order", "serial": "scalar"}


def describe_plan(plan: Plan, input_names: Sequence[str] = ()) -> str:
    kernels = sum(isinstance(step, Launch | Matmul | CustomCall | Foreign) for step in all_steps(plan.steps))
    heading = f"kernels: {kernels}, with {estimate(plan.arena_bytes)} bytes of temporaries"
    return "\n".join(["tape:", *_tape_lines(plan.tape, "  ", input_names), heading, *_step_lines(plan.steps, "  ")])


def describe_guard(guard: Guard) -> str:
    test = guard_source(guard, formula(guard.subject), getattr(guard.bound, "__name__", repr(guard.bound)))
    return f"{test} (at {shown_line(guard.line)})" if guard.line else test


def shown_guards(symbols: Symbols) -> list[Guard]:
    """Without those that only keep numbers within the limits of their types."""
    return [
        x
        for x in symbols.guards.values()
        if x.relation is not isinstance and not (type(x.bound) is int and abs(x.bound) > _LIMIT)
    ]


def describe_guards(symbols: Symbols) -> list[str]:
    return [f"  {describe_guard(guard)}" for guard in shown_guards(symbols)]


def _tape_lines(tape: Tape, indent: str, input_names: Sequence[str] = ()) -> Iterator[str]:
    for variable, array_type in enumerate(tape.input_types):
        yield f"{indent}v{variable}: {array_type} = input {''.join(input_names[variable : variable + 1])}".rstrip()
    for equation, results in tape.numbered():
        defined = ", ".join(f"v{variable}: {tape.types[variable]}" for variable in results)
        yield f"{indent}{defined}{' = ' if results else ''}{equation.name}({', '.join(_arguments(equation))})"
        for sub_tape in sub_tapes(equation.params):
            yield from _tape_lines(sub_tape, indent + "    ")
    yield f"{indent}return {', '.join(f'v{variable}' for variable in tape.outputs)}"


def _arguments(equation: Equation) -> list[str]:
    if equation.prim is CONSTANT and type(bits := equation.params[0]) is not int:
        return [formula(bits.args[0] if bits.args else bits)]
    if equation.prim is CONSTANT:
        return [str(from_bits(equation.params[0], equation.types[0].dtype))]
    plain = [str(param) for param in equation.params if type(param) in (int, tuple)]
    return [*(f"v{variable}" for variable in equation.inputs), *plain]


def _step_lines(steps: Sequence[Step], indent: str) -> Iterator[str]:
    for step in steps:
        yield indent + describe_step(step)
        if isinstance(step, Foreign) and isinstance(step.kernel, Derivative):
            yield from (f"{indent}    {line}" for line in step.kernel.code.lines())
        for number, body in enumerate(bodies(step)):
            if number:
                yield indent + "else"
            yield from _step_lines(body, indent + "    ")


def describe_step(step: Step) -> str:
    if isinstance(step, Launch):
        return f"{_MODES[step.kernel.mode]} over {step.extents}: {_ops(step)}"
    if isinstance(step, Matmul):
        a, b = (
            f"{view.layout.shape}" + (f" from {_ops(fused.launch)}" if fused else "")
            for view, fused in zip((step.a, step.b), step.prologues, strict=True)
        )
        return f"matmul of {a} and {b}{_epilogue(step)}"
    if isinstance(step, CustomCall):
        return f"{step.prim.name} of {' and '.join(str(view.layout.shape) for view in step.inputs)}{_epilogue(step)}"
    if isinstance(step, Callback):
        return f"{step.name}, on the host" if step.outputs else step.name
    if isinstance(step, Foreign):
        return f"kernel {step.kernel.name}"
    if isinstance(step, Repeat) and estimate(step.tasks):
        return f"repeat, as {step.tasks} independent tasks"
    return {Repeat: "repeat", Branch: "if"}.get(type(step), "while")


def _epilogue(step: Matmul | CustomCall) -> str:
    return f", then {_ops(step.epilogue.launch)}" if step.epilogue else ""


def _ops(launch: Launch) -> str:
    return ", ".join(launch.ops) or "copy"
