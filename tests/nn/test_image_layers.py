"""Resizing, pooling and sampling against NumPy and SciPy. tests/peers has their gradients against PyTorch's."""

import numpy as np
import pytest
from helpers import assert_same, close
from scipy import ndimage

import nuvec as nv
from nuvec import nn

X = np.random.default_rng(0).standard_normal((2, 7, 5, 4))


def over_windows(reduce, rows, columns):
    return np.array([[reduce(X[:, slice(*i), slice(*j)], (1, 2)) for j in columns] for i in rows]).transpose(2, 0, 1, 3)


def at(rows, columns, mode):
    """Linear interpolation at places that count pixels."""
    return ndimage.map_coordinates(X, np.meshgrid(range(2), rows, columns, range(4), indexing="ij"), order=1, mode=mode)


ADAPTIVE, CEILED = ([(0, 3), (2, 5), (4, 7)], [(0, 3), (2, 5)]), ([(0, 3), (3, 6), (6, 7)], [(0, 3), (3, 5)])
GRID = np.broadcast_to(np.stack(np.meshgrid([-1.1, 0.3], [-0.9, 0.0, 1.2]), -1), (2, 3, 2, 2))
PLACES = (np.array([-0.9, 0, 1.2]) + 1) * 3.5 - 0.5, (np.array([-1.1, 0.3]) + 1) * 2.5 - 0.5
CASES = [
    (nn.AdaptiveAvgPool2d((3, 2)), over_windows(np.mean, *ADAPTIVE)),
    (nn.AdaptiveMaxPool2d((3, 2)), over_windows(np.max, *ADAPTIVE)),
    (nn.AdaptiveAvgPool2d((1, None)), X.mean(1, keepdims=True)),
    (nn.MaxPool2d(3, ceil_mode=True), over_windows(np.max, *CEILED)),
    (nn.AvgPool2d(3, ceil_mode=True), over_windows(np.mean, *CEILED)),
    (nn.AvgPool2d(5, 5, 2, count_include_pad=False), over_windows(np.mean, [(0, 3), (3, 7)], [(0, 3)])),
    (nn.Upsample(size=(3, 10)), X[:, [0, 2, 4]].repeat(2, 2)),
    (nn.Upsample(size=(2, 5), mode="nearest-exact"), X[:, [1, 5]]),
    (nn.Upsample(size=(4, 2), mode="linear"), at([0.375, 2.125, 3.875, 5.625], [0.75, 3.25], "nearest")),
    (lambda x: nn.grid_sample(x, GRID), at(*PLACES, "grid-constant")),
    (lambda x: nn.grid_sample(x, GRID, padding_mode="reflection"), at(*PLACES, "reflect")),
    (nn.PixelShuffle(2), np.einsum("bhwij->bhiwj", X.reshape(2, 7, 5, 2, 2)).reshape(2, 14, 10, 1)),
    (nn.Sequential(nn.PixelShuffle(2), nn.PixelUnshuffle(2)), X),
    (nn.Flatten(), X.reshape(2, -1)),
    (nn.normalize, X / np.linalg.norm(X, axis=-1, keepdims=True)),
]


def test_values():
    results = nv.compile(lambda x: [layer(x) for layer, _ in CASES])(X)
    for got, (_, want) in zip(results, CASES, strict=True):
        close(got, want, strict=True)


@pytest.mark.parametrize("dtype", [nv.bfloat16, nv.float32])
def test_the_dtype_stays(dtype):
    results = nv.eval_shape(lambda x: [layer(x) for layer, _ in CASES], nv.zeros(X.shape, dtype))
    assert {result.dtype for result in results} == {dtype}


def test_a_place_that_is_not_finite():
    grid = np.array([[np.nan, 0], [np.inf, 0], [0, -1e30]]).reshape(1, 1, 3, 2)
    for mode in ("nearest", "linear"):
        np.testing.assert_array_equal(nv.compile(nn.grid_sample)(X[:1], grid, mode)[0, 0, :, 0], [np.nan, 0, 0])


def test_a_file_from_before_a_setting_was_added_means_its_default(tmp_path):
    """The layer that it saves has the fields that the first release's had."""
    fields = {
        name: nv.field(skip=True, default=getattr(nn.MaxPool1d(2), name))
        for name in ("kernel_size", "stride", "padding")
    }
    released = nv.define(type("MaxPool1d", (nn.Module,), fields))
    nv.save(path := tmp_path / "old.safetensors", [nv.ones(1), released()])
    model = [nv.ones(1), nn.MaxPool1d(2)]
    assert_same(nv.load(path, like=model), model)
    with pytest.raises(nv.Error, match=r"lacks '1\.ceil_mode'"):
        nv.load(path, like=[nv.ones(1), nn.MaxPool1d(2, ceil_mode=True)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.interpolate(X), "interpolate: give either scale_factor or size"),
        (lambda: nn.interpolate(X, (2, 0)), "size must be at least 1"),
        (lambda: nn.Upsample(size=(2, 2, 2))(X), r"Upsample: the input must have shape \(batch, depth"),
        (lambda: nn.AdaptiveAvgPool2d((1, 1, 1)), "one integer or 2"),
        (lambda: nn.AdaptiveMaxPool2d(1)(X[:, :0]), "AdaptiveMaxPool2d: .* no pixels"),
        (lambda: nn.PixelShuffle(3)(X), "multiple of 9"),
        (lambda: nn.PixelUnshuffle(2)(X), "multiples of 2"),
        (lambda: nn.grid_sample(X, GRID[:1]), r"need a grid of \(2, \*, \*, 2\)"),
        (lambda: nn.grid_sample(X, GRID, padding_mode="edge"), "padding_mode must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(nv.Error, match=message):
        call()
