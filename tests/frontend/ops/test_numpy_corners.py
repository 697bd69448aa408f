"""Rare arguments, with which an op agrees with NumPy or raises."""

import numpy as np
import pytest

import nuvec as nv

SQUARE = np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda xp: xp.ravel_multi_index(([-1, 5], [1, -2]), (2, 3), mode="clip"),
        lambda xp: xp.trapezoid(SQUARE, dx=[1.0, 10.0], axis=0),
        lambda xp: xp.logspace(0, 1, 2, base=np.array([2.0, 3.0])),
    ],
)
def test_values(call):
    np.testing.assert_allclose(call(nv), call(np), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nv.digitize([1.5], [1.0, 3.0, 2.0]).eval(), "must rise or fall"),
        (lambda: nv.take([1, 2], [5], mode="drop"), "out of range"),
        (lambda: nv.choose([5], [1, 2], mode="fill"), "out of range"),
        (lambda: nv.ravel_multi_index((5, 1), (2, 3), mode="fill").eval(), "out of range"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(nv.Error, match=message):
        call()
