"""Comparing elements, exactly or within a tolerance, and whole arrays. Results are arrays, so they can be traced."""

from __future__ import annotations

from collections.abc import Callable

from nuvec._core.base.dtypes import (
    bool_,
    float64,
    is_inexact,
    is_integer,
)
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.elementwise import cast, widen
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.ops.creation import zeros_like
from nuvec._frontend.ops.elementwise import add, isfinite, isnan, multiply, where
from nuvec._frontend.ops.mixed import comparable, holds, two_floats, unrounded
from nuvec._frontend.ops.pointwise import REAL, described, matching
from nuvec._frontend.ops.reductions import all

__all__ = ["allclose", "array_equal", "equal", "greater", "greater_equal", "isclose", "less", "less_equal", "not_equal"]


def _comparison(name: str, build: Callable[..., Node], doc: str) -> Callable[[ArrayLike, ArrayLike], Array]:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        pair = matching(x1, x2, REAL)
        if pair and pair[0].dtype.kind == "f" and type(number := x2 if isinstance(x1, Array) else x1) is int:
            pair = pair if holds(pair[0].dtype, number) else None
        return wrap(build(*(pair or comparable(x1, x2))))

    return described(function, name, doc)  # type: ignore[no-any-return]


equal = _comparison("equal", ew.equal, "`x1 == x2`.")
not_equal = _comparison("not_equal", ew.not_equal, "`x1 != x2`.")
less = _comparison("less", ew.less, "`x1 < x2`.")
less_equal = _comparison("less_equal", ew.less_equal, "`x1 <= x2`.")
greater = _comparison("greater", lambda a, b: ew.less(b, a), "`x1 > x2`.")
greater_equal = _comparison("greater_equal", lambda a, b: ew.less_equal(b, a), "`x1 >= x2`.")


def _equal(a: ArrayLike, b: ArrayLike, equal_nan: bool) -> Array:
    return equal(a, b) | (isnan(a) & isnan(b)) if equal_nan else equal(a, b)


@op
def isclose(a: ArrayLike, b: ArrayLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close to itself only.

    >>> nv.isclose([1.0, 2.0], [1.000001, 2.1])
    array([ True, False], dtype=bool)
    """
    nodes = unrounded(a, b)
    x, y = (wrap(widen(node) if is_inexact(node.dtype) else cast(node, float64)) for node in nodes)
    is_finite = isfinite(y)
    finite = where(is_finite, y, 0)
    gap = x - finite
    if any(is_integer(node.dtype) for node in nodes):
        gap = gap + (wrap(two_floats(nodes[0])[1]) - wrap(two_floats(nodes[1])[1]))
    is_near = is_finite & (abs(gap) <= add(multiply(abs(finite), rtol), atol))
    return is_near | _equal(wrap(nodes[0]), wrap(nodes[1]), equal_nan)


@op
def allclose(a: ArrayLike, b: ArrayLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `isclose` holds everywhere.

    >>> nv.allclose([1.0, 2.0], [1.0, 2.1], atol=0.2)
    array(True, dtype=bool)
    """
    return all(isclose(a, b, rtol, atol, equal_nan))


@op
def array_equal(a: ArrayLike, b: ArrayLike, /, equal_nan: bool = False) -> Array:
    """Whether the shapes and all values are equal. The dtypes may differ.

    >>> nv.array_equal([1, 2], [1.0, 2.0])
    array(True, dtype=bool)
    """
    x, y = (wrap(as_node(value, bool_)) for value in (a, b))  # for their shapes and device only
    return all(_equal(a, b, equal_nan)) if x.shape == y.shape else zeros_like(all(x))
