"""Indexing that NumPy can do by itself, as one node. Indices vary too much from call to call to be memoized."""

from __future__ import annotations

from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from nuvec._core.base.context import threads_off_fast_path
from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import DType, NumpyArray
from nuvec._core.base.errors import Error, user_line
from nuvec._core.base.layout import Shape
from nuvec._core.base.limits import MAX_AXES
from nuvec._core.graph.node import SMALL_BYTES, Node, Type, joined
from nuvec._core.primitives.sources import CONSTANT
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.memoize import is_plain_slice, nothing_watches
from nuvec._frontend.ops.selection import checked_index

_NAME = ("index",)


def plain_item(x: Array, index: Any) -> Array | None:
    """`x[index]`, or None unless it is valid and small, and no transform follows it."""
    if (node := _plain_node(x)) is None or (threads_off_fast_path and not nothing_watches()):
        return None
    if type(index) is int:
        shape = node.type.shape
        if not (shape and -shape[0] <= index < shape[0] and (row := _row_type(node.type))):
            return None
        return wrap(joined(itemgetter((index, ...)), (node,), _NAME, row))
    if type(index) is Array:
        return _rows(node, _plain_node(index))
    kind, items, has_ellipsis = node.type, index if type(index) is tuple else (index,), False
    if type(index) is np.ndarray and _few_rows(kind, index.shape, index.dtype):
        items = (index.copy(),)
    else:
        for item in items:
            if item is ...:
                has_ellipsis = True
            elif not (type(item) is int or item is None or (type(item) is slice and is_plain_slice(item))):
                return None
    runner = itemgetter(items if has_ellipsis else (*items, ...))  # without `...`, NumPy would give a scalar
    try:
        found = runner(_stand_in(kind.shape))
    except (IndexError, ValueError, OverflowError):
        return None
    if found.size * kind.dtype.itemsize >= SMALL_BYTES:
        return None
    return wrap(joined(runner, (node,), _NAME, kind.with_shape(found.shape)))


def _plain_node(x: Array) -> Node | None:
    node = x._node
    if type(x) is not Array or node.scopes or node.from_param or node.error or node.prim is CONSTANT:
        return None
    return node if node.type.device is CPU else None


@lru_cache(256)
def _row_type(kind: Type) -> Type | None:
    row = kind.with_shape(kind.shape[1:])
    return row if row.nbytes < SMALL_BYTES else None


@lru_cache(256)
def _few_rows(kind: Type, shape: Shape, dtype: DType) -> Type | None:
    """Their type. Empty results are left out, since NumPy checks no index for those."""
    result = kind.with_shape(shape + kind.shape[1:])
    is_usual = dtype.kind == "i" and kind.shape and kind.shape[0] and len(result.shape) <= MAX_AXES
    return result if is_usual and 0 < result.nbytes < SMALL_BYTES else None


@lru_cache(256)
def _stand_in(shape: Shape) -> NumpyArray:
    return np.broadcast_to(False, shape)


def _rows(node: Node, places: Node | None) -> Array | None:
    if places is None or (result := _few_rows(node.type, places.type.shape, places.type.dtype)) is None:
        return None
    return wrap(joined(partial(_checked_rows, user_line()), (node, places), _NAME, result))


def _checked_rows(line: str, x: NumpyArray, places: NumpyArray) -> Any:
    try:
        return x[places, ...]
    except IndexError:
        try:
            checked_index(places, len(x), 0, CPU)
        except Error as error:
            error.where = line
            raise
        raise
