"""ResNet-18 inference beside PyTorch in float32.

    python -m bench.resnet [--batches 1 16] [--peers ...]

Each peer has a process of its own. They take turns of a few calls, so a machine that drifts treats them alike.
"""

import argparse
import multiprocessing
import runpy
import statistics
import time
from pathlib import Path

import numpy as np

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


def _serve(pipe, peer, batch):
    run = _resnet_nuvec(batch) if peer == "nuvec" else _resnet_torch(batch, peer)
    pipe.send([np.asarray(run()) for _ in range(2)])
    while pipe.recv():
        times, stop = [], time.perf_counter() + _TURN_SECONDS
        while (start := time.perf_counter()) < stop or len(times) < 2:
            run()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times[1:]))


def compare(batch, peers, rounds):
    context, pipes, results = multiprocessing.get_context("spawn"), {}, []
    for peer in peers:
        pipes[peer], other_end = context.Pipe()
        context.Process(target=_serve, args=(other_end, peer, batch), daemon=True).start()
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
        print(f"| {batch} | {peer} | {statistics.median(times[peer]) * 1e3:.2f} ms | {ratio:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.resnet", description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    peers = ["torch", "torch-folded", "torch.compile"]
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print("| Batch | Peer | Median time | Peer / nuvec |\n|---|---|---:|---:|")
    for batch in options.batches:
        compare(batch, ["nuvec", *options.peers], options.rounds)


if __name__ == "__main__":
    main()
