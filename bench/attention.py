"""Attention beside PyTorch's `scaled_dot_product_attention`: `python -m bench.attention [word ...]`.

Each library's best time over interleaved rounds, in float32, with the results checked equal. The words pick cases.
"""

import sys
from time import perf_counter, sleep
from typing import NamedTuple

import numpy as np
import torch

import nuvec as nv
from nuvec import nn

ROUNDS, SECONDS_PER_ROUND = 4, 0.1
SETTLE_SECONDS = 0.02  # until the other library's threads have stopped spinning
CACHE_CAPACITY = 2048


class Case(NamedTuple):
    kind: str  # "fused", "plain" (written from basic ops), "gradient" (of the fused op), or "decode" (one token)
    shape: tuple[int, int, int, int]  # batch, heads, tokens, dims
    causal: bool


CASES = [
    Case("fused", (1, 12, 1024, 64), True),
    Case("fused", (1, 12, 1024, 64), False),
    Case("fused", (1, 4, 2048, 128), True),
    Case("fused", (4, 4, 256, 64), True),
    Case("fused", (1, 12, 128, 32), False),
    Case("fused", (1, 4, 32, 32), True),
    Case("plain", (1, 12, 1024, 64), False),
    Case("plain", (1, 1, 4096, 64), False),
    Case("plain", (8, 12, 197, 64), False),
    Case("gradient", (1, 12, 1024, 64), True),
    Case("gradient", (4, 4, 256, 64), True),
    Case("decode", (1, 12, 100, 64), True),
    Case("decode", (1, 12, 1000, 64), True),
]


def with_nuvec(case, data):
    q, k, v, cotangent = map(nv.array, data)

    def fused(q, k, v):
        return [nn.scaled_dot_product_attention(q, k, v, causal=case.causal)]

    def plain(q, k, v):
        return [nv.softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v]

    def gradient(q, k, v):
        return nv.grad(lambda inputs: (fused(*inputs)[0] * cotangent).sum())((q, k, v))

    def decode(cache, q, k, v):
        result = nn.scaled_dot_product_attention(q, k, v, causal=True, cache=cache)
        cache.offset -= 1
        return [result]

    if case.kind != "decode":
        compiled = nv.compile({"fused": fused, "plain": plain, "gradient": gradient}[case.kind])
        return lambda: compiled(q, k, v)
    cache, step = nn.KVCache(*case.shape[:2], CACHE_CAPACITY, case.shape[3]), nv.compile_mut(decode)
    cache.append(k[:, :, :-1], v[:, :, :-1])
    last = [nv.array(x[:, :, -1:]) for x in data[:3]]
    return lambda: step(cache, *last)


def with_torch(case, data):
    q, k, v, cotangent = map(torch.from_numpy, data)
    attention = torch.nn.functional.scaled_dot_product_attention
    if case.kind == "gradient":
        inputs = [x.requires_grad_() for x in (q, k, v)]
        return lambda: torch.autograd.grad(attention(*inputs, is_causal=case.causal), inputs, cotangent)
    if case.kind == "decode":
        last = q[:, :, -1:].contiguous()
        return lambda: [attention(last, k, v)]
    return lambda: [attention(q, k, v, is_causal=case.causal)]


def best_time(run):
    sleep(SETTLE_SECONDS)
    times = []
    while sum(times) < SECONDS_PER_ROUND:
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return min(times)


def main(words):
    for case in CASES:
        name = f"{case.kind} {'x'.join(map(str, case.shape))} {'causal' if case.causal else 'unmasked'}"
        if not all(word in name for word in words):
            continue
        data = np.random.default_rng(0).standard_normal((4, *case.shape), np.float32)
        runs = [with_nuvec(case, data), with_torch(case, data)]
        for ours, theirs in zip(*(run() for run in runs), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5)
        ours, theirs = np.min([[best_time(run) for run in runs] for _ in range(ROUNDS)], 0)
        print(f"{name}: {ours * 1e3:.3f} ms; PyTorch {theirs * 1e3:.3f} ms, {theirs / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
