"""Cuts a chain of matmuls, maps and row reductions into tiles, so that its large temporaries stay in a core's cache.

Only axes along which elements are independent are cut, such as attention's heads and query rows. A tile runs the same
equations on smaller arrays, so no bit changes. The tiles are the iterations of one loop, which the CPU runs as tasks.
A backward pass also sums over the query rows. Those are cut into a matmul's own blocks, which a loop adds in order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from math import gcd, prod
from typing import NamedTuple, TypeAlias

from nuvec._compiler.rematerializing import are_scores, rematerialized
from nuvec._core.base.devices import preferences
from nuvec._core.base.layout import Shape, ceil_div
from nuvec._core.base.limits import MAX_AXES
from nuvec._core.base.sizes import divides, estimate, estimates, is_symbolic
from nuvec._core.control.checkpoint import barrier
from nuvec._core.control.loop import LOOP, build_loop, loop_of, map_sub_tapes, sub_tapes, trip_count
from nuvec._core.graph.node import Node, Type, outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Equation, Tape, keep_effect, record, trace
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import views
from nuvec._core.primitives.indexing import GATHER, SCATTER, gather, other_axes
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.reductions import REDUCE
from nuvec._core.primitives.sources import CONSTANT, full, iota
from nuvec._core.primitives.views import BROADCAST, CONCAT, RESHAPE, SLICE, TRANSPOSE, UPDATE
from nuvec._core.scalar.orders import MATMUL_BLOCK

_TILE_BYTES, _MIN_TILES = 1 << 16, 4
_UNCACHED_BYTES = 1 << 20  # a smaller product stays in cache as it is, unless a loop has many like it
_MIN_ROWS = 64  # each tile of rows reads all of a matmul's right operand, which must be small beside it
_MAX_EQUATIONS = 256

Path: TypeAlias = tuple[int, ...]  # a variable, after the first result of each loop around it
Tie: TypeAlias = tuple[int | None, ...]  # an axis of each of an op's inputs and results; None if it is read whole
Link: TypeAlias = tuple[list[Path], list[Shape], list[Tie]]  # those variables, and the ways to cut them together


class _Cut(NamedTuple):
    axes: dict[Path, int]
    parts: int
    size: int = 0  # of a part, if they are not about equal


def tile_chains(tape: Tape) -> Tape:
    """Takes and gives a simplified tape of native dtypes."""
    large = (array_type for _, array_type, _ in _matmuls(tape) if array_type.nbytes >= _MIN_TILES * _TILE_BYTES)
    if not any(preferences(array_type.device).tiles_chains for array_type in large):
        return tape
    return trace("compile", tape.input_types, partial(_replay, rematerialized(tape))).tape


def _matmuls(tape: Tape, path: Path = ()) -> Iterator[tuple[Path, Type, int]]:
    """The result and the depth of each, as estimates."""
    for equation, results in tape.numbered():
        if equation.prim is MATMUL:
            yield (
                (*path, results.start),
                equation.types[0].estimated,
                estimate(tape.types[equation.inputs[0]].shape[-1]),
            )
        for body in sub_tapes(equation.params) if equation.prim.multi else ():
            yield from _matmuls(body, (*path, results.start))


def _replay(tape: Tape, inputs: Nodes) -> Nodes:
    last_use = {variable: place for place, equation in enumerate(tape.equations) for variable in equation.inputs}
    last_use |= dict.fromkeys(tape.outputs, len(tape.equations))
    values, chain, end = list(inputs), list[int](), -1
    broadcasts: set[Node] = set()  # and cheap ops on them, such as a causal mask: each tile computes its own part
    for place, (equation, results) in enumerate(tape.numbered()):
        prim, operands = equation.prim, [values[variable] for variable in equation.inputs]
        values += outputs(node := equation.bind(operands))
        is_cheap = prim in (RESHAPE, TRANSPOSE) or (prim.scalar and not prim.costly and prim is not ew.CHECK)
        if prim in (BROADCAST, CONSTANT) or (is_cheap and broadcasts.issuperset(operands)):
            broadcasts.add(node)
        if place > end:
            start, (chain, end) = place, _chain(tape, place, last_use)
        if place == end:
            others = [pair for pair in tape.numbered()[start : end + 1] if pair[1].start not in chain]
            read = {variable for other, _ in others for variable in other.inputs}
            kept = [variable for variable in chain if last_use.get(variable, 0) > end or variable in read]
            members = {node, *(values[variable] for variable in chain)}
            part, captured, _ = record([], [values[v] for v in kept], lambda x: x in members or x in broadcasts)  # noqa: B023
            cuts = _cuts(part)
            if tiled := list(_run_tiles(part, captured, cuts) if cuts else _run_in_order(part, captured)):
                changed = dict(zip(kept, tiled, strict=True))
                for other, own in others:  # what branched off on the way
                    if not changed.keys().isdisjoint(other.inputs):
                        changed[own.start] = other.bind([changed.get(v, values[v]) for v in other.inputs])
                for variable, result in changed.items():
                    values[variable] = result
                continue
        if prim.multi and sub_tapes(equation.params):
            node = equation._replace(params=map_sub_tapes(tile_chains, equation.params)).bind(operands)
            values[results.start :] = outputs(node)
        if equation.effect:
            keep_effect(node)
    return [values[variable] for variable in tape.outputs]


def _chain(tape: Tape, start: int, last_use: dict[int, int]) -> tuple[list[int], int]:
    """The variables of the chain that starts at that equation, if any, and the place of its last equation.

    A chain is a loop, or runs from a matmul whose result is larger than its operands until nothing so large is live.
    """
    first, results = tape.numbered()[start]
    if first.prim is not MATMUL or first.types[0].estimated.nbytes < _UNCACHED_BYTES:
        return (list(results), start) if first.prim is LOOP and not first.effect else ([], -1)
    chain, large, end = set[int](), set[int](), start
    small = max(tape.types[variable].estimated.size for variable in first.inputs)
    for place, (equation, results) in enumerate(tape.numbered()[start : start + _MAX_EQUATIONS], start):
        is_large = any(array_type.estimated.size > small for array_type in equation.types)
        if (is_large and equation.prim is MATMUL) or not chain.isdisjoint(equation.inputs):
            if equation.prim.multi or equation.effect:
                break
            chain.add(results.start)
            end = max(end, last_use.get(results.start, 0)) if is_large else end
            large.update(results if is_large else ())
        if place == end:
            needed = set(large)
            for equation, results in reversed(tape.numbered()[start : end + 1]):
                if results.start in chain and (results.start in needed or not large.isdisjoint(equation.inputs)):
                    needed.update(equation.inputs, results)
            return sorted(chain & needed), end if chain else -1
    return [], -1


def _cuts(chain: Tape) -> list[_Cut]:
    """Along the leading axes of the largest product, until it fits in a tile. A loop keeps its matrices whole."""
    matmuls, cuts = list(_matmuls(chain)), list[_Cut]()
    if not matmuls:
        return []
    seed, largest, _ = max(matmuls, key=lambda matmul: matmul[1].nbytes)
    wanted, is_loop = largest.nbytes // _TILE_BYTES, len(seed) > 1
    if wanted < _MIN_TILES or (not is_loop and sum(t.estimated.size for t in chain.output_types) >= largest.size):
        return []
    if any(2 * len(array_type.shape) >= MAX_AXES for array_type in chain.types):  # each cut adds an axis
        return []
    links = list(_links(chain))
    shapes = {path: shape for paths, own, _ in links for path, shape in zip(paths, own, strict=True)}
    if seed not in shapes:  # it is in a branch, whose variables have no links
        return []
    for axis in range(len(largest.shape) - 1 - is_loop):
        axes = _independent_axes(links, seed, axis)
        if all(path in axes for path, _, _ in matmuls):
            extents = {shapes[path][own] for path, own in axes.items()}
            by_rows = [(t.shape, depth) for path, t, depth in matmuls if axes[path] == len(t.shape) - 2]
            most = min(
                [*estimates(extents), *(m // max(_MIN_ROWS, 4 * min(depth, n)) for (*_, m, n), depth in by_rows)]
            )
            if is_symbolic(tuple(extents)):
                cut = _Cut(axes, *_symbolic_parts(extents, min(wanted, most), most))
            else:
                cut = _Cut(axes, _parts(extents, min(wanted, most), most))
            if estimate(cut.parts) > 1:
                cuts.append(cut)
                wanted //= estimate(cut.parts)
    return cuts if prod(estimate(cut.parts) for cut in cuts) >= _MIN_TILES else []


def _symbolic_parts(extents: set[int], wanted: int, most: int) -> tuple[int, int]:
    """With the size of each, if that is fixed. No divisor is known but the shortest extent itself."""
    shortest = min(extents, key=estimate)
    if wanted and len(extents) == 1 and (size := estimate(shortest) // wanted) > 1:
        return ceil_div(shortest, size), size
    is_cut = wanted > 1 and estimate(shortest) <= most and all(divides(shortest, extent) for extent in extents)
    return shortest if is_cut else 1, 0


def _parts(extents: set[int], wanted: int, most: int) -> int:
    """About as many as wanted. Unequal parts need padding, which a reshape that merges axes rules out."""
    common, fewer, more = gcd(*extents), range(wanted, wanted // 2, -1), range(wanted + 1, min(2 * wanted, most) + 1)
    for parts in list(fewer) + list(more):
        if common % parts == 0:
            return parts
    return ceil_div(common, ceil_div(common, wanted)) if wanted and len(extents) == 1 else 1


def _links(tape: Tape, path: Path = (), *, contracts: bool = False) -> Iterator[Link]:
    for equation, results in tape.numbered():
        variables = [(*path, variable) for variable in (*equation.inputs, *results)]
        shapes = [tape.types[variable[-1]].shape for variable in variables]
        if equation.prim is not LOOP:
            last = len(shapes[-1]) - 1 if shapes else 0
            summed: list[Tie] = [(last, last - 1, None)] if contracts and equation.prim is MATMUL else []
            yield variables, shapes, _ties(equation, shapes) + summed
            continue
        (loop,), inner = equation.params, (*path, results.start)
        body, passed = loop.body, [*range(len(loop.body.input_types)), *loop.body.outputs]
        pairs = [*zip(variables[1:], shapes[1:], passed, strict=True)]
        for n, variable in enumerate(body.outputs[: loop.carries], loop.consts):  # a carry keeps its axes
            pairs.append(((*inner, n), body.types[n].shape, variable))
        for outside, shape, variable in pairs:
            row = body.types[variable].shape
            yield [outside, (*inner, variable)], [shape, row], [(a + len(shape) - len(row), a) for a in range(len(row))]
        yield from _links(body, inner)


def _ties(equation: Equation, shapes: Sequence[Shape]) -> list[Tie]:
    prim, params, source, result = equation.prim, equation.params, shapes[0], shapes[-1]
    axes, extra = range(len(result)), len(result) - len(source)
    if (prim.scalar and prim is not ew.CHECK) or prim in (CONSTANT, CONCAT, SLICE, UPDATE):
        steps = params[1] if prim in (SLICE, UPDATE) else [1] * len(axes)
        return [(a,) * len(shapes) for a in axes if steps[a] == 1 and all(shape[a] == result[a] for shape in shapes)]
    if prim is MATMUL:
        return [*((a, a, a) for a in axes[:-2]), (axes[-2], None, axes[-2])]
    if prim is REDUCE:
        return [(a + (a >= params[1]), a) for a in axes]
    if prim is TRANSPOSE:
        return [(params[0][a], a) for a in axes]
    if prim is BROADCAST:
        return [(a - extra if a >= extra and source[a - extra] > 1 else None, a) for a in axes]
    if prim is RESHAPE:
        starts = {prod(source[:a]): a for a, extent in enumerate(source) if extent > 1}
        return [(starts[prod(result[:a])], a) for a in axes if result[a] > 1 and prod(result[:a]) in starts]
    if prim in (GATHER, SCATTER):
        indices = [None] * len(params[-1])
        rest = enumerate(other_axes(len(source), params[-1]), len(shapes[-2]))
        return [(a, *indices, at) if prim is GATHER else (a, at, *indices, a) for at, a in rest]
    return []


def _independent_axes(links: Sequence[Link], seed: Path, axis: int) -> dict[Path, int]:
    """The axis of each variable that must be cut with the seed's. Empty if some op mixes the elements along it."""
    around: defaultdict[Path, list[Link]] = defaultdict(list)
    for link in links:
        for variable in link[0]:
            around[variable].append(link)
    found: dict[Path, int | None] = {seed: axis}
    for variable in (pending := [seed]):
        for variables, _, ties in around[variable]:
            tie = next((tie for tie in ties if tie[variables.index(variable)] == found[variable]), None)
            if tie is None:
                return {}
            for other, own in zip(variables, tie, strict=True):
                pending += [other] if other not in found and own is not None else []
                if found.setdefault(other, own) != own:
                    return {}
    return {variable: own for variable, own in found.items() if own is not None}


def _shrunk(tape: Tape, cut: _Cut, path: Path = ()) -> Tape:
    def part(variable: int) -> Type:
        array_type, axis = tape.types[variable], cut.axes.get((*path, variable))
        return array_type.with_shape(
            [(cut.size or ceil_div(n, cut.parts)) if a == axis else n for a, n in enumerate(array_type.shape)]
        )

    equations = []
    for equation, results in tape.numbered():
        params = map_sub_tapes(partial(_shrunk, cut=cut, path=(*path, results.start)), equation.params)
        equations.append(equation._replace(params=params, types=tuple(map(part, results))))
    return Tape(tuple(map(part, range(len(tape.input_types)))), tuple(equations), tape.outputs)


def _run_tiles(chain: Tape, inputs: Nodes, cuts: Sequence[_Cut]) -> Iterator[Node]:
    tile, grid, device = tile_chains(reduce(_shrunk, cuts, chain)), [cut.parts for cut in cuts], chain.types[0].device
    stacks, picked_by = list(inputs), [list[int]() for _ in inputs]
    for number, cut in enumerate(cuts):
        for variable, array_type in enumerate(tile.input_types):
            if (axis := cut.axes.get((variable,))) is not None:
                stacks[variable] = views.blocks(
                    stacks[variable], axis + len(picked_by[variable]), array_type.shape[axis]
                )
                picked_by[variable].insert(0, number)

    def step(consts: Nodes, carry: Nodes, rows: Nodes) -> Nodes:
        indices = [ew.remainder(ew.floor_divide(rows[0], prod(grid[n + 1 :])), grid[n]) for n in range(len(grid))]
        at = outputs(barrier(indices))  # stored, so that matmuls read their operands' tiles where they lie
        pairs = zip(consts, picked_by, strict=True)
        return tile.replay([gather(x, [at[n] for n in by], range(len(by))) if by else x for x, by in pairs])

    count = prod(grid)
    loop = build_loop(loop_of(count), trip_count(count, device), stacks, [], [iota(count, device)], step)
    for variable, x in zip(chain.outputs, outputs(loop), strict=True):
        x, whole = views.reshape(x, (*grid, *x.shape[1:])), chain.types[variable].shape
        for cut in cuts:
            if (axis := cut.axes.get((variable,))) is None:  # each tile has computed the same
                x = views.reshape(views.slice_axis(x, 0, 0, 1), x.shape[1:])
            else:
                x = views.joined_blocks(x, axis + x.ndim - 1 - len(whole), whole[axis])
        yield x


def _run_in_order(chain: Tape, inputs: Nodes) -> Nodes:
    """The results of a chain that ends in matmuls over its rows, block by block. Empty if it is no such chain."""
    matmuls = list(_matmuls(chain))
    if not matmuls or any(equation.prim.multi for equation in chain.equations):
        return []
    seed, largest, depth = max(matmuls, key=lambda matmul: matmul[1].nbytes)
    count = chain.types[seed[0]].shape[-2]
    if (
        estimate(count) < 2 * MATMUL_BLOCK
        or not are_scores(largest, depth)
        or sum(t.estimated.size for t in chain.output_types) >= largest.size
    ):
        return []
    axes = _independent_axes(list(_links(chain, contracts=True)), seed, len(largest.shape) - 2)
    summed = [
        own.start
        for e, own in chain.numbered()
        if e.prim is MATMUL and e.inputs[:1] in axes and (own.start,) not in axes
    ]
    read = {variable for equation in chain.equations for variable in equation.inputs}
    are_last = read.isdisjoint(summed) and {v for v in chain.outputs if (v,) not in axes} == set(summed)
    if not (summed and are_last and {chain.types[v].shape[axis] for (v,), axis in axes.items()} == {count}):
        return []
    cut = {n: axes[n,] for n in range(len(inputs)) if (n,) in axes}
    stacked, whole = [v for v in chain.outputs if v not in summed], count - count % MATMUL_BLOCK
    totals, parts = [full(chain.types[variable], -0.0) for variable in summed], []
    for start, stop in filter(lambda span: span[0] < span[1], ((0, whole), (whole, count))):
        size = min(stop - start, MATMUL_BLOCK)
        tile = _shrunk(chain, _Cut(axes, 0, size)).with_outputs([*summed, *stacked])

        def step(consts: Nodes, carry: Nodes, rows: Nodes, tile: Tape = tile) -> Nodes:
            own = dict(zip(cut, rows, strict=True))
            results = tile.replay([own.get(n, x) for n, x in enumerate(consts)])
            return [*map(ew.add, carry, results), *results[len(carry) :]]

        xs = [views.blocks(views.slice_axis(inputs[n], axis, start, stop), axis, size) for n, axis in cut.items()]
        trips = (stop - start) // size
        loop = outputs(build_loop(loop_of(trips), trip_count(trips, largest.device), inputs, totals, xs, step))
        totals = loop[: len(summed)]
        parts.append(
            [views.joined_blocks(x, axes[v,], stop - start) for v, x in zip(stacked, loop[len(summed) :], strict=True)]
        )
    joined = [views.concat(column, axes[v,]) for v, *column in zip(stacked, *parts, strict=True)]
    return list(map(dict(zip([*summed, *stacked], [*totals, *joined], strict=True)).__getitem__, chain.outputs))
