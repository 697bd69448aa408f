"""`kernel`: a user's own `@njit` or `@cuda.jit` function as an op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from nuvec._backends.backend import check_njit_kernel, njit_kernel_results
from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import canonical, float64
from nuvec._core.base.errors import DeviceError, InvalidTypeError, InvalidValueError
from nuvec._core.control.foreign import USER_KERNEL, UserKernel
from nuvec._core.graph.node import Type, apply_multi, outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.failures import named_op
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.transforms.custom import custom_function

_ARRAYS = (Array, np.ndarray, np.generic)


class Kernel(custom_function):
    """What `nv.kernel` makes: an op with `.vjp`, `.jvp` and `.vmap` decorators, as on `nv.custom_function`."""

    def __init__(self, function: Any, out: Callable[..., Any] | None, grid: Any) -> None:
        source = getattr(function, "py_func", None)
        if not inspect.isfunction(source):
            found = f"a {type(function).__name__}"
            raise InvalidTypeError("kernel", f"needs a function under @numba.njit or @numba.cuda.jit, not {found}")
        self._is_cuda = "cuda" in type(function).__module__.split(".")
        self._parameters = list(inspect.signature(source).parameters.values())
        if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in self._parameters):
            raise InvalidTypeError("kernel", f"{source.__name__} must name each parameter, with no *args or keywords")
        if out is not None and not callable(out):
            raise InvalidTypeError("kernel", f"out must be a function of the inputs, not a {type(out).__name__}")
        if grid is not None and not self._is_cuda:
            raise InvalidTypeError("kernel", "grid is for @cuda.jit functions only")
        if not (grid is None or callable(grid) or (isinstance(grid, tuple | list) and len(grid) == 2)):
            raise InvalidTypeError(
                "kernel", f"grid must be (blocks, threads) or a function that gives it, not {grid!r}"
            )
        name, grid_of = source.__name__, grid if grid is None or callable(grid) else lambda _: (grid[0], grid[1])
        self._filling, self._returning = (UserKernel(name, function, returns, grid_of) for returns in (False, True))
        self._out = out
        super().__init__(functools.wraps(source)(lambda *args: named_op(name)(self._apply)(*args)))

    def __call__(self, *args: Any, **options: Any) -> Any:
        if options:
            raise InvalidTypeError(self._name, f"a kernel takes its inputs by position, not as {next(iter(options))}=")
        return super().__call__(*args)

    def _apply(self, *args: Any) -> Any:
        inputs = self._inputs(args)
        declared = None if self._out is None else self._declared(self._out(*args), inputs)
        if not self._is_cuda and self._takes(len(args)):
            user_kernel, (types, is_tuple) = self._returning, self._returned(inputs, declared)
        else:
            like = next((x for x, arg in zip(inputs, args, strict=True) if isinstance(arg, _ARRAYS)), inputs[0])
            user_kernel, (types, is_tuple) = self._filling, declared or ([like.type], False)
            self._prepare_filling(inputs, types)
        results = tuple(map(wrap, outputs(apply_multi(USER_KERNEL, inputs, (user_kernel,), types))))
        return results if is_tuple else results[0]

    def _takes(self, count: int) -> bool:
        return sum(p.default is p.empty for p in self._parameters) <= count <= len(self._parameters)

    def _inputs(self, args: Sequence[Any]) -> Nodes:
        """Python floats stay float64, as they would in a direct call."""
        for number, arg in enumerate(args):
            if not isinstance(arg, (*_ARRAYS, int, float)):
                raise InvalidTypeError("", f"input {number} must be an array or a number, not a {type(arg).__name__}")
        if not args:
            raise InvalidTypeError("", "a kernel needs at least one input")
        device = next((arg.device for arg in args if isinstance(arg, Array)), context.settings.device)
        if self._is_cuda == (device is CPU):
            kind, place = ("@cuda.jit", "nv.gpu(0)") if self._is_cuda else ("@njit", "nv.cpu()")
            raise DeviceError("", f"a {kind} kernel cannot take arrays on {device}; use x.to_device({place})")
        return [as_node(arg, float64 if arg.__class__ is float else None, device) for arg in args]

    @staticmethod
    def _declared(likes: Any, inputs: Nodes) -> tuple[list[Type], bool]:
        is_tuple = isinstance(likes, tuple | list)
        parts = likes if is_tuple else [likes]
        if not parts or not all(isinstance(part, _ARRAYS) for part in parts):
            example = "such as nv.zeros(shape, dtype), which is never computed"
            raise InvalidTypeError("", f"out must give an array or a tuple of arrays, {example}; it gave {likes!r}")
        return [Type(part.shape, canonical(part.dtype), inputs[0].device) for part in parts], is_tuple

    def _prepare_filling(self, inputs: Nodes, types: Sequence[Type]) -> None:
        if not self._takes(len(inputs) + len(types)):
            names = ", ".join(p.name for p in self._parameters)
            found = f"{len(inputs)} for inputs and {len(types)} for outputs"
            fix = "pass only the inputs, and describe the outputs with out="
            raise InvalidTypeError("", f"the function has parameters ({names}), but the call needs {found}; {fix}")
        if not self._is_cuda:  # compiling now puts a typing error at the call
            check_njit_kernel(self._filling, [x.type for x in inputs], types)

    def _returned(self, inputs: Nodes, declared: tuple[list[Type], bool] | None) -> tuple[list[Type], bool]:
        forms, is_tuple = njit_kernel_results(self._returning, [x.type for x in inputs])
        if declared is None:
            shapes = {0: (), **{x.ndim: x.shape for x in reversed(inputs)}}
            if unknown := [form for form in forms if form.rank not in shapes]:
                raise InvalidValueError(
                    "", f"the function returns {unknown[0]}, unlike any input; give its shape in out="
                )
            return [Type(shapes[form.rank], form.dtype, CPU) for form in forms], is_tuple
        types = declared[0]
        if len(forms) != len(types) or not all(
            form.rank == len(array_type.shape) and np.can_cast(form.dtype, array_type.dtype, "same_kind")
            for form, array_type in zip(forms, types, strict=True)
        ):
            found, wanted = (" and ".join(map(str, parts)) for parts in (forms, types))
            raise InvalidTypeError("", f"the function returns {found}, but out gives {wanted}")
        return declared


@overload
def kernel(function: Callable[..., Any], *, out: Callable[..., Any] | None = None, grid: Any = None) -> Kernel: ...
@overload
def kernel(*, out: Callable[..., Any] | None = None, grid: Any = None) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Any = None, *, out: Callable[..., Any] | None = None, grid: Any = None) -> Any:
    """Make an op of an `@njit` or `@cuda.jit` function. Compiled functions and loops call it natively.

    The function gets read-only inputs, with numbers and 0-d arrays as scalars. It either fills zeroed output arrays
    that follow the inputs, or takes only the inputs and returns its results. `out(*inputs)` gives an array or a tuple
    of arrays with the results' shapes and dtypes; by default there is one, like the first array. For `@cuda.jit`,
    `grid` is (blocks, threads), or a function to that from the list of outputs, of which it sees shape and dtype.

    Give a derivative with `.vjp` or `.jvp`; one is derived from the other. Without a `.vmap` rule, `vmap` loops.

    >>> import numba
    >>> @nv.kernel
    ... @numba.njit
    ... def cube(x, out):
    ...     for i in range(len(x)):
    ...         out[i] = x[i] ** 3
    >>> @cube.vjp
    ... def _(x, cotangent, output):
    ...     return 3 * x * x * cotangent
    """
    return functools.partial(kernel, out=out, grid=grid) if function is None else Kernel(function, out, grid)
