"""Runs the IR that is meant for NVVM on this CPU, which checks its meaning as the simulator checks the source's."""

import ctypes
import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from llvmlite import binding, ir

from nuvec._backends.cuda.lowering import emit_kernel
from nuvec._backends.cuda.simulator import Simulator
from nuvec._backends.cuda.stand_ins import Meeting

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fmod": "frem"}
_here = threading.local()


def _barrier():
    _here.barrier.meet(_here.thread)


def _shuffle(mask, mode, value, distance, clamp):
    return _here.warp.meet(_here.thread, value)[_here.thread ^ distance]


_INT = ctypes.c_int32
_CALLBACKS = {
    "read.ptx.sreg.tid.x": ctypes.CFUNCTYPE(_INT)(lambda: _here.thread),
    "read.ptx.sreg.ctaid.x": ctypes.CFUNCTYPE(_INT)(lambda: _here.block),
    "barrier0": ctypes.CFUNCTYPE(None)(_barrier),
    "shfl.sync.i32": ctypes.CFUNCTYPE(*[_INT] * 6)(_shuffle),
}


def _define(function):
    """Give a body to one of libdevice's or NVVM's functions."""
    builder, args, result = ir.IRBuilder(function.append_basic_block()), function.args, function.ftype.return_type
    if function.name.startswith("__nv_"):
        op = re.sub(r"^[fd](?=add|sub|mul|div|sqrt)|f?_rn$|f$", "", function.name.removeprefix("__nv_"))
        if op in _FLOAT_OPS:
            return builder.ret(getattr(builder, _FLOAT_OPS[op])(*args))
        return builder.ret(
            builder.call(function.module.declare_intrinsic(f"llvm.{op}", [result], function.ftype), args)
        )
    address = ctypes.cast(_CALLBACKS[function.name.removeprefix("llvm.nvvm.")], ctypes.c_void_p).value
    value = builder.call(builder.inttoptr(_I64(address), ir.FunctionType(_I32, function.ftype.args).as_pointer()), args)
    if isinstance(result, ir.VoidType):
        return builder.ret_void()
    return builder.ret(value if result == _I32 else builder.insert_value(result(None), value, 0))


class HostThreads(Simulator):
    """The simulator's memory, with other kernels."""

    def __init__(self):
        super().__init__()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        self._pool = ThreadPoolExecutor(256)

    def load(self, source):
        module = ir.Module()
        kernel = ir.Function(module, ir.FunctionType(ir.VoidType(), [_I64.as_pointer()]), "kernel")
        builder = ir.IRBuilder(kernel.append_basic_block())
        words = [builder.load(builder.gep(kernel.args[0], [_I64(n)])) for n in range(source.parameters)]
        emit_kernel(builder, source.text, words)
        builder.ret_void()
        for function in module.functions:
            if function is not kernel:
                _define(function)
        machine = binding.Target.from_default_triple().create_target_machine(opt=0, jit=True)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module).replace("llvm.nvvm.", "")), machine)
        engine.finalize_object()
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("kernel"))
        return function, "syncthreads" in source.text or "shuffle" in source.text, engine

    def launch(self, kernel, args, stream):
        (function, cooperates, _), blocks, threads = kernel
        words = (ctypes.c_int64 * len(args))(*args)

        def run(block, barrier, warps, thread):
            _here.block, _here.thread, _here.barrier, _here.warp = block, thread, barrier, warps[thread // 32]
            function(words)
            if cooperates:
                barrier.leave()
                _here.warp.leave()

        for block in reversed(range(blocks)):  # the simulator takes the other order
            warps = [Meeting(min(32, threads - first)) for first in range(0, threads, 32)]
            each = partial(run, block, Meeting(threads), warps)
            gc.disable()  # a finaliser in one of these threads would wait for the driver, which waits for them
            try:
                list((self._pool.map if cooperates else map)(each, reversed(range(threads))))
            finally:
                gc.enable()
