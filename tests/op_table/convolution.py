"""Convolution and pooling, against plain loops over the window."""

from functools import partial

import numpy as np

import nuvec as nv
from op_table.row import FLOATS, Row, ones, special_values

_PAD_MODES = {
    "zeros": "constant",
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def _each(value, rank):
    return np.broadcast_to(value, rank).tolist()


def _pairs(padding, rank):
    return np.broadcast_to(np.reshape(padding, (-1, 1)) if np.ndim(padding) < 2 else padding, (rank, 2)).tolist()


def patches(x, taps, stride=1, padding=0, dilation=1, mode="constant", **fill):
    """(batch, *positions, *taps, channels)"""
    rank = len(taps)
    x = np.pad(x, [(0, 0), *_pairs(padding, rank), (0, 0)], mode, **fill)
    spans = [(count - 1) * gap + 1 for count, gap in zip(taps, _each(dilation, rank), strict=True)]
    windows = np.moveaxis(np.lib.stride_tricks.sliding_window_view(x, spans, range(1, rank + 1)), rank + 1, -1)
    return windows[(slice(None), *(slice(None, None, n) for n in _each(stride, rank) + _each(dilation, rank)))]


def conv(x, w, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros", padding_value=None):
    fill = {} if padding_value is None else {"constant_values": padding_value}
    parts = np.split(patches(x, w.shape[1:-1], stride, padding, dilation, _PAD_MODES[padding_mode], **fill), groups, -1)
    filters = np.split(np.moveaxis(w, 0, -1), groups, -1)
    return np.concatenate([np.tensordot(*pair, w.ndim - 1) for pair in zip(parts, filters, strict=True)], -1)


def conv_transpose(x, w, stride=1, padding=0, dilation=1, output_padding=0, groups=1):
    rank = x.ndim - 2
    strides, gaps, extras = (np.array(_each(value, rank)) for value in (stride, dilation, output_padding))
    reach = (np.array(x.shape[1:-1]) - 1) * strides + 1
    y = np.zeros((len(x), *(reach + (np.array(w.shape[1:-1]) - 1) * gaps + extras), len(w)), x.dtype)
    for tap in np.ndindex(w.shape[1:-1]):
        pairs = zip(np.split(x, groups, -1), np.split(w[:, *tap], groups), strict=True)
        y[:, *map(slice, tap * gaps, tap * gaps + reach, strides)] += np.concatenate([a @ b.T for a, b in pairs], -1)
    return y[:, *(slice(before, -after or None) for before, after in _pairs(padding, rank))]


def conv_general(x, w, stride, padding, kernel_dilation, input_dilation, flip):
    spread = np.zeros((len(x), *((np.array(x.shape[1:-1]) - 1) * input_dilation + 1), x.shape[-1]), x.dtype)
    spread[:, *(slice(None, None, gap) for gap in input_dilation)] = x
    return conv(spread, np.flip(w, range(1, w.ndim - 1)) if flip else w, stride, np.transpose(padding), kernel_dilation)


def pool(reduce, fill, x, kernel_size, stride=None, padding=0):
    taps = _each(kernel_size, x.ndim - 2)
    return reduce(patches(x, taps, stride or taps, padding, constant_values=fill), tuple(range(-len(taps) - 1, -1)))


max_pool, avg_pool = partial(pool, np.max, -np.inf), partial(pool, np.mean, 0)


def row(name, reference, forms, large=(), *, dtypes=FLOATS, special=None, invalid=(), **options):
    function = partial(getattr(nv, name.split()[0]), **options)
    checks = {"dtypes": dtypes, "invalid": invalid, "tolerance": 16, "cancels": True}
    return Row(name, function, partial(reference, **options), forms, large, special, **checks)


def _not_finite(dtype):
    values = special_values(dtype)
    return np.where(np.abs(values) == np.finfo(dtype).max, 1, values).reshape(1, -1, 1)


def _bad_conv2d(x=(1, 5, 5, 2), w=(4, 3, 3, 2), error=ValueError, **options):
    return lambda: nv.conv2d(ones(*x), ones(*w), **options), error


ROWS = [
    row(
        "conv1d",
        conv,
        [[(2, 7, 2), (3, 2, 2)], [(0, 7, 2), (3, 2, 2)], [(2, 7, 0), (3, 2, 0)], [(2, 7, 2), (0, 2, 2)]],
        special=lambda dtype: (_not_finite(dtype), np.ones((1, 2, 1), dtype)),
        stride=2,
        padding=1,
        dilation=2,
        invalid=[(lambda: nv.conv1d(ones(), ones()), ValueError)],
    ),
    row(
        "conv2d",
        conv,
        [[(2, 4, 5, 2), (3, 3, 2, 2)]],
        [[(3, 19, 21, 48), (70, 3, 3, 48)]],
        stride=(2, 1),
        padding=((1, 2), (0, 1)),
        invalid=[
            _bad_conv2d(x=(5, 5, 2)),
            _bad_conv2d(x=(1, 5, 5, 3)),
            _bad_conv2d(x=(1, 2, 5, 2)),
            _bad_conv2d(w=(4, 3, 2)),
            _bad_conv2d(w=(4, 0, 3, 2)),
            _bad_conv2d(groups=3),
            _bad_conv2d(stride=0),
            _bad_conv2d(stride=1.5, error=TypeError),
            _bad_conv2d(dilation=(1, 1, 1)),
            _bad_conv2d(padding=-1),
            _bad_conv2d(padding="full"),
            _bad_conv2d(padding_mode="mirror"),
            _bad_conv2d(padding_value=1.0),
        ],
    ),
    row("conv2d depthwise", conv, [[(2, 4, 4, 3), (3, 2, 2, 1)]], padding=1, groups=3, padding_mode="reflect"),
    row("conv3d", conv, [[(1, 3, 2, 3, 4), (6, 2, 2, 1, 2)]], padding=(1, 0, 0), groups=2),
    row("conv_transpose1d", conv_transpose, [[(2, 3, 4), (6, 2, 2)], [(0, 3, 4), (6, 2, 2)]], stride=3, groups=2),
    row(
        "conv_transpose2d",
        conv_transpose,
        [[(2, 3, 2, 2), (3, 3, 2, 2)]],
        stride=2,
        padding=(1, 0),
        output_padding=(1, 0),
        invalid=[(lambda: nv.conv_transpose2d(ones(1, 2, 2, 1), ones(1, 1, 1, 1), padding=1), ValueError)],
    ),
    row("conv_transpose3d", conv_transpose, [[(1, 2, 2, 2, 2), (3, 2, 1, 2, 2)]], stride=(1, 1, 2), dilation=2),
    row(
        "conv_general",
        conv_general,
        [[(2, 3, 4, 2), (3, 2, 3, 2)]],
        stride=(1, 2),
        padding=((2, 0), (1, 3)),
        kernel_dilation=(2, 1),
        input_dilation=(2, 3),
        flip=True,
    ),
    row(
        "convolve",
        np.convolve,
        [[(7,), (4,)], [(2,), (5,)], [(), (3,)]],
        [[(9_001,), (300,)]],
        dtypes=(nv.int32, *FLOATS),
        mode="same",
        invalid=[
            (lambda: nv.convolve(ones(0), ones(2)), ValueError),
            (lambda: nv.convolve(ones(2, 2), ones(2)), ValueError),
            (lambda: nv.convolve(ones(2), ones(2), "all"), ValueError),
        ],
    ),
    *(
        row(
            name,
            reference,
            [[(2, 5, 4, 2)], [(0, 5, 4, 2)]],
            special=lambda dtype: (_not_finite(dtype),),
            kernel_size=3,
            stride=2,
            padding=1,
            invalid=[
                (lambda name=name: getattr(nv, name)(ones(), 2), ValueError),
                (lambda name=name: getattr(nv, name)(ones(1, 2, 1), 3), ValueError),
            ],
        )
        for name, reference in (("max_pool", max_pool), ("avg_pool", avg_pool))
    ),
]
