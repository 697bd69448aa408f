"""The functions whose results depend on the width of a float, in the widths that the op table cannot judge."""

import pickle

import numpy as np
import pytest

import nuvec as nv

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
narrow_floats = pytest.mark.parametrize("dtype", [nv.float16, nv.bfloat16, nv.float32], ids=str)


def bit_patterns(dtype):
    """Every sign and exponent; for 16 bits, every value."""
    return (np.arange(1 << 16) << 8 * dtype.itemsize - 16).astype(f"u{dtype.itemsize}").view(dtype)


def assert_same_values(got, want):
    got, want = (np.asarray(x).astype(np.float64) for x in (got, want))
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))


@narrow_floats
def test_nextafter_and_signbit(dtype):
    x = bit_patterns(dtype)
    for target in (np.inf, -np.inf, 0.0, np.nan):
        want = np.where(x == target, np.array(target, dtype), np.nextafter(x, np.array(target, dtype)))
        assert_same_values(nv.nextafter(x, target), want)
    np.testing.assert_array_equal(nv.signbit(x), np.arange(x.size) >= x.size // 2)


@narrow_floats
def test_nan_to_num(dtype):
    largest = float(nv.finfo(dtype).max)
    assert nv.nan_to_num(nv.array([np.inf, -np.inf, np.nan, 2], dtype)).tolist() == [largest, -largest, 0, 2]


def test_functions_can_be_pickled():
    assert pickle.loads(pickle.dumps([nv.nextafter, nv.tan, nv.add])) == [nv.nextafter, nv.tan, nv.add]
