"""The kernels for large matrices times a few vectors keep the documented order of summation."""

import numpy as np
import pytest
from test_matmul import assert_same_bits, multiply, normal, ordered_matmul

import nuvec as nv


@pytest.mark.parametrize(("m", "k", "n"), [(2051, 263, 1), (513, 1024, 1), (257, 2100, 3), (1030, 64, 1)])
def test_streamed_rows(m, k, n):
    a, b = normal((m, k)), normal((k, n))
    assert_same_bits(multiply(a, b, "window"), ordered_matmul(a, b))
    assert_same_bits(multiply(a, b), ordered_matmul(a, b))


@pytest.mark.parametrize(("rows", "dtype"), [(2, np.float64), (7, np.float32)])
def test_a_few_rows_times_large_transposed_matrices(rows, dtype):
    a, b = normal((2, rows, 521), dtype), normal((2, 521, 1013), dtype)
    assert_same_bits(multiply(a, b, "dense", "transposed"), ordered_matmul(a, b))


def test_rows_that_run_time_indices_pick():
    a, b = normal((3, 4, 20, 30)), normal((5, 30, 40))
    product = nv.compile(lambda a, b, i, j: a[i, j] @ b[j])
    assert_same_bits(product(a, b, np.int64(2), np.int64(-1)), ordered_matmul(a[2, -1], b[-1]))
    with pytest.raises(IndexError):
        product(a, b, np.int64(3), np.int64(0))


@pytest.mark.parametrize(("m", "k", "n"), [(2, 523, 1013), (13, 523, 1013), (19, 515, 1024), (1003, 600, 9)])
def test_a_thin_matrix_and_a_large_one(m, k, n):
    a, b = normal((m, k)), normal((k, n))
    assert_same_bits(multiply(a, b), ordered_matmul(a, b))
    assert_same_bits(multiply(a, b, "transposed", "window"), ordered_matmul(a, b))
