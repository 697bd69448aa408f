"""Looking inside compiled code and loops. Callbacks run once, in program order, whatever is differentiated."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from nuvec._core.base.checks import require_callable
from nuvec._core.base.context import context
from nuvec._core.base.dtypes import NumpyArray
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.control.foreign import CALLBACK
from nuvec._core.graph.node import apply_multi
from nuvec._core.primitives.views import stop_gradient
from nuvec._frontend.transforms.bodies import body_device, leaf_nodes
from nuvec._frontend.trees.flat import Flat, build
from nuvec._runtime.evaluate import emit_effect

__all__ = ["callback", "nans", "print"]
__dir__ = __all__.copy


def callback(f: Callable[..., Any], /, *args: Any, ordered: bool = True, **options: Any) -> None:
    """Call `f(*args, **options)` each time the program gets here, with NumPy arrays in place of the arrays.

    `ordered` is accepted as in JAX; calls are always in order. Derivatives do not repeat it. Under `vmap` it runs for
    each example if any argument is mapped, and otherwise once.

    >>> seen = []
    >>> nv.compile(lambda x: nv.debug.callback(seen.append, x * 2))(nv.ones(2))
    >>> seen
    [array([2., 2.], dtype=float32)]
    """
    require_callable(f, "debug.callback")
    flat = Flat((args, options), "debug.callback")
    structure = flat.structure

    def call(*arrays: NumpyArray) -> None:
        values = iter(arrays)
        positional, named = build(structure, lambda role: next(values))
        f(*positional, **named)

    call.__wrapped__ = f  # type: ignore[attr-defined]  # so that `compile` does not guard what it reads
    nodes = leaf_nodes(flat, body_device(flat.leaves))
    emit_effect(apply_multi(CALLBACK, list(map(stop_gradient, nodes)), (call,), []))


def print(fmt: Any, /, *args: Any, **options: Any) -> None:
    """Print `fmt.format(*args, **options)` each time the program gets here. Without a format string, print the values.

    >>> nv.debug.print("loss {:.3f}", nv.array(0.25))
    loss 0.250
    """
    if not isinstance(fmt, str):
        callback(builtins.print, fmt, *args)
        return

    def show(*values: Any, **named: Any) -> None:
        try:
            text = fmt.format(*values, **named)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise InvalidValueError("debug.print", f"the format {fmt!r} does not fit its values: {error!r}") from None
        builtins.print(text, *(values if "{" not in fmt else ()))

    callback(show, *args, **options)


def nans(enabled: bool = True) -> AbstractContextManager[None]:
    """In this block the first op to give a NaN raises `FloatingPointError`, with its name and your line.

    It covers derivatives, compiled code and loops. Every op is checked, so it is slow. A NaN that `where` later
    discards counts, as does the first op on an input that was NaN already. Compiled functions trace again for it, and
    skip ops whose results nothing uses.

    >>> try:
    ...     with nv.debug.nans():
    ...         nv.sqrt(nv.array(-1.0))
    ... except FloatingPointError as error:
    ...     print(error.op_name)
    sqrt
    """
    return context.changed(watch_nans=bool(enabled))
