"""The ops of kernel source as NVVM IR. Each lane of a pack is a value of its own, and ends up in a register.

Float arithmetic goes through libdevice's `_rn` functions, which neither NVVM nor ptxas contracts into an fma.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir

from nuvec._backends.cuda.kernels import frame
from nuvec._core.base import dtypes
from nuvec._core.base.dtypes import DType, bool_, is_float

_GLOBAL_SPACE, _SHARED_SPACE = 1, 3
_BUTTERFLY = 3  # the mode of NVVM's shuffle
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

# libdevice's functions for float32 and float64, and the builder's methods for signed and unsigned integers.
_ARITHMETIC = {
    **{op: (f"f{op}_rn", f"d{op}_rn", op, op) for op in ("add", "sub", "mul", "div")},
    **{op: (f"{op}f", op, "", "") for op in ("floor", "ceil", "rint", "trunc")},
    **{op: ("", "", op, op) for op in ("and_", "or_", "xor", "not_", "shl")},
    "sqrt": ("fsqrt_rn", "dsqrt_rn", "", ""),
    "fma": ("fmaf_rn", "fma_rn", "", ""),
    "absolute": ("fabsf", "fabs", "", ""),
    "rem": ("fmodf", "fmod", "srem", "urem"),
    "quot": ("", "", "sdiv", "udiv"),
    "shr": ("", "", "ashr", "lshr"),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}


class Pack(NamedTuple):
    """A scalar is a pack of one lane. A pointer has the dtype of its elements."""

    dtype: DType
    lanes: Sequence[Any]


def register_type(dtype: DType) -> Any:
    if is_float(dtype):
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(1 if dtype is bool_ else 8 * dtype.itemsize)


def literal(name: str, bits: int) -> Pack:
    dtype = dtypes.canonical(name)
    return Pack(dtype, [register_type(dtype)(dtypes.from_bits(bits, dtype).item())])


def call(builder: Any, name: str, result: Any, args: Sequence[Any] = ()) -> Any:
    declared = builder.module.globals.get(name)
    if declared is None:
        declared = ir.Function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder.call(declared, args)


def _zipped(*packs: Pack) -> list[tuple[Any, ...]]:
    width = max(len(pack.lanes) for pack in packs)
    return list(zip(*([*pack.lanes] * (width // len(pack.lanes)) for pack in packs), strict=True))


def _arithmetic(op: str, builder: Any, *args: Pack) -> Pack:
    dtype, (single, double, signed, unsigned) = args[0].dtype, _ARITHMETIC[op]
    if is_float(dtype):
        name = "__nv_" + (single if dtype.itemsize == 4 else double)
        return Pack(dtype, [call(builder, name, lane[0].type, lane) for lane in _zipped(*args)])
    method = getattr(builder, signed if dtype.kind == "i" else unsigned)
    return Pack(dtype, [method(*lane) for lane in _zipped(*args)])


def _compare(symbol: str, builder: Any, a: Pack, b: Pack) -> Pack:
    if is_float(a.dtype):
        method = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
    else:
        method = builder.icmp_signed if a.dtype.kind == "i" else builder.icmp_unsigned
    return Pack(bool_, [method(symbol, *lane) for lane in _zipped(a, b)])


def _negate(builder: Any, x: Pack) -> Pack:
    """Subtracting from -0.0 is how NVVM's IR spells a float's negation."""
    if is_float(x.dtype):
        return Pack(x.dtype, [builder.fsub(lane.type(-0.0), lane) for lane in x.lanes])
    return Pack(x.dtype, [builder.neg(lane) for lane in x.lanes])


def _cast(target: DType, builder: Any, x: Pack) -> Pack:
    source = x.dtype
    if is_float(source) and is_float(target):
        method = "fpext" if target.itemsize > source.itemsize else "fptrunc"
    elif is_float(source):
        method = "fptosi" if target.kind == "i" else "fptoui"
    elif is_float(target):
        method = "sitofp" if source.kind == "i" else "uitofp"
    else:
        method = "trunc" if target.itemsize < source.itemsize else "sext" if source.kind == "i" else "zext"
    return Pack(target, [getattr(builder, method)(lane, register_type(target)) for lane in x.lanes])


def _bitcast(target: DType, builder: Any, x: Pack) -> Pack:
    return Pack(target, [builder.bitcast(lane, register_type(target)) for lane in x.lanes])


def _steps(builder: Any, start: Pack, step: Pack, lanes: int) -> Pack:
    """An index never overflows, and saying so lets a constant step become an instruction's offset."""
    (first,), (by,), flags = start.lanes, step.lanes, ["nsw"] if start.dtype.kind == "i" else []
    return Pack(start.dtype, [builder.add(first, builder.mul(by, by.type(n)), flags=flags) for n in range(lanes)])


def _fma_outer(builder: Any, a: Pack, b: Pack, c: Pack) -> Pack:
    return _arithmetic("fma", builder, Pack(a.dtype, [x for x in a.lanes for _ in b.lanes]), b, c)


def _shuffle_xor(builder: Any, x: Pack, distance: int) -> Pack:
    """The instruction moves 32 bits."""
    (value,) = x.lanes
    bits = builder.bitcast(value, ir.IntType(8 * x.dtype.itemsize)) if is_float(x.dtype) else value
    wide, result = builder.zext(bits, _I64), _I64(0)
    for shift in map(_I64, range(0, bits.type.width, 32)):
        args = [_I32(-1), _I32(_BUTTERFLY), builder.trunc(builder.lshr(wide, shift), _I32), _I32(distance), _I32(31)]
        answer = call(builder, "llvm.nvvm.shfl.sync.i32", ir.LiteralStructType([_I32, ir.IntType(1)]), args)
        result = builder.or_(result, builder.shl(builder.zext(builder.extract_value(answer, 0), _I64), shift))
    return Pack(x.dtype, [builder.bitcast(builder.trunc(result, bits.type), value.type)])


def _pointer(dtype: DType, builder: Any, frame_address: Pack, argument: Pack) -> Pack:
    (word,), before = argument.lanes, builder.block
    with builder.if_then(builder.icmp_signed("<", word, _I64(0))):
        place, words = builder.not_(word), builder.inttoptr(frame_address.lanes[0], _I64.as_pointer(_GLOBAL_SPACE))
        slot = builder.add(builder.lshr(place, _I64(frame.OFFSET_BITS)), _I64(frame.SLOTS))
        offset = builder.sub(builder.and_(place, _I64(2 * frame.OFFSET_BIAS - 1)), _I64(frame.OFFSET_BIAS))
        looked_up, inside = builder.add(builder.load(builder.gep(words, [slot])), offset), builder.block
    address = builder.phi(_I64)
    address.add_incoming(word, before)
    address.add_incoming(looked_up, inside)
    return Pack(dtype, [builder.inttoptr(address, register_type(dtype).as_pointer(_GLOBAL_SPACE))])


def _shared(dtype: DType, builder: Any, nbytes: int) -> Pack:
    memory = builder.module.globals.get("block_memory")
    if memory is None:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(_I8, nbytes), "block_memory", _SHARED_SPACE)
        memory.align, memory.initializer = frame.RUN_ALIGNMENT, ir.Constant(memory.value_type, ir.Undefined)
        memory.linkage = "internal"
    return Pack(dtype, [builder.bitcast(memory, register_type(dtype).as_pointer(_SHARED_SPACE))])


def _moved(builder: Any, pointer: Pack, index: Pack) -> Pack:
    return Pack(pointer.dtype, [builder.gep(pointer.lanes[0], [at]) for at in index.lanes])


def _load(builder: Any, pointer: Pack, index: Pack) -> Pack:
    return Pack(pointer.dtype, [builder.load(place) for place in _moved(builder, pointer, index).lanes])


def _store(builder: Any, pointer: Pack, index: Pack, x: Pack) -> None:
    for lane in _zipped(x, _moved(builder, pointer, index)):
        builder.store(*lane)


def _store_where(builder: Any, pointer: Pack, index: Pack, x: Pack, mask: Pack) -> None:
    for value, place, is_wanted in _zipped(x, _moved(builder, pointer, index), mask):
        with builder.if_then(is_wanted):
            builder.store(value, place)


def _atomic_max(builder: Any, pointer: Pack, index: Pack, x: Pack) -> None:
    largest = reduce(lambda a, b: builder.select(builder.icmp_unsigned(">", a, b), a, b), x.lanes)
    builder.atomic_rmw("umax", _moved(builder, pointer, index).lanes[0], largest, "monotonic")


def _run_place(builder: Any, pointer: Pack, index: Pack, lanes: int) -> tuple[Any, int]:
    (first,), vector = _moved(builder, pointer, index).lanes, ir.VectorType(register_type(pointer.dtype), lanes)
    alignment = min(frame.RUN_ALIGNMENT, lanes * pointer.dtype.itemsize)
    return builder.bitcast(first, vector.as_pointer(first.type.addrspace)), alignment


def _load_run(builder: Any, pointer: Pack, index: Pack, lanes: int) -> Pack:
    place, alignment = _run_place(builder, pointer, index, lanes)
    vector = builder.load(place, align=alignment)
    return Pack(pointer.dtype, [builder.extract_element(vector, _I32(lane)) for lane in range(lanes)])


def _store_run(builder: Any, pointer: Pack, index: Pack, x: Pack) -> None:
    place, alignment = _run_place(builder, pointer, index, len(x.lanes))
    vector = ir.Constant(ir.VectorType(register_type(x.dtype), len(x.lanes)), ir.Undefined)
    for lane, value in enumerate(x.lanes):
        vector = builder.insert_element(vector, value, _I32(lane))
    builder.store(vector, place, align=alignment)


_TYPED: dict[str, Callable[..., Pack]] = {"to": _cast, "bits_as": _bitcast, "pointer": _pointer, "shared": _shared}

# Each takes the IR builder, then the op's arguments.
OPS: dict[str, Callable[..., Any]] = {
    **{op: partial(_arithmetic, op) for op in _ARITHMETIC},
    **{op: partial(_compare, symbol) for op, symbol in _COMPARISONS.items()},
    **{f"{op}_{dtype}": partial(emit, dtype) for op, emit in _TYPED.items() for dtype in dtypes.NATIVE},
    "neg": _negate,
    "select": lambda builder, *args: Pack(args[1].dtype, [builder.select(*lane) for lane in _zipped(*args)]),
    "steps": _steps,
    "spread": lambda _, x, lanes: Pack(x.dtype, [*x.lanes] * lanes),
    "lane": lambda _, x, lane: Pack(x.dtype, [x.lanes[lane]]),
    "part": lambda _, x, start, lanes: Pack(x.dtype, x.lanes[start : start + lanes]),
    "join": lambda _, a, b: Pack(a.dtype, [*a.lanes, *b.lanes]),
    "any_of": lambda builder, x: Pack(bool_, [reduce(builder.or_, x.lanes)]),
    "fma_outer": _fma_outer,
    "shuffle_xor": _shuffle_xor,
    "moved": _moved,
    "load": _load,
    "store": _store,
    "store_where": _store_where,
    "load_run": _load_run,
    "store_run": _store_run,
    "atomic_max": _atomic_max,
    "cuda.syncthreads": lambda builder: call(builder, "llvm.nvvm.barrier0", ir.VoidType()),
}
