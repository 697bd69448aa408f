"""Prints a kernel as NVVM IR. Each lane of a vector is a value of its own, and ends up in a register.

Float arithmetic goes through libdevice's `_rn` functions, which neither NVVM nor ptxas contracts into an fma.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any, TypeAlias

from llvmlite import ir

from nuvec._backends.cuda.kernels import frame
from nuvec._backends.cuda.kernels.builder import Source
from nuvec._backends.llvm_ops import cast_op, opcode
from nuvec._core.base.dtypes import DType, from_bits, is_float
from nuvec._core.scalar.code import Instr
from nuvec._kernels.builder import ENTRY_OPS

Lanes: TypeAlias = Sequence[Any]  # a scalar has one

_GLOBAL_SPACE, _SHARED_SPACE = 1, 3
_BUTTERFLY = 3  # the mode of NVVM's shuffle
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_ENTRY_OPS = (*ENTRY_OPS, "thread", "block", "frame", "shared")
_LIBDEVICE = {  # for float32 and float64
    **{op: (f"f{op}_rn", f"d{op}_rn") for op in ("add", "sub", "mul", "div", "sqrt")},
    **{op: (f"{op}f", op) for op in ("floor", "ceil", "rint", "trunc")},
    "fma": ("fmaf_rn", "fma_rn"),
    "abs": ("fabsf", "fabs"),
    "rem": ("fmodf", "fmod"),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}


def print_kernel(builder: Any, source: Source, words: Sequence[Any], thread: Any, block: Any) -> None:
    """Append the kernel to a function, through llvmlite's builder. `words` are its arguments."""
    frame_address, *words = words
    end = builder.append_basic_block("end")
    shared = [instr.attr for part in source.parts for instr in part.code if instr.op == "shared"]
    if shared:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(_I8, max(shared)), "block_memory", _SHARED_SPACE)
        memory.align, memory.initializer = frame.RUN_ALIGNMENT, ir.Constant(memory.value_type, ir.Undefined)
        memory.linkage = "internal"
    if len(source.parts) == 1:
        _Printer(builder, source.parts[0].code, frame_address, words, thread, block, end).run()
    else:
        for code, count in source.parts:
            first, stop, threads = (builder.trunc(word, _I32) for word in words[:3])
            own, words = words[3 : 3 + count], words[3 + count :]
            with builder.if_then(builder.icmp_signed("<", block, stop)):
                with builder.if_then(builder.icmp_signed("<", thread, threads)):
                    _Printer(builder, code, frame_address, own, thread, builder.sub(block, first), end).run()
                builder.branch(end)
    builder.branch(end)
    builder.position_at_end(end)


def _register_type(dtype: DType) -> Any:
    if is_float(dtype):
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


def _zipped(*values: Lanes) -> Iterator[tuple[Any, ...]]:
    width = max(map(len, values))
    return zip(*([*lanes] * (width // len(lanes)) for lanes in values), strict=True)


class _Printer:
    def __init__(
        self, builder: Any, code: Sequence[Instr], frame: Any, words: Lanes, thread: Any, block: Any, end: Any
    ) -> None:
        self._builder, self._code, self._frame, self._words, self._end = builder, code, frame, words, end
        self._thread, self._block = thread, block
        self._values: dict[int, Lanes] = {n: [self._entry(i)] for n, i in enumerate(code) if i.op in _ENTRY_OPS}
        self._remaining = ((n, i) for n, i in enumerate(code) if i.op not in _ENTRY_OPS)

    def run(self, loop_end: Any = None) -> None:
        """Print up to the end of the current block."""
        builder = self._builder
        for number, instr in self._remaining:
            args = [self._values[arg] for arg in instr.args]
            match instr.op:
                case "end":
                    return
                case "if":
                    with builder.if_then(args[0][0]):
                        self.run(loop_end)
                case "loop":
                    head, after = builder.append_basic_block("head"), builder.append_basic_block("after")
                    builder.branch(head)
                    builder.position_at_end(head)
                    self.run(after)
                    builder.branch(head)
                    builder.position_at_end(after)
                case "exit_unless":
                    stay = builder.append_basic_block("stay")
                    builder.cbranch(args[0][0], stay, loop_end)
                    builder.position_at_end(stay)
                case "return":
                    builder.branch(self._end)
                case _:
                    self._values[number] = self._lanes(instr, args)

    def _entry(self, instr: Instr) -> Any:
        builder, element = self._builder, _register_type(instr.dtype)
        match instr.op:
            case "literal":
                return element(from_bits(instr.attr, instr.dtype).item())
            case "thread" | "block":
                return self._thread if instr.op == "thread" else self._block
            case "parameter":
                return builder.trunc(self._words[instr.attr], element)
            case "local":
                return builder.bitcast(self._stack(ir.ArrayType(element, instr.attr)), element.as_pointer())
            case "shared":
                return builder.bitcast(builder.module.globals["block_memory"], element.as_pointer(_SHARED_SPACE))
        address = self._frame if instr.op == "frame" else self._resolved(self._words[instr.attr])
        return builder.inttoptr(address, element.as_pointer(_GLOBAL_SPACE))

    def _lanes(self, instr: Instr, args: Sequence[Lanes]) -> Lanes:
        builder, (op, dtype, _, attr) = self._builder, instr
        match op:
            case "variable" | "set":
                cells = args[0] if op == "set" else [self._stack(lane.type) for lane in args[0]]
                for lane, cell in zip(args[-1], cells, strict=True):
                    builder.store(lane, cell)
                return cells
            case "steps":
                # An index never overflows, and saying so lets a constant step become an instruction's offset.
                (start,), (step,), flags = *args, ["nsw"] * (dtype.kind == "i")
                return [builder.add(start, builder.mul(step, step.type(n)), flags=flags) for n in range(attr)]
            case "shuffle" | "lane":
                lanes = [lane for arg in args for lane in arg]
                return [lanes[pick] for pick in (attr if op == "shuffle" else [attr])]
            case "any":
                return [reduce(builder.or_, args[0])]
            case "load" if attr:
                vector = builder.load(**self._run(dtype, *args))
                return [builder.extract_element(vector, _I32(lane)) for lane in range(len(args[1]))]
            case "store" if attr:
                vector = ir.Constant(ir.VectorType(_register_type(dtype), len(args[2])), ir.Undefined)
                for lane, (value, _) in enumerate(_zipped(args[0], args[2])):
                    vector = builder.insert_element(vector, value, _I32(lane))
                return [builder.store(vector, **self._run(dtype, *args[1:]))]
            case "load" | "store":
                # All places come before the first branch on a mask, or NVVM would not share their terms.
                *value, pointer, index = args[: 3 if op == "store" else 2]
                places = [builder.gep(pointer[0], [at]) for at in index]
                access = self._store if value else self._load
                return [access(*lane) for lane in _zipped(*value, places, *args[len(value) + 2 :])]
            case "atomic_max":
                largest = reduce(lambda a, b: builder.select(builder.icmp_unsigned(">", a, b), a, b), args[0])
                return [builder.atomic_rmw("umax", args[1][0], largest, "monotonic")]
            case "barrier":
                return [self._call("llvm.nvvm.barrier0", ir.VoidType())]
        emit = self._on_one_lane(instr, self._code[instr.args[0]].dtype)
        return [emit(*lane) for lane in _zipped(*args)]

    def _on_one_lane(self, instr: Instr, source: DType) -> Any:
        """A function of one lane of each argument. `source` is the dtype of the first."""
        builder, op, element = self._builder, instr.op, _register_type(instr.dtype)
        if op in _COMPARISONS:
            floats = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
            return partial(
                {"f": floats, "i": builder.icmp_signed}.get(source.kind, builder.icmp_unsigned), _COMPARISONS[op]
            )
        match op:
            case _ if op in _LIBDEVICE and is_float(source):
                return partial(self._call, "__nv_" + _LIBDEVICE[op][source.itemsize == 8], element)
            case "neg" if is_float(source):
                return partial(builder.fsub, element(-0.0))  # NVVM's IR has no `fneg`
            case "cast" | "bitcast":
                return partial(getattr(builder, cast_op(source, instr.dtype) if op == "cast" else op), typ=element)
            case "shuffle_xor":
                return partial(self._shuffle_xor, instr.attr, 8 * source.itemsize)
            case "moved":
                return lambda pointer, count: builder.gep(pointer, [count])
            case "get":
                return builder.load
            case "and" | "or" | "not":
                return getattr(builder, op + "_")
        return getattr(builder, op if op in ("neg", "select") else opcode(op, source))

    def _load(self, place: Any, mask: Any = None) -> Any:
        builder, before = self._builder, self._builder.block
        if mask is None:
            return builder.load(place)
        with builder.if_then(mask):
            loaded, inside = builder.load(place), builder.block
        return self._phi((loaded, inside), (loaded.type(0), before))

    def _store(self, value: Any, place: Any, mask: Any = None) -> None:
        with nullcontext() if mask is None else self._builder.if_then(mask):
            self._builder.store(value, place)

    def _run(self, dtype: DType, pointer: Lanes, index: Lanes) -> dict[str, Any]:
        """The arguments of one load or store of all the lanes."""
        first, vector = self._builder.gep(pointer[0], index[:1]), ir.VectorType(_register_type(dtype), len(index))
        place = self._builder.bitcast(first, vector.as_pointer(first.type.addrspace))
        return {"ptr": place, "align": min(frame.RUN_ALIGNMENT, len(index) * dtype.itemsize)}

    def _resolved(self, word: Any) -> Any:
        """The address that an argument names: see `frame`."""
        builder, before = self._builder, self._builder.block
        with builder.if_then(builder.icmp_signed("<", word, _I64(0))):
            place, words = builder.not_(word), builder.inttoptr(self._frame, _I64.as_pointer(_GLOBAL_SPACE))
            slot = builder.add(builder.lshr(place, _I64(frame.OFFSET_BITS)), _I64(frame.SLOTS))
            offset = builder.sub(builder.and_(place, _I64(2 * frame.OFFSET_BIAS - 1)), _I64(frame.OFFSET_BIAS))
            looked_up, inside = builder.add(builder.load(builder.gep(words, [slot])), offset), builder.block
        return self._phi((word, before), (looked_up, inside))

    def _shuffle_xor(self, distance: int, width: int, value: Any) -> Any:
        """The instruction moves 32 bits."""
        builder, pair = self._builder, ir.LiteralStructType([_I32, ir.IntType(1)])
        bits = value if isinstance(value.type, ir.IntType) else builder.bitcast(value, ir.IntType(width))
        wide, result = builder.zext(bits, _I64), _I64(0)
        for shift in map(_I64, range(0, width, 32)):
            word = builder.trunc(builder.lshr(wide, shift), _I32)
            answer = self._call(
                "llvm.nvvm.shfl.sync.i32", pair, _I32(-1), _I32(_BUTTERFLY), word, _I32(distance), _I32(31)
            )
            result = builder.or_(result, builder.shl(builder.zext(builder.extract_value(answer, 0), _I64), shift))
        return builder.bitcast(builder.trunc(result, bits.type), value.type)

    def _phi(self, *sources: tuple[Any, Any]) -> Any:
        merged = self._builder.phi(sources[0][0].type)
        for value, block in sources:
            merged.add_incoming(value, block)
        return merged

    def _stack(self, llvm_type: Any) -> Any:
        with self._builder.goto_entry_block():
            return self._builder.alloca(llvm_type)

    def _call(self, name: str, result: Any, *args: Any) -> Any:
        module = self._builder.module
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self._builder.call(module.globals.get(name) or ir.Function(module, signature, name), args)
