"""The activation functions as layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, Param
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.trees.fields import define, field
from nuvec.nn import activations
from nuvec.nn.checks import float_dtype, layer_input, positive_size, require_features
from nuvec.nn.module import Module

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "HardShrink", "HardTanh", "Hardswish", "LeakyReLU", "LogSigmoid",
    "LogSoftmax", "Mish", "PReLU", "ReLU", "ReLU2", "ReLU6", "SiLU", "Sigmoid", "Softmax", "Softmin", "Softplus",
    "Softshrink", "Softsign", "Step", "Tanh",
]  # fmt: skip

_GELUS = {
    "none": activations.gelu,
    "tanh": activations.gelu_approx,
    "precise": activations.gelu_approx,
    "fast": activations.gelu_fast_approx,
}


class _Activation(Module):
    """Calls `function` with the input and the fields that the class declares."""

    _function: ClassVar[Callable[..., Array]]
    _arguments: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, function: Callable[..., Array] | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if function is not None:  # a subclass of a layer keeps the layer's
            cls._function, cls._arguments = function, tuple(cls.__annotations__)

    def __call__(self, x: ArrayLike) -> Array:
        return type(self)._function(x, *(getattr(self, name) for name in self._arguments))


@define
class ReLU(_Activation, function=activations.relu):
    """`relu` as a layer.

    >>> nn.ReLU()([-1.0, 2.0])
    array([0., 2.], dtype=float32)
    """


@define
class ReLU2(_Activation, function=activations.relu2):
    """`relu2` as a layer.

    >>> nn.ReLU2()([-1.0, 3.0])
    array([0., 9.], dtype=float32)
    """


@define
class ReLU6(_Activation, function=activations.relu6):
    """`relu6` as a layer.

    >>> nn.ReLU6()([-1.0, 7.0])
    array([0., 6.], dtype=float32)
    """


@define
class LeakyReLU(_Activation, function=activations.leaky_relu):
    """`leaky_relu` as a layer.

    >>> nn.LeakyReLU(0.25)([-1.0, 2.0])
    array([-0.25,  2.  ], dtype=float32)
    """

    negative_slope: float = field(skip=True, default=0.01)


@define
class ELU(_Activation, function=activations.elu):
    """`elu` as a layer.

    >>> nn.ELU(2.0)([-20.0, 2.0])
    array([-2.,  2.], dtype=float32)
    """

    alpha: float = field(skip=True, default=1.0)


@define
class CELU(_Activation, function=activations.celu):
    """`celu` as a layer.

    >>> nn.CELU(2.0)([-50.0, 2.0])
    array([-2.,  2.], dtype=float32)
    """

    alpha: float = field(skip=True, default=1.0)


@define
class SELU(_Activation, function=activations.selu):
    """`selu` as a layer.

    >>> nn.SELU()([0.0, 1.0])
    array([0.      , 1.050701], dtype=float32)
    """


@define
class SiLU(_Activation, function=activations.silu):
    """`silu` as a layer.

    >>> nn.SiLU()([0.0, 1.0])
    array([0.       , 0.7310586], dtype=float32)
    """


@define
class Hardswish(_Activation, function=activations.hardswish):
    """`hardswish` as a layer.

    >>> nn.Hardswish()([1.5, 4.0])
    array([1.125, 4.   ], dtype=float32)
    """


@define
class Mish(_Activation, function=activations.mish):
    """`mish` as a layer.

    >>> nn.Mish()([0.0, 1.0])
    array([0.        , 0.86509836], dtype=float32)
    """


@define
class Sigmoid(_Activation, function=ops.sigmoid):
    """`sigmoid` as a layer.

    >>> nn.Sigmoid()([0.0, nv.inf])
    array([0.5, 1. ], dtype=float32)
    """


@define
class LogSigmoid(_Activation, function=activations.log_sigmoid):
    """`log_sigmoid` as a layer.

    >>> nn.LogSigmoid()([-500.0, -200.0])
    array([-500., -200.], dtype=float32)
    """


@define
class Tanh(_Activation, function=ops.tanh):
    """`tanh` as a layer.

    >>> nn.Tanh()([0.0, nv.inf])
    array([0., 1.], dtype=float32)
    """


@define
class HardTanh(_Activation, function=activations.hard_tanh):
    """`hard_tanh` as a layer.

    >>> nn.HardTanh(0.0, 2.0)([-1.0, 3.0])
    array([0., 2.], dtype=float32)
    """

    min_val: float = field(skip=True, default=-1.0)
    max_val: float = field(skip=True, default=1.0)


@define
class Softplus(_Activation, function=activations.softplus):
    """`softplus` as a layer.

    >>> nn.Softplus()([-1000.0, 1000.0])
    array([   0., 1000.], dtype=float32)
    """


@define
class Softsign(_Activation, function=activations.softsign):
    """`softsign` as a layer.

    >>> nn.Softsign()([-1.0, 3.0])
    array([-0.5 ,  0.75], dtype=float32)
    """


@define
class Softshrink(_Activation, function=activations.softshrink):
    """`softshrink` as a layer.

    >>> nn.Softshrink(1.0)([0.5, 3.0])
    array([0., 2.], dtype=float32)
    """

    lambd: float = field(skip=True, default=0.5)


@define
class HardShrink(_Activation, function=activations.hard_shrink):
    """`hard_shrink` as a layer.

    >>> nn.HardShrink(1.0)([0.5, 3.0])
    array([0., 3.], dtype=float32)
    """

    lambd: float = field(skip=True, default=0.5)


@define
class Step(_Activation, function=activations.step):
    """`step` as a layer.

    >>> nn.Step(1.0)([0.5, 3.0])
    array([0., 1.], dtype=float32)
    """

    threshold: float = field(skip=True, default=0.0)


@define
class GLU(_Activation, function=activations.glu):
    """`glu` as a layer.

    >>> nn.GLU()(nv.ones((3, 8))).shape
    (3, 4)
    """

    axis: int = field(skip=True, default=-1)


@define
class Softmax(_Activation, function=ops.softmax):
    """`softmax` as a layer.

    >>> nn.Softmax()([1.0, 1.0])
    array([0.5, 0.5], dtype=float32)
    """

    axis: int = field(skip=True, default=-1)


@define
class LogSoftmax(_Activation, function=ops.log_softmax):
    """`log_softmax` as a layer.

    >>> nn.LogSoftmax()([0.0, -200.0])
    array([   0., -200.], dtype=float32)
    """

    axis: int = field(skip=True, default=-1)


@define
class Softmin(_Activation, function=activations.softmin):
    """`softmin` as a layer.

    >>> nn.Softmin()([0.0, nv.inf])
    array([1., 0.], dtype=float32)
    """

    axis: int = field(skip=True, default=-1)


@define
class GELU(Module):
    """`gelu` as a layer; `gelu_approx` with `approx="tanh"` or "precise"; `gelu_fast_approx` with "fast".

    >>> nn.GELU("tanh")([0.0, 1.0])
    array([0.      , 0.841192], dtype=float32)
    """

    approx: str = field(skip=True, default="none")

    def __attrs_post_init__(self) -> None:
        if self.approx not in tuple(_GELUS):
            raise InvalidValueError("GELU", f"approx must be one of {list(_GELUS)}, not {self.approx!r}")

    def __call__(self, x: ArrayLike) -> Array:
        return _GELUS[self.approx](x)


@define
class PReLU(Module):
    """`prelu` with a trained slope: one for all features, or one for each.

    >>> nn.PReLU()([-1.0, 2.0])
    array([-0.25,  2.  ], dtype=float32)
    """

    weight: Param

    def __init__(self, num_parameters: int = 1, init: float = 0.25, *, dtype: Any = None) -> None:
        with errors_of("PReLU"):
            self.weight = Param(ops.full(positive_size(num_parameters, "num_parameters"), init, float_dtype(dtype)))

    @named_op("PReLU")
    def __call__(self, x: ArrayLike) -> Array:
        value = layer_input(x, self.weight)
        if self.weight.size > 1:
            require_features(value, self.weight.size)
        return activations.prelu(value, self.weight.reshape(()) if self.weight.size == 1 else self.weight)
