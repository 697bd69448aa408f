"""Prints the table of docs/accuracy.md: `python tests/tools/measure_accuracy.py [function ...]`.

The tests use the same samples and oracles, on fewer points.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
from scipy import special

import nuvec as nv

WIDE = {np.float32: np.float64, np.float64: np.longdouble}
ROOT_PI = np.sqrt(4 * np.arctan(np.longdouble(1)))


class Case(NamedTuple):
    oracle: Callable  # on arrays of the wider float
    limit: float  # in units of the last place
    ranges: tuple = ()  # that deserve dense sampling
    arity: int = 1
    is_positive: bool = False  # its error on negative numbers is absolute, not relative
    is_slow: bool = False  # its float64 oracle is mpmath


def long_double(value):
    mantissa, exponent = mp.frexp(value)
    return np.ldexp(np.longdouble(float(mantissa)) + float(mantissa - float(mantissa)), exponent)


def by_mpmath(in_double, exact):
    """SciPy where float64 is wide enough, and for infinities, zeros and NaN. Otherwise mpmath."""

    def oracle(*inputs):
        result = in_double(*(x.astype(np.float64) for x in inputs)).astype(inputs[0].dtype)
        if result.dtype != np.float64:
            with mp.workprec(200):
                for at in np.flatnonzero(np.isfinite(result) & (result != 0) & np.isfinite(inputs).all(0)):
                    result[at] = long_double(exact(*(mp.mpf(float(x[at])) for x in inputs)))
        return result

    return oracle


def erf_series(x):
    """A series of positive terms, for |x| up to 2."""
    term = total = x
    for k in range(1, 45):
        term = term * (2 * x * x) / (2 * k + 1)
        total = total + term
    return total * np.exp(-x * x) * 2 / ROOT_PI


def wide_erf(x):
    """SciPy has no long double erf. Beyond 2, its float64 erfc is exact enough."""
    result = np.copysign(1 - special.erfc(np.abs(x).astype(np.float64)).astype(x.dtype), x)
    small = np.abs(x) < 2
    result[small] = erf_series(x[small])
    return result


def wide_erfinv(x):
    """One Newton step from SciPy's float64 value."""
    result = special.erfinv(np.abs(x).astype(np.float64)).astype(x.dtype)
    inside = np.abs(x) < 1
    size, root = np.abs(x[inside]), result[inside]
    excess = np.where(root < 2, wide_erf(root) - size, (1 - size) - special.erfc(root.astype(np.float64)))
    result[inside] = root - excess * np.exp(root * root) * ROOT_PI / 2
    return np.copysign(result, x)


def wide_erfc(x):
    """SciPy gives 0 in place of the smallest subnormals."""
    rough = by_mpmath(lambda x: np.where((x > 26) & (x < 28), 1, special.erfc(x)), lambda x: mp.erfc(max(x, -9)))
    return special.erfc(x) if x.dtype == np.float64 else rough(x)


def wide_lgamma(x):
    """SciPy overflows on subnormals."""
    return np.where(np.abs(x) < 1e-300, -np.log(np.abs(x)), by_mpmath(special.gammaln, mp.loggamma)(x))


ANGLES = ((-7, 7), (-3e5, 3e5), (-3e12, 3e12))
LOGARITHMS = ((0.5, 2), (0, 100))
GROWTH = ((-1.2, 1.2), (-25, 25), (85, 90), (705, 711))
GAMMA = {"ranges": ((0, 2.5), (2, 9), (0, 200)), "is_positive": True, "is_slow": True}
CASES = {
    "exp": Case(np.exp, 1, ((-1, 1), (-110, 95), (-750, 715))),
    "exp2": Case(np.exp2, 1.5, ((-1, 1), (-152, 130), (-1080, 1030))),
    "expm1": Case(np.expm1, 1.5, ((-1, 1), (-45, 95), (700, 715))),
    "log": Case(np.log, 1, LOGARITHMS),
    "log2": Case(np.log2, 2, LOGARITHMS),
    "log10": Case(np.log10, 2, LOGARITHMS),
    "log1p": Case(np.log1p, 1.5, ((-1, 1), (0, 100))),
    "logaddexp": Case(
        by_mpmath(np.logaddexp, lambda a, b: max(a, b) + mp.log1p(mp.exp(max(-abs(a - b), -2000)))),
        2,
        ((-1.5, 0), (-4, 4), (-40, 1)),
        arity=2,
        is_slow=True,
    ),
    "power": Case(np.power, 1.5, ((0.5, 2), (0, 30), (0, 140)), arity=2),
    "hypot": Case(np.hypot, 1.5, ((-4, 4),), arity=2),
    "cbrt": Case(np.cbrt, 1, ((-9, 9),)),
    "sin": Case(np.sin, 1.5, ANGLES),
    "cos": Case(np.cos, 1.5, ANGLES),
    "tan": Case(np.tan, 2, ANGLES),
    "asin": Case(np.arcsin, 2, ((-1, 1), (0.4, 0.6))),
    "acos": Case(np.arccos, 2, ((-1, 1), (0.4, 0.6))),
    "atan": Case(np.arctan, 2, ((-2, 2), (0.8, 1.3), (-50, 50))),
    "atan2": Case(np.arctan2, 2, ((-4, 4), (1, 2)), arity=2),
    "sinh": Case(np.sinh, 2, GROWTH),
    "cosh": Case(np.cosh, 2, GROWTH),
    "tanh": Case(np.tanh, 1.5, ((-0.6, 0.6), (-3, 3), (-21, 21))),
    "asinh": Case(np.arcsinh, 2, ((-1, 1), (-0.01, 0.01), (-50, 50))),
    "acosh": Case(np.arccosh, 2, ((1, 1.01), (1, 2), (1, 50))),
    "atanh": Case(np.arctanh, 2, ((-1, 1), (-0.3, 0.3), (-0.01, 0.01))),
    "sigmoid": Case(lambda x: 1 / (1 + np.exp(-x)), 2, ((-5, 5), (-110, 20), (-750, 40))),
    "erf": Case(wide_erf, 1.5, ((-1.5, 1.5), (-7, 7))),
    "erfc": Case(wide_erfc, 4, ((-2, 2), (0, 11), (0, 28)), is_slow=True),
    "erfinv": Case(wide_erfinv, 3, ((-1, 1), (0.998, 1))),
    "lgamma": Case(wide_lgamma, 4, **GAMMA),
    "digamma": Case(by_mpmath(special.digamma, mp.digamma), 4, **GAMMA),
}


def any_floats(rng, dtype, size):
    """Uniform over bit patterns, with the NaNs made quiet."""
    x = np.frombuffer(rng.bytes(size * np.dtype(dtype).itemsize), dtype)
    return np.where(np.isnan(x), dtype(np.nan), x)


def samples(case, rng, dtype, size):
    """An array for each argument, with `size` points of each kind."""

    def draw():
        near_one = 1 + rng.choice([-1, 1], size) * 2 ** rng.uniform(-54, 0, size)
        any_scale = rng.normal(size=size) * 2 ** rng.uniform(-70, 70, size)
        dense = [rng.uniform(*bounds, size) for bounds in case.ranges]
        x = np.concatenate([any_floats(rng, dtype, size), near_one, -near_one, any_scale, *dense], dtype=dtype)
        return np.abs(x) if case.is_positive else x

    return [draw() for _ in range(case.arity)]


def errors(actual, exact):
    """In last places. Where the answer is NaN, infinite or a zero, anything but that very value is infinitely wrong."""
    info, nearest = np.finfo(actual.dtype), exact.astype(actual.dtype)
    last_place = np.ldexp(exact.dtype.type(1), np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    ordinary = np.isfinite(nearest) & (exact != 0)
    error = np.where(ordinary, np.abs(actual - exact) / last_place, np.where(actual == nearest, 0, np.inf))
    error = np.where((np.signbit(actual) == np.signbit(nearest)) & ~np.isnan(error), error, np.inf)
    return np.where(np.isnan(actual) & np.isnan(nearest), 0, error)


def largest_error(name, dtype, size=1 << 18):
    case = CASES[name]
    inputs = samples(case, np.random.default_rng(1), dtype, size >> 6 if case.is_slow and dtype is np.float64 else size)
    found = errors(np.asarray(getattr(nv, name)(*inputs)), case.oracle(*(x.astype(WIDE[dtype]) for x in inputs)))
    return f"{found.max():.2f}"


if __name__ == "__main__":
    np.seterr(all="ignore")
    print("| Function | float32 | float64 |\n|---|---|---|")
    for function in sys.argv[1:] or CASES:
        print(f"| `{function}` | {' | '.join(largest_error(function, dtype) for dtype in WIDE)} |", flush=True)
