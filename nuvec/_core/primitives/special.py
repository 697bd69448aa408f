"""The element-wise primitives behind `nv.special` and `nv.stats`.

Where a slope has no formula, or one that cancels, it is a primitive of its own: the recipe's derivative, in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial, reduce

from nuvec._core.base.dtypes import float64
from nuvec._core.base.errors import InvalidValueError
from nuvec._core.graph.node import Node
from nuvec._core.graph.primitive import STEEP
from nuvec._core.graph.schema import Fields, OpSchema, register, require, require_alike
from nuvec._core.primitives import elementwise as ew
from nuvec._core.primitives.elementwise import add, divide, multiply, negative, subtract
from nuvec._core.primitives.elementwise_records import Builder, by, op
from nuvec._core.primitives.transcendental import polygamma
from nuvec._core.scalar import bessel, exp_log, incomplete, normal
from nuvec._core.scalar import gamma as gammas
from nuvec._core.scalar.smooth import Recipe, derivative, whole

_MAX_ORDER = 4  # each order triples the code, and a fitted polynomial loses two digits to it
_RECIPES: dict[str, tuple[Recipe, int]] = {}  # with their counts of inputs


def _special(name: str, recipe: Recipe, *slopes: Callable[..., Node] | None, inputs: int = 0) -> Builder:
    """A slope takes `(result, *inputs)`. For None, the recipe is differentiated.

    With `inputs`, the last of them is a flag, and the recipe is for float64 alone.
    """
    if None in slopes:
        _RECIPES[name] = recipe, inputs or len(slopes)
    rules = [by(slope or partial(_slope, name, (place,))) for place, slope in enumerate(slopes)]
    scalar = _in_double(recipe) if inputs else whole(recipe) if None in slopes else recipe
    return op(name, scalar, *rules, *[None] * bool(inputs), costly=True, hazard=STEEP)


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


def _bell(x: Node, factor: float) -> Node:
    return ew.exp(multiply(multiply(x, factor), x))


def _log_slope(a: Node, x: Node) -> Node:
    """Of (a - 1) log(x), which is level for a = 1 even at 0."""
    return divide(subtract(a, 1), ew.select(ew.bitwise_and(ew.equal(a, 1), ew.equal(x, 0)), 1, x))


def _tail_slope(log_density: Node, upper: Node) -> Node:
    """Where the density vanishes, so do its derivatives, though those of its logarithm do not."""
    density = ew.select(ew.equal(log_density, -math.inf), 0, ew.exp(log_density))
    return ew.select(ew.equal(upper, 0), density, negative(density))


_ROOT_2PI = math.sqrt(2 * math.pi)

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
riemann_zeta = _special("riemann_zeta", gammas.riemann_zeta, None)
zeta: Builder = _special("zeta", gammas.hurwitz_zeta, None, lambda y, s, q: multiply(negative(s), zeta(add(s, 1), q)))

log_gamma_density = _special(
    "log_gamma_density",
    gammas.log_gamma_density,
    lambda y, a, x: subtract(ew.log(x), polygamma(0)(a)),
    lambda y, a, x: subtract(_log_slope(a, x), 1),
)
log_beta_density = _special(
    "log_beta_density",
    gammas.log_beta_density,
    lambda y, a, b, x: subtract(ew.log(x), _slope("betaln", (0,), y, a, b)),
    lambda y, a, b, x: subtract(ew.log1p(negative(x)), _slope("betaln", (1,), y, a, b)),
    lambda y, a, b, x: subtract(_log_slope(a, x), _log_slope(b, subtract(1, x))),
)

# The last input of these says, by not being 0, that the upper tail is wanted.
gammainc = _special(
    "gammainc",
    partial(incomplete.gamma_tail, in_logs=False),
    None,
    lambda y, a, x, upper: _tail_slope(log_gamma_density(a, x), upper),
    inputs=3,
)
betainc = _special(
    "betainc",
    partial(incomplete.beta_tail, in_logs=False),
    None,
    None,
    lambda y, a, b, x, upper: _tail_slope(log_beta_density(a, b, x), upper),
    inputs=4,
)
log_gammainc = _special("log_gammainc", partial(incomplete.gamma_tail, in_logs=True), None, None, inputs=3)
log_betainc = _special("log_betainc", partial(incomplete.beta_tail, in_logs=True), None, None, None, inputs=4)
