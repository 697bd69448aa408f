"""Finds all that a function can read, by following its bytecode's paths through the objects that they lead to.

A path such as `config.rate` depends on that attribute alone. A value that is passed on *escapes*: any reachable code
may get it, so all its items count, and each attribute that any reachable code names.
"""

from __future__ import annotations

import array
import functools
import re
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from importlib.util import resolve_name
from typing import Any, NamedTuple
from weakref import ReferenceType

import numpy as np

from nuvec._frontend.arrays.array import Array, is_scipy_sparse
from nuvec._frontend.arrays.trainable import store_of
from nuvec._frontend.transforms.captures import objects, probes
from nuvec._frontend.transforms.captures.bytecode import GET, Step, Use, attributes_in, summary_of
from nuvec._frontend.transforms.captures.objects import Owner, owner_of_class, owner_of_module
from nuvec._frontend.transforms.captures.probes import Place, cell_places, fixed, global_place
from nuvec._frontend.trees.kinds import UNSET, ModuleBase, RecordKind, kind_of
from nuvec._frontend.trees.statics import BoundCallable, FixedCallable, Identity, is_immutable

View = Callable[[Any], Any]
Labelled = Iterable[tuple[str, Any]]

_MAX_ITEMS = 256  # plain data with more is compared in one piece
_MAX_DEPTH = 32  # of a place; a container that lies deeper goes by identity
_MAX_VISITS = 2  # so does one that is met more often, as in a cycle
_MAX_FOREIGN = 256  # objects of other libraries that are looked into

_WRITERS = frozenset(["add", "append", "appendleft", "clear", "discard", "extend", "insert"])
_REFLECTION = frozenset(["getattr", "hasattr", "vars", "dir", "attrgetter", "methodcaller", "__dict__"])
_WRAPPED = frozenset(["__wrapped__", "__func__", "fget", "func", "_rules"])  # where wrappers keep their functions
_MAKERS = frozenset(["__init__", "__new__", "__post_init__", "__attrs_post_init__"])
_NEVER_CALLED = frozenset(["__del__", "__repr__", "__init_subclass__", "__annotate__", "__annotate_func__"])
_RECORD_METHODS = frozenset(["__eq__", "__ne__", "__hash__", "__getstate__", "__setstate__", "__setattr__"])
_OWN = re.compile(r"__.*__|_+|_i*\d*|_[iod]h|In|Out")  # Python's globals, and a notebook's record of its cells
_BY_VALUE = (list, tuple, set, np.ndarray, types.MethodType)
_METHODS = (types.MethodType, types.BuiltinMethodType)
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial, FixedCallable, BoundCallable, ModuleBase)


class _Namespace(NamedTuple):
    """Of an object, class or module that has escaped. `unseen` has its attributes that do not count yet."""

    unseen: dict[str, Place]
    absent: Place | None  # the dict in which further attributes could appear
    is_users: bool  # so that `getattr` or `vars` may be meant for it
    inherited: Collection[str] = ()  # what a class could come to override


class Discovery:
    """`keyed` has the ids of the containers that are part of the call's key.

    The `callbacks` read Python state each time that they run, and not while they are traced, so they do not count.
    """

    def __init__(self, keyed: Collection[int] = (), callbacks: Sequence[Any] = ()) -> None:
        self.probes: dict[tuple[Place, Any], View] = {}  # what to compare, by place and kind of view
        self.arrays: dict[Place, None] = {}  # the places of nuvec's arrays, and of keyed containers
        self.generators: dict[int, tuple[str, Any]] = {}  # of NumPy and Python, with their labels
        self.mentions: set[str] = set()  # the globals and attributes that reachable code names
        self.may_grow = False  # running the function may make more reachable, as an import does
        self.may_log = False  # it may write something that it never reads, which therefore has no probe
        self.type_test = ""  # the function, if any, that may ask whether `type(x) is int`
        self._keyed, self._callbacks = keyed, set(map(id, callbacks))
        self._deferred = set(map(objects.code_of, callbacks))
        self._deferred_methods = {(id(f.__self__), f.__name__) for f in callbacks if isinstance(f, _METHODS)}
        self._attributes = set(_WRAPPED)
        self._pending: deque[Callable[[], None]] = deque()  # so that no walk is recursive
        self._done: set[Any] = set()
        self._guarded: dict[Place, Place | None] = {}
        self._visits: Counter[int] = Counter()
        self._namespaces: list[_Namespace] = []
        self._foreign = 0

    def run(self, values: Labelled, classes: Iterable[type] = (), keyed_arrays: Labelled = ()) -> Discovery:
        """The values escape, and so do instances of the classes."""
        for label, handle in keyed_arrays:
            self._open_array(fixed(handle, label))
        for label, value in values:
            self._escape(fixed(value, label))
        for cls in classes:
            self._open_class(cls)
        while self._pending or self._open_attributes():
            self._pending.popleft()()
        for namespace in self._namespaces:
            if (place := namespace.absent) is not None:
                names = self._attributes.union(namespace.inherited)
                self._probe(place, len if self._is_read_whole(namespace) else probes.Lacks(names, place.value()))
        return self

    def _is_first(self, *key: Any) -> bool:
        size = len(self._done)
        self._done.add(key)
        return len(self._done) > size

    def _probe(self, place: Place, view: View) -> None:
        self.probes[place, probes.Lacks if isinstance(view, probes.Lacks) else view] = view

    # Paths

    def _read_code(self, f: types.FunctionType, instance: Place | None = None) -> None:
        """`instance` is the first argument, if that is known."""
        if not self._is_first("code", f, instance) or f.__code__ in self._deferred:
            return
        function, variables = fixed(f, f.__qualname__), cell_places(f)
        variables.pop("__class__", None)  # only `super()` reads it
        self._probe(function.attribute("__code__"), Identity)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(f, name):
                self._escape(function.attribute(name))
        if instance is not None and f.__code__.co_argcount:
            variables[f.__code__.co_varnames[0]] = instance
        elif instance is not None:
            self._escape(instance)
        codes = [(f.__code__, variables)]
        for code, known in codes:
            summary = summary_of(code)
            named = {path.name for path in summary.paths if path.is_global}
            self._attributes |= summary.attributes
            self.may_log |= summary.rebinds
            self.mentions |= summary.attributes | named
            for is_global, name, steps, use in summary.paths:
                root = global_place(f, name) if is_global else known.get(name)
                self._attributes |= attributes_in(steps if root is None else self._follow(root, steps, use))
                self.mentions |= attributes_in(steps)
            if "type" in named and not named.isdisjoint(("int", "float")):
                self.type_test = f.__qualname__
            if not named.isdisjoint(("super", "locals", "eval", "exec")):
                for place in known.values():
                    self._escape(place)
            if not named.isdisjoint(("globals", "eval", "exec")):
                self.mentions.add("getattr")
                self._open_globals(f.__globals__, "globals()")
            for name, level in summary.imports:
                self._import(name, level, f.__globals__.get("__package__"))
            for inner in summary.nested:
                if inner not in self._deferred:
                    codes.append((inner, {name: known[name] for name in inner.co_freevars if name in known}))

    def _import(self, name: str, level: int, package: str | None) -> None:
        with suppress(ImportError):
            name = resolve_name("." * level + name, package)
            self.may_grow |= name not in sys.modules
            for known in filter(sys.modules.get, {name, name.partition(".")[0]}):
                self._escape(fixed(sys.modules[known], known))

    def _follow(self, place: Place, steps: Sequence[Step], use: Use) -> Sequence[Step]:
        """Gives the steps that could not be followed."""
        for number, step in enumerate(steps):
            if (holder := self._guard(place)) is None:
                return steps[number:]
            value = holder.value()
            if step is GET and objects.is_plain_mapping(value):
                continue
            if step.is_attribute and step.key in _WRITERS and type(value) in (list, set, dict, deque):
                self.may_log = True
                return ()
            if step.is_attribute and (id(value), step.key) in self._deferred_methods:
                return ()
            found = self._attribute(holder, value, step.key) if step.is_attribute else _item(holder, value, step.key)
            if found is None:
                self._escape(holder)
                return steps[number:]
            place = found
        if (holder := self._guard(place)) is not None:
            cls = type(holder.value())
            if use is Use.LENGTH and cls in (list, tuple, dict, set):
                self._probe(holder, len)
            elif use is Use.LENGTH and cls is np.ndarray:
                self._guard(holder.attribute("shape"))
            elif use is not Use.STORE or objects.has_own_setter(cls):
                self._escape(holder)
            else:
                self.may_log = True
        return ()

    def _guard(self, place: Place) -> Place | None:
        """Pins down what is there, but not its parts. Gives the place to go on from, or None if the key covers it.

        Containers go by their contents, so that an equal one costs no trace. Other objects go by identity.
        """
        if place in self._guarded:
            return self._guarded[place]
        value, onward = place.value(), None
        if isinstance(value, Array) or id(value) in self._keyed:
            self.arrays[place] = None
            self._open_array(place)
        elif place.parent is None:
            onward = place
        elif (type(value) not in _BY_VALUE and kind_of(type(value)) is None) or is_immutable(value):
            self._probe(place, probes.frozen)
            onward = fixed(value, place.label)
        elif place.depth < _MAX_DEPTH and self._visits[id(value)] < _MAX_VISITS:
            self._probe(place, type)
            onward = place
        else:
            self._probe(place, Identity)
            onward = fixed(value, place.label)
        if onward is not None:
            self._guarded[onward] = onward
        self._guarded[place] = onward
        return onward

    def _attribute(self, place: Place, value: Any, name: str) -> Place | None:
        """Where the attribute is found, or None if unknown code would have to run to find it."""
        cls = type(value)
        if isinstance(value, types.ModuleType):
            if owner_of_module(vars(value)) is not Owner.USER:
                with suppress(AttributeError, ImportError):
                    getattr(value, name)  # a lazy import
            return place.member(name) if name in vars(value) or "__getattr__" not in vars(value) else None
        if isinstance(value, type):
            member = objects.inherited(value, name)
            return None if member is UNSET or hasattr(type(member), "__get__") else self._class_member(value, name)
        if cls is np.ndarray and name in ("shape", "dtype", "ndim", "size"):
            return place.attribute(name)
        if isinstance(cls.__getattribute__, types.FunctionType):
            return None
        member, has_dict = objects.inherited(cls, name), isinstance(getattr(value, "__dict__", None), dict)
        if isinstance(member, types.MemberDescriptorType):
            return place.attribute(name)
        if has_dict and not hasattr(type(member), "__set__"):
            if name in vars(value):
                return place.member(name)
            self._guard(place.member(name))
        method = member.fget if type(member) is property else member
        if not objects.is_plain_function(method) and (member is UNSET or hasattr(type(member), "__get__")):
            return None
        self._probe(place, type)
        found = self._class_member(cls, name)
        if not objects.is_plain_function(method):
            return found
        self._guard(found)
        self._pending.append(functools.partial(self._read_code, method, place))
        return fixed(None, name)  # what it returns has escaped

    def _class_member(self, cls: type, name: str) -> Place:
        """For an attribute that the class has."""
        for base in cls.__mro__:
            if name in vars(base):
                break
            if owner_of_class(base) is Owner.USER:
                self._guard(_class_place(base, name))
        return _class_place(base, name)

    # Escapes

    def _escape(self, place: Place) -> None:
        if self._is_first("escape", place):
            self._pending.append(functools.partial(self._open, place))

    def _open(self, given: Place) -> None:
        if (place := self._guard(given)) is None or not self._is_first("open", place):
            return
        value = place.value()
        cls = type(value)
        if cls in probes.ATOMS or value is UNSET or isinstance(value, np.generic | np.dtype | np.ufunc):
            return
        if id(value) in self._callbacks:
            return
        self._visits[id(value)] += 1
        if isinstance(value, types.FunctionType):
            self._open_function(place, value)
        elif isinstance(value, types.ModuleType):
            self._open_globals(vars(value), place.label)
        elif isinstance(value, type):
            self._open_class(value, is_made=True)
        elif isinstance(value, (*_METHODS, BoundCallable)):
            self._open_method(place, value)
        elif cls is functools.partial:
            for name in ("func", "args", "keywords"):  # which cannot be assigned
                self._escape(fixed(getattr(value, name), f"{place.label}.{name}"))
        elif isinstance(value, np.ndarray):
            self._probe(place, probes.of_numpy(value))
        elif objects.is_generator(value):
            self.generators[id(value)] = place.label, value
        elif is_scipy_sparse(value):  # one format is a dict only in name
            self._open_object(place, value)
        else:
            self._open_items(place, value)
            if cls not in (list, tuple, dict, set, frozenset):
                self._open_object(place, value)

    def _open_array(self, place: Place) -> None:
        """`backward()` gives a parameter's `grad` a new handle."""
        if isinstance(value := place.value(), Array) and store_of(value) is not None:
            self._namespaces.append(_Namespace({"grad": place.attribute("grad")}, None, False))

    def _open_function(self, place: Place, f: types.FunctionType) -> None:
        if objects.is_users(f):
            self._read_code(f)
            self._namespaces.append(_Namespace({name: place.member(name) for name in vars(f)}, None, True))
        elif not objects.is_exported(f):
            self._open_held([getattr(f, "__wrapped__", None), *(cell.value() for cell in cell_places(f).values())])

    def _open_held(self, held: list[Any]) -> None:
        """What a transform or decorator holds is its own affair, but for the user's functions and objects."""
        for value in held:
            if type(value) in (list, tuple, dict) and self._is_first("held", Identity(value)):
                held += list(value.values() if isinstance(value, dict) else value)
            elif isinstance(value, _CALLABLES) or owner_of_class(type(value)) is Owner.USER:
                self._escape(fixed(value, type(value).__name__))

    def _open_method(self, place: Place, method: Any) -> None:
        if isinstance(method, types.BuiltinMethodType):
            self.may_log |= method.__name__ in _WRITERS and isinstance(method.__self__, list | set | dict | deque)
            if method.__name__ not in _WRITERS and not isinstance(method.__self__, types.ModuleType):
                self._escape(fixed(method.__self__, place.label))
            return
        function, instance = (
            fixed(getattr(method, name), label) if place.parent is None else place.attribute(name, label)
            for name, label in (("__func__", place.label), ("__self__", "self"))
        )
        if objects.is_plain_function(method.__func__):
            self._guard(function)
            self._read_code(method.__func__, instance)
        elif objects.is_generator(method.__self__):
            self.generators[id(method.__self__)] = place.label, method.__self__
        else:
            self._escape(function)
            self._escape(instance)

    def _open_globals(self, names: dict[str, Any], label: str) -> None:
        holder = fixed(names, label)
        if self._is_first("globals", holder):
            members = {name: holder.item(name, f"{label}.{name}") for name in list(names) if not _OWN.fullmatch(name)}
            self._namespaces.append(_Namespace(members, None, owner_of_module(names) is Owner.USER))

    def _open_items(self, place: Place, value: Any) -> None:
        if isinstance(value, tuple | frozenset) and (
            (place.parent is None and len(value) <= _MAX_ITEMS) or is_immutable(value)
        ):
            for index, item in enumerate(value):
                if type(item) not in probes.ATOMS:
                    self._escape(fixed(item, f"{place.label}[{index}]"))
        elif isinstance(value, bytearray | array.array) or (
            isinstance(value, dict | list | tuple | deque | set)
            and len(value) > _MAX_ITEMS
            and probes.is_plain_data(value)
        ):
            self._probe(place, probes.pickled)
        elif isinstance(value, set | frozenset):
            self._probe(place, frozenset)
            self._open_keys(place, value)
        elif (isinstance(value, dict) or objects.is_plain_mapping(value)) and value is not sys.modules:
            self._probe(place, tuple if value else len)
            self._open_keys(place, value)
            for key in list(value):
                self._escape(place.item(key))
        elif isinstance(value, list | tuple | deque):
            self._probe(place, len)
            for index in range(len(value)):
                self._escape(place.index(index))

    def _open_keys(self, place: Place, keys: Iterable[Any]) -> None:
        for key in list(keys):
            if type(key) not in probes.ATOMS:
                self._escape(fixed(key, f"a key of {place.label}"))

    def _open_object(self, place: Place, value: Any) -> None:
        cls = type(value)
        owners = {owner_of_class(base) for base in cls.__mro__}
        if isinstance(value, ContextVar | ReferenceType):
            self._escape(place.referent())
        elif isinstance(value, functools._lru_cache_wrapper):  # it gives the same mutable objects again
            self.may_grow = True
            for result in objects.cached_results(value):
                self._escape(fixed(result, f"a result of {place.label}"))
        if Owner.USER in owners:
            self._probe(place, type)
            self._open_class(cls)
        elif Owner.THIRD_PARTY in owners and hasattr(cls, "__array__"):
            self._probe(place, probes.pickled)
            return
        own = vars(value) if isinstance(getattr(value, "__dict__", None), dict) else None
        members = {name: place.attribute(name) for name in objects.slots(cls)}
        members |= {name: place.member(name) for name in list(own or ()) if isinstance(name, str)}
        if Owner.USER not in owners and (isinstance(value, FixedCallable) or "__wrapped__" in members):
            members, own = {name: members[name] for name in members if name in _WRAPPED}, None
        self._foreign += Owner.THIRD_PARTY in owners
        if (  # library code reads these in ways that cannot be seen
            isinstance(kind_of(cls), RecordKind)
            or isinstance(value, functools.partial)
            or {Owner.USER, Owner.NUVEC} <= owners
            or (Owner.THIRD_PARTY in owners and (self._foreign <= _MAX_FOREIGN or is_scipy_sparse(value)))
        ):
            for name in list(members):
                self._escape(members.pop(name))
        is_users = Owner.USER in owners or cls.__name__.endswith("Namespace")
        self._namespaces.append(_Namespace(members, None if own is None else place.namespace(), is_users))

    def _open_class(self, cls: type, *, is_made: bool = False) -> None:
        """The class of an instance that has escaped, or one that has itself and may make instances."""
        if owner_of_class(cls) is not Owner.USER or not self._is_first("class", cls, is_made):
            return
        skipped = _NEVER_CALLED | (set() if is_made else _MAKERS)
        if isinstance(kind_of(cls), RecordKind):
            skipped |= _RECORD_METHODS
        library = [base for base in cls.__mro__ if owner_of_class(base) is not Owner.USER]
        for base in cls.__mro__:
            if base in library:
                continue
            unseen = {}
            for name, member in vars(base).items():
                if name in skipped or isinstance(member, types.MemberDescriptorType):
                    continue
                # Python itself calls special methods, and a library those that its own class has.
                if callable(member) if objects.is_dunder(name) else any(name in vars(other) for other in library):
                    self._escape(_class_place(base, name))
                elif not objects.is_dunder(name):
                    unseen[name] = _class_place(base, name)
            if self._is_first("class attributes", base):
                inherited = [name for other in base.__mro__ for name, member in vars(other).items() if callable(member)]
                self._namespaces.append(_Namespace(unseen, fixed(base, base.__name__).namespace(), True, inherited))

    def _is_read_whole(self, namespace: _Namespace) -> bool:
        return namespace.is_users and not _REFLECTION.isdisjoint(self.mentions)

    def _open_attributes(self) -> bool:
        """Lets the attributes escape that reachable code names. Gives whether there is more to do."""
        for namespace in self._namespaces:
            unseen = namespace.unseen
            for name in [name for name in unseen if name in self._attributes or self._is_read_whole(namespace)]:
                self._escape(unseen.pop(name))
        return bool(self._pending)


def _item(place: Place, value: Any, key: Any) -> Place | None:
    is_keyed = objects.is_plain_mapping(value) and isinstance(key, str | int)
    if is_keyed and (key in value or not hasattr(value, "__missing__")):
        return place.item(key)
    return place.index(key) if type(value) in (list, tuple) and type(key) is int else None


def _class_place(cls: type, name: str) -> Place:
    return fixed(cls, cls.__name__).member(name)
