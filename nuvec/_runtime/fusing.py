"""Runs an op in one program with the large pending ops that only it reads, so that their values are never stored."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from nuvec._backends.backend import Runner
from nuvec._backends.cache import size_of, when_hot
from nuvec._core.base.cpython import item_references
from nuvec._core.base.devices import CPU
from nuvec._core.base.limits import require_capacity
from nuvec._core.graph.node import Node
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.scope import still_open
from nuvec._core.graph.tape import record
from nuvec._core.primitives.indexing import GATHER
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.reductions import REDUCE
from nuvec._runtime.runners import tape_runner

MIN_FUSED_BYTES = 1 << 20  # a smaller value is stored sooner than its tape is recorded
_BYTES_PER_WORK = 1 << 25  # so that the stores take about as long as a compile would before a tape is hot
_MAX_FUSED_OPS = 32


class Composite(Primitive):
    """Stands for all of a cached op's tape, which the compiler fuses. It is `costly` if that has a matmul."""


class Fusion(NamedTuple):
    runner: Runner
    operands: tuple[Node, ...]
    fused: list[Node]  # which get no values, in the order they were made


def is_fusible(node: Node) -> bool:
    """Whether it is a large pending op that a reader can compute element by element, and that nothing looks at."""
    prim = node.prim
    if node.value is not None or node.type.nbytes < MIN_FUSED_BYTES or node.origin or still_open(node.scopes):
        return False
    return bool(prim.scalar or prim.view or prim is GATHER or (type(prim) is Composite and not prim.costly))


def take_fusions(order: list[Node], pending: dict[Node, tuple[Node, ...]], large_bytes: int) -> dict[Node, Fusion]:
    """The fusions of an evaluation, by their last ops. The others leave `order`, which starts with the latest, and
    `pending`. Beside those two and its readers, anything that holds a node may want its value.

    `large_bytes` is the most that could be spared.
    """
    fusions: dict[Node, Fusion] = {}
    seen: set[Node] = set()
    for root in order:
        if root not in seen and large_bytes >= _least_bytes(root):
            seen.update(members := _members(root, pending))
            if fusion := _fusion(members):
                fusions[root] = fusion
                for node in fusion.fused:
                    del pending[node]
    order[:] = [node for node in order if node in pending]
    return fusions


def _has_matmul(node: Node) -> bool:
    return node.prim is MATMUL or (type(node.prim) is Composite and node.prim.costly)


def _least_bytes(root: Node) -> int:
    """That a fusion must spare. Without a matmul it starts cold, and is recorded many times only to be counted."""
    return MIN_FUSED_BYTES if _has_matmul(root) else 8 * MIN_FUSED_BYTES


def _members(root: Node, pending: dict[Node, tuple[Node, ...]]) -> list[Node]:
    members, prim = [root], root.prim
    if root.origin is None and (prim.scalar or prim is MATMUL or prim is REDUCE or type(prim) is Composite):
        for reader in members:
            inputs = pending[reader]
            for place in range(len(inputs) if len(members) < _MAX_FUSED_OPS else 0):  # a variable would be a holder
                is_new = inputs[place] in pending and inputs[place] not in members and is_fusible(inputs[place])
                if is_new and item_references(inputs, place) == 2 + inputs.count(inputs[place]):
                    members.append(inputs[place])
    return members


def _fusion(members: list[Node]) -> Fusion | None:
    root, stored = members[0], [node.type.nbytes for node in members[1:] if not node.prim.view]
    if sum(stored) < _least_bytes(root):
        return None
    if root.device is CPU:
        require_capacity(max(stored))  # it takes no memory, but a mistaken broadcast would be walked for hours
    tape, operands, values = record([], [root], members.__contains__)
    if any(node.value is not None for node in members):  # another thread got there, and dropped some inputs
        return None
    # A matmul is compiled in any case, and its operand is mostly a weight, for whose copy there may be no room.
    work = inf if _has_matmul(root) else sum(stored) / _BYTES_PER_WORK
    runner = when_hot(("fusion", tape), work, lambda: tape_runner(tape, root.device), size_of(tape))
    return None if runner is None else Fusion(runner, tuple(operands), values[len(operands) : -1])
