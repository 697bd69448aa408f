"""Logs the values that Python reads from variables, and checks that a replay would read the same.

A value that is read may decide which ops follow, so each new variable points to the log as it then stands.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from nuvec._core.base.dtypes import bool_, is_float
from nuvec._core.base.errors import Failure, InvalidValueError, user_line
from nuvec._core.graph.node import DATA, Node
from nuvec._core.graph.param_history import version_of
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.scope import serials
from nuvec._core.graph.tape import Tape, record
from nuvec._core.graph.variables import alias
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.reductions import reduce
from nuvec._core.primitives.sources import full, zeros
from nuvec._core.primitives.views import broadcast, stop_gradient, transfer
from nuvec._frontend.arrays.handle import Handle
from nuvec._runtime.evaluate import evaluate
from nuvec.autograd import recipes
from nuvec.autograd.history import History
from nuvec.autograd.recipes import Dependencies, Source, Step, recipe_of, value_of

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
            source.version = version_of(value_of(leaf))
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
    dependencies = Dependencies(entry.recipe for entry in ordered if isinstance(entry, Read))
    if dependencies.kib > _MAX_KEPT_KIB:  # or every later graph would walk it, though its variables may be gone
        _prune()
    masks, found, changed = dependencies.masks, [], 0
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
        # Only reads of the same leaves are merged, since another graph's leaf or a change excuses a whole read.
        latest = {(found.masks[x.recipe] & alive, x.how in _STEERING, x.is_of_params): x for x in reads[:-1]}
        merged = [_merged(read, found.leaves_of(mask)) for (mask, _, _), read in latest.items()]
        reads = [*sorted(merged, key=attrgetter("serial")), reads[-1]]
        kib = _kib_of(reads)
    _state.log, _state.room = log_of(reads), min(max(_KIB_BEFORE_PRUNING, kib), _MAX_KEPT_KIB)
    _state.only_read = reads[0] if len(reads) == 1 else None


def _merged(read: Read, leaves: Nodes) -> Read:
    recipe = Step()
    recipe.prim, recipe.serial, recipe.inputs = DATA, 0, tuple(leaves)
    return read._replace(recipe=recipe, value=None, some_sources=())


def _kib_of(reads: Sequence[Read]) -> int:
    values = sum(1 + (recipes.kib_of(read.value) if read.value else 0) for read in reads)
    return values + Dependencies(read.recipe for read in reads).kib


_STEERING = ("bool", "int", "callback")  # the last is how the count of an empty mask is read
_READERS = {"bool": "branched on", "write": "wrote to a plain array"}


class Guards:
    """The reads that could have shaped a history's ops. `given` are the nodes that the history was cut at."""

    def __init__(self, history: History, reads: Sequence[Read], given: Nodes = ()) -> None:
        self._cuts = {recipe_of(node)[0]: node for node in given}
        self._found = found = Dependencies((read.recipe for read in reads), self._cuts)
        own = set(map(id, history.leaves))
        self._foreign = found.where(lambda source: id(source.handle()) not in own or source.handle() is None)
        self._inputs = found.where(lambda source: source.is_input)
        self._reads = [read for read in reads if not read.recipe.prim.multi]
        ops = {node.serial for node in history.computed}
        start = min(ops)
        self._callbacks = [
            recipe
            for serial, recipe, *_ in reads
            if type(recipe) is Step and recipe.prim.multi and not found.masks[recipe] & self._foreign
            if serial > start or recipe.next_op in ops
        ]
        self._tapes: dict[tuple[Any, ...], tuple[Tape, list[Node]]] = {}

    @classmethod
    def of(cls, history: History, given: Nodes = ()) -> Guards | None:
        reads = reads_in_force(node.meta.reads for node in history.computed if node.meta.reads)
        # A `Param` that was read before the graph's variables existed was only looked at.
        reads = [read for read in reads if not read.is_of_params or read.serial > history.start()]
        return cls(history, reads, given) if reads else None

    def _concerned(self, fed_since: Callable[[int], int]) -> list[Read]:
        """Leaves out the reads that belong to other graphs, by a leaf that this one lacks.

        Those are the numbers logged from a graph that is itself replayed, and results for inputs that stay as they are.
        """
        found = self._found
        replayed = found.where(lambda source: getattr(source.handle(), "_is_replayed", False))
        kept = []
        for read in self._reads:
            inputs = (mask := found.masks[read.recipe]) & self._inputs
            if (inputs or mask) & self._foreign & replayed and read.how not in _STEERING:
                continue
            if inputs & self._foreign and not inputs & fed_since(read.serial):
                continue
            kept.append(read)
        return kept

    def _lost(self) -> int:
        return self._found.where(lambda x: (leaf := x.handle()) is None or value_of(leaf).type != x.type)

    def check(self, positions: Mapping[Any, Node]) -> None:
        """Raises if the leaves' present values give another read. `positions` has those of the fresh draws."""
        found, lost, repeatable = self._found, self._lost(), []
        for read in self._concerned(found.changes()):
            mask = found.masks[read.recipe]
            if read.value is not None and not mask & lost:
                repeatable.append(read)
            elif any(_has_changed(node, read, positions) for node in found.leaves_of(mask)):
                raise _failure("forward", read, "may have changed").error(None)
        values = self._replay([read.recipe for read in repeatable], (), lambda node: _present(node, positions))
        evaluate([_checked("forward", read, value) for read, value in zip(repeatable, values, strict=True)])

    def call_back(self, positions: Mapping[Any, Node]) -> None:
        if self._callbacks:
            self._replay([], self._callbacks, lambda node: _present(node, positions))

    def checked_outputs(self, outputs: Nodes, inputs: Collection[Any], history: History) -> list[Node]:
        """For a `Graph`: variables with the outputs' values, that raise where a read would differ."""
        found, fed, lost = self._found, set(map(id, inputs)), self._lost()
        uses = {
            id(leaf): nodes[0] for leaf, nodes in zip(history.leaves, history.uses, strict=True) if leaf is not None
        }
        own = {}
        for node in found.leaves:
            leaf: Any = node.handle() if type(node) is Source else node.meta.leaf
            if use := self._cuts.get(node) or uses.get(id(leaf)) or (leaf._read() if id(leaf) in fed else None):
                own[node] = use
        shared = found.union(own)
        fed_mask = found.where(lambda source: id(source.handle()) in fed)
        concerned = self._concerned(lambda serial: fed_mask)
        reads = [read for read in concerned if found.masks[read.recipe] & shared]
        for read in reads:
            if read.value is None or found.masks[read.recipe] & lost:
                raise _failure("Graph", read, "cannot be checked for new inputs").error(None)
        values = self._replay([read.recipe for read in reads], (), lambda node: own.get(node) or _present(node, {}))
        for read, value in zip(reads, values, strict=True):
            valid = _checked("Graph", read, stop_gradient(value))
            outputs = [ew.select(broadcast(transfer(valid, x.device), x.shape), x, zeros(x.type)) for x in outputs]
        return list(outputs)

    def _replay(self, recipes: Nodes, effects: Nodes, value: Callable[[Node], Node]) -> list[Node]:
        leaves = self._found.leaves_of(self._found.union([*recipes, *effects]))
        if (key := (*recipes, *effects)) not in self._tapes:
            self._tapes[key] = record(leaves, recipes, lambda node: type(node) is Step, effects)[:2]
        tape, constants = self._tapes[key]
        return tape.replay([*map(value, leaves), *constants], lambda node: evaluate([node]))


def _present(node: Node, positions: Mapping[Any, Node]) -> Node:
    """The plain value of a recipe's leaf."""
    if type(node) is not Source:
        return positions.get(node.meta.leaf, node.inputs[0])
    leaf = node.handle()
    assert leaf is not None
    return alias(value_of(leaf))


def _has_changed(node: Node, read: Read, positions: Mapping[Any, Node]) -> bool:
    if type(node) is not Source:
        return node.meta.leaf in positions
    store = None if node.is_input else node.store()
    return node.changed > read.serial or (store is not None and store._node.version != node.version)


def _checked(op_name: str, read: Read, now: Node) -> Node:
    """A true scalar, or a failure. A branch and an `int` see less than the whole value."""
    assert read.value is not None
    pair = [read.value, now]
    if read.how == "bool":
        pair = [ew.cast(x, bool_) for x in pair]
    elif read.how == "int" and is_float(now.dtype):
        pair = list(map(ew.trunc, pair))
    are_nan = ew.bitwise_and(*(ew.not_equal(x, x) for x in pair))
    same = ew.bitwise_or(ew.equal(*pair), are_nan)
    valid = reduce("min", same, range(same.ndim)) if same.type.size else full(same.type.with_shape(()), True)
    return ew.check(valid, valid, valid, _failure(op_name, read, "has changed"))


def _failure(op_name: str, read: Read, news: str) -> Failure:
    problem = f"a value that Python {_READERS.get(read.how, 'read')} while the graph was built {news}"
    fix = "build the graph again, use nv.where or nv.cond, or read it under no_grad() if no op depends on it"
    return Failure(InvalidValueError, op_name, f"{problem}, and a replay repeats only ops; {fix}", read.where)
