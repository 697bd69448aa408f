"""Code that nuvec did not generate: Python callbacks, and messages between ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from nuvec._core.base.errors import TraceError
from nuvec._core.control.loop import map_examples
from nuvec._core.graph.node import apply_multi, outputs
from nuvec._core.graph.primitive import Applied, Batched, MultiBatch, Primitive
from nuvec._core.walks.batching import made_mapped


@attrs.frozen(eq=False)
class HostFunction:
    """The function of a `pure_callback`. `run` takes the result types and the values, and checks what it gives."""

    __wrapped__: Any = attrs.field(alias="function")  # `compile` does not guard what it reads
    run: Callable[..., Sequence[Any]]
    vmap_method: str | None
    line: str


def _no_host_rule(op: Applied, *partials: Any) -> Any:
    fix = "call it in an nv.custom_function with a .jvp or .vjp rule, or pass nv.stop_gradient(x) if none is meant"
    raise TraceError("pure_callback", f"a Python function has no derivative; {fix}", op.params[0].line)


def _batch_host(op: Batched) -> MultiBatch:
    if (method := op.params[0].vmap_method) in (None, "sequential"):
        return map_examples(PURE_CALLBACK, op)
    every = [True] * len(op.inputs)
    inputs = made_mapped(op.inputs, op.mapped, every, op.size if method == "broadcast_all" else 1)
    node = apply_multi(PURE_CALLBACK, inputs, op.params, [array_type.stacked(op.size) for array_type in op.types])
    return MultiBatch(node, outputs(node), [True] * len(op.types))


def _batch_exchange(op: Batched) -> MultiBatch:
    mapped = list(op.mapped[: len(op.types)])
    types = [t.stacked(op.size) if flag else t for t, flag in zip(op.types, mapped, strict=True)]
    node = apply_multi(EXCHANGE, op.inputs, (op.params[0].batched(),), types)
    return MultiBatch(node, outputs(node), mapped)


# params: (a function of NumPy arrays,). No results.
CALLBACK: Primitive = Primitive(
    "callback", multi=True, batch=lambda op: map_examples(CALLBACK, op), unsaved_as="a callback"
)
# params: (a HostFunction,).
PURE_CALLBACK: Primitive = Primitive(
    "pure_callback",
    multi=True,
    host=lambda types, *rest: rest[-1].run(types, *rest[:-1]),
    jvp=_no_host_rule,
    vjp=_no_host_rule,
    batch=_batch_host,
    costly=True,
    unsaved_as="a callback",
)
# params: (a `distributed.exchange.Exchange`,). The input of a `recv`, if any, only tells `vmap` whether it is mapped.
EXCHANGE: Primitive = Primitive(
    "exchange",
    multi=True,
    once=True,
    batch=_batch_exchange,
    host=lambda types, *rest: rest[-1].run(types, rest[:-1]),
    unsaved_as="a collective",
)
