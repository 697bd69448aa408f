"""Matrices that are built from blocks or diagonals."""

from __future__ import annotations

from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import common_shape, promoted


def _batched_alike(operands: tuple[ArrayLike, ...], rank: int) -> list[Array]:
    """In one dtype, with at least `rank` axes, and the same ones before those."""
    arrays = [wrap(x).reshape((1,) * (rank - x.ndim) + x.shape) for x in promoted(operands)]
    batch = common_shape(*(x.shape[:-rank] for x in arrays))
    return [ops.broadcast_to(x, batch + x.shape[-rank:]) for x in arrays]


@op
def block_diag(*blocks: ArrayLike) -> Array:
    """The matrix with these blocks on its diagonal, and zeros elsewhere. A vector is a row. Batch axes broadcast.

    >>> nv.linalg.block_diag([[1, 2], [3, 4]], 5)
    array([[1, 2, 0],
           [3, 4, 0],
           [0, 0, 5]], dtype=int64)
    """
    arrays, rows, left = _batched_alike(blocks or ([],), 2), [], 0
    width = sum(x.shape[-1] for x in arrays)
    for x in arrays:
        rows.append(ops.pad(x, [*[(0, 0)] * (x.ndim - 1), (left, width - left - x.shape[-1])]))
        left += x.shape[-1]
    return ops.concat(rows, -2)


@op
def toeplitz(c: ArrayLike, r: ArrayLike = None) -> Array:
    """The matrix with constant diagonals whose first column is `c`, and whose first row goes on as `r` does.

    Without `r`, that is the conjugate of `c`. Batch axes broadcast.

    >>> nv.linalg.toeplitz([1, 2], [1, 3, 4])
    array([[1, 3, 4],
           [2, 1, 3]], dtype=int64)
    """
    column, row = _batched_alike((c, c if r is None else r), 1)
    row = ops.conj(row) if r is None else row
    values = ops.concat([column[..., ::-1], row[..., 1:]], -1)
    if not (column.size and row.size):
        return ops.zeros((*column.shape, row.shape[-1]), column.dtype, device=column.device)
    return ops.sliding_window_view(values, row.shape[-1], -1)[..., ::-1, :]
