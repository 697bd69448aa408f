"""What the methods of `Array` call: the public ops, and subscripts that keep a view linked to its base."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nuvec._frontend.arrays import views
from nuvec._frontend.arrays.array import OPS, Array, ArrayLike, Param
from nuvec._frontend.arrays.scalars import mark_of, replaced
from nuvec._frontend.arrays.unread_writes import Watched, used
from nuvec._frontend.ops import creation, protocols, subscripts
from nuvec._frontend.ops.plain_items import plain_item

__all__ = ["Array", "Param"]

_PLAIN_INDICES = (int, slice)


def _subscript(x: Array, index: Any) -> Array:
    item = plain_item(x, index)
    if item is None:
        return views.link_item(subscripts.get_item(x, index), x, index)
    if type(index) in _PLAIN_INDICES or (type(index) is tuple and ... not in index):
        return views.link(item, x, views.ITEM, index)
    return views.link_item(item, x, index)


def _set_items(x: Array, index: Any, values: ArrayLike) -> None:
    if isinstance(values, Watched):  # `x[i] += v` ends here, which counts as using the view `x[i]`
        used(values)
    x._write(subscripts.change_items(views.current(x), index, values, "set")._peek())


def _update_in_place(x: Array, name: str, other: ArrayLike) -> Any:
    old = x if getattr(x, "_base", None) is None else views.current(x)
    if not (old._node.type.shape or mark_of(x)):
        return replaced(x, OPS[name](x, other), name)
    x._write(subscripts.keeping_type(name)(old, other)._peek())
    return x


def register(namespace: Mapping[str, Any]) -> None:
    """Fills `OPS` with the public functions, and with the internal ones under a leading underscore."""
    OPS.update((name, value) for name, value in namespace.items() if callable(value))
    internal: list[Any] = [_subscript, _set_items, _update_in_place, views.current, views.note_write, views.rows]
    internal += [subscripts.get_item, subscripts.change_items, subscripts.assigned, creation.to_device]
    internal += [protocols.apply_ufunc, protocols.apply_function]
    OPS.update((f"_{function.__name__.lstrip('_')}", function) for function in internal)
