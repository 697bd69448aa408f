"""Turns a kernel's vector IR into object code, inside its `@njit` shell."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from nuvec._backends.cpu.target import target
from nuvec._backends.disk_cache import cached_code, package_version
from nuvec._core.base.cpython import seldom_collecting


@cache
def toolchain() -> tuple[str, ...]:
    """All that object code depends on, besides its source."""
    pipeline = (Path(__file__).with_name(name).read_text() for name in ("njit.py", "codegen.py"))
    return (*target(), package_version("numba"), package_version("llvmlite"), *pipeline)


@cache
def _shell() -> bytes:
    """It is the same around every body, and kept on disk, since importing Numba takes as long as ten kernels."""
    return cached_code(["shell", *toolchain()], _compile_shell)


@seldom_collecting()
def _compile_shell() -> bytes:
    from nuvec._backends.cpu.njit import shell_ir

    source, name = shell_ir()
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        for symbol in (*module.functions, *module.global_variables):
            if not symbol.is_declaration and symbol.name not in (name, "body"):
                symbol.linkage = "internal"  # so that Numba's wrappers for Python and C are dropped as dead code
        module.get_function(name).name = "kernel"
        _optimise(module)
        return bytes(module.as_bitcode())


@cache
def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(target().triple).create_target_machine(
        cpu=target().cpu, features=target().features, opt=2, codemodel="jitdefault", jit=True
    )


def compile_object(source: str, is_scalar: bool = False) -> bytes:
    """Object code that exports `kernel`, in Numba's calling convention, and the module's own functions."""
    # A context of its own, since the global one keeps every constant and type that it has seen.
    with llvm.create_context() as context, llvm.parse_bitcode(_shell(), context) as module:
        with llvm.parse_assembly(source, context) as body:
            body.data_layout = module.data_layout
            module.link_in(body)
        module.get_function("body").linkage = "internal"
        module.verify()
        _optimise(module, is_scalar)
        return bytes(_machine().emit_object(module))


def _optimise(module: Any, is_scalar: bool = False) -> None:
    # Our own loops are already vectorised and unrolled as they should be.
    options = llvm.create_pipeline_tuning_options(speed_level=3 if is_scalar else 1)
    options.loop_unrolling = options.loop_vectorization = is_scalar
    options.slp_vectorization = False
    builder = llvm.create_pass_builder(_machine(), options)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    llvm.newpassmanagers.NewPassManager._dispose(passes)  # its own `close` frees nothing, which leaks 55 KiB
    passes.detach()
