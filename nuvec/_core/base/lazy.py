"""Lets a package import each of its public names when that is first used."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from nuvec._core.base import forks  # noqa: F401 (its hook must be there before any thread starts an import)


def lazy_names(
    package: dict[str, Any], names_by_module: Mapping[str, str], default_module: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of the package with these globals.

    Names are separated by spaces. Those under "" are submodules.
    """
    homes = {name: module for module, names in names_by_module.items() for name in names.split()}

    def find(name: str) -> Any:
        if name not in package["__all__"]:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        from nuvec._core.base.interrupts import uninterrupted

        home = homes.get(name, default_module)
        module = uninterrupted(import_module, f"{package['__name__']}.{home or name}")
        return package.setdefault(name, getattr(module, name) if home else module)

    return find, lambda: list({*package["__all__"], *(name for name in package if name.startswith("__"))})
