"""The record that holds an op's rules side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import attrs

from nuvec._core.base.errors import Failure
from nuvec._core.graph.schema import OpSchema, register

if TYPE_CHECKING:
    from nuvec._core.base.layout import Layout
    from nuvec._core.graph.node import Node, Type
    from nuvec._core.graph.tape import Tape
    from nuvec._core.scalar.code import Scalar

Nodes: TypeAlias = Sequence["Node"]
Partials: TypeAlias = Sequence["Node | None"]  # tangents or cotangents; None is zero
MarkedPartials: TypeAlias = Sequence["Node | Marked | None"]
Flags: TypeAlias = Sequence[bool]
Pullback: TypeAlias = Callable[[MarkedPartials], MarkedPartials]

# How a derivative rule could turn a structural zero into NaN. A HARMLESS rule only moves it. A rule that MULTIPLIES
# has a slope that is finite for finite inputs. A STEEP one, such as sqrt's, can be infinite even then.
HARMLESS, MULTIPLIES, STEEP = range(3)
Needs: TypeAlias = Sequence[int]  # for each of some tangents or cotangents, the worst hazard that it goes on to meet


class Marked(NamedTuple):
    """A tangent or cotangent in which -0.0 is a structural zero: see `primitives.zeros`."""

    node: Node


class Applied(NamedTuple):
    """One use of a primitive, as its derivative rules see it."""

    inputs: Nodes
    outs: Nodes
    params: tuple[Any, ...]
    used: Flags = ()  # the results that the tape goes on to use
    needs: Needs = ()  # one for each derivative that the rule gives
    tape: Tape | None = None  # the tape that holds the op
    marks: Flags = ()  # for a vjp that takes no marks, the cotangents that had them

    @property
    def out(self) -> Node:
        return self.outs[0]


class Batched(NamedTuple):
    """One use of a primitive under `vmap`. Mapped inputs have the batch as their first axis."""

    inputs: Nodes
    mapped: Flags
    size: int
    params: tuple[Any, ...]
    types: Sequence[Type]  # of one example's results


class MultiBatch(NamedTuple):
    """What the batching rule of a `multi` primitive gives."""

    node: Node  # carries the op's effects
    results: Nodes
    mapped: Flags


@attrs.frozen(eq=False, repr=False)
class Primitive:
    """Shape rules are in the function that builds each primitive's node, next to its record.

    Rules of a `multi` primitive take and give a sequence where the others have one node. Without `jvp`, no derivative
    flows through the op.
    """

    name: str
    multi: bool = False
    scalar: Callable[..., Scalar] | None = None  # (*elements, *params), for an element-wise op
    view: Callable[..., Layout | None] | None = None  # (layout, result shape, *params), for an op that moves nothing
    # A ufunc, or (result type, *values, *params). Only where NumPy gives exactly our bits.
    numpy: Callable[..., Any] | None = None
    # (result types, *values, *params) to a sequence of NumPy arrays, for an op that a library computes on the host.
    host: Callable[..., Sequence[Any]] | None = None
    # (inputs, *params) to the results, from other primitives. It gives None where `kernels` are to be used.
    expand: Callable[..., Nodes | None] | None = None
    widens: bool = True  # `expand` and `kernels` are given float32 for 16-bit floats; results are rounded once
    kernels: str | None = None  # the module of `nuvec._kernels` that computes the op, unless a back end has its own
    algorithm: Any = None  # for an op on each small matrix of a batch: see `nuvec._compiler.workspace`
    # What its kernels may report, from (the first input's shape, *params).
    failures: Callable[..., Sequence[Failure]] = lambda shape, *params: [x for x in params if isinstance(x, Failure)]
    has_dense_inputs: bool = False  # its kernels know no strides
    overwrites: bool = False  # its kernels turn a copy of the first input into the first result
    jvp: Callable[[Applied, Any], Any] | None = None
    vjp: Callable[[Applied, Any, Flags], Sequence[Any]] | None = None  # the flags say which cotangents are wanted
    # Instead of `vjp`: redoes the op so that it saves what its pullback needs.
    linearize: Callable[[Applied, Flags], tuple[Nodes, Pullback]] | None = None
    takes_marks: bool = False  # the derivative rules take and give `Marked` arrays as well as nodes
    hazard: int | Callable[..., int] = HARMLESS  # or a function of the params
    batch: Callable[[Batched], Any] | None = None
    is_source: bool = False  # needs no inputs and next to no time, so every tape gets its own
    costly: bool = False  # worth storing rather than recomputing
    inlined: bool = False  # stands for the tape in params[0]
    once: bool = False  # an effect with results, which no transform may compute again: see `control.once`
    schema: OpSchema | None = None  # how graph files hold it
    is_identity: bool = False  # graph files leave it out: it gives its input, if perhaps on another device
    unsaved_as: str = ""  # what to call it in the error, if graph files cannot hold it

    def __attrs_post_init__(self) -> None:
        if self.schema is not None:
            register(self.schema)

    def describe(self, params: tuple[Any, ...]) -> str:
        """The op's name for users: a reduction goes by its kind."""
        return str(params[0]) if self.name in ("reduce", "small_op") else self.name

    def __repr__(self) -> str:
        return self.name
