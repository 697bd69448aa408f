"""Bounds the memory that unread results keep alive.

A pending result that keeps much more than its own size goes into one queue for the process. Once the queue keeps too
much, all of it is evaluated, which lets go of the inputs. Values in constant use, such as a model's weights, would send
every op there, so some are exempt, within a budget of their own.

Evaluating early must not undo a fusion. So an op that could be fused waits for its reader, which then stands for it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import cycle, islice
from typing import TypeAlias
from weakref import ref

from nuvec._core.base.iterators import drained
from nuvec._core.graph.node import LARGE_WEIGHT, Node
from nuvec._core.graph.scope import innermost_abstract, still_open
from nuvec._runtime.fusing import is_fusible
from nuvec._runtime.overwriting import WRITES, is_read_of_written

MAX_QUEUED_BYTES = MAX_EXEMPT_BYTES = 1 << 26
URGENT_WEIGHT = 1 << 40  # fills the queue at once, so that no result of such a node stays pending
_MAX_ENTRIES, _MAX_VISITS = 64, 16
_FREE_EXEMPTIONS = 3  # the largest are outside the budget, which a data set would not fit
_MAX_RATIO = 8  # of what a result may keep to its own size, without joining the queue

_Entries: TypeAlias = "deque[tuple[ref[Node], int]]"  # with the bytes that each stands for
_queue: _Entries = deque()
_exempt: _Entries = deque()
_fusible: ref[Node] = ref(Node())  # the latest such op in the queue
_added_bytes = 0  # since the last look at the queue; threads may miscount it, which only moves the next
_sampling = cycle([False] * 60 + [True])  # a prime period, so that it keeps in step with few loops


def overdue(results: Sequence[Node]) -> Sequence[Node]:
    """Notes new results, and gives the nodes that should be evaluated now."""
    global _added_bytes, _fusible
    due: list[Node] = []
    for node in results:
        if node.value is not None or (node.scopes and still_open(node.scopes)):
            continue
        if (weight := node.weight) <= LARGE_WEIGHT:
            continue
        if next(_sampling):
            _exempt_inputs(node, only_params=False)
        if (queued := _fusible()) is not None and queued.value is None and queued in _nearby(node):
            vars(queued)["reader"] = ref(node)
        size = node.type.nbytes
        if weight > _MAX_RATIO * size or weight > size + MAX_QUEUED_BYTES:
            node.weight = size if size < LARGE_WEIGHT else LARGE_WEIGHT  # the queue answers for the rest
            if is_read_of_written(node):  # else it would keep the old array, and the next write would copy that
                due.append(node)
            else:
                if node.from_param:
                    _exempt_inputs(node, only_params=True)
                else:  # what is pending may come to keep more than it seems to
                    weight = max(weight, MAX_QUEUED_BYTES // _MAX_ENTRIES)
                _queue.append((ref(node), weight))
                _added_bytes += weight
                _fusible = ref(node) if is_fusible(node) else _fusible
        if node.prim in WRITES and node.weight < size:  # so that reads of its parts come here
            node.weight = size
    if not (due or _added_bytes > MAX_QUEUED_BYTES) or innermost_abstract() is not None:
        return ()
    return due + _take_if_full(results[-1:]) if _added_bytes > MAX_QUEUED_BYTES else due


def _nearby(node: Node) -> list[Node]:
    """The node, and the nearest of those that it is still to be computed from."""
    found = [node]
    for source in islice(found, _MAX_VISITS):
        found += source.inputs if source.value is None else ()
    return found


def _take_if_full(newest: Sequence[Node]) -> list[Node]:
    """Drops what has been read or discarded meanwhile. If the rest is still much, it leaves the queue too."""
    global _added_bytes
    _added_bytes, due = 0, []
    pending = [(node, weight) for node, weight in _drain(_queue) if node.value is None and node.error is None]
    waiting = [node for node in newest if any(map(is_fusible, _nearby(node)))]  # its caller still holds its operands
    # Ops on Params wait longer: once evaluated, most can no longer join a graph of variables.
    for from_param, limit in ((False, MAX_QUEUED_BYTES // 2), (True, 4 * MAX_QUEUED_BYTES)):
        group = [(node, weight) for node, weight in pending if bool(node.from_param) is from_param]
        is_full = sum(weight for _, weight in group) > limit
        for node, weight in group:
            reader = vars(node)["reader"]() if "reader" in vars(node) else None
            reader = node if reader is None or reader.value is not None or reader.error else reader
            if is_full and reader not in waiting:
                due.append(reader)
            else:
                _queue.append((ref(node), weight))
    return due


def _exempt_inputs(node: Node, *, only_params: bool) -> None:
    for source in _nearby(node):
        is_large = source.value is not None and source.weight > LARGE_WEIGHT
        if is_large and source.prim not in WRITES and (source.from_param or not only_params):
            exempt = _drain(_exempt)
            if sum(sorted([source.weight, *(size for _, size in exempt)])[:-_FREE_EXEMPTIONS]) <= MAX_EXEMPT_BYTES:
                exempt.append((source, source.weight))
                source.weight = 0
            _exempt.extend([(ref(value), size) for value, size in exempt])


def _drain(entries: _Entries) -> list[tuple[Node, int]]:
    """Empties it, whatever other threads do, and gives the entries whose nodes are alive."""
    return [(node, weight) for reference, weight in drained(entries.popleft) if (node := reference()) is not None]
