"""Comparisons, and logic on truth values and on bits. Results are arrays, so they can be traced."""

from __future__ import annotations

from collections.abc import Callable

from nuvec._core.base.dtypes import bool_, float64, is_inexact, is_integer, uint64
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.elementwise import cast, widen
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import aligned, as_node
from nuvec._frontend.ops.creation import zeros_like
from nuvec._frontend.ops.elementwise import add, isfinite, isnan, multiply, where
from nuvec._frontend.ops.promotion import (
    REAL,
    BinaryOp,
    binary,
    comparable,
    described,
    holds,
    matching,
    two_floats,
    unary,
    unrounded,
)
from nuvec._frontend.ops.reductions import all

__all__ = [
    "allclose", "array_equal", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "equal", "greater", "greater_equal", "invert", "isclose", "left_shift",
    "less", "less_equal", "logical_and", "logical_not", "logical_or", "logical_xor", "not_equal", "right_shift",
]  # fmt: skip


def _comparison(name: str, build: Callable[..., Node], doc: str) -> BinaryOp:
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
    if nodes[0].dtype is nodes[1].dtype and is_integer(nodes[0].dtype) and nodes[0].dtype.itemsize == 8:
        pair = aligned(nodes)
        gap = wrap(cast(cast(ew.subtract(ew.maximum(*pair), ew.minimum(*pair)), uint64), float64))
    elif any(is_integer(node.dtype) for node in nodes):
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


logical_and = binary("logical_and", "b", ew.bitwise_and, "Whether both are nonzero.")
logical_or = binary("logical_or", "b", ew.bitwise_or, "Whether either is nonzero.")
logical_xor = binary("logical_xor", "b", ew.bitwise_xor, "Whether just one is nonzero.")
logical_not = unary("logical_not", "b", ew.invert, "Whether each element is zero.")
bitwise_and = binary("bitwise_and", "biu", ew.bitwise_and, "`x1 & x2`.")
bitwise_or = binary("bitwise_or", "biu", ew.bitwise_or, "`x1 | x2`.")
bitwise_xor = binary("bitwise_xor", "biu", ew.bitwise_xor, "`x1 ^ x2`.")
bitwise_invert = unary("bitwise_invert", "biu", ew.invert, "`~x`.")
left_shift = binary("left_shift", "iu", ew.shift_left, "`x1 << x2`. A count outside the dtype's bits gives 0.")
right_shift = binary("right_shift", "iu", ew.shift_right, "`x1 >> x2`, which keeps the sign.")

# Other libraries' spellings.
invert = bitwise_not = bitwise_invert
bitwise_left_shift = left_shift
bitwise_right_shift = right_shift
