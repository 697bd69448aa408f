"""Where `linalg` spells a product or a diagonal otherwise than `nuvec` does."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from nuvec._core.base.checks import as_list
from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import as_axis
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import promoted


@op
def cross(x1: ArrayLike, x2: ArrayLike, /, axis: int = -1) -> Array:
    """The cross product of vectors along `axis`. Those of size 2 have a third element of zero, as in MLX.

    >>> nv.linalg.cross([1, 0], [0, 1])
    array([0, 0, 1], dtype=int64)
    """
    a, b = map(wrap, promoted((x1, x2)))
    if a.shape[as_axis(axis, a.ndim)] == 2:
        a = ops.pad(a, [(0, int(other == axis % a.ndim)) for other in range(a.ndim)])
    return ops.cross(a, b, axis)


@op
def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """A diagonal of the last two axes. A positive `offset` is above the main one.

    >>> nv.linalg.diagonal(nv.ones((5, 3, 3))).shape
    (5, 3)
    """
    return ops.diagonal(x, offset, -2, -1)


@op
def trace(x: ArrayLike, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of a diagonal of the last two axes.

    >>> nv.linalg.trace([[1.0, 2.0], [3.0, 4.0]])
    array(5., dtype=float32)
    """
    return ops.sum(diagonal(x, offset=offset), -1, dtype=dtype)


@op
def multi_dot(arrays: Sequence[ArrayLike]) -> Array:
    """The product of several matrices or batches, in the cheapest order. The first and last may be vectors.

    >>> nv.linalg.multi_dot([nv.ones((2, 9)), nv.ones((9, 9)), nv.ones(9)]).shape
    (2,)
    """
    factors = [*map(wrap, promoted(as_list(arrays, "the arrays")))]
    if len(factors) < 2 or min(x.ndim for x in factors) < 1 or any(x.ndim < 2 for x in factors[1:-1]):
        shapes = [x.shape for x in factors]
        raise InvalidValueError("", f"needs two or more matrices, or vectors at the ends, not shapes {shapes}")
    operands: list[Any] = []
    for place, x in enumerate(factors):
        operands += [x, [..., place, place + 1] if x.ndim > 1 else [max(place, 1)]]
    ends = [label for label, x in ((0, factors[0]), (len(factors), factors[-1])) if x.ndim > 1]
    for left, right in pairwise(factors):
        if left.shape[-1] != right.shape[-min(right.ndim, 2)]:
            raise InvalidValueError("", f"the inner sizes of shapes {left.shape} and {right.shape} differ")
    return ops.einsum(*operands, [..., *ends])
