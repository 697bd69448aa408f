"""Small `@njit` functions of plain arrays and numbers, which call a function with tuples and constants as well."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import intrinsic

from nuvec._core.base.tuples import tuple_source


def _same_array(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    context.nrt.incref(builder, signature.return_type, values[0])
    return values[0]


@intrinsic  # type: ignore[untyped-decorator]
def read_only(typing_context: Any, array: Any) -> Any:
    return array.copy(readonly=True)(array), _same_array


@intrinsic  # type: ignore[untyped-decorator]
def writable(typing_context: Any, array: Any) -> Any:
    """Only the type changes. It suits declared signatures, and is the one that plain calls have compiled already."""
    return array.copy(readonly=False)(array), _same_array


class Adapter:
    """Its source holds no text of the user's: objects come in as globals."""

    def __init__(self) -> None:
        self.parameters: list[str] = []
        self._scope: dict[str, Any] = {"writable": writable, "__name__": __name__}

    def parameter(self) -> str:
        self.parameters.append(f"x{len(self.parameters)}")
        return self.parameters[-1]

    def constant(self, x: Any) -> str:
        name = f"c{len(self._scope)}"
        self._scope[name] = x
        return name

    def spelled(self, x: Any, leaf: Callable[[Any], str]) -> str:
        if not isinstance(x, tuple):
            return leaf(x)
        parts = tuple_source(self.spelled(part, leaf) for part in x)
        return self.constant(type(x)) + parts if hasattr(x, "_fields") else parts

    def function(self, name: str, *lines: str) -> Any:
        source = "\n    ".join([f"def adapter({', '.join(self.parameters)}):", *lines])
        exec(compile(source, "<nuvec adapter>", "exec"), self._scope)
        self._scope["adapter"].__name__ = name
        return numba.njit(self._scope["adapter"])
