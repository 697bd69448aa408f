"""Other dtypes, layouts and short axes take the fast kernels too, and these give NumPy's values."""

from unittest import mock

import numpy as np
import pytest
from helpers import noise, sum_in_documented_order, temporary_bytes
from test_large_kernels import check_exactly

import nuvec as nv
from nuvec._backends.cpu.kernels import launches
from nuvec._backends.cpu.kernels.loads import has_free_masks
from nuvec._backends.cpu.target import target


def printed(f, *args):
    """The IR of all vector kernels of a program."""
    with mock.patch.object(launches, "routine", wraps=launches.routine) as routine:
        nv.compile(f)(*args)
    return "\n".join(str(generate(*spec)) for generate, *spec in (call.args for call in routine.call_args_list))


@pytest.mark.parametrize(("length", "dtype"), [(5, np.int8), (9, np.float16), (13, np.float64), (45, np.float32)])
def test_many_short_rows_with_a_tail(length, dtype):
    def f(xp, x, wide, row):
        places = (x > 0).astype(xp.int32)
        return [
            x[:, ::-1] * row + wide[:, :-1:3],
            xp.max(x, axis=1, keepdims=True) - x,
            xp.min(x[:, ::-1], axis=0),
            xp.stack([x, wide[:, 1 : length + 1]], axis=-1),
            row[places] + wide[places[:, 0], :length],
        ]

    check_exactly(f, (1030, length), (1030, 3 * length), (length,), dtype=dtype)


def test_many_short_rows_are_summed_and_scattered_in_order():
    x, places = np.asarray(noise(3000, 21)), np.arange(3000) % 7
    added = np.zeros((7, 21), np.float32)
    np.add.at(added, places, x)
    got = nv.compile(lambda x, places: [x.sum(1), x.sum(0), nv.zeros((7, 21)).at[places].add(x)])(x, places)
    for ours, wanted in zip(got, [sum_in_documented_order(x), sum_in_documented_order(x.T), added], strict=True):
        np.testing.assert_array_equal(ours, wanted)


def test_a_tail_of_one_element_after_selections():
    def f(xp, x, y, weights):
        return [xp.where(x < 2, 0, weights * xp.where(x == 2, 0.5, xp.ones_like(x))) + y]

    check_exactly(f, (1030, 33), (1030, 33), (1030, 1))


def test_a_bad_index_in_a_tail_is_reported():
    places = np.zeros((1030, 14), np.int64)
    places[1029, 12], places[5, 13] = 77, 88
    with pytest.raises(IndexError, match="77"):
        nv.compile(lambda x, places: x[places[:, :13]])(noise(5), places)


@pytest.mark.skipif(has_free_masks() or not target().has("avx2"), reason="needs AVX2 without AVX-512")
def test_short_rows_steps_and_tiles_move_memory_without_masks():
    def f(x, y):
        return x - x.max(1, keepdims=True), y[:, ::2] * 2, y.T * 2, y.at[:, ::2].set(0)

    assert "llvm.masked" not in printed(f, noise(1030, 13), noise(128, 128).astype(nv.bfloat16))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32])
def test_steps_and_tiles_of_any_width(dtype):
    def f(xp, x, y):
        spread = xp.array(x)
        spread[:, 1::3] = y.T[:, :48]
        return [xp.maximum(x, y.T), spread, xp.maximum(x[:, 1::2], x[:, ::2]), xp.maximum(x[:, 2::3], y.T[:, :48])]

    rng = np.random.default_rng(0)
    x, y = (rng.integers(0, 2 if dtype is np.bool_ else 100, shape).astype(dtype) for shape in [(85, 144), (144, 85)])
    for ours, wanted in zip(nv.compile(lambda x, y: f(nv, x, y))(x, y), f(np, x, y), strict=True):
        np.testing.assert_array_equal(ours, wanted, strict=True)


def test_a_reversed_or_stepped_transpose_is_read_by_tiles():
    def f(xp, x):
        return [xp.rot90(x) * 2, x[:, ::3].T * 2, x[::-1, ::-2].T + x[:, 1::2].T]

    check_exactly(f, (70, 150))
    assert "llvm.masked.gather" not in printed(lambda x: f(nv, x), noise(70, 150))


def test_a_reduction_runs_its_vectors_along_whichever_axis_is_contiguous():
    x, f = np.asarray(noise(70, 6, 40)), nv.compile(lambda x: x.T.sum(-1))
    np.testing.assert_array_equal(f(x), sum_in_documented_order(x.T))
    assert "by columns over (6, 70, 40)" in f.explain(x)


def test_a_sum_over_a_batch_runs_its_vectors_over_pixels_and_channels_alike():
    x, f = np.asarray(noise(70, 5, 6, 3)), nv.compile(lambda x: x.sum(0))
    wanted, cropped = sum_in_documented_order(np.moveaxis(x, 0, -1)), nv.compile(lambda x: x[:, :, :4].sum(0))
    np.testing.assert_array_equal(f(x), wanted)
    np.testing.assert_array_equal(cropped(x), wanted[:, :4])
    assert "by columns over (70, 90)" in f.explain(x)
    assert "by columns over (5, 70, 12)" in cropped.explain(x)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32])
def test_narrow_integers_are_divided_exactly_in_vectors(dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    edges = np.array([info.min, info.min + 1, info.max - 1, info.max, info.max // 2, info.max // 2 + 1, 1, 2, 3, -1, 0])
    drawn = rng.integers(info.min, info.max, 120) >> rng.integers(0, info.bits, 120)
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.concatenate([edges, drawn]).astype(dtype)] * 2))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(nv.compile(nv.divmod)(a, b), np.divmod(a, b))
    assert "fdiv" in printed(nv.divmod, a, b)


@pytest.mark.parametrize("dtype", [np.int8, np.uint64])
def test_integer_powers_on_both_sides_of_the_usual_exponents(dtype):
    base, exponent = (grid.ravel().astype(dtype) for grid in np.meshgrid([0, 1, 2, 3, 77], range(128), indexing="ij"))
    np.testing.assert_array_equal(nv.compile(nv.power)(base, exponent), np.power(base, exponent))


def test_every_float16_is_rounded_as_numpy_rounds_it():
    x = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    got = nv.compile(lambda x: [nv.floor(x), nv.ceil(x), nv.trunc(x), nv.rint(x)])(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got, [np.floor(x), np.ceil(x), np.trunc(x), np.rint(x)])


def test_many_rows_of_a_transposed_table_are_read_from_a_dense_copy():
    table, picks = np.asarray(noise(300, 400)), np.arange(450) * 7 % 400

    def lookup(table, picks):
        return table.T[picks]

    assert temporary_bytes(lookup, table, picks) >= table.nbytes > 100 * temporary_bytes(lookup, table, picks[:9])
    np.testing.assert_array_equal(nv.compile(lookup)(table, picks), table.T[picks])
