"""A small builder for LLVM IR text with explicit vectors and structured control flow."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeAlias

BYTES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "bfloat": 2, "float": 4, "double": 8, "ptr": 8}
_FLOATS = {"float": "f32", "double": "f64"}

Operand: TypeAlias = "Value | float"


def _vector(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def _number_text(number: float, element: str) -> str:
    if element in _FLOATS:
        return "0x" + struct.pack(">d", number).hex()  # a float constant is spelled as the double it equals
    return "null" if element == "ptr" else str(int(number) & 1 if element == "i1" else int(number))


@lru_cache(256)
def _vector_text(element: str, *numbers: int) -> str:
    return f"<{', '.join([f'{element} {_number_text(number, element)}' for number in numbers])}>"


def _arithmetic(integer_op: str, float_op: str = "") -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        return self.binary(float_op if self.is_float else integer_op, other)

    return apply


def _comparison(integer_test: str, float_test: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        return self.compare(float_test if self.is_float else integer_test, other)

    return apply


class Value:
    """A scalar (`lanes` is 0) or a vector. Operators treat integers as signed; `pointer + n` moves n bytes."""

    __slots__ = ("element", "fn", "lanes", "name", "type")

    def __init__(self, fn: Function, element: str, lanes: int, name: str) -> None:
        self.fn, self.element, self.lanes, self.name = fn, element, lanes, name
        self.type = _vector(element, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("generated code cannot branch in Python; use Function.when")

    @property
    def is_float(self) -> bool:
        return self.element in _FLOATS

    @property
    def suffix(self) -> str:
        """How intrinsics spell this type."""
        element = "p0" if self.element == "ptr" else _FLOATS.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.fn.const(other, self.element, self.lanes)

    def paired(self, other: Operand) -> tuple[Value, Value]:
        second = self.like(other)
        lanes = max(self.lanes, second.lanes)
        return self.splat(lanes), second.splat(lanes)

    def binary(self, op: str, other: Operand) -> Value:
        a, b = self.paired(other)
        return self.fn.assign(f"{op} {a}, {b.name}", a.element, a.lanes)

    def compare(self, test: str, other: Operand) -> Value:
        a, b = self.paired(other)
        return self.fn.assign(f"{'fcmp' if a.is_float else 'icmp'} {test} {a}, {b.name}", "i1", a.lanes)

    def __add__(self, other: Operand) -> Value:
        if self.element == "ptr":
            return self.at(other, "i8")
        return self.binary("fadd" if self.is_float else "add", other)

    __sub__, __mul__ = _arithmetic("sub", "fsub"), _arithmetic("mul", "fmul")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # for counts, which are never negative
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    eq, ne = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __invert__(self) -> Value:
        return self ^ -1

    def min(self, other: Operand) -> Value:
        return (self < other).select(self, other)

    def max(self, other: Operand) -> Value:
        return (self > other).select(self, other)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        model = next((x for x in (if_true, if_false) if isinstance(x, Value)), self.fn.const(0))
        a, b = model.like(if_true).paired(model.like(if_false))
        lanes = max(a.lanes, self.lanes)
        return self.fn.assign(f"select {self}, {a.splat(lanes)}, {b.splat(lanes)}", a.element, lanes)

    def convert(self, op: str, element: str) -> Value:
        return self.fn.assign(f"{op} {self} to {_vector(element, self.lanes)}", element, self.lanes)

    def reinterpret(self, element: str) -> Value:
        """The bytes of a vector, as lanes of another size."""
        lanes = self.lanes * BYTES[self.element] // BYTES[element]
        return self.fn.assign(f"bitcast {self} to {_vector(element, lanes)}", element, lanes)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """Call `llvm.<name>`, whose arguments and result have one type. Integers have an fma too, which wraps."""
        if name == "fma" and not self.is_float:
            return self * others[0] + others[1]
        args = [self, *map(self.like, others)]
        lanes = max(arg.lanes for arg in args)
        args = [arg.splat(lanes) for arg in args]
        return self.fn.call(f"llvm.{name}.{args[0].suffix}", args, self.element, lanes)

    def splat(self, lanes: int) -> Value:
        if self.lanes or not lanes:
            return self
        if not self.name.startswith("%"):
            return Value(self.fn, self.element, lanes, f"splat ({self})")
        single = self.fn.assign(f"insertelement <1 x {self.element}> poison, {self}, i32 0", self.element, 1)
        return single.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Lanes of this vector followed by those of `other`, in the order of `picks`."""
        second = f"{self.type} poison" if other is None else str(other)
        return self.fn.assign(
            f"shufflevector {self}, {second}, {self.fn.constants(picks, 'i32')}", self.element, len(picks)
        )

    def lane(self, index: Operand) -> Value:
        if not self.lanes:
            return self
        return self.fn.assign(f"extractelement {self}, {self.fn.integer(index)}", self.element)

    def any(self) -> Value:
        return self.fn.call(f"llvm.vector.reduce.or.{self.suffix}", [self], "i1") if self.lanes else self

    def at(self, index: Operand, element: str = "i64") -> Value:
        """The address of element `index` (a scalar or a vector) behind this pointer."""
        position = self.fn.integer(index)
        return self.fn.assign(f"getelementptr {element}, {self}, {position}", "ptr", max(self.lanes, position.lanes))

    def load(self, element: str = "i64", lanes: int = 0, mask: Value | None = None) -> Value:
        """Read from this pointer, or gather from this vector of pointers. Lanes outside `mask` are zero."""
        if mask is None and not self.lanes:
            return self.fn.assign(f"load {_vector(element, lanes)}, {self}, align {BYTES[element]}", element, lanes)
        zeros = self.fn.const(0, element, lanes)
        name = f"llvm.masked.{'gather' if self.lanes else 'load'}.{zeros.suffix}.{self.suffix}"
        return self.fn.call(name, [self, *self._access(element, lanes, mask), zeros], element, lanes)

    def store(self, value: Operand, mask: Value | None = None) -> None:
        """Write to this pointer, or scatter to this vector of pointers."""
        data = self.fn.integer(value)
        if mask is None and not self.lanes:
            self.fn.emit(f"store {data}, {self}, align {BYTES[data.element]}")
            return
        name = f"llvm.masked.{'scatter' if self.lanes else 'store'}.{data.suffix}.{self.suffix}"
        self.fn.call(name, [data, self, *self._access(data.element, data.lanes, mask)])

    def _access(self, element: str, lanes: int, mask: Value | None) -> list[Value]:
        return [self.fn.const(BYTES[element], "i32"), self.fn.const(1, "i1", lanes) if mask is None else mask]

    def prefetch(self, *, write: bool = False, locality: int = 3) -> None:
        self.fn.call("llvm.prefetch.p0", [self, *(self.fn.const(n, "i32") for n in (write, locality, 1))])

    def atomic_load(self) -> Value:
        return self.fn.assign(f"load atomic i64, {self} seq_cst, align 8", "i64")

    def atomic(self, op: str, value: Operand) -> Value:
        """Apply `op` (add, xchg, ...) to the word behind this pointer, and give its earlier value."""
        return self.fn.assign(f"atomicrmw {op} {self}, {self.fn.integer(value)} seq_cst", "i64")

    def compare_exchange(self, expected: Value, value: Value) -> Value:
        """Write the word behind this pointer if it is still as expected, and say whether it was."""
        pair = self.fn.assign(f"cmpxchg {self}, {expected}, {value} seq_cst seq_cst", "{ i64, i1 }")
        return self.fn.assign(f"extractvalue {pair}, 1", "i1")


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, fn: Function, initial: Value) -> None:
        self.element, self.lanes = initial.element, initial.lanes
        self.cell = fn.stack(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self.cell.load(self.element, self.lanes)

    def set(self, value: Operand) -> None:
        fn = self.cell.fn
        self.cell.store(
            value.splat(self.lanes) if isinstance(value, Value) else fn.const(value, self.element, self.lanes)
        )


class Function:
    def __init__(self, module: Module, name: str, params: Sequence[str], result: str, attributes: str) -> None:
        self.module, self.name, self.result, self.attributes = module, name, result, attributes
        self.params = [Value(self, element, 0, f"%p{position}") for position, element in enumerate(params)]
        self._cells: list[str] = []
        self._lines: list[str] = []
        self._names = 0
        self._exits: list[str] = []

    def __str__(self) -> str:
        head = f"define {self.result} @{self.name}({', '.join(map(str, self.params))}) nounwind {self.attributes} {{"
        return "\n".join(
            [head, *self._cells, *self._lines, "ret void" if self.result == "void" else "unreachable", "}"]
        )

    def _fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def assign(self, expression: str, element: str, lanes: int = 0) -> Value:
        name = "%" + self._fresh()
        self._lines.append(f"{name} = {expression}")
        return Value(self, element, lanes, name)

    def const(self, number: float, element: str = "i64", lanes: int = 0) -> Value:
        return Value(self, element, 0, _number_text(number, element)).splat(lanes)

    def constants(self, numbers: Sequence[int], element: str = "i64") -> Value:
        return Value(self, element, len(numbers), _vector_text(element, *numbers))

    def integer(self, value: Operand) -> Value:
        return value if isinstance(value, Value) else self.const(value)

    def first_lanes(self, count: Operand, lanes: int) -> Value:
        """The mask of the lanes below `count`."""
        limit = self.integer(count).min(lanes).convert("trunc", "i32")
        return self.constants(range(lanes), "i32") < limit

    def stack(self, llvm_type: str, *, cleared: bool = False) -> Value:
        """Memory for the whole call. If `cleared`, it is zeros when the call starts."""
        name = "%" + self._fresh()
        self._cells += [f"{name} = alloca {llvm_type}", *[f"store {llvm_type} zeroinitializer, ptr {name}"] * cleared]
        return Value(self, "ptr", 0, name)

    def variable(self, initial: Operand) -> Variable:
        return Variable(self, self.integer(initial))

    def call(self, target: str | Value, args: Sequence[Operand], result: str = "void", lanes: int = 0) -> Value:
        """Call a pointer, a function of this module, an intrinsic or an imported symbol."""
        values = [self.integer(arg) for arg in args]
        returned = _vector(result, lanes)
        if isinstance(target, str):
            self.module.declared[target] = f"declare {returned} @{target}({', '.join(v.type for v in values)})"
        text = (
            f"call {returned} {'@' + target if isinstance(target, str) else target.name}({', '.join(map(str, values))})"
        )
        if result != "void":
            return self.assign(text, result, lanes)
        self.emit(text)
        return self.const(0)

    def ret(self, value: Value | None = None) -> None:
        self.emit(f"ret {'void' if value is None else value}\n{self._fresh()}:")

    def jump(self, label: str) -> None:
        self.emit(f"br label %{label}\n{self._fresh()}:")

    def branch(self, condition: Value, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        first, second, after = self._fresh(), self._fresh(), self._fresh()
        self.emit(f"br {condition}, label %{first}, label %{second}\n{first}:")
        if_true()
        self.emit(f"br label %{after}\n{second}:")
        if_false()
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        taken, after = self._fresh(), self._fresh()
        self.emit(f"br {condition}, label %{taken}, label %{after}\n{taken}:")
        yield
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def forever(self) -> Iterator[None]:
        """A loop that ends at `leave_if`."""
        top, after = self._fresh(), self._fresh()
        self.emit(f"br label %{top}\n{top}:")
        self._exits.append(after)
        yield
        self._exits.pop()
        self.emit(f"br label %{top}\n{after}:")

    def leave_if(self, condition: Value) -> None:
        stay = self._fresh()
        self.emit(f"br {condition}, label %{self._exits[-1]}, label %{stay}\n{stay}:")

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.forever():
            index = counter.get()
            self.leave_if(index >= stop)
            yield index
            counter.set(index + step)


class Module:
    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.declared: dict[str, str] = {}
        self.callees: dict[str, Any] = {}  # the routines behind declared names, which are compiled on their own
        self.metadata: list[str] = []
        self.is_scalar = False  # its loops are left for LLVM to vectorise

    def function(self, name: str, params: Sequence[str], result: str = "void", attributes: str = "") -> Function:
        self.functions[name] = Function(self, name, params, result, attributes)
        return self.functions[name]

    def definitions(self) -> list[str]:
        return [str(function) for function in self.functions.values()]

    def __str__(self) -> str:
        imports = [text for name, text in self.declared.items() if name not in self.functions]
        return "\n".join([*imports, *self.definitions(), *self.metadata])
