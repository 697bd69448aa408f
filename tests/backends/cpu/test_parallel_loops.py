"""A loop without a carry runs its iterations as tasks of the thread pool."""

import numpy as np
import pytest
from helpers import assert_same, noise, posix_only, run_python

import nuvec as nv
from nuvec._backends.cpu.program import CpuProgram
from nuvec._compiler.planner import make_plan
from nuvec._core.graph.tape import trace


def mapped(f, xs):
    return nv.scan(lambda _, x: (None, f(x)), None, xs)[1]


def layer(x):
    return nv.softmax(x @ x.T) @ x


@pytest.mark.parametrize("count", [2, 3, 17])
def test_iterations_have_the_bits_of_a_python_loop_on_any_threads(count, restore_threads):
    def nested(xs):
        return mapped(lambda pair: mapped(layer, pair) + nv.fori_loop(0, 3, lambda _, x: layer(x), pair[0]), xs)

    xs = noise(count, 2, 70, 40)
    want = nv.stack([nv.stack([layer(x) for x in pair]) + layer(layer(layer(pair[0]))) for pair in xs])
    for planned_for in (1, 2, 7):
        nv.set_num_threads(planned_for)
        compiled = nv.compile(nested)
        for threads in (planned_for, 5):
            nv.set_num_threads(threads)
            assert_same(compiled(xs), want)
    assert f"repeat, as {count} independent tasks" in compiled.explain(xs)


def test_the_first_iteration_that_fails_is_reported():
    f = nv.compile(lambda xs, places: mapped(lambda row: layer(row[0])[row[1]], (xs, places)))
    xs, places = noise(16, 70, 40), np.zeros(16, np.int64)
    places[7:] = np.arange(107, 116)  # the second thread starts at a failure
    for _ in range(20):
        with pytest.raises(IndexError, match="107"):
            f(xs, places)
    assert_same(f(xs, places * 0), nv.stack([layer(x)[0] for x in xs]))


def test_in_reverse_that_is_the_last_row():
    f = nv.compile(lambda *xs: nv.scan(lambda _, row: (None, layer(row[0])[row[1]]), None, xs, reverse=True)[1])
    xs, places = noise(16, 70, 40), np.zeros(16, np.int64)
    assert_same(f(xs, places), nv.stack([layer(x)[0] for x in xs]))
    places[:9] = np.arange(100, 109)
    with pytest.raises(IndexError, match="108"):
        f(xs, places)


def test_callbacks_keep_their_order():
    seen = []

    def step(row):
        nv.debug.callback(lambda number: seen.append(int(number)), row[1])
        return layer(row[0])

    nv.eval(nv.compile(lambda xs: mapped(step, (xs, nv.arange(16))))(noise(16, 70, 40)))
    assert seen == list(range(16))


def test_the_profile_counts_the_kernels_of_all_threads_and_the_time_once():
    f, xs = nv.compile(lambda xs: mapped(layer, xs)), noise(200, 70, 40)
    f(xs)
    with nv.profile() as profile:
        f(xs)
    assert [record.calls for record in profile.records if record.name.startswith("matmul")] == [200, 200]
    assert 0 < profile.kernel_seconds <= profile.wall_seconds


def test_the_checked_mode_follows_each_task():
    source = """
        import numpy as np, pytest, nuvec as nv
        from nuvec._backends.cpu.program import CpuProgram
        from nuvec._compiler.planner import make_plan
        from nuvec._core.graph.tape import trace

        xs = np.arange(8 * 64 * 64, dtype=np.float32).reshape(8, 64, 64) % 5
        squares = lambda nodes: [nv.scan(lambda _, x: (None, x @ x + 1), None, nv.Array._of(nodes[0]))[1]._read()]
        plan = make_plan(trace("test", [nv.array(xs)._type], squares).tape)
        np.testing.assert_array_equal(CpuProgram(plan).run([xs])[0], xs @ xs + 1)
        with pytest.raises(nv.DeviceError, match="tried to read"):
            CpuProgram(plan).run([xs[:-1]])
        print(plan.steps[-1].tasks)
    """
    assert run_python(source, NUVEC_CHECKED="1") == "8\n"


@posix_only
@pytest.mark.parametrize("width", [2, 100], ids=["scalar kernel", "driver loop"])
@pytest.mark.parametrize("first", [0, 15], ids=["on the caller", "on a worker"])
def test_ctrl_c_stops_every_task(first, width):
    source = f"""
        import os, signal, threading, nuvec as nv
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def step(_, x):
            endless = nv.while_loop(lambda y: y.sum() > 0, lambda y: nv.sqrt(y + 1), x[0, :{width}])
            return None, x @ x + endless.sum()

        f, xs = nv.compile(lambda xs: nv.scan(step, None, xs)[1]), -nv.ones((16, 100, 100))
        want = f(xs)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            f(nv.where(nv.arange(16)[:, None, None] >= {first}, 1, xs))
        except KeyboardInterrupt:
            print("stopped", bool(nv.array_equal(f(xs), want)))
    """
    assert run_python(source, timeout=100, NUVEC_NUM_THREADS="2") == "stopped True\n"


def test_loops_share_their_scratch_memory():
    def bytes_needed(loops):
        def f(nodes):
            xs = nv.Array._of(nodes[0])
            return [sum(mapped(lambda x, n=n: layer(x + n).sum(0), xs) for n in range(2, 2 + loops))._read()]

        return CpuProgram(make_plan(trace("test", [nv.zeros((8, 200, 40))._type], f).tape)).pooled[-1][0][0]

    assert bytes_needed(6) < 1.1 * bytes_needed(1)
