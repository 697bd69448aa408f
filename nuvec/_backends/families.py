"""The programs of one tape with symbolic sizes.

Planning and assembling are each done with symbols, and done again only for sizes that break their guards.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from math import prod
from operator import truediv
from typing import Any, Generic, TypeVar

from nuvec._backends.backend import Backend, Program, backend_for
from nuvec._backends.cache import Heat
from nuvec._compiler.language import Kernel, Plan
from nuvec._core.base.context import context
from nuvec._core.base.devices import Device
from nuvec._core.base.sizes import Stage, Symbols
from nuvec._core.base.templates import Template, guard_test
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.scope import Scope
from nuvec._core.graph.tape import Tape

T = TypeVar("T")

# Either is tuned to its own sizes, and serves those that are up to so many times larger or smaller.
REACH = {"plan": 8, "table": 3}
_MAX_VARIANTS = 32
_TOLERATED = 3  # variants that never served other sizes


@context.restoring
def _with_symbols(
    stage: Stage, make: Callable[[Any], T], values: Sequence[int], names: Sequence[str]
) -> tuple[T, Symbols]:
    scope = Scope("compile", abstract=False)  # it takes this thread off the paths that hash shapes
    with Symbols(values, names, stage) as symbols, context.holding("symbols", symbols), scope:
        return make(symbols.sizes), symbols


class Variant(Generic[T]):
    """What `make` gave for symbols that had these values."""

    def __init__(self, stage: Stage, make: Callable[[Any], T], values: Sequence[int], names: Sequence[str]) -> None:
        self._values, self._reach, self.is_reused = values, REACH[stage], False
        made, symbols = _with_symbols(stage, make, values, names)
        self.symbols, self._broken = symbols, guard_test(symbols)
        self.template = Template(made, symbols, (Primitive, Kernel))

    def distance(self, values: Sequence[int]) -> float:
        ratios = list(map(truediv, values, self._values))
        return max(max(ratio, 1 / ratio) for ratio in (*ratios, prod(ratios)))

    def serves(self, values: Sequence[int]) -> bool:
        return self.distance(values) <= self._reach and self._broken(*values) is None


class _Variants(Generic[T]):
    """Making one takes longer than doing without symbols. So while few of them are reused, few more are made."""

    def __init__(self, stage: Stage, make: Callable[[Any], T], names: Sequence[str]) -> None:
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


class _Plans:
    """Those that have symbols for the same sizes. `tape` gives the tape for any values of these."""

    def __init__(self, backend: Backend, tape: Callable[[Any], Tape], donatable: Collection[int], names: Sequence[str]):
        self._backend, self._tape, self._donatable, self._names = backend, tape, donatable, names
        self.variants = _Variants("plan", self._plan, names)
        self.tables: dict[Variant[Plan], _Variants[Any]] = {}

    def _plan(self, sizes: Sequence[int]) -> Plan:
        plan = self._backend.plan(self._tape(sizes), self._donatable)
        return plan._replace(tape=Tape(plan.tape.input_types, (), ()))  # all that a back end reads

    def program(self, values: Sequence[int]) -> Program:
        backend, plan = self._backend, self.variants.find(values) if values else None
        if plan is None or plan.template.opaque:  # a step on the host holds its types
            return backend.compile(self._tape(values), None, self._donatable)

        def assemble(sizes: Sequence[int]) -> Any:
            return backend.assemble(plan.template.filled(sizes))

        if (tables := self.tables.get(plan)) is None:
            tables = _Variants("table", assemble, self._names)
            self.tables = {old: self.tables[old] for old in self.variants.made if old in self.tables} | {plan: tables}
        table = tables.find(values)
        return backend.load(table.template.filled(values) if table else assemble(values))


class Family:
    """A size is symbolic in the plans once it has changed. Until then they may unroll it, as they do a point's axes."""

    def __init__(self, device: Device, tape: Template[Tape], symbols: Symbols, donatable: Collection[int]) -> None:
        self._backend, self._tape, self._donatable = backend_for(device), tape, donatable
        self._symbols, self._roots = symbols, symbols.roots()
        self._free = [number for number, (root, _) in enumerate(self._roots) if root == number]
        self.plans: tuple[list[int], _Plans | None] = [], None  # after the numbers of the symbols that have changed

    def _tape_for(self, numbers: Sequence[int], sizes: Sequence[int]) -> Tape:
        """The other symbols keep the values that were traced, or follow those to which the guards tie them."""
        known = dict(zip(numbers, sizes, strict=True))
        pairs = zip(self._roots, self._symbols.sizes, strict=True)
        return self._tape.filled([known[root] + offset if root in known else x.value for (root, offset), x in pairs])

    def whole_plan(self, values: Sequence[int]) -> tuple[Plan, Symbols]:
        """With its tape, and a symbol for each size that may change."""

        def plan(sizes: Sequence[int]) -> Plan:
            return self._backend.plan(self._tape_for(self._free, sizes), self._donatable)

        names = [self._symbols.names[n] for n in self._free]
        return _with_symbols("plan", plan, [values[n] for n in self._free], names)

    def program(self, values: Sequence[int]) -> Program:
        before, plans = self.plans
        changed = [n for n in self._free if n in before or values[n] != self._symbols.sizes[n].value]
        if plans is None or changed != before:
            tape, names = partial(self._tape_for, changed), [self._symbols.names[n] for n in changed]
            self.plans = changed, (plans := _Plans(self._backend, tape, self._donatable, names))
        return plans.program([values[n] for n in changed])
