"""Element-wise logic, on truth values and on bits."""

from __future__ import annotations

from nuvec._core.primitives import elementwise as ew
from nuvec._frontend.ops.pointwise import binary, unary

__all__ = [
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "invert", "left_shift", "logical_and", "logical_not", "logical_or", "logical_xor", "right_shift",
]  # fmt: skip

logical_and = binary("logical_and", "b", ew.bitwise_and, "Whether both are nonzero.")
logical_or = binary("logical_or", "b", ew.bitwise_or, "Whether either is nonzero.")
logical_xor = binary("logical_xor", "b", ew.bitwise_xor, "Whether just one is nonzero.")
logical_not = unary("logical_not", "b", ew.invert, "Whether each element is zero.")
bitwise_and = binary("bitwise_and", "biu", ew.bitwise_and, "`x1 & x2`.")
bitwise_or = binary("bitwise_or", "biu", ew.bitwise_or, "`x1 | x2`.")
bitwise_xor = binary("bitwise_xor", "biu", ew.bitwise_xor, "`x1 ^ x2`.")
bitwise_invert = unary("bitwise_invert", "biu", ew.invert, "`~x`.")
left_shift = binary("left_shift", "iu", ew.shift_left, "`x1 << x2`. A count outside the dtype's bits gives 0.")
right_shift = binary("right_shift", "iu", ew.shift_right, "`x1 >> x2`, which keeps the sign.")

# Other libraries' spellings.
invert = bitwise_not = bitwise_invert
bitwise_left_shift = left_shift
bitwise_right_shift = right_shift
