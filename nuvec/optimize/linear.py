"""Linear systems whose matrix is a function: conjugate gradients, restarted GMRES, and LU where that is affordable."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from nuvec import linalg
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.transforms.derivatives import stop_gradient
from nuvec._frontend.transforms.loops import fori_loop, while_loop
from nuvec.optimize.iteration import (
    MANY,
    NOT_FINITE,
    OUT_OF_STEPS,
    SOLVED,
    STALLED,
    Function,
    Options,
    Outcome,
    dot,
    epsilon,
    first_status,
    identity,
    images,
    is_finite,
    length,
    repeated,
    scalar,
    scattered,
)


class Operator(NamedTuple):
    apply: Function
    precondition: Function = lambda v: v


def cg_cycle(a: Operator, residual: Array, target: Array, max_steps: Array, _: int) -> tuple[Array, Array, Array]:
    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, steps, _, residual, direction, before = state
        preconditioned = a.precondition(residual)
        weight = ops.real(dot(residual, preconditioned))
        direction = preconditioned + weight / before * direction
        image = a.apply(direction)
        distance = weight / ops.real(dot(direction, image))
        residual = residual - distance * image
        return x + distance * direction, steps + 1, length(residual), residual, direction, weight

    zero, one = ops.zeros_like(residual), scalar(1.0, residual)
    start = zero, scalar(0, residual), one, residual, zero, one
    return while_loop(lambda state: (state[2] > target) & (state[1] < max_steps), step, start)[:3]  # type: ignore[no-any-return]


def gmres_cycle(a: Operator, residual: Array, target: Array, max_steps: Array, size: int) -> tuple[Array, Array, Array]:
    """Preconditioned from the right, so that what it minimises is the true residual."""
    places = ops.arange(size + 1, device=residual.device)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, _, basis, rotations, last_row, triangle = state

        def project(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            along = dot(basis[j], carry[0])
            return carry[0] - along * basis[j], ops.where(places == j, along, carry[1])

        rest, column = fori_loop(0, k + 1, project, (a.apply(a.precondition(basis[k])), ops.zeros_like(last_row)))
        # Givens rotations keep the Hessenberg matrix triangular. Their product has k finished rows, and one more.
        above, below, unit = dot(ops.conj(last_row), column), length(rest), places == k + 1
        pivot = ops.hypot(abs(above), below)
        rotations = rotations.at[k].set((ops.conj(above) * last_row + below * unit) / pivot)
        last_row = (above * unit - below * last_row) / pivot
        basis = basis.at[k + 1].set(rest / ops.where(below > 0, below, 1))
        triangle = triangle.at[k].set(ops.sum(rotations * (column + below * unit), 1))
        return k + 1, abs(last_row[0]), basis, rotations, last_row, triangle

    def goes_on(state: tuple[Array, ...]) -> Array:
        return (state[1] > target) & (state[0] < ops.minimum(max_steps, size))

    basis = ops.zeros_like(residual, shape=(size + 1, len(residual))).at[0].set(residual)
    rotations, first_row = ops.zeros_like(residual, shape=(size, size + 1)), (places == 0).astype(residual.dtype)
    start = scalar(0, residual), scalar(1.0, residual), basis, rotations, first_row, identity(first_row[:size])
    steps, left, basis, rotations, _, triangle = while_loop(goes_on, step, start)
    weights = linalg.solve_triangular(triangle.T, rotations[:, 0], upper=True, throw=False)
    return a.precondition(weights @ basis[:size]), steps, left


# Each takes a residual of length 1, the length to bring that to, the most steps and the vectors to keep. It gives the
# correction, the steps taken, and the length that its own recurrence says is left.
CYCLES = {"cg": cg_cycle, "gmres": gmres_cycle}


def default_options(b: Array) -> Options:
    return Options(1e-5 if epsilon(b) > 1e-10 else 1e-10, None, max(1000, 10 * len(b)), 40)


class _Progress(NamedTuple):
    x: Array
    residual: Array
    size: Array
    steps: Array
    status: Array


def krylov(method: str, a: Operator, b: Array, x0: Array | None, options: Options) -> Outcome:
    """Each cycle starts from the true residual, from which a recurrence drifts, and only that can end the solve."""
    scale, memory = linalg.norm(b), min(options.memory, len(b))
    target = ops.maximum(options.rtol * scale, options.atol or 0)

    def step(now: _Progress) -> _Progress:
        allowed = options.max_steps - now.steps
        change, steps, left = CYCLES[method](a, now.residual / now.size, target / now.size, allowed, memory)
        x = now.x + now.size * change
        residual = b - a.apply(x)
        size = linalg.norm(residual)
        # Where the true residual no longer follows the recurrence, rounding has the last word.
        is_at_floor = (size > now.size / 2) & (size > 2 * left * now.size)
        status = first_status(
            ((size <= target) | is_at_floor & (size <= epsilon(b) ** (1 / 3) * scale), SOLVED),
            (is_at_floor | ~ops.isfinite(size), STALLED),
            (steps >= allowed, OUT_OF_STEPS),
            ((size >= now.size) & (left > 0.5), STALLED),
        )
        return _Progress(x, residual, size, now.steps + steps, status)

    x = ops.zeros_like(b) if x0 is None else ops.where(scale == 0, 0, x0)
    size = linalg.norm(residual := b if x0 is None else b - a.apply(x))
    status = first_status((~ops.isfinite(size), NOT_FINITE), (size <= target, SOLVED))
    end = repeated(step, _Progress(x, residual, size, scalar(0, b), status))
    return Outcome(end.x, end.steps, end.status)


def by_lu(columns: Array, b: Array) -> Array:
    """Each equation is scaled first, or its units would choose the pivots. A singular matrix gives NaN."""
    sizes = stop_gradient(ops.max(abs(columns), 0))
    return linalg.solve((columns / sizes).T, b / sizes, throw=False)


def _is_symmetric(apply: Function, like: Array) -> Array:
    """Then CG does without restarts, which stall GMRES on the ill-conditioned systems of fine grids."""
    u, v = (scattered(like, scalar(seed, like)) for seed in (1, 2))
    terms = u * apply(v) - v * apply(u)
    return abs(ops.sum(terms)) <= 100 * epsilon(like) * linalg.norm(terms)


def krylov_or_lu(method: str, a: Operator, b: Array, options: Options) -> Outcome:
    """Unless it is large, a system gets as many products as its matrix would take, and then LU."""
    if len(b) > MANY:
        by_cg, by_gmres = (partial(krylov, name, a, b, None, options) for name in CYCLES)
        return by_cg() if method == "cg" else cond(_is_symmetric(a.apply, b), by_cg, by_gmres)
    first = krylov(method, a, b, None, options._replace(max_steps=len(b)))

    def densely() -> Any:
        x = by_lu(images(a.apply, identity(b)), b)
        return Outcome(x, first.steps, ops.where(is_finite(x), SOLVED, STALLED))

    return cond((first.status == SOLVED) | (first.status == NOT_FINITE), lambda: first, densely)  # type: ignore[no-any-return]
