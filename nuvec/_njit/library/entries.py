"""What the entries of the library share: their tables, their `Call`, and checks of their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from numba import types

from nuvec._core.base.dtypes import DType, int64
from nuvec._njit import arrays
from nuvec._njit.arrays import Array, Index, common_shape, elementwise
from nuvec._njit.ir import Builder, Unsupported, Value
from nuvec._njit.values import List, dtype_of

Entry = Callable[..., Any]
F = TypeVar("F", bound=Entry)
NUMPY: dict[str, Entry] = {}
BUILTINS: dict[str, Entry] = {}


class Call(NamedTuple):
    builder: Builder
    result: Any  # Numba's type, which settles the dtype and the layout
    given: Sequence[Any] = ()  # those of the arguments

    @property
    def first(self) -> Any:
        return self.given[0] if self.given else None

    @property
    def dtype(self) -> DType:
        return dtype_of(getattr(self.result, "dtype", self.result))

    def new(self, shape: Index) -> Array:
        return Array.empty(self.builder, self.dtype, shape, getattr(self.result, "layout", "C"))

    def made(self, shape: Index, element: Callable[[Index], Value]) -> Any:
        return self.new(shape).fill(element) if isinstance(self.result, types.Array) else element([])

    def _into(self, function: Callable[..., Value], operands: Sequence[Any], out: Array) -> Array:
        """Numba follows the order of most operands, which shows where they overlap with `out`."""
        layouts = [getattr(x, "layout", "") for x in self.given[: len(operands)]]
        return elementwise(function, operands, out, "F" if layouts.count("F") > layouts.count("C") else "C")

    def mapped(self, function: Callable[..., Value], operands: Sequence[Any], out: Any = None) -> Any:
        if out is not None:
            return self._into(function, operands, out)
        if isinstance(self.result, types.Array):
            has_arrays = any(isinstance(x, Array) for x in operands)
            return elementwise(function, operands, self.new(common_shape(operands) if has_arrays else []))
        return function(*(arrays.broadcast(x, [])([]) for x in operands))


def numpy_entry(names: str = "", table: dict[str, Entry] = NUMPY) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys((names or function.__name__.strip("_")).split(), function))
        return function

    return register


def builtin_entry(names: str = "") -> Callable[[F], F]:
    return numpy_entry(names, BUILTINS)


def known(x: Any) -> int:
    if not isinstance(x, Value) or x.block is not None:
        raise Unsupported("an axis or an order that is not a constant")
    return int(x.number)


def as_array(x: Any, *ranks: int) -> Array:
    x = x.array if isinstance(x, List) else x
    if not isinstance(x, Array) or (ranks and x.ndim not in ranks):
        raise Unsupported("this kind of argument")
    return x


def as_extents(shape: Any) -> list[Value]:
    return [n.cast(int64) for n in (shape if isinstance(shape, tuple) else [shape])]


def flat(x: Any) -> Array:
    x = as_array(x)
    return x if x.ndim == 1 else arrays.reshaped(x.copied_if(~x.is_dense()), [x.size])


def as_number(x: Any) -> Value:
    if not isinstance(x, Value):
        raise Unsupported("this kind of argument")
    return x
