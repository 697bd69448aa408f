"""`eval_shape`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nuvec._core.base.checks import require_callable
from nuvec._core.graph.node import NO_VALUE, Node, Type, connect, failed
from nuvec._frontend.transforms.compiling.calls import FlatCall, direct_names, parameter_names
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees.flat import build, handles


def eval_shape(f: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """The tree that `f(*args, **options)` would give, with arrays that have a shape and dtype but no value.

    Nothing is computed, drawn or changed. Such arrays may be passed to `eval_shape` again.

    >>> nv.eval_shape(nv.matmul, nv.ones((2, 3)), nv.ones((3, 4))).shape
    (2, 4)
    """
    require_callable(f, "eval_shape")
    trace = Trace(f, FlatCall("eval_shape", direct_names(f), parameter_names(f), args, options))
    pairs = zip(trace.tape.output_types, trace.errors, strict=True)
    return build(trace.result, handles(failed(error) if error else _valueless(t) for t, error in pairs))


def _valueless(array_type: Type) -> Node:
    node = connect(NO_VALUE, (), (), array_type)
    node.origin = None  # there is nothing to search for NaNs
    return node
