import inspect
import threading
import time

import numpy as np
import pytest
from helpers import assert_same, noise, run_python

import nuvec as nv


def layer(x, w):
    product = x @ w
    return nv.tanh(product).sum(1)


def looped(x, w):
    def step(h, _):
        return nv.sin(h @ w), None

    return nv.scan(step, x, None, length=7)[0]


def line_of(function, text):
    source, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(n for n, line in enumerate(source) if text in line)}"


def found(profile, word):
    """The lines, the calls and the compiled flag of each kernel that has the word in its name."""
    return [(set(r.lines), r.calls, r.compiled) for r in profile.records if word in r.name]


@pytest.fixture
def operands():
    return nv.array(noise(40, 48)), nv.array(noise(48, 48))


def test_a_function_compiled_earlier_shows_its_lines_without_a_retrace(operands):
    f = nv.compile(layer)
    want = [f(*operands) for _ in range(3)][-1]
    with nv.profile() as p:
        got = [f(*operands) for _ in range(5)][-1]
    f(*operands)
    assert_same(got, want)
    assert f.cache_info().misses == 1 and len(p.records) == 2
    assert found(p, "matmul") == [({line_of(layer, "@")}, 5, True)]
    assert found(p, "tanh") == [({line_of(layer, "tanh")}, 5, True)]
    assert 0 < p.records[1].seconds <= p.records[0].seconds < p.kernel_seconds < p.wall_seconds


def test_uncompiled_ops_get_their_own_lines_though_they_share_a_program(operands):
    def twice(x, w):
        first = x @ w
        return nv.matmul(first, w) + x

    with nv.profile() as p:
        got = twice(*operands).eval()
    assert_same(got, twice(*operands))
    assert sorted(found(p, "matmul"), key=str) == [({line_of(twice, text)}, 1, False) for text in ("@", "nv.matmul")]
    assert found(p, "add") == [({line_of(twice, "+")}, 1, False)]


@pytest.mark.parametrize("compiled", [False, True])
def test_kernels_in_a_loop_count_each_step(operands, compiled):
    with nv.profile() as p:
        (nv.compile(looped) if compiled else looped)(*operands).eval()
    assert found(p, "matmul") == found(p, "sin") == [({line_of(looped, "sin")}, 7, compiled)]


@pytest.mark.parametrize("dtype", [nv.float32, nv.float16])
@pytest.mark.parametrize("wrapper", [nv.compile, lambda f: f], ids=["compiled", "uncompiled"])
def test_a_derivative_has_the_line_of_its_op(operands, wrapper, dtype):
    x, w = (array.astype(dtype).eval() for array in operands)
    with nv.profile() as p:
        wrapper(nv.grad(lambda w, x: layer(x, w).sum()))(w, x).eval()
    products = found(p, "matmul")
    assert sum(calls for _, calls, _ in products) == 2
    assert all(line_of(layer, "@") in lines for lines, _, _ in products)


def test_only_the_branch_that_is_taken_counts(operands):
    f = nv.compile(lambda x, flag: nv.cond(flag, nv.sin, nv.tanh, x))
    with nv.profile() as p:
        f(operands[0], nv.array(True))
    assert found(p, "sin") and not found(p, "tanh")


def test_work_on_the_host_is_timed_in_seconds(operands):
    @nv.compile
    def f(w):
        nv.debug.callback(lambda _: time.sleep(0.02), w)
        return nv.pure_callback(np.negative, w, w)

    with nv.profile() as p:
        f(operands[1])
    (callback,) = (record for record in p.records if record.name == "callback")
    assert 0.015 <= callback.seconds <= p.wall_seconds and callback.lines == (line_of(f.__wrapped__, "sleep"),)
    assert found(p, "on the host")


def test_blocks_nest_and_leave_other_threads_out(operands):
    f = nv.compile(layer)
    with nv.profile() as outer:
        f(*operands)
        with nv.profile() as inner:
            f(*operands)
            other = threading.Thread(target=f, args=operands)
            other.start()
            other.join()
    assert [found(p, "matmul")[0][1] for p in (inner, outer)] == [1, 2]


def test_an_error_ends_the_block_and_keeps_what_ran(operands):
    x, w = operands
    with pytest.raises(IndexError), nv.profile() as p:
        nv.compile(lambda x, w, i: x[(x @ w).argmax() + i])(x, w, np.array([99]))
    before = p.records
    layer(x, w).eval()
    assert found(p, "matmul") and p.records == before
    with pytest.raises(ValueError, match="one block"), p:
        pass


def test_the_table_shows_source_and_says_what_it_leaves_out(operands):
    with nv.profile() as p:
        nv.compile(layer)(*operands)
    assert "matmul of (40, 48) and (48, 48)" in str(p) and "product = x @ w" in str(p)
    assert p.table(1).endswith("1 more")
    with pytest.raises(ValueError, match="limit"):
        p.table(-1)
    with nv.profile() as idle:
        layer(*operands)
    assert "nv.eval" in str(idle)


def test_a_gpu_has_its_whole_calls_timed():
    pytest.importorskip("numba_cuda")
    source = """
        import nuvec as nv
        x = nv.array([[1.0] * 20] * 2, device=nv.gpu(0)).eval()
        with nv.profile() as p:
            nv.compile(lambda x: (x @ x.T) * 3)(x)
        print([(r.name, r.calls) for r in p.records if r.compiled])
    """
    assert run_python(source, NUMBA_ENABLE_CUDASIM="1") == "[('a whole call of 2 kernels, on gpu(0)', 1)]\n"
