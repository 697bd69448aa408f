"""Draws of floats that are a fixed function of random bits, and what other draws build on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nuvec import linalg
from nuvec._core.base.dtypes import (
    accumulator,
    bool_,
    float32,
    float64,
    float_info,
    int64,
    is_complex,
    is_float,
    real_dtype,
    rounded,
    uint32,
    uint64,
)
from nuvec._core.base.errors import Failure, InvalidTypeError, InvalidValueError, user_line
from nuvec._core.graph.node import Node, Type
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.views import broadcast_into
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import ShapeLike, as_dtype, as_shape
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.operands import as_node, common_shape, device_of, promoted
from nuvec._frontend.transforms.loops import while_loop
from nuvec.linalg.spectral import symmetric_root
from nuvec.random.keys import draw, fold_in, key_words, next_key, random_bits, split

__all__ = [
    "cauchy", "exponential", "gumbel", "laplace", "logistic", "lognormal", "multivariate_normal", "normal",
    "truncated_normal", "uniform",
]  # fmt: skip


def unit(key: ArrayLike | None, array_type: Type, *, is_open: bool = False) -> Node:
    """Uniform in [0, 1), or strictly inside and symmetric about one half. Half floats are drawn as float32."""
    array_type = array_type.with_dtype(accumulator(array_type.dtype))
    word, digits = (uint32, 24) if array_type.dtype is float32 else (uint64, 53)
    bits = random_bits(key_words(key, array_type.device), array_type.shape, word)
    kept = ew.shift_right(bits, 8 * word.itemsize - digits)
    steps = ew.bitcast(ew.bitwise_or(kept, 1) if is_open else kept, as_dtype(f"i{word.itemsize}"))
    return ew.multiply(ew.cast(steps, array_type.dtype), 2.0**-digits)


def parameters(values: Sequence[ArrayLike], shape: ShapeLike | None, dtype: Any, key: Any) -> list[Node]:
    """A distribution's parameters, in the draw's dtype and shape."""
    device = device_of(*values, key)
    if dtype is None:
        dtype = promoted(values, floating=True, device=device)[0].dtype
    if not is_float(as_dtype(dtype)):
        raise InvalidTypeError("", f"draws floats, not {as_dtype(dtype)}")
    nodes = [as_node(value, as_dtype(dtype), device) for value in values]
    extents = common_shape(*(node.shape for node in nodes)) if shape is None else as_shape(shape)
    return [broadcast_into(node, extents) for node in nodes]


def checked(
    name: str, values: Sequence[ArrayLike], shape: Any, key: Any, is_valid: Callable[[Any], Any], rule: str
) -> list[Array]:
    """Float64 parameters. Host data is checked now; invalid elements of an array become 1, so that loops end."""
    nodes = parameters(values, shape, float64, key)
    if any(isinstance(x, int | float | np.generic | np.ndarray) and not np.all(is_valid(x)) for x in values):
        raise InvalidValueError("", rule)
    failure, flags = Failure(InvalidValueError, name, rule, user_line()), [is_valid(wrap(x))._read() for x in nodes]
    return [wrap(ew.check(ew.select(ok, x, 1), ok, ok, failure)) for x, ok in zip(nodes, flags, strict=True)]


@draw
def uniform(
    low: ArrayLike = 0.0, high: ArrayLike = 1.0, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None
) -> Array:
    """Floats from `low` up to but without `high`.

    >>> x = nv.random.uniform(2, 3, shape=(100,))
    >>> nv.all((x >= 2) & (x < 3))
    array(True, dtype=bool)
    """
    is_shape = isinstance(low, tuple | list) and low and all(size.__class__ is int and size > 0 for size in low)
    if is_shape and shape is None and isinstance(high, float) and high == 1:
        raise InvalidValueError("", f"the bounds come first, and low={low} is not below high=1; write shape={low}")
    start, stop = parameters((low, high), shape, dtype, key)
    share, a, b = unit(key, start.type), ew.widen(start), ew.widen(stop)
    limit = float(float_info(start.dtype).max) / 2
    if all(isinstance(end, int | float) and abs(end) < limit for end in (low, high)):
        drawn = _between(a, b, share)
        last = full(start.type, np.nextafter(*rounded([high, low], start.dtype)))
    else:  # the span may overflow, though half of it cannot
        scale = ew.select(ew.equal(ew.absolute(ew.subtract(b, a)), math.inf), 0.5, full(share.type, 1))
        drawn = ew.divide(_between(ew.multiply(a, scale), ew.multiply(b, scale), share), scale)
        last = ops.where(ops.isinf(wrap(stop)), math.nan, ops.nextafter(wrap(stop), wrap(start)))._read()
    drawn = ew.cast(drawn, start.dtype)
    return wrap(ew.select(ew.equal(drawn, stop), last, drawn))  # rounding can reach the end


def _between(start: Node, stop: Node, share: Node) -> Node:
    return ew.add(start, ew.multiply(ew.subtract(stop, start), share))


def _from_erf(value: Node) -> Node:
    return ew.multiply(ew.erfinv(value), math.sqrt(2))


def _standard_normal(key: ArrayLike | None, array_type: Type) -> Node:
    return _from_erf(ew.subtract(ew.multiply(unit(key, array_type, is_open=True), 2), 1))


@draw
def normal(
    shape: ShapeLike | None = None, dtype: Any = None, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, key: Any = None
) -> Array:
    """Normal numbers with mean `loc` and standard deviation `scale`. The parts of a complex one share its variance.

    >>> key = nv.random.key(0)
    >>> nv.random.normal((2,), key=key) == nv.random.normal((2,), key=key)
    array([ True,  True], dtype=bool)
    """
    result = None if dtype is None else as_dtype(dtype)
    given = 0.0 if loc is None else loc, 1.0 if scale is None else scale
    if result is not None and is_complex(result):
        centre, width = (wrap(as_node(x, result, device_of(key))) for x in given)
        extents = common_shape(centre.shape, width.shape) if shape is None else as_shape(shape)
        parts = wrap(_standard_normal(key, Type((2, *extents), real_dtype(result), centre.device))) * math.sqrt(0.5)
        drawn = centre + width * wrap(ew.make_complex(parts[0]._read(), parts[1]._read()))
        return wrap(broadcast_into(drawn._read(), extents))
    mean, deviation = parameters(given, shape, result, key)
    standard = _standard_normal(key, mean.type)
    return wrap(ew.cast(ew.add(ew.widen(mean), ew.multiply(ew.widen(deviation), standard)), mean.dtype))


@draw
def truncated_normal(
    lower: ArrayLike, upper: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None
) -> Array:
    """Standard normal floats between `lower` and `upper`.

    >>> nv.random.truncated_normal(-2, 2, shape=(3,)).shape
    (3,)
    """
    low, high = parameters((lower, upper), shape, dtype, key)
    are_numbers = isinstance(lower, int | float) and isinstance(upper, int | float)
    if are_numbers and not lower <= upper:
        raise InvalidValueError("", f"lower, {lower}, must not be above upper, {upper}")
    a, b = (wrap(ew.cast(bound, float64)) for bound in (low, high))  # in float32, erf is coarse long before the tail
    share = wrap(unit(key, a._type, is_open=True))
    start, stop = (ops.erf(bound / math.sqrt(2)) for bound in (a, b))
    below_one = 1 - 2.0**-53
    drawn = wrap(_from_erf(ops.clip(start + (stop - start) * share, -below_one, below_one)._read()))
    if not are_numbers or max(lower, -upper) >= _TAIL_FROM:
        is_left = b <= -_TAIL_FROM
        is_tail = is_left | (a >= _TAIL_FROM)
        near = ops.where(is_tail, ops.where(is_left, -b, a), _TAIL_FROM)
        far = ops.where(is_tail, ops.where(is_left, -a, b), math.inf)
        size = _tail_quantile(near, far, ops.where(is_left, 1 - share, share))
        drawn = ops.where(is_tail, ops.where(is_left, -size, size), drawn)
    result = ops.where(a == b, a / 2 + b / 2, ops.clip(drawn, a, b)).astype(low.dtype)._read()
    if are_numbers:
        return wrap(result)
    failure = Failure(InvalidValueError, "truncated_normal", "lower must not be above upper", user_line())
    is_valid = (~(a > b))._read()
    return wrap(ew.check(result, is_valid, is_valid, failure))


def _shifted_and_scaled(
    standard: Callable[[Array], Array], shape: ShapeLike | None, dtype: Any, loc: ArrayLike, scale: ArrayLike, key: Any
) -> Array:
    """`standard` maps numbers that are uniform between 0 and 1."""
    centre, width = parameters((0.0 if loc is None else loc, 1.0 if scale is None else scale), shape, dtype, key)
    drawn = standard(wrap(unit(key, centre.type, is_open=True)))._read()
    return wrap(ew.cast(ew.add(ew.widen(centre), ew.multiply(ew.widen(width), drawn)), centre.dtype))


@draw
def gumbel(shape: ShapeLike | None = None, dtype: Any = None, key: Any = None) -> Array:
    """Standard Gumbel floats.

    >>> nv.random.gumbel((3,)).shape
    (3,)
    """
    return _shifted_and_scaled(lambda u: -ops.log(-ops.log(u)), shape, dtype, 0.0, 1.0, key)


@draw
def laplace(
    shape: ShapeLike | None = None, dtype: Any = None, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, key: Any = None
) -> Array:
    """Laplace floats, whose density falls as `exp(-abs(x - loc) / scale)`.

    >>> nv.random.laplace(loc=[0.0, 10.0]).shape
    (2,)
    """
    return _shifted_and_scaled(
        lambda u: ops.copysign(ops.log(2 * ops.minimum(u, 1 - u)), u - 0.5), shape, dtype, loc, scale, key
    )


@draw
def logistic(
    shape: ShapeLike | None = None, dtype: Any = None, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, key: Any = None
) -> Array:
    """Logistic floats, whose distribution function is `sigmoid((x - loc) / scale)`.

    >>> nv.random.logistic((3,), scale=2.0).shape
    (3,)
    """
    return _shifted_and_scaled(lambda u: ops.log(u / (1 - u)), shape, dtype, loc, scale, key)


@draw
def cauchy(
    shape: ShapeLike | None = None, dtype: Any = None, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, key: Any = None
) -> Array:
    """Cauchy floats with median `loc`, half of which lie within `scale` of it.

    >>> nv.random.cauchy((3,), loc=1.0).shape
    (3,)
    """
    return _shifted_and_scaled(lambda u: ops.tan((u - 0.5) * math.pi), shape, dtype, loc, scale, key)


@draw
def exponential(shape: ShapeLike | None = None, dtype: Any = None, scale: ArrayLike = 1.0, key: Any = None) -> Array:
    """Exponential floats with mean `scale`.

    >>> nv.random.exponential((3,), scale=2.0).shape
    (3,)
    """
    return _shifted_and_scaled(lambda u: -ops.log(u), shape, dtype, 0.0, scale, key)


@draw
def lognormal(
    shape: ShapeLike | None = None, dtype: Any = None, mean: ArrayLike = 0.0, sigma: ArrayLike = 1.0, key: Any = None
) -> Array:
    """Floats whose logarithms are normal, with `mean` and standard deviation `sigma`.

    >>> nv.random.lognormal((3,), sigma=0.5).shape
    (3,)
    """
    centre, width = parameters((mean, sigma), shape, dtype, key)
    return ops.exp(normal(None, None, wrap(ew.widen(centre)), wrap(ew.widen(width)), key)).astype(centre.dtype)


@draw
def multivariate_normal(
    mean: ArrayLike,
    cov: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: Any = None,
    key: Any = None,
    *,
    method: str = "svd",
) -> Array:
    """Normal vectors along a last axis. The other axes of `mean` and `cov` broadcast with `shape`.

    "svd" takes a singular covariance too. "cholesky" is faster.

    >>> nv.random.multivariate_normal(nv.zeros(2), nv.eye(2), shape=(5,)).shape
    (5, 2)
    """
    given = promoted((mean, cov), floating=True, device=device_of(key))
    result = as_dtype(dtype, given[0].dtype)
    centre, spread = (wrap(ew.widen(parameters((wrap(node),), None, result, key)[0])) for node in given)
    if not centre.ndim or spread.shape[-2:] != centre.shape[-1:] * 2:
        raise InvalidValueError("", f"needs shapes (..., n) and (..., n, n), not {centre.shape} and {spread.shape}")
    if method not in ("svd", "cholesky"):
        raise InvalidValueError("", f'method must be "svd" or "cholesky", not {method!r}')
    root = symmetric_root(spread, "multivariate_normal") if method == "svd" else linalg.cholesky(spread)
    batch = () if shape is None else as_shape(shape)
    extents = *common_shape(batch, centre.shape[:-1], spread.shape[:-2]), centre.shape[-1]
    noise = wrap(_standard_normal(key, centre._type.with_shape(extents)))
    mixed = noise @ root.T if root.ndim == 2 else (noise[..., None, :] @ root.mT)[..., 0, :]
    return ops.astype(centre + mixed, result)


_TAIL_FROM = 4.0  # up to here, `erf` resolves a range to 1e-12
_SERIES_FROM, _SERIES_TERMS, _NEWTON_STEPS = 20.0, 9, 4


def _mills_ratio(x: Array) -> Array:
    """The mass beyond `x` over the density at `x`. Before `erfc` underflows, its asymptotic series takes over."""
    near = ops.where(x < _SERIES_FROM, x, _SERIES_FROM) * math.sqrt(0.5)
    inverse, series = 1 / x, ops.ones_like(x)
    for k in range(_SERIES_TERMS, 0, -1):
        series = 1 - (2 * k - 1) * inverse * inverse * series
    return ops.where(x < _SERIES_FROM, math.sqrt(math.pi / 2) * ops.erfc(near) * ops.exp(near * near), series * inverse)


def _tail_quantile(low: Array, high: Array, share: Array) -> Array:
    """The float64 below which lies `share` of the normal mass from `low`, at least _TAIL_FROM, to `high`."""
    at_low = _mills_ratio(low)

    def decay(step: Array) -> Array:
        """How much the logarithm of the mass beyond a point falls from `low` to `low + step`."""
        return step * (low + step / 2) + ops.log(at_low / _mills_ratio(low + step))

    width = ops.minimum(high - low, 100 / low)  # what lies further out is below any draw's resolution
    target = -ops.log1p(share * ops.expm1(-decay(width)))
    step = target / (low / 2 + ops.hypot(low, ops.sqrt(2 * target)) / 2)  # exact if the ratio were constant
    for _ in range(_NEWTON_STEPS):
        step = step - (decay(step) - target) * _mills_ratio(low + step)
    return low + step


def keys_for(key: Any, like: Array, count: int) -> Array:
    return split(ops.array(next_key() if key is None else key, device=like.device), count)


def open_unit(key: Array, like: Array) -> Array:
    return wrap(unit(key, like._type, is_open=True))


def first_accepted(propose: Callable[[Array, Array], tuple[Array, Array]], key: Array, like: Array) -> Array:
    """`propose(key, key)` gives candidates and which of them to accept."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, values, is_done = state
        candidates, is_accepted = propose(*split(fold_in(key, count)))
        return count + 1, ops.where(is_done, values, candidates), is_done | is_accepted

    start = ops.zeros((), int64, device=like.device), ops.zeros_like(like), ops.zeros_like(like, bool_)
    values: Array = while_loop(lambda state: ~ops.all(state[2]), attempt, start)[1]
    return values
