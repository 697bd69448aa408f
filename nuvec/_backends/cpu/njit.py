"""The `@njit` function around each kernel's vector IR.

Numba's usual contexts load every NumPy and container implementation, which takes longer than compiling a whole
training step, and its engine never frees code. So the pipeline here has bare contexts and stops at IR.
This is private API, as is some in `user_kernels` and `user_signatures`; hence the narrow range of Numba versions.
"""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir
from numba.core import codegen, compiler, cpu, typed_passes, types, typing, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.extending import lower_builtin, type_callable

_SIGNATURE = (types.int64,) * 5
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    typed_passes.NopythonTypeInference,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


def vector_body(args: int, frame: int, begin: int, end: int, scratch: int) -> None:
    """Stands for the function `body` of the module being compiled."""


def kernel(args: int, frame: int, begin: int, end: int, scratch: int) -> None:
    vector_body(args, frame, begin, end, scratch)


def _lower_body(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    body = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [value.type for value in values]), "body")
    builder.call(body, values)
    return context.get_dummy_value()


type_callable(vector_body)(lambda context: lambda args, frame, begin, end, scratch: types.none)
lower_builtin(vector_body, *_SIGNATURE)(_lower_body)


class _BareTyping(typing.Context):  # type: ignore[misc]
    def load_additional_registries(self) -> None:
        pass


class _BareTarget(cpu.CPUContext):  # type: ignore[misc]
    def load_additional_registries(self) -> None:
        pass

    def post_lowering(self, module: Any, library: Any) -> None:
        """Kernels allocate nothing, so Numba's runtime is not linked."""


class _UnfinishedLibrary(codegen.AOTCodeLibrary):  # type: ignore[misc]
    """Holds the shell's IR as it is, since it is optimised together with each body."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def __init__(self, _typing: Any, _target: Any, _library: Any, args: Any, result: Any, flags: Any, names: Any):
        flags.no_compile = True
        super().__init__(_TYPING, _TARGET, _UnfinishedLibrary(_TARGET.codegen(), "nuvec"), args, result, flags, names)

    def define_pipelines(self) -> list[Any]:
        manager = PassManager("nuvec")
        for compiler_pass in _PASSES:
            manager.add_pass(compiler_pass)
        manager.finalize()
        return [manager]


_TYPING = _BareTyping()
_TARGET = _BareTarget(_TYPING, "cpu")
_KERNEL = numba.njit(pipeline_class=_Pipeline, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)(kernel)


def shell_bitcode() -> bytes:
    """A module that defines `kernel`, which calls `body`."""
    with global_compiler_lock:
        result = _KERNEL._compiler.compile(_SIGNATURE, None)
    module = result.library._final_module
    module.get_function(result.fndesc.llvm_func_name).name = "kernel"
    return bytes(module.as_bitcode())
