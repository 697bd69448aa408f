"""Which array a view was taken from, and how a write to it goes back there. `unread_writes` decides when.

A view is what NumPy would not copy: a slice, a row, a reshape, a transpose and so on.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from nuvec._core.base.dtypes import is_complex, is_integer
from nuvec._core.base.sizes import Size
from nuvec._core.graph.node import LARGE_WEIGHT, Node
from nuvec._core.primitives.elementwise import make_complex
from nuvec._frontend.arrays.array import OPS, Array, wrap
from nuvec._frontend.arrays.unread_writes import UnreadWrite, Watched, node_of, own_write

_MAX_DEPTH = 8  # of a chain of views, which `x = x[1:]` in a loop would grow without end


class ViewRule(NamedTuple):
    """How a view is taken from its base, given the op's other arguments, and how values for it are put into a copy."""

    take: Callable[[Array, Any], Array]
    put: Callable[[ViewRule, Link, Array, Array], Array | None]


class Link(NamedTuple):
    """What a view has in `_base`, as a plain tuple, which is quicker to make. It keeps no large array alive."""

    base: Callable[[], Array | None]
    base_node: Any  # or a weak reference to it; tells whether the base has been changed since
    rule: ViewRule | None  # None if a write cannot go back
    arguments: Any
    above: Any  # the base's own link, for when the base is gone
    depth: int


def link(view: Array, base: Any, rule: ViewRule | None, arguments: Any) -> Array:
    above, depth = getattr(base, "_base", None), 0
    if above is not None and (depth := above[-1] + 1) > _MAX_DEPTH:
        nearest = next((step for step in _chain(above) if step.base() is not None), None)
        above, depth = nearest and (nearest.base, nearest.base_node, None, None, None, 0), 1
    node = base._node if type(base) is Array else _stored_node(base)
    is_small_data = type(node) is Node and node.weight < LARGE_WEIGHT  # holding a large one would block its donation
    view._base = ref(base), node if is_small_data else ref(node), rule, arguments, above, depth
    return view


def _stored_node(x: Any) -> Any:
    return getattr(x, "_param", x)._node  # a leaf variable keeps its value in a `Param`


def _chain(fields: Any) -> Iterator[Link]:
    while fields is not None:
        yield (step := Link._make(fields))
        fields = step.above


def may_share_memory(x: Array, y: Array) -> bool:
    """Whether they could in NumPy: one is a view of the other, or both are of a third, unless of different parts."""
    first, second = ([*_chain(getattr(own, "_base", None))] for own in (x, y))
    if first and second and first[0].base is second[0].base and (base := first[0].base()) is not None:
        steps = first[0], second[0]
        indices = [step.arguments if type(step.arguments) is tuple else (step.arguments,) for step in steps]
        is_plain = all(type(part) in (int, slice) for index in indices for part in index)
        if is_plain and all(step.rule is ITEM or step.rule is ROW for step in steps):
            like = np.empty(base.shape, np.bool_)
            return np.shares_memory(like[(*indices[0], ...)], like[(*indices[1], ...)])
    ours, theirs = [ref(x), *(step.base for step in first)], [ref(y), *(step.base for step in second)]
    return any(a is b for a in ours for b in theirs)  # an object has one plain weak reference, which outlives it


# Writing.


def current(x: Array) -> Array:
    """The value for an update in place, which does not count as reading a view."""
    fields = getattr(x, "_base", None)
    if fields is not None and fields[2] is ROW and (base := fields[0]()) is not None:
        return current(base)[fields[3]]
    return _unseen(x) if isinstance(x, Watched) else x


def _unseen(x: Array) -> Array:
    write = own_write(x)
    return wrap(node_of(x)) if write is not None and write.is_here() else x


def note_write(view: Array) -> None:
    """The view has just been given a new value."""
    base_ref, _, rule, arguments, above, _ = view._base
    base = base_ref()
    if rule is ROW and base is not None:
        base._write(_with_items(current(base), arguments, view)._peek())
    elif above is None and base is not None:
        UnreadWrite(view, [base], _write_back)
    elif bases := [base for step in _chain(view._base) if (base := step.base()) is not None]:
        UnreadWrite(view, bases, _write_back)
    else:
        view._base = None


def _write_back(view: Array) -> bool:
    steps: list[tuple[ViewRule, Link]] = []
    for step in _chain(view._base):
        if step.rule is None:
            return False
        steps.append((step.rule, step))
        if (base := step.base()) is not None:
            break
    assert base is not None
    node_then = step.base_node if isinstance(step.base_node, Node) else step.base_node()
    if step.rule is not ROW and node_then is not _stored_node(base):
        return False
    olds = [current(base)]
    for rule, step in reversed(steps[1:]):
        olds.append(rule.take(olds[-1], step.arguments))
    new = view
    for rule, step in steps:
        if (changed := rule.put(rule, step, olds.pop(), new)) is None:
            return False
        new = changed
    base._write(new._peek())
    return True


def _with_items(x: Array, index: Any, values: Array) -> Array:
    return x.at[index].set(values)


def _put_item(rule: ViewRule, step: Link, old: Array, values: Array) -> Array:
    return _with_items(old, step.arguments, values)


def _put_reshaped(rule: ViewRule, step: Link, old: Array, values: Array) -> Array:
    return values.reshape(old.shape)


def _put_if_contiguous(rule: ViewRule, step: Link, old: Array, values: Array) -> Array | None:
    """Only a contiguous view writes back, since NumPy's `reshape` may copy any other."""
    args, options, _ = step.arguments
    is_by_rows = not any(isinstance(x, str) and x != "C" for x in (*args, *options.values()))
    is_contiguous = all(map(_keeps_order, _chain(step.above)))
    return values.reshape(old.shape) if is_by_rows and is_contiguous else None


def _keeps_order(step: Link) -> bool:
    if step.rule is ITEM or step.rule is ROW:
        return step.arguments.__class__ is int or (type(step.arguments) is slice and step.arguments.step in (None, 1))
    return step.rule is not None and step.rule.put in (_put_reshaped, _put_if_contiguous)


def _put_by_places(rule: ViewRule, step: Link, old: Array, values: Array) -> Array:
    """The same view of an array of positions tells where each element came from."""
    places = rule.take(OPS["arange"](old.size, device=old.device).reshape(old.shape), step.arguments)
    return _with_items(old.ravel(), places, values).reshape(old.shape)


def _put_real(rule: ViewRule, step: Link, old: Array, values: Array) -> Array:
    return _from_parts(values, old.imag) if is_complex(old.dtype) else values


def _put_imag(rule: ViewRule, step: Link, old: Array, values: Array) -> Array | None:
    return _from_parts(old.real, values) if is_complex(old.dtype) else None


def _from_parts(real: Array, imag: Array) -> Array:
    return wrap(make_complex(real._read(), imag._read()))


# Taking views.

ITEM, ROW = ViewRule(operator.getitem, _put_item), ViewRule(operator.getitem, _put_item)
_PUTS = {
    name: put
    for put, names in (
        (_put_if_contiguous, "reshape ravel unflatten"),
        (_put_reshaped, "expand_dims squeeze atleast_1d atleast_2d atleast_3d asarray ascontiguousarray astype"),
        (_put_by_places, "transpose matrix_transpose swapaxes moveaxis flip flipud fliplr rot90"),
        (_put_by_places, "split array_split hsplit vsplit dsplit unstack"),
        (_put_real, "real"),
        (_put_imag, "imag"),
        (None, "broadcast_to diagonal diag as_strided sliding_window_view view einsum"),  # most are read-only in NumPy
    )
    for name in names.split()
}
# These ops give a view only for some arguments.
_IS_VIEW: dict[str, Callable[[Array, Array, Any, Any], bool]] = {
    "asarray": lambda x, result, args, options: result._type == x._type and not options.get("copy"),
    "ascontiguousarray": lambda x, result, args, options: result.dtype is x.dtype,
    "astype": lambda x, result, args, options: options.get("copy") is False and result._type == x._type,
    "diag": lambda x, result, args, options: x.ndim == 2,
    "einsum": lambda x, result, args, options: len(args) == 2 and _sums_nothing(*str(args[0]).split("->")),
    "split": lambda x, result, args, options: False,  # the `split` that gives one array is that of random keys
}


def _sums_nothing(inputs: str, output: str | None = None) -> bool:
    return output is None or set(inputs.strip()) <= set(output)


def linking(op: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The op of this name, made to link its results to their base if they are views."""
    if name not in _PUTS:
        return op

    def take(base: Array, arguments: Any) -> Any:
        args, options, part = arguments
        result = op(base, *args, **options)
        return result if part is None else result[part]

    put, is_view, place = _PUTS[name], _IS_VIEW.get(name), int(name == "einsum")
    rule = put and ViewRule(take, put)

    @functools.wraps(op)
    def linked(*args: Any, **options: Any) -> Any:
        result = op(*args, **options)
        base = args[place] if len(args) > place else None
        if not isinstance(base, Array) or result is base:
            return result
        if not isinstance(result, Array):
            for part, view in enumerate(result if put is _put_by_places else ()):
                link(view, base, rule, (args[1:], options, part))
        elif is_view is None or (not result.is_failed() and is_view(base, result, args, options)):
            link(result, base, rule, (args[1:], options, None))
            if not result._node.type.shape and base._node.type.shape:
                result._in_place = True
        return result

    return linked


def link_item(item: Array, base: Array, index: Any) -> Array:
    """Links `base[index]`, unless the index has lists or arrays, of which NumPy gives a copy."""
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        if type(part) is slice:
            bounds = (part.start, part.stop, part.step)
            part = slice(*[operator.index(x) if hasattr(x, "__index__") and type(x) is not Size else x for x in bounds])
        elif isinstance(part, Array) and not part.is_failed() and not part.shape and is_integer(part.dtype):
            part = wrap(part._peek())  # the handle may change
        elif not (part is None or part is ... or part.__class__ is int or isinstance(part, np.integer)):
            return item
        parts.append(part)
    if not item._node.type.shape and any(part is ... for part in parts):
        item._in_place = True
    return link(item, base, ITEM, tuple(parts) if isinstance(index, tuple) else parts[0])


def rows(x: Array) -> Iterator[Array]:
    """As in NumPy, a loop sees what earlier turns wrote, and a write to the row of this turn changes `x` at once."""
    for position in range(len(x)):
        row = (_unseen(x) if isinstance(x, Watched) else x)[position]
        _, base_node, _, _, _, depth = row._base
        rest = position, getattr(x, "_base", None), depth
        row._base = ref(x), base_node, ROW, *rest
        try:
            yield row
        finally:  # `a, b = x` gives views like any other
            row._base = ref(x), base_node, ITEM, *rest
