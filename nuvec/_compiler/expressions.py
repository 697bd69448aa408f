"""Values that have no buffer yet. A view of an expression is pushed down to its leaves, so views cost nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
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
    distinct = {id(arg): arg for arg in args}.values()
    has_pieces = prim is CONCAT or any(isinstance(arg, Applied) and arg.has_pieces for arg in args)
    return Applied(prim, params, args, (COSTLY if prim.costly else 1) + sum(map(cost, distinct)), has_pieces, line)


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
    done: dict[int, Any] = {}

    def visit(part: Expression) -> Any:
        if id(part) not in done:
            if isinstance(part, Applied):
                done[id(part)] = Applied(
                    part.prim, part.params, tuple(map(visit, part.args)), part.cost, part.has_pieces, part.line
                )
            elif isinstance(part, Indexed):
                done[id(part)] = Indexed(visit(part.view), tuple(map(visit, part.indices)), part.strides)
            elif isinstance(part, Constant):
                return part
            elif (layout := change(part.layout)) is None:
                raise _NeedsCopy
            else:
                done[id(part)] = part._replace(layout=layout)
        return done[id(part)]

    try:
        return visit(expression)  # type: ignore[no-any-return]
    except _NeedsCopy:
        return None


def with_layouts(expression: Expression, change: Callable[[Layout], Layout]) -> Expression:
    result = map_layouts(expression, change)
    assert result is not None
    return result


def window_along(layout: Layout, axis: int, start: int, stop: int) -> Layout:
    shape = (*layout.shape[:axis], stop - start, *layout.shape[axis + 1 :])
    return Layout(shape, layout.strides, layout.offset + start * layout.strides[axis])


def parts(expression: Expression) -> Iterator[Expression]:
    """Each distinct subexpression. The view of an `Indexed` is no value of its own, and is left out."""
    seen, pending = set(), [expression]
    while pending:
        part = pending.pop()
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += part.args if isinstance(part, Applied) else part.indices if isinstance(part, Indexed) else ()


def layouts(expression: Expression) -> Iterator[Layout]:
    for part in parts(expression):
        if isinstance(part, View | Position):
            yield part.layout
        elif isinstance(part, Indexed):
            yield part.view.layout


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
    shape = estimates(next(layouts(expression), Layout.dense(())).shape)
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
