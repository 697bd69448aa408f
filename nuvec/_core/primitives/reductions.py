"""Reduction over one axis, in the order that `nuvec._core.scalar.orders` fixes."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan, prod

from nuvec._core.base.dtypes import is_complex, is_half
from nuvec._core.graph.node import Node, connect
from nuvec._core.graph.primitive import HARMLESS, MULTIPLIES, Applied, Flags, MarkedPartials, Primitive
from nuvec._core.graph.schema import Fields, OpSchema
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import broadcast, concat, expand, reshape, slice_axis, transpose
from nuvec._core.primitives.zeros import Partial, moved

REDUCTIONS = ("sum", "prod", "max", "min")


def reduce(kind: str, x: Node, axes: Sequence[int]) -> Node:
    """The sum, prod, max or min over `axes`. Neighbouring axes count as one, and the last run goes first."""
    if len(axes) == 1 and x.type.shape[axes[0]] > 1 and not is_complex(x.type.dtype):
        shape, (axis,) = x.type.shape, axes
        return connect(REDUCE, (x,), (kind, axis), x.type.with_shape(shape[:axis] + shape[axis + 1 :]))
    remaining = sorted(axes)
    is_scattered = bool(remaining) and remaining[-1] - remaining[0] >= len(remaining)
    if kind in ("max", "min") and is_complex(x.dtype):
        raise ew.needs_real(x.dtype)
    if is_scattered and is_half(x.dtype):  # so that it is rounded once, not after each run
        return ew.cast(reduce(kind, ew.widen(x), axes), x.dtype)
    if kind in ("max", "min") and is_scattered:
        # In one step, so that all ties get the same share of the gradient.
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        x, remaining = transpose(x, [*remaining, *kept]), list(range(len(axes)))
    while remaining:
        stop = remaining.pop() + 1
        start = stop - 1
        while remaining and remaining[-1] == start - 1:
            start = remaining.pop()
        before, length, after = x.shape[:start], prod(x.shape[start:stop]), x.shape[stop:]
        result = x.type.with_shape(before + after)
        if length == 0:
            x = full(result, kind == "prod")
        elif length == 1:
            x = reshape(x, result.shape)
        elif kind == "prod" and is_complex(x.dtype):
            x = reshape(_product_by_halves(reshape(x, (*before, length, *after)), start), result.shape)
        else:
            x = connect(REDUCE, (reshape(x, (*before, length, *after)),), (kind, start), result)
    return x


def _product_by_halves(x: Node, axis: int) -> Node:
    """A kernel reduces one real number at a time, but a complex product mixes two."""
    while (length := x.shape[axis]) > 1:
        half = length // 2
        paired = ew.multiply(slice_axis(x, axis, 0, half), slice_axis(x, axis, half, 2 * half))
        x = concat([paired, slice_axis(x, axis, length - 1, length)], axis) if length % 2 else paired
    return x


def unreduced(reduced: Node, x: Node, axis: int) -> Node:
    """Repeated along the axis of `x` that it lacks."""
    return broadcast(expand(reduced, axis), x.shape)


def _product_of_others(x: Node, axis: int) -> Node:
    """Built from multiplications alone, so that derivatives of every order are right at zeros."""
    length = x.shape[axis]
    if length == 1:
        return full(x.type, 1)
    if length % 2:
        x = concat([x, full(slice_axis(x, axis, 0, 1).type, 1)], axis)
    half = x.shape[axis] // 2
    low, high = slice_axis(x, axis, 0, half), slice_axis(x, axis, half, 2 * half)
    others = _product_of_others(ew.multiply(low, high), axis)
    return slice_axis(concat([ew.multiply(others, high), ew.multiply(others, low)], axis), axis, 0, length)


def loses(kind: str, x: Node, extreme: Node) -> Node:
    """Whether `x` has no part in its "max" or "min". Nothing loses to NaN, so a derivative does not hide one."""
    return ew.less(x, extreme) if kind == "max" else ew.less(extreme, x)


def tie_share(extreme: Node, winners: Node) -> Node:
    return ew.select(ew.equal(extreme, extreme), ew.divide(1, winners), nan)


def hazard_by_kind(kind: str, *params: object) -> int:
    return MULTIPLIES if kind in ("prod", "affine") else HARMLESS


def _weighted(incoming: Partial, op: Applied) -> Partial:
    """`incoming`, which has the input's shape, times each element's partial derivative."""
    (x,), (kind, axis), (need,) = op.inputs, op.params, op.needs
    if kind == "sum":
        return incoming
    wide = moved(ew.widen, incoming)
    if kind == "prod":
        return ew.converted(ew.chain(wide, _product_of_others(ew.widen(x), axis), need), x.dtype)
    is_loser = loses(kind, x, unreduced(op.out, x, axis))
    share = tie_share(op.out, reduce("sum", ew.select(is_loser, 0, full(ew.widen(x).type, 1)), [axis]))
    return ew.converted(ew.dropped(is_loser, ew.chain(wide, unreduced(share, x, axis), need), need), x.dtype)


def _jvp(op: Applied, tangents: Sequence[Partial]) -> Partial:
    return moved(lambda x: reduce("sum", x, [op.params[1]]), _weighted(tangents[0], op))


def _vjp(op: Applied, cotangent: Partial, wanted: Flags) -> MarkedPartials:
    return [_weighted(moved(lambda x: unreduced(x, op.inputs[0], op.params[1]), cotangent), op)]


def _read_reduce(fields: Fields, x: Node) -> Node:
    return reduce(fields.choice("kind", REDUCTIONS), x, [fields.axis(x)])


REDUCE = Primitive(
    "reduce",
    jvp=_jvp,
    vjp=_vjp,
    takes_marks=True,
    hazard=hazard_by_kind,
    batch=lambda op: reduce(op.params[0], op.inputs[0], [op.params[1] + 1]),
    costly=True,
    schema=OpSchema("reduce", 1, _read_reduce, "kind axis"),
)
