"""A recipe is a copy of the ops behind a variable, without their values. It keeps no graph and no leaf alive."""

from __future__ import annotations

import weakref
from bisect import bisect
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import accumulate
from operator import attrgetter, or_

from nuvec._core.base.iterators import reachable
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.param_history import version_of
from nuvec._core.graph.scope import VARIABLES
from nuvec._core.graph.variables import Draws
from nuvec._frontend.arrays.handle import Handle
from nuvec._frontend.arrays.trainable import store_of

sources: dict[int, Source] = {}  # by the leaf's id
parameters: dict[int, Source] = {}  # those that are no inputs


class Step(Node):
    """An op of a recipe. Its inputs are steps, `Source`s and constants."""

    __slots__ = ("inputs", "params", "prim", "serial")
    next_op = 0  # of a callback: the serial of the first variable that was made after it


class Source(Node):
    """A leaf of recipes. An input is one that `tracked` made."""

    def __init__(self, leaf: Handle, array_type: Type) -> None:
        key, store = id(leaf), store_of(leaf)
        self.type, self.value, self.ready = array_type, None, None
        self.is_input = store is not None and store is not leaf and store.frozen
        self.handle = weakref.ref(leaf, lambda _: (sources.pop(key, None), parameters.pop(key, None)))
        self.store = weakref.ref(leaf if store is None else store)
        self.version, self.changed = version_of(value_of(leaf)), 0  # `changed` is the serial of the last new value
        sources[key] = self
        if not self.is_input:
            parameters[key] = self


def value_of(leaf: Handle) -> Node:
    return (leaf if (store := store_of(leaf)) is None else store)._node


def kib_of(node: Node) -> int:
    return 0 if node.prim.is_source else node.type.nbytes >> 10


def recipe_of(root: Node) -> tuple[Node, list[Source], int]:
    """Nodes remember their steps, so each is copied once. Also gives the new steps' `Source`s, and the KiB added."""
    fresh: set[Node] = set()
    met, stack, added = [], [root], 0
    while stack:
        node = stack.pop()
        if node.meta.step is not None or node in fresh:
            continue
        if VARIABLES not in node.scopes or node.meta.is_freed:
            added += kib_of(node)
        elif (leaf := node.meta.leaf) is not None and isinstance(leaf, Handle):
            source = sources.get(id(leaf))
            if source is None or source.type != node.type:
                source = Source(leaf, node.type)
            node.own_meta().step = source
            met.append(source)
        else:
            fresh.add(node)
            stack += node.inputs
    for node in sorted(fresh, key=attrgetter("serial")):
        step = Step()
        step.type, step.prim, step.params = node.type, node.prim, node.params
        step.serial, step.value, step.ready = node.serial, None, None
        step.inputs = tuple([source.meta.step or source for source in node.inputs])
        if node.meta.leaf is not None or node.prim.multi:
            step.types, step.own_meta().leaf = node.types, node.meta.leaf
        node.own_meta().step = step
    return root.meta.step or root, met, added + len(fresh)


class Dependencies:
    """Which leaves some recipes depend on, as bit masks. The walk stops at the `given` nodes, which count as leaves."""

    def __init__(self, recipes: Iterable[Node], given: Iterable[Node] = ()) -> None:
        cuts = set(given)

        def is_leaf(node: Node) -> bool:
            return type(node) is Source or isinstance(node.meta.leaf, Draws) or node in cuts

        nodes = list(reachable(recipes, lambda node: node.inputs if type(node) is Step and not is_leaf(node) else ()))
        self.leaves = list(filter(is_leaf, nodes))  # `Source`s, draws and given nodes, by bit
        self.masks = dict.fromkeys(nodes, 0) | {node: 1 << bit for bit, node in enumerate(self.leaves)}
        steps = [node for node in nodes if type(node) is Step and not self.masks[node]]
        self.kib = len(steps) + sum(kib_of(node) for node in nodes if type(node) is not Step and not self.masks[node])
        for step in sorted(steps, key=attrgetter("serial")):
            for source in step.inputs:
                self.masks[step] |= self.masks[source]

    def where(self, test: Callable[[Source], object]) -> int:
        """The mask of the `Source`s that pass."""
        return sum(1 << bit for bit, node in enumerate(self.leaves) if type(node) is Source and test(node))

    def changes(self) -> Callable[[int], int]:
        """From a serial to the mask of the `Source`s that have got a new value since."""
        newest_first = sorted((-x.changed, self.masks[x]) for x in self.leaves if type(x) is Source and x.changed)
        masks = [*accumulate((mask for _, mask in newest_first), or_, initial=0)]
        return lambda serial: masks[bisect(newest_first, (-serial, 0))]

    def union(self, nodes: Iterable[Node]) -> int:
        return reduce(or_, map(self.masks.__getitem__, nodes), 0)

    def leaves_of(self, mask: int) -> list[Node]:
        return [node for bit, node in enumerate(self.leaves) if mask >> bit & 1]
