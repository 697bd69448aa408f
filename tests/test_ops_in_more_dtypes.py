"""The op table in halves and complex numbers. A row takes one of the four dtypes, or all with NUVEC_DTYPE_TESTS=all."""

import os
import zlib

import numpy as np
import pytest
from helpers import assert_same
from op_table import ROWS
from op_table.row import COMPLEX, HALVES

import nuvec as nv

IS_EXHAUSTIVE = os.environ.get("NUVEC_DTYPE_TESTS") == "all"

# Other ops may refuse complex numbers.
TAKE_COMPLEX = """
    abs acos acosh add asin asinh astype atan atanh concat cos cosh cumsum divide equal exp expm1 index isfinite
    isinf isnan log log10 log1p log2 matmul mean multiply negative not_equal positive power prod reciprocal round
    sign sin sinh sqrt square subtract sum tan tanh tensordot var vecdot where
"""


def is_chosen(row, dtype):
    """By the row's name, so that a new row changes no other's dtype."""
    return IS_EXHAUSTIVE or (*HALVES, *COMPLEX)[zlib.crc32(row.name.encode()) % 4] is dtype


def each(dtypes):
    rows = [row for row in ROWS if nv.float32 in row.dtypes]
    cases = [(row, dtype) for row in rows for dtype in dtypes if dtype not in row.dtypes and is_chosen(row, dtype)]
    return pytest.mark.parametrize(("row", "dtype"), cases, ids=str)


def check(row, samples):
    for args in samples:
        row.assert_right(row.function(*map(nv.array, args)), args)
    if row.is_traceable:
        assert_same(nv.compile(row.function)(*samples[0]), row.function(*map(nv.array, samples[0])))


@each(HALVES)
def test_halves(row, dtype):
    samples = row.samples(dtype)
    check(row, samples if IS_EXHAUSTIVE else [samples[-1 if row.special else 0]])


@each(COMPLEX)
def test_complex(row, dtype):
    samples = row.samples(dtype)[: len(row.forms) if IS_EXHAUSTIVE else 1]
    try:
        row.function(*map(nv.array, samples[0]))
    except TypeError as refusal:
        assert isinstance(refusal, nv.Error) and "complex" in str(refusal)
        assert row.op not in TAKE_COMPLEX.split()
        return
    check(row, samples)
    if dtype is nv.complex128 and row.is_smooth and any(np.iscomplexobj(x) for x in samples[0]):
        nv.testing.check_gradients(row.function, *map(nv.array, samples[0]), order=2 if IS_EXHAUSTIVE else 1)
