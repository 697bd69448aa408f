"""Prints scalar code as LLVM IR, on single elements or on whole vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nuvec._backends.cpu.ir import Function, Module, Value
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime.frame import KernelBuilder
from nuvec._backends.cpu.target import target
from nuvec._backends.llvm_ops import BINARY, COMPARISONS, cast_op, opcode
from nuvec._core.base.dtypes import DType, bool_, float32, float64, from_bits, int32, int64, to_bits
from nuvec._core.scalar.code import Builtin, Instr, Scalar, function_of, interpret, written_out

_INTRINSICS = {"abs": "fabs", "rint": "rint"} | {op: op for op in ("sqrt", "fma", "floor", "ceil", "trunc")}
_MAX_INLINED = 500  # instructions of a call; a longer one is compiled once, for all the kernels that use it


def register_type(dtype: DType) -> str:
    return "i1" if dtype is bool_ else memory_type(dtype)


def memory_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return f"i{8 * dtype.itemsize}"


def load(pointer: Value, dtype: DType, lanes: int = 0, mask: Value | None = None) -> Value:
    value = pointer.load(memory_type(dtype), lanes, mask)
    return value.ne(0) if dtype is bool_ else value


def load_backwards(pointer: Value, dtype: DType, lanes: int, mask: Value | None) -> Value:
    backwards, last = range(lanes - 1, -1, -1), pointer.at(1 - lanes, memory_type(dtype))
    return load(last, dtype, lanes, None if mask is None else mask.shuffle(backwards)).shuffle(backwards)


def store(pointer: Value, value: Value, mask: Value | None = None) -> None:
    pointer.store(value.convert("zext", "i8") if value.element == "i1" else value, mask)


def emit_op(fn: Function, instr: Instr, args: Sequence[Value], source: DType) -> Value:
    """Emit one pure instruction. `source` is the dtype of its first argument."""
    op, element = instr.op, register_type(instr.dtype)
    if op == "quot" and (args[0].lanes or args[1].lanes):
        return _quotient(*args[0].paired(args[1]), source)
    if op in BINARY:
        return args[0].binary(opcode(op, source), args[1])
    if op in COMPARISONS:
        return args[0].compare(opcode(op, source), args[1])
    if op in _INTRINSICS:
        return args[0].intrinsic(_INTRINSICS[op], *args[1:])
    match op:
        case "literal":
            return fn.const(from_bits(instr.attr, instr.dtype).item(), element)
        case "select":
            return args[0].select(args[1], args[2])
        case "not":
            return ~args[0]
        case "neg" if source.kind == "f":
            return fn.assign(f"fneg {args[0]}", element, args[0].lanes)
        case "neg":
            return args[0].like(0) - args[0]
        case "bitcast":
            return args[0].convert("bitcast", element)
        case "cast":
            return _cast(args[0], source, instr.dtype)
        case "rare":
            return _rare(fn, instr.attr, args[0], args[1], args[2:])
        case "builtin":
            return _builtin(fn, instr.attr, args[0])
        case "call":
            return _call(fn, instr.attr, args)
    raise NotImplementedError(op)


def emit_function(fn: Function, instrs: Sequence[Instr], inputs: Sequence[Value]) -> Value:
    """Emit instructions that read `argument`s and end with a `result`."""

    def emit(instr: Instr, args: list[Value]) -> Any:
        match instr.op:
            case "variable":
                return fn.variable(args[0].splat(max(x.lanes for x in inputs)))
            case "get" | "set" | "any":
                return getattr(args[0], instr.op)(*args[1:])
            case "exit_unless":
                return fn.leave_if(~args[0])
        return emit_op(fn, instr, args, source_dtype(instrs, instr))

    return interpret(instrs, inputs, emit, lambda op, *args: fn.when(*args) if args else fn.forever())


def emit_recipe(recipe: Callable[[Scalar], Scalar], x: Value, dtype: DType) -> Value:
    """Apply a recipe to a value of that dtype."""
    return emit_function(x.fn, function_of(recipe, [dtype]), [x])


def source_dtype(instrs: Sequence[Instr], instr: Instr) -> DType:
    return instrs[instr.args[0]].dtype if instr.args else instr.dtype


def _quotient(a: Value, b: Value, dtype: DType) -> Value:
    """CPUs divide integers one at a time. A float of twice the width never rounds up to the next integer."""
    if dtype.itemsize <= 4:
        wide = float64 if dtype.itemsize == 4 else float32
        return _cast(_cast(a, dtype, wide).binary("fdiv", _cast(b, dtype, wide)), wide, dtype)
    bias = 2**30 if dtype.kind == "i" else 0
    is_long, result = ((a + bias) | (b + bias)).compare("uge", 2**31).any(), a.fn.variable(a)
    with a.fn.when(is_long):
        result.set(a.binary(opcode("quot", dtype), b))
    with a.fn.when(~is_long):
        result.set(_cast(_quotient(_cast(a, dtype, int32), _cast(b, dtype, int32), int32), int32, int64))
    return result.get()


def _cast(value: Value, source: DType, result: DType) -> Value:
    if value.lanes and (source, result) == (int64, float64) and target().is_x86 and not target().has("avx512dq"):
        # No instruction does this. Each half becomes the fraction of a float, and only their sum is rounded.
        high = (value.binary("lshr", 32) ^ (to_bits(2.0**84, float64) + 2**31)).convert("bitcast", "double")
        low = (value & (2**32 - 1) | to_bits(2.0**52, float64)).convert("bitcast", "double")
        return high - (2.0**84 + 2.0**63 + 2.0**52) + low
    return value.convert(cast_op(source, result), register_type(result))


def _builtin(fn: Function, builtin: Builtin, x: Value) -> Value:
    """Without the hardware, LLVM would call a library for each element."""
    if target().has("f16c") or target().has("fp-armv8"):
        if builtin.name == "widen_float16":
            # Without the fence LLVM moves a rounding such as `floor` to half floats, and does it lane by lane.
            return x.convert("bitcast", "half").convert("fpext", "float").intrinsic("arithmetic.fence")
        if builtin.name == "round_to_float16":
            return x.convert("fptrunc", "half").convert("bitcast", "i16")
    return emit_function(fn, builtin.recipe, [x])


def _call(fn: Function, instrs: Sequence[Instr], inputs: Sequence[Value]) -> Value:
    lanes, element = max(x.lanes for x in inputs), memory_type(instrs[-1].dtype)
    if written_out(instrs) <= _MAX_INLINED:
        return emit_function(fn, instrs, inputs).splat(lanes)
    cells, name = [fn.variable(x.splat(lanes)).cell for x in inputs], f"callee{len(fn.module.callees)}"
    fn.module.callees[name] = routine(_callee_module, instrs, len(inputs), lanes, name="callee")
    fn.call(name, cells)
    return cells[0].load(element, lanes)


def _callee_module(instrs: Sequence[Instr], count: int, lanes: int) -> Module:
    """The inputs have the result's dtype. They come by address, and the result replaces the first."""
    module = KernelBuilder(is_checked=False).module
    fn = module.function("callee", ["ptr"] * count)
    inputs = [cell.load(memory_type(instrs[-1].dtype), lanes) for cell in fn.params]
    fn.params[0].store(emit_function(fn, instrs, inputs).splat(lanes))
    return module


def _rare(fn: Function, instrs: Sequence[Instr], condition: Value, usual: Value, inputs: Sequence[Value]) -> Value:
    result = fn.variable(usual.splat(max(value.lanes for value in (condition, usual, *inputs))))
    with fn.when(condition.any().intrinsic("expect", 0)):
        result.set(condition.select(emit_function(fn, instrs, inputs), usual))
    return result.get()
