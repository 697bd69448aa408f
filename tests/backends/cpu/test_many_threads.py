"""What can be told about 16 and 64 threads on fewer cores: how work is cut into tasks, and that each runs once."""

import gc
import weakref

import numpy as np
import pytest
from helpers import assert_same, noise, run_python, sum_in_documented_order

import nuvec as nv
from nuvec._backends.cpu.loader import routine
from nuvec._backends.cpu.runtime import frame, native_driver, table

pytestmark = pytest.mark.usefixtures("restore_threads")


@pytest.fixture
def calls(monkeypatch):
    """Each kernel's call as it is planned, with the most threads that may share it."""
    seen, threads_for = [], table.Table._threads_for

    def record(self, call):
        seen.append((call, threads_for(self, call)))
        return seen[-1][1]

    monkeypatch.setattr(table.Table, "_threads_for", record)
    return seen


def work(calls):
    return sum(call.nanoseconds for call, _ in calls)


def speedup(calls, threads):
    """If all tasks of a call took equally long."""
    return work(calls) / sum(
        call.nanoseconds * -(-call.tasks // min(most, threads)) / call.tasks for call, most in calls
    )


def places(limit, *shape):
    return np.random.default_rng(1).integers(-limit, limit, shape)


def zeros(*shape, dtype=np.float32):
    return nv.array(np.zeros(shape, dtype))


PROGRAMS = {
    "a map": lambda: (nv.negative, zeros(1 << 21)),
    "rows": lambda: (lambda x: x.sum(1), zeros(4096, 1024)),
    "wide columns": lambda: (lambda x: (x.sum(0), x.max(0)), zeros(2000, 2048)),
    "blocks of columns": lambda: (lambda x: (x.sum(0), x.max(0)), zeros(6 * 4096, 320)),
    "a gather": lambda: (lambda x, i: x[i], zeros(1000), places(1000, 1 << 20)),
    "single elements": lambda: (lambda x, i, v: x.at[i].add(v), zeros(9000), places(9000, 1 << 20), zeros(1 << 20)),
    "short rows": lambda: (lambda x, i, v: x.at[i].add(v), zeros(500, 8), places(500, 1 << 19), zeros(1 << 19, 8)),
    "long rows": lambda: (lambda x, i, v: x.at[i].add(v), zeros(4, 1 << 15), places(4, 100), zeros(100, 1 << 15)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_more_threads_get_more_tasks_but_no_more_work(calls, name):
    (f, *args), totals = PROGRAMS[name](), []
    nv.set_num_threads(1)
    compiled = nv.compile(f)
    want = compiled(*args)
    for threads in (16, 64):
        nv.set_num_threads(threads)
        calls.clear()
        assert_same(compiled(*args), want)
        assert speedup(calls, threads) > 0.7 * threads
        totals.append(work(calls))
    assert totals[1] < 1.1 * totals[0]


def test_a_program_is_planned_once_for_each_number_of_threads(calls):
    f, x = nv.compile(lambda x: (x.sum(0), x[:2] * 2)), noise(1000, 700)
    want = nv.array(sum_in_documented_order(np.asarray(x).T))
    planned = []
    for threads in (5, 5, 1, 1, 16, 5, 1, 16):
        nv.set_num_threads(threads)
        calls.clear()
        assert_same(f(x)[0], want)
        planned += [threads] * bool(calls)
    assert planned == [5, 1, 16]


def test_a_replanned_program_goes_with_its_function(monkeypatch):
    hosts, make = [], table._Host
    monkeypatch.setattr(table, "_Host", lambda *args: hosts.append(weakref.ref(host := make(*args))) or host)
    f, x = nv.compile(lambda x: x.sum(0)), np.ones((1000, 700), np.float32)
    for threads in (1, 3):
        nv.set_num_threads(threads)
        f(x)
    del f
    gc.collect()
    assert [host() for host in hosts] == [None, None]


@pytest.mark.parametrize("threads", [1, 3, 16, 64])
@pytest.mark.parametrize(
    ("shape", "index_shape", "kind"),
    [((70,), (300_001,), "add"), ((9001,), (40_003,), "max"), ((300, 5), (9001,), "set"), ((7, 1100), (20,), "add")],
)
def test_scatters_keep_their_order(threads, shape, index_shape, kind):
    nv.set_num_threads(threads)
    x, i, values = noise(*shape), places(shape[0], *index_shape), noise(*index_shape, *shape[1:], seed=2)
    want, f = np.array(x), nv.compile(lambda x, i, values: getattr(x.at[i], kind)(values))
    if kind == "set":
        want[i] = values
    else:
        {"add": np.add, "max": np.maximum}[kind].at(want, i, np.asarray(values))
    assert_same(f(x, i, values), nv.array(want))
    i[-2] = -shape[0] - 1
    with pytest.raises(IndexError, match=f"index {i[-2]} is out of range"):
        f(x, i, values)


@pytest.mark.parametrize("threads", [1, 16])
def test_scatters_along_later_axes(threads):
    def f(x, i, j, v):
        return x.at[nv.arange(len(x))[:, None], i].add(v), x.at[:, j].add(v)

    nv.set_num_threads(threads)
    x, i, j, v = np.asarray(noise(40, 50)), places(50, 40, 1003), places(50, 1003), np.asarray(noise(40, 1003))
    want = x.copy(), x.copy()
    np.add.at(want[0], (np.arange(40)[:, None], i), v)
    np.add.at(want[1], (slice(None), j), v)
    assert_same(nv.compile(f)(x, i, j, v), tuple(map(nv.array, want)))


def _counting_module():
    kernel = frame.KernelBuilder()
    counts = kernel.next_pointer()
    with kernel.fn.loop(kernel.begin, kernel.end) as task:
        counts.at(task).store(counts.at(task).load() + 1)
    return kernel.module


@pytest.mark.skipif(frame.CHECKED, reason="the table is written by hand")
@pytest.mark.parametrize("threads", [2, 3, 16, 64])
def test_each_task_of_many_short_jobs_runs_once(threads):
    nv.set_num_threads(threads)
    sizes, written = np.random.default_rng(0).integers(2, 14, 500) ** 3 // 4, table.Table(1)
    for tasks in sizes.tolist():
        counts = frame.address(native_driver.FIRST_ARRAY_SLOT, 0)
        written.call(frame.Call(routine(_counting_module), [counts], tasks, 1e9))
    run, counts = written.bind(0, 0, np.zeros(1)), np.zeros(600, np.int64)
    for _ in range(20):
        run(counts)
    np.testing.assert_array_equal(counts, 20 * (np.arange(600)[:, None] < sizes).sum(1))


def test_a_waiting_caller_needs_no_timeout():
    """On Windows the shortest can take 15 ms. Here it is an hour."""
    source = """
        import nuvec as nv
        from nuvec._backends.cpu.runtime import frame
        frame.POLL_INTERVAL_NS = 3600 * 10**9

        def count_down(_, n):
            return None, nv.while_loop(lambda n: n.sum() > 0, lambda n: n - 1, n)

        steps = nv.zeros((2, 50_000)) + nv.array([[500], [2000]])  # the worker's iteration is the longer one
        f = nv.compile(lambda steps: nv.scan(count_down, None, steps)[1])
        print(max(f(steps).max().item() for _ in range(5)))
    """
    assert run_python(source, NUVEC_NUM_THREADS="2") == "0.0\n"
