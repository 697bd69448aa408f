"""Nested tuples, in which Numba's functions take and give their values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def tuple_leaves(x: Any) -> list[Any]:
    """Those that are not None."""
    if isinstance(x, tuple):
        return [leaf for part in x for leaf in tuple_leaves(part)]
    return [] if x is None else [x]


def tuple_source(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
