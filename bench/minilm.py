"""Fine-tunes MiniLM on batches that are each padded to their longest text, timed from the start of the process.

    python -m bench.minilm [--batches 100]

It needs the `bench` and `models` extras. Each peer first runs untimed, which fills the kernel cache and the disk's.
PyTorch is eager, with its fused attention and AdamW, and does not pay for importing `transformers`. The texts are
seeded random tokens of about a sentence's length. There is no dropout, so that the losses can be compared.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

MODEL, LAYERS, HEADS, EPS = "sentence-transformers/all-MiniLM-L6-v2", 6, 12, 1e-12
BATCH, CLASSES, RATE = 16, 4, 2e-5


def batches(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        lengths = np.clip(rng.lognormal(3, 0.45, BATCH), 4, 128).astype(int)
        mask, labels = np.arange(lengths.max()) < lengths[:, None], rng.integers(CLASSES, size=BATCH)
        yield (rng.integers(1000, 2000, mask.shape) + 1000 * labels[:, None]) * mask, mask, labels


def logits(ops, weights, tokens, mask):
    """BERT, with a mean over the tokens and a linear head."""

    def linear(name, x):
        return ops.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name, x):
        return ops.layer_norm(x, weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"])

    words, places, kinds = (weights[f"embeddings.{x}_embeddings.weight"] for x in ("word", "position", "token_type"))
    x = norm("embeddings", ops.embed(words, tokens) + places[: tokens.shape[1]] + kinds[0])
    for at in (f"encoder.layer.{number}" for number in range(LAYERS)):
        q, k, v = (
            linear(f"{at}.attention.self.{part}", x).reshape(*tokens.shape, HEADS, -1).swapaxes(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = ops.attend(q, k, v, mask[:, None, None]).swapaxes(1, 2).reshape(x.shape)
        x = norm(f"{at}.attention.output", x + linear(f"{at}.attention.output.dense", mixed))
        x = norm(f"{at}.output", x + linear(f"{at}.output.dense", ops.gelu(linear(f"{at}.intermediate.dense", x))))
    return linear("head", (x * mask[..., None]).sum(1) / mask.sum(1)[:, None])


def initial_weights(file):
    from safetensors.numpy import load_file

    weights = {name: x for name, x in load_file(file).items() if x.dtype == np.float32 and "pooler" not in name}
    head = np.random.default_rng(1).normal(0, 0.02, (CLASSES, weights["embeddings.LayerNorm.bias"].size))
    return weights | {"head.weight": head.astype(np.float32), "head.bias": np.zeros(CLASSES, np.float32)}


def with_nuvec(file):
    import nuvec as nv
    from nuvec import nn, optim

    class Ops:
        gelu = nn.gelu

        def embed(table, tokens):
            return table[tokens]

        def linear(x, weight, bias):
            return x @ weight.T + bias

        def layer_norm(x, weight, bias):
            return nv.fast.layer_norm(x, weight, bias, EPS)

        def attend(q, k, v, mask):
            return nn.scaled_dot_product_attention(q, k, v, mask=mask)

    @nv.compile_mut(shapeless=True)
    def step(state, tokens, mask, labels):
        loss, grads = nv.value_and_grad(lambda w: nn.losses.cross_entropy(logits(Ops, w, tokens, mask), labels))(
            state[0]
        )
        state[1].update(state[0], grads)
        return loss

    state = {name: nv.Param(nv.array(x)) for name, x in initial_weights(file).items()}, optim.AdamW(RATE)
    state[1].init(state[0])
    return lambda *batch: step(state, *batch).item()


def with_torch(file):
    import torch
    from torch.nn import functional

    class Ops:
        gelu, linear, attend = functional.gelu, functional.linear, functional.scaled_dot_product_attention

        def embed(table, tokens):
            return functional.embedding(tokens, table)

        def layer_norm(x, weight, bias):
            return functional.layer_norm(x, weight.shape, weight, bias, EPS)

    weights = {name: torch.tensor(x, requires_grad=True) for name, x in initial_weights(file).items()}
    optimizer = torch.optim.AdamW(weights.values(), RATE, fused=True)

    def step(*batch):
        tokens, mask, labels = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        (loss := functional.cross_entropy(logits(Ops, weights, tokens, mask), labels)).backward()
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
    from huggingface_hub import hf_hub_download

    file = hf_hub_download(MODEL, "model.safetensors")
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
