"""Makes public element-wise functions from builders of nodes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from nuvec._core.base.dtypes import DType, bool_, float16, float32, is_complex, is_inexact, kind_of, promote
from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.sources import full
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import named_op
from nuvec._frontend.arrays.operands import aligned, as_node, promoted
from nuvec._frontend.ops.mixed import leaves_float16, rounds_integers

REAL, ANY = "biuf", "biufc"
_KIND_NAMES = {"iuf": "numbers", "iufc": "numbers", "biu": "integers or bool", "iu": "integers"}


def real_only(x: Node) -> Node:
    if is_complex(x.dtype):
        raise ew.needs_real(x.dtype)
    return x


def operands(values: tuple[ArrayLike, ...], kinds: str) -> list[Node]:
    """`kinds` are the dtype kinds that the op takes; "f" and "fc" convert integers to float, and "b" all to bool."""
    nodes = promoted(values, floating=kinds in ("f", "fc"))
    if kinds == "b":
        nodes = [ew.cast(node, bool_) for node in nodes]
    elif kind_of(nodes[0].dtype) not in kinds:
        real_only(nodes[0])
        raise InvalidTypeError("", f"needs {_KIND_NAMES[kinds]}, not {nodes[0].dtype}; convert with astype")
    return aligned(nodes) if len(nodes) > 1 else nodes


def matching(x1: ArrayLike, x2: ArrayLike, kinds: str, *, broadcasts: bool = False) -> Sequence[Node] | None:
    """A shortcut for the usual operands, which need no promoting, and no broadcasting unless it `broadcasts`."""
    if not isinstance(x1, Array):
        swapped = matching(x2, x1, kinds) if isinstance(x2, Array) else None
        return swapped and (swapped[1], swapped[0])
    a = x1._read()
    kind = a.type.dtype.kind
    if kind not in kinds:
        return None
    if isinstance(x2, Array):
        b = x2._read()
        if b.type == a.type:
            return a, b
        return aligned((a, b)) if broadcasts and b.type.dtype is a.type.dtype else None
    if a.type.dtype is float16 and leaves_float16(x2):
        return None
    if type(x2) is float:
        return (a, full(a.type, x2)) if kind == "f" else None
    fits_every_number = type(x2) is int and (0 <= x2 < 128 or (kind == "f" and x2.bit_length() < 64))
    return (a, full(a.type, x2)) if fits_every_number and kind in "iuf" else None


def described(function: Any, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    function.__module__ = sys._getframe(2).f_globals["__name__"]  # where it gets its name, and pickle will look
    return named_op(name, pure=True, any_number=True)(function)


def promoting(build: Callable[..., Node], values: tuple[ArrayLike, ...], kinds: str, wide: DType | None) -> Node:
    """If promotion would spoil an operand, the op works in at least the float `wide`, and its result is rounded."""
    nodes = operands(values, kinds)
    dtype = nodes[0].dtype
    if wide is None or not is_inexact(dtype) or promote(dtype, wide) is dtype:
        return build(*nodes)
    if not rounds_integers(values, dtype):
        if dtype is not float16 or not any(map(leaves_float16, values)):
            return build(*nodes)
        wide = float32
    result = build(*aligned([as_node(x, promote(dtype, wide), nodes[0].device) for x in values]))
    return ew.cast(result, dtype) if is_inexact(result.dtype) else result


def unary(
    name: str, kinds: str, build: Callable[[Node], Node], doc: str, wide: DType | None = float32
) -> Callable[[ArrayLike], Array]:
    def function(x: ArrayLike, /) -> Array:
        node = x._read() if isinstance(x, Array) else None
        return wrap(build(node) if node and node.type.dtype.kind in kinds else promoting(build, (x,), kinds, wide))

    return described(function, name, doc)  # type: ignore[no-any-return]


def binary(
    name: str, kinds: str, build: Callable[..., Node], doc: str, wide: DType | None = float32
) -> Callable[[ArrayLike, ArrayLike], Array]:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        pair = matching(x1, x2, kinds, broadcasts=True)
        return wrap(build(*pair) if pair else promoting(build, (x1, x2), kinds, wide))

    return described(function, name, doc)  # type: ignore[no-any-return]


def on_each_part(build: Callable[[Node], Node], x: Node) -> Node:
    return ew.make_complex(build(ew.real(x)), build(ew.imag(x))) if is_complex(x.dtype) else build(x)
