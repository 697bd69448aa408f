"""Turns generated modules into callable addresses. Code is unloaded once nothing refers to it."""

from __future__ import annotations

import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm

from nuvec._backends.cache import KERNEL_ENTRY, cached
from nuvec._backends.cpu.codegen import compile_object, toolchain
from nuvec._backends.cpu.ir import Module
from nuvec._backends.cpu.target import target
from nuvec._backends.disk_cache import cached_code
from nuvec._core.base.errors import OutOfMemoryError
from nuvec._core.base.forks import fork
from nuvec._core.base.interrupts import uninterrupted

_LLVM_BYTES = 32 << 20
_LIBRARIES_PER_ENGINE = 64


class Routine:
    """A kernel in memory. `owner` keeps its code loaded."""

    def __init__(self, address: int, owner: Any) -> None:
        self.address, self.owner = address, owner


class _Library:
    def __init__(self, addresses: dict[str, int]) -> None:
        self._addresses = addresses

    def __getitem__(self, name: str) -> int:
        return self._addresses[name]


# Dead code is unloaded by the next `link`. A destructor could be cut by Ctrl-C or a fork while it holds LLVM's lock.
_loaded: dict[weakref.ref[_Library], tuple[Any, Any]] = {}  # its code, and the engine that must outlive that
_dead: list[weakref.ref[_Library]] = []
_serial, _compiling = itertools.count(), threading.RLock()


def routine(generate: Callable[..., Module], *spec: Hashable, name: str = "kernel") -> Routine:
    """The kernel that `generate(*spec)` describes, from memory, from disk or newly compiled."""

    def load() -> Routine:
        module = generate(*spec)
        library = link(module, [name], {symbol: callee.address for symbol, callee in module.callees.items()})
        return Routine(library[name], (library, module.callees))

    return cached((generate, spec), load, KERNEL_ENTRY)


def link(module: Module, exports: Sequence[str], imports: Mapping[str, int]) -> Any:
    """Load a module. The result maps exported names to addresses."""
    return uninterrupted(_link, str(module), module.is_scalar, exports, imports)


def _link(source: str, is_scalar: bool, exports: Sequence[str], imports: Mapping[str, int]) -> _Library:
    with fork.lock, _compiling:
        while _dead:
            tracker, engine = _loaded.pop(_dead.pop())
            tracker.close()
        try:
            mmap.mmap(-1, _LLVM_BYTES).close()  # LLVM ends the process if it is refused memory
        except OSError:
            raise OutOfMemoryError("compile", "too little memory is left to compile a kernel; free some") from None
        code = cached_code([source, str(is_scalar), *toolchain()], lambda: compile_object(source, is_scalar))
        builder = llvm.JITLibraryBuilder().add_object_img(code)
        builder.add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        number = next(_serial)
        engine = _engine(number // _LIBRARIES_PER_ENGINE)
        tracker = builder.link(engine, f"nuvec{number}")
        library = _Library({name: tracker[name] for name in exports})
        _loaded[weakref.ref(library, _dead.append)] = tracker, engine
        return library


@lru_cache(1)
def _engine(generation: int) -> Any:
    """An engine keeps 9 KiB of each library that it ever held, so it is replaced, and goes with its last library."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # ARM code reaches data within 4 GiB, and only JITLink keeps the two together. Windows does not have it.
    return llvm.create_lljit_compiler(use_jit_link=target().is_arm and os.name != "nt")
