"""Finds what a function did to the objects that it was given, and does the same to others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from nuvec._core.base.context import context
from nuvec._core.base.errors import TreeError
from nuvec._core.base.interrupts import completed
from nuvec._core.base.iterators import reachable
from nuvec._core.graph.node import Node
from nuvec._frontend.arrays.array import Array, Param, wrap
from nuvec._frontend.arrays.unread_writes import own_write, used
from nuvec._frontend.arrays.views import ITEM, link
from nuvec._frontend.trees import commits
from nuvec._frontend.trees.flat import Container, Flattener, Structure, build, handles, object_paths, parts_of, shown
from nuvec._frontend.trees.kinds import Keys, Kind, kind_of
from nuvec._frontend.trees.statics import freeze, is_immutable


class Changes(NamedTuple):
    """Objects go by their numbers. It takes a node for each written handle and then for each new leaf."""

    written: Sequence[int]
    refilled: Sequence[tuple[int, Container]]
    frozen: Sequence[tuple[int, bool]]
    leaf_count: int
    marks: Sequence[Any] = ()  # of the new leaves
    read: Sequence[int] = ()  # the handles that were read after their last write, which decides a view's write

    def numbers(self) -> list[int]:
        return [*self.written, *(number for number, _ in (*self.refilled, *self.frozen))]

    def apply(self, objects: Sequence[Any], nodes: Sequence[Node]) -> None:
        if self.written or self.refilled or self.frozen:
            write = self.writer(objects, nodes)
            commits.claiming([objects[number] for number in self.numbers()], lambda: completed(write))

    def writer(self, objects: Sequence[Any], nodes: Sequence[Node]) -> Callable[[], None]:
        """Builds all that is new. The function that it gives only puts that in place, and may be repeated."""
        known, next_leaf = list(objects), handles(nodes[len(self.written) :], self.marks)
        contents = [[build(child, next_leaf, known, private=True) for child in c.children] for _, c in self.refilled]

        def write() -> None:
            for number, node in zip(self.written, nodes, strict=False):
                if isinstance(objects[number], Array):  # else it became an array only on the way in
                    objects[number]._write(node)
            for number in self.read:
                used(objects[number])
                if context.recorder is not None:
                    context.recorder.read(objects[number])
            for (number, container), values in zip(self.refilled, contents, strict=True):
                container.kind.refill(objects[number], container.keys, values)
            for number, flag in self.frozen:
                objects[number].frozen = flag

        return write


def write_all(targets: Sequence[Array], nodes: Sequence[Node]) -> None:
    """Give each handle its node. An interrupt leaves all of them old or all new."""
    Changes(range(len(targets)), (), (), len(nodes)).apply(targets, nodes)


def undone_on_failure(action: Callable[[], object], *trees: Any) -> None:
    """If the action raises or is interrupted, the trees' handles and containers go back to what they held.

    Other threads' changes to the trees come wholly before it or after it.
    """
    objects = [item for item in reachable(trees, parts_of) if isinstance(item, Array) or kind_of(type(item))]

    def attempt() -> None:
        nodes = [(item, item._node) for item in objects if isinstance(item, Array)]
        split = [(item, k, k.split(item)) for item in objects if (k := kind_of(type(item))) and k.is_mutable]
        contents = [(item, k, keys, tuple(values)) for item, k, (keys, values) in split]
        try:
            action()
        except BaseException:
            for handle, node in nodes:
                handle._node = node
            for container, tree_kind, keys, values in contents:
                if list(map(id, tree_kind.split(container)[1])) != list(map(id, values)):
                    tree_kind.refill(container, keys, values)
            raise

    commits.claiming([item for item in objects if not isinstance(item, tuple)], attempt)


class _Contents(NamedTuple):
    kind: Kind
    keys: Keys
    values: Sequence[Any]
    snapshots: list[Hashable]


def _contents(container: Any, tree_kind: Kind) -> _Contents:
    keys, values = tree_kind.split(container)
    snapshots = [
        id(value) if _is_watched_itself(value) and not tree_kind.is_static(key) else freeze(value, [])
        for key, value in zip(keys, values, strict=True)
    ]
    return _Contents(tree_kind, tuple(keys), tuple(values), snapshots)


def _is_watched_itself(value: Any) -> bool:
    return isinstance(value, Array) or (kind_of(type(value)) is not None and not is_immutable(value))


class Watch:
    """Remembers the state of handles and containers. `read` gives a handle's node."""

    def __init__(self, objects: Sequence[Any], read: Callable[[Array], Node] = Array._peek) -> None:
        self._objects, self._read = objects, read
        self._nodes = {n: read(item) for n, item in enumerate(objects) if isinstance(item, Array)}
        self._frozen = {n: item.frozen for n, item in enumerate(objects) if isinstance(item, Param)}
        tree_kinds = ((n, kind_of(type(item))) for n, item in enumerate(objects))
        self._contents = {n: _contents(objects[n], k) for n, k in tree_kinds if k is not None and k.is_mutable}

    def _refilled(self) -> Iterator[tuple[int, _Contents]]:
        for number, before in self._contents.items():
            now = _contents(self._objects[number], before.kind)
            if (now.keys, now.snapshots) != (before.keys, before.snapshots):
                yield number, before

    def changes(self, op_name: str) -> tuple[Changes, list[Node]]:
        objects, flattener = self._objects, Flattener(op_name, known=self._objects)
        flattener.sharing = True
        written = [number for number, node in self._nodes.items() if self._read(objects[number]) is not node]
        refilled = [(number, flattener.children(objects[number], old.kind)) for number, old in self._refilled()]
        frozen = [(number, not flag) for number, flag in self._frozen.items() if objects[number].frozen != flag]
        nodes = [self._read(objects[number]) for number in written]
        nodes += flattener.nodes()
        return Changes(written, refilled, frozen, len(nodes), flattener.marks()), nodes

    def restore_containers(self) -> list[int]:
        """Undo the changes to containers and frozen flags, and give the numbers of the containers."""
        refilled = list(self._refilled())
        for number, before in refilled:
            before.kind.refill(self._objects[number], before.keys, before.values)
        for number, flag in self._frozen.items():
            self._objects[number].frozen = flag
        return [number for number, _ in refilled]


class WorkingCopy:
    """A copy of a tree, on other nodes, for a transformed function to work on."""

    def __init__(self, flat: Flattener, structure: Structure, nodes: Sequence[Node]) -> None:
        self._flat, self._structure = flat, structure
        self._objects: list[Any] = []
        self.tree = build(structure, handles(nodes, flat.marks()), self._objects)
        self._watch = Watch(self._objects)
        # The copy of a view is a view too, of a dummy, so that it shows whether a write to it is read.
        self._dummies: dict[int, Array] = {}
        for number, item in enumerate(flat.objects):
            if isinstance(item, Array) and getattr(item, "_base", None) is not None:
                self._dummies[number] = dummy = wrap(self._objects[number]._node)
                link(self._objects[number], dummy, ITEM, slice(None))

    def _read_since_written(self) -> set[int]:
        if (recorder := context.recorder) is not None:  # compile's own copies do not show which are views
            return {number for number, item in enumerate(self._objects) if recorder.was_read_as_it_is(item)}
        return {number for number in self._dummies if own_write(self._objects[number]) is None}

    def changes(self) -> tuple[Changes, list[Node]]:
        read = self._read_since_written()
        changes, nodes = self._watch.changes(self._flat.op_name)
        if changed := changes.numbers():
            changes = changes._replace(read=[number for number in changes.written if number in read])
            uses = Counter(map(id, self._flat.objects))
            for number in changed:
                if uses[id(self._flat.objects[number])] > 1:
                    path = shown(object_paths(self._structure)[number])
                    problem = f"the function changes {path} in place, and that object is in its arguments twice"
                    raise TreeError(self._flat.op_name, f"{problem}; pass a copy, or make it a Param")
        return changes, nodes
