"""The routines that solve square systems: substitution, LU, and the solve with its factors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from nuvec._core.base.dtypes import int32
from nuvec._core.base.errors import Failure, InvalidIndexError
from nuvec._core.graph.node import Node, apply_multi, outputs
from nuvec._core.graph.primitive import Batched, MultiBatch, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_type
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.views import stop_gradient
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.operands import common_shape
from nuvec._kernels import elimination
from nuvec.linalg import large
from nuvec.linalg.matrices import adjoint, identity_like
from nuvec.linalg.records import (
    Cores,
    Routine,
    Saved,
    Use,
    is_large_real,
    like_last,
    read_as,
    require_right_side,
    routine,
)

SINGULAR = "is singular; linalg.lstsq and linalg.pinv take such matrices"
_TRANSPOSED = {"lower": "upper", "upper": "lower", "unit_lower": "unit_upper", "unit_upper": "unit_lower"}


def solution(a: Array, b: Array, name: str, part: str = "all") -> Array:
    """`inv(a) @ b`, reading "all" of `a` or a triangle: see `_TRANSPOSED`. Batch axes broadcast."""
    if part == "all":
        packed, pivots = factorised(a, name)
        return lu_solution(packed, pivots, b, name, False, a)
    return for_each_side(lambda b, a: SOLVE_TRIANGULAR(name, [a, b], part)[0], b, a)


def right_solution(upper: Array, b: Array, name: str) -> Array:
    """`b @ inv(upper)`, reading its upper triangle."""
    return solution(upper.mT, b.mT, name, "lower").mT


def inverse(a: Array, name: str) -> Array:
    return LU_INVERSE(name, [*factorised(a, name), a], False)[0]


def factorised(a: Array, name: str) -> list[Array]:
    """LU, for an op that has its own derivative by `a`."""
    return LU(name, [wrap(stop_gradient(a._read()))])


def lu_solution(packed: Array, pivots: Array, b: Array, name: str, transposed: bool, *a: Array) -> Array:
    """Derivatives go to the matrix `a` if it is given, and else to its factors."""

    def solve(b: Array, packed: Array, pivots: Array, *a: Array) -> Array:
        return LU_SOLVE(name, [packed, pivots, b, *a], transposed)[0]

    return for_each_side(solve, b, packed, pivots, *a)


def for_each_side(solve: Callable[..., Array], b: Array, *parts: Array) -> Array:
    """`solve(b, *parts)` with the batch axes broadcast. The first of the matrix's parts has two more."""
    rank = parts[0].ndim - 2
    if parts[0].shape[:rank] == b.shape[:-2]:
        return solve(b, *parts)
    batch = common_shape(parts[0].shape[:rank], b.shape[:-2])
    b = ops.broadcast_to(b, batch + b.shape[-2:])
    if prod(parts[0].shape[:rank]) == 1 and prod(batch) > 1:
        return _as_columns(lambda b: solve(b, *(x.reshape(x.shape[rank:]) for x in parts)), b, len(batch))
    return solve(b, *(ops.broadcast_to(x, batch + x.shape[rank:]) for x in parts))


def _as_columns(solve: Callable[[Array], Array], b: Array, count: int) -> Array:
    """The first `count` axes of `b` join its columns, so that one pass over the matrix serves them all."""
    moved = ops.moveaxis(b, range(count), range(-count, 0))
    columns = moved.reshape(*b.shape[count:-1], prod(moved.shape[-count - 1 :]))
    return ops.moveaxis(solve(columns).reshape(moved.shape), range(-count, 0), range(count))


def for_one_matrix(op: Batched, place: int, solve: Routine) -> MultiBatch | None:
    """The batching rule for a solve of which only the right-hand side, at that place, is mapped."""
    if sum(op.mapped) > op.mapped[place]:
        return None
    (name, *options), arrays = op.params, [*map(wrap, op.inputs)]
    x = _as_columns(lambda b: solve(name, [*arrays[:place], b, *arrays[place + 1 :]], *options)[0], arrays[place], 1)
    return MultiBatch(x._read(), [x._read()], [True])


def residual(db: Array | None, moved: Array | None) -> Array:
    """The right-hand side that gives a solution's tangent. `moved` is the matrix's tangent times the solution."""
    total = db if moved is None else -moved if db is None else db - moved
    assert total is not None
    return total


def _part_of(a: Array, part: str) -> Array:
    skip = int(part.startswith("unit"))
    return ops.tril(a, -skip) if part.endswith("lower") else ops.triu(a, skip)


def _triangular_jvp(use: Use, da: Array | None, db: Array | None) -> Sequence[Array]:
    (a, _), (x,), (part,) = use.inputs, use.outs, use.options
    return [solution(a, residual(db, None if da is None else _part_of(da, part) @ x), use.name, part)]


def _triangular_vjp(use: Use, cotangent: Array) -> Sequence[Array]:
    (a, _), (x,), (part,) = use.inputs, use.outs, use.options
    pulled = solution(adjoint(a), cotangent, use.name, _TRANSPOSED[part])
    return [_part_of(-pulled @ adjoint(x), part), pulled]


SOLVE_TRIANGULAR: Routine = routine(
    "solve_triangular",
    large.solve,
    lambda a, b, part: like_last(b),
    _triangular_jvp,
    _triangular_vjp,
    small=elimination.SOLVE_TRIANGULAR,
    problem=SINGULAR,
    batch=lambda op: for_one_matrix(op, 1, SOLVE_TRIANGULAR),
    saved=Saved(option="part", choices=_TRANSPOSED, inputs=2, check=require_right_side),
)


def row_orders(pivots: Array, rows: int) -> tuple[Array, Array]:
    """The place that the swaps take each row to, and the row that they bring to each place."""
    *batch, swaps = pivots.shape
    flat = pivots.reshape(prod(batch), swaps)._read()
    found = outputs(apply_multi(ROW_ORDERS, [flat], (rows,), [flat.type.with_shape((prod(batch), rows))] * 2))
    places, order = (wrap(x).reshape(*batch, rows) for x in found)
    return places, order


def _batch_row_orders(op: Batched) -> MultiBatch:
    nodes = [x._read() for x in row_orders(wrap(op.inputs[0]), *op.params)]
    return MultiBatch(nodes[0], nodes, [True, True])


def _read_row_orders(fields: Fields, pivots: Node) -> Sequence[Node]:
    rows = fields.integer("rows")
    require(pivots.dtype is int32 and pivots.ndim and pivots.shape[-1] <= rows < 1 << 31, "those are no pivots")
    return [x._read() for x in row_orders(wrap(pivots), rows)]


_ORDERS_SCHEMA = OpSchema("row_orders", 1, _read_row_orders, "rows")
ROW_ORDERS = Primitive("row_orders", multi=True, kernels="pivots", batch=_batch_row_orders, schema=_ORDERS_SCHEMA)


def _swapped(x: Array, pivots: Array, back: bool = False) -> Array:
    return ops.take_along_axis(x, row_orders(pivots, x.shape[-2])[not back][..., None], -2)


def guarded_pivots(pivots: Array, name: str) -> Array:
    """Those from a user or a file, of a square matrix."""
    rows = ops.arange(pivots.shape[-1], dtype=int32, device=pivots.device)
    is_valid = (pivots >= rows) & (pivots < len(rows))
    problem = f"the pivot {{}} is not from lu_factor, where pivots[i] is from i to {len(rows) - 1}"
    safe = ops.where(is_valid, pivots, rows).astype(int32)
    return wrap(ew.check(safe._read(), is_valid._read(), pivots._read(), Failure(InvalidIndexError, name, problem)))


def triangles(packed: Array) -> tuple[Array, Array]:
    rank = min(packed.shape[-2:])
    left = packed[..., :rank]
    return ops.tril(left, -1) + identity_like(left), ops.triu(packed[..., :rank, :])


def _lu_jvp(use: Use, da: Array) -> Sequence[Array | None]:
    packed, pivots = use.outs
    (lower, upper), rank = triangles(packed), min(da.shape[-2:])
    da = _swapped(da, pivots)
    top, left = lower[..., :rank, :], upper[..., :rank]
    within = right_solution(left, solution(top, da[..., :rank, :rank], use.name, "lower"), use.name)
    d_top, d_left = top @ ops.tril(within, -1), ops.triu(within) @ left
    tangent = d_top + d_left
    if da.shape[-2] > rank:
        below = right_solution(left, da[..., rank:, :] - lower[..., rank:, :] @ d_left, use.name)
        tangent = ops.concat([tangent, below], -2)
    elif da.shape[-1] > rank:
        beside = solution(top, da[..., rank:] - d_top @ upper[..., rank:], use.name, "lower")
        tangent = ops.concat([tangent, beside], -1)
    return [tangent, None]


def _lu_cores(a: Node) -> Cores:
    return (a.shape[-2:], a.dtype), ((min(a.shape[-2:]),), int32)


LU = routine("lu_factor", large.lu, _lu_cores, _lu_jvp, small=elimination.LU, saved=Saved(square=False))


def by_triangles(name: str, packed: Array, pivots: Array, b: Array, transposed: bool) -> Sequence[Array]:
    if transposed:
        x = solution(packed.mT, solution(packed.mT, b, name, "lower"), name, "unit_upper")
        return [_swapped(x, pivots, back=True)]
    return [solution(packed, solution(packed, _swapped(b, pivots), name, "unit_lower"), name, "upper")]


def _lu_solve_jvp(
    use: Use, d_packed: Array | None, d_pivots: None, db: Array | None, da: Array | None = None
) -> Sequence[Array]:
    (packed, pivots, _, *a), (x,), (transposed,) = use.inputs, use.outs, use.options
    if d_packed is not None and not a:
        lower, upper = triangles(packed)
        da = _swapped(ops.tril(d_packed, -1) @ upper + lower @ ops.triu(d_packed), pivots, back=True)
    moved = None if da is None else (da.mT if transposed else da) @ x
    return [lu_solution(packed, pivots, residual(db, moved), use.name, transposed, *a)]


def _lu_solve_vjp(use: Use, cotangent: Array) -> Sequence[Array | None]:
    (packed, pivots, _, *a), (x,), (transposed,) = use.inputs, use.outs, use.options
    pulled = ops.conj(lu_solution(packed, pivots, ops.conj(cotangent), use.name, not transposed, *a))
    of_a = ops.conj(x) @ -pulled.mT if transposed else -pulled @ adjoint(x)
    if a:
        return [None, None, pulled, of_a]
    (lower, upper), of_product = triangles(packed), _swapped(of_a, pivots)
    return [ops.tril(of_product @ adjoint(upper), -1) + ops.triu(adjoint(lower) @ of_product), None, pulled]


def check_factors(packed: Node, pivots: Node, *a: Node) -> Sequence[Node]:
    require_type(pivots, packed.type.with_shape(packed.shape[:-1]).with_dtype(int32))
    for matrix in a:
        require_type(matrix, packed.type)
    return packed, guarded_pivots(wrap(pivots), "lu_solve")._read(), *a


def _check_lu_solve(packed: Node, pivots: Node, b: Node, *a: Node) -> Sequence[Node]:
    require_right_side(packed, b)
    return *check_factors(packed, pivots, *a)[:2], b, *a


LU_SOLVE: Routine = routine(
    "lu_solve",
    None,
    lambda packed, pivots, b, *rest: like_last(b),
    _lu_solve_jvp,
    _lu_solve_vjp,
    small=elimination.LU_SOLVE,
    composed=by_triangles,
    factored=3,
    problem=SINGULAR,
    batch=lambda op: for_one_matrix(op, 2, LU_SOLVE),
    saved=Saved(option="transposed", inputs=range(3, 5), check=_check_lu_solve, called="solve"),
)


def _inverse_by_triangles(name: str, packed: Array, pivots: Array, transposed: bool) -> Sequence[Array]:
    """For a large matrix the swaps come last, so that the first solve gives a triangle, for a third of the work."""
    if not is_large_real(packed):
        return [lu_solution(packed, pivots, identity_like(packed), name, transposed)]
    first, second = ("lower", "unit_upper") if transposed else ("unit_lower", "upper")
    factors, places = packed.mT if transposed else packed, row_orders(pivots, packed.shape[-1])[0][..., None]
    x = solution(factors, solution(factors, identity_like(packed), name, f"inverse_{first}"), name, second)
    return [ops.take_along_axis(x, places, -2) if transposed else ops.take_along_axis(x, places.mT, -1)]


def _inverse_jvp(use: Use, d_packed: None, d_pivots: None, da: Array | None) -> Sequence[Array | None]:
    return [None if da is None else -use.outs[0] @ (da.mT if use.options[0] else da) @ use.outs[0]]


LU_INVERSE: Routine = routine(
    "lu_inverse",
    None,
    lambda packed, *rest: like_last(packed),
    _inverse_jvp,
    composed=_inverse_by_triangles,
    factored=2,
    saved=Saved(option="transposed", inputs=3, check=check_factors, called="inv"),
)


def _lu_with_orders(name: str, inputs: Sequence[Array]) -> Sequence[Array]:
    packed, pivots = LU(name, inputs)
    return [packed, pivots, *row_orders(pivots, packed.shape[-2])]


read_as("lu", _lu_with_orders, Saved(square=False))
read_as("inv", lambda name, inputs: [inverse(inputs[0], name)])
read_as(
    "solve",
    lambda name, inputs, part: [solution(inputs[0], inputs[1], name, part)],
    Saved(option="part", choices=("all", "lower", "upper"), inputs=2, check=require_right_side),
)
