"""The special functions that `nuvec` itself does not export."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

from nuvec._core.base.dtypes import float32, float64
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives import special as sp
from nuvec._core.primitives.views import stop_gradient
from nuvec._core.scalar.float_tools import LOG_PI
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import Axes, as_int
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import op
from nuvec._frontend.arrays.operands import aligned, as_node
from nuvec._frontend.ops.promotion import holds, real_only, unary, wide_floats
from nuvec._frontend.ops.transcendental import lgamma
from nuvec._frontend.ops.transcendental import polygamma as polygamma_of_order

__all__ = [
    "beta", "betainc", "betaln", "entr", "erfcx", "expit", "gamma", "gammainc", "gammaincc", "i0", "i0e", "i1", "i1e",
    "j0", "j1", "log_ndtr", "logit", "logsumexp", "multigammaln", "ndtr", "ndtri", "polygamma", "rel_entr", "xlog1py",
    "xlogy", "zeta",
]  # fmt: skip

_LARGEST_FACTORIAL = 170  # that float64 holds
_LOG_SMALLEST = -708  # of its normal numbers


def real_floats(*operands: ArrayLike) -> tuple[list[Array], Callable[[Array], Array]]:
    """The operands in the float to compute in, and the function that rounds a result to its dtype."""
    nodes, dtype = wide_floats(operands)
    is_long = any(x.__class__ is int and not holds(float32, x) for x in operands)  # counts that may be subtracted
    wide, device = float64 if is_long else real_only(nodes[0]).dtype, nodes[0].device
    # Python's numbers start again, since a half float would round them, or overflow.
    arrays = [
        wrap(as_node(x, wide, device) if x.__class__ in (int, float) else ew.cast(real_only(node), wide))
        for x, node in zip(operands, nodes, strict=True)
    ]
    return arrays, lambda result: wrap(ew.cast(result._read(), dtype))


def applied(build: Callable[..., Node], *operands: ArrayLike) -> Array:
    """An element-wise primitive of operands that are yet to be promoted and broadcast."""
    arrays, rounded = real_floats(*operands)
    return rounded(wrap(build(*aligned([x._read() for x in arrays]))))


erfcx = unary("erfcx", "f", sp.erfcx, "`exp(x**2) * erfc(x)`, which falls like `1 / x` and so does not underflow.")
ndtr = unary("ndtr", "f", sp.ndtr, "The standard normal distribution function.")
log_ndtr = unary("log_ndtr", "f", sp.log_ndtr, "`log(ndtr(x))`, accurate in both tails.")
ndtri = unary("ndtri", "f", sp.ndtri, "The inverse of `ndtr`: the quantile of the standard normal distribution.")
expit = unary("expit", "f", sp.expit, "`1 / (1 + exp(-x))`, as `sigmoid`, with a slope that is accurate in both tails.")
logit = unary("logit", "f", sp.logit, "`log(x / (1 - x))`, the inverse of `expit`.")
gamma = unary("gamma", "f", sp.gamma, "The gamma function. It is NaN at the negative integers.")
i0 = unary("i0", "f", sp.i0, "The modified Bessel function of the first kind and order 0.")
i1 = unary("i1", "f", sp.i1, "The modified Bessel function of the first kind and order 1.")
i0e = unary("i0e", "f", sp.i0e, "`exp(-abs(x)) * i0(x)`, which does not overflow.")
i1e = unary("i1e", "f", sp.i1e, "`exp(-abs(x)) * i1(x)`, which does not overflow.")
j0 = unary("j0", "f", sp.j0, "The Bessel function of the first kind and order 0.", float64)
j1 = unary("j1", "f", sp.j1, "The Bessel function of the first kind and order 1.", float64)


@op
def beta(a: ArrayLike, b: ArrayLike, /) -> Array:
    """`gamma(a) * gamma(b) / gamma(a + b)`."""
    return applied(sp.beta, a, b)


@op
def betaln(a: ArrayLike, b: ArrayLike, /) -> Array:
    """`log(abs(beta(a, b)))`, accurate where one argument dwarfs the other."""
    return applied(sp.betaln, a, b)


@op
def gammainc(a: ArrayLike, x: ArrayLike, /) -> Array:
    """The regularised lower incomplete gamma function: the gamma distribution's probability below `x`.

    >>> nv.grad(nv.special.gammainc)(3.0, 2.0)
    array(-0.23184867, dtype=float32)
    """
    return applied(sp.gammainc, a, x, 0)


@op
def gammaincc(a: ArrayLike, x: ArrayLike, /) -> Array:
    """`1 - gammainc(a, x)`, accurate where that is small."""
    return applied(sp.gammainc, a, x, 1)


@op
def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike, /) -> Array:
    """The regularised incomplete beta function: the beta distribution's probability below `x`."""
    return applied(sp.betainc, a, b, x, 0)


@op
def zeta(x: ArrayLike, q: ArrayLike = None) -> Array:
    """Hurwitz's zeta function, the sum of `(q + k)**-x` from k = 0, for `x` above 1. Without `q`, Riemann's."""
    return applied(sp.riemann_zeta, x) if q is None else applied(sp.zeta, x, q)


@op
def polygamma(n: ArrayLike, x: ArrayLike) -> Array:
    """The derivative of order `n` of `digamma`. Unlike that of `nv.polygamma`, `n` may be an array, up to 170."""
    if isinstance(n, int):
        return polygamma_of_order(n, x)
    (x,), rounded = real_floats(x)
    n = ops.asarray(n, dtype=float64, device=x.device)
    series = zeta(n + 1, x)
    size = gamma(n + 1) * series
    has_underflowed = (abs(series) < sys.float_info.min) & (lgamma(n) - n * ops.log(x) > _LOG_SMALLEST)
    result = ops.where(n == 0, polygamma_of_order(0, x), ops.where(n % 2 == 0, -size, size))
    return rounded(result * nan_unless((n % 1 == 0) & (n <= _LARGEST_FACTORIAL) & ~has_underflowed, result))


@op
def multigammaln(a: ArrayLike, d: int) -> Array:
    """The logarithm of the multivariate gamma function of dimension `d`. It is NaN unless `a` exceeds `(d - 1) / 2`."""
    if (d := as_int(d, "d")) < 1:
        raise InvalidValueError("", f"d must be at least 1, not {d}")
    (a,), rounded = real_floats(a)
    terms = lgamma(a[..., None] - ops.arange(d, dtype=a.dtype, device=a.device) / 2)
    return rounded((terms.sum(-1) + d * (d - 1) / 4 * LOG_PI) * nan_unless(a > (d - 1) / 2, a))


def nan_unless(is_valid: Array, like: Array) -> Array:
    """A factor, since `where` would leave a gradient of 0 under its NaN."""
    return ops.where(is_valid, ops.ones((), like.dtype, device=like.device), math.nan)


def _times_log(x: ArrayLike, y: ArrayLike, log: Callable[[Array], Array], pole: float) -> Array:
    (x, y), rounded = real_floats(x, y)
    return rounded(ops.where((x == 0) & ((y <= pole) | (y == math.inf)), 0, x * log(y)))


@op
def xlogy(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x * log(y)`. Where `x` is 0 and the logarithm is infinite or undefined, it and its gradient are 0.

    >>> nv.special.xlogy([0.0, 1.0], [0.0, 2.0])
    array([0.       , 0.6931472], dtype=float32)
    """
    return _times_log(x, y, ops.log, 0)


@op
def xlog1py(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x * log1p(y)`, with the zeros of `xlogy`."""
    return _times_log(x, y, ops.log1p, -1)


@op
def entr(x: ArrayLike, /) -> Array:
    """`-xlogy(x, x)`, and `-inf` for a negative `x`."""
    (x,), rounded = real_floats(x)
    return rounded(ops.where(x < 0, -math.inf, 0 - xlogy(x, x)))


@op
def rel_entr(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x * log(x / y)`. It is 0 where `x` is 0 and `y` is not negative, and else `inf` unless both are positive."""
    (x, y), rounded = real_floats(x, y)
    inside = ops.where((x == 0) & (y >= 0), 0, x * applied(sp.log_ratio, x, y))
    return rounded(ops.where((ops.minimum(x, y) < 0) | ((x > 0) & (y == 0)), math.inf, inside))


def _logsumexp_and_sign(a: ArrayLike, axis: Axes, b: ArrayLike, keepdims: bool) -> tuple[Array, Array]:
    arrays, rounded = real_floats(a, b)
    a, b = ops.broadcast_arrays(*arrays)
    counted = ops.where(b == 0, -math.inf, wrap(stop_gradient(a._read())))
    largest = ops.max(counted, axis, keepdims=True, initial=-math.inf)
    shift = ops.where(ops.isfinite(largest), largest, 0)
    root = ops.exp(0.5 * (a - shift))  # its square could underflow where a large b makes up for that
    terms, leads = ops.where((b == 0) & ~ops.isfinite(root), 0, b * root * root), counted == largest
    # The largest terms are kept apart, or a total near 1 would round away the others.
    head, rest = (ops.where(chosen, terms, 0).sum(axis, keepdims) for chosen in (leads, ~leads))
    total = head + rest
    size = ops.where(abs(total - 1) < 0.5, ops.log1p((head - 1) + rest), ops.log(abs(total)))
    return rounded(size + shift.reshape(size.shape)), rounded(ops.sign(total))


@op
def logsumexp(
    a: ArrayLike, axis: Axes = None, b: ArrayLike = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """`log(sum(b * exp(a)))` without overflow. A negative sum gives NaN, unless its sign is returned beside it.

    >>> nv.special.logsumexp([1000.0, 1000.0], b=[3.0, -2.0])
    array(1000., dtype=float32)
    """
    if b is None and not return_sign:
        return ops.logsumexp(a, axis, keepdims)
    size, sign = _logsumexp_and_sign(a, axis, 1 if b is None else b, keepdims)
    return (size, sign) if return_sign else size * nan_unless(sign >= 0, size)
