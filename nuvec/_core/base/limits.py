"""How far things may nest and grow. Trees and transforms at their limits fit Python's default stack together."""

from __future__ import annotations

from math import prod

from nuvec._core.base.errors import InvalidValueError, TooLargeError
from nuvec._core.base.layout import Shape

MAX_AXES = 64  # NumPy's own
MAX_ELEMENTS = 1 << 48  # of any value, stored or not, so that no count of bytes or tasks overflows
MAX_TREE_DEPTH = 100
WRAPPING_LEVELS = 4  # more, for a tuple at the top: it may be a call's arguments or results, each of full depth
MAX_NESTED_TRANSFORMS = 32
MAX_TRACED_OPS = 1_000_000


def too_many_axes(op_name: str, rank: int) -> InvalidValueError:
    fix = "merge axes with reshape, or drop those of size 1 with squeeze"
    return InvalidValueError(
        op_name, f"needs {rank} axes, but an array has at most {MAX_AXES} axes, those that vmap adds too; {fix}"
    )


def require_shape(op_name: str, shape: Shape) -> None:
    """An empty array's other axes count too, since its strides depend on them."""
    if len(shape) > MAX_AXES:
        raise too_many_axes(op_name, len(shape))
    if prod(filter(None, shape)) > MAX_ELEMENTS:
        raise TooLargeError(op_name, f"shape {shape} is too large; check the shapes that are broadcast")
