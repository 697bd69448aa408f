"""The checks that the Python state which a trace could read is still what it was."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nuvec._frontend.transforms.captures import probes
from nuvec._frontend.transforms.captures.discovery import Discovery, View
from nuvec._frontend.transforms.captures.probes import Place
from nuvec._frontend.trees.flat import told_apart
from nuvec._frontend.trees.kinds import UNSET
from nuvec._frontend.trees.statics import Identity

_OF_THE_VALUE = (probes.frozen, Identity, type)  # the other views are of what it holds


class Check(NamedTuple):
    place: Place
    view: View
    expected: Any
    held: Any  # the value, if having that very object again is enough
    is_by_identity: bool

    def passes(self, value: Any) -> bool:
        if self.is_by_identity and value is self.held:
            return True
        if type(value) is type(self.held) and type(value) in (int, float, str) and value and value == self.held:
            return True  # as `frozen` would find, sooner
        try:
            return bool(self.expected == self.view(value))
        except (TypeError, ValueError):  # it has become something that has no such view
            return False

    def holds(self) -> bool:
        return self.passes(self.place.value())

    @property
    def size(self) -> int | None:
        """The length of the value, if having that length is enough."""
        return self.view.size if isinstance(self.view, probes.Lacks) else self.expected if self.view is len else None

    @property
    def is_of_numpy(self) -> bool:
        return self.view is probes.as_is

    def change(self) -> str:
        label, value = self.place.label, self.place.value()
        if self.is_of_numpy:
            return f"the NumPy array '{label}' changed (pass it as an argument if its values change)"
        if self.is_by_identity and type(self.held) in probes.ATOMS and type(value) in probes.ATOMS:
            before = reprlib.repr(self.held)
            return f"'{label}' changed from {before} to {told_apart(before, reprlib.repr(value))}"
        return f"'{label}' changed"


def _check(place: Place, view: View) -> Check:
    value, is_by_identity = place.value(), view in (probes.frozen, Identity)
    expected = probes.contents_of(value) if view is probes.as_is else view(value)
    return Check(place, view, expected, value if is_by_identity else UNSET, is_by_identity)


def first_change(checks: Sequence[Check]) -> Check | None:
    return next((check for check in checks if not check.holds()), None)


class Before:
    """The state as a trace starts."""

    def __init__(self, found: Discovery) -> None:
        self._found = found
        self.checks = {key: _check(key[0], view) for key, view in found.probes.items()}

    def written(self) -> list[Check]:
        """The checks that fail once the trace has ended."""
        return [check for check in self.checks.values() if not check.holds()]

    def without(self, written: Sequence[Check], after: Discovery) -> list[Check]:
        """The checks of the state as the trace left it, but for what it changes each time, such as a counter or log.

        What it only filled in, such as a cache's entry, counts like all other state.
        """
        rewritten = {c.place for c in written if _is_log(c) or (c.view in _OF_THE_VALUE and not _was_filled(c))}
        changed = {(c.place, c.view) for c in written if not _was_filled(c)}
        changed |= {(c.place, tuple) for c in written if c.view is len}  # a dict that was empty now has keys
        grown = {check.place for check in written}
        checks = []
        for key, view in after.probes.items():
            place = key[0]
            is_new_count = key not in self.checks and place.parent in grown and type(place.value()) is int
            if not (key in changed or is_new_count or place in rewritten) and rewritten.isdisjoint(place.ancestors()):
                known = self.checks.get(key)
                checks.append(known if known is not None and place not in grown else _check(place, view))
        # An array that was not there before is no input of the trace, but one of its constants.
        for place in after.arrays.keys() - self._found.arrays.keys():
            is_kept = place not in rewritten and rewritten.isdisjoint(place.ancestors())
            if is_kept and (node := probes.node_of(place.value())) is not None and not node.scopes:
                checks.append(_check(place, probes.node_of))
        return checks


def _is_log(check: Check) -> bool:
    """Whether the check that failed is of a list's length. A dict's other entries stay where they are."""
    return check.view is len and not isinstance(check.place.value(), Mapping)


def _was_filled(check: Check) -> bool:
    return check.is_by_identity and (check.held is None or check.held is UNSET) and type(check.place.value()) is not int
