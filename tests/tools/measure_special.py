"""Prints the table of `nv.special` in docs/accuracy.md: `python tests/tools/measure_special.py [function ...]`.

The tests use the same samples and oracles, on fewer points.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

import nuvec as nv


class Case(NamedTuple):
    exact: Callable  # of mpmath's numbers
    limit: float  # in last places
    kinds: list  # functions of a generator and a size, which give the arguments
    scale: Callable = lambda y, *inputs: y  # the number in whose last place the error is measured
    function: Callable | None = None  # if the name says more


def between(low, high):
    return lambda rng, size: [rng.uniform(low, high, size)]


def powers(low, high, sign=1):
    """Of ten. Those that float32 cannot hold are left out for it."""
    return lambda rng, size: [sign * 10 ** rng.uniform(low, high, size)]


def together(*kinds):
    return lambda rng, size: [x for kind in kinds for x in kind(rng, size)]


def near_the_mean(*shapes):
    """The shapes of a gamma or beta distribution, and a point a few or many standard deviations from its mean."""

    def draw(rng, size):
        a, *b = parameters = together(*shapes)(rng, size)
        deviations = rng.normal(size=size) * rng.choice([0.5, 2, 8], size)
        step = np.exp(np.clip(deviations * np.sqrt(sum(1 / x for x in parameters)), -30, 3))
        return [*parameters, a * step / (a * step + b[0]) if b else a * step]

    return draw


def _with_complement(lower):
    """Both tails. One that is the difference from 1 is worked out again with more digits, until some are left."""
    extra = 10
    while True:
        with mp.extradps(extra):
            value = lower()
            if 1 - value > mp.mpf(10) ** (5 - extra) or extra > 400:
                return value, 1 - value
        extra *= 4


def gamma_tails(a, x):
    if x > a + 50 * mp.sqrt(a) + 50:
        upper = mp.gammainc(a, x, regularized=True)
        return 1 - upper, upper
    series = {"maxterms": 10**7, "force_series": True}
    return _with_complement(lambda: x**a * mp.exp(-x) * mp.rgamma(a + 1) * mp.hyp1f1(1, a + 1, x, **series))


def beta_tails(a, b, x):
    if x > 0.5:
        return beta_tails(b, a, 1 - x)[::-1]
    with mp.extradps(int(mp.log10(1 + a + b))):
        return _with_complement(
            lambda: x**a * (1 - x) ** b / (a * mp.beta(a, b)) * mp.hyp2f1(a + b, 1, a + 1, x, maxterms=10**7)
        )


def erfcx(x):
    return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi) if x > 1e3 else mp.erfc(x) * mp.exp(x * x)


def log_ndtr(x):
    return mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2


def ndtri(p):
    if p > 0.5:
        return -ndtri(1 - p)
    return mp.findroot(lambda x: log_ndtr(x) - mp.log(p), 0.5 - mp.sqrt(-2 * mp.log(p)), tol=1e-50)


def betaln(a, b):
    with mp.extradps(int(mp.log10(1 + abs(a) + abs(b)))):
        return mp.log(abs(mp.beta(a, b)))


def beta(a, b):
    return mp.exp(betaln(a, b)) * mp.sign(mp.rgamma(a) * mp.rgamma(b) * mp.rgamma(a + b))


def envelope(y, x):
    return max(abs(y), mp.sqrt(2 / mp.pi / abs(x))) if abs(x) > 2 else y


def by_its_logarithm(y, *inputs):
    """An exponential multiplies the error of its argument, and so does the function that of its parameters."""
    return y * max(1, abs(mp.log(abs(y)))) if y else y


SMALL, HUGE = powers(-30, 0), powers(0, 30)
MODIFIED = [between(-12, 12), between(0, 91), between(700, 713.9), SMALL]
WAVES = [between(-6, 6), between(4, 40), SMALL, HUGE, powers(30, 300)]
BETA = [together(*pair) for pair in [[between(0, 10)] * 2, [powers(-3, 3)] * 2, [powers(-3, 1), HUGE], [HUGE] * 2]]
TINY, MIDDLE, LARGE = powers(-12, 0), powers(-0.5, 2.6), powers(2.4, 5)
GAMMA_TAILS = [*map(near_the_mean, (MIDDLE, LARGE)), together(TINY, powers(-3, 1)), together(*[between(0, 4)] * 2)]
BETA_TAILS = [
    *(near_the_mean(*pair) for pair in [(MIDDLE, MIDDLE), (LARGE, LARGE), (MIDDLE, HUGE), (LARGE, powers(5, 12))]),
    *(together(*pair, between(0, 1)) for pair in [(TINY, TINY), (MIDDLE, TINY), [between(0, 4)] * 2]),
]
CASES = {
    "erfcx": Case(erfcx, 4, [between(-3, 3), between(-27, 30), HUGE, powers(30, 308)]),
    "ndtr": Case(mp.ncdf, 5, [between(-3, 3), between(-15, 9), between(-39, 0)]),
    "log_ndtr": Case(log_ndtr, 5, [between(-3, 3), between(-15, 15), between(-50, 39), powers(0, 18, -1)]),
    "ndtri": Case(ndtri, 5, [between(0, 1), between(0.999, 1), powers(-45, 0), powers(-323, 0)]),
    "logit": Case(lambda p: mp.log(p / (1 - p)), 3, [between(0, 1), between(0.499, 0.501), powers(-323, 0), SMALL]),
    "expit": Case(mp.sigmoid, 2, [between(-3, 3), between(-110, 20), between(-750, 40)]),
    "gamma": Case(mp.gamma, 6, [between(-6, 6), between(-40, 36), between(-180, 172), SMALL, powers(-30, 0, -1)]),
    "betaln": Case(betaln, 40, BETA, lambda y, a, b: max(abs(y), 1)),
    "beta": Case(
        beta,
        40,
        BETA[:3],
        by_its_logarithm,
    ),
    "gammainc": Case(lambda a, x: gamma_tails(a, x)[0], 40, GAMMA_TAILS, by_its_logarithm),
    "gammaincc": Case(lambda a, x: gamma_tails(a, x)[1], 40, GAMMA_TAILS, by_its_logarithm),
    "betainc": Case(lambda a, b, x: beta_tails(a, b, x)[0], 60, BETA_TAILS, by_its_logarithm),
    "i0": Case(lambda x: mp.besseli(0, x), 6, MODIFIED),
    "i1": Case(lambda x: mp.besseli(1, x), 6, MODIFIED),
    "i0e": Case(lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), 6, [*MODIFIED, HUGE]),
    "i1e": Case(lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), 6, [*MODIFIED, HUGE]),
    "j0": Case(mp.j0, 8, WAVES, envelope),
    "j1": Case(mp.j1, 10, WAVES, envelope),
    "zeta(x, q)": Case(
        lambda s, q: mp.extradps(40)(mp.zeta)(s, q),
        12,
        [together(between(1, 12), powers(-3, 2)), together(between(1, 3), powers(0, 9))],
        function=nv.special.zeta,
    ),
    "zeta(x)": Case(mp.zeta, 60, [between(-1.9, 3), between(-60, 60)], by_its_logarithm, nv.special.zeta),
    "entr": Case(lambda x: -x * mp.log(x), 3, [between(0, 2), SMALL, HUGE]),
    "xlogy": Case(lambda x, y: x * mp.log(y), 3, [together(between(-9, 9), y) for y in (between(0, 2), SMALL, HUGE)]),
    "xlog1py": Case(lambda x, y: x * mp.log1p(y), 4, [together(between(-9, 9), y) for y in (between(-1, 1), SMALL)]),
    "multigammaln(a, 3)": Case(
        lambda a: 1.5 * mp.log(mp.pi) + sum(mp.loggamma(a - k / 2) for k in range(3)),
        6,
        [between(1, 9), powers(0.5, 30)],
        function=lambda a: nv.special.multigammaln(a, 3),
    ),
    "rel_entr": Case(
        lambda x, y: x * mp.log(x / y), 4, [together(*[between(0.9, 1)] * 2), together(*[powers(-30, 30)] * 2)]
    ),
}


def ours(name):
    return CASES[name].function or getattr(nv.special, name)


def samples(case, dtype, size):
    rng = np.random.default_rng(1)
    with np.errstate(over="ignore"):
        points = np.concatenate([kind(rng, size) for kind in case.kinds], 1).astype(dtype)
    return points[:, (np.isfinite(points) & (points != 0)).all(0)]


def errors(case, points, results):
    """In last places. A result that should overflow must do so."""
    info, found = np.finfo(results.dtype), []
    with mp.workdps(40):
        for point, result in zip(points.T.tolist(), results.tolist(), strict=True):
            exact = case.exact(*map(mp.mpf, point))
            if abs(exact) > float(info.max):
                found.append(0 if result == mp.sign(exact) * mp.inf else np.inf)
            else:
                size = max(abs(case.scale(exact, *point)), float(info.tiny))
                found.append(float(abs(result - exact) / mp.ldexp(1, mp.frexp(size)[1] - 1 - info.nmant)))
    return np.nan_to_num(found, nan=np.inf, posinf=np.inf)


def largest_error(name, dtype, size):
    """With the point that has it."""
    case = CASES[name]
    points = samples(case, dtype, size)
    found = errors(case, points, np.asarray(ours(name)(*points)))
    return found.max(), points[:, found.argmax()].tolist()


if __name__ == "__main__":
    print("| Function | float32 | float64 |\n|---|---|---|")
    for name in sys.argv[1:] or CASES:
        row = [f"{largest_error(name, dtype, 256)[0]:.1f}" for dtype in (np.float32, np.float64)]
        print(f"| `{name}` | {' | '.join(row)} |", flush=True)
