"""Attention's sums and their cotangents as one op each. The CPU has kernels for them; elsewhere they are expanded.

The inputs end with q, k, v, the lengths and any mask. The params are causal, window, whether the lengths are a cache's,
and the inputs' types, since a kernel sees 16-bit floats as integers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nuvec._core.base.devices import preferences
from nuvec._core.base.dtypes import bool_, int64
from nuvec._core.control.checkpoint import CHECKPOINT
from nuvec._core.graph.node import Node, apply_multi, outputs
from nuvec._core.graph.primitive import MULTIPLIES, Applied, Batched, Flags, MultiBatch, Nodes, Partials, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_dtype
from nuvec._core.graph.tape import Tape, trace
from nuvec._core.primitives.elementwise import add, cast, multiply
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import broadcast, expand, reshape
from nuvec._core.scalar.orders import MATMUL_BLOCK
from nuvec._core.walks.forward import push_forward
from nuvec._core.walks.reverse import pull_back_tape
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec.nn.blockwise import Arrays, Visible, cotangents, running_sums


def fused_sums(q: Array, k: Array, v: Array, visible: Visible) -> Arrays:
    """`running_sums`, for arrays of one rank whose third axis from the end has the heads that share their keys."""
    length, causal, window, mask = visible
    lengths = ops.asarray(length, int64, device=q.device).reshape(getattr(length, "shape", (1,) * q.ndim))
    inputs = [x._read() for x in (q, k, v, lengths, mask) if x is not None]
    return list(map(wrap, outputs(_bind(ATTENTION, inputs, causal, window, isinstance(length, Array)))))


def _first(prim: Primitive) -> int:
    """The place of q. Before it the gradient has the rows' maxima, and the cotangents of the two sums."""
    return 0 if prim is ATTENTION else 3


def _bind(prim: Primitive, inputs: Nodes, *settings: Any) -> Node:
    q, k, v, *_ = inputs[_first(prim) :]
    rows = [(q.shape[-2], columns) for columns in (1, 1, v.shape[-1])]
    shapes = rows if prim is ATTENTION else [x.shape[-2:] for x in (q, k, v)]
    types = [q.type.with_shape(q.shape[:-2] + shape) for shape in shapes]
    return apply_multi(prim, inputs, (*settings, tuple(x.type for x in inputs)), types)


def _read(fields: Fields, q: Node, k: Node, v: Node, lengths: Node, mask: Node | None = None) -> Nodes:
    causal, is_cached = fields.flag("causal"), fields.flag("cached")
    window = None if fields.is_null("window") else fields.integer("window", 1)
    others = [k, v, lengths, *([] if mask is None else [mask])]
    require(q.ndim >= 4 and all(x.ndim == q.ndim and x.type.size for x in others), "its inputs lack axes or elements")
    require_dtype(q.dtype, "F")
    require_dtype(k.dtype, "f")
    require(
        v.dtype is k.dtype and lengths.dtype is int64 and (mask or q).dtype in (bool_, q.dtype), "its dtypes differ"
    )
    *batch, count, width = q.shape
    scores = (*batch, count, min((mask or k).shape[-1], k.shape[-2]) if is_cached else k.shape[-2])
    fits = [
        (k.shape[:-2], (*batch[:-1], 1)),
        (lengths.shape, (*batch, 1, 1)),
        *([(mask.shape, scores)] if mask else []),
    ]
    is_spread = all(size in (1, full) for shape, whole in fits for size, full in zip(shape, whole, strict=True))
    require(is_spread and q.type.size and k.shape[-1] == width and v.shape[:-1] == k.shape[:-1], "its shapes differ")
    visible = Visible(wrap(lengths) if is_cached else k.shape[-2], causal, window, None if mask is None else wrap(mask))
    sums = running_sums if is_cached else fused_sums  # the kernel would trust a file's lengths
    return [x._read() for x in sums(wrap(q), wrap(k), wrap(v), visible)]


def _fused(name: str, definition: Callable[..., Arrays], schema: OpSchema | None = None) -> Primitive:
    """Without a `schema`, graph files hold its definition."""

    def defined(inputs: Nodes, causal: bool, window: int | None, is_cached: bool, _: Any) -> Nodes:
        arrays = list(map(wrap, inputs))
        q, k, v, lengths, *masks = arrays[_first(prim) :]
        visible = Visible(lengths if is_cached else k.shape[-2], causal, window, masks[0] if masks else None)
        return [x._read() for x in definition(q, k, v, visible, *arrays[: _first(prim)])]

    def expanded(inputs: Nodes, *params: Any) -> Nodes | None:
        is_narrow = all(0 < x.shape[-1] <= MATMUL_BLOCK for x in inputs[_first(prim) :][1:3])
        return None if is_narrow and preferences(inputs[0].device).tiles_chains else defined(inputs, *params)

    def tape(params: tuple[Any, ...]) -> Tape:
        return trace(name, params[-1], lambda inputs: defined(inputs, *params)).tape

    def jvp(op: Applied, tangents: Partials) -> Partials:
        body = tape(op.params)
        return push_forward(body, body.run(op.inputs), tangents)

    def vjp(op: Applied, given: Partials, wanted: Flags) -> Partials:
        if prim is not ATTENTION or op.params[2] or any(wanted[3:]):
            return pull_back_tape(tape(op.params), op.inputs, wanted, given)
        of_sums = [x or zeros(out.type) for x, out in zip(given[1:], op.outs[1:], strict=True)]
        top = add(op.outs[0], multiply(op.outs[1], 0))  # the kernel's maximum may pass over a NaN
        found = outputs(_bind(ATTENTION_GRADIENT, [top, *of_sums, *op.inputs], *op.params[:-1]))
        return [*map(_summed_like, found, op.inputs), *[None] * len(op.inputs[3:])]

    def batch(op: Batched) -> MultiBatch:
        inputs = [x if is_mapped else expand(x, 0) for x, is_mapped in zip(op.inputs, op.mapped, strict=True)]
        whole = [broadcast(x, (op.size, *x.shape[1:])) for x in inputs[: _first(prim) + 1]]
        node = _bind(prim, [*whole, *inputs[len(whole) :]], *op.params[:-1])
        return MultiBatch(node, outputs(node), [True] * 3)

    schema = schema or (CHECKPOINT.schema and CHECKPOINT.schema._replace(fields=lambda op: {"body": tape(op.params)}))
    rules: dict[str, Any] = {"expand": expanded, "jvp": jvp, "vjp": vjp, "batch": batch, "schema": schema}
    prim = Primitive(name, multi=True, widens=False, kernels="attention", hazard=MULTIPLIES, costly=True, **rules)
    return prim


def _summed_like(cotangent: Node, x: Node) -> Node:
    shared = [axis for axis, extent in enumerate(x.shape) if extent != cotangent.shape[axis]]
    return cast(reshape(reduce("sum", cotangent, shared), x.shape), x.dtype)


ATTENTION = _fused("attention", running_sums, OpSchema("attention", range(4, 6), _read, "causal window cached _"))
ATTENTION_GRADIENT = _fused("attention_gradient", cotangents)
