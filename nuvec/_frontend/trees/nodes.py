"""The structure of a tree: its classes, keys, static values, frozen flags and ties, without the arrays."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

from nuvec._frontend.trees.kinds import EXTRA, Keys, Kind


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


def leaf_paths(structure: Structure) -> list[str]:
    return [path for path, part in walk(structure) if isinstance(part, Leaf)]


def object_paths(structure: Structure) -> list[str]:
    return [path for path, part in walk(structure) if isinstance(part, Leaf | Container)]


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
