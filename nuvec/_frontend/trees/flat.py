"""Taking a tree apart, into its leaves and a hashable structure, and building one.

The structure has the tree's classes, keys, static values, frozen flags and ties.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nuvec._core.base.cached import cached_property
from nuvec._core.base.errors import TreeError
from nuvec._core.base.iterators import reachable
from nuvec._core.base.limits import MAX_TREE_DEPTH, WRAPPING_LEVELS
from nuvec._core.graph.node import Node
from nuvec._frontend import ops  # noqa: F401  # trees make arrays, whose methods need the ops
from nuvec._frontend.arrays.array import Array, Param, wrap
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.arrays.scalars import mark_of
from nuvec._frontend.trees.kinds import EXTRA, DictKind, Keys, Kind, ModuleBase, RecordKind, Untrained, kind_of
from nuvec._frontend.trees.statics import NestingError, freeze_within, private_copy
from nuvec._runtime.evaluate import evaluate_early


class Leaf(NamedTuple):
    role: str  # "array", "Param" or "frozen Param"


class Same(NamedTuple):
    """An object that was met before. Leaves and containers are numbered in the order they are met."""

    number: int


class Static:
    __slots__ = ("snapshot", "value")

    def __init__(self, value: Any, snapshot: Hashable) -> None:
        self.value, self.snapshot = value, snapshot

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.snapshot == other.snapshot

    def __hash__(self) -> int:
        return hash(self.snapshot)

    def __repr__(self) -> str:
        return repr(self.value)


class Container(NamedTuple):
    kind: Kind
    keys: Keys
    children: tuple[Structure, ...]
    key_snapshot: Hashable = None  # for a dict whose keys are not all strings


Structure: TypeAlias = Leaf | Same | Static | Container

ARRAY, PARAM, FROZEN_PARAM = Leaf("array"), Leaf("Param"), Leaf("frozen Param")


def join(path: str, key: Hashable) -> str:
    return path if key is EXTRA else f"{path}.{key}" if path else str(key)


def shown(path: str) -> str:
    return f"'{path}'" if path else "the top of the tree"


def walk(structure: Structure, path: str = "") -> Iterator[tuple[str, Structure]]:
    """Every part with its path, parents first."""
    yield path, structure
    if isinstance(structure, Container):
        for key, child in zip(structure.keys, structure.children, strict=True):
            yield from walk(child, join(path, key))


def leaf_paths(structure: Structure, top: str = "") -> list[str]:
    return [path for path, part in walk(structure, top) if isinstance(part, Leaf)]


def object_paths(structure: Structure, top: str = "") -> list[str]:
    return [path for path, part in walk(structure, top) if isinstance(part, Leaf | Container)]


def describe(structure: Structure) -> str:
    if isinstance(structure, Container):
        return f"a {structure.kind} with keys {[key for key in structure.keys if key is not EXTRA]}"
    if isinstance(structure, Leaf):
        return "an array" if structure is ARRAY else f"a {structure.role}"
    return "tied to an earlier entry" if isinstance(structure, Same) else repr(structure)


def difference(old: Structure, new: Structure, *, exact: bool = True, path: str = "") -> tuple[str, str, str] | None:
    """The first path at which two structures differ, and what each has there.

    Unless `exact`, modes, frozen flags and whether a leaf is a `Param` do not count.
    """
    if isinstance(old, Container) and isinstance(new, Container) and old.kind is new.kind:
        if tuple(old.keys) != tuple(new.keys) or old.key_snapshot != new.key_snapshot:
            for key in (*old.keys, *new.keys):
                if (key in old.keys) != (key in new.keys):
                    had, has = (
                        describe(c.children[c.keys.index(key)]) if key in c.keys else "absent" for c in (old, new)
                    )
                    return join(path, key), had, has
            return path, describe(old), describe(new)
        for key, first, second in zip(old.keys, old.children, new.children, strict=True):
            if (exact or key not in old.kind.modes) and (
                found := difference(first, second, exact=exact, path=join(path, key))
            ):
                return found
        return None
    if old == new or (not exact and isinstance(old, Leaf) and isinstance(new, Leaf)):
        return None
    return path, describe(old), told_apart(describe(old), describe(new))


def told_apart(first: str, second: str) -> str:
    """`second`, or a hint if two different things have the same description."""
    hint = "if a definition ran again, as in a notebook, make the older object again"
    return second if first != second else f"another one that reads the same ({hint})"


NUMPY_LEAVES = (np.ndarray, np.generic)
_PLAIN = frozenset((bool, int, float, str))


class Flattener:
    """A `Param` or module that is met again is `Same`. With `sharing`, so is every handle and mutable container."""

    def __init__(self, op_name: str, *, numbers: tuple[type, ...] = (), known: Iterable[Any] = ()) -> None:
        self.op_name, self.numbers, self.sharing = op_name, numbers, False
        self.objects = list(known)  # leaves and containers, by number
        self.leaves: list[Any] = []
        self.in_module: list[bool] = []
        self.opaque: list[tuple[str, Any]] = []  # static values that could change unseen
        self.numbered = {id(item): number for number, item in enumerate(self.objects) if _has_identity(item)}
        self._trail: list[Hashable] = []
        self._inside: set[int] = set()
        self._module_depth = 0
        self._room = MAX_TREE_DEPTH  # for further levels

    def visit(self, item: Any) -> Structure:
        if (number := self.numbered.get(id(item))) is not None and id(item) not in self._inside:
            return Same(number)
        if isinstance(item, (Array, *NUMPY_LEAVES)) or item.__class__ in self.numbers:
            if isinstance(item, Param) or (self.sharing and isinstance(item, Array)):
                self.numbered[id(item)] = len(self.objects)
            self.objects.append(item)
            self.leaves.append(item)
            self.in_module.append(self._module_depth > 0)
            return (FROZEN_PARAM if item.frozen else PARAM) if isinstance(item, Param) else ARRAY
        tree_kind = kind_of(type(item))
        return self.static(item) if tree_kind is None else self._container(item, tree_kind)

    def static(self, value: Any) -> Static:
        opaque: list[Any] = []
        snapshot = self._snapshot(value, opaque, self._room)
        self.opaque += [(self._path(), part) for part in opaque]
        return Static(value, snapshot)

    def _snapshot(self, value: Any, opaque: list[Any], room: int) -> Hashable:
        try:
            return freeze_within(value, opaque, room)
        except NestingError as error:
            raise self._nesting_error(error.steps) from None

    def _nesting_error(self, steps: Iterable[tuple[Any, Hashable]]) -> TreeError:
        """For containers that lead on from the present path, each with the key of the next."""
        trail, inside = list(self._trail), set(self._inside)
        for holder, key in steps:
            if id(holder) in inside:
                return TreeError(self.op_name, f"the tree contains itself at {shown(reduce(join, trail, ''))}")
            inside.add(id(holder))
            trail.append(key)
        problem = f"the tree nests more than {MAX_TREE_DEPTH} levels deep at '{reduce(join, trail[:8], '')}...'"
        return TreeError(self.op_name, f"{problem}; keep a long chain in one list")

    def children(self, item: Any, tree_kind: Kind) -> Container:
        keys, values = tree_kind.split(item)
        children: list[Structure] = []
        for key, value in zip(keys, values, strict=True):
            self._trail.append(key)
            if (
                isinstance(tree_kind, RecordKind)
                and key not in tree_kind.fields
                and leaves_within(value, (Array, np.ndarray))
            ):
                fix = f"declare it as a field of {tree_kind}, and decorate the class with @nv.define"
                raise TreeError(self.op_name, f"{shown(self._path())} holds arrays outside the fields; {fix}")
            children.append(self.static(value) if tree_kind.is_static(key) else self.visit(value))
            self._trail.pop()
        has_odd_keys = isinstance(tree_kind, DictKind) and any(type(key) is not str for key in keys)
        key_snapshot = self._snapshot(keys, [], MAX_TREE_DEPTH) if has_odd_keys else None
        return Container(tree_kind, keys, tuple(children), key_snapshot)

    def _container(self, item: Any, tree_kind: Kind) -> Container:
        room = self._room
        if room <= 0 or id(item) in self._inside:
            raise self._nesting_error([(item, EXTRA)])
        self._room += WRAPPING_LEVELS - 1 if not self._inside and type(item) is tuple else -1
        number, leaves, is_module = len(self.objects), len(self.leaves), isinstance(item, ModuleBase)
        self.objects.append(item)
        self._inside.add(id(item))
        self._module_depth += is_module
        structure = self.children(item, tree_kind)
        self._module_depth -= is_module
        self._inside.remove(id(item))
        self._room = room
        if (self.sharing and tree_kind.is_mutable) or (is_module and len(self.leaves) > leaves):
            self.numbered[id(item)] = number
        return structure

    def nodes(self, start: int = 0) -> list[Node]:
        """The leaves' nodes, failed ones too."""
        return [leaf._peek() if isinstance(leaf, Array) else as_node(leaf) for leaf in self.leaves[start:]]

    def marks(self, start: int = 0) -> list[Any]:
        """For each leaf with no axes, whether `+=` changes it in place."""
        return list(map(mark_of, self.leaves[start:]))

    def _path(self) -> str:
        return reduce(join, self._trail, "")

    def refuse_opaque(self) -> None:
        for path, value in self.opaque:
            fix = "make it a tree with @nv.define or nv.tree.register, or use a number, string, tuple or function"
            if isinstance(value, (Array, *NUMPY_LEAVES)):
                fix = "an array belongs in an ordinary field, not in a skip field"
            problem = f"the static value at {shown(path)} holds a {type(value).__name__}, which could change unseen"
            raise TreeError(self.op_name, f"{problem}; {fix}")


def _has_identity(item: Any) -> bool:
    tree_kind = kind_of(type(item))
    return isinstance(item, Array) or (tree_kind is not None and tree_kind.is_mutable)


class Flat(Flattener):
    """One tree, taken apart. Python numbers whose type is in `numbers` count as leaves."""

    def __init__(self, tree: Any, op_name: str, *, numbers: tuple[type, ...] = ()) -> None:
        super().__init__(op_name, numbers=numbers)
        self.structure = self.visit(tree)

    @cached_property
    def paths(self) -> list[str]:
        return leaf_paths(self.structure)

    def rebuilt(self, nodes: Iterable[Node]) -> Any:
        """A tree of the same structure, with new handles on the given nodes."""
        return build(self.structure, handles(nodes, self.marks()))


def parts_of(item: Any) -> Sequence[Any]:
    """What a container holds, unless that is nothing but numbers and strings."""
    values = () if (tree_kind := kind_of(type(item))) is None else tree_kind.split(item)[1]
    return () if _PLAIN.issuperset(map(type, values)) else values


def leaves_within(item: Any, classes: tuple[type, ...] = (Array,)) -> list[Any]:
    """The arrays anywhere inside, in no order, whatever else is there."""
    found: list[Any] = []

    def others(parts: Sequence[Any]) -> list[Any]:
        """Leaves stay out of the walk, which would cost `eval` a microsecond for each."""
        found.extend([part for part in parts if isinstance(part, classes)])
        return [part for part in parts if not isinstance(part, classes)]

    for _ in reachable(others([item]), lambda container: others(parts_of(container))):
        pass
    return found


def untrained_within(flat: Flat) -> set[int]:
    """The ids of all that the `Untrained` trees below the top hold."""
    inner = (Flat(item, flat.op_name) for item in flat.objects[1:] if isinstance(item, Untrained))
    return {id(item) for each in inner for item in each.objects}


def new_handle(role: Leaf, node: Node) -> Array:
    if role is ARRAY:
        return wrap(node)
    param = Param._of(node)
    param.frozen = role is FROZEN_PARAM
    return param


def handles(nodes: Iterable[Node], marks: Iterable[Any] = ()) -> Callable[[Leaf], Array]:
    listed = list(nodes)
    evaluate_early(listed)
    source, pending_marks = iter(listed), iter(marks)

    def next_leaf(role: Leaf) -> Array:
        handle = new_handle(role, next(source))
        if (mark := next(pending_marks, None)) is not None and not handle._node.type.shape:
            handle._in_place = mark
        return handle

    return next_leaf


def build(
    structure: Structure, next_leaf: Callable[[Leaf], Any], objects: list[Any] | None = None, *, private: bool = False
) -> Any:
    """`objects` holds what `Same` refers to, and gains what is built. `private` copies mutable static values."""
    made = [] if objects is None else objects
    if isinstance(structure, Static):
        return private_copy(structure.value) if private else structure.value
    if isinstance(structure, Same):
        return made[structure.number]
    if isinstance(structure, Leaf):
        made.append(next_leaf(structure))
        return made[-1]
    number = len(made)
    made.append(None)
    values = [build(child, next_leaf, made, private=private) for child in structure.children]
    made[number] = structure.kind.build(structure.keys, values)
    return made[number]
