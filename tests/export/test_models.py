"""Layers, loops and branches in ONNX Runtime, at other sizes than the example's."""

import copy
from functools import partial

import numpy as np
import pytest
from scipy import special

import nuvec as nv
from export.runs import RunError
from nuvec import nn

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def assert_close(got, want, tolerance=1e-5):
    for x, y in zip(got, map(np.asarray, nv.tree.leaves(want)), strict=True):
        assert x.shape == y.shape
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)


def assert_as_nuvec(model, f, *args):
    assert_close(model(*args), f(*nv.tree.map(nv.array, args)))


def test_an_encoder_is_one_graph_of_native_ops_for_all_sizes(export):
    embed, encoder = nn.Embedding(50, 16), nn.TransformerEncoder(1, 16, 2, 32, activation=nn.gelu).eval()
    positions = nv.array(normal(20, 16))

    def encode(ids, mask):
        return encoder(embed(ids) + positions[: ids.shape[1]], mask[:, None, None, :])

    def batch(rows, length):
        return RANDOM.integers(0, 50, (rows, length)), np.arange(length) < RANDOM.integers(1, length + 1, (rows, 1))

    model = export(encode, *batch(1, 7), dynamic_axes={0: [0, 1], 1: [0, 1]})
    assert {"MatMul", "Softmax", "Gelu", "LayerNormalization"} <= set(model.op_types)
    assert model.model.opset_import[0].version == 21
    shapes = [port.shape for port in (*model.session.get_inputs(), *model.session.get_outputs())]
    assert shapes == [["ids_dim0", "ids_dim1"]] * 2 + [["ids_dim0", "ids_dim1", 16]]
    for sizes in (1, 1), (3, 1), (1, 20), (16, 16):
        assert_as_nuvec(model, encode, *batch(*sizes))
    with pytest.raises(RunError, match="is out of range for axis 0 with size 50"):
        model(np.array([[50]]), np.array([[True]]))


def test_a_convolutional_net_is_one_graph_of_native_ops_for_all_sizes(export):
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm(8), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 4, 1, 2), nn.SiLU(), lambda x: x.mean((1, 2))),
    ).eval()
    net[1].running_mean = nv.array(normal(8))
    model = export(net, normal(1, 16, 20, 3), dynamic_axes={0: [0, 1, 2]})
    assert model.op_types.count("Conv") == 3 and {"MaxPool", "Relu", "Sigmoid"} <= set(model.op_types)
    for sizes in (1, 1, 1), (2, 7, 5), (3, 33, 18):
        assert_as_nuvec(model, net, normal(*sizes, 3))


def test_max_pooling_keeps_nan_and_minus_infinity(export):
    x = np.array([1, np.nan, 2, 3, -np.inf, -np.inf, -np.inf, 5], np.float32)
    model = export(lambda x: nv.max_pool(x[None, :, None], 3, 1, 1).ravel(), x)
    np.testing.assert_array_equal(model(x)[0], [np.nan, np.nan, np.nan, 3, 3, -np.inf, 5, 5])


def test_a_softmax_over_infinities_is_nuvecs(export):
    def f(x):
        return nv.softmax(x), nv.log_softmax(x)

    x = np.array([[np.inf, 0, -np.inf], [-np.inf] * 3, [np.nan, 0, 1], [1000, -np.inf, 999]], np.float32)
    model = export(f, x)
    assert {"Softmax", "LogSoftmax"} <= set(model.op_types)
    assert_as_nuvec(model, f, x)


def test_a_layer_norm_whose_variance_overflows_gives_nan(export):
    x = np.array([[1e20, -1e20], [1, 3]], np.float32)
    assert_close(export(nn.LayerNorm(2, affine=False), x)(x), [np.array([[np.nan, np.nan], [-1, 1]])], 1e-4)


def test_attention_hides_what_is_masked_and_gives_zeros_for_no_key(export):
    def attend(q, k, v):
        return nn.scaled_dot_product_attention(q, k, v, causal=True, window=3)

    model = export(attend, normal(4, 5, 8), *[normal(2, 6, 8)] * 2, dynamic_axes={0: 1, 1: 1, 2: 1})
    for queries, keys in (1, 9), (7, 3), (6, 6):
        q, k, v = normal(4, queries, 8), normal(2, keys, 8), normal(2, keys, 8)
        distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        is_seen = (distance >= 0) & (distance < 3)
        weights = np.exp(q @ k.repeat(2, 0).mT / np.sqrt(8)) * is_seen
        want = weights @ v.repeat(2, 0) / np.maximum(weights.sum(-1, keepdims=True), 1e-30)
        assert_close(model(q, k, v), [want])
        v[:, 0] = np.inf
        assert_close(model(q, k, v), [np.where(is_seen[:, :1], np.nan, want)])


def test_a_cache_goes_in_and_comes_out(export):
    def step(x, cache):
        cache = copy.deepcopy(cache)
        return nn.scaled_dot_product_attention(x, x, x, causal=True, cache=cache), cache

    cache, x = nn.KVCache(1, 2, 6, 4), normal(1, 2, 6, 4)
    model, state, outputs = export(step, x[:, :, :2], cache, dynamic_axes={0: [2]}), cache, []
    for tokens in np.split(x, [3, 4], 2):
        y, *state = model(tokens, state)
        outputs.append(y)
    scores = np.where(np.tri(6, dtype=bool), x @ x.mT / 2, -np.inf)
    assert_close([np.concatenate(outputs, 2)], [special.softmax(scores, -1) @ x])
    with pytest.raises(RunError, match="KVCache"):
        model(x[:, :, :1], state)


def with_lengths(layer, x):
    return layer(x, lengths=(x[..., 0] > 0).sum(1))


LAYERS = {
    "lstm": lambda: (nn.LSTM(3, 4, num_layers=2, bidirectional=True), (5, 3)),
    "gru with lengths": lambda: (partial(with_lengths, nn.GRU(3, 4)), (5, 3)),
    "transposed convolution": lambda: (nn.ConvTranspose2d(3, 2, 3, 2, 1, output_padding=1), (4, 5, 3)),
    "same padding": lambda: (nn.Conv1d(3, 2, 4, 3, "same"), (7, 3)),
    "ceil_mode": lambda: (nn.MaxPool1d(3, 2, ceil_mode=True), (8, 3)),
    "adaptive pooling": lambda: (nn.AdaptiveAvgPool2d((3, 2)), (7, 5, 3)),
    "adaptive maximum": lambda: (nn.AdaptiveMaxPool1d(3), (7, 3)),
    "resizing": lambda: (lambda x: nn.interpolate(x, (6, 4), mode="linear"), (4, 5, 3)),
    "upsampling": lambda: (nn.Upsample(2, "cubic"), (4, 5, 3)),
    "nearest upsampling": lambda: (nn.Upsample(2), (4, 5, 3)),
    "grid_sample": lambda: (lambda x: nn.grid_sample(x, x[..., :2]), (4, 5, 3)),
    "group norm": lambda: (nn.GroupNorm(2, 4), (5, 4)),
    "rope": lambda: (nn.RoPE(4), (5, 4)),
    "gradient": lambda: (nv.grad(lambda x: nn.scaled_dot_product_attention(x, x, x, causal=True).max()), (5, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_at_other_sizes(name, export):
    f, (length, *rest) = LAYERS[name]()
    model = export(f, normal(2, length, *rest), dynamic_axes={0: [0, 1]})
    assert_as_nuvec(model, f, normal(1, length + 5, *rest))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_stays_a_loop(reverse, export):
    def running(xs):
        return nv.scan(lambda total, x: (total + x, total * x), nv.zeros(xs.shape[1]), xs, reverse=reverse)

    model, turn = export(running, normal(4, 3), dynamic_axes={0: [0, 1]}), slice(None, None, -1 if reverse else 1)
    assert "Loop" in model.op_types
    for xs in normal(1, 1), normal(9, 2):
        assert_close(model(xs), [xs.sum(0), ((xs[turn].cumsum(0) - xs[turn]) * xs[turn])[turn]])


def test_a_while_loop_with_a_branch(export):
    def collatz(n):
        def step(carry):
            n, count = carry
            return nv.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return nv.while_loop(lambda carry: carry[0] > 1, step, (n, nv.array(0)))[1]

    model = export(collatz, np.array(3))
    assert [model(np.array(n))[0] for n in (1, 6, 27)] == [0, 8, 111]


def test_a_check_in_a_branch_fails_only_if_that_is_taken(export):
    model = export(lambda x, i: nv.cond(i < 5, lambda: x[i], lambda: x.sum()), normal(3), np.array(0))
    x = np.array([1, 2, 4], np.float32)
    assert [model(x, np.array(i))[0] for i in (-1, 1, 9)] == [4, 2, 7]
    with pytest.raises(RunError, match="out of range"):
        model(x, np.array(4))


def test_a_solver_exports_with_its_steps_and_failures(export):
    model = export(nv.linalg.solve, np.eye(2), np.ones(2))
    assert_close(model(np.array([[0.0, 2], [4, 0]]), np.ones(2)), [np.array([0.25, 0.5])])
    with pytest.raises(RunError, match="solve: a matrix is singular"):
        model(np.ones((2, 2)), np.ones(2))


def test_a_float64_sine_and_cosine_keep_their_digits_near_zeros(export):
    x = np.arange(-9, 9) * np.pi / 2 + 1e-7
    np.testing.assert_allclose(export(lambda x: (nv.sin(x), nv.cos(x)), x)(x), [np.sin(x), np.cos(x)], rtol=4e-15)


@pytest.mark.parametrize("dtype", [nv.float16, nv.bfloat16])
def test_half_floats_are_rounded_after_each_op(dtype, export):
    x, weight = normal(50), nv.array(normal(50).astype(dtype))
    model = export(lambda x: (x.astype(dtype) * weight + weight).astype(nv.float32), x)
    np.testing.assert_array_equal(model(x)[0], x.astype(dtype) * np.asarray(weight) + np.asarray(weight))
