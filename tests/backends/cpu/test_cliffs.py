"""Other dtypes, layouts and short axes take the fast kernels too, and these give NumPy's values."""

from unittest import mock

import numpy as np
import pytest
from helpers import noise, sum_in_documented_order, temporary_bytes
from test_large_kernels import check_exactly

import nuvec as nv
from nuvec._backends.cpu.kernels import launches, sorting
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
    assert "by columns over (70, 240)" in f.explain(x)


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


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_long_integers_are_divided_and_converted_exactly(dtype):
    rng = np.random.default_rng(0)
    edges = [sign * (2**bits + step) for bits in (0, 30, 31, 53, 62) for step in (-1, 0, 1, 3) for sign in (1, -1)]
    values = np.array([*edges, -(2**63), *(rng.integers(-(2**63), 2**63 - 1, 60) >> rng.integers(0, 63, 60))])
    a, b = (grid.ravel().repeat(16).astype(dtype) for grid in np.meshgrid(values, values))  # whole vectors of each
    got = nv.compile(lambda a, b: (*nv.divmod(a, b), a.astype(nv.float64)))(a, b)
    with np.errstate(all="ignore"):
        for ours, wanted in zip(got, (*np.divmod(a, b), a.astype(np.float64)), strict=True):
            np.testing.assert_array_equal(np.asarray(ours), wanted, strict=True)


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


def test_the_temporaries_of_a_transposed_array_keep_its_order():
    def slope(x):
        return nv.grad(lambda y: y.max(1).sum())(x.T).T

    x = np.random.default_rng(0).integers(0, 9, (100, 120)).astype(np.float32)
    wins = (x == x.max(0)).astype(np.float32)
    np.testing.assert_array_equal(nv.compile(slope)(x), wins / wins.sum(0))
    assert "(120, 100)" not in nv.compile(slope).explain(x).partition("kernels:")[2]


def test_rows_are_summed_gathered_and_scattered_apart_from_their_transposing():
    def f(x, y, picks):
        doubled = x.T * 2
        return doubled, (doubled + y).sum(1), y[picks].T, y.at[picks].add(x.T)

    x, y, picks = np.asarray(noise(100, 120)), np.asarray(noise(120, 100)), np.arange(120) * 7 % 50
    added = y.copy()
    np.add.at(added, picks, x.T)
    wanted = x.T * 2, sum_in_documented_order(x.T * 2 + y), y[picks].T, added
    for ours, theirs in zip(nv.compile(f)(x, y, picks), wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert "llvm.masked.gather" not in printed(f, x, y, picks)


@pytest.mark.parametrize("length", [13, 21])
def test_short_rows_fill_only_the_first_lanes_of_a_sum(length):
    x = np.asarray(noise(1030, length)) ** 5
    np.testing.assert_array_equal(nv.compile(lambda x: x.sum(1))(x), sum_in_documented_order(x))


@pytest.mark.parametrize(("length", "dtype"), [(2, np.int8), (7, np.float64), (19, np.float32)])
def test_many_short_rows_are_sorted_stably(length, dtype):
    x = np.random.default_rng(0).integers(-4, 5, (length, 1027)).astype(dtype)
    values, places = nv.compile(lambda x: (nv.sort(x, 0), nv.argsort(x.T[::-1])))(x)
    np.testing.assert_array_equal(values, np.sort(x, 0))
    np.testing.assert_array_equal(places, np.argsort(x.T[::-1], kind="stable"))


def test_the_network_for_short_rows_sorts_every_length():
    for length in range(2, 33):
        patterns = np.arange(1 << length) if length < 15 else np.random.default_rng(0).integers(1 << length, size=9999)
        wires = list(patterns >> np.arange(length)[:, None] & 1)  # a network that sorts all bits sorts all numbers
        for low, high in sorting._comparisons(length):
            wires[low], wires[high] = wires[low] & wires[high], wires[low] | wires[high]
        assert (np.diff(wires, axis=0) >= 0).all(), length


@pytest.mark.parametrize("step", [1, 5])
def test_windows_over_a_padded_or_joined_array(step):
    def f(x):
        return [nv.as_strided(y, (9000 // step, 5), (step, 1)) for y in (nv.pad(x, 2), nv.concat([x, x[:4] + 1]))]

    x = np.asarray(noise(9000))
    wanted = [np.lib.stride_tricks.sliding_window_view(y, 5) for y in (np.pad(x, 2), np.concatenate([x, x[:4] + 1]))]
    np.testing.assert_array_equal(nv.compile(f)(x), [windows[::step] for windows in wanted])


def test_totals_and_scattered_elements_of_transposed_arrays():
    def f(xp, x):
        return [x.transpose(0, 2, 1).max(0) * 2, x[:, :, :3].transpose(2, 1, 0).min(0)]

    check_exactly(f, (95, 90, 93))
    x, places = np.asarray(noise(90, 100)), np.random.default_rng(0).integers(0, 90, (90, 100))
    wanted = np.zeros((100, 90), np.float32)
    np.put_along_axis(wanted, places.T, x.T, 1)
    got = nv.compile(lambda x, places: nv.put_along_axis(nv.zeros((100, 90)), places.T, x.T, 1))(x, places)
    np.testing.assert_array_equal(got, wanted)


def test_short_rows_in_short_groups():
    def f(xp, x, scales):
        return [xp.max(x * scales, axis=-1), x - xp.min(x, axis=0)]

    check_exactly(f, (300, 3, 7), (3, 1))


def test_additions_to_a_few_columns_keep_their_order_and_signed_zeros():
    x, values, places = np.array(noise(22000, 3)), np.asarray(noise(22000, 5)), np.array([2, 0, 2, -1, 0])
    x[:, 1] = -0.0
    f, wanted = nv.compile(lambda x, places, values: x.at[:, places].add(values)), x.copy()
    np.add.at(wanted, np.s_[:, places], values)
    np.testing.assert_array_equal(np.asarray(f(x, places, values)).view(np.int32), wanted.view(np.int32))
    assert "in order" not in f.explain(x, places, values)
    with pytest.raises(IndexError, match="7"):
        f(x, np.array([0, 1, 7, 1, 0]), values)
