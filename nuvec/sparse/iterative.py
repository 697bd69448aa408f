"""The public solvers of linear systems. Their methods and derivatives are those of `nuvec.optimize`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nuvec._core.base.errors import InvalidValueError, user_line
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.bodies import or_failed
from nuvec.optimize.implicit import solve
from nuvec.optimize.linear import default_options
from nuvec.optimize.problem import Problem
from nuvec.optimize.vectors import Packing, options_of


def _as_function(name: str, matrix: Any, what: str, b: Any) -> Callable[[Any], Any]:
    if callable(matrix):
        return matrix  # type: ignore[no-any-return]
    matrix = matrix if hasattr(matrix, "shape") else ops.array(matrix)
    if len(shape := ops.shape(b)) not in (1, 2) or matrix.shape != shape[:1] * 2:
        problem = f"{what} has shape {matrix.shape} and b has {shape}, but it must be square, with b's rows"
        raise InvalidValueError(name, problem)
    return lambda x: matrix @ x


def _solve(name: str, a: Any, b: Any, x0: Any, preconditioner: Any, throw: bool, **given: Any) -> Any:
    b = b if callable(a) else ops.asarray(b)
    maps = {"a": _as_function(name, a, "a", b)}
    if preconditioner is not None:
        maps["M"] = _as_function(name, preconditioner, "M", b)
    unknowns = Packing(name, b, (), keeps_complex=True)
    if not unknowns.size:
        return b

    def function(x: Any) -> list[Array]:
        return [unknowns.packed(f(x), f"the product with {key}") for key, f in maps.items()]

    tape, parameters = unknowns.traced(function)
    side = unknowns.packed()
    start = ops.zeros_like(side) if x0 is None else unknowns.packed(x0, "x0").astype(side.dtype)
    problem = Problem(name, name, options_of(name, default_options(side), **given), bool(throw), False, user_line())
    return unknowns.unpacked(solve(problem, tape, start, side, parameters).x)


def cg(
    a: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float | None = None,
    atol: float = 0.0,
    max_steps: int | None = None,
    M: Any = None,
    throw: bool = True,
) -> Any:
    """The `x` with `a @ x == b` for a Hermitian, positive definite `a`, by conjugate gradients.

    `a` is a sparse or dense matrix, or a linear function of trees like `b`. So is `M`, which is close to its inverse.
    The residual's length ends below `max(rtol * norm(b), atol)`, or as low as rounding allows. Otherwise it raises,
    or with `throw=False` gives NaN. `rtol` defaults to 1e-10, or 1e-5 in float32. `x` has implicit derivatives.

    >>> nv.sparse.cg(lambda x: 2 * x, nv.array([0.0, 4.0]))
    array([0., 2.], dtype=float32)
    """
    return or_failed(lambda: _solve("cg", a, b, x0, M, throw, rtol=rtol, atol=atol, max_steps=max_steps), lambda: b)


def gmres(
    a: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float | None = None,
    atol: float = 0.0,
    max_steps: int | None = None,
    restart: int | None = None,
    M: Any = None,
    throw: bool = True,
) -> Any:
    """`cg` for any square matrix, by GMRES. It keeps `restart` vectors, by default 40, and then starts anew.

    >>> nv.sparse.gmres(nv.array([[0.0, 1.0], [2.0, 0.0]]), nv.array([3.0, 0.0]))
    array([0., 3.], dtype=float32)
    """
    given = {"rtol": rtol, "atol": atol, "max_steps": max_steps, "restart": restart}
    return or_failed(lambda: _solve("gmres", a, b, x0, M, throw, **given), lambda: b)
