"""The loop language: what the compiler hands to a back end.

A kernel is scalar code (see `scalar.code`) that runs at each point of a domain, with these further instructions.
An offset is an int64 count of elements that is added to the operand's place for the point.

    load      args: () or (offset,); attr: the operand's number
    store     args: (value,) or (value, offset); attr: the operand's number
    position  the operand's place itself, as int64: an iota or a run-time integer; attr: the operand's number
    check     args: (valid, culprit, number): where not valid, the call fails with `Plan.failures[number - 1]`
    reduce    args: (value,); attr: sum, prod, max or min, in the order of `nuvec._core.scalar.orders`

A kernel's mode says how the points relate:

    map      They are independent. At one point all loads come before all stores, so a kernel may work in place.
    rows     `reduce` runs along the last axis, and gives every point of the row the result. A store whose operand
             does not move along the last axis happens once a row.
    columns  Each `reduce` runs along the last axis but one, and its result is stored. None needs another's.
    ordered  A scatter. Points may touch one place, so the first `ordered_axes` axes must run in order.
    serial   The domain has one axis of independent tasks, and the code has variables and control flow:
             `variable` (initial), `get` (variable), `set` (variable, value), `if` (condition) ... `end`,
             `loop` ... `exit_unless` (condition) ... `end`. A failed check ends the task.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from nuvec._core.base.dtypes import DType
from nuvec._core.base.errors import Failure
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.control.user_kernel import Derivative, UserKernel
from nuvec._core.graph.node import Type
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.tape import Tape
from nuvec._core.scalar.code import Instr

Mode: TypeAlias = Literal["map", "rows", "columns", "ordered", "serial"]
Lines: TypeAlias = tuple[str, ...]  # of the user's source, for the profiler


@attrs.define(eq=False)
class Buffer:
    """Memory for `size` elements. `place` is an input's or output's number, or a byte offset in constants or arena.

    A fused buffer has no memory: its elements pass between a matmul and one of its launches.
    """

    dtype: DType
    size: int
    home: Literal["input", "output", "constants", "arena", "fused"] = "arena"
    place: int = 0
    merged_into: Buffer | None = None

    @property
    def root(self) -> Buffer:
        """The buffer that holds this one's elements, now that copies between them are gone."""
        buffer = self
        while buffer.merged_into is not None:
            buffer = buffer.merged_into
        return buffer

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class View(NamedTuple):
    buffer: Buffer
    layout: Layout

    @staticmethod
    def fresh(array_type: Type) -> View:
        return View(Buffer(array_type.dtype, array_type.size), Layout.dense(array_type.shape))

    def is_whole(self) -> bool:
        layout = self.layout
        return layout.offset == 0 and layout.is_dense() and layout.size == self.buffer.size


class Stride(IntEnum):
    ZERO = 0
    UNIT = 1
    ANY = 2


class Access(NamedTuple):
    """What a kernel's code assumes about one operand."""

    dtype: DType | None  # None for a position, which has no buffer
    inner: Stride  # along the last axis
    moves_outer: bool  # along any other


@attrs.frozen(cache_hash=True)
class Kernel:
    """Holds no sizes, so that many launches share its machine code."""

    mode: Mode
    rank: int
    accesses: tuple[Access, ...]
    code: tuple[Instr, ...]
    ordered_axes: int = 0

    @functools.cached_property  # attrs makes this one a slot, with no lock
    def accessed(self) -> list[list[int]]:
        """The operands that it loads, and those that it stores."""
        return [[instr.attr for instr in self.code if instr.op == op] for op in ("load", "store")]


class Operand(NamedTuple):
    buffer: Buffer | None
    strides: Shape
    offset: int

    def access(self) -> Access:
        inner = Stride.UNIT if self.strides[-1] == 1 else Stride.ANY if self.strides[-1] else Stride.ZERO
        return Access(self.buffer.dtype if self.buffer else None, inner, any(self.strides[:-1]))


class Launch(NamedTuple):
    kernel: Kernel
    extents: Shape  # none is zero
    operands: tuple[Operand, ...]
    ops: tuple[str, ...]  # for people
    trips: int = 1  # for a serial kernel, a guess at how often each task runs its code
    lines: Lines = ()


class Shift(NamedTuple):
    """Moves a view on by a run-time int64 times `stride` elements."""

    steps: View
    stride: int


class FusedMap(NamedTuple):
    """A map without checks that runs inside a matmul. One operand, which is dense, is a fused buffer.

    Its last `row_axes` axes make one row of that buffer, and no operand's last stride is other than 0 or 1.
    """

    launch: Launch
    row_axes: int


class Matmul(NamedTuple):
    """Gives what running the prologues, the product and the epilogue one after another would.

    A prologue stores a factor, whose matrices are windows of its rows; it gathers only whole rows. The epilogue loads
    the product, whose rows are its own, or its columns if they are single.
    """

    a: View
    b: View
    out: View  # dense
    fast: bool
    shifts: tuple[Sequence[Shift], ...] = ((), ())  # of `a` and of `b`
    prologues: tuple[FusedMap | None, ...] = (None, None)
    epilogue: FusedMap | None = None
    lines: Lines = ()

    @property
    def fused(self) -> tuple[FusedMap | None, ...]:
        return (*self.prologues, self.epilogue)


class CustomCall(NamedTuple):
    """An op with kernels of its own, in the module that `prim.kernels` names."""

    prim: Primitive
    params: tuple[Any, ...]
    inputs: Sequence[View]  # in any layout
    outputs: Sequence[View]  # dense
    lines: Lines = ()
    epilogue: FusedMap | None = None  # as a matmul's
    failures: Sequence[int] = ()  # the plan's number for each of `prim.failures`


class Repeat(NamedTuple):
    """Runs the body with the int64 `counter` at each value below `limit`.

    With `tasks`, which is then the limit, iterations may run at the same time if each has its own `private` buffers.
    """

    counter: View
    limit: View
    reverse: bool
    body: Sequence[Step]
    tasks: int = 0
    private: Collection[Buffer] = ()


class While(NamedTuple):
    flag: View  # the body updates it
    body: Sequence[Step]


class Branch(NamedTuple):
    flag: View
    if_true: Sequence[Step]
    if_false: Sequence[Step]


class Callback(NamedTuple):
    function: Callable[..., Any]  # takes NumPy arrays, and gives one for each output; with none, it may keep them
    inputs: Sequence[View]  # dense
    outputs: Sequence[View] = ()
    name: str = "callback"
    lines: Lines = ()


class Foreign(NamedTuple):
    """A user's kernel."""

    kernel: UserKernel | Derivative
    inputs: Sequence[View]  # dense
    outputs: Sequence[View]
    lines: Lines = ()


Work: TypeAlias = Launch | Matmul | CustomCall | Callback | Foreign
Step: TypeAlias = Work | Repeat | While | Branch


class Reuse(NamedTuple):
    """An output that must hold an input's elements when the plan starts. It may be that input's very memory.

    Each write to it first fills two further outputs: the elements that it overwrites, and then their flat places.
    """

    input: int
    output: int
    saved: Sequence[tuple[int, int]]  # the outputs with the places and with the elements, in the order of the writes


class Plan(NamedTuple):
    tape: Tape  # simplified
    steps: Sequence[Step]
    outputs: Sequence[Type]  # dense arrays for the caller to allocate
    results: Sequence[int]  # for each of the tape's outputs, its place among the inputs followed by `outputs`
    constants: bytes
    arena_bytes: int
    failures: Sequence[Failure]
    reuses: Sequence[Reuse] = ()
    # If rare code is left out: the plan with that of a subject, and the same outputs. A run that needs it starts again.
    completed: Callable[[str], Plan] | None = None


def bodies(step: Step) -> list[Sequence[Step]]:
    if isinstance(step, Branch):
        return [step.if_true, step.if_false]
    return [step.body] if isinstance(step, Repeat | While) else []


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in bodies(step):
            yield from all_steps(body)


def touched(step: Step) -> tuple[list[Buffer], list[Buffer]]:
    """The buffers that a step reads and writes, leaving its bodies aside."""
    reads: Sequence[View]
    writes: Sequence[View] = ()
    match step:
        case Launch(kernel=kernel, operands=operands):
            loaded, stored = kernel.accessed
            return [b for n in loaded if (b := operands[n].buffer)], [b for n in stored if (b := operands[n].buffer)]
        case Matmul():
            factors = [step.a, step.b, *(shift.steps for each in step.shifts for shift in each)]
            pairs = [([view.buffer for view in factors], [step.out.buffer])]
            pairs += [touched(fused.launch) for fused in step.fused if fused]
            read, written = (
                [b for each in side for b in each if b.home != "fused"] for side in zip(*pairs, strict=True)
            )
            return read, written
        case CustomCall(epilogue=FusedMap(launch=launch)):
            read, written = touched(launch)
            return [*(view.buffer for view in step.inputs), *(b for b in read if b.home != "fused")], written
        case Repeat():
            reads, writes = [step.limit], [step.counter]
        case While() | Branch():
            reads = [step.flag]
        case CustomCall() | Callback() | Foreign():
            reads, writes = step.inputs, step.outputs
    return [view.buffer for view in reads], [view.buffer for view in writes]
