"""The one primitive behind a sparse matrix's products and their derivatives.

The sum of `left[row, k] * data[entry] * right[column, k]` over all entries and all k is linear in each of its three
operands. The primitive takes two, and gives the slope by the third: `A @ right`, `A.T @ left`, or the gradient by
`data`. All have a first axis for a batch, along which `indices` and `indptr` may have size 1.
"""

from __future__ import annotations

from functools import reduce

from nuvec._core.base.devices import preferences
from nuvec._core.base.dtypes import int32, int64, is_complex
from nuvec._core.base.errors import Failure, InvalidIndexError
from nuvec._core.base.layout import ceil_div, next_power_of_two
from nuvec._core.graph.node import Node, apply, apply_multi, outputs
from nuvec._core.graph.primitive import Applied, Batched, Flags, Nodes, Partials, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_dtype, require_type
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import broadcast, move_axis, reshape, slice_axis, with_batch
from nuvec._kernels.sparse import BLOCK, DATA, LEFT, RIGHT

_MIN_SHARE = 1024
_MAX_SHARES, _ENTRIES_PER_SUM = 16, 2.5  # of the transposed product, where each share has sums for all columns


def sparse_product(indices: Node, indptr: Node, a: Node, b: Node, result: int, columns: int) -> Node:
    """`a` and `b` are those of the data, the right and the left operand that are not the `result`, in that order."""
    batch, _, width = b.shape
    shapes = (indices.shape[1],), (columns, width), (indptr.shape[1] - 1, width)
    array_type = b.type.with_shape((batch, *shapes[result]))
    if not (array_type.size and width and indices.shape[1] + indptr.shape[1] > 1):
        return zeros(array_type)
    return apply(SPARSE_PRODUCT, (indices, indptr, a, b), (result, columns), array_type)


def _expand(inputs: Nodes, result: int, columns: int) -> Nodes:
    indices, indptr, a, b = inputs
    if is_complex(a.dtype):
        parts = ew.real(a), ew.imag(a), ew.real(b), ew.imag(b)
        product = ew.complex_product(lambda x, y: sparse_product(indices, indptr, x, y, result, columns), *parts)
        return [ew.make_complex(*product)]
    (batch, _, width), entries = b.shape, indices.shape[1]
    array_type, work = sparse_product(indices, indptr, a, b, result, columns).type, indptr.shape[1] - 1 + entries
    types, size = [array_type], min(preferences(b.device).sparse_share, next_power_of_two(max(work // 32, _MIN_SHARE)))
    if result == LEFT:
        later = array_type.with_shape((batch, ceil_div(work, size), width))
        types += [later, later.with_dtype(int64)]
    elif result == RIGHT:
        most = max(1, min(_MAX_SHARES, work // BLOCK, 1 + int(entries / (_ENTRIES_PER_SUM * columns))))
        size = ceil_div(work, 1 << most.bit_length() - 1)
        types = [array_type.with_shape((batch, ceil_div(work, size), columns, width))]
    problems = (
        f"index {{}} is out of range for size {columns}",
        f"indptr must rise from 0 to the number of entries, {entries}, but {{}} is out of place",
    )
    failures = [Failure(InvalidIndexError, "csr_array", problem) for problem in problems]
    out = outputs(apply_multi(_KERNELS, inputs, (result, columns, size, *failures), types))[0]
    if result == RIGHT:
        out = reshape(reduce(ew.add, [slice_axis(out, 1, n, n + 1) for n in range(out.shape[1])]), array_type.shape)
    return [out]


def _jvp(op: Applied, tangents: Partials) -> Node:
    indices, indptr, a, b = op.inputs
    pairs = (tangents[2], b), (a, tangents[3])
    return reduce(ew.add, [sparse_product(indices, indptr, x, y, *op.params) for x, y in pairs if x and y])


def _vjp(op: Applied, cotangent: Node, wanted: Flags) -> Partials:
    (indices, indptr, *given), (result, columns) = op.inputs, op.params
    operands = list(map(ew.conj, given))
    operands.insert(result, cotangent)

    def slope(role: int) -> Node:
        a, b = operands[:role] + operands[role + 1 :]
        return sparse_product(indices, indptr, a, b, role, columns)

    roles = [role for role in (DATA, RIGHT, LEFT) if role != result]
    return [None, None, *(slope(role) if flag else None for role, flag in zip(roles, wanted[2:], strict=True))]


def _batch(op: Batched) -> Node:
    (indices, indptr, a, b), (result, columns), shape = op.inputs, op.params, op.types[0].shape
    if result != DATA and not any(op.mapped[:3]):  # one pass over the matrix serves all examples
        wide = reshape(move_axis(b, 0, 2), (*b.shape[1:3], op.size * shape[2]))
        product = sparse_product(indices, indptr, a, wide, result, columns)
        return move_axis(reshape(product, (*shape[:2], op.size, shape[2])), 2, 0)

    def merged(x: Node) -> Node:
        return reshape(broadcast(x, (op.size, shape[0], *x.shape[2:])), (op.size * shape[0], *x.shape[2:]))

    all_indices, all_indptr, a, b = with_batch(op)
    indices = merged(all_indices) if op.mapped[0] or indices.shape[0] > 1 else indices
    indptr = merged(all_indptr) if op.mapped[1] or indptr.shape[0] > 1 else indptr
    return reshape(sparse_product(indices, indptr, merged(a), merged(b), result, columns), (op.size, *shape))


def _read(fields: Fields, indices: Node, indptr: Node, a: Node, b: Node) -> Node:
    result, columns = fields.integer("result", DATA, LEFT), fields.integer("columns")
    require_dtype(b.dtype, "iufc")
    require(b.ndim == 3, "its last input needs three axes")
    batch, _, width = b.shape
    for x in (indices, indptr):
        fits = x.dtype in (int32, int64) and x.ndim == 2 and x.shape[0] in (1, batch)
        require(fits and (x is not indptr or x.shape[1]), f"an index array is {x.type}")
    shapes = [(indices.shape[1],), (columns, width), (indptr.shape[1] - 1, width)]
    del shapes[result]
    for x, shape in zip((a, b), shapes, strict=True):
        require_type(x, b.type.with_shape((batch, *shape)))
    return sparse_product(indices, indptr, a, b, result, columns)


SPARSE_PRODUCT = Primitive(
    "sparse_product",
    expand=_expand,
    jvp=_jvp,
    vjp=_vjp,
    batch=_batch,
    costly=True,
    schema=OpSchema("sparse_product", 4, _read, "result columns"),
)
_KERNELS = Primitive("sparse_product", multi=True, kernels="sparse", has_dense_inputs=True, costly=True)
