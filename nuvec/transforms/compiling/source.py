"""The Python source of a fast path. Users' values reach it only as numbered constants."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class Source:
    def __init__(self) -> None:
        self.names: dict[str, Any] = {}  # the generated function's globals
        self.variables: list[str] = []
        self._lines: list[str] = []

    def constant(self, value: Any) -> str:
        self.names[name := f"k{len(self.names)}"] = value
        return name

    def fresh(self, count: int) -> list[str]:
        first = len(self.variables)
        self.variables += [f"v{number}" for number in range(first, first + count)]
        return self.variables[first:]

    def add(self, *lines: str) -> None:
        self._lines += lines

    def bind(self, expression: str) -> str:
        (variable,) = self.fresh(1)
        self.add(f"{variable} = {expression}")
        return variable

    def unpack(self, expression: str, count: int) -> list[str]:
        variables = self.fresh(count)
        self.add(f"[{', '.join(variables)}] = {expression}")
        return variables

    def take_lines(self) -> list[str]:
        lines, self._lines = self._lines, []
        return lines


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
