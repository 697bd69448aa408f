"""When the system refuses memory or threads, the error is ours, nothing changes, and the process goes on."""

import sys

import pytest
from helpers import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")

LIMITING = """
        import contextlib, copy, resource, numpy as np, nuvec as nv
        from nuvec import nn, optim

        @contextlib.contextmanager
        def room(mebibytes):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            before = resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(resource.RLIMIT_AS, (used + int(mebibytes * 2**20), before[1]))
            try:
                yield
            finally:
                resource.setrlimit(resource.RLIMIT_AS, before)

        def failure(call):
            try:
                nv.eval(call())
            except MemoryError as error:
                return "ours" if isinstance(error, nv.Error) else repr(error)
"""


def test_each_way_to_ask_for_too_much(tmp_path):
    source = f"""
        large = nv.array(np.ones((4096, 4096), "f"))
        host, row, path = np.asarray(large), large[0].eval(), {str(tmp_path / "large")!r}
        for suffix in (".safetensors", ".npz"):
            nv.save(path + suffix, [large])

        @nv.compile_mut
        def step(state, x):
            state["n"] += 1
            state["rows"][0] += nv.random.uniform()
            return x * state["n"]

        state = dict(n=nv.array(0), rows=nv.zeros((64, 512)))
        kept = [step(state, large) for _ in range(3)]
        before, turned = nv.tree.map(np.array, (state, nv.random.get_state())), nv.compile(lambda x: x + 1)
        kept += [turned(large) for _ in range(3)]
        calls = dict(
            step=lambda: step(state, large),
            compiled=lambda: turned(large),
            strided_input=lambda: turned(large.T),
            numpy_input=lambda: turned(host.T),
            new_kernel=lambda: nv.compile(lambda x: nv.erf(x) * x)(row),
            by_numpy=lambda: large + large,
            broadcast=lambda: row[:, None] * row,
            reshape=lambda: large.T.reshape(-1),
            concat=lambda: nv.concat([large, large]),
            cast=lambda: large.astype(nv.float64),
            array=lambda: nv.array(host),
            export=lambda: large.__array__(copy=True),
            tolist=large.tolist,
            tobytes=large.tobytes,
            load=lambda: nv.load(path + ".safetensors"),
            load_npz=lambda: nv.load(path + ".npz"),
            save=lambda: nv.save(path + ".safetensors", [large.T]),
            absurd=lambda: nv.random.uniform(shape=(2**25, 2**25), key=nv.random.key(0)),
        )
        with room(16):
            found = {{name: failure(call) for name, call in calls.items()}}
            assert (row + row).tolist() == [2] * 4096
        assert set(found.values()) == {{"ours"}}, {{name: x for name, x in found.items() if x != "ours"}}
        after = nv.tree.leaves((state, nv.random.get_state()))
        assert all(map(np.array_equal, after, nv.tree.leaves(before)))
        assert step(state, large)[0, 0].item() == 4 and nv.load(path + ".safetensors")["0"][0, 0].item() == 1
    """
    run_python(LIMITING + source, NUVEC_NUM_THREADS="1")


def test_threads_that_cannot_start_change_no_result():
    """The room is too small for a worker's scratch memory, then for its stack, and then for all but a few."""
    source = """
        product, x = nv.compile(lambda x: x @ x), nv.array(np.eye(150, dtype="f"))
        want = [product(x) for _ in range(3)][-1].tobytes()
        for mebibytes in (2, 4.5, 30):
            nv.set_num_threads(64)
            with room(mebibytes):
                assert product(x).tobytes() == want and nv.get_num_threads() < 64
    """
    run_python(LIMITING + source, NUVEC_NUM_THREADS="1")
