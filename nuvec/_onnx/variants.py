"""Traces a function for all sizes of its free axes, and joins the traces into one graph.

Each trace serves the sizes that pass its guards. Most prove equal to an earlier one, whose ops then serve their sizes
too. The others become branches, and sizes that no trace serves fail the run.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any, NamedTuple, TypeAlias

from nuvec._compiler.explain import describe_guard, shown_guards
from nuvec._compiler.simplify import live_variables
from nuvec._core.base.context import context
from nuvec._core.base.dtypes import NumpyArray, int64, is_complex, real_dtype
from nuvec._core.base.errors import InvalidTypeError, InvalidValueError
from nuvec._core.base.layout import Shape
from nuvec._core.base.sizes import MIN_SYMBOL, SYMBOLIC, Symbols, formula, settled
from nuvec._core.base.templates import UNDEFINED, Template, guard_test
from nuvec._core.graph.node import Node, Type, with_sizes
from nuvec._core.graph.primitive import Primitive
from nuvec._core.graph.tape import Tape
from nuvec._frontend.transforms.compiling.calls import FlatCall
from nuvec._frontend.transforms.compiling.exploring import Explorer, Sizes
from nuvec._frontend.transforms.compiling.tracing import Trace
from nuvec._frontend.trees.flat import leaf_paths
from nuvec._onnx.builder import Body, Builder, Dims, Value, held_dtype, held_shape
from nuvec._onnx.equivalence import Terms, key_of
from nuvec._onnx.lowering import OP_NAME, Held, Lowering
from nuvec._onnx.preparing import prepared
from nuvec._onnx.sizes import SizeValues
from nuvec._runtime.evaluate import to_host

Group: TypeAlias = Sequence[Shape]  # free axes that have one size. Each is an input's place, and one of its axes

_MAX_VARIANTS, _MAX_VERSIONS = 128, 32
_MAX_SHOWN_GUARD = 80  # characters
_USUAL_VARIANTS = 2  # the guards of the others are computed only where theirs fail


class _Version(NamedTuple):
    """The ops of one trace."""

    body: Body
    results: Sequence[Value]
    dims: Sequence[Dims]
    template: Callable[[], Template[tuple[Tape, list[Any]]]]  # the tape, and the numbers that the ops hold
    fixed: list[Any]
    sources: Sequence[Hashable]  # of the tape's inputs
    sizes: Sizes


class _Variant(NamedTuple):
    """The sizes that one trace serves."""

    version: int
    plain: Sizes  # 0 or 1 for an axis of that size, and 2 for a symbol
    broken_guard: Callable[..., Any]  # of the symbols' values
    body: Body
    holds: Value  # the same test, in `body`


def _plain(sizes: Sizes) -> Sizes:
    return tuple([min(size, MIN_SYMBOL) for size in sizes])


def _stored_dtype(array_type: Type) -> Any:
    return real_dtype(array_type.dtype) if is_complex(array_type.dtype) else array_type.dtype


def _contents(node: Node) -> NumpyArray:
    array = to_host(node)
    return (
        array.ravel().view(_stored_dtype(node.type)).reshape(held_shape(node.type)) if is_complex(node.dtype) else array
    )


@context.restoring
def tied_axes(trace: Callable[..., Trace], types: Sequence[Type], axes: Sequence[Shape]) -> list[Group]:
    """Groups the axes that the function needs to be equal, as those of tokens and their mask."""
    sizes = [max(types[place].shape[axis], MIN_SYMBOL) for place, axis in axes]
    if len(set(sizes)) == len(sizes):
        return [[axis] for axis in axes]
    with Symbols(sizes, [f"input {place}'s axis {axis}" for place, axis in axes], "trace") as symbols:
        trace(with_sizes(types, axes, symbols.sizes), symbols)
    roots = [(number,) if root[0] is None else root for number, root in enumerate(symbols.roots())]
    labels: list[Any] = [(root, types[place].shape[axis]) for root, (place, axis) in zip(roots, axes, strict=True)]
    # They may have been compared only by chance, so each tries to leave: alone, or with the same axis of other inputs.
    for number, (_, axis) in enumerate(axes):
        group = [n for n, label in enumerate(labels) if label == labels[number]]
        for moved in dict.fromkeys([(number,), tuple(n for n in group if axes[n][1] == axis)]):
            for size in (sizes[number] + 1, 2 * sizes[number]) if len(moved) < len(group) else ():
                with suppress(Exception):
                    if labels.count(labels[number]) == len(group):
                        trace(with_sizes(types, axes, [size if n in moved else own for n, own in enumerate(sizes)]))
                        labels = [(label, number) if n in moved else label for n, label in enumerate(labels)]
    return [[axis for axis, own in zip(axes, labels, strict=True) if own == label] for label in dict.fromkeys(labels)]


class Variants(Explorer):
    def __init__(self, trace: Callable[..., Trace], call: FlatCall, groups: Sequence[Group]) -> None:
        self.graph, self._trace, self._call, self._groups = Builder(), trace, call, groups
        self._types, paths = [node.type for node in call.argument_nodes], call.key.leaf_paths()[call.named_leaves :]
        paths = [re.sub("^argument ", "input", path) for path in paths]
        super().__init__(OP_NAME, [f"{paths[place]}.shape[{axis}]" for (place, axis), *_ in groups])
        self._dim_names = [f"{paths[place]}_dim{axis}" for (place, axis), *_ in groups]
        self._sources: dict[Hashable, Value] = {}  # the inputs by their places, and the weights
        for place, array_type in enumerate(self._with_sizes(self._dim_names)):
            self._sources[place] = self.graph.input(_stored_dtype(array_type), held_shape(array_type))
            self._sources[place].name = paths[place]
        self._axes = [[self._size_of(*axis) for axis in group] for group in groups]
        self._versions: list[_Version] = []
        self._variants: list[_Variant] = []
        self._last_served = 0
        self._results: list[tuple[str, Any, int]] = []  # the path, the dtype and the rank of each
        self._assumed: list[str] = []

    def _with_sizes(self, sizes: Sequence[Any]) -> list[Type]:
        pairs = [(axis, size) for group, size in zip(self._groups, sizes, strict=True) for axis in group]
        return with_sizes(self._types, [axis for axis, _ in pairs], [size for _, size in pairs])

    def _size_of(self, place: int, axis: int) -> Value:
        return self._sources[place].op("Shape", dtype=int64).op("Gather", self.graph.constant(axis))

    def serves(self, sizes: Sizes) -> bool:
        plain, values = _plain(sizes), [size for size in sizes if size >= MIN_SYMBOL]
        for number in (self._last_served, *range(len(self._variants))):
            if (variant := self._variants[number]).plain == plain and not variant.broken_guard(*values):
                self._last_served = number
                return True
        return False

    def is_full(self) -> bool:
        return len(self._variants) >= _MAX_VARIANTS or len(self._versions) >= _MAX_VERSIONS

    def trace(self, sizes: Sizes, given: Sequence[Any], symbols: Symbols) -> None:
        traced = self._trace(self._with_sizes(given), symbols)
        symbols.scope = None
        tape = self._prepared(traced)
        sources = self._sources_of(traced, tape)
        values, tests = (SizeValues(self.graph, symbols, given, [axes[0] for axes in self._axes]) for _ in range(2))
        number = self._equal_version(tape, sources, given, symbols) if self._versions else None
        new = [self._lowered(tape, sources, sizes, values, symbols)] if number is None else []
        holds, number = tests.guards_hold(), len(self._versions) if number is None else number
        if not self._versions:
            shown = (x._replace(line="") for x in shown_guards(symbols) if x.relation is not operator.ne)
            self._assumed = [text for text in map(describe_guard, shown) if len(text) <= _MAX_SHOWN_GUARD]
        self._versions += new
        self._variants.append(_Variant(number, _plain(sizes), guard_test(symbols), tests.body, holds))

    def _prepared(self, traced: Trace) -> Tape:
        for error in filter(None, traced.errors):
            raise error.fresh()
        paths = leaf_paths(traced.result)
        if not paths:
            raise InvalidTypeError(OP_NAME, "the function must return an array, or a tree of them")
        tape = prepared(traced.tape.with_outputs(traced.tape.outputs[: len(paths)]))
        results = [
            (path, _stored_dtype(x), len(held_shape(x))) for path, x in zip(paths, tape.output_types, strict=True)
        ]
        if self._results not in ([], results):
            raise InvalidValueError(OP_NAME, "the number, dtypes or ranks of the results depend on a free axis")
        self._results = results
        return tape

    def _sources_of(self, traced: Trace, tape: Tape) -> list[Hashable]:
        call, paths = self._call, self._call.key.object_paths()
        keys: list[Hashable] = list(range(len(self._types)))
        for capture in traced.captures:
            handle = call.objects[capture] if isinstance(capture, int) else capture
            name = paths[capture].removeprefix("self.") if isinstance(capture, int) else "weight"
            keys.append(self._weight(("captured", id(handle)), handle._peek(), name))
        if traced.draws:
            if live_variables(tape, [True] * len(tape.outputs))[len(keys)]:
                fix = "put the model in eval(), or take a key as an argument"
                raise InvalidValueError(
                    OP_NAME, f"the function draws from the global random key, which ONNX lacks; {fix}"
                )
            keys.append(None)
        return [*keys, *(self._weight((x.type, to_host(x).tobytes()), x, "") for x in traced.constants)]

    def _weight(self, key: Hashable, node: Node, name: str) -> Hashable:
        if key not in self._sources:
            self._sources[key] = Value(self.graph, _stored_dtype(node.type), partial(_contents, node))
            self._sources[key].name = name
        return key

    def _equal_version(
        self, tape: Tape, sources: Sequence[Hashable], given: Sequence[Any], symbols: Symbols
    ) -> int | None:
        """Both tapes get this trace's sizes, in the one form that its guards allow."""
        own = [offset if root is None else symbols.sizes[root] + offset for root, offset in symbols.roots()]
        remaining, terms = iter(own), Terms()
        sizes = [next(remaining) if type(size) in SYMBOLIC else size for size in given]

        def term(tape: Tape, sources: Sequence[Hashable]) -> int:
            return terms.of_tape(tape, [terms.term("input", source) for source in sources])

        wanted = term(Template(tape, symbols, (Primitive,)).filled(own), sources)
        for number, version in enumerate(self._versions):
            pairs = list(zip(sizes, version.sizes, strict=True))
            if all(traced >= MIN_SYMBOL or key_of(size) == traced for size, traced in pairs):
                with suppress(*UNDEFINED):
                    other, fixed = version.template().filled([size for size, traced in pairs if traced >= MIN_SYMBOL])
                    if key_of(fixed) == key_of(version.fixed) and term(other, version.sources) == wanted:
                        return number
        return None

    def _lowered(
        self, tape: Tape, sources: Sequence[Hashable], sizes: Sizes, values: SizeValues, symbols: Symbols
    ) -> _Version:
        with self.graph.within(values.body):
            given = [self._sources.get(source) or self.graph.constant(0) for source in sources]
            inputs = [
                Held(x.cast(held_dtype(t.dtype)), held_shape(t)) for x, t in zip(given, tape.input_types, strict=True)
            ]
            results = Lowering(self.graph, values).outputs(tape, inputs)
            results = [x.cast(dtype) for x, (_, dtype, _) in zip(results, self._results, strict=True)]
        names = iter(name for name, size in zip(self._dim_names, sizes, strict=True) if size >= MIN_SYMBOL)
        symbols.names, for_people = list(names), symbols.names
        dims = [[n if type(n) is int else formula(n) for n in map(settled, held_shape(x))] for x in tape.output_types]
        symbols.names = for_people
        template = cache(partial(Template, (tape, fixed := values.held_as_constants()), symbols, (Primitive,)))
        return _Version(values.body, results, dims, template, [x.value for x in fixed], sources, sizes)

    def _version_among(self, variants: Sequence[_Variant]) -> Value:
        """The number of the one that serves the inputs, or -1."""
        number = self.graph.constant(-1)
        for variant in reversed(variants):
            self.graph.include(variant.body)
            number = variant.holds.where(variant.version, number)
        return number

    def _results_among(self, numbers: range, chosen: Value) -> Sequence[Value]:
        """By halves, since protobuf limits the depth of a file."""
        if len(numbers) == 1:
            self.graph.include(self._versions[numbers[0]].body)
            return self._versions[numbers[0]].results
        low, high = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
        bodies = [self.graph.body_of(partial(self._results_among, half, chosen)) for half in (low, high)]
        return self.graph.branch(chosen < high[0], *bodies)

    def finished(self) -> Body:
        graph, versions = self.graph, self._versions
        usual = chosen = self._version_among(self._variants[:_USUAL_VARIANTS])
        if others := self._variants[_USUAL_VARIANTS:]:
            bodies = graph.body_of(lambda: [self._version_among(others)]), graph.body_of(lambda: [usual])
            (chosen,) = graph.branch(usual < 0, *bodies)
        are_tied = [first.eq(other) for first, *others in self._axes for other in others]
        zero = graph.require(reduce(operator.and_, are_tied, chosen > -1), self._refusal())
        results = self._results_among(range(len(versions)), chosen + zero)
        for number, (value, (path, _, _)) in enumerate(zip(results, self._results, strict=True)):
            choices = zip(*(version.dims[number] or () for version in versions), strict=True)
            dims = [sizes[0] if len(set(sizes)) == 1 else None for sizes in choices]
            output = graph.output(graph.after(zero, value) if self._groups else value, dims)
            output.name = path if path[:1].isalpha() else f"output.{path}" if path else "output"
        return graph.top

    def _refusal(self) -> str:
        ties = [
            f"{len(group)} axes equal to {name}"
            for name, group in zip(self.names, self._groups, strict=True)
            if group[1:]
        ]
        assumed = " and ".join([*ties, *self._assumed[:8]])
        return "the model does not take these sizes" + (assumed and f"; its example had {assumed}")
