"""Weights that come as a dict. PyTorch's tensors, and arrays as read from another tool's file, count as such a file."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from nuvec._frontend.arrays.array import Array
from nuvec._frontend.files import torch_format
from nuvec._frontend.files.contents import Contents, Tensor
from nuvec._frontend.files.disk import errors_about
from nuvec._frontend.files.layouts import Layout, in_our_layout
from nuvec._frontend.files.renaming import Rename, renamed
from nuvec._frontend.ops import asarray
from nuvec._frontend.trees.flat import Flat

_foreign = weakref.WeakValueDictionary[int, Array]()


def mark_as_foreign(items: Iterable[Any]) -> None:
    _foreign.update({id(x): x for x in items if isinstance(x, Array)})


def foreign_paths(flat: Flat) -> list[str]:
    """Found by their nodes, since a save works on copies. What a module holds is in our layout."""
    nodes = {id(x._node) for ref in _foreign.valuerefs() if (x := ref()) is not None}
    leaves = zip(flat.paths, flat.leaves, flat.in_module, strict=True)
    return [path for path, x, in_module in leaves if not in_module and isinstance(x, Array) and id(x._node) in nodes]


def _is_foreign(item: Any) -> bool:
    return id(item) in _foreign or torch_format.is_tensor(item)


def _contents(weights: Mapping[str, Any]) -> Contents:
    contents = Contents()
    for name, item in weights.items():
        if torch_format.is_tensor(item):
            contents.tensors[name] = torch_format.as_tensor(name, item)
        elif hasattr(item, "__array__"):
            contents.tensors[name] = Tensor.of(asarray(item))
        else:
            contents.values[name] = item
    return contents


def require_our_layout(weights: Mapping[str, Any], like: Any, op_name: str) -> None:
    if foreign := {name: item for name, item in weights.items() if _is_foreign(item)}:
        with errors_about("the dict", op_name):
            in_our_layout(_contents(foreign), like, None)


def converted(weights: dict[str, Any], like: Any, layout: Layout, prefix: str, rename: Rename | None) -> dict[str, Any]:
    """Under the paths and in the layout of `like`."""
    with errors_about("the dict", "Module.load_weights"):
        flat = dict(torch_format.entries(weights))
        if not (layout or prefix or rename is not None or any(map(_is_foreign, flat.values()))):
            return weights
        flat = renamed(Contents(values=flat), prefix, rename).values
        if layout is None:
            require_our_layout(flat, like, "Module.load_weights")
        contents = in_our_layout(_contents(flat), like, layout or "nuvec")
        return contents.values | {name: tensor.read() for name, tensor in contents.tensors.items()}
