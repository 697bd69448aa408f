"""Finds random draws that enter a graph of variables as constants.

One that the user holds in an array is data. One made on the spot, as in `x + nv.random.normal(shape)`, is noise that
building the graph again would draw anew, which a replay cannot do.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from nuvec._core.graph.node import Node


class Path(NamedTuple):
    """From a plain node back to draws. It outlasts the nodes' evaluation, and does not keep them."""

    node: weakref.ref[Node]
    inputs: list[Path]
    serial: int


def path_to_draws(root: Node) -> Path | None:
    """None if the node is evaluated, or leads to no draw from the global key."""
    fresh, stack = [], [root]
    while stack:
        node = stack.pop()
        if node.meta.drawn is None and (node.meta.is_draw or node.value is None):
            node.own_meta().drawn = False
            fresh.append(node)
            stack += node.inputs
    for node in sorted(fresh, key=attrgetter("serial")):
        inputs = [source.meta.drawn for source in node.inputs if source.meta.drawn]
        if inputs or node.meta.is_draw:
            node.own_meta().drawn = Path(weakref.ref(node), inputs, node.serial)
    return root.meta.drawn if root.meta.drawn and root.value is None else None


def has_unheld_draw(paths: Iterable[Path], after: int) -> bool:
    """Whether a draw newer than `after` is held by no array. The paths' nodes must have been evaluated."""
    seen, stack = set(), list(paths)
    while stack:
        path = stack.pop()
        if not path.inputs and path.serial > after:
            return True
        if id(path) not in seen and path.node() is None:
            seen.add(id(path))
            stack += path.inputs
    return False
