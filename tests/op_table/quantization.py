"""Quantised weights. The references read a row as a stream of single bits."""

from functools import partial

import numpy as np

import nuvec as nv
from op_table.row import Row, ones

SUMMED = {"dtypes": (nv.float64,), "tolerance": 16, "cancels": True}


def words(*shape):
    return np.random.default_rng(0).integers(0, 2**32, shape, np.uint32)


def dequantized(w, scales, biases, group_size, bits):
    stream = np.unpackbits(np.ascontiguousarray(w).view(np.uint8), -1, bitorder="little")
    levels = stream.reshape(*scales.shape, group_size, bits) @ (1 << np.arange(bits))
    return (levels * scales[..., None] + biases[..., None]).reshape(*scales.shape[:-1], scales.shape[-1] * group_size)


def scales_and_biases(w):
    groups = w.reshape(len(w), w.shape[1] // 32, 32)
    edge = np.take_along_axis(groups, abs(groups).argmax(-1)[..., None], -1)[..., 0]
    return -edge / np.round(abs(edge) / np.maximum(np.ptp(groups, axis=-1) / 15, 1e-7)), edge


def product(x, *weights, **layout):
    return x @ dequantized(*weights, **layout).mT


def row(name, reference, forms, bits, **options):
    function = partial(getattr(nv, name), group_size=32, bits=bits, **options)
    wrong = [x if isinstance(x, np.ndarray) else ones(*x[:-1], x[-1] + 1) for x in forms[0]]
    reference = partial(reference, group_size=32, bits=bits)
    return Row(f"{name} {bits}", function, reference, forms, invalid=[(lambda: function(*wrong), ValueError)], **SUMMED)


ROWS = [
    Row(
        "quantize",
        lambda w: nv.quantize(w, 32, 4)[1:],
        scales_and_biases,
        [[(2, 64)], [(0, 32)]],
        is_smooth=False,
        invalid=[
            (lambda: nv.quantize(ones(2, 48), 32), ValueError),
            (lambda: nv.quantize(ones(2, 64), 32, 7), ValueError),
        ],
        **SUMMED,
    ),
    row("dequantize", dequantized, [[words(2, 6), (2, 2), (2, 2)], [words(0, 3), (0, 1), (0, 1)]], 3),
    row("quantized_matmul", product, [[(2, 32), words(3, 4), (3, 1), (3, 1)]], 4),
    row(
        "gather_qmm",
        lambda x, *weights, **layout: product(x, *(part[[1, 0, 1]] for part in weights), **layout),
        [[(1, 32), words(2, 2, 8), (2, 2, 1), (2, 2, 1)]],
        8,
        rhs_indices=[1, 0, 1],
    ),
]
