"""The programs of one tape with symbolic sizes.

Planning and assembling are each done with symbols, and done again only for sizes that break their guards.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from math import prod
from operator import truediv
from typing import Any, Generic, Literal, TypeVar

from nuvec._backends.backend import Program, backend_for
from nuvec._backends.cache import Heat
from nuvec._compiler.language import Kernel, Plan
from nuvec._core.base.context import context
from nuvec._core.base.devices import Device
from nuvec._core.base.sizes import Symbols
from nuvec._core.base.templates import Template, guard_test
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.scope import Scope
from nuvec._core.graph.tape import Tape

T = TypeVar("T")

# Either is tuned to its own sizes, and serves those that are up to so many times larger or smaller.
REACH = {"plan": 8, "table": 3}
_MAX_VARIANTS = 32
_TOLERATED = 3  # variants that never served other sizes


class Variant(Generic[T]):
    """What `make` gave for symbols that had these values."""

    @context.restoring
    def __init__(
        self, stage: Literal["plan", "table"], make: Callable[[Any], T], values: Sequence[int], names: Sequence[str]
    ) -> None:
        self._values, self._reach, self.is_reused = values, REACH[stage], False
        with Symbols(values, names, stage) as symbols, context.holding("symbols", symbols):
            with Scope("compile", abstract=False):  # takes this thread off the paths that hash shapes
                made = make(symbols.sizes)
        self.symbols, self._broken = symbols, guard_test(symbols)
        self.template = Template(made, symbols, (Primitive, Kernel))

    def distance(self, values: Sequence[int]) -> float:
        ratios = list(map(truediv, values, self._values))
        return max(max(ratio, 1 / ratio) for ratio in (*ratios, prod(ratios)))

    def serves(self, values: Sequence[int]) -> bool:
        return self.distance(values) <= self._reach and self._broken(*values) is None


class _Variants(Generic[T]):
    """Making one takes longer than doing without symbols. So while few of them are reused, few more are made."""

    def __init__(self, stage: Literal["plan", "table"], make: Callable[[Any], T], names: Sequence[str]) -> None:
        self._stage, self._make, self._names = stage, make, names
        self.made: list[Variant[T]] = []
        self._heat = Heat()

    def find(self, values: Sequence[int]) -> Variant[T] | None:
        found = min((x for x in self.made if x.serves(values)), key=lambda x: x.distance(values), default=None)
        if found is not None:
            found.is_reused = True
        elif sum(1 - 2 * x.is_reused for x in self.made) < _TOLERATED or self._heat.is_hot():
            found, self._heat = Variant(self._stage, self._make, values, self._names), Heat()
            self.made = [*self.made[1 - _MAX_VARIANTS :], found]
        return found


class Family:
    """Its plans have a symbol for each of the tape's that is free: neither fixed by the guards, nor tied to another."""

    def __init__(self, device: Device, tape: Template[Tape], symbols: Symbols, donatable: Collection[int]) -> None:
        self._backend, self._tape, self._donatable = backend_for(device), tape, donatable
        self._roots = symbols.roots()
        self._free = [number for number, (root, _) in enumerate(self._roots) if root == number]
        self.names = [symbols.names[number] for number in self._free]
        self._plans = _Variants("plan", self._plan, self.names)
        self._tables: dict[Variant[Plan], _Variants[Any]] = {}

    def tape_for(self, free: Sequence[int]) -> Tape:
        known = dict(zip(self._free, free, strict=True))
        return self._tape.filled([offset if root is None else known[root] + offset for root, offset in self._roots])

    def free_values(self, values: Sequence[int]) -> list[int]:
        return [values[number] for number in self._free]

    def _plan(self, free: Sequence[int]) -> Plan:
        plan = self._backend.plan(self.tape_for(free), self._donatable)
        return plan._replace(tape=Tape(plan.tape.input_types, (), ()))  # all that a back end reads

    def program(self, values: Sequence[int]) -> Program:
        backend, free = self._backend, self.free_values(values)
        plan = self._plans.find(free) if free else None
        if plan is None or plan.template.opaque:  # a step on the host holds its types
            return backend.compile(self.tape_for(free), None, self._donatable)

        def assemble(sizes: Sequence[int]) -> Any:
            return backend.assemble(plan.template.filled(sizes))

        if plan not in self._tables:
            kept = {old: tables for old, tables in self._tables.items() if old in self._plans.made}
            self._tables = kept | {plan: _Variants("table", assemble, self.names)}
        table = self._tables[plan].find(free)
        return backend.load(table.template.filled(free) if table else assemble(free))
