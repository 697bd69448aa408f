"""Recurrent layers. They take (..., length, input_size) and give their state at every step, (..., length, hidden_size).

One product projects the whole input before the loop, and a state that is not given starts at zero.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.primitives.views import broadcast_into
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, Param, wrap
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.transforms.loops import scan
from nuvec._frontend.trees.fields import define
from nuvec.nn.checks import float_dtype, layer_input, positive_size, require_features
from nuvec.nn.init import fan_in_param
from nuvec.nn.linear import affine
from nuvec.nn.module import Module

States: TypeAlias = tuple[Array, ...]


def _weights(
    name: str, gates: int, input_size: int, hidden_size: int, bias: bool, dtype: Any
) -> tuple[Param, Param, Param | None]:
    """For the input, for the state, and the bias, each with the gates stacked along its first axis."""
    with errors_of(name):
        inputs, size = positive_size(input_size, "input_size"), positive_size(hidden_size, "hidden_size")
        dtype = float_dtype(dtype)
        if bias not in (True, False, None):
            raise InvalidTypeError("", f"bias must be a bool, not {bias!r}; for more layers, make more of these")
    rows = gates * size
    for_input, for_state = fan_in_param((rows, inputs), size, dtype), fan_in_param((rows, size), size, dtype)
    return for_input, for_state, fan_in_param((rows,), size, dtype) if bias else None


def _unrolled(
    cell: Callable[..., States], x: ArrayLike, weight: Array, bias: Array | None, size: int, *starts: ArrayLike | None
) -> States:
    """The history of each state under `cell(projected_input, *states)`."""
    sequence = layer_input(x, weight)
    require_features(sequence, weight.shape[-1])
    if sequence.ndim < 2:
        raise InvalidValueError("", f"the input must be (..., length, features), but its shape is {sequence.shape}")
    projected = affine(ops.moveaxis(sequence, -2, 0), weight, bias)
    nodes = [as_node(0 if start is None else start, projected.dtype, projected.device) for start in starts]
    first = tuple(wrap(broadcast_into(node, (*sequence.shape[:-2], size))) for node in nodes)

    def advance(states: States, row: Array) -> tuple[States, States]:
        new = cell(row, *states)
        return new, new

    return tuple(ops.moveaxis(history, 0, -2) for history in scan(advance, first, projected)[1])


@define
class RNN(Module):
    """`hidden = nonlinearity(x @ Wxh.T + hidden @ Whh.T + bias)`, by default with tanh.

    >>> nn.RNN(3, 8)(nv.ones((2, 5, 3))).shape
    (2, 5, 8)
    """

    Wxh: Param
    Whh: Param
    bias: Param | None
    nonlinearity: Callable[[Array], Array]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Callable[[Array], Array] | None = None,
        *,
        dtype: Any = None,
    ) -> None:
        if not (nonlinearity is None or callable(nonlinearity)):
            raise InvalidTypeError("RNN", f"nonlinearity must be a function such as nn.relu, not {nonlinearity!r}")
        self.Wxh, self.Whh, self.bias = _weights("RNN", 1, input_size, hidden_size, bias, dtype)
        self.nonlinearity = nonlinearity or ops.tanh

    @named_op("RNN")
    def __call__(self, x: ArrayLike, hidden: ArrayLike | None = None) -> Array:
        return _unrolled(self._cell, x, self.Wxh, self.bias, self.Whh.shape[-1], hidden)[0]

    def _cell(self, projected: Array, hidden: Array) -> States:
        return (self.nonlinearity(projected + hidden @ self.Whh.T),)


@define
class GRU(Module):
    """A gated recurrent unit, with gates in the order reset, update, new. `bhn` is inside the reset gate's product.

    >>> nn.GRU(3, 8)(nv.ones((2, 5, 3))).shape
    (2, 5, 8)
    """

    Wx: Param
    Wh: Param
    b: Param | None
    bhn: Param | None

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: Any = None) -> None:
        self.Wx, self.Wh, self.b = _weights("GRU", 3, input_size, hidden_size, bias, dtype)
        self.bhn = fan_in_param(self.Wh.shape[1:], hidden_size, self.Wh.dtype) if bias else None

    @named_op("GRU")
    def __call__(self, x: ArrayLike, hidden: ArrayLike | None = None) -> Array:
        return _unrolled(self._cell, x, self.Wx, self.b, self.Wh.shape[-1], hidden)[0]

    def _cell(self, projected: Array, hidden: Array) -> States:
        x_reset, x_update, x_new = ops.split(projected, 3, -1)
        h_reset, h_update, h_new = ops.split(hidden @ self.Wh.T, 3, -1)
        reset, update = ops.sigmoid(x_reset + h_reset), ops.sigmoid(x_update + h_update)
        new = ops.tanh(x_new + reset * (h_new if self.bhn is None else h_new + self.bhn))
        return (new + update * (hidden - new),)


@define
class LSTM(Module):
    """A long short-term memory, with gates in the order input, forget, cell, output. It gives (hidden, cell).

    >>> hidden, cell = nn.LSTM(3, 8)(nv.ones((2, 5, 3)))
    >>> hidden[:, -1].shape
    (2, 8)
    """

    Wx: Param
    Wh: Param
    bias: Param | None

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: Any = None) -> None:
        self.Wx, self.Wh, self.bias = _weights("LSTM", 4, input_size, hidden_size, bias, dtype)

    def __call__(self, x: ArrayLike, hidden: ArrayLike | None = None, cell: ArrayLike | None = None) -> States:
        result = named_op("LSTM")(_unrolled)(self._cell, x, self.Wx, self.bias, self.Wh.shape[-1], hidden, cell)
        return (result, result.copy()) if isinstance(result, Array) else result  # one array is a deferred failure

    def _cell(self, projected: Array, hidden: Array, cell: Array) -> States:
        write, forget, candidate, read = ops.split(projected + hidden @ self.Wh.T, 4, -1)
        cell = ops.sigmoid(forget) * cell + ops.sigmoid(write) * ops.tanh(candidate)
        return ops.sigmoid(read) * ops.tanh(cell), cell
