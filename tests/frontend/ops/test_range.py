"""Results that fit their dtype, although a square or a sum on the way does not. The oracle works at ordinary scale."""

import math

import numpy as np
import pytest

import nuvec as nv
from nuvec import nn

X, Y = np.array([3.0, -4.0, 1.0, 2.5]), np.array([1.0, 2.0, 4.0, 0.5])
SCALES = {"float32": [2.0**-120, 2.0**-80, 1.0, 2.0**70, 2.0**125], "float64": [2.0**-1000, 1.0, 2.0**600, 2.0**1021]}

# A function of two vectors, NumPy's, and the power with which it grows when both are scaled.
CASES = {
    "std": (lambda x, y: nv.std(x), lambda x, y: np.std(x), 1),
    "complex std": (lambda x, y: nv.std(x + 1j * y), lambda x, y: np.std(x + 1j * y), 1),
    "norm": (lambda x, y: nv.linalg.norm(x), lambda x, y: np.linalg.norm(x), 1),
    "3-norm": (lambda x, y: nv.linalg.norm(x, 3), lambda x, y: np.linalg.norm(x, 3), 1),
    "corrcoef": (lambda x, y: nv.corrcoef(x, y)[0, 1], lambda x, y: np.corrcoef(x, y)[0, 1], 0),
    "average": (lambda x, y: nv.average(x, weights=y), lambda x, y: np.average(x, weights=y), 1),
    "cosine": (
        lambda x, y: nn.losses.cosine_similarity_loss(x, y, 0, eps=0),
        lambda x, y: x @ y / np.linalg.norm(x) / np.linalg.norm(y),
        0,
    ),
}


@pytest.mark.parametrize("dtype", SCALES)
@pytest.mark.parametrize("name", CASES)
def test_values_and_slopes_at_any_scale(name, dtype):
    ours, theirs, power = CASES[name]
    slopes = np.array([theirs(X + step, Y) - theirs(X - step, Y) for step in 1e-6 * np.eye(4)]) / 2e-6
    both = nv.compile(nv.value_and_grad(ours))
    for scale in SCALES[dtype]:
        value, gradient = (np.asarray(z, np.float64) for z in both(*(nv.array(z * scale, dtype) for z in (X, Y))))
        np.testing.assert_allclose(value / scale**power, theirs(X, Y), rtol=2e-6, err_msg=str(scale))
        np.testing.assert_allclose(gradient / scale ** (power - 1), slopes, rtol=1e-4, err_msg=str(scale))


@pytest.mark.parametrize(("dtype", "size"), [("float32", 2.0**62), ("float64", 2.0**510)])
def test_a_variance_whose_sum_of_squares_overflows(dtype, size):
    x = np.tile([1.0, -1.0], 50)
    value, gradient = nv.value_and_grad(nv.var)(nv.array(x * size, dtype))
    assert value.item() == size * size == nv.cov(nv.array(x * size, dtype), bias=True).item()
    np.testing.assert_allclose(gradient, x * size / 50, rtol=1e-6)


def test_equal_elements_have_no_spread():
    value, gradient = nv.value_and_grad(nv.std)(nv.full(1000, 3e37))
    assert value.item() == 0 and not gradient.any()


def test_nan_that_is_skipped_does_not_reach_the_slopes():
    gradient = nv.grad(nv.nanstd)(nv.array([1e300, math.nan, -1e300], nv.float64))
    np.testing.assert_allclose(gradient, [0.5, 0, -0.5])


def test_interpolation_across_every_float():
    assert nv.interp(0.0, [-3e38, 3e38], [0.0, 1.0]).item() == 0.5


def test_running_log_sums_near_zero():
    x = np.array([-60.0, 0, -50, -40])
    np.testing.assert_allclose(nv.logcumsumexp(x), np.logaddexp.accumulate(x), rtol=1e-13)


def test_sizes_that_cannot_fit_are_refused():
    for call in (lambda: nv.polyval(nv.zeros(10**12), 1.0), lambda: nn.TransformerEncoder(10**12, 4, 1)):
        with pytest.raises(nv.Error, match="separate arrays"):
            call()


def test_the_edges_of_a_histogram_move_with_the_range():
    assert nv.grad(lambda x: nv.histogram(x, 2)[1].sum())(nv.array([1.0, 2.0, 5.0])).tolist() == [1.5, 0, 1.5]


def test_nan_never_wins_against_an_infinity():
    assert nv.nanargmax([math.nan, -math.inf]).item() == nv.nanargmin([math.nan, math.inf]).item() == 1
