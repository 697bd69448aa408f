"""Straight-line code on single elements. Every op is exact or exactly rounded, so all devices agree on its bits.

add sub mul neg       floats; integers, which wrap
div sqrt fma abs      floats
floor ceil rint trunc floats; rint rounds ties to even
quot                  integers, towards zero; the divisor is not 0, nor -1 under the smallest integer
rem                   the remainder of quot; for floats C's fmod
eq ne lt le           give bool; with a NaN only ne is true
and or xor not        bool and integers
shl shr               integers, by 0 to bits - 1; shr keeps the sign of signed types
select                args: condition, if true, if false
cast                  rounds to nearest; float to integer truncates and must be in range; never to bool
bitcast               between types of one size
literal               attr: the bit pattern
rare                  args: condition, usual value, inputs; attr: instructions that give the value where the
                      condition holds. They read `argument` (attr: its position) and end with `result`.
builtin               args: inputs; attr: a `Builtin`, whose recipe a back end may replace by one machine instruction
call                  args: inputs; attr: instructions, as for `rare`

Nested instructions may have the variables, branches and loops of a serial kernel (see `nuvec._compiler.language`), and
`any`, which says whether some lane is true. `lazily` and `repeated` write them, so that no lane depends on another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar, cast

from nuvec._core.base.dtypes import DType, bool_, int32, to_bits

EFFECTS = ("variable", "get", "set", "exit_unless")  # of a nested function, besides its blocks


class Instr(NamedTuple):
    op: str
    dtype: DType
    args: tuple[int, ...] = ()  # positions of earlier instructions
    attr: Any = None


Function: TypeAlias = tuple[Instr, ...]  # it reads `argument`s and ends with a `result`


class Builtin(NamedTuple):
    name: str
    recipe: Function


class Code:
    """A growing list of instructions, in which a pure instruction is never repeated."""

    def __init__(self) -> None:
        self.instrs: list[Instr] = []
        self.known: dict[Instr, Scalar] = {}

    def pure(self, op: str, dtype: DType, args: Sequence[Scalar] = (), attr: Any = None) -> Scalar:
        instr = Instr(op, dtype, tuple([arg.index for arg in args]), attr)
        if (result := self.known.get(instr)) is None:
            result = self.known[instr] = self.effect(op, dtype, args, attr)
        return result

    def effect(self, op: str, dtype: DType = bool_, args: Sequence[Scalar] = (), attr: Any = None) -> Scalar:
        self.instrs.append(Instr(op, dtype, tuple([arg.index for arg in args]), attr))
        return Scalar(self, len(self.instrs) - 1, dtype)

    def literal(self, value: Any, dtype: DType) -> Scalar:
        return self.pure("literal", dtype, (), to_bits(value, dtype))

    @contextmanager
    def block(self, op: str, *args: Scalar) -> Iterator[None]:
        """A branch or a loop of a kernel. What is computed inside is unknown afterwards."""
        known = len(self.known)
        self.effect(op, args=args)
        yield
        self.effect("end")
        while len(self.known) > known:
            self.known.popitem()


Operand: TypeAlias = "Scalar | float"
T = TypeVar("T")
S = TypeVar("S", bound="Scalar")  # the builder of kernels has values of its own, with lanes


def _operator(op: str, *, swap: bool = False, compares: bool = False) -> Callable[[S, Operand], S]:
    def apply(self: Any, other: Operand) -> Any:
        args = (self.like(other), self) if swap else (self, self.like(other))
        return self.code.pure(op, bool_ if compares else self.dtype, args)

    return apply


class Scalar:
    """The result of one instruction. Operators append instructions; Python numbers take the other side's dtype."""

    __slots__ = ("code", "dtype", "index")

    def __init__(self, code: Code, index: int, dtype: DType) -> None:
        self.code, self.index, self.dtype = code, index, dtype

    def like(self, value: Operand) -> Self:
        if not isinstance(value, Scalar):
            return cast(Self, self.code.literal(value, self.dtype))
        if value.dtype is not self.dtype:
            raise TypeError(f"scalar code mixes {self.dtype} and {value.dtype}")
        return cast(Self, value)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt", compares=True), _operator("lt", swap=True, compares=True)
    __le__, __ge__ = _operator("le", compares=True), _operator("le", swap=True, compares=True)
    eq, ne = _operator("eq", compares=True), _operator("ne", compares=True)
    quot, rem = _operator("quot"), _operator("rem")

    def unary(self, op: str) -> Self:
        return cast(Self, self.code.pure(op, self.dtype, (self,)))

    def __neg__(self) -> Self:
        return self.unary("neg")

    def __abs__(self) -> Self:
        return self.unary("abs")

    def __invert__(self) -> Self:
        return self.unary("not")

    def __bool__(self) -> bool:
        raise TypeError("scalar code cannot branch in Python; use select")

    def cast(self, dtype: DType) -> Self:
        return self if dtype is self.dtype else cast(Self, self.code.pure("cast", dtype, (self,)))

    def bitcast(self, dtype: DType) -> Self:
        return self if dtype is self.dtype else cast(Self, self.code.pure("bitcast", dtype, (self,)))


def _typed(*operands: Operand) -> list[Scalar]:
    model = next(operand for operand in operands if isinstance(operand, Scalar))
    return [model.like(operand) for operand in operands]


def fma(a: S | float, b: S | float, c: S | float) -> S:
    """`a * b + c`, rounded once. Integers wrap."""
    args = _typed(a, b, c)
    if args[0].dtype.kind != "f":
        return cast(S, args[0] * args[1] + args[2])
    return cast(S, args[0].code.pure("fma", args[0].dtype, args))


def select(condition: S, if_true: Operand, if_false: Operand) -> S:
    args = _typed(if_true, if_false)
    return cast(S, condition.code.pure("select", args[0].dtype, (condition, *args)))


def rarely(condition: Scalar, compute: Callable[..., Scalar], inputs: Sequence[Scalar], usual: Scalar) -> Scalar:
    """`select(condition, compute(*inputs), usual)`, where `compute` is skipped unless some lane needs it."""
    recipe = function_of(lambda *arguments: usual.like(compute(*arguments)), [x.dtype for x in inputs])
    return condition.code.pure("rare", usual.dtype, (condition, usual, *inputs), recipe)


def builtin(name: str, compute: Callable[[Scalar], Scalar], dtype: DType) -> Callable[[Scalar], Scalar]:
    """`compute` on a `dtype`, under a name by which a back end can tell that its hardware gives the same bits."""
    known = Builtin(name, function_of(compute, [dtype]))
    return lambda x: x.code.pure("builtin", known.recipe[-1].dtype, (x,), known)


def call(function: Function, inputs: Sequence[Scalar]) -> Scalar:
    return inputs[0].code.pure("call", function[-1].dtype, inputs, function)


def lazily(condition: Scalar, compute: Callable[[], Scalar], otherwise: Scalar) -> Scalar:
    """`select(condition, compute(), otherwise)` as a branch, which only a nested function may hold."""
    code, dtype = condition.code, otherwise.dtype
    cell = code.effect("variable", dtype, [otherwise])
    with code.block("if", condition.unary("any")):
        code.effect("set", dtype, [cell, select(condition, compute(), otherwise)])
    return code.effect("get", dtype, [cell])


def repeated(step: Callable[..., Sequence[Scalar]], goes_on: Scalar, result: Scalar, *state: Scalar) -> Scalar:
    """A loop, for a nested function. `step` takes n = 1, 2, ..., the result and the state, and gives whether its lane
    `goes_on`, and the next result and state.
    """
    code = result.code
    cells = [code.effect("variable", x.dtype, [x]) for x in (code.literal(1, int32), goes_on, result, *state)]
    with code.block("loop"):
        count, goes_on, result, *before = (code.effect("get", cell.dtype, [cell]) for cell in cells)
        code.effect("exit_unless", args=[goes_on.unary("any")])
        still, stepped, *after = step(count.cast(result.dtype), result, *before)
        for cell, x in zip(cells, (count + 1, goes_on & still, select(goes_on, stepped, result), *after), strict=True):
            code.effect("set", x.dtype, [cell, x])
    return code.effect("get", result.dtype, [cells[2]])


def interpret(
    function: Sequence[Instr],
    inputs: Sequence[T],
    emit: Callable[[Instr, list[T]], Any],
    block: Callable[..., AbstractContextManager[None]],
) -> T:
    """The result, given the value of each instruction by `emit`. `block(op, *args)` opens a branch or a loop."""
    values, blocks = list[Any](), list[ExitStack]()
    for instr in function[:-1]:
        args, value = [values[a] for a in instr.args], None
        if instr.op in ("if", "loop"):
            blocks.append(ExitStack())
            blocks[-1].enter_context(block(instr.op, *args))
        elif instr.op == "end":
            blocks.pop().close()
        else:
            value = inputs[instr.attr] if instr.op == "argument" else emit(instr, args)
        values.append(value)
    return cast(T, values[function[-1].args[0]])


def written_out(code: Sequence[Instr]) -> int:
    """How many instructions there are, with those of calls."""
    return sum(written_out(instr.attr) if instr.op == "call" else 1 for instr in code)


def function_of(compute: Callable[..., Scalar], dtypes: Sequence[DType]) -> Function:
    code = Code()
    result = compute(*(code.pure("argument", dtype, (), position) for position, dtype in enumerate(dtypes)))
    code.effect("result", result.dtype, (result,))
    return tuple(code.instrs)
