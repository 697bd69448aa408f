"""Discrete draws at their extremes: rare events, huge logits and wide ranges."""

import tracemalloc

import numpy as np
import pytest
from op_table.draws import unit, words
from scipy import special, stats

import nuvec as nv
from nuvec import random

KEY = np.array([0, 3], np.uint32)


def assert_follows(drawn, chances):
    counts, possible = np.bincount(np.ravel(drawn), minlength=len(chances)), np.asarray(chances) > 0
    assert not counts[~possible].any()
    assert stats.chisquare(counts[possible], np.asarray(chances)[possible] * counts.sum()).pvalue > 1e-4


@pytest.mark.parametrize("given", [float, np.float32, nv.array], ids=["number", "numpy", "array"])
def test_a_tiny_chance_is_not_rounded_up(given):
    shares = words(KEY, 1 << 16) * 2.0**-64
    place, least = shares.argmin(), shares.min()
    assert np.floor(least * 2**24) < least * (1 - 1e-6) * 2**24  # so 24 bits could not tell the two chances apart
    hits = [random.bernoulli(given(least * factor), 1 << 16, key=KEY) for factor in (1 - 1e-6, 1 + 1e-6)]
    assert [np.flatnonzero(hit).tolist() for hit in hits] == [[], [place]]


def test_a_chance_next_to_one_is_not_rounded():
    most = (words(KEY, 1 << 16) * 2.0**-64).max()
    assert [(~random.bernoulli(most + step, 1 << 16, key=KEY)).sum().item() for step in (-1e-12, 1e-12)] == [1, 0]


@pytest.mark.parametrize("samples", [False, True], ids=["rows", "samples"])
@pytest.mark.parametrize(
    ("logits", "chances"),
    [
        ([1e9, -np.inf, 1e9], [0.5, 0, 0.5]),
        ([-3e38, -3e38, -np.inf], [0.5, 0.5, 0]),
        ([np.inf, 3e38, np.inf], [0.5, 0, 0.5]),
        ([2**23, 2**23 + 1, 2**23 + 2], special.softmax([0, 1, 2])),
    ],
)
def test_extreme_logits(logits, chances, samples):
    logits = nv.array(logits, nv.float32)
    drawn = random.categorical(logits, num_samples=4000) if samples else random.categorical(nv.tile(logits, (4000, 1)))
    assert_follows(drawn, chances)


def test_one_draw_from_each_row_has_the_noise_of_all_its_bits():
    logits = np.linspace(-3, 3, 600).reshape(20, 30)
    noise = stats.gumbel_r.ppf(unit(KEY, logits.shape, np.float64, is_open=True))
    assert random.categorical(logits, key=KEY).tolist() == (logits + noise).argmax(1).tolist()


def test_samples_come_from_their_own_rows():
    logits = np.log(np.array([[[1, 2, 5]], [[6, 1, 1]]]) / 8)
    by_shape, by_count = random.categorical(logits, shape=(50, 2, 40)), random.categorical(logits, num_samples=2000)
    for row in range(2):
        assert_follows(by_shape[:, row], np.exp(logits[row, 0]))
        assert_follows(by_count[row], np.exp(logits[row, 0]))


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: random.categorical(nv.zeros(n), num_samples=n),
        lambda n: random.categorical(nv.zeros((2, n)), shape=(n, 2)),
        lambda n: random.choice(n, n, p=nv.ones(n)),
        lambda n: random.choice(n, n, False, nv.ones(n)),
    ],
)
def test_many_samples_of_many_classes_take_linear_memory(draw):
    draw(4000).eval()
    tracemalloc.start()
    try:
        drawn, peak = draw(4001).eval(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4001 * 1000 and stats.kstest(np.ravel(drawn), stats.uniform(0, 4001).cdf).pvalue > 1e-4


@pytest.mark.parametrize("scale", [1e308, 5e-324])
def test_weights_at_the_ends_of_the_range(scale):
    p = np.array([0, 1, 1, 0]) * scale
    assert_follows(random.choice(4, 2000, p=p), [0, 0.5, 0.5, 0])
    pairs = nv.vmap(lambda key: random.choice(4, 2, False, p, key=key))(random.split(KEY, 500))
    assert_follows(pairs[:, 0], [0, 0.5, 0.5, 0])
    assert (pairs.sum(1) == 3).all()


@pytest.mark.parametrize("given", [int, np.uint64, lambda high: nv.array(high, nv.uint64)], ids=["int", "np", "array"])
def test_a_wide_range_of_integers_is_even(given):
    assert_follows(np.int64(np.asarray(random.randint(0, given(3 << 62), 3000, nv.uint64)) % 3), [1 / 3] * 3)


def test_a_rare_success_takes_long():
    drawn = np.asarray(random.geometric(1e-15, 2000))
    assert stats.kstest(drawn, stats.geom(1e-15).cdf).pvalue > 1e-4


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: random.bernoulli(nv.array([0.5, np.nan])), "p must be from 0 to 1"),
        (lambda: random.bernoulli([1.5]), "p must be from 0 to 1"),
        (lambda: random.categorical([0.0, np.nan]), "none may be NaN"),
        (lambda: random.categorical([[0.0, 0.0], [-np.inf, -np.inf]], num_samples=2), "above -inf"),
        (lambda: random.categorical(nv.zeros(0), num_samples=2), "at least one class"),
        (lambda: random.geometric(1e-25), "does not fit int64"),
        (lambda: random.geometric(1e-3, 9, nv.int8), "does not fit int8"),
        (lambda: random.randint(0, nv.array(257), dtype=nv.uint8), "does not fit uint8"),
        (lambda: random.randint(nv.array(-1), 5, dtype=nv.uint8), "does not fit uint8"),
    ],
)
def test_a_draw_that_has_no_right_answer_raises(draw, message):
    with pytest.raises(nv.Error, match=message):
        draw().eval()
