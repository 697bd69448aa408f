"""A collective's nodes. Reverse mode gives the gradient of the sum of all ranks' losses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nuvec._core.base.dtypes import bool_
from nuvec._core.control.foreign import EXCHANGE
from nuvec._core.control.lists import filled, present, spread
from nuvec._core.control.once import Derivative, with_derivative
from nuvec._core.graph.node import Node, Type, apply_multi, outputs
from nuvec._core.graph.primitive import Flags, Nodes, Partials
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.sources import full
from nuvec._runtime.evaluate import emit_effect
from nuvec.distributed.exchange import Exchange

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
