"""The element-wise primitives behind `nv.special` and `nv.stats`.

Where a slope has no formula, or one that cancels, it is a primitive of its own: the recipe's derivative, in float64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial, reduce

from nuvec._core.base.dtypes import float64
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.graph.primitive import STEEP
from nuvec._core.graph.schema import Fields, OpSchema, register, require, require_alike
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.elementwise import add, divide, multiply, negative, subtract
from nuvec._core.primitives.elementwise_records import Builder, by, op
from nuvec._core.primitives.sources import full
from nuvec._core.primitives.transcendental import polygamma
from nuvec._core.scalar import bessel, densities, exp_log, incomplete, normal, zetas
from nuvec._core.scalar import gamma as gammas
from nuvec._core.scalar.code import Scalar
from nuvec._core.scalar.smooth import Recipe, derivative, exp, magnitude, whole

_MAX_ORDER = 4  # each order triples the code, and a fitted polynomial loses two digits to it
_RECIPES: dict[str, tuple[Recipe, int]] = {}  # with their counts of inputs


def _special(name: str, recipe: Recipe, *slopes: Builder | None, has_flag: bool = False) -> Builder:
    """A slope takes `(result, *inputs)`. For None, the recipe is differentiated.

    A flag is one more input, which has no slope. A recipe with one is for float64 alone.
    """
    if None in slopes or has_flag:
        _RECIPES[name] = recipe, len(slopes) + has_flag
    rules = [by(slope or partial(_slope, name, (place,))) for place, slope in enumerate(slopes)]
    scalar = _in_double(recipe) if has_flag else whole(recipe) if None in slopes else recipe
    return op(name, scalar, *rules, *[None] * has_flag, costly=True, hazard=STEEP)


def _in_double(recipe: Recipe) -> Recipe:
    one_call = whole(recipe)
    return lambda *inputs: one_call(*(x.cast(float64) for x in inputs)).cast(inputs[0].dtype)


def _slope(name: str, places: tuple[int, ...], result: Node, *inputs: Node) -> Node:
    if len(places) > _MAX_ORDER:
        raise InvalidValueError(name, f"has derivatives up to order {_MAX_ORDER} only")
    return _derivative(name, tuple(sorted(places)))(*inputs)


@cache
def _derivative(name: str, places: tuple[int, ...]) -> Builder:
    recipe, count = _RECIPES[name]
    scalar = _in_double(reduce(derivative, places, recipe))
    rules = [by(partial(_slope, name, (*places, place))) for place in range(count)]
    schema = _SLOPE._replace(fields=lambda op: {"of": name, "by": list(places)})
    return op(f"{name} slope", scalar, *rules, costly=True, hazard=STEEP, saved_as=schema)


def _read_slope(fields: Fields, *inputs: Node) -> Node:
    name = fields.choice("of", _RECIPES)
    require(len(inputs) == _RECIPES[name][1], f"{name} takes {_RECIPES[name][1]} inputs")
    require_alike(inputs, "f")
    places = fields.integers("by", None, 0, len(inputs) - 1)
    require(0 < len(places) <= _MAX_ORDER, f"'by' should have from 1 to {_MAX_ORDER} entries")
    return _slope(name, places, inputs[0], *inputs)


_SLOPE = OpSchema("slope", range(1, 5), _read_slope)
register(_SLOPE)


def _logistic_density(x: Scalar) -> Scalar:
    """Unlike the slope of `sigmoid`, it keeps its digits where that function rounds to 1."""
    decayed = exp(-magnitude(x))
    return decayed / ((1 + decayed) * (1 + decayed))


def _bell(x: Node, factor: float) -> Node:
    return ew.exp(multiply(multiply(x, factor), x))


def _log_slope(a: Node, x: Node) -> Node:
    """Of (a - 1) log(x), which is level for a = 1 even at 0."""
    return divide(subtract(a, 1), ew.select(ew.bitwise_and(ew.equal(a, 1), ew.equal(x, 0)), 1, x))


def _times(density: Node, log_slope: Node) -> Node:
    """Where a density vanishes, so does its slope, though that of its logarithm may be infinite."""
    return ew.select(ew.equal(density, 0), 0, multiply(density, log_slope))


def _is_lowered(a: Node, x: Node) -> Node:
    """Near 0, a small power of x is differentiated by lowering it, since the slope of its logarithm has a pole."""
    return ew.bitwise_and(ew.bitwise_and(ew.less_equal(2, a), ew.less(a, 8)), ew.less(x, 0.5))


def _gamma_density_slope(y: Node, a: Node, x: Node) -> Node:
    lowered = multiply(gamma_density(subtract(a, 1), x), subtract(1, divide(x, subtract(a, 1))))
    return ew.select(_is_lowered(a, x), lowered, _times(y, _LOG_GAMMA_SLOPES[1](y, a, x)))


def _beta_density_slope(y: Node, a: Node, b: Node, x: Node) -> Node:
    rest = subtract(1, x)
    at_0, at_1, power_a, power_b = _is_lowered(a, x), _is_lowered(b, rest), subtract(a, 1), subtract(b, 1)
    density = beta_density(ew.select(at_0, power_a, a), ew.select(at_0, b, power_b), x)
    from_0 = subtract(1, divide(multiply(power_b, x), multiply(power_a, rest)))
    from_1 = subtract(divide(multiply(power_a, rest), multiply(power_b, x)), 1)
    lowered = multiply(multiply(density, add(power_a, b)), ew.select(at_0, from_0, from_1))
    return ew.select(ew.bitwise_or(at_0, at_1), lowered, _times(y, _LOG_BETA_SLOPES[2](y, a, b, x)))


def _density(name: str, log_recipe: Recipe, log_slopes: Sequence[Builder], by_point: Builder) -> Builder:
    by_shapes = [lambda y, *inputs, slope=slope: _times(y, slope(y, *inputs)) for slope in log_slopes[:-1]]
    return _special(name, lambda *inputs: exp_log.exp(log_recipe(*inputs)), *by_shapes, by_point)


def _tails(name: str, recipe: Recipe, density: Builder, shapes: int) -> tuple[Builder, Builder]:
    """A tail and its logarithm. They take the shapes, the point, and a flag that is not 0 for the upper tail."""

    def slope(y: Node, *inputs: Node) -> Node:
        size = density(*inputs[:-1])
        return ew.select(ew.equal(inputs[-1], 0), size, negative(size))

    def by_shape(place: int, y: Node, *inputs: Node) -> Node:
        """The recipe treats a shape of 0 as a constant, so the slope there is taken just beside it."""
        moved = add(inputs[place], ew.select(ew.equal(inputs[place], 0), full(y.type, 1e-30), 0))
        return _slope(name, (place,), y, *inputs[:place], moved, *inputs[place + 1 :])

    def log_slope(y: Node, *inputs: Node) -> Node:
        """The recipe's derivative follows a small tail past its underflow. A large one needs the density's care."""
        of_large = multiply(slope(y, *inputs), ew.exp(negative(y)))
        return ew.select(ew.less(y, -1), _slope(f"log_{name}", (shapes,), y, *inputs), of_large)

    by_shapes = [partial(by_shape, place) for place in range(shapes)]
    return (
        _special(name, partial(recipe, in_logs=False), *by_shapes, slope, has_flag=True),
        _special(f"log_{name}", partial(recipe, in_logs=True), *[None] * shapes, log_slope, has_flag=True),
    )


_ROOT_2PI = math.sqrt(2 * math.pi)

_expit_slope = _special("expit_slope", _logistic_density, None)
expit = _special("expit", exp_log.sigmoid, lambda y, x: _expit_slope(x))
logit = _special("logit", exp_log.logit, lambda y, p: divide(1, multiply(p, subtract(1, p))))
log_ratio = _special("log_ratio", exp_log.log_ratio, lambda y, a, b: divide(1, a), lambda y, a, b: divide(-1, b))

erfcx = _special("erfcx", normal.erfcx, None)
ndtr = _special("ndtr", normal.ndtr, lambda y, x: multiply(_bell(x, -0.5), 1 / _ROOT_2PI))
_log_ndtr_slope = _special("log_ndtr_slope", normal.log_ndtr_slope, None)
log_ndtr = _special("log_ndtr", normal.log_ndtr, lambda y, x: _log_ndtr_slope(x))
ndtri = _special("ndtri", normal.ndtri, lambda y, p: multiply(_bell(y, 0.5), _ROOT_2PI))

i1 = _special("i1", partial(bessel.modified, order=1, scaled=False), None)
i0 = _special("i0", whole(partial(bessel.modified, order=0, scaled=False)), lambda y, x: i1(x))
i0e = _special("i0e", partial(bessel.modified, order=0, scaled=True), None)
i1e = _special("i1e", partial(bessel.modified, order=1, scaled=True), None)
j1 = _special("j1", partial(bessel.first_kind, order=1), None)
j0 = _special("j0", whole(partial(bessel.first_kind, order=0)), lambda y, x: negative(j1(x)))

gamma = _special("gamma", gammas.gamma, lambda y, x: multiply(y, polygamma(0)(x)))
betaln = _special("betaln", gammas.betaln, None, None)
beta = _special(
    "beta",
    gammas.beta,
    lambda y, a, b: multiply(y, _slope("betaln", (0,), y, a, b)),
    lambda y, a, b: multiply(y, _slope("betaln", (1,), y, a, b)),
)
riemann_zeta = _special("riemann_zeta", zetas.riemann, None)
zeta: Builder = _special("zeta", zetas.hurwitz, None, lambda y, s, q: multiply(negative(s), zeta(add(s, 1), q)))

log_t_peak = _special("log_t_peak", densities.log_t_peak, None)
_digamma_gap = _special("digamma_gap", gammas.digamma_gap, None, None)

_LOG_GAMMA_SLOPES: list[Builder] = [
    lambda y, a, x: subtract(ew.log(x), polygamma(0)(a)),
    lambda y, a, x: subtract(_log_slope(a, x), 1),
]
_LOG_BETA_SLOPES: list[Builder] = [
    lambda y, a, b, x: subtract(ew.log(x), _digamma_gap(a, b)),
    lambda y, a, b, x: subtract(ew.log1p(negative(x)), _digamma_gap(b, a)),
    lambda y, a, b, x: subtract(_log_slope(a, x), _log_slope(b, subtract(1, x))),
]
log_gamma_density = _special("log_gamma_density", densities.log_gamma_density, *_LOG_GAMMA_SLOPES)
log_beta_density = _special("log_beta_density", densities.log_beta_density, *_LOG_BETA_SLOPES)
gamma_density = _density("gamma_density", densities.log_gamma_density, _LOG_GAMMA_SLOPES, _gamma_density_slope)
beta_density = _density("beta_density", densities.log_beta_density, _LOG_BETA_SLOPES, _beta_density_slope)

gammainc, log_gammainc = _tails("gammainc", incomplete.gamma_tail, gamma_density, 1)
betainc, log_betainc = _tails("betainc", incomplete.beta_tail, beta_density, 2)
