"""MLX's matrix products of chosen parts. They select first, and then multiply in full."""

from __future__ import annotations

from math import prod

from nuvec._core.base.dtypes import bool_, is_integer
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import ceil_div
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_node, promoted
from nuvec._frontend.ops.creation import zeros_like
from nuvec._frontend.ops.elementwise import where
from nuvec._frontend.ops.extending import repeat
from nuvec._frontend.ops.indexing import take
from nuvec._frontend.ops.products import matmul
from nuvec._frontend.ops.ranges import arange

__all__ = ["block_masked_mm", "gather_mm", "segmented_mm"]


def _matrices(x1: ArrayLike, x2: ArrayLike) -> tuple[Array, Array]:
    a, b = map(wrap, promoted((x1, x2)))
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise InvalidValueError("", f"needs matrices whose inner sizes are equal, not shapes {a.shape} and {b.shape}")
    return a, b


@op
def gather_mm(
    a: ArrayLike,
    b: ArrayLike,
    /,
    lhs_indices: ArrayLike = None,
    rhs_indices: ArrayLike = None,
    *,
    sorted_indices: bool = False,
) -> Array:
    """`a[lhs_indices] @ b[rhs_indices]`, where indices count through the flattened batch axes.

    `sorted_indices` is a hint that changes nothing.

    >>> nv.gather_mm(nv.ones((5, 2, 3)), nv.ones((7, 3, 4)), [0, 4], [6, 6]).shape
    (2, 2, 4)
    """

    def gathered(x: Array, indices: ArrayLike) -> Array:
        return x if indices is None else take(x.reshape(prod(x.shape[:-2]), *x.shape[-2:]), indices, 0)

    return matmul(*map(gathered, _matrices(a, b), (lhs_indices, rhs_indices)))


def _masked(x: Array, mask: ArrayLike, side: int) -> Array:
    if mask is None:
        return x
    blocks, (rows, columns) = wrap(as_node(mask, None, x.device)), x.shape[-2:]
    needed = (ceil_div(rows, side), ceil_div(columns, side))
    if blocks.shape[-2:] != needed:
        raise InvalidValueError("", f"the mask of shape {x.shape} must end in {needed}, unlike {blocks.shape}")
    each = repeat(repeat(blocks, side, -2), side, -1)[..., :rows, :columns]
    return where(each, x, zeros_like(x)) if each.dtype is bool_ else x * each.astype(x.dtype)


@op
def block_masked_mm(
    a: ArrayLike,
    b: ArrayLike,
    /,
    block_size: int = 64,
    mask_out: ArrayLike = None,
    mask_lhs: ArrayLike = None,
    mask_rhs: ArrayLike = None,
) -> Array:
    """`a @ b`, where each square block of the factors and the result is scaled by one element of its mask.

    >>> nv.block_masked_mm(nv.ones((2, 2)), nv.ones((2, 2)), 1, mask_out=[[True, False], [False, True]])
    array([[2., 0.],
           [0., 2.]], dtype=float32)
    """
    (a, b), side = _matrices(a, b), as_int(block_size, "block_size")
    if side < 1:
        raise InvalidValueError("", f"block_size must be positive, not {side}")
    return _masked(_masked(a, mask_lhs, side) @ _masked(b, mask_rhs, side), mask_out, side)


@op
def segmented_mm(a: ArrayLike, b: ArrayLike, /, segments: ArrayLike) -> Array:
    """`a[:, start:stop] @ b[start:stop]` for each pair `(start, stop)` along the last axis of `segments`.

    >>> nv.segmented_mm(nv.ones((2, 5)), nv.ones((5, 3)), [[0, 2], [2, 5]]).shape
    (2, 2, 3)
    """
    a, b = _matrices(a, b)
    ends = wrap(as_node(segments, None, a.device))
    if a.ndim + b.ndim != 4 or ends.shape[-1:] != (2,) or not is_integer(ends.dtype):
        found = f"shapes {a.shape} and {b.shape}, and {ends.dtype} {ends.shape}"
        raise InvalidValueError("", f"needs two matrices and pairs of integers, not {found}")
    places = arange(a.shape[1], device=a.device)
    inside = (ends[..., :1] <= places) & (places < ends[..., 1:])
    return where(inside[..., None, :], a, zeros_like(a)) @ where(inside[..., None], b, zeros_like(b))
