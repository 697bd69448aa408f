"""The gradient of a weight that every step of a loop multiplies by, as one deep product after the loop.

A step on a small batch would otherwise read and write the whole gradient for a few multiply-adds on each element.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nuvec._core.graph.node import Node
from nuvec._core.graph.tape import Equation, Tape, record
from nuvec._core.primitives.elementwise import CAST, cast, widen
from nuvec._core.primitives.matmul import MATMUL, matmul
from nuvec._core.primitives.sources import is_zeros
from nuvec._core.primitives.views import (
    BROADCAST,
    CONCAT,
    ENTER,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    UPDATE,
    move_axis,
    reshape,
    swap_last,
)

_MIN_DEPTH = 32  # a smaller gradient is summed faster than its factors are stored
_MOVES = (TRANSPOSE, RESHAPE, SLICE, CAST, ENTER)


def weights_of(body: Tape, consts: int, saved: Iterable[int]) -> set[int]:
    """The consts that only multiply thin factors, which take no more room than what the loop stores anyway.

    The other factor alone decides. The const's own rows may be a batch, whose size must not change their bits.
    """
    stored = {*range(consts, len(body.input_types)), *saved}
    origins, weights = {const: const for const in range(consts)}, set(range(consts))
    for equation, results in body.numbered():
        if _is_as_small(body, equation, stored):
            stored.update(results)
        for side, variable in enumerate(equation.inputs):
            if variable in origins and equation.prim in _MOVES:
                origins[results.start] = origins[variable]
            elif variable in origins and not _meets_thin_factor(body, equation, side, stored):
                weights.discard(origins[variable])
    return weights


def _is_as_small(body: Tape, equation: Equation, stored: set[int]) -> bool:
    prim, is_stored = equation.prim, [variable in stored for variable in equation.inputs]
    if prim is BROADCAST:  # as `vmap` does
        return all(is_stored) and body.types[equation.inputs[0]].shape[-1:] == equation.types[0].shape[-1:]
    return all(is_stored) if prim is CONCAT else any(is_stored) and (prim in _MOVES or prim.scalar is not None)


def _meets_thin_factor(body: Tape, equation: Equation, side: int, stored: set[int]) -> bool:
    if equation.prim is not MATMUL or (other := equation.inputs[1 - side]) not in stored:
        return False
    *_, height, width = body.types[other].shape
    rows, depth = (height, width) if side else (width, height)
    return depth >= max(2 * rows, _MIN_DEPTH)


class DeferredSum(NamedTuple):
    tape: Tape  # from the total before a step, and that step's products, to the total after it
    products: list[Node]

    def factors(self) -> list[Node]:
        """What each step must keep. All have the axis that is summed last but one."""
        return [x for product in self.products for x in (swap_last(product.inputs[0]), product.inputs[1])]

    def total(self, start: Node, stacks: Iterator[Node]) -> Node:
        """From the stacked `factors`. Nothing is rounded to a half float on the way."""
        values = [start]
        for product in self.products:
            left, right = (_steps_joined(widen(next(stacks))) for _ in product.inputs)
            values.append(cast(matmul(swap_last(left), right, *product.params), start.dtype))
        for equation in self.tape.equations:
            inputs, wide = [values[v] for v in equation.inputs], equation.types[0].with_dtype(start.dtype)
            values.append(inputs[0] if equation.prim is CAST else equation._replace(types=(wide,)).bind(inputs))
        return values[self.tape.outputs[0]]


def deferred_sum(before: Node, after: Node) -> DeferredSum | None:
    """If all that a step adds to a total is products."""
    tape, terms, _ = record([before], [after], _only_moves_or_adds)
    return DeferredSum(tape, terms) if terms and all(term.prim is MATMUL for term in terms) else None


def _only_moves_or_adds(node: Node) -> bool:
    return node.prim in (*_MOVES, UPDATE) or node.prim.name == "add" or is_zeros(node)


def _steps_joined(stack: Node) -> Node:
    steps, *batch, depth, width = stack.shape
    return reshape(move_axis(stack, 0, len(batch)), (*batch, steps * depth, width))
