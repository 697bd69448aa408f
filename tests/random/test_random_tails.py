"""Draws with extreme parameters, against SciPy's distributions."""

import math

import numpy as np
import pytest
from scipy import special, stats

import nuvec as nv
from nuvec import random

KEY, COUNT = random.key(3), 2000
RANGES = [(-2, 2), (3.9, 50), (4, 4.001), (9, 10), (-10, -9), (19.9, math.inf), (-math.inf, -40), (1000, 1001)]


def follows(draws, cdf):
    return stats.kstest(np.asarray(draws).astype(np.float64), cdf).pvalue > 1e-4


def test_truncated_normal_has_the_quantiles_of_its_range():
    def drawn(low, high):
        return random.truncated_normal(low, high, (50,), key=KEY)

    shares = special.ndtr(np.asarray(random.truncated_normal(-math.inf, math.inf, (50,), nv.float64, key=KEY)))
    with_slopes = nv.compile(lambda ends: (drawn(*ends), nv.jacfwd(lambda ends: drawn(*ends))(ends)))
    for ends in RANGES:
        values, slopes = with_slopes(nv.array(ends, nv.float64))
        np.testing.assert_allclose(values, stats.truncnorm.ppf(shares, *ends), rtol=1e-10, err_msg=str(ends))
        # The mass below a draw is a fixed blend of the masses below the ends.
        density = np.exp((np.asarray(values)[:, None] ** 2 - np.square(ends)) / 2)
        np.testing.assert_allclose(slopes, density * np.stack([1 - shares, shares], 1), rtol=1e-6, atol=1e-9)
    far = np.asarray(with_slopes(nv.array([1e300, math.inf], nv.float64))[0])
    assert (far == 1e300).all()


def test_truncated_normal_between_numbers_far_out():
    draws = nv.compile(lambda key: random.truncated_normal(-10.0, -9.0, (COUNT,), key=key))(KEY)
    assert follows(draws, stats.truncnorm(-10, -9).cdf)


def test_truncated_normal_refuses_crossed_bounds():
    with pytest.raises(ValueError, match="lower must not be above upper"):
        nv.compile(lambda low: random.truncated_normal(low, 1.0, key=KEY))(nv.array([0.0, 2.0])).tolist()


def test_uniform_over_every_float():
    for high in (3e38, nv.array(3e38)):
        assert follows(random.uniform(-3e38, high, (COUNT,), key=KEY), stats.uniform(-3e38, 6e38).cdf)
    assert nv.isnan(random.uniform(0, 1e5, (4,), nv.float16, key=KEY)).all()  # the end is no float16


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_draw_that_rounds_to_the_end_stays_near_it(dtype):
    exact = np.asarray(random.uniform(shape=(50_000,), key=KEY))
    for high in (1.0, nv.array(1.0)):
        rounded = np.asarray(random.uniform(0.0, high, exact.shape, dtype, key=KEY)).astype(np.float32)
        assert rounded.max() < 1 and abs(rounded - exact).max() <= nv.finfo(dtype).eps


@pytest.mark.parametrize(
    ("name", "oracle", "cases"),
    [
        ("gamma", stats.gamma, [(0.02,), (1e14,)]),
        ("chisquare", stats.chi2, [(0.05,), (1e14,)]),
        ("beta", stats.beta, [(0.02, 1e6), (1e9, 1e9)]),
        ("t", stats.t, [(0.05,), (1e12,)]),
        ("poisson", stats.poisson, [(1e12,)]),
        ("binomial", lambda n, p: stats.norm(n * p, math.sqrt(n * p * (1 - p))), [(1e12, 0.5), (1e12, 1 - 1e-6)]),
    ],
)
def test_extreme_shapes_and_counts(name, oracle, cases):
    draw = nv.compile(lambda given: getattr(random, name)(*given, (COUNT,), key=KEY))
    for case in cases:
        assert follows(draw(nv.array(case, nv.float64)), oracle(*case).cdf), case


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1e-30), ("float32", 1e30), ("float64", 1e300), ("float16", 1)]
)
def test_extreme_scales(dtype, scale):
    oracles = {
        "normal": "norm",
        "laplace": "laplace",
        "logistic": "logistic",
        "cauchy": "cauchy",
        "exponential": "expon",
    }
    draws = nv.compile(lambda key: [getattr(random, name)((COUNT,), dtype, scale=scale, key=key) for name in oracles])
    for draw, oracle in zip(draws(KEY), oracles.values(), strict=True):
        assert follows(draw, getattr(stats, oracle)(scale=scale).cdf), oracle


def test_draws_in_log_space():
    def drawn(key):
        tiny = nv.array([1e-300, 3e-300], nv.float64)
        wide = random.lognormal((COUNT,), sigma=20.0, key=key)
        return wide, random.gumbel((COUNT,), key=key), random.dirichlet(tiny, (COUNT,), key=key)

    wide, gumbel, corners = map(np.asarray, nv.compile(drawn)(KEY))
    assert follows(wide, stats.lognorm(20).cdf) and follows(gumbel, stats.gumbel_r.cdf)
    assert set(corners.ravel()) == {0, 1} and corners[:, 0].mean() == pytest.approx(0.25, abs=0.04)


def test_a_drawn_count_is_an_array_that_changes_in_place():
    count = alias = nv.random.poisson(0.0, key=KEY)
    count += 1
    assert alias.item() == 1


def test_a_count_that_its_dtype_cannot_hold():
    with pytest.raises(nv.Error, match="does not fit int8"):
        nv.compile(lambda key: random.poisson(1000.0, (COUNT,), nv.int8, key=key))(KEY).tolist()
