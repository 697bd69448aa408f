"""Sorts, searches, sets and quantiles."""

import numpy as np

import nuvec as nv
from op_table.row import FLOATS, Row, ones, special_values

F32, FEW = (nv.float32,), (nv.int32, *FLOATS)
KEYED = (nv.bool_, nv.int8, nv.uint32, nv.int64, nv.uint64, *FLOATS)
ROWS_OF = [[(3, 5)], [(0, 3)], [(2, 0)], [(2, 1)]]
FLAT = [[(3, 5)], [(0, 3)], [()]]
KNOTS = np.array([-2, -0.5, 0, 1, 2.5], np.float32)
CLOSE = {"tolerance": 8, "cancels": True}


def with_repeats(dtype):
    values = special_values(dtype)
    return (np.concatenate([values[::-1], values]),)


def falling_order(x, axis=-1):
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def falling(x, axis=-1):
    return np.take_along_axis(x, falling_order(x, axis), axis)


def stable(function, **keywords):
    return lambda x: function(x, kind="stable", **keywords)


def sorts(name, function, reference, forms=ROWS_OF, dtypes=F32, **options):
    return Row(name, function, reference, forms, dtypes=dtypes, special=with_repeats, **options)


def refusals(function, *args):
    return [
        (lambda: function(ones(2, 3), *args, axis=2), ValueError),
        (lambda: function(ones(), *args, axis=-1), ValueError),
    ]


def distinct(name, reference, **keywords):
    def function(x):
        return getattr(nv, name.split()[0])(x, **keywords)

    options = {"dtypes": (nv.int32, nv.float32), "is_traceable": False, "is_smooth": False}
    return Row(name, function, reference, FLAT, special=lambda dtype: (np.abs(with_repeats(dtype)[0]),), **options)


def every_result(x, *picked):
    results = np.unique(x, True, True, True, equal_nan=False)
    return [results[number] for number in picked]


def padded(x, size):
    values, counts = (result[:size] for result in np.unique(x, return_counts=True))
    return np.pad(values, (0, size - len(values)), constant_values=99), np.pad(counts, (0, size - len(counts)))


def with_nans(dtype):
    if dtype.kind != "f":
        return (np.array([[7, 7, -1, 2**20]], dtype),)
    return (np.array([[1, np.nan, 3, -2], [np.inf, 0, 1, 2], [4, 4, 4, 1]], dtype),)


def quantiles(name, *q, dtypes=F32, **keywords):
    op = name.split()[0]
    return Row(
        name,
        lambda x: getattr(nv, op)(x, *q, **keywords),
        lambda x: getattr(np, op)(x, *q, **keywords),
        [[(3, 4)], [(2, 1)]],
        special=with_nans,
        dtypes=dtypes,
        floating=True,
        invalid=[(lambda: getattr(nv, op)(ones(3), *([101] if q else []), axis=1 - bool(q)), ValueError)],
        **CLOSE,
    )


ROWS = [
    sorts("sort", nv.sort, stable(np.sort), dtypes=KEYED, large=[[(3, 700)]], invalid=refusals(nv.sort)),
    sorts("sort falling", lambda x: nv.sort(x, 0, descending=True), lambda x: falling(x, 0), dtypes=(nv.uint8, *F32)),
    sorts("sort flat", lambda x: nv.sort(x, None), stable(np.sort, axis=None), FLAT),
    sorts(
        "argsort",
        nv.argsort,
        stable(np.argsort),
        dtypes=FEW,
        is_smooth=False,
        invalid=[*refusals(nv.argsort), (lambda: nv.argsort(ones(3), kind="bubble"), ValueError)],
    ),
    sorts("argsort falling", lambda x: nv.argsort(x, descending=True), falling_order),
    sorts(
        "partition",
        lambda x: nv.partition(x, 0),
        stable(np.sort),
        invalid=[(lambda: nv.partition(ones(3), 3), ValueError)],
    ),
    sorts("argpartition", lambda x: nv.argpartition(x, -1), stable(np.argsort), invalid=refusals(nv.argpartition, 0)),
    sorts(
        "topk",
        lambda x: nv.topk(x, 2),
        lambda x: falling(x)[..., :2],
        [[(3, 5)], [(0, 3)], [(2, 70)]],
        FLOATS,
        invalid=[(lambda: nv.topk(ones(3), 4), ValueError), (lambda: nv.topk(ones(3), 1.5), TypeError)],
    ),
    sorts(
        "top_k",
        lambda x: nv.top_k(x, 1, largest=False),
        lambda x: (np.sort(x, kind="stable")[..., :1], np.argsort(x, kind="stable")[..., :1]),
        [[(3, 5)], [(2, 1)]],
        invalid=refusals(nv.top_k, 1),
    ),
    Row(
        "lexsort",
        lambda a, b: nv.lexsort((a, b // 4)),
        lambda a, b: np.lexsort((a, b // 4)),
        [[(2, 7), (2, 7)], [(0,), (0,)]],
        dtypes=(nv.int32,),
        invalid=[(lambda: nv.lexsort((ones(2), ones(3))), ValueError)],
    ),
    *(
        Row(
            f"searchsorted {side}",
            lambda a, b, side=side: nv.searchsorted(nv.sort(a), b, side),
            lambda a, b, side=side: np.searchsorted(np.sort(a), b, side),
            [[(5,), (2, 3)], [(0,), (2,)], [(1,), ()], [(3,), (0,)]],
            special=lambda dtype: (*with_repeats(dtype), special_values(dtype)),
            dtypes=dtypes,
            invalid=[
                (lambda: nv.searchsorted(ones(3), 1, "up"), ValueError),
                (lambda: nv.searchsorted(ones(2, 3), ones(3)), ValueError),
            ],
        )
        for side, dtypes in (("left", F32), ("right", (nv.int64,)))
    ),
    Row(
        "digitize",
        lambda x: (nv.digitize(x, KNOTS), nv.digitize(x, KNOTS[::-1], True)),
        lambda x: (np.digitize(x, KNOTS), np.digitize(x, KNOTS[::-1], True)),
        FLAT,
        special=with_repeats,
        dtypes=F32,
        invalid=[(lambda: nv.digitize(ones(3), ones(2, 2)), ValueError)],
    ),
    Row(
        "interp",
        lambda x, heights: nv.interp(x, KNOTS, heights, right=7),
        lambda x, heights: np.interp(x, KNOTS, heights, right=7),
        [[(3, 5), (5,)], [(0,), (5,)], [(), (5,)]],
        special=lambda dtype: (special_values(dtype), np.array([1, 2, 0, np.inf, np.inf], dtype)),
        dtypes=FLOATS,
        invalid=[(lambda: nv.interp(1, ones(3), ones(2)), ValueError), (lambda: nv.interp(1, [], []), ValueError)],
        **CLOSE,
    ),
    Row(
        "histogram",
        lambda x: nv.histogram(x, 4, (-2, 2)),
        lambda x: np.histogram(x, 4, (-2, 2)),
        FLAT,
        special=with_repeats,
        dtypes=F32,
        invalid=[(lambda: nv.histogram(ones(3), 0), ValueError), (lambda: nv.histogram(ones(3), "auto"), TypeError)],
    ),
    Row(
        "isin",
        nv.isin,
        np.isin,
        [[(3, 5), (9,)], [(0,), (2,)], [(), (0,)], [(4,), (3,)]],
        special=lambda dtype: (special_values(dtype), special_values(dtype)[::2]),
        dtypes=(nv.int32, nv.float32),
    ),
    distinct("unique_values", lambda x: every_result(x, 0)),
    distinct("unique_counts", lambda x: every_result(x, 0, 3)),
    distinct("unique_inverse", lambda x: every_result(x, 0, 2)),
    distinct("unique_all", lambda x: every_result(x, 0, 1, 2, 3)),
    distinct("unique", lambda x: np.unique(x, return_counts=True), return_counts=True),
    Row(
        "unique of a size",
        lambda x: nv.unique(x, size=10, fill_value=99, return_counts=True),
        lambda x: padded(x, 10),
        FLAT,
        dtypes=(nv.int32,),
        invalid=[(lambda: nv.unique(ones(0), size=1), ValueError), (lambda: nv.unique(ones(3), size=-1), ValueError)],
    ),
    quantiles("median", axis=1, dtypes=FEW),
    quantiles("nanmedian", axis=0, keepdims=True),
    quantiles("quantile", [0.1, 0.6], axis=-1, dtypes=FLOATS),
    quantiles("nanquantile", 0.3),
    Row(  # it sends derivatives through a check
        "quantile by q",
        nv.quantile,
        np.quantile,
        [[(3,), (2,)]],
        dtypes=FLOATS,
        domain=(0.55, 0.95),
        tolerance=4,
    ),
    quantiles("percentile", 30, axis=(0, 1), keepdims=True),
    quantiles("nanpercentile", 60, axis=1, method="nearest"),
]
