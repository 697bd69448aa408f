"""What `odeint` and the iterative solvers share: the tape of the user's function, and that of a method around it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

from nuvec._backends.cache import LARGE_ENTRY, Entry, entry_for
from nuvec._core.base.context import context
from nuvec._core.base.devices import Device
from nuvec._core.control.loop import all_equations
from nuvec._core.graph.node import Node
from nuvec._core.graph.tape import Tape, trace
from nuvec._core.primitives.sources import zeros
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.transforms.bodies import Body
from nuvec._frontend.transforms.keys import STEP, key_source, position_type


def nodes_of(arrays: Sequence[Array]) -> list[Node]:
    return [x._read() for x in arrays]


def with_parameters(body: Body, device: Device) -> tuple[Tape, list[Array]]:
    """A tape that takes the function's own inputs and then these parameters.

    The first is the random position: the function draws the same numbers at every call.
    """
    (tape, captured, _), keys = body.recording, key_source()
    position = keys.position(device) if body.draws else zeros(position_type(device))
    keys.advance(STEP if body.distance is None else body.distance)
    own = len(tape.input_types) - len(captured)
    tape = tape.with_outputs(tape.outputs[1:]).with_inputs([*range(1, own), 0, *range(own, len(tape.input_types))])
    return tape, list(map(wrap, [position, *captured]))


def method_tape(
    key: Hashable, functions: Iterable[Tape], method: Callable[[list[Array]], Sequence[Array]], inputs: Sequence[Array]
) -> tuple[Tape, list[Node]]:
    """That of a method around the `functions`, and all its inputs. It is kept, since uncompiled code solves again."""
    functions, types = tuple(functions), tuple(x._type for x in inputs)
    # The user's own rules and callbacks are Python, which may change.
    has_python = any(e.prim.multi and e.prim.schema is None for tape in functions for e in all_equations(tape))
    key = key, functions, types, context.settings, context.origin, context.line
    entry = Entry() if has_python else entry_for(key, LARGE_ENTRY)
    if entry.value is None:  # without Python it captures only the method's own tables
        entry.value = trace("solver", types, lambda nodes: nodes_of(method(list(map(wrap, nodes)))))[:2]
    tape, captured = entry.value
    return tape, [*nodes_of(inputs), *captured]
