import gc
import os
import sys

import pytest

import nuvec as nv

os.environ.setdefault("NUVEC_NUM_THREADS", "2")  # plans depend on it, and tests must not depend on the host's cores
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # its idle threads would spin while another worker needs the core


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests last for the whole run, so the garbage collector need not walk them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(5000, 10, 30)
        gc.enable()


def pytest_collection_modifyitems(items):
    if os.environ.get("NUVEC_LONG_TESTS") != "1":
        for item in items:
            if item.get_closest_marker("long"):
                item.add_marker(pytest.mark.skip(reason="set NUVEC_LONG_TESTS=1"))


@pytest.fixture(autouse=True)
def _seeded():
    nv.random.seed(0)


@pytest.fixture
def quick_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def restore_threads():
    before = nv.get_num_threads()
    yield
    nv.set_num_threads(before)
