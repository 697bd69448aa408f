"""`kernel`: a user's own `@njit` or `@cuda.jit` function as an op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from nuvec._core.base.dtypes import canonical
from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.base.forks import fork
from nuvec._core.control.user_kernel import USER_KERNEL, UserKernel
from nuvec._core.graph.node import Type, apply_multi, outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._frontend.arrays.array import wrap
from nuvec._frontend.arrays.failures import named_op
from nuvec._frontend.transforms.custom import custom_function
from nuvec._frontend.transforms.njit_calls import ARRAYS, derive, kernel_inputs, returned_types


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
        derived = None if self._is_cuda else derive
        self._filling, self._returning = (UserKernel(name, function, x, derived, grid_of) for x in (False, True))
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
            self._require_returned(inputs, declared and declared[0])
            user_kernel, (types, nested) = self._returning, declared or returned_types(self._returning, args, inputs)
        else:
            like = next((x for x, arg in zip(inputs, args, strict=True) if isinstance(arg, ARRAYS)), inputs[0])
            user_kernel, (types, nested) = self._filling, declared or ([like.type], next)
            self._prepare_filling(inputs, types)
        return nested(map(wrap, outputs(apply_multi(USER_KERNEL, inputs, (user_kernel,), types))))

    def _takes(self, count: int) -> bool:
        return sum(p.default is p.empty for p in self._parameters) <= count <= len(self._parameters)

    def _inputs(self, args: Sequence[Any]) -> Nodes:
        for number, arg in enumerate(args):
            if not isinstance(arg, (*ARRAYS, int, float)):
                raise InvalidTypeError("", f"input {number} must be an array or a number, not a {type(arg).__name__}")
        if not args:
            raise InvalidTypeError("", "a kernel needs at least one input")
        return kernel_inputs(args, self._is_cuda)

    @staticmethod
    def _declared(likes: Any, inputs: Nodes) -> tuple[list[Type], Callable[..., Any]]:
        is_tuple = isinstance(likes, tuple | list)
        parts = likes if is_tuple else [likes]
        if not parts or not all(isinstance(part, ARRAYS) for part in parts):
            example = "such as nv.zeros(shape, dtype), which is never computed"
            raise InvalidTypeError("", f"out must give an array or a tuple of arrays, {example}; it gave {likes!r}")
        types = [Type(part.shape, canonical(part.dtype), inputs[0].device) for part in parts]
        return types, tuple if is_tuple else next

    def _prepare_filling(self, inputs: Nodes, types: Sequence[Type]) -> None:
        if not self._takes(len(inputs) + len(types)):
            names = ", ".join(p.name for p in self._parameters)
            found = f"{len(inputs)} for inputs and {len(types)} for outputs"
            fix = "pass only the inputs, and describe the outputs with out="
            raise InvalidTypeError("", f"the function has parameters ({names}), but the call needs {found}; {fix}")
        if not self._is_cuda:  # compiling now puts a typing error at the call
            with fork.lock:  # it imports Numba
                from nuvec._njit.signatures import forms, specialized

                specialized(self._filling, forms([x.type for x in inputs]), forms(types))

    def _require_returned(self, inputs: Nodes, types: Sequence[Type] | None) -> None:
        with fork.lock:
            from nuvec._njit.signatures import forms, returned_forms

            found = returned_forms(self._returning, forms([x.type for x in inputs]))[0]
        if not found:
            problem = "a function that takes only the inputs must return an array, a number or a tuple of those"
            raise InvalidTypeError("", f"{problem}; if it fills outputs, leave those out of the call")
        if types is not None and not (
            len(found) == len(types)
            and all(
                form.rank == len(array_type.shape) and np.can_cast(form.dtype, array_type.dtype, "same_kind")
                for form, array_type in zip(found, types, strict=True)
            )
        ):
            returned, wanted = (" and ".join(map(str, parts)) for parts in (found, types))
            raise InvalidTypeError("", f"the function returns {returned}, but out gives {wanted}")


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

    An `@njit` function's derivatives are derived from its code, unless you give a `.vjp` or `.jvp` rule; either serves
    both modes. Without a `.vmap` rule, `vmap` loops. A function that returns its results is an op without `kernel` too.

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
