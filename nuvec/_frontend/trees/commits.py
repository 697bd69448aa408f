"""Keeps threads from losing one another's steps, and from seeing half of one.

A compiled step runs without a lock and commits its changes under `LOCK`, if the state is still the one that it read.
An uncompiled update writes as it goes, so it claims its handles first.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from nuvec._core.base.context import context
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.forks import register_at_fork
from nuvec._core.graph.node import Node
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.trainable import store_of
from nuvec._frontend.trees.flat import Flat, build
from nuvec._frontend.trees.kinds import Kind


class Claim(NamedTuple):
    objects: frozenset[int]  # the ids of handles and containers
    running: Any  # a lock that is held until the update ends


LOCK = threading.RLock()  # never held while an array is computed
claims: dict[int, Claim] = {}  # by thread


def _conflict() -> InvalidValueError:
    problem = "another thread or a callback changed the state while this step ran, so the step was not applied"
    return InvalidValueError(
        "compile_mut", f"{problem}; give each thread its own state, or hold a lock around the step"
    )


def require_values(handles: Sequence[Any], values: Sequence[Any], donation: object = None) -> None:
    """Raise unless each handle still has the value that the step read, or has donated it to the step."""
    for handle, value in zip(handles, values, strict=True):
        node = handle._node
        taker = getattr(node, "donation", None)
        if (value is None or node.value is not value) if taker is None else taker is not donation:
            raise _conflict()
    if claims and rival_claim(handles) is not None:
        raise _conflict()


def require_children(container: Any, tree_kind: Kind, children: Sequence[Any]) -> None:
    """Raise unless the container still holds the arrays and containers that the step read."""
    now = tree_kind.split(container)[1]
    if len(now) != len(children) or any(
        old is not None and new is not old for new, old in zip(now, children, strict=True)
    ):
        raise _conflict()


def is_donated(node: Any) -> bool:
    """Whether the node stands in for an array that a step is writing in place. Reading it waits for that step."""
    return hasattr(node, "donation")


class AsRead:
    """A state's handles and nodes, as a step is about to read them."""

    def __init__(self, state: Flat) -> None:
        self._leaves = state.leaves
        self._stores = [leaf if (store := store_of(leaf)) is None else store for leaf in state.leaves]
        self._nodes = [store._peek() and store._node for store in self._stores]  # a first read renews a Param's node

    def require_in(self, state: Any) -> None:
        """Raise if the state has changed since."""
        if list(map(id, Flat(state, "compile_mut").leaves)) != list(map(id, self._leaves)):
            raise _conflict()
        moved = [(store, old) for store, old in zip(self._stores, self._nodes, strict=True) if store._node is not old]
        require_values([store for store, _ in moved], [None if is_donated(old) else old.value for _, old in moved])
        if claims and rival_claim(self._stores) is not None:
            raise _conflict()


def rival_claim(objects: Iterable[Any]) -> Claim | None:
    """Another thread's claim on one of the objects."""
    ids, own = set(map(id, objects)), threading.get_ident()
    return next((claim for thread, claim in list(claims.items()) if thread != own and ids & claim.objects), None)


def claiming(objects: Iterable[Any], action: Callable[[], object]) -> None:
    """Run an action that changes the objects, after any other thread's that changes one of them."""
    objects, own = list(objects), threading.get_ident()
    if own in claims:  # inside an update, as a wrapper's is
        action()
        return
    claim = Claim(frozenset(map(id, objects)), threading.RLock())
    with claim.running:
        try:
            while own not in claims:
                with LOCK:
                    if (rival := rival_claim(objects) if claims else None) is None:
                        claims[own] = claim
                if rival is not None:
                    wait_for(rival)
            action()
        finally:
            claims.pop(own, None)


def wait_for(claim: Claim) -> None:
    with claim.running:
        pass


def _after_fork() -> None:
    claims.clear()  # their threads are gone
    LOCK.release()


register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=_after_fork)


def snapshot(tree: Any, op_name: str = "save") -> Any:
    """New containers and handles, with the values that the tree had between two whole steps. No data is copied."""
    if context.scopes:  # a transform must see the reads
        return tree
    read: list[Node] = []  # these stand-ins keep further steps from writing in place
    while True:
        with LOCK:
            flat = Flat(tree, op_name)
            stores = [leaf if (store := store_of(leaf)) is None else store for leaf in flat.leaves]
            rival = rival_claim(stores)
            nodes = [store._node if isinstance(store, Array) else None for store in stores]
        if rival is not None:
            wait_for(rival)
            continue
        donated = [(store, node) for store, node in zip(stores, nodes, strict=True) if node and is_donated(node)]
        read += [node for _, node in donated if node.value is not None]  # waits for the step that writes it in place
        if all(store._node is node for store, node in donated):  # only inside that step, where it has the old value
            break
    copies = (store if node is None else store._like(node) for store, node in zip(stores, nodes, strict=True))
    return build(flat.structure, lambda role: next(copies))
