"""The nets that others start from: an input, a weight and a constant."""

from __future__ import annotations

from typing import Any

from nuvec._core.base.dtypes import is_inexact
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import ShapeLike, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, Param
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.trees.fields import define, field
from nuvec.net.combinators import Net


@define
class Input(Net):
    """Gives its input, which must have this shape.

    >>> nv.net.Input((2,)).evaluate([1.0, 2.0])
    array([1., 2.], dtype=float32)
    """

    shape: Shape = field(skip=True)

    def __init__(self, shape: ShapeLike) -> None:
        with errors_of("Input"):
            self.shape = as_shape(shape)

    def __call__(self, x: Any) -> Array:
        if x is None or isinstance(x, tuple):
            fix = "to train on pairs, see add_square_loss()"
            raise InvalidTypeError("Input", f"takes one array of shape {self.shape}, not a {type(x).__name__}; {fix}")
        value = ops.asarray(x)
        if value.shape != self.shape:
            raise InvalidValueError("Input", f"the input must have shape {self.shape}, not {value.shape}")
        return value


@define
class Weight(Net):
    """Gives a trainable array, whatever the input. Python integers become floats.

    >>> nv.net.Weight([1, 2]).get_weights()
    [array([1., 2.], dtype=float32)]
    """

    value: Param

    def __init__(self, array: ArrayLike) -> None:
        value = array if isinstance(array, Param) else Param(array)
        if not is_inexact(value.dtype) and hasattr(array, "dtype"):
            raise InvalidTypeError("Weight", f"{value.dtype} has no gradient; convert the array with astype")
        self.value = value if is_inexact(value.dtype) else Param(value * 1.0)

    def __call__(self, x: Any = None) -> Array:
        return ops.asarray(self.value)


@define
class Constant(Net):
    """Gives an array that is not trained, whatever the input.

    >>> nv.net.Constant([1.0, 2.0]).get_weights()
    []
    """

    value: Param

    def __init__(self, array: ArrayLike) -> None:
        self.value = Param(array, frozen=True)

    def __call__(self, x: Any = None) -> Array:
        return ops.asarray(self.value)
