"""Ops that rearrange elements."""

import numpy as np

import nuvec as nv
from op_table.row import Row, ones

BOX = [[(3, 4, 5)], [(2, 4, 0)]]
ANY_RANK = [*BOX, [()]]
LARGE = [[(33, 4, 130)], [(64, 4, 64)]]
PAIR = [[(3, 5), (3, 5)], [(0, 3), (0, 3)]]
LARGE_PAIR = [[(129, 67)] * 2, [(64, 64)] * 2]


def same_call(name, call, forms=BOX, large=LARGE, **options):
    """`call` takes the namespace first, and is spelt the same for NumPy."""
    return Row(name, lambda *args: call(nv, *args), lambda *args: call(np, *args), forms, large, **options)


def refuses(error, *calls):
    return [(call, error) for call in calls]


ROWS = [
    same_call(
        "reshape",
        lambda xp, x: xp.reshape(x, (2, -1)),
        invalid=[
            *refuses(ValueError, lambda: nv.reshape(ones(6), (4, 2)), lambda: nv.reshape(ones(6), (-1, -1))),
            (lambda: nv.reshape(ones(6), (2.0, 3)), TypeError),
        ],
    ),
    same_call("reshape of a transpose", lambda xp, x: x.T.reshape(-1), ANY_RANK),
    Row("flatten", nv.flatten, np.ravel, ANY_RANK, LARGE),
    Row(
        "flatten some axes",
        lambda x: nv.flatten(x, 0, 1),
        lambda x: x.reshape(x.shape[0] * x.shape[1], x.shape[2]),
        BOX,
        invalid=refuses(ValueError, lambda: nv.flatten(ones(2, 3), 1, 0)),
    ),
    same_call(
        "expand_dims",
        lambda xp, x: xp.expand_dims(x, (0, -1)),
        ANY_RANK,
        invalid=refuses(IndexError, lambda: nv.expand_dims(ones(2), 2)),
    ),
    same_call(
        "squeeze",
        lambda xp, x: xp.squeeze(x),
        [[(3, 1, 5)], [(1, 1)], [(0, 1)], [()]],
        invalid=refuses(ValueError, lambda: nv.squeeze(ones(2, 1), 0)),
    ),
    same_call("squeeze one axis", lambda xp, x: xp.squeeze(x, -1), [[(3, 1, 1)]], ()),
    same_call("transpose", lambda xp, x: xp.transpose(x), ANY_RANK),
    same_call(
        "transpose by axes",
        lambda xp, x: xp.transpose(x, (1, -1, 0)),
        invalid=refuses(ValueError, lambda: nv.transpose(ones(2, 3), (0,)), lambda: nv.transpose(ones(2, 3), (0, 0))),
    ),
    same_call(
        "matrix_transpose",
        lambda xp, x: xp.matrix_transpose(x),
        invalid=refuses(ValueError, lambda: nv.matrix_transpose(ones(2))),
    ),
    same_call(
        "swapaxes",
        lambda xp, x: xp.swapaxes(x, 0, -2),
        invalid=refuses(IndexError, lambda: nv.swapaxes(ones(2), 0, 1)),
    ),
    same_call(
        "moveaxis",
        lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)),
        invalid=refuses(ValueError, lambda: nv.moveaxis(ones(2, 3), (0, 1), 0)),
    ),
    same_call(
        "broadcast_to",
        lambda xp, x: xp.broadcast_to(x, (2, 3, 5)),
        [[(3, 1)], [(5,)], [()]],
        (),
        invalid=refuses(ValueError, lambda: nv.broadcast_to(ones(2), (3,)), lambda: nv.broadcast_to(ones(1), (-1,))),
    ),
    same_call("flip", lambda xp, x: xp.flip(x), ANY_RANK, invalid=refuses(IndexError, lambda: nv.flip(ones(2), 1))),
    same_call("flip one axis", lambda xp, x: xp.flip(x, 1)),
    same_call(
        "concat",
        lambda xp, x, y: xp.concat([x, y, x]),
        [[(3, 5), (2, 5)], [(0, 3), (2, 3)], [(2, 0), (1, 0)]],
        LARGE_PAIR,
        invalid=[
            *refuses(ValueError, lambda: nv.concat([]), lambda: nv.concat([ones(2, 3), ones(2, 4)])),
            *refuses(ValueError, lambda: nv.concat([ones(), ones()])),
            (lambda: nv.concat(3), TypeError),
        ],
    ),
    same_call("concat on the last axis", lambda xp, x, y: xp.concat([x, y], axis=-1), PAIR, LARGE_PAIR),
    same_call("concat flattened", lambda xp, x, y: xp.concat([x, y], axis=None), [[(3, 5), (2,)], [(), ()]], ()),
    same_call(
        "stack",
        lambda xp, x, y: xp.stack([x, y], axis=-1),
        [*PAIR, [(), ()]],
        LARGE_PAIR,
        invalid=refuses(ValueError, lambda: nv.stack([]), lambda: nv.stack([ones(2), ones(3)])),
    ),
    Row(
        "unstack",
        lambda x: nv.unstack(x, axis=1),
        lambda x: list(np.moveaxis(x, 1, 0)),
        BOX,
        LARGE,
        invalid=refuses(IndexError, lambda: nv.unstack(ones())),
    ),
    same_call(
        "split",
        lambda xp, x: xp.split(x, 2, 1),
        invalid=refuses(ValueError, lambda: nv.split(ones(5), 2), lambda: nv.split(ones(4), 0)),
    ),
    same_call("split at indices", lambda xp, x: xp.split(x, [1, -1, 200], -1)),
    same_call(
        "broadcast_arrays",
        lambda xp, x, y: xp.broadcast_arrays(x, y, x > y),
        [[(3, 1), (5,)], [(), (0, 2)]],
        (),
        invalid=refuses(ValueError, lambda: nv.broadcast_arrays(ones(2), ones(3))),
    ),
    same_call(
        "pad",
        lambda xp, x: xp.pad(x, ((1, 2), (0, 0), (3, 0))),
        invalid=[
            *refuses(ValueError, lambda: nv.pad(ones(2), -1), lambda: nv.pad(ones(2), [(1, 1)] * 2)),
            *refuses(
                ValueError, lambda: nv.pad(ones(2), 1, "mirror"), lambda: nv.pad(ones(2), 1, constant_values=[1, 2, 3])
            ),
            (lambda: nv.pad(ones(2), 1.5), TypeError),
        ],
    ),
    same_call("pad with a value", lambda xp, x, fill: xp.pad(x, (2, 1), constant_values=fill), [[(3, 5), ()]], ()),
    same_call(
        "tile", lambda xp, x: xp.tile(x, (2, 3)), ANY_RANK, invalid=refuses(ValueError, lambda: nv.tile(ones(2), -1))
    ),
    same_call("tile no times", lambda xp, x: xp.tile(x, 0), large=()),
    same_call(
        "repeat",
        lambda xp, x: xp.repeat(x, 3),
        ANY_RANK,
        invalid=[
            *refuses(ValueError, lambda: nv.repeat(ones(2), -1), lambda: nv.repeat(ones(2), [1, 2, 3])),
            (lambda: nv.repeat(ones(2), 1.5), TypeError),
        ],
    ),
    same_call("repeat on an axis", lambda xp, x: xp.repeat(x, 2, axis=-2)),
    same_call("repeat by a count each", lambda xp, x: xp.repeat(x, [2, 0, 1, 3], axis=1)),
    same_call(
        "roll",
        lambda xp, x: xp.roll(x, 7),
        ANY_RANK,
        invalid=refuses(ValueError, lambda: nv.roll(ones(2, 2), (1, 1, 1), (0, 1)), lambda: nv.roll(ones(2), 1, 1)),
    ),
    same_call("roll on axes", lambda xp, x: xp.roll(x, (-1, 6, 1), (0, -1, 0))),
    same_call("diagonal", lambda xp, x: xp.diagonal(x), invalid=refuses(ValueError, lambda: nv.diagonal(ones(2)))),
    *(same_call(f"diagonal {k}", lambda xp, x, k=k: xp.diagonal(x, k, -1, 1)) for k in (-2, 1, 9)),
    same_call(
        "diag",
        lambda xp, x: xp.diag(x, -1),
        [[(4,)], [(0,)], [(3, 5)], [(3, 1)]],
        [[(129,)]],
        invalid=refuses(ValueError, lambda: nv.diag(ones(2, 2, 2))),
    ),
    same_call("diag above", lambda xp, x: xp.diag(x, 2), [[(4,)], [(1,)], [(3, 5)]], ()),
    same_call("tril", lambda xp, x: xp.tril(x, -1), invalid=refuses(ValueError, lambda: nv.tril(ones(2)))),
    same_call("triu", lambda xp, x: xp.triu(x, 1), invalid=refuses(TypeError, lambda: nv.triu(ones(2, 2), 0.5))),
]
