"""NumPy's functions for fitting, signals, sets and functions of functions."""

from functools import partial

import numpy as np

import nuvec as nv
from op_table.composites import ROUNDED, UNTRACED, plain, row
from op_table.row import FLOATS, Row, ones, special_values

EXPONENTS = np.array([-2200, -1075, -1030, -150, -130, -20, 0, 20, 128, 1024, 2100, 2**40])
PAIRS = [[(9,), (6,)], [(0,), (3,)], [(2, 3), (0,)]]
FINITE = {"special": None, **ROUNDED}


def with_diagonal(xp, x, values):
    x = x.copy()
    xp.fill_diagonal(x, values, wrap=True)
    return x


def mixed(row, vector):
    return row * row.sum() + vector[0]


def of_sets(name, **keywords):
    def with_repeats(dtype):
        return np.array([3, np.nan, 1, 3, np.inf, np.nan, 5], dtype), np.array([np.nan, 5, 2, 2, np.inf], dtype)

    return plain(name, forms=PAIRS, keywords=keywords, special=with_repeats, **UNTRACED)


def padded_difference(a, b):
    found = np.setdiff1d(a, b)[:5]
    return np.pad(found, (0, 5 - found.size), constant_values=99)


ROWS = [
    Row(
        "ldexp",
        nv.ldexp,
        np.ldexp,
        [[(3, 2), np.array([3, -2])], [(0,), np.array(1, np.uint8)]],
        special=lambda dtype: (special_values(dtype)[:, None], EXPONENTS),
        dtypes=FLOATS,
        invalid=[(lambda: nv.ldexp(1.0, 2.0), TypeError)],
    ),
    Row(
        "frexp",
        nv.frexp,
        np.frexp,
        [[(3, 2)], [(0,)], [()]],
        special=lambda dtype: (special_values(dtype),),
        dtypes=FLOATS,
        invalid=[(lambda: nv.frexp(1j), TypeError)],
    ),
    plain("correlate", "same", forms=[[(4,), (6,)], [(6,), (4,)]], errors=[lambda: nv.correlate([], [1])], **FINITE),
    plain(
        "polyfit",
        2,
        forms=[[(6,), (6,)]],
        errors=[lambda: nv.polyfit(ones(3), ones(4), 1), lambda: nv.polyfit(ones(3), ones(3), -1)],
        **FINITE,
    ),
    row("fill_diagonal", with_diagonal, [[(5, 2), (2,)], [(2, 2, 2), ()], [(2, 3), (0,)], [(0, 0), ()]]),
    row("add outer", lambda xp, x, y: xp.add.outer(x, y), [[(2, 3), (4,)], [(), (2,)], [(0,), ()]]),
    row(
        "vectorize",
        lambda xp, x, y: xp.vectorize(mixed, signature="(n),(m)->(n)")(x, y),
        [[(2, 1, 3), (4, 2)], [(3,), (2,)]],
        **ROUNDED,
    ),
    row(
        "apply_along_axis",
        lambda xp, x: xp.apply_along_axis(lambda row: xp.outer(row, row[:2]), 1, x),
        [[(2, 3, 4)]],
        errors=[lambda: nv.apply_along_axis(nv.sum, 1, ones(2))],
    ),
    row(
        "piecewise",
        lambda xp, x: xp.piecewise(x, [x > 0, x > 2], [xp.sqrt, 7, lambda x: x * x]),
        [[(3, 4)], [(0, 4)], [()]],
        errors=[
            lambda: nv.piecewise(ones(2), [True], [1, 2, 3]),
            lambda: nv.piecewise(ones(2), [True], [lambda x: x - x.mean()]),
            *(partial(nv.piecewise, [1, 2], [True], [f]) for f in (nv.cumsum, nv.flip, nv.sort)),
        ],
    ),
    row(
        "histogram2d",
        lambda xp, x, y, w: xp.histogram2d(x, y, (2, 4), [(-2, 2), (-3, 1)], weights=w),
        [[(9,)] * 3, [(0,)] * 3],
        errors=[lambda: nv.histogram2d(ones(2), ones(3)), lambda: nv.histogram2d(ones(2), ones(2), (2, 0))],
        **ROUNDED,
    ),
    of_sets("union1d"),
    of_sets("intersect1d", return_indices=True),
    of_sets("setdiff1d"),
    of_sets("setxor1d"),
    row(
        "setdiff1d of a size",
        lambda xp, a, b: xp.setdiff1d(a, b, size=5, fill_value=99),
        PAIRS,
        padded_difference,
        special=None,
        dtypes=(nv.int32,),
    ),
]
