"""How far things may nest and grow. Trees and transforms at their limits fit Python's default stack together."""

from __future__ import annotations

from nuvec.base.errors import InvalidValueError

MAX_AXES = 64  # NumPy's own
MAX_TREE_DEPTH = 100
MAX_NESTED_TRANSFORMS = 32
MAX_TRACED_OPS = 1_000_000


def too_many_axes(op_name: str, rank: int) -> InvalidValueError:
    fix = "merge axes with reshape, or drop those of size 1 with squeeze"
    return InvalidValueError(
        op_name, f"needs {rank} axes, but an array has at most {MAX_AXES} axes, those that vmap adds too; {fix}"
    )
