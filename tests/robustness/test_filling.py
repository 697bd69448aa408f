"""Writing an array a row at a time copies no more than the rows, and never changes a value that can still be seen."""

import threading
import tracemalloc

import numpy as np
import pytest
from helpers import noise

import nuvec as nv
from nuvec._backends import host_memory
from nuvec.autograd import trained

ROWS, WIDTH = 64, 4096
ROW = np.arange(WIDTH, dtype=np.float32)


def assigned(x, i, xp):
    x[i] = ROW + i


def added(x, i, xp):
    x[i] += ROW


def recurrent(x, i, xp):
    x[i] = x[i - 1] + 1


def moved(x, i, xp):
    x[i] = x[i - 1]


def one_element(x, i, xp):
    x[i, 3] = x[i - 1, 3] + float(x[i - 1, 4])


def by_an_array(x, i, xp):
    x[xp.asarray(i)] = x[xp.asarray(i - 1)] * 2


def by_at(x, i, xp):
    return assigned(x, i, xp) if xp is np else x.at[i].set(ROW + i)


def part_by_an_array(x, i, xp):
    x[xp.asarray(i), 9:3:-2] = x[xp.asarray(i - 1), :3]


def divided(x, i, xp):
    return np.divide.at(x, i, ROW + 1) if xp is np else x.at[i].divide(ROW + 1)


def unless_out_of_range(x, i, xp):
    place = i if i % 2 else len(x) + i
    return (np.add.at(x, i, ROW) if i % 2 else None) if xp is np else x.at[place].add(ROW, mode="drop")


def with_repeats(x, i, xp):
    places = xp.asarray([i, 0, i])
    return np.add.at(x, places, ROW) if xp is np else x.at[places].add(ROW)


WRITES = [assigned, added, recurrent, moved, one_element, by_an_array, by_at, with_repeats]
WRITES += [part_by_an_array, divided, unless_out_of_range]


def filled(holder, write, xp, rows):
    """Takes the array out of the list, so that the caller does not keep the old value."""
    x = holder.pop()
    for i in rows:
        x = x if (changed := write(x, i, xp)) is None else changed
    return x


@pytest.fixture
def peak_bytes(monkeypatch):
    def measure(action):
        monkeypatch.setattr(host_memory, "_pool", host_memory._Pool())  # an idle buffer would hide a copy
        tracemalloc.start()
        try:
            return action(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return measure


@pytest.mark.parametrize("kind", [nv.array, nv.Param])
@pytest.mark.parametrize("write", WRITES)
def test_rows_are_written_in_place(write, kind, peak_bytes):
    start = np.array(noise(4 * ROWS, WIDTH))
    holder = [filled([kind(start)], write, nv, range(12)).eval()]  # which compiles the kernels
    x, peak = peak_bytes(lambda: filled(holder, write, nv, range(12, ROWS)).eval())
    assert peak < start.nbytes * 0.9
    np.testing.assert_array_equal(x, filled([start], write, np, range(ROWS)))


def test_rows_that_are_kept_or_feed_another_array_keep_no_old_array(peak_bytes):
    def run(xp):
        x, speed, kept = xp.ones((ROWS, WIDTH), np.float32), xp.zeros((ROWS, WIDTH), np.float32), []
        for i in range(1, ROWS):
            speed[i] = speed[i - 1] - x[i - 1] / 8
            x[i] = x[i - 1] + speed[i] / 8
            kept.append(x[i])
        return [np.asarray(part) for part in (speed, x, *kept)]

    want = run(np)
    run(nv)
    got, peak = peak_bytes(lambda: run(nv))
    assert peak < 6 * want[0].nbytes
    np.testing.assert_array_equal(np.vstack(got), np.vstack(want))


HOLDERS = {
    "handle": lambda x: x.copy(),
    "pending op": lambda x: x * 1,
    "view": lambda x: x[::-1].eval()[::-1],
    "numpy": np.asarray,
    "dlpack": lambda x: np.from_dlpack(x, copy=False),
}


@pytest.mark.parametrize("write", [assigned, with_repeats])
@pytest.mark.parametrize("holder", HOLDERS)
def test_an_old_value_that_is_still_held_is_not_written(holder, write):
    x = filled([nv.zeros((ROWS, WIDTH))], write, nv, range(3)).eval()
    before, held, start = np.array(x), HOLDERS[holder](x), [x]
    del x
    after = np.array(filled(start, write, nv, range(3, 6)))
    np.testing.assert_array_equal(held, before)
    np.testing.assert_array_equal(after, filled([before], write, np, range(3, 6)))


def test_an_array_that_is_shared_with_numpy_is_not_written():
    theirs = np.zeros((ROWS, WIDTH), np.float32)
    assert filled([nv.asarray(theirs, copy=False)], assigned, nv, range(3))[2, 0].item() == 2 and not theirs.any()


@pytest.mark.parametrize("dtype", [nv.float32, nv.bfloat16, nv.int64])
@pytest.mark.parametrize("method", ["set", "add", "max"])
def test_a_few_scattered_values_give_the_compiled_bits(method, dtype):
    x, values = (noise(8, 512, 64) * 99).astype(dtype), (noise(2, 3, 512) * 99).astype(dtype)
    rows, columns = nv.array([[1, 7, 1], [0, 1, -1]]), nv.array([[5, 0, 5], [9, 5, 0]])

    def scatter(x, values):
        return getattr((x + x).at[rows, :, columns], method)(values)

    assert scatter(x, values).tobytes() == nv.compile(scatter)(x, values).tobytes()


def test_threads_that_read_one_array_add_each_row_once():
    for _ in range(5):
        x, found = filled([nv.zeros((ROWS, WIDTH))], with_repeats, nv, range(1, ROWS)), []
        threads = [threading.Thread(target=lambda x=x, found=found: found.append(np.array(x))) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert [got[:, 1].tolist() for got in found] == [[ROWS - 1] + [2] * (ROWS - 1)] * 3


def by_backward(f, w):
    f(variable := trained(w)).backward()
    return variable.grad


@pytest.mark.parametrize("gradient", [lambda f, w: nv.grad(f)(w), by_backward], ids=["grad", "variables"])
@pytest.mark.parametrize("index", [int, nv.array])
def test_rows_that_carry_a_gradient_and_are_looked_at_keep_no_old_array(gradient, index, peak_bytes):
    def total(w):
        x = nv.ones((ROWS, WIDTH))
        for i in range(1, 40):
            x[index(i)] = x[index(i - 1)] * w
            assert x[index(i), 0] == 2**i
        return (x[:, 0] ** 2).sum()

    gradient(total, 2.0).eval()  # which compiles the kernels
    slope, peak = peak_bytes(lambda: gradient(total, 2.0).item())
    assert peak < 15 * ROWS * WIDTH * 4
    assert slope == pytest.approx(sum(2 * i * 2 ** (2 * i - 1) for i in range(40)))


def test_a_write_whose_gradient_needs_the_old_value_computes_it_again():
    def total(w):
        x = nv.ones((ROWS, WIDTH))
        for _ in range(4):
            x = x.at[nv.array([0])].multiply(w)
            assert x[0, 0] > 1
        return x[0, 0]

    assert nv.grad(total)(3.0).item() == by_backward(total, 3.0).item() == 4 * 3**3
