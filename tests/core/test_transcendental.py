"""Accuracy and special cases of the transcendental functions, against NumPy and SciPy in wider precision."""

import mpmath as mp
import numpy as np
import pytest
from scipy import special
from tools.measure_accuracy import CASES, WIDE, any_floats, errors, samples

import nuvec as nv

SIZE = 1 << 14  # points per range; every call is padded to one length, so each function compiles once per dtype

pytestmark = [
    pytest.mark.parametrize("dtype", [np.float32, np.float64]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def run(name, *inputs):
    padded = [nv.array(np.resize(x, 8 * SIZE)) for x in inputs]
    result = np.asarray(getattr(nv, name)(*padded))[: inputs[0].size]
    assert result.dtype == inputs[0].dtype
    return result


def assert_accurate(name, oracle, limit, *inputs):
    """Within `limit` last places, and the very same value where the answer is NaN, infinite or a zero."""
    dtype = inputs[0].dtype.type
    if np.finfo(WIDE[dtype]).nmant == np.finfo(dtype).nmant:
        limit += 3  # long double is float64 on this platform, so the oracle errs as much as we do
    actual, exact = run(name, *inputs), oracle(*(x.astype(WIDE[dtype]) for x in inputs))
    found = errors(actual, exact)
    at = found.argmax()
    assert found[at] <= limit, f"{name}{tuple(x[at] for x in inputs)} gave {actual[at]!r}, not {exact[at]!r}"


def edge_values(dtype):
    info = np.finfo(dtype)
    limits = np.array([info.smallest_subnormal, info.smallest_normal, info.eps, info.max], dtype)
    sizes = np.concatenate([limits, np.array([0, 0.5, 1, 2, 3, 1 / info.eps + 1, 1e9, np.inf, np.nan], dtype)])
    return np.concatenate([sizes, -sizes])


def with_neighbours(x):
    return np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])


@pytest.mark.parametrize("name", CASES)
def test_accuracy(name, dtype):
    case = CASES[name]
    size = SIZE >> 7 if case.is_slow and dtype is np.float64 else SIZE
    assert_accurate(name, case.oracle, case.limit, *samples(case, np.random.default_rng(0), dtype, size))


@pytest.mark.parametrize("name", CASES)
def test_special_values_and_thresholds(name, dtype):
    case, edges = CASES[name], edge_values(dtype)
    if case.arity == 2:
        inputs = [grid.ravel() for grid in np.meshgrid(edges, edges)]
    else:
        points = with_neighbours(np.concatenate([edges, np.log(edges)]))
        inputs = [np.abs(points) if case.is_positive else points]
    assert_accurate(name, case.oracle, case.limit, *inputs)


def test_exact_values(dtype):
    zero, one = np.zeros(1, dtype), np.ones(1, dtype)
    assert run("exp", zero) == run("cos", zero) == 1
    assert run("log", one) == run("acos", one) == run("acosh", one) == run("lgamma", one) == run("lgamma", 2 * one) == 0
    assert 4 * run("atan", one) == 2 * run("asin", one) == 2 * run("acos", zero) == run("acos", -one) == dtype(np.pi)
    assert 4 * run("atan2", one, one) == run("atan2", zero, -one) == dtype(np.pi)
    assert run("atan2", one, -one) == dtype(0.75 * np.pi)


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_saturates_at_one(name, dtype):
    x = np.linspace(3, 30, 8 * SIZE, dtype=dtype)
    y = run(name, x)
    assert (y <= 1).all()
    assert (y[x > 20] == 1).all()


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_close_to_multiples_of_half_pi(name, dtype):
    """Continued fractions give, for every exponent, a float that makes the reduction cancel the most."""
    info, scale = np.finfo(dtype), 1 << 1300

    def arctan_of_inverse(n):
        return sum((-1) ** k * (scale // n ** (2 * k + 1) // (2 * k + 1)) for k in range(300))

    half_pi = 8 * arctan_of_inverse(5) - 2 * arctan_of_inverse(239)
    angles = []
    for exponent in range(-info.nmant, info.maxexp - info.nmant):
        a, b = half_pi, (scale << info.nmant + exponent >> info.nmant) % half_pi
        previous, mantissa = 0, 1
        while (following := a // b * mantissa + previous) < 2 << info.nmant:
            previous, mantissa, a, b = mantissa, following, b, a % b
        angles.append(np.ldexp(float(mantissa), exponent))
    assert_accurate(name, getattr(np, name), 1.5, np.array(angles, dtype))


def test_power_accuracy(dtype):
    rng = np.random.default_rng(0)
    bases = [np.abs(any_floats(rng, dtype, SIZE)), rng.uniform(0.5, 2, 2 * SIZE), rng.normal(1, 1e-5, SIZE)]
    x = np.concatenate(bases, dtype=dtype)
    reach = -np.log(np.finfo(dtype).smallest_subnormal) + 2
    assert_accurate("power", np.power, 1.5, x, (rng.uniform(-reach, reach, x.size) / np.log(x)).astype(dtype))
    assert_accurate("power", np.power, 1.5, any_floats(rng, dtype, SIZE), any_floats(rng, dtype, SIZE))
    negative, integers = rng.uniform(-9, 0, SIZE), rng.integers(-50, 50, SIZE)
    assert_accurate("power", np.power, 1.5, negative.astype(dtype), integers.astype(dtype))


def test_power_special_values(dtype):
    x, y = np.meshgrid(edge_values(dtype), edge_values(dtype))
    assert_accurate("power", np.power, 1.5, x.ravel(), y.ravel())


def test_power_is_exact_when_the_result_is_a_float(dtype):
    info = np.finfo(dtype)
    cases = [(b, n, b**n) for b in range(-300, 300) for n in range(54) if abs(b**n) <= 2 << info.nmant]
    cases += [(b * b, 0.5, b) for b in range(4096)]
    cases += [(2, n, 2.0**n) for n in range(info.minexp - info.nmant, info.maxexp)]
    cases += [(x, 1, x) for x in any_floats(np.random.default_rng(0), dtype, SIZE)]
    x, y, expected = np.array(cases, dtype).T
    np.testing.assert_array_equal(run("power", x, y), expected)


def test_logarithms_are_exact_at_whole_powers(dtype):
    info = np.finfo(dtype)
    twos, tens = np.arange(info.minexp - info.nmant, info.maxexp), np.arange(int(np.log10(info.max)) + 1)
    np.testing.assert_array_equal(run("log2", np.ldexp(dtype(1), twos)), twos)
    np.testing.assert_array_equal(run("exp2", twos.astype(dtype)), np.ldexp(dtype(1), twos))
    np.testing.assert_array_equal(run("log10", np.array([f"1e{n}" for n in tens], dtype)), tens)
    np.testing.assert_array_equal(run("cbrt", np.arange(-200, 200, dtype=dtype) ** 3), np.arange(-200, 200))


def test_logaddexp_where_the_sum_is_near_one(dtype):
    rng = np.random.default_rng(0)
    share = 2 ** rng.uniform(-30, -1, 400)
    excess = share * rng.choice([-1, 1], 400) * 2 ** rng.uniform(-18 if dtype is np.float32 else -38, 0, 400)
    inputs = np.log(share).astype(dtype), np.log1p(excess - share).astype(dtype)
    assert_accurate("logaddexp", CASES["logaddexp"].oracle, 2, *inputs)


@pytest.mark.parametrize(
    ("function", "at", "slope"),
    [
        (nv.asinh, lambda big: -big, lambda big: 1 / big),
        (nv.acosh, lambda big: big, lambda big: 1 / big),
        (nv.atan, lambda big: big, lambda big: 0),
        (nv.asin, lambda big: 1, lambda big: np.inf),
        (nv.asin, lambda big: 1 - 2**-20, lambda big: (2**-19 - 2**-40) ** -0.5),
        (nv.acosh, lambda big: 1, lambda big: np.inf),
        (nv.atanh, lambda big: -1, lambda big: np.inf),
        (nv.sinc, lambda big: 0, lambda big: 0),
        (nv.grad(nv.sinc), lambda big: 0, lambda big: -(np.pi**2) / 3),
        (lambda x: nv.hypot(x, 4 * nv.stop_gradient(x) / 3), lambda big: big, lambda big: 0.6),
        (lambda x: nv.hypot(x, 0), lambda big: 1 / big, lambda big: 1),
        (lambda x: nv.hypot(x, 0), lambda big: 0, lambda big: 0),
        (lambda x: nv.hypot(x, 1), lambda big: -np.inf, lambda big: -1),
        (lambda x: nv.atan2(x, nv.stop_gradient(x)), lambda big: big, lambda big: 0.5 / big),
        (lambda x: nv.atan2(x, nv.stop_gradient(x)), lambda big: 1 / big, lambda big: 0.5 * big),
        (lambda x: nv.atan2(x, x), lambda big: 0, lambda big: 0),
        (lambda x: nv.logaddexp(x, nv.stop_gradient(x)), lambda big: -np.inf, lambda big: 0.5),
        (lambda x: nv.logaddexp(x, 0), lambda big: -40, lambda big: np.exp(-40)),
        (nv.grad(nv.grad(nv.grad(nv.lgamma))), lambda big: 1, lambda big: np.pi**4 / 15),
    ],
)
def test_derivatives_at_edges_and_where_a_square_would_overflow(function, at, slope, dtype):
    big = float(np.finfo(dtype).max) ** 0.75
    x = nv.array(at(big), dtype)
    for got in (nv.grad(function)(x), nv.jacfwd(function)(x)):
        np.testing.assert_allclose(got, slope(big), rtol=8 * np.finfo(dtype).eps)


def test_fmod_is_exact(dtype):
    rng = np.random.default_rng(0)
    step = rng.normal(size=SIZE).astype(dtype)
    near_multiples = with_neighbours(step * np.rint(2 ** rng.uniform(0, 56, SIZE)).astype(dtype))
    assert_accurate("fmod", np.fmod, 0, near_multiples, np.tile(step, 3))
    assert_accurate("fmod", np.fmod, 0, any_floats(rng, dtype, SIZE), any_floats(rng, dtype, SIZE))


@pytest.mark.parametrize(("name", "oracle"), [("lgamma", special.gammaln), ("digamma", special.digamma)])
def test_gamma_functions_of_negative_numbers(name, oracle, dtype):
    x = np.concatenate([np.random.default_rng(0).uniform(-12, 0, 300), [-0.0, -1, -2, -1e9, -1e-30]], dtype=dtype)
    with mp.workprec(100):
        exact = {"lgamma": lambda v: mp.log(abs(mp.gamma(v))), "digamma": mp.digamma}[name]
        want = [oracle(v) if v == int(v) else float(exact(v)) for v in x.tolist()]
    slack = 12 * np.finfo(dtype).eps
    np.testing.assert_allclose(run(name, x), want, rtol=slack, atol=slack)


@pytest.mark.parametrize("order", [1, 2, 30])
def test_polygamma(order, dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([2 ** rng.uniform(-3, 9, 60), rng.integers(-6, 0, 20) + rng.uniform(0.1, 0.3, 20)], dtype=dtype)
    with mp.workprec(100):
        want = np.array([float(mp.psi(order, v)) for v in x.tolist()]).astype(dtype)
    slack = (order + 3) * np.finfo(dtype).eps
    np.testing.assert_allclose(nv.polygamma(order, x), want, rtol=slack, atol=np.finfo(dtype).tiny)
    edges = np.array([0, -1, np.inf, np.nan], dtype)
    np.testing.assert_array_equal(nv.polygamma(order, edges), special.polygamma(order, edges))
