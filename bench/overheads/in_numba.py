"""What a call through `nv.njit` costs inside an `@njit` loop, beside the same function written for Numba."""

import timeit

import numba
import numpy as np

import nuvec as nv

_CALLS = 100_000
CASES = {  # for nuvec, for Numba, and the argument
    "a slope, of one number": (nv.grad(lambda x: x**3), lambda x: 3 * x * x, 0.5),
    "a sum of squares, of 8 numbers": (lambda x: (x * x).sum(), lambda x: (x * x).sum(), np.ones(8)),
    "the gradient of that, a new array": (nv.grad(lambda x: (x * x).sum()), lambda x: 2 * x, np.ones(8)),
}


def _nanoseconds(f, x):
    @numba.njit
    def repeat(x):
        total = 0.0
        for _ in range(_CALLS):
            total += np.sum(f(x))
        return total

    return repeat(x), min(timeit.repeat(lambda: repeat(x), number=1, repeat=7)) / _CALLS * 1e9


def table():
    yield "| A call in an `@njit` loop, ns | `nv.njit` | Written for Numba |\n|---|---:|---:|"
    for name, (f, by_hand, x) in CASES.items():
        (got, own), (wanted, other) = _nanoseconds(nv.njit(f, x), x), _nanoseconds(numba.njit(by_hand), x)
        assert got == wanted
        yield f"| {name} | {own:.0f} | {other:.0f} |"
