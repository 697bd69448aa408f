"""Trains a classifier on scikit-learn's handwritten digits: `python -m nuvec.demo`."""

from __future__ import annotations

import argparse
import copy
import importlib.util
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

import nuvec as nv
from nuvec import nn, optim

Data: TypeAlias = tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]  # images and labels
State: TypeAlias = tuple[nn.Sequential, optim.Optimizer]

BATCH_SIZE = 32
HELD_OUT = 360
TIMING_SECONDS = 0.5


def load_digits(shuffler: np.random.Generator) -> tuple[Data, Data]:
    """The training set and the held-out set, with pixels from 0 to 1."""
    from sklearn import datasets

    pixels, labels = datasets.load_digits(return_X_y=True)
    images, order = (pixels / 16).astype(np.float32), shuffler.permutation(len(labels))
    kept, held = order[HELD_OUT:], order[:HELD_OUT]
    return (images[kept], labels[kept]), (images[held], labels[held])


def batches(data: Data, shuffler: np.random.Generator) -> Iterator[Data]:
    """One epoch. All batches have one size, so the step is traced once."""
    images, labels = data
    order = shuffler.permutation(len(labels))
    for start in range(0, len(order) - BATCH_SIZE + 1, BATCH_SIZE):
        rows = order[start : start + BATCH_SIZE]
        yield images[rows], labels[rows]


def new_state(total_steps: int) -> State:
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    opt = optim.Adam(optim.cosine_decay(1e-2, total_steps))
    opt.init(model)
    return model, opt


def train_step(state: State, images: Any, labels: Any) -> Any:
    model, opt = state
    loss, grads = nv.value_and_grad(lambda m: nn.losses.cross_entropy(m(images), labels, label_smoothing=0.1))(model)
    opt.update(model, grads)
    return loss


def accuracy(model: nn.Sequential, data: Data) -> float:
    images, labels = data
    return float(nv.mean(nv.argmax(model(images), axis=-1) == labels))


def steps_per_second(step: Callable[..., Any], state: State, epoch: Sequence[Data]) -> float:
    """Of whole steps on a copy of the state, each one evaluated, after a few that compile the kernels."""
    state, source = copy.deepcopy(state), itertools.cycle(epoch)
    is_lazy = step is train_step

    def run(count: int) -> None:
        for images, labels in itertools.islice(source, count):
            loss = step(state, images, labels)
            if is_lazy:
                nv.eval(loss, state)

    run(3)
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < TIMING_SECONDS:
        run(10)
        steps += 10
    return steps / elapsed


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m nuvec.demo", description="Train a classifier on 8 x 8 digits.")
    parser.add_argument("--epochs", type=int, default=60, help="passes over the training set (default: 60)")
    parser.add_argument("--seed", type=int, default=0, help="for the split, the order and the weights (default: 0)")
    options = parser.parse_args(argv)
    if options.epochs < 1 or options.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0")
    if not all(map(importlib.util.find_spec, ("sklearn", "tqdm"))):
        sys.exit("The demo needs nuvec's `demo` extra. Install its packages with: pip install scikit-learn tqdm")
    from tqdm import tqdm

    nv.random.seed(options.seed)
    shuffler = np.random.default_rng(options.seed)
    training, held_out = load_digits(shuffler)
    total_steps = options.epochs * (len(training[1]) // BATCH_SIZE)
    state, step = new_state(total_steps), nv.compile_mut(train_step)

    print("The first run compiles the kernels, which takes some seconds. Later runs load them.", file=sys.stderr)
    with tqdm(total=total_steps, desc="training", unit="step") as bar:
        for _ in range(options.epochs):
            for images, labels in batches(training, shuffler):
                loss = step(state, images, labels)
                bar.update()
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
    print(f"held-out accuracy: {accuracy(state[0], held_out):.1%} of {HELD_OUT} digits")

    epoch = list(batches(training, shuffler))
    compiled, uncompiled = (steps_per_second(f, state, epoch) for f in (step, train_step))
    print(f"compiled:   {compiled:9,.0f} steps per second")
    print(f"uncompiled: {uncompiled:9,.0f} steps per second")


if __name__ == "__main__":
    main()
