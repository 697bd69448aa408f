"""Faults that the generators found, each at its smallest."""

import pytest
from helpers import assert_same, noise

import nuvec as nv
from fuzz.checks import hot_at_once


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


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [3, 4097], ids=["small", "large"])
def test_a_repeated_op_on_halves_keeps_its_bits_once_it_is_one_program(dtype, rows):
    def f(x):
        return [nv.block([[x, x], [x, x]]), nv.diff(x, 3)]

    x = noise(rows, 5).astype(dtype).eval()
    want = [y.eval() for y in f(x)]
    with hot_at_once(compiles=True):
        for _ in range(3):
            assert_same(f(x), want)


def test_a_nan_spoils_the_whole_of_its_own_cholesky_factor():
    factors = nv.linalg.cholesky(nv.array([[[4.0, 0.0], [0.0, float("nan")]], [[4.0, 0.0], [0.0, 9.0]]]))
    assert nv.isnan(nv.tril(factors[0])).sum() == 3
    assert factors[1].tolist() == [[2, 0], [0, 3]]


def test_many_tiny_ops_may_give_only_empty_results():
    def f(x):
        empty = nv.resize(x.reshape(8, 2), (0,))
        return [empty, *nv.meshgrid(empty, nv.resize(x, ())), *(empty.reshape(0, n) for n in range(2, 14))]

    shapes = [(0,), (1, 0), (1, 0), *((0, n) for n in range(2, 14))]
    assert [y.shape for y in nv.compile(f)(noise(2, 8))] == shapes
