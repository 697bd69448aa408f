"""The constants of a transform. They come from integers and exactly rounded arithmetic, so no libm has a say."""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate, chain
from math import prod
from operator import mul

import numpy as np

from nuvec._core.base.dtypes import DType, NumpyArray
from nuvec._core.base.layout import ceil_div, round_up
from nuvec._core.control.lists import split
from nuvec._kernels.fft import UNTWIDDLED

_BITS = 128  # after the point
_TWO_PI = 0x6487ED5110B4611A62633145C06E0E689
_CACHED_POINTS = 400  # that fit the first-level cache
_PIECE = 1 << 16  # of a long table, so that temporaries stay small
_MAX_EXACT = 2048  # roots of a higher order are products of two


@lru_cache(64)
def _powers(order: int, step: int, count: int, less: int) -> NumpyArray:
    """The parts of `exp(-2 pi i step k / order) - less`, correctly rounded."""
    one, angle, series = 1 << _BITS, _TWO_PI * step // order, [1 << _BITS]
    while series[-1]:
        series.append(series[-1] * angle // len(series) >> _BITS)
    cos, sin = (sum(series[start::4]) - sum(series[start + 2 :: 4]) for start in (0, 1))
    re, im, found = one, 0, []
    for _ in range(count):
        found.append([((part + (1 << 31)) >> 32) / (one >> 32) for part in (re - less * one, im)])  # zeros are exact
        re, im = (re * cos + im * sin) >> _BITS, (im * cos - re * sin) >> _BITS
    return np.array(found).T.copy()


def _roots(order: int, exponents: NumpyArray) -> NumpyArray:
    """`exp(-2 pi i exponents / order)` as pairs, for exponents below the order."""
    shift = ((order - 1) // _MAX_EXACT).bit_length()
    re, im = _powers(order, 1 << shift, ceil_div(order, 1 << shift), 0).take(exponents >> shift, 1)
    if shift:
        a, b = _powers(order, 1, 1 << shift, 1).take(exponents & (1 << shift) - 1, 1)
        re, im = re + (re * a - im * b), im + (re * b + im * a)
    return np.stack([re, im], -1)


def coefficients(scale: float, radices: tuple[int, ...], tangled: int, is_inverse: bool) -> NumpyArray:
    """Pairs: the scale, the factors that tangle a spectrum of that many points, and a square for each odd radix."""
    parts = [np.array([[scale, 0]])]
    if tangled:
        parts.append(_roots(2 * tangled, np.arange(tangled // 2 + 1))[:, ::-1] * [1, 1 if is_inverse else -1])
    for radix in (radix for radix in radices if radix % 2):
        half = np.arange(1, radix // 2 + 1)
        parts.append(_roots(radix, np.outer(half, half).ravel() % radix))
    return np.concatenate(parts)


def square_places(radices: tuple[int, ...], tangled: int) -> list[int]:
    """Among the coefficients, for each pass, and then their end."""
    return list(accumulate((r % 2 * (r // 2) ** 2 for r in radices), initial=2 + tangled // 2 if tangled else 1))


def plan(radices: tuple[int, ...], tangled: int, done: int) -> NumpyArray:
    """The place in local memory of each point and of one more. Then the passes."""
    places = np.arange(prod(radices)).reshape(radices[::-1]).T.ravel()
    return np.array([*places, len(places), *chain(*passes(radices, tangled, done))])


def passes(radices: tuple[int, ...], tangled: int, done: int) -> list[tuple[int, int, int, int, int]]:
    """A radix, a span, the place of a square, and a range of points. Blocks take several while they are in cache."""
    spans = list(accumulate(radices, mul, initial=1))
    kinds = [UNTWIDDLED if (radices[0], done) == (4, 1) else radices[0], *radices[1:]]
    block = max(span for span in spans if span <= _CACHED_POINTS)
    found = list(zip(kinds, spans, square_places(radices, tangled), strict=False))
    early, late = split(found, spans.index(block))
    blocked = [(*each, start, start + block) for start in range(0, spans[-1], block) for each in early]
    return blocked + [(*each, 0, spans[-1]) for each in late]


def twiddles(radices: tuple[int, ...], done: int, lanes: int, dtype: DType) -> NumpyArray:
    """As (done / lanes, points, 2, lanes). A pass has `radix - 1` for each term of its span, after those of others."""
    terms = np.arange(round_up(done, lanes)).reshape(-1, 1, 1, lanes) % done
    table = np.zeros((len(terms), prod(radices), 2, lanes), dtype)
    pieces = min(len(terms), ceil_div(table.size, _PIECE))
    for some, part in zip(np.array_split(terms, pieces), np.array_split(table, pieces), strict=True):
        for radix, span in zip(radices, accumulate(radices, mul, initial=1), strict=False):
            exponents = (some + done * np.arange(span)[:, None, None]) * np.arange(1, radix)[:, None]
            roots = _roots(done * span * radix, exponents.reshape(len(some), -1, lanes))
            part[:, span - 1 : span * radix - 1] = roots.swapaxes(2, 3)
    return table


def chirp(length: int, is_inverse: bool) -> NumpyArray:
    """`exp(-pi i k^2 / length)` as pairs, or its conjugate."""
    return _roots(2 * length, np.arange(length) ** 2 % (2 * length)) * [1, -1 if is_inverse else 1]
