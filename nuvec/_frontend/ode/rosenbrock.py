"""Rodas5P, Steinebach's L-stable Rosenbrock pair of orders 5 and 4 (BIT Numerical Mathematics 63, 2023).

With the Jacobian J and the time derivative f' at the step's start, stage i solves

    (1 / (gamma h) - J) k[i] = f(t + place h, y + sum of a[j] k[j]) + sum of c[j] k[j] / h + d h f'.

So there is one factorisation for each step, and no iteration.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import fsum
from operator import add
from typing import Any, NamedTuple

import numpy as np

from nuvec._core.control.lists import split
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.ode.equations import Equations, Trial, largest, moved, unknowns, weighted
from nuvec._frontend.ode.system import Derivatives, Function, Leaves, pushed
from nuvec._frontend.transforms.loops import scan
from nuvec.linalg import lu_factor, lu_solve


class Stage(NamedTuple):
    place: float
    d: float
    a: Sequence[float]
    c: Sequence[float]


GAMMA = 0.21193756319429014
# The last three stages lie at the step's end, and each corrects the one before. So the last is the error estimate.
RESULT = (-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
          0.030198172008377946, 1, 1, 1)  # fmt: skip
STAGES = (
    Stage(0, GAMMA, [], []),
    Stage(0.6358126895828704, -0.42387512638858027, [3.0], [-14.155112264123755]),
    Stage(0.4095798393397535, -0.3384627126235924, [2.849394379747939, 0.45842242204463923],
          [-17.97296035885952, -2.859693295451294]),
    Stage(0.9769306725060716, 1.8046452872882734, [-6.954028509809101, 2.489845061869568, -10.358996098473584],
          [147.12150275711716, -1.41221402718213, 71.68940251302358]),
    Stage(0.4288403609558664, 2.325825639765069,
          [2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641],
          [165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306]),
    Stage(1, 0, RESULT[:5],
          [24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125, -0.6610691825249471]),
    Stage(1, 0, RESULT[:6], [30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783,
                             -19.097331116725623, -28.087943162872662]),
    Stage(1, 0, RESULT[:7], [37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047,
                             -40.06618937091002, -54.66780262877968, -9.48861652309627]),
)  # fmt: skip
_DENSE = np.array([
    [25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204,
     0.524948541321073, 1.1241088310450404, 0.4272876194431874, -0.17202221070155493],
    [-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796,
     20.176138334709044, 15.98066361424651, -6.789040303419874, -6.710236069923372],
    [11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643,
     -52.072871366152654, -59.78993625266729, -0.15582684282751913, 4.883087185713722],
])  # fmt: skip
TERMS = np.array([RESULT, _DENSE[0], _DENSE[1] + _DENSE[2], -_DENSE[2]])  # the stages' weights in the interpolant's


def _defect_stage(x: float) -> Stage:
    """Its `k` is the interpolant's error at `x`. A stiff step can end right although all inside it is wrong."""
    (change, bend, twist, quartic), both = TERMS, x * (1 - x)
    value = x * change + both * (bend + x * twist + both * quartic)
    slope = change + (1 - 2 * x) * (bend + x * twist + 2 * both * quartic) + both * twist
    return Stage(x, 0, value.tolist(), (-slope).tolist())


def _quadrature(weights: Sequence[float]) -> list[float]:
    """For an integral, a weighted sum of the stages is this sum of their integrands, so it need not keep them."""
    found = [0.0] * (len(STAGES) + 1)
    for j in reversed(range(len(STAGES))):
        found[j] = GAMMA * fsum([weights[j], *(found[i] * STAGES[i].c[j] for i in range(j + 1, len(STAGES)))])
    return found


def _table(stages: Sequence[Stage]) -> np.ndarray[Any, Any]:
    pad, last = [0] * (len(stages) - 1), [0] * (len(STAGES) - 1) + [1]
    rows = zip(stages, _quadrature(RESULT), _quadrature(last), strict=False)
    return np.array([[x.place, x.d, *both, *pad[len(x.a) :], *x.a, *pad[len(x.c) :], *x.c] for x, *both in rows])


def _vector(leaves: Leaves) -> Array:
    """Of real numbers, since the function of a complex state need not be holomorphic."""
    parts = [part for x in leaves for part in ((ops.real(x), ops.imag(x)) if x.dtype.kind == "c" else (x,))]
    return ops.concatenate([part.reshape(-1) for part in parts])


def _leaves(vector: Array, like: Leaves) -> Leaves:
    leaves, start = [], 0
    for x in like:
        part = vector[start : (start := start + unknowns([x]))]
        leaves.append((part[: x.size] + 1j * part[x.size :] if x.dtype.kind == "c" else part).reshape(x.shape))
    return leaves


_STALLED = 0.01
_LEAST_SCALE = 1e-4  # of an element that is changed for a difference quotient, relative to the largest


class _Linearized:
    """The function's slope in any direction at a step's start. Where that is infinite, the step is left explicit."""

    def __init__(self, equations: Equations, state: Leaves, elapsed: Array, size: Array) -> None:
        t = equations.time_at(elapsed)
        self._function: Function = lambda x: equations.function(x[0], x[1], x[2:])
        self._point = [t, elapsed, *state]
        self._scales: Leaves = []
        if equations.is_opaque:
            self._value, self._scales = self._function(self._point), [ops.sqrt(size * (size + abs(t)))] * 2
            for block in sorted(equations.blocks, key=lambda block: block.start):
                floor = _LEAST_SCALE * largest(list(map(abs, state[block])))
                self._scales += [abs(leaf) + ops.where(floor > 0, floor, _LEAST_SCALE) for leaf in state[block]]

    def along(self, of_state: Derivatives, of_times: Derivatives = (None, None)) -> Leaves:
        direction = [*of_times, *of_state]
        slopes = self._quotients(direction) if self._scales else pushed(self._function, self._point, direction)[1]
        return [ops.where(ops.isfinite(slope), slope, 0) for slope in slopes]

    def _quotients(self, direction: Derivatives) -> Leaves:
        dtype, pairs = self._point[0].dtype, zip(direction, self._scales, strict=True)
        length = largest([abs(x) / scale for x, scale in pairs if x is not None]).astype(dtype)
        nudge = float(np.sqrt(np.finfo(dtype).eps)) / length
        point = [x if dx is None else x + nudge * dx for x, dx in zip(self._point, direction, strict=True)]
        return [(new - old) / nudge for new, old in zip(self._function(point), self._value, strict=True)]


def _error(y: Array, first: Array, second: Array, last: Array) -> Array:
    """The last of the three corrections. If they hardly shrink, the Jacobian is too large for most of the step, as a
    root's is next to zero, and all further ones would add up to far more.
    """
    size, shrinking = abs(last), ops.maximum(abs(last - first), abs(last - second))
    eps = float(np.finfo(size.dtype).eps)
    is_stalled = (shrinking < _STALLED * size) & (_STALLED * size > eps * abs(y))
    return ops.where(is_stalled, size * (size / ops.maximum(shrinking, eps * size)), size)


def rosenbrock(equations: Equations, y: Leaves, elapsed: Array, size: Array, interpolates: bool) -> Trial:
    h, (state, integrals) = equations.direction * size, split(y, equations.states)
    linear, first = _Linearized(equations, state, elapsed, size), equations.blocks[0]
    places = ops.arange(unknowns(state[first]), device=h.device)

    def column(_: None, place: Array) -> tuple[None, Array]:
        unit: list[Array | None] = [None] * len(state)
        unit[first] = _leaves((places == place).astype(h.dtype), state[first])
        return None, h * _vector(linear.along(unit)[first])

    jacobian = scan(column, None, places)[1].T  # times h
    factors = lu_factor((places[:, None] == places).astype(h.dtype) / GAMMA - jacobian, throw=False)
    by_time = linear.along([None] * len(state), [equations.time_direction, ops.ones_like(elapsed)])

    def stage(carry: tuple[list[Leaves], Leaves, Leaves], row: Array) -> tuple[Any, None]:
        (place, d, in_result, in_error, *weights), (recent, sums, errors) = row, carry
        (a, c), later = split(weights, len(recent) - 1), elapsed + place * size
        point, earlier = list(map(add, state, weighted(a, recent[1:]))), weighted(c, recent[1:])
        slopes = moved(equations.function(equations.time_at(later), later, point), d * size, by_time)
        k: list[Any] = [None] * len(state)

        def coupled(part: slice) -> Leaves:
            """The slopes of a block, and what the blocks that are solved so far add to them."""
            return slopes[part] if part is first else list(map(add, slopes[part], linear.along(k)[part]))

        for block in equations.blocks:
            right = _vector(moved(earlier[block], h, coupled(block)))
            k[block] = _leaves(lu_solve(factors, right, throw=False), state[block])
        integrands = coupled(slice(len(state), None)) if integrals else []
        return ([*recent[1:], k], moved(sums, in_result, integrands), moved(errors, in_error, integrands)), None

    stages = (*STAGES, _defect_stage(0.4)) if interpolates else STAGES
    table, zeros = ops.array(_table(stages).astype(h.dtype), device=h.device), list(map(ops.zeros_like, integrals))
    (k, sums, errors), _ = scan(stage, ([list(map(ops.zeros_like, state))] * len(stages), zeros, zeros), table)
    k, defect = split(k, len(STAGES))
    change = weighted(RESULT, k)
    return Trial(
        list(map(add, state, change)) + moved(integrals, h, sums),
        [list(map(_error, state, *k[-3:])) + [h * x for x in errors], *defect],
        [],
        lambda: [change, *(weighted(weights, k) for weights in TERMS[1:].tolist())],
        # Unlike a norm of the Jacobian, this does not depend on the units of the state.
        lambda _: ops.max(ops.sum(abs(jacobian * jacobian.T), axis=0)),
    )
