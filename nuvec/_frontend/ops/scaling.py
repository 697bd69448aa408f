"""Exact rescaling, which keeps squares and products inside the range of a float."""

from __future__ import annotations

import math

from nuvec._core.base.dtypes import canonical, float_info, is_complex, to_bits
from nuvec._core.base.layout import Shape
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import reshape, stop_gradient


def leading_power(x: Node, axes: Shape) -> Node:
    """The largest magnitude along `axes`, rounded down to a normal power of two. The axes are kept, with size 1."""
    x, shape = stop_gradient(x), [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    sizes = ew.maximum(ew.absolute(ew.real(x)), ew.absolute(ew.imag(x))) if is_complex(x.dtype) else ew.absolute(x)
    if not sizes.type.size:
        return full(sizes.type.with_shape(shape), 1)
    largest = reshape(reduce("max", sizes, axes), shape)
    bits = ew.bitcast(largest, canonical(f"i{sizes.dtype.itemsize}"))
    exponent = ew.bitwise_and(bits, to_bits(math.inf, sizes.dtype))
    power = ew.maximum(ew.bitcast(exponent, sizes.dtype), float(float_info(sizes.dtype).tiny))
    return ew.select(ew.bitwise_and(ew.less(0, largest), ew.less(largest, math.inf)), power, 1)
