"""What threads and forked processes inherit: the default dtype and device, and random streams of their own."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import needs_fork, run_python

import nuvec as nv
from nuvec import random
from nuvec._core.base.context import threads_off_fast_path


@pytest.fixture(autouse=True)
def _restored_defaults():
    yield
    nv.set_default_dtype(nv.float32)
    nv.set_default_device(nv.cpu())


def in_thread(f, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f, *args).result()


def draw():
    return tuple(random.next_key().tolist())


def test_the_default_dtype_reaches_every_thread_and_every_fast_path():
    halved, x = nv.compile(lambda x: x / 2), nv.arange(3).eval()

    def dtypes():
        return {y.dtype for _ in range(40) for y in (halved(x), x / 2, nv.sqrt(x), nv.array(0.1))}

    with ThreadPoolExecutor(1) as running:
        for dtype in (nv.float32, nv.float64, nv.float32):
            nv.set_default_dtype(dtype)
            assert dtypes() == in_thread(dtypes) == running.submit(dtypes).result() == {dtype}
        in_thread(nv.set_default_dtype, nv.float64)
        assert dtypes() == running.submit(dtypes).result() == {nv.float64}
        with nv.default_dtype(nv.float32):
            assert (dtypes(), in_thread(dtypes)) == ({nv.float32}, {nv.float64})
        assert dtypes() == {nv.float64}


def test_the_fast_paths_come_back_after_other_defaults():
    before = set(threads_off_fast_path)
    nv.set_default_dtype(nv.float64)
    in_thread(nv.grad(nv.sin), 1.0)
    in_thread(nv.set_default_device, nv.gpu(1))
    nv.set_default_dtype(nv.float32)
    assert threads_off_fast_path <= before


def test_a_default_that_is_set_in_a_block_outlasts_it():
    with nv.fast_matmul(), nv.stream(nv.gpu(1)):
        nv.set_default_dtype(nv.float64)
        assert nv.zeros(1).dtype == nv.float64
    assert (nv.zeros(1).dtype, nv.default_device()) == (nv.float64, nv.cpu())


def test_a_trace_keeps_its_dtype_while_another_thread_changes_the_default():
    def halved(x):
        in_thread(nv.set_default_dtype, nv.float64)
        return x / 2

    assert nv.compile(halved)(nv.arange(3)).dtype == nv.float32
    assert nv.zeros(1).dtype == nv.float64


def test_the_main_thread_chooses_the_device_for_all_and_another_for_itself():
    def choose():
        with nv.default_dtype(nv.float64):
            nv.set_default_device(nv.gpu(3))
        return nv.zeros(1).device

    nv.set_default_device(nv.gpu(1))
    assert in_thread(choose) == nv.gpu(3)
    assert nv.default_device() == in_thread(lambda: nv.zeros(1).device) == nv.gpu(1)


def test_threads_draw_their_own_numbers_from_the_seed_whichever_comes_first():
    def run(seed, order):
        random.seed(seed)
        found, turns = {}, [threading.Event() for _ in order]

        def work(number):
            turns[number].wait(60)
            found[number] = draw()

        threads = [threading.Thread(target=work, args=[number]) for number in range(len(order))]
        for thread in threads:
            thread.start()
        for number in order:
            turns[number].set()
            threads[number].join()
        return found | {"main": draw()}

    first = run(1, [0, 1, 2])
    assert first == run(1, [2, 0, 1])
    assert len({*first.values(), *run(2, [0, 1, 2]).values()}) == 8
    assert first["main"] == run(1, [])["main"]


def test_a_seed_restarts_running_threads_unless_they_chose_their_own():
    with ThreadPoolExecutor(1) as pool:
        found = []
        for _ in range(2):
            random.seed(1)
            found.append([pool.submit(draw).result() for _ in range(2)])
        assert found[0] == found[1] and found[0][0] != found[0][1]

        pool.submit(random.seed, 5).result()
        random.seed(1)
        own = pool.submit(draw).result()
    random.seed(5)
    assert own == draw()


def test_a_seed_in_a_block_stays_there():
    random.seed(1)
    want = in_thread(draw)
    random.seed(1)
    with random.using(random.key(0)):
        random.seed(2)
    assert in_thread(draw) == want


@needs_fork
def test_forked_workers_draw_their_own_numbers_from_the_seed():
    source = """
        import json, multiprocessing, nuvec as nv
        from concurrent.futures import ThreadPoolExecutor

        fork, compiled = multiprocessing.get_context("fork"), nv.compile(lambda: nv.random.next_key())
        draw = lambda: str(nv.random.next_key().tolist())

        def work(pipe, nests):
            with ThreadPoolExecutor(1) as pool:
                found = [draw(), str(compiled().tolist()), pool.submit(draw).result()]
            pipe.send(found + (worker(False) if nests else []))

        def worker(nests):
            ours, theirs = fork.Pipe()
            (process := fork.Process(target=work, args=[theirs, nests])).start()
            found = ours.recv()
            process.join()
            return found

        def run():
            found = [*worker(True), *worker(False), draw(), *worker(False)]
            with nv.random.using(nv.random.next_key()):
                return [*found, *worker(False), *worker(False), draw()]

        compiled(), compiled(), compiled()
        unseeded = run()
        nv.random.seed(1)
        state, alone = nv.random.get_state(), draw()
        nv.random.seed(1)
        first = run()
        nv.random.set_state(state)
        print(json.dumps([unseeded, first, run(), alone]))
    """
    unseeded, first, again, alone = json.loads(run_python(source))
    assert first == again and first[9] == alone
    assert len({*unseeded, *first}) == 2 * len(first) == 40


@pytest.mark.long
@needs_fork
def test_a_data_loaders_workers_differ_from_each_other_and_between_epochs():
    pytest.importorskip("torch")
    source = """
        import json, nuvec as nv, torch.utils.data

        class Noise(torch.utils.data.Dataset):
            __len__ = lambda self: 4
            __getitem__ = lambda self, index: str(nv.random.next_key().tolist())

        def run():
            nv.random.seed(1)
            loader = torch.utils.data.DataLoader(Noise(), None, num_workers=2, multiprocessing_context="fork")
            return [*loader, *loader]

        print(json.dumps([run(), run()]))
    """
    first, again = json.loads(run_python(source))
    assert first == again and len(set(first)) == 8
