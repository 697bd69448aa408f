"""The record of a primitive on matrices.

Its first param is the name of the public op, which errors go by. An empty name asks for NaN in place of an error.
Rules are written on `Array`s. Most give only a jvp, which is linear in the tangents, so its transpose is the vjp.
It also stands in where a vjp gives nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

import attrs

from nuvec._compiler.workspace import Algorithm
from nuvec._core.base.dtypes import DType, is_complex
from nuvec._core.base.errors import Failure
from nuvec._core.base.layout import Shape, round_up
from nuvec._core.control.lists import filled, pick, present, spread
from nuvec._core.graph.node import Node, Type, apply_multi, outputs
from nuvec._core.graph.primitive import HARMLESS, Applied, Batched, Flags, MultiBatch, Nodes, Partials, Primitive
from nuvec._core.graph.schema import Fields, OpSchema, register, require, require_dtype, require_type
from nuvec._core.graph.tape import Equation, Tape, trace
from nuvec._core.primitives.sources import zeros
from nuvec._core.primitives.views import with_batch
from nuvec._core.primitives.zeros import Marked, is_structural
from nuvec._core.walks.reverse import pull_back_tape
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec.linalg.lapack import LinAlgError, Outcome
from nuvec.linalg.large import Large

_MAX_SMALL_SIDE, _MAX_SMALL_ELEMENTS = 32, 4096  # with both sides padded to whole vectors


class Use(NamedTuple):
    """One use of a primitive, as its rules see it."""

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


def blamed(name: str, throw: bool) -> str:
    """The name to give a routine."""
    return name if throw else ""


def is_large_real(a: Array) -> bool:
    """Whether a square matrix goes to our blocked kernels."""
    return a.shape[-1] > _MAX_SMALL_SIDE and not is_complex(a.dtype)


class Routine(NamedTuple):
    """An op on matrices, whose inputs and results share their leading axes.

    Small real ones have a primitive of their own. The choice ignores the batch, and so do the bits.
    """

    prim: Primitive
    small: Primitive | None
    results: Callable[..., Cores]  # from `(*inputs, *options)`

    def __call__(self, name: str, inputs: Sequence[Array], *options: Any) -> list[Array]:
        nodes = [x._read() for x in inputs]
        batch, matrix, device = nodes[0].shape[:-2], nodes[0].shape[-2:], nodes[0].device
        cores, prim = self.results(*nodes, *options), self.prim
        types = [Type((*batch, *shape), dtype, device) for shape, dtype in cores]
        if prim.host and (0 in matrix or not any(prod(shape) for shape, _ in cores)):
            return [_of_nothing(array_type, shape) for array_type, (shape, _) in zip(types, cores, strict=True)]
        if self.small is not None and 0 < min(matrix) <= _MAX_SMALL_SIDE and not is_complex(nodes[0].dtype):
            held = [matrix] if self.small.algorithm.by_columns else [matrix, *(shape for shape, _ in cores)]
            room = max(prod(round_up(extent, 8) for extent in shape) for shape in held)
            prim = self.small if room <= _MAX_SMALL_ELEMENTS else prim
        return [*map(wrap, outputs(apply_multi(prim, nodes, (name, *options), types)))]


def _of_nothing(result: Type, core: Shape) -> Array:
    """Any basis will do for an empty matrix."""
    placed: dict[str, Any] = {"dtype": result.dtype, "device": result.device}
    return ops.broadcast_to(ops.eye(*core, **placed) if len(core) == 2 else ops.ones(core, **placed), result.shape)


class Saved(NamedTuple):
    """What a graph file may hold of a routine."""

    square: bool = True
    option: str = ""
    choices: Collection[str] = ()  # without any, the option is a flag
    inputs: int | range = 1
    check: Callable[..., Any] = lambda *inputs: None  # beyond the first being matrices. It may give guarded inputs
    called: str = ""  # the public op that errors go by, if not its own name


def like_last(*inputs: Node) -> Cores:
    return [(inputs[-1].shape[-2:], inputs[-1].dtype)]


def require_right_side(a: Node, b: Node) -> None:
    require(b.ndim == a.ndim, f"shapes {a.shape} and {b.shape} make no system")
    require_type(b, a.type.with_shape((*a.shape[:-1], b.shape[-1])))


def _schema(name: str, build: Callable[..., Sequence[Array]], saved: Saved) -> OpSchema:
    names = saved.option.split()

    def read(fields: Fields, *inputs: Node) -> Nodes:
        a = inputs[0]
        require_dtype(a.dtype, "Fc")
        require(a.ndim >= 2 and (not saved.square or a.shape[-1] == a.shape[-2]), f"it does not take shape {a.shape}")
        inputs = saved.check(*inputs) or inputs
        options = [fields.choice(key, saved.choices) if saved.choices else fields.flag(key) for key in names]
        called = blamed(saved.called or name, fields.flag("throw", True))
        return [x._read() for x in build(called, [*map(wrap, inputs)], *options)]

    def write(op: Equation) -> dict[str, Any]:
        return dict(zip(names, op.params[1:], strict=True)) | ({} if op.params[0] else {"throw": False})

    return OpSchema(name, saved.inputs, read, write)


def read_as(name: str, build: Callable[..., Sequence[Array]], saved: Saved = Saved()) -> None:  # noqa: B008
    """An op of older graph files, which is now made of others."""
    register(_schema(name, build, saved))


def routine(
    name: str,
    function: Callable[..., Outcome] | None,
    results: Callable[..., Cores],
    jvp: Rule,
    vjp: Rule | None = None,
    *,
    small: Algorithm | None = None,
    composed: Callable[..., Sequence[Array]] | None = None,
    factored: int = 0,
    problem: str = "",
    hazard: int | Callable[..., int] = HARMLESS,
    batch: Callable[[Batched], MultiBatch | None] = lambda op: None,
    saved: Saved = Saved(),  # noqa: B008
) -> Routine:
    """What `small` does not take goes to `function` (see `large`), or is `composed` of other ops.

    That one takes `(name, *inputs, *options)`. An input after the first `factored` is the matrix that they factorise,
    which only derivatives read. `problem` is what a failure says about the matrix.
    """

    def pull_back(op: Applied, cotangents: Partials, wanted: Flags) -> Partials:
        return (vjp and _apply_rule(vjp, op, cotangents)) or _transposed(jvp, op, cotangents, wanted)

    def stacked(op: Batched) -> MultiBatch:
        nodes = [x._read() for x in made(op.params[0], [*map(wrap, with_batch(op))], *op.params[1:])]
        return MultiBatch(nodes[0], nodes, [True] * len(nodes))

    def failures(shape: Shape, called: str, *options: Any) -> list[Failure]:
        return [Failure(LinAlgError, called, f"a matrix of shape {shape[-2:]} {problem}")] if called and problem else []

    def without_matrix(inputs: Nodes, called: str, *options: Any) -> Nodes | None:
        arrays = [*map(wrap, inputs[:factored])]
        return [x._read() for x in made(called, arrays, *options)] if 0 < factored < len(inputs) else None

    def expand(inputs: Nodes, called: str, *options: Any) -> Nodes:
        assert composed is not None
        return [x._read() for x in composed(called, *map(wrap, inputs[: factored or None]), *options)]

    shared = Primitive(
        name,
        multi=True,
        failures=failures,
        jvp=lambda op, tangents: _apply_rule(jvp, op, tangents),
        vjp=pull_back,
        hazard=hazard,
        batch=lambda op: batch(op) or stacked(op),
        costly=True,
        schema=_schema(name, lambda *arguments: made(*arguments), saved),
    )
    large = function and Large(function, results, problem)
    prim = attrs.evolve(shared, expand=large.expand if large else expand, host=large and large.host)
    own = small and attrs.evolve(
        shared, kernels="matrices", algorithm=small, expand=without_matrix if factored else None
    )
    made = Routine(prim, own, results)
    return made
