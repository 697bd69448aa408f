"""Elimination, substitution and reflections as loops over the columns of a batch of matrices, in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nuvec._core.base.dtypes import int32
from nuvec._core.base.errors import Failure
from nuvec._core.base.sizes import smallest
from nuvec._core.graph.primitive import Nodes
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import gather
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._onnx.definitions import repeat
from nuvec.linalg import determinants, solutions
from nuvec.linalg.lapack import LinAlgError
from nuvec.linalg.matrices import adjoint, doubled


def _steps(count: int, step: Callable[..., Sequence[Array]], *carry: Array) -> list[Array]:
    nodes = repeat(count, lambda *xs: [x._read() for x in step(*map(wrap, xs))], *(x._read() for x in carry))
    return list(map(wrap, nodes))


def _line(a: Array, k: Array, axis: int) -> Array:
    """Row or column `k`, as a matrix."""
    return ops.expand_dims(wrap(gather(a._read(), [k._read()], [a.ndim + axis])), axis)


def _places(a: Array) -> tuple[Array, Array]:
    return ops.arange(a.shape[-2], device=a.device)[:, None], ops.arange(a.shape[-1], device=a.device)


def _unless(is_failed: Array, x: Array, name: str, problem: str) -> Array:
    """An op without a name gives NaN in place of an error."""
    if name:
        flag = is_failed._read()
        is_failed = wrap(ew.check(flag, ew.invert(flag), flag, Failure(LinAlgError, name, f"a matrix {problem}")))
    return ops.where(is_failed[..., None, None], math.nan, x)


def _lu(name: str, a: Array) -> Sequence[Array]:
    (rows, columns), count = _places(a), smallest(*a.shape[-2:])

    def step(k: Array, x: Array, pivots: Array) -> Sequence[Array]:
        column = _line(x, k, -1)
        best = ops.argmax(ops.where(rows < k, -1, abs(column.real) + abs(column.imag)), -2, keepdims=True)
        row = ops.take_along_axis(x, best, -2)
        x, pivot = ops.where(rows == k, row, ops.where(rows == best, _line(x, k, -2), x)), _line(row, k, -1)
        factors = _line(x, k, -1) / ops.where(pivot == 0, 1, pivot)
        x = ops.where((rows > k) & (columns >= k), ops.where(columns == k, factors, x - factors * row), x)
        return x, ops.where(ops.arange(count, device=a.device) == k, best[..., 0].astype(int32), pivots)

    return _steps(count, step, a, ops.zeros((*a.shape[:-2], count), int32, device=a.device))


def _solve_triangular(name: str, a: Array, b: Array, part: str) -> Sequence[Array]:
    rows, is_lower, count = _places(a)[0], part.endswith("lower"), a.shape[-1]

    def step(number: Array, x: Array) -> Sequence[Array]:
        k = number if is_lower else count - 1 - number
        column, known = _line(a, k, -1), _line(x, k, -2)
        known = known if "unit" in part else known / _line(column, k, -2)
        return [ops.where(rows == k, known, ops.where(rows > k if is_lower else rows < k, x - column * known, x))]

    (x,) = _steps(count, step, b)
    return [x if "unit" in part else _unless((ops.diagonal(a, 0, -2, -1) == 0).any(-1), x, name, "is singular")]


def _cholesky(name: str, a: Array) -> Sequence[Array]:
    rows, columns = _places(a)

    def step(k: Array, x: Array) -> Sequence[Array]:
        column = _line(x, k, -1)
        root = ops.sqrt(_line(column, k, -2).real)
        column = ops.where(rows == k, root, column / root)
        return [ops.where(columns == k, column, ops.where(columns > k, x - column * adjoint(column), x))]

    lower = ops.tril(_steps(a.shape[-1], step, a)[0])
    is_finite, is_positive = ops.isfinite(ops.tril(a)).all((-2, -1)), (ops.diagonal(lower, 0, -2, -1).real > 0).all(-1)
    lower = ops.where(is_finite[..., None, None], lower, math.nan)
    return [_unless(is_finite & ~is_positive, lower, name, "is not positive definite")]


def _qr(name: str, a: Array, mode: str) -> Sequence[Array]:
    """With LAPACK's signs."""
    rows, count = _places(a)[0], smallest(*a.shape[-2:])

    def step(k: Array, turned: Array, r: Array) -> Sequence[Array]:
        column = _line(r, k, -1)
        head, tail = _line(column, k, -2), ops.where(rows > k, column, 0)
        is_done, sizes = (tail == 0).all(-2, keepdims=True) & (head.imag == 0), ops.where(rows < k, 0, abs(column))
        scale = sizes.max(-2, keepdims=True)
        length = ops.sqrt(ops.square(sizes / scale).sum(-2, keepdims=True)) * scale
        beta = ops.where(head.real < 0, length, -length)
        v = ops.where(rows == k, 1, ops.where(is_done, 0, tail / (head - beta)))
        scaled = v * ops.where(is_done, 0, ops.conj((beta - head) / beta))
        return [x - scaled * (adjoint(v) @ x) for x in (turned, r)]

    identity = ops.broadcast_to((rows == rows.T).astype(a.dtype), (*a.shape[:-1], a.shape[-2]))
    turned, r = _steps(count, step, identity, a)
    q, r = adjoint(turned), ops.triu(r)
    return (q, r) if mode == "complete" else (q[..., :count], r[..., :count, :])


def row_orders(inputs: Nodes, rows: int) -> Nodes:
    pivots = wrap(inputs[0])
    places = ops.arange(rows, dtype=int32, device=pivots.device)

    def step(k: Array, order: Array) -> Sequence[Array]:
        other = ops.clip(_line(pivots, k, -1), 0, rows - 1)
        kept = ops.where(places == other, _line(order, k, -1), order)
        return [ops.where(places == k, ops.take_along_axis(order, other, -1), kept)]

    (order,) = _steps(pivots.shape[-1], step, ops.broadcast_to(places, (pivots.shape[0], rows)))
    return [ops.argsort(order).astype(int32)._read(), order._read()]


def _routine(method: Callable[..., Sequence[Array]], taken: int, inputs: Nodes, name: str, *options: Any) -> Nodes:
    arrays = [doubled(wrap(x)) if x.dtype.kind in "fc" else wrap(x) for x in inputs[:taken]]
    return [x._read() for x in method(name, *arrays, *options)]


# By name, since each routine has a primitive for small matrices and one for large ones.
ROUTINES = {
    name: partial(_routine, method, taken)
    for name, method, taken in (
        ("lu_factor", _lu, 1),
        ("solve_triangular", _solve_triangular, 2),
        ("cholesky", _cholesky, 1),
        ("qr", _qr, 1),
        ("lu_solve", solutions.by_triangles, 3),
        ("lu_slogdet", determinants.from_factors, 2),
        ("det", determinants.by_elimination, 1),
    )
}
