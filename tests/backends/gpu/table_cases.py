"""Which of the op table's thousands of kernels are checked. The simulator takes every row."""

import os

from op_table import ROWS

import nuvec as nv

IS_EXHAUSTIVE = os.environ.get("NUVEC_GPU_TESTS") == "all"
PIECES = range(96 if IS_EXHAUSTIVE else 12)


def cases(piece, *, large=False, edges=True, every_edge=True):
    """Pairs of a row and its arguments. Neighbouring rows share most kernels, so a piece takes a run of them.

    `edges` are the samples after the first: empty and 0-d shapes, broadcasting and special values. Without
    them, the rows that are not element-wise are thinned, since they share a few printers. Without `every_edge`, a row
    gets its special values, or else perhaps one of its edges.
    """
    for number, row in enumerate(ROWS):
        if number * len(PIECES) // len(ROWS) != piece or not (edges or row.special or number % 3 == 0):
            continue
        main = nv.float32 if nv.float32 in row.dtypes else row.dtypes[number % len(row.dtypes)]
        others = [dtype for dtype in row.dtypes if dtype is not main]
        for dtype in row.dtypes if IS_EXHAUSTIVE else [main]:
            first, *rest = row.samples(dtype)[: None if edges else 1]
            if rest and not every_edge:
                rest = [rest[-1 if row.special else number % len(rest)]] if row.special or number % 2 else []
            yield from ((row, args) for args in [first, *rest, *(row.large_samples(dtype) if large else [])])
        if others and not IS_EXHAUSTIVE and number % (2 if edges else 4) == 0:
            yield row, row.samples(others[number % len(others)])[-1 if row.special and edges else 0]
