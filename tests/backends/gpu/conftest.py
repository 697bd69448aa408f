import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

import nuvec as nv
from gpu.targets import is_hardware, run_body, run_in_child, start_child


@pytest.fixture(scope="session")
def children():
    pools = {}
    yield pools
    for pool in pools.values():
        pool.shutdown(cancel_futures=True)


@pytest.fixture
def target(request, children):
    name = request.param
    if name == "hardware":
        if not is_hardware() or len(nv.devices()) < 2:
            pytest.skip("needs a GPU")
        return run_body

    def run(*job):
        if name not in children:
            children[name] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_child, (name,))
        try:
            failure = children[name].submit(run_in_child, *job).result()
        except BrokenProcessPool:
            del children[name]
            raise
        if failure:
            pytest.fail(failure, pytrace=False)

    return run
