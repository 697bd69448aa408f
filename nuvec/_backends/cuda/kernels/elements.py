"""A matmul's factors and product by flat index: in memory, or passing through a fused launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nuvec._backends.cuda.kernels.body import Body, Site
from nuvec._backends.cuda.kernels.builder import GpuBuilder
from nuvec._backends.cuda.kernels.frame import Address
from nuvec._compiler.language import Launch
from nuvec._core.base.dtypes import DType
from nuvec._kernels.builder import Pointer, Value


class Fused(NamedTuple):
    launch: Launch
    site: Site


class InMemory(NamedTuple):
    pointer: Pointer

    def moved(self, count: Value) -> InMemory:
        return InMemory(self.pointer.moved(count))

    def fetch(self, index: Value, run: int = 0) -> list[Value]:
        """What memory holds for these elements. It may still be on its way until `compute` takes it."""
        return [self.pointer.load(index, run=run)]

    def compute(self, fetched: Sequence[Value]) -> Value:
        return fetched[0]

    def store(self, index: Value, value: Value, *, run: int = 0, where: Value | None = None) -> None:
        self.pointer.store(index, value, run=run, where=where)


class Computed(NamedTuple):
    """The same for a buffer that a prologue stores or an epilogue loads."""

    body: Body
    extents: Sequence[Value]
    start: Value

    def moved(self, count: Value) -> Computed:
        return self._replace(start=self.start + count)

    def fetch(self, index: Value, run: int = 0) -> list[Value]:
        self._go_to(index, run)
        self.body.emit(range(len(self.body.code) - 1))  # the compiler drops all that no load needs
        return [self.body.values[i] for i in self._leaves()]

    def compute(self, fetched: Sequence[Value]) -> Value:
        body, given = self.body, dict(zip(self._leaves(), fetched, strict=True))
        body.values |= given
        body.emit(i for i in range(len(body.code) - 1) if i not in given)
        return body.values[body.code[-1].args[0]]

    def store(self, index: Value, value: Value, *, run: int = 0, where: Value | None = None) -> None:
        body = self.body
        if where is not None:
            for lane in range(where.lanes):
                with body.builder.when(where.lane(lane)):
                    self.store(index.lane(lane), value.lane(lane))
            return
        buffers = [body.launch.operands[instr.attr].buffer if instr.op == "load" else None for instr in body.code]
        (sums,) = (i for i, buffer in enumerate(buffers) if buffer and buffer.home == "fused")
        self._go_to(index, run)
        body.values[sums] = value
        body.emit(i for i in range(len(body.code)) if i != sums)

    def _leaves(self) -> list[int]:
        return [i for i, instr in enumerate(self.body.code) if instr.op in ("load", "position")]

    def _go_to(self, index: Value, run: int) -> None:
        flat, indices = self.start + index, list[Value]()
        if run and self.body.launch.extents[-1] % run:
            flat, run = flat.steps(1, run), 0
        for extent in reversed(self.extents):
            flat, last = flat.divmod(extent)
            indices.insert(0, last)
        self.body.go_to([flat, *indices], run)


Elements = InMemory | Computed


def elements(builder: GpuBuilder, address: Address, dtype: DType, fused: Fused | None) -> Elements:
    if fused is None:
        return InMemory(builder.pointer(address, dtype))
    extents = list(map(builder.argument, fused.launch.extents[1:]))
    return Computed(Body(builder, *fused), extents, builder.index(0))
