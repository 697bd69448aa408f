"""How the backward sweep gets each value of the forward sweep: by computing it again, or from the tape.

An overwritten element can go on the tape when it is loaded, or when it is stored to. The second way, an undo log, lets
the backward sweep restore the array and load from it again. It wins where there are more loads than stores.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from nuvec._njit.analysis import Regions, written
from nuvec._njit.forward import is_pure
from nuvec._njit.ir import Block, Op, Value
from nuvec._njit.scalars import LIBM

_UNKNOWN_TRIPS, _FEW_TRIPS = 32, 8
_UNDO_COST = 1.5  # beside a saved load: it loads and stores as well


def with_inner(op: Op) -> list[Op]:
    return [op, *(inner for block in op.blocks for inner in block.walk())]


def free_values(op: Op) -> list[Value]:
    """What an op and its blocks read from outside it."""
    ops = with_inner(op)
    blocks = [block for own in ops for block in own.blocks]
    read = [*(x for own in ops for x in own.args), *(x for block in blocks for x in block.results)]
    inside = {None, *blocks}
    return [x for x in dict.fromkeys(read) if x.block not in inside]


class Saving:
    """`logged` has, for each region with an undo log, the number of the first op that the log must reach back to."""

    def __init__(self, body: Block, logged: Mapping[int, int]) -> None:
        self._regions, self._order = Regions(body), [*body.walk()]
        self._numbers = {op: number for number, op in enumerate(self._order)}
        self._spans: dict[Op, range] = {}  # the ops that share a loop with it
        self._runs: dict[Op, float] = {}  # a guess at how often it runs
        self._visit(body, None, 1)
        self._writes: defaultdict[Value, list[Op]] = defaultdict(list)
        for op in self._order:
            for pointer in written(op):
                self._writes[self._regions[pointer]].append(op)
        self._logged = {self._region(self._order[load]): first for load, first in logged.items()}
        self._is_free: dict[tuple[Value, Op], bool] = {}

    def _visit(self, block: Block, span: range | None, runs: float) -> None:
        for op in block.ops:
            own = range(self._numbers[op], self._numbers[op] + len(with_inner(op)))
            self._spans[op], self._runs[op] = span or own, runs
            for inner in op.blocks:
                is_loop = op.name == "loop"
                self._visit(inner, span or (own if is_loop else None), runs * (_trips(op) if is_loop else 1))

    def _region(self, access: Op) -> Value:
        return self._regions[access.args[0]]

    def logs(self, store: Op) -> bool:
        region = self._region(store)
        return region in self._logged and self._spans[store].stop > self._logged[region]

    def worth_logging(self, saved: Iterable[Op]) -> dict[int, int]:
        """For the loads that a first try saved. The ops' numbers hold for any copy of the program."""
        loads = defaultdict(list)
        for op in saved:
            loads[self._region(op)].append(op)
        logged = {}
        for region, own in loads.items():
            first = min(self._spans[op].start for op in own)
            writes = [op for op in self._writes[region] if self._spans[op].stop > first and op.name != "grow"]
            gain = sum(self._runs[op] for op in own) - _UNDO_COST * sum(self._runs[op] for op in writes)
            if gain > 0 and all(op.name == "store" for op in writes):
                logged[self._numbers[own[0]]] = first
        return logged

    def can_repeat(self, op: Op, now: Op) -> bool:
        """Whether to run `op` again, with memory as it was after `now`, a later op of its block."""
        ops = with_inner(op)
        if not all(self._is_repeatable(own, now, op) for own in ops):
            return False
        is_costly = any(own.name in LIBM or own.name in ("polygamma", "loop") for own in ops)
        return not is_costly or all(self._needs_no_tape(x, op, now) for x in free_values(op))

    def _is_repeatable(self, op: Op, now: Op, outer: Op) -> bool:
        if op.name == "load":
            writes, start = self._writes[self._region(op)], self._spans[op].start
            if all(self._numbers[write] < start for write in writes):
                return True
            between = range(self._numbers[outer], self._numbers[with_inner(now)[-1]] + 1)
            is_restored = start >= self._logged.get(self._region(op), start + 1)
            return is_restored and not any(self._numbers[write] in between for write in writes)
        if op.name == "loop":
            return _trips(op) <= _FEW_TRIPS
        # A sum in another order could send a branch the other way.
        return op.name in ("if", "fail") or (is_pure(op) and op.name != "accumulate")

    def _needs_no_tape(self, x: Value, user: Op, now: Op) -> bool:
        """If a costly op needs the tape anyway, its result is what goes there."""
        block = user.results[0].block
        if x.block is not block or block is None:
            return True
        if x.op is None:
            return x is block.params[0]
        if (x, now) not in self._is_free:
            is_free = self.can_repeat(x.op, now) and all(self._needs_no_tape(y, user, now) for y in free_values(x.op))
            self._is_free[x, now] = is_free
        return self._is_free[x, now]


def _trips(loop: Op) -> int:
    return _UNKNOWN_TRIPS if loop.args[0].block is not None else min(int(loop.args[0].number), _UNKNOWN_TRIPS)
