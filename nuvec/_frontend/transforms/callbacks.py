"""`pure_callback`: a Python function of NumPy arrays as an op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nuvec._core.base.checks import require_callable
from nuvec._core.base.context import context
from nuvec._core.base.dtypes import NumpyArray, accumulator, is_integer
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError, TraceError, TreeError, user_line
from nuvec._core.control.foreign import PURE_CALLBACK, HostFunction
from nuvec._core.graph.node import Type, apply_multi, outputs
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.arrays.operands import from_numpy, refuse_masked
from nuvec._frontend.transforms.bodies import NUMBERS, body_device, leaf_nodes, or_failed
from nuvec._frontend.transforms.captures.discovery import Discovery
from nuvec._frontend.trees.flat import Flat, Static, Structure, build, leaf_paths, shown, walk
from nuvec._frontend.trees.hidden import refuse_hidden_arrays
from nuvec._frontend.trees.matching import matching_leaves
from nuvec._runtime.unread import URGENT_WEIGHT

_NAME = "pure_callback"
_VMAP_METHODS = (None, "sequential", "expand_dims", "broadcast_all")


def _checked(value: Any, path: str, wanted: Type, line: str) -> NumpyArray:
    refuse_masked(value)
    found = np.asarray(value)
    has_integers = is_integer(wanted.dtype) and is_integer(found.dtype)
    if has_integers or np.can_cast(found.dtype, accumulator(wanted.dtype), "same_kind"):
        result = found.astype(wanted.dtype, order="C")  # a copy, since the function may keep its array
        if result.shape == wanted.shape and (not has_integers or np.array_equal(result, found)):
            return result
    given = "None" if value is None else f"{found.dtype} {found.shape}"
    raise TreeError(_NAME, f"the function gives {given} at {shown(path)}, which does not fit {wanted} in `like`", line)


def _call(
    f: Callable[..., Any], given: Structure, like: Structure, line: str, types: Sequence[Type], *values: NumpyArray
) -> list[NumpyArray]:
    copies = map(np.array, values)  # it may keep or change them
    args, options = build(given, lambda role: next(copies))
    found = matching_leaves(like, f(*args, **options), _NAME, "the function's result")
    return [_checked(*entry, line) for entry in zip(found, leaf_paths(like), types, strict=True)]


def _refuse_captured(f: Callable[..., Any]) -> None:
    """The function may run once the transform has ended, when nothing would notice that it reads such an array."""
    for place in Discovery().run([("self", f)]).arrays:
        if isinstance(x := place.value(), Array) and x._node.scopes and x._is_followed():
            problem = f"the function reads '{place.label}', which a transform follows; pass it as an argument"
            raise TraceError(_NAME, problem, user_line())


def pure_callback(
    f: Callable[..., Any], like: Any, /, *args: Any, vmap_method: str | None = None, **options: Any
) -> Any:
    """`f(*args, **options)` with NumPy arrays in place of the arrays, in compiled code and loops too.

    `like` is a tree of arrays with the results' shapes and dtypes. `f` must be pure, since a call may be repeated or
    left out. For derivatives, call this in a `custom_function` that has a rule.

    `vmap` calls `f` for each example. With `vmap_method="broadcast_all"` it calls `f` once, with the batch as every
    array's first axis; with "expand_dims", that axis has size 1 in the arrays that are not mapped.

    >>> nv.compile(lambda x: nv.pure_callback(np.sort, x, x) + 1)(nv.array([3.0, 2.0]))
    array([3., 4.], dtype=float32)
    """
    require_callable(f, _NAME)
    if vmap_method not in _VMAP_METHODS:
        raise InvalidValueError(_NAME, f"vmap_method must be one of {_VMAP_METHODS}, not {vmap_method!r}")
    given, wanted = Flat((args, options), _NAME), Flat(like, _NAME, numbers=NUMBERS)
    refuse_hidden_arrays(given)
    if not wanted.leaves or any(isinstance(x, Static) and x.value is not None for _, x in walk(wanted.structure)):
        raise InvalidTypeError(_NAME, f"`like` must hold arrays such as nv.zeros(shape, dtype), not {like!r}")
    if context.scopes:
        _refuse_captured(f)

    def run() -> Any:
        device = body_device(given.leaves)
        # Whatever is computed from this last input is evaluated early, before the state that `f` reads can change.
        urgent = from_numpy(np.zeros((), bool), device)
        urgent.weight = URGENT_WEIGHT
        types = [x.type._replace(device=device) for x in leaf_nodes(wanted, device)]
        host = HostFunction(f, partial(_call, f, given.structure, wanted.structure, line), vmap_method, line)
        return wanted.rebuilt(outputs(apply_multi(PURE_CALLBACK, [*leaf_nodes(given, device), urgent], (host,), types)))

    line = user_line()
    return or_failed(run, lambda: like)
