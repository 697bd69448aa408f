"""NumPy's functions on nuvec arrays. They run as the op of the same name, so that transforms see them.

Any other call is NumPy's own, on the values. Reading those raises wherever it would lose a gradient.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from nuvec.arrays.handle import Handle
from nuvec.base.errors import InvalidTypeError, InvalidValueError

_NAMESPACES = {"numpy": "nuvec.ops", "numpy.linalg": "nuvec.linalg", "numpy.fft": "nuvec.fft"}
_UFUNC_SPELLINGS = {
    "absolute": "abs",
    "rint": "round",
    "invert": "bitwise_invert",
    "expit": "sigmoid",
    "gammaln": "lgamma",
    "psi": "digamma",
}
# These look only at an array's attributes.
_DESCRIBING = {np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.result_type, np.can_cast}
# Libraries call these to get a NumPy array or a bool, so they become our ops only under a transform.
_CONVERTING = {
    np.atleast_1d,
    np.atleast_2d,
    np.atleast_3d,
    np.ravel,
    np.copy,
    np.broadcast_arrays,
    np.allclose,
    np.array_equal,
    np.empty_like,
}
_NAMESAKES = {np.put_along_axis}  # NumPy's works in place


def apply_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    ours = _op_for(ufunc)
    if ours and method == "__call__" and not options:
        return ours(*inputs)
    out = options.get("out", [None])[0]
    if isinstance(out, Handle) and ufunc.nout == 1 and "where" not in options:
        del options["out"]
        return out.assign(apply_ufunc(ufunc, method, inputs, options))  # type: ignore[attr-defined]
    if method == "at" and isinstance(inputs[0], Handle):  # NumPy would write through the read-only flag
        return NotImplemented
    return _on_values(getattr(ufunc, method), inputs, options)


def apply_function(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if function in _DESCRIBING:
        return function.__wrapped__(*args, **options)
    ours = _op(_NAMESPACES[function.__module__], function.__name__) if function.__module__ in _NAMESPACES else None
    is_wanted = function not in _CONVERTING or any(isinstance(x, Handle) and x._is_followed() for x in args)
    if ours and is_wanted and function not in _NAMESAKES and (call := _translated(function, ours, args, options)):
        try:
            return ours(*call.args, **call.kwargs)
        except (InvalidTypeError, InvalidValueError):  # NumPy may know an option's value that we do not
            with suppress(Exception):  # our error says more
                return _on_values(function, args, options)
            raise
    return _on_values(function, args, options)


@lru_cache(256)
def _op_for(ufunc: np.ufunc) -> Callable[..., Any] | None:
    """Anyone can make a ufunc and call it anything, so only NumPy's and SciPy's go by their names."""
    name = ufunc.__name__
    is_known = ufunc is getattr(np, name, None) or ufunc is getattr(sys.modules.get("scipy.special"), name, None)
    return _op("nuvec.ops", _UFUNC_SPELLINGS.get(name, name)) if is_known else None


@cache
def _op(namespace: str, name: str) -> Callable[..., Any] | None:
    found = getattr(import_module(namespace), name, None)
    return found if callable(found) else None


@cache
def _signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # some of NumPy's are written in C
        return None


def _translated(function: Any, ours: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The arguments bound to our op, or None if it lacks one. Optional ones go by name, as their order may differ."""
    signature, theirs = _signature(ours), _signature(function)
    assert signature is not None
    own = list(signature.parameters.values())
    named = dict(options)
    if theirs is not None and not any(p.kind is p.VAR_POSITIONAL for p in (*own, *theirs.parameters.values())):
        count = sum(p.kind is p.POSITIONAL_ONLY or (p.kind is not p.KEYWORD_ONLY and p.default is p.empty) for p in own)
        names = list(theirs.parameters)
        named |= zip(names[count:], args[count:], strict=False)
        args = (*args[:count], *(named.pop(name) for name in names[len(args) : count] if name in named))
        for name, parameter in theirs.parameters.items():
            if name in named and named[name] is parameter.default and name not in signature.parameters:
                del named[name]
    if named.get("dtype") is not None:
        named["dtype"] = np.dtype(named["dtype"])  # to NumPy, `float` is float64
    try:
        return signature.bind(*args, **named)
    except TypeError:
        return None


def _on_values(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return function(*_values(args), **{name: _values(value) for name, value in options.items()})


def _values(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map(_values, x))
    return np.asarray(x) if isinstance(x, Handle) else x
