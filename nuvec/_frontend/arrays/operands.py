"""Turns array-likes into nodes, and promotes and broadcasts them. Errors get their op's name from `failures.op`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from nuvec._backends.host_memory import POOLED_BYTES, allocate
from nuvec._core.base import dtypes
from nuvec._core.base.context import context, shape_cache
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import (
    DType,
    NumpyArray,
    bool_,
    canonical,
    complex_dtype,
    int64,
    is_complex,
    is_inexact,
    is_integer,
)
from nuvec._core.base.errors import Error, InvalidTypeError, InvalidValueError, RangeError
from nuvec._core.base.layout import Shape
from nuvec._core.base.limits import MAX_AXES, require_room
from nuvec._core.base.sizes import Real, Size, plain
from nuvec._core.graph.node import Node, Type, host_data
from nuvec._core.primitives.elementwise import cast
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import broadcast, concat, expand, transfer
from nuvec._frontend.arrays.arguments import length_of
from nuvec._frontend.arrays.array import ArrayLike
from nuvec._frontend.arrays.handle import Handle

_SEQUENCES = (list, tuple, range)
_PLAIN_CLASSES: dict[type, type] = {Size: int, Real: float}


def refuse_masked(x: Any) -> None:
    """Refuses a masked array, whose hidden values would count once the mask is dropped."""
    if type(x) is not np.ndarray and isinstance(x, np.ndarray) and np.ma.is_masked(x):
        fix = "pass x.filled(value) or x.compressed(), and the mask as an array of its own"
        raise InvalidTypeError("array", f"a NumPy masked array would lose its mask; {fix}")


def from_numpy(array: NumpyArray, device: Device, *, copy: bool = True) -> Node:
    if type(array) is not np.ndarray:
        refuse_masked(array)
    dtype = canonical(array.dtype, "array")
    if not copy and array.flags.c_contiguous and array.flags.aligned and array.dtype is dtype:
        own = np.asarray(array).view()  # the caller may reshape theirs
    elif array.nbytes < POOLED_BYTES:
        own = np.array(array, dtype, order="C")
    else:
        own = allocate(array.shape, dtype)
        own[...] = array
    return transfer(host_data(own, dtype), device)


def leaf_types(nested: Sequence[Any]) -> set[type]:
    found: set[type] = set()
    _require_room_for(nested)
    items = _samples(nested)
    for _ in range(MAX_AXES):
        classes = {_PLAIN_CLASSES.get(cls, cls) for cls in set(map(type, items))}
        found.update(cls for cls in classes if not issubclass(cls, _SEQUENCES))
        if classes <= found:
            return found
        rows = {id(item): item for item in items if isinstance(item, _SEQUENCES)}  # each once, in case of a cycle
        items = list(chain.from_iterable(map(_samples, rows.values())))
    raise InvalidValueError("", f"the lists contain themselves or nest too deep: an array has at most {MAX_AXES} axes")


def _samples(items: Sequence[Any]) -> Sequence[Any]:
    """Enough of the items to show their types."""
    return items[:1] if type(items) is range else items


def _require_room_for(nested: Any) -> None:
    """Ranges, and lists that repeat one row, can stand for far more numbers than memory holds."""
    count = 1
    for _ in range(MAX_AXES):
        if not (isinstance(nested, _SEQUENCES) and nested):
            require_room(count * 8)  # NumPy first turns them into lists
            return
        count *= length_of(nested)
        nested = nested[0]


def _weak_kind(x: Any) -> type | None:
    """The widest type of a Python number, or of nested lists of nothing else. They take their dtype from others."""
    if x.__class__ in (float, int):
        return float if isinstance(x, float) else int
    if isinstance(x, np.ndarray):
        return None
    classes = leaf_types(x) if isinstance(x, _SEQUENCES) else {type(x)}
    if any(issubclass(cls, np.generic) or not issubclass(cls, int | float | complex) for cls in classes):
        return None
    if classes == {bool}:
        return bool
    if any(issubclass(cls, complex) for cls in classes):
        return complex
    return int if classes and all(issubclass(cls, int) for cls in classes) else float


def _with_weak(dtype: DType | None, classes: Sequence[type | None]) -> DType:
    if complex in classes:
        return complex_dtype(_with_weak(dtype, [float]))
    if float in classes and (dtype is None or not is_inexact(dtype)):
        return context.settings.default_float
    if int in classes and (dtype is None or dtype is bool_):
        return int64
    return bool_ if dtype is None else dtype


def _weak_node(x: Any, dtype: DType, device: Device, shape: Shape = ()) -> Node:
    if is_integer(dtype) and _weak_kind(x) is float:
        return cast(_weak_node(x, dtypes.float64, device, shape), dtype)
    try:
        if not isinstance(x, _SEQUENCES):
            return full(Type(shape, dtype, device), x)
        return from_numpy(dtypes.rounded(plain(x) if context.symbols else x, dtype), device, copy=False)
    except OverflowError:
        shown = "a number" if isinstance(x, _SEQUENCES) else x
        raise RangeError("", f"{shown} does not fit {dtype}; cast the array to a wider dtype first") from None
    except ValueError:
        raise InvalidValueError("", "the nested lists have different lengths") from None


def _typed_node(x: Any, device: Device) -> Node:
    if isinstance(x, Handle):
        return x._read()
    if isinstance(x, np.ndarray):
        return from_numpy(x, device)
    if isinstance(x, np.generic):
        return full(Type((), canonical(x.dtype), device), x)
    if isinstance(x, _SEQUENCES):
        if all(cls is np.ndarray or issubclass(cls, np.generic) for cls in leaf_types(x)):
            try:
                return from_numpy(np.array(x), device, copy=False)
            except ValueError as error:
                if isinstance(error, Error):  # else stacking them says what is wrong
                    raise
        return stacked(promoted(x, device=device), 0)
    if hasattr(x, "__array__") or isinstance(x, memoryview):
        return from_numpy(np.asanyarray(x), device)
    raise InvalidTypeError("", f"needs an array or a number, not a {type(x).__name__}")


def stacked(nodes: Sequence[Node], axis: int) -> Node:
    for position, node in enumerate(nodes):
        if node.shape != nodes[0].shape:
            raise InvalidValueError(
                "", f"shapes must be equal, but item 0 has {nodes[0].shape} and item {position} has {node.shape}"
            )
    return concat([expand(node, axis) for node in nodes], axis)


def as_node(x: ArrayLike, dtype: DType | None = None, device: Device | None = None) -> Node:
    """`device` is for what has none yet. Python numbers are rounded straight to `dtype`.

    Only `astype` may drop an imaginary part.
    """
    if isinstance(x, Handle):
        node = x._read()
    elif (cls := _weak_kind(x)) is not None:
        if cls is complex and dtype is not None and not (is_complex(dtype) or dtype is bool_):
            raise InvalidTypeError("", f"a complex number does not fit {dtype}; use a complex dtype, or its real part")
        return _weak_node(x, _with_weak(None, [cls]) if dtype is None else dtype, device or context.settings.device)
    elif dtype is not None and isinstance(x, _SEQUENCES):
        return stacked([as_node(item, dtype, device) for item in x], 0)
    else:
        node = _typed_node(x, device or context.settings.device)
    if dtype is None:
        return node
    if is_complex(node.dtype) and not (is_complex(dtype) or dtype is bool_):
        raise InvalidTypeError("", f"an array of {dtype} cannot hold complex numbers; take their real part first")
    return cast(node, dtype)


def as_float(x: ArrayLike) -> Node:
    (node,) = promoted([x], floating=True)
    return node


def promoted(operands: Sequence[ArrayLike], *, floating: bool = False, device: Device | None = None) -> list[Node]:
    """The operands in one dtype, which is a float or complex if `floating`."""
    alike: list[Node] = []  # the usual operands are arrays of one dtype
    for x in operands:
        if not isinstance(x, Handle) or (alike and x._node.type.dtype is not alike[0].type.dtype):
            break
        alike.append(x._read())
    else:
        if alike and (not floating or is_inexact(alike[0].type.dtype)):
            return alike
    nodes = [x._read() if isinstance(x, Handle) else None for x in operands]
    device = next((node.type.device for node in nodes if node is not None), device or context.settings.device)
    classes: list[type | None] = [float] if floating else []
    for position, x in enumerate(operands):
        if nodes[position] is None:
            classes.append(_weak_kind(x))
            if classes[-1] is None:
                nodes[position] = _typed_node(x, device)
    dtype = promoted_dtype([node.type.dtype for node in nodes if node is not None], classes)
    pairs = zip(operands, nodes, strict=True)
    return [_weak_node(x, dtype, device) if node is None else cast(node, dtype) for x, node in pairs]


def promoted_dtype(typed: Sequence[DType], weak_kinds: Sequence[type | None]) -> DType:
    return _with_weak(_promote_all(*typed) if typed else None, weak_kinds)


@lru_cache(256)
def _promote_all(*typed: DType) -> DType:
    inexact = [dtype for dtype in typed if is_inexact(dtype)]
    return reduce(dtypes.promote, inexact or typed)


@shape_cache(1024)
def common_shape(*shapes: Shape) -> Shape:
    """`np.broadcast_shapes` stops at 32 axes."""
    common = []
    for column in zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes = [size for size in column if size != 1] or [1]
        if sizes.count(sizes[0]) < len(sizes):
            listed = " and ".join(map(str, shapes))
            hint = "from the last axis back, sizes must be equal or 1"
            raise InvalidValueError("", f"shapes {listed} do not broadcast; {hint}")
        common.append(sizes[0])
    return tuple(reversed(common))


def aligned(nodes: Sequence[Node]) -> list[Node]:
    shape = common_shape(*[node.type.shape for node in nodes])
    return [broadcast(node, shape) for node in nodes]


def device_of(*values: Any) -> Device | None:
    """Where an op's host data goes: to the device of its arrays."""
    return next((x.device for x in values if isinstance(x, Handle)), None)


def on_one_device(arrays: Sequence[ArrayLike]) -> list[Node]:
    """Each in its own dtype. Those that have no device yet go where the others are."""
    device = device_of(*arrays)
    return [as_node(x, None, device) for x in arrays]
