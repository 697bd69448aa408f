"""Products with a sparse matrix."""

import numpy as np

import nuvec as nv
from op_table.row import FLOATS, Row

INDICES, INDPTR = np.array([2, 0, 2, 1, 0], np.int32), np.array([0, 3, 3, 5], np.int32)


def products(data, x):
    matrix = nv.sparse.csr_array((data, INDICES, INDPTR), shape=(3, 3))
    return matrix @ x, x.T @ matrix


def dense_products(data, x):
    matrix = np.zeros((3, 3), np.result_type(data, x))
    np.add.at(matrix, ([0, 0, 0, 2, 2], INDICES), data)
    return matrix @ x, x.T @ matrix


FORMS = [[(5,), (3,)], [(5,), (3, 0)]]
ROWS = [Row("sparse.csr_array", products, dense_products, FORMS, dtypes=(nv.int32, *FLOATS), tolerance=8, cancels=True)]
