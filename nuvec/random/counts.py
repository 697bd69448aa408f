"""Poisson, binomial and multinomial counts: by search where the mean is small, and by rejection elsewhere."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nuvec._core.base.dtypes import DType, extremes, float64, float_info, int64, is_float, is_integer
from nuvec._core.base.errors import Failure, InvalidTypeError, InvalidValueError, RangeError, user_line
from nuvec._core.primitives.elementwise import check
from nuvec._frontend import ops
from nuvec._frontend.arrays.arguments import ShapeLike, as_dtype
from nuvec._frontend.arrays.array import Array, ArrayLike, wrap
from nuvec._frontend.arrays.failures import impure_op
from nuvec._frontend.arrays.operands import device_of
from nuvec._frontend.arrays.scalars import marking
from nuvec._frontend.ops.promotion import exact_node
from nuvec._frontend.transforms.branches import cond
from nuvec._frontend.transforms.derivatives import stop_gradient
from nuvec._frontend.transforms.loops import scan, while_loop
from nuvec.random.discrete import required
from nuvec.random.distributions import checked, first_accepted, keys_for, open_unit, parameters

_MAX_RATE = 1e12  # beyond it, the acceptance test loses too many digits
_MAX_SEARCHED_RATE = 10


def _count_dtype(dtype: Any) -> DType:
    result = as_dtype(dtype, int64)
    if not is_integer(result):
        raise InvalidTypeError("", f"draws integers, not {result}")
    return result


def _as_counts(name: str, counts: Array, dtype: DType) -> Array:
    """A cast alone would silently saturate."""
    if dtype.itemsize == 8:
        return counts.astype(dtype)
    failure = Failure(RangeError, name, f"it drew {{}}, which does not fit {dtype}; use a wider dtype", user_line())
    fits = counts <= extremes(dtype)[1]
    return wrap(check(counts.astype(dtype)._read(), fits._read(), counts._read(), failure))


def _by_search(first_mass: Array, growth: Callable[[Array], Array], key: Array) -> Array:
    """Walk up the distribution function until it passes a uniform draw. Mass k + 1 is mass k * growth(k) / (k + 1)."""

    def is_short(state: tuple[Array, Array, Array]) -> Array:
        _, mass, left = state
        return (left > mass) & (mass > 1e-30)  # rounding may leave a little that no mass covers

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        count, mass, left = state
        moved = count + 1, mass * growth(count) / (count + 1), left - mass
        return tuple(ops.where(is_short(state), new, old) for new, old in zip(moved, state, strict=True))

    start = ops.zeros_like(first_mass), first_mass, open_unit(key, first_mass)
    counts: Array = while_loop(lambda state: ops.any(is_short(state)), step, start)[0]
    return counts


def _transformed_rejection(
    a: Array, b: Array, centre: Array, bound: Array, most: ArrayLike, log_mass: Callable[[Array], Array], key: Array
) -> Array:
    """Hörmann's method (1993), with his constants for each distribution."""

    def propose(first: Array, second: Array) -> tuple[Array, Array]:
        u = open_unit(first, a) - 0.5
        margin = 0.5 - abs(u)
        k = ops.floor((2 * a / margin + b) * u + centre)
        height, inside = ops.log(open_unit(second, a) * bound / (a / (margin * margin) + b)), ops.clip(k, 0, most)
        return k, (k == inside) & (height <= log_mass(inside))

    return first_accepted(propose, key, a)


def _poisson_by_rejection(rate: Array, key: Array) -> Array:
    b = 0.931 + 2.53 * ops.sqrt(rate)
    a, bound = 0.02483 * b - 0.059, 1.1239 + 1.1328 / (b - 3.4)
    return _transformed_rejection(
        a, b, rate + 0.43, bound, math.inf, lambda k: k * ops.log(rate) - rate - ops.lgamma(k + 1), key
    )


@marking
@impure_op
def poisson(lam: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None) -> Array:
    """Poisson counts with mean `lam`; int64 unless `dtype` is given.

    `lam` may be up to 1e12.

    >>> nv.random.poisson([0.0, 4.0], shape=(5, 2)).shape
    (5, 2)
    """
    result, rule = _count_dtype(dtype), f"lam must be from 0 to {_MAX_RATE:g}"
    (rate,) = map(stop_gradient, checked("poisson", (lam,), shape, key, lambda x: (x >= 0) & (x <= _MAX_RATE), rule))
    is_small, (first, second) = rate < _MAX_SEARCHED_RATE, keys_for(key, rate, 2)
    small = _by_search(ops.exp(-ops.where(is_small, rate, 0)), lambda k: rate, first)
    large = _poisson_by_rejection(ops.where(is_small, _MAX_SEARCHED_RATE, rate), second)
    return _as_counts("poisson", ops.where(is_small, small, large), result)


def _binomial_by_rejection(n: Array, p: Array, key: Array) -> Array:
    """For means from 10 up and `p` up to one half."""
    deviation, mode = ops.sqrt(n * p * (1 - p)), ops.floor((n + 1) * p)
    b = 1.15 + 2.53 * deviation
    a, bound = 0.0248 * b + 0.01 * p - 0.0873, (2.83 + 5.1 / b) * deviation

    def log_mass(k: Array) -> Array:
        return (k - mode) * ops.log(p / (1 - p)) - ops.lgamma(k + 1) - ops.lgamma(n - k + 1)

    peak = log_mass(mode)
    return _transformed_rejection(a, b, n * p + 0.5, bound, n, lambda k: log_mass(k) - peak, key)


def _trials(name: str, n: ArrayLike, shape: ShapeLike, beside: Array) -> Array:
    rule = f"n must be a whole number from 0 to {_MAX_RATE:g}"
    (trials,) = checked(name, (n,), shape, beside, lambda x: (x >= 0) & (x <= _MAX_RATE) & (x % 1 == 0), rule)
    return stop_gradient(trials)  # type: ignore[no-any-return]


def _chances(name: str, p: ArrayLike, shape: ShapeLike | None, beside: Array) -> Array:
    (chance,) = checked(name, (p,), shape, beside, lambda x: (x >= 0) & (x <= 1), "p must be from 0 to 1")
    return stop_gradient(chance)  # type: ignore[no-any-return]


def _successes(trials: Array, chance: Array, keys: Array) -> Array:
    rarer = ops.minimum(chance, 1 - chance)
    is_small = trials * rarer < _MAX_SEARCHED_RATE
    few, odds = ops.where(is_small, trials, 0), rarer / (1 - rarer)
    small = _by_search(ops.exp(few * ops.log1p(-rarer)), lambda k: (few - k) * odds, keys[0])
    others = ops.where(is_small, 100, trials), ops.where(is_small, 0.5, rarer), keys[1]
    large = cond(is_small.all(), lambda *_: small, _binomial_by_rejection, *others)
    counts = ops.where(is_small, ops.minimum(small, trials), large)
    return ops.where(chance > 0.5, trials - counts, counts)


@marking
@impure_op
def binomial(n: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None) -> Array:
    """The successes in `n` trials, each with probability `p`; int64 unless `dtype` is given.

    `n` may be up to 1e12.

    >>> nv.random.binomial(10, 0.5, shape=(3,)).shape
    (3,)
    """
    result, like = _count_dtype(dtype), wrap(parameters((n, p), shape, float64, key)[0])
    keys = keys_for(key, like, 2)
    trials, chance = _trials("binomial", n, like.shape, keys), _chances("binomial", p, like.shape, keys)
    return _as_counts("binomial", _successes(trials, chance, keys), result)


@impure_op
def multinomial(
    n: ArrayLike, pvals: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None, key: Any = None
) -> Array:
    """How often each outcome comes up in `n` trials, along a last axis after `shape`; int64 unless `dtype` is given.

    The last axis of `pvals` has the probabilities. As in NumPy, the last outcome gets what the others leave of 1.

    >>> nv.random.multinomial(10, [0.2, 0.3, 0.5], shape=(2,)).sum(-1)
    array([10, 10], dtype=int64)
    """
    result, given = _count_dtype(dtype), exact_node(pvals, device_of(n, key))
    if not given.ndim or not given.shape[-1]:
        raise InvalidValueError("", f"pvals needs an axis with at least one outcome, not shape {given.shape}")
    chances = ops.moveaxis(_chances("multinomial", pvals, None, wrap(given)), -1, 0)
    slack = max(8 * float(float_info(given.dtype).eps), 1e-12) if is_float(given.dtype) else 0
    left = 1 - chances[:-1].sum(0)
    left = required(left, left >= -slack, InvalidValueError, "multinomial", "pvals must add up to at most 1")
    chances[-1] = ops.where(abs(left - chances[-1]) <= slack, chances[-1], ops.maximum(left, 0))  # 0 stays 0
    shares = ops.where(chances > 0, ops.minimum(chances / ops.cumsum(chances[::-1], 0)[::-1], 1), 0)
    trials = _trials("multinomial", n, parameters((n, left), shape, float64, key)[0].shape, left)

    def take(trials: Array, outcome: tuple[Array, Array]) -> tuple[Array, Array]:
        count = _successes(trials, ops.broadcast_to(outcome[0], trials.shape), outcome[1])
        return trials - count, count

    keys = keys_for(key, trials, 2 * len(shares))
    counts = scan(take, trials, (shares, keys.reshape(len(keys) // 2, 2, 2)))[1]
    return _as_counts("multinomial", ops.moveaxis(counts, 0, -1), result)
