"""The kinds of container. Each comes apart into keys and values, and can be built or refilled from them."""

from __future__ import annotations

import dataclasses
import enum
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from types import MemberDescriptorType
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import attrs

from nuvec._core.base.checks import require_callable
from nuvec._core.base.errors import TreeError

Keys: TypeAlias = Sequence[Hashable]
SKIP, MODE = "nuvec.skip", "nuvec.mode"  # keys of a field's metadata


class ModuleBase:
    """Marks the trees in which only `Param`s are trained, and which stay one object when they appear twice."""


class Untrained:
    """Marks a tree that is not trained with whatever holds it, so that its holder's mode and `unfreeze` pass it by."""


class Batch(dict[Any, Any]):
    """Stands for another library's mapping of arrays. As in Hugging Face's, its entries are attributes too."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the batch has no entry {name!r}")
        return self[name]


class _Marker(enum.Enum):
    UNSET = "<unset>"  # a field that was never assigned
    EXTRA = "<static>"  # the key of a container's own static data

    def __repr__(self) -> str:
        return self.value


UNSET, EXTRA = _Marker.UNSET, _Marker.EXTRA


class Kind:
    """How a container is split and built. This base class serves tuples and named tuples."""

    is_mutable = False
    modes: frozenset[str] = frozenset()

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __repr__(self) -> str:
        return self.cls.__name__

    def is_static(self, key: Hashable) -> bool:
        return key is EXTRA

    def split(self, container: Any) -> tuple[Keys, Sequence[Any]]:
        return getattr(self.cls, "_fields", None) or range(len(container)), container

    def build(self, keys: Keys, values: Sequence[Any]) -> Any:
        return tuple.__new__(self.cls, values)

    def refill(self, container: Any, keys: Keys, values: Sequence[Any]) -> None:
        raise NotImplementedError


class ListKind(Kind):
    is_mutable = True

    def build(self, keys: Keys, values: Sequence[Any]) -> Any:
        return list(values)

    def refill(self, container: Any, keys: Keys, values: Sequence[Any]) -> None:
        container[:] = values


class DictKind(Kind):
    is_mutable = True

    def split(self, container: Any) -> tuple[Keys, Sequence[Any]]:
        if self.cls is defaultdict:
            return (*container, EXTRA), (*container.values(), container.default_factory)
        return tuple(container), tuple(container.values())

    def build(self, keys: Keys, values: Sequence[Any]) -> Any:
        container = self.cls()
        self.refill(container, keys, values)
        return container

    def refill(self, container: Any, keys: Keys, values: Sequence[Any]) -> None:
        container.clear()
        container.update(zip(keys, values, strict=True))
        if self.cls is defaultdict:
            container.default_factory = container.pop(EXTRA)


class RecordKind(Kind):
    """An attrs class, dataclass or module. Attributes outside its fields are static."""

    is_mutable = True

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        fields: Sequence[Any] = ()
        if dataclasses.is_dataclass(cls) or attrs.has(cls):
            fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else attrs.fields(cls)
        self.fields = tuple(field.name for field in fields)
        self.modes = frozenset(field.name for field in fields if field.metadata.get(MODE))
        self._dynamic = {field.name for field in fields if not field.metadata.get(SKIP)} - self.modes

    def is_static(self, key: Hashable) -> bool:
        return key not in self._dynamic

    def split(self, container: Any) -> tuple[Keys, Sequence[Any]]:
        keys = self.fields
        if own := getattr(container, "__dict__", None):
            keys += tuple(name for name in own if name not in keys)
        return keys, [getattr(container, name, UNSET) for name in keys]

    def build(self, keys: Keys, values: Sequence[Any]) -> Any:
        container: Any = object.__new__(self.cls)
        for key, value in zip(keys, values, strict=True):
            if value is not UNSET:
                object.__setattr__(container, key, value)  # type: ignore[arg-type]
        return container

    def refill(self, container: Any, keys: Keys, values: Sequence[Any]) -> None:
        wanted: dict[Any, Any] = dict.fromkeys(self.split(container)[0], UNSET) | dict(zip(keys, values, strict=True))
        for key, value in wanted.items():
            if value is not UNSET:
                object.__setattr__(container, key, value)
            elif hasattr(container, key):
                object.__delattr__(container, key)


class RegisteredKind(Kind):
    is_mutable = True

    def __init__(self, cls: type, flatten: Callable[[Any], Any], unflatten: Callable[[Any, Any], Any]) -> None:
        super().__init__(cls)
        self._flatten, self._unflatten = flatten, unflatten

    def split(self, container: Any) -> tuple[Keys, Sequence[Any]]:
        children, static = self._flatten(container)
        values = list(children)
        return (*range(len(values)), EXTRA), [*values, static]

    def build(self, keys: Keys, values: Sequence[Any]) -> Any:
        return self._unflatten(values[-1], list(values[:-1]))

    def refill(self, container: Any, keys: Keys, values: Sequence[Any]) -> None:
        source = self.build(keys, values)
        members = (item for cls in self.cls.__mro__ for item in vars(cls).items())
        slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
        for name in (*getattr(source, "__dict__", ()), *(name for name in slots if hasattr(source, name))):
            object.__setattr__(container, name, getattr(source, name))


_registered: dict[type, Kind] = {tuple: Kind(tuple), list: ListKind(list)}
_registered |= {cls: DictKind(cls) for cls in (dict, OrderedDict, defaultdict, Batch)}
# Kinds compare by identity, so a class keeps one while any structure uses it. Weak values let classes be freed.
_in_use: WeakValueDictionary[type, Kind] = WeakValueDictionary()
_recent: dict[type, Kind | None] = {}
_MAX_RECENT = 1024


def kind_of(cls: type) -> Kind | None:
    """None for a class whose instances are no containers."""
    try:
        return _recent[cls]
    except KeyError:
        tree_kind = _registered.get(cls) or _in_use.get(cls)
    if tree_kind is None and (attrs.has(cls) or dataclasses.is_dataclass(cls) or issubclass(cls, ModuleBase)):
        tree_kind = RecordKind(cls)
    elif tree_kind is None and issubclass(cls, tuple) and hasattr(cls, "_fields"):
        tree_kind = Kind(cls)
    if len(_recent) >= _MAX_RECENT:
        _recent.clear()
    if (tree_kind := _recent.setdefault(cls, tree_kind)) is not None:
        _in_use[cls] = tree_kind
    return tree_kind


def register(cls: type, flatten: Callable[[Any], Any], unflatten: Callable[[Any, Any], Any]) -> None:
    """Make a class a tree: `flatten(obj)` gives `(children, static)` and `unflatten(static, children)` undoes it.

    >>> class Box:
    ...     def __init__(self, item):
    ...         self.item = item
    >>> nv.tree.register(Box, lambda box: ([box.item], None), lambda _, items: Box(*items))
    >>> nv.tree.map(nv.negative, Box(nv.ones(1))).item
    array([-1.], dtype=float32)
    """
    if not isinstance(cls, type) or cls in (tuple, list, dict):
        raise TreeError("tree.register", f"needs a class of your own, not {cls!r}")
    require_callable(flatten, "tree.register", what="flatten")
    require_callable(unflatten, "tree.register", what="unflatten")
    _registered[cls] = _recent[cls] = RegisteredKind(cls, flatten, unflatten)
