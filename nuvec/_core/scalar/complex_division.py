"""Complex division by Smith's method, which never squares the divisor."""

from __future__ import annotations

from nuvec._core.base.dtypes import float_info
from nuvec._core.scalar.code import Scalar, select


def quotient(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> tuple[Scalar, Scalar]:
    """The parts of (a + ib) / (c + id). Dividing by zero divides each part by zero."""
    info = float_info(a.dtype)
    huge, tiny, boost = float(info.max) / 2, float(info.tiny / info.eps), 1 / float(info.eps) ** 2
    is_flat = abs(c) >= abs(d)
    # Where it is not, both numbers are turned by a quarter, so that the ratio is at most 1.
    a, b, c, d = select(is_flat, a, b), select(is_flat, b, -a), select(is_flat, c, d), select(is_flat, d, -c)
    # Scaling both keeps the sums below from overflowing, and from losing bits among the subnormals.
    size = select(abs(a) > abs(b), abs(a), abs(b))
    is_small = (abs(c) < tiny) | (size < tiny)
    has_room = (abs(c) < huge / boost) & (size < huge / boost)
    factor = select((abs(c) > huge) | (size > huge), 0.5, select(is_small & has_room, boost, a.like(1)))
    ratio = select(c.eq(0), 0, d / c)
    a, b = a * factor, b * factor
    divisor = select(c.eq(0), abs(d), c * factor + d * factor * ratio)
    return select(c.eq(0), a, a + b * ratio) / divisor, select(c.eq(0), b, b - a * ratio) / divisor
