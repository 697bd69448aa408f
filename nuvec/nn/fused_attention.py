"""Attention as one op. The CPU has a kernel for it; other devices and derivatives take the blockwise definition."""

from __future__ import annotations

from typing import Any

from nuvec._core.base.devices import preferences
from nuvec._core.base.dtypes import int64
from nuvec._core.control.checkpoint import CHECKPOINT
from nuvec._core.graph.node import Node, apply
from nuvec._core.graph.primitive import MULTIPLIES, Applied, Batched, Flags, MarkedPartials, Nodes, Primitive, Pullback
from nuvec._core.graph.tape import Tape, trace
from nuvec._core.primitives.views import broadcast, expand
from nuvec._core.scalar.orders import MATMUL_BLOCK
from nuvec._core.walks.forward import push_forward
from nuvec._core.walks.reverse import Linearized
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec.nn.blockwise import Visible, attend


def fused_attend(q: Array, k: Array, v: Array, visible: Visible) -> Array:
    """`attend`, for arrays of one rank whose third axis from the end has the heads that share their keys."""
    length, causal, window, mask = visible
    lengths = ops.asarray(length, int64, device=q.device)
    arrays = [q, k, v, lengths if lengths.ndim else lengths.reshape((1,) * q.ndim), *([] if mask is None else [mask])]
    return wrap(_bind([x._read() for x in arrays], causal, window, isinstance(length, Array)))


def _bind(inputs: Nodes, *settings: Any) -> Node:
    """The last param has the inputs' types, since a kernel sees 16-bit floats as integers."""
    (q, _, v, *_), params = inputs, (*settings, tuple(x.type for x in inputs))
    return apply(ATTENTION, tuple(inputs), params, q.type.with_shape((*q.shape[:-1], v.shape[-1])))


def _definition(inputs: Nodes, causal: bool, window: int | None, is_cached: bool, *_: Any) -> Nodes:
    q, k, v, lengths, *masks = map(wrap, inputs)
    visible = Visible(lengths if is_cached else k.shape[-2], causal, window, masks[0] if masks else None)
    return [attend(q, k, v, visible)._read()]


def _expand(inputs: Nodes, *params: Any) -> Nodes | None:
    has_kernel = preferences(inputs[0].device).tiles_chains and all(
        0 < x.shape[-1] <= MATMUL_BLOCK for x in inputs[1:3]
    )
    return None if has_kernel else _definition(inputs, *params)


def _tape(params: tuple[Any, ...]) -> Tape:
    return trace("attention", params[-1], lambda nodes: _definition(nodes, *params)).tape


def _jvp(op: Applied, tangents: MarkedPartials) -> Any:
    tape = _tape(op.params)
    return push_forward(tape, tape.run(op.inputs), tangents, op.needs)[0]


def _linearize(op: Applied, wanted: Flags) -> tuple[Nodes, Pullback]:
    tape = _tape(op.params)
    linearized = Linearized(tape, tape.run(op.inputs), wanted, op.needs)
    return linearized.outputs, linearized.pull_back


def _batch(op: Batched) -> Node:
    q, *others = (x if is_mapped else expand(x, 0) for x, is_mapped in zip(op.inputs, op.mapped, strict=True))
    return _bind([broadcast(q, (op.size, *q.shape[1:])), *others], *op.params[:-1])


ATTENTION = Primitive(
    "attention",
    expand=_expand,
    widens=False,
    kernels="attention",
    jvp=_jvp,
    linearize=_linearize,
    takes_marks=True,
    hazard=MULTIPLIES,
    batch=_batch,
    costly=True,
    schema=CHECKPOINT.schema and CHECKPOINT.schema._replace(fields=lambda op: {"body": _tape(op.params)}),
)
