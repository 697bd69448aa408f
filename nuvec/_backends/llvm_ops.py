"""LLVM's names for the ops of scalar code, which the CPU's printer and the GPU's share."""

from __future__ import annotations

from nuvec._core.base.dtypes import DType

# For floats, signed integers, and unsigned integers and bool.
BINARY = {
    **{op: (f"f{op}", op, op) for op in ("add", "sub", "mul")},
    **{op: ("", op, op) for op in ("and", "or", "xor", "shl")},
    "div": ("fdiv", "", ""),
    "quot": ("", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "shr": ("", "ashr", "lshr"),
}
COMPARISONS = {
    "eq": ("oeq", "eq", "eq"),
    "ne": ("une", "ne", "ne"),
    "lt": ("olt", "slt", "ult"),
    "le": ("ole", "sle", "ule"),
}
_COLUMN = {"f": 0, "i": 1, "u": 2, "b": 2}


def opcode(op: str, dtype: DType) -> str:
    """The instruction of a binary op on this dtype, or the predicate of a comparison."""
    return (BINARY.get(op) or COMPARISONS[op])[_COLUMN[dtype.kind]]


def cast_op(source: DType, target: DType) -> str:
    if source.kind == "f" and target.kind == "f":
        return "fpext" if target.itemsize > source.itemsize else "fptrunc"
    if source.kind == "f":
        return "fptosi" if target.kind == "i" else "fptoui"
    if target.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if source.kind == "b" or target.itemsize > source.itemsize:
        return "sext" if source.kind == "i" else "zext"
    return "trunc" if target.itemsize < source.itemsize else "bitcast"
