"""Imports that wait for their first use, so that a program starts sooner."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from nuvec._core.base.forks import fork
from nuvec._core.base.habits import missing_name
from nuvec._core.base.interrupts import uninterrupted


@cache
def imported(name: str) -> Any:
    """The module. Neither Ctrl-C nor a fork can leave it half imported."""
    with fork.lock:
        return uninterrupted(import_module, name)


def lazy_names(
    package: dict[str, Any], names_by_module: Mapping[str, str], default_module: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of the package with these globals.

    Names are separated by spaces. Those under "" are submodules.
    """
    homes = {name: module for module, names in names_by_module.items() for name in names.split()}

    def find(name: str) -> Any:
        if name not in package["__all__"]:
            raise missing_name(package["__name__"], name)
        home = homes.get(name, default_module)
        module = imported(f"{package['__name__']}.{home or name}")
        return package.setdefault(name, getattr(module, name) if home else module)

    return find, lambda: list({*package["__all__"], *(name for name in package if name.startswith("__"))})
