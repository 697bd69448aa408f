"""Runs the IR that is meant for NVVM on this CPU, for the simulator.

The kernel is the GPU's own, with bodies for libdevice's and NVVM's functions. Each access is checked for what a GPU
would not notice, or would answer with a dead context: a place out of bounds or out of alignment.
"""

from __future__ import annotations

import ctypes
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir

from nuvec._backends.cuda.kernels.builder import WARP, Source
from nuvec._backends.cuda.printer import print_kernel
from nuvec._core.base.errors import DeviceError
from nuvec._core.base.forks import fork
from nuvec._core.base.interrupts import uninterrupted

GARBAGE = 0xCD  # fills memory that nothing has written
_PATIENCE_SECONDS = 60
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fmod": "frem"}
_sink = (ctypes.c_int64 * 64)()  # where a refused access goes
_here = threading.local()  # the launch's `faults` and `bounds`; and the GPU thread's `number`, `block` and `warp`


class _Barrier:
    """Threads swap values as they meet. As on a GPU, they do not wait for those that have ended."""

    def __init__(self, threads: int) -> None:
        self._expected, self._changed, self._offers = threads, threading.Condition(), dict[int, int]()

    def meet(self, value: int = 0, partner: int = 0) -> int:
        """The value of the thread whose number differs in the bits of `partner`."""
        with self._changed:
            offers = self._offers
            offers[_here.number] = value
            self.leave(0)
            has_met = self._changed.wait_for(lambda: self._offers is not offers, _PATIENCE_SECONDS)
        if not has_met or _here.number ^ partner not in offers:
            _here.faults.append("some threads never reached a barrier or shuffle")
        return offers.get(_here.number ^ partner, 0)

    def leave(self, threads: int = 1) -> None:
        with self._changed:
            self._expected -= threads
            if len(self._offers) == self._expected:
                self._offers = {}
                self._changed.notify_all()


def _refuse(start: int, stop: int, place: int) -> int:
    _here.faults.append(f"an access at byte {place - start} of {stop - start} is out of bounds or out of alignment")
    return ctypes.addressof(_sink) + 16 & -16


_INT, _WORD = ctypes.c_int32, ctypes.c_int64
_CALLBACKS = {
    "barrier0": ctypes.CFUNCTYPE(_INT)(lambda: _here.block.meet()),
    "shfl.sync.i32": ctypes.CFUNCTYPE(*[_INT] * 6)(lambda mask, mode, value, xor, clamp: _here.warp.meet(value, xor)),
    "start": ctypes.CFUNCTYPE(_WORD, _WORD)(lambda address: _here.bounds(address).start),
    "stop": ctypes.CFUNCTYPE(_WORD, _WORD)(lambda address: _here.bounds(address).stop),
    "refuse": ctypes.CFUNCTYPE(*[_WORD] * 4)(_refuse),
}


def _call_back(builder: Any, name: str, result: Any, args: Sequence[Any]) -> Any:
    address, signature = ctypes.cast(_CALLBACKS[name], ctypes.c_void_p).value, [arg.type for arg in args]
    function = ir.IRBuilder.inttoptr(builder, _I64(address), ir.FunctionType(result, signature).as_pointer())
    return builder.call(function, args)


def _define(function: Any) -> None:
    """Give a body to `checked`, or to one of libdevice's or NVVM's functions."""
    builder, args, result = ir.IRBuilder(function.append_basic_block()), function.args, function.ftype.return_type
    if function.name == "checked":
        start, stop, place, nbytes, alignment = args
        is_before = builder.icmp_signed("<", place, start)
        is_beyond = builder.icmp_signed(">", builder.add(place, nbytes), stop)
        is_misaligned = builder.icmp_signed("!=", builder.urem(place, alignment), _I64(0))
        with builder.if_then(builder.or_(builder.or_(is_before, is_beyond), is_misaligned)):
            builder.ret(_call_back(builder, "refuse", _I64, args[:3]))
        builder.ret(place)
    elif function.name.startswith("llvm.nvvm."):
        value = _call_back(builder, function.name.removeprefix("llvm.nvvm."), _I32, args)
        builder.ret(builder.insert_value(result(None), value, 0)) if args else builder.ret_void()
    elif (op := re.sub(r"^__nv_([fd](?=add|sub|mul|div|sqrt))?|f?_rn$|f$", "", function.name)) in _FLOAT_OPS:
        builder.ret(getattr(builder, _FLOAT_OPS[op])(*args))
    else:
        builder.ret(builder.call(function.module.declare_intrinsic(f"llvm.{op}", [result], function.ftype), args))


def _size(llvm_type: Any) -> int:
    if isinstance(llvm_type, ir.ArrayType | ir.VectorType):
        return int(llvm_type.count) * _size(llvm_type.element)
    return {"float": 4, "double": 8}.get(str(llvm_type)) or int(llvm_type.width) // 8


class _CheckingBuilder(ir.IRBuilder):  # type: ignore[misc]
    """An access must stay in the allocation, or the shared or local array, that its pointer came from."""

    def inttoptr(self, address: Any, pointer_type: Any) -> Any:
        pointer = super().inttoptr(address, pointer_type)
        pointer.bounds = [_call_back(self, end, _I64, [address]) for end in ("start", "stop")]
        return pointer

    def load(self, ptr: Any, align: int | None = None) -> Any:
        return super().load(self._checked(ptr, align), align=align)

    def store(self, value: Any, ptr: Any, align: int | None = None) -> Any:
        return super().store(value, self._checked(ptr, align), align)

    def _checked(self, place: Any, alignment: int | None) -> Any:
        if isinstance(place, ir.AllocaInstr):  # a variable
            return place
        origin, nbytes = place, _size(place.type.pointee)
        while getattr(origin, "opname", None) in ("getelementptr", "bitcast"):
            origin = origin.operands[0]
        if not (bounds := getattr(origin, "bounds", None)):
            bounds = [start := self.ptrtoint(origin, _I64), self.add(start, _I64(_size(origin.type.pointee)))]
        args = [*bounds, self.ptrtoint(place, _I64), _I64(nbytes), _I64(alignment or nbytes)]
        return super().inttoptr(self.call(self.module.globals["checked"], args), place.type)


class EmulatedKernel:
    """`bounds` gives the addresses of the allocation that holds an address."""

    def __init__(self, source: Source, bounds: Callable[[int], range]) -> None:
        self._name, self._bounds = source.name, bounds
        self._cooperates = any(part.cooperates for part in source.parts)
        module = ir.Module()
        kernel = ir.Function(module, ir.FunctionType(ir.VoidType(), [_I32, _I32, _I64.as_pointer()]), "kernel")
        ir.Function(module, ir.FunctionType(_I64, [_I64] * 5), "checked")
        builder, (thread, block, words) = ir.IRBuilder(kernel.append_basic_block()), kernel.args
        args = [builder.load(builder.gep(words, [_I64(n)])) for n in range(source.parameters)]
        print_kernel(builder := _CheckingBuilder(builder.block), source, args, thread, block)
        builder.ret_void()
        for function in module.functions[1:]:
            _define(function)
        if shared := module.globals.get("block_memory"):
            shared.linkage = ""
        with fork.lock:
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            machine = binding.Target.from_default_triple().create_target_machine(opt=0, jit=True)
            parsed = binding.parse_assembly(str(module).replace("llvm.nvvm.", ""))
            self._engine = engine = binding.create_mcjit_compiler(parsed, machine)
            engine.finalize_object()
            self._function = ctypes.CFUNCTYPE(None, _INT, _INT, ctypes.c_void_p)(engine.get_function_address("kernel"))
            self._shared = shared and engine.get_global_value_address(shared.name)
        self._shared_bytes = _size(shared.value_type) if shared else 0

    def launch(self, blocks: Sequence[int], threads: Sequence[int], args: Sequence[int]) -> None:
        """Blocks run one after another. As on a GPU, Ctrl-C cannot stop them."""
        faults: list[str] = []
        for block in blocks:
            uninterrupted(self._run_block, block, threads, (_WORD * len(args))(*args), faults)
            if faults:
                raise DeviceError("eval", f"in {self._name}, {faults[0]}; please report this fault in nuvec")

    def _run_block(self, block: int, threads: Sequence[int], words: Any, faults: list[str]) -> None:
        """Only threads that wait for each other get Python threads. They start in the order given."""
        barrier = _Barrier(len(threads))
        warps = [_Barrier(min(WARP, len(threads) - first)) for first in range(0, len(threads), WARP)]

        def run(number: int) -> None:
            _here.faults, _here.bounds = faults, self._bounds
            _here.number, _here.block, _here.warp = number, barrier, warps[number // WARP]
            self._function(number, block, words)
            barrier.leave()
            _here.warp.leave()

        ctypes.memset(self._shared, GARBAGE, self._shared_bytes)
        team = [threading.Thread(target=run, args=[number]) for number in threads if self._cooperates]
        for number in () if team else threads:
            run(number)
        for member in team:
            member.start()
        for member in team:
            member.join()
