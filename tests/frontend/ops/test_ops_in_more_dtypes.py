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
    abs acos acosh add asin asinh astype atan atanh concat cos cosh cumsum divide equal exp expm1 isfinite
    isinf isnan log log10 log1p log2 matmul mean multiply negative not_equal positive power prod reciprocal round
    sign sin sinh sqrt square subtract sum tan tanh tensordot var vecdot where
"""
GIVE_FLOAT32 = ("nn.losses.cross_entropy", "interp")  # a loss stays wide, and that row has float32 knots
NO_COMPLEX_REFERENCE = ("interp",)


def is_chosen(row, dtype):
    """By the row's name, so that a new row changes no other's dtype."""
    return IS_EXHAUSTIVE or (*HALVES, *COMPLEX)[zlib.crc32(row.name.encode()) % 4] is dtype


def takes_any_float(row):
    """Some rows are about float32 alone: by their name, or as the default float of an op without array arguments."""
    has_arrays = any(np.size(entry) for entry in row.forms[0])
    return "float32" not in row.name and (has_arrays or nv.float64 in row.dtypes)


def each(dtypes):
    rows = [row for row in ROWS if nv.float32 in row.dtypes and takes_any_float(row)]
    cases = [(row, dtype) for row in rows for dtype in dtypes if dtype not in row.dtypes and is_chosen(row, dtype)]
    return pytest.mark.parametrize(("row", "dtype"), cases, ids=str)


def check(row, samples):
    for args in samples:
        results = (nv.compile(row.function) if row.is_traceable else row.function)(*map(nv.array, args))
        if IS_EXHAUSTIVE:
            assert_same(results, row.function(*map(nv.array, args)))
        if row.name in GIVE_FLOAT32:
            args = [x.astype(np.float32) if x.dtype in HALVES else x for x in args]
        row.assert_right(results, args)


@each(HALVES)
def test_halves(row, dtype):
    samples = row.samples(dtype)
    check(row, samples if IS_EXHAUSTIVE else [samples[-1 if row.special else 0]])


@each(COMPLEX)
def test_complex(row, dtype):
    samples = row.ordinary_samples(dtype)[: None if IS_EXHAUSTIVE else 1]
    try:
        results = nv.tree.leaves(row.function(*map(nv.array, samples[0])))
    except TypeError as refusal:
        assert isinstance(refusal, nv.Error) and "complex" in str(refusal)
        assert row.op not in TAKE_COMPLEX.split()
        return
    if row.name not in NO_COMPLEX_REFERENCE:
        check(row, samples)
    has_derivative = all(any(x.dtype.kind in "fc" for x in side) for side in (samples[0], results))
    if dtype is nv.complex128 and row.is_smooth and has_derivative:
        nv.testing.check_gradients(row.function, *map(nv.array, samples[0]), order=2 if IS_EXHAUSTIVE else 1)
