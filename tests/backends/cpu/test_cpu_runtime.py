"""Threads, forks, signals, other CPUs and memory. What could crash or hang runs in a child process."""

import sys

import pytest
from helpers import assert_same, noise, posix_only, run_python

import nuvec as nv
from nuvec._backends.cpu.target import target

WORKLOAD = """
        import hashlib, numpy as np, nuvec as nv
        rng = np.random.default_rng(0)
        x, w = (nv.array(rng.standard_normal(shape, np.float32)) for shape in ((300, 700), (700, 203)))

        @nv.compile
        def work(x, w):
            y = nv.softmax(nv.tanh(x @ w / 20))
            return y, y.sum(0), y.sum(), nv.erf(x).max(1), x.astype(nv.float64).var(1), x[:, y.argmax(1)[:9]]

        def digest():
            return hashlib.sha256(b"".join(np.asarray(y).tobytes() for y in work(x, w))).hexdigest()
"""


@pytest.fixture(scope="module")
def digest():
    return run_python(WORKLOAD + "        print(digest())")


def test_the_number_of_threads_changes_no_bit():
    f = nv.compile(lambda x: (nv.softmax(x @ x.T), x.sum(), x.sum(0), nv.exp(x)))
    x, before = noise(300, 5000), nv.get_num_threads()
    try:
        nv.set_num_threads(1)
        want = f(x)
        for count in (2, 3, 7, 64):
            nv.set_num_threads(count)
            assert nv.get_num_threads() == count
            assert_same(f(x), want)
    finally:
        nv.set_num_threads(before)


@pytest.mark.parametrize(("count", "kind"), [(0, ValueError), (10**6, ValueError), (1.5, TypeError)])
def test_a_bad_number_of_threads_is_refused(count, kind):
    with pytest.raises(kind, match="set_num_threads"):
        nv.set_num_threads(count)


def test_the_environment_sets_the_number_of_threads():
    assert run_python("import nuvec as nv; print(nv.get_num_threads())", NUVEC_NUM_THREADS="5") == "5\n"


@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx,+avx2,+fma"), ("nehalem", "+sse4.2")])
def test_narrower_cpus_give_the_same_bits(digest, cpu, features):
    if not all(map(target().has, features.replace("+", "").split(","))):
        pytest.skip(f"this CPU lacks {features}")
    assert run_python(WORKLOAD + "        print(digest())", NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features) == digest


@posix_only
@pytest.mark.parametrize(
    "call",
    [
        "endless(nv.ones(2))",
        "endless(nv.ones(100))",
        "nv.compile(nv.vmap(endless))(nv.stack([-nv.ones(2)] * 8 + [nv.ones(2)] * 8))",
    ],
    ids=["scalar kernel", "driver loop", "on a worker"],
)
def test_ctrl_c_stops_a_compiled_loop(call):
    source = f"""
        import os, signal, threading, nuvec as nv
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @nv.compile
        def endless(x):
            nv.debug.callback(start, x.sum())
            return nv.while_loop(lambda x: x.sum() > 0, lambda x: nv.sqrt(x + 1), x)

        timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
        start = lambda _: timer.ident or timer.start()
        try:
            {call}
        except KeyboardInterrupt:
            print("stopped", endless(-nv.ones(2)).tolist())
    """
    assert run_python(source, timeout=60, NUVEC_NUM_THREADS="2") == "stopped [-1.0, -1.0]\n"


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("statement", "rounds"),
    [
        ("scaled(small, i)", 1500),
        ("nv.compile(lambda x: x + i)(small)", 1500),
        ("total += nv.array(block)", 2500),
    ],
    ids=["static ints", "dropped functions", "unread total"],
)
def test_resident_memory_levels_off(statement, rounds):
    source = f"""
        import gc, warnings, numpy as np, nuvec as nv
        warnings.simplefilter("ignore")
        scaled, small = nv.compile(lambda x, n: x * n), nv.ones(8)
        block, total = np.ones(100_000, np.float32), nv.zeros(100_000)
        for half in range(2):
            peak = 0
            for i in range(half * {rounds}, (half + 1) * {rounds}):
                {statement}
                if i % 100 == 0:
                    gc.collect()
                    peak = max(peak, int(open("/proc/self/statm").read().split()[1]) * 4096)
            print(peak)
    """
    first, second = map(int, run_python(source).split())
    assert second < 1.1 * first
