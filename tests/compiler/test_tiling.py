"""Tiles change no bit. The reference is uncompiled ops, which run one by one, or a plan without tiles."""

import re
from functools import partial

import numpy as np
import pytest
from helpers import assert_same, noise

import nuvec as nv
from nuvec import nn
from nuvec._backends.cpu.program import CpuProgram
from nuvec._compiler import planner
from nuvec._compiler.language import Repeat
from nuvec._core.graph.tape import trace


def tasks_and_bytes(f, *args):
    """The size of the first loop of tasks, and the memory for temporaries."""
    text = nv.compile(f).explain(*args)
    tasks = re.search(r"(\d+) independent tasks", text)
    return int(tasks[1]) if tasks else 0, int(re.search(r"(\d+) bytes of temporaries", text)[1])


def causal(q, k, v):
    rows, columns = nv.arange(q.shape[-2]), nv.arange(k.shape[-2])
    return nv.softmax(nv.where(rows[:, None] >= columns, q @ k.mT * 0.25, -np.inf)) @ v


def inputs(batch, queries, keys, kv_batch=None, dtype=np.float32):
    shapes = [(*batch, queries, 16), (*(kv_batch or batch), keys, 16), (*(kv_batch or batch), keys, 8)]
    return [noise(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("args", "tasks"),
    [
        (((), 1024, 300), 16),
        (((), 1009, 300), 15),  # rows are padded
        (((2, 3), 256, 256), 24),
        (((211,), 40, 40), 20),  # the batch is padded
        (((2, 4), 120, 300, (2, 1)), 8),
        (((8,), 120, 300, (1,)), 8),  # one tall product
        (((8,), 120, 300, None, nv.bfloat16), 8),
    ],
)
def test_attention_from_basic_ops_is_tiled(args, tasks):
    q, k, v = inputs(*args)
    assert tasks_and_bytes(causal, q, k, v)[0] == tasks
    assert_same(nv.compile(causal)(q, k, v), causal(q, k, v))


def test_neither_the_scores_nor_the_mask_are_stored_whole():
    args = [nv.zeros((4, 8192, 16))] * 3
    assert tasks_and_bytes(causal, *args)[1] < 8192**2 / 10

    def layers(q, k, v):
        return nv.fori_loop(0, 3, lambda _, x: causal(x, k, v), q)

    assert tasks_and_bytes(layers, *args)[1] < 4 * 8192**2 * 4 / 10  # a loop hoists its mask


@pytest.mark.parametrize(
    ("f", "tasks"),
    [
        (lambda s, v: nv.softmax(s, -2) @ v, 4),
        (lambda s, v: nv.softmax(s, 0) @ v, 4),  # by rows alone
        (lambda s, v: (s + s.mT) @ v, 4),
        (lambda s, v: (s - s.max()) @ v, 0),
        (lambda s, v: (s[::-1] + s) @ v, 4),
        (lambda s, v: (s[::-1, ::-1] + s) @ v, 0),
        (lambda s, v: nv.cumsum(s, axis=1) @ v, 0),
        (lambda s, v: s.reshape(2, 512, 256).max(1), 0),
        (lambda s, v: (s.mT @ v, nv.concatenate([s, s * s], -1).sum(-1), s[:, 5]), 4),
        (lambda s, v: (s @ v, s), 0),
    ],
)
def test_only_independent_axes_are_cut(f, tasks):
    def chain(q, k, v):
        return f(q @ k.mT, v)

    args = inputs((4,), 256, 256)
    assert tasks_and_bytes(chain, *args)[0] == tasks
    assert_same(nv.compile(chain)(*args), chain(*args))


def test_a_chain_needs_no_inputs():
    assert_same(nv.compile(lambda: (nv.ones((1024, 8)) @ nv.ones((8, 512))).sum(1))(), nv.full((1024,), 4096.0))


def test_a_loop_s_largest_product_may_be_in_a_branch():
    def f(x, w):
        return nv.fori_loop(0, 3, lambda i, h: nv.cond(i > 0, lambda h: nv.tanh(h @ w), lambda h: h, h), x)

    x, w = noise(8, 128, 128), noise(8, 128, 128, seed=1)
    assert_same(nv.compile(f)(x, w), nv.tanh(nv.tanh(x @ w) @ w))


def two_layers(x, w):
    for _ in range(2):
        x = nv.tanh(causal(x, x @ w, x * 2) @ w + x.mean(-2, keepdims=True))
    return x.square().sum()


@pytest.mark.parametrize("shape", [(1500, 16), (4, 768, 16)])
def test_the_gradient_of_attention_from_basic_ops_stores_no_scores(shape):
    gradient, w = nv.value_and_grad(two_layers, (0, 1)), noise(16, 16, seed=1)
    assert_same(nv.compile(gradient)(noise(*shape), w), gradient(noise(*shape), w))
    assert tasks_and_bytes(gradient, nv.zeros((*shape[:-2], 16384, 16)), w)[1] < 16384**2 * 4 / 8


def test_a_checkpoints_backward_pass_is_tiled_too():
    gradient = nv.grad(lambda args: nv.sin(nv.checkpoint(causal)(*args)).sum())
    args = inputs((16,), 256, 256)
    assert tasks_and_bytes(gradient, args)[1] < 16 * 256 * 256 * 4
    assert_same(nv.compile(gradient)(args), gradient(args))


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_the_loops_of_attention_with_dropout_run_by_heads_forward_and_backward(kv_heads, monkeypatch):
    def both(nodes):
        result, pull_back = nv.vjp(
            partial(nn.scaled_dot_product_attention, mask="causal", dropout=0.1), *map(nv.Array._of, nodes)
        )
        return [x._read() for x in (result, *pull_back(nv.sin(result)))]

    args = inputs((2, 4), 300, 300, (2, kv_heads))
    tape = trace("test", [x._type for x in args], both).tape
    tiled = planner.make_plan(tape)
    assert [step.tasks for step in tiled.steps if isinstance(step, Repeat)] == [8, 2 * kv_heads]
    monkeypatch.setattr(planner, "tile_chains", lambda tape: tape)
    got, want = (CpuProgram(plan).run(list(map(np.asarray, args))) for plan in (tiled, planner.make_plan(tape)))
    assert_same(list(map(nv.array, got)), list(map(nv.array, want)))


def test_a_prompt_does_not_copy_the_cache():
    def prompt(cache, x):
        return nn.scaled_dot_product_attention(x, x, x, mask="causal", cache=cache)

    x, step = noise(1, 4, 300, 16), nv.compile_mut(prompt)
    text = step.explain(nn.KVCache(1, 4, 1 << 16, 16), x)
    assert int(re.search(r"(\d+) bytes of temp", text)[1]) < (1 << 16) * 16 * 4
    assert_same(step(nn.KVCache(1, 4, 1 << 16, 16), x), prompt(None, x))


def test_a_bad_index_in_a_chain_is_still_reported():
    f = nv.compile(lambda q, k, places: nv.take_along_axis(nv.exp(q @ k.mT), places, -1))
    q, k, _ = inputs((4,), 256, 256)
    with pytest.raises(IndexError, match="256"):
        f(q, k, nv.full((4, 256, 1), 256))


@pytest.mark.parametrize("seed", range(6))
def test_random_chains(seed):
    rng = np.random.default_rng(seed)
    steps = [
        lambda s: s - s.max(-1, keepdims=True),
        lambda s: s * s.sum(-2, keepdims=True),
        lambda s: s + s.sum(0),
        lambda s: s.swapaxes(0, 1),
        lambda s: s.mT,
        lambda s: s.reshape(-1, s.shape[-1]).reshape(s.shape) + nv.arange(s.shape[-2])[:, None],
        lambda s: s.reshape(s.shape[1], s.shape[0], *s.shape[2:]),
        lambda s: s[..., 1:],
        lambda s: s * nv.arange(len(s))[:, None, None, None],
    ]
    chosen = [steps[number] for number in rng.integers(0, len(steps), 4)]

    def chain(q, k, _):
        s = q @ k.mT
        for step in chosen:
            s = step(s)
        return s.sum(-1)

    args = inputs(tuple(rng.integers(3, 7, 2)), *rng.integers(180, 300, 2))
    assert_same(nv.compile(chain)(*args), chain(*args))
