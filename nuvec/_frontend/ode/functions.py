"""The user's functions, which take the state as a tree, as tapes and as functions of its leaves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from nuvec._core.base.checks import call_as
from nuvec._core.base.devices import Device
from nuvec._core.base.dtypes import DType, is_complex, promote, real_dtype
from nuvec._core.base.errors import InvalidTypeError, TreeError
from nuvec._core.graph.node import Node, Type
from nuvec._core.graph.tape import Tape
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.arrays.failures import errors_of
from nuvec._frontend.arrays.operands import as_node, promoted
from nuvec._frontend.ode.records import OdeEvent
from nuvec._frontend.ode.system import Leaves
from nuvec._frontend.transforms.bodies import Body, trace_body
from nuvec._frontend.transforms.captures.host_random import traced_once
from nuvec._frontend.transforms.solver_tapes import nodes_of, with_parameters
from nuvec._frontend.trees.flat import Flat, shown
from nuvec._frontend.trees.matching import matching_leaves


class Caller(NamedTuple):
    state: Flat
    args: Sequence[Any]
    device: Device

    def slopes(self, f: Callable[..., Any], dtype: DType) -> tuple[Tape, Leaves]:
        """From the time and a state of this dtype to the slopes, or of the wider one that the slopes have."""
        body = self._traced(partial(self._like_state, "the function", f), dtype)
        widest = body.recording.tape.output_types[1].dtype
        return with_parameters(body, self.device) if widest is dtype else self.slopes(f, widest)

    def conditions(self, events: Sequence[OdeEvent], dtype: DType) -> tuple[Tape, Leaves]:
        def read(y: Leaves, t: Array) -> Leaves:
            results = [self._call("an event's condition", event.condition, y, t) for event in events]
            with errors_of("odeint"):
                gaps = [wrap(as_node(x, t.dtype if x.__class__ is float else None, self.device)) for x in results]
            for gap in gaps:
                if gap.shape or gap.dtype.kind != "f":
                    wanted = "an event's condition must give one float that crosses zero, such as y[0] - 1"
                    raise InvalidTypeError("odeint", f"{wanted}, not {gap._type}")
            directions = [ops.full_like(t, event.direction) for event in events]
            return [ops.stack(gaps).astype(t.dtype), ops.stack(directions)]

        tape, parameters = with_parameters(self._traced(read, dtype), self.device)
        return tape.without_effects(), parameters

    def update(self, what: str, function: Callable[..., Any], y: Leaves, t: Array, *more: Array) -> Leaves:
        new = self._like_state(what, function, y, t, *more)
        if is_complex(new[0].dtype) and not is_complex(y[0].dtype):
            raise InvalidTypeError("odeint", f"{what} gives complex numbers for a real state; make y0 complex")
        return [leaf.astype(y[0].dtype) for leaf in new]

    def _call(self, what: str, function: Callable[..., Any], y: Leaves, t: Array, *more: Array) -> Any:
        form = f"{what} with (y, t, {'i, ' * len(more)}*args)"
        return call_as("odeint", form, function, self.state.rebuilt(nodes_of(y)), wrap(t._read()), *more, *self.args)

    def _like_state(self, what: str, function: Callable[..., Any], y: Leaves, t: Array, *more: Array) -> Leaves:
        result = self._call(what, function, y, t, *more)
        found = matching_leaves(self.state.structure, result, "odeint", f"{what}'s result, like y0,")
        with errors_of("odeint"):
            leaves = [wrap(promoted([t, like, leaf])[2]) for like, leaf in zip(y, found, strict=True)]
        for path, like, leaf in zip(self.state.paths, y, leaves, strict=True):
            if leaf.shape != like.shape:
                raise TreeError("odeint", f"at {shown(path)} y0 has shape {like.shape}, but {what} gives {leaf.shape}")
        widest = reduce(promote, (leaf.dtype for leaf in leaves))
        return [leaf.astype(widest) for leaf in leaves]

    def _traced(self, function: Callable[[Leaves, Array], Leaves], dtype: DType) -> Body:
        def on_nodes(nodes: list[Node]) -> list[Node]:
            t, *y = map(wrap, nodes)
            return nodes_of(function(y, t))

        state, device = self.state, self.device
        types = [Type((), real_dtype(dtype), device), *(Type(np.shape(leaf), dtype, device) for leaf in state.leaves)]
        return traced_once("odeint", on_nodes, state.objects, partial(trace_body, "odeint", device, types, on_nodes))
