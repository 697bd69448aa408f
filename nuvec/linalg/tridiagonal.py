"""Tridiagonal systems. A matrix is its `bands`: for each row, the elements before, on and after the diagonal."""

from __future__ import annotations

from collections.abc import Sequence

from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.graph.schema import require
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.transforms.loops import scan
from nuvec.linalg.matrices import narrowed, widened
from nuvec.linalg.records import Saved, Use, blamed, like_last, require_right_side, routine
from nuvec.linalg.repeats import refusing
from nuvec.linalg.solutions import for_each_side, residual
from nuvec.linalg.systems import right_hand_sides


def _shifted(x: Array, by: int) -> Array:
    """Row i is row `i + by`, or zeros."""
    blank = ops.zeros_like(x[..., :1, :])
    return ops.concat([x[..., 1:, :], blank] if by > 0 else [blank, x[..., :-1, :]], -2) if by else x


def _eliminate(held: Sequence[Array], row: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
    """Each has three elements from the current column on, and then its right-hand side. The larger is the pivot's."""
    swaps, held = abs(row[0]) > abs(held[0]), [*held[:2], ops.zeros_like(held[0]), held[2]]
    top, low = ([ops.where(flag, x, y) for x, y in zip(row, held, strict=True)] for flag in (swaps, ~swaps))
    factor = low[0] / top[0]
    return [x - factor * y for x, y in zip(low[1:], top[1:], strict=True)], top


def _substitute(known: Sequence[Array], row: Sequence[Array]) -> tuple[Sequence[Array], Array]:
    x = (row[3] - row[2] * known[1] - row[1] * known[0]) / row[0]
    return [x, known[0]], x


def _by_elimination(name: str, bands: Array, b: Array) -> Sequence[Array]:
    if not b.shape[-2]:
        return [b]
    parts = [*ops.split(bands, 3, -1), b]
    rows = [ops.moveaxis(_shifted(x, 1), -2, 0) for x in parts]
    upper = scan(_eliminate, [x[..., 0, :] for x in parts[1:]], rows)[1]
    x = scan(_substitute, [ops.zeros_like(b[..., 0, :])] * 2, upper, reverse=True)[1]
    problem = f"a tridiagonal matrix of {b.shape[-2]} rows is singular"
    return [refusing(ops.moveaxis(x, 0, -2), ops.moveaxis(upper[0], 0, -2) == 0, name, problem)]


def _jvp(use: Use, d_bands: Array | None, db: Array | None) -> Sequence[Array]:
    moved = None
    if d_bands is not None:
        before, on, after = (d_bands[..., k, None] * _shifted(use.outs[0], k - 1) for k in range(3))
        moved = before + on + after
    return TRIDIAGONAL(use.name, [use.inputs[0], residual(db, moved)])


def _vjp(use: Use, cotangent: Array) -> Sequence[Array]:
    adjoint = ops.concat([_shifted(ops.conj(use.inputs[0][..., 2 - k, None]), k - 1) for k in range(3)], -1)
    (pulled,) = TRIDIAGONAL(use.name, [adjoint, cotangent])
    return [ops.stack([-ops.vecdot(_shifted(use.outs[0], k - 1), pulled) for k in range(3)], -1), pulled]


def _check_saved(bands: Node, b: Node) -> None:
    require(bands.shape[-1] == 3, f"it takes three bands, not shape {bands.shape}")
    require_right_side(bands, b)


_SAVED = Saved(square=False, inputs=2, check=_check_saved)
TRIDIAGONAL = routine("solve_tridiagonal", None, like_last, _jvp, _vjp, composed=_by_elimination, saved=_SAVED)


@op
def solve_tridiagonal(dl: ArrayLike, d: ArrayLike, du: ArrayLike, b: ArrayLike, *, throw: bool = True) -> Array:
    """`solve` for the matrix with the diagonal `d`, `dl` below it and `du` above, in linear time and with pivoting.

    `dl` and `du` are one shorter than `d`, as in LAPACK, or as long, as in JAX, which ignores `dl[0]` and `du[-1]`.

    >>> nv.linalg.solve_tridiagonal([1.0, 1.0], [2.0, 2.0, 2.0], [1.0, 1.0], [3.0, 4.0, 3.0])
    array([1., 1., 1.], dtype=float32)
    """
    (dl, d, du, b), dtype = widened(dl, d, du, b)
    if not d.ndim or any(x.shape[-1:] not in ((d.shape[-1] - 1,), d.shape[-1:]) for x in (dl, du)):
        fix = "the outer ones must be as long as the middle one, or one shorter"
        raise InvalidValueError("", f"diagonals of shapes {dl.shape}, {d.shape} and {du.shape} do not fit: {fix}")
    n = d.shape[-1]
    below, above = ops.broadcast_arrays(dl[..., dl.shape[-1] - n + 1 :], du[..., : n - 1], d[..., 1:])[:2]
    blank = ops.zeros((*below.shape[:-1], min(n, 1)), d.dtype, device=d.device)
    bands = ops.stack(ops.broadcast_arrays(ops.concat([blank, below], -1), d, ops.concat([above, blank], -1)), -1)
    name, columns = blamed("solve_tridiagonal", throw), right_hand_sides((*d.shape, n), b)
    x = for_each_side(lambda b, bands: TRIDIAGONAL(name, [bands, b])[0], columns, bands)
    return narrowed(x[..., 0] if b.ndim == 1 else x, dtype)
