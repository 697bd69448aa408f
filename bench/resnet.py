"""ResNet-18 inference, and a small CNN's training step, beside the peers in float32.

    python -m bench.resnet [--cases resnet cnn] [--batches 1 16] [--peers ...]

Each peer has a process of its own. They take turns of a few calls, so a machine that drifts treats them alike.
"""

import argparse
import multiprocessing
import runpy
import statistics
import time
from pathlib import Path

import numpy as np

from bench.cases import MOMENTUM, RATE

_EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "resnet.py"
_TURN_SECONDS, _SETTLE_SECONDS = 0.25, 0.05


def _images(batch):
    return np.random.default_rng(0).standard_normal((batch, 224, 224, 3), np.float32)


def _resnet_nuvec(batch):
    import nuvec as nv

    model, x = nv.compile(runpy.run_path(str(_EXAMPLE))["load"]()[0]), nv.array(_images(batch))
    return lambda: model(x).eval()


def _resnet_torch(batch, peer):
    """Channels last. The peer "torch-folded" has BatchNorm folded into the weights beforehand."""
    import torch
    from torch.fx.experimental.optimization import fuse

    from bench.peers.torch_resnet import load

    example = runpy.run_path(str(_EXAMPLE))
    model = load(example["fetch"](example["MODEL"], "model.safetensors"))
    model = (fuse(model) if peer == "torch-folded" else model).to(memory_format=torch.channels_last)
    x = torch.from_numpy(_images(batch)).permute(0, 3, 1, 2)
    if peer == "torch.compile":
        model = torch.compile(model, dynamic=False, options={"freezing": True})
    return torch.inference_mode()(lambda: model(x))


def _cnn_data():
    rng = np.random.default_rng(0)
    weights = []
    for shape in ((32, 3, 3, 3), (64, 3, 3, 32), (10, 8 * 8 * 64)):
        bound = np.prod(shape[1:]) ** -0.5
        weights += [rng.uniform(-bound, bound, size).astype(np.float32) for size in (shape, shape[0])]
    return weights, rng.standard_normal((64, 32, 32, 3), np.float32), rng.integers(0, 10, 64)


def _cnn_nuvec():
    import nuvec as nv
    from nuvec import nn, optim

    weights, x, labels = nv.tree.map(nv.array, _cnn_data())
    state = [nv.Param(weight) for weight in weights], optim.SGD(RATE, momentum=MOMENTUM)

    def loss_of(weights, x, labels):
        for weight, bias in (weights[:2], weights[2:4]):
            x = nn.relu(nv.conv2d(x, weight, 2, 1) + bias)
        return nn.losses.cross_entropy(x.reshape(len(x), -1) @ weights[4].T + weights[5], labels)

    @nv.compile_mut
    def step(state, x, labels):
        loss, grads = nv.value_and_grad(loss_of)(state[0], x, labels)
        state[1].update(state[0], grads)
        return loss

    return lambda: step(state, x, labels).eval()


def _cnn_jax():
    import jax

    weights, x, labels = _cnn_data()
    weights = [np.moveaxis(weight, 0, -1) for weight in weights]  # XLA's own layouts
    state, x, labels = jax.device_put(((weights, [np.zeros_like(weight) for weight in weights]), x, labels))

    def loss_of(weights, x, labels):
        for weight, bias in (weights[:2], weights[2:4]):
            y = jax.lax.conv_general_dilated(
                x, weight, (2, 2), [(1, 1)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.relu(y + bias)
        scores = jax.nn.log_softmax(x.reshape(len(x), -1) @ weights[4] + weights[5])
        return -(scores * jax.nn.one_hot(labels, 10)).sum(-1).mean()

    def step(state, x, labels):
        loss, grads = jax.value_and_grad(loss_of)(state[0], x, labels)
        velocities = [MOMENTUM * v + g for v, g in zip(state[1], grads, strict=True)]
        return ([w - RATE * v for w, v in zip(state[0], velocities, strict=True)], velocities), loss

    compiled = jax.jit(step, donate_argnums=0)

    def run():
        nonlocal state
        state, loss = compiled(state, x, labels)
        return loss.block_until_ready()

    return run


def _cnn_torch(peer):
    import torch
    from torch.nn import functional

    weights, x, labels = _cnn_data()
    x, labels, *weights = (
        torch.from_numpy(a).movedim(-1, 1) if a.ndim == 4 else torch.from_numpy(a) for a in (x, labels, *weights)
    )

    def loss_of(x, labels):
        for weight, bias in (weights[:2], weights[2:4]):
            x = functional.relu(functional.conv2d(x, weight, bias, 2, 1))
        return functional.cross_entropy(functional.linear(x.movedim(1, -1).flatten(1), *weights[4:]), labels)

    optimizer = torch.optim.SGD([weight.requires_grad_() for weight in weights], RATE, MOMENTUM, fused=True)
    forward = torch.compile(loss_of, dynamic=False) if peer == "torch.compile" else loss_of

    def step():
        loss = forward(x, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _build(case, peer, batch):
    if case == "resnet":
        return _resnet_nuvec(batch) if peer == "nuvec" else _resnet_torch(batch, peer)
    return _cnn_nuvec() if peer == "nuvec" else _cnn_jax() if peer == "jax" else _cnn_torch(peer)


def _serve(pipe, *what):
    run = _build(*what)
    pipe.send([np.array(run().tolist()) for _ in range(3)])
    while pipe.recv():
        times, stop = [], time.perf_counter() + _TURN_SECONDS
        while (start := time.perf_counter()) < stop or len(times) < 2:
            run()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times[1:]))


def compare(title, case, peers, rounds, batch=None):
    context, pipes, results = multiprocessing.get_context("spawn"), {}, []
    for peer in peers:
        pipes[peer], other_end = context.Pipe()
        context.Process(target=_serve, args=(other_end, case, peer, batch), daemon=True).start()
        other_end.close()
        results.append(pipes[peer].recv())
        np.testing.assert_allclose(results[-1], results[0], rtol=0, atol=1e-3, err_msg=peer)
    times = {peer: [] for peer in peers}
    for _ in range(rounds):
        for peer, pipe in pipes.items():
            time.sleep(_SETTLE_SECONDS)  # the last peer's threads stop spinning
            pipe.send(True)
            times[peer].append(pipe.recv())
    for peer, pipe in pipes.items():
        pipe.send(False)
        ratio = statistics.median(np.divide(times[peer], times[peers[0]]))
        print(f"| {title} | {peer} | {statistics.median(times[peer]) * 1e3:.2f} ms | {ratio:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.resnet", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=["resnet", "cnn"], default=["resnet", "cnn"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    peers = ["torch", "torch-folded", "torch.compile", "jax"]
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    def without(peer):
        return ["nuvec", *(name for name in options.peers if name != peer)]

    print("| Case | Peer | Median time | Peer / nuvec |\n|---|---|---:|---:|")
    for batch in options.batches if "resnet" in options.cases else ():
        compare(f"ResNet-18, batch {batch}", "resnet", without("jax"), options.rounds, batch)
    if "cnn" in options.cases:
        compare("CNN step", "cnn", without("torch-folded"), options.rounds)


if __name__ == "__main__":
    main()
