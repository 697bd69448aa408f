"""Recurrent layers against NumPy in float64. tests/peers has their gradients against PyTorch's."""

import pickle

import numpy as np
import pytest
from helpers import assert_same, close, noise
from scipy.special import expit

import nuvec as nv
from nuvec import nn

X = np.random.default_rng(0).standard_normal((2, 3, 4)) * 2


def weights(layer):
    return [np.asarray(param) for path, param in layer.parameters().items() if "." not in path]


def rnn_step(x, state, Wxh, Whh, bias):
    return (np.tanh(x @ Wxh.T + state[0] @ Whh.T + bias),)


def gru_step(x, state, Wx, Wh, b, bhn):
    (xr, xz, xn), (hr, hz, hn) = np.split(x @ Wx.T + b, 3, -1), np.split(state[0] @ Wh.T, 3, -1)
    return ((1 - expit(xz + hz)) * np.tanh(xn + expit(xr + hr) * (hn + bhn)) + expit(xz + hz) * state[0],)


def lstm_step(x, state, Wx, Wh, bias):
    i, f, g, o = np.split(x @ Wx.T + state[0] @ Wh.T + bias, 4, -1)
    cell = expit(f) * state[1] + expit(i) * np.tanh(g)
    return expit(o) * np.tanh(cell), cell


@pytest.mark.parametrize(
    ("kind", "step", "count"), [(nn.RNN, rnn_step, 1), (nn.GRU, gru_step, 1), (nn.LSTM, lstm_step, 2)]
)
def test_recurrent_layers(kind, step, count):
    layer, history = kind(4, 20, dtype=nv.float64), [[np.full((2, 20), 0.5)] * count]
    for position in range(3):
        history.append(step(X[:, position], history[-1], *weights(layer)))
    got = layer(X, *[np.full(20, 0.5)] * count)
    close(np.reshape(got, (count, 2, 3, 20)), np.transpose(history[1:], (1, 2, 0, 3)), strict=True)
    assert nv.tree.leaves(nv.eval_shape(layer, X[:, :0]))[0].shape == (2, 0, 20)


def test_a_long_sequence_is_one_loop_and_a_frozen_weight_gets_no_product():
    def products(layer):
        return nv.compile(nv.grad(lambda m, x: m(x).sum())).explain(layer, noise(2, 500, 4)).count("matmul")

    trained = products(nn.RNN(4, 20))
    assert 0 < products(nn.RNN(4, 20).freeze(keys=["Wxh", "Whh"])) < trained < 20


@pytest.mark.parametrize(
    ("kind", "step", "count"), [(nn.RNNCell, rnn_step, 1), (nn.GRUCell, gru_step, 1), (nn.LSTMCell, lstm_step, 2)]
)
def test_a_cell_takes_one_step(kind, step, count):
    cell, states = kind(4, 20, dtype=nv.float64), [np.full((2, 20), 0.5)] * count
    close(np.reshape(cell(X[:, 0], *states), (count, 2, 20)), step(X[:, 0], states, *weights(cell)))


def test_an_lstms_states_may_come_as_a_tuple_or_a_list():
    """The batch has two rows, so that the pair would also fit as one array."""
    cell, layer = nn.LSTMCell(4, 20, dtype=nv.float64), nn.LSTM(4, 20, dtype=nv.float64)
    layer.update(cell.parameters())
    hidden, memory = np.random.default_rng(1).standard_normal((2, 20))
    rows, zeros = np.stack([hidden, memory]), np.zeros(20)
    for given, states in [
        ((hidden, memory), (hidden, memory)),
        ([hidden, nv.array(memory)], (hidden, memory)),
        ([hidden.tolist(), memory], (hidden, memory)),
        ([None, memory], (zeros, memory)),
        (rows, (rows, zeros)),
    ]:
        want = lstm_step(X[:, 0], states, *weights(cell))
        close(np.array(cell(X[:, 0], given)), want)
        close(np.array(layer(X, given))[:, :, 0], want)


def one_sequence(lstm, rows, first):
    """The top level's output and all last states, for one sequence without its padding."""
    first, last = iter(first), []
    for level in (lstm, *lstm.above):
        sides = []
        for layer, order in ((level, 1), (level.reverse, -1)):
            states = [next(first)]
            for row in rows[::order]:
                states.append(lstm_step(row, states[-1], *weights(layer)))
            sides.append(np.array(states)[1:, 0][::order])
            last.append(states[-1])
        rows = np.concatenate(sides, -1)
    return rows, np.array(last)


def test_levels_directions_and_lengths():
    lstm = nn.LSTM(4, 2, num_layers=2, bidirectional=True, dropout=0.5, dtype=nv.float64).eval()
    first, x = np.random.default_rng(1).standard_normal((2, 4, 3, 2)), np.concatenate([X, X[:1]])
    lengths = np.array([3, 2, 0])
    x[np.arange(3) >= lengths[:, None]] = np.nan
    output, last = nv.compile(lstm)(x, tuple(first), lengths=lengths, return_state=True)
    for row, length in enumerate(lengths):
        want, want_last = one_sequence(lstm, x[row, :length], first[:, :, row].swapaxes(0, 1))
        close(output[row], np.pad(want, ((0, 3 - length), (0, 0))))
        close(np.array(last)[:, :, row], want_last.swapaxes(0, 1))


def test_padding_reaches_no_gradient():
    layer, x = nn.RNN(4, 2, dtype=nv.float64), X[0].copy()
    x[2] = np.nan
    slopes = nv.compile(nv.grad(lambda m, x, n: m(x, lengths=n).sum()))
    assert_same(slopes(layer, x, np.array(2)), slopes(layer, X[0], np.array(2)))
    with pytest.raises(nv.Error, match="RNN: lengths must be from 0 to the padded length 3, but one is 4"):
        nv.eval(slopes(layer, x, np.array(4)))


def test_a_pickle_from_before_there_were_levels_runs():
    layer, old = nn.RNN(4, 20, dtype=nv.float64), object.__new__(nn.RNN)
    state = pickle.loads(pickle.dumps(layer.__getstate__()))
    old.__setstate__({name: state[name] for name in ("training", "Wxh", "Whh", "bias", "nonlinearity")})
    assert_same(old(X), layer(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.GRU(4, 2, num_layers=0), "GRU: num_layers must be at least 1"),
        (lambda: nn.GRU(4, 2)(X, lengths=[1, 2, 3]), r"GRU: lengths needs shape \(2,\)"),
        (lambda: nn.GRU(4, 2)(X, lengths=[1.0, 2.0]), "GRU: lengths must be integers"),
        (lambda: nn.GRU(4, 2, num_layers=2)(X, np.ones((2, 2))), "GRU: a first state must be .* 3 axes with 2 first"),
        (lambda: nn.LSTMCell(3, 2)(X), "LSTMCell: .* size 3"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(nv.Error, match=message):
        call()
