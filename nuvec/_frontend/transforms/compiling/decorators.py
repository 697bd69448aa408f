"""`compile`, `compile_mut` and `compile_flat`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from nuvec._core.base.checks import require_callable
from nuvec._core.base.errors import InvalidTypeError
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.compiling.compiled import Compiled


@overload
def compile(f: Callable[..., Any], *, cache_capacity: int = 64) -> Compiled: ...
@overload
def compile(*, cache_capacity: int = 64) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(f: Any = None, *, cache_capacity: int = 64) -> Any:
    """Trace `f` once for each structure, shape and dtype of its arguments, and run it as one native call.

    The results have the bits that `f` itself gives. Python scalars are static, and captured arrays are read at every
    call. To change arguments in place, use `compile_mut`.

    >>> f = nv.compile(lambda x, y: x * y + 1)
    >>> f(nv.array([1.0, 2.0]), nv.array([3.0, 4.0]))
    array([4., 9.], dtype=float32)
    >>> f(nv.array([0.0, 1.0]), nv.array([5.0, 5.0]))
    array([1., 6.], dtype=float32)
    >>> f.cache_info().misses
    1
    """
    if f is None:
        return functools.partial(compile, cache_capacity=cache_capacity)
    return Compiled("compile", f, cache_capacity)


@overload
def compile_mut(f: Callable[..., Any], *, cache_capacity: int = 64) -> Compiled: ...
@overload
def compile_mut(*, cache_capacity: int = 64) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile_mut(f: Any = None, *, cache_capacity: int = 64) -> Any:
    """As `compile`, for `f(state, *inputs)` that changes `state` in place. A step that raises changes nothing.

    >>> @nv.compile_mut
    ... def step(state, x):
    ...     state["total"] += x.sum()
    >>> state = {"total": nv.array(0.0)}
    >>> for _ in range(2):
    ...     step(state, nv.array([1.0, 2.0]))
    >>> state["total"]
    array(6., dtype=float32)
    """
    if f is None:
        return functools.partial(compile_mut, cache_capacity=cache_capacity)
    return Compiled("compile_mut", f, cache_capacity)


def compile_flat(f: Callable[[list[Array]], Sequence[Array]], *, cache_capacity: int = 64) -> Compiled:
    """As `compile`, for a function from a list of arrays to a list of arrays.

    >>> nv.compile_flat(lambda xs: [xs[0] * xs[1] + 1])([nv.array([1.0, 2.0]), nv.array([3.0, 4.0])])
    [array([4., 9.], dtype=float32)]
    """
    require_callable(f, "compile_flat")

    @functools.wraps(f, updated=())
    def flat(arrays: Sequence[Array]) -> list[Array]:
        return _as_list(f(_as_list(arrays, "take")), "return")

    return Compiled("compile_flat", flat, cache_capacity)


def _as_list(arrays: Any, verb: str) -> list[Array]:
    if not isinstance(arrays, list | tuple) or not all(isinstance(x, Array) for x in arrays):
        raise InvalidTypeError("compile_flat", f"the function must {verb} a list of arrays; for trees, use nv.compile")
    return list(arrays)
