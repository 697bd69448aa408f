"""The variables that a graph starts from."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from nuvec._core.base.context import context
from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import is_inexact
from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.graph.node import PLACEHOLDER, Node, connect, shared_type
from nuvec._core.graph.scope import innermost_abstract, serials
from nuvec._core.graph.variables import ONLY_VARIABLES, alias, use
from nuvec._frontend.arrays.array import Array, ArrayLike, Param, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.arrays.trainable import plain
from nuvec.autograd.guards import note_write
from nuvec.autograd.variable import Variable, fitted, refuse_transforms


class Leaf(Variable):
    """A `Param` inside holds its value and gradient. Its own node only tells its type, and that it is a variable."""

    __slots__ = ("_is_replayed", "_param", "name")
    _param: Param
    name: str | None
    _is_replayed: bool  # unset until a `forward()` reads it

    def __init__(self, values: ArrayLike, trainable: bool, name: str | None = None) -> None:
        op_name = "trained" if trainable else "tracked"
        refuse_transforms(op_name)
        with errors_of(op_name):
            node = plain(as_node(values))
        if trainable and not is_inexact(node.dtype):
            if hasattr(values, "dtype"):
                raise InvalidTypeError(op_name, f"{node.dtype} has no gradient; convert the array with astype")
            node = as_node(values, context.settings.default_float)
        self._param, self._born, self.name = Param._of(node), next(serials), name if name is None else str(name)
        self._param.frozen, self._in_place = not trainable, True
        self._mark(node)

    def _mark(self, value: Node) -> None:
        self._node = connect(PLACEHOLDER, (), (), shared_type(value.type))
        self._node.scopes = ONLY_VARIABLES

    def _peek(self) -> Node:
        if context.recorder is not None and (node := context.recorder.read(self)) is not self._node:
            return node  # type: ignore[no-any-return]
        return alias(self._param._node) if context.no_grad else use(self, self._param._node)

    def _write(self, node: Node) -> None:
        if innermost_abstract() is not None:
            super()._write(node)  # which records the change, or refuses it
        elif node.error is not None:
            raise node.error.fresh()
        else:
            if node.type != self._node.type:
                self._mark(node)
            self._param._node = plain(node)
            note_write(self)

    def _root(self, op_name: str) -> Node:
        super()._root(op_name)
        return use(self, self._param._node)

    def __iadd__(self, other: ArrayLike) -> Self:
        self._param += other
        note_write(self)
        return self

    def __isub__(self, other: ArrayLike) -> Self:
        self._param -= other
        note_write(self)
        return self

    def feed(self, values: ArrayLike) -> Self:
        array_type = self._node.type
        refuse_transforms("feed")
        if type(values) is np.ndarray and (values.shape, values.dtype, CPU) == array_type[:]:
            node = Node()
            node.type = node.ready = array_type
            node.value = values.copy()
        elif type(values) is Array and values._node.ready is array_type:
            node = values._node
        else:
            node = plain(fitted("feed", "the value", values, array_type))
        self._param._node = node
        note_write(self)
        return self

    @property
    def grad(self) -> Any:
        return self._param.grad

    @grad.setter
    def grad(self, value: Any) -> None:
        self._param.grad = value

    def _like(self, node: Node) -> Any:
        return wrap(node) if context.scopes else Leaf(wrap(node), not self._param.frozen, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Leaf, (self.detach(), not self._param.frozen, self.name)

    def _label(self) -> str:
        return "tracked Variable" if self._param.frozen else "trainable Variable"


def tracked(x: ArrayLike, *, name: str | None = None) -> Variable:
    """An input of a graph, which can be fed and has no gradient. `name` shows in drawings.

    >>> model = nn.Linear(2, 1)
    >>> model(nv.autograd.tracked([3.0, 4.0])).sum().backward()
    >>> model.weight.grad
    array([[3., 4.]], dtype=float32)
    """
    return Leaf(x, False, name)


def trained(x: ArrayLike, *, name: str | None = None) -> Variable:
    """A parameter, whose gradient `backward()` adds up in `.grad`. Python integers become floats.

    >>> x = nv.autograd.trained([3, 5])
    >>> (x * x + 2).backward()
    >>> x.grad
    array([ 6., 10.], dtype=float32)
    """
    return Leaf(x, True, name)
