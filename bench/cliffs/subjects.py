"""What is timed: the rows of the op table, grown to a useful size, and the common layers."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nuvec as nv
from bench.cliffs.grown import GROWN
from nuvec import nn

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

FLOATS = ("float32", "float64", "bfloat16", "float16")
TABLE_FAMILIES = (
    *("elementwise", "transcendental", "reductions", "shapes", "indexing", "composites", "creation", "bit_views"),
    *("draws", "cumulative", "sorting", "products", "convolution", "linalg"),
)
FAMILIES = (*TABLE_FAMILIES, "layers", "product_layers")
_MAX_GROWTH = 16  # of a row's results over its largest argument


class Subject(NamedTuple):
    name: str
    family: str
    function: Callable
    arguments: Callable  # from rows, columns and a dtype; the first array of two axes or more is laid out in turn
    dtypes: tuple
    is_smooth: bool = True

    @property
    def is_linear(self):
        """Whether its work follows the number of elements, whatever their shape."""
        return self.family not in ("products", "convolution", "linalg", "product_layers")


def subjects(family):
    if family in TABLE_FAMILIES:
        rows = import_module(f"op_table.{family}").ROWS
        return [_from_row(row, family) for row in rows if row.is_traceable and GROWN.get(row.name, row)]
    layers = LAYERS if family == "layers" else PRODUCT_LAYERS
    return [Subject(name, family, _apply, partial(_layer_arguments, *layer), FLOATS) for name, layer in layers.items()]


@lru_cache(32)
def _uniform(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).random(shape))


@lru_cache(64)
def _drawn(shape, name, domain=(-3, 3), seed=0):
    dtype = getattr(nv, name)
    low, high = {"b": (0, 2), "i": (-9, 10), "u": (0, 10)}.get(dtype.kind, domain)
    values = low + _uniform(shape, seed) * (high - low)
    return np.asarray(np.floor(values) if dtype.kind in "biu" else values).astype(dtype)


def _from_row(row, family):
    names = {dtype.name for dtype in row.dtypes}
    if family == "composites" and "float64" in names:  # the table tries these in one dtype, but they take any
        names |= {"float32", "int8", "int32", "int64"}
    if names & set(FLOATS) and family not in ("linalg", "bit_views"):
        names |= set(FLOATS)
    if row.name not in GROWN:
        return Subject(row.name, family, row.function, partial(_row_arguments, row, family), (*names,), row.is_smooth)
    function, form = GROWN[row.name]
    is_smooth = row.is_smooth and np.all(form(8, 256)[0])  # an empty argument only carries sizes
    return Subject(row.name, family, function, partial(_filled, form, row.domain), (*names,), is_smooth)


def _filled(form, domain, rows, columns, dtype):
    entries = enumerate(form(rows, columns))
    return [_drawn(entry, dtype, domain, place) if isinstance(entry, tuple) else entry for place, entry in entries]


def _row_arguments(row, family, rows, columns, dtype):
    """One of the row's forms with larger extents, or None. Equal extents stay equal, which keeps most forms valid."""
    if family == "convolution" and len(row.forms[0][0]) > 1:  # the filters stay as they are
        (_, *pixels, channels), *filters = row.forms[0]
        images = (rows // 8 ** len(pixels), *[8] * (len(pixels) - 1), columns, channels)
        return [_drawn(shape, dtype) for shape in (images, *filters)]
    for form in row.forms:
        shapes = [entry for entry in form if isinstance(entry, tuple)] or [entry.shape for entry in form]
        main = max(shapes, key=lambda shape: (len(shape), shape))
        for extents in _growths(main, family, rows, columns) if main and all(main) else ():
            arguments = [_grown(entry, extents, main, dtype, row.domain, place) for place, entry in enumerate(form)]
            with suppress(nv.Error):
                results = nv.tree.leaves(nv.eval_shape(row.function, *arguments))
                if sum(np.prod(x.shape) for x in results) <= _MAX_GROWTH * rows * columns:
                    return arguments
    return None


def _growths(shape, family, rows, columns):
    """Maps from old extents to new ones, the most useful first."""
    if family in ("products", "linalg"):
        return [dict.fromkeys(range(least, 6), columns - 192) for least in (3, 2)]  # cubic work, so about 64
    if len(shape) == 1:
        return [{shape[0]: rows * columns}, {shape[0]: columns}]
    middle = int(np.prod(shape[1:-1]))
    return [{shape[0]: max(rows // middle, 1), shape[-1]: columns}, {shape[-1]: columns}]


def _grown(entry, extents, main, dtype, domain, place):
    shape = tuple(extents.get(extent, extent) for extent in getattr(entry, "shape", entry))
    if isinstance(entry, tuple):
        return _drawn(shape, dtype, domain, seed=place)
    if entry.dtype.kind == "i" and shape != entry.shape and entry.min() < 0:  # places, which must spread out too
        return (_uniform(shape) * min(extents.get(extent, extent) for extent in main)).astype(entry.dtype)
    return np.resize(entry, shape)


def _apply(x, layer, *rest):
    return layer(x, *rest)


def _layer_arguments(make, shaped, rest, rows, columns, dtype):
    try:
        layer = make(columns)
    except nv.Error:  # such as heads that do not divide the width
        return None
    shape = shaped(rows, columns)
    return [_drawn(shape, dtype), nv.tree.astype(layer, dtype), *rest(shape, dtype)] if all(shape) else None


def _layer(make, shaped=lambda rows, columns: (rows, columns), rest=lambda shape, dtype: ()):
    return make, shaped, rest


class _Function(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def __call__(self, *arguments):
        return self.f(*arguments)


def _function(f, **options):
    return _layer(lambda _: _Function(f), **options)


def _images(rows, columns):
    side = 16 if rows >= 256 else 4
    return rows // side**2, side, side, columns


def _sequences(rows, columns):
    return rows // 64, 64, columns


def _labels(shape, dtype):
    return [(_uniform(shape[0]) * shape[1]).astype(np.int32)]


def _tokens(shape, dtype):
    return [(_uniform(shape[0]) * shape[0]).astype(np.int32)]


def _targets(shape, dtype):
    return [_drawn(shape, dtype, (0, 1))]


LAYERS = {
    **{name: _function(getattr(nn, name)) for name in ("relu", "gelu", "gelu_approx", "silu", "softplus", "glu")},
    **{name: _function(getattr(nn, name)) for name in ("softmax", "log_softmax")},
    "PReLU": _layer(nn.PReLU),
    "LayerNorm": _layer(nn.LayerNorm),
    "RMSNorm": _layer(nn.RMSNorm),
    "BatchNorm": _layer(lambda n: nn.BatchNorm(n, track_running_stats=False), _images),
    "GroupNorm": _layer(lambda n: nn.GroupNorm(8 if n % 8 == 0 else 1, n), _images),
    "InstanceNorm": _layer(nn.InstanceNorm, _images),
    "Dropout": _layer(lambda _: nn.Dropout()),
    "RoPE": _layer(lambda n: nn.RoPE(n - n % 2), _sequences),
    "RoPE traditional": _layer(lambda n: nn.RoPE(n - n % 2, traditional=True), _sequences),
    "MaxPool2d": _layer(lambda _: nn.MaxPool2d(2), _images),
    "MaxPool2d overlapping": _layer(lambda _: nn.MaxPool2d(3, 2, 1), _images),
    "AvgPool2d": _layer(lambda _: nn.AvgPool2d(2), _images),
    "Upsample": _layer(lambda _: nn.Upsample(2), _images),
    "Upsample linear": _layer(lambda _: nn.Upsample(2, "linear"), _images),
    "Embedding": _function(lambda table, tokens: table[tokens], rest=_tokens),
    "cross_entropy": _function(nn.losses.cross_entropy, rest=_labels),
    "mse_loss": _function(nn.losses.mse_loss, rest=_targets),
    "binary_cross_entropy": _function(nn.losses.binary_cross_entropy, rest=_targets),
}
PRODUCT_LAYERS = {
    "Linear": _layer(lambda n: nn.Linear(n, n)),
    "Linear at batch 1": _layer(lambda n: nn.Linear(n, 8 * n), lambda rows, columns: (1, columns)),
    "Conv1d": _layer(lambda n: nn.Conv1d(n, 64, 3), _sequences),
    "Conv2d": _layer(lambda n: nn.Conv2d(n, 32, 3, padding=1), _images),
    "Conv2d depthwise": _layer(lambda n: nn.Conv2d(n, n, 3, padding=1, groups=n), _images),
    "ConvTranspose2d": _layer(lambda n: nn.ConvTranspose2d(n, 32, 2, 2), _images),
    "MultiHeadAttention": _layer(lambda _: nn.MultiHeadAttention(64, 4), lambda rows, columns: (2, columns, 64)),
    "LSTM": _layer(lambda n: nn.LSTM(n, n // 4), _sequences),
    "GRU": _layer(lambda n: nn.GRU(n, n // 4), _sequences),
}
