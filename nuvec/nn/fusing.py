"""For a layer whose ops, run one at a time, would store and transpose several copies of its input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nuvec._core.base.context import context
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.compiling.compiled import compile, without_retrace_warning


def fused(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function(x, *settings)`, compiled unless a transform or a graph of variables follows its ops."""
    compiled = without_retrace_warning(compile(function))

    def call(x: Array, *settings: Any) -> Array:
        return (function if context.scopes or x._read().scopes else compiled)(x, *settings)

    return call
