"""Computes attention's scores again where the backward pass needs them, so that each pass can be cut into tiles."""

from __future__ import annotations

from functools import partial

from nuvec._core.base.sizes import estimates
from nuvec._core.graph.node import Node, Type, connect, outputs
from nuvec._core.graph.primitive import Nodes
from nuvec._core.graph.tape import Equation, Tape, keep_effect, trace
from nuvec._core.primitives.matmul import MATMUL
from nuvec._core.primitives.reductions import REDUCE
from nuvec._core.primitives.views import BROADCAST

_MIN_GROWTH, _MAX_DEPTH = 4, 128
_MIN_BYTES = 8 << 20  # smaller scores are kept, which saves a fifth of the time
_MAX_EQUATIONS = 64


def rematerialized(tape: Tape) -> Tape:
    """Scores are what a shallow matmul makes from far smaller factors, and the values as large that follow from it.

    Once they have been reduced, as by a softmax, and a matmul of them has been read, further uses get a copy, which is
    computed there.
    """
    if not any(_makes_scores(tape, equation) for equation in tape.equations):
        return tape
    return trace("compile", tape.input_types, partial(_replay, tape)).tape


def are_scores(product: Type, depth: int) -> bool:
    *_, m, n, depth = estimates((*product.shape, depth))
    return depth <= _MAX_DEPTH and m * n >= _MIN_GROWTH * depth * (m + n)


def _makes_scores(tape: Tape, equation: Equation) -> bool:
    is_large = equation.prim is MATMUL and equation.types[0].estimated.nbytes >= _MIN_BYTES
    return is_large and are_scores(equation.types[0], tape.types[equation.inputs[0]].shape[-1])


def _replay(tape: Tape, inputs: Nodes) -> Nodes:
    values, copies, reduced, finished = list(inputs), dict[int, Node](), set[int](), set[int]()
    scores: dict[int, tuple[int, Equation]] = {}  # by variable: the product that it follows from, and its own equation
    shrunk: dict[int, int] = {}  # the same product, for a matmul of scores and its views

    def value(variable: int) -> Node:
        node = values[variable]
        if node.prim is BROADCAST and node.type.estimated.nbytes >= _MIN_BYTES:  # lest the passes share it
            return connect(BROADCAST, node.inputs, node.params, node.type)
        if variable not in scores or scores[variable][0] not in finished:
            return node
        if variable not in copies:
            copies[variable] = scores[variable][1].bind([value(v) for v in scores[variable][1].inputs])
        return copies[variable]

    for equation, results in tape.numbered():
        prim, read = equation.prim, [shrunk[variable] for variable in equation.inputs if variable in shrunk]
        finished.update(() if prim.view else read)
        values += outputs(node := equation.bind([value(variable) for variable in equation.inputs]))
        sources = [scores[v][0] for v in equation.inputs if v in scores and scores[v][0] not in finished]
        if equation.effect:
            keep_effect(node)
        elif _makes_scores(tape, equation):
            scores[results.start] = results.start, equation
        elif sources and prim is REDUCE:
            reduced.update(sources)
        elif sources and prim is MATMUL:
            if sources[0] in reduced and node.type.estimated.size < tape.types[sources[0]].estimated.size:
                shrunk[results.start] = sources[0]
        elif sources and not prim.multi and results.start < sources[0] + _MAX_EQUATIONS:
            if node.type.estimated.size >= tape.types[sources[0]].estimated.size:
                scores[results.start] = sources[0], equation
        elif read and prim.view:
            shrunk[results.start] = read[0]
    return [values[variable] for variable in tape.outputs]
