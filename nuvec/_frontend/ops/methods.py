"""What the methods of `Array` call: the public ops, subscripts that keep a view linked, and NumPy's protocols.

NumPy's functions run as the op of the same name, so that transforms see them. Any other call is NumPy's own, on the
values. Reading those raises wherever it would lose a gradient.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from nuvec._core.base.context import context
from nuvec._core.base.dtypes import accumulator, float64
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.lazy import imported
from nuvec._frontend.arrays import views
from nuvec._frontend.arrays.array import OPS, Array, ArrayLike, Param, overrides
from nuvec._frontend.arrays.failures import named_op
from nuvec._frontend.arrays.handle import Handle
from nuvec._frontend.arrays.operands import device_of
from nuvec._frontend.arrays.scalars import mark_of, replaced
from nuvec._frontend.arrays.unread_writes import Watched, used
from nuvec._frontend.ops import creation, subscripts

__all__ = ["Array", "Param"]

_TYPED = (Handle, np.ndarray, np.generic)
_SUBMODULES = {"numpy.linalg": "nuvec.linalg", "numpy.fft": "nuvec.fft"}
_UFUNC_SPELLINGS = {
    "absolute": "abs",
    "rint": "round",
    "invert": "bitwise_invert",
    "gammaln": "lgamma",
    "psi": "digamma",
    "_zeta": "zeta",
    "_riemann_zeta": "zeta",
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
_CONVERTING |= {np.apply_along_axis, np.piecewise}  # the function that these get may need values
_ABOVE_THE_OPS = ("apply_along_axis", "piecewise", "polyfit")
_NAMESAKES = {np.put_along_axis}  # NumPy's works in place
# NumPy would first convert these functions' integer operands to the dtype that they share with the floats.
_MIXING = {
    *(np.dot, np.vdot, np.inner, np.outer, np.tensordot, np.einsum, np.kron, np.cross, np.convolve, np.linalg.solve),
    *(np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.append, np.where, np.clip),
    *(np.interp, np.trapezoid, np.average, np.cov, np.corrcoef, np.polyval, np.linalg.lstsq),
    *(np.correlate, np.histogram2d, np.intersect1d, np.union1d, np.setxor1d),
}
_OPERATORS = {np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.power, np.matmul}


def apply_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    kinds = ""
    for x in (*inputs, *options.get("out", ()), options.get("where")) if options else inputs:
        if isinstance(x, Handle):
            kinds += x._node.type.dtype.kind
        elif type(x) is not np.ndarray and overrides(type(x), "__array_ufunc__"):
            return NotImplemented
        elif isinstance(x, _TYPED):
            kinds += x.dtype.kind
    ours, has_integers = _op_for(ufunc, "c" in kinds or complex in map(type, inputs)), kinds.strip("fcV")
    if ours and method == "outer" and not options:
        return _outer(ufunc, *inputs)
    if ours and method == "__call__" and not options:
        return ours(*(_in_numpys_precision(ufunc, inputs) if has_integers else inputs))
    out = options.get("out", [None])[0]
    if isinstance(out, Handle) and ufunc.nout == 1 and "where" not in options:
        del options["out"]
        result = apply_ufunc(ufunc, method, inputs, options)
        if not np.can_cast(accumulator(result.dtype), accumulator(out.dtype), options.get("casting", "same_kind")):
            raise InvalidTypeError(ufunc.__name__, f"an `out` of {out.dtype} cannot hold a {result.dtype} result")
        return out.assign(result)  # type: ignore[attr-defined]
    if method == "at" and isinstance(inputs[0], Handle):  # NumPy would write through the read-only flag
        return NotImplemented
    return _on_values(ufunc if method == "__call__" else getattr(ufunc, method), inputs, options)


def _outer(op: Callable[..., Any], x1: ArrayLike, x2: ArrayLike, /) -> Any:
    """The op of each element of `x1` with each of `x2`. The result has the axes of `x1`, then those of `x2`."""
    first, second = (creation.array(x, device=device_of(x1, x2)) if isinstance(x, Sequence) else x for x in (x1, x2))
    return op(first[(..., *[None] * np.ndim(second))] if np.ndim(first) else first, second)


def apply_function(function: Any, types: Iterable[type], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if any(overrides(cls, "__array_function__") for cls in types):
        return NotImplemented
    if function in _DESCRIBING:
        return function.__wrapped__(*args, **options)
    ours = _op(function.__module__, function.__name__)
    is_wanted = function not in _CONVERTING or any(
        isinstance(x, Handle) and x._is_followed() for x in (*args, *options.values())
    )
    if ours and is_wanted and function not in _NAMESAKES and (call := _translated(function, ours, args, options)):
        try:
            return _call_in_numpys_precision(function, ours, call.args, call.kwargs)
        except (InvalidTypeError, InvalidValueError):  # NumPy may know an option's value that we do not
            if not any(issubclass(cls, np.ma.MaskedArray) for cls in types):  # NumPy's functions drop masks too
                with suppress(Exception):  # our error says more
                    return _on_values(function, args, options)
            raise
    return _on_values(function, args, options)


def _is_integral(x: Any) -> bool:
    return isinstance(x, _TYPED) and (x._node.type if isinstance(x, Handle) else x).dtype.kind in "biu"


def _in_numpys_precision(ufunc: np.ufunc, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Integers become float64 where the ufunc's own loop takes them so. Our ops would make them float32."""
    first = inputs[0]
    if ufunc in _OPERATORS and isinstance(first, np.ndarray | np.generic) and first.dtype.kind not in "biu":
        return inputs  # `a * x` comes here too, and must promote as `x * a` does
    if any(isinstance(x, Handle) and x.is_failed() for x in inputs):
        return inputs
    if ufunc is np.ldexp and first.__class__ in (int, float):  # its exponents stay integers, so they widen nothing
        return np.float64(first), inputs[1]
    classes = [x.__class__ if x.__class__ in (int, float, complex) else _dtype_of(x) for x in inputs]
    try:
        *loop, result = ufunc.resolve_dtypes((*classes, *[None] * ufunc.nout))
    except TypeError:  # our op takes them, or says why not
        return inputs
    if result.kind == "b":  # our comparisons are exact
        return inputs
    pairs = zip(inputs, loop, strict=False)
    return tuple(x.astype(float64) if _is_integral(x) and dtype.char in "dD" else x for x, dtype in pairs)


def _dtype_of(x: Any) -> Any:
    return x.dtype if isinstance(x, _TYPED) else OPS["asarray"](x).dtype


def _widened(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(map(_widened, x))
    return x.astype(float64) if _is_integral(x) and not isinstance(x, np.generic) else x  # a scalar may be an axis


@context.restoring
def _call_in_numpys_precision(function: Any, ours: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """NumPy's functions compute in float64 what they do not compute in integers."""
    given = [*args[function is np.where :], *options.values()]  # a condition is no number
    arrays = [x for arg in given for x in (arg if type(arg) in (list, tuple) else [arg]) if isinstance(x, _TYPED)]
    integral = [x for x in arrays if _is_integral(x)]
    if not integral or any(isinstance(x, Handle) and x.is_failed() for x in arrays):
        return ours(*args, **options)
    if len(integral) == len(arrays):
        with context.changed(default_float=float64):
            return ours(*args, **options)
    if function in _MIXING and any(x.itemsize > 2 for x in integral):  # float32 holds the narrower ones
        args, options = _widened(args), {name: _widened(value) for name, value in options.items()}
    return ours(*args, **options)


@lru_cache(256)
def _op_for(ufunc: np.ufunc, is_complex: bool) -> Callable[..., Any] | None:
    """Our op of the ufunc's name. Only NumPy's and SciPy's count, since another's name may mean anything."""
    name = ufunc.__name__
    spelled = _UFUNC_SPELLINGS.get(name, name)
    if ufunc is getattr(np, name, None):
        return OPS.get(spelled)
    if ufunc is getattr(sys.modules.get("scipy.special._ufuncs"), name, None):
        return OPS.get(spelled) or (None if is_complex else getattr(imported("nuvec.special"), spelled, None))
    return None


@cache
def _op(module: str, name: str) -> Callable[..., Any] | None:
    """Our namesake of a function in one of NumPy's modules."""
    if module == "numpy":
        return getattr(sys.modules["nuvec"], name) if name in _ABOVE_THE_OPS else OPS.get(name)
    found = getattr(imported(_SUBMODULES[module]), name, None) if module in _SUBMODULES else None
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
    def values(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return (list if isinstance(x, list) else tuple)(map(values, x))
        if isinstance(x, Handle) and context.scopes:
            x._released("asarray", function)  # so that a refusal names the function
        return np.asarray(x) if isinstance(x, Handle) else x

    return function(*values(args), **{name: values(value) for name, value in options.items()})


_PLAIN_INDICES = (int, slice)


def _subscript(x: Array, index: Any) -> Array:
    item = subscripts.plain_item(x, index)
    if item is None:
        return views.link_item(subscripts.get_item(x, index), x, index)
    if type(index) in _PLAIN_INDICES or (type(index) is tuple and ... not in index):
        return views.link(item, x, views.ITEM, index)
    return views.link_item(item, x, index)


def _set_items(x: Array, index: Any, values: ArrayLike) -> None:
    if isinstance(values, Watched):  # `x[i] += v` ends here, which counts as using the view `x[i]`
        used(values)
    x._write(subscripts.change_items(views.current(x), index, values, "set")._peek())


def _update_in_place(x: Array, name: str, other: ArrayLike) -> Any:
    old = x if getattr(x, "_base", None) is None else views.current(x)
    if not (old._node.type.shape or mark_of(x)):
        return replaced(x, OPS[name](x, other), name)
    x._write(subscripts.keeping_type(name)(old, other)._peek())
    return x


def register(namespace: Mapping[str, Any]) -> None:
    """Fills `OPS` with the public functions, and with the internal ones under a leading underscore."""
    OPS.update((name, value) for name, value in namespace.items() if callable(value))
    for name, op in OPS.items():
        if isinstance(ufunc := vars(np).get(name), np.ufunc) and ufunc.nin == 2 and ufunc.signature is None:
            op.outer = partial(named_op(name)(_outer), op)  # type: ignore[attr-defined]
    internal: list[Any] = [_subscript, _set_items, _update_in_place, views.current, views.note_write, views.rows]
    internal += [subscripts.get_item, subscripts.change_items, subscripts.assigned, creation.to_device]
    internal += [apply_ufunc, apply_function]
    OPS.update((f"_{function.__name__.lstrip('_')}", function) for function in internal)
