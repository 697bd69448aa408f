"""Reading an array's bytes as another dtype."""

import numpy as np

import nuvec as nv
from op_table.row import Row, ones


def view_row(source, target):
    def reference(x):
        return x.astype(source, order="C").view(target)

    return Row(
        f"view {source} as {target}",
        lambda x: nv.view(nv.astype(x, source), target),
        reference,
        [[(3, 8)], [(0, 4)], [np.array([np.inf, -0.0, 1, 2], np.float32)]],
        dtypes=(nv.float64,),
        domain=(0, 9),
        result=target,
        is_smooth=source is nv.float64 and target is nv.complex128,
        invalid=[(lambda: nv.view(ones(3), nv.float64), ValueError), (lambda: nv.view(ones(), nv.int8), ValueError)],
    )


ROWS = [
    view_row(nv.float32, nv.int32),
    view_row(nv.float32, nv.uint16),
    view_row(nv.float16, nv.int64),
    view_row(nv.float64, nv.complex128),
    view_row(nv.complex64, nv.uint64),
]
