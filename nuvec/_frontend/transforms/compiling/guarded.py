"""Traces a call together with the checks on the Python state that it could read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nuvec._core.control.foreign import CALLBACK
from nuvec._core.control.loop import sub_tapes
from nuvec._core.graph.tape import Tape
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.captures.checks import Before
from nuvec._frontend.transforms.captures.discovery import Discovery
from nuvec._frontend.transforms.captures.host_random import without_host_draws
from nuvec._frontend.transforms.captures.places import Place
from nuvec._frontend.transforms.captures.views import ATOMS
from nuvec._frontend.transforms.compiling.calls import Call
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees.nodes import Container, Static, walk
from nuvec._frontend.trees.statics import is_immutable


def guarded_trace(
    f: Callable[..., Any], call: Call, with_names: Callable[[Sequence[Place]], Call]
) -> tuple[Trace, Call]:
    """`call` has the trees that `f` names directly. The one that comes back also has the arrays that it can reach."""
    found, direct = _discover(f, call), call
    fixed = {id(name.value()) for name in call.names if name.parent is None}
    further = [p for p in found.arrays if p not in call.names and not (p.parent is None and id(p.value()) in fixed)]
    if further:
        call = with_names([*call.names, *further])
    before = Before(found)
    trace = without_host_draws(call.op_name, found, lambda: Trace(f, call))
    written, callbacks = before.written(), list(_callbacks(trace.tape))
    if written or callbacks or found.may_grow:
        trace.checks = before.without(written, _discover(f, direct, callbacks))
    else:
        trace.checks = list(before.checks.values())
    return trace, call


def _discover(f: Callable[..., Any], call: Call, callbacks: Sequence[Any] = ()) -> Discovery:
    """Besides `f`, the functions and classes in the call's trees may run."""
    labelled = zip(call.key.labels, call.key.parts, strict=True)
    parts = [found for label, part in labelled for found in walk(part, label)]
    statics = [(path, part.value) for path, part in parts if isinstance(part, Static) and type(part.value) not in ATOMS]
    classes = dict.fromkeys(part.kind.cls for _, part in parts if isinstance(part, Container))
    leaves = zip(call.key.leaf_paths(), call.leaves[: call.named_leaves], strict=False)
    whole = [*call.objects[: call.named_objects], *(call.state.objects if call.mutates else ())]
    keyed = {id(item) for item in whole if not isinstance(item, Array) and not is_immutable(item)}
    return Discovery(keyed, callbacks).run([("self", f), *statics], classes, leaves)


def _callbacks(tape: Tape) -> Iterator[Any]:
    tapes = [tape] if tape.has_effects else []
    for equation in (equation for each in tapes for equation in each.equations):
        tapes += sub_tapes(equation.params)
        if equation.prim is CALLBACK:
            yield getattr(equation.params[0], "__wrapped__", None)
