"""The ops that a file may name. A name, once released, keeps its fields and its meaning for good.

An entry builds its node with the builder that the public ops use, so the file has no say in the result's type. Builders
and kernels trust their arguments, so the entry checks all that they assume.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nuvec._core.base.dtypes import DType, NumpyArray, kind_of
from nuvec._core.base.errors import Failure, InvalidIndexError
from nuvec._core.graph.node import Node, Type, apply
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.graph.tape import Equation
from nuvec._frontend.ops.selection import within
from nuvec.autograd.saved.fields import require

Builder: TypeAlias = Callable[..., Node | Nodes]  # (fields, *inputs)
Describer: TypeAlias = Callable[[Equation], dict[str, Any]]  # gives the fields


class Entry(NamedTuple):
    name: str
    inputs: range  # how many it takes
    build: Builder
    describe: Describer


BY_NAME: dict[str, Entry] = {}
BY_PRIMITIVE: dict[Primitive, Entry] = {}
MANY = 1 << 20


def entry(
    name: str, prims: Primitive | Iterable[Primitive], inputs: int | range, describe: str | Describer = ""
) -> Callable[[Builder], Builder]:
    """Registers a builder. `describe` may be the names of the params, with "_" for one that is not stored."""

    def by_names(op: Equation) -> dict[str, Any]:
        assert isinstance(describe, str)
        return {key: value for key, value in zip(describe.split(), op.params, strict=True) if key != "_"}

    def register(build: Builder) -> Builder:
        counts = range(inputs, inputs + 1) if isinstance(inputs, int) else inputs
        assert name not in BY_NAME
        BY_NAME[name] = Entry(name, counts, build, by_names if isinstance(describe, str) else describe)
        BY_PRIMITIVE.update(dict.fromkeys([prims] if isinstance(prims, Primitive) else prims, BY_NAME[name]))
        return build

    return register


def require_kind(dtype: DType, kinds: str) -> None:
    """`kinds` has some of "biufc", in which "F" stands for the floats of 32 and 64 bits."""
    kind = kind_of(dtype)
    require(kind in kinds or (kind == "f" and "F" in kinds and dtype.itemsize >= 4), f"it does not take {dtype}")


def require_type(x: Node, kind: Type) -> None:
    if x.type != kind:
        require(False, f"an input is {x.type}, but should be {kind}")


def require_alike(inputs: Nodes, kinds: str) -> None:
    require_kind(inputs[0].dtype, kinds)
    for x in inputs[1:]:
        require_type(x, inputs[0].type)


def _out_of_range(length: int) -> Failure:
    return Failure(InvalidIndexError, "Graph", f"index {{}} is out of range for size {length}")


def _guard_numpy(result: Type, places: NumpyArray, length: int) -> NumpyArray:
    if (outside := np.asarray((places < 0) | (places >= length))).any():
        raise _out_of_range(length).error(places[outside].flat[0])
    return places


def guarded(places: Node, length: int) -> Node:
    """Integers that are checked to be from 0 to `length - 1` when they are computed."""
    return apply(GUARD, (places,), (length,), places.type)


GUARD = Primitive(
    "in_range",
    numpy=_guard_numpy,
    expand=lambda inputs, length: [within(inputs[0], length, inputs[0], _out_of_range(length))],
    batch=lambda op: guarded(op.inputs[0], *op.params),
)
