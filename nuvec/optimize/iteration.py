"""What the iterative methods share. They work on one vector, and no derivative is taken of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from nuvec import tree
from nuvec._core.control.rare import rare
from nuvec._core.walks.batching import map_function
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, wrap
from nuvec._frontend.transforms.derivatives import linearize
from nuvec._frontend.transforms.loops import fori_loop, while_loop

T = TypeVar("T")
Function: TypeAlias = Callable[[Array], Array]

RUNNING, SOLVED, STALLED, OUT_OF_STEPS, NOT_FINITE, FLAT, UNBOUNDED = range(7)
FEW, MANY = 64, 2048  # unknowns. A matrix is always built for few, and never for many


class Options(NamedTuple):
    rtol: float
    atol: float | None  # None follows the size of the start
    max_steps: int
    memory: int = 0  # the vectors that L-BFGS or GMRES keeps


class Outcome(NamedTuple):
    x: Array
    steps: Array
    status: Array


def epsilon(x: Array) -> float:
    return float(np.finfo(x.dtype).eps)


def dot(a: Array, b: Array) -> Array:
    return ops.sum(ops.conj(a) * b)


def length(x: Array) -> Array:
    """For a vector that has been scaled, so that its squares stay in range."""
    return ops.sqrt(ops.real(dot(x, x)))


def is_finite(x: Array) -> Array:
    return ops.all(ops.isfinite(x))


def scalar(value: float, like: Array) -> Array:
    """A float gets the default dtype, which is that of the problem."""
    return ops.full((), value, device=like.device)


def chosen(condition: Array, if_true: T, if_false: T) -> T:
    return tree.map(lambda a, b: ops.where(condition, a, b), if_true, if_false)


def first_status(*cases: tuple[Array, int | Array]) -> Array:
    """That of the first condition that holds."""
    (condition, status), *others = cases
    return ops.where(condition, status, first_status(*others) if others else RUNNING)


def repeated(step: Callable[[Any], T], start: T) -> T:
    """Steps from one state to the next, while its `status` is RUNNING."""
    return while_loop(lambda state: state.status == RUNNING, step, start)  # type: ignore[no-any-return]


def seldom(x: Array, subject: str) -> Array:
    """Marks a branch that few problems take, so that it is compiled only for those."""
    return wrap(rare(x._read(), subject))


def images(linear: Function, rows: Array) -> Array:
    """The function of each row."""
    return wrap(map_function(lambda row: [linear(wrap(row[0]))._read()], [rows._read()], [True], len(rows))[0])


def identity(like: Array) -> Array:
    return ops.eye(len(like), dtype=like.dtype, device=like.device)


def value_and_columns(f: Function, x: Array) -> tuple[Array, Array]:
    """`f(x)` and its transposed Jacobian."""
    value, slope = linearize(f, x)
    return value, images(slope, identity(x))


def typical_size(x0: Array) -> Array:
    """What to measure an unknown by where it comes close to zero."""
    return ops.where(x0 == 0, 1, ops.minimum(abs(x0), 1))


def tolerance(x: Array, floor: Array, options: Options) -> Array:
    """The change in each unknown that no longer counts."""
    return options.rtol * abs(x) + (floor if options.atol is None else options.atol)


def scattered(like: Array, seed: Array) -> Array:
    """Numbers of size 0.5 to 1 and either sign, in no pattern that a problem would share."""
    places = ops.arange(1, len(like) + 1, device=like.device)
    spread = ((places * 40503 + seed * 12289) * (places + seed) % 65521 - 32760.5).astype(like.dtype) / 65521
    return spread + ops.sign(spread) / 2


def probe_distance(x: Array, typical: Array | float, options: Options) -> Array:
    """How far to move each unknown, so that neither rounding nor the tolerance hides the effect."""
    return max(epsilon(x) ** (1 / 3), 30 * options.rtol) * ops.maximum(abs(x), typical) + 30 * (options.atol or 0)


class Probes(NamedTuple):
    is_stationary: Array
    changes: Array  # the most of each slope
    downhill: Array  # a move at whose end the function falls, or zeros


def probe_gradient(gradient: Function, x: Array, at_x: Array, typical: Array, options: Options) -> Probes:
    """A method may stop because rounding hides its progress, or because it is stuck. Small moves tell which.

    At a stationary point they change each slope by more than its size, whatever the units. So they do on a kink, along
    which the function may still fall; but there a far smaller move changes the slopes as much.
    """
    reach = probe_distance(x, typical, options)

    def probe(number: Array, found: tuple[Array, ...]) -> tuple[Array, ...]:
        least, most, downhill = found
        is_tiny = number < 2
        distance = ops.where(number < 4, probe_distance(x, 0, options), reach) / ops.where(is_tiny, 200, 1)
        # In opposite pairs, since a kink or an inflection shows on one side only.
        move = ops.where(number & 1, -distance, distance) * scattered(x, number >> 1)
        slopes = gradient(x + move)
        change = abs(slopes - at_x)
        most = ops.where(ops.isfinite(change), ops.maximum(most, change), most)
        return ops.where(is_tiny, most, least), most, ops.where(~is_tiny & (dot(slopes, move) < 0), move, downhill)

    least, most, downhill = fori_loop(0, 10, probe, (ops.zeros_like(x),) * 3)
    is_smooth = (dot(least, reach) <= dot(most, reach) / 8) | (len(x) == 1)
    return Probes(is_smooth & ops.all(abs(at_x) <= most), most, downhill)
