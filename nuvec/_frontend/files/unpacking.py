"""Turns a file's contents into arrays, or into a tree like a given one."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from nuvec._core.base.context import context
from nuvec._core.base.dtypes import DType, is_inexact, is_integer
from nuvec._core.base.errors import FileError, user_line
from nuvec._frontend.arrays.array import Array, Param
from nuvec._frontend.files.contents import Contents, Tensor, is_plain
from nuvec._frontend.files.packing import as_python, require_distinct, ties_of, with_saved_slots
from nuvec._frontend.trees.flat import ARRAY, Container, Flat, Leaf, Static, Structure, build, join, new_handle, shown
from nuvec._frontend.trees.kinds import EXTRA, ModuleBase


class PartialLoadWarning(UserWarning):
    """A load with `strict=False` did not match every path.

    `missing` lists the paths that kept their values, and `unexpected` the saved entries that were skipped.

    >>> import warnings
    >>> nv.save("bias.npz", {"bias": nv.ones(1)})
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = nv.load("bias.npz", like=nn.Linear(2, 1), strict=False)
    >>> caught[0].message.missing
    ['weight']
    """

    def __init__(self, message: str, missing: Sequence[str] = (), unexpected: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.missing, self.unexpected = list(missing), list(unexpected)


def _listed(paths: Iterable[str]) -> str:
    return ", ".join(map(shown, paths))


def report_partial_load(op_name: str, missing: Sequence[str], unexpected: Sequence[str]) -> None:
    parts = [f"missing, and left unchanged: {_listed(missing)}"] if missing else []
    parts += [f"unexpected, and skipped: {_listed(unexpected)}"] if unexpected else []
    if parts:
        warning = PartialLoadWarning(f"{op_name}: {'; '.join(parts)}", missing, unexpected)
        file, _, line = user_line().rpartition(":")
        warnings.warn_explicit(warning, PartialLoadWarning, file, int(line) if file else 0)


class Loaded(NamedTuple):
    tree: Any
    missing: list[str]  # paths that kept the value in `like`
    unexpected: list[str]  # entries of the file that were skipped


def unpack(contents: Contents) -> dict[str, Any]:
    arrays = {name: tensor.as_array(context.settings.device) for name, tensor in contents.tensors.items()}
    return arrays | {name: value for name, value in contents.values.items() if value is not None}


def unpack_like(contents: Contents, like: Any, strict: bool, *, arrays_only: bool = False) -> Loaded:
    return _Filler(contents, Flat(with_saved_slots(like, contents), "load"), strict).filled(arrays_only)


def _first_path(path: str, ties: dict[str, str]) -> str:
    for _ in ties:  # bounded, since the ties of a damaged file may form a circle
        alias = next((alias for alias in ties if path == alias or path.startswith(alias + ".")), None)
        if alias is None:
            break
        path = ties[alias] + path.removeprefix(alias)
    return path


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return np.array_equal(first.read(), second.read(), equal_nan=is_inexact(first.dtype))


def _fits(tensor: Tensor, dtype: DType) -> bool:
    """Whether the dtype holds the tensor exactly. NumPy also calls a cast from int64 to float64 safe."""
    if not np.can_cast(tensor.dtype, dtype):
        return dtype.name in tensor.also_fits
    if is_integer(tensor.dtype) and tensor.dtype.itemsize == 8 and is_inexact(dtype):
        values = tensor.read()
        return int(values.min(initial=0)) >= -(2**53) and int(values.max(initial=0)) <= 2**53
    return True


def _is_default(record: Container, key: Hashable, setting: Structure) -> bool:
    """A file from before one of our classes gained a setting lacks it, and means its default."""
    ours = next((cls for cls in record.kind.cls.__mro__ if cls.__module__.startswith("nuvec.")), object)
    declared = attrs.fields_dict(ours).get(str(key)) if attrs.has(ours) else None
    return declared is not None and isinstance(setting, Static) and repr(setting.value) == repr(declared.default)


class _Filler:
    """What is tied in the file or in `like` is tied in the result."""

    def __init__(self, contents: Contents, like: Flat, strict: bool) -> None:
        require_distinct(like.paths, "load")
        self._contents, self._like, self._strict = contents, like, strict
        self._like_ties, self._plain = ties_of(like.structure), contents.settings | contents.values
        self._used: set[str] = set()
        self._missing: list[str] = []
        self._params: dict[str, Param] = {}
        self._names: dict[str, str] = {}  # the file's name for each path of `like`
        own = set(like.paths)
        for name, tensor in contents.tensors.items():
            first = self._names.setdefault(name if name in own else _first_path(name, self._like_ties), name)
            if first != name:
                if not _are_equal(tensor, contents.tensors[first]):
                    raise FileError("", f"tensors '{first}' and '{name}' differ, but `like` ties them")
                self._used.add(name)

    def filled(self, arrays_only: bool) -> Loaded:
        contents, like = self._contents, self._like
        names = [self._names.get(path, self._names.get(_first_path(path, contents.ties))) for path in like.paths]
        self._used.update(name for name in names if name is not None)
        self._missing += [path for path, name in zip(like.paths, names, strict=True) if name is None]
        structure = like.structure if arrays_only else self._with_values(like.structure, "", is_required=True)
        values = [name for name, value in (contents.values | contents.enums).items() if value is not None]
        entries = [*contents.tensors, *([] if arrays_only else values)]
        extra = [name for name in entries if name not in self._used]
        if problems := self._mismatches(names, extra, matches_nothing=extra == entries):
            raise FileError("", "; ".join(problems))
        sources = zip(names, like.leaves, strict=True)
        return Loaded(build(structure, lambda role: self._leaf(role, *next(sources))), self._missing, extra)

    def _mismatches(self, names: list[str | None], extra: list[str], matches_nothing: bool) -> list[str]:
        """All of them, found before any tensor is used."""
        problems, narrowed = [], []
        for name, old in zip(names, self._like.leaves, strict=True):
            if name is None:
                continue
            if not (new := self._contents.tensors[name]).is_readable:
                new.read()  # raises the reason
            elif new.shape != old.shape:
                problems.append(f"tensor '{name}' has shape {new.shape}, but `like` has {old.shape} there")
            elif self._strict and not _fits(new, old.dtype):
                narrowed.append(f"tensor '{name}' is {new.dtype}, which does not fit the {old.dtype} in `like`")
        lacks = [f"it lacks {_listed(self._missing)}"] if self._missing else []
        lacks += [f"`like` has no place for {_listed(extra)}"] if extra else []
        if lacks and matches_nothing:
            problems += [", and ".join(lacks), "nothing matches, so pass prefix= or rename= if the paths differ"]
        elif lacks and self._strict:
            problems += [", and ".join(lacks), "pass rename= if the paths differ, or strict=False to load what matches"]
        return [*problems, *narrowed, "pass strict=False to convert"] if narrowed else problems

    def _saved(self, path: str, section: dict[str, Any]) -> str | None:
        """The name under which a section of the file has this path."""
        name = path if path in section else _first_path(path, self._contents.ties)
        return name if name in section else None

    def _with_values(self, part: Structure, path: str, is_required: bool) -> Structure:
        """A file of weights alone records no classes. It need not hold the numbers in modules, nor any settings."""
        if isinstance(part, Static):
            return Static(self._value(part.value, path, is_required), None)
        if not isinstance(part, Container):
            return part
        is_whole, children = self._saved(path, self._contents.classes) is not None, []
        is_required = is_whole if issubclass(part.kind.cls, ModuleBase) else is_required
        for key, child in zip(part.keys, part.children, strict=True):
            if key is not EXTRA and key not in part.kind.modes:
                is_needed = is_whole and not _is_default(part, key, child) if part.kind.is_static(key) else is_required
                child = self._with_values(child, join(path, key), is_needed)
            children.append(child)
        return part._replace(children=tuple(children))

    def _value(self, old: Any, path: str, is_required: bool) -> Any:
        if isinstance(old, enum.Enum):
            return self._member(old, path)
        if old is not None and not is_plain(as_python(old)):
            return old
        if (name := self._saved(path, self._plain)) is None:
            self._missing += [path] if is_required and old is not None else []
            return old
        self._used.add(name)
        new = self._plain[name]
        return old if isinstance(old, np.generic) and repr(old.item()) == repr(new) else new

    def _member(self, old: enum.Enum, path: str) -> enum.Enum:
        if (name := self._saved(path, self._contents.enums)) is None:
            return old
        self._used.add(name)
        if (saved := self._contents.enums[name]) == str(old.name):  # flags that are combined are no members
            return old
        if saved not in type(old).__members__:
            raise FileError("", f"{shown(path)} was saved as {saved}, which is no member of {type(old).__name__}")
        return type(old)[saved]

    def _leaf(self, role: Leaf, name: str | None, old: Array) -> Array:
        if name is None:
            return old
        if isinstance(old, Param) and name in self._params:
            return self._params[name]
        node = self._contents.tensors[name].as_array(old.device).astype(old.dtype).eval()._read()
        handle = old._like(node) if role is ARRAY else new_handle(role, node)  # a variable stays one
        return self._params.setdefault(name, handle) if isinstance(handle, Param) else handle
