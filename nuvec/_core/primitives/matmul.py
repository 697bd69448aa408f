"""The product of (*batch, m, k) and (*batch, k, n) floats, complex numbers, or integers of 32 or 64 bits.

A row's bits depend on nothing but the row and `b`.
"""

from __future__ import annotations

from functools import reduce
from math import prod

from nuvec._core.base.context import context
from nuvec._core.graph.node import Node, apply
from nuvec._core.graph.primitive import Applied, Batched, Flags, Partials, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_dtype, require_type
from nuvec._core.primitives.elementwise import add, conj
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import TRANSPOSE, move_axis, reshape, swap_last, with_batch


def matmul(a: Node, b: Node, fast: bool | None = None) -> Node:
    """`fast` lets a GPU use cuBLAS; derivatives inherit it."""
    result = a.type.with_shape((*a.shape[:-1], b.shape[-1]))
    if a.shape[-1] == 0 or result.size == 0:
        return zeros(result)
    is_fast = (context.settings.fast_matmul if fast is None else fast) and a.dtype.kind not in "iu"
    return apply(MATMUL, (a, b), (is_fast,), result)


def matmul_rows(a: Node, b: Node, fast: bool | None = None) -> Node:
    """(*any, k) times (k, n), as one tall product."""
    rows = reshape(a, (prod(a.shape[:-1]), a.shape[-1]))
    return reshape(matmul(rows, b, fast), (*a.shape[:-1], b.shape[1]))


def _jvp(op: Applied, tangents: Partials) -> Node:
    a, b = op.inputs
    pairs = ((tangents[0], b), (a, tangents[1]))
    return reduce(add, [matmul(x, y, *op.params) for x, y in pairs if x is not None and y is not None])


def _vjp(op: Applied, cotangent: Node, wanted: Flags) -> Partials:
    def laid_out_like(factor: Node, left: Node, right: Node) -> Node:
        """The gradient of `w.T` is made as a transposed view, so that the gradient of `w` is dense."""
        if factor.prim is TRANSPOSE and factor.params[0][-1] != factor.ndim - 1:
            return swap_last(matmul(swap_last(right), swap_last(left), *op.params))
        return matmul(left, right, *op.params)

    a, b = op.inputs
    return (
        laid_out_like(a, cotangent, swap_last(conj(b))) if wanted[0] else None,
        laid_out_like(b, swap_last(conj(a)), cotangent) if wanted[1] else None,
    )


def _batch(op: Batched) -> Node:
    a, b = op.inputs
    if not op.mapped[1] and b.ndim == 2:
        return matmul_rows(a, b, *op.params)
    if not op.mapped[0] and a.ndim == 2 and b.shape[-1] == 1:
        return move_axis(matmul_rows(swap_last(b), swap_last(a), *op.params), 1, 2)
    a, b = with_batch(op)
    return matmul(a, b, *op.params)


def _read_matmul(fields: Fields, a: Node, b: Node) -> Node:
    require_dtype(a.dtype, "iufc" if a.dtype.itemsize >= 4 else "f")
    require(a.ndim == b.ndim >= 2, f"shapes {a.shape} and {b.shape} cannot be multiplied")
    require_type(b, a.type.with_shape((*a.shape[:-2], a.shape[-1], b.shape[-1])))
    return matmul(a, b, False)


MATMUL = Primitive(
    "matmul", jvp=_jvp, vjp=_vjp, batch=_batch, costly=True, schema=OpSchema("matmul", 2, _read_matmul, "_")
)
