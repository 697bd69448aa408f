"""How nodes join a graph of variables, which is the part of the lazy graph that has the scope `VARIABLES`.

Its leaves are *uses*: nodes whose `leaf` is a variable, a `Param`, `Draws` or `LostHistory`, and whose input is its
plain value. `forward()` gives uses new inputs, so here alone a node's value can change. Plain nodes never lead to one
of these.

A `Param` reads as a plain node, and so does `weight.T`. When such a node meets a variable, the ops between it and its
`Param`s are copied into the graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import attrs

from nuvec._core.base.dtypes import is_inexact, uint64
from nuvec._core.base.errors import user_line
from nuvec._core.base.iterators import reachable
from nuvec._core.graph.node import BY_GRADIENT, Node
from nuvec._core.graph.param_history import pending_again
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.scope import VARIABLES, serials

ALIAS = Primitive("alias", view=lambda layout, shape: layout, numpy=lambda result, x: x, is_identity=True)
ONLY_VARIABLES = frozenset((VARIABLES,))


@attrs.define(eq=False)
class Draws:
    """The leaf behind random draws. They take up `distance` positions of the global key, if that is known."""

    distance: int | None
    training: bool | None = None  # for dropout, which moves the key only in training


@attrs.frozen(eq=False)
class LostHistory:
    """The leaf behind a value that came from `Param`s by ops that are no longer known."""

    where: str  # the line at which it met a variable


def is_variable(node: Node) -> bool:
    """Whether the node is in a graph of variables, and no transform follows it."""
    return VARIABLES in node.scopes and not is_transformed(node)


def is_transformed(node: Node) -> bool:
    if not (scopes := node.scopes) or scopes is ONLY_VARIABLES:
        return False
    return any(scope is not VARIABLES and (scope.is_open or scope.abstract) for scope in scopes)


def alias(source: Node) -> Node:
    """Another node for the same value, which knows nothing of where that came from."""
    node = Node()
    node.type, node.value, node.ready, node.weight = source.type, source.value, source.ready, source.weight
    if node.value is None:
        node.prim, node.inputs, node.serial = ALIAS, (source,), next(serials)
    return node


def use(leaf: Any, source: Node) -> Node:
    node = Node()
    node.type, node.value, node.ready = source.type, source.value, None
    node.prim, node.inputs, node.serial = ALIAS, (source,), source.serial + 1
    node.own_meta().leaf, node.scopes = leaf, ONLY_VARIABLES
    return node


def _join(node: Node) -> None:
    """Adds a new node to the graph of variables that one of its inputs is in."""
    is_stopped, has_leaves, has_pending = True, False, False
    for source in node.inputs:
        if VARIABLES in source.scopes:
            meta = source.meta
            is_stopped = is_stopped and meta.is_stopped
            if meta.is_replayed:
                node.own_meta().is_replayed = True
        elif _may_lead_to_leaf(source):
            has_leaves = True
        elif source.inputs:
            has_pending = True
    if has_leaves:
        node.inputs = tuple(map(adopted, node.inputs))
    if has_pending:
        node.inputs = tuple(map(_noting_draws, node.inputs))
    if (is_stopped and not has_leaves) or node.prim.name == "stop_gradient":
        node.own_meta().is_stopped = True
    if node.from_param:
        node.from_param = 0


class Path(NamedTuple):
    """From a plain node back to random draws. It outlasts the nodes' evaluation, and does not keep them.

    A draw that the user holds in an array is data. One made on the spot, as in `x + nv.random.normal(shape)`, is noise
    that building the graph again would draw anew, which a replay cannot do.
    """

    node: weakref.ref[Node]
    inputs: list[Path]
    serial: int


def _may_be_drawn(node: Node) -> bool:
    return node.meta.drawn is None and (node.meta.is_draw or node.value is None)


def _path_to_draws(root: Node) -> Path | None:
    """None if the node is evaluated, or leads to no draw from the global key."""
    fresh = reachable([root], lambda x: x.inputs, _may_be_drawn)
    for node in sorted(fresh, key=attrgetter("serial")):
        inputs = [source.meta.drawn for source in node.inputs if source.meta.drawn]
        node.own_meta().drawn = Path(weakref.ref(node), inputs, node.serial) if inputs or node.meta.is_draw else False
    return root.meta.drawn if root.meta.drawn and root.value is None else None


def has_unheld_draw(paths: Iterable[Path], after: int) -> bool:
    """Whether a draw newer than `after` is held by no array. The paths' nodes must have been evaluated."""
    unheld = reachable(paths, lambda path: path.inputs if path.node() is None else ())
    return any(not path.inputs and path.serial > after for path in unheld)


def _noting_draws(node: Node) -> Node:
    """An alias of a constant that was drawn, so that only the user's arrays keep the constant itself alive."""
    if node.scopes or (path := _path_to_draws(node)) is None:
        return node
    other = alias(node)
    other.own_meta().drawn = path
    return other


def _may_lead_to_leaf(node: Node) -> bool:
    """Whether it may come from a `Param` or be a random key's position. Drawn numbers are constants."""
    return VARIABLES not in node.scopes and bool(node.from_param or (node.type.dtype is uint64 and not node.shape))


def adopted(root: Node) -> Node:
    """The node's counterpart in a graph of variables, or the node itself if it leads to no leaf."""
    if (known := _adopted_alone(root)) is not None:
        return known
    done: dict[Node, Node] = {}
    stack = [root]
    while stack:
        node = stack[-1]
        if node not in done and (known := _adopted_alone(node)) is not None:
            done[node] = known
        if node in done:
            stack.pop()
        elif waiting := [source for source in node.inputs if source not in done]:
            stack += waiting
        else:
            done[node] = _with_inputs(node, tuple([done[source] for source in node.inputs]))
    return done[root]


def _adopted_alone(node: Node) -> Node | None:
    """`adopted`, or None if the inputs must be adopted first."""
    meta = node.meta
    if meta.twin is not None or not _may_lead_to_leaf(node):
        return meta.twin or node
    if node.owner is not None:
        param = node.owner()
        return use(param, node) if param is not None and param._node is node else node  # an old value is a constant
    if meta.is_draw:
        node.own_meta().twin = use(Draws(None), _copy(node, ()))
        return node.meta.twin
    if node.inputs:
        return None
    if (pending := pending_again(node)) is not None:
        node.own_meta().twin = adopted(pending)
        return node.meta.twin
    is_lost = node.from_param == BY_GRADIENT and is_inexact(node.dtype)
    return use(LostHistory(user_line()), node) if is_lost else node


def _with_inputs(node: Node, inputs: tuple[Node, ...]) -> Node:
    if not any(VARIABLES in source.scopes for source in inputs):
        return node
    if is_transformed(node):  # change it in place, since the transform holds this very node
        node.inputs, node.scopes, node.from_param = inputs, node.scopes | ONLY_VARIABLES, 0
        return node
    node.own_meta().twin = twin = _copy(node, tuple(map(_noting_draws, inputs)))
    twin.scopes = ONLY_VARIABLES
    return twin


def _copy(node: Node, inputs: tuple[Node, ...]) -> Node:
    """The copy keeps the node's serial, which decides the order in which gradients are added."""
    copy = Node()
    copy.type, copy.value, copy.ready = node.type, None, None
    copy.prim, copy.inputs, copy.params, copy.serial = node.prim, inputs, node.params, node.serial
    copy.types, copy.origin, copy.line = node.types, node.origin, node.line
    return copy


VARIABLES.on_node = _join
