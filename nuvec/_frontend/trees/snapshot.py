"""A copy of a tree that another thread may be training."""

from __future__ import annotations

from typing import Any

from nuvec._core.base.context import context
from nuvec._core.graph.node import Node
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.trainable import store_of
from nuvec._frontend.trees import commits
from nuvec._frontend.trees.flat import Flat, build


def snapshot(tree: Any, op_name: str = "save") -> Any:
    """New containers and handles, with the values that the tree had between two whole steps. No data is copied."""
    if context.scopes:  # a transform must see the reads
        return tree
    read: list[Node] = []  # these stand-ins keep further steps from writing in place
    while True:
        with commits.LOCK:
            flat = Flat(tree, op_name)
            stores = [leaf if (store := store_of(leaf)) is None else store for leaf in flat.leaves]
            rival = commits.rival_claim(stores)
            nodes = [store._node if isinstance(store, Array) else None for store in stores]
        if rival is not None:
            commits.wait_for(rival)
            continue
        donated = [
            (store, node) for store, node in zip(stores, nodes, strict=True) if node and commits.is_donated(node)
        ]
        read += [node for _, node in donated if node.value is not None]  # waits for the step that writes it in place
        if all(store._node is node for store, node in donated):  # only inside that step, where it has the old value
            break
    copies = (store if node is None else store._like(node) for store, node in zip(stores, nodes, strict=True))
    return build(flat.structure, lambda role: next(copies))
