"""The gradient of a weight that every step of a loop multiplies by, as one deep product after the loop.

A step on a small batch would otherwise read and write the whole gradient for a few multiply-adds on each element.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from nuvec._core.graph.node import Node
from nuvec._core.graph.tape import Tape, record
from nuvec._core.primitives.elementwise import CAST, cast, widen
from nuvec._core.primitives.matmul import MATMUL, matmul
from nuvec._core.primitives.sources import is_zeros
from nuvec._core.primitives.views import RESHAPE, SLICE, TRANSPOSE, UPDATE, move_axis, reshape, swap_last

_MIN_ELEMENTS = 1 << 10  # a smaller gradient is summed faster than its factors are stored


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
    """If all that a step adds to a total is products that are larger than their factors."""
    tape, terms, _ = record([before], [after], _only_moves_or_adds)
    return DeferredSum(tape, terms) if terms and all(map(_is_thin_product, terms)) else None


def _only_moves_or_adds(node: Node) -> bool:
    return node.prim in (TRANSPOSE, RESHAPE, SLICE, UPDATE, CAST) or node.prim.name == "add" or is_zeros(node)


def _is_thin_product(node: Node) -> bool:
    if node.prim is not MATMUL:
        return False
    (m, k), n = node.inputs[0].shape[-2:], node.shape[-1]
    return m * n >= max(k * (m + n), _MIN_ELEMENTS)


def _steps_joined(stack: Node) -> Node:
    steps, *batch, depth, width = stack.shape
    return reshape(move_axis(stack, 0, len(batch)), (*batch, steps * depth, width))
