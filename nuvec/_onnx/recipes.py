"""An element-wise op as ONNX's ops on whole tensors: its own op where that is as good, else its scalar recipe."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from typing import Any

from nuvec._core.base.dtypes import DType, bool_, canonical, float32, float64, from_bits, int64
from nuvec._core.graph.primitive import Primitive
from nuvec._core.scalar.code import Function, Instr, function_of, interpret
from nuvec._core.scalar.float_tools import LOG_2, LOG_10
from nuvec._onnx.builder import Builder, Value

# Its parts. The first two have 33 bits, so that their products with integers below 2**20 are exact.
_HALF_PI = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21


def elementwise(prim: Primitive, params: tuple[Any, ...], inputs: Sequence[Value]) -> Value:
    name, dtype = prim.schema.name if prim.schema else "", inputs[0].dtype
    if dtype.kind == "f" and (spelled := _ON_FLOATS.get(name) or (dtype is float32 and _ON_FLOAT32.get(name))):
        return inputs[0].op(spelled, *inputs[1:]) if isinstance(spelled, str) else spelled(*inputs)
    return run_recipe(_recipe(prim, params, tuple(x.dtype for x in inputs)), inputs)


@lru_cache(1024)
def _recipe(prim: Primitive, params: tuple[Any, ...], dtypes: tuple[DType, ...]) -> Function:
    scalar = prim.scalar
    assert scalar is not None
    return function_of(lambda *elements: scalar(*elements, *params), dtypes)


def _in_float64(formula: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *inputs: formula(*(x.cast(float64) for x in inputs)).cast(float32)


def _log1p(x: Value) -> Value:
    return (abs(x) < 1e-8).where(x, (x + 1).op("Log"))


def _log_add_exp(a: Value, b: Value) -> Value:
    return a.op("Max", b) + _log1p((-a.eq(b).where(0, abs(a - b))).op("Exp"))


def _sigmoid(x: Value) -> Value:
    """ONNX Runtime's own gives 0 from about -18 down."""
    return x.op("Min", x.like(0)).op("Exp") / ((-abs(x)).op("Exp") + 1)


def _sinusoid(op_type: str, x: Value) -> Value:
    """In float64, ONNX Runtime's lose digits near their zeros, so this takes the sine of the distance to one."""
    if x.dtype is float32:
        return x.op(op_type)
    is_cos = op_type == "Cos"
    half_turns = (x / math.pi).op("Floor" if is_cos else "Round")
    distance = reduce(lambda rest, part: rest - (half_turns * 2 + is_cos) * part, _HALF_PI, x)
    is_odd = (half_turns / 2).op("Floor") * 2 < half_turns
    near = distance.op("Sin") * (is_odd ^ is_cos).where(-1, x.like(1))
    return ((abs(x) > 1) & (abs(x) < 1e6)).where(near, x.op(op_type))


def _multiply_add(a: Value, b: Value, c: Value) -> Value:
    """Unlike a recipe's, it may round twice. A batch norm gets the form that runtimes fold into a convolution."""
    if a.source is not None and a.source.op_type == "Sub" and b.is_static and c.is_static:
        x, centre = a.source.inputs
        if x is not None and centre is not None and centre.is_static:
            return x * b + (c - centre * b)
    return a * b + c


# By the names in graph files, which tell all primitives apart.
_ON_FLOATS: dict[str, str | Callable[..., Value]] = {
    **{name: name.capitalize() for name in ("exp", "log", "tanh")},
    "sin": partial(_sinusoid, "Sin"),
    "cos": partial(_sinusoid, "Cos"),
    "maximum": "Max",
    "minimum": "Min",
    "power": "Pow",
    "sigmoid": _sigmoid,
    "fma": _multiply_add,
}
_ON_FLOAT32: dict[str, str | Callable[..., Value]] = {
    **{name: name.capitalize() for name in ("erf", "tan", "asin", "acos", "atan", "sinh", "cosh")},
    **{name: name.capitalize() for name in ("asinh", "acosh", "atanh")},
    "exp2": lambda x: x.like(2).op("Pow", x),
    "expm1": _in_float64(lambda x: (abs(x) < 1e-8).where(x, x.op("Exp") - 1)),
    "log1p": _in_float64(_log1p),
    "log2": _in_float64(lambda x: x.op("Log") / LOG_2),
    "log10": _in_float64(lambda x: x.op("Log") / LOG_10),
    "logaddexp": _in_float64(_log_add_exp),
}


def run_recipe(function: Function, inputs: Sequence[Value]) -> Value:
    machine = _Machine(inputs[0].graph)
    return interpret(function, inputs, machine.emit, machine.block)


class _Machine:
    """Every element is a lane. No lane depends on another, so a branch may always run, and a loop one step more."""

    def __init__(self, graph: Builder) -> None:
        self._graph, self._cells = graph, list[list[Value]]()
        self._goes_on: list[Value] = []
        self._polynomials: set[Value] = set()

    def emit(self, instr: Instr, args: list[Any]) -> Any:
        op, dtype, _, attr = instr
        if op == "literal":
            return self._graph.constant(from_bits(attr, dtype), dtype)
        if op in ("cast", "bitcast"):
            return getattr(args[0], op)(dtype)
        if op in ("call", "builtin"):
            return run_recipe(attr if op == "call" else attr.recipe, args)
        if op == "rare":
            condition, usual, *inputs = args
            mended = self._graph.body_of(lambda: [condition.where(run_recipe(attr, inputs), usual)])
            spread = self._graph.body_of(lambda: [usual.op("Expand", condition.op("Shape", dtype=int64))])
            return self._graph.branch(condition.any(), mended, spread)[0]
        if op == "fma":
            return self._fma(*args)
        if op == "variable":
            self._cells.append(args)
            return args
        if op == "set":
            args[0][0] = args[1]
        elif op == "exit_unless":
            self._goes_on += args
        else:
            return _INSTRUCTIONS[op](*args)

    @contextmanager
    def block(self, op: str, *args: Value) -> Iterator[None]:
        if op == "if":
            yield
            return
        graph, cells = self._graph, list(self._cells)
        initial = [cell[0] for cell in cells]
        with graph.subgraph() as body:
            graph.input(int64, ())
            graph.input(bool_, ())
            for cell in cells:
                cell[0] = graph.input(cell[0].dtype)
            yield
            for value in (self._goes_on.pop(), *(cell[0] for cell in cells)):
                graph.output(value)
        final = graph.multi(
            "Loop", [None, graph.constant(True, bool_), *initial], [x.dtype for x in initial], body=body
        )
        self._cells = cells
        for cell, value in zip(cells, final, strict=True):
            cell[0] = value

    def _fma(self, a: Value, b: Value, c: Value) -> Value:
        """ONNX has none. The steps of a polynomial can do without, but the others may rely on the exact product."""
        if c.number is not None and (a.number is not None or a in self._polynomials):
            self._polynomials.add(step := a * b + c)
            return step
        if a.dtype is float32:
            return (a.cast(float64) * b.cast(float64) + c.cast(float64)).cast(float32)
        (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
        total = product + c
        part = total - product
        error = (a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low) + (
            (product - (total - part)) + (c - part)
        )
        return total - (abs(error) < math.inf).where(a.like(0) - error, 0)  # which keeps a -0.0


def _halves(x: Value) -> tuple[Value, Value]:
    """Of 26 bits each, so that their products are exact. Rounding the bits cannot overflow, as a product would."""
    high = ((x.bitcast(int64) + (1 << 26)) & -(1 << 27)).bitcast(float64)
    return high, x - high


def _shifted(x: Value, count: Value, direction: str) -> Value:
    """ONNX shifts unsigned integers only, and ONNX Runtime no narrow ones."""
    word = canonical(f"u{max(x.dtype.itemsize, 4)}")
    return x.cast(word).op("BitShift", count.cast(word), direction=direction).cast(x.dtype)


def _shifted_right(x: Value, count: Value) -> Value:
    if x.dtype.kind == "u":
        return _shifted(x, count, "RIGHT")
    signs = -(x < 0).cast(x.dtype)
    return _shifted(x ^ signs, count, "RIGHT") ^ signs


_INSTRUCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, f"__{name}__") for name in ("add", "sub", "mul", "neg", "abs", "lt", "le")},
    **{name: getattr(operator, f"__{name}__") for name in ("and", "or", "xor")},
    "div": operator.truediv,
    "quot": operator.truediv,
    "rem": lambda a, b: a.op("Mod", b, fmod=1) if a.dtype.kind == "f" else a - a / b * b,
    "sqrt": lambda x: x.op("Sqrt"),
    "floor": lambda x: x.op("Floor"),
    "ceil": lambda x: x.op("Ceil"),
    "rint": lambda x: x.op("Round"),
    "trunc": lambda x: (x < 0).where(x.op("Ceil"), x.op("Floor")),
    "eq": Value.eq,
    "ne": lambda a, b: ~a.eq(b),
    "not": operator.invert,
    "shl": lambda x, count: _shifted(x, count, "LEFT"),
    "shr": _shifted_right,
    "select": Value.where,
    "any": Value.any,
    "get": lambda cell: cell[0],
}
