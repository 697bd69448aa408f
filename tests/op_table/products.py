"""Matrix products."""

from functools import partial

import numpy as np
import scipy.linalg

import nuvec as nv
from op_table.row import ALL, FLOATS, Row, ones

SUMMED = {"tolerance": 16, "cancels": True}


def product(name, forms, large, dtypes=(nv.int32, *FLOATS), **options):
    return Row(f"matmul {name}", nv.matmul, np.matmul, forms, large, dtypes=dtypes, **SUMMED, **options)


def general(name, forms, reference=None, *, bad=(), dtypes=(nv.float64,), first=(), **options):
    """`bad` are shapes that the op refuses. `first` and `options` are its other arguments."""
    op = name.split()[0]
    function, reference = (partial(f, *first, **options) for f in (getattr(nv, op), reference or getattr(np, op)))
    invalid = [(lambda: function(*(ones(*shape) for shape in bad)), ValueError)] if bad else []
    return Row(name, function, reference, forms, dtypes=dtypes, invalid=invalid, **SUMMED)


def einsum(subscripts, *forms, **options):
    return general(f"einsum {subscripts}", forms, first=[subscripts], **options)


def block_masked(a, b, block_size, mask_lhs):
    return (a * np.kron(mask_lhs, np.ones((block_size, block_size)))[: len(a), : len(b)]) @ b


ROWS = [
    product(
        "of matrices",
        [[(3, 4), (4, 5)], [(2, 0), (0, 4)], [(0, 3), (3, 2)], [(1, 1), (1, 1)]],
        [[(67, 129), (129, 33)], [(64, 64), (64, 64)], [(7, 1_100), (1_100, 70)]],
        ALL,
        invalid=[
            (lambda: ones(2, 3) @ ones(2, 3), ValueError),
            (lambda: ones(2, 3) @ 2.0, ValueError),
            (lambda: ones(2, 2, 2) @ ones(3, 2, 2), ValueError),
        ],
    ),
    product("of vectors", [[(5,), (5,)], [(0,), (0,)]], [[(9_001,), (9_001,)]]),
    product("of a matrix and a vector", [[(3, 5), (5,)], [(2, 3, 5), (5,)]], [[(67, 129), (129,)]]),
    product("of a vector and a matrix", [[(3,), (3, 5)], [(3,), (2, 3, 5)]], [[(129,), (129, 67)]]),
    product("of a batch and a matrix", [[(2, 3, 4), (4, 5)], [(3, 4), (1, 1, 4, 5)]], [[(5, 33, 17), (17, 65)]]),
    product(
        "of batches",
        [[(2, 3, 4), (2, 4, 5)], [(2, 1, 3, 4), (3, 4, 5)], [(0, 3, 4), (0, 4, 5)]],
        [[(5, 33, 17), (5, 17, 65)], [(301, 3, 3), (301, 3, 3)]],
    ),
    product("of large integers", [[(2, 33, 300), (2, 300, 65)]], (), (nv.bool_, nv.int8, nv.int64)),
    Row(
        "dot",
        nv.dot,
        np.dot,
        [[(2, 3, 4), (2, 4, 5)], [(5,), (5,)], [(3, 4), (4,)], [(4,), (2, 4, 5)], [(), (3,)], [(2, 0), (3, 0, 2)]],
        [[(67, 129), (129, 33)]],
        invalid=[(lambda: nv.dot(ones(2), ones(3)), ValueError), (lambda: nv.dot(ones(2), ones(2, 3, 2)), ValueError)],
        **SUMMED,
    ),
    Row("outer", nv.outer, np.outer, [[(3,), (5,)], [(0,), (2,)], [(2, 2), ()]], [[(67,), (129,)]]),
    einsum("bij,bkj->bki", [(2, 3, 4), (2, 5, 4)], [(1, 3, 0), (2, 5, 0)], bad=[(2, 3, 4), (2, 5, 3)]),
    einsum("...ii,...i", [(2, 3, 3), (3,)], bad=[(2, 3), (3,)], dtypes=(nv.bool_, nv.int32, nv.float64)),
    einsum("i,ij,jk,->k", [(3,), (3, 4), (4, 2), ()], bad=[(3,), (3, 4)]),
    general(
        "tensordot", [[(2, 3, 4), (4, 2, 5)], [(0, 3, 4), (4, 0, 5)]], axes=([2, 0], [0, 1]), bad=[(2, 2, 2), (3, 3)]
    ),
    general("inner", [[(2, 3), (4, 3)], [(), (3,)], [(0,), (0,)]], bad=[(2,), (3,)]),
    general("vecdot", [[(2, 3), (3,)], [(0,), (2, 0)]], bad=[(1,), (3,)]),
    general("vdot", [[(2, 3), (6,)], [(), ()]], bad=[(2,), (3,)]),
    general("kron", [[(2, 3), (2,)], [(), (0, 2)]]),
    general("cross", [[(2, 3), (3,)], [(0, 3), (3,)]], bad=[(4,), (3,)]),
    general("addmm", [[(4,), (2, 3), (3, 4)]], lambda c, a, b, beta: a @ b + beta * c, beta=0.5, bad=[(2,), (2,), ()]),
    general(
        "gather_mm",
        [[(2, 3), (3, 3, 2)]],
        lambda a, b, rhs_indices: a @ b[rhs_indices],
        rhs_indices=[2, 0],
        bad=[(2, 3), (3, 2, 2)],
    ),
    general(
        "block_masked_mm", [[(3, 4), (4, 2)]], block_masked, block_size=2, mask_lhs=np.eye(2) > 0, bad=[(5, 4), (4, 2)]
    ),
    general(
        "segmented_mm",
        [[(2, 5), (5, 3)]],
        lambda a, b, segments: np.stack([a[:, i:j] @ b[i:j] for i, j in segments]),
        segments=[[0, 2], [1, 5], [3, 3]],
        bad=[(2, 2, 2), (2, 2)],
    ),
    general(
        "hadamard_transform",
        [[(2, 8)], [(0, 2)], [(1,)], [(256,)]],
        lambda x: x @ scipy.linalg.hadamard(x.shape[-1]) / x.shape[-1] ** 0.5,
        bad=[(6,)],
    ),
]
