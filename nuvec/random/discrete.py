"""Draws of bools, integers and indices that are a fixed function of random bits."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import DType, extremes, float64, int64, is_inexact, is_integer, uint32, uint64
from nuvec._core.base.errors import Error, Failure, InvalidTypeError, InvalidValueError, RangeError, user_line
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.views import broadcast_into, reshape, slice_axis, stop_gradient
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import ShapeLike, as_axis, as_dtype, as_int, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import impure_op
from nuvec._frontend.arrays.operands import aligned, as_float, as_node, device_of
from nuvec._frontend.arrays.scalars import marking
from nuvec._frontend.transforms.keys import MASK
from nuvec.random.distributions import checked, unit
from nuvec.random.keys import draw, key_words, random_bits

_CHANCE_BITS = 62  # with the 24 of a float32 draw, no chance could be below 6e-8


@draw
def bits(shape: ShapeLike | None = None, dtype: Any = None, key: Any = None) -> Array:
    """Unsigned integers whose bits are all random; uint32 unless `dtype` is given.

    >>> nv.random.bits((3,), nv.uint8).dtype
    dtype('uint8')
    """
    result = as_dtype(dtype, uint32)
    if result.kind != "u":
        raise InvalidTypeError("", f"draws unsigned integers, not {result}")
    extents = () if shape is None else as_shape(shape)
    return wrap(ew.cast(random_bits(key_words(key), extents, uint64 if result is uint64 else uint32), result))


@draw
def rademacher(shape: ShapeLike | None = None, dtype: Any = None, key: Any = None) -> Array:
    """1 or -1, each as likely; int64 unless `dtype` is given.

    >>> nv.random.rademacher((3,)).abs()
    array([1, 1, 1], dtype=int64)
    """
    result = as_dtype(dtype, int64)
    if result.kind in "bu":
        raise InvalidTypeError("", f"{result} cannot hold -1")
    return ops.where(bits(shape, key=key) < 1 << 31, 1, -1).astype(result)


@draw
def bernoulli(p: ArrayLike = 0.5, shape: ShapeLike | None = None, key: Any = None) -> Array:
    """Bools that are true with probability `p`.

    >>> nv.random.bernoulli([0.0, 1.0])
    array([False,  True], dtype=bool)
    """
    if not isinstance(p, int | float):
        (chance,) = checked("bernoulli", (p,), None, key, lambda x: (x >= 0) & (x <= 1), "p must be from 0 to 1")
        bound = ops.ceil(chance * 2.0**_CHANCE_BITS).astype(int64)._read()
    elif 0 <= p <= 1:
        bound = as_node(math.ceil(p * 2.0**_CHANCE_BITS), int64, device_of(key))
    else:
        raise InvalidValueError("", f"p must be from 0 to 1, not {p}")
    bound = bound if shape is None else broadcast_into(bound, as_shape(shape))
    drawn = ew.shift_right(random_bits(key_words(key, bound.device), bound.shape, uint64), 64 - _CHANCE_BITS)
    return wrap(ew.less(ew.bitcast(drawn, int64), bound))


@marking
@impure_op
def randint(
    low: ArrayLike, high: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None
) -> Array:
    """Integers from `low` up to but without `high`; int64 unless `dtype` is given.

    >>> nv.random.randint(1, 7, shape=(2, 3)).shape
    (2, 3)
    """
    result, device = as_dtype(dtype, int64), device_of(low, high, key)
    if is_inexact(result):
        raise InvalidTypeError("", f"draws integers, not {result}")
    are_numbers = all(isinstance(bound, int | np.integer) for bound in (low, high))
    start, last = (_number_range if are_numbers else _array_range)(low, high, result, device)
    extents = start.shape if shape is None else as_shape(shape)
    start, span = broadcast_into(start, extents), broadcast_into(ew.add(ew.subtract(last, start), 1), extents)
    widest = int(high) - int(low) if are_numbers else 1 << 8 * result.itemsize
    return wrap(ew.cast(ew.add(start, _below(span, widest, key)), result))


def _number_range(low: ArrayLike, high: ArrayLike, dtype: DType, device: Device | None) -> list[Node]:
    """The first and the last value, wrapped to uint64."""
    low, high = int(low), int(high)
    if low >= high:
        raise InvalidValueError("", f"high, {high}, must be above low, {low}")
    if low < extremes(dtype)[0] or high - 1 > extremes(dtype)[1]:
        raise RangeError("", f"the range from {low} to {high} does not fit {dtype}")
    return [as_node(bound & MASK, uint64, device) for bound in (low, high - 1)]


def _array_range(low: ArrayLike, high: ArrayLike, dtype: DType, device: Device | None) -> list[Node]:
    start, stop = aligned([as_node(bound, None, device) for bound in (low, high)])
    if not (is_integer(start.dtype) and is_integer(stop.dtype)):
        raise InvalidTypeError("", f"needs integer bounds, not {start.dtype} and {stop.dtype}")
    failure = Failure(InvalidValueError, "randint", "high must be above low, {}", user_line())
    first = ew.check(ew.cast(start, uint64), ops.less(wrap(start), wrap(stop))._read(), start, failure)
    last, (least, most) = wrap(stop) - 1, extremes(dtype)
    fits = (wrap(start) >= max(least, extremes(start.dtype)[0])) & (last <= min(most, extremes(stop.dtype)[1]))
    last = required(last, fits, RangeError, "randint", f"the range does not fit {dtype}")
    return [first, last.astype(uint64)._read()]


def _below(span: Node, widest: int, key: Any) -> Node:
    """Integers below `span`, which is at most `widest`, and where 0 stands for 2**64."""
    words = key_words(key, span.device)
    if widest <= 1 << 32:
        return _scaled(random_bits(words, span.shape, uint64), span)
    # With one word, some values of a wide span would be twice as likely as others. A second one carries into it.
    both = random_bits(words, (2, *span.shape), uint64)
    upper, lower = (reshape(slice_axis(both, 0, part, part + 1), span.shape) for part in (0, 1))
    fraction = ew.multiply(upper, span)
    carry = ew.cast(ew.less(ew.add(fraction, _scaled(lower, span)), fraction), uint64)
    return ew.select(ew.equal(span, 0), upper, ew.add(_scaled(upper, span), carry))


def _scaled(drawn: Node, span: Node) -> Node:
    """The upper 64 bits of the product: below `span`, with a bias of at most span / 2**64."""
    (a, b), (c, d) = ([ew.shift_right(x, 32), ew.bitwise_and(x, 0xFFFFFFFF)] for x in (drawn, span))
    middle = ew.add(ew.multiply(a, d), ew.shift_right(ew.multiply(b, d), 32))
    carried = ew.add(ew.multiply(b, c), ew.bitwise_and(middle, 0xFFFFFFFF))
    return ew.add(ew.add(ew.multiply(a, c), ew.shift_right(middle, 32)), ew.shift_right(carried, 32))


@draw
def categorical(
    logits: ArrayLike,
    axis: int = -1,
    shape: ShapeLike | None = None,
    num_samples: int | None = None,
    key: Any = None,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Array:
    """Indices drawn with probabilities `softmax(logits, axis)`. `num_samples` adds a last axis to the result.

    `top_k` draws among that many of the likeliest classes. `top_p` then keeps the fewest whose chances add up to it.
    Ties go to the first class.

    >>> nv.random.categorical([-nv.inf, 0.0, -nv.inf], num_samples=3)
    array([1, 1, 1], dtype=int64)
    >>> nv.random.categorical([0.0, 0.1, 0.0], num_samples=3, top_p=0.3)
    array([1, 1, 1], dtype=int64)
    """
    node = stop_gradient(as_float(logits))
    if shape is not None and num_samples is not None:
        raise InvalidValueError("", "give shape or num_samples, not both")
    last = ops.moveaxis(wrap(node), as_axis(axis, node.ndim), -1)
    scores = _below_highest(last.astype(float64))
    if top_k is None and top_p is None:
        return _drawn_classes(scores, shape, num_samples, key)
    scores, classes = _likeliest(last, scores, top_k, top_p)
    places = _drawn_classes(scores, shape, num_samples, key)
    classes = classes if num_samples is None else classes[..., None, :]
    return ops.take_along_axis(ops.broadcast_to(classes, (*places.shape, classes.shape[-1])), places[..., None], -1)[
        ..., 0
    ]


def _likeliest(logits: Array, scores: Array, top_k: int | None, top_p: float | None) -> tuple[Array, Array]:
    """The scores of the classes that may be drawn, and those classes."""
    count = logits.shape[-1] if top_k is None else min(as_int(top_k, "top_k"), logits.shape[-1])
    if count < 1 or not (top_p is None or (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1)):
        raise InvalidValueError("", f"top_k must be at least 1, and top_p above 0 and at most 1, not {top_k, top_p}")
    classes = ops.top_k(logits, count)[1]
    scores = ops.take_along_axis(scores, classes, -1)
    if top_p is not None and top_p < 1:
        chances = ops.softmax(scores)
        scores = ops.where(ops.cumsum(chances, -1) - chances < float(top_p), scores, -math.inf)
    return scores, classes


def _drawn_classes(scores: Array, shape: ShapeLike | None, num_samples: int | None, key: Any) -> Array:
    *rows, classes = scores.shape
    if num_samples is not None:
        scores, shape = scores[..., None, :], (*rows, num_samples)
    extents = tuple(rows) if shape is None else as_shape(shape)
    spread = wrap(broadcast_into(scores._read(), (*extents, classes)))
    if spread.size <= scores.size:  # at most one draw from each row
        return ops.argmax(_with_gumbel_noise(spread, key), -1)
    own = (1,) * (spread.ndim - scores.ndim) + scores.shape[:-1]
    order = sorted(range(len(extents)), key=lambda place: own[place] == 1)  # the axes of the rows, then the samples
    shares = wrap(unit(key, scores._type.with_shape(extents))).transpose(order)
    places = _by_inversion(ops.exp(scores).reshape(-1, classes), shares.reshape(math.prod(own), -1))
    return places.reshape(shares.shape).transpose([order.index(place) for place in range(len(order))])


def _below_highest(logits: Array) -> Array:
    """Each row less its highest logit, which may be infinite."""
    if not logits.shape[-1]:
        raise InvalidValueError("", "needs at least one class")
    highest = ops.max(logits, -1, keepdims=True)
    rule = "each row of logits needs one that is above -inf, and none may be NaN"
    highest = required(highest, highest > -math.inf, InvalidValueError, "categorical", rule)
    return ops.where(logits == highest, 0, logits - highest)


def _with_gumbel_noise(logits: Array, key: Any) -> Array:
    """Their order is then that of draws without replacement."""
    return logits - ops.log(-ops.log(wrap(unit(key, logits._type, is_open=True))))


def _by_inversion(weights: Array, shares: Array) -> Array:
    """The places at which each row's running sum passes these shares of its total."""
    # Rounding must not open a step in the distribution function where the weight is 0.
    steps = ops.cummax(ops.where(weights > 0, ops.cumsum(weights, -1), 0), -1)
    return ops.searchsorted(steps[..., :-1], shares * steps[..., -1:], "right")


def required(x: Array, is_valid: Array, error: type[Error], name: str, rule: str) -> Array:
    valid = broadcast_into(is_valid._read(), x.shape)
    return wrap(ew.check(x._read(), valid, valid, Failure(error, name, rule, user_line())))


@draw
def geometric(p: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None) -> Array:
    """How many trials it takes to get the first success, each with probability `p`; int64 unless `dtype` is given.

    >>> nv.random.geometric(0.25, shape=(3,)).shape
    (3,)
    """
    (chance,) = checked("geometric", (p,), shape, key, lambda x: (x > 0) & (x <= 1), "p must be above 0 and at most 1")
    failures = ops.log(wrap(unit(key, chance._type, is_open=True))) / ops.log1p(-chance)
    trials, result = ops.floor(failures) + 1, as_dtype(dtype, int64)
    if not is_inexact(result):  # a cast alone would saturate
        rule = f"a draw does not fit {result}; use a wider dtype, or float64"
        trials = required(trials, trials < float(extremes(result)[1] + 1), RangeError, "geometric", rule)
    return trials.astype(result)


def _population(x: ArrayLike, axis: int, key: Any) -> tuple[Array | None, int, Device | None]:
    """The array, or None for an integer that stands for a range, with its length and device."""
    if not getattr(x, "ndim", isinstance(x, list | tuple | range)):
        return None, as_shape(x)[0], device_of(key)
    node = as_node(x, None, device_of(key))
    return wrap(node), node.shape[as_axis(axis, node.ndim)], node.device


@impure_op
def permutation(x: ArrayLike, axis: int = 0, key: Any = None) -> Array:
    """`arange(x)` in random order for an integer, else the array shuffled along an axis.

    >>> nv.random.permutation(4).sum()
    array(6, dtype=int64)
    """
    items, length, device = _population(x, axis, key)
    order = _shuffled_range(length, length, key, device)
    return order if items is None else ops.take(items, order, axis)


def _shuffled_range(length: int, count: int, key: Any, device: Device | None) -> Array:
    """Sorts words that hold an index in their low bits, and random bits above it."""
    words, low = wrap(random_bits(key_words(key, device), (length,), uint64)), (1 << length.bit_length()) - 1
    tagged = words.astype(int64) & ~low | ops.arange(length, device=words.device)
    return (ops.sort(tagged) if count == length else ops.topk(tagged, count, largest=False)) & low


@marking
@impure_op
def choice(
    a: ArrayLike,
    shape: ShapeLike | None = None,
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = 0,
    key: Any = None,
    *,
    size: ShapeLike | None = None,
) -> Array:
    """Slices of an array along an axis, or numbers below an integer, with chances in proportion to `p`.

    `size` is NumPy's word for `shape`.

    >>> nv.random.choice([10, 20, 30], shape=(2,), p=[0.0, 1.0, 0.0])
    array([20, 20], dtype=int64)
    """
    if shape is not None and size is not None:
        raise InvalidValueError("", "give shape or size, not both")
    extents = as_shape(next((given for given in (shape, size) if given is not None), ()))
    (items, length, device), count = _population(a, axis, p if isinstance(p, Array) else key), math.prod(extents)
    if count > length and not (replace and length):
        raise InvalidValueError("", f"cannot draw {count} of {length} items" + " without replacement" * (not replace))
    if p is not None and count:
        places = _weighted_places(as_node(p, float64, device), length, count, replace, key)
    elif replace:
        span = broadcast_into(as_node(length, uint64, device), (count,))
        places = wrap(ew.cast(_below(span, length, key), int64))
    else:
        places = _shuffled_range(length, count, key, device)
    return places.reshape(extents) if items is None else ops.take(items, places.reshape(extents), axis)


def _weighted_places(p: Node, length: int, count: int, replace: bool, key: Any) -> Array:
    if p.shape != (length,):
        raise InvalidValueError("", f"p needs shape ({length},), not {p.shape}")
    needed, weights = 1 if replace else count, wrap(stop_gradient(p))
    is_valid = ops.all((weights >= 0) & (weights < math.inf)) & (ops.sum(weights > 0) >= needed)
    rule = f"p must be finite and not negative, and at least {needed} of it above 0"
    weights = required(weights, is_valid, InvalidValueError, "choice", rule)
    if not replace:
        return ops.top_k(_with_gumbel_noise(ops.log(weights), key), count)[1]
    return _by_inversion(weights / ops.max(weights), wrap(unit(key, p.type.with_shape([count]))))  # or sums overflow
