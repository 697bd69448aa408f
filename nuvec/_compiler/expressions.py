"""Values that have no buffer yet. A view of an expression is pushed down to its leaves, so views cost nothing."""

from __future__ import annotations

from collections.abc import Callable, Collection
from itertools import compress
from math import inf, prod
from typing import Any, NamedTuple, TypeAlias

import attrs

from nuvec._compiler.language import View
from nuvec._core.base.dtypes import DType
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.sizes import estimate, estimates
from nuvec._core.graph.primitive import Primitive
from nuvec._core.primitives.views import CONCAT


class Constant(NamedTuple):
    """A value that is written into the kernel's code."""

    dtype: DType
    bits: int


class Position(NamedTuple):
    layout: Layout


@attrs.frozen(eq=False)
class Indexed:
    """A view whose place moves further by each index times its stride."""

    view: View
    indices: tuple[Expression, ...]
    strides: tuple[int, ...]


@attrs.frozen(eq=False)
class Applied:
    prim: Primitive
    params: tuple[Any, ...]
    args: tuple[Expression, ...]
    cost: int
    has_pieces: bool  # holds a concatenation; see `pieces`
    line: str


Expression: TypeAlias = View | Constant | Position | Indexed | Applied

_FAR = 12  # elements
_MIN_TRANSPOSED = 1 << 13
COSTLY = 8  # in units of one cheap op


def applied(prim: Primitive, params: tuple[Any, ...], args: tuple[Expression, ...], line: str = "") -> Applied:
    total, has_pieces = COSTLY if prim.costly else 1, prim is CONCAT
    for arg in {id(arg): arg for arg in args}.values():
        total, has_pieces = total + cost(arg), has_pieces or (type(arg) is Applied and arg.has_pieces)
    return Applied(prim, params, args, total, has_pieces, line)


def cost(expression: Expression) -> int:
    """The work of computing one element. Reading a row that a loop's counter picks is as free as any load."""
    if isinstance(expression, Indexed):
        return sum(cost(index) + (not is_uniform(index)) * COSTLY for index in expression.indices)
    return expression.cost if isinstance(expression, Applied) else 0


def is_uniform(expression: Expression) -> bool:
    return not any(any(layout.strides) for layout in layouts(expression))


class _NeedsCopy(Exception):
    pass


def map_layouts(expression: Expression, change: Callable[[Layout], Layout | None]) -> Expression | None:
    """The expression with every leaf's layout changed, or None if one cannot be."""
    try:
        return _mapped(expression, change, {})  # type: ignore[no-any-return]
    except _NeedsCopy:
        return None


def _mapped(part: Any, change: Callable[[Layout], Layout | None], done: dict[int, Any]) -> Any:
    if (cls := type(part)) is Constant:
        return part
    if (result := done.get(id(part))) is not None:
        return result
    if cls is Applied:
        args = tuple([_mapped(arg, change, done) for arg in part.args])
        result = Applied(part.prim, part.params, args, part.cost, part.has_pieces, part.line)
    elif cls is Indexed:
        view, *indices = [_mapped(x, change, done) for x in (part.view, *part.indices)]
        result = Indexed(view, tuple(indices), part.strides)
    elif (layout := change(part.layout)) is None:
        raise _NeedsCopy
    else:
        result = View(part.buffer, layout) if cls is View else Position(layout)
    done[id(part)] = result
    return result


def with_layouts(expression: Expression, change: Callable[[Layout], Layout]) -> Expression:
    result = map_layouts(expression, change)
    assert result is not None
    return result


def window_along(layout: Layout, axis: int, start: int, stop: int) -> Layout:
    shape = (*layout.shape[:axis], stop - start, *layout.shape[axis + 1 :])
    return Layout(shape, layout.strides, layout.offset + start * layout.strides[axis])


def parts(expression: Expression) -> Collection[Expression]:
    """Each distinct subexpression. The view of an `Indexed` is no value of its own, and is left out."""
    found, pending = {}, [expression]
    while pending:
        part = pending.pop()
        if id(part) not in found:
            found[id(part)] = part
            if type(part) is Applied:
                pending += part.args
            elif type(part) is Indexed:
                pending += part.indices
    return found.values()


def layouts(expression: Expression) -> list[Layout]:
    if type(expression) is View:
        return [expression.layout]
    found: Any = parts(expression)
    return [(x.view if type(x) is Indexed else x).layout for x in found if type(x) not in (Applied, Constant)]


def distinct_elements(layout: Layout) -> int:
    """An estimate, as are the measures below."""
    return prod(compress(estimates(layout.shape), layout.strides))


def memory_order(expression: Expression, rank: int) -> list[int]:
    """The axes from the outermost in, as the largest array that it reads has them. Those that it lacks stay put."""

    def strides(part: View | Indexed) -> list[float]:
        picks = [layout for index in part.indices for layout in layouts(index)] if isinstance(part, Indexed) else []
        own = estimates((part.view if isinstance(part, Indexed) else part).layout.strides)
        return [inf if any(pick.strides[axis] for pick in picks) else abs(own[axis]) for axis in range(rank)]

    reads = [strides(part) for part in parts(expression) if isinstance(part, View | Indexed)]
    shape = estimates([*layouts(expression), Layout.dense(())][0].shape)
    largest = max(reads, key=lambda own: prod(compress(shape, own)), default=[0] * rank)
    moving = iter(sorted(compress(range(rank), largest), key=lambda axis: -largest[axis]))
    return [next(moving) if largest[axis] else axis for axis in range(rank)]


def gathered_elements(expression: Expression, axis: int) -> int:
    """How many elements vectors along that axis would have to collect from far apart."""
    return sum(
        distinct_elements(layout) for layout in layouts(expression) if abs(estimate(layout.strides[axis])) > _FAR
    )


def is_transposed(expression: Expression, shape: Shape) -> bool:
    """Whether it is large, and reads an array across its long rows. Only a map can do that fast, by tiles."""
    size = estimate(prod(shape))
    return size >= _MIN_TRANSPOSED and estimate(shape[-1]) > _FAR and gathered_elements(expression, -1) >= size
