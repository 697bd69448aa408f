"""Loads the native driver and binds tables to it as built-in functions, which cost far less to call than ctypes."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeAlias

from nuvec._backends.cpu.loader import link
from nuvec._backends.cpu.runtime import native_direct, native_driver
from nuvec._core.base.cpython import array_constructor, keep_forever, python_address, python_api
from nuvec._core.base.dtypes import NumpyArray

Native: TypeAlias = Callable[..., tuple[NumpyArray, ...]]

_METH_FASTCALL, _METH_KEYWORDS = 0x80, 0x02


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


_new_builtin = python_api("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


def _python_symbols(names: Iterable[str]) -> dict[str, int]:
    return {name: python_address(name) for name in names}


def _yield_address() -> int:
    """The system's function that offers this thread's core to others."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def driver() -> Any:
    imports = _python_symbols(native_driver.PYTHON_SYMBOLS) | {"PyArray_NewFromDescr": array_constructor()}
    exports = ["entry", "standalone", "ask_host", "worker", "kernel"]
    library = link(native_driver.driver_module(), exports, imports | {"yield": _yield_address()})
    keep_forever(library)  # workers run this code until the process ends
    return library


@cache
def _direct() -> Any:
    imports = _python_symbols(native_direct.PYTHON_SYMBOLS) | {"entry": driver()["entry"]}
    library = link(native_direct.direct_module(), ["to_nodes", "to_handles"], imports)
    keep_forever(library)
    return library


@cache
def _definition(code: int, flags: int) -> int:
    definition = _MethodDef(b"compiled", code, flags, None)
    keep_forever(definition)
    return ctypes.addressof(definition)


def bind_table(table: NumpyArray, host: Callable[[int], None], replanned: Native | None) -> Native:
    """A built-in function that runs `table`. It takes dense, aligned arrays and checks nothing."""
    bound = table, host, [None] * (2 * int(table[native_driver.NEW_ARRAYS])), replanned
    return _new_builtin(_definition(driver()["entry"], _METH_FASTCALL), bound, None)  # type: ignore[no-any-return]


def bind_direct(name: str, description: NumpyArray, *referenced: Any) -> Callable[..., Any]:
    """A built-in function of `native_direct`. It keeps alive the objects that the description points to."""
    definition = _definition(_direct()[name], _METH_FASTCALL | (_METH_KEYWORDS if name == "to_handles" else 0))
    return _new_builtin(definition, (description, *referenced), None)  # type: ignore[no-any-return]
