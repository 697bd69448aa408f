"""Quantised weights: the layout, and the two ways in which they are multiplied."""

import numpy as np
import pytest
from helpers import assert_same, close, noise, temporary_bytes
from op_table.quantization import dequantized, words

import nuvec as nv
from nuvec._backends.cpu.kernels.quantized import plan

F32, F64 = np.float32, np.float64


def weights(*shape, group_size, bits, dtype):
    *rows, length = shape
    scales, biases = (noise(*rows, length // group_size, seed=seed).astype(dtype) for seed in (1, 2))
    return words(*rows, length * bits // 32), (scales / 2**bits).astype(dtype), biases


def exact(w, scales, biases, *layout):
    return dequantized(w, scales.astype(F64), biases.astype(F64), *layout)


def in_documented_order(x, w, scales, biases, group_size, bits):
    """A product of two float32 is exact in float64, and rounding a sum twice almost never shows in a half float."""
    groups = x.astype(F32).reshape(len(x), -1, group_size)
    largest = abs(groups).max(-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        integers = np.nan_to_num(np.rint(groups / largest * F32(32767))).astype(F64)
    levels = exact(w, np.ones_like(scales), np.zeros_like(scales), group_size, bits).reshape(len(w), -1, group_size)
    total = np.zeros((len(x), len(w)), F32)
    for group, (scale, bias) in enumerate(zip(scales.T.astype(F64), biases.T.astype(F32), strict=True)):
        dots, sums = (integers[:, group] @ levels[:, group].T).astype(F32), integers[:, group].sum(-1, keepdims=True)
        term = (dots * scale + bias * sums.astype(F32)).astype(F32)
        total = (term * (largest[:, group] / F32(32767)).astype(F64) + total).astype(F32)
    return total.astype(x.dtype)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_each_weight_goes_to_its_nearest_level(bits):
    w = noise(3, 128)
    w[0, :64], w[0, 64:], w[1] = 0, 3, abs(w[1]) + 5
    packed, scales, biases = map(np.asarray, nv.quantize(w, bits=bits))
    levels = scales[..., None] * np.arange(2**bits) + biases[..., None]
    least = abs(w.reshape(3, 2, 64, 1) - levels[:, :, None]).min(-1).reshape(w.shape)
    assert (abs(exact(packed, scales, biases, 64, bits) - w) <= least + 1e-6).all()
    assert least.max() <= np.ptp(w[2]) / (2**bits - 1)
    close(nv.dequantize(packed, scales, biases, bits=bits), exact(packed, scales, biases, 64, bits), 1e-6)


@pytest.mark.parametrize(
    ("group_size", "bits", "dtype"), [(32, 4, nv.float16), (64, 8, nv.bfloat16), (128, 4, nv.bfloat16)]
)
def test_half_floats_are_multiplied_as_integers(group_size, bits, dtype):
    for m, n, groups in [(1, 3, 1), (5, 37, 11), (13, 64, 8), (203, 17, 90)]:
        x = noise(m, groups * group_size).astype(dtype)
        x[0, :group_size] *= groups == 1
        parts = weights(n, x.shape[1], group_size=group_size, bits=bits, dtype=dtype)
        got = nv.quantized_matmul(x, *parts, group_size=group_size, bits=bits)
        assert_same(got, in_documented_order(x, *parts, group_size, bits))
        want = x.astype(F64) @ exact(*parts, group_size, bits).T
        close(got.astype(F64), want, 2.0**-8 if dtype is nv.bfloat16 else 2.0**-11, 1e-4 * abs(want).max())
        assert_same(nv.quantized_matmul(x[-1], *parts, group_size=group_size, bits=bits), got[-1])


@pytest.mark.parametrize(("lanes", "bits"), [(4, 8), (16, 4)])
def test_other_vector_widths_keep_the_bits(monkeypatch, lanes, bits):
    monkeypatch.setattr(plan, "integer_lanes", lambda: lanes)
    parts = weights(35, 448, group_size=64, bits=bits, dtype=nv.float16)
    for x in (noise(m, 448).astype(nv.float16) for m in (2, 7)):
        got = nv.compile(lambda *args: nv.quantized_matmul(*args, bits=bits))(x, *parts)
        assert_same(got, in_documented_order(x, *parts, 64, bits))


def test_the_largest_sums_do_not_overflow():
    packed, one = np.full((9, 32), 2**32 - 1, np.uint32), np.ones((9, 1), nv.bfloat16)
    for rows in (1, 7):
        got = nv.quantized_matmul(-np.ones((rows, 128), nv.bfloat16), packed, one, one, group_size=128, bits=8)
        assert (np.asarray(got) == -128 * 256).all()


def test_a_term_that_overflows_gives_no_false_infinity():
    x, huge = np.full((1, 64), 1e-30, nv.bfloat16), np.full((1, 1), 1e36, nv.bfloat16)
    assert np.isnan(nv.quantized_matmul(x, words(1, 8), huge, huge).item())


def test_a_row_that_is_not_finite_spoils_only_itself():
    x, parts = noise(3, 64).astype(nv.float16), weights(5, 64, group_size=32, bits=4, dtype=nv.float16)
    x[0, 3], x[1, 40] = np.nan, np.inf
    got = np.asarray(nv.quantized_matmul(x, *parts, group_size=32))
    assert not np.isfinite(got[:2]).any() and np.isfinite(got[2]).all()


def test_stacks_picks_layouts_and_vmap_keep_the_bits():
    x, parts = noise(3, 2, 64).astype(nv.float16), weights(3, 19, 64, group_size=32, bits=4, dtype=nv.float16)

    def single(x, *parts):
        return nv.quantized_matmul(x, *parts, group_size=32)

    def picked(x, pick):
        return nv.gather_qmm(x, *parts, rhs_indices=pick, group_size=32)

    def expected(rows, picks):
        return np.stack(
            [in_documented_order(x[i], *(p[j] for p in parts), 32, 4) for i, j in zip(rows, picks, strict=True)]
        )

    each, picks = range(3), np.array([2, -3, 2])
    assert_same(single(x, *parts), expected(each, each))
    assert_same(nv.compile(single)(*map(np.asfortranarray, (x, *parts))), expected(each, each))
    assert_same(nv.vmap(single)(x, *parts), expected(each, each))
    assert_same(nv.vmap(picked)(x, picks), expected(each, picks))
    assert_same(nv.vmap(lambda x: picked(x, picks))(x), np.stack([expected([i] * 3, picks) for i in each]))
    assert_same(nv.gather_qmm(x, *parts, [1, 1, 0], picks, group_size=32), expected([1, 1, 0], picks))
    with pytest.raises(IndexError):
        nv.eval(picked(x, np.array([0, 3, 1])))


def test_a_pick_among_one_matrix_is_checked_when_compiled():
    x, parts = noise(2, 1, 64).astype(nv.float16), weights(1, 5, 64, group_size=32, bits=4, dtype=nv.float16)

    def picked(x, picks):
        return nv.gather_qmm(x, *parts, rhs_indices=picks, group_size=32).sum()

    for f in (picked, nv.grad(picked)):
        with pytest.raises(IndexError):
            nv.eval(nv.compile(f)(x, np.array([0, 3])))


def test_derivatives_in_half_floats_follow_those_in_float64():
    packed, *factors = weights(2, 5, 64, group_size=32, bits=4, dtype=nv.float16)
    args = noise(3, 2, 64).astype(nv.float16), *factors

    def f(x, scales, biases):
        return nv.gather_qmm(x, packed, scales, biases, rhs_indices=[1, 0, 1], group_size=32)

    def derivatives(*args):
        return *nv.grad(lambda *args: nv.square(f(*args)).mean(), (0, 1, 2))(*args), nv.jvp(f, args, args)[1]

    for got, want in zip(derivatives(*args), derivatives(*(x.astype(F64) for x in args)), strict=True):
        close(got.astype(F64), want, 0, 3e-3 * abs(want).max().item())


@pytest.mark.parametrize("dtype", [nv.float16, nv.float32])
def test_no_weight_is_copied(dtype):
    x, parts = noise(2, 1, 256).astype(dtype), weights(4, 256, 256, group_size=32, bits=4, dtype=dtype)

    def picked(x, picks, *parts):
        return nv.gather_qmm(x, *parts, rhs_indices=picks, group_size=32)

    assert temporary_bytes(picked, x, np.array([3, 1]), *parts) < parts[0][0].nbytes / 4
    each = [nv.quantized_matmul(row, *(p[i] for p in parts), group_size=32) for row, i in zip(x, [3, 1], strict=True)]
    assert_same(nv.compile(picked)(x, np.array([3, 1]), *parts), nv.stack(each))


@pytest.mark.parametrize("bits", [3, 5, 6])
def test_levels_that_straddle_words_are_never_stored_as_floats(bits):
    x, parts = noise(2, 512) / 512, weights(512, 512, group_size=64, bits=bits, dtype=F32)

    def repeated(x, *parts):
        return nv.fori_loop(0, 8, lambda _, x: nv.quantized_matmul(x, *parts, bits=bits), x)

    assert temporary_bytes(repeated, x, *parts) < 2 * parts[0].nbytes
    assert_same(nv.quantized_matmul(x, *parts, bits=bits), x @ nv.dequantize(*parts, bits=bits).eval().T)


def test_float32_has_the_bits_of_the_plain_product():
    x, parts = noise(2, 576), weights(70, 576, group_size=32, bits=4, dtype=nv.float16)
    plain = nv.dequantize(*parts, 32, dtype=F32).eval()
    assert_same(nv.quantized_matmul(x, *parts, group_size=32), x @ plain.T)
    assert_same(nv.quantized_matmul(x[:, :70], *parts, False, 32), x[:, :70] @ plain)


def test_a_saved_graph_holds_both_products(tmp_path):
    parts = weights(5, 64, group_size=32, bits=4, dtype=nv.float16)

    def f(x):
        return nv.quantized_matmul(x, *parts, group_size=32) + nv.quantized_matmul(x.astype(F32), *parts, group_size=32)

    x = noise(2, 64).astype(nv.float16)
    variable = nv.autograd.tracked(x)
    nv.autograd.Graph([variable], f(variable)).save(tmp_path / "f.nvgraph")
    assert_same(nv.autograd.Graph.load(tmp_path / "f.nvgraph")(x), f(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: nv.quantize(w, 48), "group_size must be one of"),
        (lambda w: nv.quantize(w, mode="mxfp4"), "only mode is 'affine'"),
        (lambda w: nv.quantize(w.astype(int)), "real floats"),
        (lambda w: nv.quantize(w[:, :40]), "whole groups of 64"),
        (lambda w: nv.dequantize(*nv.quantize(w, bits=8)), "the values that were given to nv.quantize"),
        (lambda w: nv.quantized_matmul(w[:, :32], *nv.quantize(w)), "inner sizes 32 and 64"),
        (lambda w: nv.quantized_matmul(w, w, w, w), "uint32 words"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(nv.Error, match=message):
        call(noise(2, 64).astype(nv.float16))
