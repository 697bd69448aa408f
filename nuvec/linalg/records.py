"""The record of a primitive that LAPACK computes.

Rules are written on `Array`s. Most give only a jvp, which is linear in the tangents, so its transpose is the vjp.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from nuvec._core.base.dtypes import DType
from nuvec._core.base.layout import Shape
from nuvec._core.control.lists import filled, pick, present, spread
from nuvec._core.graph.node import Node, Type, apply_multi, outputs
from nuvec._core.graph.primitive import HARMLESS, Applied, Batched, Flags, MultiBatch, Nodes, Partials, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, require, require_dtype, require_type
from nuvec._core.graph.tape import Tape, trace
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import with_batch
from nuvec._core.primitives.zeros import Marked, is_structural
from nuvec._core.walks.reverse import pull_back_tape
from nuvec._frontend.arrays.array import Array, wrap
from nuvec.linalg.hosted import as_host_rule
from nuvec.linalg.large import Large


class Use(NamedTuple):
    """One use of a primitive, as its rules see it. `name` is the public op, which errors go by."""

    inputs: Sequence[Array]
    outs: Sequence[Array]
    name: str
    options: Sequence[Any]
    used: Flags  # the results whose derivatives something needs
    counts: Sequence[Array | None]  # for a vjp, where each cotangent is no structural zero; None is everywhere
    tape: Tape | None


Rule: TypeAlias = Callable[..., Sequence[Array | None]]  # (use, *tangents or cotangents), where None is zero
Cores: TypeAlias = Sequence[tuple[Shape, DType]]  # the results for one matrix


def _apply_rule(rule: Rule, op: Applied, partials: Partials) -> Partials:
    pairs = zip(partials, op.marks or [False] * len(partials), strict=True)
    counts = [~wrap(is_structural(Marked(x))) if x and is_marked else None for x, is_marked in pairs]
    use = Use([*map(wrap, op.inputs)], [*map(wrap, op.outs)], op.params[0], op.params[1:], op.used, counts, op.tape)
    return [None if x is None else x._read() for x in rule(use, *(None if x is None else wrap(x) for x in partials))]


def _transposed(jvp: Rule, op: Applied, cotangents: Partials, wanted: Flags) -> Partials:
    types, used = [x.type for x in pick(op.inputs, wanted)], present(cotangents)

    def linear(tangents: Nodes) -> Nodes:
        pushed = _apply_rule(jvp, op._replace(used=used, marks=()), spread(tangents, wanted))
        return filled(pushed, [x.type for x in op.outs], used)

    tape, fixed, _ = trace(op.params[0], types, linear)
    flags = [True] * len(types) + [False] * len(fixed)
    pulled = pull_back_tape(tape, [*map(zeros, types), *fixed], flags, pick(cotangents, used))
    return spread(pulled[: len(types)], wanted)


class Routine(NamedTuple):
    """A primitive that LAPACK computes. Inputs and results share their leading axes."""

    prim: Primitive
    results: Callable[..., Cores]  # from `(*inputs, *options)`

    def __call__(self, name: str, inputs: Sequence[Array], *options: Any) -> list[Array]:
        """`name` is the public op, which errors go by."""
        nodes = [x._read() for x in inputs]
        batch, device = nodes[0].shape[:-2], nodes[0].device
        types = [Type((*batch, *shape), dtype, device) for shape, dtype in self.results(*nodes, *options)]
        return [*map(wrap, outputs(apply_multi(self.prim, nodes, (name, *options), types)))]


class Saved(NamedTuple):
    """What a graph file may hold of a routine."""

    square: bool = True
    option: str = ""
    choices: Collection[str] = ()  # without any, the option is a flag
    inputs: int | range = 1
    check: Callable[..., None] = lambda *inputs: None  # beyond the first being matrices
    called: str = ""  # the public op that errors go by, if not its own name


def like_last(*inputs: Node) -> Cores:
    return [(inputs[-1].shape[-2:], inputs[-1].dtype)]


def require_right_side(a: Node, b: Node) -> None:
    require(b.ndim == a.ndim, f"shapes {a.shape} and {b.shape} make no system")
    require_type(b, a.type.with_shape((*a.shape[:-1], b.shape[-1])))


def routine(
    name: str,
    function: Callable[..., Any],
    results: Callable[..., Cores],
    jvp: Rule,
    vjp: Rule | None = None,
    *,
    problem: str = "made the iteration fail to converge",
    hazard: int | Callable[..., int] = HARMLESS,
    batch: Callable[[Batched], MultiBatch | None] = lambda op: None,
    saved: Saved = Saved(),  # noqa: B008
) -> Routine:
    """`problem` is what LAPACK's failure says about the matrix."""

    def pull_back(op: Applied, cotangents: Partials, wanted: Flags) -> Partials:
        return _apply_rule(vjp, op, cotangents) if vjp else _transposed(jvp, op, cotangents, wanted)

    def stacked(op: Batched) -> MultiBatch:
        node = apply_multi(prim, with_batch(op), op.params, [array_type.stacked(op.size) for array_type in op.types])
        return MultiBatch(node, outputs(node), [True] * len(op.types))

    def read(fields: Fields, *inputs: Node) -> Nodes:
        a, names = inputs[0], saved.option.split()
        require_dtype(a.dtype, "Fc")
        require(a.ndim >= 2 and (not saved.square or a.shape[-1] == a.shape[-2]), f"it does not take shape {a.shape}")
        saved.check(*inputs)
        options = [fields.choice(key, saved.choices) if saved.choices else fields.flag(key) for key in names]
        return [x._read() for x in Routine(prim, results)(saved.called or name, [*map(wrap, inputs)], *options)]

    large = Large(function, results, problem) if function.__module__.endswith(("large", "lapack")) else None
    prim = Primitive(
        name,
        multi=True,
        expand=large and large.expand,
        host=large.host if large else as_host_rule(function, problem),
        jvp=lambda op, tangents: _apply_rule(jvp, op, tangents),
        vjp=pull_back,
        hazard=hazard,
        batch=lambda op: batch(op) or stacked(op),
        costly=True,
        schema=OpSchema(name, saved.inputs, read, f"_ {saved.option}"),
    )
    return Routine(prim, results)
