"""Stands between a trace and the handles that were there before it, so that those are never touched."""

from __future__ import annotations

from nuvec._core.graph.node import Node, placeholder
from nuvec._core.graph.scope import Scope
from nuvec._frontend.arrays.handle import Handle


class Recorder:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.inputs: dict[int, tuple[Handle, Node]] = {}  # by the handle's id
        self.arguments: dict[int, Node] = {}  # the placeholders of the arguments, likewise
        self.writes: dict[int, tuple[Handle, Node]] = {}

    def read(self, handle: Handle) -> Node:
        if getattr(handle, "_born", 0) > self.scope.start or handle._node.error is not None:
            return handle._node
        known = self.writes.get(id(handle)) or self.inputs.get(id(handle))
        if known is None:
            known = self.inputs[id(handle)] = handle, placeholder(self.scope, handle._node.type)
        return known[1]

    def write(self, handle: Handle, node: Node) -> None:
        self.writes[id(handle)] = handle, node

    def as_arguments(self) -> dict[Node, Node]:
        """For each captured array that this call also got as an argument, the argument's placeholder."""
        return {node: self.arguments[key] for key, (_, node) in self.inputs.items() if key in self.arguments}

    def latest(self, handle: Handle) -> Node:
        """Changes exactly when the handle is written, and counts as no read."""
        return self.writes[id(handle)][1] if id(handle) in self.writes else handle._node
