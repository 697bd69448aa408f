"""Cholesky, LU and substitution on small matrices. See `nuvec._compiler.workspace` for how they are written."""

from __future__ import annotations

from math import inf

from nuvec._compiler.workspace import Algorithm, Elements, Local, Outcome, Workspace
from nuvec._core.base.dtypes import bool_, float64, int32, int64, uint64
from nuvec._core.scalar import exp_log
from nuvec._core.scalar.code import Scalar, fma, select
from nuvec._core.scalar.float_tools import LOG_2, at_least, at_most, power_of_two


def exponent(x: Scalar) -> Scalar:
    """Held where two to its power, and to minus that, are normal numbers."""
    size = at_least(select(abs(x) < 2.0**1022, abs(x), 2.0**1022), 2.0**-1022)
    return (size.bitcast(uint64) >> 52).bitcast(int64) - 1023


def two_to(power: Scalar) -> Scalar:
    return power_of_two(power + 1023, float64)


def _cholesky(w: Workspace, a: Elements) -> Outcome:
    """On the transpose, so that updates run along rows."""
    n, true = w.rows, w.code.literal(True, bool_)
    u, row, is_finite, is_positive = w.zeros(n, n), w.zeros(n), w.cell(true), w.cell(true)
    for i in w.range(0, n):
        for j in w.range(0, i + 1):
            u[j, i] = x = a(i, j)
            is_finite[()] &= abs(x) < inf
    for k in w.range(0, n):
        for j in w.across(k, n):
            total = w.cell(u[k, j])
            for i in w.range(0, k):
                total[()] = fma(-u[i, k], u[i, j], total[()])
            row[j] = total[()]
        is_positive[()] &= row[k] > 0
        root = row[k].unary("sqrt")
        for j in w.across(k + 1, n):
            u[k, j] = row[j] / root
        u[k, k] = root
    return Outcome([lambda i, j: u[j, i]], is_finite[()] & ~is_positive[()], ~is_finite[()])


def _lu(w: Workspace, a: Elements) -> Outcome:
    """Quotients and products are each rounded, so that a row which is a multiple of another usually cancels."""
    m, n = w.rows, w.columns
    steps = m if w.is_wide else n
    packed, pivots, factors = w.copy(a, m, n), w.zeros(steps, dtype=int64), w.zeros(m)
    for k in w.range(0, steps):
        pivots[k] = row = w.argmax(lambda i: abs(packed[i, k]), k, m)  # noqa: B023
        w.swap(packed, k, row, n)
        pivot = select(packed[k, k].eq(0), 1, packed[k, k])
        for i in w.range(k + 1, m):
            factors[i] = packed[i, k] / pivot
        for j in w.across(k + 1, n):
            above = packed[k, j]
            for i in w.range(k + 1, m):
                packed[i, j] -= factors[i] * above
        for i in w.range(k + 1, m):
            packed[i, k] = factors[i]
    return Outcome([lambda i, j: packed[i, j], lambda i: pivots[i]])


def _diagonal_product(w: Workspace, packed: Elements, pivots: Elements) -> tuple[Scalar, Scalar]:
    """The determinant, as a number and a power of two, so that nothing overflows."""
    total, power = w.cell(w.zero.like(2.0**900)), w.cell(w.number(-900))  # leaves room for subnormal pivots
    for k in w.range(0, w.rows):
        pivot = packed(k, k)
        total[()] *= select(pivots(k).eq(w.number(k)), pivot, -pivot) * two_to(-exponent(pivot))
        power[()] += exponent(pivot)
    return total[()] * two_to(-exponent(total[()])), power[()] + exponent(total[()])


def _det(w: Workspace, a: Elements) -> Outcome:
    total, power = _diagonal_product(w, *_lu(w, a).results)
    power = at_most(at_least(power, -2044), 2044)
    return Outcome([lambda: total * two_to(power >> 1) * two_to(power - (power >> 1)) + 0.0])


def _slogdet(w: Workspace, packed: Elements, pivots: Elements) -> Outcome:
    total, power = _diagonal_product(w, packed, pivots)
    near = at_most(at_least(power, -64), 64)  # taken in before the logarithm, which near 1 would else cancel
    log = fma((power - near).cast(int32).cast(float64), LOG_2, exp_log.log(abs(total) * two_to(near)))
    return Outcome([lambda: select(total > 0, 1, select(total < 0, -1, abs(total))), lambda: log])


def _substitute(w: Workspace, a: Elements, x: Local, is_singular: Local, part: str) -> None:
    n, is_lower = w.rows, part.endswith("lower")
    for k in w.range(0, n) if is_lower else w.down(0, n):
        known = x[k]
        if not part.startswith("unit"):
            is_singular[()] |= (pivot := a(k, k)).eq(0)
            x[k] = known = known / pivot
        for i in w.range(k + 1, n) if is_lower else w.range(0, k):
            x[i] = fma(-known, a(i, k), x[i])


def _solve_triangular(w: Workspace, a: Elements, b: Elements, part: str) -> Outcome:
    x, is_singular = w.copy(b, w.rows), w.cell(w.code.literal(False, bool_))
    _substitute(w, a, x, is_singular, part)
    return Outcome([lambda i: x[i]], is_singular[()])


def _lu_solve(w: Workspace, packed: Elements, pivots: Elements, b: Elements, transposed: bool) -> Outcome:
    x, is_singular = w.copy(b, w.rows), w.cell(w.code.literal(False, bool_))
    for k in () if transposed else w.range(0, w.rows):
        w.swap(x, k, pivots(k))
    for part in ("lower", "unit_upper") if transposed else ("unit_lower", "upper"):
        _substitute(w, (lambda i, j: packed(j, i)) if transposed else packed, x, is_singular, part)
    for k in w.down(0, w.rows) if transposed else ():
        w.swap(x, k, pivots(k))
    return Outcome([lambda i: x[i]], is_singular[()])


CHOLESKY, LU = Algorithm(_cholesky, 0.2), Algorithm(_lu, 0.4)
DET, SLOGDET = Algorithm(_det, 0.4), Algorithm(_slogdet, 0.1)
SOLVE_TRIANGULAR, LU_SOLVE = Algorithm(_solve_triangular, 0.5, True), Algorithm(_lu_solve, 1, True)
