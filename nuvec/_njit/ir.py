"""Programs in SSA form with structured control flow, and their builder.

Pure ops have the names of `nuvec._core.scalar.code` or of C's math library. The others:

accumulate  a sum whose terms may be added in any order
scale       args: a derivative, a slope. A structural zero (-0.0, see `primitives.zeros`) stays one, whatever the slope
both        the product of two derivatives, either of which may be a structural zero
polygamma   detail: the order
load store  args: a pointer, a position, and what to store
add_to      likewise, and adds to what is there
alloc       args: a count, and the earlier results of this op that may still be in use. Its memory is reused, but not
            freed before the program ends. With a detail of True, new memory holds structural zeros
grow        args: a list, the count that it must hold; detail as for alloc
call        a function that only Numba can compile; detail: an `Opaque`
fail        ends the program; detail: a `Failure`
push pop    the tape; a pop's detail is its push
if          args: a condition. Each of its two blocks gives the results
loop        args: the most trips, and the first carries. Its block goes from (trip, *carries) to (stop, *carries), and
            the results are (trips made, *carries)
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from nuvec._core.base.dtypes import DType, NumpyArray, bool_, int64
from nuvec._core.base.errors import Error, Failure, InvalidValueError

Operand: TypeAlias = "Value | float"
ENDLESS = 2**63 - 1
COMPARISONS = ("lt", "le", "eq", "ne")
_OPERATORS = {"and": "and_", "or": "or_", "not": "invert", "div": "truediv", "shl": "lshift", "shr": "rshift"}
_EXACT: dict[str, Callable[..., Any]] = {
    name: getattr(operator, _OPERATORS.get(name, name))
    for name in (*COMPARISONS, *_OPERATORS, "add", "sub", "mul", "neg", "xor", "abs")
}
_EXACT |= {name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint", "sqrt")}
_EXACT |= {"rem": np.fmod, "quot": lambda a, b: (a - np.fmod(a, b)) // b, "cast": lambda x: x}
_EXACT["select"] = lambda condition, a, b: a if condition else b


class Unsupported(Exception):
    """What a function does that has no program, and the user's line."""

    def __init__(self, what: str, line: str = "") -> None:
        self.what, self.line = what, line


class Kind(NamedTuple):
    dtype: DType
    holder: str = ""  # "pointer" or "list", for memory that holds such elements


INDEX, FLAG = Kind(int64), Kind(bool_)


def _binary(name: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        pair = self, self.like(other)
        return self.builder.apply(name, *(pair[::-1] if swapped else pair))

    return apply


@attrs.define(eq=False, repr=False)
class Value:
    """A constant has a `number` and no `block`. Python's operators need operands of one dtype."""

    builder: Builder
    kind: Kind
    block: Block | None = None
    op: Op | None = None  # None for a constant or a block's parameter
    number: Any = None
    is_undefined: bool = False  # stands for a variable that has not been assigned
    least: int | None = None  # a lower bound, unless an integer overflows, so good for indices alone
    name: str = ""

    @property
    def dtype(self) -> DType:
        return self.kind.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.builder.const(other, self.dtype)

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_binary(name, True) for name in ("add", "sub", "mul", "div"))
    __and__, __or__, __xor__, __lt__, __le__, eq, ne = map(_binary, ("and", "or", "xor", *COMPARISONS))
    __gt__, __ge__, quot, rem = _binary("lt", True), _binary("le", True), _binary("quot"), _binary("rem")

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __invert__(self) -> Value:
        return self.apply("not")

    def apply(self, name: str, *others: Operand, detail: Any = None) -> Value:
        return self.builder.apply(name, self, *map(self.like, others), detail=detail)

    def cast(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return self.ne(0) if dtype == bool_ else self.builder.apply("cast", self, detail=dtype)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        model = next((x for x in (if_true, if_false) if isinstance(x, Value)), self.builder.const(0))
        return self.builder.apply("select", self, model.like(if_true), model.like(if_false))

    def min(self, other: Operand) -> Value:
        return (self > other).select(other, self)

    def max(self, other: Operand) -> Value:
        return (self < other).select(other, self)

    def at_least(self, least: int) -> Value:
        self.least = least if self.least is None else max(least, self.least)
        return self

    @property
    def is_natural(self) -> bool:
        return self.least is not None and self.least >= 0


@attrs.define(eq=False, repr=False)
class Op:
    name: str
    args: list[Value]
    results: list[Value]
    detail: Any = None
    blocks: Sequence[Block] = ()
    line: str = ""


@attrs.define(eq=False, repr=False)
class Block:
    params: list[Value] = attrs.Factory(list)
    ops: list[Op] = attrs.Factory(list)
    results: list[Value] = attrs.Factory(list)

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


class Buffer(NamedTuple):
    """Dense memory that a program is given."""

    pointer: Value
    shape: Sequence[Value]


@attrs.define(eq=False)
class Program:
    """Inputs are never written. Each element of an output is written once, and never read."""

    builder: Builder
    extents: list[Value]  # of the inputs and then the outputs of the user's function, in all its derivatives too
    inputs: list[Buffer]
    outputs: list[Buffer]

    @property
    def body(self) -> Block:
        return self.builder.body


def evaluate(name: str, dtype: DType, numbers: Sequence[Any]) -> Any:
    """A pure op on NumPy's scalars, or None unless every machine gives the same."""
    if name not in _EXACT:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_EXACT[name](*numbers)).astype(dtype)[()]


class Builder:
    """Appends ops to the innermost open block. It folds constants and repeats no pure op."""

    def __init__(self, name: str) -> None:
        self.name, self.line, self.body = name, "", Block()
        self.tables: list[tuple[Buffer, NumpyArray]] = []  # the global arrays that the program reads
        self.functions: dict[Any, Any] = {}  # the typed IR of those that have been read into it
        self._open: list[tuple[Block, dict[Any, Value]]] = [(self.body, {})]
        self.depth = 0  # of the loops that are being built
        self._epoch = 0  # loads of one epoch see the same memory
        self._constants: dict[tuple[DType, bytes], Value] = {}

    @property
    def current(self) -> Block:
        return self._open[-1][0]

    def const(self, number: Any, dtype: DType = int64) -> Value:
        number = np.asarray(number).astype(dtype)[()]
        if (key := (dtype, number.tobytes())) not in self._constants:
            least = int(number) if dtype.kind in "iu" else None
            self._constants[key] = Value(self, Kind(dtype), number=number, least=least)
        return self._constants[key]

    def undefined(self, kind: Kind) -> Value:
        return Value(self, kind, number=kind.dtype.type(0), is_undefined=True)

    def parameter(self, kind: Kind, name: str = "") -> Value:
        self.current.params.append(Value(self, kind, self.current, name=name))
        return self.current.params[-1]

    def table(self, content: NumpyArray) -> Value:
        pointer = Value(self, Kind(content.dtype, "pointer"), self.body)
        self.tables.append((Buffer(pointer, [self.const(content.size)]), content))
        return pointer

    def emit(
        self, name: str, args: Sequence[Value], kinds: Sequence[Kind], detail: Any = None, blocks: Sequence[Block] = ()
    ) -> Op:
        if not all(map(self.sees, args)):
            raise Unsupported("an iterator or a slice that is made in one branch and used outside it")
        op = Op(name, [*args], [], detail, blocks, self.line)
        op.results = [Value(self, kind, self.current, op) for kind in kinds]
        self.current.ops.append(op)
        self._epoch += name in ("store", "add_to", "grow", "call")
        return op

    def sees(self, value: Value) -> bool:
        return value.block is None or any(value.block is block for block, _ in self._open)

    def apply(self, name: str, *args: Value, detail: Any = None) -> Value:
        kind = FLAG if name in COMPARISONS else Kind(detail) if name == "cast" else args[name == "select"].kind
        if (simpler := self._simplified(name, args, kind)) is not None:
            return simpler
        return self._once(name, args, kind, detail)

    def _once(self, name: str, args: Sequence[Value], kind: Kind, detail: Any) -> Value:
        key = name, args, self._epoch if name == "load" else detail
        if (result := next((known[key] for _, known in self._open if key in known), None)) is None:
            result = self._open[-1][1][key] = self.emit(name, args, [kind], detail).results[0]
            result.least = _least(name, args) if kind == INDEX else None
        return result

    def _simplified(self, name: str, args: Sequence[Value], kind: Kind) -> Value | None:
        a, b = args[0], args[-1]
        if name == "select":
            return self._selected(*args)
        if (
            all(x.block is None for x in args)
            and (x := evaluate(name, kind.dtype, [x.number for x in args])) is not None
        ):
            return self.const(x, kind.dtype)
        if a is b and not a.is_float and name in (*COMPARISONS, "sub"):
            return self.const(name in ("le", "eq"), kind.dtype)
        if name in ("scale", "both") and is_structural(a):
            return a
        for x, other in ((a, b), (b, a))[: 1 + (name in ("add", "accumulate", "mul", "and", "or"))]:
            if other.block is not None:
                continue
            if name in ("mul", "div", "scale", "quot") and other.number == 1:
                return x
            if name in ("add", "accumulate") and is_structural(other):
                return x
            if name in ("add", "sub", "mul") and not x.is_float and other.number == 0:
                return other if name == "mul" else x
            if name in ("and", "or") and kind == FLAG:
                return x if other.number == (name == "and") else other
        return None

    def _selected(self, condition: Value, a: Value, b: Value) -> Value | None:
        if condition.block is None:
            return a if condition.number else b
        if a is b or b.is_undefined or a.is_undefined:
            return b if a.is_undefined else a
        if a.kind == FLAG and a.block is b.block is None:
            return condition if a.number else ~condition
        return None

    def load(self, pointer: Value, position: Operand) -> Value:
        return self._once("load", (pointer, self.const(0).like(position)), Kind(pointer.dtype), None)

    def store(self, pointer: Value, position: Operand, value: Value) -> None:
        self.emit("store", [pointer, self.const(0).like(position), value.cast(pointer.dtype)], [])

    def alloc(self, dtype: DType, count: Operand, holder: str = "pointer", *, marked: bool = False) -> Value:
        return self.emit("alloc", [self.const(0).like(count)], [Kind(dtype, holder)], marked).results[0]

    def fail(self, problem: str, kind: type[Error] = InvalidValueError) -> None:
        self.emit("fail", [], [], Failure(kind, self.name, problem.replace("{}", "{ }"), self.line or None))

    def fail_if(self, condition: Value, problem: str, kind: type[Error] = InvalidValueError) -> None:
        self.when(condition, lambda: self.fail(problem, kind))

    @contextmanager
    def block(self) -> Iterator[Block]:
        self._open.append((Block(), {}))
        try:
            yield self.current
        finally:
            self._open.pop()

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Appends to an enclosing block, and so before the op that is being built in it."""
        outer = self._open
        self._open = outer[: 1 + next(depth for depth, (own, _) in enumerate(outer) if own is block)]
        self._epoch += 1
        try:
            yield
        finally:
            self._open, self._epoch = outer, self._epoch + 1

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Takes its ops back if it raises `Unsupported`."""
        (block, known), count = self._open[-1], len(self.current.ops)
        before = dict(known)
        try:
            yield
        except Unsupported:
            del block.ops[count:]
            self._open[-1] = block, before
            raise

    def join(self, condition: Value, then: Block, otherwise: Block) -> list[Value]:
        """The results of one of two finished blocks. A pair that is known outside them is selected."""
        pairs = list(zip(then.results, otherwise.results, strict=True))
        is_inner = [a.block is then or b.block is otherwise for a, b in pairs]
        then.results, otherwise.results = ([p[side] for p, own in zip(pairs, is_inner) if own] for side in (0, 1))  # noqa: B905
        inner: Iterator[Value] = iter(())
        if then.ops or otherwise.ops:
            inner = iter(self.emit("if", [condition], [x.kind for x in then.results], None, (then, otherwise)).results)
        return [next(inner) if own else condition.select(*pair) for pair, own in zip(pairs, is_inner, strict=True)]

    def branch(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        if condition.block is None:
            return [*(then if condition.number else otherwise)()]
        blocks = []
        for side in (then, otherwise):
            with self.block() as block:
                block.results = [*side()]
            blocks.append(block)
        return self.join(condition, *blocks)

    def when(self, condition: Value, body: Callable[[], object]) -> None:
        self.branch(condition, lambda: (body(), ())[1], tuple)

    def loop(
        self, count: Value, carries: Sequence[Value], body: Callable[[Value, list[Value]], Sequence[Value]]
    ) -> list[Value]:
        """As the op. The count is not negative."""
        with self.block() as block:
            trip, params = self.parameter(INDEX).at_least(0), [self.parameter(x.kind, x.name) for x in carries]
            self.depth, self._epoch = self.depth + 1, self._epoch + 1
            try:
                block.results = [*body(trip, params)]
            finally:
                self.depth -= 1
        results = self.emit("loop", [count, *carries], [INDEX, *(x.kind for x in carries)], None, (block,)).results
        is_fixed = [
            x is first or x is param for x, first, param in zip(block.results[1:], carries, params, strict=True)
        ]
        finals = [first if fixed else x for first, fixed, x in zip(carries, is_fixed, results[1:], strict=True)]
        return [results[0] if may_stop(block) else count, *finals]

    def fold(
        self, count: Value, carries: Sequence[Value], body: Callable[[Value, list[Value]], Sequence[Value]]
    ) -> list[Value]:
        """A loop that makes all its trips. Its body, like it, gives the carries."""
        return self.loop(count, carries, lambda trip, own: [self.const(False, bool_), *body(trip, own)])[1:]

    def each(self, count: Value, body: Callable[[Value], object]) -> None:
        self.fold(count, [], lambda trip, _: (body(trip), ())[1])


def may_stop(loop_body: Block) -> bool:
    return loop_body.results[0].block is not None or bool(loop_body.results[0].number)


def is_structural(x: Value) -> bool:
    return x.block is None and x.is_float and x.number == 0 and bool(np.signbit(x.number))


def _least(name: str, args: Sequence[Value]) -> int | None:
    a, b = args[-2 if len(args) > 1 else 0].least, args[-1].least
    if name == "sub" and a is not None and args[1].block is None:
        return a - int(args[1].number)
    if a is None or b is None:
        return None
    if name in ("add", "select"):
        return a + b if name == "add" else min(a, b)
    return 0 if name in ("mul", "quot", "rem") and a >= 0 and b >= 0 else None
