"""`categorical` with `top_k` and `top_p`."""

import numpy as np
import pytest

import nuvec as nv

CHANCES = np.array([[0.1, 0.4, 0.05, 0.3, 0.15], [0.2, 0.2, 0.2, 0.0, 0.4]])


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 2}, [[1, 3], [4, 0]]),
        ({"top_p": 0.75}, [[1, 3, 4], [4, 0, 1]]),
        ({"top_k": 2, "top_p": 0.6}, [[1, 3], [4]]),  # of the two that are left
        ({"top_k": 9, "top_p": 1}, [range(5), range(5)]),
    ],
)
def test_the_likeliest_classes_are_drawn_in_proportion(options, kept):
    logits, key = nv.log(nv.array(CHANCES.T)), nv.random.key(0)
    draws = np.array(nv.random.categorical(logits, 0, num_samples=4000, key=key, **options))
    single = nv.random.categorical(logits, 0, key=key, **options).tolist()
    for row, one, chances, classes in zip(draws, single, CHANCES, kept, strict=True):
        expected, counts = chances * np.isin(range(5), classes), np.bincount(row, minlength=5)
        np.testing.assert_allclose(counts / len(row), expected / expected.sum(), atol=0.03)
        assert expected[one] and not counts[expected == 0].any()


@pytest.mark.parametrize("options", [{"top_k": 0}, {"top_p": 0}, {"top_p": 1.5}, {"top_p": "all"}, {"top_k": 1.5}])
def test_limits_that_keep_nothing_or_are_no_numbers_are_refused(options):
    with pytest.raises(nv.Error, match="top_"):
        nv.random.categorical([0.0, 1.0], **options)


def test_nan_is_refused_as_without_a_limit():
    with pytest.raises(nv.Error, match="NaN"):
        nv.random.categorical([0.0, np.nan, 1.0], top_k=1).item()
