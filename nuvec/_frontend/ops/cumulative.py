"""Running results along an axis, or over the flattened array for None.

With `reverse` they run from the end. Without `inclusive`, each leaves out its own element.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from nuvec._core.base.dtypes import extremes, float64, is_complex
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.cumulative import accumulate, backwards, delayed, with_first
from nuvec._core.primitives.views import stop_gradient, update, window
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import as_float, as_node
from nuvec._frontend.ops import reductions
from nuvec._frontend.ops.promotion import real_only
from nuvec._frontend.ops.shapes import along_or_flat

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "logcumsumexp"]


def _summable(x: ArrayLike, dtype: Any) -> Node:
    """A sum over no axes only converts to the dtype that sums have."""
    return reductions.sum(x, (), dtype=dtype)._read()


def _running(
    scan: Callable[[int, Node], Node], x: Node, axis: int | None, reverse: bool, inclusive: bool, initial: float
) -> Array:
    node, along = along_or_flat(wrap(x), axis)
    result = scan(along, backwards(node, along) if reverse else node)
    result = result if inclusive else delayed(result, along, initial)
    return wrap(backwards(result, along) if reverse else result)


def _sums(axis: int, x: Node) -> Node:
    if is_complex(x.dtype):
        return ew.make_complex(_sums(axis, ew.real(x)), _sums(axis, ew.imag(x)))
    return accumulate("sum", axis, x)


def _products(axis: int, x: Node) -> Node:
    """For complex numbers, the running products of pairs give the odd places, and one more factor the even ones."""
    length = x.shape[axis]
    if not is_complex(x.dtype) or length < 2:
        return accumulate("prod", axis, x)

    def on_axis(value: int, others: tuple[int, ...]) -> tuple[int, ...]:
        return (*others[:axis], value, *others[axis + 1 :])

    def part(of: Node, start: int, step: int, count: int) -> Node:
        return window(of, on_axis(start, origin), on_axis(step, units), on_axis(count, x.shape))

    origin, units, pairs, rest = (0,) * x.ndim, (1,) * x.ndim, length // 2, (length - 1) // 2
    odd = _products(axis, ew.multiply(part(x, 0, 2, pairs), part(x, 1, 2, pairs)))
    result = update(x, odd, on_axis(1, origin), on_axis(2, units))
    if not rest:
        return result
    return update(
        result, ew.multiply(part(odd, 0, 1, rest), part(x, 2, 2, rest)), on_axis(2, origin), on_axis(2, units)
    )


@op
def cumsum(
    x: ArrayLike, /, axis: int | None = None, dtype: Any = None, *, reverse: bool = False, inclusive: bool = True
) -> Array:
    """Running sums. Bool and integers add up in 64 bits unless `dtype` is given.

    Floats are added in a fixed tree, so the error grows with the logarithm of the length, and sums of positive numbers
    can step down by a rounding error.

    >>> nv.cumsum([1.0, 2.0, 3.0])
    array([1., 3., 6.], dtype=float32)
    >>> nv.cumsum([1.0, 2.0, 3.0], reverse=True, inclusive=False)
    array([5., 3., 0.], dtype=float32)
    """
    return _running(_sums, _summable(x, dtype), axis, reverse, inclusive, 0)


@op
def cumprod(
    x: ArrayLike, /, axis: int | None = None, dtype: Any = None, *, reverse: bool = False, inclusive: bool = True
) -> Array:
    """Running products. Bool and integers multiply in 64 bits unless `dtype` is given.

    >>> nv.cumprod([1.0, 2.0, 3.0])
    array([1., 2., 6.], dtype=float32)
    """
    return _running(_products, _summable(x, dtype), axis, reverse, inclusive, 1)


@op
def cummax(x: ArrayLike, /, axis: int | None = None, *, reverse: bool = False, inclusive: bool = True) -> Array:
    """Running maxima, which are NaN from the first NaN on. Ties share the gradient.

    >>> nv.cummax([1.0, 3.0, 2.0])
    array([1., 3., 3.], dtype=float32)
    """
    node = real_only(as_node(x))
    return _running(partial(accumulate, "max"), node, axis, reverse, inclusive, extremes(node.dtype)[0])


@op
def cummin(x: ArrayLike, /, axis: int | None = None, *, reverse: bool = False, inclusive: bool = True) -> Array:
    """Running minima, which are NaN from the first NaN on. Ties share the gradient.

    >>> nv.cummin([2.0, 1.0, 3.0])
    array([2., 1., 1.], dtype=float32)
    """
    node = real_only(as_node(x))
    return _running(partial(accumulate, "min"), node, axis, reverse, inclusive, extremes(node.dtype)[1])


def _log_sums(axis: int, x: Node) -> Node:
    """Sums relative to the running maximum. Each new maximum rounds them once more, hence float64."""
    wide, largest = ew.cast(x, float64), ew.cast(accumulate("max", axis, stop_gradient(x)), float64)

    def relative(value: Node) -> Node:
        both_infinite = ew.bitwise_and(ew.equal(value, largest), ew.equal(ew.absolute(value), inf))
        return ew.exp(ew.subtract(ew.select(both_infinite, 0, value), ew.select(both_infinite, 0, largest)))

    # The sums leave out the 1 of their maximum, which would round away the small terms.
    shrink, own = relative(delayed(largest, axis, -inf)), relative(wide)
    terms = ew.select(ew.equal(own, 1), ew.add(shrink, ew.subtract(own, 1)), ew.add(own, ew.subtract(shrink, 1)))
    return ew.cast(ew.add(largest, ew.log1p(accumulate("affine", axis, shrink, terms))), x.dtype)


@op
def logcumsumexp(x: ArrayLike, /, axis: int | None = None, *, reverse: bool = False, inclusive: bool = True) -> Array:
    """`log(cumsum(exp(x)))` without overflow. Elements may be `-inf`.

    >>> nv.logcumsumexp([-nv.inf, 1000.0, 0.0])
    array([ -inf, 1000., 1000.], dtype=float32)
    """
    return _running(_log_sums, real_only(as_float(x)), axis, reverse, inclusive, -inf)


def _standard(scan: Callable[[int, Node], Node], x: Node, axis: int | None, initial: float | None) -> Array:
    if axis is None and x.ndim > 1:
        raise InvalidValueError("", f"needs an axis for an array of shape {x.shape}")
    node, along = along_or_flat(wrap(x), axis)
    return wrap(scan(along, node) if initial is None else with_first(scan(along, node), along, initial))


@op
def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The standard's `cumsum`. `include_initial` puts a 0 in front.

    >>> nv.cumulative_sum([1.0, 2.0, 3.0], include_initial=True)
    array([0., 1., 3., 6.], dtype=float32)
    """
    return _standard(_sums, _summable(x, dtype), axis, 0 if include_initial else None)


@op
def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The standard's `cumprod`. `include_initial` puts a 1 in front.

    >>> nv.cumulative_prod([1.0, 2.0, 3.0], include_initial=True)
    array([1., 1., 2., 6.], dtype=float32)
    """
    return _standard(_products, _summable(x, dtype), axis, 1 if include_initial else None)
