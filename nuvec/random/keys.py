"""Keys, the global key, and the random bits that a key stands for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nuvec._core.base.context import context
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import DType, is_integer, uint32, uint64
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.graph.node import Node
from nuvec._core.graph.scope import serials
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.sources import full, iota
from nuvec._core.primitives.views import broadcast, reshape, slice_axis, transfer
from nuvec._frontend.arrays.arguments import as_int, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import Op, P, R, errors_of, impure_op
from nuvec._frontend.arrays.operands import as_node, stacked
from nuvec._frontend.arrays.scalars import marking
from nuvec._frontend.transforms.keys import MASK, KeySource, key_source, position_type

# The upper counter word keeps the uses of one key apart.
_DRAW, _SPLIT, _USING, _FOLD_IN = 0, 1, 2, 1 << 31


def _halves(word: Node) -> tuple[Node, Node]:
    return ew.cast(ew.shift_right(word, 32), uint32), ew.cast(word, uint32)


def _as_key(word: Node) -> Array:
    return wrap(stacked(_halves(word), word.ndim))


def key_words(key: ArrayLike | None, device: Device | None = None) -> tuple[Node, Node]:
    if key is None:
        return _halves(key_source().draw(device or context.settings.device))
    node = as_node(key, None, device)
    if node.dtype is not uint32 or node.shape != (2,):
        hint = "make one with nv.random.key(n), and use vmap for several"
        raise InvalidTypeError("", f"a key is a uint32 array of shape (2,), not {node.type}; {hint}")
    node = transfer(node, device or node.device)
    return reshape(slice_axis(node, 0, 0, 1), ()), reshape(slice_axis(node, 0, 1, 2), ())


def draw(function: Callable[P, R]) -> Op[P, R]:
    """`impure_op`, for a draw that would mistake a key in JAX's place for its shape or its first parameter."""

    @functools.wraps(function)
    def checked(*args: Any, **options: Any) -> Any:
        if args and isinstance(args[0], Array) and args[0].dtype is uint32 and args[0].shape == (2,):
            raise InvalidTypeError("", "the first argument looks like a key; pass that by name, as key=key")
        return function(*args, **options)

    return marking(impure_op(checked))


def random_bits(words: tuple[Node, Node], shape: Shape, dtype: DType, use: int = _DRAW) -> Node:
    count = math.prod(shape)
    if count > 1 << 32:
        raise InvalidValueError("", f"shape {shape} has more than 2**32 elements; draw it in parts")
    counter = ew.cast(reshape(iota(count, words[0].device), shape), uint32)
    return ew.threefry(broadcast(words[0], shape), broadcast(words[1], shape), counter, full(counter.type, use), dtype)


def _word(value: ArrayLike, what: str, device: Device) -> Node:
    if not isinstance(value, Array):
        return full(position_type(device), as_int(value, what) & MASK)
    if value.ndim or not is_integer(value.dtype):
        raise InvalidTypeError("", f"{what} must be one integer, not {value._type}")
    return transfer(as_node(value, uint64), device)


@impure_op
def key(seed: ArrayLike) -> Array:
    """The key for an integer seed.

    >>> nv.random.key(7)
    array([0, 7], dtype=uint32)
    """
    return _as_key(_word(seed, "the seed", seed.device if isinstance(seed, Array) else context.settings.device))


@impure_op
def split(key: ArrayLike, num: int = 2) -> Array:
    """`num` new keys, as an array of shape (num, 2).

    >>> first, second = nv.random.split(nv.random.key(0))
    >>> nv.random.normal(key=first) == nv.random.normal(key=second)
    array(False, dtype=bool)
    """
    return _as_key(random_bits(key_words(key), as_shape(num), uint64, _SPLIT))


@impure_op
def fold_in(key: ArrayLike, data: ArrayLike) -> Array:
    """A new key from a key and an integer, such as a step number.

    >>> nv.random.fold_in(nv.random.key(0), 12).shape
    (2,)
    """
    words = key_words(key)
    high, low = _halves(_word(data, "data", words[0].device))
    return _as_key(ew.threefry(*words, low, ew.bitwise_xor(high, _FOLD_IN), uint64))


def seed(seed: int) -> None:
    """Restart the global key. Other threads and forked processes get keys of their own from it.

    >>> nv.random.seed(1)
    >>> first = nv.random.normal()
    >>> nv.random.seed(1)
    >>> nv.random.normal() == first
    array(True, dtype=bool)
    """
    with errors_of("seed"):
        key_source().seed(as_int(seed, "the seed") & MASK)


@impure_op
def next_key() -> Array:
    """A fresh key from the global key, which moves on.

    >>> nv.random.next_key().shape
    (2,)
    """
    return _as_key(key_source().draw(context.settings.device))


@impure_op
def get_state() -> Array:
    """The global key, for `set_state`.

    >>> nv.random.get_state().shape
    (2,)
    """
    return _as_key(key_source().position(context.settings.device))


def set_state(key: ArrayLike) -> None:
    """Go back to a state that `get_state` gave.

    >>> state = nv.random.get_state()
    >>> first = nv.random.normal()
    >>> nv.random.set_state(state)
    >>> nv.random.normal() == first
    array(True, dtype=bool)
    """
    with errors_of("set_state"):
        high, low = (ew.cast(word, uint64) for word in key_words(wrap(as_node(key))))
    key_source().restore(ew.bitwise_or(ew.shift_left(high, 32), low))


@contextmanager
def using(key: ArrayLike) -> Iterator[None]:
    """In this block, draws without a key of their own (layers, dropout) come from `key`, which may be mapped.

    >>> def make_layer(key):
    ...     with nv.random.using(key):
    ...         return nn.Linear(2, 3)
    >>> nv.vmap(make_layer)(nv.random.split(nv.random.key(0), 5)).weight.shape
    (5, 3, 2)
    """
    with errors_of("using"):
        start = random_bits(key_words(key), (), uint64, _USING)
    with context.holding("random", KeySource(start, 0, next(serials))):
        yield
