"""For sampled signals: differences, integrals, polynomials, window functions and the convolution of vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nuvec._core.base.dtypes import DType, bool_, float64, int32, is_inexact, promote
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.base.layout import Layout
from nuvec._core.base.limits import require_arrays
from nuvec._core.primitives.elementwise import widen
from nuvec._core.primitives.indexing import strided
from nuvec._core.primitives.matmul import matmul
from nuvec._core.primitives.windows import with_margins
from nuvec._frontend.arrays.arguments import Axes, as_axes, as_axis, as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import promoted
from nuvec._frontend.ops import reductions
from nuvec._frontend.ops.convolution import convolved, flipped_window
from nuvec._frontend.ops.creation import array, zeros_like
from nuvec._frontend.ops.elementwise import divide, multiply
from nuvec._frontend.ops.inspection import ndim
from nuvec._frontend.ops.joining import concat
from nuvec._frontend.ops.logic import greater_equal
from nuvec._frontend.ops.promotion import rounds_integers, wide_floats
from nuvec._frontend.ops.ranges import arange
from nuvec._frontend.ops.shapes import broadcast_to, flip, moveaxis

__all__ = [
    "bartlett", "blackman", "convolve", "correlate", "diff", "gradient", "hamming", "hanning", "polyval", "trapezoid",
    "unwrap",
]  # fmt: skip


def _part(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return x[(slice(None),) * axis + (slice(start, stop),)]


def _common(given: list[ArrayLike]) -> tuple[list[Array], DType]:
    """Operands in one dtype to compute in, and that of the result. Integers alone stay integers."""
    nodes = promoted(given)
    dtype = nodes[0].dtype
    if is_inexact(dtype) and rounds_integers(given, dtype):
        nodes, _ = wide_floats(given)
    return list(map(wrap, nodes)), dtype


@op
def diff(x: ArrayLike, /, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None) -> Array:
    """Each element less the one before it, `n` times over. `prepend` and `append` are first joined to the ends.

    >>> nv.diff([1, 4, 9, 16])
    array([3, 5, 7], dtype=int64)
    """
    before, after = ([] if end is None else [end] for end in (prepend, append))
    parts, dtype = _common([*before, x, *after])
    shape = parts[prepend is not None].shape
    along, times = as_axis(axis, len(shape)), as_int(n, "n")
    if times < 0:
        raise InvalidValueError("", f"n must not be negative, but is {n}")
    if not times:
        return array(x)
    result = concat([p if p.ndim else broadcast_to(p, (*shape[:along], 1, *shape[along + 1 :])) for p in parts], along)
    for _ in range(min(times, result.shape[along])):
        later, earlier = _part(result, along, 1, None), _part(result, along, None, -1)
        result = later != earlier if result.dtype is bool_ else later - earlier
    return result.astype(dtype)


@op
def unwrap(x: ArrayLike, /, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi) -> Array:
    """Angles with whole periods added, so that no step is larger than half a period, or than `discont`.

    >>> nv.unwrap([0.0, 350.0, 20.0], period=360)
    array([  0., -10.,  20.], dtype=float32)
    """
    (node,), dtype = wide_floats([x])
    angles = moveaxis(wrap(node), axis, -1)
    steps = diff(angles, prepend=angles[..., :1])
    turns = steps.sign() * (divide(abs(steps), period) - 0.5).ceil() * greater_equal(abs(steps), discont or 0)
    return moveaxis(angles - turns.cumsum(-1) * period, -1, axis).astype(dtype)


@op
def gradient(x: ArrayLike, /, *spacing: ArrayLike, axis: Axes = None) -> Any:
    """Slopes by central differences, and one-sided ones at the ends. For several axes, a tuple of them.

    A spacing is a number or a vector of coordinates. Give one for all axes, or one for each.

    >>> nv.gradient([1.0, 4.0, 9.0])
    array([3., 4., 5.], dtype=float32)
    """
    (node,), dtype = wide_floats([x])
    values = wrap(node)
    axes = as_axes(axis, values.ndim)
    spacings = (spacing or (1,)) * len(axes) if len(spacing) < 2 else spacing
    if len(spacings) != len(axes):
        raise InvalidValueError("", f"{len(spacing)} spacings do not fit {len(axes)} axes")
    slopes = [moveaxis(_slopes(moveaxis(values, a, -1), h), -1, a) for a, h in zip(axes, spacings, strict=True)]
    return slopes[0].astype(dtype) if len(slopes) == 1 else tuple(slope.astype(dtype) for slope in slopes)


def _steps(coordinates: ArrayLike, y: Array, axis: int) -> Array:
    """The differences of coordinates, along the last axis. They may be far smaller than the coordinates are."""
    points = array(coordinates, promote(array(coordinates).dtype, float64), device=y.device)
    return diff(points if points.ndim == 1 else moveaxis(points, axis, -1))


def _slopes(y: Array, spacing: ArrayLike) -> Array:
    h = array(spacing, y.dtype, device=y.device)
    if y.shape[-1] < 2 or h.shape not in ((), y.shape[-1:]):
        raise InvalidValueError(
            "", f"needs 2 or more points, with a spacing that fits, not {y.shape[-1]} and {h.shape}"
        )
    if not h.ndim:
        return concat([diff(y[..., :2]) / h, (y[..., 2:] - y[..., :-2]) / (2 * h), diff(y[..., -2:]) / h], -1)
    h = _steps(spacing, y, -1).astype(y.dtype)
    secants = diff(y) / h
    inner = (secants[..., :-1] * h[1:] + secants[..., 1:] * h[:-1]) / (h[1:] + h[:-1])
    return concat([secants[..., :1], inner, secants[..., -1:]], -1)


@op
def trapezoid(y: ArrayLike, /, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> Array:
    """The integral by the trapezoidal rule, over coordinates `x` or steps of `dx`.

    >>> nv.trapezoid([1.0, 2.0, 3.0], dx=0.5)
    array(2., dtype=float32)
    """
    dtype = promoted((y, dx if x is None else x), floating=True)[0].dtype
    heights = moveaxis(wrap(wide_floats([y])[0][0]), axis, -1)
    if x is not None:
        dx = _steps(x, heights, axis).astype(promote(heights.dtype, dtype))
    elif ndim(dx):  # it broadcasts against the axes in their given order
        steps = array(dx, promote(heights.dtype, dtype), device=heights.device, ndmin=heights.ndim)
        dx = moveaxis(steps, axis, -1)
    return reductions.sum(multiply(heights[..., 1:] + heights[..., :-1], dx) / 2, -1).astype(dtype)


@op
def polyval(p: ArrayLike, x: ArrayLike, /) -> Array:
    """The polynomial with coefficients `p`, the highest power's first, at `x`.

    >>> nv.polyval([1, 0, -1], [2, 3])
    array([3, 8], dtype=int64)
    """
    (coefficients, points), dtype = _common([p, x])
    if not coefficients.ndim:
        raise InvalidValueError("", "the coefficients must have an axis")
    require_arrays(len(coefficients))
    coefficients, points = (wrap(widen(z._read())) for z in (coefficients, points))
    result = zeros_like(points)
    for position, coefficient in enumerate(coefficients):
        result = (result * points if position else result) + coefficient
    return result.astype(dtype)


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

    Integers are exact, and wrap.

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
    x, w = wrap(signal).ravel(), wrap(window).ravel()
    if is_inexact(dtype):
        image, flipped = x[None, :, None, None]._read(), flipped_window(w[None, None, :, None]._read())
        return wrap(convolved(image, flipped, 1, [pairs[mode]], 1, "zeros", 0)).ravel()
    # The kernels for convolution take only floats, so a matmul reads the overlapping windows where they lie.
    # It is a batch of one, since `vmap` would join the rows of plain matrices, and so copy every window.
    wide = dtype if dtype.itemsize >= 4 else int32
    padded = with_margins(x.astype(wide)._read(), [pairs[mode]], 0)
    windows = strided(padded, Layout((1, padded.type.size - taps + 1, taps), (0, 1, 1)))
    return wrap(matmul(windows, w[None, ::-1, None].astype(wide)._read())).ravel().astype(dtype)


@op
def correlate(a: ArrayLike, v: ArrayLike, /, mode: str = "valid") -> Array:
    """For each lag `k`, the sum of `a[n + k] * conj(v[n])`. The modes are those of `convolve`.

    >>> nv.correlate([1.0, 2.0, 3.0], [1.0, 10.0])
    array([21., 32.], dtype=float32)
    """
    x, w = map(wrap, promoted([a, v]))
    if x.size < w.size and mode == "same":  # NumPy then rounds the centre the other way
        return flip(convolve(w.conj(), flip(x), mode))
    return convolve(x, flip(w).conj(), mode)
