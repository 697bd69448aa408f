"""Logs the values that Python reads from variables, since they may shape the ops that follow.

Each new variable points to the log as it then stands, and `autograd.guards` checks those reads on a replay.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from nuvec._core.base.errors import user_line
from nuvec._core.graph.node import DATA, Node
from nuvec._core.graph.param_history import version_of
from nuvec._core.graph.scope import serials
from nuvec._core.graph.variables import alias
from nuvec._frontend.arrays.handle import Handle
from nuvec.autograd import recipes
from nuvec.autograd.recipes import Dependencies, Source, Step

_KIB_BEFORE_PRUNING, _MAX_KEPT_KIB = 256, 4096  # an entry counts as 1 KiB


class Read(NamedTuple):
    serial: int
    recipe: Node
    value: Node | None  # None for a callback, and for merged reads, whose recipe only lists their leaves
    how: str
    where: str
    some_sources: Sequence[Source]  # enough to tell without a walk, mostly, that it can be dropped
    is_of_params: bool  # and of no variable


class Change(NamedTuple):
    """Once a leaf has another value, the earlier reads of it are past data, like any other constant."""

    serial: int
    sources: Sequence[Source]


Log: TypeAlias = "tuple[Read | Change, Log] | tuple[()]"  # a linked list, newest first


class _State(threading.local):
    log: Log = ()
    only_read: Read | None = None  # if the log has no other
    last_read = 0  # its serial
    should_poll = False
    room = _KIB_BEFORE_PRUNING


_state = _State()


def note_read(node: Node, how: str, plain: Node | None = None) -> None:
    """`plain` is the node that Python read, if `node` only stands for it among variables."""
    recipe, met, added = recipes.recipe_of(node)
    if how != "callback" and (only := _state.only_read) is not None and only.recipe is recipe and only.how == how:
        _state.log, _state.room = (), _KIB_BEFORE_PRUNING  # so a loop that logs one loss keeps one entry
    _poll()
    value = None if node.prim.multi else alias(plain or node)
    read = Read(next(serials), recipe, value, how, user_line(), met, plain is not None)
    _state.only_read, _state.last_read, _state.should_poll = None if _state.log else read, read.serial, True
    _append(read, added + recipes.kib_of(node))


def note_write(leaf: Handle) -> None:
    if (source := recipes.sources.get(id(leaf))) is not None:
        if not source.is_input:  # or the next poll would note it again
            source.version = version_of(recipes.value_of(leaf))
        _note_change([source])


def expect_updates() -> None:
    """Optimizers write parameters without telling, so those are polled after a read or a backward pass."""
    _state.should_poll = True


def attach_log(node: Node) -> None:
    """For the node of a new variable, which is an old one if an op gave its argument back."""
    if _state.log and node.meta.reads is None and node.serial > _state.last_read:
        if _state.should_poll:
            if isinstance(last := _state.log[0], Read) and type(last.recipe) is Step:
                last.recipe.next_op = last.recipe.next_op or node.serial
            _poll()
        node.own_meta().reads = _state.log


def _poll() -> None:
    _state.should_poll = False
    changed = []
    for source in list(recipes.parameters.values()):
        if (store := source.store()) is not None and (version := version_of(store._node)) != source.version:
            source.version = version
            changed.append(source)
    if changed:
        _note_change(changed)


def _note_change(sources: Sequence[Source]) -> None:
    serial = next(serials)
    for source in sources:
        source.changed = serial
    if _state.log:
        _append(Change(serial, sources), 0)


def _append(entry: Read | Change, kib: int) -> None:
    _state.log = entry, _state.log
    _state.room -= 1 + kib
    if _state.room < 0:
        _prune()


def log_of(reads: Iterable[Read]) -> Log:
    log: Log = ()
    for read in reads:
        log = read, log
    return log


def reads_in_force(logs: Iterable[Log]) -> list[Read]:
    """Oldest first, the reads whose leaves still had the same values when one of the logs was attached."""
    entries: dict[int, Read | Change] = {}
    heads, seen = set(), set[int]()
    for log in logs:
        heads.add(log[0].serial if log else 0)
        entries.update((entry.serial, entry) for entry in _entries(log, seen))
    ordered = sorted(entries.values(), key=attrgetter("serial"), reverse=True)
    masks = Dependencies(entry.recipe for entry in ordered if isinstance(entry, Read)).masks
    found, changed = [], 0
    for entry in ordered:
        if entry.serial in heads:
            changed = 0
        if isinstance(entry, Change):
            for source in entry.sources:
                changed |= masks.get(source, 0)
        elif not changed & masks[entry.recipe]:
            found.append(entry)
    return found[::-1]


def _entries(log: Log, seen: set[int]) -> Iterator[Read | Change]:
    while log and id(log) not in seen:
        seen.add(id(log))
        entry, log = log
        yield entry


def _prune() -> None:
    """Drops the reads that can shape no more ops, and merges the older ones if they hold too much."""
    entries = [entry for entry in _entries(_state.log, set()) if isinstance(entry, Read)]
    reads = [x for x in reversed(entries) if all(source.changed < x.serial for source in x.some_sources)]
    found = Dependencies(read.recipe for read in reads)
    inputs, alive = found.where(attrgetter("is_input")), found.where(lambda source: source.handle() is not None)
    changed_since = found.changes()

    def is_open(read: Read) -> bool:
        mask = found.masks[read.recipe]
        return bool((mask & inputs or mask) & alive) and not mask & changed_since(read.serial)

    reads = list(filter(is_open, reads))
    kib = _kib_of(reads)
    if kib - _kib_of(reads[-1:]) > _MAX_KEPT_KIB:
        merged = Step()
        merged.prim, merged.serial = DATA, 0
        merged.inputs = tuple(found.leaves_of(found.union(read.recipe for read in reads[:-1]) & alive))
        is_of_params = all(read.is_of_params for read in reads[:-1])
        reads = [reads[-2]._replace(recipe=merged, value=None, some_sources=(), is_of_params=is_of_params), reads[-1]]
        kib = _kib_of(reads)
    _state.log, _state.room = log_of(reads), min(max(_KIB_BEFORE_PRUNING, kib), _MAX_KEPT_KIB)
    _state.only_read = reads[0] if len(reads) == 1 else None


def _kib_of(reads: Sequence[Read]) -> int:
    values = sum(1 + (recipes.kib_of(read.value) if read.value else 0) for read in reads)
    return values + Dependencies(read.recipe for read in reads).kib
