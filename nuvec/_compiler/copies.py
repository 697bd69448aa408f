"""Elides copies by merging buffers, which is how carries, slice updates and scatters come to work in place."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Collection, Sequence

from nuvec._compiler.fusion import Copy, Group, Item, Store, uses_of
from nuvec._compiler.language import Buffer, View
from nuvec._core.base.layout import Layout


def elide_copies(items: Sequence[Item], local: Collection[Buffer], needed_after: Collection[Buffer]) -> list[Item]:
    """The items without copies: each is gone or has become a kernel. Only `local` buffers are merged away."""
    reads, writes = uses_of(items)
    for buffer in needed_after:
        reads[buffer.root].append(len(items))

    def between(positions: list[int], start: int, stop: int) -> bool:
        return bisect_left(positions, start) < bisect_left(positions, stop)

    def may_merge(source: Buffer, target: Buffer, position: int) -> bool:
        if source not in local or not writes[source]:
            return False
        born, end = writes[source][0], len(items) + 1
        if all(between(reads[buffer], len(items), end) for buffer in (source, target)):
            return False  # each result has a buffer of its own
        if between(writes[source], position, end) or between(writes[target], born, position):
            return False
        if between(reads[source], position + 1, end) and between(writes[target], position + 1, end):
            return False
        if between(reads[target], born + 1, position):
            return False
        return not between(reads[target], born, born + 1) or _works_in_place(items[born], source, target)

    kept: list[Item] = []
    for position in reversed(range(len(items))):
        item = items[position]
        if isinstance(item, Copy):
            source, target = item.source.root, item.target.root
            if source is not target and may_merge(source, target, position):
                source.merged_into = target
                reads[source].remove(position)
                writes[target].remove(position)
                for positions in (reads, writes):
                    for earlier in positions.pop(source):
                        insort(positions[target], earlier)
            if source.root is target or target.size == 0:
                continue
            item = _copy_kernel(item)
        kept.append(item)
    return kept[::-1]


def _works_in_place(item: Item, written: Buffer, read: Buffer) -> bool:
    """Whether the item reads `read` only at the very element of `written` that it then stores."""
    if isinstance(item, Copy):
        return True
    if not isinstance(item, Group) or item.mode != "map":
        return False
    targets = [store for store in item.stores if store.view.buffer.root is written]
    if len(targets) != 1 or targets[0].is_partial:
        return False
    places = (layout for store in item.stores for buffer, layout in store.reads() if buffer.root is read)
    return all(layout == targets[0].view.layout for layout in places)


def _copy_kernel(copy: Copy) -> Group:
    layout = Layout.dense((copy.target.size,))
    group = Group("map", layout.shape)
    group.add(Store(View(copy.target, layout), View(copy.source, layout)))
    return group
