"""Traces a graph with free axes. A file has no Python to trace again, so the other side of each guard is traced now."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from nuvec._compiler.explain import describe_guard
from nuvec._core.base.context import context
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import MIN_SYMBOL, Guard, Symbols
from nuvec._core.graph.node import BY_GRADIENT, Node, with_sizes
from nuvec._core.graph.scope import VARIABLES
from nuvec._core.graph.tape import Tape
from nuvec._frontend.arrays.array import Array, Param, wrap
from nuvec._frontend.arrays.trainable import store_of
from nuvec._frontend.transforms.compiling.calls import FlatCall
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees.flat import build
from nuvec._runtime.evaluate import to_host
from nuvec.autograd.blueprint import Blueprint, Port
from nuvec.autograd.leaves import Leaf
from nuvec.autograd.saved import container
from nuvec.autograd.saved.bodies import described
from nuvec.autograd.saved.formulas import Writer
from nuvec.autograd.saved.variants import MAX_VARIANTS, Sizes, Variant, Variants

Move: TypeAlias = tuple[int, int]  # a free axis, and a new size for it

_NAME = "Graph.trace"
_MAX_EDGE = 1 << 20  # guards beyond it only keep numbers within their types
_PROBES = sorted({1, *(2**power + step for power in range(1, 13) for step in (0, 1))})


def checked_axes(dynamic_axes: Any, inputs: Sequence[Array]) -> list[Shape]:
    if not isinstance(dynamic_axes, Mapping):
        raise InvalidTypeError(_NAME, "dynamic_axes must map an input's position to its free axes, as in {0: [0, 1]}")
    axes = set()
    for place, given in dynamic_axes.items():
        if place not in range(len(inputs)):
            raise InvalidValueError(_NAME, f"dynamic_axes names input {place!r}, but there are {len(inputs)} inputs")
        rank = inputs[int(place)].ndim
        for axis in given if isinstance(given, Iterable) else [given]:
            if axis not in range(-rank, rank):
                raise InvalidValueError(_NAME, f"dynamic_axes names axis {axis!r} of input {place}, which has {rank}")
            axes.add((int(place), int(axis) % rank))
    return sorted(axes)


class _Output(NamedTuple):
    variable: int


class _Tracer:
    def __init__(self, trace: Callable[..., Trace], call: FlatCall, axes: Sequence[Shape]) -> None:
        self._trace, self._call, self._axes = trace, call, axes
        self._types, paths = [node.type for node in call.argument_nodes], call.key.leaf_paths()[call.named_leaves :]
        self.names = [f"{paths[place]}.shape[{axis}]" for place, axis in axes]
        self.weights: dict[Hashable, Any] = {}  # by a handle's id, or by a constant's content
        self.form: tuple[type | None, int] | None = None  # with the number of outputs
        self.variants: list[Variant] = []
        self.roots: list[list[int | None]] = []  # for each variant and axis: equal for axes that move together
        self._edges: list[list[Move]] = []  # for each variant, to the sizes around its guards' bounds
        self.equalities: list[Guard] = []  # of the first variant that has any

    def serves(self, sizes: Sizes) -> bool:
        return any(variant.broken_guard(sizes) is None for variant in self.variants)

    @context.restoring
    def add(self, sizes: Sizes) -> None:
        free = [number for number, size in enumerate(sizes) if size >= MIN_SYMBOL]
        symbols = Symbols([sizes[n] for n in free], [self.names[n] for n in free], "trace")
        with symbols, context.holding("symbols", symbols):  # describing a fused op traces its definition
            own = dict(zip(free, symbols.sizes, strict=True))
            given = [own.get(number, size) for number, size in enumerate(sizes)]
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
        roots, self.form = dict(zip(free, symbols.roots(), strict=True)), form
        self.roots.append([roots[number][0] if number in roots else None for number in range(len(sizes))])
        bounds = [(free[x.subject.number], x.bound) for x in symbols.guards.values() if x.subject.number < len(free)]
        self._edges.append([(n, bound + step) for n, bound in bounds if bound < _MAX_EDGE for step in (-1, 0, 1)])
        self.equalities = self.equalities or [x for x in symbols.guards.values() if x.relation is operator.eq]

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

    def explore(self) -> None:
        """Moves each variant's axes, as far as they are tied, to sizes that no variant serves yet."""
        failed = set()
        for variant, roots, edges in zip(self.variants, self.roots, self._edges, strict=True):  # they grow meanwhile
            for move in _moves(variant.sizes, roots, edges):
                sizes = tuple(dict(move).get(number, size) for number, size in enumerate(variant.sizes))
                if len(self.variants) < MAX_VARIANTS and move not in failed and not self.serves(sizes):
                    try:
                        self.add(sizes)
                    except Exception:  # the function does not take them, so the graph need not
                        failed.add(move)

    def require_free_axes(self) -> None:
        for number, name in enumerate(self.names):
            if all(roots[number] is None for roots in self.roots):
                cause = f"the function needs {' and '.join(map(describe_guard, self.equalities))}"
                raise InvalidValueError(_NAME, f"{name} cannot be a free axis: {cause}")


def _frozen(node: Node) -> Param:
    if VARIABLES in node.scopes or node.from_param == BY_GRADIENT:
        problem = "with dynamic_axes, the function cannot capture what was computed from a variable or a Param"
        raise InvalidValueError(_NAME, f"{problem}; compute it inside the function, or detach() it")
    return Param(wrap(node), True)


def _moves(sizes: Sizes, roots: Sequence[int | None], edges: Iterable[Move]) -> Iterator[tuple[Move, ...]]:
    """Axes that are tied move together. They also move alone, since two may have been equal by chance."""
    free = [number for number, size in enumerate(sizes) if size >= MIN_SYMBOL]
    for moved, wanted in [*((number, probe) for probe in _PROBES for number in free), *edges]:
        move = tuple((n, sizes[n] + wanted - sizes[moved]) for n in free if roots[n] == roots[moved])
        if all(size > 0 for _, size in move):
            yield move
    yield from (((number, size + 1),) for number, size in enumerate(sizes))


def traced_with_free_axes(
    trace: Callable[..., Trace], call: FlatCall, inputs: Sequence[Leaf], axes: Sequence[Shape]
) -> tuple[Blueprint, list[Any]]:
    """With the weights. `trace` takes the inputs' types and their symbols."""
    tracer, example = _Tracer(trace, call, axes), tuple(inputs[place].shape[axis] for place, axis in axes)
    tracer.add(tuple(max(size, MIN_SYMBOL) for size in example))
    if not tracer.serves(example):
        tracer.add(example)
    tracer.explore()
    tracer.require_free_axes()
    assert tracer.form is not None
    weights = list(tracer.weights.values())
    ports = [[Port(getattr(x, "name", None), x._node.type) for x in part] for part in (inputs, weights)]
    build_body = partial(container.blueprint_of, weights=ports[1], form=tracer.form[0], device=ports[0][0].type.device)
    return Variants(ports[0], axes, tracer.variants, build_body, None).for_shapes([x.shape for x in inputs]), weights
