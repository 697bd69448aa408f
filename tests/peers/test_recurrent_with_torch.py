"""Deep and bidirectional recurrent layers on padded sequences, against PyTorch's on packed ones."""

import numpy as np
import pytest
from helpers import close

import nuvec as nv
from nuvec import nn

torch = pytest.importorskip("torch")
packing = torch.nn.utils.rnn


def torch_weights(layer):
    """PyTorch's parameters, as a function of ours, so that it pulls gradients back to them."""
    own = {path: torch.tensor(np.array(param), requires_grad=True) for path, param in layer.parameters().items()}
    named = {}
    for depth in range(len(layer.above) + 1):
        for inner, suffix in [("", ""), ("reverse.", "_reverse")][: 1 + (layer.reverse is not None)]:
            prefix = (f"above.{depth - 1}." if depth else "") + inner
            x, h, bias, *rest = (x for path, x in own.items() if path.rpartition(".")[0] == prefix[:-1])
            second = torch.nn.functional.pad(rest[0], (2 * len(rest[0]), 0)) if rest else torch.zeros_like(bias)
            parts = {"weight_ih": x, "weight_hh": h, "bias_ih": bias, "bias_hh": second}
            named |= {f"{name}_l{depth}{suffix}": part for name, part in parts.items()}
    return own, named


@pytest.mark.parametrize(("name", "depth", "both"), [("RNN", 3, False), ("GRU", 1, True), ("LSTM", 2, True)])
def test_values_and_gradients(name, depth, both):
    layer = getattr(nn, name)(5, 3, num_layers=depth, bidirectional=both, dtype=nv.float64)
    peer = getattr(torch.nn, name)(5, 3, depth, batch_first=True, bidirectional=both).double()
    rng, lengths = np.random.default_rng(0), np.array([4, 7, 1])
    x, first = rng.normal(size=(3, 7, 5)), rng.normal(size=(1 + (name == "LSTM"), depth * (1 + both), 3, 3))

    def loss(layer, x, first):
        parts = nv.tree.leaves(layer(x, *first, lengths=lengths, return_state=True))
        return sum((part - 0.3).square().sum() for part in parts), parts

    (_, got), (grads, *for_inputs) = nv.compile(nv.value_and_grad(loss, (0, 1, 2), has_aux=True))(layer, x, first)

    (own, named), given = torch_weights(layer), [torch.tensor(a, requires_grad=True) for a in (x, first)]
    packed = packing.pack_padded_sequence(given[0], lengths, batch_first=True, enforce_sorted=False)
    output, last = torch.func.functional_call(peer, named, (packed, tuple(given[1]) if name == "LSTM" else given[1][0]))
    want = [packing.pad_packed_sequence(output, batch_first=True)[0], *(last if name == "LSTM" else [last])]
    sum((part - 0.3).square().sum() for part in want).backward()
    for mine, theirs in zip(got, want, strict=True):
        close(mine, theirs.detach().numpy())
    for mine, theirs in zip([*grads.parameters().values(), *for_inputs], [*own.values(), *given], strict=True):
        close(mine, theirs.grad.numpy(), 1e-10)
    close(nv.vmap(lambda row, n: layer(row, lengths=n))(x, lengths), layer(x, lengths=lengths))
