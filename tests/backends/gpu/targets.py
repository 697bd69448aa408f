"""Runs one test body on each kind of GPU. The simulator is chosen when Numba is imported, so it gets a child."""

import functools
import importlib
import inspect
import os
import traceback
import warnings
from importlib import metadata

import pytest
from helpers import assert_same

import nuvec as nv

GPU = nv.gpu(0)
_MARKS = {"simulator": (), "mock": (), "hardware": pytest.mark.gpu}


def is_installed(name):
    return any(metadata.distributions(name=name))


def is_hardware():
    return not os.environ.get("NUMBA_ENABLE_CUDASIM")


needs_extra = pytest.mark.skipif(not is_installed("numba-cuda"), reason="needs the cuda extra")


def runs_on(*targets):
    """The targets are "simulator", "hardware", and "mock": the real driver module over `mock_driver`."""

    def decorate(body):
        @functools.wraps(body)
        def test(target, **arguments):
            target(body.__module__, body.__name__, arguments)

        own = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature(
            [inspect.Parameter("target", inspect.Parameter.POSITIONAL_OR_KEYWORD), *own]
        )
        choices = [pytest.param(name, marks=_MARKS[name]) for name in targets]
        return needs_extra(pytest.mark.parametrize("target", choices, indirect=True)(test))

    return decorate


on_gpu = runs_on("simulator", "mock", "hardware")
on_driver = runs_on("mock", "hardware")


def run_body(module, name, arguments):
    nv.random.seed(0)
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def start_child(target):
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    warnings.simplefilter("error", RuntimeWarning)
    if target == "mock":
        importlib.import_module("gpu.mock_driver").install()


def run_in_child(*job):
    """The traceback of a failure, as text."""
    try:
        run_body(*job)
    except BaseException:
        return traceback.format_exc()
    return None


def assert_as_on_cpu(f, *arrays, uncompiled=True, compiled=True):
    """`f` of NumPy arrays has the same bits on the GPU as uncompiled on the CPU, from the same random state."""
    results = []
    for device, way in [(nv.cpu(), f)] + [(GPU, f)] * uncompiled + [(GPU, nv.compile(f))] * compiled:
        nv.random.seed(1)
        with nv.stream(device):
            results.append(way(*map(nv.array, arrays)))
        assert all(leaf.device is device for leaf in nv.tree.leaves(results[-1]))
        assert_same(results[-1], results[0])
