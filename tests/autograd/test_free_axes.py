"""Graphs with free axes: they have the function's bits at other sizes, or refuse those sizes."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, noise
from tools.fuzz_graphs import edited

import nuvec as nv
from nuvec import nn, optim
from nuvec.autograd import Graph, no_grad, trained


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.nvgraph"


def saved(path, f, *examples, axes):
    Graph.trace(f, *examples, dynamic_axes=axes).save(path)
    return Graph.load(path)


def assert_like(graph, f, *args):
    outcomes = []
    for g in (graph, f):
        nv.random.seed(1)
        with no_grad():
            outcomes.append((g(*args), nv.random.get_state()))
    assert_same(*outcomes)


FUNCTIONS = {
    "a mean": lambda x: x - x.mean() / x.shape[0] ** 0.5,
    "rounding": lambda x: x[: math.ceil(x.size / 3)] * round(x.size * 0.3) + x.size.bit_length(),
    "arange": lambda x: x * nv.arange(x.size) + nv.linspace(0, 1, x.size),
    "slices": lambda x: x[1:] * x[:-1] + x[-1],
    "an index": lambda x: x[x.argmax()],
    "a branch in Python": lambda x: x * 2 if x.size > 5 else x + np.float32(3),
    "parity": lambda x: x if x.size % 2 else -x,
    "draws": lambda x: x + nv.random.normal(x.shape) * np.ones(1, np.float32),
    "a scan": lambda x: nv.scan(lambda c, row: (c / 2 + row, c), 0.0, x)[1],
    "a gradient": nv.grad(lambda x: (x * x[::-1]).mean()),
    "one result twice": lambda x: (y := x + 1, x, y),
    "a squeeze": lambda x: x[None].squeeze(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_loaded_graph_has_the_bits_of_its_function_at_other_sizes(name, path):
    graph = saved(path, FUNCTIONS[name], noise(8), axes={0: [0]})
    for size in (1, 2, 3, 8, 37):
        assert_like(graph, FUNCTIONS[name], noise(size, seed=size))


@pytest.mark.parametrize("example", [(1, 4), (3, 3), (2, 8)])
def test_an_encoder_takes_any_batch_and_length(example, path):
    words, places, encoder = nn.Embedding(20, 8), nn.Embedding(400, 8), nn.TransformerEncoder(1, 8, 2).eval()

    def f(tokens, mask):
        return encoder(words(tokens) + places.weight[: tokens.shape[1]], mask[:, None, None])

    def inputs(shape):
        tokens = np.random.default_rng(0).integers(20, size=shape)
        return nv.array(tokens), nv.array(tokens != 3)

    graph = saved(path, f, *inputs(example), axes={0: [0, 1], 1: [0, -1]})
    for shape in [(1, 1), (1, 7), (5, 1), (2, 400)]:
        assert_like(graph, f, *inputs(shape))
    with pytest.raises(ValueError, match=r"shapes \(2, 401\) and \(2, 401\).*tokens.shape\[1\] <= 400"):
        graph(*inputs((2, 401)))
    with pytest.raises(ValueError, match=r"shapes \(2, 5\) and \(3, 5\).*mask.shape\[0\]"):
        graph(inputs((2, 5))[0], inputs((3, 5))[1])


def test_a_convolution_takes_other_images(path):
    model = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.relu, nn.MaxPool2d(2), lambda x: x.mean((1, 2)))
    graph = saved(path, model, noise(2, 8, 8, 2), axes={0: [0, 1, 2]})
    for shape in [(1, 9, 12, 2), (3, 6, 5, 2)]:
        assert_like(graph, model, noise(*shape))


def test_it_trains_shares_its_weights_and_keeps_its_mode(path):
    model, scale = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.5)), trained([2.0, 3.0])
    graph = Graph.trace(lambda x: model(x) * scale, noise(4, 3), dynamic_axes={0: 0}).eval_mode()
    x, weight = noise(6, 3), np.array(model.layers[0].weight)
    graph(x).sum().backward()
    np.testing.assert_allclose(scale.grad, np.sum(model.layers[0](x), 0), rtol=1e-5)
    optim.SGD(1.0).update(graph)
    np.testing.assert_allclose(model.layers[0].weight, weight - np.outer([2, 3], np.sum(x, 0)), rtol=1e-5)
    graph.save(path)
    assert_same((loaded := Graph.load(path))(x[:1]).detach(), (model.layers[0](x[:1]) * scale).detach())
    assert_like(loaded.train(), lambda x: model(x) * scale, x[:5])
    assert_like(nv.compile(loaded.eval_mode(), shapeless=True), loaded, x[:2])


def test_an_index_error_has_the_present_size(path):
    graph = saved(path, lambda x, i: x[i], noise(4), nv.array(0), axes={0: [0]})
    with pytest.raises(IndexError, match="9 is out of range for axis 0 with size 6"):
        graph(noise(6), nv.array(9)).tolist()


def test_only_free_axes_change_the_version(path):
    for axes, version in [({}, 1), ({0: [0]}, 2)]:
        saved(path, nv.tanh, noise(3), axes=axes)
        assert json.loads(path.read_bytes()[16:])["version"] == version


@pytest.mark.parametrize(
    ("f", "axes", "message"),
    [
        (lambda x: sum(x[i] for i in range(x.shape[0])), {0: [0]}, r"x.shape\[0\] == 4 \(at .*test_free_axes.py"),
        (nn.Linear(3, 2), {0: [1]}, r"shape\[1\] cannot be a free axis"),
        (nv.tanh, {1: [0]}, "names input 1, but there are 1"),
        (nv.tanh, {0: [2]}, "axis 2 of input 0"),
        (nv.tanh, [0], "must map"),
        (lambda x: (x, x.shape[0]), {0: [0]}, "must return an array"),
        (lambda x, w=trained(1.0) * 2: x * w, {0: [0]}, "compute it inside the function"),  # noqa: B008
    ],
)
def test_what_cannot_be_free_is_refused(f, axes, message):
    with pytest.raises(nv.Error, match=message):
        Graph.trace(f, noise(4, 3), dynamic_axes=axes)


@pytest.mark.parametrize(
    ("shape", "message"), [((5, 4), r"must have shape \(5, 3\)"), ((5,), "2 axes"), ((0, 3), ">= 2")]
)
def test_other_axes_stay_fixed(shape, message):
    with pytest.raises(ValueError, match=message):
        Graph.trace(nv.tanh, noise(4, 3), dynamic_axes={0: [0]})(nv.ones(shape))


def _first_formula(*entry):
    return lambda header: header["variants"][0]["formulas"].__setitem__(0, list(entry))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h: h.update(free=[[0, 5]]), "free axes"),
        (lambda h: h.update(variants=[]), "0 variants"),
        (lambda h: h["variants"][1].update(weights=[7]), "weight that it lacks"),
        (lambda h: h["variants"][1]["body"].update(outputs=[99]), "value 99"),
        (_first_formula("eval", "1"), "no formula"),
        (_first_formula("add", {"$": 50}, 1), "outside the limits"),
        (_first_formula("pow", 9, 9**9), "own sizes"),
        (_first_formula("lshift", 1, 1 << 60), "own sizes"),
        (_first_formula("mul", "text", 1 << 40), "own sizes"),
    ],
)
def test_damage_shows_on_loading(change, message, path):
    saved(path, lambda x: x / x.size, noise(3), axes={0: [0]})
    path.write_bytes(edited(path.read_bytes(), change))
    with pytest.raises(ValueError, match=message):
        Graph.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": [0, 1, 0, 3]}, "shapes differ"),
        ({"inputs": [0, 1, 2, 1]}, "dtypes differ"),
        ({"window": 0}, "window"),
    ],
)
def test_attention_is_checked_before_its_kernel_sees_it(change, message, path):
    inputs = noise(1, 1, 5, 4), noise(1, 1, 7, 4), noise(1, 1, 7, 3), nv.ones((1, 1, 1, 1), nv.int64)
    node = {"op": "attention", "inputs": [0, 1, 2, 3], "causal": False, "window": None, "cached": False}
    Graph.trace(lambda *arrays: arrays[0] + 1, *inputs).save(path)
    path.write_bytes(edited(path.read_bytes(), lambda h: h.update(body={"nodes": [node | change], "outputs": [6]})))
    with pytest.raises(ValueError, match=message):
        Graph.load(path)


def test_version_2_still_opens():
    graph = Graph.load(Path(__file__).parents[1] / "fixtures" / "version2.nvgraph")
    for rows in (1, 6):
        x = np.linspace(-1, 1, 3 * rows).reshape(rows, 3)
        weights = np.exp(x @ x.T / math.sqrt(3))
        wanted = weights / weights.sum(1, keepdims=True) @ x * [1, 2, 3] / math.sqrt(rows)
        np.testing.assert_allclose(graph(x.astype(np.float32)).detach(), wanted, atol=1e-6)
