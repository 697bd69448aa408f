"""Recipes between float32 and the bit patterns (uint16) of float16 and bfloat16. Subnormals are kept."""

from __future__ import annotations

from nuvec._core.base.dtypes import DType, float32, float64, is_bfloat16, uint16, uint32
from nuvec._core.scalar.code import Scalar, builtin, select

_EXPONENT_GAP = (127 - 15) << 23  # between the biases of float32 and float16
_INFINITY = 0x7F800000


def widened(pattern: Scalar, half: DType) -> Scalar:
    return (pattern.cast(uint32) << 16).bitcast(float32) if is_bfloat16(half) else _widen_float16(pattern)


def narrowed(x: Scalar, half: DType) -> Scalar:
    """A number of any native dtype, rounded once: to nearest, ties to even."""
    x = _single(x)
    if is_bfloat16(half):
        return (select(x.ne(x), 0x7FC00000, _nudged(x.bitcast(uint32), 16)) >> 16).cast(uint16)
    return _round_to_float16(x)


def _from_float16(pattern: Scalar) -> Scalar:
    bits = pattern.cast(uint32)
    magnitude = (bits & 0x7FFF) << 13
    normal = select(magnitude >= 0x7C00 << 13, magnitude | _INFINITY, magnitude + _EXPONENT_GAP)
    # A subnormal is given the smallest normal's exponent, and then loses the leading 1 that came with it.
    subnormal = ((normal + (1 << 23)).bitcast(float32) - 2.0**-14).bitcast(uint32)
    return (select(magnitude < 1 << 23, subnormal, normal) | (bits & 0x8000) << 16).bitcast(float32)


def _to_float16(x: Scalar) -> Scalar:
    bits, size = x.bitcast(uint32), abs(x)
    normal = (_nudged(size.bitcast(uint32), 13) - _EXPONENT_GAP) >> 13
    subnormal = (size + 0.5).bitcast(uint32) & 0x7FF  # the last place of 0.5 is float16's smallest subnormal
    finite = select(size < 2.0**-14, subnormal, select(size < 2.0**16, normal, 0x7C00))
    return (select(x.ne(x), 0x7E00, finite) | (bits >> 16) & 0x8000).cast(uint16)


def _nudged(bits: Scalar, dropped: int) -> Scalar:
    """Dropping the low bits of this rounds `bits` to nearest even."""
    return bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)


def _single(x: Scalar) -> Scalar:
    """As float32, rounded to odd: the last bit notes that something was lost, so a further rounding is still right."""
    if x.dtype is float32 or x.dtype.itemsize < 4:
        return x.cast(float32)
    if x.dtype is not float64 and x.dtype.itemsize == 8:
        low = x & 0xFFF
        is_long = abs(x.cast(float64)) >= 2.0**53
        x = select(is_long & low.ne(0), (x - low) | 0x1000, x)
    exact = x.cast(float64)
    near = exact.cast(float32)
    bits, back = near.bitcast(uint32), near.cast(float64)
    towards_zero = select(abs(back) > abs(exact), bits - 1, bits)
    return select(back.ne(exact), towards_zero | 1, bits).bitcast(float32)


_widen_float16 = builtin("widen_float16", _from_float16, uint16)
_round_to_float16 = builtin("round_to_float16", _to_float16, float32)
