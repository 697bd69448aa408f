"""Draws of bools, integers and indices that are a fixed function of random bits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nuvec import ops
from nuvec.arrays.arguments import ShapeLike, as_axis, as_dtype, as_shape
from nuvec.arrays.array import Array, ArrayLike, wrap
from nuvec.arrays.failures import op
from nuvec.arrays.operands import aligned, as_float, as_node, broadcast_into
from nuvec.base.devices import Device
from nuvec.base.dtypes import (
    DType,
    extremes,
    float64,
    int64,
    is_inexact,
    is_integer,
    uint32,
    uint64,
)
from nuvec.base.errors import Failure, InvalidTypeError, InvalidValueError, RangeError, user_line
from nuvec.graph.node import Node
from nuvec.ops.placement import device_of
from nuvec.primitives import elementwise as ew
from nuvec.primitives.sources import full
from nuvec.primitives.views import stop_gradient
from nuvec.random.distributions import checked, parameters, unit
from nuvec.random.keys import draw, key_words, random_bits
from nuvec.transforms.keys import MASK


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
    if isinstance(p, int | float) and not 0 <= p <= 1:
        raise InvalidValueError("", f"p must be from 0 to 1, not {p}")
    (chance,) = parameters((p,), shape, None, key)
    return wrap(ew.less(unit(key, chance.type), ew.widen(chance)))


@op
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
    start, last = _number_range(int(low), int(high), result, device) if are_numbers else _array_range(low, high, device)
    extents = start.shape if shape is None else as_shape(shape)
    start, span = broadcast_into(start, extents), broadcast_into(ew.add(ew.subtract(last, start), 1), extents)
    drawn = random_bits(key_words(key, start.device), extents, uint64)
    return wrap(ew.cast(ew.add(start, ew.select(ew.equal(span, 0), drawn, _scaled(drawn, span))), result))  # 0 is 2**64


def _number_range(low: int, high: int, dtype: DType, device: Device | None) -> list[Node]:
    """The first and the last value, wrapped to uint64."""
    if low >= high:
        raise InvalidValueError("", f"high, {high}, must be above low, {low}")
    if low < extremes(dtype)[0] or high - 1 > extremes(dtype)[1]:
        raise RangeError("", f"the range from {low} to {high} does not fit {dtype}")
    return [as_node(bound & MASK, uint64, device) for bound in (low, high - 1)]


def _array_range(low: ArrayLike, high: ArrayLike, device: Device | None) -> list[Node]:
    start, stop = aligned([as_node(bound, None, device) for bound in (low, high)])
    if not (is_integer(start.dtype) and is_integer(stop.dtype)):
        raise InvalidTypeError("", f"needs integer bounds, not {start.dtype} and {stop.dtype}")
    failure = Failure(InvalidValueError, "randint", "high must be above low, {}", user_line())
    first = ew.check(ew.cast(start, uint64), ops.less(wrap(start), wrap(stop))._read(), start, failure)
    return [first, ew.subtract(ew.cast(stop, uint64), 1)]


def _scaled(drawn: Node, span: Node) -> Node:
    """The upper 64 bits of the product: below `span`, with a bias of at most span / 2**64."""
    (a, b), (c, d) = ([ew.shift_right(x, 32), ew.bitwise_and(x, 0xFFFFFFFF)] for x in (drawn, span))
    middle = ew.add(ew.multiply(a, d), ew.shift_right(ew.multiply(b, d), 32))
    carried = ew.add(ew.multiply(b, c), ew.bitwise_and(middle, 0xFFFFFFFF))
    return ew.add(ew.add(ew.multiply(a, c), ew.shift_right(middle, 32)), ew.shift_right(carried, 32))


@draw
def categorical(
    logits: ArrayLike, axis: int = -1, shape: ShapeLike | None = None, num_samples: int | None = None, key: Any = None
) -> Array:
    """Indices drawn with probabilities `softmax(logits, axis)`. `num_samples` adds a last axis to the result.

    >>> nv.random.categorical([-nv.inf, 0.0, -nv.inf], num_samples=3)
    array([1, 1, 1], dtype=int64)
    """
    node = stop_gradient(ew.widen(as_float(logits)))
    scores = ops.moveaxis(wrap(node), as_axis(axis, node.ndim), -1)
    if shape is not None and num_samples is not None:
        raise InvalidValueError("", "give shape or num_samples, not both")
    if num_samples is not None:
        scores, shape = scores[..., None, :], (*scores.shape[:-1], num_samples)
    scores = scores if shape is None else ops.broadcast_to(scores, (*as_shape(shape), scores.shape[-1]))
    (noise,) = parameters((scores,), None, None, key)
    return ops.argmax(scores - ops.log(-ops.log(wrap(unit(key, noise.type, is_open=True)))), -1)


@draw
def geometric(p: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None) -> Array:
    """How many trials it takes to get the first success, each with probability `p`; int64 unless `dtype` is given.

    >>> nv.random.geometric(0.25, shape=(3,)).shape
    (3,)
    """
    (chance,) = checked("geometric", (p,), shape, key, lambda x: (x > 0) & (x <= 1), "p must be above 0 and at most 1")
    failures = ops.log(wrap(unit(key, chance._type, is_open=True))) / ops.log1p(-chance)
    return (ops.floor(failures) + 1).astype(as_dtype(dtype, int64))


def _population(x: ArrayLike, axis: int, key: Any) -> tuple[Array | None, int, Device | None]:
    """The array, or None for an integer that stands for a range, with its length and device."""
    if not getattr(x, "ndim", isinstance(x, list | tuple | range)):
        return None, as_shape(x)[0], device_of(key)
    node = as_node(x, None, device_of(key))
    return wrap(node), node.shape[as_axis(axis, node.ndim)], node.device


@op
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


@op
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
        drawn = random_bits(key_words(key, device), (count,), uint64)
        places = wrap(ew.cast(_scaled(drawn, full(drawn.type, length)), int64))
    else:
        places = _shuffled_range(length, count, key, device)
    return places.reshape(extents) if items is None else ops.take(items, places.reshape(extents), axis)


def _weighted_places(p: Node, length: int, count: int, replace: bool, key: Any) -> Array:
    if p.shape != (length,):
        raise InvalidValueError("", f"p needs shape ({length},), not {p.shape}")
    needed, weights = 1 if replace else count, wrap(stop_gradient(p))
    is_valid = (ops.all((weights >= 0) & (weights < math.inf)) & (ops.sum(weights > 0) >= needed))._read()
    rule = f"p must be finite and not negative, and at least {needed} of it above 0"
    valid = broadcast_into(is_valid, p.shape)
    weights = wrap(ew.check(weights._read(), valid, valid, Failure(InvalidValueError, "choice", rule, user_line())))
    if not replace:  # the first to arrive, when each waits an exponential time at its own rate
        return ops.top_k(weights / -ops.log(wrap(unit(key, p.type, is_open=True))), count)[1]
    # Rounding must not open a step in the distribution function where the weight is 0.
    steps = ops.cummax(ops.where(weights > 0, ops.cumsum(weights), 0))
    return ops.searchsorted(steps[:-1], wrap(unit(key, p.type.with_shape([count]))) * steps[-1], "right")
