"""`Variable`, its leaves, and `no_grad`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

import numpy as np

from nuvec import ops
from nuvec.arrays.array import Array, ArrayLike, Param, wrap
from nuvec.arrays.failures import errors_of
from nuvec.arrays.operands import as_node
from nuvec.arrays.trainable import Stored, freed_gradient, plain, store_of, unless_failed
from nuvec.autograd.history import History, freed_graph, is_trainable
from nuvec.autograd.passes import Pass, Passes, set_mode
from nuvec.backends.evaluate import evaluate
from nuvec.base.context import context
from nuvec.base.devices import CPU
from nuvec.base.dtypes import is_complex, is_inexact
from nuvec.base.errors import Error, InvalidTypeError, InvalidValueError, TraceError, user_line
from nuvec.graph.node import PLACEHOLDER, Node, Type, connect, shared_type
from nuvec.graph.scope import VARIABLES, innermost_abstract, serials
from nuvec.graph.variables import ONLY_VARIABLES, alias, is_transformed, is_variable, use
from nuvec.primitives.views import broadcast, stop_gradient, transfer
from nuvec.walks.activity import active_variables


class Statistics(NamedTuple):
    """Counts for a graph. Ops are primitives, of which one function may take several."""

    nodes: int  # variables and ops
    ops: int
    gradients: int  # the nodes that a gradient flows through
    variables: int  # the leaves
    trainable_values: int  # the elements of the trainable leaves


@contextmanager
def no_grad() -> Iterator[None]:
    """In this block, or decorated function, variables and `Param`s are plain arrays, and no graph is kept."""
    with context.holding("no_grad", True):
        yield


def refuse_transforms(op_name: str) -> None:
    if context.scopes:
        fix = "call it outside, and use nv.grad inside"
        raise TraceError(op_name, f"cannot be used inside {context.scopes[-1].name}; {fix}", user_line())


class Variable(Array):
    """An array that remembers how it was computed. `tracked` and `trained` make the leaves, and ops the rest."""

    __slots__ = ()

    def __init__(self, *args: Any, **options: Any) -> None:
        raise InvalidTypeError("Variable", "make one with tracked(x) for an input, or trained(x) for a parameter")

    def _peek(self) -> Node:
        node = super()._peek()
        if context.no_grad:
            return plain(node)
        if node.is_freed and not node.scopes:  # what is computed from it must know
            node = use(None, node)
            node.is_freed = True
        return node

    def _read(self) -> Node:
        return unless_failed(self._peek())

    def _refuse_to_lose_derivative(self) -> None:
        if context.scopes:  # reading a variable is fine, and must not cost a walk over its graph
            super()._refuse_to_lose_derivative()

    def _like(self, node: Node) -> Any:
        leaf = self._node.leaf
        return leaf._like(node) if isinstance(leaf, Leaf) and not node.scopes else wrap(node)

    def _is_followed(self) -> bool:
        return True

    def _root(self, op_name: str) -> Node:
        node = self._node
        refuse_transforms(op_name)
        if node.is_freed:
            raise freed_graph(op_name)
        return node if node.scopes else self.check()._node

    def _history(self, op_name: str) -> History:
        return History(op_name, [self._root(op_name)])

    def detach(self) -> Array:
        """The present value as a plain array."""
        node = self._read()
        return wrap(stop_gradient(node) if is_transformed(node) else plain(node))

    def backward(self, seed: ArrayLike = None, retain_graph: bool = True, create_graph: bool = False) -> None:
        """Add the gradient of `sum(self * seed)` to each leaf's `grad`, and make it that of the other variables.

        Without `retain_graph`, the graph is freed on the way. With `create_graph` it stays, and the gradients are
        variables in it, which can be differentiated again.
        """
        root = self._root("backward")
        passes = Passes.of("backward", root)
        start = None if seed is None else fitted("backward", "the seed", seed, root.type, spreads=True)
        if create_graph:
            passes.backward_as_graph(root, start)
        else:
            passes.backward(root, start and plain(start), retain_graph)

    def forward(self) -> Self:
        """Compute the graph again from the present values of its leaves, with fresh dropout masks."""
        root = self._root("forward")
        Passes.of("forward", root).forward(root)
        return self

    def feed(self, values: ArrayLike) -> Self:
        """Give a leaf a new value of the same shape. What was computed from it stays until `forward()`."""
        raise InvalidTypeError("feed", "this variable is computed; feed one that tracked(x) or trained(x) made")

    @property
    def grad(self) -> Any:
        """The gradient from `backward()`, or None if none has reached this variable."""
        node = self._node
        if node.leaf is not None:  # an op gave its argument back
            return getattr(node.leaf, "grad", None)
        state = node.gradient
        if state is Stored.FREED:
            raise freed_gradient("grad")
        if isinstance(state, Pass):
            found = state.gradient_of(node)
            return found and wrap(found if state.keeps_graph else alias(found))
        return state and ops.zeros_like(self)

    def _set_gradients(self, op_name: str, new: Stored, *, only_if: Stored | None = None) -> Self:
        history = self._history(op_name)
        active = active_variables(history.tape, list(map(is_trainable, history.leaves)))
        carriers = (node for node in history.computed if node in history.numbers and active[history.numbers[node]])
        stores = (store_of(leaf) for leaf in history.leaves if is_trainable(leaf))
        for holder, name in (*((node, "gradient") for node in carriers), *((store, "_grad") for store in stores)):
            if only_if is None or getattr(holder, name, None) is only_if:
                setattr(holder, name, new)
        return self

    def reset(self) -> Self:
        """Set all gradients in the graph to zeros."""
        root = self._root("reset")
        Passes.of("reset", root).reset(root)
        return self

    def no_grad(self) -> Self:
        """Free all gradients in the graph. Reading one, or `backward()`, raises until `with_grad()`."""
        return self._set_gradients("no_grad", Stored.FREED)

    def with_grad(self) -> Self:
        """Restore the gradients that `no_grad()` freed, as zeros."""
        return self._set_gradients("with_grad", Stored.ZERO, only_if=Stored.FREED)

    def train(self, mode: bool = True) -> Self:
        """Put the graph's dropout and batch normalization in training mode, or out of it."""
        set_mode("train", self._root("train"), bool(mode))
        return self

    def eval_mode(self) -> Self:
        """Put the graph's dropout and batch normalization in evaluation mode."""
        return self.train(False)

    def inputs(self) -> list[Any]:
        """All leaves of the graph: tracked and trained variables, and `Param`s."""
        passes = Passes.of("inputs", self._root("inputs"))
        passes.handles = passes.handles or self._history("inputs").handles()
        return list(passes.handles)

    def parameters(self) -> list[Any]:
        """The leaves that get a gradient."""
        return [leaf for leaf in self.inputs() if is_trainable(leaf)]

    def statistics(self) -> Statistics:
        """The numbers of nodes, ops, gradients, variables and trainable values in the graph."""
        history = self._history("statistics")
        leaves, active = history.handles(), active_variables(history.tape, list(map(is_trainable, history.leaves)))
        trainable = [leaf for leaf in leaves if is_trainable(leaf)]
        count = sum(not op.prim.is_source for op in history.tape.equations)
        flowing = sum(any(active[results.start : results.stop]) for _, results in history.tape.numbered())
        return Statistics(
            len(leaves) + count, count, len(trainable) + flowing, len(leaves), sum(x.size for x in trainable)
        )

    def _label(self) -> str:
        return "computed Variable"


class Leaf(Variable):
    """A `Param` inside holds its value and gradient. Its own node only tells its type, and that it is a variable."""

    __slots__ = ("_param", "name")
    _param: Param
    name: str | None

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
        self._param.frozen = not trainable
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

    def _root(self, op_name: str) -> Node:
        super()._root(op_name)
        return use(self, self._param._node)

    def __iadd__(self, other: ArrayLike) -> Self:
        self._param += other
        return self

    def __isub__(self, other: ArrayLike) -> Self:
        self._param -= other
        return self

    def feed(self, values: ArrayLike) -> Self:
        kind = self._node.type
        refuse_transforms("feed")
        if type(values) is np.ndarray and (values.shape, values.dtype, CPU) == kind[:]:
            node = Node()
            node.type = node.ready = kind
            node.value = values.copy()
        elif type(values) is Array and values._node.ready is kind:
            node = values._node
        else:
            node = plain(fitted("feed", "the value", values, kind))
        self._param._node = node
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
    """An input of a graph, which can be fed and has no gradient. `name` shows in drawings."""
    return Leaf(x, False, name)


def trained(x: ArrayLike, *, name: str | None = None) -> Variable:
    """A parameter, whose gradient `backward()` adds up in `.grad`. Python integers become floats.

    >>> x = trained([3, 5])
    >>> (x * x + 2).backward()
    >>> x.grad
    array([ 6., 10.], dtype=float32)
    """
    return Leaf(x, True, name)


def fitted(op_name: str, what: str, values: ArrayLike, like: Type, *, spreads: bool = False) -> Node:
    """The values in the dtype of `like` and on its device. With `spreads`, one number stands for all."""
    with errors_of(op_name):
        own = as_node(values, None, like.device)
        if (is_inexact(own.dtype), is_complex(own.dtype)) > (is_inexact(like.dtype), is_complex(like.dtype)):
            raise InvalidTypeError("", f"{what} is of {own.dtype}, which {like.dtype} cannot hold")
        if own.shape != like.shape and (own.shape or not spreads):
            raise InvalidValueError("", f"{what} must have shape {like.shape}, not {own.shape}")
        node = own if own.dtype is like.dtype else as_node(values, like.dtype, like.device)
    return broadcast(transfer(node, like.device), like.shape)


def _on_new(handle: Array) -> None:
    if not isinstance(handle, Variable | Param):
        handle.__class__ = Variable
    if handle._node.is_replayed and not context.scopes:  # later, it would see the values of another forward pass
        with suppress(Error):  # it sticks to the node
            evaluate([handle._node])


def _on_write(handle: Array) -> None:
    """A parameter takes only the value. So does a buffer, such as a running mean, or its graph would never end."""
    node = handle._node
    if is_variable(node) and (isinstance(handle, Param) or (node.is_stopped and not isinstance(handle, Variable))):
        handle._node = plain(node)
    else:
        _on_new(handle)


VARIABLES.on_new, VARIABLES.on_write = _on_new, _on_write
