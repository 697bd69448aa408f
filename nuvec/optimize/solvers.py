"""The public solvers of nonlinear problems, and their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from nuvec._core.base.checks import call_as, require_callable
from nuvec._core.base.dtypes import float32
from nuvec._core.base.errors import TreeError, user_line
from nuvec._core.graph.tape import Tape
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.transforms.bodies import in_order_of, or_failed
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.transforms.derivatives import grad
from nuvec._frontend.transforms.shapes import eval_shape
from nuvec._frontend.transforms.solver_tapes import method_tape
from nuvec._frontend.trees.flat import Leaf, describe
from nuvec.optimize.implicit import output_of, solve
from nuvec.optimize.iteration import MANY, SOLVED, Function, Options, value_and_columns
from nuvec.optimize.levenberg_marquardt import has_dense_jacobian
from nuvec.optimize.problem import Problem
from nuvec.optimize.vectors import Packing, options_of

_DEFAULTS = {  # rtol in float32 and in float64, and max_steps
    "root": (2e-6, 1e-12, 500),
    "fixed_point": (2e-6, 1e-12, 10_000),
    "minimize": (1e-5, 1e-10, 20_000),
    "least_squares": (1e-5, 1e-8, 5000),
}


class OptimizeResult(NamedTuple):
    """What a solver found. Its floats have derivatives, and are NaN where `success` is false.

    `x` is like `x0`, `nit` counts the steps, and `fun` is `f` at `x`. `minimize` adds its gradient as `jac`.
    `least_squares` adds `cost`, half the sum of squares, and the Jacobian `jac` as one matrix, unless it is too large.

    >>> nv.optimize.root(lambda x: x - 2, 0.0).success
    array(True, dtype=bool)
    """

    x: Any
    success: Array
    nit: Array
    fun: Any
    jac: Any = None
    cost: Array | None = None


def _reports(name: str, f: Function, function: Tape) -> list[Function]:
    """The functions that give `fun`, and `jac` and `cost` if there are any."""
    if name != "least_squares":
        return [f, grad(f)] if name == "minimize" else [f]
    is_dense = has_dense_jacobian(function.output_types[0].size, function.input_types[0].size)
    return [f, lambda x: ops.sum(ops.square(f(x))) / 2, *[lambda x: value_and_columns(f, x)[1].T] * is_dense]


def _optimize(name: str, f: Callable[..., Any], x0: Any, args: Sequence[Any], throw: bool, **given: Any) -> Any:
    unknowns = values = Packing(name, x0, args)
    if not unknowns.size:
        raise TreeError(name, "x0 holds no number to solve for")

    def function(x: Any) -> list[Array]:
        nonlocal values
        result = call_as(name, "f(x, *args)", f, x, *args)
        if name == "fixed_point":
            return [unknowns.packed(result, "the function's result")]
        values = Packing(name, in_order_of(unknowns.flat.structure, result), unknowns.flat.leaves)
        if name == "minimize":
            if not isinstance(values.flat.structure, Leaf) or values.size != 1:
                found = f"{describe(values.flat.structure)} of {values.size} real numbers"
                raise TreeError(name, f"the function must return one real number, not {found}")
            return [values.packed()[0]]
        if not values.size or (name == "root" and values.size != unknowns.size):
            fix = "; nv.optimize.least_squares takes any number" if values.size else ""
            raise TreeError(name, f"the function gives {values.size} real numbers for {unknowns.size} unknowns{fix}")
        return [values.packed()]

    tape, parameters = unknowns.traced(function)
    *rtols, max_steps = _DEFAULTS[name]
    history = 32 if unknowns.size <= MANY else 10
    options = options_of(name, Options(rtols[unknowns.dtype is not float32], None, int(max_steps), history), **given)
    start, problem = unknowns.packed(), Problem(name, name, options, bool(throw), False, user_line())
    x, steps, status = solve(problem, tape, start, ops.zeros_like(start), parameters)

    def report(inputs: list[Array]) -> list[Array]:
        x, *parameters = inputs

        def unless_failed(function: Function) -> Array:
            """The function is not run on a failed example's NaNs."""
            nans = partial(ops.broadcast_to, x[0], eval_shape(function, x).shape)
            return cond(ops.isnan(x[0]), nans, partial(function, x))  # type: ignore[no-any-return]

        functions = _reports(name, output_of(tape.without_effects(), parameters), tape)
        return [function(x) if throw else unless_failed(function) for function in functions]

    reporter, inputs = method_tape((name, bool(throw)), [tape], report, [x, *parameters])
    fun, *others = map(wrap, reporter.replay(inputs))
    result = OptimizeResult(unknowns.unpacked(x), status == SOLVED, steps, values.unpacked(fun.reshape(-1)))
    if name == "minimize":
        return result._replace(jac=unknowns.unpacked(others[0]))
    return result._replace(**dict(zip(("cost", "jac"), others, strict=False)))


def _solved(
    name: str, f: Callable[..., Any], x0: Any, args: Sequence[Any], throw: bool, **given: Any
) -> OptimizeResult:
    require_callable(f, name)
    like = partial(OptimizeResult, x0, *[ops.zeros(())] * 5)
    return or_failed(lambda: _optimize(name, f, x0, args, throw, **given), like)  # type: ignore[no-any-return]


def root(
    f: Callable[..., Any],
    x0: Any,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> OptimizeResult:
    """The `x` at which `f(x, *args)` is zero, by Newton's method with a line search, from the tree `x0`.

    It ends once no unknown would change by more than `atol + rtol * abs(x)`, or rounding allows no better. If it finds
    no solution it raises, or with `throw=False` gives NaN. `x` has implicit derivatives by `args` and by what `f`
    captures. All of that holds for the other solvers too.

    >>> nv.grad(lambda a: nv.optimize.root(lambda x: x * x - a, 1.0).x)(4.0)
    array(0.25, dtype=float32)
    """
    return _solved("root", f, x0, args, throw, rtol=rtol, atol=atol, max_steps=max_steps)


def fixed_point(
    f: Callable[..., Any],
    x0: Any,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> OptimizeResult:
    """The `x` that equals `f(x, *args)`. It iterates `f` from `x0`, and if that does not settle goes on as `root` does.

    >>> nv.optimize.fixed_point(lambda x: x / 2 + 1, 0.0).x
    array(2., dtype=float32)
    """
    return _solved("fixed_point", f, x0, args, throw, rtol=rtol, atol=atol, max_steps=max_steps)


def minimize(
    f: Callable[..., Any],
    x0: Any,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int | None = None,
    history: int | None = None,
    throw: bool = True,
) -> OptimizeResult:
    """A local minimum of the smooth function `f(x, *args)`, by L-BFGS on its last `history` steps. See `root`.

    >>> nv.optimize.minimize(lambda p: (p["a"] - 3) ** 2, {"a": 0.0}).x
    {'a': array(3., dtype=float32)}
    """
    return _solved("minimize", f, x0, args, throw, rtol=rtol, atol=atol, max_steps=max_steps, history=history)


def least_squares(
    f: Callable[..., Any],
    x0: Any,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> OptimizeResult:
    """The `x` that minimises the sum of squares of the residuals `f(x, *args)`, by Levenberg-Marquardt. See `root`.

    It builds no Jacobian for over 1,024 unknowns, or for over 64 if that would pass 2**26 elements. Its steps then come
    from conjugate gradients, and `jac` is None.

    >>> t, y = nv.array([0.0, 1.0, 2.0]), nv.array([1.0, 3.0, 5.0])
    >>> nv.optimize.least_squares(lambda p: p[0] + p[1] * t - y, nv.ones(2)).x.round(4)
    array([1., 2.], dtype=float32)
    """
    return _solved("least_squares", f, x0, args, throw, rtol=rtol, atol=atol, max_steps=max_steps)
