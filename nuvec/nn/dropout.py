"""Dropout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from nuvec._core.base.context import context
from nuvec._core.base.dtypes import float32, is_inexact
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.control.modes import by_mode, in_fixed_mode, tied
from nuvec._core.graph.node import Type
from nuvec._core.graph.variables import Draws, is_variable, use
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.arrays.operands import as_float
from nuvec._frontend.transforms.keys import STEP, KeySource, key_source
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.checks import fraction, widened
from nuvec.nn.module import Module
from nuvec.random.distributions import unit


@define
class Dropout(Module):
    """In training, zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`.

    >>> dropout = nn.Dropout(0.5)
    >>> dropout(nv.ones(100)).max()
    array(2., dtype=float32)
    >>> dropout.eval()(nv.ones(2))
    array([1., 1.], dtype=float32)
    """

    p: float = field(skip=True)

    def __init__(self, p: float = 0.5) -> None:
        with errors_of(type(self).__name__):
            self.p = fraction(p, "p")

    @named_op("Dropout")
    def __call__(self, x: ArrayLike) -> Array:
        value = ops.asarray(x)
        return self._dropped(value, partial(self._masked, value.shape))

    @context.restoring
    def _dropped(self, x: Array, masked: Callable[[Array], Array]) -> Array:
        """`x`, or in training what `masked` makes of it with one draw."""
        is_switchable = is_variable(x._read()) and is_inexact(x.dtype)
        if self.p == 0:
            return x
        if not (self.training or is_switchable):
            return wrap(in_fixed_mode(False, x._read())) if x._node.scopes and is_inexact(x.dtype) else x
        value = as_float(x)
        if not value.scopes:
            return masked(wrap(value))
        # A graph of variables holds both modes, and where its masks come from.
        keys = key_source()
        position = keys.position(value.device)
        is_own = is_switchable and position.meta.is_draw
        start = use(Draws(STEP, self.training), position) if is_own else tied(position, value)
        with context.holding("random", KeySource(start, 0, keys.start)):
            dropped = masked(wrap(value))
        keys.advance(STEP if self.training else 0)
        return wrap(by_mode(self.training, dropped._read(), value))

    def _masked(self, mask_shape: Shape, value: Array) -> Array:
        # 24 random bits are enough here, and faster than the 62 of `bernoulli`.
        is_kept = wrap(unit(None, Type(mask_shape, float32, value.device))) < 1 - self.p
        scaled = widened(value) * (1 / (1 - self.p) if self.p < 1 else 0)
        return ops.where(is_kept, scaled.astype(value.dtype), 0)


@named_op("dropout")
def dropout(x: ArrayLike, p: float = 0.5, training: bool = True) -> Array:
    """`Dropout` as a function. No `eval()` reaches it, so in a module pass `training=self.training`.

    >>> nn.dropout(nv.ones(2), 0.5, training=False)
    array([1., 1.], dtype=float32)
    """
    layer = Dropout(p)
    layer.training = bool(training)
    return layer(x)


@define(init=False)
class Dropout2d(Dropout):
    """`Dropout` of whole channels, for (height, width, channels) or a batch of those.

    >>> nn.Dropout2d(0.1)(nv.ones((4, 4, 3))).shape
    (4, 4, 3)
    """

    @named_op("Dropout2d")
    def __call__(self, x: ArrayLike) -> Array:
        value = ops.asarray(x)
        return self._dropped(value, partial(self._masked, _per_channel(value.shape, 2)))


@define(init=False)
class Dropout3d(Dropout):
    """`Dropout` of whole channels, for (depth, height, width, channels) or a batch of those.

    >>> nn.Dropout3d(0.1)(nv.ones((4, 4, 4, 3))).shape
    (4, 4, 4, 3)
    """

    @named_op("Dropout3d")
    def __call__(self, x: ArrayLike) -> Array:
        value = ops.asarray(x)
        return self._dropped(value, partial(self._masked, _per_channel(value.shape, 3)))


def _per_channel(shape: Shape, spatial: int) -> Shape:
    if len(shape) - spatial not in (1, 2):
        raise InvalidValueError("", f"the input needs {spatial + 1} or {spatial + 2} axes, but its shape is {shape}")
    return (*shape[: -spatial - 1], *(1,) * spatial, shape[-1])
