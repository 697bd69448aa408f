"""`x.at[index]`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from nuvec._core.base.errors import InvalidTypeError

if TYPE_CHECKING:
    from nuvec._frontend.arrays.array import Array, ArrayLike


class Options(TypedDict, total=False):
    mode: str | None
    indices_are_sorted: bool  # JAX's hints, which change nothing
    unique_indices: bool


def _update(kind: str) -> Any:
    def method(self: At, values: ArrayLike, **options: Unpack[Options]) -> Array:
        return subscripts.change_items(self._array, self._index, values, kind, _mode(options))

    return method


def _mode(options: Options) -> str | None:
    if unknown := options.keys() - Options.__optional_keys__:
        raise InvalidTypeError("index", f"`.at` has no option {unknown.pop()!r}")
    return options.get("mode")


class At:
    """Each method but `get` gives a changed copy, in which a repeated index counts each time.

    An index out of range raises, unless `mode` is "clip", "wrap", or "drop" (also "fill"), which skips it.
    """

    def __init__(self, array: Array, index: Any = ...) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> At:
        if self._index is not ...:
            raise InvalidTypeError("index", "`.at` takes one index; write x.at[i, j] instead of x.at[i][j]")
        return At(self._array, index)

    def get(self, *, fill_value: ArrayLike = None, **options: Unpack[Options]) -> Array:
        """`x[index]`. A `fill_value` stands in for what is out of range."""
        mode = _mode(options) or (None if fill_value is None else "fill")
        return subscripts.get_item(self._array, self._index, mode, fill_value)

    set, add, subtract, multiply, divide, power = map(_update, ("set", "sum", "subtract", "prod", "divide", "power"))
    min, max = map(_update, ("min", "max"))
    minimum, maximum, mul = min, max, multiply


from nuvec._frontend.ops import subscripts  # noqa: E402
