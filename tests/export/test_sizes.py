"""What a trace assumed about a free size holds for all sizes, or is checked in the model, or is refused."""

import math

import numpy as np
import pytest

import nuvec as nv
from export.runs import RunError


def count(n):
    return np.arange(1, n + 1, dtype=np.float32)


FUNCTIONS = {
    "a branch on the size": lambda xp, x: x * 2 if x.shape[0] > 8 else x[::-1],
    "a size that is special": lambda xp, x: -x if x.shape[0] in (1, 12) else x,
    "parity": lambda xp, x: x + 1 if x.shape[0] % 2 else x,
    "arithmetic": lambda xp, x: x / x.shape[0] ** 0.5 + -x.shape[0] // 3 + math.ceil(x.shape[0] / 4) + x.shape[0] % -5,
    "a size that is fixed in one branch": lambda xp, x: x + float(x.shape[0] if x.shape[0] < 4 else 0),
    "slices": lambda xp, x: xp.concatenate([x[1:], x[:-2:3], x[::-2], x[x.shape[0] // 2 :]]),
    "a slice that starts beyond a short axis": lambda xp, x: x[1::-2],
    "fftshift": lambda xp, x: xp.fft.fftshift(x) - 2 * xp.fft.ifftshift(x),
    "a mean": lambda xp, x: x - x.mean(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_size_gives_numpys_result(name, export):
    model = export(lambda x: FUNCTIONS[name](nv, x), count(6), dynamic_axes={0: [0]})
    for n in (*range(1, 20), 1000):
        np.testing.assert_allclose(model(count(n))[0], FUNCTIONS[name](np, count(n)), rtol=1e-6)


def test_sizes_that_the_function_does_not_take_fail_the_run(export):
    def f(x):
        assert x.shape[0] <= 10
        return x

    model = export(f, count(3), dynamic_axes={0: [0]})
    assert model(count(10))[0].shape == (10,)
    for n in 0, 11:
        with pytest.raises(RunError, match=r"does not take these sizes; its example had x.shape\[0\] <= 10"):
            model(count(n))


def test_an_empty_example_is_served_too(export):
    model = export(lambda past, x: nv.concat([past, x]).sum(), count(0), count(1), dynamic_axes={0: [0]})
    assert [model(count(n), count(1))[0] for n in (0, 1, 4)] == [1, 2, 11]


def test_axes_that_are_equal_by_chance_stay_apart_and_tied_ones_are_checked(export):
    def f(x, y):
        return (x + y).reshape(x.shape[::-1])

    model = export(f, np.ones((2, 2)), np.ones((2, 2)), dynamic_axes={0: [0, 1], 1: [0, 1]})
    for shape in (3, 5), (4, 4), (1, 2):
        assert model(np.ones(shape), np.ones(shape))[0].shape == shape[::-1]
    with pytest.raises(RunError, match="does not take these sizes"):
        model(np.ones((3, 5)), np.ones((1, 5)))


def test_the_example_is_served_although_it_broadcasts(export):
    model = export(nv.add, count(1), count(2), dynamic_axes={0: [0], 1: [0]})
    assert [model(count(a), count(b))[0].tolist() for a, b in ((1, 2), (3, 3))] == [[2, 3], [2, 4, 6]]


def test_two_free_axes_may_meet(export):
    model = export(lambda x: x.T if x.shape[0] == x.shape[1] else x, np.ones((3, 700)), dynamic_axes={0: [0, 1]})
    x = np.arange(49.0).reshape(7, 7)
    np.testing.assert_array_equal(model(x)[0], x.T)
    np.testing.assert_array_equal(model(x[1:])[0], x[1:])


def test_a_size_does_not_wrap_where_pythons_integers_do_not(export):
    model = export(lambda x: x[0] * x.shape[0] ** 4, count(3), dynamic_axes={0: [0]})
    assert model(count(1000))[0] == np.float32(1e12)
    with pytest.raises(RunError, match="does not take these sizes"):
        model(count(1 << 16))


@pytest.mark.parametrize("f", [lambda x: sum(x), lambda x: x * math.log(x.shape[0]), lambda x: x * (3 ** x.shape[0])])
def test_an_axis_that_the_function_fixes_is_refused(f, export):
    with pytest.raises(nv.Error, match=r"export_onnx: x.shape\[0\] cannot be a free axis: .* x.shape\[0\] == 3"):
        export(f, count(3), dynamic_axes={0: [0]})
