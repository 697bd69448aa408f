"""Resizing, pooling and sampling against PyTorch, at odd sizes: values, gradients, and the same under `vmap`."""

from itertools import product

import numpy as np
import pytest
from helpers import assert_same, close

import nuvec as nv
from nuvec import nn

torch = pytest.importorskip("torch")
F = torch.nn.functional


def draw(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def agree(own, peer, x, *others):
    given = [torch.tensor(a, requires_grad=True) for a in (x, *others)]
    want = peer(given[0].movedim(-1, 1), *given[1:]).movedim(1, -1)
    cotangent = draw(*want.shape, seed=1)
    want.backward(torch.tensor(cotangent))

    def both(*args):
        result, pullback = nv.vjp(own, *args)
        return result, pullback(cotangent)

    got, slopes = nv.compile(both)(x, *others)
    close(got, want.detach().numpy())
    for slope, theirs in zip(slopes, given, strict=True):
        close(slope, theirs.grad.numpy(), 1e-10)
    mapped = nv.compile(nv.vmap(own))(*(np.stack([-a, a]) for a in (x, *others)))
    assert_same(mapped[1], got)


@pytest.mark.parametrize(
    ("pixels", "size", "options"),
    [
        ((7, 5), (4, 12), {"mode": "nearest"}),
        ((7, 5), (4, 12), {"mode": "nearest-exact"}),
        ((7, 5), (4, 12), {"mode": "area"}),
        ((7, 5), (4, 12), {"mode": "bilinear"}),
        ((7, 5), (1, 5), {"mode": "bilinear", "align_corners": True}),
        ((7, 5), (3, 12), {"mode": "bilinear", "antialias": True}),
        ((7, 5), 9, {"mode": "bicubic"}),
        ((7, 5), (3, 4), {"mode": "bicubic", "antialias": True}),
        ((1,), 4, {"mode": "linear"}),
        ((3, 4, 2), (5, 3, 3), {"mode": "trilinear", "align_corners": True}),
    ],
)
def test_resizing_to_a_size(pixels, size, options):
    own, peer = (lambda x, f=f: f(x, size, **options) for f in (nn.interpolate, F.interpolate))
    agree(own, peer, draw(2, *pixels, 3))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_nearest_pixel_is_torchs(mode):
    for extent, size in product(range(1, 60), range(1, 100, 3)):
        x = np.arange(extent, dtype=np.float32)
        want = F.interpolate(torch.tensor(x)[None, None], size, mode=mode)
        assert nn.interpolate(x[None, :, None], size, mode=mode).ravel().tolist() == want.ravel().tolist(), (
            extent,
            size,
        )


@pytest.mark.parametrize("kind", ["Avg", "Max"])
@pytest.mark.parametrize(
    ("pixels", "size"), [((11,), 4), ((7, 6), (3, 2)), ((7, 5), 1), ((3, 5), (7, None)), ((5, 4, 3), (2, 3, 3))]
)
def test_adaptive_pooling(kind, pixels, size):
    name = f"Adaptive{kind}Pool{len(pixels)}d"
    agree(getattr(nn, name)(size), getattr(torch.nn, name)(size), draw(2, *pixels, 3))


@pytest.mark.parametrize(("kind", "options"), [("Max", {}), ("Avg", {}), ("Avg", {"count_include_pad": False})])
@pytest.mark.parametrize(
    ("pixels", "window"), [((8, 7), (3, 2, 0)), ((6, 5), (3, 2, 1)), ((5, 2), ((2, 3), 2, (1, 0))), ((7,), (2, 4, 0))]
)
def test_ceil_mode(kind, options, pixels, window):
    own, peer = (getattr(m, f"{kind}Pool{len(pixels)}d")(*window, ceil_mode=True, **options) for m in (nn, torch.nn))
    agree(own, peer, draw(2, *pixels, 3))


def test_pixel_shuffle():
    agree(nn.PixelShuffle(3), torch.nn.PixelShuffle(3), draw(2, 3, 4, 18))
    agree(nn.PixelUnshuffle(2), torch.nn.PixelUnshuffle(2), draw(2, 6, 4, 3))


@pytest.mark.parametrize("p", [1, 2, 3, np.inf])
def test_normalize(p):
    x = draw(3, 5) * [[1], [1e-14], [1e30]]
    agree(lambda x: nn.normalize(x, p, eps=1e-3), lambda x: F.normalize(x, p, eps=1e-3), x)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "pixels"),
    [("nearest", (5, 4)), ("bilinear", (5, 4)), ("bicubic", (5, 4)), ("bilinear", (3, 1, 4))],
)
def test_grid_sample(mode, pixels, padding_mode, align_corners):
    grid = 1.5 * draw(2, *[4] * len(pixels), len(pixels), seed=2)
    grid.reshape(-1)[:6] = -1, 1, 0, 1, 40.3, -0.5
    own, peer = (lambda *a, f=f: f(*a, mode, padding_mode, align_corners) for f in (nn.grid_sample, F.grid_sample))
    agree(own, peer, draw(2, *pixels, 3), grid)
