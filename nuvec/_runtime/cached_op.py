"""A tape that uncompiled code uses again and again, with each op's runner found once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nuvec._backends.backend import Runner
from nuvec._backends.cache import Heat, cached
from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import is_bfloat16, rounded
from nuvec._core.base.iterators import picker
from nuvec._core.graph.node import SMALL_BYTES, Node, Type, connect
from nuvec._core.graph.tape import Equation, Tape
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.reductions import REDUCE
from nuvec._core.primitives.sources import CONSTANT, constant, full, repeated
from nuvec._core.primitives.views import BROADCAST
from nuvec._runtime import fusing
from nuvec._runtime.overwriting import READS, WRITES
from nuvec._runtime.runners import op_runner, tape_runner

_MAX_EQUATIONS, _FEWEST_FUSED, _STEPS_PER_WORK = 2048, 3, 1 << 10
_SPREADING = (BROADCAST, CONSTANT)


class CachedOp:
    """If all that the tape computes is small, `runner` gives its first output from the values of its inputs.

    With `takes_number`, the tape's one constant stands for any Python number, which `runner` takes first.
    One node of `fused` stands for a tape that gains by being one program, alone or with what makes its operands.
    """

    __slots__ = ("_steps", "fused", "runner", "takes_number", "tape", "type")

    def __init__(self, name: str, tape: Tape, *, takes_number: bool = False) -> None:
        self.tape, self.type, self.takes_number = tape, tape.output_types[0], takes_number
        runners = [_runner(equation, tape) for equation in tape.equations]
        replayed = [
            None if equation.prim in READS and tape.types[equation.inputs[0]].nbytes >= SMALL_BYTES else runner
            for equation, runner in zip(tape.equations, runners, strict=True)
        ]  # `overwriting` must see the reads of a large array
        self._steps = [
            (equation.prim, picker(equation.inputs), equation.params, equation.types[0], runner)
            for equation, runner in zip(tape.equations, replayed, strict=True)
        ]
        self.fused = None
        if not takes_number and _gains_by_fusing(tape):
            has_matmul = any(equation.prim is MATMUL for equation in tape.equations)
            self.fused = fusing.Composite(name, expand=tape.replay, widens=False, costly=has_matmul)
        self.runner: Runner | None = None
        if len(tape.outputs) == 1 and runners and all(runners):
            self.runner = _chained(tape, runners, takes_number)
            if len(runners) >= _FEWEST_FUSED and not takes_number:
                self.runner = self._until_hot(self.runner)

    def _until_hot(self, by_steps: Runner) -> Runner:
        """One program takes over once the steps have taken about as long as a compile would."""
        heat, work = Heat(), len(self._steps) / _STEPS_PER_WORK

        def run(*values: Any) -> Any:
            if heat.is_hot(work) and self.runner is run:
                self.runner = tape_runner(self.tape)
            return by_steps(*values)

        return run

    @staticmethod
    def suits(tape: Tape) -> bool:
        is_plain = len(tape.equations) <= _MAX_EQUATIONS and not any(e.prim.multi or e.origin for e in tape.equations)
        return is_plain and all(array_type.device is CPU for array_type in tape.types)

    def replay(self, nodes: list[Node], number: Any = None) -> list[Node]:
        """Adds a node for each equation to those of the inputs, as `Tape.run` would."""
        for prim, pick, params, result, runner in self._steps:
            if prim is CONSTANT:
                node = full(result, number) if self.takes_number else constant(result, params[0])
            else:
                node = connect(prim, tuple(pick(nodes)), params, result)
                node.runner = runner
            nodes.append(node)
        return nodes


def _gains_by_fusing(tape: Tape) -> bool:
    """Whether it stores a large array only to read it again, or sums over one that need never be stored.

    A program would also write out a broadcast.
    """
    last = tape.equations[-1] if tape.equations else None
    if last and last.prim in WRITES and 2 * tape.types[last.inputs[1]].size <= last.types[0].size:
        return False  # by itself, the write may work in place
    steps = [equation for equation in tape.equations if not (equation.prim.view or equation.prim.is_source)]
    summed = [tape.types[v].nbytes for step in steps if step.prim in (MATMUL, REDUCE) for v in step.inputs]
    is_small = tape.output_types[0].nbytes < SMALL_BYTES  # it would be a `SMALL_OP` node, which hides its ops
    if is_small and max(summed, default=0) >= fusing.MIN_FUSED_BYTES:
        return True
    return any(step.types[0].nbytes >= SMALL_BYTES for step in steps[:-1]) and tape.equations[-1].prim is not BROADCAST


def _runner(equation: Equation, tape: Tape) -> Runner | None:
    if equation.types[0].nbytes >= SMALL_BYTES:
        return None
    return op_runner(equation, [tape.types[v] for v in equation.inputs])


def _chained(tape: Tape, runners: Sequence[Any], takes_number: bool) -> Runner:
    count, (output,) = len(tape.input_types), tape.outputs
    if len(runners) == 1 and tape.equations[0].inputs == tuple(range(count)):
        return runners[0]  # type: ignore[no-any-return]
    parts: list[Any] = []
    lines, unspread = [], _unspread(tape, runners)
    for variable, (equation, runner) in enumerate(zip(tape.equations, runners, strict=True), count):
        part, inputs, result = f"part{len(parts)}", ", ".join(f"v{v}" for v in equation.inputs), equation.types[0]
        if equation.prim is not CONSTANT:
            lines.append(f"v{variable} = {inputs if variable in unspread else f'{part}({inputs})'}")
        elif takes_number:
            runner = _number_runner(result.with_shape(()) if variable in unspread else result)
            lines.append(f"v{variable} = {part}(number)")
        else:
            runner = constant(result.with_shape(()) if variable in unspread else result, *equation.params).value
            lines.append(f"v{variable} = {part}")
        parts.append(runner)
    arguments = ", ".join(["number"] * takes_number + [f"v{v}" for v in range(count)])
    head = f"def make({', '.join(f'part{n}' for n in range(len(parts)))}):"
    source = f"{head}\n  def run({arguments}): {'; '.join(lines)}; return v{output}\n  return run"
    return cached(source, lambda: _maker(source))(*parts)


def _unspread(tape: Tape, runners: Sequence[Runner]) -> set[int]:
    """The broadcasts and constants whose users do without: a ufunc broadcasts, and a kernel repeats one element."""
    spread = {results[0]: equation.prim for equation, results in tape.numbered() if equation.prim in _SPREADING}
    needed = set(tape.outputs)
    for equation, runner in zip(tape.equations, runners, strict=True):
        if equation.prim.scalar and equation.prim.numpy is None:
            needed.update(variable for variable in equation.inputs if spread.get(variable) is BROADCAST)
        elif not isinstance(runner, np.ufunc) or spread.keys() >= set(equation.inputs):
            needed.update(equation.inputs)
    return spread.keys() - needed


def _number_runner(result: Type) -> Runner:
    dtype = result.dtype
    convert: Runner = rounded if is_bfloat16(dtype) else np.array
    if result.shape:
        return lambda number: repeated(convert(number, dtype), result)
    return lambda number: convert(number, dtype)


def _maker(source: str) -> Callable[..., Runner]:
    """Straight-line code takes a fifth of the time of a loop over the steps. Its text holds only numbered names."""
    names: dict[str, Any] = {}
    exec(compile(source, "<nuvec cached op>", "exec"), names)
    return names["make"]  # type: ignore[no-any-return]
