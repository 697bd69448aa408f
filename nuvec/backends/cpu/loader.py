"""Turns generated modules into callable addresses. Code is unloaded once nothing refers to it."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from nuvec.backends.cpu.codegen import compile_object, toolchain
from nuvec.backends.cpu.ir import Module
from nuvec.backends.disk_cache import cached_code
from nuvec.base.lru import LruCache


class Routine:
    """A kernel in memory. `owner` keeps its code loaded."""

    def __init__(self, address: int, owner: Any) -> None:
        self.address, self.owner = address, owner


_routines: LruCache[Routine] = LruCache(2048)
_serial = itertools.count()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a compile
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def routine(generate: Callable[..., Module], *spec: Hashable) -> Routine:
    """The kernel that `generate(*spec)` describes, from memory, from disk or newly compiled."""
    found = _routines.get((generate, spec))
    if found is None:
        library = link(generate(*spec), ["kernel"], {})
        found = _routines.put((generate, spec), Routine(library["kernel"], library))
    return found


def link(module: Module, exports: Sequence[str], imports: Mapping[str, int]) -> Any:
    """Load a module. The result maps exported names to addresses."""
    source = str(module)
    with _lock:
        code = cached_code([source, *toolchain()], lambda: compile_object(source))
        builder = llvm.JITLibraryBuilder().add_object_img(code)
        builder.add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        return builder.link(_engine(), f"nuvec{next(_serial)}")


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()
