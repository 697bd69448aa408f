"""Recipes for logarithms, exponentials, and what is made of both: sigmoid, power, cbrt and logaddexp."""

from __future__ import annotations

import math
from fractions import Fraction

from nuvec._core.base.dtypes import DType, float32, float64, int32, to_bits
from nuvec._core.scalar import coefficients as fitted
from nuvec._core.scalar.code import Scalar, fma, rarely, select
from nuvec._core.scalar.float_tools import (
    FORMATS,
    LOG_2,
    DoubleWord,
    at_least,
    at_most,
    bits_of,
    by_width,
    exact_product,
    exact_sum,
    flip_sign,
    ordered_sum,
    polynomial,
    power_of_two,
    sign_bit,
)


def log(x: Scalar) -> Scalar:
    exponent, mantissa = _split(_normalised_bits(x), x.dtype)
    return _with_log_limits(x, _log_of_parts(exponent, mantissa - 1))


def log2(x: Scalar) -> Scalar:
    exponent, mantissa = _split(_normalised_bits(x), x.dtype)
    return _with_log_limits(x, exponent.cast(x.dtype) + _scaled_log1p(mantissa - 1, fitted.LOG2_OF_E[x.dtype]))


def log10(x: Scalar) -> Scalar:
    exponent, mantissa = _split(_normalised_bits(x), x.dtype)
    e, (high, low) = exponent.cast(x.dtype), fitted.LOG10_OF_2[x.dtype]
    return _with_log_limits(x, fma(e, high, _scaled_log1p(mantissa - 1, fitted.LOG10_OF_E[x.dtype], e * low)))


def _scaled_log1p(f: Scalar, factor: tuple[float, ...], addend: Scalar | None = None) -> Scalar:
    """factor log(1 + f) + addend, where the factor is a sum of two floats."""
    high, low = factor
    slope = fma(f * high, polynomial(f, fitted.LOG[f.dtype]), low)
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
    return fma(f * f, polynomial(f, fitted.LOG[x.dtype]), fma(exponent.cast(x.dtype), fitted.LN2[x.dtype][0], f))


def log1p(x: Scalar) -> Scalar:
    form, total = FORMATS[x.dtype], 1 + x
    exponent, mantissa = _split(bits_of(total), x.dtype)
    # Taking f from x keeps the bits that 1 + x rounds away.
    scale = power_of_two(form.bias - exponent.cast(form.signed), x.dtype)
    f = select(x < 2.0**60, fma(x, scale, scale - 1), mantissa - 1)
    return _with_log_limits(total, select(x.eq(0), x, _log_of_parts(exponent, f)))


def log_ratio(a: Scalar, b: Scalar, difference: Scalar | None = None) -> Scalar:
    """log(a / b), also where the quotient is close to 1 or out of range. The caller may know `a - b` better.

    With b scaled by a power of two to near a, it is that power's logarithm plus 2 atanh((a - b) / (a + b)).
    """
    form = FORMATS[a.dtype]
    exponent = (bits_of(a) - bits_of(b) + (1 << form.fraction_bits - 1)) >> form.fraction_bits
    scaled, e = (bits_of(b) + (exponent << form.fraction_bits)).bitcast(a.dtype), exponent.cast(int32).cast(a.dtype)
    s = (a - scaled if difference is None else select(e.eq(0), difference, a - scaled)) / (a + scaled)
    series = polynomial(s * s, [2 / (2 * k + 1) for k in range(int(by_width(a, 5, 12)))])
    is_usual = (select(a < b, a, b) > 2.0 ** (2 - form.bias)) & (a + b < 2.0 ** (form.bias - 1))
    return rarely(~is_usual, lambda a, b: log(a) - log(b), [a, b], fma(s, series, e * LOG_2))


def logit(p: Scalar) -> Scalar:
    return log_ratio(p, 1 - p, fma(p, 2, -1))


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
    high, low = fitted.LN2[f.dtype]
    e = exponent.cast(f.dtype)
    head = fma(e, high, f)
    error = fma(e, low, fma(e, high, -head) + f)
    return head + fma(f * f, polynomial(f, fitted.LOG[f.dtype]), error if addend is None else error + addend)


def _with_log_limits(x: Scalar, usual: Scalar) -> Scalar:
    def limit(x: Scalar) -> Scalar:
        return select(x.eq(0), -math.inf, select(x < 0, math.nan, x))

    return rarely(~((x > 0) & (x < math.inf)), limit, [x], usual)


def double_word_log(x: Scalar) -> tuple[Scalar, Scalar]:
    """log(x) as a sum of two floats, from log(m) = 2 atanh(s) with s = (m - 1) / (m + 1)."""
    exponent, mantissa = _split(_normalised_bits(x), x.dtype)
    f, reciprocal = mantissa - 1, 1 / (mantissa + 1)
    s = f * reciprocal
    return _log_of_ratio(exponent.cast(x.dtype), s, fma(-s, f, fma(s, -2, f)) * reciprocal)


def _log_of_ratio(e: Scalar, s: Scalar, s_low: Scalar) -> tuple[Scalar, Scalar]:
    """log(2^e (1 + s) / (1 - s)) as a sum of two floats, for |s| up to 3 - 2 sqrt(2)."""
    square, square_low = exact_product(s, s)
    square_low = fma(s + s, s_low, square_low)
    cube, cube_low = exact_product(square, s)
    cube_low = fma(square, s_low, fma(square_low, s, cube_low))

    thirds, thirds_low = fitted.TWO_THIRDS[s.dtype]
    series = polynomial(square, fitted.ATANH[s.dtype])
    factor = fma(square, series, thirds)
    factor_low = fma(square, series, thirds - factor) + fma(square_low, series, thirds_low)
    term, term_low = exact_product(cube, factor)
    term_low = fma(cube, factor_low, fma(cube_low, factor, term_low))

    ln2_high, ln2_low = fitted.LN2[s.dtype]
    whole, whole_low = exact_product(e, ln2_high)
    partial, first_error = ordered_sum(whole, s + s)
    total, second_error = ordered_sum(partial, term)
    return total, (fma(e, ln2_low, whole_low) + fma(s_low, 2, term_low)) + (first_error + second_error)


LOG2_E = 1 / LOG_2


def exp(x: Scalar) -> Scalar:
    return scale_over_full_range(x, *exp_factors(x))


def exp2(x: Scalar) -> Scalar:
    return scale_over_full_range(x * LOG_2, *exp2_factors(x))


def exp2_factors(x: Scalar) -> tuple[Scalar, Scalar]:
    n, field = nearest_integer(x, 1)
    return fma(polynomial(x - n, fitted.EXP2[x.dtype]), x - n, 1), field


def sigmoid(x: Scalar) -> Scalar:
    decayed = exp(-abs(x))
    above = select(x < 0, decayed, 1)
    quotient = above / (1 + decayed)
    # The residual undoes the roundings of the sum and the quotient; a rough reciprocal is enough to apply it.
    return fma(fma(-quotient, decayed, above - quotient), fma(decayed, -0.5, 1), quotient)


def exp_factors(x: Scalar) -> tuple[Scalar, Scalar]:
    """A float near 1 and an exponent field for `power_of_two`, whose product is exp(x)."""
    high, low = fitted.LN2[x.dtype]
    n, field = nearest_integer(x, LOG2_E)
    r = fma(n, -low, fma(n, -high, x))
    return fma(fma(polynomial(r, fitted.EXP[x.dtype]), r, 1), r, 1), field


def nearest_integer(x: Scalar, factor: float) -> tuple[Scalar, Scalar]:
    """The integer n nearest to `x * factor` as a float, and the exponent field of 2^n."""
    form = FORMATS[x.dtype]
    shifted = fma(x, factor, form.rounder + form.bias)
    return shifted - (form.rounder + form.bias), bits_of(shifted)


def scale_over_full_range(x: Scalar, near_one: Scalar, field: Scalar) -> Scalar:
    """Multiply the factors of exp(x). Masked logits such as -inf stay on the fast path."""
    vanishes = x < by_width(x, -104, -746)
    usual = select(vanishes, 0, near_one * power_of_two(field, x.dtype))
    return rarely(~vanishes & (abs(x) > by_width(x, 87, 708)), _scale_in_two_steps, [x, near_one, field], usual)


def _scale_in_two_steps(x: Scalar, near_one: Scalar, field: Scalar) -> Scalar:
    """For results that are subnormal or near overflow, where 2^n itself is no normal float."""
    negative = x < 0
    first = power_of_two(field + select(negative, field.like(64), -64), x.dtype)
    scaled = near_one * first * select(negative, x.like(2.0**-64), 2.0**64)
    return select(x > by_width(x, 89, 710), math.inf, scaled)


def expm1(x: Scalar) -> Scalar:
    high, low = fitted.LN2[x.dtype]
    clamped = at_least(at_most(x, by_width(x, 89, 710)), -40)
    n, field = nearest_integer(clamped, LOG2_E)
    r_high = fma(n, -high, clamped)
    r_low = n * -low
    r = r_high + r_low
    rest = fma(r * r, polynomial(r, fitted.EXPM1[x.dtype]), r_low)

    # Half of (2^n - 1) + 2^n (r_high + rest), because 2^n may overflow where the result does not.
    scale = power_of_two(field - 1, x.dtype)
    base = scale - 0.5
    head = fma(scale, r_high, base)
    half = head + fma(scale, rest, fma(scale, r_high, base - head))
    return select(abs(x) < 2.0**-60, x, half + half)


def power(x: Scalar, y: Scalar) -> Scalar:
    """exp(y log|x|) in double words. The error before the last rounding is small, so exact powers come out exact."""
    ln2_high, ln2_low = fitted.LN2[x.dtype]
    log_high, log_low = double_word_log(abs(x))
    product, product_low = exact_product(y, log_high)

    n, field = nearest_integer(product, LOG2_E)
    r_high, r_low = fma(n, -ln2_high, product), fma(n, -ln2_low, fma(y, log_low, product_low))
    r = r_high + r_low
    head, error = ordered_sum(x.like(1), r_high)
    near_one = head + fma(r * r, polynomial(r, fitted.EXPM1[x.dtype]), error + r_low)

    magnitude = scale_over_full_range(product, near_one, field)
    ordinary = (x > 0) & (x < math.inf) & (abs(y) < math.inf)
    return rarely(~ordinary, _special_power, [x, y, magnitude], magnitude)


def cbrt(x: Scalar) -> Scalar:
    """One Newton step from exp2(log2|x| / 3), on a residual that cannot overflow."""
    size = abs(x)
    guess = exp2(log2(size) * (1 / 3))
    quotient = size / guess
    step = (fma(-guess, guess, quotient) + fma(-quotient, guess, size) / guess) / (3 * guess)
    return select((size > 0) & (size < math.inf), flip_sign(guess + step, sign_bit(x)), x)


def _special_power(x: Scalar, y: Scalar, magnitude: Scalar) -> Scalar:
    """C99's rules for negative bases, zeros, infinities and NaN."""
    size, half = abs(x), y * 0.5
    at_limit = size.eq(0) | size.eq(math.inf) | abs(y).eq(math.inf)
    limit = select(size.eq(1), 1, select((size < 1) ^ (y < 0), x.like(0), math.inf))
    integer = y.unary("trunc").eq(y)
    result = select(at_limit, limit, select(integer, magnitude, math.nan))
    result = select(integer & half.unary("trunc").ne(half), flip_sign(result, sign_bit(x)), result)
    return select(y.eq(0) | x.eq(1), 1, select(x.ne(x) | y.ne(y), math.nan, result))


_TAYLOR_TERMS, _DOUBLE_WORD_TERMS = 22, 13  # for expm1 to 106 bits, within log(2)/2 of 0


def log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    swaps = a < b
    larger, smaller = select(swaps, b, a), select(swaps, a, b)
    if a.dtype is float32:
        return _for_single(larger.cast(float64), smaller.cast(float64)).cast(float32)
    return _for_double(larger, smaller)


def _plainly(larger: Scalar, smaller: Scalar) -> Scalar:
    """With no guard bits, but right for infinities and NaN."""
    return larger + log1p(exp(select(larger.eq(smaller), 0, smaller - larger)))


def _for_single(larger: Scalar, smaller: Scalar) -> Scalar:
    """To about 34 bits, and to 53 where that is too few."""
    gap = at_least(smaller - larger, -200)
    n, field = nearest_integer(gap, LOG2_E)
    u = polynomial(fma(gap, LOG2_E, -n), fitted.GUARDED_EXP2[float64]) * power_of_two(field, float64)
    result = fma(u, polynomial(u, fitted.GUARDED_LOG1P[float64]), larger)
    return rarely(~(abs(result) > u * 2.0**-8), _plainly, [larger, smaller], result)


def _for_double(larger: Scalar, smaller: Scalar) -> Scalar:
    """To about 58 bits, and to 100 where that is too few."""
    gap = DoubleWord(*exact_sum(smaller, -larger))
    term = _log1p_of_fraction(_exp(gap))
    total, error = exact_sum(larger, term.high)
    result = total + (error + term.low)
    result = rarely(abs(result) < term.high * 2.0**-4, _near_zero, [larger, smaller], result)
    return rarely(~(gap.high > -660), lambda a, b: select(a.eq(b), a, a + exp(b - a)), [larger, smaller], result)


def _exp(x: DoubleWord) -> DoubleWord:
    high, low = fitted.LN2[float64]
    n, field = nearest_integer(x.high, LOG2_E)
    r, r_low = fma(n, -high, x.high), fma(n, -low, x.low)
    half_square, square_low = exact_product(r, r * 0.5)
    partial, first_error = ordered_sum(r, half_square)
    head, second_error = ordered_sum(r.like(1), partial)
    rest = fma(r * r * r, polynomial(r, fitted.EXPM1[float64][1:]), square_low + (first_error + second_error))
    head, rest = ordered_sum(head, rest)
    return DoubleWord(*ordered_sum(head, fma(head, r_low, rest))).scaled(power_of_two(field, float64))


def _log1p_of_fraction(u: DoubleWord) -> DoubleWord:
    """1 + u is 2^e (1 + s) / (1 - s), with s = (u - e) / (2 + e + u)."""
    e = select(u.high > math.sqrt(2) - 1, u.high.like(1), 0)
    (above, above_low), (below, below_low) = ordered_sum(-e, u.high), ordered_sum(2 + e, u.high)
    s = DoubleWord(above, above_low + u.low).over(DoubleWord(below, below_low + u.low))
    return DoubleWord(*_log_of_ratio(e, *s))


def _near_zero(larger: Scalar, smaller: Scalar) -> Scalar:
    """log1p(expm1(larger) + exp(smaller)), in double words."""
    (first, first_scale), (second, second_scale) = _expm1_of_reduced(larger), _expm1_of_reduced(smaller)
    excess = first.scaled(first_scale).plus(first_scale - 1).plus(second.plus(1).scaled(second_scale))
    return log1p(excess.high)


def _expm1_of_reduced(x: Scalar) -> tuple[DoubleWord, Scalar]:
    """expm1(r) and 2^n, where x = n log(2) + r."""
    high, low = fitted.LN2[float64]
    n, field = nearest_integer(x, LOG2_E)
    r = DoubleWord(*exact_product(n, -low)).plus(fma(n, -high, x))
    terms = [Fraction(1, math.factorial(k + 1)) for k in range(_TAYLOR_TERMS)]
    series = DoubleWord(polynomial(r.high, list(map(float, terms[_DOUBLE_WORD_TERMS:]))), x.like(0))
    for term in reversed(terms[:_DOUBLE_WORD_TERMS]):
        product, constant = series.times(r), DoubleWord.constant(term, x)
        total, error = ordered_sum(constant.high, product.high)
        series = DoubleWord(total, product.low + (error + constant.low))
    return series.times(r), power_of_two(field, float64)
