"""The cross entropy of rows of logits for integer labels.

The loss and its slopes come from the sum over the other classes, so they stay precise where the label's probability
rounds to 1. As a primitive, it is fused when uncompiled too.
"""

from __future__ import annotations

import math

from nuvec._core.base.dtypes import int64
from nuvec._core.graph.node import Node, apply
from nuvec._core.graph.primitive import MULTIPLIES, Applied, Flags, MarkedPartials, Nodes, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_dtype, require_type
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import positions_along
from nuvec._core.primitives.reductions import reduce, unreduced
from nuvec._core.primitives.views import stop_gradient, with_batch
from nuvec._core.primitives.zeros import Partial, moved


def cross_entropy(logits: Node, labels: Node) -> Node:
    """Logits are float32 or float64, with the classes last. The int64 labels have the shape of the other axes."""
    return apply(CROSS_ENTROPY, (logits, labels), (), logits.type.with_shape(labels.shape))


def _terms(logits: Node, labels: Node) -> tuple[Node, Node, Node, Node]:
    """Where the labels are, the exponentials, their sum over the other classes, and the label's shifted logit."""
    last = logits.ndim - 1
    top = reduce("max", stop_gradient(logits), [last])
    shifted = ew.select(ew.equal(logits, math.inf), 0, ew.subtract(logits, unreduced(top, logits, last)))
    # A mask rather than a gather: it fuses into the row kernel.
    is_label = ew.equal(positions_along(last, logits.shape, logits.device), unreduced(labels, logits, last))
    weights = ew.exp(shifted)
    others, own = (reduce("sum", x, [last]) for x in (ew.select(is_label, 0, weights), ew.select(is_label, shifted, 0)))
    is_tied = ew.bitwise_and(ew.equal(top, math.inf), ew.less(ew.cast(ew.less(own, 0), own.dtype), others))
    return is_label, weights, ew.select(is_tied, math.nan, others), own  # several infinities have unknown shares


def _expand(inputs: Nodes) -> Nodes:
    _, _, others, own = _terms(*inputs)
    return [ew.subtract(ew.log1p(ew.add(others, ew.expm1(own))), own)]


def _slopes(logits: Node, labels: Node) -> tuple[Node, Node]:
    """The softmax less 1 at the label, as numerators and each row's denominator."""
    is_label, weights, others, own = _terms(logits, labels)
    at_label = unreduced(ew.negative(others), logits, labels.ndim)
    return ew.select(is_label, at_label, weights), ew.add(others, ew.exp(own))


def _jvp(op: Applied, tangents: MarkedPartials) -> Partial:
    assert tangents[0] is not None
    (slopes, total), need = _slopes(*op.inputs), op.needs[0]
    summed = moved(lambda x: reduce("sum", x, [total.ndim]), ew.chain(tangents[0], slopes, MULTIPLIES))
    return ew.chain(summed, ew.divide(1, total), need)


def _vjp(op: Applied, cotangent: Partial, wanted: Flags) -> MarkedPartials:
    slopes, total = _slopes(*op.inputs)
    by_rows = ew.chain(cotangent, ew.divide(1, total), MULTIPLIES)
    return [ew.chain(moved(lambda x: unreduced(x, slopes, total.ndim), by_rows), slopes, op.needs[0]), None]


def _read_cross_entropy(fields: Fields, logits: Node, labels: Node) -> Node:
    require_dtype(logits.dtype, "F")
    require(logits.ndim and logits.shape[-1], f"shape {logits.shape} has no classes")
    require_type(labels, logits.type.with_shape(logits.shape[:-1]).with_dtype(int64))
    return cross_entropy(logits, labels)


CROSS_ENTROPY = Primitive(
    "cross_entropy",
    expand=_expand,
    jvp=_jvp,
    vjp=_vjp,
    takes_marks=True,
    hazard=MULTIPLIES,
    batch=lambda op: cross_entropy(*with_batch(op)),
    costly=True,
    schema=OpSchema("cross_entropy", 2, _read_cross_entropy),
)
