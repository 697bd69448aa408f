"""`Variable` and `no_grad`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple, Self

from nuvec._core.base.context import Override, context
from nuvec._core.base.dtypes import is_complex, is_inexact
from nuvec._core.base.errors import Error, InvalidTypeError, InvalidValueError, TraceError, user_line
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.scope import VARIABLES
from nuvec._core.graph.variables import adopted, alias, is_transformed, is_variable, use
from nuvec._core.primitives.views import broadcast, stop_gradient, transfer
from nuvec._core.walks.activity import active_variables, flowing_into
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike, Param, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node
from nuvec._frontend.arrays.refusals import CONVERSIONS, lost_gradient
from nuvec._frontend.arrays.trainable import GradState, freed_gradient, plain, store_of, unless_failed
from nuvec._frontend.arrays.views import ITEM, link
from nuvec._runtime.evaluate import evaluate
from nuvec.autograd.guards import attach_log, expect_updates, note_read
from nuvec.autograd.history import History, freed_graph, is_trainable
from nuvec.autograd.passes import Pass, Passes, set_mode


class Statistics(NamedTuple):
    """Counts for a graph. Ops are primitives, of which one function may take several."""

    nodes: int  # variables and ops
    ops: int
    gradients: int  # the nodes that a gradient flows through
    variables: int  # the leaves
    trainable_values: int  # the elements of the trainable leaves


def no_grad() -> Override:
    """In this block, or decorated function, variables and `Param`s are plain arrays, and no graph is kept.

    >>> with nv.autograd.no_grad():
    ...     y = nv.autograd.trained([1.0]) * 2
    >>> isinstance(y, nv.autograd.Variable)
    False
    """
    return context.holding("no_grad", True)


def refuse_transforms(op_name: str) -> None:
    if context.scopes:
        fix = "call it outside, and use nv.grad inside"
        raise TraceError(op_name, f"cannot be used inside {context.scopes[-1].name}; {fix}", user_line())


class Variable(Array):
    """An array that remembers how it was computed. `tracked` and `trained` make the leaves, and ops the rest.

    >>> x = nv.autograd.trained([3.0, 5.0])
    >>> z = x * x + 2
    >>> isinstance(z, nv.autograd.Variable), z.tolist()
    (True, [11.0, 27.0])
    """

    __slots__ = ()

    def __init__(self, *args: Any, **options: Any) -> None:
        raise InvalidTypeError("Variable", "make one with tracked(x) for an input, or trained(x) for a parameter")

    def _peek(self) -> Node:
        node = super()._peek()
        if context.no_grad:
            return plain(node)
        if node.meta.is_freed and not node.scopes:  # so that `backward()` through later ops raises
            node = use(None, node)
            node.own_meta().is_freed = True
        return node

    def _read(self) -> Node:
        return unless_failed(self._peek())

    def _like(self, node: Node) -> Any:
        leaf = self._node.meta.leaf
        return leaf._like(node) if isinstance(leaf, Variable) and not node.scopes else wrap(node)

    def _is_followed(self) -> bool:
        return True

    def _root(self, op_name: str) -> Node:
        node = self._node
        refuse_transforms(op_name)
        if node.meta.is_freed:
            raise freed_graph(op_name)
        return node if node.scopes else self.check()._node

    def detach(self) -> Array:
        """The present value as a plain array."""
        node = self._read()
        return link(wrap(stop_gradient(node) if is_transformed(node) else plain(node)), self, ITEM, ...)

    def backward(self, seed: ArrayLike = None, retain_graph: bool = True, create_graph: bool = False) -> None:
        """Add the gradient of `sum(self * seed)` to each leaf's `grad`, and make it that of the other variables.

        Without `retain_graph`, the graph is freed on the way. With `create_graph` it stays, and the gradients are
        variables in it, which can be differentiated again.

        >>> x = nv.autograd.trained([3.0, 5.0])
        >>> (x * x).backward([1.0, 10.0])
        >>> x.grad
        array([  6., 100.], dtype=float32)
        """
        root = self._root("backward")
        passes = Passes.of("backward", root)
        start = None if seed is None else fitted("backward", "the seed", seed, root.type, spreads=True)
        expect_updates()
        if create_graph:
            passes.backward_as_graph(root, start)
        else:
            passes.backward(root, start and plain(start), retain_graph)

    def forward(self) -> Self:
        """Compute the graph again from the present values of its leaves, with fresh dropout masks.

        It raises if a value that Python read while the graph was built, as by `if` or `.item()`, has changed.

        >>> x = nv.autograd.tracked([1.0, 2.0])
        >>> y = x * x
        >>> _ = x.feed([3.0, 4.0])
        >>> y.forward().tolist()
        [9.0, 16.0]
        """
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
        if node.meta.leaf is not None:  # an op returned its argument unchanged
            return getattr(node.meta.leaf, "grad", None)
        state = node.meta.gradient
        if state is GradState.FREED:
            raise freed_gradient("grad")
        if isinstance(state, Pass):
            found = state.gradient_of(node)
            return found and wrap(found if state.keeps_graph else alias(found))
        return state and ops.zeros_like(self)

    def _set_gradients(self, op_name: str, new: GradState, *, only_if: GradState | None = None) -> Self:
        history = History(op_name, [self._root(op_name)])
        active = active_variables(history.tape, list(map(is_trainable, history.leaves)))
        carriers = (node for node in history.computed if node in history.numbers and active[history.numbers[node]])
        metas = (node.own_meta() for node in carriers)
        stores = (store_of(leaf) for leaf in history.leaves if is_trainable(leaf))
        for holder, name in (*((meta, "gradient") for meta in metas), *((store, "_grad") for store in stores)):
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
        return self._set_gradients("no_grad", GradState.FREED)

    def with_grad(self) -> Self:
        """Restore the gradients that `no_grad()` freed, as zeros."""
        return self._set_gradients("with_grad", GradState.ZERO, only_if=GradState.FREED)

    def train(self, mode: bool = True) -> Self:
        """Put the graph's dropout and batch normalization in training mode, or out of it."""
        op_name = "train" if mode else "eval_mode"
        set_mode(op_name, self._root(op_name), bool(mode))
        return self

    def eval_mode(self) -> Self:
        """Put the graph's dropout and batch normalization in evaluation mode."""
        return self.train(False)

    def inputs(self) -> list[Any]:
        """All leaves of the graph: tracked and trained variables, and `Param`s."""
        passes = Passes.of("inputs", root := self._root("inputs"))
        passes.handles = passes.handles or History("inputs", [root]).handles()
        return list(passes.handles)

    def parameters(self) -> list[Any]:
        """The leaves that get a gradient."""
        return [leaf for leaf in self.inputs() if is_trainable(leaf)]

    def statistics(self) -> Statistics:
        """The numbers of nodes, ops, gradients, variables and trainable values in the graph.

        >>> (nv.autograd.trained([1.0, 2.0]) * nv.autograd.tracked([3.0, 4.0])).statistics()
        Statistics(nodes=3, ops=1, gradients=2, variables=2, trainable_values=2)
        """
        history = History("statistics", [self._root("statistics")])
        leaves, active = history.handles(), active_variables(history.tape, list(map(is_trainable, history.leaves)))
        trainable = [leaf for leaf in leaves if is_trainable(leaf)]
        count = sum(not op.prim.is_source for op in history.tape.equations)
        flowing = sum(any(active[results.start : results.stop]) for _, results in history.tape.numbered())
        return Statistics(
            len(leaves) + count, count, len(trainable) + flowing, len(leaves), sum(x.size for x in trainable)
        )

    def __reduce__(self) -> Any:
        return self.detach().__reduce__()

    def _label(self) -> str:
        return "computed Variable"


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


_KEEP_THEIR_CLASS = Variable, Param


def _on_new(handle: Array) -> None:
    if not isinstance(handle, _KEEP_THEIR_CLASS):
        handle.__class__ = Variable
    attach_log(node := handle._node)
    if node.meta.is_replayed and not context.scopes:  # evaluate now, before another `forward()` changes it
        with suppress(Error):  # the node keeps the error
            evaluate([node])


def _on_write(handle: Array) -> None:
    """Detaches what is written to a `Param`, or to a buffer such as a running mean, whose graph would never end."""
    node = handle._node
    if is_variable(node) and (isinstance(handle, Param) or (node.meta.is_stopped and not isinstance(handle, Variable))):
        handle._node = plain(node)
        if not isinstance(handle, Param):
            note_read(node, "write")
    else:
        _on_new(handle)


def _on_read(node: Node, how: str) -> None:
    """Refuses implicit reads, by `math` or NumPy, that would lose a gradient. `.item()` is explicit, and allowed."""
    if how in CONVERSIONS and any(is_trainable(x.meta.leaf) for x in flowing_into(node)):
        raise lost_gradient("autograd", how)
    note_read(node, how)


def _on_param_read(node: Node, how: str) -> None:
    if node.owner or node.note or node.inputs:
        twin, in_graph = node.meta.twin, adopted(node)
        node.own_meta().twin = twin  # a read must not tie it to a `Param` that may change before it meets a variable
        if is_variable(in_graph):
            note_read(in_graph, how, node)


VARIABLES.on_new, VARIABLES.on_write, VARIABLES.on_read = _on_new, _on_write, _on_read
VARIABLES.on_param_read = _on_param_read
