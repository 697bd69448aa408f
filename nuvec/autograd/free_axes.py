"""Traces a graph with free axes, into the variants that its file holds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import Symbols
from nuvec._core.graph.node import BY_GRADIENT, Node, with_sizes
from nuvec._core.graph.scope import VARIABLES
from nuvec._core.graph.tape import Tape
from nuvec._frontend.arrays.array import Param, wrap
from nuvec._frontend.arrays.trainable import store_of
from nuvec._frontend.transforms.compiling.calls import FlatCall
from nuvec._frontend.transforms.compiling.exploring import Explorer, Sizes
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees.flat import build
from nuvec._runtime.evaluate import to_host
from nuvec.autograd.blueprint import Blueprint, Port
from nuvec.autograd.leaves import Leaf
from nuvec.autograd.saved import container
from nuvec.autograd.saved.bodies import described
from nuvec.autograd.saved.formulas import Writer
from nuvec.autograd.saved.variants import MAX_VARIANTS, Variant, Variants

_NAME = "Graph.trace"


class _Output(NamedTuple):
    variable: int


class _Tracer(Explorer):
    def __init__(self, trace: Callable[..., Trace], call: FlatCall, axes: Sequence[Shape]) -> None:
        self._trace, self._call, self._axes = trace, call, axes
        self._types, paths = [node.type for node in call.argument_nodes], call.key.leaf_paths()[call.named_leaves :]
        super().__init__(_NAME, [f"{paths[place]}.shape[{axis}]" for place, axis in axes])
        self.weights: dict[Hashable, Any] = {}  # by a handle's id, or by a constant's content
        self.form: tuple[type | None, int] | None = None  # with the number of outputs
        self.variants: list[Variant] = []

    def serves(self, sizes: Sizes) -> bool:
        return any(variant.broken_guard(sizes) is None for variant in self.variants)

    def is_full(self) -> bool:
        return len(self.variants) >= MAX_VARIANTS

    def trace(self, sizes: Sizes, given: Sequence[Any], symbols: Symbols) -> None:
        traced = self._trace(with_sizes(self._types, self._axes, given), symbols)
        (form, tape), symbols.scope = self._tape(traced), None
        draws, writer = [{"distance": traced.distance, "training": None}] * traced.draws, Writer(symbols, given)
        entry = writer.written({"sizes": sizes, "draws": draws, "body": described(tape)})
        guards = [*(writer.range(number, name) for number, name in enumerate(self.names)), *writer.guards()]
        weights = self._weights(traced)
        self.weights |= {key: weight for key, weight in weights if key not in self.weights}
        places = {key: place for place, key in enumerate(self.weights)}
        entry |= {"formulas": writer.formulas, "guards": guards, "weights": [places[key] for key, _ in weights]}
        self.variants.append(Variant(entry, len(sizes)))
        self.form = form

    def _tape(self, traced: Trace) -> tuple[tuple[type | None, int], Tape]:
        """With the random position as the last input, and one output for each place in the result."""
        tape, variables = traced.tape, iter(traced.tape.outputs)
        result = build(traced.result, lambda _: _Output(next(variables)))
        outputs = result if type(result) in (list, tuple) else [result]
        if not outputs or not all(type(x) is _Output for x in outputs):
            raise InvalidTypeError(_NAME, "the function must return an array, or a list or tuple of them")
        form = None if type(result) is _Output else type(result), len(outputs)
        if self.form not in (None, form):
            raise InvalidValueError(_NAME, "the number of results depends on a free axis")
        position = len(self._types) + len(traced.captures) if traced.draws else None
        order = sorted(range(len(tape.input_types)), key=lambda variable: variable == position)
        return form, tape.with_outputs(x.variable for x in outputs).with_inputs(order)

    def _weights(self, traced: Trace) -> list[tuple[Hashable, Any]]:
        handles = [self._call.objects[x] if isinstance(x, int) else x for x in traced.captures]
        found = [(id(x), x if store_of(x) is not None else _frozen(x._read())) for x in handles]
        return [*found, *(((x.type, to_host(x).tobytes()), _frozen(x)) for x in traced.constants)]


def _frozen(node: Node) -> Param:
    if VARIABLES in node.scopes or node.from_param == BY_GRADIENT:
        problem = "with dynamic_axes, the function cannot capture what was computed from a variable or a Param"
        raise InvalidValueError(_NAME, f"{problem}; compute it inside the function, or detach() it")
    return Param(wrap(node), True)


def traced_with_free_axes(
    trace: Callable[..., Trace], call: FlatCall, inputs: Sequence[Leaf], axes: Sequence[Shape]
) -> tuple[Blueprint, list[Any]]:
    """With the weights. `trace` takes the inputs' types and their symbols."""
    tracer = _Tracer(trace, call, axes)
    tracer.explore(tuple(inputs[place].shape[axis] for place, axis in axes))
    assert tracer.form is not None
    weights = list(tracer.weights.values())
    ports = [[Port(getattr(x, "name", None), x._node.type) for x in part] for part in (inputs, weights)]
    build_body = partial(container.blueprint_of, weights=ports[1], form=tracer.form[0], device=ports[0][0].type.device)
    return Variants(ports[0], axes, tracer.variants, build_body, None).for_shapes([x.shape for x in inputs]), weights
