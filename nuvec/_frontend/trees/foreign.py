"""Batches as other libraries' loaders give them: their own tensors, in their own mappings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import is_
from typing import Any

from nuvec._core.base.dlpack import host_array_of, is_on_host
from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.base.limits import MAX_TREE_DEPTH
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.trees.flat import NUMPY_LEAVES, leaves_within
from nuvec._frontend.trees.kinds import Batch, ModuleBase, kind_of

_OWN = (Array, ModuleBase, int, float, str, type(None))


def _imported(tensor: Any, op_name: str) -> Any:
    """A view for NumPy, so that it is treated as any host data is."""
    try:
        return host_array_of(tensor) if is_on_host(tensor) else ops.array(tensor)
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidTypeError(op_name, f"cannot read a {type(tensor).__name__}: {error}") from None


def as_tree(item: Any, op_name: str, convert: Callable[[Any], Any] | None = None, above: tuple[int, ...] = ()) -> Any:
    """With NumPy data for tensors, `convert` of all NumPy data, and a `Batch` for any other mapping of arrays.

    What holds none of these is given back itself, and so is a tree that flattening will refuse.
    """
    if isinstance(item, _OWN) or id(item) in above or len(above) > MAX_TREE_DEPTH:
        return item
    if isinstance(item, NUMPY_LEAVES):
        return item if convert is None else convert(item)
    if (tree_kind := kind_of(type(item))) is not None:
        (keys, old), above = tree_kind.split(item), (*above, id(item))
        pairs = zip(keys, old, strict=True)
        new = [x if tree_kind.is_static(key) else as_tree(x, op_name, convert, above) for key, x in pairs]
        return item if all(map(is_, new, old)) else tree_kind.build(keys, new)
    if hasattr(type(item), "__dlpack__"):
        return as_tree(_imported(item, op_name), op_name, convert)
    if isinstance(item, Mapping) and not hasattr(type(item), "tocsr"):  # one of SciPy's sparse formats is a dict
        entries = Batch({key: item[key] for key in item})  # `dict` would bypass a subclass's `__getitem__`
        batch = as_tree(entries, op_name, convert, (*above, id(item)))
        return batch if leaves_within(batch, (Array, *NUMPY_LEAVES)) else item
    return item
