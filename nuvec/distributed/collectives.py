"""The ops that communicate. They raise at the call even where errors are deferred, since other ranks are waiting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

from nuvec._core.base.context import context
from nuvec._core.base.devices import Device, Stream
from nuvec._core.base.dtypes import bool_, is_complex, is_inexact
from nuvec._core.base.errors import InvalidValueError, TraceError
from nuvec._core.control.foreign import EXCHANGE
from nuvec._core.control.lists import filled, present, spread
from nuvec._core.control.once import Derivative, Refusal, with_derivative
from nuvec._core.graph.node import Node, Type, apply_multi, outputs
from nuvec._core.graph.primitive import Flags, Nodes, Partials
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.elementwise import needs_real
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import reshape
from nuvec._core.walks.activity import differentiating_scope
from nuvec._frontend.arrays.arguments import ShapeLike, as_dtype, as_int, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, Param, wrap
from nuvec._frontend.arrays.failures import errors_of, on_stream
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.transforms.bodies import NUMBERS
from nuvec._frontend.trees.flat import Flat
from nuvec._runtime.evaluate import emit_effect
from nuvec.distributed.exchange import Exchange
from nuvec.distributed.groups import Group, as_group

__all__ = [
    "all_gather", "all_max", "all_min", "all_sum", "average_gradients", "broadcast", "recv", "recv_like", "send",
    "sum_scatter",
]  # fmt: skip

# Reverse mode gives the gradient of the sum of all ranks' losses.
_ADJOINTS = {"gather": "scatter", "scatter": "gather", "broadcast": "sum"}  # the others are their own


def exchanged(exchange: Exchange, inputs: Nodes, types: Sequence[Type] | None = None) -> list[Node]:
    """Runs now, or in its turn in the trace that is being made."""
    node = apply_multi(EXCHANGE, inputs, (exchange,), _result_types(exchange, inputs) if types is None else types)
    emit_effect(node)
    results = outputs(node)
    if types is not None or not any(x.scopes or x.from_param for x in inputs):
        return results
    return outputs(with_derivative(_Derivative(exchange), inputs, results))


def _result_types(exchange: Exchange, inputs: Nodes) -> list[Type]:
    if exchange.kind not in ("gather", "scatter"):
        return [x.type for x in inputs]
    shape, axis, size = list(inputs[0].shape), exchange.axis, exchange.group.size()
    shape[axis] = shape[axis] * size if exchange.kind == "gather" else shape[axis] // size
    return [inputs[0].type.with_shape(shape)]


class _Derivative(NamedTuple):
    """Its collectives have names of their own, so that one rank's is never paired with another's next op."""

    exchange: Exchange

    def _apply(self, kind: str, which_pass: str, partials: Partials) -> Partials:
        flags, name = present(partials), f"{which_pass} of {self.exchange.name}"
        paths = tuple(path for path, flag in zip(self.exchange.paths, flags, strict=False) if flag)
        exchange = self.exchange._replace(kind=kind, name=name, paths=paths, remarks=())
        return spread(exchanged(exchange, [x for x in partials if x is not None]) if any(flags) else [], flags)

    def jvp(self, inputs: Nodes, results: Nodes, tangents: Partials) -> Partials:
        if self.exchange.kind not in ("max", "min"):
            return self._apply(self.exchange.kind, "the forward-mode derivative", tangents)
        (tangent,), won = filled(tangents, [inputs[0].type], [True]), _won(inputs[0], results[0])
        return [
            self._shared("the forward-mode derivative", ew.select(ew.equal(won, 0), 0, ew.widen(tangent)), won, tangent)
        ]

    def vjp(self, inputs: Nodes, results: Nodes, cotangents: Partials, wanted: Flags) -> Partials:
        kind = self.exchange.kind
        cotangents = [x if flag else None for x, flag in zip(cotangents, wanted, strict=True)]
        if kind in ("max", "min"):
            (cotangent,), won = filled(cotangents, [inputs[0].type], [True]), _won(inputs[0], results[0])
            share = self._shared("the backward pass", ew.widen(cotangent), won, cotangent)
            return [ew.select(ew.equal(won, 0), 0, share)]
        pulled = self._apply(_ADJOINTS.get(kind, kind), "the backward pass", cotangents)
        if kind != "broadcast":
            return pulled
        is_root = self.exchange.group.rank() == self.exchange.peer
        # The other ranks keep the sum in their graphs, since a further derivative must find it on every rank.
        return [x and ew.select(full(x.type.with_dtype(bool_), is_root), x, 0) for x in pulled]

    def _shared(self, which_pass: str, partial: Node, won: Node, like: Node) -> Node:
        """The sum over ranks, split evenly among those that tie, as `nv.max` does."""
        total, winners = filled(self._apply("sum", which_pass, [partial, won]), [won.type] * 2, [True] * 2)
        return ew.cast(ew.divide(total, winners), like.dtype)

    def batched(self, inputs: Flags, results: Flags, size: int) -> tuple[Derivative, Flags, Flags]:
        mapped = [a or b for a, b in zip(inputs, results, strict=True)]
        return _Derivative(self.exchange.batched()), mapped, mapped


def _won(x: Node, result: Node) -> Node:
    """1 where this rank holds the result, which a NaN does, and else 0."""
    x, result = ew.widen(x), ew.widen(result)
    return ew.select(ew.bitwise_or(ew.equal(x, result), ew.not_equal(x, x)), full(x.type, 1), 0)


P = ParamSpec("P")
T = TypeVar("T")
Place = Stream | Device | None

_BUCKET_BYTES = 32 << 20
_NOT_ACROSS_RANKS = Refusal(
    "send",
    "no derivative flows to another rank; send nv.stop_gradient(x), or send outside of the transform and pass what "
    "comes back to nv.vjp's pullback",
)


def _op(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def guarded(*args: P.args, **options: P.kwargs) -> T:
        with errors_of(function.__name__), context.holding("defer_errors", False), on_stream(options.get("stream")):
            return function(*args, **options)

    return context.restoring(guarded)


def _collective(kind: str, name: str, x: Node, group: Group | None) -> Array:
    group = as_group(group)
    if kind in ("max", "min") and is_complex(x.dtype):
        raise needs_real(x.dtype)
    return wrap(x if group.size() == 1 else exchanged(Exchange(kind, name, group), [x])[0])


@_op
def all_sum(x: ArrayLike, *, group: Group | None = None, stream: Place = None) -> Array:
    """The sum of the ranks' `x`, in `x`'s dtype and with the same bits on every rank.

    Those are the bits of `nv.sum` over the stacked arrays. A sum of bools is their "or".

    >>> nv.distributed.all_sum(nv.array([1.0, 2.0]))
    array([1., 2.], dtype=float32)
    """
    return _collective("sum", "all_sum", as_node(x), group)


@_op
def all_max(x: ArrayLike, *, group: Group | None = None, stream: Place = None) -> Array:
    """The largest of the ranks' `x`, element by element. A NaN wins.

    >>> nv.distributed.all_max(nv.array([1, 5]))
    array([1, 5], dtype=int64)
    """
    return _collective("max", "all_max", as_node(x), group)


@_op
def all_min(x: ArrayLike, *, group: Group | None = None, stream: Place = None) -> Array:
    """The smallest of the ranks' `x`, element by element. A NaN wins.

    >>> nv.distributed.all_min(nv.array([1, 5]))
    array([1, 5], dtype=int64)
    """
    return _collective("min", "all_min", as_node(x), group)


@_op
def all_gather(x: ArrayLike, *, group: Group | None = None, stream: Place = None) -> Array:
    """The ranks' `x`, joined along the first axis in the order of the ranks. Shape () counts as (1,).

    >>> nv.distributed.all_gather(nv.distributed.init().rank())
    array([0], dtype=int64)
    """
    node = as_node(x)
    return _collective("gather", "all_gather", node if node.shape else reshape(node, (1,)), group)


@_op
def sum_scatter(x: ArrayLike, *, group: Group | None = None, stream: Place = None) -> Array:
    """This rank's part of `all_sum(x)`, which is cut along its first axis into equal parts.

    >>> nv.distributed.sum_scatter(nv.ones((6, 2))).shape  # (2, 2) on each of three ranks
    (6, 2)
    """
    node, size = as_node(x), as_group(group).size()
    if not node.shape or node.shape[0] % size:
        raise InvalidValueError("", f"the first axis of shape {node.shape} cannot be cut into {size} equal parts")
    return _collective("scatter", "sum_scatter", node, group)


def _rank_in(group: Group, rank: int, what: str) -> int:
    number = as_int(rank, what)
    if not 0 <= number < group.size():
        raise InvalidValueError("", f"{what}={number} is no rank of a group of {group.size()}")
    return number


def _between_two(kind: str, group: Group | None, rank: int, what: str) -> Exchange:
    group = as_group(group)
    if (peer := _rank_in(group, rank, what)) == group.rank():
        raise InvalidValueError("", f"{what}={peer} is this rank itself, in a group of {group.size()}")
    return Exchange(kind, kind, group, peer)


@_op
def send(x: ArrayLike, dst: int, *, group: Group | None = None, stream: Place = None) -> Array:
    """Send `x` to the rank `dst`, and give `x`. It waits until that rank calls `recv`, or `send`.

    So all ranks of a ring may send first; then only `recv` reports a wrong shape or dtype.
    """
    node = as_node(x)
    if differentiating_scope(node) is not None:
        raise TraceError(*_NOT_ACROSS_RANKS)
    exchanged(_between_two("send", group, dst, "dst"), [node], [])
    return wrap(outputs(with_derivative(_NOT_ACROSS_RANKS, [node], [node]))[0] if node.scopes else node)


@_op
def recv(shape: ShapeLike, dtype: Any, src: int, *, group: Group | None = None, stream: Place = None) -> Array:
    """The next array that the rank `src` sends, which must have this shape and dtype."""
    array_type = Type(as_shape(shape), as_dtype(dtype), context.settings.device)
    return wrap(exchanged(_between_two("recv", group, src, "src"), [], [array_type])[0])


@_op
def recv_like(x: ArrayLike, src: int, *, group: Group | None = None, stream: Place = None) -> Array:
    """`recv` with the shape, dtype and device of `x`. Under `vmap` it is mapped if `x` is."""
    node = as_node(x)
    like = [node] if any(scope.abstract for scope in node.scopes) else []
    return wrap(exchanged(_between_two("recv", group, src, "src"), like, [node.type])[0])


@_op
def broadcast(x: T, root: int = 0, *, group: Group | None = None, stream: Place = None) -> T:
    """A copy of the array or tree `x` that has the arrays of the rank `root`.

    Every rank passes a tree of the same structure, shapes and dtypes, with the same Python numbers and strings.

    >>> nv.distributed.broadcast({"step": nv.array(7)}, root=0)
    {'step': array(7, dtype=int64)}
    """
    group, flat = as_group(group), _flat(x, "broadcast")
    fixed = _python_values(x, (*NUMBERS, str), in_modules=True)
    exchange = Exchange("broadcast", "broadcast", group, _rank_in(group, root, "root"), remarks=fixed)
    return _over_tree(exchange, flat, [True] * len(flat.leaves), _BUCKET_BYTES)  # type: ignore[no-any-return]


@_op
def average_gradients(
    gradients: T, group: Group | None = None, all_reduce_size: int = _BUCKET_BYTES, communication_stream: Place = None
) -> T:
    """A like tree with the mean over the ranks of each float array. Frozen, integer and bool leaves stay as they are.

    Arrays travel together in buckets of up to `all_reduce_size` bytes, which changes no bit of the result.

    >>> nv.distributed.average_gradients({"w": nv.ones(2)})
    {'w': array([1., 1.], dtype=float32)}
    """
    with on_stream(communication_stream):
        flat, limit = _flat(gradients, "average_gradients"), as_int(all_reduce_size, "all_reduce_size")
        chosen = [is_inexact(as_node(x).dtype) and not (isinstance(x, Param) and x.frozen) for x in flat.leaves]
        fixed = _python_values(gradients, (float, complex), in_modules=False)
        exchange = Exchange("mean", "average_gradients", as_group(group), remarks=fixed)
        return _over_tree(exchange, flat, chosen, limit)  # type: ignore[no-any-return]


def _flat(tree: Any, op_name: str) -> Flat:
    return Flat(wrap(as_node(tree)) if tree.__class__ in NUMBERS else tree, op_name)


def _python_values(tree: Any, classes: tuple[type, ...], *, in_modules: bool) -> tuple[str, ...]:
    """Those inside a tree do not travel, so ranks that differ in them must be told."""
    flat = Flat(tree, "", numbers=classes)
    leaves = zip(flat.paths, flat.leaves, flat.in_module, strict=True)
    found = [(path, x) for path, x, is_inside in leaves if type(x) in classes and (in_modules or not is_inside)]
    return tuple(f"the Python value {path} = {x!r}" for path, x in found if x is not tree)


def _over_tree(exchange: Exchange, flat: Flat, chosen: Flags, limit: int) -> Any:
    nodes = [as_node(leaf) for leaf in flat.leaves]
    if exchange.group.size() > 1:
        buckets = _buckets(nodes, chosen, limit)
        remarks = (*exchange.remarks, f"a tree of {sum(chosen)} array(s) in {len(buckets)} bucket(s)")
        if not buckets:  # the other ranks' trees may not be empty
            exchanged(exchange._replace(paths=("no arrays, only",), remarks=remarks), [as_node(0.0)])
        for places in buckets:
            bucket = exchange._replace(paths=tuple(flat.paths[place] for place in places), remarks=remarks)
            for place, result in zip(places, exchanged(bucket, [nodes[place] for place in places]), strict=True):
                nodes[place] = result
    return flat.rebuilt(nodes)


def _buckets(nodes: Sequence[Node], chosen: Flags, limit: int) -> list[list[int]]:
    """Places of arrays with one dtype and device. An array above the limit goes alone."""
    buckets: list[list[int]] = []
    latest: dict[Type, tuple[list[int], int]] = {}
    for place, node in enumerate(nodes):
        if chosen[place]:
            sort = node.type.with_shape(())
            bucket, nbytes = latest.get(sort, ([], 0))
            if not bucket or nbytes + node.type.nbytes > limit:
                bucket, nbytes = [], 0
                buckets.append(bucket)
            bucket.append(place)
            latest[sort] = bucket, nbytes + node.type.nbytes
    return buckets
