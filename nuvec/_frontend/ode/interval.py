"""The op that solves from one time to the next or to an event, and the op of its pullback.

Each runs a tape of the solver's loops, but has derivative rules that solve equations of their own. Differentiating the
loops instead would keep the state's steps, at which a derivative may be inaccurate, or unstable without bound.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nuvec._core.base.dtypes import float64, int64, is_inexact, real_dtype
from nuvec._core.base.errors import user_line
from nuvec._core.control.lists import pick, present, split, spread
from nuvec._core.control.loop import map_examples
from nuvec._core.control.once import Refusal, results_in_order, with_derivative
from nuvec._core.graph.node import Node, Type, apply_multi, outputs
from nuvec._core.graph.primitive import Applied, Flags, Nodes, Partials, Primitive
from nuvec._core.graph.schema import MANY, Fields, OpSchema, require, require_dtype, require_type
from nuvec._core.graph.tape import Equation, Tape, trace
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.ode.adjoint import pull_back
from nuvec._frontend.ode.equations import largest, moved
from nuvec._frontend.ode.events import Conditions
from nuvec._frontend.ode.jumps import jumps_of
from nuvec._frontend.ode.problem import Inputs, Problem
from nuvec._frontend.ode.stepper import METHODS, Options, Pace
from nuvec._frontend.ode.system import Derivatives, Function, Leaves, System, pulled
from nuvec._frontend.transforms.derivatives import stop_gradient
from nuvec._frontend.transforms.solver_tapes import method_tape, nodes_of
from nuvec._runtime.evaluate import emit_effect

_COLLECTIVES = Refusal(
    "odeint", "there is no derivative if ranks communicate in the function; solve with fixed steps in nv.scan"
)
_MAX_SAVED_ORDER = 8  # of forward derivatives


class Outputs(NamedTuple):
    """The first two have derivatives, the second only if there are events."""

    y: Leaves
    end: Array  # the time of the event, if there was one
    arrival: Array
    event: Array
    steps: Array
    stiff_steps: Array
    pace: Pace
    sides: Leaves

    @staticmethod
    def of(flat: Leaves, leaves: int) -> Outputs:
        y, (end,), rest = split(flat, leaves, 1)
        (arrival, event, steps, stiff_steps), pace, sides = split(stop_gradient(rest), 4, len(Pace._fields))
        return Outputs(y, end, arrival, event, steps, stiff_steps, Pace(*pace), sides)


def _problem_of(params: tuple[Any, ...]) -> Problem:
    """An op's params are the solver's tape, the function's tape, the orders, the conditions' tape and the options."""
    return Problem(System(*params[1:3]), *params[3:5])


def _bind(prim: Primitive, problem: Problem, solver: Function, inputs: Leaves, *params: Any) -> Leaves:
    tape, nodes = method_tape((prim, params, problem), problem.functions, solver, inputs)
    function, orders = problem.system
    if problem.system.communicates:
        results = tape.replay(nodes_of(stop_gradient(list(map(wrap, nodes)))), emit_effect)
        return list(map(wrap, outputs(with_derivative(_COLLECTIVES, nodes, results))))
    params = tape, function.without_effects(), orders, *problem[1:], *params
    return list(map(wrap, results_in_order(apply_multi(prim, nodes, params, tape.output_types), emit_effect)))


def _solved(problem: Problem, inputs: Inputs) -> Leaves:
    def solver(flat: Leaves) -> Leaves:
        (x, _), system = problem.inputs(flat), problem.system
        clock, jumps = x.clock(), jumps_of(system, x) if system.orders else None
        # A derivative ends at a known time, but its own steps might carry it across a jump that lies on the event.
        stepper = problem.stepper(x, jumps, stops=not system.orders or bool(jumps), interpolates=False)
        last = stepper.run(stepper.start(x.y, x.sides, x.pace))
        end = (clock.start + clock.direction * last.elapsed).astype(x.end.dtype)
        end = ops.where((last.event >= 0) & (clock.direction * (x.end - end) > 0), end, x.end) if x.sides else x.end
        return [*last.y, end, clock.at(last.elapsed), last.event, last.steps, last.stiff_steps, *last.pace, *last.sides]

    return _bind(INTERVAL, problem, solver, inputs.flat())


def solve_interval(problem: Problem, inputs: Inputs) -> Outputs:
    return Outputs.of(_solved(problem, inputs), len(inputs.y))


def pull_back_interval(
    problem: Problem, inputs: Inputs, y: Leaves, arrival: Array, cotangents: Leaves, wanted: Flags
) -> Leaves:
    def solver(flat: Leaves) -> Leaves:
        x, rest = problem.inputs(flat)
        y, (arrival,), cotangents = split(rest, len(x.y), 1)
        return pull_back(problem, x, y, arrival, cotangents, wanted)

    return _bind(ADJOINT, problem, solver, [*inputs.flat(), *stop_gradient(y), arrival, *cotangents], tuple(wanted))


def _slopes(problem: Problem, x: Inputs, y: Leaves, time: Array, seen: Array) -> Leaves:
    """At the time that the function has `seen`, which moves with `time`."""
    t = stop_gradient(seen) + (time - stop_gradient(time)).astype(seen.dtype)
    return problem.system.slopes(t, y, x.parameters)


def _with_tangents(problem: Problem, x: Inputs, tangents: Derivatives) -> Leaves:
    """The last state and then its tangent, from the tangents of the first inputs."""
    system = problem.system
    (of_start, of_end), of_y, of_parameters, _ = split(tangents, 2, len(x.y), len(x.parameters))

    def along_solution(dots: Leaves, y: Leaves, time: Array, seen: Array, shift: Array | None) -> Leaves:
        return dots if shift is None else moved(dots, shift.astype(x.dtype), _slopes(problem, x, y, time, seen))

    dots = along_solution(_dense(of_y, x.y), x.y, x.start, x.arrival, None if of_start is None else -of_start)
    flags = present(of_parameters)
    parameter_dots = [dot for dot in of_parameters if dot is not None]
    units = [unit for unit in x.units for _ in range(system.block)]
    scales = [*map(ops.maximum, map(abs, x.y), units), *map(x.scale_of, pick(x.parameters, flags))]
    relative = [abs(dot).astype(s.dtype) / s for dot, s in zip(dots + parameter_dots, scales, strict=True)]
    size = stop_gradient(largest(relative))
    size = ops.where(size > 0, size, 1)
    y, parameters, units = x.y + dots, x.parameters + parameter_dots, x.units + [size * unit for unit in x.units]
    doubled = problem._replace(system=system.with_tangents(flags))
    solution = solve_interval(doubled, x._replace(y=y, parameters=parameters, units=units))
    y, dots = split(solution.y, len(x.y))
    return y + along_solution(dots, y, x.end, solution.arrival, of_end)


def _dense(derivatives: Derivatives, like: Leaves) -> Leaves:
    return [ops.zeros_like(x) if given is None else given for given, x in zip(derivatives, like, strict=True)]


def _arrays(partials: Partials) -> list[Array | None]:
    return [None if node is None else wrap(node) for node in partials]


def _padded(leaves: Derivatives, like: Sequence[Node]) -> Partials:
    return [*(None if x is None else x._read() for x in leaves), *[None] * (len(like) - len(leaves))]


def _unpacked(op: Applied) -> tuple[Problem, Inputs, Leaves]:
    problem = _problem_of(op.params)
    return problem, *problem.inputs(list(map(wrap, op.inputs)))


def _stops(problem: Problem) -> bool:
    return problem.conditions is not None and not problem.system.orders


def _at_stop(problem: Problem, x: Inputs, out: Outputs, dots: Leaves, of_end: Array, others: Derivatives) -> Leaves:
    """The tangents of the last state and time, from that of the state at a fixed time and of the conditions' inputs."""
    assert problem.conditions is not None
    slopes, conditions = (
        _slopes(problem, x, out.y, out.end, out.arrival),
        Conditions(problem.conditions, x.of_conditions),
    )
    delay = conditions.delay(out.event, out.end, out.y, slopes, [*dots, *others])
    delay = ops.where(out.event < 0, of_end, delay.astype(of_end.dtype))
    return [*moved(dots, delay.astype(x.dtype), slopes), delay]


def _jvp(op: Applied, tangents: Partials) -> Partials:
    (problem, x, _), given = _unpacked(op), _arrays(tangents)
    if not _stops(problem):
        return _padded(_with_tangents(problem, x, given)[len(x.y) :], op.outs)
    out = Outputs.of(list(map(wrap, op.outs)), len(x.y))
    (of_start, of_end), own, of_conditions, _ = split(given, 2, len(x.y) + len(x.parameters), len(x.of_conditions))
    dots = _with_tangents(problem, x._replace(end=out.end), [of_start, None, *own])[len(x.y) :]
    return _padded(_at_stop(problem, x, out, dots, _dense([of_end], [x.end])[0], of_conditions), op.outs)


def _vjp(op: Applied, cotangents: Partials, wanted: Flags) -> Partials:
    problem, x, _ = _unpacked(op)
    out, given = Outputs.of(list(map(wrap, op.outs)), len(x.y)), _arrays(cotangents[: len(x.y) + 1])
    _, wanted, of_conditions, _ = split(wanted, 2 + len(x.y), len(x.parameters), len(x.of_conditions))
    flags = [True] * (2 + len(x.y)) + wanted
    if not _stops(problem):
        found = pull_back_interval(problem, x, out.y, out.arrival, _dense(given[:-1], out.y), wanted)
        return _padded(spread(found, flags), op.inputs)

    def linear(dots: Leaves) -> Leaves:
        of_y, (of_end,), others = split(dots, len(x.y), 1)
        return _at_stop(problem, x, out, of_y, of_end, spread(others, of_conditions))

    origin = list(map(ops.zeros_like, [*x.y, x.end, *pick(x.of_conditions, of_conditions)]))
    of_y, (of_end,), others = split(pulled(linear, origin, [True] * len(origin), given), len(x.y), 1)
    of_start, _, *found = pull_back_interval(problem, x._replace(end=out.end), out.y, out.arrival, of_y, wanted)
    return _padded(spread([of_start, of_end, *found, *others], flags + of_conditions), op.inputs)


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
    y, (arrival,), cotangents, _ = split(rest, len(x.y), 1, len(x.y))
    direction, _, of_cotangents, _ = split(_arrays(tangents), len(x.flat()), len(y) + 1, len(y))
    if not any(present(direction)):
        return nodes_of(pull_back_interval(problem, x, y, arrival, _dense(of_cotangents, y), wanted))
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
    system, conditions, (method, max_steps, throw, _) = _problem_of(op.params)
    fields = {"leaves": system.block, "orders": list(map(list, system.orders))}
    fields |= {"method": method, "max_steps": max_steps, "throw": throw}
    for name, count, tape in (("function", "parameters", system.tape), ("conditions", "of_conditions", conditions)):
        fields |= {count: len(tape.input_types) - 1 - system.block if tape else 0, name: tape}
    return fields | ({"wanted": list(op.params[-1])} if op.prim is ADJOINT else {})


def _read_flags(flags: Any, parameters: Nodes) -> tuple[bool, ...]:
    fits = type(flags) is list and len(flags) == len(parameters) and all(type(flag) is bool for flag in flags)
    require(fits and all(is_inexact(x.dtype) for x in pick(parameters, flags)), "its flags do not fit its parameters")
    return tuple(flags)


def _require_first(inputs: Nodes, types: Sequence[Type]) -> None:
    require(len(inputs) >= len(types), "it has too few inputs")
    for x, array_type in zip(inputs, types, strict=False):
        require_type(x, array_type)


def _read_problem(fields: Fields, inputs: Nodes) -> tuple[Problem, Inputs, Leaves]:
    block, count = fields.integer("leaves", 1, len(inputs)), fields.integer("parameters", 0, len(inputs))
    orders = fields.take("orders", list)
    require(len(orders) <= _MAX_SAVED_ORDER, f"its order is past the limit of {_MAX_SAVED_ORDER}")
    (start, _), y, parameters, _ = split(inputs, 2, block << len(orders), count)
    require(len(y) == block << len(orders) and len(parameters) == count, "it has too few inputs")
    require_dtype(start.dtype, "F")
    require_dtype(y[0].dtype, "Fc")
    time, state = start.type._replace(shape=(), dtype=real_dtype(y[0].dtype)), [x.type for x in y[:block]]

    def read_tape(name: str, parameters: Nodes) -> Tape:
        tape, captured, _ = trace("odeint", [time, *state, *(x.type for x in parameters)], fields.body(name))
        require(not captured, f"'{name}' reads more than its inputs")
        return tape

    system = System(read_tape("function", parameters))
    require(list(system.tape.output_types) == state, "its function does not give slopes like the state")
    for flags in orders:
        system = system.with_tangents(_read_flags(flags, parameters))
        parameters += pick(parameters, flags)
    others = inputs[2 + len(y) + len(parameters) :][: fields.integer("of_conditions", 0, len(inputs))]
    conditions, of_events = None if fields.is_null("conditions") else read_tape("conditions", others), []
    if conditions is not None:
        gaps = time.with_shape((sum(result.size for result in conditions.output_types) // 2,))
        require(gaps.size and conditions.output_types == (gaps, gaps), "its conditions do not give two vectors")
        of_events = [*(x.type for x in others), gaps]

    options = fields.choice("method", METHODS), fields.integer("max_steps", 1), fields.flag("throw")
    problem = Problem(system, conditions, Options(*options, user_line()))
    times, span, counter = [start.type.with_shape(())] * 2, time.with_dtype(float64), time.with_dtype(int64)
    settings = [*[time] * (1 << len(orders)), time, span, counter, time, time, span, span, span, counter]
    states = [array_type.with_dtype(y[0].dtype) for array_type in state] * (1 << len(orders))
    _require_first(inputs, [*times, *states, *(x.type for x in parameters), *of_events, *settings])
    return problem, *problem.inputs(list(map(wrap, inputs)))


def _read_interval(fields: Fields, *inputs: Node) -> list[Node]:
    return nodes_of(_solved(*_read_problem(fields, inputs)[:2]))


def _read_adjoint(fields: Fields, *inputs: Node) -> list[Node]:
    problem, x, rest = _read_problem(fields, inputs)
    _require_first(nodes_of(rest), [like._type for like in (*x.y, x.arrival, *x.y)])
    y, (arrival,), cotangents, _ = split(rest, len(x.y), 1, len(x.y))
    wanted = _read_flags(fields.take("wanted", list), nodes_of(x.parameters))
    return nodes_of(pull_back_interval(problem, x, y, arrival, cotangents, wanted))


def _primitive(name: str, read: Callable[..., Nodes], **rules: Any) -> Primitive:
    rules["schema"] = OpSchema(name, range(3, MANY), read, _fields)
    prim: Primitive = Primitive(name, multi=True, inlined=True, batch=lambda op: map_examples(prim, op), **rules)
    return prim


# Inputs: those of `Inputs`. Results: those of `Outputs`.
INTERVAL = _primitive("odeint", _read_interval, jvp=_jvp, vjp=_vjp, costly=True)
# Further inputs: the last state, its arrival, and its cotangent. One more param: the wanted parameters.
ADJOINT = _primitive("odeint_adjoint", _read_adjoint, jvp=_adjoint_jvp, vjp=_adjoint_vjp)
