"""Trains three models and checks that this machine gives the bits of the release: `python -m nuvec.reproduce`."""

from __future__ import annotations

import argparse
import hashlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import nuvec as nv
from nuvec import nn, optim
from nuvec._backends.cpu.target import target

Batch: TypeAlias = tuple[nv.Array, nv.Array]  # inputs and labels

# Sums here span several blocks, rows end in part of a vector, and most kernels are worth sharing between threads.
CLASSES, WIDTH = 40, 72
STEPS = 5
RELEASE_HASHES = {  # after STEPS steps. A change to any op's bits changes them, and belongs in the changelog
    "mlp": "55b9de96ad504e40e459013caacd5efe",
    "cnn": "9f6a47d4b23580eb834f237eb9a6e5d3",
    "transformer": "c3e8a5431619a9ec6c287ec3b033e6fc",
}


class Task(NamedTuple):
    new_model: Callable[[], nn.Module]
    new_batch: Callable[[], Batch]


def mlp() -> nn.Module:
    hidden = nn.Linear(300, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, WIDTH), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, CLASSES))


def cnn() -> nn.Module:
    first = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm(32), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(32, WIDTH, 3), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*first, *second, lambda x: nv.mean(x, (1, 2)), nn.Linear(WIDTH, CLASSES))


@nv.define
class Transformer(nn.Module):
    embedding: nn.Embedding
    positions: nn.SinusoidalPositionalEncoding
    encoder: nn.TransformerEncoder
    head: nn.Linear

    def __call__(self, tokens: nv.Array) -> nv.Array:
        x = self.embedding(tokens) + self.positions(nv.arange(tokens.shape[1]))
        return self.head(self.encoder(x, "causal"))


def transformer() -> nn.Module:
    encoder = nn.TransformerEncoder(1, WIDTH, 3, dropout=0.1, activation=nn.gelu, bias=True)
    positions = nn.SinusoidalPositionalEncoding(WIDTH)
    return Transformer(nn.Embedding(CLASSES, WIDTH), positions, encoder, nn.Linear(WIDTH, CLASSES))


def noisy_labels(count: int, *shape: int) -> Batch:
    """Noise around a level that depends on the label."""
    labels = nv.random.randint(0, CLASSES, (count,))
    levels = labels.reshape(count, *[1] * len(shape)) / 10 - 2
    return levels + nv.random.normal((count, *shape)), labels


def tokens_and_successors() -> Batch:
    tokens = nv.random.randint(0, CLASSES, (8, 36))
    return tokens, (tokens + 1) % CLASSES


TASKS = {
    "mlp": Task(mlp, lambda: noisy_labels(288, 300)),
    "cnn": Task(cnn, lambda: noisy_labels(16, 14, 14, 3)),
    "transformer": Task(transformer, tokens_and_successors),
}


def train(task: Task, steps: int, *, compiled: bool) -> tuple[str, float]:
    """The hash of every loss, the final model and the optimizer, and the last loss."""

    def step(state: tuple[Any, optim.Optimizer]) -> Any:
        model, opt = state
        inputs, labels = task.new_batch()
        loss, grads = nv.value_and_grad(lambda m: nn.losses.cross_entropy(m(inputs), labels))(model)
        opt.update(model, grads)
        return loss

    nv.random.seed(0)
    model, opt = task.new_model(), optim.Adam(optim.cosine_decay(3e-3, 100, 3e-4))
    opt.init(model)
    run = nv.compile_mut(step) if compiled else step
    losses = [run((model, opt)).eval() for _ in range(steps)]
    digest = hashlib.sha256()
    for leaf in nv.tree.leaves((losses, model, opt)):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()[:32], float(losses[-1])


def report(steps: int, *, compiled: bool) -> dict[str, str]:
    """The hashes go to standard output, and the settings to standard error, so that two outputs can be compared."""
    device = nv.default_device()
    place = f"{target().triple} ({target().cpu}), threads: {nv.get_num_threads()}" if device is nv.cpu() else device
    print(f"{'compiled' if compiled else 'uncompiled'} on {place}", file=sys.stderr)
    print(f"nuvec {nv.__version__}, steps: {steps}")
    overall, hashes = hashlib.sha256(), {}
    for name, task in TASKS.items():
        digest, loss = train(task, steps, compiled=compiled)
        overall.update(digest.encode())
        hashes[name] = digest
        print(f"{name:12} {digest}  loss {loss:.6f}", flush=True)
    print(f"{'overall':12} {overall.hexdigest()[:32]}")
    return hashes


def compare_with_release(hashes: dict[str, str]) -> None:
    if wrong := [f"{name} should give {wanted}" for name, wanted in RELEASE_HASHES.items() if hashes[name] != wanted]:
        sys.exit(f"DIFFERENT from the release: {', '.join(wrong)}. `python -m nuvec` describes this machine.")
    print("These are the release's own hashes.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m nuvec.reproduce",
        description="Train an MLP, a CNN and a transformer, and compare their hashes with those of the release.",
    )
    parser.add_argument(
        "--steps", type=int, default=STEPS, help=f"for each model; the release has hashes for the default, {STEPS}"
    )
    parser.add_argument("--uncompiled", action="store_true", help="run op by op")
    parser.add_argument("--threads", type=int, help="CPU threads (default: one for each core)")
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu", help="where to train (default: cpu)")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        if options.threads is not None:
            nv.set_num_threads(options.threads)
        with nv.stream(nv.gpu() if options.device == "gpu" else nv.cpu()):
            hashes = report(options.steps, compiled=not options.uncompiled)
    except nv.Error as error:
        sys.exit(str(error))
    if options.steps == STEPS:
        compare_with_release(hashes)


if __name__ == "__main__":
    main()
