"""Evaluating a node lets go of its inputs. One that was computed from `Param`s alone first notes how.

The note holds no values, so it costs little, and it lets a penalty that was already read still join a graph of
variables. An op on other data gets none, since the note would keep that data alive.
"""

from __future__ import annotations

from operator import itemgetter
from typing import Any

from nuvec._core.base.iterators import reachable
from nuvec._core.graph.node import BY_VALUE, Node
from nuvec._core.graph.scope import serials

MAX_DEPTH = 2048


def version_of(node: Node) -> int:
    """A number that identifies the value. Holding the node instead would keep a step from reusing its memory."""
    if not (version := node.version):
        version = node.version = next(serials)
    return version


def note_history(node: Node, inputs: tuple[Node, ...]) -> None:
    """A note is (serial, depth, the note of one of its `Param`s, the inputs' notes, prim, params, type, types).

    That of a `Param` is (0, 0, a weak reference, its version), and that of a constant is its node.
    """
    notes, depth, param = [], 0, None
    note: Any
    for source in inputs:
        if source.owner is not None:
            note = param = 0, 0, source.owner, source.version or version_of(source)
        elif note := source.note or (source.inputs and _noted(source)):
            if _current(param := note[2]) is None:  # or a running average of a Param would grow without bound
                return
            depth = note[1] if note[1] > depth else depth
        elif source.prim.is_source:
            note = source
        else:
            return
        notes.append(note)
    if param is not None and depth < MAX_DEPTH:
        node.note = node.serial, depth + 1, param, notes, node.prim, node.params, node.type, node.types


def _noted(view: Node) -> Any:
    """The note of a view of a `Param`. Such a view keeps its input, so its note is made only on demand."""
    if view.inputs[0].owner is not None:
        note_history(view, view.inputs)
    return view.note


def _current(note: tuple[Any, ...]) -> Node | None:
    param = note[2]()
    return param._node if param is not None and param._node.version == note[3] else None


def pending_again(root: Node) -> Node | None:
    """A node like `root` before it was evaluated. None if that is not known, or one of its `Param`s has changed."""
    notes = reachable([root.note], lambda note: note[3] if note[1] else (), lambda note: type(note) is tuple)
    nodes: dict[int, Node] = {}
    for note in sorted(notes, key=itemgetter(0)):
        if (node := _op(note, nodes) if note[1] else _current(note)) is None:
            return None
        nodes[id(note)] = node
    return nodes.get(id(root.note))


def _op(note: tuple[Any, ...], nodes: dict[int, Node]) -> Node:
    node = Node()
    node.serial, _, _, inputs, node.prim, node.params, node.type, node.types = note
    node.inputs = tuple([nodes.get(id(source), source) for source in inputs])
    node.value, node.ready, node.from_param = None, None, BY_VALUE
    return node
