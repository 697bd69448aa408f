"""Each layer against PyTorch's or MLX's: values, gradients, and ten steps of SGD."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import nuvec as nv
from nuvec import nn, optim

torch = pytest.importorskip("torch")

RATE, ROWS, SEQUENCES, IMAGES = 0.02, (5, 6), (2, 4, 6), (2, 3, 4, 6)
CAUSAL = np.triu(np.full((4, 4), -1e9, np.float32), 1)


def draw(shape, seed=0):
    return 2 * np.random.default_rng(seed).standard_normal(shape, np.float32)


def loss_of(result):
    """Spelled so that every framework's arrays take it. Each element gets a cotangent of its own."""
    parts = result if isinstance(result, tuple) else (result,)
    return sum(((part - 0.3) * (part - 0.3)).mean() for part in parts)


def joined(result):
    return np.array([part.tolist() for part in (result if isinstance(result, tuple) else (result,))], np.float32)


def own_history(layer, inputs, constants):
    """At each of eleven points: the result, the inputs' gradients, the parameters' gradients, and all arrays."""

    def loss(layer, inputs):
        result = layer(*inputs, *constants)
        return loss_of(result), result

    @nv.compile_mut
    def step(state, inputs):
        (_, result), (grads, for_inputs) = nv.value_and_grad(loss, (0, 1), has_aux=True)(state[0], inputs)
        if grads.parameters():
            state[1].update(state[0], grads)
        return result, for_inputs, grads.trainable_parameters()

    opt = optim.SGD(RATE)
    for _ in range(11 if layer.parameters() else 1):
        result, for_inputs, grads = step((layer, opt), inputs)
        yield joined(result), for_inputs, grads, dict(nv.tree.flatten(layer))


def mlx_history(layer, inputs, constants):
    mx, mlx_utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.utils")

    def loss(params, inputs):
        layer.update(params)
        result = layer(*inputs, *(None if x is None else mx.array(x) for x in constants))
        return loss_of(result), result

    while True:
        params = layer.trainable_parameters()
        (_, result), (grads, for_inputs) = mx.value_and_grad(loss, (0, 1))(params, [mx.array(x) for x in inputs])
        layer.update(mlx_utils.tree_map(lambda p, g: p - RATE * g, params, grads))
        yield joined(result), for_inputs, *(dict(mlx_utils.tree_flatten(x)) for x in (grads, layer.parameters()))


def torch_history(call, arrays, trained, inputs):
    """`call(arrays, *inputs)` takes the layer's arrays under our names."""
    while True:
        given = [torch.tensor(x, requires_grad=True) for x in inputs]
        params = {name: arrays[name].requires_grad_() for name in trained}
        result = call(arrays, *given)
        found = torch.autograd.grad(loss_of(result), [*given, *params.values()])
        grads = dict(zip(params, found[len(given) :], strict=True))
        arrays |= {name: (arrays[name] - RATE * grad).detach() for name, grad in grads.items()}
        yield joined(result), found[: len(given)], grads, arrays


def assert_agree(own, peer):
    def close(got, want, what):
        want = np.array(want.tolist(), np.float32)
        np.testing.assert_allclose(
            got, want, rtol=2e-4, atol=2e-5 * np.abs(want).max() + 1e-7, err_msg=what, strict=True
        )

    for step, (mine, theirs) in enumerate(zip(own, peer, strict=False)):
        close(mine[0], theirs[0], f"result at step {step}")
        for got, want in zip(mine[1], theirs[1], strict=True):
            close(got, want, f"input gradient at step {step}")
        for got, want, what in zip(mine[2:], theirs[2:], ("gradient", "value"), strict=True):
            assert got.keys() == want.keys()
            for name in got:
                close(got[name], want[name], f"{what} of {name} at step {step}")


def disturbed(layer):
    """Weights of one and biases of zero would hide mistakes."""
    for seed, leaf in enumerate(nv.tree.leaves(layer)):
        leaf += 0.05 * draw(leaf.shape, seed)
    return layer


class Mlx(NamedTuple):
    name: str
    args: tuple = ()
    options: dict = {}  # noqa: RUF012
    shapes: tuple = (ROWS,)
    constants: tuple = ()


PLAIN = (
    "CELU ELU GELU GLU HardShrink Hardswish HardTanh LeakyReLU LogSigmoid LogSoftmax Mish PReLU ReLU ReLU2 ReLU6 SELU "
    "Sigmoid SiLU Softmax Softmin Softplus Softshrink Softsign Tanh Identity"
)
LIKE_MLX = [
    *(Mlx(name) for name in PLAIN.split()),
    *(Mlx(name, (0.3,)) for name in ("CELU", "ELU", "HardShrink", "LeakyReLU", "Softshrink")),
    Mlx("GELU", ("precise",)),
    Mlx("GELU", ("fast",)),
    Mlx("GLU", (0,), shapes=(SEQUENCES,)),
    Mlx("PReLU", (6, 0.1)),
    Mlx("Linear", (6, 3), shapes=(SEQUENCES,)),
    Mlx("Linear", (6, 3, False), shapes=((6,),)),
    Mlx("Bilinear", (6, 4, 3), shapes=(SEQUENCES, (2, 4, 4))),
    Mlx("LayerNorm", (6,)),
    Mlx("LayerNorm", (6, 1e-2, True, False)),
    Mlx("RMSNorm", (6, 1e-2)),
    Mlx("GroupNorm", (2, 6), {"pytorch_compatible": True}, (IMAGES,)),
    Mlx("GroupNorm", (2, 6), {"pytorch_compatible": False}, (IMAGES,)),
    Mlx("InstanceNorm", (6,), {"affine": True}, (IMAGES,)),
    Mlx("InstanceNorm", (6,), shapes=(SEQUENCES,)),
    Mlx("BatchNorm", (6,), shapes=(IMAGES,)),
    Mlx("BatchNorm", (6,), {"track_running_stats": False}),
    *(Mlx(name, (6, 3), shapes=(SEQUENCES,)) for name in ("RNN", "GRU", "LSTM")),
    *(Mlx(name, (6, 3, False), shapes=((4, 6), (3,))) for name in ("RNN", "GRU")),
    Mlx("LSTM", (6, 3), shapes=(SEQUENCES, (2, 3), (2, 3))),
    Mlx("SinusoidalPositionalEncoding", (8,)),
    Mlx("SinusoidalPositionalEncoding", (2, 0.01, 0.5, 1.0, True, True)),
    Mlx("ALiBi", shapes=((2, 4, 3, 5),)),
    Mlx("ALiBi", shapes=((1, 6, 4, 4),)),
    *(Mlx("TransformerEncoderLayer", (6, 2), {"norm_first": f}, (SEQUENCES,), (CAUSAL,)) for f in (True, False)),
    *(
        Mlx("TransformerDecoderLayer", (6, 2, 8), {"norm_first": f}, (SEQUENCES, (2, 3, 6)), (CAUSAL, None))
        for f in (True, False)
    ),
    Mlx("TransformerEncoder", (2, 6, 2), {"checkpoint": True}, (SEQUENCES,), (None,)),
    Mlx("TransformerDecoder", (2, 6, 2), {}, (SEQUENCES, (2, 3, 6)), (CAUSAL, None)),
    Mlx("Transformer", (6, 2, 1, 1), {}, ((2, 3, 6), SEQUENCES), (None, CAUSAL, None)),
]


@pytest.mark.parametrize("row", LIKE_MLX, ids=lambda row: row.name)
def test_a_layer_agrees_with_mlx(row):
    mx, mlx_nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")
    layer, peer = (getattr(module, row.name)(*row.args, **row.options) for module in (nn, mlx_nn))
    peer.load_weights([(path, mx.array(np.asarray(leaf))) for path, leaf in nv.tree.flatten(disturbed(layer))])
    inputs = [draw(shape, seed) for seed, shape in enumerate(row.shapes)]
    assert_agree(own_history(layer, inputs, row.constants), mlx_history(peer, inputs, row.constants))


def test_step_and_alibi_at_an_offset_agree_with_mlx():
    mx, mlx_nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")
    x = draw((1, 12, 2, 5))
    assert nn.Step(0.3)(x).tolist() == mlx_nn.Step(0.3)(mx.array(x)).tolist()
    want = mlx_nn.ALiBi()(mx.array(x), 3, mx.array(x[0, 0]))
    np.testing.assert_allclose(nn.ALiBi()(x, nv.array(3), x[0, 0]), np.array(want), atol=1e-5)


F = torch.nn.functional


def channels_first(function):
    return lambda w, x: function(w, x.movedim(-1, 1)).movedim(1, -1)


def recurrent(module, weights):
    return lambda w, x: torch.func.functional_call(module, weights(w), (x,))[0]


def gates(x, h, bias, state_bias):
    return {"weight_ih_l0": x, "weight_hh_l0": h, "bias_ih_l0": bias, "bias_hh_l0": state_bias}


def batch_norm(training):
    def call(w, x):
        return F.batch_norm(x, w["running_mean"], w["running_var"], w["weight"], w["bias"], training)

    return channels_first(call)


def encoder_layer(w, x):
    names = {"self_attn.out_proj": "attention.out_proj", "norm1": "ln1", "norm2": "ln2"}
    weights = {}
    for kind in ("weight", "bias"):
        weights |= {f"{a}.{kind}": w[f"{names.get(a, a)}.{kind}"] for a in (*names, "linear1", "linear2")}
        parts = [w[f"attention.{name}_proj.{kind}"] for name in ("query", "key", "value")]
        weights[f"self_attn.in_proj_{kind}"] = torch.cat(parts)
    return torch.func.functional_call(torch.nn.TransformerEncoderLayer(6, 2, 8, 0, batch_first=True), weights, (x,))


@nv.define
class Lookup(nn.Module):
    table: nn.Embedding

    def __call__(self, x):
        return self.table.as_linear(self.table(np.array([1, 0, 1, 3, 1])) + x)


@nv.define
class Rows(nn.Module):
    table: nn.Embedding

    def __call__(self, x):
        return self.table(np.array([1, 0, 3, 3, 1])) * x


def cell(name, weights, *state_shapes):
    """PyTorch's cell, given its states as we take them."""

    def call(w, x, *states):
        own = {key.removesuffix("_l0"): value for key, value in weights(w).items()}
        state = states if len(states) > 1 else (*states, None)[0]
        return torch.func.functional_call(getattr(torch.nn, name)(6, 3), own, (x, state))

    return Torch(name, lambda: getattr(nn, name)(6, 3), call, (ROWS, *state_shapes))


@nv.define
class Hidden(nn.Module):
    lstm: nn.LSTM

    def __call__(self, x):
        return self.lstm(x)[0]


class Torch(NamedTuple):
    name: str
    make: Callable
    call: Callable
    shapes: tuple = (ROWS,)


def function(name, layer, peer):
    return Torch(name, lambda: layer, lambda w, x: peer(x))


LIKE_TORCH = [
    function("SELU", nn.SELU(), F.selu),
    function("GELU", nn.GELU("tanh"), torch.nn.GELU("tanh")),
    function("HardTanh", nn.HardTanh(-2, 0.5), torch.nn.Hardtanh(-2, 0.5)),
    function("Softmax", nn.Softmax(0), torch.nn.Softmax(0)),
    function("Dropout.eval", nn.Dropout().eval(), torch.nn.Dropout().eval()),
    Torch(
        "Sequential",
        lambda: nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 2, bias=False)),
        lambda w, x: F.linear(F.linear(x, w["layers.0.weight"], w["layers.0.bias"]).tanh(), w["layers.2.weight"]),
    ),
    Torch(
        "Embedding",
        lambda: Lookup(nn.Embedding(4, 6)),
        lambda w, x: F.linear(F.embedding(torch.tensor([1, 0, 1, 3, 1]), w["table.weight"]) + x, w["table.weight"]),
    ),
    Torch(
        "Embedding.padding_idx",
        lambda: Rows(nn.Embedding(4, 6, padding_idx=-1)),
        lambda w, x: F.embedding(torch.tensor([1, 0, 3, 3, 1]), w["table.weight"], padding_idx=-1) * x,
    ),
    Torch("Flatten", nn.Flatten, lambda w, x: torch.nn.Flatten()(x), (IMAGES,)),
    Torch("Flatten.axes", lambda: nn.Flatten(0, -2), lambda w, x: torch.nn.Flatten(0, -2)(x), (IMAGES,)),
    cell("RNNCell", lambda w: gates(w["Wxh"], w["Whh"], w["bias"], torch.zeros(3))),
    cell("GRUCell", lambda w: gates(w["Wx"], w["Wh"], w["b"], F.pad(w["bhn"], (6, 0))), (5, 3)),
    cell("LSTMCell", lambda w: gates(w["Wx"], w["Wh"], w["bias"], torch.zeros(12)), (5, 3), (5, 3)),
    Torch(
        "Bilinear",
        lambda: nn.Bilinear(6, 4, 3),
        lambda w, x, y: F.bilinear(x, y, w["weight"].mT, w["bias"]),
        (ROWS, (5, 4)),
    ),
    Torch(
        "LoRA",
        lambda: nn.LoRA(nn.Linear(6, 3), 2, alpha=3),
        lambda w, x: F.linear(x, w["linear.weight"] + 1.5 * (w["lora_a"] @ w["lora_b"]).T, w["linear.bias"]),
    ),
    Torch("LayerNorm", lambda: nn.LayerNorm(6), lambda w, x: F.layer_norm(x, (6,), **w)),
    Torch("RMSNorm", lambda: nn.RMSNorm(6), lambda w, x: F.rms_norm(x, (6,), **w)),
    Torch("GroupNorm", lambda: nn.GroupNorm(3, 6), channels_first(lambda w, x: F.group_norm(x, 3, **w)), (IMAGES,)),
    Torch(
        "InstanceNorm",
        lambda: nn.InstanceNorm(6, affine=True),
        channels_first(lambda w, x: F.instance_norm(x, **w)),
        (IMAGES,),
    ),
    Torch("BatchNorm", lambda: nn.BatchNorm(6), batch_norm(True), (IMAGES,)),
    Torch("BatchNorm.eval", lambda: nn.BatchNorm(6).eval(), batch_norm(False), (IMAGES,)),
    Torch(
        "RNN",
        lambda: nn.RNN(6, 3, nonlinearity=nn.relu),
        recurrent(
            torch.nn.RNN(6, 3, nonlinearity="relu", batch_first=True),
            lambda w: gates(w["Wxh"], w["Whh"], w["bias"], torch.zeros(3)),
        ),
        (SEQUENCES,),
    ),
    Torch(
        "GRU",
        lambda: nn.GRU(6, 3),
        recurrent(
            torch.nn.GRU(6, 3, batch_first=True), lambda w: gates(w["Wx"], w["Wh"], w["b"], F.pad(w["bhn"], (6, 0)))
        ),
        (SEQUENCES,),
    ),
    Torch(
        "LSTM",
        lambda: Hidden(nn.LSTM(6, 3)),
        recurrent(
            torch.nn.LSTM(6, 3, batch_first=True),
            lambda w: gates(w["lstm.Wx"], w["lstm.Wh"], w["lstm.bias"], torch.zeros(12)),
        ),
        (SEQUENCES,),
    ),
    Torch(
        "TransformerEncoderLayer",
        lambda: nn.TransformerEncoderLayer(6, 2, 8, norm_first=False, bias=True),
        encoder_layer,
        (SEQUENCES,),
    ),
]


@pytest.mark.parametrize("row", LIKE_TORCH, ids=lambda row: row.name)
def test_a_layer_agrees_with_torch(row):
    layer, inputs = disturbed(row.make()), [draw(shape, seed) for seed, shape in enumerate(row.shapes)]
    arrays = {path: torch.tensor(np.array(leaf)) for path, leaf in nv.tree.flatten(layer)}
    assert_agree(own_history(layer, inputs, ()), torch_history(row.call, arrays, layer.trainable_parameters(), inputs))


@pytest.mark.parametrize(
    ("name", "shape"), [("Dropout", SEQUENCES), ("Dropout2d", IMAGES), ("Dropout3d", (2, 2, 3, 2, 6))]
)
def test_dropout_keeps_the_share_the_scale_and_the_groups_that_torch_does(name, shape):
    x = np.ones((200, *shape[1:]), np.float32)
    got = np.asarray(getattr(nn, name)(0.75)(x))
    torch.manual_seed(0)
    want = getattr(torch.nn, name)(0.75)(torch.tensor(x).movedim(-1, 1)).movedim(1, -1).numpy()
    assert set(got.flat) == set(want.flat) and got.mean() == pytest.approx(want.mean(), abs=0.25)
    for axis in range(x.ndim):
        assert np.ptp(got, axis).any() == np.ptp(want, axis).any()


def test_the_padding_row_starts_as_torchs_does():
    own, peer = (library.Embedding(4, 6, padding_idx=-2) for library in (nn, torch.nn))
    assert own.padding_idx == peer.padding_idx and (own.weight == 0).tolist() == (peer.weight == 0).tolist()


@pytest.mark.parametrize(("p", "training"), [(0.75, True), (0.75, False), (0.0, True), (1.0, True)])
def test_dropout_as_a_function_agrees_with_torch(p, training):
    x, given = nv.ones(4000), torch.ones(4000, requires_grad=True)
    nv.random.seed(0), torch.manual_seed(0)
    got, pull_back = nv.vjp(lambda x: nn.dropout(x, p, training), x)
    (want := F.dropout(given, p, training)).sum().backward()
    assert set(got.tolist()) == set(want.tolist()) and got.mean().item() == pytest.approx(want.mean().item(), abs=0.15)
    assert pull_back(x)[0].tolist() == got.tolist() and given.grad.tolist() == want.tolist()


@pytest.mark.parametrize(
    ("own", "peer"),
    [
        (nn.relu6, F.relu6),
        (nn.hard_tanh, F.hardtanh),
        (nn.leaky_relu, F.leaky_relu),
        (nn.elu, F.elu),
        (nn.selu, F.selu),
        (nn.softshrink, F.softshrink),
        (nn.hard_shrink, F.hardshrink),
        (nn.hardswish, F.hardswish),
        (nn.softsign, F.softsign),
        (nn.log_sigmoid, F.logsigmoid),
        (nn.mish, F.mish),
    ],
)
def test_slopes_at_kinks_and_far_out_are_torchs(own, peer):
    x = torch.tensor([-200, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 200], requires_grad=True)
    peer(x).sum().backward()
    np.testing.assert_allclose(nv.grad(lambda x: own(x).sum())(x.detach().numpy()), x.grad, atol=1e-6)
