"""What the compiler does only to large arrays changes no bit, and stores no more than it should."""

import numpy as np
import pytest
from helpers import assert_same, noise, sum_in_documented_order, temporary_bytes

import nuvec as nv


def check_exactly(f, *shapes, dtype=np.float32):
    """`f(xp, ...)` gives a list, and uses only exactly rounded ops."""
    rng = np.random.default_rng(0)
    inputs = [(rng.standard_normal(shape) * 30).astype(dtype) for shape in shapes]
    got = nv.compile(lambda *arrays: f(nv, *arrays))(*inputs)
    for ours, wanted in zip(got, f(np, *inputs), strict=True):
        np.testing.assert_array_equal(ours, wanted, strict=True)


@pytest.mark.parametrize(("width", "dtype"), [(2, np.float64), (3, np.float32), (3, np.int8), (7, np.float32)])
def test_short_last_axes(width, dtype):
    def f(xp, x, row, column):
        picked = x[:, ::-1] - xp.max(x, axis=1, keepdims=True)
        return [x * row + column, picked, xp.stack([x[:, 1], x[:, 0] * x[:, -1]], axis=1), x.T + column.T]

    check_exactly(f, (4099, width), (width,), (4099, 1), dtype=dtype)


@pytest.mark.parametrize("shape", [(2801, 3), (901, 11), (5, 2003), (3, 40, 70), (9001, 5), (130, 300)])
def test_sums_over_and_beside_short_axes_keep_their_order(shape):
    x = np.asarray(noise(*shape))
    for axis in range(x.ndim):
        assert_same(nv.compile(nv.sum)(x, axis=axis), nv.array(sum_in_documented_order(np.moveaxis(x, axis, -1))))


@pytest.mark.parametrize("shape", [(4500, 3), (1801, 77), (300, 1100), (32, 259, 16), (40, 600)])
def test_reductions_of_the_same_columns_share_a_pass(shape):
    def f(x):
        return x.sum(-2), (x * x).sum(-2), x.min(-2), (x > 3).any(-2), x.astype(nv.float64).max(-2)

    x = np.array(noise(*shape))
    x[..., 17, 1] = np.nan
    sums = (sum_in_documented_order(np.swapaxes(y, -1, -2)) for y in (x, x * x))
    wanted = *sums, x.min(-2), (x > 3).any(-2), x.astype(np.float64).max(-2)
    for ours, theirs in zip(nv.compile(f)(x), wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    if shape[-2] <= 4096:
        assert nv.compile(f).explain(x).count("by columns") == 1


def test_values_by_points_and_components_are_computed_once():
    def f(x, means):
        weights = nv.exp(-((x[:, None] - means) ** 2).sum(-1))
        return weights.sum(0), weights.max(1), (weights[:, :, None] * x[:, None]).sum(0)

    kernels = nv.compile(f).explain(noise(8 * 4096, 8), noise(10, 8)).partition("kernels:")[2]
    assert kernels.count("exp") == 1


def test_a_column_reduction_waits_for_the_one_that_it_needs():
    check_exactly(lambda xp, x: [xp.max(x - xp.min(x, axis=0), axis=0), xp.max(x, axis=0)], (300, 40))


@pytest.mark.parametrize("width", [11, 17, 100, 4099 + 2048])
def test_rows_that_are_no_whole_vectors(width):
    check_exactly(lambda xp, u: [u[1:, 1:] - u[:-1, :-1] * 2], (9, width + 1))
    # A map that writes over its operand, whether a dead one or a carry, must not do any element twice.
    check_exactly(lambda xp, x, row: [xp.sort(xp.sort(x) * 2 + row)], (500, width), (width,))
    x, row = noise(5, width), noise(width)
    assert_same(
        nv.fori_loop(0, 2, lambda _, x: x + row, x), nv.array(np.asarray(x) + np.asarray(row) + np.asarray(row))
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.bool_])
def test_single_elements_are_gathered_to_the_end_of_a_row(dtype):
    rng = np.random.default_rng(0)
    x, places = rng.integers(0, 3, (7, 50)).astype(dtype), rng.integers(-50, 50, (7, 29))
    got = nv.compile(lambda x, places: (nv.take_along_axis(x, places, 1), x[:, places[0]]))(x, places)
    assert_same(got, (nv.array(np.take_along_axis(x, places, 1), dtype), nv.array(x[:, places[0]], dtype)))


def test_a_scatter_of_single_elements_stores_no_indices():
    places = np.zeros(50_000, np.int32)
    assert temporary_bytes(lambda x, places, v: x.at[places].add(v), noise(10), places, noise(50_000)) == 0


def test_an_unrolled_kernel_may_work_in_place_and_fail():
    x, row = noise(3001, 3), nv.array([1.0, 2.0, -1.0])
    assert_same(nv.fori_loop(0, 2, lambda _, x: x * row, x), nv.array(np.asarray(x) * np.float32([1, 4, 1])))
    places = np.zeros((3001, 4), np.int64)
    places[2999, 1] = 77
    with pytest.raises(IndexError, match="77"):
        nv.compile(lambda places: row[places[:, :3]])(places)


def test_rolls_pads_and_concatenations_are_read_where_they_lie():
    def f(xp, u):
        padded, joined = xp.pad(u, ((1, 2), (0, 3)), constant_values=2), xp.concatenate([u, u[:0], u[:7] * 2])
        return [
            xp.roll(u, 1, 0) - xp.roll(u, (-2, 5), (0, 1)) * u,
            padded[::-3, 1::2] + 1,
            joined[::-1].T - 1,
            xp.concatenate([u, -u], axis=1).reshape(90, 4, 50) * 2,
            xp.max(xp.roll(u, 3, 1) + u, axis=1),
            xp.pad(u, 1)[0] + xp.pad(u, 2)[2, 2:],
            u[xp.roll(u > 0, 1, 1).astype(xp.int32), 0],
        ]

    check_exactly(f, (90, 100))
    check_exactly(lambda xp, a, b: [xp.concatenate([a, b * 2, a[:, ::-2]], axis=1) - 1], (3001, 3), (3001, 2))

    def laplacian(u):
        padded = nv.pad(u, 1)
        return padded[2:, 1:-1] + padded[:-2, 1:-1] + nv.roll(u, 1, 1) + nv.roll(u, -1, 1) - 4 * u

    assert temporary_bytes(laplacian, noise(300, 300)) == 0


def test_many_shifts_at_once_make_few_boxes():
    def f(xp, u):
        return [sum(xp.roll(u, (shift, shift), (0, 1)) for shift in range(-4, 5))]

    check_exactly(f, (95, 95))


def test_pairs_of_points_are_never_stored():
    def forces(points):
        apart = points[None] - points[:, None]
        squared = (apart * apart).sum(-1, keepdims=True) + 0.01
        return (apart / (squared * nv.sqrt(squared))).sum(1)

    points = noise(520, 3)
    assert temporary_bytes(forces, points) < 2 * points.nbytes  # a transposed copy of the points
    assert_same(nv.compile(forces)(points), forces(points))


def test_cheap_values_are_computed_again_rather_than_stored():
    def standardize(x):
        centred = x - x.mean(0)
        return centred / nv.sqrt((centred * centred).mean(0))

    x = noise(5001, 20)
    assert temporary_bytes(standardize, x) < x.nbytes / 10
    assert_same(nv.compile(standardize)(x), standardize(x))


def test_large_windows_are_set_and_added_to():
    def relax(u):
        return u.at[1:-1, 1:-1].set(u[2:, 1:-1] + u[1:-1, :-2])

    u = noise(300, 301)
    wanted = np.array(u)
    wanted[1:-1, 1:-1] = wanted[2:, 1:-1] + wanted[1:-1, :-2]
    assert_same(nv.compile(relax)(u), nv.array(wanted))
    assert_same(nv.fori_loop(0, 2, lambda _, u: relax(u), u), relax(relax(u)))
    gradient = nv.grad(lambda u: ((u[2:, 1:-1] - u[:-2, 1:-1] + u[1:-1, 2:]) ** 2).sum())
    assert_same(nv.compile(gradient)(u), gradient(u))
    signed = nv.compile(lambda u: u.at[1:].set(u[1:] + u[:-1]))(nv.full((300, 301), -0.0))
    assert np.signbit(signed).all()


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_transposed_tiles(dtype):
    def f(xp, x, y):
        return [x + xp.swapaxes(y, 0, 2), xp.swapaxes(x, 1, 2)[:, 1:] - xp.swapaxes(x, 1, 2)[:, :-1]]

    check_exactly(f, (70, 9, 131), (131, 9, 70), dtype=dtype)


def test_extremes_over_axes_that_lie_apart():
    def f(xp, x, long):
        return [xp.max(x, axis=(1, 3)), xp.min(x.T, axis=(0, 2, 3)), xp.max(long, axis=(0, 2))]

    check_exactly(f, (6, 2, 7, 3, 20), (4100, 2, 3))


def test_a_shared_scatter_keeps_its_order():
    rng = np.random.default_rng(0)
    table, sources, places = noise(7001, 20), rng.integers(0, 7001, 3000), rng.zipf(1.3, 3000) % 7001
    added, replaced = np.array(table), np.array(table)
    np.add.at(added, places, added[sources])
    for source, place in zip(sources, places, strict=True):
        replaced[place] = np.asarray(table)[source]
    both = nv.compile(lambda x, i, j: [x.at[j].add(x[i]), x.at[j].set(x[i]), x[i.reshape(100, 30)].max(1)])
    largest = np.asarray(table)[sources.reshape(100, 30)].max(1)
    assert_same(both(table, sources, places), [nv.array(x) for x in (added, replaced, largest)])


@pytest.mark.parametrize(("m", "k", "n"), [(1, 70_001, 1), (1, 4096, 30), (12, 2500, 12)])
def test_a_deep_product_adds_its_blocks_in_order(m, k, n):
    a, b = noise(2, m, k), noise(2, k, n)
    wanted = np.asarray(a[..., :256] @ b[:, :256])
    for start in range(256, k, 256):
        wanted = wanted + np.asarray(a[..., start : start + 256] @ b[:, start : start + 256])
    assert_same(nv.compile(nv.matmul)(a, b), nv.array(wanted))


@pytest.mark.parametrize("width", [5, 19])
def test_distances_are_summed_term_by_term_in_the_usual_order(width):
    def distances(x, y):
        return ((x[:, None] - y) ** 2).sum(-1)

    x, y = noise(301, width), noise(190, width)
    wanted = sum_in_documented_order(np.square(np.asarray(x)[:, None] - np.asarray(y)))
    assert_same(nv.compile(distances)(x, y), nv.array(wanted))
    assert temporary_bytes(lambda x, y: distances(x, y).min(1), x, y) < 2 * y.nbytes


@pytest.mark.parametrize("shape", [(2, 5), (16, 16), (35, 37), (3, 17, 130)])
def test_blocks_of_short_rows_give_what_each_row_gives_alone(shape):
    def f(x, shift):
        largest = x.max(-1, keepdims=True)
        weights = nv.exp(x - largest) + shift * 2
        total = weights.sum(-1, keepdims=True)
        return weights / (nv.sqrt(total) + shift), (x > largest / 2).sum(-1), (weights > total).any(-1)

    x, shift = noise(*shape), abs(noise(*shape[:-1], 1))
    together, one = nv.compile(f)(x, shift), nv.compile(f)
    for index in np.ndindex(shape[:-1]):
        assert_same([result[index] for result in together], list(one(x[index], shift[index])))


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
def test_a_carry_that_cannot_change_in_place_takes_turns_between_two_buffers(steps):
    def step(xp, now, before):
        return xp.roll(now, 1, 0) - now[::-1] + before, now

    def run(now, before, count):
        def twice(_, carry):
            return nv.fori_loop(0, count, lambda _, carry: step(nv, *carry), carry)

        counted = nv.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, *step(nv, *c[1:])), (0, now, before))
        return nv.fori_loop(0, 2, twice, (now, before)), counted[1:]

    states = [(np.asarray(noise(50, 60)), np.ones((50, 60), np.float32))]
    for _ in range(2 * steps):
        states.append(step(np, *states[-1]))
    nested, counted = nv.compile(run)(*states[0], np.int64(steps))
    np.testing.assert_array_equal(nested, states[-1])
    np.testing.assert_array_equal(counted, states[steps])


def test_a_map_writes_over_its_dead_operand_only_element_by_element():
    x, w = noise(100, 80), noise(80, 80)
    assert temporary_bytes(lambda x, w: abs(x @ w) @ w, x, w) == x.nbytes
    for mix in (lambda y: y * 2, lambda y: y[::-1] * 2, lambda y: y + y[::-1], lambda y: y - y[0]):
        assert_same(nv.compile(lambda x, w: mix(x @ w) @ w)(x, w), mix(x @ w) @ w)  # noqa: B023
