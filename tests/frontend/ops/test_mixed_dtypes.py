"""Integers beside floats, and signed beside unsigned. The oracle is Python's exact arithmetic."""

import bisect
import itertools
import math
import operator
import statistics

import numpy as np
import pytest
from ways import both_ways

import nuvec as nv
from nuvec import nn

WHOLE = [sign * 2**bits + step for bits in (0, 8, 11, 24, 31, 53, 63, 64) for sign in (1, -1) for step in (-1, 0, 1)]
ORDERS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]
PAIRS = [
    ("int64", "float32"),
    ("uint64", "float64"),
    ("int64", "uint64"),
    ("int8", "uint64"),
    ("int32", "float32"),
    ("int16", "bfloat16"),
    ("int16", "float16"),
]
TIMES = [1700000001, 1700000003, 1700000008, 1700000010]


def edges_of(name):
    """A sorted array of the values at which dtypes run out of digits, and those as Python's numbers."""
    if "int" in name:
        values = sorted({n for n in WHOLE if np.iinfo(name).min <= n <= np.iinfo(name).max})
        return nv.array(np.array(values, name)), values
    array = nv.array(np.sort([*map(float, WHOLE), 0.5, -0.5, math.inf, -math.inf])).astype(name)
    return array, np.asarray(array).astype(np.float64).tolist()


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_arrays_compare_exactly(pair):
    for (a, xs), (b, ys) in itertools.permutations(map(edges_of, pair)):
        for order in ORDERS:
            assert order(a[:, None], b).tolist() == [[order(x, y) for y in ys] for x in xs], order
        assert nv.isclose(a[:, None], b, 0, 0).tolist() == [[x == y for y in ys] for x in xs]


@pytest.mark.parametrize("pair", PAIRS[:3] + PAIRS[4:5], ids="-".join)
def test_searches_are_exact(pair):
    def searches(a, b):
        return nv.searchsorted(a, b), nv.searchsorted(a, b, "right"), nv.isin(b, a)

    for (a, xs), (b, ys) in itertools.permutations(map(edges_of, pair)):
        left, right, found = nv.compile(searches)(a, b)
        assert left.tolist() == [bisect.bisect_left(xs, y) for y in ys]
        assert right.tolist() == [bisect.bisect_right(xs, y) for y in ys]
        assert found.tolist() == [y in xs for y in ys]


@pytest.mark.parametrize("name", ["uint8", "int32", "int64", "uint64", "float16", "float32", "float64"])
def test_python_numbers_compare_exactly(name):
    array, values = edges_of(name)
    numbers = [n for n in WHOLE if -(2**63) <= n < 2**64]
    if "int" in name:  # the small floats come first and often, so that the op is remembered for them
        numbers += [*np.linspace(0, 2, 13).tolist(), 1 - 1e-12, *map(float, WHOLE), math.nan, -(2**63) - 1, 10**400]
    for number, order in itertools.product(numbers, (operator.lt, operator.eq)):
        assert order(array, number).tolist() == [order(x, number) for x in values], (order, number)
        assert nv.greater(number, array).tolist() == [number > x for x in values], number


def test_nan_is_beyond_every_integer():
    assert nv.searchsorted(nv.array(TIMES), [math.nan, 1700000002.5]).tolist() == [4, 1]
    assert nv.isin(nv.array([0, 1]), [math.nan] * 9).tolist() == [False, False]


def test_bins_of_long_integers():
    edges = [1700000000.5, 1700000002.5, 1700000009.5]
    assert nv.digitize(nv.array(TIMES), edges).tolist() == [1, 2, 2, 3]
    for bins in (3, edges):
        for density in (False, True):
            got, want = nv.histogram(nv.array(TIMES), bins, density=density), np.histogram(TIMES, bins, density=density)
            np.testing.assert_allclose(got[0], want[0], rtol=1e-6)
            np.testing.assert_allclose(got[1], want[1], rtol=1e-6)
    assert nv.histogram(nv.array([0.1, 0.2], nv.float64), [0.1, 0.2, 0.3])[0].tolist() == [1, 1]


CASES = {
    "subtract": lambda xp, t: t - 1700000000.5,
    "add": lambda xp, t: xp.add(np.float32(-1.7e9), t),
    "remainder": lambda xp, t: t % 2.5,
    "power": lambda xp, t: (-1.0) ** t,
    "polyval": lambda xp, t: xp.polyval([1.0, -1700000000.5], t),
    "sin": lambda xp, t: xp.sin(t),
    "mean": lambda xp, t: xp.mean(t * [1, -1, 1, -1]),
    "var": lambda xp, t: xp.var(t, ddof=1),
    "std": lambda xp, t: xp.std(t, where=np.array([False, True, True, True])),
    "average": lambda xp, t: xp.average(t * [1, -1, 1, -1], weights=[1, 1, 2, 2]),
    "cov": lambda xp, t: xp.cov(t, [1.0, 5.0, 2.0, 3.0]),
    "corrcoef": lambda xp, t: xp.corrcoef(t, t[::-1]),
    "median": lambda xp, t: xp.median(t * [1, -1, 1, -1]),
    "interp": lambda xp, t: xp.interp(t + 1, t, [0.0, 1.0, 4.0, 2.0]),
    "diff": lambda xp, t: xp.diff(t, prepend=1700000000.5),
    "gradient": lambda xp, t: xp.gradient(t),
    "gradient by coordinates": lambda xp, t: xp.gradient([0.0, 1.0, 4.0, 2.0], t),
    "trapezoid": lambda xp, t: xp.trapezoid([0.0, 1.0, 4.0, 2.0], t),
}


@pytest.mark.parametrize("name", CASES)
def test_integers_are_rounded_last(name):
    got = nv.compile(lambda t: CASES[name](nv, t))(nv.array(TIMES))
    assert got.dtype == nv.float32
    np.testing.assert_allclose(got, CASES[name](np, np.array(TIMES)), rtol=1e-6)


@both_ways
def test_spread_of_integers_beyond_float64(way):
    for values in ([2**62 + 1, 2**62 + 4, 2**62 + 9], [-(2**63), 0, 2**63 - 1]):
        assert way(nv.std)(np.array(values)).item() == pytest.approx(statistics.pstdev(values), rel=1e-6)


def test_integers_beyond_a_half_float():
    assert (nv.array(35000, nv.float16) / nv.array(70000)).item() == pytest.approx(0.5, rel=1e-3)


def test_python_numbers_beyond_float16():
    x = nv.array([0, 2**-10, 512], nv.float16)
    for number in [*range(3, 15), *np.linspace(2, 3, 12).tolist(), 70000, 1e5, 1e-8]:  # the first ones get remembered
        with np.errstate(over="ignore"):
            for apply in (operator.truediv, operator.mul, operator.lt):
                want = apply(np.asarray(x).astype(np.float64), number).astype(np.float16)
                np.testing.assert_allclose(np.asarray(apply(x, number)).astype(np.float16), want, rtol=2e-3)


def test_masked_counts_are_refused():
    with pytest.raises(nv.Error, match="mask"):
        nv.repeat(nv.arange(2), np.ma.array([1, 9], mask=[False, True]))


def test_losses_and_softmax_of_long_integers():
    assert nn.losses.mse_loss(nv.array(TIMES[:2]), nv.array(TIMES[2:])).item() == 49
    np.testing.assert_allclose(nv.softmax(TIMES[:2]), [1 / (1 + math.e**2), 1 / (1 + math.e**-2)], rtol=1e-6)
