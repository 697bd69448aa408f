"""The compiler changes no bit, whatever it fuses, and fuses what it should."""

import re

import numpy as np
import pytest
from helpers import assert_same, noise, sum_in_documented_order, temporary_bytes

import nuvec as nv


@pytest.mark.parametrize("length", [2, 3, 15, 16, 17, 33, 63, 64, 65, 130, 1000, 4096, 4097, 9000])
def test_sums_follow_one_order_along_rows_columns_and_in_loops(length):
    x = np.asarray(noise(300 if length < 200 else 5, length))
    want = nv.array(sum_in_documented_order(x))
    assert_same(nv.sum(x, 1), want)
    assert_same(nv.sum(x.T.copy(), 0), want)
    assert_same(nv.compile(lambda x: x.T.sum(0))(x), want)
    assert_same(nv.scan(lambda _, row: (None, row.sum()), None, x)[1], want)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.float32, np.float64])
def test_stepped_reversed_and_transposed_reads(dtype):
    x = (np.random.default_rng(0).integers(0, 200, (531, 64)) % (2 if dtype is np.bool_ else 200)).astype(dtype)

    def f(x):
        return [*(x[:, start::step] * x[0, 1] for start in (1, 60) for step in (-1, 2, 3, 4, 5)), x.T * x[0, 1]]

    assert_same(nv.compile(f)(x), [nv.array(y) for y in f(x)])


def count_kernels(f, *args):
    return int(re.search(r"kernels: (\d+)", nv.compile(f).explain(*args))[1])


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * nv.rsqrt(x.var(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: nv.tanh(x * 2 + 1) * x,
        lambda x: (nv.exp(x).T[::2] + 1).reshape(5, 10, 50),
        lambda x: (nv.exp(x), nv.exp(x) * 2, x + 1),
        lambda x: (x * x).sum(0),
        nv.softmax,
        layer_norm,
        lambda x: layer_norm(x.reshape(5, 10, 100)).reshape(50, 100) * 2,
        nv.grad(lambda x: nv.logsumexp(x, -1).sum()),
        lambda x: x.argmax(-1),
    ],
)
def test_these_are_one_kernel(f):
    assert count_kernels(f, noise(50, 100)) == 1


def test_dead_code_and_common_subexpressions_are_removed():
    def f(x):
        nv.sin(x @ x)
        return nv.exp(x @ x.T) + nv.exp(x @ x.T)

    tape = nv.compile(f).explain(noise(20, 20)).split("kernels:")[0]
    assert (tape.count("matmul("), tape.count("exp("), tape.count("sin(")) == (1, 1, 0)


def test_the_arena_reuses_dead_buffers():
    def chain(x):
        for _ in range(20):
            x = nv.tanh(x @ x)
        return x

    assert temporary_bytes(chain, noise(64, 64)) <= 2 * 64 * 64 * 4


def test_a_carry_is_updated_in_place():
    def fill(x):
        return nv.fori_loop(1, 1000, lambda i, x: x.at[i].set(x[i - 1] + 1), x)

    assert temporary_bytes(fill, nv.zeros(1000)) < 1000
    assert nv.compile(fill)(nv.zeros(1000)).tolist() == list(range(1000))


def test_a_loop_on_a_few_scalars_and_its_gradient_are_a_kernel_each():
    def final(rate):
        def step(y, _):
            return y + 0.01 * nv.stack([y[1], -rate * y[0]]), None

        return nv.scan(step, nv.ones(2), length=500)[0][0]

    text = nv.compile(nv.grad(final)).explain(nv.array(2.0))
    assert "repeat" not in text
    assert len(re.findall("scalar over .*loop", text)) == 2
