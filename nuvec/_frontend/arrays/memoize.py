"""Memoizes what a public op builds from operands of given types, so that a repeated call checks nothing again.

An op that keeps coming with the same types and plain arguments is traced, as `compile` would trace it. Later calls
replay that tape. If the arrays are small and no transform looks on, they make one node that stands for all of it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy import ndarray

from nuvec._backends.cache import entries, when_hot, work_of_call
from nuvec._core.base.context import context, threads_off_fast_path
from nuvec._core.base.devices import CPU, Device
from nuvec._core.base.dtypes import NumpyArray, canonical, to_bits
from nuvec._core.base.errors import Failure, user_line
from nuvec._core.graph.node import SMALL_BYTES, Node, Type, connect, shared_type, small_op
from nuvec._core.graph.tape import Tape, trace
from nuvec._core.primitives.sources import CONSTANT
from nuvec._frontend.arrays.array import Array, Param, wrap
from nuvec._frontend.arrays.operands import from_numpy
from nuvec._frontend.arrays.unread_writes import Watched, used
from nuvec._runtime.cached_op import CachedOp

_MAX_ITEMS, _WORD = 16, 1 << 63
_EXACT = 2.0**53  # float64 holds every smaller integer
_HALF_TINY, _HALF_MAX = 2.0**-14, 65504.0  # the normal range of float16
_COMPARED_BY_VALUE = {bool, str, type, type(...), Device}
_BOUNDS = (int, type(None))
_NUMBER = object()
_BY_LINE = object()  # the op's run-time errors name the caller's line, so that is part of the key


def memoize_op(op: Callable[..., Any], *, any_number: bool = False) -> Callable[..., Any]:
    """For a pure op: one that keeps no state, draws nothing and changes no argument.

    With `any_number`, the op turns a Python number that fits into a constant, and does not look at its value.
    """
    name = (op.__name__,)

    @functools.wraps(op)
    def memoized(*args: Any, **options: Any) -> Any:
        if threads_off_fast_path and context.symbols:
            return op(*args, **options)
        spelled: list[Any] = [op, context.settings] if threads_off_fast_path else [op]
        is_unwatched = not threads_off_fast_path or nothing_watches()
        operands: list[Any] = []  # those that need no more than a look are here as their nodes
        number, are_nodes = None, is_unwatched
        for x in args:
            cls = type(x)
            if cls is Array:
                node = x._node
                spelled.append(node.type)
                if is_unwatched and not (node.scopes or node.from_param or node.error):
                    operands.append(node)
                else:
                    operands.append(x)
                    are_nodes = False
            elif any_number and number is None and (cls is float or (cls is int and -_WORD <= x < _WORD)):
                number = x  # its size tells which dtypes hold it, and whether a float compares exactly with integers
                if cls is float:
                    spelled += (_NUMBER, None if _HALF_TINY <= abs(x) <= _HALF_MAX else -_EXACT < x < _EXACT)
                else:
                    spelled += (_NUMBER, x.bit_length() + 2 if x >= 0 else ~(~x).bit_length())
            elif cls is int:
                spelled.append(x)
            else:
                count = len(operands)
                if not _spell(x, spelled, operands):
                    return op(*args, **options)
                are_nodes = are_nodes and len(operands) == count
        if options:
            count = len(operands)
            for option in options:
                spelled.append(option)
                if not _spell(options[option], spelled, operands):
                    return op(*args, **options)
            are_nodes = are_nodes and len(operands) == count
        key = tuple(spelled)
        if (entry := entries.get(key)) is not None and type(cached := entry.value) is CachedOp:
            entry.age = 0
        elif not operands or (cached := _learned(key, args, options, operands, number)) is None:
            return op(*args, **options)
        is_plain = is_unwatched
        if not are_nodes:
            for place, x in enumerate(operands):
                if type(x) is ndarray:
                    operands[place] = _copied(x, cached.tape.input_types[place])
                elif not isinstance(x, Node):
                    node = operands[place] = x._peek()
                    if node.error is not None:
                        return op(*args, **options)
                    if node.scopes or node.from_param:
                        is_plain = False
        if is_plain and cached.fused is not None:
            node = connect(cached.fused, tuple(operands), (), cached.type)
            node.runner = cached.runner
            return wrap(node)
        if is_plain and (runner := cached.runner) is not None:
            runner = runner if number is None else functools.partial(runner, number)
            return wrap(small_op(runner, tuple(operands), name, cached.type))
        for node in operands:
            if node.prim is CONSTANT:  # the op may fold it
                return op(*args, **options)
        return wrap(cached.replay(operands, number)[cached.tape.outputs[0]])

    return memoized


def _copied(array: NumpyArray, array_type: Type) -> Node:
    """`from_numpy`, sooner."""
    if array.nbytes >= SMALL_BYTES or array.dtype is not array_type.dtype:
        return from_numpy(array, CPU)
    node = Node()
    node.type = node.ready = array_type
    node.value = array.copy()
    return node


def nothing_watches() -> bool:
    """Whether nothing in this thread needs to see each primitive."""
    return not (context.scopes or context.notes_lines or context.settings.watch_nans)


def is_plain_slice(item: slice) -> bool:
    return type(item.start) in _BOUNDS and type(item.stop) in _BOUNDS and type(item.step) in _BOUNDS


def _spell(x: Any, spelled: list[Any], operands: list[Any]) -> bool:
    """Adds the argument to the key, if it can be part of one. A class before each value tells 1 from 1.0 and True."""
    cls = type(x)
    if cls is Array or cls is Param:
        operands.append(x)
        spelled.append(x._node.type)
    elif cls is ndarray:
        operands.append(x)
        spelled += (cls, x.shape, x.dtype)
    elif cls is float:
        spelled += (cls, x or str(x))  # -0.0 equals 0.0
    elif cls is int or x is None:
        spelled.append(x)
    elif cls is tuple or cls is list:
        spelled += (cls, len(x))
        if len(x) > _MAX_ITEMS or len(spelled) > _MAX_ITEMS**2:  # lists may nest without end
            return False
        for item in x:
            if not _spell(item, spelled, operands):
                return False
    elif cls is slice:
        spelled += (cls, x.start, x.stop, x.step)
        return is_plain_slice(x)
    elif cls in _COMPARED_BY_VALUE or isinstance(x, np.dtype):
        spelled += (cls, x)
    elif isinstance(x, np.number):
        spelled += (cls, x.tobytes())
    elif isinstance(x, Watched):
        return _spell(used(x), spelled, operands)
    else:
        return False
    return True


def _learned(key: tuple[Any, ...], args: Any, options: Any, operands: list[Any], number: Any) -> CachedOp | None:
    """Counts the call, and traces it once it has come often enough."""
    first = operands[0]
    work = work_of_call(first.nbytes if type(first) is ndarray else getattr(first, "_node", first).type.nbytes)
    traced = functools.partial(_traced, key[0], args, options, operands, number)
    found = when_hot(key, work, lambda: _BY_LINE if (cached := traced()) and _can_fail(cached) else cached)
    return when_hot((*key, user_line()), work, traced) if found is _BY_LINE else found  # type: ignore[return-value]


def _can_fail(cached: CachedOp) -> bool:
    return any(type(param) is Failure for equation in cached.tape.equations for param in equation.params)


def _traced(op: Callable[..., Any], args: Any, options: Any, operands: list[Any], number: Any) -> CachedOp | None:
    """None unless the op gives one new array on the CPU, from all its operands and nothing else."""

    def call(placeholders: list[Node]) -> list[Node]:
        handles = list(map(wrap, placeholders))
        positional, named = _with_operands((args, [*options.values()]), iter(handles))
        result = op(*positional, **dict(zip(options, named, strict=True)))
        is_new = type(result) is Array and not any(result is handle for handle in handles)
        return [result._read()] if is_new else []

    try:
        tape, captured, _ = trace(op.__name__, list(map(_type_of, operands)), call)
    except Exception:  # it reads values, or it is invalid, which the call itself will report
        return None
    if captured or not tape.outputs or context.settings.watch_nans or not CachedOp.suits(tape):
        return None
    used = {*tape.outputs, *(variable for equation in tape.equations for variable in equation.inputs)}
    if not used.issuperset(range(len(operands))):  # asking for a type is no read of a captured array
        return None
    if number is not None and not _has_only(tape, number):
        return None
    cached = CachedOp(op.__name__, tape, takes_number=number is not None)
    # NumPy's arrays go to the default device, are checked at the call, and may be shared.
    tells_numpy_apart = context.settings.device is not CPU or _can_fail(cached) or "copy" in options
    return None if tells_numpy_apart and ndarray in map(type, operands) else cached


def _type_of(x: Any) -> Type:
    if type(x) is ndarray:
        return shared_type(Type(x.shape, canonical(x.dtype), CPU))
    return x.type if isinstance(x, Node) else x._type


def _has_only(tape: Tape, number: Any) -> bool:
    """Whether the number is the tape's one constant."""
    constants = [equation for equation in tape.equations if equation.prim is CONSTANT]
    return len(constants) == 1 and constants[0].params == (to_bits(number, constants[0].types[0].dtype),)


def _with_operands(x: Any, operands: Iterator[Array]) -> Any:
    if type(x) in (tuple, list):
        return type(x)([_with_operands(item, operands) for item in x])
    return next(operands) if type(x) in (Array, Param, ndarray) else x
