"""A matmul computes its factors as it reads them and its users as it stores, with the bits of separate steps."""

import os
from functools import partial

import numpy as np
import pytest
from helpers import run_python
from test_matmul import assert_same_bits, normal, ordered_matmul

import nuvec as nv
from nuvec import nn

F32 = np.float32


def plan(f, *args):
    """The line that counts kernels, and those of the steps."""
    return nv.compile(f).explain(*args).split("\nkernels: ")[1].splitlines()


def temporaries(f, *args):
    return int(plan(f, *args)[0].split()[2])


def stored_as(dtype, shape):
    values = normal(shape, seed=5)
    return ((values * 40).astype(np.int32) if np.dtype(dtype).kind in "ib" else values).astype(dtype)


# One for each kernel: a few chains, tiles for one strip and for several, with ragged edges everywhere.
ROWS = [1, 3, 7, 101]


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("dtype", [nv.bfloat16, np.float16, np.int8, np.bool_, np.float64])
def test_a_weight_is_converted_as_it_is_read(dtype, rows):
    x, w = normal((rows, 531)), stored_as(dtype, (203, 531))
    expected = ordered_matmul(x, w.astype(F32).T)
    for f, weight in ((lambda x, w: x @ w.astype(F32).T, w), (lambda x, w: x @ w.astype(F32), w.T.copy())):
        assert temporaries(f, x, weight) == 0
        assert_same_bits(nv.compile(f)(x, weight), expected)


@pytest.mark.parametrize("columns", ROWS)
@pytest.mark.parametrize("dtype", [F32, np.float64])
def test_the_left_factor_too(columns, dtype):
    w, x = stored_as(np.int16, (203, 531)), normal((531, columns), dtype)
    expected = ordered_matmul(w.astype(dtype), x)
    for f, weight in ((lambda w, x: w.astype(dtype) @ x, w), (lambda w, x: w.T.astype(dtype) @ x, w.T.copy())):
        assert temporaries(f, weight, x) == 0
        assert_same_bits(nv.compile(f)(weight, x), expected)


@pytest.mark.parametrize("odd", ["none", "wide", "subnormal", "underflow", "overflow"])
@pytest.mark.parametrize("shape", [(101, 530, 203), (30, 290, 64)], ids=str)
def test_two_bfloat16_factors_keep_the_order_of_float32(shape, odd):
    """Some CPUs take two steps at once, and flush subnormals. The odd values are in one strip or panel alone."""
    (m, k, n), exact = shape, lambda x: x.astype(nv.bfloat16).astype(F32)
    x, w = exact(normal((m, k))), exact(normal((n, k)) * (normal((n, k), seed=1) > -1))
    if odd == "wide":
        x[-1, -1] = 1 + 2.0**-20
    elif odd == "subnormal":
        w[-1] = exact(w[-1] * 2.0**-130)
    elif odd != "none":
        x[3], w[5] = (values * 2.0 ** (-66 if odd == "underflow" else 63) for values in (x[3], w[5]))
    expected, narrow = np.nan_to_num(ordered_matmul(x, w.T)), w.astype(nv.bfloat16)
    for f, weight in ((lambda x, w: x @ w.astype(F32).T, narrow), (lambda x, w: x @ w.astype(F32), narrow.T.copy())):
        assert_same_bits(np.nan_to_num(np.asarray(nv.compile(f)(x, weight))), expected)


def dequantised(xp, words, scales, biases, bits):
    shifts = xp.arange(0, 32, bits).astype(np.uint32)
    levels = ((words[..., None] >> shifts) & np.uint32(2**bits - 1)).reshape(*scales.shape, -1).astype(F32)
    return (levels * scales.astype(F32)[..., None] + biases.astype(F32)[..., None]).reshape(len(words), -1)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("bits", "group"), [(4, 64), (8, 32)])
def test_packed_groups_are_dequantised_as_they_are_read(bits, group, rows):
    words = np.random.default_rng(0).integers(0, 2**32, (75, 576 * bits // 32), np.uint32)
    scales, biases = (normal((75, 576 // group), seed=seed).astype(np.float16) for seed in (1, 2))
    x, w = normal((rows, 576)), dequantised(np, words, scales, biases, bits)
    g = normal((rows, 75))
    for f, left, right in (
        (lambda x, *q: x @ dequantised(nv, *q, bits).T, x, w.T),
        (lambda g, *q: g @ dequantised(nv, *q, bits), g, w),
    ):
        assert temporaries(f, left, words, scales, biases) < w.nbytes // 4
        assert_same_bits(nv.compile(f)(left, words, scales, biases), ordered_matmul(left, right))


@pytest.mark.parametrize("rows", [1, 2, 40])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_gather_mm_copies_no_weights(rows, is_transposed):
    experts, x, picks = normal((5, 90, 90)), normal((6, rows, 90)), np.array([4, 0, -1, 2, 2, 1])

    def f(x, experts, picks):
        return nv.gather_mm(x, experts.mT if is_transposed else experts, rhs_indices=picks)

    assert temporaries(f, x, experts, picks) < experts[0].nbytes
    assert temporaries(lambda x, experts, picks: x @ experts[picks].mT, x, experts, picks) < experts[0].nbytes
    chosen = experts[picks].swapaxes(1, 2) if is_transposed else experts[picks]
    assert_same_bits(nv.compile(f)(x, experts, picks), ordered_matmul(x, chosen))
    with pytest.raises(IndexError):
        nv.eval(nv.compile(f)(x, experts, picks + 1))


@pytest.mark.parametrize("columns", [1, 50])
def test_rows_are_looked_up_as_they_are_read(columns):
    table, picks, w = normal((40, 300)), np.arange(77) * 7 % 40, normal((300, columns))
    f = lambda table, picks, w: table[picks] @ w  # noqa: E731
    assert temporaries(f, table, picks, w) < 1000
    assert_same_bits(nv.compile(f)(table, picks, w), ordered_matmul(table[picks], w))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 70, 1100), (1, 521, 1030), (3, 521, 1030), (1100, 70, 1), (1030, 521, 1), (40, 30, 10), (150, 600, 530)],
)
def test_bias_and_activation_are_applied_as_the_product_is_stored(m, k, n, is_transposed):
    x, w, b, residual = normal((m, k)), normal((k, n)), normal((n,)), normal((m, n), seed=3)

    def f(x, w, b, residual):
        return nn.relu(x @ (w.T if is_transposed else w) + b) + residual

    arguments = x, w.T.copy() if is_transposed else w, b, residual
    assert plan(f, *arguments)[0] == "1, with 0 bytes of temporaries"
    assert_same_bits(nv.compile(f)(*arguments), np.maximum(ordered_matmul(x, w) + b, 0) + residual)


def test_a_product_that_is_needed_elsewhere_is_stored_too():
    x, w, scale = normal((3, 2, 40, 30)), normal((3, 2, 30, 50)), normal((3, 1, 40, 1))
    f = lambda x, w, scale: (x @ w, (x @ w) * scale)  # noqa: E731
    assert plan(f, x, w, scale)[0].startswith("1,")
    product, scaled = nv.compile(f)(x, w, scale)
    assert_same_bits(product, ordered_matmul(x, w))
    assert_same_bits(scaled, ordered_matmul(x, w) * scale)


@pytest.mark.parametrize("dtype", [nv.bfloat16, np.float16])
@pytest.mark.parametrize("rows", ROWS)
def test_a_half_float_layer_rounds_where_its_ops_do(dtype, rows):
    layer, x = nn.Linear(300, 210, dtype=dtype), normal((rows, 300)).astype(dtype)
    w, b = np.asarray(layer.weight.astype(F32)), np.asarray(layer.bias)
    assert temporaries(layer, x) <= 4 * x.size + 64
    assert_same_bits(nv.compile(layer)(x), ordered_matmul(x.astype(F32), w.T).astype(dtype) + b)


def test_a_loop_s_carry_is_not_overwritten_while_a_matmul_reads_it():
    h, w = normal((200, 200)) / 4, normal((200, 200), seed=1) / 16
    expected = h
    for _ in range(3):
        expected = ordered_matmul(expected * F32(0.5), w) + expected
    f = nv.compile(lambda h, w: nv.fori_loop(0, 3, lambda _, h: (h * 0.5) @ w + h, h))
    assert_same_bits(f(h, w), expected)


def test_heads_of_a_converted_array_are_windows_of_its_rows():
    q, k = (normal((2, 70, 4, 32), seed=seed).astype(np.float16) for seed in (1, 2))
    f = lambda q, k: q.astype(F32).swapaxes(1, 2) @ k.astype(F32).transpose(0, 2, 3, 1)  # noqa: E731
    assert temporaries(f, q, k) == 0
    assert_same_bits(
        nv.compile(f)(q, k), ordered_matmul(q.astype(F32).swapaxes(1, 2), k.astype(F32).transpose(0, 2, 3, 1))
    )


def test_heads_of_any_width_are_read_within_their_array():
    source = """
        import numpy as np, nuvec as nv

        x = np.arange(128 * 320, dtype=np.float32).reshape(128, 320) % 7
        heads = lambda x: (x * 2).reshape(128, 16, 20).swapaxes(0, 1)
        for f, shape in ((lambda x, w: heads(x) @ w, (16, 20, 64)), (lambda x, w: w @ heads(x).mT, (16, 64, 20))):
            w = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 5
            print("from multiply" in nv.compile(f).explain(x, w), np.array_equal(nv.compile(f)(x, w), f(x, w)))
    """
    assert run_python(source, NUVEC_CHECKED="1") == "True True\n" * 2


def test_a_loop_reads_a_large_weight_in_its_own_dtype():
    x, q = normal((1, 600)), stored_as(np.int8, (600, 600))
    f = lambda x, q: nv.fori_loop(0, 2, lambda _, h: h @ (q.astype(F32) * 0.25).T, x)  # noqa: E731
    assert temporaries(f, x, q) < q.size // 10
    assert_same_bits(nv.compile(f)(x, q), ordered_matmul(ordered_matmul(x, q.T * F32(0.25)), q.T * F32(0.25)))


def random_product(rng):
    """A function of NumPy or nuvec and its arguments: factors of any dtype and order, perhaps gathered, and users."""
    m, n = (int(rng.choice([1, 2, 3, 5, 17, 33, 70, 130, 290])) for _ in range(2))
    k, batch = int(rng.choice([16, 37, 256, 300, 530, 800])), [(), (1,), (3,), (2, 2)][rng.integers(4)]
    dtype, arguments, factors = [F32, F32, np.float64][rng.integers(3)], [], []
    for shape in ((m, k), (k, n)):
        is_transposed, is_gathered, is_shared = rng.random(3) < (0.5, 0.3, 0.3)
        stored = stored_as(
            [dtype, np.float16, np.int8][rng.integers(3)], (*batch, *shape[:: -1 if is_transposed else 1])
        )
        arguments.append(stored.reshape(-1, *stored.shape[-2:])[0] if is_shared else stored)
        factors.append((is_transposed, rng.permutation(len(arguments[-1])) if is_gathered else slice(None)))
    arguments.append(normal([(n,), (m, 1), (*batch, m, n)][rng.integers(3)], dtype))
    result_dtype = [dtype, np.float16][rng.integers(2)]

    def f(multiply, a, b, c):
        a, b = (
            x[picks].swapaxes(-1, -2) if flips else x[picks] for x, (flips, picks) in zip((a, b), factors, strict=True)
        )
        return (multiply(a.astype(dtype), b.astype(dtype)) * dtype(2**-8) - c).astype(result_dtype)

    return f, arguments


@pytest.mark.parametrize("seed", range(int(os.environ.get("NUVEC_FUSED_PRODUCTS", 24))))
def test_random_products(seed):
    f, arguments = random_product(np.random.default_rng(seed))
    assert_same_bits(nv.compile(partial(f, nv.matmul))(*arguments), f(ordered_matmul, *arguments))


def test_a_factor_is_not_read_from_a_state_that_has_been_written_in_place():
    def step(state, x, y):
        old = state["table"].astype(F32)
        first = x @ old
        state["table"][3] = first[0].astype(np.float16)
        return y @ old

    x, y, table = normal((1, 400), seed=1), normal((1, 400), seed=2), normal((400, 400)).astype(np.float16)
    state, compiled = {"table": nv.array(table)}, nv.compile_mut(step)
    for _ in range(5):
        expected = ordered_matmul(y, table.astype(F32))
        table[3] = ordered_matmul(x / 64, table.astype(F32))[0]
        assert_same_bits(compiled(state, nv.array(x / 64), nv.array(y)), expected)


def test_a_failed_call_leaves_the_state_whole_if_a_product_picks_the_places_to_write():
    def step(state, x, w, scales, pick):
        product = x @ w
        scaled = product * scales[nv.cumsum(product[:4] < 1e30)[0] * pick]
        state["table"] = state["table"].at[product.astype(np.int64)].set(scaled, mode="clip")
        return scaled

    state, compiled = {"table": nv.arange(200_000.0)}, nv.compile_mut(step)
    x, w, scales = normal((4,)), normal((4, 70_000), seed=1) * 1000, normal((10,), seed=2)
    for _ in range(4):
        compiled(state, x, w, scales, nv.array(1))
    before = np.array(state["table"])
    with pytest.raises(IndexError):
        compiled(state, x * 50, w, scales, nv.array(50))
    assert_same_bits(state["table"], before)


def test_a_write_in_place_does_not_become_an_epilogue_that_passes_a_reader():
    def step(state, a, b):
        product = a @ b
        before = state["table"].sum(0)
        state["table"][:40] = product + 1
        return before

    a, b, compiled = nv.ones((40, 32)), nv.ones((32, 64)), nv.compile_mut(step)
    state = {"table": nv.zeros((4096, 64)).eval()}
    for scale, want in ((1, 0), (2, 40 * 33), (3, 40 * 65)):
        assert compiled(state, (a * scale).eval(), b).tolist() == [want] * 64
