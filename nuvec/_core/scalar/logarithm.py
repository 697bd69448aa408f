"""Recipes for logarithms."""

from __future__ import annotations

import math

from nuvec._core.base.dtypes import DType, int32, to_bits
from nuvec._core.scalar.code import Scalar, fma, rarely, select
from nuvec._core.scalar.coefficients import ATANH, LN2, LOG, LOG2_OF_E, LOG10_OF_2, LOG10_OF_E, TWO_THIRDS
from nuvec._core.scalar.float_tools import FORMATS, bits_of, exact_product, ordered_sum, polynomial, power_of_two


def log(x: Scalar) -> Scalar:
    exponent, mantissa = _split(_normalised_bits(x), x.dtype)
    return _with_log_limits(x, _log_of_parts(exponent, mantissa - 1))


def log2(x: Scalar) -> Scalar:
    exponent, mantissa = _split(_normalised_bits(x), x.dtype)
    return _with_log_limits(x, exponent.cast(x.dtype) + _scaled_log1p(mantissa - 1, LOG2_OF_E[x.dtype]))


def log10(x: Scalar) -> Scalar:
    exponent, mantissa = _split(_normalised_bits(x), x.dtype)
    e, (high, low) = exponent.cast(x.dtype), LOG10_OF_2[x.dtype]
    return _with_log_limits(x, fma(e, high, _scaled_log1p(mantissa - 1, LOG10_OF_E[x.dtype], e * low)))


def _scaled_log1p(f: Scalar, factor: tuple[float, ...], addend: Scalar | None = None) -> Scalar:
    """factor log(1 + f) + addend, where the factor is a sum of two floats."""
    high, low = factor
    slope = fma(f * high, polynomial(f, LOG[f.dtype]), low)
    return fma(f, high, f * slope if addend is None else fma(f, slope, addend))


def log_of_sum(high: Scalar, low: Scalar) -> Scalar:
    """log(high + low), for a positive `high` well inside the range of floats and a `low` of a few last places."""
    form = FORMATS[high.dtype]
    exponent, mantissa = _split(bits_of(high), high.dtype)
    f, scale = mantissa - 1, power_of_two(form.bias - exponent.cast(form.signed), high.dtype)
    return _log_of_parts(exponent, f, low * scale * fma(f, f - 1, 1))


def log_of_normal(x: Scalar) -> Scalar:
    """A shorter, slightly less accurate log, for positive normal floats only."""
    exponent, mantissa = _split(bits_of(x), x.dtype)
    f = mantissa - 1
    return fma(f * f, polynomial(f, LOG[x.dtype]), fma(exponent.cast(x.dtype), LN2[x.dtype][0], f))


def log1p(x: Scalar) -> Scalar:
    form, total = FORMATS[x.dtype], 1 + x
    exponent, mantissa = _split(bits_of(total), x.dtype)
    # Taking f from x keeps the bits that 1 + x rounds away.
    scale = power_of_two(form.bias - exponent.cast(form.signed), x.dtype)
    f = select(x < 2.0**60, fma(x, scale, scale - 1), mantissa - 1)
    return _with_log_limits(total, select(x.eq(0), x, _log_of_parts(exponent, f)))


def _normalised_bits(x: Scalar) -> Scalar:
    """The bits of a positive float. Those of a subnormal get a leading one and an exponent field below 1."""
    form = FORMATS[x.dtype]

    def normalise(tiny: Scalar) -> Scalar:
        return bits_of(tiny * 2.0**form.fraction_bits) - (form.fraction_bits << form.fraction_bits)

    return rarely(x < 2.0 ** (1 - form.bias), normalise, [x], bits_of(x))


def _split(bits: Scalar, dtype: DType) -> tuple[Scalar, Scalar]:
    """An int32 e and a float m between sqrt(1/2) and sqrt(2), such that `bits` spell m 2^e."""
    places = FORMATS[dtype].fraction_bits
    exponent = (bits - to_bits(math.sqrt(0.5), dtype)) >> places
    return exponent.cast(int32), (bits - (exponent << places)).bitcast(dtype)


def _log_of_parts(exponent: Scalar, f: Scalar, addend: Scalar | None = None) -> Scalar:
    """log(2^exponent (1 + f)) + addend."""
    high, low = LN2[f.dtype]
    e = exponent.cast(f.dtype)
    head = fma(e, high, f)
    error = fma(e, low, fma(e, high, -head) + f)
    return head + fma(f * f, polynomial(f, LOG[f.dtype]), error if addend is None else error + addend)


def _with_log_limits(x: Scalar, usual: Scalar) -> Scalar:
    def limit(x: Scalar) -> Scalar:
        return select(x.eq(0), -math.inf, select(x < 0, math.nan, x))

    return rarely(~((x > 0) & (x < math.inf)), limit, [x], usual)


def double_word_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """log(x) as a sum of two floats, from log(m) = 2 atanh(s) with s = (m - 1) / (m + 1)."""
    exponent, mantissa = _split(_normalised_bits(x), x.dtype)
    f, reciprocal = mantissa - 1, 1 / (mantissa + 1)
    s = f * reciprocal
    return log_of_ratio(exponent.cast(x.dtype), s, fma(-s, f, fma(s, -2, f)) * reciprocal)


def log_of_ratio(e: Scalar, s: Scalar, s_low: Scalar) -> tuple[Scalar, Scalar]:
    """log(2^e (1 + s) / (1 - s)) as a sum of two floats, for |s| up to 3 - 2 sqrt(2)."""
    square, square_low = exact_product(s, s)
    square_low = fma(s + s, s_low, square_low)
    cube, cube_low = exact_product(square, s)
    cube_low = fma(square, s_low, fma(square_low, s, cube_low))

    thirds, thirds_low = TWO_THIRDS[s.dtype]
    series = polynomial(square, ATANH[s.dtype])
    factor = fma(square, series, thirds)
    factor_low = fma(square, series, thirds - factor) + fma(square_low, series, thirds_low)
    term, term_low = exact_product(cube, factor)
    term_low = fma(cube, factor_low, fma(cube_low, factor, term_low))

    ln2_high, ln2_low = LN2[s.dtype]
    whole, whole_low = exact_product(e, ln2_high)
    partial, first_error = ordered_sum(whole, s + s)
    total, second_error = ordered_sum(partial, term)
    return total, (fma(e, ln2_low, whole_low) + fma(s_low, 2, term_low)) + (first_error + second_error)
