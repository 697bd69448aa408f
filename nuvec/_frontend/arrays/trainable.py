"""Which arrays are parameters, and what a `Param` needs among variables: a node of its own, and its gradient."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nuvec._core.base.context import context, threads_off_fast_path
from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import float32, float64
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import BY_GRADIENT, BY_VALUE, NO_VALUE, Node
from nuvec._core.graph.scope import VARIABLES
from nuvec._core.graph.variables import alias, is_transformed, is_variable
from nuvec._frontend.arrays.handle import Handle
from nuvec._runtime.evaluate import evaluate

_SMALL = 1 << 14  # elements; for so few, building an op costs more than doing it
_parameters = weakref.WeakValueDictionary[int, Handle]()  # by id, since `==` on arrays is element-wise


class GradState(enum.Enum):
    """A gradient that has no array."""

    ZERO = enum.auto()
    FREED = enum.auto()


def freed_gradient(op_name: str) -> InvalidValueError:
    return InvalidValueError(op_name, "the gradient was freed by no_grad(); call with_grad() to restore its storage")


def unless_failed(node: Node) -> Node:
    if node.error is not None:
        raise node.error.fresh(inherited=True)
    return node


def plain(node: Node) -> Node:
    """The node's value, outside any graph of variables. A variable is evaluated, since `forward()` could change it."""
    if not is_variable(node):
        return node
    if node.meta.leaf is not None:
        return alias(node.inputs[0])
    evaluate([node])
    return alias(node)


def at_once(ufunc: np.ufunc) -> Callable[[Node, Any], Node | None]:
    """An exactly rounded op of a node and a value, done now if the node is a small float array that is ready."""
    compute = np.errstate(all="ignore")(ufunc)

    def done(x: Node, y: Any) -> Node | None:
        array_type = x.ready
        if (
            array_type is None
            or threads_off_fast_path
            or array_type.device is not CPU
            or not array_type.shape
            or x.value.size > _SMALL
        ):
            return None
        if array_type.dtype is not float32 and array_type.dtype is not float64:
            return None
        node = Node()
        node.type = node.ready = array_type
        node.value = compute(x.value, y)
        return node

    return done


def _in_place(name: str, ufunc: np.ufunc) -> Callable[[Any, Any], Any]:
    done = at_once(ufunc)

    def in_place(self: Any, other: Any) -> Any:
        own = self._node
        if isinstance(other, Handle) and other._node.ready is own.ready and (node := done(own, other._node.value)):
            self._node = node
            return self
        return getattr(super(Trainable, self), name)(other)

    return in_place


class Trainable(Handle):
    __slots__ = ("_grad",)
    frozen: bool
    _grad: Any  # unset or None until a `backward()` reaches it

    __iadd__, __isub__ = _in_place("__iadd__", np.add), _in_place("__isub__", np.subtract)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._node = plain(self._node)

    def _peek(self) -> Node:
        """Gives this `Param` a node of its own, by which a graph of variables identifies it."""
        if context.recorder is not None:
            return context.recorder.read(self)  # type: ignore[no-any-return]
        node = self._node
        if context.no_grad:
            return alias(node) if node.from_param and not is_transformed(node) else plain(node)
        mark = BY_VALUE if self.frozen else BY_GRADIENT
        if (owner := node.owner) and owner() is self:
            node.from_param = mark
            return node
        is_copy = context.scopes and getattr(self, "_born", 0) > context.scopes[0].start  # a transform's working copy
        if is_copy or node.error or node.prim is NO_VALUE or VARIABLES in node.scopes or is_transformed(node):
            return node
        own = alias(node)
        own.owner, own.version, own.from_param = weakref.ref(self), node.version, mark
        if self._node is node:  # else another thread has just written it, and that must not be lost
            self._node = own
        return own

    def _read(self) -> Node:
        node = self._node
        owner = node.owner
        if owner and owner() is self and not (node.error or threads_off_fast_path or context.no_grad):
            node.from_param = BY_VALUE if self.frozen else BY_GRADIENT
            return node  # the fast path of `_peek`
        return unless_failed(self._peek())

    @property
    def grad(self) -> Any:
        """What `backward()` has added up for this parameter, or None if none has reached it."""
        grad = getattr(self, "_grad", None)
        if type(grad) is GradState:
            if grad is GradState.FREED:
                raise freed_gradient("grad")
            grad = self._grad = self.zeros_like()  # type: ignore[attr-defined]
        if grad is not None:
            grad._in_place = True
        return grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is not None and np.shape(value) != self.shape:
            raise InvalidValueError("grad", f"the gradient must have shape {self.shape}, not {np.shape(value)}")
        self._grad = None if value is None else self.zeros_like().assign(value)  # type: ignore[attr-defined]

    def _zero_grad(self) -> None:
        if getattr(self, "_grad", None) is not None:
            self._grad = GradState.ZERO


def store_of(leaf: Any) -> Any:
    """The `Param` that holds a leaf's value and gradient: itself, or the one inside a variable. Else None."""
    return leaf if isinstance(leaf, Trainable) else getattr(leaf, "_param", None)


def mark_as_parameters(leaves: Iterable[Any]) -> None:
    """For the leaves that a layer was given, that a gradient is taken by, or that an optimizer trains.

    This tells a model from its gradient, which has the same structure.
    """
    for leaf in leaves:
        if isinstance(leaf, Handle) and id(leaf) not in _parameters:
            _parameters[id(leaf)] = leaf


def is_parameter(leaf: Any) -> bool:
    return id(leaf) in _parameters
