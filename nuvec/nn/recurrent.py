"""Recurrent layers. One product projects a layer's whole input, and one `scan` runs each direction.

A layer's own weights are those of its first level going forward. `reverse` holds the other direction, and `above` the
further levels, each as a layer of the same kind.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, overload

from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import errors_of, named_op
from nuvec._frontend.transforms.loops import scan
from nuvec._frontend.trees.fields import define, field
from nuvec.nn.cells import Elman, Gated, LongShortTerm, States, both_states, unpackable
from nuvec.nn.checks import checked_lengths, fraction, layer_input, positive_size, require_features
from nuvec.nn.dropout import Dropout

Layer: TypeAlias = "RNN | GRU | LSTM"
Start: TypeAlias = "ArrayLike | None"
Pair: TypeAlias = tuple[Array, Array]


def _extend(layer: Any, make: Callable[..., Any], num_layers: int, bidirectional: bool, dropout: float) -> None:
    """`make(input_size, **options)` gives another layer of one level."""
    with errors_of(type(layer).__name__):
        depth, share = positive_size(num_layers, "num_layers"), fraction(dropout, "dropout")
    inputs, size = (weight.shape[-1] for weight in layer._weights()[:2])
    layer.reverse = make(inputs) if bidirectional else None
    layer.above = [make(2 * size if bidirectional else size, bidirectional=bidirectional) for _ in range(depth - 1)]
    layer.dropout = Dropout(share) if share and depth > 1 else None


def _by_direction(start: Start, count: int, sequence: Array) -> list[Start]:
    """A first state, for each of the `count` directions of all levels."""
    if start is None:
        return [None] * count
    state = layer_input(start, sequence)
    if state.ndim == sequence.ndim and state.shape[0] == count:
        return list(ops.unstack(state))
    if count > 1 and state.ndim:
        wanted = f"(layers * directions, ..., hidden_size), here {sequence.ndim} axes with {count} first"
        raise InvalidValueError("", f"a first state must be {wanted}, but its shape is {state.shape}")
    return [start] * count


def _scanned(
    layer: Layer, rows: Array, starts: Sequence[Start], is_valid: Array | None, reverse: bool
) -> tuple[States, States]:
    """The last states and their histories, for one direction. Time is the first axis."""
    projected = layer._projected(rows)

    def advance(states: States, step: tuple[Array, Array | None]) -> tuple[States, States]:
        new = layer._step(step[0], *states)
        if step[1] is None:
            return new, new
        kept = tuple(ops.where(step[1], after, before) for after, before in zip(new, states, strict=True))
        return kept, kept

    first = layer._states(starts, projected.shape[1:-1], projected)
    last, histories = scan(advance, first, (projected, is_valid), reverse=reverse)
    return last, histories if is_valid is None else tuple(ops.where(is_valid, history, 0) for history in histories)


def _run(layer: Layer, x: ArrayLike, starts: Sequence[Start], lengths: ArrayLike | None, return_state: bool) -> Any:
    weight = layer._weights()[0]
    sequence = layer_input(x, weight)
    require_features(sequence, weight.shape[-1])
    if sequence.ndim < 2:
        raise InvalidValueError("", f"the input must be (..., length, features), but its shape is {sequence.shape}")
    rows, is_valid = ops.moveaxis(sequence, -2, 0), None
    if lengths is not None:
        ends = checked_lengths(type(layer).__name__, "lengths", lengths, sequence.shape[:-2], rows.shape[0], rows)
        is_valid = ops.arange(rows.shape[0], device=rows.device).reshape(-1, *[1] * (rows.ndim - 1)) < ends[..., None]
        rows = ops.where(is_valid, rows, 0)  # a NaN in the padding would reach the weights' gradients
    levels = [[level] if level.reverse is None else [level, level.reverse] for level in (layer, *layer.above)]
    firsts = zip(*(_by_direction(start, sum(map(len, levels)), sequence) for start in starts), strict=True)
    lasts: list[States] = []
    for depth, directions in enumerate(levels):
        rows = layer.dropout(rows) if depth and layer.dropout is not None else rows
        runs = [_scanned(each, rows, next(firsts), is_valid, way == 1) for way, each in enumerate(directions)]
        lasts += [last for last, _ in runs]
        sides = zip(*(history for _, history in runs), strict=True)
        histories = [ops.concat(side, -1) if len(side) > 1 else side[0] for side in sides]
        rows = histories[0]
    if not return_state:
        return _one_or_pair([ops.moveaxis(history, 0, -2) for history in histories])
    return ops.moveaxis(rows, 0, -2), _one_or_pair([ops.stack(states) for states in zip(*lasts, strict=True)])


def _one_or_pair(arrays: list[Array]) -> Array | States:
    return tuple(arrays) if len(arrays) > 1 else arrays[0]


@define
class RNN(Elman):
    """`hidden = nonlinearity(x @ Wxh.T + hidden @ Whh.T + bias)`, by default with tanh. It is used as `GRU` is.

    >>> nn.RNN(3, 8)(nv.ones((2, 5, 3))).shape
    (2, 5, 8)
    """

    reverse: RNN | None = field(default=None, kw_only=True)
    above: list[RNN] = field(factory=list, kw_only=True)
    dropout: Dropout | None = field(default=None, kw_only=True)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Callable[[Array], Array] | None = None,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        dtype: Any = None,
    ) -> None:
        def make(inputs: int, bidirectional: bool = False) -> RNN:
            return RNN(inputs, hidden_size, bias, nonlinearity, bidirectional=bidirectional, dtype=dtype)

        super().__init__(input_size, hidden_size, bias, nonlinearity, dtype=dtype)
        _extend(self, make, num_layers, bidirectional, dropout)

    @overload
    def __call__(
        self, x: ArrayLike, hidden: Start = None, *, lengths: Start = None, return_state: Literal[False] = False
    ) -> Array: ...
    @overload
    def __call__(
        self, x: ArrayLike, hidden: Start = None, *, lengths: Start = None, return_state: Literal[True]
    ) -> Pair: ...
    def __call__(self, x: ArrayLike, hidden: Start = None, *, lengths: Start = None, return_state: bool = False) -> Any:
        result = named_op("RNN")(_run)(self, x, [hidden], lengths, return_state)
        return unpackable(result) if return_state else result


@define
class GRU(Gated):
    """A gated recurrent unit, with gates in the order reset, update, new. `bhn` is inside the reset gate's product.

    It takes (..., length, input_size), and gives the top level's state at every step. If `bidirectional`, the two
    directions stand side by side on the last axis. `dropout` acts between the `num_layers` levels. A call also takes:

    - `lengths`, of shape (...): the steps past each are padding, which changes no state and gives zeros.
    - `return_state=True`, for PyTorch's result: the output, and the last states as (layers * directions, ...,
      hidden_size).
    - `hidden`, the first states, in that shape. One level in one direction needs no first axis. They default to zeros.

    >>> nn.GRU(3, 8)(nv.ones((2, 5, 3))).shape
    (2, 5, 8)
    >>> gru = nn.GRU(3, 8, num_layers=2, bidirectional=True)
    >>> output, last = gru(nv.ones((2, 5, 3)), lengths=[5, 3], return_state=True)
    >>> output.shape, last.shape
    ((2, 5, 16), (4, 2, 8))
    """

    reverse: GRU | None = field(default=None, kw_only=True)
    above: list[GRU] = field(factory=list, kw_only=True)
    dropout: Dropout | None = field(default=None, kw_only=True)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        dtype: Any = None,
    ) -> None:
        def make(inputs: int, bidirectional: bool = False) -> GRU:
            return GRU(inputs, hidden_size, bias, bidirectional=bidirectional, dtype=dtype)

        super().__init__(input_size, hidden_size, bias, dtype=dtype)
        _extend(self, make, num_layers, bidirectional, dropout)

    @overload
    def __call__(
        self, x: ArrayLike, hidden: Start = None, *, lengths: Start = None, return_state: Literal[False] = False
    ) -> Array: ...
    @overload
    def __call__(
        self, x: ArrayLike, hidden: Start = None, *, lengths: Start = None, return_state: Literal[True]
    ) -> Pair: ...
    def __call__(self, x: ArrayLike, hidden: Start = None, *, lengths: Start = None, return_state: bool = False) -> Any:
        result = named_op("GRU")(_run)(self, x, [hidden], lengths, return_state)
        return unpackable(result) if return_state else result


@define
class LSTM(LongShortTerm):
    """A long short-term memory, with gates in the order input, forget, cell, output. It is used as `GRU` is.

    It gives (hidden, cell) at every step, or with `return_state=True` PyTorch's `output, (hidden, cell)`. The first
    states may come as one such pair.

    >>> hidden, cell = nn.LSTM(3, 8)(nv.ones((2, 5, 3)))
    >>> hidden[:, -1].shape
    (2, 8)
    >>> lstm = nn.LSTM(3, 8, num_layers=2)
    >>> output, state = lstm(nv.ones((2, 5, 3)), return_state=True)
    >>> lstm(nv.ones((2, 1, 3)), state)[0].shape
    (2, 1, 8)
    """

    reverse: LSTM | None = field(default=None, kw_only=True)
    above: list[LSTM] = field(factory=list, kw_only=True)
    dropout: Dropout | None = field(default=None, kw_only=True)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        dtype: Any = None,
    ) -> None:
        def make(inputs: int, bidirectional: bool = False) -> LSTM:
            return LSTM(inputs, hidden_size, bias, bidirectional=bidirectional, dtype=dtype)

        super().__init__(input_size, hidden_size, bias, dtype=dtype)
        _extend(self, make, num_layers, bidirectional, dropout)

    @overload
    def __call__(
        self,
        x: ArrayLike,
        hidden: Start | Pair = None,
        cell: Start = None,
        *,
        lengths: Start = None,
        return_state: Literal[False] = False,
    ) -> Pair: ...
    @overload
    def __call__(
        self,
        x: ArrayLike,
        hidden: Start | Pair = None,
        cell: Start = None,
        *,
        lengths: Start = None,
        return_state: Literal[True],
    ) -> tuple[Array, Pair]: ...
    def __call__(
        self,
        x: ArrayLike,
        hidden: Start | Pair = None,
        cell: Start = None,
        *,
        lengths: Start = None,
        return_state: bool = False,
    ) -> Any:
        result = named_op("LSTM")(_run)(self, x, both_states(hidden, cell), lengths, return_state)
        return (result, unpackable(result.copy())) if return_state and isinstance(result, Array) else unpackable(result)
