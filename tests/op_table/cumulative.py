"""Running sums and their like. `reductions` has the plain `cumsum` in every dtype."""

import numpy as np

import nuvec as nv
from op_table.row import FLOATS, Row, ones

F32 = (nv.float32,)
FORMS = [[(3, 5)], [(0, 3)], [(2, 0)], [(2, 1)], [(18, 19)]]


def non_finite(dtype):
    rows = [[-np.inf, -np.inf, 1, 2, np.inf, 3], [2, 0, 3, np.inf, 1, 1], [1, -2, np.nan, 5, 0, -np.inf]]
    return (np.array(rows, dtype) if dtype.kind == "f" else np.array([[100, 3, 0, 1, 127]], dtype),)


def running(op, ufunc, initial, dtypes, axis, reverse=False, inclusive=True):
    def reference(x):
        x, along = (x.ravel(), 0) if axis is None else (x, axis)
        x = np.moveaxis(x, along, 0)[:: -1 if reverse else 1]
        result = ufunc.accumulate(x, 0)
        result = result if inclusive else np.concatenate([np.full_like(x[:1], initial), result[:-1]])
        return np.moveaxis(result[:: -1 if reverse else 1], 0, along)

    return Row(
        f"{op} {axis=} {reverse=} {inclusive=}",
        lambda x: getattr(nv, op)(x, axis, reverse=reverse, inclusive=inclusive),
        reference,
        FORMS + [[()]] * (axis is None),
        special=non_finite,
        dtypes=dtypes,
        domain=(-1.5, 1.5),
        tolerance=0 if op in ("cummax", "cummin") else 32,
        cancels=True,
        invalid=[(lambda: getattr(nv, op)(ones(2, 3), 2), ValueError)],
    )


def standard(op, ufunc):
    return Row(
        op,
        lambda x: getattr(nv, op)(x, axis=1, include_initial=True),
        lambda x: ufunc.accumulate(np.pad(x, [(0, 0), (1, 0)], constant_values=ufunc.identity), 1),
        FORMS[:4],
        special=non_finite,
        dtypes=F32,
        tolerance=32,
        cancels=True,
        invalid=[(lambda: getattr(nv, op)(ones(2, 3)), ValueError)],
    )


ROWS = [
    running("cumsum", np.add, 0, F32, 0, reverse=True, inclusive=False),
    running("cumprod", np.multiply, 1, (nv.int8, *FLOATS), -1),
    running("cummax", np.maximum, -np.inf, (nv.bool_, nv.uint8, *FLOATS), -1),
    running("cummin", np.minimum, np.inf, F32, None, reverse=True, inclusive=False),
    running("logcumsumexp", np.logaddexp, -np.inf, FLOATS, -1),
    standard("cumulative_sum", np.add),
    standard("cumulative_prod", np.multiply),
]
