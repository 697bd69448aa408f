"""An uncompiled `grad` mostly meets the same tape at every step, so the ops of its backward pass are cached."""

from __future__ import annotations

from nuvec._core.base.context import context
from nuvec._core.graph.node import Node, placeholder
from nuvec._core.graph.scope import Scope
from nuvec._core.graph.tape import Tape, made_in, record
from nuvec._core.primitives.sources import CONSTANT, constant, full, or_zeros
from nuvec._core.walks.reverse import Linearized
from nuvec._frontend.transforms.followed import Followed
from nuvec._runtime.cache import when_hot
from nuvec._runtime.cached_op import CachedOp


def cached_gradients(followed: Followed) -> list[Node] | None:
    """Those of the first result, by the followed leaves. None unless this tape has come often and is plain."""
    tape, count = followed.tape, sum(followed.is_followed)
    if not count or context.notes_lines or not CachedOp.suits(tape):
        return None
    constants = tuple([node.params[0] if node.prim is CONSTANT else None for node in followed.captured])
    key = "pullback", tape, constants, context.settings
    if (cached := when_hot(key, 1, lambda: _traced(tape, count, constants), 2 + len(tape.equations) // 16)) is None:
        return None
    nodes = cached.replay([*followed.values])
    return [nodes[variable] for variable in cached.tape.outputs]


@context.restoring
def _traced(tape: Tape, count: int, constants: tuple[int | None, ...]) -> CachedOp | None:
    """From every variable of the tape to the gradients. Constants are given, so that views of them fold."""
    if any(equation.prim.linearize for equation in tape.equations):
        return None
    with Scope("derivative", abstract=True) as scope:
        pairs = zip(tape.input_types, (None,) * count + constants, strict=True)
        values = tape.run([placeholder(scope, kind) if bits is None else constant(kind, bits) for kind, bits in pairs])
        seeds = [full(tape.output_types[0], 1), *(None for _ in tape.outputs[1:])]
        pulled = Linearized(tape, values, [True] * count + [False] * len(constants)).pull_back(seeds)
        backward, captured, _ = record(values, [*map(or_zeros, pulled[:count], tape.input_types)], made_in(scope))
    return CachedOp("derivative", backward) if not captured and CachedOp.suits(backward) else None
