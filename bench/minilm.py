"""Fine-tunes MiniLM on batches that are each padded to their longest text, timed from the start of the process.

    python -m bench.minilm [--batches 100]

It needs the `bench` and `models` extras. Each peer first runs untimed, which fills the kernel cache and the disk's.
PyTorch is eager, with its fused attention and AdamW, and does not pay for importing `transformers`. The texts are
seeded random tokens of about a sentence's length. There is no dropout, so that the losses can be compared.
"""

import argparse
import json
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "minilm.py"
LAYERS, DIMS, HEADS, EPS = 6, 384, 12, 1e-12
BATCH, CLASSES, RATE = 16, 4, 2e-5


def batches(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        lengths = np.clip(rng.lognormal(3, 0.45, BATCH), 4, 128).astype(int)
        mask, labels = np.arange(lengths.max()) < lengths[:, None], rng.integers(CLASSES, size=BATCH)
        yield (rng.integers(1000, 2000, mask.shape) + 1000 * labels[:, None]) * mask, mask, labels


def initial_head():
    return np.random.default_rng(1).normal(0, 0.02, (CLASSES, DIMS)).astype(np.float32), np.zeros(CLASSES, np.float32)


def with_nuvec(file):
    import nuvec as nv
    from nuvec import nn, optim

    def loss_of(model, tokens, mask, labels):
        bert, head = model
        return nn.losses.cross_entropy(head(bert(tokens, mask)), labels)

    @nv.compile_mut(shapeless=True)
    def step(state, *batch):
        loss, grads = nv.value_and_grad(loss_of)(state[0], *batch)
        state[1].update(state[0], grads)
        return loss

    head = nn.Linear(DIMS, CLASSES).update(dict(zip(("weight", "bias"), initial_head(), strict=True)))
    state = [runpy.run_path(str(EXAMPLE))["load"](Path(file).parent), head], optim.AdamW(RATE)
    state[1].init(state[0])
    return lambda *batch: step(state, *batch).item()


def with_torch(file):
    import torch
    from safetensors.torch import load_file
    from torch.nn import functional

    weights = {name: x for name, x in load_file(file).items() if x.is_floating_point() and "pooler" not in name}
    weights["head.weight"], weights["head.bias"] = map(torch.tensor, initial_head())
    optimizer = torch.optim.AdamW([x.requires_grad_() for x in weights.values()], RATE, fused=True)

    def linear(name, x):
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name, x):
        scale, shift = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return functional.layer_norm(x, (DIMS,), scale, shift, EPS)

    def logits(tokens, mask):
        words, places, kinds = (
            weights[f"embeddings.{x}_embeddings.weight"] for x in ("word", "position", "token_type")
        )
        x = norm("embeddings", functional.embedding(tokens, words) + places[: tokens.shape[1]] + kinds[0])
        for at in (f"encoder.layer.{number}" for number in range(LAYERS)):
            q, k, v = (
                linear(f"{at}.attention.self.{part}", x).reshape(*tokens.shape, HEADS, -1).swapaxes(1, 2)
                for part in ("query", "key", "value")
            )
            mixed = functional.scaled_dot_product_attention(q, k, v, mask[:, None, None]).swapaxes(1, 2)
            x = norm(f"{at}.attention.output", x + linear(f"{at}.attention.output.dense", mixed.reshape(x.shape)))
            hidden = functional.gelu(linear(f"{at}.intermediate.dense", x))
            x = norm(f"{at}.output", x + linear(f"{at}.output.dense", hidden))
        return linear("head", (x * mask[..., None]).sum(1) / mask.sum(1)[:, None])

    def step(*batch):
        tokens, mask, labels = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        (loss := functional.cross_entropy(logits(tokens, mask), labels)).backward()
        optimizer.step()
        return loss.item()

    return step


PEERS = {"nuvec": with_nuvec, "torch": with_torch}


def timed(peer, file, count):
    start, command = time.perf_counter(), [sys.executable, "-m", "bench.minilm", "--batches", str(count)]
    done = subprocess.run([*command, "--run", peer, file], cwd=Path(__file__).parents[1], check=True, stdout=-1)
    return time.perf_counter() - start, json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        step = PEERS[options.run[0]](options.run[1])
        print(json.dumps([step(*batch) for batch in batches(options.batches)]))
        return
    file = str(runpy.run_path(str(EXAMPLE))["find_folder"]() / "model.safetensors")
    timed("nuvec", file, options.batches), timed("torch", file, 1)
    (own, losses), (other, wanted) = (timed(peer, file, options.batches) for peer in PEERS)
    np.testing.assert_allclose(losses, wanted, rtol=0.02)
    lengths = {tokens.shape[1] for tokens, _, _ in batches(options.batches)}
    print(f"{options.batches} batches of {len(lengths)} lengths, {min(lengths)} to {max(lengths)} tokens")
    print(
        f"nuvec {own:.1f} s, PyTorch {other:.1f} s, ratio {other / own:.2f}; loss {losses[0]:.3f} to {losses[-1]:.3f}"
    )


if __name__ == "__main__":
    main()
