"""A property that is computed once. That of Python 3.11 takes a lock, which Ctrl-C or a fork could leave held."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            """If threads race, all get the value that came first."""
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
