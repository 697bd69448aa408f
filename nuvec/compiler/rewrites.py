"""Local rewrites into forms that fuse or run better. None changes a bit."""

from __future__ import annotations

from collections.abc import Callable

from nuvec.base.dtypes import is_inexact, is_native
from nuvec.graph.node import Node, connect
from nuvec.graph.primitive import Nodes, Partials, Primitive
from nuvec.graph.tape import Equation, keep_effect
from nuvec.primitives import elementwise as ew
from nuvec.primitives.indexing import SCATTER
from nuvec.primitives.matmul import MATMUL
from nuvec.primitives.reductions import REDUCE, reduce
from nuvec.primitives.sources import CONSTANT, zeros
from nuvec.primitives.views import BROADCAST, broadcast, concat, expand, reshape, slice_axis
from nuvec.scalar.orders import REDUCE_BLOCK


def rewrite(equation: Equation, inputs: Nodes) -> Node | None:
    rule = _before_broadcast if equation.prim.scalar is not None else _RULES.get(equation.prim)
    return rule(equation, inputs) if rule and is_native(equation.types[0].dtype) else None


def _before_broadcast(equation: Equation, inputs: Nodes) -> Node | None:
    """An op on nothing but broadcast values is done once, on the small ones."""
    if any(x.prim not in (BROADCAST, CONSTANT) for x in inputs) or equation.types[0].size == 0:
        return None
    shapes = {x.inputs[0].shape for x in inputs if x.prim is BROADCAST}
    if len(shapes) != 1:
        return None
    (shape,) = shapes
    small = [x.inputs[0] if x.inputs else connect(CONSTANT, (), x.params, x.type.with_shape(shape)) for x in inputs]
    result = equation._replace(types=(equation.types[0].with_shape(shape),)).bind(small)
    return broadcast(result, equation.types[0].shape)


def _reduce_by_blocks(equation: Equation, inputs: Nodes) -> Node | None:
    (x,), (kind, axis) = inputs, equation.params
    if x.shape[axis] <= REDUCE_BLOCK:
        return None
    while x.shape[axis] > REDUCE_BLOCK:
        length = x.shape[axis]
        blocks, whole = length // REDUCE_BLOCK, length - length % REDUCE_BLOCK
        blocked = reshape(slice_axis(x, axis, 0, whole), (*x.shape[:axis], blocks, REDUCE_BLOCK, *x.shape[axis + 1 :]))
        parts = [reduce(kind, blocked, [axis + 1])]
        if whole < length:
            parts.append(expand(reduce(kind, slice_axis(x, axis, whole, length), [axis]), axis))
        x = concat(parts, axis)
    return reduce(kind, x, [axis])


def _outer_product(equation: Equation, inputs: Nodes) -> Node | None:
    (a, b), (result,) = inputs, equation.types
    if a.shape[-1] != 1:
        return None
    return ew.fma(broadcast(a, result.shape), broadcast(b, result.shape), zeros(result))


_RULES: dict[Primitive, Callable[[Equation, Nodes], Node | None]] = {REDUCE: _reduce_by_blocks, MATMUL: _outer_product}


def can_make_nan(prim: Primitive) -> bool:
    """Whether the op computes, rather than moves or picks, its results."""
    computes = bool(prim.scalar or prim.expand or prim.host or prim.kernels) and prim not in (ew.SELECT, ew.BITCAST)
    return computes or prim in (REDUCE, MATMUL, SCATTER) or prim.name == "kernel"


def watch_for_nans(equation: Equation, results: Partials) -> None:
    """Add a check, in program order, after an op that was made inside `nv.debug.nans()`."""
    if equation.origin is None or not can_make_nan(equation.prim):
        return
    for result in results:
        if result is not None and is_inexact(result.dtype):
            re, im = ew.real(result), ew.imag(result)  # it is too late for an op that must be expanded
            valid = ew.bitwise_and(ew.equal(re, re), ew.equal(im, im)) if re is not result else ew.equal(re, re)
            keep_effect(ew.check(valid, valid, valid, equation.origin.nan_failure(equation.name)))
