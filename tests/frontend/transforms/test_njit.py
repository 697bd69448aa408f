"""`nv.njit`: compiled functions inside a user's own Numba code."""

import collections
import gc

import numba
import numpy as np
import pytest
from helpers import assert_same, noise, run_python

import nuvec as nv
from nuvec import nn, optim


def test_a_leapfrog_in_numba_follows_a_gradient():
    precision = np.array([[2.0, 0.5], [0.5, 1.0]])
    slope = nv.njit(nv.value_and_grad(lambda x, scale: x @ precision @ x / 2 * scale), np.zeros(2), 1.0)

    def leapfrog(gradient, x, speed):
        for _ in range(50):
            energy, force = gradient(x, 3)
            speed = speed - 0.1 * force
            x = x + 0.1 * speed
        return energy, x

    start = np.array([1.0, -1.0]), np.zeros(2)
    wanted = leapfrog(lambda x, scale: (x @ precision @ x / 2 * scale, precision @ x * scale), *start)
    for got, want in zip(numba.njit(leapfrog)(slope, *start), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-12)


def test_a_model_has_its_bits_in_prange_and_keeps_its_weights():
    model, rows = nn.Sequential(nn.Linear(64, 256), nv.tanh, nn.Linear(256, 3)), np.array(noise(20, 64, 128))
    predict, wanted = nv.njit(model, rows[0].T[::2]), np.stack([model(x.T[::2]) for x in rows])

    @numba.njit(parallel=True)
    def each(rows):
        out = np.empty((len(rows), 64, 3), np.float32)
        for i in numba.prange(len(rows)):
            out[i] = predict(rows[i].T[::2])
        return out

    optim.SGD(1.0).update(model, nv.grad(lambda model: model(rows[0, :, :64]).sum())(model))
    del model
    gc.collect()
    assert_same(each(rows), wanted)


def test_tuples_numbers_and_shared_results():
    Pair, table, half = collections.namedtuple("Pair", "z flag"), nv.arange(3), nv.array(0.5)

    def f(x, pair):
        y = x * pair.z
        return [y, (y, x, table), nv.logical_not(pair.flag), pair.z * 2, half, ()]

    x = np.arange(2.0)
    y, (again, same, constant), flag, twice, number, nothing = nv.njit(f, x, Pair(1j, True))(x, (2j, False))
    assert (y.tolist(), flag, twice, number, nothing) == ([0, 2j], True, 4j, 0.5, ())
    y[...] = same[...] = constant[...] = 7
    assert (again.tolist(), x.tolist(), table.tolist()) == ([0, 2j], [0, 1], [0, 1, 2])


def test_a_solver_has_its_rare_code():
    def f(rate):
        return nv.odeint(lambda y, t: -rate * (y - nv.cos(t)), nv.array(0.0, nv.float64), np.array([0.0, 1.0]))[-1]

    rate = 1e6
    assert nv.njit(f, 1.0)(rate) == pytest.approx(np.cos(1) + np.sin(1) / rate, rel=1e-4)


def test_wrong_arguments_and_failed_checks_raise():
    def pick(x, i):
        return x[i]

    f, x = nv.njit(pick, np.zeros(3), 0), np.arange(3.0)
    caller = numba.njit(lambda x, i: f(x, i))
    with pytest.raises(nv.Error, match=r"pick: x must have shape \(3,\), but has size 2 along axis 0"):
        caller(x[:2], 0)
    with pytest.raises(IndexError, match=r"index 5 is out of range .*test_njit.py"):
        caller(x, 5)
    with pytest.raises(nv.Error, match="i is out of the range of int64"):
        f(x, np.uint64(2**64 - 1))
    for args in [(x.astype(np.float32), 0), (x, 0.5)]:
        with pytest.raises(numba.TypingError, match="pick was compiled for"):
            caller(*args)
    assert caller(x, 2) == 2


def test_a_failed_call_frees_its_arrays():
    source = """
        import contextlib, numpy as np, nuvec as nv
        from numba.core.runtime import rtsys
        f, x = nv.njit(lambda x, i: x[i] * x, np.ones(4), 0), np.ones(8)
        for args in [(x[::2], 0), (x[::2], 9), (x, 0)]:
            with contextlib.suppress(nv.Error):
                f(*args)
        print(rtsys.get_allocation_stats().alloc - rtsys.get_allocation_stats().free)
    """
    assert run_python(source, NUMBA_NRT_STATS="1").strip() == "0"


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_a_check_that_fails_in_a_worker_is_not_lost(layer):
    source = """
        import numba, numpy as np, nuvec as nv
        pick, x = nv.njit(lambda x, i: x[i], np.zeros(99), 0), np.ones(99)

        @numba.njit(parallel=True)
        def total(count):
            result = 0.0
            for i in numba.prange(count):
                result += pick(x, i)
            return result

        for count in (100, 99, 100):
            try:
                print(total(count))
            except IndexError as error:
                print(str(error).split(" for")[0])
    """
    lines = run_python(source, NUMBA_NUM_THREADS="2", NUMBA_THREADING_LAYER=layer).splitlines()
    assert [line.split(": ")[-1] for line in lines] == ["index 99 is out of range", "99.0", "index 99 is out of range"]


@pytest.mark.parametrize(
    ("f", "example", "message"),
    [
        (lambda x: x + nv.random.normal(()), 1.0, "global random key"),
        (lambda x: nv.debug.callback(print, x) or x, 1.0, "callback"),
        (lambda x: {"x": x}, 1.0, "not a dict"),
        (lambda x: x.astype(nv.float16), 1.0, "16-bit"),
        (nv.tanh, [1.0], "not a list"),
    ],
)
def test_what_numba_cannot_run_is_refused(f, example, message):
    with pytest.raises(nv.Error, match=message):
        nv.njit(f, example)
