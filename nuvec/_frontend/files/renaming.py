"""Gives a file's entries other paths, and leaves some out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from nuvec._core.base.errors import FileError, InvalidTypeError
from nuvec._frontend.files.contents import Contents

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]


def _moved(path: str, old: str, new: str) -> str | None:
    """None unless `path` is `old` or lies under it."""
    if old and path != old and not path.startswith(old + "."):
        return None
    rest = path[len(old) + 1 :] if old else path
    return f"{new}.{rest}" if new and rest else new or rest


def _new_path(path: str, prefix: str, rename: Rename | None) -> str | None:
    inner = _moved(path, prefix, "")
    if inner is None or rename is None:
        return inner
    if callable(rename):
        return rename(inner)
    old = inner
    while old and old not in rename:  # the longest key wins
        old = old.rpartition(".")[0]
    new = rename.get(old, "")
    return _moved(inner, old, new) if isinstance(new, str) else new


def _containers_moved(old: str, new: str) -> dict[str, str]:
    """A container moves with an entry that keeps its path within it."""
    moved = {}
    while old and new and old.rpartition(".")[2] == new.rpartition(".")[2]:
        old, new = old.rpartition(".")[0], new.rpartition(".")[0]
        moved[new] = old
    return moved


def renamed(contents: Contents, prefix: str, rename: Rename | None) -> Contents:
    """An entry that is tied stays if any one of its paths does."""
    if not prefix and rename is None:
        return contents
    if not isinstance(prefix, str) or not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise InvalidTypeError("load", "prefix must be a string, and rename a dict or a function of the path")
    result = Contents(has_our_layout=contents.has_our_layout)
    sources, prefix = dict[str, str](), prefix.removesuffix(".")
    containers: dict[str, str] = {}  # the old path of each new one
    for section in ("tensors", "values", "settings", "enums"):
        entries: dict[str, Any] = getattr(contents, section)
        origins, placed = {path: path for path in entries}, dict[str, str]()
        for alias, first in contents.ties.items():
            moved = ((_moved(path, first, alias), origin) for path, origin in origins.items())
            origins |= {new: origin for new, origin in moved if new and new not in entries}
        for path, origin in origins.items():
            if (new := _new_path(path, prefix, rename)) is None:
                continue
            if not isinstance(new, str):
                raise InvalidTypeError("load", f"rename must give a string or None, but gives {new!r} for '{path}'")
            if sources.setdefault(new, origin) != origin:
                if entries[origin] is None:  # a field that was empty makes way
                    continue
                raise FileError("", f"'{sources[new]}' and '{path}' are both renamed to '{new}'")
            containers |= _containers_moved(origin, new)
            if origin in contents.foreign:
                result.foreign[new] = True
            if placed.setdefault(origin, new) == new:
                getattr(result, section)[new] = entries[origin]
            else:
                result.ties[new] = placed[origin]
    if prefix and not sources:
        raise FileError("", f"it has nothing under the prefix '{prefix}'")
    result.classes = {new: contents.classes[old] for new, old in containers.items() if old in contents.classes}
    result.schedules = {new: contents.schedules[old] for new, old in containers.items() if old in contents.schedules}
    return result
