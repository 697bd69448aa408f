"""`Array`, `Param` and `x.at`. Ops make arrays, so they lie above this module, and methods find them in `OPS`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias, TypedDict, Unpack, cast

import numpy as np

from nuvec._core.base.devices import Device
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.lazy import imported
from nuvec._core.graph.node import Node
from nuvec._frontend.arrays.arguments import StreamLike
from nuvec._frontend.arrays.handle import Handle
from nuvec._frontend.arrays.scalars import mark_of
from nuvec._frontend.arrays.trainable import Trainable

if TYPE_CHECKING:
    from nuvec._frontend.arrays.methods import Methods
else:
    Methods = Handle

ArrayLike: TypeAlias = Any  # an Array, a NumPy array or scalar, a Python number, or nested lists of those
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
OPS: dict[str, Callable[..., Array]] = {}  # filled by `ops.methods`
_PLAIN_OPERANDS = (Handle, float, int)
_OPERANDS = (np.ndarray, np.generic, list, tuple, complex)


def overrides(cls: type, protocol: str) -> bool:
    """Whether another library's class takes NumPy's calls itself, or refuses them (NEP 13 and NEP 18)."""
    default = getattr(np.ndarray, protocol)
    return getattr(cls, protocol, default) is not default and not issubclass(cls, Handle)


def _is_foreign(operand: Any) -> bool:
    """Whether it does its own arithmetic (NEP 13), as a NumPy array with units does."""
    return type(operand) is not np.ndarray and overrides(type(operand), "__array_ufunc__")


def is_scipy_sparse(x: Any) -> bool:
    return (module := sys.modules.get("scipy.sparse")) is not None and bool(module.issparse(x))


def _method(name: str) -> Callable[..., Array]:
    def method(self: Array, *args: Any, **options: Any) -> Any:
        for unset in ("out", "dtype") if options else ():  # np.sum(x) and its kin pass these
            if options.get(unset, ...) is None:
                del options[unset]
        return OPS[name](self, *args, **options)

    def view(self: Array, *args: Any, **options: Any) -> Any:
        if args and isinstance(args[0], int | tuple):
            raise InvalidTypeError("view", "takes a dtype; for another shape, use x.reshape(...)")
        return method(self, *args, **options)

    chosen = view if name == "view" else method
    chosen.__name__, chosen.__doc__ = name, f"`nv.{name}` of this array."
    return chosen


def _methods(names: str) -> Iterator[Callable[..., Array]]:
    return map(_method, names.split())


def _property(name: str, doc: str) -> Any:
    return property(lambda self: OPS[name](self), doc=doc)


def _operator(name: str, *, swap: bool = False) -> Callable[[Array, ArrayLike], Array]:
    def operator(self: Array, other: ArrayLike, /) -> Any:
        if not isinstance(other, _PLAIN_OPERANDS) and (not isinstance(other, _OPERANDS) or _is_foreign(other)):
            if name == "matmul" and is_scipy_sparse(other) and other.ndim == 2:
                return imported("nuvec.sparse.csr").scipy_product(other, self, not swap)
            return NotImplemented
        return OPS[name](other, self) if swap else OPS[name](self, other)

    return operator


def _operators(name: str) -> tuple[Callable[[Array, ArrayLike], Array], ...]:
    def in_place(self: Array, other: ArrayLike) -> Array:
        if not isinstance(other, _PLAIN_OPERANDS) and _is_foreign(other):
            raise InvalidTypeError(name, f"a {type(other).__name__} does its own arithmetic, which is not in place")
        return OPS["_update_in_place"](self, name, other)

    return _operator(name), _operator(name, swap=True), in_place


class Array(Methods):
    """A lazy array: a mutable handle on an immutable value. Make one with `nv.array`.

    In-place syntax (`x += y`, `x[i] = v`, `x.assign(v)`) changes this handle only, and keeps its shape and dtype.
    As in NumPy, `+=` on an element or a computed number gives a new one.

    >>> x = nv.array([1.0, 2.0, 3.0])
    >>> head = x[:2]
    >>> x[0] = 9
    >>> x, head
    (array([9., 2., 3.], dtype=float32), array([1., 2.], dtype=float32))
    """

    __slots__ = ()
    __array_priority__ = 100  # the operators of libraries that predate `__array_ufunc__` give way to ours

    def __init__(self, data: ArrayLike, dtype: Any = None, device: Device | None = None) -> None:
        source = OPS["array"](data, dtype, device=device)
        self._node, self._born, self._base, self._in_place = source._node, source._born, None, not source._node.shape

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __pos__, __abs__, __invert__ = _methods("negative positive abs bitwise_invert")
    __hash__ = object.__hash__

    if not TYPE_CHECKING:  # `Methods` has their signatures
        add, subtract, multiply, divide, matmul, dot = _methods("add subtract multiply divide matmul dot")
        abs, square, sqrt, rsqrt, reciprocal, sign = _methods("abs square sqrt rsqrt reciprocal sign")
        exp, expm1, log, log1p, log2, log10, sigmoid = _methods("exp expm1 log log1p log2 log10 sigmoid")
        sin, cos, tan, tanh, erf, conj, conjugate = _methods("sin cos tan tanh erf conj conjugate")
        clip, round, floor, ceil, astype, view = _methods("clip round floor ceil astype view")
        sum, prod, mean, var, std, max, min, all, any = _methods("sum prod mean var std max min all any")
        argmax, argmin, nonzero, logsumexp, softmax = _methods("argmax argmin nonzero logsumexp softmax")
        cumsum, cumprod, cummax, cummin, logcumsumexp = _methods("cumsum cumprod cummax cummin logcumsumexp")
        argsort, argpartition, searchsorted, take = _methods("argsort argpartition searchsorted take")
        squeeze, flatten, unflatten, ravel, swapaxes = _methods("squeeze flatten unflatten ravel swapaxes")
        moveaxis, diag, diagonal, trace, repeat, split = _methods("moveaxis diag diagonal trace repeat split")
        zeros_like, ones_like, copy = _methods("zeros_like ones_like copy")

    def reshape(self, *sizes: Any, shape: Any = (), **options: Any) -> Array:
        """`x.reshape(2, 3)` or `x.reshape((2, 3))`."""
        return OPS["reshape"](self, sizes[0] if len(sizes) == 1 else sizes or shape, **options)

    def transpose(self, *order: Any, axes: Any = None, **options: Any) -> Array:
        """`x.transpose()`, `x.transpose(1, 0)` or `x.transpose((1, 0))`."""
        return OPS["transpose"](self, order[0] if len(order) == 1 else order or axes, **options)

    T: Array = _property("transpose", "With the order of the axes reversed.")
    mT: Array = _property("matrix_transpose", "With the last two axes swapped.")
    real: Array = _property("real", "The real part.")
    imag: Array = _property("imag", "The imaginary part.")

    def to_device(self, device: Device, /, *, stream: StreamLike = None) -> Array:
        """The same values on another device. Gradients flow through the move.

        >>> nv.ones(2).to_device(nv.gpu(0)).device
        gpu(0)
        """
        return OPS["_to_device"](self, device)

    def __getitem__(self, index: Any) -> Array:
        return OPS["_subscript"](self, index)

    def __setitem__(self, index: Any, values: ArrayLike) -> None:
        OPS["_set_items"](self, index, values)

    def _note_write(self) -> None:
        OPS["_note_write"](self)

    def assign(self, values: ArrayLike) -> Self:
        """Give this handle new values, broadcast and cast to its shape and dtype.

        >>> nv.zeros(2).assign(7)
        array([7., 7.], dtype=float32)
        """
        self._write(OPS["_assigned"](OPS["_current"](self), values)._peek())
        return self

    def fill(self, value: ArrayLike) -> None:
        """Set every element, in place."""
        self.assign(value)

    def sort(self, axis: int = -1, **options: Any) -> None:
        """Sort in place, as in NumPy. `nv.sort` gives a new array."""
        self.assign(OPS["sort"](OPS["_current"](self), axis=axis, **options))

    @property
    def at(self) -> At:
        """`x.at[index].set(v)`, `.add`, `.multiply`, `.min` and the like give a changed copy.

        >>> nv.zeros(3).at[[0, 0, 2]].add(1)
        array([2., 0., 1.], dtype=float32)
        """
        return At(self)

    def backward(self, *args: Any, **options: Any) -> None:
        """Only a `Variable` has a graph to go back through."""
        self.check()
        fix = "compute it from nuvec.autograd.tracked(x) or trained(x), outside no_grad(), or use nv.grad"
        raise InvalidValueError("backward", f"this array is a constant, which has no gradient; {fix}")

    def __iter__(self) -> Iterator[Array]:
        if not self.shape:
            raise InvalidTypeError("iter", "an array with no axes cannot be iterated over")
        self._read()
        return OPS["_rows"](self)  # type: ignore[return-value]

    def __divmod__(self, other: ArrayLike) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: ArrayLike) -> tuple[Array, Array]:
        return other // self, other % self

    def __round__(self, ndigits: int = 0) -> Array:
        return OPS["round"](self, ndigits)

    def __contains__(self, value: ArrayLike) -> bool:
        return bool(OPS["any"](self == value))

    @property
    def _numba_type_(self) -> None:
        """Numba asks as an `@njit` function is called. With no type, the call goes on to `njit_calls`."""
        if "numba" in sys.modules:
            imported("nuvec._frontend.transforms.njit_calls").intercept_numba()
        raise AttributeError("_numba_type_")

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in API_VERSIONS:
            raise InvalidValueError("__array_namespace__", f"api_version {api_version!r} is not one of {API_VERSIONS}")
        return __import__("nuvec")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        return OPS["_apply_ufunc"](ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return OPS["_apply_function"](function, types, args, options)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = np.array(self), None, self.device
        return (Array, arguments) if self.shape or mark_of(self) else (Array, arguments, (None, {"_in_place": False}))


class Param(Trainable, Array):
    """A trainable array. One `Param` in two places of a tree is one parameter. A frozen one gets zero gradients.

    >>> params = {"w": nv.Param([1.0]), "b": nv.Param([1.0], frozen=True)}
    >>> grads = nv.grad(lambda p: nv.sum(3 * p["w"] + p["b"]))(params)
    >>> grads["w"].tolist(), grads["b"].tolist()
    ([3.0], [0.0])
    """

    __slots__ = ("frozen",)

    def __init__(self, array: ArrayLike, frozen: bool = False) -> None:
        super().__init__(array)
        self.frozen = frozen

    def _like(self, node: Node) -> Self:
        param = self._of(node)
        param.frozen = self.frozen
        return param

    def _label(self) -> str:
        return "frozen Param" if self.frozen else "Param"

    def __reduce__(self) -> tuple[Any, ...]:
        return Param, (wrap(self._peek()), self.frozen)


class AtOptions(TypedDict, total=False):
    mode: str | None
    indices_are_sorted: bool  # JAX's hints, which change nothing
    unique_indices: bool


class _Update(Protocol):
    def __call__(self, values: ArrayLike, **options: Unpack[AtOptions]) -> Array: ...


def _update(kind: str) -> _Update:
    def method(self: At, values: ArrayLike, **options: Unpack[AtOptions]) -> Array:
        return OPS["_change_items"](self._array, self._index, values, kind, _mode(options))

    return cast(_Update, method)


def _mode(options: AtOptions) -> str | None:
    if unknown := options.keys() - AtOptions.__optional_keys__:
        raise InvalidTypeError("index", f"`.at` has no option {unknown.pop()!r}")
    return options.get("mode")


class At:
    """Each method but `get` gives a changed copy, in which a repeated index counts each time.

    An index out of range raises, unless `mode` is "clip", "wrap", or "drop" (also "fill"), which skips it.
    """

    def __init__(self, array: Array, index: Any = ...) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> At:
        if self._index is not ...:
            raise InvalidTypeError("index", "`.at` takes one index; write x.at[i, j] instead of x.at[i][j]")
        return At(self._array, index)

    def get(self, *, fill_value: ArrayLike = None, **options: Unpack[AtOptions]) -> Array:
        """`x[index]`. A `fill_value` stands in for what is out of range."""
        mode = _mode(options) or (None if fill_value is None else "fill")
        return OPS["_get_item"](self._array, self._index, mode, fill_value)

    set, add, subtract, multiply, divide, power = map(_update, ("set", "sum", "subtract", "prod", "divide", "power"))
    min, max = map(_update, ("min", "max"))
    minimum, maximum, mul = min, max, multiply


wrap = Array._of
Array.__module__ = Param.__module__ = "nuvec"  # so that unpickling them imports the ops too
