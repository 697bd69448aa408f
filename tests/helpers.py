"""What the test files share."""

import os
import subprocess
import sys
import textwrap

import numpy as np

import nuvec as nv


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
