"""All that nuvec assumes about the interpreter: reference counts, object layouts and the C API.

It serves 64-bit CPython 3.11 to 3.15 with the GIL, and NumPy 2. There an object's `id` is its address, and a count of
one proves that nothing else can see the object. On any other, importing nuvec fails.
"""

from __future__ import annotations

import ctypes
import gc
import opcode
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import numpy as np

_NEWEST_PYTHON = (3, 15)

# Bytes from the start of any object, of an ndarray, and of a dtype.
REFERENCE_COUNT, CLASS = 0, 8
ARRAY_DATA, ARRAY_RANK, ARRAY_EXTENTS, ARRAY_STRIDES, ARRAY_DTYPE = 16, 24, 32, 40, 56
DTYPE_ITEMSIZE = 40
_NEW_FROM_DESCR = 94  # its place in NumPy's C API table


def _unserved() -> str | None:
    if sys.implementation.name != "cpython":
        return sys.implementation.name
    if sys.maxsize < 1 << 32:
        return "32-bit Python"
    if object.__basicsize__ != ARRAY_DATA:  # these builds have more fields in each object's header
        return "free-threaded Python" if "free-threading" in sys.version else "a build that traces references"
    if sys.version_info[:2] > _NEWEST_PYTHON:
        return "Python {}.{}".format(*sys.version_info)
    return None if np.__version__.startswith("2.") else f"NumPy {np.__version__}"


if _found := _unserved():
    raise ImportError(
        f"nuvec cannot run on {_found}, since its native code reads reference counts and the layouts of objects; "
        "use 64-bit CPython 3.11 to {}.{} with the GIL, and NumPy 2".format(*_NEWEST_PYTHON)
    )

_COUNTERS_OWN = 1  # the reference that is `getrefcount`'s argument


# These take the holder, not the object: whether a parameter adds to the count differs between versions of Python.
def item_references(items: Sequence[Any], index: int) -> int:
    """How many references there are to `items[index]`, that of `items` among them."""
    return sys.getrefcount(items[index]) - _COUNTERS_OWN


def attribute_references(holder: Any, name: str) -> int:
    """How many references there are to an attribute's value, that of `holder` among them."""
    return sys.getrefcount(getattr(holder, name)) - _COUNTERS_OWN


_LOAD_METHOD = opcode.opmap["LOAD_METHOD" if sys.version_info < (3, 12) else "LOAD_ATTR"]
_METHOD_FLAG = int(sys.version_info >= (3, 12))  # the low bit of LOAD_ATTR's argument


def is_looking_up_method(frame: FrameType | None, name: str) -> bool:
    """Whether the frame is at the `x.name` of a call `x.name(...)`. It may miss one, so only messages rely on it."""
    if frame is None or (code := frame.f_code.co_code)[at := frame.f_lasti] != _LOAD_METHOD:
        return False
    argument = code[at + 1] | (code[at - 1] << 8 if code[at - 2] == opcode.EXTENDED_ARG else 0)
    return argument & _METHOD_FLAG == _METHOD_FLAG and frame.f_code.co_names[argument >> _METHOD_FLAG] == name


@cache
def slot_offset(cls: type, name: str) -> int:
    """Where an instance keeps a slot, found by looking for a marker."""
    instance: Any = object.__new__(cls)
    marker = object()
    setattr(instance, name, marker)
    words = (ctypes.c_void_p * (cls.__basicsize__ // 8)).from_address(id(instance))
    return 8 * list(words).index(id(marker))


def python_api(name: str, result: Any, *params: Any) -> Callable[..., Any]:
    """A function of Python's C API, with a signature of its own so that `ctypes.pythonapi` stays as it is."""
    return ctypes.PYFUNCTYPE(result, *params)((name, ctypes.pythonapi))


def python_address(name: str) -> int:
    """That of a function of Python's C API, for native code to call."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


keep_forever = python_api("Py_IncRef", None, ctypes.py_object)
capsule_name = python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
capsule_pointer = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


def array_constructor() -> int:
    """The address of `PyArray_NewFromDescr`."""
    table = capsule_pointer(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    return ctypes.c_size_t.from_address(table + 8 * _NEW_FROM_DESCR).value


_YOUNG_OBJECTS = 1_000_003


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """For work that makes many objects and little garbage. Searching them for cycles can double its time.

    The collector still runs, since the work may be a user's. Blocks may nest, and overlap in threads.
    """
    usual = gc.get_threshold()[0]
    is_outermost = 0 < usual < _YOUNG_OBJECTS
    try:
        if is_outermost:
            gc.set_threshold(_YOUNG_OBJECTS)
        yield
    finally:
        if is_outermost and gc.get_threshold()[0] == _YOUNG_OBJECTS:
            gc.set_threshold(usual)
