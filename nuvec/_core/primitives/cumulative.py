"""Running sums, products, maxima and minima along an axis, in the order that `nuvec._core.scalar.orders` fixes.

Their derivatives are linear recurrences, which are one more kind of the same scan. Nothing is divided by an element,
so derivatives of every order are right at zeros.
"""

from __future__ import annotations

from functools import partial
from functools import reduce as fold
from math import inf, prod

from nuvec._core.base.dtypes import int32
from nuvec._core.graph.node import Node, apply, apply_multi, outputs
from nuvec._core.graph.primitive import Applied, Flags, MarkedPartials, Nodes, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require_alike
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.indexing import positions_along
from nuvec._core.primitives.reductions import REDUCTIONS, hazard_by_kind, loses, reduce, tie_share
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import broadcast, concat, expand, reshape, slice_axis, window, with_batch
from nuvec._core.primitives.zeros import Marked, Partial, is_structural, moved, unmarked
from nuvec._core.scalar.orders import SCAN_GROUP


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
    if length > SCAN_GROUP:
        of_totals = words[0].type.with_shape((outer, (length - 1) // SCAN_GROUP, inner))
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


def _factors(op: Applied) -> Node | None:
    """Tangents follow `d[i] = d[i - 1] * factors[i] + terms[i]`, before ties share them. None is 1."""
    kind, axis = op.params
    if kind in ("max", "min"):
        return ew.cast(ew.invert(loses(kind, delayed(op.out, axis, 0), op.out)), op.out.dtype)
    return None if kind == "sum" else op.inputs[0]


def _term(op: Applied, index: int, incoming: Partial, need: int) -> Partial:
    """`incoming` times the slope of a step's result by one of its inputs."""
    kind, axis = op.params
    if kind in ("max", "min"):
        return ew.dropped(loses(kind, op.inputs[0], op.out), incoming, need)
    if kind == "sum" or index == 1:
        return incoming
    return ew.chain(incoming, delayed(op.out, axis, kind == "prod"), need)


def _shared(op: Applied, incoming: Partial, need: int) -> Partial:
    """Split among the elements that tie for a running maximum or minimum."""
    kind, axis = op.params
    if kind not in ("max", "min") or (stays := _factors(op)) is None:
        return incoming
    wins = ew.cast(ew.invert(loses(kind, op.inputs[0], op.out)), stays.dtype)
    return ew.chain(incoming, tie_share(op.out, accumulate("affine", axis, stays, wins)), need)


def _recurrence(op: Applied, factors: Node | None, terms: Partial, need: int) -> Partial:
    kind, axis = op.params
    if factors is None:
        return moved(lambda x: accumulate("sum", axis, x), terms)
    total = accumulate("affine", axis, factors, unmarked(terms))
    if not (need and isinstance(terms, Marked)):
        return total
    live = ew.select(is_structural(terms), 0, full(total.type, 1))
    reached = accumulate("affine", axis, factors, live) if kind in ("max", "min") else accumulate("max", axis, live)
    return ew.dropped(ew.equal(reached, 0), total, need)


def _jvp(op: Applied, tangents: MarkedPartials) -> Partial:
    (need,) = op.needs
    terms = fold(ew.added, [_term(op, index, x, need) for index, x in enumerate(tangents) if x is not None])
    return _shared(op, _recurrence(op, _factors(op), terms, need), need)


def _vjp(op: Applied, cotangent: Partial, wanted: Flags) -> MarkedPartials:
    (kind, axis), factors = op.params, _factors(op)
    need, turn = max(hazard_by_kind(kind), *op.needs), partial(backwards, axis=axis)
    terms = moved(turn, _shared(op, cotangent, need))
    total = moved(turn, _recurrence(op, factors and delayed(turn(factors), axis, 0), terms, need))
    return [_term(op, index, total, op.needs[index]) if flag else None for index, flag in enumerate(wanted)]


def _read_accumulate(fields: Fields, *inputs: Node) -> Node:
    require_alike(inputs, "f" if inputs[1:] else "biuf")
    kind = fields.choice("kind", ("affine",) if inputs[1:] else REDUCTIONS)
    return accumulate(kind, fields.axis(inputs[0]), *inputs)


ACCUMULATE = Primitive(
    "accumulate",
    expand=_expand,
    jvp=_jvp,
    vjp=_vjp,
    takes_marks=True,
    hazard=hazard_by_kind,
    batch=lambda op: accumulate(op.params[0], op.params[1] + 1, *with_batch(op)),
    costly=True,
    schema=OpSchema("accumulate", range(1, 3), _read_accumulate, "kind axis"),
)

# One level of the scan, along the middle one of three axes. Params: the kind, the words of an element, and whether to
# give only the totals of all groups but the last. After the elements may come the scanned totals.
SCAN_GROUPS = Primitive("accumulate", multi=True, kernels="cumulative", costly=True)
