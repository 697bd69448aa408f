"""Which memory a pointer may mean, which values carry a derivative, and which ops are needed at all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from nuvec._core.base.iterators import reachable
from nuvec._njit.ir import Block, Op, Program, Unsupported, Value
from nuvec._njit.scalars import has_slope


def moves(op: Op) -> Iterator[tuple[Value, Value]]:
    """Pairs of a source and a target that takes its value."""
    if op.name == "select":
        yield from ((x, op.results[0]) for x in op.args[1:])
    elif op.name == "pop":
        yield op.detail.args[0], op.results[0]
    elif op.name == "if":
        for block in op.blocks:
            yield from zip(block.results, op.results, strict=True)
    elif op.name == "loop":
        (block,) = op.blocks
        for pairs in ((op.args, block.params), (block.results, block.params), (block.params, op.results)):
            yield from zip(pairs[0][1:], pairs[1][1:], strict=True)


def written(op: Op) -> list[Value]:
    """The pointers that it writes through."""
    if op.name == "call":
        return [x for x in (*op.results, *(op.args if op.detail.writes else ())) if x.kind.holder]
    return op.args[:1] if op.name in ("store", "add_to", "grow") else []


class Regions:
    """Pointers that may be equal have one region, which one of them stands for."""

    def __init__(self, body: Block) -> None:
        self._parents: dict[Value, Value] = {}
        for op in body.walk():
            for source, target in moves(op):
                if source.kind.holder and not source.is_undefined and self[source] is not self[target]:
                    self._parents[self[target]] = self[source]

    def __getitem__(self, value: Value) -> Value:
        """A number is its own region."""
        while value in self._parents:
            value = self._parents[value]
        return value


def written_inputs(program: Program) -> list[bool]:
    sources = defaultdict(list)
    for op in program.body.walk():
        for source, target in moves(op):
            sources[target].append(source)
    found = {*reachable([x for op in program.body.walk() for x in written(op)], sources.__getitem__)}
    return [buffer.pointer in found for buffer in program.inputs]


def active_regions(body: Block, regions: Regions, inputs: Iterable[Value], outputs: Iterable[Value]) -> set[Value]:
    """The floats, and the regions of floats, that both depend on the inputs and reach the outputs."""
    onward, back = defaultdict(list), defaultdict(list)
    for op in body.walk():
        for source, target in _slopes(op):
            if source.is_float and target.is_float and source.block is not None:
                onward[regions[source]].append(regions[target])
                back[regions[target]].append(regions[source])
    varied = {*reachable([regions[x] for x in inputs], onward.__getitem__)}
    active = varied.intersection(reachable([regions[x] for x in outputs], back.__getitem__))
    for op in body.walk():
        if op.name == "call" and any(active >= {regions[a], regions[b]} for a, b in _slopes(op)):
            raise Unsupported(op.detail.reason.what, op.detail.reason.line)
    return active


def _slopes(op: Op) -> Iterable[tuple[Value, Value]]:
    if op.name in ("load", "store"):
        return [(op.args[0], op.results[0]) if op.results else (op.args[2], op.args[0])]
    if op.name == "call":
        return [(x, y) for x in op.args for y in (*op.results, *written(op))]
    if op.name != "select" and has_slope(op.name):
        return [(x, op.results[0]) for x in op.args]
    return moves(op)


def require_seeded_draws(body: Block) -> None:
    """A derivative runs the function again, and must draw the same numbers."""
    seeded = set[str]()
    for op in body.walk():
        if op.name == "call" and op.detail.seeds and op in body.ops:
            seeded |= op.detail.draws
        elif op.name == "call" and op.detail.draws - seeded:
            fix = "pass the noise in as an array, or call np.random.seed at the start of the function"
            raise Unsupported(f"random numbers that differ from call to call ({fix})", op.line)


class _Liveness:
    """A graph from each value, op and region to what it needs."""

    def __init__(self, body: Block) -> None:
        self.regions, self.effects = Regions(body), list[Op]()
        self.needs: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        self._visit(body, None)

    def _visit(self, block: Block, parent: Op | None) -> None:
        for op in block.ops:
            needs = self.needs[op]
            needs += [parent] if parent else []
            needs += op.args[:1] if op.blocks else op.args
            needs += [op.detail] if op.name == "pop" else op.blocks[0].results[:1] if op.name == "loop" else []
            if op.name in ("load", "call"):
                needs += [("memory", self.regions[x]) for x in op.args if x.kind.holder]
            for pointer in written(op):
                self.needs["memory", self.regions[pointer]].append(op)
            for source, target in moves(op):
                self.needs[target].append(source)
            for value in (*op.results, *(x for inner in op.blocks for x in inner.params)):
                self.needs[value].append(op)
            if op.name == "fail" or (op.name == "call" and op.detail.draws):
                self.effects.append(op)
            for inner in op.blocks:
                self._visit(inner, op)


def prune(body: Block, outputs: Sequence[Value]) -> None:
    """Drops what neither the outputs nor a check needs."""
    graph = _Liveness(body)
    roots: list[Hashable] = [*graph.effects, *(("memory", graph.regions[x]) for x in outputs)]
    _sweep(body, {*reachable(roots, graph.needs.__getitem__)})


def needed_for(body: Block, results: Sequence[Hashable]) -> set[Hashable]:
    return {*reachable([*results], _Liveness(body).needs.__getitem__)}


def _sweep(block: Block, live: Collection[Hashable]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if op.name == "if":
            kept, lists = [x in live for x in op.results], [op.results, *(inner.results for inner in op.blocks)]
        elif op.name == "loop":
            (inner,) = op.blocks
            kept = [True, *(x in live for x in inner.params[1:])]
            lists = [op.results, op.args, inner.params, inner.results]
        else:
            continue
        for own in lists:
            own[:] = [x for x, flag in zip(own, kept, strict=True) if flag]
        for inner in op.blocks:
            _sweep(inner, live)


def protect_carried_arrays(block: Block, regions: Regions, carried: Sequence[Value] = ()) -> None:
    """Tells each `alloc` what memory not to reuse. Only a loop's carry can bring its earlier results back to it."""
    for op in block.ops:
        if op.name == "alloc":
            op.args[1:] = [x for x in carried if regions[x] is regions[op.results[0]]]
        for inner in op.blocks:
            protect_carried_arrays(inner, regions, [*carried, *inner.params])
