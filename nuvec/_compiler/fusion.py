"""Groups stores into kernels. A store joins an earlier kernel if it needs only that kernel's own element or row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from math import prod
from typing import NamedTuple, TypeAlias

import attrs

from nuvec._compiler.expressions import (
    Expression,
    Indexed,
    cost,
    gathered_elements,
    is_transposed,
    layouts,
    map_layouts,
    parts,
    window_along,
)
from nuvec._compiler.language import Buffer, Mode, Step, View, all_steps, touched
from nuvec._compiler.pieces import all_cuts, has_pieces, resolved
from nuvec._core.base.layout import Layout, Shape
from nuvec._core.base.sizes import divides, estimate, estimates, is_at_most

SHORT_AXIS = 4
_MAX_COST = 256  # beyond these, compile time and register spills outweigh the saved traffic
_MAX_BUFFERS = 24
_MAX_COLUMN_STORES = 6
_LOOK_BACK, _LOOK_BACK_TO_REDUCE = 8, 48  # a result that is made early lives longer, but a reduction's is small
_NARROW = 12


class Store(NamedTuple):
    """`target = value` at each point of a domain. The target of a reduction does not move along the reduced axis."""

    target: View | Indexed
    value: Expression
    reduces: str | None = None
    combines: str | None = None  # with what the target holds
    is_partial: bool = False  # other stores fill the rest of the buffer
    joins_columns: bool = False  # as a column reduction, it may share a kernel with others
    line: str = ""  # of the op that asks for it

    @property
    def view(self) -> View:
        return self.target.view if isinstance(self.target, Indexed) else self.target

    def reads(self) -> list[tuple[Buffer, Layout | None]]:
        """The layout is None where an index decides the place."""
        found: list[tuple[Buffer, Layout | None]] = []
        for expression in (self.value, *(self.target.indices if type(self.target) is Indexed else ())):
            for part in parts(expression):
                if type(part) is View:
                    found.append(part)
                elif type(part) is Indexed:
                    found.append((part.view.buffer, None))
        return [*found, (self.view.buffer, None)] if self.combines else found

    def map_layouts(self, change: Callable[[Layout], Layout | None]) -> Store | None:
        """The same store on another domain, or None if strides cannot express that."""
        target, value = map_layouts(self.target, change), map_layouts(self.value, change)
        return Store(target, value, *self[2:]) if isinstance(target, View | Indexed) and value else None

    def on(self, shape: Shape) -> Store:
        """On a domain whose axes split its own."""
        moved = self if shape == self.view.layout.shape else self.map_layouts(lambda layout: layout.reshape(shape))
        assert moved is not None
        return moved


def _common_split(first: Shape, second: Shape) -> Shape | None:
    """A shape whose axes split those of both, with the first's rows, as for packed weights and their groups."""
    cuts = {prod(shape[axis:]) for shape in (first, second) for axis in range(len(shape) + 1)}
    pairs = list(pairwise(sorted(cuts, key=estimate, reverse=True)))
    if prod(first) != prod(second) or not all(divides(inner, outer) for outer, inner in pairs):
        return None
    finer = tuple(outer // inner for outer, inner in pairs)
    return finer if finer[-1:] == first[-1:] else None


def _boxes(store: Store) -> Iterator[Store]:
    """The store in parts that hold no concatenation."""
    store, shape = store._replace(value=resolved(store.value)), store.view.layout.shape
    if not has_pieces(store.value):
        yield store
        return
    axis, cut = min(all_cuts(store.value))
    bounds: Sequence[int] = (0, cut, shape[axis])
    if (
        0 < axis == len(shape) - 1
        and is_at_most(shape[axis], _NARROW)
        and shape[axis] * cost(store.value) <= _MAX_COST // 2
    ):
        bounds = range(shape[axis] + 1)  # single columns have one shape, so one kernel can write them all
    for start, stop in pairwise(bounds):
        part = store._replace(is_partial=True).map_layouts(partial(window_along, axis=axis, start=start, stop=stop))
        assert part is not None
        yield from _boxes(part)


def _once_a_row(layout: Layout, shape: Shape) -> Layout | None:
    rows = layout.reshape(shape[:-1])
    return rows and Layout(shape, (*rows.strides, 0), rows.offset)


@attrs.define(eq=False)
class Group:
    """The stores of one kernel, all on its domain."""

    mode: Mode
    shape: Shape
    ordered_axes: int = 0
    stores: list[Store] = attrs.Factory(list)
    reads: set[Buffer] = attrs.Factory(set)
    written: dict[Buffer, Store] = attrs.Factory(dict)
    cost: int = 0

    def add(self, store: Store) -> None:
        if store.view.layout.shape != self.shape:
            self.shape = store.view.layout.shape
            self.stores = [earlier.on(self.shape) for earlier in self.stores]
            self.written = {earlier.view.buffer: earlier for earlier in self.stores}
        self.stores.append(store)
        self.reads.update(buffer for buffer, _ in store.reads() if buffer not in self.written)
        self.written[store.view.buffer] = store
        self.cost += cost(store.value) + 1

    def fitted(self, store: Store, mode: Mode, shape: Shape) -> Store | None:
        """The store on this group's domain, or on one that splits its axes further, if it may join."""
        is_beside = self.mode == mode == "columns" and store.joins_columns and len(self.stores) < _MAX_COLUMN_STORES
        if not is_beside and (self.mode not in ("map", "rows") or mode not in ("map", "rows")):
            return None
        if self.cost + cost(store.value) > _MAX_COST or len(self.reads) + len(self.written) > _MAX_BUFFERS:
            return None
        if is_beside:
            return store if shape == self.shape and not any(b in self.written for b, _ in store.reads()) else None
        moved, domain = self._on_domain(store, mode, shape), self.shape
        if moved is None and self.mode == mode == "map" and (finer := _common_split(self.shape, shape)):
            moved, domain = store.on(finer), finer
        for buffer, layout in moved.reads() if moved else ():
            writer = self.written.get(buffer)
            if writer is not None and (writer.is_partial or writer.on(domain).view.layout != layout):
                return None
        return moved

    def _on_domain(self, store: Store, mode: Mode, shape: Shape) -> Store | None:
        maps = [store] if mode == "map" else self.stores
        if mode != self.mode and any(is_transposed(each.value, each.view.layout.shape) for each in maps):
            return None
        if shape == self.shape:
            return store
        if prod(shape) == prod(self.shape) and (mode == "map" or shape[-1] == self.shape[-1]):
            return store.map_layouts(lambda layout: layout.reshape(self.shape))
        if (self.mode, mode) == ("rows", "map") and prod(shape) == prod(self.shape[:-1]):
            return store.map_layouts(lambda layout: _once_a_row(layout, self.shape))
        return None


class Copy(NamedTuple):
    """Of one whole buffer into another. Most are elided by merging the two."""

    source: Buffer
    target: Buffer


Item: TypeAlias = Group | Copy | Step


def item_touches(item: Item) -> tuple[set[Buffer], set[Buffer]]:
    """The buffers that an item reads from outside itself, and those that it writes."""
    if isinstance(item, Group):
        return item.reads, set(item.written)
    if isinstance(item, Copy):
        return {item.source}, {item.target}
    pairs = [touched(step) for step in all_steps([item])]
    # A body's own buffers may have been merged into this block's, such as an inner carry into an outer one.
    return {b.root for reads, _ in pairs for b in reads}, {b.root for _, writes in pairs for b in writes}


def uses_of(items: Sequence[Item]) -> tuple[defaultdict[Buffer, list[int]], ...]:
    """The positions of the items that read each root buffer, and of those that write it."""
    uses = defaultdict[Buffer, list[int]](list), defaultdict[Buffer, list[int]](list)
    for position, item in enumerate(items):
        for positions, buffers in zip(uses, item_touches(item), strict=True):
            for root in {buffer.root for buffer in buffers}:
                positions[root].append(position)
    return uses


class Schedule:
    """The items of one block, in order. Until copies are elided, each buffer is complete before anything reads it."""

    def __init__(self) -> None:
        # Scalars that need only the inputs, such as a rate, go first, where they keep no two kernels apart.
        self.items: list[Item] = [Group("map", ())]
        self._last_write: dict[Buffer, int] = {}
        self._fence = 0

    def fence(self) -> None:
        """Nothing from here on runs with or before what has been scheduled."""
        self._fence = len(self.items)

    def append(self, item: Item) -> None:
        for buffer in item_touches(item)[1]:
            self._last_write[buffer] = len(self.items)
        self.items.append(item)

    def store(self, store: Store, *, overwrites: bool = False, ordered_axes: int = 0) -> None:
        """`overwrites` says that earlier stores to the same buffer must come first."""
        shape = store.view.layout.shape
        if 0 in shape:
            return
        if has_pieces(store.value):
            for box in _boxes(store):
                self.store(box, overwrites=overwrites)
            return
        axes = [axis for axis, extent in enumerate(shape) if extent != 1]
        ordered_axes = sum(axis < ordered_axes for axis in axes)
        mode: Mode = "ordered" if ordered_axes else "map"
        if store.reduces:
            mode, axes = _reduction_mode(store, axes)
        squeezed = store if axes == list(range(len(shape))) else store.map_layouts(lambda layout: layout.pick(axes))
        assert squeezed is not None
        while mode == "columns" and (wider := squeezed.map_layouts(_with_wider_rows)):
            squeezed = wider
        store, shape = squeezed, squeezed.view.layout.shape
        if overwrites or not self._join(store, mode, shape):
            group = Group(mode, shape, ordered_axes)
            group.add(store)
            self.append(group)

    def _join(self, store: Store, mode: Mode, shape: Shape) -> bool:
        reads = {buffer for buffer, _ in store.reads()}
        first = max([self._fence, *(self._last_write.get(buffer, 0) for buffer in reads)])
        oldest = len(self.items) - (_LOOK_BACK_TO_REDUCE if store.reduces else _LOOK_BACK)
        recent = range(max(first + 1, oldest), len(self.items))
        for position in (first, *recent) if first < len(self.items) else ():
            group = self.items[position]
            if not isinstance(group, Group) or any(other.combines for other in group.stores[:1]):
                continue
            shares_data = any(
                buffer in group.written or (buffer in group.reads and estimate(buffer.size) > 1) for buffer in reads
            )
            interleaves = store.view.buffer in group.written and shape and _shares_lines(store.view.layout)
            fitted = group.fitted(store, mode, shape) if shares_data or interleaves or not shape else None
            if fitted is not None:
                group.add(fitted)
                group.mode = "rows" if mode == "rows" else group.mode
                buffer = store.view.buffer
                self._last_write[buffer] = max(position, self._last_write.get(buffer, 0))
                return True
        return False


def _shares_lines(part: Layout) -> bool:
    """Whether a buffer's other parts lie in the same cache lines, so that they are best written together."""
    return estimate(part.strides[-1]) > 1 or estimate(part.shape[-1]) <= SHORT_AXIS


def _with_wider_rows(layout: Layout) -> Layout | None:
    """Merges the axes on either side of the reduced one, such as the pixels and channels of a batch's mean."""
    shape, strides, offset = layout
    if len(shape) < 3 or strides[-3] != shape[-1] * strides[-1]:
        return None
    return Layout((*shape[:-3], shape[-2], shape[-3] * shape[-1]), (*strides[:-3], *strides[-2:]), offset)


def _reduction_mode(store: Store, axes: list[int]) -> tuple[Mode, list[int]]:
    """Whether vectors should run along the reduced axis or across it, and the order of axes for that."""
    strides = store.view.layout.strides
    reduced = next(axis for axis in axes if strides[axis] == 0)
    kept = [axis for axis in axes if axis != reduced]
    if kept:
        read, shape = [estimates(layout.strides) for layout in layouts(store.value)], estimates(store.view.layout.shape)
        gathered = partial(gathered_elements, store.value)
        # Where the last axis would be gathered, the vectors run along a long one that would not.
        last = min((axis for axis in reversed(kept) if axis == kept[-1] or shape[axis] > SHORT_AXIS), key=gathered)
        along, across = (sum(steps[axis] in (1, 2) for steps in read) for axis in (reduced, last))
        is_short = across and shape[last] <= SHORT_AXIS  # its results share one pass
        saved = gathered(reduced) - gathered(last)
        is_better = across > along or ((across == along or is_short) and reduced < last)
        # Rows that lie whole in memory outweigh any number of values for each row.
        whole = (steps for steps in read if steps[reduced] == 1 and all(steps[a] for a in axes))
        if saved > 0 or (is_better and not saved and all(abs(steps[last]) <= SHORT_AXIS for steps in whole)):
            return "columns", [*(axis for axis in kept if axis != last), reduced, last]
    return "rows", [*kept, reduced]
