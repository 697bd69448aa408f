"""The gradient of a Python loop that reads or writes parts of an array is right, and its size is linear."""

import tracemalloc

import numpy as np
import pytest

import nuvec as nv
from nuvec._core.graph.scope import serials
from nuvec._core.graph.tape import record
from nuvec.autograd import trained


def recurrence(x):
    y = nv.zeros_like(x)
    for i in range(2, len(x)):
        y[i] = y[i - 2 : i].sum(0) / 3 + nv.sin(x[i])
    return (y * y).sum()


def in_place(x):
    x = nv.sin(x)
    for i in range(1, len(x)):
        x[i, 1:] += x[i - 1, 0]
        x[i, 0] *= 0.5
    return (x * x).sum()


LOOPS = {
    "rows": lambda x: sum((x[i] ** 2).sum() for i in range(len(x))),
    "iteration": lambda x: sum((row**2).sum() for row in nv.sin(x)),
    "elements": lambda x: sum(x[i, 0] * x[-1 - i, 1] for i in range(len(x))),
    "columns": lambda x: sum((x.T[:, i] ** 2).sum() for i in range(len(x))),
    "windows": lambda x: sum((x[i : i + 3] ** 2).sum() for i in range(len(x) - 2)),
    "array indices": lambda x: sum((x[nv.array([i, 0])] ** 2).sum() for i in range(len(x))),
    "a recurrence": recurrence,
    "in place": in_place,
}


def computed_elements(loop, rows):
    """By the backward pass."""
    sizes = []

    def count(x):
        _, pullback = nv.vjp(loop, x)
        start = next(serials)
        tape = record([], [pullback(1.0)[0]._read()], lambda node: node.serial > start and bool(node.inputs)).tape
        sizes.extend(equation.types[0].size for equation in tape.equations if not equation.prim.view)
        return x

    nv.eval_shape(count, nv.ones((rows, 3)))
    return sum(sizes)


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_four_times_the_rows_take_about_four_times_the_work(loop):
    assert 160 < computed_elements(loop, 160) < 5 * computed_elements(loop, 40)


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_the_gradient_matches_finite_differences(loop):
    x = np.random.default_rng(0).standard_normal((14, 3))
    nv.testing.check_gradients(loop, nv.array(x))
    variable = trained(x)
    loop(variable).backward()
    np.testing.assert_allclose(variable.grad, nv.grad(loop)(x), rtol=1e-12)


def random_index(random, shape):
    def part(size):
        start, step = int(random.integers(size)), int(random.choice([1, 1, 2, -1]))
        stop = start + step * int(random.integers(1, 4))
        return [start, slice(None), slice(start, stop if stop >= 0 else None, step)][random.integers(3)]

    return tuple(map(part, shape))


@pytest.mark.parametrize("seed", range(6))
def test_random_reads_and_writes_against_numpy(seed):
    shape = (13, 9)

    def linear(y):
        random, total = np.random.default_rng(seed), 0.0
        for _ in range(40):
            index, kind = random_index(random, shape), random.integers(4)
            if kind == 0:
                y[index] = total
            elif kind == 1:
                y[index] = y[index] * 2
            total = total / 2 + (y[index] if kind != 3 else y[random.integers(13, size=2)]).sum()
        return total

    slopes = np.array([linear(unit.reshape(shape)) for unit in np.eye(13 * 9)]).reshape(shape)
    np.testing.assert_allclose(nv.grad(lambda x: linear(x + 0))(np.ones(shape)), slopes)
    # Where the slope is 0 the element was dropped, so an infinite slope before that does no harm.
    x = np.where(slopes == 0, 0.0, 0.25)
    np.testing.assert_allclose(nv.grad(lambda x: linear(nv.sqrt(x)))(x), slopes)


def test_the_versions_of_a_written_array_are_not_kept():
    x = nv.ones((128, 256)).eval()
    nv.grad(recurrence)(x[:16]).eval()
    tracemalloc.start()
    try:
        _, pullback = nv.vjp(recurrence, x)
        pullback(1.0)[0].eval()
        assert tracemalloc.get_traced_memory()[1] < 64 * x.nbytes
    finally:
        tracemalloc.stop()


def test_compiled():
    x = np.random.default_rng(0).standard_normal((14, 3))
    assert np.array_equal(nv.compile(nv.grad(recurrence))(x), nv.grad(recurrence)(x))
