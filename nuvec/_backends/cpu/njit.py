"""The `@njit` function that every kernel is. `codegen` links each kernel's vector IR into it, as `body`."""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic


def shell_ir() -> tuple[str, str]:
    """Numba's LLVM IR for a function that calls `body`, and that function's name."""
    names = []

    def call_body(context: Any, builder: Any, signature: Any, values: Any) -> None:
        names.append(builder.function.name)
        body = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [value.type for value in values]), "body")
        body.linkage = "weak"  # so the optimiser keeps the call, and the real body can replace this empty one
        ir.IRBuilder(body.append_basic_block()).ret_void()
        builder.call(body, values)

    @intrinsic  # type: ignore[untyped-decorator]
    def body(typing_context: Any, args: Any, frame: Any, begin: Any, end: Any, scratch: Any) -> Any:
        return numba.void(args, frame, begin, end, scratch), call_body

    def kernel(args: int, frame: int, begin: int, end: int, scratch: int) -> None:
        body(args, frame, begin, end, scratch)

    signature = (numba.int64,) * 5
    was_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False  # a body cannot run as Python
    try:
        return numba.njit(signature, debug=False)(kernel).inspect_llvm(signature), names[0]
    finally:
        numba.config.DISABLE_JIT = was_disabled
