"""The Euclidean length. As a primitive, it is fused when uncompiled too, and its derivative needs no scaling."""

from __future__ import annotations

import math

from nuvec._core.base.dtypes import float32, float64
from nuvec._core.graph.node import Node, apply
from nuvec._core.graph.primitive import MULTIPLIES, Applied, Flags, MarkedPartials, Nodes, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require_dtype
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import broadcast, reshape
from nuvec._core.primitives.zeros import Partial, moved
from nuvec._frontend.ops.reductions import kept_shape

# Beyond the limit or its inverse, squares could leave float64. The factor brings all such numbers back.
_LIMIT, _FACTOR = 2.0**320, 2.0**704


def length(x: Node, axes: tuple[int, ...]) -> Node:
    """Of float32 or float64 vectors. The axes are kept, with size 1."""
    return apply(LENGTH, (x,), (axes,), x.type.with_shape(kept_shape(x, axes)))


def _reduced(kind: str, x: Node, axes: tuple[int, ...]) -> Node:
    return reshape(reduce(kind, x, axes), kept_shape(x, axes))


def _expand(inputs: Nodes, axes: tuple[int, ...]) -> Nodes:
    def plainly(x: Node) -> Node:
        return ew.sqrt(_reduced("sum", ew.multiply(x, x), axes))

    (x,) = inputs
    if x.dtype is float32:
        return [ew.cast(plainly(ew.cast(x, float64)), float32)]
    largest = _reduced("max", ew.absolute(x), axes)
    scale = ew.select(ew.less(largest, 1 / _LIMIT), _FACTOR, full(largest.type, 1))
    scale = ew.select(ew.less(_LIMIT, largest), 1 / _FACTOR, scale)
    return [ew.divide(plainly(ew.multiply(x, broadcast(scale, x.shape))), scale)]


def _direction(op: Applied) -> Node:
    """The unit vector, or zero."""
    (x,) = op.inputs
    return ew.divide(x, broadcast(ew.select(ew.equal(op.out, 0), math.inf, op.out), x.shape))


def _jvp(op: Applied, tangents: MarkedPartials) -> Partial:
    assert tangents[0] is not None
    return moved(lambda x: _reduced("sum", x, *op.params), ew.chain(tangents[0], _direction(op), op.needs[0]))


def _vjp(op: Applied, cotangent: Partial, wanted: Flags) -> MarkedPartials:
    return [ew.chain(moved(lambda x: broadcast(x, op.inputs[0].shape), cotangent), _direction(op), op.needs[0])]


def _read_norm(fields: Fields, x: Node) -> Node:
    require_dtype(x.dtype, "F")
    return length(x, fields.axes("axes", x.ndim))


LENGTH = Primitive(
    "norm",
    expand=_expand,
    jvp=_jvp,
    vjp=_vjp,
    takes_marks=True,
    hazard=MULTIPLIES,
    batch=lambda op: length(op.inputs[0], tuple(axis + 1 for axis in op.params[0])),
    costly=True,
    schema=OpSchema("norm", 1, _read_norm, "axes"),
)
