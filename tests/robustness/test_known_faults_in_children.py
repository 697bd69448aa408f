"""Known faults that would crash or hang the interpreter. Each runs uncompiled and compiled, three times."""

import os

import pytest
from helpers import run_python


def test_integer_division_never_traps():
    run_python("""
        import numpy as np, nuvec as nv
        np.seterr(all="ignore")
        def divided(a, b):
            return a // b, a % b
        for dtype in (np.int32, np.int64):
            a, b = np.array([np.iinfo(dtype).min] * 2 + [5, 0], dtype), np.array([-1, 0, 0, 0], dtype)
            for f in [divided, nv.compile(divided)] * 3:
                assert np.array_equal(f(nv.array(a), nv.array(b)), divided(a, b))
                for number in (-1, 0):
                    assert np.array_equal(f(nv.array(a), number), divided(a, number))
    """)


@pytest.mark.parametrize(
    ("uncompiled", "compiled"), [([100_000], 1_100), pytest.param([100_000] * 3, 100_000, marks=pytest.mark.long)]
)
def test_deep_and_wide_graphs_need_no_recursion(uncompiled, compiled):
    source = f"""
        import numpy as np, nuvec as nv
        def chain(x, length):
            for _ in range(length):
                x = x + 1
            return x
        for length in {uncompiled}:
            chain(nv.array(0.0), length)
            value, pullback = nv.vjp(lambda x: chain(x, length), nv.array(0.0))
            assert (value.item(), pullback(nv.array(1.0))[0].item()) == (length, 1)
            del value, pullback
        both = nv.compile(nv.value_and_grad(chain))
        for _ in range(3):
            assert [x.item() for x in both(nv.array(0.0), {compiled})] == [{compiled}, 1]
        parts = [nv.array(np.int32([i, -i])) for i in range(7_000)]
        for stack in [nv.stack, nv.compile(nv.stack)] * 3:
            assert stack(parts).tolist() == [[i, -i] for i in range(7_000)]
    """
    run_python(source, timeout=900)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_four_threads_in_one_large_function_and_forks_after_a_parallel_kernel():
    source = """
        import os, threading, numpy as np, nuvec as nv
        from concurrent.futures import ThreadPoolExecutor
        from nuvec._backends.cpu.runtime import native_pool
        from nuvec._backends.cpu.runtime import threads

        rng = np.random.default_rng(0)
        x, w = (nv.array(rng.standard_normal(shape, np.float32)) for shape in ((300, 700), (700, 203)))

        def work(x, w):
            y = nv.softmax(nv.tanh(x @ w / 20))
            return y, y.sum(0), y.sum()

        def results(_=None):
            return {b"".join(y.tobytes() for y in f(x, w)) for f in [work, compiled] * 3}

        def fork():
            if not (child := os.fork()):
                os._exit(0 if results() == want and threads.pool()[native_pool.STARTED] == 3 else 1)
            statuses.append(os.waitpid(child, 0)[1])

        compiled, statuses = nv.compile(work), []
        want = results()
        assert len(want) == 1
        with ThreadPoolExecutor(4) as pool:
            assert all(found == want for found in pool.map(results, range(24)))
        fork()
        other = threading.Thread(target=fork)
        other.start()
        while other.is_alive():
            assert results() == want
        assert statuses == [0, 0], statuses
    """
    run_python(source, NUVEC_NUM_THREADS="3")
