"""Finds arrays inside objects that are no trees. A transform would pass those through as if they were constants."""

from __future__ import annotations

import functools
import gc
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from nuvec._core.base.dtypes import is_inexact
from nuvec._core.base.errors import TreeError
from nuvec._core.base.iterators import reachable
from nuvec._frontend.arrays.array import Array, Param, is_scipy_sparse
from nuvec._frontend.trees.flat import (
    NUMPY_LEAVES,
    Container,
    Flat,
    Flattener,
    Static,
    Structure,
    join,
    parts_of,
    shown,
)
from nuvec._frontend.trees.kinds import ModuleBase
from nuvec._frontend.trees.statics import FixedCallable

_CODE = (type, types.FunctionType, types.MethodType, types.ModuleType, types.FrameType, FixedCallable)


def refuse_hidden_arrays(flat: Flat) -> None:
    """Fields with `skip=True`, and what functions capture, are constants by the user's choice."""
    for path, value, in_module in _static_entries(flat.structure, "", False) if flat.opaque else ():
        if _holds_differentiable(value, in_module, flat.numbers):
            raise _no_tree(flat.op_name, path, value, "derivatives would miss the values in it")


def refuse_hidden_batch(flat: Flattener, part: Structure, top: str = "") -> None:
    """For a part that is to be mapped or scanned. Any other object in it is passed whole, as a model or a setting."""
    for path, value, _ in _static_entries(part, top, False) if flat.opaque else ():
        if isinstance(value, Mapping | tuple | list | deque):
            items = reachable(value.values() if isinstance(value, Mapping) else value, parts_of)
            if any(isinstance(item, Array | np.ndarray) or _is_foreign_array(item) for item in items):
                raise _no_tree(flat.op_name, path, value, "its arrays would be passed whole")
        elif _is_foreign_array(value):
            raise _no_tree(flat.op_name, path, value, "it would be passed whole")


def _is_foreign_array(value: Any) -> bool:
    """Another library's, such as a PyTorch tensor or a pandas column."""
    is_array = hasattr(type(value), "__dlpack__") or hasattr(type(value), "__array__")
    return is_array and not isinstance(value, (Array, *NUMPY_LEAVES))


def _no_tree(op_name: str, path: str, value: Any, consequence: str) -> TreeError:
    name = type(value).__name__
    fix = f"use a plain tuple, list or dict, or make {name} a tree with @nv.define or nv.tree.register"
    if is_scipy_sparse(value):
        name, fix = f"SciPy {name}", "convert it with nv.sparse.csr_array, or let the function capture it"
    elif _is_foreign_array(value):
        fix = "convert it with nv.array, or let the function capture it"
    return TreeError(op_name, f"{shown(path)} is a {name}, which is no tree, so {consequence}; {fix}")


def _static_entries(part: Structure, path: str, in_module: bool) -> Iterator[tuple[str, Any, bool]]:
    if isinstance(part, Static):
        yield path, part.value, in_module
    elif isinstance(part, Container):
        in_module = in_module or issubclass(part.kind.cls, ModuleBase)
        for key, child in zip(part.keys, part.children, strict=True):
            if not part.kind.is_static(key):
                yield from _static_entries(child, join(path, key), in_module)


def _holds_differentiable(root: Any, in_module: bool, numbers: tuple[type, ...]) -> bool:
    """Only `Param`s count in a module or a `partial`. Floats and tensors count in collections, not as settings."""
    only_params = in_module or isinstance(root, functools.partial)
    pending, seen = [(root, True)], set()
    while pending:
        item, in_collections = pending.pop()
        if isinstance(item, Param):
            if not item.frozen:
                return True
        elif isinstance(item, Array | np.ndarray | np.generic):
            if not only_params and is_inexact(item.dtype):
                return True
        elif type(item) in numbers or (numbers and hasattr(type(item), "__dlpack__")):
            if in_collections and not only_params:
                return True
        elif id(item) not in seen and not isinstance(item, _CODE):
            seen.add(id(item))
            in_collections = in_collections and isinstance(item, Collection)
            pending += [(part, in_collections) for part in gc.get_referents(item)]
    return False
