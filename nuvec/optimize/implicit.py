"""The one op behind every solver. It runs a method's loops, but its derivatives come from the equations.

Each solution has `F(x, parameters) == b`, where F is the user's function, or the gradient of what is minimised. So a
derivative of `x` solves a linear system with F's Jacobian, which is this op again, and so on to any order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from nuvec import linalg
from nuvec._core.base.dtypes import real_dtype
from nuvec._core.base.errors import user_line
from nuvec._core.control.lists import pick, present, spread
from nuvec._core.control.loop import map_examples
from nuvec._core.control.once import Refusal, results_in_order, with_derivative
from nuvec._core.graph.node import Node, apply_multi, outputs
from nuvec._core.graph.primitive import Applied, Flags, Nodes, Partials, Primitive
from nuvec._core.graph.schema import MANY, Fields, OpSchema, require, require_dtype, require_type
from nuvec._core.graph.tape import Equation, Tape, keep_effect, trace
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.settings import default_dtype
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.transforms.derivatives import grad, jvp, linearize, stop_gradient, vjp
from nuvec._frontend.transforms.solver_tapes import method_tape, nodes_of
from nuvec._runtime.evaluate import emit_effect
from nuvec.optimize.iteration import (
    FEW,
    NOT_FINITE,
    SOLVED,
    STALLED,
    Function,
    Options,
    Outcome,
    epsilon,
    identity,
    images,
    is_finite,
    value_and_columns,
)
from nuvec.optimize.linear import CYCLES, by_lu, default_options
from nuvec.optimize.problem import METHODS, Problem

Arrays: TypeAlias = Sequence[Array]

_HESSIANS = ("minimize", "least_squares")  # their systems are symmetric. CG also solves some that are not


def output_of(function: Tape, parameters: Arrays, number: int = 0) -> Function:
    """A problem's tape goes from `x` and the parameters to the function's value, and maybe the preconditioner's."""
    if number >= len(function.outputs):
        return lambda x: x
    return lambda x: wrap(function.replay(nodes_of([x, *parameters]), keep_effect)[number])


def solve(problem: Problem, function: Tape, x0: Array, b: Array, parameters: Arrays) -> Outcome:
    def run(inputs: Arrays) -> Arrays:
        x0, b, *parameters = inputs
        with default_dtype(real_dtype(x0.dtype)):
            x, steps, status = problem.run(output_of(function, parameters), output_of(function, parameters, 1), x0, b)
        status = problem.checked(steps, status)
        return [ops.where(status == SOLVED, x, math.nan), steps, status]

    tape, inputs = method_tape(problem, [function], run, [x0, b, *parameters])
    if any(equation.prim.once for equation in function.equations):
        results = tape.replay(nodes_of(stop_gradient(list(map(wrap, inputs)))), emit_effect)
        refusal = Refusal(problem.name, "the solution has no derivative if ranks communicate in the function")
        return Outcome(*map(wrap, outputs(with_derivative(refusal, inputs, results))))
    node = apply_multi(IMPLICIT, inputs, (tape, function.without_effects(), problem), tape.output_types)
    return Outcome(*map(wrap, results_in_order(node, emit_effect)))


class _Solution:
    """One use of the op, as its derivative rules see it."""

    def __init__(self, op: Applied) -> None:
        _, self._function, self._problem = op.params
        self.x, self.parameters = wrap(op.out), list(map(wrap, op.inputs[2:][: len(self._function.input_types) - 1]))
        self.is_dense_fit = self._problem.method == "least_squares" and len(self.x) <= FEW

    def equations(self, x: Array, parameters: Arrays) -> Array:
        f, method = output_of(self._function, parameters), self._problem.method
        if method == "least_squares":
            residuals, pull = vjp(f, x)
            return pull(residuals)[0]  # type: ignore[no-any-return]
        return grad(f)(x) if method == "minimize" else f(x) - x if method == "fixed_point" else f(x)

    def by_parameters(self, flags: Flags) -> Callable[..., Array]:
        """The equations as a function of the flagged parameters, by default at the solution."""

        def equations(moved: Arrays, x: Array = self.x) -> Array:
            pairs = zip(spread(moved, flags), self.parameters, strict=True)
            return self.equations(x, [fixed if given is None else given for given, fixed in pairs])

        return equations

    def inverse_times(self, b: Array, *, is_adjoint: bool) -> Array:
        problem, x = self._problem, self.x
        is_symmetric, is_krylov = problem.name in _HESSIANS, problem.name in CYCLES

        def linearized(f: Function) -> Function:
            if is_adjoint and not is_symmetric:
                return partial(lambda pull, v: pull(v)[0], vjp(f, x)[1])
            return linearize(f, x)[1]  # type: ignore[no-any-return]

        apply = linearized(lambda x: self.equations(x, self.parameters))
        options = problem.options._replace(atol=None) if is_krylov else default_options(b)
        method = problem.name if is_krylov else "cg" if is_symmetric else "gmres"
        problem = Problem(problem.name, method, options, problem.throw, True, problem.where)
        if len(b) <= FEW and not is_krylov:
            y = self._densely(apply, b)
            status = ops.where(is_finite(y), SOLVED, ops.where(is_finite(b), STALLED, NOT_FINITE))
            return y * (problem.checked(status, status) > 0)
        maps = apply, linearized(output_of(self._function, self.parameters, 1))
        tape, captured, _ = trace(problem.name, [b._type], lambda v: nodes_of([f(wrap(v[0])) for f in maps]))
        return solve(problem, tape, ops.zeros_like(b), b, list(map(wrap, captured))).x

    def _densely(self, apply: Function, b: Array) -> Array:
        if not self.is_dense_fit:
            return by_lu(images(apply, identity(b)), b)
        # A fit's Hessian has the square of its Jacobian's condition, but not in a basis that makes that orthonormal.
        residuals = output_of(self._function, stop_gradient(self.parameters))
        columns = value_and_columns(residuals, stop_gradient(self.x))[1]
        floor = identity(b) * (epsilon(b) * linalg.norm(columns, axis=1))
        triangle = linalg.qr(ops.concat([columns, floor], 1).T, "r", throw=False)
        basis = linalg.solve_triangular(triangle.T, identity(b), throw=False)
        basis = ops.where(is_finite(basis), basis, identity(b))
        return by_lu(images(apply, basis) @ basis.T, basis @ b) @ basis

    def if_solved(self, rule: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """A branch, since a failed example's NaNs would get into sums over the batch, even times zero."""
        return rule() if self._problem.throw else cond(ops.isnan(self.x[0]), otherwise, rule)


def _jvp(op: Applied, tangents: Partials) -> Partials:
    solution = _Solution(op)
    of_b, *dots = (None if node is None else wrap(node) for node in tangents[1 : 2 + len(solution.parameters)])
    flags = present(dots)

    def tangent() -> Array:
        change, moved = ops.zeros_like(solution.x) if of_b is None else of_b, pick(solution.parameters, flags)
        equations = solution.by_parameters(flags)
        if any(flags):
            change = change - jvp(equations, [moved], [pick(dots, flags)])[1]
        found = solution.inverse_times(change, is_adjoint=False)
        if solution.is_dense_fit:
            # `change` has the rounding of the normal equations. Here the residuals' tangents cancel before it.
            left = jvp(equations, [moved, solution.x], [pick(dots, flags), found])[1]
            found = found - solution.inverse_times(left, is_adjoint=False)
        return found

    if of_b is None and not any(flags):
        return [None] * 3
    return [solution.if_solved(tangent, lambda: solution.x)._read(), None, None]


def _vjp(op: Applied, cotangents: Partials, wanted: Flags) -> Partials:
    solution = _Solution(op)
    flags = wanted[2 : 2 + len(solution.parameters)]
    if cotangents[0] is None or not (wanted[1] or any(flags)):
        return [None] * len(wanted)
    cotangent, moved = wrap(cotangents[0]), pick(solution.parameters, flags)

    def gradients() -> list[Array]:
        multiplier = solution.inverse_times(cotangent, is_adjoint=True)
        return [multiplier, *(vjp(solution.by_parameters(flags), moved)[1](-multiplier)[0] if moved else ())]

    def nan_if_used() -> list[Array]:
        fill = ops.where(ops.any(cotangent != 0), ops.real(solution.x[0]), 0)
        return [ops.broadcast_to(fill.astype(like.dtype), like.shape) for like in (cotangent, *moved)]

    found = nodes_of(solution.if_solved(gradients, nan_if_used))
    return spread(found, [False, True, *flags, *[False] * (len(wanted) - len(flags) - 2)])


def _fields(op: Equation) -> dict[str, Any]:
    """A graph file holds the user's function, and the reader builds the method around it."""
    _, function, (name, method, options, throw, is_derivative, _) = op.params
    flags = {"throw": throw, "derivative": is_derivative, "parameters": len(function.input_types) - 1}
    return {"name": name, "method": method, **options._asdict(), **flags, "function": function}


def _read(fields: Fields, x0: Node, b: Node, *others: Node) -> Nodes:
    name, method = (fields.choice(key, METHODS) for key in ("name", "method"))
    rtol, atol = fields.take("rtol", float), None if fields.is_null("atol") else fields.take("atol", float)
    options = Options(rtol, atol, fields.integer("max_steps", 1), fields.integer("memory", 1))
    problem = Problem(name, method, options, fields.flag("throw"), fields.flag("derivative"), user_line())
    require_dtype(x0.dtype, "Fc" if method in CYCLES else "F")
    require(x0.ndim == 1 and x0.type.size, "it needs a vector of unknowns")
    require_type(b, x0.type)
    parameters = others[: fields.integer("parameters", 0, len(others))]
    tape, captured, _ = trace(name, [x.type for x in (x0, *parameters)], fields.body("function"))
    shapes = {"minimize": (), "least_squares": tuple(max(1, x.size) for x in tape.output_types[:1])}
    wanted = x0.type.with_shape(shapes.get(method, x0.shape))
    require(not captured and set(tape.output_types) == {wanted}, "its function does not fit its unknowns")
    return nodes_of(solve(problem, tape, wrap(x0), wrap(b), list(map(wrap, parameters))))


# Inputs: x0, b and the parameters. Results: those of `Outcome`. Params: the method's tape, the function's, a `Problem`.
# It expands rather than being inlined, so that it is one program when uncompiled too.
IMPLICIT: Primitive = Primitive(
    "solver",
    multi=True,
    expand=lambda inputs, tape, *_: tape.replay(inputs, keep_effect),
    widens=False,
    jvp=_jvp,
    vjp=_vjp,
    batch=lambda op: map_examples(IMPLICIT, op),
    costly=True,
    schema=OpSchema("solver", range(2, MANY), _read, _fields),
)
