"""What distributions share: their two ways of being called, and the rules for supports and bad parameters.

A distribution is a class whose fields are its parameters, so a frozen one is a tree. Its formulas need not guard
against what lies outside the support, since `where` keeps what it drops out of the gradients.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

import attrs

from nuvec._core.base.errors import InvalidTypeError
from nuvec._core.primitives.transcendental import nudged
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.arrays.failures import named_op
from nuvec._frontend.arrays.operands import common_shape
from nuvec.special.functions import applied, nan_unless, real_floats


class method:
    """Makes `norm.pdf(x, loc, scale)` and `norm(loc, scale).pdf(x)` one op, whose `self` holds arrays of one float.

    Half floats arrive widened. A method with a parameter `given` also gets its point as the caller gave it.
    """

    def __init__(self, compute: Callable[..., Array]) -> None:
        self._op = cache(partial(_as_op, compute))

    def __get__(self, frozen: Any, cls: type) -> Callable[..., Array]:
        function = self._op(cls)
        return function if frozen is None else partial(function, **attrs.asdict(frozen, recurse=False))


def _as_op(compute: Callable[..., Array], cls: type) -> Callable[..., Array]:
    _, point, *wants_given = inspect.signature(compute).parameters.values()
    point = point.replace(name="k") if issubclass(cls, Discrete) else point
    signature = inspect.Signature([point, *inspect.signature(cls).parameters.values()])

    def function(*args: Any, **options: Any) -> Array:
        try:
            bound = signature.bind(*args, **options)
        except TypeError as error:
            raise InvalidTypeError("", f"takes {', '.join(signature.parameters)}; {error}") from None
        bound.apply_defaults()
        absent = [name for name, x in bound.arguments.items() if x is None is signature.parameters[name].default]
        given = {name: x for name, x in bound.arguments.items() if name not in absent}
        (x, *parameters), rounded = real_floats(*given.values())
        distribution = cls(**dict(zip([*given][1:], parameters, strict=True)))
        return rounded(compute(distribution, x, *[given[point.name]] * len(wants_given)))

    function.__name__, function.__qualname__ = compute.__name__, f"{cls.__name__}.{compute.__name__}"
    function.__doc__, function.__module__ = compute.__doc__, cls.__module__
    function.__dict__["__signature__"] = signature
    return named_op(function.__qualname__, pure=True)(function)


def exp_of(log_density: Array) -> Array:
    """Where a density vanishes, so does its gradient, though that of its logarithm may be infinite."""
    return ops.where(log_density == -math.inf, 0, ops.exp(log_density))


def from_tails(wanted: Array, other: Array, in_logs: bool) -> Array:
    """For a distribution whose two tails each keep their precision, and do not underflow."""
    return ops.where(wanted < other, ops.log(wanted), ops.log1p(-other)) if in_logs else wanted


def from_log_tail(logarithm: Array, is_wanted: Array | bool, in_logs: bool) -> Array:
    """Given the logarithm of one tail, that tail or the other."""
    if not in_logs:
        return ops.where(is_wanted, exp_of(logarithm), 0 - ops.expm1(logarithm))
    other = ops.where(logarithm > -0.7, ops.log(-ops.expm1(logarithm)), ops.log1p(-exp_of(logarithm)))
    return ops.where(is_wanted, logarithm, other)


class Univariate:
    """The formulas of a subclass take z, which is x less `loc`, over `scale` if there is one."""

    __slots__ = ()
    __attrs_attrs__: ClassVar[Any]
    _support: ClassVar[tuple[float, float]] = -math.inf, math.inf

    def _standardised(self, x: Array) -> tuple[Array, Array]:
        """z, and whether the parameters are valid."""
        raise NotImplementedError

    def _is_valid(self) -> ArrayLike:
        return True

    def _log_density(self, z: Array) -> Array:
        raise NotImplementedError

    def _vanishes(self, z: Array) -> ArrayLike:
        """Where the density is 0 inside the support. Asking its formula would make a gradient compute the value."""
        return False

    def _density(self, z: Array) -> Array:
        """For its derivatives. The logarithm cannot give them where the density is 0, but rises."""
        return ops.where(self._vanishes(z), 0, exp_of(self._log_density(z)))

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        raise NotImplementedError

    def _beyond(self, z: Array) -> tuple[Array, Array]:
        """Where the lower tail is empty, and where the upper one is."""
        return z <= self._support[0], z >= self._support[1]

    def _checked(self, x: Array, formula: Callable[[Array], Array]) -> Array:
        common_shape(x.shape, *(parameter.shape for parameter in attrs.astuple(self, recurse=False)))
        z, is_valid = self._standardised(x)
        return formula(z) * nan_unless(is_valid & self._is_valid(), z)

    def _probability(self, x: Array, upper: bool, in_logs: bool) -> Array:
        def formula(z: Array) -> Array:
            (none, whole), (nothing, everything) = self._beyond(z)[:: -1 if upper else 1], _ENDS[in_logs]
            inside = self._tail(z, upper, in_logs)
            return ops.where(whole, everything, ops.where(none | (inside == -math.inf), nothing, inside))

        return self._checked(x, formula)

    @method
    def cdf(self, x: Array) -> Array:
        """The probability of a value of at most the first argument."""
        return self._probability(x, False, False)

    @method
    def sf(self, x: Array) -> Array:
        """`1 - cdf`, accurate where that is small."""
        return self._probability(x, True, False)

    @method
    def logcdf(self, x: Array) -> Array:
        """The logarithm of `cdf`, accurate where that underflows or rounds to 1."""
        return self._probability(x, False, True)

    @method
    def logsf(self, x: Array) -> Array:
        """The logarithm of `sf`, accurate where that underflows or rounds to 1."""
        return self._probability(x, True, True)


_ENDS = {False: (0, 1), True: (-math.inf, 0)}


class Continuous(Univariate):
    __slots__ = ()
    loc: ArrayLike
    scale: ArrayLike

    def _standardised(self, x: Array) -> tuple[Array, Array]:
        return (x - self.loc) / self.scale, self.scale > 0

    def _logpdf(self, z: Array) -> Array:
        inside = self._log_density(z) - ops.log(self.scale)
        if self._support[0] == -math.inf:
            return inside
        return ops.where(self._is_outside(z) | self._vanishes(z), -math.inf, inside)

    def _pdf(self, z: Array) -> Array:
        inside = applied(nudged, self._density(z) / self.scale, ops.exp(self._logpdf(z)))
        return inside if self._support[0] == -math.inf else ops.where(self._is_outside(z), 0, inside)

    def _is_outside(self, z: Array) -> Array:
        low, high = self._support
        return (z < low) | (z == high if high == math.inf else z > high)

    @method
    def logpdf(self, x: Array) -> Array:
        """The logarithm of the density."""
        return self._checked(x, self._logpdf)

    @method
    def pdf(self, x: Array) -> Array:
        """The density."""
        return self._checked(x, self._pdf)


class Discrete(Univariate):
    """On whole numbers from 0 to `_last`."""

    __slots__ = ()
    loc: ArrayLike

    def _last(self) -> ArrayLike:
        return math.inf

    def _standardised(self, x: Array) -> tuple[Array, Array]:
        return x - self.loc, ~ops.isnan(x - self.loc)

    def _beyond(self, z: Array) -> tuple[Array, Array]:
        return z < 0, z >= self._last()

    def _is_possible(self, k: Array) -> Array:
        return (k >= 0) & ops.less_equal(k, self._last()) & (k - ops.floor(k) == 0)

    def _logpmf(self, k: Array) -> Array:
        return ops.where(~self._is_possible(k) | self._vanishes(k), -math.inf, self._log_density(k))

    def _pmf(self, k: Array) -> Array:
        return ops.where(self._is_possible(k), applied(nudged, self._density(k), ops.exp(self._log_density(k))), 0)

    @method
    def logpmf(self, k: Array) -> Array:
        """The logarithm of the probability of `k`."""
        return self._checked(k, self._logpmf)

    @method
    def pmf(self, k: Array) -> Array:
        """The probability of `k`."""
        return self._checked(k, self._pmf)
