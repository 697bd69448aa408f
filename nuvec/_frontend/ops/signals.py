"""For sampled signals: window functions, and the convolution of vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nuvec._core.base.dtypes import float64, int64, is_inexact
from nuvec._core.base.errors import InvalidValueError
from nuvec._frontend.arrays.arguments import as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import promoted
from nuvec._frontend.ops.convolution import convolved, flipped_window
from nuvec._frontend.ops.creation import array
from nuvec._frontend.ops.ranges import arange

__all__ = ["bartlett", "blackman", "convolve", "hamming", "hanning"]


def _centred(length: int) -> Array:
    """From -1 to 1, and exactly symmetric."""
    count = max(as_int(length, "the length"), 0)
    return arange(1 - count, count, 2, float64) / max(count - 1, 1)


def _cosine_window(length: int, weights: Sequence[float]) -> Array:
    angles = _centred(length) * math.pi
    terms = (weight * (angles * order).cos() for order, weight in enumerate(weights[1:], 1))
    return array(sum(terms, weights[0]), float)


@op
def hanning(M: int) -> Array:
    """The Hann window of `M` points.

    >>> nv.hanning(3)
    array([0., 1., 0.], dtype=float32)
    """
    return _cosine_window(M, (0.5, 0.5))


@op
def hamming(M: int) -> Array:
    """The Hamming window of `M` points.

    >>> nv.hamming(3)
    array([0.08, 1.  , 0.08], dtype=float32)
    """
    return _cosine_window(M, (0.54, 0.46))


@op
def blackman(M: int) -> Array:
    """The Blackman window of `M` points.

    >>> nv.blackman(5)[1:4]
    array([0.34, 1.  , 0.34], dtype=float32)
    """
    return _cosine_window(M, (0.42, 0.5, 0.08))


@op
def bartlett(M: int) -> Array:
    """The triangular window of `M` points.

    >>> nv.bartlett(5)
    array([0. , 0.5, 1. , 0.5, 0. ], dtype=float32)
    """
    return array(1 - abs(_centred(M)), float)


@op
def convolve(a: ArrayLike, v: ArrayLike, /, mode: str = "full") -> Array:
    """The convolution of two vectors: "full", "same" (as long as the longer one) or "valid" (where they overlap).

    >>> nv.convolve([1.0, 2.0, 3.0], [1.0, 1.0])
    array([1., 3., 5., 3.], dtype=float32)
    """
    signal, window = sorted(promoted([a, v]), key=lambda x: -x.type.size)
    if max(signal.ndim, window.ndim) > 1 or not window.type.size:
        raise InvalidValueError("", f"needs two vectors that are not empty, not {signal.shape} and {window.shape}")
    taps, dtype = window.type.size, signal.dtype
    pairs = {"full": (taps - 1, taps - 1), "same": (taps // 2, (taps - 1) // 2), "valid": (0, 0)}
    if not isinstance(mode, str) or mode not in pairs:
        raise InvalidValueError("", f"mode must be 'full', 'same' or 'valid', not {mode!r}")

    def summed_over_columns(x: Array, w: Array) -> Array:
        image, flipped = x[None, :, None]._read(), flipped_window(w[None, None]._read())
        return wrap(convolved(image, flipped, 1, [pairs[mode]], 1, "zeros", 0)).ravel()

    x, w = (wrap(z).reshape(-1, 1) for z in (signal, window))
    if is_inexact(dtype):
        return summed_over_columns(x, w)
    # Integers are exact and wrap: they go digit by digit, with digits so short that float64 holds every sum.
    bits = 16 if taps < 2**19 else 8
    shifts = range(0, 8 * dtype.itemsize, bits)
    x, w = ((z.astype(int64) >> list(shifts) & (2**bits - 1)).astype(float64) for z in (x, w))
    sums = [summed_over_columns(x[:, : i + 1], w[:, i::-1]).astype(int64) << shift for i, shift in enumerate(shifts)]
    return sum(sums[1:], sums[0]).astype(dtype)
