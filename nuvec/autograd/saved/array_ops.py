"""The entries of the ops that make, move, reduce and order elements."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from nuvec._core.base.context import context
from nuvec._core.base.dtypes import bool_, int64
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.graph.node import Node, Type, connect
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Equation
from nuvec._core.primitives import convolution, cumulative, indexing, pooling, searching, sorting, sources, views
from nuvec._core.primitives.matmul import MATMUL, matmul
from nuvec._core.primitives.reductions import REDUCE, reduce
from nuvec._core.primitives.windows import Slide, Slides
from nuvec._frontend.arrays.operands import broadcast_into
from nuvec.autograd.saved.fields import MAX_AXES, MAX_ELEMENTS, Fields, require, require_size
from nuvec.autograd.saved.vocabulary import MANY, entry, guarded, require_alike, require_kind, require_type

_KINDS = ("sum", "prod", "max", "min")
_ROLES = ("image", "weights", "features")


def _shape(op: Equation) -> dict[str, Any]:
    return {"shape": op.types[0].shape}


def _constant_fields(op: Equation) -> dict[str, Any]:
    dtype = op.types[0].dtype
    return _shape(op) | {"dtype": dtype.name, "bits": f"{op.params[0]:0{2 * dtype.itemsize}x}"}


@entry("constant", sources.CONSTANT, 0, _constant_fields)
def _constant(fields: Fields) -> Node:
    kind, bits = Type(fields.shape(), fields.dtype(), context.settings.device), fields.text("bits")
    is_valid = len(bits) == 2 * kind.dtype.itemsize and set(bits) <= set("0123456789abcdef")
    require(is_valid and (kind.dtype is not bool_ or int(bits, 16) <= 1), f"its bits are no {kind.dtype}")
    return connect(sources.CONSTANT, (), (int(bits, 16),), kind)


@entry("iota", sources.IOTA, 0, lambda op: {"length": op.types[0].size})
def _iota(fields: Fields) -> Node:
    return sources.iota(fields.integer("length"), context.settings.device)


@entry("reshape", views.RESHAPE, 1, _shape)
def _reshape(fields: Fields, x: Node) -> Node:
    shape = fields.shape()
    require(prod(shape) == x.type.size, f"shape {x.shape} cannot become {shape}")
    return views.reshape(x, shape)


@entry("transpose", views.TRANSPOSE, 1, "axes")
def _transpose(fields: Fields, x: Node) -> Node:
    axes = fields.axes("axes", x.ndim)
    require(len(axes) == x.ndim, f"'axes' must have all {x.ndim} axes")
    return views.transpose(x, axes)


entry("broadcast", views.BROADCAST, 1, _shape)(lambda fields, x: broadcast_into(x, fields.shape()))
entry("stop_gradient", views.STOP_GRADIENT, 1)(lambda fields, x: connect(views.STOP_GRADIENT, (x,), (), x.type))


def _window(fields: Fields, whole: Shape, part: Shape) -> tuple[Shape, Shape]:
    require(len(part) == len(whole), f"shape {part} is no window of {whole}")
    starts, steps = (fields.integers(name, len(whole), -MAX_ELEMENTS) for name in ("starts", "steps"))
    for length, extent, start, step in zip(whole, part, starts, steps, strict=True) if all(part) else ():
        is_inside = step and 0 <= start < length and 0 <= start + (extent - 1) * step < length
        require(is_inside, f"the window reaches outside shape {whole}")
    return starts, steps


def _window_fields(op: Equation) -> dict[str, Any]:
    """A step that is never taken may be of any size."""
    return {"starts": op.params[0], "steps": [step if abs(step) < MAX_ELEMENTS else 1 for step in op.params[1]]}


@entry("slice", views.SLICE, 1, lambda op: _shape(op) | _window_fields(op))
def _slice(fields: Fields, x: Node) -> Node:
    shape = fields.shape()
    starts, steps = _window(fields, x.shape, shape)
    return views.window(x, starts, steps, shape) if all(shape) else sources.zeros(x.type.with_shape(shape))


@entry("update", views.UPDATE, 2, _window_fields)
def _update(fields: Fields, x: Node, values: Node) -> Node:
    require_type(values, x.type.with_shape(values.shape))
    return views.update(x, values, *_window(fields, x.shape, values.shape))


@entry("as_strided", indexing.STRIDED, 1, lambda op: op.params[0]._asdict())
def _as_strided(fields: Fields, x: Node) -> Node:
    require(x.ndim, "its input has no axes")
    shape = fields.shape()
    layout = Layout(shape, fields.integers("strides", len(shape), -MAX_ELEMENTS), fields.integer("offset"))
    if 0 in (*shape, *x.shape[:-1]):
        return sources.zeros(x.type.with_shape(x.shape[:-1] + shape))
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, layout.strides, strict=True)]
    lowest, highest = (layout.offset + sum(bound(reach, 0) for reach in reaches) for bound in (min, max))
    require(lowest >= 0 and highest < x.shape[-1], f"the view reaches outside shape {x.shape}")
    return indexing.strided(x, layout)


def _axis(fields: Fields, x: Node) -> int:
    return fields.integer("axis", 0, x.ndim - 1)


@entry("concat", views.CONCAT, range(1, MANY), "axis")
def _concat(fields: Fields, *parts: Node) -> Node:
    first, axis = parts[0], _axis(fields, parts[0])
    for part in parts:
        require(part.ndim == first.ndim, f"shapes {first.shape} and {part.shape} cannot be joined")
        require_type(part, first.type.with_shape((*first.shape[:axis], part.shape[axis], *first.shape[axis + 1 :])))
    return views.concat(parts, axis)


def _indices(fields: Fields, x: Node, indices: Nodes) -> tuple[list[Node], Shape]:
    axes = fields.axes("axes", x.ndim)
    require(len(axes) == len(indices), "it needs an index for each of its axes")
    for index, axis in zip(indices, axes, strict=True):
        require_type(index, indices[0].type.with_dtype(int64))
        require(x.shape[axis] or not index.type.size, f"axis {axis} has size 0, so no index is in range")
    return [guarded(index, x.shape[axis]) for index, axis in zip(indices, axes, strict=True)], axes


@entry("gather", indexing.GATHER, range(2, MAX_AXES + 2), "axes")
def _gather(fields: Fields, x: Node, *indices: Node) -> Node:
    return indexing.gather(x, *_indices(fields, x, indices))


@entry("scatter", indexing.SCATTER, range(3, MAX_AXES + 3), "kind axes")
def _scatter(fields: Fields, x: Node, values: Node, *indices: Node) -> Node:
    places, axes = _indices(fields, x, indices)
    require_type(values, indexing.gather(x, places, axes).type)
    return indexing.scatter(fields.choice("kind", ("set", *_KINDS)), x, values, places, axes)


@entry("reduce", REDUCE, 1, "kind axis")
def _reduce(fields: Fields, x: Node) -> Node:
    return reduce(fields.choice("kind", _KINDS), x, [_axis(fields, x)])


@entry("first_extreme", searching.FIRST_EXTREME, 1, "kind axis")
def _first_extreme(fields: Fields, x: Node) -> Node:
    require_kind(x.dtype, "biuf")
    require(x.shape[axis := _axis(fields, x)], "its axis is empty")
    return searching.first_extreme(fields.choice("kind", ("max", "min")), x, axis)


@entry("accumulate", cumulative.ACCUMULATE, range(1, 3), "kind axis")
def _accumulate(fields: Fields, *inputs: Node) -> Node:
    require_alike(inputs, "f" if inputs[1:] else "biuf")
    kind = fields.choice("kind", ("affine",) if inputs[1:] else _KINDS)
    return cumulative.accumulate(kind, _axis(fields, inputs[0]), *inputs)


def _require_rows(x: Node) -> None:
    require_kind(x.dtype, "biuf")
    require(x.ndim, "its input has no axes")


@entry("sort", sorting.SORT, 1, "descending")
def _sort(fields: Fields, x: Node) -> Node:
    _require_rows(x)
    return sorting.sort(x, fields.flag("descending"))


@entry("argsort", sorting.ARGSORT, 1, lambda op: {"descending": op.params[0], "count": op.types[0].shape[-1]})
def _argsort(fields: Fields, x: Node) -> Node:
    _require_rows(x)
    return sorting.argsort(x, fields.flag("descending"), fields.integer("count", 0, x.shape[-1]))


@entry("searchsorted", sorting.BISECT, 2, "after_equals")
def _searchsorted(fields: Fields, ordered: Node, values: Node) -> Node:
    _require_rows(ordered)
    require(ordered.ndim == values.ndim == 2, "it takes two matrices")
    require_type(values, ordered.type.with_shape((ordered.shape[0], values.shape[1])))
    return sorting.bisect(ordered, values, fields.flag("after_equals"))


@entry("matmul", MATMUL, 2, "_")
def _matmul(fields: Fields, a: Node, b: Node) -> Node:
    require_kind(a.dtype, "fc")
    require(a.ndim == b.ndim >= 2, f"shapes {a.shape} and {b.shape} cannot be multiplied")
    require_type(b, a.type.with_shape((*a.shape[:-2], a.shape[-1], b.shape[-1])))
    return matmul(a, b, False)


def _slide_fields(slides: Slides) -> dict[str, Any]:
    return {name: [getattr(slide, name) for slide in slides] for name in Slide._fields}


def _slides(fields: Fields) -> Slides:
    pixels = fields.integers("pixels", None, 1)
    require(pixels, "it needs a spatial axis")
    others = [
        fields.integers(name, len(pixels), -MAX_ELEMENTS if name == "before" else 1) for name in Slide._fields[1:]
    ]
    return tuple(map(Slide, pixels, *others))


def _convolution_fields(op: Equation) -> dict[str, Any]:
    return {"result": _ROLES[op.params[0]]} | _slide_fields(op.params[1])


@entry("convolution", convolution.CONVOLUTION, 2, _convolution_fields)
def _convolution(fields: Fields, a: Node, b: Node) -> Node:
    wanted, slides = convolution.Role(_ROLES.index(fields.choice("result", _ROLES))), _slides(fields)
    require_kind(a.dtype, "f")
    require(a.dtype is b.dtype and a.ndim == b.ndim >= len(slides) + 3, f"it cannot take {a.type} and {b.type}")
    require(a.type.size and b.type.size, "an input is empty")
    result = convolution.bind_convolution(wanted, a, b, slides)
    shapes = [a.shape, b.shape]
    shapes.insert(wanted, result.shape)
    image, weights, features = shapes
    lead, (inputs, groups, outputs) = image[: -len(slides) - 2], weights[-3:]

    def around(pixels: Sequence[int], positions: Sequence[int]) -> tuple[Shape, Shape]:
        return (*lead, *pixels, groups, inputs), (*lead, *positions, groups, outputs)

    fits = (image, features) == around([s.pixels for s in slides], [s.positions for s in slides])
    require(fits and weights[:-3] == (*lead[:-1], *(s.taps for s in slides)), "its shapes do not fit its windows")
    pixels = [s.pixels + sum(s.pixel_margins()) for s in slides]
    positions = [s.positions + (s.pixels + abs(s.before) + s.taps * s.dilation) // s.stride for s in slides]
    for padded in around(pixels, positions):
        require_size(padded)
    return result


@entry("max_pool", pooling.MAX_POOL, 1, lambda op: _slide_fields(op.params[0]))
def _max_pool(fields: Fields, x: Node) -> Node:
    slides = _slides(fields)
    require_kind(x.dtype, "biuf")
    require(x.shape[-len(slides) - 1 : -1] == tuple(s.pixels for s in slides), "its shape does not fit its windows")
    require(not any(s.before or any(s.pixel_margins()) for s in slides), "a window reaches outside the image")
    require(prod(s.taps for s in slides) <= 32, "a window is past the limit of 32 taps")
    return pooling.max_pool(x, slides)
