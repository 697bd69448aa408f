"""Regenerates nuvec/_core/scalar/coefficients.py. Needs mpmath: `python tests/tools/fit_coefficients.py`."""

import textwrap
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 90
TARGET = Path(__file__).parents[2] / "nuvec" / "_core" / "scalar" / "coefficients.py"
PRECISION = {"float32": 24, "float64": 53}
NODES = 200
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)
TWO_OVER_PI_WORDS = 19  # 64 bits each: enough for the largest float64 and a window of three words


class Fit(NamedTuple):
    """A polynomial close to `target` on [low, high]. `weight` turns its error into the result's relative error."""

    meaning: str
    target: Callable
    weight: Callable
    low: float
    high: float
    terms: int


def rounded(value, precision):
    with mp.workprec(precision):
        return +value


def split(value, precision, parts):
    """Floats of falling size whose sum is close to `value`."""
    words = []
    for _ in range(parts):
        words.append(rounded(value - sum(words), precision))
    return words


def minimax_step(basis, residual):
    """Lawson's reweighted least squares: the combination of columns with the smallest largest error."""
    emphasis = np.ones(len(residual))
    for _ in range(200):
        root = np.sqrt(emphasis)
        step = np.linalg.lstsq(basis * root[:, None], residual * root, rcond=None)[0]
        emphasis *= np.abs(residual - basis @ step)
        emphasis /= emphasis.max()
    return step


def solve(fit, precision):
    """The coefficients, constant term first, and their largest weighted error."""
    middle, radius = (mp.mpf(fit.high) + fit.low) / 2, (mp.mpf(fit.high) - fit.low) / 2
    nodes = [middle + radius * mp.cospi(mp.mpf(2 * k + 1) / (2 * NODES)) for k in range(NODES)]
    weights = [fit.weight(t) for t in nodes]
    wanted = mp.matrix([w * fit.target(t) for t, w in zip(nodes, weights, strict=True)])
    powers = mp.matrix([[w * t**k for k in reversed(range(fit.terms))] for t, w in zip(nodes, weights, strict=True)])

    # In an orthonormal basis, the step from least squares to minimax is small enough for float64.
    basis, triangle = mp.qr(powers, mode="skinny")
    best = basis.T * wanted
    residual = np.array((wanted - basis * best).tolist(), float)[:, 0]
    best += mp.matrix(minimax_step(np.array(basis.tolist(), float), residual).tolist())

    # Rounding during back substitution lets the higher terms make up for the rounding of the lower ones.
    result = mp.zeros(fit.terms, 1)
    for row in reversed(range(fit.terms)):
        known = (triangle[row, :] * result)[0]
        result[row] = rounded((best[row] - known) / triangle[row, row], precision)
    return list(result)[::-1], mp.norm(wanted - powers * result, mp.inf)


def erfinv_ratio(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def stirling_rest(x):
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def scaled_erfc(t):
    x = 3 * t / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)


def far_erfinv_ratio(logarithm):
    """erfinv(x) / sqrt(w) from log(w), where x is too close to 1 to be written down."""
    w = mp.exp(logarithm)
    rest = -w - mp.log(1 + mp.sqrt(-mp.expm1(-w)))  # log(1 - x)
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - rest, mp.sqrt(w)) / mp.sqrt(w)


@cache
def hankel(order, x):
    """P + iQ of Hankel's expansion."""
    return mp.hankel1(order, x) * mp.sqrt(mp.pi * x / 2) * mp.expj((2 * order + 1) * mp.pi / 4 - x)


def bessel_fits(n, pick):
    front = ("", "x/2 ")[n]

    def series(sign, z):
        return mp.hyp0f1(n + 1, sign * z / 4)

    def wave(z):
        return hankel(n, 1 / mp.sqrt(z)) / mp.sqrt(mp.pi)

    return {
        f"I{n}": Fit(
            f"I{n}(x) = {front}(1 + x^2 P(x^2))",
            lambda z: (series(1, z) - 1) / z,
            lambda z: z / series(1, z),
            0,
            81,
            pick(10, 16),
        ),
        f"I{n}_TAIL": Fit(
            f"I{n}(x) = exp(x) P(1/x - 1/18) / sqrt(x)",
            lambda t: mp.besseli(n, x := 1 / (t + 1 / 18)) * mp.exp(-x) * mp.sqrt(x),
            lambda t: 2.5,
            -1 / 18,
            1 / 18,
            pick(6, 23),
        ),
        f"J{n}": Fit(
            f"J{n}(x) = {front}(1 + x^2 P(x^2 - 16))",
            lambda t: (series(-1, t + 16) - 1) / (t + 16),
            lambda t: t + 16,
            -16,
            9,
            pick(8, 14),
        ),
        f"J{n}_P": Fit(
            f"Hankel's P for J{n}(x), over sqrt(pi): P(1/x^2)",
            lambda z: wave(z).real,
            lambda z: 2,
            0,
            0.04,
            pick(6, 18),
        ),
        f"J{n}_Q": Fit(
            f"Hankel's Q for J{n}(x), over sqrt(pi): P(1/x^2) / x",
            lambda z: wave(z).imag / mp.sqrt(z),
            lambda z: 2 * mp.sqrt(z),
            0,
            0.04,
            pick(4, 17),
        ),
    }


def fits(dtype):
    def pick(single, double):
        return single if dtype == "float32" else double

    def of_root(function):
        return lambda z: function(mp.sqrt(z))

    def atanh_rest(s):
        return (2 * mp.atanh(s) - 2 * s) / s**3

    half_ln2, largest_s, largest_angle = 0.3467, 0.1716, 0.795
    erf_floor = mp.ldexp(1, 4 - PRECISION[dtype])  # keeps the fit tame where erfc hardly matters
    tail_centre = pick(3, 4.25)
    return {
        "EXP": Fit(
            "exp(r) = 1 + r + r^2 P(r)",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2 / mp.exp(r),
            -half_ln2,
            half_ln2,
            pick(5, 10),
        ),
        "EXPM1": Fit(
            "expm1(r) = r + r^2 P(r)",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: abs(r**2 / mp.expm1(r)),
            -half_ln2,
            half_ln2,
            pick(6, 11),
        ),
        "TANH": Fit(
            "tanh(r) = r + r^3 P(r^2)",
            of_root(lambda r: (mp.tanh(r) - r) / r**3),
            of_root(lambda r: r**3 / mp.tanh(r)),
            0,
            pick(0.19, 0.18) ** 2,
            pick(3, 6),
        ),
        "LOG": Fit(
            "log(1 + f) = f + f^2 P(f)",
            lambda f: (mp.log1p(f) - f) / f**2,
            lambda f: abs(f**2 / mp.log1p(f)),
            -0.293,
            0.4143,
            pick(9, 21),
        ),
        "ATANH": Fit(
            "2 atanh(s) = 2 s + s^3 (2/3 + s^2 P(s^2))",
            of_root(lambda s: (atanh_rest(s) - mp.mpf(2) / 3) / s**2),
            lambda z: z**2 / 2,
            0,
            largest_s**2,
            pick(3, 8),
        ),
        "SIN": Fit(
            "sin(r) = r + r^3 P(r^2)",
            of_root(lambda r: (mp.sin(r) - r) / r**3),
            of_root(lambda r: r**3 / mp.sin(r)),
            0,
            largest_angle**2,
            pick(3, 6),
        ),
        "COS": Fit(
            "cos(r) = 1 + r^2 P(r^2)",
            of_root(lambda r: (mp.cos(r) - 1) / r**2),
            of_root(lambda r: r**2 / mp.cos(r)),
            0,
            largest_angle**2,
            pick(4, 7),
        ),
        "ERF_CENTRE": Fit(
            "erf(x) = x + x P(x^2)",
            of_root(lambda x: mp.erf(x) / x - 1),
            of_root(lambda x: x / mp.erf(x)),
            0,
            1,
            pick(7, 13),
        ),
        "ERF_TAIL": Fit(
            "erf(1 + t) = 1 - exp(P(t))",
            lambda t: mp.log(mp.erfc(1 + t)),
            lambda t: mp.erfc(1 + t) + erf_floor,
            0,
            pick(3, 5),
            pick(8, 19),
        ),
        "ERFINV_CENTRE": Fit(
            "erfinv(x) = x (sqrt(pi)/2 + w P(w - 3)), with w = -log(1 - x^2)",
            lambda t: (erfinv_ratio(t + 3) - mp.sqrt(mp.pi) / 2) / (t + 3),
            lambda t: (t + 3) / erfinv_ratio(t + 3),
            -3,
            3.25,
            pick(10, 24),
        ),
        "ERFINV_TAIL": Fit(
            f"erfinv(x) = s + P(s - {tail_centre}), with s = sqrt(w)",
            lambda t: mp.erfinv(mp.sqrt(-mp.expm1(-((t + tail_centre) ** 2)))) - (t + tail_centre),
            lambda t: 1 / (t + tail_centre),
            2.49 - tail_centre,
            pick(4, 6.01) - tail_centre,
            pick(8, 28),
        ),
        "EXP2": Fit("2^r = 1 + r P(r)", lambda r: (2**r - 1) / r, lambda r: abs(r) / 2**r, -0.5, 0.5, pick(6, 11)),
        "TAN": Fit(
            "tan(r) = r + r^3 P(r^2)",
            of_root(lambda r: (mp.tan(r) - r) / r**3),
            of_root(lambda r: r**3 / mp.tan(r)),
            0,
            largest_angle**2,
            pick(7, 15),
        ),
        "ASIN": Fit(
            "asin(t) = t + t^3 P(t^2)",
            of_root(lambda t: (mp.asin(t) - t) / t**3),
            of_root(lambda t: t**3 / mp.asin(t)),
            0,
            0.25,
            pick(5, 12),
        ),
        "ATAN": Fit(
            "atan(t) = t + t^3 P(t^2)",
            of_root(lambda t: (mp.atan(t) - t) / t**3),
            of_root(lambda t: t**3 / mp.atan(t)),
            0,
            1,
            pick(9, 20),
        ),
        "ERFC": Fit(
            "erfc(x) = exp(-x^2) (1 + t P(t - 1/2)) / (1 + 2 x), with t = x / (x + 3)",
            lambda t: (scaled_erfc(t + 0.5) - 1) / (t + 0.5),
            lambda t: t + 0.5,
            -0.5,
            pick(0.275, 0.402),
            pick(10, 23),
        ),
        "LGAMMA": Fit(
            "lgamma(z) = (z - 1) (z - 2) P(z - 7/4)",
            lambda t: mp.loggamma(t + 1.75) / ((t + 0.75) * (t - 0.25)),
            lambda t: (t + 0.75) * (t - 0.25) / mp.loggamma(t + 1.75),
            -0.75,
            0.75,
            pick(11, 24),
        ),
        "LGAMMA_TAIL": Fit(
            "lgamma(x) = (x - 1/2) log(x) - x + log(2 pi)/2 + P(1/x^2) / x",
            of_root(lambda r: stirling_rest(1 / r) / r),
            of_root(lambda r: r / 2),
            0,
            4.5**-2,
            pick(2, 7),
        ),
        "DIGAMMA": Fit(
            "digamma(z) = (z - root) P(z - 7/4)",
            lambda t: mp.digamma(t + 1.75) / (t + 1.75 - DIGAMMA_ROOT),
            lambda t: (t + 1.75 - DIGAMMA_ROOT) / mp.digamma(t + 1.75),
            -0.75,
            0.75,
            pick(12, 26),
        ),
        "DIGAMMA_TAIL": Fit(
            "digamma(x) = log(x) - 1/(2 x) + P(1/x^2) / x^2",
            of_root(lambda r: (mp.digamma(1 / r) + mp.log(r) + r / 2) / r**2),
            lambda z: z,
            0,
            4.5**-2,
            pick(3, 8),
        ),
        "ERFCX": Fit(  # as ERFC, but up to infinity, and close enough to be differentiated
            "erfcx(x) = (1 + t P(t - 1/2)) / (1 + 2 x), with t = x / (x + 3)",
            lambda t: (scaled_erfc(t + 0.5) - 1) / (t + 0.5),
            lambda t: t + 0.5,
            -0.5,
            0.5,
            pick(11, 28),
        ),
        "ERFINV_FAR": Fit(
            f"erfinv(x) = sqrt(w) (1 + P(log(w) - {pick(3.75, 5)}))",
            lambda t: far_erfinv_ratio(t + pick(3.75, 5)) - 1,
            lambda t: 1,
            pick(-0.98, -1.42),
            pick(0.89, 1.62),
            pick(7, 19),
        ),
        **bessel_fits(0, pick),
        **bessel_fits(1, pick),
    }


# For float32 results that are computed in float64.
GUARDED_FITS = {
    "GUARDED_EXP2": Fit("2^r = P(r)", lambda r: 2**r, lambda r: 2**-r, -0.5, 0.5, 8),
    "GUARDED_LOG1P": Fit("log(1 + u) = u P(u)", lambda u: mp.log1p(u) / u, lambda u: u / mp.log1p(u), 0, 1, 13),
}


def table(name, meanings, rows):
    lines = ["", *(f"# {meaning}" for meaning in dict.fromkeys(meanings)), f"{name}: Table = {{"]
    for dtype, (values, remark) in rows.items():
        numbers = ", ".join(str(getattr(np, dtype)(float(value))) for value in values) + "," * (len(values) == 1)
        text = f"{dtype}: ({numbers}),{remark.replace(' ', '_')}"  # the remark stays in one piece
        wrapped = textwrap.wrap(text, 120, initial_indent=" " * 4, subsequent_indent=" " * 14, break_on_hyphens=False)
        lines += [line.replace("_", " ") for line in wrapped]
    return [*lines, "}"]


def main():
    lines = [
        '"""Written by tests/tools/fit_coefficients.py; do not edit. Polynomials list their constant term first."""',
        "",
        "from typing import TypeAlias",
        "",
        "from nuvec._core.base.dtypes import DType, float32, float64",
        "",
        "Table: TypeAlias = dict[DType, tuple[float, ...]]",
        "",
        "# fmt: off",
    ]
    for name, meaning, value, parts in (
        ("LN2", "log(2)", mp.log(2), 2),
        ("TWO_THIRDS", "2/3", mp.mpf(2) / 3, 2),
        ("HALF_PI", "pi/2", mp.pi / 2, 3),
        ("LOG2_OF_E", "1/log(2)", 1 / mp.log(2), 2),
        ("LOG10_OF_E", "1/log(10)", 1 / mp.log(10), 2),
        ("LOG10_OF_2", "log10(2)", mp.log10(2), 2),
        ("DIGAMMA_ROOT", "The positive root of digamma", DIGAMMA_ROOT, 2),
        ("ERFINV_SLOPE_REST", "sqrt(pi)/2 - 7/8", mp.sqrt(mp.pi) / 2 - 0.875, 1),
    ):
        rows = {dtype: (split(value, precision, parts), "") for dtype, precision in PRECISION.items()}
        lines += table(name, [f"{meaning} as a sum" if parts > 1 else meaning], rows)

    wanted = {name: {dtype: fits(dtype)[name] for dtype in PRECISION} for name in fits("float32")}
    for name, by_dtype in (wanted | {name: {"float64": fit} for name, fit in GUARDED_FITS.items()}).items():
        rows = {}
        for dtype, fit in by_dtype.items():
            coefficients, error = solve(fit, PRECISION[dtype])
            rows[dtype] = coefficients, f"  # relative error 2^{float(mp.log(error, 2)):.1f}"
        lines += table(name, [fit.meaning for fit in by_dtype.values()], rows)

    bits = 64 * TWO_OVER_PI_WORDS
    with mp.workprec(bits + 64):
        digits = f"{int(mp.ldexp(2 / mp.pi, bits)):x}"
    lines += ["", "# The hexadecimal digits of 2/pi after the point", "TWO_OVER_PI_DIGITS = ("]
    lines += [f'    "{digits[start : start + 80]}"' for start in range(0, len(digits), 80)]
    TARGET.write_text("\n".join([*lines, ")", ""]))


if __name__ == "__main__":
    main()
