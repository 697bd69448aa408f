"""Ops that make arrays. Those without an array argument take one for its dtype."""

import numpy as np

import nuvec as nv
from op_table.row import FLOATS, NUMBERS, Row, ones

ANY_RANK = [[(3, 5)], [(0, 3)], [()]]


def made(name, call, **options):
    """`call` takes the namespace and a dtype, and is spelt the same for NumPy."""
    return Row(name, lambda x: call(nv, x.dtype), lambda x: call(np, x.dtype), [[(2,)]], is_smooth=False, **options)


def shape_errors(function):
    return [(lambda: function((2, -1)), ValueError), (lambda: function((2.0,)), TypeError)]


ROWS = [
    Row(
        "array",
        nv.array,
        np.array,
        ANY_RANK,
        invalid=[
            (lambda: nv.array([[1], [2, 3]]), ValueError),
            (lambda: nv.array("text"), TypeError),
            (lambda: nv.array(np.ones(2, "m8[s]")), TypeError),
            (lambda: nv.array(300, nv.int8), OverflowError),
        ],
    ),
    Row(
        "array of arrays",
        lambda x, y: nv.array([[x, y], [y, x]]),
        lambda x, y: np.array([[x, y], [y, x]]),
        [[(3,)] * 2],
    ),
    Row("asarray", nv.asarray, np.asarray, ANY_RANK, invalid=[(lambda: nv.asarray([1], copy=False), ValueError)]),
    Row(
        "from_dlpack",
        nv.from_dlpack,
        np.array,
        ANY_RANK,
        is_smooth=False,
        is_traceable=False,
        invalid=[(lambda: nv.from_dlpack([1]), TypeError)],
    ),
    Row(
        "to_device",
        lambda x: x.to_device(x.device),
        np.array,
        ANY_RANK,
        invalid=[(lambda: ones(2).to_device("gpu"), TypeError)],
    ),
    made("zeros", lambda xp, dtype: xp.zeros((3, 5), dtype), invalid=shape_errors(nv.zeros)),
    made("ones", lambda xp, dtype: xp.ones(70, dtype), invalid=shape_errors(nv.ones)),
    made("full", lambda xp, dtype: xp.full((3, 5), 7, dtype), invalid=[(lambda: nv.full(3, ones(2)), ValueError)]),
    Row("full of an array", lambda x: nv.full((3, 5), x), lambda x: np.full((3, 5), x), [[(5,)], [()]]),
    Row("zeros_like", nv.zeros_like, np.zeros_like, ANY_RANK),
    Row("empty", lambda x: nv.empty(x.shape, x.dtype), np.zeros_like, ANY_RANK, invalid=shape_errors(nv.empty)),
    Row("empty_like", nv.empty_like, np.zeros_like, ANY_RANK),
    Row("ones_like", nv.ones_like, np.ones_like, ANY_RANK),
    Row("full_like", lambda x: nv.full_like(x, 2.5), lambda x: np.full_like(x, 2.5), ANY_RANK),
    made(
        "arange",
        lambda xp, dtype: xp.arange(100, 3, -7).astype(dtype) if xp is np else nv.arange(100, 3, -7, dtype),
        dtypes=NUMBERS,
        invalid=[(lambda: nv.arange(0, 5, 0), ValueError), (lambda: nv.arange("5"), TypeError)],
    ),
    Row(
        "arange in the default float", lambda x: nv.arange(3.0), lambda x: np.arange(3.0), [[()]], dtypes=(nv.float32,)
    ),
    made("arange of nothing", lambda xp, dtype: xp.arange(5, 2, dtype=dtype), dtypes=(nv.int64,)),
    made("arange of many", lambda xp, dtype: xp.arange(70_001, dtype=dtype), dtypes=(nv.int32, nv.float32)),
    made("arange of floats", lambda xp, dtype: xp.arange(0.5, 3, 0.3, dtype=dtype), dtypes=FLOATS, tolerance=4),
    made(
        "linspace",
        lambda xp, dtype: xp.linspace(1, 40, 12, dtype=dtype),
        dtypes=NUMBERS,
        invalid=[(lambda: nv.linspace(0, 1, -1), ValueError), (lambda: nv.linspace(0, 1, 2.5), TypeError)],
    ),
    made(
        "linspace without the end", lambda xp, dtype: xp.linspace(1, 0, 7, dtype=dtype, endpoint=False), dtypes=FLOATS
    ),
    made("eye", lambda xp, dtype: xp.eye(3, 5, 1, dtype=dtype), invalid=[(lambda: nv.eye(-1), ValueError)]),
]
