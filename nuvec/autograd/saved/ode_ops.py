"""The fields of `odeint`'s two ops. A file holds the user's function, and the reader builds the solver around it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nuvec._core.base.dtypes import int64, is_inexact, real_dtype
from nuvec._core.base.errors import user_line
from nuvec._core.control.lists import pick, split
from nuvec._core.graph.node import Node
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Equation, trace
from nuvec._frontend.arrays.array import wrap
from nuvec._frontend.ode.interval import ADJOINT, problem_of, pull_back_interval, solve_interval
from nuvec._frontend.ode.problem import Inputs, Problem
from nuvec._frontend.ode.stepper import TABLE
from nuvec._frontend.ode.system import Leaves, System, nodes_of
from nuvec.autograd.saved.fields import Fields, require
from nuvec.autograd.saved.vocabulary import guarded, require_kind, require_type

_MAX_ORDER = 8


def ode_fields(op: Equation) -> dict[str, Any]:
    """All but the function."""
    system, max_steps, _ = problem_of(op.params)
    counts = {"leaves": system.block, "parameters": len(system.tape.input_types) - 1 - system.block}
    wanted = {"wanted": list(op.params[-1])} if op.prim is ADJOINT else {}
    return {**counts, "orders": list(map(list, system.orders)), "max_steps": max_steps, **wanted}


def _flags(flags: Any, parameters: Nodes) -> tuple[bool, ...]:
    fits = type(flags) is list and len(flags) == len(parameters) and all(type(flag) is bool for flag in flags)
    require(fits and all(is_inexact(x.dtype) for x in pick(parameters, flags)), "its flags do not fit its parameters")
    return tuple(flags)


def _require_like(found: Leaves, wanted: Nodes) -> None:
    require(len(found) == len(wanted), "it has too few inputs")
    for x, like in zip(found, wanted, strict=True):
        require_type(x._read(), like.type)


def _problem(fields: Fields, function: Callable[[Nodes], Nodes], inputs: Nodes) -> tuple[Problem, Inputs, Leaves]:
    block, count = fields.integer("leaves", 1, len(inputs)), fields.integer("parameters", 0, len(inputs))
    orders = fields.take("orders", list)
    require(len(orders) <= _MAX_ORDER, f"its order is past the limit of {_MAX_ORDER}")
    (start, _), y, parameters, _ = split(inputs, 2, block << len(orders), count)
    require(len(y) == block << len(orders) and len(parameters) == count, "it has too few inputs")
    require_kind(start.dtype, "F")
    require_kind(y[0].dtype, "Fc")
    time, state = start.type._replace(shape=(), dtype=real_dtype(y[0].dtype)), [x.type for x in y[:block]]
    tape, captured, _ = trace("odeint", [time, *state, *(x.type for x in parameters)], function)
    require(not captured and list(tape.output_types) == state, "its function does not give slopes like the state")
    system = System(tape)
    for flags in orders:
        system = system.with_tangents(_flags(flags, parameters))
        parameters += pick(parameters, flags)

    problem = Problem(system, fields.integer("max_steps", 1), user_line())
    times = [start.type.with_shape(())] * 2
    scalars = [time] * (3 + (1 << len(orders)))
    control = [time.with_shape(TABLE.shape), *[time] * 4, time.with_dtype(int64)]
    states = [kind.with_dtype(y[0].dtype) for kind in state] * (1 << len(orders))
    types = [*times, *states, *(x.type for x in parameters), *scalars, *control]
    require(len(inputs) >= len(types), "it has too few inputs")
    for x, kind in zip(inputs, types, strict=False):
        require_type(x, kind)
    return problem, *problem.inputs(list(map(wrap, inputs)))


def built_interval(fields: Fields, function: Callable[[Nodes], Nodes], inputs: Nodes) -> list[Node]:
    y, *others = solve_interval(*_problem(fields, function, inputs)[:2])
    return nodes_of([*y, *others])


def built_adjoint(fields: Fields, function: Callable[[Nodes], Nodes], inputs: Nodes) -> list[Node]:
    problem, x, rest = _problem(fields, function, inputs)
    _require_like(rest[: 2 * len(x.y) + 1], nodes_of([*x.y, x.control.number, *x.y]))
    y, (steps,), cotangents, _ = split(rest, len(x.y), 1, len(x.y))
    wanted = _flags(fields.take("wanted", list), nodes_of(x.parameters))
    steps = wrap(guarded(steps._read(), problem.max_steps + 1))
    return nodes_of(pull_back_interval(problem, x, y, steps, cotangents, wanted))
