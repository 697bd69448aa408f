"""How factorisations above the small sizes are computed: one matrix at a time, in place, on the CPU.

A method takes the arrays of one matrix and the op's options, and gives an `Outcome`. Real Cholesky, LU and triangular
solves are our own kernels; the rest is in `lapack`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from nuvec._backends.cache import program_for
from nuvec._core.base.devices import CPU
from nuvec._core.base.dtypes import DType, NumpyArray, bool_, int32, is_complex, is_inexact
from nuvec._core.base.errors import Failure
from nuvec._core.base.layout import Shape, ceil_div
from nuvec._core.control.loop import build_loop, loop_of, trip_count
from nuvec._core.graph.node import Type, apply_multi, outputs
from nuvec._core.graph.primitive import Nodes, Primitive
from nuvec._core.graph.tape import trace
from nuvec._core.primitives.elementwise import check
from nuvec._core.primitives.views import reshape
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec.linalg import lapack
from nuvec.linalg.lapack import LinAlgError, Outcome

_LINE_BYTES = 64
_FLAGS = [Type((2,), bool_, CPU)]  # whether it failed, and whether it is spoiled

# params: (what to do, the number of columns). See `nuvec._backends.cpu.kernels.elimination`.
ELIMINATE = Primitive("eliminate", multi=True, kernels="elimination", overwrites=True)


class Large(NamedTuple):
    """Gives the `expand` and the `host` of a primitive whose params are the public op's name and then its options."""

    method: Callable[..., Outcome]
    results: Callable[..., Sequence[tuple[Shape, DType]]]  # for one matrix, from the inputs and the options
    problem: str  # what a failure says about the matrix

    def expand(self, inputs: Nodes, name: str, *options: Any) -> Nodes | None:
        """A batch becomes a loop, whose iterations the threads share."""
        if inputs[0].device is not CPU:
            return None
        cores, batch = self.results(*inputs, *options), inputs[0].shape[:-2]

        def for_one(consts: Nodes, carry: Nodes, matrices: Nodes) -> Nodes:
            found = self._checked(self.method(*map(wrap, matrices), *options), name, matrices[0].shape)
            return [x.astype(dtype)._read() for x, (_, dtype) in zip(found, cores, strict=True)]

        if (count := prod(batch)) == 1:
            results = for_one((), (), [reshape(x, x.shape[-2:]) for x in inputs])
        else:
            stacks = [reshape(x, (count, *x.shape[-2:])) for x in inputs]
            results = outputs(build_loop(loop_of(count), trip_count(count, CPU), [], [], stacks, for_one))
        return [reshape(x, batch + shape) for x, (shape, _) in zip(results, cores, strict=True)]

    def host(self, types: Sequence[Type], *arguments: Any) -> Sequence[NumpyArray]:
        """For another device, which so gets the CPU's bits."""
        arrays = [np.require(x, requirements=["C", "A"]) for x in arguments if isinstance(x, np.ndarray)]
        given, params = [Type(x.shape, x.dtype, CPU) for x in arrays], arguments[len(arrays) :]
        return program_for(trace("linalg", given, lambda xs: self.expand(xs, *params) or ()).tape).run(arrays)

    def _checked(self, outcome: Outcome, name: str, shape: Shape) -> Sequence[Array]:
        results, is_failed, is_spoiled = outcome
        if is_failed is None:
            return results
        if name:
            failure, flag = Failure(LinAlgError, name, f"a matrix of shape {shape} {self.problem}"), is_failed._read()
            is_failed = wrap(check(flag, (~is_failed)._read(), flag, failure))
        is_lost = is_failed if is_spoiled is None else is_failed | is_spoiled
        return [ops.where(is_lost, np.nan, x) if is_inexact(x.dtype) else x for x in results]


def _eliminated(kind: str, x: Array, *triangle: Array, also: Sequence[Type] = ()) -> list[Array]:
    """Rows are padded to whole cache lines, and to a number of them that spreads a column over the cache's sets."""
    columns, lanes = x.shape[1], _LINE_BYTES // x.dtype.itemsize
    lines = ceil_div(columns, lanes)
    width = 1 if columns == 1 and triangle else (lines + (lines % 4 == 0)) * lanes
    nodes = [y._read() for y in (ops.pad(-x, ((0, 0), (0, width - columns))), *triangle)]
    work, *rest = map(wrap, outputs(apply_multi(ELIMINATE, nodes, (kind, columns), [nodes[0].type, *also])))
    return [work[:, :columns], *rest]


def cholesky(a: Array) -> Outcome:
    if is_complex(a.dtype):
        return lapack.cholesky(a)
    upper, flags = _eliminated("cholesky", a.mT, also=_FLAGS)
    return Outcome([ops.tril(upper.mT)], flags[0], flags[1])


def lu(a: Array) -> Outcome:
    if is_complex(a.dtype):
        return lapack.lu(a)
    return Outcome(_eliminated("lu", a, also=[Type((min(a.shape),), int32, a.device)]))


def solve(a: Array, b: Array, part: str) -> Outcome:
    """If `part` starts with "inverse", `b` is the identity."""
    if is_complex(a.dtype):
        return lapack.solve(a, b, part)
    if "unit" in part:
        return Outcome(_eliminated(part, b, a))
    x, flags = _eliminated(part, b, a, also=_FLAGS)
    return Outcome([x], flags[0])


def solve_symmetric(lower: Array, b: Array) -> Outcome:
    return Outcome(_eliminated("symmetric", b.mT, lower.mT))
