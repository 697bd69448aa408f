"""How graph files hold an op, and the checks of what they say. A released name keeps its fields and meaning."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Collection
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from nuvec._core.base import dtypes
from nuvec._core.base.dtypes import DType, kind_of
from nuvec._core.base.errors import FileError
from nuvec._core.base.layout import Shape

if TYPE_CHECKING:
    from nuvec._core.graph.node import Node, Type
    from nuvec._core.graph.primitive import Nodes
    from nuvec._core.graph.tape import Equation

FILE_ELEMENTS, FILE_AXES, FILE_TEXT = 1 << 32, 32, 1000
DTYPES = (*(dtype.name for dtype in dtypes.IN_NUMPY), "bfloat16")  # names, so that `ml_dtypes` is not imported


MANY = 1 << 20  # inputs


class OpSchema(NamedTuple):
    """`read` takes `(fields, *inputs)`, and builds the node as the public ops do, so a file has no say in its type.

    Builders and kernels trust their arguments, so `read` checks all that they assume.
    """

    name: str
    inputs: int | range  # how many it takes
    read: Callable[..., Node | Nodes]
    # A function that gives the fields (tapes allowed), or the params' names, with "_" for one that is not stored.
    fields: str | Callable[[Equation], dict[str, Any]] = ""
    kinds: str = ""  # the dtype kinds that it takes, if it is element-wise and has no fields


SCHEMAS: dict[str, OpSchema] = {}  # by name, of the primitives that have been imported


def register(schema: OpSchema) -> None:
    known = SCHEMAS.setdefault(schema.name, schema)
    assert known.read is schema.read, f"graph files have two ops called {schema.name}"


def elementwise_schema(name: str, inputs: int, kinds: str, build: Callable[..., Node]) -> OpSchema:
    def read(fields: Fields, *inputs: Node) -> Node:
        require_alike(inputs, kinds)
        return build(*inputs)

    return OpSchema(name, inputs, read, "", kinds)


def shape_field(op: Equation) -> dict[str, Any]:
    return {"shape": op.types[0].shape}


def dtype_field(op: Equation) -> dict[str, Any]:
    return {"dtype": op.types[0].dtype.name}


def require(condition: object, problem: str) -> None:
    if not condition:
        raise FileError("", problem)


def require_size(shape: Shape) -> None:
    require(len(shape) <= FILE_AXES, f"an array has {len(shape)} axes, and the limit is {FILE_AXES}")
    if prod(extent or 1 for extent in shape) > FILE_ELEMENTS:
        raise FileError("", f"shape {shape} is past the limit of {FILE_ELEMENTS} elements")


def require_dtype(dtype: DType, kinds: str) -> None:
    """`kinds` has some of "biufc", in which "F" stands for the floats of 32 and 64 bits."""
    kind = kind_of(dtype)
    require(kind in kinds or (kind == "f" and "F" in kinds and dtype.itemsize >= 4), f"it does not take {dtype}")


def require_type(x: Node, wanted: Type) -> None:
    if x.type != wanted:
        require(False, f"an input is {x.type}, but should be {wanted}")


def require_alike(inputs: Nodes, kinds: str) -> None:
    require_dtype(inputs[0].dtype, kinds)
    for x in inputs[1:]:
        require_type(x, inputs[0].type)


class Fields:
    """One JSON object. Each field is taken once, and `finish` refuses those that are left."""

    def __init__(self, entry: Any, read_body: Callable[[Any, Nodes], list[Node]] | None = None) -> None:
        if type(entry) is not dict:
            raise FileError("", f"{reprlib.repr(entry)} should be an object")
        self._left, self._read_body = dict(entry), read_body

    def take(self, name: str, *classes: type) -> Any:
        if name not in self._left:
            raise FileError("", f"'{name}' is missing")
        value = self._left.pop(name)
        if type(value) not in classes:
            raise FileError("", f"'{name}' is {reprlib.repr(value)}, but should be of type {classes[0].__name__}")
        return value

    def is_null(self, name: str) -> bool:
        """Whether the field is null, in which case it counts as taken."""
        return self._left.get(name, ...) is None and self._left.pop(name) is None

    def finish(self) -> None:
        if self._left:
            raise FileError("", f"there is an unknown field {reprlib.repr(next(iter(self._left)))}")

    def flag(self, name: str, default: bool | None = None) -> bool:
        return bool(self.take(name, bool)) if default is None or name in self._left else default

    def text(self, name: str) -> str:
        value: str = self.take(name, str)
        require(len(value) <= FILE_TEXT, f"'{name}' is past the limit of {FILE_TEXT} characters")
        return value

    def choice(self, name: str, options: Collection[str]) -> str:
        value = self.text(name)
        if value not in options:
            raise FileError("", f"'{name}' is {reprlib.repr(value)}, but should be one of {', '.join(options)}")
        return value

    def integer(self, name: str, low: int = 0, high: int = FILE_ELEMENTS) -> int:
        return _within(name, self.take(name, int), low, high)

    def integers(self, name: str, count: int | None = None, low: int = 0, high: int = FILE_ELEMENTS) -> Shape:
        values = self.take(name, list)
        require(len(values) <= FILE_AXES, f"'{name}' has {len(values)} entries, and the limit is {FILE_AXES}")
        require(count in (None, len(values)), f"'{name}' has {len(values)} entries, but should have {count}")
        return tuple([_within(name, value, low, high) for value in values])

    def axis(self, x: Node) -> int:
        return self.integer("axis", 0, x.ndim - 1)

    def axes(self, name: str, rank: int) -> Shape:
        axes = self.integers(name, None, 0, rank - 1)
        require(len(set(axes)) == len(axes), f"'{name}' has an axis twice")
        return axes

    def shape(self) -> Shape:
        require_size(shape := self.integers("shape"))
        return shape

    def dtype(self) -> DType:
        return dtypes.canonical(self.choice("dtype", DTYPES))

    def body(self, name: str) -> Callable[[Nodes], list[Node]]:
        """A nested tape, as a function of its inputs."""
        assert self._read_body is not None
        return partial(self._read_body, self.take(name, dict))


def _within(name: str, value: Any, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise FileError("", f"'{name}' has {reprlib.repr(value)}, outside the limits of {low} and {high}")
    return value
