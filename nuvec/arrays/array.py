"""`Array` and `Param`. Their methods forward to `nuvec.ops`, which is imported last because it builds arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self, TypeAlias

import numpy as np

from nuvec.arrays.handle import Handle
from nuvec.base.devices import Device
from nuvec.base.errors import InvalidTypeError
from nuvec.graph.node import Node

ArrayLike: TypeAlias = Any  # an Array, a NumPy array or scalar, a Python number, or nested lists of those
_OPERANDS = (Handle, float, int, np.ndarray, np.generic, list, tuple, complex)


def _method(name: str) -> Callable[..., Array]:
    def method(self: Array, *args: Any, **options: Any) -> Any:
        for unset in ("out", "dtype"):  # np.sum(x) and its kin pass these
            if options.get(unset, ...) is None:
                del options[unset]
        return getattr(ops, name)(self, *args, **options)

    method.__name__, method.__doc__ = name, f"`nv.{name}` of this array."
    return method


def _operator(name: str, *, swap: bool = False) -> Callable[[Array, ArrayLike], Array]:
    def operator(self: Array, other: ArrayLike) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return getattr(ops, name)(other, self) if swap else getattr(ops, name)(self, other)

    return operator


def _operators(name: str) -> tuple[Callable[[Array, ArrayLike], Array], ...]:
    def in_place(self: Array, other: ArrayLike) -> Array:
        self._write(indexing.updated(self, name, other)._peek())
        return self

    return _operator(name), _operator(name, swap=True), in_place


class Array(Handle):
    """A lazy array: a mutable handle on an immutable value. Make one with `nv.array`.

    In-place syntax (`x += y`, `x[i] = v`, `x.assign(v)`) changes this handle only, and keeps its shape and dtype.
    """

    __slots__ = ()
    __array_priority__ = 100  # NumPy's operators give way to ours

    def __init__(self, data: ArrayLike, dtype: Any = None) -> None:
        source = ops.array(data, dtype)
        self._node, self._born = source._node, source._born

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "abs", "bitwise_invert"))
    __hash__ = object.__hash__

    add, subtract, multiply, divide, matmul = map(_method, ("add", "subtract", "multiply", "divide", "matmul"))
    abs, square, sqrt, rsqrt, reciprocal = map(_method, ("abs", "square", "sqrt", "rsqrt", "reciprocal"))
    exp, log, log1p, tanh, erf, sin, cos = map(_method, ("exp", "log", "log1p", "tanh", "erf", "sin", "cos"))
    sum, prod, mean, var, std, max, min = map(_method, ("sum", "prod", "mean", "var", "std", "max", "min"))
    all, any, argmax, argmin, cumsum = map(_method, ("all", "any", "argmax", "argmin", "cumsum"))
    logsumexp, clip, round, astype = map(_method, ("logsumexp", "clip", "round", "astype"))
    squeeze, flatten, swapaxes, moveaxis = map(_method, ("squeeze", "flatten", "swapaxes", "moveaxis"))
    log2, log10, dot, take = map(_method, ("log2", "log10", "dot", "take"))
    diag, diagonal, repeat, ravel = map(_method, ("diag", "diagonal", "repeat", "flatten"))
    split, zeros_like, ones_like, copy = map(_method, ("split", "zeros_like", "ones_like", "array"))

    def reshape(self, *sizes: Any, shape: Any = ()) -> Array:
        """`x.reshape(2, 3)` or `x.reshape((2, 3))`."""
        return ops.reshape(self, sizes[0] if len(sizes) == 1 else sizes or shape)

    def transpose(self, *order: Any, axes: Any = None) -> Array:
        """`x.transpose()`, `x.transpose(1, 0)` or `x.transpose((1, 0))`."""
        return ops.transpose(self, order[0] if len(order) == 1 else order or axes)

    @property
    def T(self) -> Array:
        return ops.transpose(self)

    @property
    def mT(self) -> Array:
        return ops.matrix_transpose(self)

    def to_device(self, device: Device, /, *, stream: Any = None) -> Array:
        """The same values on another device. Gradients flow through the move."""
        return creation.to_device(self, device)

    def __getitem__(self, index: Any) -> Array:
        return indexing.get_item(self, index)

    def __setitem__(self, index: Any, values: ArrayLike) -> None:
        self._write(indexing.change_items(self, index, values, "set")._peek())

    def assign(self, values: ArrayLike) -> Self:
        """Give this handle new values, broadcast and cast to its shape and dtype."""
        self._write(indexing.assigned(self, values)._peek())
        return self

    @property
    def at(self) -> _At:
        """`x.at[index].set(v)`, `.add`, `.subtract`, `.multiply`, `.min` and `.max` give a changed copy."""
        return _At(self)

    def __iter__(self) -> Iterator[Array]:
        if not self.shape:
            raise InvalidTypeError("iter", "an array with no axes cannot be iterated over")
        return iter(ops.unstack(self))

    def __divmod__(self, other: ArrayLike) -> tuple[Array, Array]:
        return self // other, self % other

    def __round__(self, ndigits: int = 0) -> Array:
        return ops.round(self, ndigits)

    def __contains__(self, value: ArrayLike) -> bool:
        return bool(ops.any(self == value))

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return __import__("nuvec")

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (np.array(self),)


class Param(Array):
    """A trainable array. One `Param` in two places of a tree is one parameter. A frozen one gets zero gradients."""

    __slots__ = ("frozen",)

    def __init__(self, array: ArrayLike, frozen: bool = False) -> None:
        super().__init__(array)
        self.frozen = frozen

    def _like(self, node: Node) -> Self:
        param = self._of(node)
        param.frozen = self.frozen
        return param

    def _label(self) -> str:
        return "frozen Param" if self.frozen else "Param"

    def __reduce__(self) -> tuple[Any, ...]:
        return Param, (np.array(self), self.frozen)


class _At:
    def __init__(self, array: Array, index: Any = ...) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> _At:
        if self._index is not ...:
            raise InvalidTypeError("index", "`.at` takes one index; write x.at[i, j] instead of x.at[i][j]")
        return _At(self._array, index)

    def get(self) -> Array:
        return self._array[self._index]

    def set(self, values: ArrayLike) -> Array:
        return indexing.change_items(self._array, self._index, values, "set")

    def add(self, values: ArrayLike) -> Array:
        return indexing.change_items(self._array, self._index, values, "sum")

    def subtract(self, values: ArrayLike) -> Array:
        return indexing.change_items(self._array, self._index, values, "subtract")

    def multiply(self, values: ArrayLike) -> Array:
        return indexing.change_items(self._array, self._index, values, "prod")

    def min(self, values: ArrayLike) -> Array:
        return indexing.change_items(self._array, self._index, values, "min")

    def max(self, values: ArrayLike) -> Array:
        return indexing.change_items(self._array, self._index, values, "max")

    minimum, maximum = min, max


wrap = Array._of

from nuvec import ops  # noqa: E402
from nuvec.ops import creation, indexing  # noqa: E402
