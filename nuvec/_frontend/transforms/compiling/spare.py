"""Finds the arrays of a state whose old values nothing can see after a step, so that the step may overwrite them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from nuvec._backends.cpu.runtime.memory import owns_memory
from nuvec._core.base.cpython import attribute_references, item_references
from nuvec._frontend.transforms.compiling.calls import Call
from nuvec._frontend.trees.changes import Changes
from nuvec._frontend.trees.nodes import Container, Leaf, Same, Structure, walk


def spare_inputs(call: Call, changes: Changes) -> dict[int, tuple[int, tuple[int, ...]]]:
    """For each input that the step replaces: its handle's number, and those of the objects that are dropped with it."""
    if not call.mutates:
        return {}
    refilled = {number for number, _ in changes.refilled}
    kept = {part.number for _, new in changes.refilled for _, part in walk(new) if isinstance(part, Same)}
    numbers, written = iter(range(call.named_objects, len(call.objects))), set(changes.written)

    def leaves(part: Structure, dropped: tuple[int, ...] | None) -> Iterator[tuple[int, tuple[int, ...] | None]]:
        """`dropped` has the objects since the last refilled container, or is None if one of them stays."""
        if isinstance(part, Leaf | Container):
            number = next(numbers)
            dropped = None if dropped is None or number in kept else (*dropped, number)
            if isinstance(part, Leaf):
                yield number, () if number in written else dropped
            for child in part.children if isinstance(part, Container) else ():
                yield from leaves(child, () if number in refilled else dropped)

    found = enumerate(leaves(call.key.parts[call.key.named], None))
    return {place: (number, dropped) for place, (number, dropped) in found if dropped is not None}


def is_spare(holder: Any) -> bool:
    """Whether no handle, pending op, view or export has the value of `holder.lender`. One variable has it."""
    return (
        attribute_references(holder, "lender") == 1
        and attribute_references(holder.lender, "value") == 2
        and holder.lender.ready is not None
        and owns_memory(holder.lender.value)
    )


def are_unshared(objects: Sequence[Any]) -> bool:
    """Whether each is held by nothing but its container, this sequence, and one variable of the caller."""
    return all(item_references(objects, place) == 3 for place in range(len(objects)))
