"""A recipe is a copy of the ops behind a variable, without their values. It keeps no graph and no leaf alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import reduce
from operator import attrgetter, or_

from nuvec.arrays.handle import Handle
from nuvec.arrays.trainable import store_of
from nuvec.graph.node import Node, Type
from nuvec.graph.param_history import version_of
from nuvec.graph.scope import VARIABLES
from nuvec.graph.variables import Draws

sources: dict[int, Source] = {}  # by the leaf's id
parameters: dict[int, Source] = {}  # those that are no inputs


class Step(Node):
    """An op of a recipe. Its inputs are steps, `Source`s and constants."""

    next_op = 0  # of a callback: the serial of the first variable that was made after it


class Source(Node):
    """A leaf of recipes. An input is one that `tracked` made."""

    def __init__(self, leaf: Handle, kind: Type) -> None:
        key, store = id(leaf), store_of(leaf)
        self.type, self.value, self.ready = kind, None, None
        self.is_input = store is not None and store is not leaf and store.frozen
        self.handle = weakref.ref(leaf, lambda _: (sources.pop(key, None), parameters.pop(key, None)))
        self.version, self.changed = version_of(value_of(leaf)), 0  # `changed` is the serial of the last new value
        sources[key] = self
        if not self.is_input:
            parameters[key] = self


def value_of(leaf: Handle) -> Node:
    return (leaf if (store := store_of(leaf)) is None else store)._node


def kib_of(node: Node) -> int:
    return 0 if node.prim.is_source else node.type.nbytes >> 10


def recipe_of(root: Node) -> tuple[Node, int]:
    """With the KiB that it added, counting 1 for a step. Nodes remember their steps, so each is copied once."""
    fresh, stack, added = [], [root], 0
    while stack:
        node = stack.pop()
        if node.step is not None:
            continue
        if VARIABLES not in node.scopes or node.is_freed:
            added += kib_of(node)
        elif isinstance(node.leaf, Handle):
            known = sources.get(id(node.leaf))
            node.step = known if known is not None and known.type == node.type else Source(node.leaf, node.type)
        else:
            node.step = step = Step()
            step.type, step.value, step.ready = node.type, None, None
            step.prim, step.params, step.serial = node.prim, node.params, node.serial
            if node.prim.multi or node.leaf is not None:
                step.types, step.leaf = node.types, node.leaf
            fresh.append((step, node.inputs))
            stack += node.inputs
    for step, inputs in fresh:
        step.inputs = tuple([source.step or source for source in inputs])
    return root.step or root, added + len(fresh)


class Dependencies:
    """Which leaves some recipes depend on, as bit masks. The walk stops at the `given` nodes, which count as leaves."""

    def __init__(self, recipes: Iterable[Node], given: Iterable[Node] = ()) -> None:
        self.leaves: list[Node] = []  # `Source`s, draws and given nodes, by bit
        self.masks: dict[Node, int] = {}
        self.kib = 0
        steps, stack, cuts = [], list(recipes), set(given)
        while stack:
            node = stack.pop()
            if node in self.masks:
                continue
            self.masks[node] = 0
            if type(node) is Source or isinstance(node.leaf, Draws) or node in cuts:
                self.masks[node] = 1 << len(self.leaves)
                self.leaves.append(node)
            elif type(node) is Step:
                steps.append(node)
                stack += node.inputs
            else:
                self.kib += kib_of(node)
        self.kib += len(steps)
        for step in sorted(steps, key=attrgetter("serial")):
            for source in step.inputs:
                self.masks[step] |= self.masks[source]

    def where(self, test: Callable[[Source], object]) -> int:
        """The mask of the `Source`s that pass."""
        return sum(1 << bit for bit, node in enumerate(self.leaves) if type(node) is Source and test(node))

    def union(self, nodes: Iterable[Node]) -> int:
        return reduce(or_, map(self.masks.__getitem__, nodes), 0)

    def leaves_of(self, mask: int) -> list[Node]:
        return [node for bit, node in enumerate(self.leaves) if mask >> bit & 1]
