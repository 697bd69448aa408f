"""The programs of one tape with symbolic sizes. Other sizes need no planning while they pass a plan's guards."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nuvec._backends.backend import Program, backend_for
from nuvec._compiler.language import Kernel, Plan
from nuvec._core.base.context import context
from nuvec._core.base.devices import Device
from nuvec._core.base.sizes import Symbols
from nuvec._core.base.templates import Template, guard_test
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.tape import Tape

_REACH = 4  # a plan is tuned to its own sizes, and serves those that are up to so many times larger or smaller
_MAX_PLANS = 32


class SymbolicPlan:
    @context.restoring
    def __init__(self, family: Family, values: Sequence[int]) -> None:
        self._values = values
        with Symbols(values, family.names, is_private=True) as symbols, context.holding("symbols", symbols):
            self.plan = plan = family.backend.plan(family.tape_for(symbols.sizes), family.donatable)
        self.symbols, self._broken = symbols, guard_test(symbols)
        signature = Tape(plan.tape.input_types, (), ())  # all that a back end reads
        self.template: Template[Plan] = Template(plan._replace(tape=signature), symbols, (Primitive, Kernel))

    def distance(self, values: Sequence[int]) -> float:
        return max(max(new / own, own / new) for new, own in zip(values, self._values, strict=True))

    def serves(self, values: Sequence[int]) -> bool:
        return self.distance(values) <= _REACH and self._broken(*values) is None


class Family:
    """Its plans have a symbol for each of the tape's that is free: neither fixed by the guards, nor tied to another."""

    def __init__(
        self,
        device: Device,
        tape: Template[Tape],
        symbols: Symbols,
        donatable: Collection[int],
    ) -> None:
        self.backend, self._tape, self.donatable = backend_for(device), tape, donatable
        self._roots = symbols.roots()
        self._free = [number for number, (root, _) in enumerate(self._roots) if root == number]
        self.names = [symbols.names[number] for number in self._free]
        self._plans: list[SymbolicPlan] = []

    def tape_for(self, free: Sequence[int]) -> Tape:
        known = dict(zip(self._free, free, strict=True))
        return self._tape.filled([offset if root is None else known[root] + offset for root, offset in self._roots])

    def plan(self, values: Sequence[int]) -> SymbolicPlan:
        free = [values[number] for number in self._free]
        plan = min((x for x in self._plans if x.serves(free)), key=lambda x: x.distance(free), default=None)
        if plan is None:
            plan = SymbolicPlan(self, free)
            self._plans = [*self._plans[1 - _MAX_PLANS :], plan]
        return plan

    def program(self, values: Sequence[int]) -> Program:
        free = [values[number] for number in self._free]
        if not free:
            return self.backend.compile(self.tape_for(free), None, self.donatable)
        return self.backend.load(self.plan(values).template.filled(free))
