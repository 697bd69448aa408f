"""Convolution and pooling beyond the op table: every kernel's order of sums, padding, and the layers' arguments."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_same
from op_table import convolution as plain

import nuvec as nv
from nuvec import nn
from nuvec._backends import host_memory
from nuvec._core.base.devices import preferences
from nuvec._core.primitives import convolution

# An input, a weight and options, for each way that the CPU's kernels can go.
CASES = {
    "three channels": ((3, 13, 11, 3), (32, 3, 3, 3), {"stride": 2, "padding": 1}),
    "skipped padding": ((5, 4, 5, 80), (70, 3, 3, 80), {"padding": 1}),
    "turns across taps": ((6, 4, 4, 24), (64, 3, 3, 24), {"padding": 2, "dilation": 2}),
    "pixels without a tap": ((2, 10, 16), (16, 2, 16), {"stride": 4, "dilation": 2}),
    "depthwise": ((2, 9, 8, 20), (20, 3, 3, 1), {"padding": 1, "groups": 20}),
    "strided depthwise": ((1, 9, 21, 17), (17, 3, 5, 1), {"stride": 2, "dilation": (1, 2), "padding": 2, "groups": 17}),
    "long depthwise": ((2, 45, 200), (200, 9, 1), {"groups": 200}),
    "blur": ((2, 6, 9, 3), (3, 5, 5, 1), {"padding": 2, "groups": 3}),
    "pointwise": ((2, 5, 7, 24), (40, 1, 1, 24), {}),
    "two filters a channel": ((2, 9, 8, 16), (32, 3, 3, 1), {"padding": 1, "groups": 16}),
    "groups": ((2, 6, 6, 32), (32, 3, 3, 4), {"stride": (1, 2), "groups": 8}),
    "one long filter": ((1, 700, 1), (1, 300, 1), {}),
    "shared weight gradient": ((4, 30, 30, 2), (1, 2, 2, 2), {}),
}
each_case = pytest.mark.parametrize("case", CASES)


def draw(*shapes, dtype=np.float32):
    random = np.random.default_rng(3)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def all_three(x, w, options):
    def conv(x, w):
        return (nv.conv1d, nv.conv2d)[x.ndim - 3](x, w, **options)

    y, pullback = nv.vjp(conv, nv.array(x), nv.array(w))
    return y, *pullback(y)


@each_case
def test_values_and_gradients_are_right(case):
    *shapes, options = CASES[case]
    x, w = draw(*shapes)
    y, *grads = map(np.asarray, all_three(x, w, options))
    np.testing.assert_allclose(y, plain.conv(x.astype(float), w.astype(float), **options), atol=1e-4)
    u, v = (np.cos(np.arange(z.size)).reshape(z.shape) for z in (x, w))
    for grad, direction, moved in zip(grads, (u, v), [(u, w), (x, v)], strict=True):
        terms = plain.conv(*moved, **options) * y
        assert abs((grad * direction).sum() - terms.sum()) < 1e-6 * np.abs(terms).sum()


@each_case
def test_bits_equal_those_of_strips_and_matmuls(case, monkeypatch):
    """The expansion that other devices use, here on the CPU."""
    *shapes, options = CASES[case]
    x, w = draw(*shapes)
    direct = [z.eval() for z in all_three(x, w, options)]
    monkeypatch.setattr(convolution, "preferences", lambda device: preferences(nv.gpu(0)))
    monkeypatch.setattr(convolution, "STRIP_ELEMENTS", 20_000)
    expanded = nv.compile(lambda x, w: all_three(x, w, options))
    assert "convolution of" not in expanded.explain(x, w)
    assert_same(list(expanded(x, w)), direct)


def test_an_image_has_the_same_bits_alone_and_on_any_number_of_threads():
    x, w = draw(*CASES["skipped padding"][:2])
    whole, before = nv.conv2d(x, w, padding=1).eval(), nv.get_num_threads()
    assert_same(nv.conv2d(x[2:3], w, padding=1), whole[2:3])
    try:
        for threads in (1, 5):
            nv.set_num_threads(threads)
            assert_same(nv.compile(lambda x, w: nv.conv2d(x, w, padding=1))(x, w), whole)
    finally:
        nv.set_num_threads(before)


def test_pointwise_and_depthwise_convolutions_take_epilogues():
    x, *weights = draw((2, 8, 18, 19), (20, 1, 1, 8), (20, 3, 3, 1), (8, 1, 1, 20), (20,))

    def block(conv, xp, x, widen, window, narrow, variance):
        x = x.transpose(0, 2, 3, 1)
        wide = xp.maximum(conv(x, widen) * (1 / xp.sqrt(1 + variance * variance)), 0)
        filtered = conv(wide, window, padding=1, groups=20)
        return filtered, x + conv(xp.maximum(filtered * (1 / xp.sqrt(2 + variance * variance)), 0), narrow)

    compiled = nv.compile(lambda *args: block(nv.conv2d, nv, *args))
    assert compiled.explain(x, *weights).count("then multiply") == 2
    assert_same(compiled(x, *weights), block(nv.conv2d, nv, *map(nv.array, (x, *weights))))
    for got, want in zip(compiled(x, *weights), block(plain.conv, np, x, *weights), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_skipped_padding_still_meets_an_infinite_weight_and_leaves_no_negative_zero():
    x, w = draw(*CASES["skipped padding"][:2])
    w[3, 0, 0, 5] = np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            np.isnan(np.asarray(nv.conv2d(x, w, padding=1))), np.isnan(plain.conv(x, w, padding=1))
        )
    underflows = np.asarray(nv.conv2d(np.full_like(x, -1e-30), np.full_like(w, 1e-30), padding=1))
    assert not underflows.any() and not np.signbit(underflows).any()


@pytest.mark.parametrize("mode", ["zeros", "constant", "reflect", "replicate", "circular"])
def test_padding_modes(mode):
    x, w = draw((2, 5, 4, 3), (2, 3, 2, 3), dtype=np.float64)
    options = {"padding_mode": mode} | ({"padding_value": 1.5} if mode == "constant" else {})
    for spelled, pairs in (("same", [(1, 1), (0, 1)]), ("valid", 0), ((2, (0, 3)), [(2, 2), (0, 3)])):
        np.testing.assert_allclose(
            nv.conv2d(x, w, 1, spelled, **options), plain.conv(x, w, 1, pairs, **options), atol=1e-12
        )


@pytest.mark.parametrize(("taps", "stride"), [(1, 2), (2, 3), (3, 2), (4, 2)])
def test_same_padding_divides_or_multiplies_the_size_by_the_stride(taps, stride):
    x, w, y = draw((1, 4 * stride, 1), (1, taps, 1), (1, 4, 1), dtype=np.float64)
    assert nv.conv1d(x[:, 1:], w, stride, "same").shape == y.shape
    (adjoint,) = nv.vjp(lambda x: nv.conv1d(x, w, stride, "same"), nv.array(x))[1](nv.array(y))
    assert_same(nv.conv_transpose1d(y, w, stride, "same"), adjoint)


def test_complex_and_half_inputs():
    a, b, c, d = draw((9,), (9,), (4,), (4,))
    np.testing.assert_allclose(nv.convolve(a + 1j * b, c + 1j * d), np.convolve(a + 1j * b, c + 1j * d), atol=1e-5)
    a, c = a.astype(np.float16), c.astype(np.float16)
    assert_same(nv.convolve(a, c), nv.convolve(a.astype(np.float32), c.astype(np.float32)).astype(nv.float16))


@pytest.mark.parametrize(
    ("shape", "window"),
    [((2, 7, 6, 3), (2, None, 0)), ((1, 12, 13, 2), (6, None, 0)), ((1, 9, 9, 1), (6, 2, 2)), ((1, 90, 1), (67, 5, 3))],
)
def test_max_pool_sends_the_gradient_to_each_largest_pixel(shape, window):
    (x,) = draw(shape)
    want = plain.max_pool(x, *window)
    np.testing.assert_array_equal(nv.max_pool(x, *window), want)
    wins = (x[..., None] == want.ravel()).sum(-1)
    np.testing.assert_allclose(nv.grad(lambda x: nv.max_pool(x, *window).sum())(nv.array(x)), wins, atol=1e-6)


def test_ties_in_a_window_share_its_gradient():
    x = nv.array([2.0, 2.0, 1.0, 2.0]).reshape(1, 2, 2, 1)
    np.testing.assert_allclose(nv.grad(lambda x: 3 * nv.max_pool(x, 2).sum())(x).reshape(4), [1, 1, 0, 1], 1e-6)


def test_upsample():
    x = nv.array([0.0, 4.0, 8.0]).reshape(1, 3, 1)
    for layer, want in [
        (nn.Upsample(2), [0, 0, 4, 4, 8, 8]),
        (nn.Upsample(1.5), [0, 0, 4, 8]),
        (nn.Upsample(2, "linear"), [0, 1, 3, 5, 7, 8]),
        (nn.Upsample(1.7, "linear", align_corners=True), [0, 2, 4, 6, 8]),
        (nn.Upsample(1.7, "cubic", align_corners=True), [0, 1.625, 4, 6.375, 8]),
    ]:
        np.testing.assert_allclose(layer(x).reshape(-1), want, atol=1e-6)


@pytest.mark.parametrize("layer", [nn.Upsample(2, "linear"), nn.Upsample(0.3, "cubic"), nn.Upsample(20, "linear")])
def test_upsample_has_derivatives_and_maps(layer):
    (x,) = draw((2, 1, 8, 2), dtype=np.float64)
    nv.testing.check_gradients(layer, nv.array(x[0]), order=2)
    assert_same(nv.compile(nv.vmap(layer))(x)[1], layer(x[1]))


def test_layers_pass_on_their_options():
    (x,) = draw((2, 6, 5, 4), dtype=np.float64)
    layer = nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2, padding_mode="circular", dtype=nv.float64)
    want = plain.conv(x, np.asarray(layer.weight), 2, 1, 1, 2, "circular") + np.asarray(layer.bias)
    np.testing.assert_allclose(nv.compile(layer)(x), want, atol=1e-12)
    layer = nn.ConvTranspose2d(4, 3, 3, 2, 1, 1, 1, bias=False, dtype=nv.float64)
    np.testing.assert_allclose(layer(x), plain.conv_transpose(x, np.asarray(layer.weight), 2, 1, 1, 1), atol=1e-12)
    np.testing.assert_allclose(nn.AvgPool2d(3, 2, 1)(x), plain.avg_pool(x, 3, 2, 1), atol=1e-12)
    np.testing.assert_array_equal(nn.MaxPool2d((2, 3))(x), plain.max_pool(x, (2, 3)))


@pytest.mark.parametrize(
    ("name", "call", "cause"),
    [
        ("Conv2d", lambda: nn.Conv2d(3, 4, 3, groups=2), "must divide"),
        ("Conv2d", lambda: nn.Conv2d(3, 4, 3)(nv.ones((1, 3, 8, 8))), "channels go last"),
        ("Conv1d", lambda: nn.Conv1d(3, 4, 3, padding_mode="edges"), "padding_mode"),
        ("ConvTranspose3d", lambda: nn.ConvTranspose3d(3, 4, (3, 3)), "kernel_size"),
        ("MaxPool2d", lambda: nn.MaxPool2d(2)(nv.ones((4, 4, 1))), "batch, height, width, channels"),
        ("Upsample", lambda: nn.Upsample(0), "scale_factor"),
        ("Upsample", lambda: nn.Upsample((2, 2))(nv.ones((1, 4, 1))), "height, width"),
    ],
)
def test_layers_name_themselves_and_the_cause(name, call, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        call()
    assert raised.value.op_name == name


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int64])
def test_convolve_of_integers_is_exact_and_wraps(dtype):
    values = np.random.default_rng(0).integers(-(2**62), 2**62, 13)
    a, v = np.split(values > 2**60 if dtype is np.bool_ else values.astype(dtype), [9])
    assert_same(nv.convolve(a, v), np.convolve(a, v))
    assert_same(nv.compile(nv.convolve)(np.tile(a, 999), v), np.convolve(np.tile(a, 999), v))


def test_a_batch_of_integer_signals_is_convolved_without_copying_its_windows(monkeypatch):
    rng, convolve = np.random.default_rng(0), nv.vmap(nv.convolve, (0, None))
    signals, window = rng.integers(-9, 9, (3, 9000)), rng.integers(-9, 9, 500)
    assert_same(convolve(signals, window), np.stack([np.convolve(signal, window) for signal in signals]))
    monkeypatch.setattr(host_memory, "_pool", host_memory._Pool())  # so that no earlier block is used again
    tracemalloc.start()
    try:
        nv.eval(convolve(signals, window))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50 * signals.nbytes


@pytest.mark.parametrize(("over", "under"), [(11, 10), (7, 3), (7, 100), (27, 10)])
def test_nearest_upsampling_by_a_fraction(over, under):
    got = nn.Upsample(over / under)(nv.arange(300).reshape(1, 300, 1)).ravel().tolist()
    assert len(got) >= 21 and got == [place * under // over for place in range(len(got))]


@pytest.mark.parametrize("stride", [1, 2])
def test_a_transposed_weight_that_is_not_finite_reaches_only_its_own_pixels(stride):
    x = np.array([[1, -2, 0, 3], [2, 1, np.inf, 1]], np.float32)
    w = np.array([[np.inf, 1, 2], [1, 2, -np.inf], [np.inf, 1, -np.inf], [np.nan, 1, 1], [1, 2, 3]], np.float32)
    want = np.zeros((2, 3 * stride + 3, 5), np.float32)
    with np.errstate(invalid="ignore"):
        for place in range(4):
            want[:, place * stride : place * stride + 3] += x[:, place, None, None] * w.T

    def transposed(x, w):
        return nv.conv_transpose1d(x[..., None], w[..., None], stride)

    np.testing.assert_array_equal(transposed(nv.array(x), nv.array(w)), want)
    by_filter = nv.compile(nv.vmap(transposed, (None, 0), -1))(x, w[:, None])
    np.testing.assert_array_equal(by_filter[:, :, 0], want)
