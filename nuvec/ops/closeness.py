"""Comparing within a tolerance, and comparing whole arrays. Results are arrays, so they can be traced."""

from __future__ import annotations

from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import op
from nuvec.arrays.operands import as_node, promoted
from nuvec.base.dtypes import bool_, float64, is_inexact
from nuvec.ops.creation import zeros_like
from nuvec.ops.elementwise import add, equal, isfinite, isnan, multiply, where
from nuvec.ops.reductions import all
from nuvec.primitives.elementwise import cast, widen

__all__ = ["allclose", "array_equal", "isclose"]


def _equal(a: ArrayLike, b: ArrayLike, equal_nan: bool) -> Array:
    return equal(a, b) | (isnan(a) & isnan(b)) if equal_nan else equal(a, b)


@op
def isclose(a: ArrayLike, b: ArrayLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close to itself only."""
    x, y = (wrap(widen(node) if is_inexact(node.dtype) else cast(node, float64)) for node in promoted((a, b)))
    is_finite = isfinite(y)
    finite = where(is_finite, y, 0)
    return (is_finite & (abs(x - finite) <= add(multiply(abs(finite), rtol), atol))) | _equal(x, y, equal_nan)


@op
def allclose(a: ArrayLike, b: ArrayLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `isclose` holds everywhere."""
    return all(isclose(a, b, rtol, atol, equal_nan))


@op
def array_equal(a: ArrayLike, b: ArrayLike, /, equal_nan: bool = False) -> Array:
    """Whether the shapes and all values are equal. The dtypes may differ."""
    x, y = (wrap(as_node(value, bool_)) for value in (a, b))  # for their shapes and device only
    return all(_equal(a, b, equal_nan)) if x.shape == y.shape else zeros_like(all(x))
