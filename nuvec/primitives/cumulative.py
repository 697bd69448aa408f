"""Running sums, products, maxima and minima along an axis, in the order that `nuvec.scalar.running` fixes.

Their derivatives are linear recurrences, which are one more kind of the same scan. Nothing is divided by an element,
so derivatives of every order are right at zeros.
"""

from __future__ import annotations

from functools import reduce as fold
from math import inf, prod

from nuvec.base.dtypes import int32
from nuvec.graph.node import Node, apply, apply_multi, outputs
from nuvec.graph.primitive import Applied, Flags, Nodes, Partials, Primitive
from nuvec.primitives import elementwise as ew
from nuvec.primitives.indexing import positions_along
from nuvec.primitives.reductions import reduce
from nuvec.primitives.sources import full
from nuvec.primitives.views import broadcast, concat, expand, reshape, slice_axis, window, with_batch
from nuvec.scalar.running import GROUP


def accumulate(kind: str, axis: int, *inputs: Node) -> Node:
    """The running sum, prod, max or min of one input, or for "affine" `h[i] = h[i - 1] * factors[i] + terms[i]`."""
    last = inputs[-1]
    return last if last.type.size == 0 or last.shape[axis] == 1 else apply(ACCUMULATE, inputs, (kind, axis), last.type)


def backwards(x: Node, axis: int) -> Node:
    if x.type.size == 0:
        return x
    starts = tuple(extent - 1 if a == axis else 0 for a, extent in enumerate(x.shape))
    return window(x, starts, tuple(-1 if a == axis else 1 for a in range(x.ndim)), x.shape)


def with_first(x: Node, axis: int, first: float) -> Node:
    return concat([full(x.type.with_shape((*x.shape[:axis], 1, *x.shape[axis + 1 :])), first), x], axis)


def delayed(x: Node, axis: int, first: float) -> Node:
    """Each element's predecessor."""
    return with_first(slice_axis(x, axis, 0, x.shape[axis] - 1), axis, first) if x.type.size else x


def _scanned(kind: str, words: Nodes, kept: int) -> list[Node]:
    """The last `kept` words of the scan."""
    outer, length, inner = words[0].shape
    carries: Nodes = []
    if length > GROUP:
        of_totals = words[0].type.with_shape((outer, (length - 1) // GROUP, inner))
        totals = outputs(apply_multi(SCAN_GROUPS, words, (kind, len(words), True), [of_totals] * len(words)))
        carries = _scanned(kind, totals, len(words))
    return outputs(apply_multi(SCAN_GROUPS, [*words, *carries], (kind, len(words), False), [words[0].type] * kept))


def _tamed(x: Node) -> Node:
    """Finite factors after a zero become 1 or -1, or a part of the product might overflow and turn that zero to NaN."""
    places = positions_along(1, x.shape, x.device)
    first_zero = reduce("min", ew.select(ew.equal(x, 0), places, x.shape[1]), [1])
    is_after, size = ew.less(broadcast(expand(first_zero, 1), x.shape), places), ew.absolute(x)
    return ew.select(ew.bitwise_and(is_after, ew.bitwise_and(ew.less(1, size), ew.less(size, inf))), ew.sign(x), x)


def _expand(inputs: Nodes, kind: str, axis: int) -> Nodes:
    shape, dtype, _ = inputs[0].type
    wide = dtype if dtype.itemsize >= 4 else int32
    words = [ew.cast(reshape(x, (prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :]))), wide) for x in inputs]
    (result,) = _scanned(kind, [_tamed(words[0])] if kind == "prod" and wide.kind == "f" else words, 1)
    return [reshape(result, shape)]


def _linearized(op: Applied) -> tuple[Node | None, list[Node | None], Node | None]:
    """Factors, weights and a divisor such that `d[i] = d[i - 1] * factors[i] + sum(weights[i] * tangents[i])`,
    divided by the divisor, is the result's tangent. None is 1."""
    (kind, axis), x = op.params, op.inputs[0]
    if kind == "sum":
        return None, [None], None
    if kind == "prod":
        return x, [delayed(op.out, axis, 1)], None
    if kind == "affine":
        return x, [delayed(op.out, axis, 0), None], None
    stays, wins = (ew.cast(ew.equal(op.out, other), x.dtype) for other in (delayed(op.out, axis, 0), x))
    return stays, [wins], ew.maximum(accumulate("affine", axis, stays, wins), 1)  # ties share


def _weighted(x: Node, weight: Node | None) -> Node:
    return x if weight is None else ew.scale(x, weight)


def _jvp(op: Applied, tangents: Partials) -> Node:
    (factors, weights, divisor), axis = _linearized(op), op.params[1]
    terms = fold(ew.add, [_weighted(x, weight) for x, weight in zip(tangents, weights, strict=True) if x is not None])
    total = accumulate("sum", axis, terms) if factors is None else accumulate("affine", axis, factors, terms)
    return total if divisor is None else ew.divide(total, divisor)


def _vjp(op: Applied, cotangent: Node, wanted: Flags) -> Partials:
    (factors, weights, divisor), axis = _linearized(op), op.params[1]
    terms = backwards(cotangent if divisor is None else ew.divide(cotangent, divisor), axis)
    if factors is None:
        total = accumulate("sum", axis, terms)
    else:
        total = accumulate("affine", axis, delayed(backwards(factors, axis), axis, 0), terms)
    pairs = zip(weights, wanted, strict=True)
    return [_weighted(backwards(total, axis), weight) if is_wanted else None for weight, is_wanted in pairs]


ACCUMULATE = Primitive(
    "accumulate",
    expand=_expand,
    jvp=_jvp,
    vjp=_vjp,
    batch=lambda op: accumulate(op.params[0], op.params[1] + 1, *with_batch(op)),
    costly=True,
)

# One level of the scan, along the middle one of three axes. Params: the kind, the words of an element, and whether to
# give only the totals of all groups but the last. After the elements may come the scanned totals.
SCAN_GROUPS = Primitive("accumulate", multi=True, kernels="cumulative", costly=True)
