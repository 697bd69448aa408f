"""Functions on trees: arrays, None, and tuples, named tuples, lists, dicts, attrs classes and dataclasses of trees.

Any other value in a tree is static. A tied `Param` is listed once, at its first path.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import attrs

from nuvec._core.base.checks import as_list, require_callable
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import is_float
from nuvec._core.base.errors import InvalidValueError, TreeError
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.ops import creation
from nuvec._frontend.trees import flat as flattening
from nuvec._frontend.trees.changes import write_all
from nuvec._frontend.trees.flat import (
    ARRAY,
    NUMPY_LEAVES,
    Flat,
    Leaf,
    Static,
    build,
    new_handle,
    shown,
    untrained_within,
)
from nuvec._frontend.trees.kinds import kind_of, register
from nuvec._frontend.trees.matching import match, matching_leaves

__all__ = [
    "Structure", "assign", "astype", "flatten", "leaves", "map", "map_with_path", "paths", "ravel", "reduce",
    "register", "set_mode", "stack", "structure", "to_device", "unflatten", "unstack",
]  # fmt: skip
__dir__ = __all__.copy

T = TypeVar("T")


@attrs.frozen(repr=False)
class Structure:
    """What `structure` gives. It can be compared, hashed and printed."""

    _root: flattening.Structure

    def __repr__(self) -> str:
        parts = [f"{path or 'top'}: {flattening.describe(part)}" for path, part in flattening.walk(self._root)]
        return f"structure({'; '.join(parts)})"


def paths(tree: Any) -> list[str]:
    """The dotted path of each leaf, such as "layers.0.weight".

    >>> nv.tree.paths({"layers": [nn.Linear(2, 3)], "name": "static"})
    ['layers.0.weight', 'layers.0.bias']
    """
    return Flat(tree, "tree.paths").paths


def leaves(tree: Any) -> list[Any]:
    """The tree's own handles, in order.

    >>> nv.tree.leaves({"a": nv.ones(1), "b": (None, nv.zeros(1))})
    [array([1.], dtype=float32), array([0.], dtype=float32)]
    """
    return Flat(tree, "tree.leaves").leaves


def flatten(tree: Any) -> list[tuple[str, Any]]:
    """Pairs of path and leaf.

    >>> nv.tree.flatten({"a": [nv.ones(1)]})
    [('a.0', array([1.], dtype=float32))]
    """
    flat = Flat(tree, "tree.flatten")
    return list(zip(flat.paths, flat.leaves, strict=True))


def structure(tree: Any) -> Structure:
    """A hashable value for the tree's classes, paths, static values, modes, frozen flags and ties.

    >>> nv.tree.structure([nv.ones(2), "relu"]) == nv.tree.structure([nv.zeros(5), "relu"])
    True
    """
    flat = Flat(tree, "tree.structure")
    flat.refuse_opaque()
    return Structure(flat.structure)


def _filled(flat: Flat, values: Iterable[Any]) -> Any:
    source = iter(values)

    def leaf(role: Leaf) -> Any:
        value = next(source)
        if isinstance(value, Array):
            return new_handle(role, value._peek())
        is_param_data = role is not ARRAY and isinstance(value, NUMPY_LEAVES)
        return new_handle(role, ops.array(value)._peek()) if is_param_data else value

    return build(flat.structure, leaf)


def unflatten(like: T, leaves: Iterable[Any]) -> T:
    """A new tree with the structure of `like` and the given leaves.

    >>> nv.tree.unflatten({"a": nv.ones(1)}, [nv.zeros(2)])
    {'a': array([0., 0.], dtype=float32)}
    """
    flat, values = Flat(like, "tree.unflatten"), as_list(leaves, "leaves", "tree.unflatten")
    if len(values) != len(flat.leaves):
        raise TreeError("tree.unflatten", f"the tree has {len(flat.leaves)} leaves, but {len(values)} were given")
    return _filled(flat, values)  # type: ignore[no-any-return]


def _columns(flat: Flat, others: Sequence[Any]) -> list[list[Any]]:
    """The other trees' values at the first one's leaves. An array at one of its numbers would be dropped unseen."""
    columns = []
    for number, other in enumerate(others, 1):
        found = list(match(flat.structure, other, flat.op_name, f"tree {number}"))
        for path, part, value in found:
            if isinstance(part, Static) and isinstance(part.value, int | float) and isinstance(value, Array):
                problem = f"{shown(path)} is a Python number, which is static, but tree {number} has an array there"
                raise TreeError(flat.op_name, f"{problem}; make the number an nv.array, or put None in that tree")
        columns.append([value for _, part, value in found if isinstance(part, Leaf)])
    return columns


def map(f: Callable[..., Any], tree: T, *rest: Any) -> T:
    """A new tree of `f(leaf, *other_leaves)`, with the same classes, static fields and `Param` flags.

    Dicts in the other trees may be in any order. An array there raises if the first tree has a Python number.

    >>> nv.tree.map(lambda w, g: w - g, {"w": nv.array(3.0)}, {"w": nv.array(1.0)})
    {'w': array(2., dtype=float32)}
    """
    require_callable(f, "tree.map", what="f")
    flat = Flat(tree, "tree.map")
    return _filled(flat, builtins.map(f, flat.leaves, *_columns(flat, rest)))  # type: ignore[no-any-return]


def map_with_path(f: Callable[..., Any], tree: T, *rest: Any) -> T:
    """As `map`, with the path as the first argument.

    >>> nv.tree.map_with_path(lambda path, x: path.upper(), {"a": [nv.ones(1)]})
    {'a': ['A.0']}
    """
    require_callable(f, "tree.map_with_path", what="f")
    flat = Flat(tree, "tree.map_with_path")
    return _filled(flat, builtins.map(f, flat.paths, flat.leaves, *_columns(flat, rest)))  # type: ignore[no-any-return]


def reduce(f: Callable[[Any, Any], Any], tree: Any, initializer: Any = None) -> Any:
    """`total = f(total, leaf)` for each leaf in order, from `initializer` or else the first leaf.

    >>> nv.tree.reduce(lambda count, leaf: count + leaf.size, nn.Linear(2, 3), 0)
    9
    """
    require_callable(f, "tree.reduce", what="f")
    found = iter(Flat(tree, "tree.reduce").leaves)
    return functools.reduce(f, found, next(found, None) if initializer is None else initializer)


def set_mode(tree: T, training: bool) -> T:
    """Set every mode field in the tree, in place, and return the tree. An `optim.EMA` inside keeps its mode.

    >>> nv.tree.set_mode([nn.Dropout()], False)[0].training
    False
    """
    passed_by = untrained_within(flat := Flat(tree, "tree.set_mode"))
    for item in flat.objects:
        tree_kind = kind_of(type(item))
        for name in tree_kind.modes if tree_kind and id(item) not in passed_by else ():
            object.__setattr__(item, name, bool(training))
    return tree


def ravel(tree: T) -> tuple[Array, Callable[[ArrayLike], T]]:
    """All leaves as one vector, and the function that makes such a vector a tree of the old shapes and dtypes again.

    Python floats count as leaves, as they do for `grad`.

    >>> vector, unravel = nv.tree.ravel({"a": nv.array([1.0, 2.0]), "b": nv.array(3.0)})
    >>> vector
    array([1., 2., 3.], dtype=float32)
    >>> unravel(vector * 2)["b"]
    array(6., dtype=float32)
    """
    flat = Flat(tree, "tree.ravel", numbers=(float,))
    arrays = [ops.array(leaf) for leaf in flat.leaves]
    types, ends = [x._type for x in arrays], [0, *accumulate(x.size for x in arrays)]
    rows = [[leaf] if leaf.__class__ is float else ops.flatten(leaf) for leaf in flat.leaves]
    vector = ops.concat(rows) if rows else ops.zeros(0)
    root, is_number = flat.structure, [leaf.__class__ is float for leaf in flat.leaves]

    def unravel(vector: ArrayLike) -> T:
        whole = ops.array(vector)
        if whole.shape != (ends[-1],):
            raise InvalidValueError("tree.ravel", f"the vector must have shape {(ends[-1],)}, not {whole.shape}")
        parts = (whole[start:stop].reshape(t.shape) for start, stop, t in zip(ends, ends[1:], types, strict=False))
        typed = (x if weak else x.astype(t.dtype) for x, t, weak in zip(parts, types, is_number, strict=True))
        return build(root, lambda role: new_handle(role, next(typed)._peek()))  # type: ignore[no-any-return]

    return vector, unravel


def assign(dst: T, src: Any) -> T:
    """Give the handles of `dst` the values in `src`, in place. If any does not fit, none changes.

    >>> w = nv.zeros(2)
    >>> _ = nv.tree.assign({"w": w}, {"w": nv.ones(2)})
    >>> w
    array([1., 1.], dtype=float32)
    """
    flat = Flat(dst, "tree.assign")
    values, given = [], matching_leaves(flat.structure, src, flat.op_name, "tree 1")
    for path, leaf, value in zip(flat.paths, flat.leaves, given, strict=True):
        if not isinstance(leaf, Array):
            raise TreeError("tree.assign", f"{shown(path)} is NumPy data, which cannot be assigned; use nv.array")
        if value is None:
            raise TreeError("tree.assign", f"{shown(path)} is an array, but the new tree has None there")
        values.append(ops.array(value, leaf.dtype, device=leaf.device))
        if values[-1].shape != leaf.shape:
            raise TreeError(
                "tree.assign", f"{shown(path)} has shape {leaf.shape}, but the new value has {values[-1].shape}"
            )
    write_all(flat.leaves, [value._read() for value in values])
    return dst


def astype(tree: T, dtype: Any) -> T:
    """A new tree whose real float leaves have `dtype`.

    >>> nv.tree.astype([nv.ones(1), nv.arange(1)], nv.float16)
    [array([1.], dtype=float16), array([0], dtype=int64)]
    """
    return map(lambda leaf: ops.astype(leaf, dtype) if is_float(leaf.dtype) else ops.array(leaf), tree)


def to_device(tree: T, device: Device) -> T:
    """A new tree on `device`.

    >>> nv.tree.to_device(nn.Linear(2, 3), nv.gpu(0)).weight.device
    gpu(0)
    """
    return map(lambda leaf: creation.to_device(leaf, device), tree)


def stack(trees: Sequence[T], axis: int = 0) -> T:
    """One tree whose leaves are those of `trees`, stacked. The trees must have one structure.

    >>> nv.tree.stack([nn.Linear(2, 3) for _ in range(5)]).weight.shape
    (5, 3, 2)
    """
    flats = [Flat(tree, "tree.stack") for tree in as_list(trees, "trees", "tree.stack")]
    if not flats:
        raise TreeError("tree.stack", "needs at least one tree")
    for number, flat in enumerate(flats):
        if found := flattening.difference(flats[0].structure, flat.structure):
            raise TreeError(
                "tree.stack", f"at {shown(found[0])} tree 0 has {found[1]}, but tree {number} has {found[2]}"
            )
        for path, first, leaf in zip(flat.paths, flats[0].leaves, flat.leaves, strict=True):
            if first.shape != leaf.shape:
                raise TreeError(
                    "tree.stack", f"at {shown(path)} tree 0 has shape {first.shape}, but tree {number} has {leaf.shape}"
                )
    return _filled(flats[0], (ops.stack(column, axis) for column in zip(*(f.leaves for f in flats), strict=True)))  # type: ignore[no-any-return]


def unstack(tree: T, axis: int = 0) -> list[T]:
    """The inverse of `stack`.

    >>> nv.tree.unstack({"a": nv.arange(2)})
    [{'a': array(0, dtype=int64)}, {'a': array(1, dtype=int64)}]
    """
    flat = Flat(tree, "tree.unstack")
    columns = [ops.unstack(leaf, axis) for leaf in flat.leaves]
    for path, column in zip(flat.paths, columns, strict=True):
        if len(column) != len(columns[0]):
            sizes = f"{len(columns[0])} at {shown(flat.paths[0])} and {len(column)} at {shown(path)}"
            raise TreeError("tree.unstack", f"axis {axis} must have one size, but has {sizes}")
    return [_filled(flat, row) for row in zip(*columns, strict=True)]
