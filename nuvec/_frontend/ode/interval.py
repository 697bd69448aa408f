"""The op that solves from one output time to the next, and the op of its pullback.

Each runs a tape of the solver's loops, but has derivative rules that solve equations of their own. Differentiating the
loops instead would keep the state's steps, at which a derivative may be inaccurate, or unstable without bound.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from nuvec._backends.cache import LARGE_ENTRY, Entry, entry_for
from nuvec._core.base.context import context
from nuvec._core.base.dtypes import int64, is_inexact, real_dtype
from nuvec._core.base.errors import user_line
from nuvec._core.control.lists import pick, present, split, spread
from nuvec._core.control.loop import map_examples
from nuvec._core.control.once import Refusal, results_in_order, with_derivative
from nuvec._core.graph.node import Node, Type, apply_multi, outputs
from nuvec._core.graph.primitive import Applied, Flags, Nodes, Partials, Primitive
from nuvec._core.graph.schema import MANY, Fields, OpSchema, require, require_dtype, require_type
from nuvec._core.graph.tape import Equation, Tape, trace
from nuvec._core.primitives.indexing import guarded
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.ode.jumps import jumps_of
from nuvec._frontend.ode.stepper import TABLE, Inputs, Problem, Step, Stepper, largest, mean_of, squared_ratio
from nuvec._frontend.ode.system import Derivatives, Function, Leaves, System, nodes_of, pulled, traced
from nuvec._frontend.transforms.derivatives import stop_gradient
from nuvec._frontend.transforms.loops import partial_scan
from nuvec._runtime.evaluate import emit_effect

_FEW = 16  # a parameter of up to this many elements meets the tolerances in each, a larger one as a whole


class _Tolerances:
    """An error counts by what it does to the loss, beside what the state's own tolerance does to it."""

    def __init__(self, problem: Problem, x: Inputs, y: Leaves, cotangents: Leaves, parameters: Leaves) -> None:
        self._problem, self._rtol = problem, x.control.rtol
        resolutions = [x.resolution(abs(leaf)) for leaf in y[: problem.system.block]] * len(x.units)
        units = [unit for unit in x.units for _ in range(problem.system.block)]
        loss = largest([abs(c) * unit * least for c, unit, least in zip(cotangents, units, resolutions, strict=True)])
        self._of_state = [loss / ops.maximum(abs(leaf), unit) for leaf, unit in zip(y, units, strict=True)]
        self._of_parameters = [(loss, x.scale_of(p), float(ops.finfo(p.dtype).eps)) for p in parameters]

    def errors(self, changes: Leaves, sizes: Leaves) -> Leaves:
        count = len(self._of_state)
        of_state = zip(changes, self._of_state, sizes, strict=False)
        squares = [squared_ratio(change, floor + self._rtol * size) for change, floor, size in of_state]
        errors = list(map(mean_of, self._problem.blocks(squares)))
        for change, size, (loss, scale, eps) in zip(changes[count:], sizes[count:], self._of_parameters, strict=True):
            rtol = ops.maximum(self._rtol, eps)  # each stage rounds the gradient to the parameter's dtype
            if change.size <= _FEW:
                errors.append(squared_ratio(change, loss / scale + rtol * size))
            else:
                whole = mean_of([size * scale])
                errors.append(mean_of([squared_ratio(change * scale, loss + rtol * whole)]))
        return errors


def _inner_product(slopes: Leaves, cotangents: Leaves) -> Array:
    return reduce(add, (ops.real(ops.sum(ops.conj(a) * b)) for a, b in zip(slopes, cotangents, strict=True)))


def pull_back(problem: Problem, x: Inputs, y: Leaves, steps: Array, cotangents: Leaves, wanted: Flags) -> Leaves:
    """The cotangents of the two times, the first state and the wanted parameters. The solution ended at `y`.

    It solves the adjoint equations backwards along each forward step's interpolant, in shorter steps where needed.
    """
    system, clock, parameters = problem.system, x.clock(), pick(x.parameters, wanted)
    jumps = jumps_of(system.with_tangents(wanted), x)
    forward = problem.stepper(x, None if jumps is None else jumps._replace(system=system))
    start = forward.start(x.y, x.step_size)
    if jumps is not None:  # finding them takes other steps than the solution took
        steps = forward.run(start).steps
    steps = ops.where(largest([abs(c) for c in cotangents]) == 0, 0, steps)
    _, history = partial_scan(lambda now, _: forward.attempt(now), start, None, steps, length=problem.max_steps)
    tolerances = _Tolerances(problem, x, y, cotangents, parameters)

    def step_back(carry: tuple[Leaves, Array], step: Step) -> tuple[tuple[Leaves, Array], None]:
        (totals, step_size), (y_after, state_at) = carry, forward.interpolant(step)

        def slopes(adjoint: Leaves, elapsed: Array) -> Leaves:
            fraction = ops.maximum(1 - elapsed / step.size, 0)
            inputs = [clock.at(step.after - elapsed), *state_at(fraction), *x.parameters]
            found = pulled(system.of_inputs, inputs, [False, *[True] * len(y), *wanted], adjoint)
            found = system.without_poles(found, (fraction == 0) & (step.elapsed == 0))
            return [slope.astype(total.dtype) for slope, total in zip(found, totals, strict=True)]

        if jumps is not None:
            totals = jumps.pulled_back(step, y_after, totals)
        course = step.size, clock.direction, x.derivative_control(), problem.max_steps, problem.where
        backward = Stepper(slopes, tolerances.errors, len(y), *course, is_derivative=True)
        first = backward.start(totals, ops.where(step_size > 0, step_size, step.size))
        last = backward.run(first._replace(is_running=step.size > 0))
        return (last.y, last.step_size), None

    wide = [
        ops.zeros_like(p, dtype=np.result_type(x.step_size.dtype, 1j if p.dtype.kind == "c" else 1)) for p in parameters
    ]
    first = [*cotangents, *wide], ops.zeros_like(x.step_size)
    (totals, _), _ = partial_scan(step_back, first, history, steps, reverse=True)
    of_state, gradients = split(totals, len(y))
    of_start = -_inner_product(system.slopes(x.arrival, x.y, x.parameters), of_state)
    of_end = _inner_product(system.slopes(clock.at(clock.length), y, x.parameters), cotangents)
    found = [of_start, of_end, *of_state, *gradients]
    return [total.astype(like.dtype) for total, like in zip(found, [x.start, x.end, *y, *parameters], strict=True)]


_COLLECTIVES = Refusal(
    "odeint", "there is no derivative if ranks communicate in the function; solve with fixed steps in nv.scan"
)
_MAX_SAVED_ORDER = 8  # of forward derivatives


class Solution(NamedTuple):
    y: Leaves
    arrival: Array
    step_size: Array
    steps: Array


def problem_of(params: tuple[Any, ...]) -> Problem:
    """An op's params are the solver's tape, the function's tape, the orders, `max_steps` and the user's line."""
    return Problem(System(*params[1:3]), *params[3:5])


def _solver_tape(name: Hashable, problem: Problem, solver: Function, inputs: Leaves) -> tuple[Tape, list[Node]]:
    """With what it captures. `name` tells the solvers of one problem apart."""
    key = name, problem, context.settings, context.origin, context.line, *(x._type for x in inputs)
    # An op with tapes inside may hold the user's rules, which are Python and may change.
    has_rules = any(equation.prim.multi for equation in problem.system.tape.equations)
    entry = Entry() if has_rules else entry_for(key, LARGE_ENTRY)  # uncompiled code mostly solves one problem again
    if entry.value is not None:
        return entry.value, []
    tape, captured, _ = traced(solver, inputs)
    entry.value = None if captured else tape
    return tape, captured


def _bind(prim: Primitive, problem: Problem, solver: Function, inputs: Leaves, *params: Any) -> Leaves:
    (tape, captured), (function, orders) = _solver_tape((prim, params), problem, solver, inputs), problem.system
    nodes = [*nodes_of(inputs), *captured]
    if any(equation.prim.once for equation in function.equations):
        results = tape.replay(nodes_of(stop_gradient(list(map(wrap, nodes)))), emit_effect)
        return list(map(wrap, outputs(with_derivative(_COLLECTIVES, nodes, results))))
    params = tape, function.without_effects(), orders, *problem[1:], *params
    return list(map(wrap, results_in_order(apply_multi(prim, nodes, params, tape.output_types), emit_effect)))


def solve_interval(problem: Problem, inputs: Inputs) -> Solution:
    def solver(flat: Leaves) -> Leaves:
        x, _ = problem.inputs(flat)
        stepper = problem.stepper(x, jumps_of(problem.system, x) if problem.system.orders else None)
        end = stepper.run(stepper.start(x.y, x.step_size))
        return [*end.y, x.clock().at(stepper.length), end.step_size, end.steps]

    y, others = split(_bind(INTERVAL, problem, solver, inputs.flat()), len(inputs.y))
    return Solution(y, *stop_gradient(others))


def pull_back_interval(
    problem: Problem, inputs: Inputs, y: Leaves, steps: Array, cotangents: Leaves, wanted: Flags
) -> Leaves:
    def solver(flat: Leaves) -> Leaves:
        x, rest = problem.inputs(flat)
        y, (steps,), cotangents = split(rest, len(x.y), 1)
        return pull_back(problem, x, y, steps, cotangents, wanted)

    return _bind(ADJOINT, problem, solver, [*inputs.flat(), *stop_gradient(y), steps, *cotangents], tuple(wanted))


def _with_tangents(problem: Problem, x: Inputs, tangents: Derivatives) -> Leaves:
    """The last state and then its tangent, from the tangents of the first inputs."""
    system = problem.system
    (of_start, of_end), of_y, of_parameters, _ = split(tangents, 2, len(x.y), len(x.parameters))

    def along_solution(dots: Leaves, y: Leaves, time: Array, seen: Array, shift: Array | None) -> Leaves:
        if shift is None:
            return dots
        t = stop_gradient(seen) + (time - stop_gradient(time)).astype(seen.dtype)
        slopes = system.slopes(t, y, x.parameters)
        return [dot + shift.astype(seen.dtype) * slope for dot, slope in zip(dots, slopes, strict=True)]

    dots = along_solution(_dense(of_y, x.y), x.y, x.start, x.arrival, None if of_start is None else -of_start)
    flags = present(of_parameters)
    parameter_dots = [dot for dot in of_parameters if dot is not None]
    units = [unit for unit in x.units for _ in range(system.block)]
    scales = [*map(ops.maximum, map(abs, x.y), units), *map(x.scale_of, pick(x.parameters, flags))]
    relative = [abs(dot).astype(s.dtype) / s for dot, s in zip(dots + parameter_dots, scales, strict=True)]
    size = stop_gradient(largest(relative))
    size = ops.where(size > 0, size, 1)
    y, parameters, units = x.y + dots, x.parameters + parameter_dots, x.units + [size * unit for unit in x.units]
    problem = problem._replace(system=system.with_tangents(flags))
    solution = solve_interval(problem, x._replace(y=y, parameters=parameters, units=units))
    y, dots = split(solution.y, len(x.y))
    return y + along_solution(dots, y, x.end, solution.arrival, of_end)


def _dense(derivatives: Derivatives, like: Leaves) -> Leaves:
    return [ops.zeros_like(x) if given is None else given for given, x in zip(derivatives, like, strict=True)]


def _arrays(partials: Partials) -> list[Array | None]:
    return [None if node is None else wrap(node) for node in partials]


def _padded(leaves: Derivatives, like: Sequence[Node]) -> Partials:
    return [*(None if x is None else x._read() for x in leaves), *[None] * (len(like) - len(leaves))]


def _unpacked(op: Applied) -> tuple[Problem, Inputs, Leaves]:
    problem = problem_of(op.params)
    return problem, *problem.inputs(list(map(wrap, op.inputs)))


def _jvp(op: Applied, tangents: Partials) -> Partials:
    problem, x, _ = _unpacked(op)
    return _padded(_with_tangents(problem, x, _arrays(tangents))[len(x.y) :], op.outs)


def _vjp(op: Applied, cotangents: Partials, wanted: Flags) -> Partials:
    problem, x, _ = _unpacked(op)
    y, wanted = list(map(wrap, op.outs[: len(x.y)])), wanted[2 + len(x.y) :][: len(x.parameters)]
    found = pull_back_interval(problem, x, y, wrap(op.outs[-1]), _dense(_arrays(cotangents[: len(y)]), y), wanted)
    return _padded(spread(found, [True] * (2 + len(y)) + [*wanted]), op.inputs)


def _second_order(
    problem: Problem, x: Inputs, direction: Derivatives, wanted: Flags, cotangents: Derivatives
) -> Leaves:
    """The pullback of the last state and of its tangent in a direction."""
    first = [x.start, x.end, *x.y, *x.parameters]

    def solved(moved: Leaves) -> Leaves:
        return _with_tangents(problem, problem.inputs([*moved, *x.flat()[len(first) :]])[0], direction)

    return pulled(solved, first, wanted[: len(first)], cotangents)


def _adjoint_jvp(op: Applied, tangents: Partials) -> Partials:
    """A gradient's tangent is the gradient of a tangent."""
    (problem, x, rest), wanted = _unpacked(op), op.params[-1]
    y, (steps,), cotangents, _ = split(rest, len(x.y), 1, len(x.y))
    direction, _, of_cotangents, _ = split(_arrays(tangents), len(x.flat()), len(y) + 1, len(y))
    if not any(present(direction)):
        return nodes_of(pull_back_interval(problem, x, y, steps, _dense(of_cotangents, y), wanted))
    flags = [True] * (2 + len(y)) + [*wanted]
    return nodes_of(_second_order(problem, x, direction, flags, [*of_cotangents, *cotangents]))


def _adjoint_vjp(op: Applied, incoming: Partials, wanted: Flags) -> Partials:
    """Second derivatives are symmetric, so a cotangent of the gradient serves as a direction."""
    problem, x, rest = _unpacked(op)
    count, cotangents = len(x.y), rest[len(x.y) + 1 :][: len(x.y)]
    direction = spread(_arrays(incoming), [True] * (2 + count) + [*op.params[-1]])
    found = _second_order(problem, x, direction, wanted, [*[None] * count, *cotangents])
    of_inputs = spread(found, [*wanted[: len(direction)], *[False] * (len(x.flat()) + count + 1 - len(direction))])
    return _padded([*of_inputs, *_with_tangents(problem, x, direction)[count:]], op.inputs)


def _fields(op: Equation) -> dict[str, Any]:
    """A graph file holds the user's function, and the reader builds the solver around it."""
    system, max_steps, _ = problem_of(op.params)
    counts = {"leaves": system.block, "parameters": len(system.tape.input_types) - 1 - system.block}
    wanted = {"wanted": list(op.params[-1])} if op.prim is ADJOINT else {}
    return {
        **counts,
        "orders": list(map(list, system.orders)),
        "max_steps": max_steps,
        **wanted,
        "function": op.params[1],
    }


def _read_flags(flags: Any, parameters: Nodes) -> tuple[bool, ...]:
    fits = type(flags) is list and len(flags) == len(parameters) and all(type(flag) is bool for flag in flags)
    require(fits and all(is_inexact(x.dtype) for x in pick(parameters, flags)), "its flags do not fit its parameters")
    return tuple(flags)


def _require_first(inputs: Nodes, types: Sequence[Type]) -> None:
    require(len(inputs) >= len(types), "it has too few inputs")
    for x, array_type in zip(inputs, types, strict=False):
        require_type(x, array_type)


def _read_problem(fields: Fields, inputs: Nodes) -> tuple[Problem, Inputs, Leaves]:
    function = fields.body("function")
    block, count = fields.integer("leaves", 1, len(inputs)), fields.integer("parameters", 0, len(inputs))
    orders = fields.take("orders", list)
    require(len(orders) <= _MAX_SAVED_ORDER, f"its order is past the limit of {_MAX_SAVED_ORDER}")
    (start, _), y, parameters, _ = split(inputs, 2, block << len(orders), count)
    require(len(y) == block << len(orders) and len(parameters) == count, "it has too few inputs")
    require_dtype(start.dtype, "F")
    require_dtype(y[0].dtype, "Fc")
    time, state = start.type._replace(shape=(), dtype=real_dtype(y[0].dtype)), [x.type for x in y[:block]]
    tape, captured, _ = trace("odeint", [time, *state, *(x.type for x in parameters)], function)
    require(not captured and list(tape.output_types) == state, "its function does not give slopes like the state")
    system = System(tape)
    for flags in orders:
        system = system.with_tangents(_read_flags(flags, parameters))
        parameters += pick(parameters, flags)

    problem = Problem(system, fields.integer("max_steps", 1), user_line())
    times = [start.type.with_shape(())] * 2
    scalars = [time] * (3 + (1 << len(orders)))
    control = [time.with_shape(TABLE.shape), *[time] * 4, time.with_dtype(int64)]
    states = [array_type.with_dtype(y[0].dtype) for array_type in state] * (1 << len(orders))
    _require_first(inputs, [*times, *states, *(x.type for x in parameters), *scalars, *control])
    return problem, *problem.inputs(list(map(wrap, inputs)))


def _read_interval(fields: Fields, *inputs: Node) -> list[Node]:
    y, *others = solve_interval(*_read_problem(fields, inputs)[:2])
    return nodes_of([*y, *others])


def _read_adjoint(fields: Fields, *inputs: Node) -> list[Node]:
    problem, x, rest = _read_problem(fields, inputs)
    _require_first(nodes_of(rest), [like._type for like in (*x.y, x.control.number, *x.y)])
    y, (steps,), cotangents, _ = split(rest, len(x.y), 1, len(x.y))
    wanted = _read_flags(fields.take("wanted", list), nodes_of(x.parameters))
    steps = wrap(guarded(steps._read(), problem.max_steps + 1))
    return nodes_of(pull_back_interval(problem, x, y, steps, cotangents, wanted))


def _primitive(name: str, read: Callable[..., Nodes], **rules: Any) -> Primitive:
    rules["schema"] = OpSchema(name, range(3, MANY), read, _fields)
    prim: Primitive = Primitive(name, multi=True, inlined=True, batch=lambda op: map_examples(prim, op), **rules)
    return prim


# Inputs: those of `Inputs`. Results: those of `Solution`.
INTERVAL = _primitive("odeint", _read_interval, jvp=_jvp, vjp=_vjp, costly=True)
# Further inputs: the last state, the steps taken, and the state's cotangent. One more param: the wanted parameters.
ADJOINT = _primitive("odeint_adjoint", _read_adjoint, jvp=_adjoint_jvp, vjp=_adjoint_vjp)
