"""Reductions, and the ops built on them."""

import warnings

import attrs
import numpy as np
from scipy import special

import nuvec as nv
from nuvec import nn
from op_table.row import ALL, FLOATS, Row, ones

BOX = (3, 4, 5)
LARGE = {None: [(70_001,), (64, 64)], -1: [(67, 129), (3, 9_001), (64, 64)], 0: [(129, 67), (9_001, 3), (64, 64)]}
SUMMED = {"tolerance": 16, "cancels": True}
AVERAGED = {"floating": True, **SUMMED}


def edges(dtype):
    """Rows of ties, extremes, infinities and NaN."""
    if dtype.kind == "f":
        rows = [[1, np.nan, 2], [-np.inf, 0, 0], [np.inf, 1, -np.inf], [2, 2, -1], [np.nan, np.inf, np.nan], [4, 0, 5]]
    elif dtype.kind == "b":
        rows = [[0, 0, 0], [1, 1, 1], [0, 1, 1]]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        rows = [[high, high, high], [low, low, 1], [0, 0, 0], [low, 3, high]]
    return (np.array(rows, dtype),)


def masked_logits(dtype):
    rows = [[0, -np.inf, 0], [1000, 1000, 990], [1, np.nan, 2]] if dtype.kind == "f" else [[0, 100, 0], [1, 1, 1]]
    return (np.array(rows).astype(dtype),)


def quietly(reference, x, **keywords):
    with warnings.catch_warnings(action="ignore"):  # the mean of nothing
        return reference(x, **keywords)


def spelt(op, keywords):
    return " ".join([op, *(f"{name}={value}" for name, value in keywords.items())])


def reduction(op, keywords, reference=None, *, takes_empty=True, **options):
    function, reference, axis = getattr(nv, op), reference or getattr(np, op), keywords.get("axis")
    forms = [[BOX]]
    if axis is None:
        forms += [[()], *([[(0, 3)]] if takes_empty else [])]
    elif axis == -1:
        forms += [[(0, 3)], [(2, 1)], *([[(3, 0)]] if takes_empty else [])]
    invalid = [(lambda: function(ones(2, 3), axis=2), IndexError), (lambda: function(ones(2), axis=0.5), TypeError)]
    if not takes_empty and reference.__module__.startswith("numpy"):
        invalid.append((lambda: function(ones(3, 0), axis=1), ValueError))
    defaults = {
        "large": [[shape] for shape in LARGE.get(axis, [])],
        "special": edges if axis == -1 else None,
        "invalid": invalid if axis == -1 else (),
    }
    return Row(
        spelt(op, keywords),
        lambda x: function(x, **keywords),
        lambda x: quietly(reference, x, **keywords),
        forms,
        **(defaults | options),
    )


def along_axes(op, reference=None, **options):
    """The last axis in every dtype, and the other ways to name axes in a few."""
    few = options | {"dtypes": (nv.int32, *FLOATS)}
    several = {"axis": 1} if op.startswith("arg") or op == "cumsum" else {"axis": (0, 2)}
    kept = {} if op in ("cumsum", "softmax", "log_softmax") else {"keepdims": True}
    return [
        reduction(op, {"axis": -1}, reference, **options),
        *(reduction(op, keywords, reference, **few) for keywords in ({"axis": None}, {"axis": 0}, several | kept)),
    ]


def logit_rows(op, reference):
    first, *rest = along_axes(op, reference, takes_empty=False, **AVERAGED)
    return [attrs.evolve(first, special=masked_logits), *rest]


def norm_row(op, **keywords):
    return Row(
        spelt(f"linalg.{op}", keywords),
        lambda x: getattr(nv.linalg, op)(x, **keywords),
        lambda x: getattr(np.linalg, op)(x, **keywords),
        [[BOX]],
        [[(3, 67, 129)]],
        dtypes=(nv.int32, *FLOATS),
        **AVERAGED,
    )


ROWS = [
    *along_axes("sum", domain=(-1, 3), **SUMMED),
    *along_axes("prod", domain=(0.99, 1.01), tolerance=300),
    *along_axes("max", takes_empty=False),
    *along_axes("min", takes_empty=False),
    *along_axes("argmax", takes_empty=False, is_smooth=False),
    *along_axes("argmin", takes_empty=False, is_smooth=False),
    *along_axes("all", is_smooth=False),
    *along_axes("any", is_smooth=False),
    *along_axes("mean", **AVERAGED),
    *along_axes("var", **AVERAGED),
    *along_axes("std", **AVERAGED),
    *along_axes("cumsum", tolerance=64, cancels=True),
    *logit_rows("logsumexp", special.logsumexp),
    *logit_rows("softmax", special.softmax),
    *logit_rows("log_softmax", special.log_softmax),
    *(norm_row("norm", ord=order, axis=-1) for order in (None, 1, 3, 0, np.inf, -np.inf)),
    *(norm_row("norm", ord=order, axis=(2, 0), keepdims=True) for order in ("fro", 1, -np.inf)),
    Row(
        "nn.losses.cross_entropy",
        nn.losses.cross_entropy,
        lambda logits, labels: -special.log_softmax(logits, -1)[np.arange(len(labels)), labels].mean(),
        [[(3, 5), np.array([4, 0, 2])]],
        dtypes=FLOATS,
        **SUMMED,
    ),
    norm_row("vector_norm", ord=0.5),
    norm_row("matrix_norm", ord=np.inf),
    attrs.evolve(
        norm_row("norm"),
        dtypes=ALL,
        forms=[[BOX], [(0, 3)], [()]],
        invalid=[
            (lambda: nv.linalg.norm(ones(2, 2), 3), ValueError),
            (lambda: nv.linalg.norm(ones(2), "fro"), ValueError),
            (lambda: nv.linalg.norm(ones(2, 2, 2), 1), ValueError),
        ],
    ),
    reduction("var", {"axis": 1, "ddof": 1}, dtypes=FLOATS, **AVERAGED),
    reduction("std", {"axis": 1, "correction": 1}, dtypes=FLOATS, **AVERAGED),
    reduction("sum", {"axis": 1, "dtype": nv.int8}, dtypes=(nv.bool_, nv.int8, nv.int32)),
    reduction("sum", {"axis": ()}, dtypes=FLOATS, invalid=[(lambda: nv.sum(ones(2), (0, -1)), ValueError)]),
]
