"""Indexing against NumPy's, and what happens out of range."""

import numpy as np
import pytest
from helpers import assert_same
from ways import both_ways

import nuvec as nv


def random_item(random, shape):
    """One item of an index, sometimes an invalid one, and how many of the remaining axes it takes."""
    length = shape[0] if shape else 1

    def bound():
        return None if random.random() < 0.4 else int(random.integers(-length - 2, length + 3))

    match random.choice(["int", "slice", "slice", "array", "array", "mask", "None", "...", "bool"]):
        case "int":
            return int(random.integers(-length, length + 1)), 1
        case "slice":
            return slice(bound(), bound(), [None, 1, 2, -1, -2, 7][random.integers(6)]), 1
        case "array":
            places = random.integers(-length, max(length, 1), [(), (1,), (2,), (2, 1), (1, 2)][random.integers(5)])
            return (places.tolist() if random.random() < 0.3 else places), 1
        case "mask":
            rank = int(random.integers(1, 3))
            return np.asarray(random.random(shape[:rank]) < 0.6), rank
        case "bool":
            return random.random() < 0.8, 0
        case "...":
            return ..., int(random.integers(2))
    return None, 0


def random_cases(seed, count):
    random = np.random.default_rng(seed)
    for _ in range(count):
        shape = tuple(random.choice([0, 1, 2, 3, 4], random.integers(5), p=[0.04, 0.16, 0.3, 0.3, 0.2]).tolist())
        index, rest = [], shape
        for _ in range(random.integers(len(shape) + 2)):
            item, taken = random_item(random, rest)
            index, rest = [*index, item], rest[taken:]
        yield np.arange(np.prod(shape), dtype=np.float32).reshape(shape), tuple(index)


def with_arrays(index):
    return tuple(nv.array(item) if isinstance(item, np.ndarray) else item for item in index)


def test_reading_matches_numpy():
    valid = 0
    for x, index in random_cases(0, 1_500):
        try:
            want = x[index]
        except IndexError:
            with pytest.raises(IndexError):
                nv.array(x)[index]
            continue
        valid += 1
        got = nv.array(x)[with_arrays(index) if valid % 10 == 0 else index]
        np.testing.assert_array_equal(np.asarray(got), want, err_msg=f"{x.shape} {index}", strict=True)
    assert 800 < valid < 1_400


@both_ways
def test_writing_matches_numpy(way):
    for x, index in random_cases(1, 90):
        try:
            shape = x[index].shape
        except IndexError:
            continue
        values = -1 - np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        replaced, added = x.copy(), x.copy()
        replaced[index] = values
        np.add.at(added, index, values)
        got = way(lambda x, v, index=index: (x[index], x.at[index].set(v), x.at[index].add(v)))(x, values)
        assert_same(got, tuple(map(nv.array, (x[index], replaced, added))))


@both_ways
def test_the_last_set_wins_and_adds_accumulate(way):
    places = np.zeros(20_000, np.int64)
    last, total = way(lambda x, i, v: (x.at[i].set(v), x.at[i].add(v)))(np.int64([5, 6]), places, np.arange(20_000))
    assert (last.tolist(), total.tolist()) == ([19_999, 6], [5 + sum(range(20_000)), 6])


def test_augmented_assignment_counts_a_repeated_index_once():
    x = nv.zeros(3)
    x[[0, 0, 2]] += 1
    x[x > 0] *= 5
    assert x.tolist() == [5, 0, 5]


def test_subtracting_unsigned_values():
    assert nv.array([5], nv.uint8).at[0].subtract(3).tolist() == [2]
    assert nv.array([5.0]).at[[0]].subtract(np.uint8([3])).tolist() == [2]


def test_updates_that_would_lose_a_part_of_what_was_asked_are_refused():
    x = nv.array([[4, 6]])
    with pytest.raises(TypeError, match="floats cannot be combined"):
        x.at[0].multiply(0.5)
    with pytest.raises(TypeError, match="one index"):
        x.at[0][1].set(0)


OUT_OF_RANGE = {
    "read": lambda x, i: x[i],
    "set": lambda x, i: x.at[i].set(1),
    "add": lambda x, i: x.at[i].add(1),
    "take": lambda x, i: nv.take(x, i),
    "take_along_axis": lambda x, i: nv.take_along_axis(x, i[None]),
    "dynamic_slice": lambda x, i: nv.dynamic_slice(x, [i], [1]),
    "dynamic_update_slice": lambda x, i: nv.dynamic_update_slice(x, x[:1], [i]),
    "gradient": lambda x, i: nv.grad(lambda x: x[i])(x),
}


@both_ways
@pytest.mark.parametrize("use", OUT_OF_RANGE.values(), ids=OUT_OF_RANGE)
def test_a_computed_index_out_of_range_raises(way, use):
    f, x = way(use), nv.arange(3.0)
    for bad in (3, -4, 2**62):
        with pytest.raises(IndexError, match=rf"{bad} .*range for axis 0 with size 3.*test_indexing\.py"):
            f(x, nv.array(bad)).eval()
    assert_same(f(x, nv.array(-1)), f(x, nv.array(2)))


def test_a_huge_unsigned_index_does_not_count_from_the_end():
    huge = np.uint64(2**64 - 1)
    for use in (OUT_OF_RANGE["read"], OUT_OF_RANGE["dynamic_slice"]):
        for index in (huge, nv.array(huge)):
            with pytest.raises(IndexError):
                use(nv.ones(3), index).eval()


def test_a_shape_that_depends_on_traced_values_is_refused():
    x = nv.arange(4.0)
    with pytest.raises(nv.Error, match=r"nv\.where"):
        nv.compile(lambda x: x[x > 1])(x)
    with pytest.raises(TypeError, match="dynamic_slice"):
        nv.compile(lambda x, n: x[:n])(x, nv.array(2))
    assert x[: nv.array(2)].tolist() == [0, 1]


MASK = np.array([[True, False, True], [False, False, True]])


@both_ways
@pytest.mark.parametrize(
    ("index", "values"),
    [
        (lambda mask: mask, [[7, 8, 9]]),
        (lambda mask: np.s_[:, mask], [[7], [8]]),
        (lambda mask: np.s_[1, ::-1, mask[0]], [7, 8]),
        (lambda mask: np.s_[..., None, mask[1]], 7),
    ],
)
def test_a_traced_mask_can_be_written_through(way, index, values):
    x = np.arange(18.0).reshape((2, 3, 3))[:, : 3 if index(MASK) is MASK else 2]
    replaced, added = x.copy(), x.copy()
    replaced[index(MASK)] = values
    added[index(MASK)] += values
    got = way(lambda x, mask: (x.at[index(mask)].set(values), x.at[index(mask)].add(values)))(x, MASK)
    assert_same(got, (nv.array(replaced), nv.array(added)))


def test_a_known_mask_can_be_read_through_when_compiled():
    x, captured = nv.arange(3.0), nv.array(MASK[0])
    f = nv.compile(lambda x: nv.concat([x[MASK[1]], x[nv.arange(3) < 1], x[captured]]))
    assert [f(x).tolist() for _ in range(3)] == [[2, 0, 0, 2]] * 3
    captured.assign([False, True, True])
    assert f(x).tolist() == [2, 0, 1, 2]
    captured[0] = True
    with pytest.raises(ValueError, match="now selects 3 elements, but 2"):
        f(x)


def test_a_captured_mask_may_select_nothing():
    captured = nv.zeros(3, bool)
    f = nv.compile(lambda x: x[captured].sum())
    assert [f(nv.ones(3)).item() for _ in range(3)] == [0] * 3
    captured[0] = True
    with pytest.raises(ValueError, match="now selects 1 elements, but 0"):
        f(nv.ones(3))


@both_ways
def test_modes_for_indices_out_of_range(way):
    def uses(x, i):
        reads = [x.at[i].get(mode="clip"), x.at[i].get(mode="wrap"), x.at[i].get(fill_value=-1)]
        return [*reads, x.at[i].set([5, 6, 7], mode="drop"), x[None].at[1, i].add(1, mode="drop", unique_indices=True)]

    results = way(uses)(np.float32([1, 2, 3]), np.array([3, -2, -4]))
    assert [x.tolist() for x in results] == [[3, 2, 1], [1, 2, 3], [-1, 2, -1], [1, 6, 3], [[1, 2, 3]]]
    assert np.isnan(nv.ones(2).at[2].get(mode="fill").item())
    with pytest.raises(ValueError, match="mode must be"):
        nv.ones(2).at[0].get(mode="ignore")


def test_dividing_and_raising_at_repeated_indices():
    x = nv.array([8.0, 2.0])
    assert (x.at[[0, 0]].divide(2).tolist(), x.at[[1, 1]].power(2).tolist()) == ([2, 2], [8, 16])
    with pytest.raises(TypeError, match="floats cannot"):
        nv.arange(2).at[0].divide(2)
    with pytest.raises(TypeError, match="complex numbers cannot"):
        x.at[0].add(1j)
    with pytest.raises(TypeError, match="cannot hold complex"):
        x[0] = nv.array(1j)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (4, 0), (0, 0)])
@pytest.mark.parametrize("as_mask", [np.asarray, nv.array])
def test_an_empty_mask_fits_any_axis(shape, as_mask):
    x, mask = nv.ones((4, 3, 2)), np.zeros(shape, bool)
    assert x[as_mask(mask)].eval().shape == np.ones((4, 3, 2))[mask].shape
    x[as_mask(mask)] = 0
    assert x.tolist() == np.ones((4, 3, 2)).tolist()
