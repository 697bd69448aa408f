"""Lines up a second tree, such as axes, tangents or gradients, with a structure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from nuvec._core.base.dtypes import is_inexact
from nuvec._core.base.errors import Error, TreeError
from nuvec._core.graph.node import Node, Type
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.trees.flat import Container, Leaf, Static, Structure, describe, join, shown, told_apart
from nuvec._frontend.trees.kinds import EXTRA, DictKind, RecordKind, kind_of

_SEQUENCES = (tuple, list)


def match(
    structure: Structure, other: Any, op_name: str, what: str, *, spreads: tuple[type, ...] = (), path: str = ""
) -> Iterator[tuple[str, Structure, Any]]:
    """Each part of the structure, with its path and what `other` has there. Of static ones, only a collection's items.

    A value whose type is in `spreads` stands for a whole subtree. Tuples and lists match each other, and dicts match
    in any order.
    """
    yield path, structure, other
    if not isinstance(structure, Container):
        return
    if isinstance(other, spreads):
        values: Sequence[Any] = [other] * len(structure.keys)
    else:
        tree_kind, own = kind_of(type(other)), structure.kind
        found = dict(zip(*tree_kind.split(other), strict=True)) if tree_kind else {}
        if (
            tree_kind
            and issubclass(own.cls, _SEQUENCES)
            and type(other) in _SEQUENCES
            and len(other) == len(structure.keys)
        ):
            found = dict(zip(structure.keys, other, strict=True))
        elif tree_kind is not own and not (isinstance(tree_kind, DictKind) and isinstance(own, DictKind)):
            tree_kind = None
        wanted = [key for key in structure.keys if not own.is_static(key)]
        if tree_kind is None or set(wanted) != {key for key in found if not own.is_static(key)}:
            got = f"a {type(other).__name__}" + (f" with keys {[k for k in found if k is not EXTRA]}" if found else "")
            got = told_apart(describe(structure), got)
            raise TreeError(op_name, f"{what} should have {describe(structure)} at {shown(path)}, but has {got}")
        values = [found.get(key) for key in structure.keys]
    for key, child, value in zip(structure.keys, structure.children, values, strict=True):
        if isinstance(child, Static) and (key is EXTRA or isinstance(structure.kind, RecordKind)):
            continue
        yield from match(child, value, op_name, what, spreads=spreads, path=join(path, key))


def matching_leaves(structure: Structure, other: Any, op_name: str, what: str) -> list[Any]:
    return [value for _, part, value in match(structure, other, op_name, what) if isinstance(part, Leaf)]


def matching_nodes(
    structure: Structure, types: Sequence[Type], other: Any, op_name: str, what: str
) -> list[Node | None]:
    """The tangents or cotangents in `other`, in the dtypes of `types`. None stands for zeros."""
    found = match(structure, other, op_name, what, spreads=(type(None),))
    pairs = [(path, value) for path, part, value in found if isinstance(part, Leaf)]
    nodes: list[Node | None] = []
    for (path, value), array_type in zip(pairs, types, strict=True):
        if value is None or not is_inexact(array_type.dtype):
            nodes.append(None)
            continue
        try:
            if type(value) in _SEQUENCES and any(isinstance(item, Array) for item in value):
                raise TreeError(op_name, f"it is a {type(value).__name__} of arrays")
            node = as_node(value, array_type.dtype, array_type.device)
        except Error as error:
            if error.is_inherited:
                raise
            raise TreeError(op_name, f"{what} at {shown(path)} should be an array, but {error.detail}") from None
        if node.shape != array_type.shape:
            raise TreeError(
                op_name, f"{what} at {shown(path)} has shape {node.shape}, but should have {array_type.shape}"
            )
        nodes.append(node)
    return nodes
