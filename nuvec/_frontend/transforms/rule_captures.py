"""A custom rule may run after the trace whose arrays it names has ended, so those arrays travel with the op."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from nuvec._core.base.context import context
from nuvec._core.graph.node import Node
from nuvec._core.graph.scope import innermost_abstract
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.handle import Handle
from nuvec._frontend.transforms.compiling.names import direct_names
from nuvec._frontend.trees.flat import leaves_within


def traced_captures(rules: Iterable[Any]) -> list[Array]:
    """The traced arrays that the rules name directly."""
    if innermost_abstract() is None:
        return []
    named = leaves_within([name.value() for rule in rules for name in direct_names(rule)])
    return [x for x in dict.fromkeys(named) if any(scope.abstract and scope.is_open for scope in x._node.scopes)]


def standing_in(handles: Sequence[Handle], nodes: Sequence[Node | None]) -> AbstractContextManager[None]:
    """In this block each handle that has a node reads as that node."""
    if not handles:
        return nullcontext()
    known = {id(handle): node for handle, node in zip(handles, nodes, strict=True) if node is not None}
    return context.holding("recorder", _StandIns(known, context.recorder))


class _StandIns:
    """Takes the place of compile's recorder, if there is one, and passes the other reads on to it."""

    scope = None  # no trace records the writes of a rule

    def __init__(self, nodes: dict[int, Node], outer: Any) -> None:
        self._nodes, self._outer = nodes, outer

    def read(self, handle: Handle) -> Node:
        return self._nodes.get(id(handle)) or (self._outer.read(handle) if self._outer else handle._node)
