"""A program as an `@njit` function. It calls the native driver, which then needs neither Python nor the GIL."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nuvec._backends.cpu.program import standalone
from nuvec._backends.cpu.runtime.binding import driver
from nuvec._compiler.language import Callback, Plan, all_steps
from nuvec._compiler.planner import make_plan
from nuvec._core.base.cpython import keep_forever, python_address
from nuvec._core.base.dtypes import NumpyArray, is_integer
from nuvec._core.base.errors import Failure, InvalidValueError, OutOfMemoryError
from nuvec._core.base.tuples import tuple_source
from nuvec._core.graph.node import Type
from nuvec._core.graph.tape import Tape

Pattern = Callable[[Sequence[str]], str]  # spells a nest of tuples, given the names of its leaves

_WORD, _POINTER = ir.IntType(64), ir.IntType(8).as_pointer()
_NO_MEMORY = Failure(OutOfMemoryError, "njit", "the system refused memory for temporaries; work in smaller pieces")
_failures: dict[int, Sequence[Failure]] = {}  # by the address of a table


class _Failed(Exception):
    """Numba raises only classes that it is given when it compiles, so this one turns into the error that is meant."""

    def __new__(cls, table: int, number: int, culprit: int) -> Any:
        return _failures[table][number - 1].error(culprit)


class _Lost:
    """Numba drops what a `prange` worker raises. So the worker leaves it here, for the main thread to raise."""

    def __init__(self) -> None:
        self.words = np.zeros(4, np.int64)  # whether it is taken, and the arguments of `_Failed`

    def __bool__(self) -> bool:
        """A pending call is a C function that may raise, and `PyObject_IsTrue` is one."""
        error = _Failed(*self.words[1:].tolist())
        self.words[0] = 0
        raise error


_lost = _Lost()
keep_forever(_lost)


def _address(context: Any, builder: Any, address: int) -> Any:
    """Told so, Numba will not keep a caller on disk, where the address would mean nothing."""
    return context.add_dynamic_addr(builder, address, info="nuvec")


def _call(context: Any, builder: Any, address: int, result: Any, args: Sequence[Any]) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(builder.bitcast(_address(context, builder, address), signature.as_pointer()), args)


def _on_stack(builder: Any, element: Any, count: int = 1) -> Any:
    with builder.goto_entry_block():  # or a loop that it is inlined into would grow the stack
        return builder.alloca(element, count)


@intrinsic  # type: ignore[untyped-decorator]
def _keep_if_lost(typing: Any, table: Any, number: Any, culprit: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.bitcast(_address(context, builder, _lost.words.ctypes.data), _WORD.as_pointer())
        thread = _call(context, builder, python_address("PyGILState_GetThisThreadState"), _POINTER, [])
        with builder.if_then(builder.icmp_unsigned("==", thread, _POINTER(None))):
            is_first = builder.icmp_unsigned("==", builder.atomic_rmw("xchg", words, _WORD(1), "seq_cst"), _WORD(0))
            with builder.if_then(is_first):
                for place, word in enumerate(args, 1):
                    builder.store(word, builder.gep(words, [_WORD(place)]))
                pending = [_address(context, builder, x) for x in (python_address("PyObject_IsTrue"), id(_lost))]
                _call(context, builder, python_address("Py_AddPendingCall"), ir.IntType(32), pending)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), generate


@numba.njit  # type: ignore[untyped-decorator]
def _fail(table: int, number: int, culprit: int) -> None:
    _keep_if_lost(table, number, culprit)
    raise _Failed(table, number, culprit)


def _fits(given: Any, wanted: Type) -> bool:
    if wanted.shape:
        is_array = isinstance(given, types.Array) and given.aligned
        return is_array and (given.dtype, given.ndim) == (numba.from_dtype(wanted.dtype), len(wanted.shape))
    is_number = isinstance(given := types.unliteral(given), types.Number | types.Boolean)
    is_whole = isinstance(given, types.Integer) and is_integer(wanted.dtype)  # its range is checked when it is known
    return is_whole or (is_number and np.can_cast(given.name, wanted.dtype, "same_kind"))


def _value_checks(x: str, wanted: Type, label: str) -> Iterator[tuple[str, str, str]]:
    """The source of a test that fails and of its culprit, and the message."""
    for axis, size in enumerate(wanted.shape):
        problem = f"{label} must have shape {wanted.shape}, but has size {{}} along axis {axis}"
        yield f"{x}.shape[{axis}] != {size}", f"{x}.shape[{axis}]", problem
    if not wanted.shape and is_integer(wanted.dtype):
        cast = f"{_dtype(wanted)}({x})"
        yield f"{cast} != {x} or ({cast} < 0) != ({x} < 0)", "0", f"{label} is out of the range of {wanted.dtype}"


def _type_check(name: str, inputs: Sequence[Type], labels: Sequence[str]) -> Any:
    def check(typing: Any, given: Any) -> Any:
        for own, wanted, label in zip(given, inputs, labels, strict=True):
            if not _fits(own, wanted):
                raise numba.TypingError(f"{name} was compiled for {wanted} as {label}, not for {own}")
        return types.none(given), lambda context, *_: context.get_dummy_value()

    return intrinsic(check)


def _runner(table: int, fixed: NumpyArray, count: int) -> Any:
    """It takes dense arrays and numbers, and gives the status, the culprit, and those after the first `count`."""

    def run(typing: Any, given: Any) -> Any:
        result = types.Tuple([types.int64, types.int64, *given.types[count:]])

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = [builder.extract_value(args[0], place) for place in range(len(given))]
            pointers, culprit = _on_stack(builder, _POINTER, len(values)), _on_stack(builder, _WORD)
            cells = {}
            for place, (own, value) in enumerate(zip(given, values, strict=True)):
                if isinstance(own, types.Array):
                    data = context.make_array(own)(context, builder, value).data
                else:
                    data = cells[place] = _on_stack(builder, context.get_data_type(own))
                    context.pack_value(builder, own, value, data)
                builder.store(builder.bitcast(data, _POINTER), builder.gep(pointers, [_WORD(place)]))
            words = [_address(context, builder, table), _address(context, builder, fixed.ctypes.data)]
            words += [_WORD(len(fixed)), pointers, _WORD(len(values)), culprit]
            status = _call(context, builder, driver()["standalone"], _WORD, words)
            for place in range(count, len(values)):
                if place in cells:
                    values[place] = context.unpack_value(builder, given[place], cells[place])
                else:
                    context.nrt.incref(builder, given[place], values[place])
            return context.make_tuple(builder, result, [status, builder.load(culprit), *values[count:]])

        return result(given), generate

    return intrinsic(run)


def numba_function(
    name: str,
    tape: Tape,
    fixed: Sequence[NumpyArray],
    labels: Sequence[str],
    parameters: Sequence[Pattern],
    result: Pattern,
) -> Any:
    """The tape takes the `fixed` values, and then the leaves of the parameters, which have these `labels`."""
    plan = make_plan(tape, defers=False)
    if any(isinstance(step, Callback) for step in all_steps(plan.steps)):
        problem = "the function holds a callback or a collective, which needs Python"
        raise InvalidValueError("njit", f"{problem}; call that from your own @njit code instead")
    words, own_failures, native = standalone(plan)
    table, addresses = words.ctypes.data, np.array([x.ctypes.data for x in fixed], np.int64)
    keep_forever((native, fixed, addresses))  # Numba links it into callers, and never frees their code
    failures, inputs = [*own_failures, _NO_MEMORY], {f"x{n}": x for n, x in enumerate(tape.input_types[len(fixed) :])}
    lines = [f"def function({', '.join(f'v{n}' for n in range(len(parameters)))}):"]
    lines += [f"{pattern([*inputs])} = v{n}" for n, pattern in enumerate(parameters)]
    lines += [f"check({tuple_source(inputs)})"] * bool(inputs)
    for (x, wanted), label in zip(inputs.items(), labels, strict=True):
        for test, culprit, problem in _value_checks(x, wanted, label):
            failures.append(Failure(InvalidValueError, name, problem))
            lines += _failing(test, f"{table}, {len(failures)}, {culprit}")
    _failures[table] = failures

    constants = {f"w{n}": x if x.shape else x[()] for n, x in enumerate(fixed)}
    dense = [f"np.ascontiguousarray({x})" if own.shape else f"{_dtype(own)}({x})" for x, own in inputs.items()]
    made = {f"y{n}": _new(array_type) for n, array_type in enumerate(plan.outputs)}
    lines.append(f"{tuple_source(['status', 'culprit', *made])} = run({tuple_source([*dense, *made.values()])})")
    lines += _failing("status", f"{table}, status if status > 0 else {len(own_failures) + 1}, culprit")
    lines.append(f"return {result([*_results(plan, [*constants, *dense, *made])])}")

    scope: dict[str, Any] = {"np": np, "fail": _fail, "__name__": __name__, **constants}
    scope |= {"check": _type_check(name, [*inputs.values()], labels), "run": _runner(table, addresses, len(inputs))}
    exec(compile("\n    ".join(lines), "<nuvec njit>", "exec"), scope)
    scope["function"].__name__ = name
    return numba.njit(scope["function"], nogil=True)


def _new(array_type: Type) -> str:
    return f"np.empty({array_type.shape}, {_dtype(array_type)})" if array_type.shape else f"{_dtype(array_type)}(0)"


def _results(plan: Plan, sources: Sequence[str]) -> Iterator[str]:
    """None shares memory with an input or another result."""
    for number, (place, array_type) in enumerate(zip(plan.results, plan.tape.output_types, strict=True)):
        is_shared = place < len(plan.tape.input_types) or place in plan.results[:number]
        yield f"{sources[place]}.copy()" if is_shared and array_type.shape else sources[place]


def _failing(test: str, arguments: str) -> list[str]:
    """Numba frees a function's arrays only in a branch that it can see the end of."""
    return [f"if {test}:", f"    fail({arguments})", "    raise AssertionError"]


def _dtype(array_type: Type) -> str:
    return f"np.{array_type.dtype.name.replace('bool', 'bool_')}"
