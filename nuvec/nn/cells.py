"""One step of each recurrent layer. A state that is not given starts at zero."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.primitives.views import broadcast_into
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, Param, wrap
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.trees.fields import define
from nuvec.nn.checks import float_dtype, positive_size
from nuvec.nn.init import fan_in_param
from nuvec.nn.linear import affine
from nuvec.nn.module import Module

States: TypeAlias = tuple[Array, ...]


@define
class Recurrence(Module):
    """The weights and the step that a cell shares with its layer."""

    def _weights(self) -> tuple[Param, Param, Param | None]:
        """For the input, for the state, and the bias, each with the gates stacked along its first axis."""
        raise NotImplementedError

    def _step(self, projected: Array, *states: Array) -> States:
        raise NotImplementedError

    def _drawn(
        self, gates: int, input_size: int, hidden_size: int, bias: bool, dtype: Any
    ) -> tuple[Param, Param, Param | None]:
        with errors_of(type(self).__name__):
            inputs, size = positive_size(input_size, "input_size"), positive_size(hidden_size, "hidden_size")
            dtype = float_dtype(dtype)
            if bias not in (True, False, None):
                raise InvalidTypeError("", f"bias must be a bool, not {bias!r}; a layer's depth is num_layers=")
        rows = gates * size
        for_input, for_state = fan_in_param((rows, inputs), size, dtype), fan_in_param((rows, size), size, dtype)
        return for_input, for_state, fan_in_param((rows,), size, dtype) if bias else None

    def _projected(self, x: ArrayLike) -> Array:
        weight, _, bias = self._weights()
        return affine(x, weight, bias)

    def _states(self, given: Sequence[ArrayLike | None], batch: Sequence[int], like: Array) -> States:
        nodes = [as_node(0 if state is None else state, like.dtype, like.device) for state in given]
        return tuple(wrap(broadcast_into(node, (*batch, self._weights()[1].shape[-1]))) for node in nodes)

    def _once(self, x: ArrayLike, *given: ArrayLike | None) -> States:
        projected = self._projected(x)
        return self._step(projected, *self._states(given, projected.shape[:-1], projected))


@define
class Elman(Recurrence):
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
            problem = f"nonlinearity must be a function such as nn.relu, not {nonlinearity!r}"
            raise InvalidTypeError(type(self).__name__, problem)
        self.Wxh, self.Whh, self.bias = self._drawn(1, input_size, hidden_size, bias, dtype)
        self.nonlinearity = nonlinearity or ops.tanh

    def _weights(self) -> tuple[Param, Param, Param | None]:
        return self.Wxh, self.Whh, self.bias

    def _step(self, projected: Array, *states: Array) -> States:
        return (self.nonlinearity(projected + states[0] @ self.Whh.T),)


@define
class Gated(Recurrence):
    Wx: Param
    Wh: Param
    b: Param | None
    bhn: Param | None

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: Any = None) -> None:
        self.Wx, self.Wh, self.b = self._drawn(3, input_size, hidden_size, bias, dtype)
        self.bhn = fan_in_param(self.Wh.shape[1:], hidden_size, self.Wh.dtype) if bias else None

    def _weights(self) -> tuple[Param, Param, Param | None]:
        return self.Wx, self.Wh, self.b

    def _step(self, projected: Array, *states: Array) -> States:
        (hidden,) = states
        x_reset, x_update, x_new = ops.split(projected, 3, -1)
        h_reset, h_update, h_new = ops.split(hidden @ self.Wh.T, 3, -1)
        reset, update = ops.sigmoid(x_reset + h_reset), ops.sigmoid(x_update + h_update)
        new = ops.tanh(x_new + reset * (h_new if self.bhn is None else h_new + self.bhn))
        return (new + update * (hidden - new),)


@define
class LongShortTerm(Recurrence):
    Wx: Param
    Wh: Param
    bias: Param | None

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: Any = None) -> None:
        self.Wx, self.Wh, self.bias = self._drawn(4, input_size, hidden_size, bias, dtype)

    def _weights(self) -> tuple[Param, Param, Param | None]:
        return self.Wx, self.Wh, self.bias

    def _step(self, projected: Array, *states: Array) -> States:
        hidden, cell = states
        write, forget, candidate, read = ops.split(projected + hidden @ self.Wh.T, 4, -1)
        cell = ops.sigmoid(forget) * cell + ops.sigmoid(write) * ops.tanh(candidate)
        return ops.sigmoid(read) * ops.tanh(cell), cell


def both_states(hidden: Any, cell: Any) -> tuple[Any, Any]:
    """An LSTM's states, which may come as one pair. Taken for one array, that would pass as a batch of two."""
    is_pair = cell is None and isinstance(hidden, tuple | list) and len(hidden) == 2
    if is_pair and any(state is None or getattr(state, "ndim", 0) for state in hidden):  # else it is an array's numbers
        return hidden[0], hidden[1]
    return hidden, cell


def unpackable(result: Any) -> Any:
    """A pair of results. One array in its place is a deferred failure."""
    return (result, result.copy()) if isinstance(result, Array) else result


@define(init=False)
class RNNCell(Elman):
    """One step of an `RNN`, with the same fields: from (..., input_size) and the state to the next state.

    >>> nn.RNNCell(3, 8)(nv.ones((2, 3))).shape
    (2, 8)
    """

    @named_op("RNNCell")
    def __call__(self, x: ArrayLike, hidden: ArrayLike | None = None) -> Array:
        return self._once(x, hidden)[0]


@define(init=False)
class GRUCell(Gated):
    """One step of a `GRU`, with the same fields: from (..., input_size) and the state to the next state.

    >>> nn.GRUCell(3, 8)(nv.ones((2, 3)), nv.zeros((2, 8))).shape
    (2, 8)
    """

    @named_op("GRUCell")
    def __call__(self, x: ArrayLike, hidden: ArrayLike | None = None) -> Array:
        return self._once(x, hidden)[0]


@define(init=False)
class LSTMCell(LongShortTerm):
    """One step of an `LSTM`, with the same fields. It gives (hidden, cell), and also takes them as that pair.

    >>> step = nn.LSTMCell(3, 8)
    >>> state = step(nv.ones((2, 3)))
    >>> hidden, cell = step(nv.ones((2, 3)), state)
    >>> hidden.shape
    (2, 8)
    """

    def __call__(
        self, x: ArrayLike, hidden: ArrayLike | States | None = None, cell: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        states: tuple[Array, Array] = unpackable(named_op("LSTMCell")(self._once)(x, *both_states(hidden, cell)))
        return states
