"""Scans follow their documented order, are accurate, and have the right derivatives at zeros and ties."""

import numpy as np
import pytest

import nuvec as nv


def in_order(x):
    """The order of `nuvec._core.scalar.orders`, along the first axis."""
    if len(x) == 1:
        return x
    if len(x) <= 16:
        half = 1 << (len(x) - 1).bit_length() - 1
        low = in_order(x[:half])
        return np.concatenate([low, low[-1] + in_order(x[half:])])
    groups = [in_order(x[start : start + 16]) for start in range(0, len(x), 16)]
    carries = in_order(np.stack([group[-1] for group in groups[:-1]]))
    return np.concatenate([groups[0], *(carry + group for carry, group in zip(carries, groups[1:], strict=True))])


@pytest.mark.parametrize("shape", [(3, 5), (17, 600), (4400, 3)])
def test_rows_and_columns_follow_one_order(shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_array_equal(nv.cumsum(x, 0), in_order(x))
    np.testing.assert_array_equal(nv.cumsum(x.T.copy(), 1).T, in_order(x))


def test_long_scans_are_accurate():
    x = np.linspace(0, 1, 300_000, dtype=np.float32)
    np.testing.assert_allclose(nv.cumsum(x), np.cumsum(x, dtype=np.float64), rtol=5e-7)
    np.testing.assert_allclose(nv.logcumsumexp(x), np.logaddexp.accumulate(x.astype(np.float64)), rtol=2e-7)
    assert nv.cumsum(nv.ones(4096, nv.bfloat16))[-1].item() == 4096


def test_a_zero_outlasts_factors_that_would_overflow():
    assert not nv.cumprod(nv.arange(600.0)).any()


@pytest.mark.parametrize("x", [[2.0, 0, 3, -1], [0.0, 2, 0, 3]])
def test_cumprod_has_derivatives_at_zeros(x):
    nv.testing.check_gradients(nv.cumprod, nv.array(x, nv.float64), order=2)


def test_gradients_at_ties_and_infinities():
    assert nv.grad(lambda x: nv.cummax(x).sum())(nv.array([1.0, 3, 2, 3])).tolist() == [1, 2.5, 0, 0.5]
    assert nv.grad(lambda x: nv.logcumsumexp(x)[-1])(nv.array([-np.inf, 0, -np.inf, 0])).tolist() == [0, 0.5, 0, 0.5]


@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
def test_complex_numbers(name):
    z = np.random.default_rng(1).normal(size=(2, 14)).view(np.complex128)
    np.testing.assert_allclose(getattr(nv, name)(z, 1), getattr(np, name)(z, 1), rtol=1e-13)
    nv.testing.check_gradients(getattr(nv, name), nv.array(z[0, :3]), order=1)
