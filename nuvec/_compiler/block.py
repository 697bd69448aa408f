"""A block is a straight run of steps: a whole program, a loop's body or a branch."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import Any

from nuvec._compiler.copies import elide_copies
from nuvec._compiler.expressions import Constant, Expression
from nuvec._compiler.fusion import Copy, Group, Item, Schedule, Store, item_touches
from nuvec._compiler.kernels import Kernels
from nuvec._compiler.language import Buffer, Step, View, Work
from nuvec._compiler.matmul_fusion import fuse_matmuls
from nuvec._core.base.dtypes import to_bits
from nuvec._core.base.errors import Failure
from nuvec._core.base.layout import Layout
from nuvec._core.base.sizes import deferred, estimate
from nuvec._core.graph.node import Type

_CONSTANT_BYTES = 8


class Tables:
    """What all blocks of a program share."""

    def __init__(self) -> None:
        self.constants = bytearray()
        self.failures: list[Failure] = []
        self.kernels = Kernels(self.number_failure)
        self._tables: dict[Hashable, View] = {}
        self._varying: dict[int, int] = {}  # the symbolic constants, by their places

    def constant(self, array_type: Type, bits: int) -> View | Constant:
        """Values other than 0 and 1 stay out of the code, so that kernels are shared."""
        if type(bits) is int and bits in (0, to_bits(1, array_type.dtype)):
            return Constant(array_type.dtype, bits)
        return self.stored_constant(array_type, bits)

    def stored_constant(self, array_type: Type, bits: int) -> View:
        buffer = Buffer(array_type.dtype, 1, "constants", len(self.constants))
        if type(bits) is not int:
            self._varying[buffer.place] = bits
        self.constants += estimate(bits).to_bytes(_CONSTANT_BYTES, "little")
        return View(buffer, Layout.uniform(array_type.shape))

    def table(self, array_type: Type, params: tuple[Any, ...]) -> View:
        """See `sources.table`."""
        if (view := self._tables.get((array_type, params))) is None:
            buffer = Buffer(array_type.dtype, array_type.size, "constants", len(self.constants))
            self.constants += params[0](*params[1:]).astype(array_type.dtype, "C", copy=False).reshape(buffer.size).data
            self.constants += bytes(-len(self.constants) % _CONSTANT_BYTES)
            view = self._tables[array_type, params] = View(buffer, Layout.dense(array_type.shape))
        return view

    def contents(self) -> bytes:
        return deferred(partial(_patched, bytes(self.constants), [*self._varying]), *self._varying.values())

    def number_failure(self, failure: Failure) -> int:
        self.failures.append(failure)
        return len(self.failures)


def _patched(constants: bytes, places: Sequence[int], *values: int) -> bytes:
    patched = bytearray(constants)
    for place, bits in zip(places, values, strict=True):
        patched[place : place + _CONSTANT_BYTES] = bits.to_bytes(_CONSTANT_BYTES, "little")
    return bytes(patched)


class Block(Schedule):
    def __init__(self, tables: Tables) -> None:
        super().__init__()
        self.tables = tables
        self.local: set[Buffer] = set()
        self.fusible: dict[Buffer, float] = {}  # see `fuse_matmuls`
        self.aliases: dict[Buffer, Buffer] = {}  # donated inputs, with the buffers that may be their very memory
        self.line = ""  # of the op that is being lowered

    def append(self, item: Item) -> None:
        super().append(
            item._replace(lines=(self.line,)) if self.line and isinstance(item, Work) and not item.lines else item
        )

    def store(self, store: Store, *, overwrites: bool = False, ordered_axes: int = 0) -> None:
        super().store(store._replace(line=self.line), overwrites=overwrites, ordered_axes=ordered_axes)

    def fresh(self, array_type: Type, order: Sequence[int] = ()) -> View:
        """Dense, or with its axes in that order in memory."""
        if order:
            buffer, layout = self.fresh(array_type.with_shape([array_type.shape[axis] for axis in order]))
            return View(buffer, layout.pick([order.index(axis) for axis in range(len(order))]))
        view = View.fresh(array_type)
        self.local.add(view.buffer)
        return view

    def stored(self, value: Expression, array_type: Type) -> View:
        """The value in a new buffer."""
        view = self.fresh(array_type)
        self.store(Store(view, value))
        return view

    def assign(self, target: View, value: Expression) -> None:
        """Fill a whole buffer that nothing has read yet."""
        if isinstance(value, View) and value.is_whole():
            self.append(Copy(value.buffer, target.buffer))
        else:
            self.store(Store(target, value))

    def finish(self, needed_after: Collection[Buffer] = ()) -> list[Step]:
        needed = {*needed_after, *(buffer for item in self.items for buffer in item_touches(item)[0])}
        needed.update(buffer for item in self.items for buffer in item_touches(item)[1] if buffer not in self.local)
        steps: list[Step] = []
        for item in elide_copies(self.items, self.local, needed_after):
            assert not isinstance(item, Copy)
            if not isinstance(item, Group):
                steps.append(item)
            elif item.stores:
                steps.append(self.tables.kernels.write(item, needed))
        kept = {buffer.root for buffer in needed_after}
        return fuse_matmuls(steps, self.local - kept, self.fusible, self.aliases)
