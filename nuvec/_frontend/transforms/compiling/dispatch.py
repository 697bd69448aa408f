"""Takes a call straight to the fast call of its trace, by a hash of the shapes and values that tell the traces apart.

It only chooses whom to ask. Each fast call has its own guards, and the general path takes what they all refuse.
"""

from __future__ import annotations

import marshal
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, TypeAlias

from nuvec._backends.disk_cache import cached_code
from nuvec._core.base.cached import cached_property
from nuvec._core.base.context import DEFAULTS, context, threads_off_fast_path
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.captures.checks import Check, first_change
from nuvec._frontend.transforms.captures.probes import ATOMS, Access
from nuvec._frontend.transforms.compiling.source import indented
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees.flat import ARRAY, Container, Leaf, Static, Structure
from nuvec._frontend.trees.kinds import UNSET, Kind, RecordKind
from nuvec._frontend.trees.statics import freeze
from nuvec._runtime.native_calls import Clock, Read, direct_call, direct_table

# A step of an expression is source, in which {0} is the value so far and {1} a constant, and that constant.
_Step: TypeAlias = tuple[str, Hashable]
_Probe: TypeAlias = tuple[_Step, ...]

_LONG_SOURCE = 1 << 14  # characters
_CONTEXT = {"context": context, "threads_off_fast_path": threads_off_fast_path}


class FastCall:
    """A trace with what `fast_path.generate` gives."""

    def __init__(self, trace: Trace, body: list[str], names: dict[str, Any]) -> None:
        self._trace, self.body, self.names = trace, body, names
        self.arity, self.direct = trace.key.positional, _direct_call(trace)

    @cached_property
    def attempt(self) -> Callable[..., Any]:
        """It gives UNSET for a call that is not this trace's."""
        return _function(self.arity, self.body, self.names, lambda args, options: UNSET)

    @cached_property
    def probes(self) -> dict[_Probe, Any]:
        """Expressions that are quick to evaluate, and what they give for a call of this trace."""
        trace, key, types = self._trace, self._trace.key, enumerate(self._trace.key.types)
        found: dict[_Probe, Any] = {(("arity + len(rest)", None),): key.positional}

        def visit(path: _Probe, part: Structure) -> None:
            if isinstance(part, Leaf):
                place, array_type = next(types)
                for name in ["dtype"] if place in (trace.sized_leaves or ()) else ["shape", "dtype"]:
                    step = "getattr({0}, '_node', {0})." + name, None  # NumPy data has no node
                    found[*path, step] = getattr(array_type, name)
            elif isinstance(part, Static) and _is_atom(part.value):
                found[path] = part.value
            elif isinstance(part, Static):
                found[*path, ("{1}({0}, [])", freeze)] = part.snapshot
            elif isinstance(part, Container):
                if part.kind.cls in (tuple, list, dict):
                    found[*path, ("len({0})", None)] = len(part.keys)
                for position, (label, child) in enumerate(zip(part.keys, part.children, strict=True)):
                    visit((*path, _child(part.kind, label, position)), child)

        roots: list[_Step] = [("{1}.value()", name) for name in trace.names]
        roots += [(f"v{position}", None) for position in range(key.positional)]
        roots += [("options[{1}]", label) for label in key.labels[len(roots) :]]
        for root, part in zip(roots, key.parts, strict=True):
            visit((root,), part)
        return found | {(("{1}.value()", check.place),): check.held for check in trace.checks if _is_atom(check.held)}


def _is_atom(value: Any) -> bool:
    return type(value) in ATOMS and value == value  # no table would find a NaN


def _child(tree_kind: Kind, name: Hashable, position: int) -> _Step:
    if isinstance(tree_kind, RecordKind):
        return "getattr({0}, {1}, UNSET)", name
    if tree_kind.cls is dict:
        return "dict.get({0}, {1})", name  # indexing would add the key to a defaultdict
    if issubclass(tree_kind.cls, tuple | list):
        return "{0}[{1}]", position
    return f"{{1}}.split({{0}})[1][{position}]", tree_kind


def entry_point(fast_calls: Sequence[FastCall], general: Callable[..., Any], clock: Clock) -> Callable[..., Any]:
    """The function that callers call. It passes a miss to `general(args, options)`."""
    first, arity = fast_calls[0], min(fast.arity for fast in fast_calls)
    key, keys, names = _key(fast_calls) if fast_calls[1:] else ("", [()], {})
    if len(set(keys)) == len(keys) and all((fast.arity, fast.body) == (arity, first.body) for fast in fast_calls):
        # Traces for other shapes mostly differ only in constants. Sharing their code saves a call and cache misses.
        own = [name for name, x in first.names.items() if any(fast.names[name] is not x for fast in fast_calls)]
        table = {key: [fast.names[name] for name in own] for key, fast in zip(keys, fast_calls, strict=True)}
        names |= first.names
        body = _looking_up(f"[{', '.join(own)}]", key, first.body) if own else first.body
    else:
        table = {key: [] for key in keys}
        for own_key, fast in zip(keys, fast_calls, strict=True):
            table[own_key].append(fast.attempt)
        call = f"attempt({_parameters(arity)}*rest, **options)"
        asking = ["for attempt in attempts:", f"    if (result := {call}) is not UNSET:", "        return result"]
        body = _looking_up("attempts", key, asking)
    entry = _function(arity, body, names | {"table": table, "arity": arity} | _CONTEXT, general)
    direct = [fast.direct for fast in fast_calls if fast.direct is not None]
    return direct_table(direct, Array, UNSET, clock, entry) if direct else entry


def _key(fast_calls: Sequence[FastCall]) -> tuple[str, list[tuple[Any, ...]], dict[str, Any]]:
    """Its source, its value for each trace, and its constants. Each probe in it tells more traces apart.

    It puts no part of a state in a variable, which would keep the step from writing that in place.
    """
    source, names = "", dict[str, Any]()
    keys: list[tuple[Any, ...]] = [() for _ in fast_calls]
    shared = [probe for probe in fast_calls[0].probes if all(probe in fast.probes for fast in fast_calls)]
    for probe in sorted(shared, key=lambda probe: -len({fast.probes[probe] for fast in fast_calls})):
        longer = [(*key, fast.probes[probe]) for key, fast in zip(keys, fast_calls, strict=True)]
        if len(set(longer)) > len(set(keys)):
            keys, expression = longer, ""
            for step, constant in probe:
                names[name := f"p{len(names)}"] = constant
                expression = step.format(expression, name)
            source += f"{expression}, "
    return f"({source})", keys, names


def _looking_up(target: str, key: str, then: Sequence[str]) -> list[str]:
    """The arguments may be anything. If the key fails on them, the general path will say what is wrong."""
    is_symbolic = "threads_off_fast_path and context.symbols"  # a hash would fix those sizes
    lookup = f"    {target} = table[None if {is_symbolic} else {key}]"
    return ["try:", lookup, "except Exception:", "    pass", "else:", *indented(then)]


def _parameters(arity: int, default: str = "") -> str:
    return "".join(f"v{position}{default}, " for position in range(arity))


def _function(arity: int, body: Sequence[str], names: dict[str, Any], missed: Callable[..., Any]) -> Callable[..., Any]:
    head = f"def call({_parameters(arity, '=UNSET')}{'/, ' * bool(arity)}*rest, **options):"
    lines = [*body, f"return missed(given({_parameters(arity)}) + rest, options)"]
    scope: dict[str, Any] = names | {"UNSET": UNSET, "missed": missed}
    scope["given"] = lambda *args: tuple([arg for arg in args if arg is not UNSET])
    exec(_bytecode("\n".join([head, *indented(lines)])), scope)
    return scope["call"]  # type: ignore[no-any-return]


def _bytecode(source: str) -> Any:
    """The guards of a large model take a tenth of its first call to compile, so they are kept with the kernels."""
    compiled = partial(compile, source, "<nuvec compiled call>", "exec")
    if len(source) < _LONG_SOURCE:
        return compiled()
    return marshal.loads(cached_code(["bytecode", sys.version, source], lambda: marshal.dumps(compiled())))


def _direct_call(trace: Trace) -> Any:
    """For a function from plain arrays to an array or a tuple of them, native code can check the guards too."""
    key, result = trace.key, trace.result
    leaves = result.children if isinstance(result, Container) and result.kind.cls is tuple else (result,)
    is_simple = (
        key.settings is DEFAULTS
        and trace.sized_leaves is None
        and len(key.parts) == key.positional == len(trace.tape.input_types)
        and len(leaves) == len(trace.tape.outputs)
        and all(part is ARRAY for part in (*key.parts, *leaves))
        and not (trace.tape.has_effects or trace.leaf_marks or any(trace.result_marks))
    )
    if not is_simple or trace.program is None or (reads := _reads(trace.checks)) is None:
        return None
    return direct_call(trace.program, reads, result is not ARRAY, trace.last_use)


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
