"""All that some variables were computed from, as a tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nuvec._core.base.context import context
from nuvec._core.base.dtypes import is_inexact
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.lazy import imported
from nuvec._core.control.modes import refuse_unmoved_statistics
from nuvec._core.control.once import refuse_to_replay
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.scope import VARIABLES
from nuvec._core.graph.tape import frozen, region
from nuvec._core.graph.variables import Draws, LostHistory, has_unheld_draw
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.views import stop_gradient
from nuvec._core.walks.activity import active_outputs
from nuvec._frontend.arrays.array import wrap
from nuvec._frontend.arrays.trainable import plain, store_of
from nuvec._frontend.transforms.keys import MASK, STEP, key_source
from nuvec._runtime.evaluate import evaluate


def _is_computed(node: Node) -> bool:
    return node.meta.leaf is None and not node.meta.is_freed and (VARIABLES in node.scopes or node.prim.is_source)


def freed_graph(op_name: str) -> InvalidValueError:
    fix = "build it again, keep it with retain_graph=True, or cut it off with detach()"
    return InvalidValueError(op_name, f"the graph was freed by backward(retain_graph=False); {fix}")


class History:
    """The tape's inputs are the `given` nodes, the leaves' values and constants.

    `uses` has the nodes that each of those stands for, and `leaves` its leaf or None. With `changes`, the outputs are
    followed by the batch statistics of the `stateful` nodes.
    """

    def __init__(self, op_name: str, roots: Nodes, given: Nodes = (), *, changes: bool = False) -> None:
        found = region(given, roots, _is_computed)
        self.stateful = [node for node in found.body if node.meta.on_forward] if changes else []
        if self.stateful:
            roots = [*roots, *(x for node in self.stateful for x in node.meta.on_forward[2])]
            found = region(given, roots, _is_computed)
        groups: dict[Any, list[Node]] = {node: [node] for node in given}
        for node in sorted(found.captured, key=lambda node: node.meta.leaf is None):
            if node.meta.is_freed:
                raise freed_graph(op_name)
            groups.setdefault(node if node.meta.leaf is None else (id(node.meta.leaf), node.inputs[0]), []).append(node)
        self.uses = list(groups.values())
        self.leaves = [None if i < len(given) else uses[0].meta.leaf for i, uses in enumerate(self.uses)]
        self.numbers = {node: number for number, uses in enumerate(self.uses) for node in uses}
        self.values = [uses[0] for uses in self.uses]  # the node behind each variable
        self.tape = frozen(found, self.values, self.numbers, roots)
        picked = [node for nodes in found.projections.values() for node in nodes]
        self.computed = [node for node in (*found.body, *picked) if VARIABLES in node.scopes]
        self._refuse_lost_history(op_name)

    def _refuse_lost_history(self, op_name: str) -> None:
        lost = [leaf for leaf in self.leaves if type(leaf) is LostHistory]
        if lost and any(active_outputs(self.tape, [type(leaf) is LostHistory for leaf in self.leaves])):
            problem = (
                "the graph holds an array that was computed from a Param, but was evaluated or came from a compiled "
                "function before it met a variable, so its history is gone"
            )
            fix = "compute it from tracked(x), or use no_grad() or nv.stop_gradient if it is meant as a constant"
            raise InvalidValueError(op_name, f"{problem}; {fix}", lost[0].where)

    def refuse_to_replay(self, op_name: str) -> None:
        """Raises if the tape lacks something that building the graph again would do."""
        refuse_to_replay(op_name, self.tape)
        refuse_unmoved_statistics(op_name, self.tape)
        drawn = [
            nodes[0] for leaf, nodes in zip(self.leaves, self.uses, strict=True) if leaf is None and nodes[0].meta.drawn
        ]
        evaluate(drawn)
        if has_unheld_draw((node.meta.drawn for node in drawn), self.start()):
            problem = "the graph holds a random draw as a constant, so every replay would have the same numbers"
            fix = "feed the noise to a tracked variable, or call .eval() on the draw if it is meant to stay"
            raise InvalidValueError(op_name, f"{problem}; {fix}")

    def start(self) -> int:
        """The serial at which the oldest of the graph's variables was made."""
        return min((leaf._born for leaf in self.leaves if leaf is not None and hasattr(leaf, "_param")), default=0)

    def handles(self) -> list[Any]:
        """The variables and `Param`s among the leaves, each once, in the order of their first use."""
        first_uses = {v: i for i, op in reversed(list(enumerate(self.tape.equations))) for v in op.inputs}
        ordered = sorted(range(len(self.leaves)), key=lambda variable: first_uses.get(variable, 0))
        leaves = (self.leaves[variable] for variable in ordered)
        return list({id(leaf): leaf for leaf in leaves if store_of(leaf) is not None}.values())


def is_trainable(leaf: Any) -> bool:
    store = store_of(leaf)
    return store is not None and not store.frozen and is_inexact(store._node.type.dtype)


def move_statistics(running: tuple[Any, ...], momentum: float, seen: Nodes) -> None:
    move_towards = imported("nuvec.nn.normalization").move_towards  # only a graph with such a layer needs `nn`
    move_towards(running, momentum, *(wrap(stop_gradient(x) if context.scopes else plain(x)) for x in seen))


def fresh_positions(draws: Sequence[Draws], array_types: Sequence[Type]) -> list[Node]:
    """Where each of the draws starts this time. The global key moves past them."""
    keys, positions = key_source(), []
    for leaf, array_type in zip(draws, array_types, strict=True):
        if leaf.distance is None:  # a draw of unknown length starts at a random position, far from others
            positions.append(_scattered(keys.draw(array_type.device)))
        else:
            positions.append(keys.position(array_type.device))
            keys.advance(0 if leaf.training is False else leaf.distance)
    return positions


def _scattered(position: Node) -> Node:
    return ew.multiply(ew.bitwise_xor(position, ew.shift_right(position, 32)), STEP * STEP & MASK)
