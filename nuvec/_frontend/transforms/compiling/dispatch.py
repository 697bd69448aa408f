"""Takes a call straight to the fast call of its trace, by a hash of the shapes and values that tell the traces apart.

It only chooses whom to ask. Each fast call has its own guards, and the general path takes what they all refuse.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType, MappingProxyType
from typing import Any, TypeAlias

from nuvec._core.base.cached import cached_property
from nuvec._core.base.context import DEFAULTS
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.captures.checks import Check, first_change
from nuvec._frontend.transforms.captures.places import Access
from nuvec._frontend.transforms.captures.views import ATOMS
from nuvec._frontend.transforms.compiling.source import Source
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees.kinds import UNSET, Kind, RecordKind
from nuvec._frontend.trees.nodes import ARRAY, Container, Leaf, Static, Structure
from nuvec._frontend.trees.statics import freeze
from nuvec._runtime.native_calls import Read, direct_call, direct_table

# A step of an expression is source, in which {0} is the value so far and {1} a constant, and that constant.
_Step: TypeAlias = tuple[str, Hashable]
_Probe: TypeAlias = tuple[_Step, ...]


class FastCall:
    """`attempt` is a trace's generated code, which gives UNSET for a call that is not its own."""

    def __init__(self, trace: Trace, attempt: FunctionType) -> None:
        self._trace, self.attempt, self.direct = trace, attempt, _direct_call(trace)

    @cached_property
    def probes(self) -> dict[_Probe, Hashable]:
        """Expressions that are quick to evaluate, and what they give for a call of this trace."""
        trace, key, types = self._trace, self._trace.key, iter(self._trace.key.types)
        found: dict[_Probe, Hashable] = {(("len(args)", None),): key.positional}

        def visit(path: _Probe, part: Structure) -> None:
            if isinstance(part, Leaf):
                for name, value in zip(("shape", "dtype"), next(types), strict=False):
                    found[*path, ("getattr({0}, '_node', {0})." + name, None)] = value  # NumPy data has no node
            elif isinstance(part, Static) and _is_atom(part.value):
                found[path] = part.value
            elif isinstance(part, Static):
                found[*path, ("{1}({0}, [])", freeze)] = part.snapshot
            elif isinstance(part, Container):
                if part.kind.cls in (tuple, list, dict):
                    found[*path, ("len({0})", None)] = len(part.keys)
                for position, (name, child) in enumerate(zip(part.keys, part.children, strict=True)):
                    visit((*path, _child(part.kind, name, position)), child)

        roots: list[_Step] = [("{1}.value()", name) for name in trace.names]
        roots += [(f"args[{position}]", None) for position in range(key.positional)]
        roots += [("options[{1}]", label) for label in key.labels[len(roots) :]]
        for root, part in zip(roots, key.parts, strict=True):
            visit((root,), part)
        return found | {(("{1}.value()", check.place),): check.held for check in trace.checks if _is_atom(check.held)}


def _is_atom(value: Any) -> bool:
    return type(value) in ATOMS and value == value  # no table would find a NaN


def _child(kind: Kind, name: Hashable, position: int) -> _Step:
    if isinstance(kind, RecordKind):
        return "getattr({0}, {1}, UNSET)", name
    if kind.cls is dict or issubclass(kind.cls, tuple | list):
        return "{0}[{1}]", name if kind.cls is dict else position
    return f"{{1}}.split({{0}})[1][{position}]", kind


def entry_point(fast_calls: Sequence[FastCall], general: Callable[..., Any], calls: array[int]) -> Callable[..., Any]:
    """The function that callers call. It passes a miss to `general(args, options)`."""
    if len(fast_calls) == 1:
        attempt = fast_calls[0].attempt
        scope = attempt.__globals__ | {"missed": general}
        entry = FunctionType(attempt.__code__.replace(), scope, None, attempt.__defaults__)
    else:
        entry = _dispatcher(fast_calls, general)
    direct = [fast.direct for fast in fast_calls if fast.direct is not None]
    return direct_table(direct, Array, UNSET, calls, entry) if direct else entry


def _dispatcher(fast_calls: Sequence[FastCall], general: Callable[..., Any]) -> FunctionType:
    """Its key has just the probes that tell more traces apart than those before them."""
    source, expressions = Source(), ""
    keys: list[tuple[Hashable, ...]] = [() for _ in fast_calls]
    shared = [probe for probe in fast_calls[0].probes if all(probe in fast.probes for fast in fast_calls)]
    for probe in sorted(shared, key=lambda probe: -len({fast.probes[probe] for fast in fast_calls})):
        longer = [(*key, fast.probes[probe]) for key, fast in zip(keys, fast_calls, strict=True)]
        if len(set(longer)) > len(set(keys)):
            keys, expression = longer, ""
            for step, constant in probe:
                expression = step.format(expression, source.constant(constant))
            expressions += f"{expression}, "
    table = defaultdict(list)
    for key, fast in zip(keys, fast_calls, strict=True):
        table[key].append(fast.attempt)
    # No variable may hold a part of the state, or the step could not write that in place.
    body = [
        "try:",
        f"    attempts = {source.constant(dict(table))}[({expressions})]",
        "except Exception:",  # the arguments may be anything, and the general path will say what is wrong with them
        "    attempts = ()",
        "for attempt in attempts:",
        "    if (result := attempt(*args, **options)) is not UNSET:",
        "        return result",
        f"return {source.constant(general)}(args, options)",
    ]
    return source.function("*args, **options", body)


def _direct_call(trace: Trace) -> Any:
    """For a function from plain arrays to an array or a tuple of them, native code can check the guards too."""
    key, result = trace.key, trace.result
    leaves = result.children if isinstance(result, Container) and result.kind.cls is tuple else (result,)
    is_simple = (
        key.settings is DEFAULTS
        and len(key.parts) == key.positional == len(trace.tape.input_types)
        and len(leaves) == len(trace.tape.outputs)
        and all(part is ARRAY for part in (*key.parts, *leaves))
        and not (trace.tape.has_effects or trace.leaf_marks or any(trace.result_marks))
    )
    if trace.program is None or not is_simple or (reads := _reads(trace.checks)) is None:
        return None
    return direct_call(trace.program, reads, result is not ARRAY, trace.last_used)


def _reads(checks: Sequence[Check]) -> list[Read] | None:
    """What must be found for all checks to pass. None if identities and sizes cannot show that."""
    if first_change(checks) or not all(c.is_by_identity or c.view is type or c.size is not None for c in checks):
        return None
    reads = []
    for place in dict.fromkeys(place for check in checks for place in (*check.place.ancestors(), check.place)):
        if place.parent is None or (place.key == "__dict__" and isinstance(place.parent.value(), type)):
            continue  # a class keeps its namespace, but gives a new view of it each time
        holder, value = place.parent.value(), place.value()
        if place.access is Access.ATTRIBUTE:
            reads.append(Read("attribute", holder, place.key, value))
        elif type(holder) in (dict, MappingProxyType, list, tuple):
            reads.append(Read("dict item" if type(holder) is dict else "item", holder, place.key, value))
        else:
            return None
    reads += [Read("attribute", c.place.value(), "__class__", c.expected) for c in checks if c.view is type]
    return reads + [Read("size", c.place.value(), None, len(c.place.value())) for c in checks if c.size is not None]
