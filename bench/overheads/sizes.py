"""A transformer's training step with `shapeless=True`: on shapes never seen, on seen ones, and without the flag."""

import copy
import time

import numpy as np

import nuvec as nv
from nuvec import nn, optim
from nuvec._frontend.transforms.compiling.compiled import without_retrace_warning

WORDS, LENGTHS, BATCHES = 500, range(20, 120), (4, 8, 16)
_UNSEEN, _BESIDE, _REPEATS = 60, 12, 9


def _step(state, tokens):
    def loss(model):
        words, places, encoder = model
        x = words(tokens[:, :-1]) + places(nv.arange(tokens.shape[1] - 1))
        return nn.losses.cross_entropy(words.as_linear(encoder(x, "causal")), tokens[:, 1:])

    value, grads = nv.value_and_grad(loss)(state[0])
    state[1].update(state[0], grads)
    return value


def _timed(step, state, shape):
    tokens = nv.array(np.random.default_rng(shape).integers(WORDS, size=shape))
    nv.random.seed(0)
    start = time.perf_counter()
    loss = step(state, tokens)
    return time.perf_counter() - start, loss.item()


def _row(width):
    rng = np.random.default_rng(0)
    model = [nn.Embedding(WORDS, width), nn.Embedding(128, width), nn.TransformerEncoder(2, width, 4, dropout=0.1)]
    state, step = (model, optim.AdamW(1e-3)), nv.compile_mut(_step, shapeless=True)
    state[1].init(model)
    first = [(int(rng.choice(BATCHES)), int(length)) for length in rng.permutation(LENGTHS)]
    for shape in first:
        _timed(step, state, shape)
    others = [(batch, length) for batch in range(BATCHES[0], BATCHES[-1] + 1) for length in LENGTHS]
    new = [shape for shape in map(tuple, rng.permutation(others).tolist()) if shape not in first][:_UNSEEN]
    unseen, seen, beside = [], [], []
    for shape in new:
        unseen.append(_timed(step, state, shape)[0])
        seen.append(np.median([_timed(step, state, shape)[0] for _ in range(3)]))
    plain, twin = without_retrace_warning(nv.compile_mut(_step)), copy.deepcopy(state)
    for shape in new[:_BESIDE]:
        turns = np.array([(_timed(step, state, shape), _timed(plain, twin, shape)) for _ in range(_REPEATS)])
        assert np.array_equal(*turns[..., 1].T), "the losses differ"
        beside.append(np.divide(*np.median(turns[2:, :, 0], 0)))
    ratios = (f"{np.median(x):.2f} ({np.quantile(x, 0.9):.2f})" for x in (np.divide(unseen, seen), beside))
    steps = f"{min(seen) * 1e3:.1f} to {max(seen) * 1e3:.0f}"
    return f"| 2 layers of {width} | {step.cache_info().misses} | {steps} | {' | '.join(ratios)} |"


def table():
    yield "| Transformer step | Traces | A step, ms | Unseen over seen | Seen over without the flag |"
    yield "|---|---:|---:|---:|---:|"
    yield from map(_row, (64, 128, 256))
