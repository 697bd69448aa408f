"""The mutable handle on an immutable node: identity, reading and writing. `Array` adds the maths."""

from __future__ import annotations

import sys
from itertools import accumulate
from operator import attrgetter, mul
from types import FrameType
from typing import Any, Self

import numpy as np

from nuvec._core.base.context import context, threads_off_fast_path
from nuvec._core.base.devices import CPU, Device
from nuvec._core.base.dlpack import DLPACK_CPU, DLPACK_CUDA, ExportError, to_capsule
from nuvec._core.base.dtypes import DType, NumpyArray, float32, is_bfloat16, is_complex, is_integer, uint16
from nuvec._core.base.errors import (
    InvalidIndexError,
    InvalidTypeError,
    InvalidValueError,
    TraceError,
    refused_memory,
    user_line,
)
from nuvec._core.base.habits import OF_ARRAYS, advise, refuse_call
from nuvec._core.base.layout import Shape
from nuvec._core.base.limits import require_room
from nuvec._core.graph.node import FAILED, LARGE_WEIGHT, NO_VALUE, Node, Type
from nuvec._core.graph.scope import VARIABLES, innermost_abstract, serials, still_open
from nuvec._core.walks.activity import differentiating_scope
from nuvec._frontend.arrays.refusals import lost_gradient, refuse_foreign_read
from nuvec._frontend.arrays.unread_writes import check_overdue, overdue
from nuvec._runtime.evaluate import dense_values, evaluate_early, evaluate_one, to_host

_STEP_FUNCTIONS = ("bool", "int")  # their slope is zero, so reading by them drops no gradient


def _of_type(name: str, doc: str) -> Any:
    return property(attrgetter(f"_type.{name}"), doc=doc)


def _is_in_sparse_product(x: Handle, frame: FrameType | None) -> bool:
    """Whether SciPy converts `x` for `A @ x`. It has no protocol, and gives way only to what seems to be no array.

    If this misses, SciPy multiplies the values, which a transform refuses as it does any other read.
    """
    caller = frame and frame.f_back
    if caller is None or caller.f_code.co_name != "__matmul__":
        return False
    if not str(caller.f_globals.get("__name__")).startswith("scipy.sparse._"):
        return False
    return caller.f_locals.get("other") is x and getattr(caller.f_locals.get("self"), "ndim", None) == 2


class Handle:
    __slots__ = ("__weakref__", "_base", "_born", "_in_place", "_node", "_watchers")
    _node: Node
    _born: int  # unset on a compiled call's results, which are older than any open scope
    _in_place: Any  # true if `+=` changes this handle though it has no axes; else, or if unset, it is a scalar
    _base: Any  # the `views.Link` of a view; else None, or unset

    @classmethod
    def _of(cls, node: Node) -> Self:
        handle = object.__new__(cls)
        handle._node, handle._born, handle._base = node, next(serials), None
        if node.scopes and VARIABLES in node.scopes:
            VARIABLES.on_new(handle)
        if (node.weight > LARGE_WEIGHT and not node.scopes) or (threads_off_fast_path and node.origin is not None):
            evaluate_early([node])
        return handle

    def _like(self, node: Node) -> Self:
        """A new handle with this one's class and flags."""
        handle = self._of(node)
        if not node.type.shape:
            handle._in_place = getattr(self, "_in_place", None)
        return handle

    def _peek(self) -> Node:
        """The node, failed or not."""
        if overdue:
            check_overdue()
        return context.recorder.read(self) if threads_off_fast_path and context.recorder else self._node

    def _read(self) -> Node:
        if overdue:
            check_overdue()
        node = context.recorder.read(self) if threads_off_fast_path and context.recorder else self._node
        if node.error is not None:
            raise node.error.fresh(inherited=True)
        return node

    def _write(self, node: Node) -> None:
        scope = innermost_abstract() if context.scopes else None
        if scope is None or getattr(self, "_born", 0) > scope.start:
            self._node = node
            if node.scopes and VARIABLES in node.scopes:
                VARIABLES.on_write(self)
            if getattr(self, "_base", None) is not None:
                self._note_write()
        elif context.recorder is not None and context.recorder.scope is scope:
            context.recorder.write(self, node)
        else:
            raise TraceError(
                scope.name,
                "the function changes an array from outside in place; pass the array in and return its new value",
                user_line(),
            )

    def _note_write(self) -> None:
        """Called after a write to a view, which may have to reach its base."""
        raise NotImplementedError

    @property
    def _type(self) -> Type:
        """The node's type. It never changes, so a trace need not count this as reading the array."""
        node = self._node
        if node.prim is FAILED:
            assert node.error is not None
            raise node.error.fresh(inherited=True)
        return node.type

    shape: Shape = _of_type("shape", "The size of each axis.")
    dtype: DType = _of_type("dtype", "The type of the elements, such as `nv.float32`.")
    device: Device = _of_type("device", "Where the array lives.")
    nbytes: int = _of_type("nbytes", "The bytes that the elements take.")
    itemsize: int = _of_type("dtype.itemsize", "The bytes of one element.")

    @property
    def size(self) -> int:
        """The number of elements."""
        refuse_call("size", "x.size is the number of elements; for the axes' sizes, use x.shape or x.shape[axis]")
        return self._type.size

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._type.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("len", "an array with no axes has no length")
        return self.shape[0]

    def is_failed(self) -> bool:
        """Whether this array is known to have failed. Evaluates nothing."""
        return self._node.error is not None

    def check(self) -> Self:
        """This array, or the error that it failed with."""
        if self._node.error is not None:
            raise self._node.error.fresh()
        return self

    def eval(self) -> Self:
        """Compute the value now, and return this array."""
        evaluate_one(self._peek())
        return self

    def _host(self) -> NumpyArray:
        node = self._peek()
        if overdue:
            check_overdue(is_final=True)
        return to_host(node)

    def _released(self, how: str, function: Any = None) -> Node:
        """The evaluated node, for code that derivatives cannot follow and a graph of variables cannot replay."""
        node = self._peek()
        if overdue:
            check_overdue(is_final=True)
        if node.value is None:
            if node.scopes and (tracing := [x for x in still_open(node.scopes) if x.abstract]):
                refuse_foreign_read(max(tracing, key=attrgetter("start")).name, how, function)
            evaluate_one(node)
        if node.scopes:
            if context.scopes and how not in _STEP_FUNCTIONS and (scope := differentiating_scope(node)) is not None:
                raise lost_gradient(scope.name, how, function)
            if VARIABLES in node.scopes:
                VARIABLES.on_read(node, how)
        elif node.from_param and VARIABLES.on_param_read and node.type.size == 1:
            VARIABLES.on_param_read(node, how)
        return node

    def _values(self, how: str) -> NumpyArray:
        return to_host(self._released(how))

    def _scalar(self, op_name: str) -> Any:
        value = self._host() if op_name == "format" else self._values(op_name)
        if value.size != 1:
            hint = "; use .any() or .all()" if op_name == "bool" else ""
            raise InvalidValueError(op_name, f"needs an array of one element, not of shape {value.shape}{hint}")
        return value.item()

    def item(self, *index: int) -> Any:
        """The only element, or the one at an index (into the flattened array, if just one), as a Python number.

        >>> nv.array([2.5]).item()
        2.5
        """
        if not index:
            return self._scalar("item")
        value = self._values("item")
        try:
            return value.item(*index)
        except (IndexError, TypeError, ValueError):
            raise InvalidIndexError("item", f"{index} is no index of one element of shape {self.shape}") from None

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers.

        >>> nv.eye(2).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        """
        value = self._values("tolist")
        require_room(8 * max(accumulate(value.shape, mul), default=1))  # an empty array may have many rows
        try:
            return value.tolist()
        except MemoryError as error:
            raise refused_memory("tolist", error) from None

    def tobytes(self) -> bytes:
        """The elements' bytes, in row-major order."""
        try:
            return self.__array__().tobytes()
        except MemoryError as error:
            raise refused_memory("tobytes", error) from None

    __bytes__ = tobytes

    def __bool__(self) -> bool:
        return bool(self._scalar("bool"))

    def _number(self, op_name: str) -> Any:
        if op_name != "complex" and is_complex(self.dtype):
            raise InvalidTypeError(op_name, f"{self.dtype} is not real; use x.real or abs(x)")
        return self._scalar(op_name)

    def __float__(self) -> float:
        return float(self._number("float"))

    def __complex__(self) -> complex:
        return complex(self._number("complex"))

    def __int__(self) -> int:
        return int(self._number("int"))

    def __index__(self) -> int:
        if self.shape or not is_integer(self.dtype):
            raise InvalidTypeError("index", f"only an integer array with no axes is an index, not {self._type}")
        return int(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NumpyArray:
        if _is_in_sparse_product(self, sys._getframe().f_back):
            return np.array(None)
        value = self._values("asarray")
        if copy is False and self.device is not CPU:
            raise InvalidValueError("asarray", f"an array on {self.device} reaches NumPy only as a copy")
        if copy:
            require_room(value.nbytes)
        # Behind a read-only buffer, the flag cannot be set back to writeable. Buffers have no format for bfloat16.
        if is_bfloat16(value.dtype):
            shared: Any = np.asarray(value.view(uint16).data.toreadonly()).view(value.dtype)
        else:
            shared = value.data.toreadonly()
        try:
            return np.array(shared, dtype, copy=copy)
        except MemoryError as error:
            raise refused_memory("asarray", error) from None

    def __dlpack__(
        self, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """A copy, unless `copy=False` asks for a view, since some importers ignore the read-only flag."""
        node = self._released("export")
        if copy is False and any(stride < 0 for stride in node.value.strides or ()):
            dense_values([node])  # negative strides abort PyTorch, so this array gets memory of its own first
        if self.device is not CPU and dl_device != (DLPACK_CPU, 0):
            options = {"stream": stream, "max_version": max_version, "dl_device": dl_device, "copy": copy}
            return node.value.export_dlpack(self._type, **options)
        if stream is not None or dl_device not in (None, (DLPACK_CPU, 0)):
            asked = f"stream={stream}, dl_device={dl_device}"
            raise ExportError("dlpack", f"an export to the CPU cannot have {asked}; move it with x.to_device(device)")
        if copy is False and self.device is not CPU:
            raise ExportError("dlpack", f"an array on {self.device} reaches the CPU only as a copy; drop copy=False")
        return to_capsule(self.__array__(copy=copy is not False), max_version, is_copy=copy is not False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CPU if self.device is CPU else DLPACK_CUDA, self.device.index

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device is CPU:
            raise AttributeError("an array on the CPU has no __cuda_array_interface__")
        return self._released("export").value.cuda_array_interface(self._type, self)  # type: ignore[no-any-return]

    def __copy__(self) -> Self:
        return self._like(self._peek())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def _is_traced(self) -> bool:
        return self._node.prim is NO_VALUE or any(scope.abstract for scope in self._peek().scopes)

    def _is_followed(self) -> bool:
        """Whether a transform needs to see what is done with this array."""
        return self._is_traced() or differentiating_scope(self._peek()) is not None

    def _label(self) -> str:
        return "array"

    def __repr__(self) -> str:
        if self._node.error is not None:
            return f"failed {self._label()}({self._node.error})"
        if self._is_traced():
            return f"traced {self._label()}(shape={self.shape}, dtype={self.dtype})"
        prefix = self._label() + "("
        value = self._host()
        text = np.array2string(
            value.astype(float32) if is_bfloat16(value.dtype) else value, separator=", ", prefix=prefix
        )
        extras = ([] if self.size else [f"shape={self.shape}"]) + [f"dtype={self.dtype}"]
        return f"{prefix}{', '.join([text, *extras, *([] if self.device is CPU else [f'device={self.device}'])])})"

    def __str__(self) -> str:
        return repr(self.check())

    def __format__(self, spec: str) -> str:
        return format(self._scalar("format"), spec) if spec else str(self)


advise(Handle, OF_ARRAYS)
