"""Calls a user's `@njit` function from a program, through a wrapper that knows only the function's signature.

The wrapper's arguments are the addresses of the function and of the two Python callables that raise its errors, and
then for each input and output its address and its extents.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import BaseTuple
from numba.extending import intrinsic
from numba.np.arrayobj import load_item, populate_array, store_item

from nuvec._backends.cpu.kernels.user_signatures import Form, returned_parts, specialized
from nuvec._backends.cpu.loader import Routine
from nuvec._backends.cpu.runtime import frame as frames
from nuvec._backends.cpu.runtime.frame import Call
from nuvec._compiler.language import Foreign, View
from nuvec._core.base.errors import InvalidIndexError, InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import Shape

_NANOSECONDS = 200_000  # unknown; a high guess makes a loop of slow kernels look for Ctrl-C often enough
_WORD = ir.IntType(64)


def foreign_call(step: Foreign, start: Callable[[View], int]) -> Call:
    inputs, outputs = (
        tuple(Form(view.buffer.dtype, len(view.layout.shape)) for view in views)
        for views in (step.inputs, step.outputs)
    )
    compiled = specialized(step.kernel, inputs, outputs)
    address, wrapper = _wrapper(compiled.signature, inputs, outputs, step.kernel.returns)
    raisers = [
        partial(_raise_exception, step.kernel.name),
        partial(_raise_wrong_shape, step.kernel.name, [view.layout.shape for view in step.outputs]),
    ]
    args = [compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name), *map(id, raisers)]
    for view in (*step.inputs, *step.outputs):
        args += [start(view), *view.layout.shape]
    # A single task runs on the calling thread, which is where a Python exception must be left.
    return Call(Routine(address, (wrapper, compiled, raisers)), args, 1, _NANOSECONDS, polls=True)


def _raise_exception(name: str, cause: BaseException) -> NoReturn:
    if not isinstance(cause, Exception):
        raise cause
    kinds = ((IndexError, InvalidIndexError), (TypeError, InvalidTypeError), (Exception, InvalidValueError))
    kind = next(ours for theirs, ours in kinds if isinstance(cause, theirs))
    raise kind(name, f"the kernel raised {type(cause).__name__}: {cause}".removesuffix(": ")) from cause


def _raise_wrong_shape(name: str, shapes: Sequence[Shape], number: int, *found: int) -> NoReturn:
    which = f"result {number}" if len(shapes) > 1 else "the result"
    fix = "give its shape with nv.kernel(function, out=...)"
    raise InvalidValueError(name, f"{which} has shape {found}, but should have {shapes[number]}; {fix}")


@cache
def _wrapper(signature: Any, inputs: Sequence[Form], outputs: Sequence[Form], returns: bool) -> tuple[int, Any]:
    @intrinsic  # type: ignore[untyped-decorator]
    def body(typing_context: Any, args: Any, frame: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            _WrapperWriter(context, builder, *values).write(signature, inputs, outputs, returns)
            return context.get_dummy_value()

        return types.none(args, frame), generate

    def kernel(args: int, frame: int, begin: int, end: int, scratch: int) -> None:
        body(args, frame)

    wrapper = numba.njit((types.int64,) * 5, no_cpython_wrapper=True, no_cfunc_wrapper=True)(kernel)
    (compiled,) = wrapper.overloads.values()
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name), wrapper


class _WrapperWriter:
    """Numba's own builder writes this code, since only Numba knows how it passes arrays and exceptions."""

    def __init__(self, context: Any, builder: Any, args: Any, frame: Any) -> None:
        self._context, self._builder = context, builder
        self._args, self._frame = (builder.inttoptr(word, _WORD.as_pointer()) for word in (args, frame))
        self._taken = 0
        self._function, self._on_exception, self._on_wrong_shape = (self._next_word() for _ in range(3))

    def write(self, signature: Any, inputs: Sequence[Form], outputs: Sequence[Form], returns: bool) -> None:
        context, builder = self._context, self._builder
        values = [self._input(form) for form in inputs]
        targets = [self._next_array(form) for form in outputs]
        for _, target in () if returns else targets:
            cgutils.memset(builder, target.data, builder.mul(target.nitems, target.itemsize), 0)
            values.append(target._getvalue())
        values += [context.get_constant_null(omitted) for omitted in signature.args[len(values) :]]
        function_type = context.call_conv.get_function_type(signature.return_type, signature.args)
        function = builder.inttoptr(self._function, function_type.as_pointer())
        status, result = context.call_conv.call_function(
            builder, function, signature.return_type, signature.args, values
        )
        with builder.if_else(status.is_error, likely=False) as (failed, succeeded):
            with failed:
                self._raise(self._on_exception, partial(self._caught, status))
            with succeeded:
                if returns:
                    self._copy_results(signature.return_type, result, targets)
                context.nrt.decref(builder, signature.return_type, result)

    def _next_word(self) -> Any:
        self._taken += 1
        return self._builder.load(self._builder.gep(self._args, [_WORD(self._taken - 1)]))

    def _next_pointer(self) -> Any:
        """As `frames.resolve`."""
        builder, word = self._builder, self._next_word()
        slot = builder.sdiv(word, _WORD(frames.address(1, 0) - frames.address(0, 0)))
        slot_start = builder.mul(slot, _WORD(frames.address(1, 0) - frames.address(0, 0)))
        offset = builder.sub(builder.sub(word, slot_start), _WORD(frames.address(0, 0)))
        return builder.add(builder.load(builder.gep(self._frame, [builder.add(slot, _WORD(frames.SLOTS))])), offset)

    def _next_array(self, form: Form) -> tuple[Any, Any]:
        kind = types.Array(numba.from_dtype(form.dtype), form.rank, "C")
        array = self._context.make_array(kind)(self._context, self._builder)
        data = self._builder.inttoptr(self._next_pointer(), array.data.type)
        shape, strides = [self._next_word() for _ in range(form.rank)], [_WORD(form.dtype.itemsize)]
        for extent in reversed(shape):
            strides.insert(0, self._builder.mul(strides[0], extent))
        return kind, populate_array(array, data, shape, strides[1:], strides[-1], meminfo=None)

    def _input(self, form: Form) -> Any:
        kind, array = self._next_array(form)
        return array._getvalue() if form.rank else load_item(self._context, self._builder, kind, array.data)

    def _copy_results(self, return_type: Any, result: Any, targets: Sequence[tuple[Any, Any]]) -> None:
        parts = cgutils.unpack_tuple(self._builder, result) if isinstance(return_type, BaseTuple) else [result]
        for number, (kind, part) in enumerate(zip(returned_parts(return_type), parts, strict=True)):
            if isinstance(kind, types.Array):
                source = self._context.make_array(kind)(self._context, self._builder, part)
                self._copy_array(number, kind, source, *targets[number])
            else:
                self._store(kind, part, *targets[number], [])

    def _copy_array(self, number: int, kind: Any, source: Any, target_kind: Any, target: Any) -> None:
        context, builder = self._context, self._builder
        shape, fits = cgutils.unpack_tuple(builder, source.shape), cgutils.true_bit
        for found, wanted in zip(shape, cgutils.unpack_tuple(builder, target.shape), strict=True):
            fits = builder.and_(fits, builder.icmp_signed("==", found, wanted))
        with builder.if_else(fits, likely=True) as (right, wrong):
            with right, cgutils.loop_nest(builder, shape, _WORD) as index:
                place = cgutils.get_item_pointer(context, builder, kind, source, index)
                self._store(kind.dtype, load_item(context, builder, kind, place), target_kind, target, index)
            with wrong, builder.if_then(builder.icmp_signed("==", builder.load(self._status()), _WORD(0))):
                self._raise(self._on_wrong_shape, lambda api: list(map(api.long_from_ssize_t, [_WORD(number), *shape])))

    def _store(self, kind: Any, value: Any, target_kind: Any, target: Any, index: Sequence[Any]) -> None:
        context, builder = self._context, self._builder
        place = cgutils.get_item_pointer(context, builder, target_kind, target, index)
        store_item(context, builder, target_kind, context.cast(builder, value, kind, target_kind.dtype), place)

    def _status(self) -> Any:
        return self._builder.gep(self._frame, [_WORD(frames.STATUS)])

    def _caught(self, status: Any, api: Any) -> list[Any]:
        """The exception that the function left, as a Python object."""
        builder = self._builder
        self._context.call_conv.raise_error(builder, api, status)
        cells = [cgutils.alloca_once(builder, api.pyobj) for _ in ("class", "value", "traceback")]
        function_type = ir.FunctionType(ir.VoidType(), [cell.type for cell in cells])
        for name in ("PyErr_Fetch", "PyErr_NormalizeException"):
            builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), cells)
        api.decref(builder.load(cells[0]))
        api.decref(builder.load(cells[2]))
        return [builder.load(cells[1])]

    def _raise(self, raiser: Any, arguments: Callable[[Any], list[Any]]) -> None:
        """Call a Python function that raises, and end the program with its exception pending."""
        api = self._context.get_python_api(self._builder)
        gil = api.gil_ensure()
        objects = arguments(api)
        api.call_function_objargs(self._builder.inttoptr(raiser, api.pyobj), objects)
        for item in objects:
            api.decref(item)
        api.gil_release(gil)
        self._builder.store(_WORD(frames.RAISED), self._status())
