"""`multiprocessing`, threads that race, and leaving the interpreter. All of it runs in child processes."""

import os
import subprocess
import sys

import pytest
from helpers import needs_fork, run_python

POOLS = """
import multiprocessing, sys, threading
from concurrent.futures import ProcessPoolExecutor
import numpy as np, nuvec as nv
from nuvec import nn

@nv.compile
def predict(model, x):
    return model(x)

def double(x):
    return x + x

def job(f, model, x):
    return f(x), predict(model, x), model

def inherited(_):
    return predict(model, x)

def main():
    context, args = multiprocessing.get_context(sys.argv[1]), (nv.compile(double), model, x + 0)
    with context.Pool(1) as pool:
        found.append(pool.apply(job, args))
        try:
            pool.apply(nv.reshape, (x, (7,)))
        except nv.Error as error:
            found.append(error.op_name)
        assert sys.argv[1] != "fork" or pool.apply(inherited, [0]).tobytes() == want
    with ProcessPoolExecutor(1, context) as pool:
        found.append(pool.submit(job, *args).result())

if __name__ == "__main__":
    model, x, found = nn.Linear(200, 200), nv.array(np.eye(200, dtype="f")), []
    want = [predict(model, x) for _ in range(3)][-1].tobytes()
    main()
    if sys.argv[1] == "fork":
        other = threading.Thread(target=main)
        other.start(), other.join()
    assert found[1::3] == ["reshape"] * (1 + (sys.argv[1] == "fork")) and len(found) % 3 == 0
    for doubled, predicted, returned in found[::3] + found[2::3]:
        assert (np.asarray(doubled) == 2 * np.eye(200)).all() and predicted.tobytes() == want
        assert type(returned.weight) is nv.Param and returned(x).tobytes() == want
"""


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_pools_take_arrays_modules_and_compiled_functions(method, tmp_path):
    (script := tmp_path / "pools.py").write_text(POOLS)
    environment = os.environ | {"NUVEC_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, script, method], env=environment, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()


@needs_fork
def test_a_fork_while_another_thread_imports_compiles_or_runs_kernels():
    source = """
        import itertools, os, signal, sys, threading, time, numpy as np, nuvec as nv

        def work(size):
            x = nv.ones((150, 150))
            assert nv.compile(lambda x: (x @ x)[:size, :3].sum())(x).item() == 450 * size
            assert nv.linalg.solve(nv.eye(2), nv.ones(2)).tolist() == nv.sort(nv.ones(2)).tolist()

        def keep_busy():
            for size in itertools.cycle(range(4, 100)):
                work(size)
                time.sleep(0.03)

        other = threading.Thread(target=keep_busy, daemon=True)
        other.start()
        while "nuvec._core.graph.node" not in sys.modules:
            time.sleep(0.001)
        for turn in range(12):
            if not (child := os.fork()):
                signal.alarm(120)
                work(3)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, turn
        assert other.is_alive()
    """
    run_python(source, timeout=300, NUVEC_NUM_THREADS="2")


@needs_fork
def test_every_late_import_makes_a_fork_wait(tmp_path):
    source = """
        import sys, numpy as np, nuvec as nv
        from nuvec._core.base.forks import fork

        class Spy:
            def find_spec(self, name, *rest):
                if not fork.lock._is_owned():
                    print(name)

        sys.meta_path.insert(0, Spy())
        x, model = nv.ones((3, 3)), nv.nn.Linear(3, 3)
        nv.eval(nv.einsum("ab,bc,cd", x, x, x), nv.fft.fft(x), nv.linalg.qr(x), nv.sort(x), x.astype(nv.bfloat16))
        nv.eval(nv.unique(x), nv.median(x), nv.cumsum(x), nv.random.normal((3,)), np.linalg.norm(x))
        nv.eval(nv.grad(lambda x: nv.scan(lambda c, row: (c * row, c), x[0], x)[0].sum())(x))
        nv.eval(nv.optim.clip_grad_norm(model, 1.0))
        for name in ("w.safetensors", "w.npz", "w.safetensors.index.json"):
            model.save_weights(FOLDER + name)
            model.load_weights(FOLDER + name)
    """
    assert run_python(source.replace("FOLDER", repr(f"{tmp_path}/"))) == ""


def test_eight_threads_share_a_function_that_evicts_and_a_reader_sees_only_whole_states():
    source = """
        import sys, time, warnings, numpy as np, nuvec as nv
        from concurrent.futures import ThreadPoolExecutor
        warnings.simplefilter("ignore")
        sys.setswitchinterval(1e-5)

        scaled = nv.compile(lambda pair, n: pair[0] * n + pair[1], cache_capacity=3)
        added = nv.compile_mut(lambda total, n: total.assign(total + n), cache_capacity=2)

        def call(seed):
            x, total, want = nv.array([seed]), nv.array([0]), 0
            for n in np.random.default_rng(seed).integers(0, 5, 40).tolist():
                for _ in range(3):
                    assert scaled((x, x), n).item() == seed * n + seed
                    assert added(total, n).item() == (want := want + n)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(call, range(8)))
        assert scaled.cache_info().currsize == 3

        @nv.compile_mut
        def step(state, i):
            state[0][0] += 1
            slow = nv.fori_loop(0, 20_000, lambda _, x: nv.sqrt(x + 1), state[0][0, 0])
            state[0][-1] += nv.arange(2)[i + (slow < 0)]

        def read():
            while not is_done:
                kept = state[0].copy()
                first, last = np.array(kept)[[0, -1], 0]
                assert first == last == kept[0, 0].item()
                del kept
                time.sleep(1e-4)  # so that a step finds the array unshared

        state, is_done = [nv.Param(nv.zeros((64, 512)))], False
        with ThreadPoolExecutor(1) as pool:
            reader = pool.submit(read)
            try:
                for turn in range(300):
                    try:
                        step(state, nv.array(1 + turn % 3 // 2))
                    except IndexError:
                        pass
            finally:
                is_done = True
            reader.result()
        assert state[0][0, 0].item() == state[0][-1, 0].item() == 200
    """
    run_python(source, timeout=300)


BUSY = {
    "a parallel kernel": "product(x)",
    "an endless loop": "endless(nv.ones(100))",
    "the compiler": "nv.compile(lambda x: x[:turn + 1].sum() * nv.exp(x[0, :turn % 9]))(x)",
}


@pytest.mark.parametrize("activities", [[], list(BUSY.values())], ids=["workers spin", "daemon threads are at work"])
def test_the_interpreter_exits_cleanly(activities):
    source = """
        import itertools, threading, time, nuvec as nv
        product, x = nv.compile(lambda x: x @ x), nv.ones((150, 150))
        endless = nv.compile(lambda x: nv.while_loop(lambda x: x.sum() > 0, lambda x: nv.sqrt(x + 1), x))

        def repeat(statement):
            for turn in itertools.count():
                eval(statement, globals() | locals())

        product(x), endless(-nv.ones(100))
        for statement in ACTIVITIES:
            threading.Thread(target=repeat, args=[statement], daemon=True).start()
            time.sleep(0.05)
        print(product(x)[0, 0].item())
    """
    assert run_python(source.replace("ACTIVITIES", repr(activities)), NUVEC_NUM_THREADS="3") == "150.0\n"
