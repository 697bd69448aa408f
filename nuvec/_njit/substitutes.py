"""Plain loops that stand in for NumPy's larger functions. They are read like a user's code."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.extending import register_jitable


@register_jitable  # type: ignore[untyped-decorator]
def _eliminate(a: Any, x: Any) -> tuple[float, Any]:
    """Gauss's elimination with row exchanges. It solves into `x`, and gives their sign and the triangle."""
    n, sign, u = a.shape[0], 1.0, a.copy()
    if a.shape[1] != n or x.shape[0] != n:
        raise ValueError("the matrix is not square, or does not fit the right-hand side")
    for k in range(n):
        pivot = k
        for i in range(k + 1, n):
            if abs(u[i, k]) > abs(u[pivot, k]):
                pivot = i
        if pivot != k:
            sign = -sign
            for j in range(n):
                u[k, j], u[pivot, j] = u[pivot, j], u[k, j]
            for j in range(x.shape[1]):
                x[k, j], x[pivot, j] = x[pivot, j], x[k, j]
        for i in range(k + 1, n):
            factor = u[i, k] / u[k, k]
            for j in range(k + 1, n):
                u[i, j] -= factor * u[k, j]
            for j in range(x.shape[1]):
                x[i, j] -= factor * x[k, j]
    for k in range(n - 1, -1, -1):
        for j in range(x.shape[1]):
            x[k, j] /= u[k, k]
            for i in range(k):
                x[i, j] -= u[i, k] * x[k, j]
    return sign, u


def solve(a: Any, b: Any) -> Any:
    x = b.copy()
    _eliminate(a, x.reshape(len(x), -1))
    return x


def inv(a: Any) -> Any:
    x = np.eye(len(a), dtype=a.dtype)
    _eliminate(a, x)
    return x


def det(a: Any) -> float:
    result, u = _eliminate(a, np.empty((len(a), 0), a.dtype))
    for k in range(len(a)):
        result *= u[k, k]
    return result  # type: ignore[no-any-return]


def slogdet(a: Any) -> tuple[float, float]:
    (sign, u), total = _eliminate(a, np.empty((len(a), 0), a.dtype)), 0.0
    for k in range(len(a)):
        sign, total = sign * np.sign(u[k, k]), total + np.log(abs(u[k, k]))
    return sign, total


def cholesky(a: Any) -> Any:
    lower = np.zeros(a.shape, a.dtype)
    for i in range(len(a)):
        for j in range(i + 1):
            rest = a[i, j]
            for k in range(j):
                rest -= lower[i, k] * lower[j, k]
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
    return lower


@register_jitable  # type: ignore[untyped-decorator]
def _interpolated(x: float, xp: Any, fp: Any) -> Any:
    low, high = 0, len(xp) - 1
    if high < 0 or len(fp) != len(xp):
        raise ValueError("xp and fp must have one length, which is not zero")
    if x < xp[low]:
        return fp[low]
    if x >= xp[high]:
        return fp[high]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if xp[middle] <= x else (low, middle)
    return fp[low] + (fp[high] - fp[low]) / (xp[high] - xp[low]) * (x - xp[low])


def interp_one(x: float, xp: Any, fp: Any) -> Any:
    return _interpolated(x, xp, fp)


def interp(x: Any, xp: Any, fp: Any) -> Any:
    out = np.empty(x.shape)
    for index in np.ndindex(x.shape):
        out[index] = _interpolated(x[index], xp, fp)
    return out


def sort(a: Any) -> Any:
    return a[np.argsort(a)]


def median(a: Any) -> Any:
    flat = a.flatten()
    order = np.argsort(flat)
    return (flat[order[(len(flat) - 1) // 2]] + flat[order[len(flat) // 2]]) / 2


def cross(a: Any, b: Any) -> Any:
    (p, q, r), (x, y, z) = a, b
    return np.array((q * z - r * y, r * x - p * z, p * y - q * x))


def trapezoid(y: Any, x: Any = None, dx: float = 1.0) -> float:
    total = 0.0
    for i in range(1, len(y)):
        total += (y[i - 1] + y[i]) / 2 * (dx if x is None else x[i] - x[i - 1])
    return total


def convolve(a: Any, v: Any) -> Any:
    out = np.zeros(len(a) + len(v) - 1)
    for k in range(len(v)):
        for i in range(len(a)):
            out[i + k] += a[i] * v[k]
    return out


def average(a: Any, *, weights: Any = None) -> Any:
    return a.mean() if weights is None else (a * weights).sum() / weights.sum()


def nansum(a: Any) -> Any:
    return np.where(np.isnan(a), 0, a).sum()


def nanmean(a: Any) -> Any:
    return np.nansum(a) / (~np.isnan(a)).sum()


# By NumPy's name and the rank of the first argument.
SUBSTITUTES: dict[tuple[str, int], Any] = {(f"linalg.{f.__name__}", 2): f for f in (solve, inv, det, slogdet, cholesky)}
SUBSTITUTES |= {("interp", 0): interp_one, ("interp", 1): interp, ("interp", 2): interp, ("sort", 1): sort}
SUBSTITUTES |= {("median", 1): median, ("median", 2): median, ("cross", 1): cross, ("convolve", 1): convolve}
SUBSTITUTES |= {("trapezoid", 1): trapezoid, ("trapz", 1): trapezoid}
SUBSTITUTES |= {(f.__name__, rank): f for f in (average, nansum, nanmean) for rank in (1, 2)}
