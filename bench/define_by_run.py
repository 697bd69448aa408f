"""Times a feed, forward, backward and update loop on a 2-32-32-2 MLP beside PyTorch eager.

python -m bench.define_by_run
"""

import time
from itertools import cycle, pairwise

import numpy as np
import torch

import nuvec as nv
from nuvec import autograd, nn, optim

SIZES, BATCH, RATE, MOMENTUM = (2, 32, 32, 2), 32, 0.05, 0.9
ROUNDS, STEPS = 15, 200

random = np.random.default_rng(0)
WEIGHTS = [
    (random.standard_normal(shape) / np.sqrt(inputs)).astype(np.float32)
    for inputs, outputs in pairwise(SIZES)
    for shape in ((outputs, inputs), (outputs,))
]
BATCHES = [(x, np.sin(x[:, ::-1])) for x in random.standard_normal((8, BATCH, 2), np.float32)]


def nuvec_model():
    linears = [nn.Linear(*weight.shape[::-1]) for weight in WEIGHTS[::2]]
    linears = nv.tree.unflatten(linears, WEIGHTS)
    return nn.Sequential(linears[0], nv.tanh, linears[1], nv.tanh, linears[2])


def nuvec_loop(update, *, rebuilds=False):
    model, optimizer = nuvec_model(), optim.SGD(RATE, MOMENTUM)
    params = list(model.parameters().values())
    x, y = map(autograd.tracked, BATCHES[0])
    built = nn.losses.mse_loss(model(x), y)

    def step(inputs, targets):
        if rebuilds:
            loss = nn.losses.mse_loss(model(autograd.tracked(inputs)), targets)
        else:
            x.feed(inputs)
            y.feed(targets)
            loss = built.forward()
        loss.backward()
        if update == "optimizer":
            optimizer.update(model)
            model.zero_grad()
        else:
            for p in params:
                p -= RATE * p.grad
                p.grad = None
        return loss

    return step, BATCHES


def torch_loop(update):
    params = [torch.tensor(weight, requires_grad=True) for weight in WEIGHTS]
    optimizer, linear = torch.optim.SGD(params, RATE, MOMENTUM, fused=True), torch.nn.functional.linear

    def step(inputs, targets):
        hidden = torch.tanh(linear(torch.tanh(linear(inputs, *params[:2])), *params[2:4]))
        loss = torch.nn.functional.mse_loss(linear(hidden, *params[4:]), targets)
        loss.backward()
        if update == "optimizer":
            optimizer.step()
            optimizer.zero_grad()
        else:
            with torch.no_grad():
                for p in params:
                    p -= RATE * p.grad
                    p.grad = None
        return loss

    return step, [tuple(map(torch.tensor, batch)) for batch in BATCHES]


def microseconds(step, batches):
    upcoming, start = cycle(batches).__next__, time.perf_counter()
    for _ in range(STEPS):
        step(*upcoming())
    return (time.perf_counter() - start) / STEPS * 1e6


def main():
    torch.set_num_threads(1)  # its best at this size
    print("| Update | PyTorch eager | Built once | Rebuilt at each step |\n|---|---|---|---|")
    for update in ("p -= rate * p.grad", "optimizer"):
        loops = [torch_loop(update), nuvec_loop(update), nuvec_loop(update, rebuilds=True)]
        losses = [[step(*batch).item() for batch in batches * 4] for step, batches in loops]
        np.testing.assert_allclose(losses[0], losses[1], rtol=1e-3)
        np.testing.assert_array_equal(losses[1], losses[2])
        theirs, *ours = np.min([[microseconds(*loop) for loop in loops] for _ in range(ROUNDS)], axis=0)
        print(f"| {update} | {theirs:.0f} µs |", *(f"{own:.0f} µs ({theirs / own:.1f}x) |" for own in ours))


if __name__ == "__main__":
    main()
