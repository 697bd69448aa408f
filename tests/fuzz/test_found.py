"""Faults that the generators found, each at its smallest."""

import pytest
from helpers import assert_same, noise

import nuvec as nv


def carried_unchanged(x):
    return nv.scan(lambda carry, row: (carry, row @ carry), x, x)


@pytest.mark.parametrize(
    "untouched",
    [lambda x: x.at[[]].set(0), lambda x: carried_unchanged(x)[0]],
    ids=["by an empty scatter", "by a loop"],
)
def test_results_that_are_copies_of_one_value_are_each_filled(untouched):
    def f(x):
        y = x + 1
        return y, untouched(y), carried_unchanged(y)[1]

    x = noise(20, 20)
    assert_same(nv.compile(f)(x), f(x))
