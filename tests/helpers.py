"""What the test files share."""

import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import nuvec as nv

needs_fork = pytest.mark.skipif(not hasattr(os, "fork") or sys.platform == "darwin", reason="needs a safe fork")
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals, links, modes or limits")


def noise(*shape, seed=0, dtype=np.float32):
    return nv.array(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def bits(x):
    """The bytes of an array, with every NaN made the same."""
    values = np.array(x.detach() if hasattr(x, "feed") else x)  # a variable keeps its gradient from NumPy
    if values.dtype == nv.bfloat16:
        values = values.astype(np.float32)
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag])
    if values.dtype.kind == "f":
        values[np.isnan(values)] = np.nan
    return values.tobytes()


def assert_same(got, want):
    """Two trees have the same paths, dtypes, shapes and bits."""
    assert nv.tree.paths(got) == nv.tree.paths(want)
    for (path, a), b in zip(nv.tree.flatten(got), nv.tree.leaves(want), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), path
        if bits(a) != bits(b):
            np.testing.assert_array_equal(np.asarray(a), np.asarray(b), err_msg=path)
            raise AssertionError(f"the signs of zeros differ at {path!r}")


def sum_in_documented_order(x):
    """Along the last axis, in float32."""
    while x.shape[-1] > 4096:
        x = np.stack([sum_in_documented_order(x[..., i : i + 4096]) for i in range(0, x.shape[-1], 4096)], -1)
    lanes = np.full((*x.shape[:-1], 64), -0.0, np.float32)
    for i in range(x.shape[-1]):
        lanes[..., i % 64] += x[..., i]
    while lanes.shape[-1] > 1:
        lanes = np.add(*np.split(lanes, 2, -1))
    return lanes[..., 0]


class Counted:
    """Wraps a function and counts how often its body runs."""

    def __init__(self, f):
        self.f, self.runs = f, 0

    def __call__(self, *args, **options):
        self.runs += 1
        return self.f(*args, **options)


def run_python(source, *, timeout=120, **environment):
    """Run source in a child process, for what could crash or hang, and give what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return done.stdout


def close(got, want, rtol=1e-12, atol=None, *, strict=False):
    """Two arrays have one shape and nearly equal values. `atol` defaults to `rtol`; `strict` compares dtypes too."""
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(np.asarray(got), want, rtol, rtol if atol is None else atol, strict=strict)


def update(state, grads):
    """A step for `compile_mut`, whose state is the parameters and their optimizer."""
    state[1].update(state[0], grads)


def temporary_bytes(f, *args):
    return int(re.search(r"with (\d+) bytes of temporaries", nv.compile(f).explain(*args))[1])


def example(name):
    """The globals of a program in docs/examples, which is not run as the main one."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs" / "examples" / name)))
