"""What has no derivative is an error with the user's line, and derived code is shown, kept and freed."""

import inspect
import re
import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest
from helpers import run_python
from numba import njit, prange

import nuvec as nv

X = np.array([0.3, 0.8, 0.55])


@njit
def recursive(x, n=2):
    return x[0] if n == 0 else x[n] * recursive(x, n - 1)  # here


@njit
def through_a_dict(x):
    table = {1: x[0]}  # here
    return table[1]


@njit
def calls_one_that_has_none(x):
    return 2 * through_a_dict(x)


@njit
def row_of(rows):
    return rows[{0: 1}[0]]  # here


@njit
def writes_to_a_view_that_is_hidden(x):
    rows = np.zeros((2, 1))
    row_of(rows)[0] = x[0]
    return rows[1, 0]


@njit
def unknown_to_us(x):
    return np.nanmax(x)  # here


@njit
def unseeded(x):
    return x[0] * np.random.random()  # here


@njit
def through_complex(x):
    return abs(x[0] + 1j)  # here


@njit
def sorted_in_place(x):
    y = x.copy()
    y.sort()  # here
    return y[0]


@pytest.mark.parametrize(
    ("function", "what"),
    [
        (recursive, "a recursive call"),
        (through_a_dict, "a value of type Dict"),
        (calls_one_that_has_none, "a value of type Dict"),
        (writes_to_a_view_that_is_hidden, "a value of type Dict"),
        (unknown_to_us, "np.nanmax"),
        (unseeded, "random numbers"),
        (through_complex, "a value of type complex128"),
        (sorted_in_place, ".sort()"),
    ],
)
def test_the_error_has_the_line_and_the_way_out(function, what):
    callees = {calls_one_that_has_none: through_a_dict, writes_to_a_view_that_is_hidden: row_of}
    lines, first = inspect.getsourcelines(callees.get(function, function).py_func)
    line = first + next(n for n, text in enumerate(lines) if "# here" in text)
    for derivative in (nv.grad(function), lambda x: nv.jvp(function, (x,), (x,))):
        with pytest.raises(
            nv.Error, match=rf"cannot differentiate {re.escape(what)}.*vjp rule.*test_errors.py:{line}\)"
        ):
            derivative(X)
    assert function is unseeded or nv.compile(function)(X) == function(X)


def test_a_rule_is_the_way_out():
    op = nv.kernel(unknown_to_us)
    op.vjp(lambda x, cotangent, output: cotangent * (x == output))
    assert nv.grad(op)(X).tolist() == [0, 1, 0]


@njit
def doubled_dot(x, y):
    total = 0.0
    for i in range(len(x)):
        x[i] *= 2
        total += x[i] * y[i]
    return total


def test_aliased_arguments_are_refused_if_one_is_written():
    ours, rows = nv.array(X), nv.array([X, X])
    for call in (
        lambda: nv.grad(doubled_dot)(X, X),
        lambda: nv.grad(doubled_dot, 1)(X[::-1], X),
        lambda: nv.grad(lambda x: doubled_dot(x, x))(ours),
        lambda: doubled_dot(ours, ours[::-1]),
        lambda: doubled_dot(rows[1], rows[-1]),
    ):
        with pytest.raises(nv.Error, match="writes to x, which is aliased: it shares memory with y"):
            call()
    assert nv.grad(doubled_dot)(ours, X).tolist() == (2 * X).tolist()
    assert ours.tolist() == X.tolist()
    assert doubled_dot(rows[0], rows[1]) == 2 * X @ X
    assert rows.tolist() == [(2 * X).tolist(), X.tolist()]
    with pytest.raises(nv.Error, match=r"writes to x, which is a NumPy array; pass nv.array\(x\)"):
        doubled_dot(X, ours)
    with pytest.raises(nv.Error, match=r"y must be an array, a number, .* not a list"):
        doubled_dot(ours, [1.0, 2.0, 3.0])


def test_checks_hold_where_only_the_gradient_runs():
    @njit(boundscheck=True)
    def guarded(x, i):
        if x[0] < 0:
            raise ValueError("x must be positive {} %s \n")
        return x[i] ** 2

    gradient = nv.compile(nv.grad(guarded))
    assert gradient(X, np.int64(1)).tolist() == [0, 1.6, 0]
    with pytest.raises(ValueError, match=r"guarded: the kernel raised ValueError: x must be positive"):
        gradient(-X, np.int64(1)).eval()
    with pytest.raises(IndexError, match=r"out of bounds.*test_errors.py"):
        gradient(X, np.int64(3)).eval()
    with pytest.raises(ValueError, match="guarded: the kernel raised"):
        nv.njit(lambda x: guarded(x, 1), X)(-X)


def test_shapes_follow_from_the_code_or_from_a_run():
    @njit
    def pieces(x, seconds):
        grid = np.zeros((int(seconds / 0.25), len(x) + 1))
        for _ in range(3):
            grid = grid + x[0]
        return grid[1:, ::2], x[x > 0.5]

    assert [x.shape for x in pieces(nv.array(X), 1.0)] == [(3, 2), (2,)]
    assert nv.grad(lambda x: pieces(x, 1.0)[1].sum())(X).tolist() == [0, 1, 1]
    assert nv.eval_shape(lambda x: pieces(x, 2.0)[0], X).shape == (7, 2)
    with pytest.raises(ValueError, match=r"result 1 has shape \(2,\), but should have \(3,\).*out="):
        nv.compile(pieces)(X, 1.0)[1].eval()


def test_explain_shows_derived_code_and_names_stay_text():
    scope = {}
    exec("def ünï(päth):\n    define = 1.0\n    for ret in päth:\n        define *= ret\n    return define", scope)
    scope["ünï"].__name__ = 'a"b\nc'
    gradient = nv.compile(nv.grad(njit(scope["ünï"])))
    np.testing.assert_allclose(gradient(X), X.prod() / X)
    text = gradient.explain(X)
    assert "(vjp)" in text
    assert "push(define)" in text
    assert "d_päth[" in text


def test_only_what_is_overwritten_and_needed_is_saved():
    @njit
    def sums(x, steps):
        u, total = x.copy(), 0.0
        for _ in range(steps):
            for i in range(1, len(x)):
                u[i] = 0.5 * (u[i] + u[i - 1])
                total += np.sin(x[i] * x[i - 1]) + u[i]
        return total

    assert "push" not in nv.compile(nv.grad(sums)).explain(X, 3)


def test_globals_that_have_changed_since_numba_froze_them_are_refused():
    data, settings, count = np.array([2.5, 3.5]), ModuleType("settings"), 2
    settings.rate = 1.5

    @njit(parallel=True)
    def in_parallel(x):
        total = 0.0
        for _ in prange(4):
            total += count * x
        return total

    functions = njit(lambda x: data[1] * x), njit(lambda x: settings.rate * x), in_parallel
    before = [f(1.0) for f in functions]
    data[1], settings.rate, count = 4.5, 0.5, 3
    for f, value in zip(functions, before, strict=True):
        assert f(nv.array(np.float64(1))) == value
        with pytest.raises(nv.Error, match=r"globals have changed since Numba compiled it.*test_errors.py"):
            nv.grad(f)(1.0)
    functions[0].recompile()
    assert [*map(float, nv.value_and_grad(functions[0])(1.0))] == [4.5, 4.5]


def test_a_function_from_numbas_disk_cache_has_a_derivative_unless_it_is_stale(tmp_path, monkeypatch):
    def loaded(rate):
        monkeypatch.setitem(sys.modules, "cached_model", module := ModuleType("cached_model"))
        module.RATE = rate
        exec(compile(file.read_text(), file, "exec"), vars(module))
        return njit(cache=True)(module.f)

    (file := tmp_path / "cached_model.py").write_text("def f(x):\n    return RATE * x * x\n")
    assert loaded(1.5)(2.0) == 6
    assert nv.grad(f := loaded(1.5))(3.0) == 9
    assert f.stats.cache_hits
    with pytest.raises(nv.Error, match="globals have changed"):
        nv.grad(loaded(2.5))(3.0)


PROMPT = """
import numba, numpy as np, nuvec as nv
from nuvec._backends.cpu import loader
compiled, compile_object = [], loader.compile_object
loader.compile_object = lambda *args: compiled.append(1) or compile_object(*args)
RATE = 3.0
@numba.njit
def f(x):
    return RATE * x[0] ** 2

f(np.ones(1)), globals().update(RATE=5.0)
print("got", nv.grad(f)(np.ones(1)).item(), bool(compiled))
"""


def test_a_function_from_the_prompt_keeps_its_frozen_globals_and_its_code_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("NUVEC_CACHE_DIR", str(tmp_path / "cache"))
    for compiles in (True, False):
        typed = subprocess.run([sys.executable, "-i"], input=PROMPT, text=True, capture_output=True, check=True)
        assert f"got 6.0 {compiles}" in typed.stdout, typed.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_tapes_are_freed_and_one_that_does_not_fit_is_an_error():
    script = """
        import math, resource, numba, numpy as np, nuvec as nv

        @numba.njit
        def orbit(x, steps, fails):
            for _ in range(steps):
                x = math.sqrt(x) + np.ones(1)[0]
            if fails and x > 0:
                raise ValueError("late")
            return x

        slope = nv.compile(nv.grad(orbit))
        slope(np.float64(1), np.int64(1), np.False_).eval()
        pages = int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (200 << 20),) * 2)
        for steps, fails in [(10**6, False)] * 30 + [(10**6, True)] * 30 + [(10**9, False), (10**6, False)]:
            try:
                slope(np.float64(1), np.int64(steps), np.bool_(fails)).eval()
            except nv.Error as error:
                print(isinstance(error, MemoryError), end=" ")
    """
    assert run_python(script).split() == ["False"] * 30 + ["True"]
