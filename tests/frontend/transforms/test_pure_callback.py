"""`pure_callback`, against the function called directly."""

import numpy as np
import pytest
from helpers import Counted, assert_same, close
from scipy import special
from transform_checks import assert_compiles, wide

import nuvec as nv


def bessel(order, x):
    @nv.custom_function
    def f(x):
        return nv.pure_callback(special.jv, x, order, x)

    f.jvp(lambda x, tangent: tangent * (bessel(order - 1, x) - bessel(order + 1, x)) / 2)
    return f(x)


def test_trees_and_options_pass_both_ways():
    def f(p, *, word):
        assert type(p["x"]) is np.ndarray and word == "sorted"
        p["x"].sort()  # its own copy
        return {"rest": [p["x"].argmax(), 0.5], "x": p["x"]}

    x = nv.array([3.0, 1.0, 2.0])
    like = {"x": x, "rest": (nv.zeros((), nv.int8), 0.0)}
    got = assert_compiles(lambda x: (nv.pure_callback(f, like, {"x": x}, word="sorted"), x), x)
    assert_same(got, ({"x": nv.sort(x), "rest": (nv.array(2, nv.int8), nv.array(0.5))}, nv.array([3.0, 1.0, 2.0])))


@pytest.mark.parametrize("dtype", [nv.bool_, nv.bfloat16, nv.complex64])
def test_every_kind_of_dtype_passes(dtype):
    x = nv.arange(3).astype(dtype)
    assert_same(assert_compiles(lambda x: nv.pure_callback(np.flip, x, x), x), x[::-1])


def test_custom_rules_give_derivatives_in_loops_and_maps():
    x = wide(3)
    close(assert_compiles(nv.vmap(nv.grad(nv.grad(lambda x: bessel(2, x)))), x), special.jvp(2, x, 2))
    total = nv.grad(lambda x: nv.scan(lambda total, x: (total + bessel(2, x), None), 0.0, x)[0])
    close(assert_compiles(total, x), special.jvp(2, x))


def test_a_derivative_without_a_rule_raises():
    def direct(x):
        return nv.pure_callback(np.sin, x, x)

    def captured(x):
        return x + nv.pure_callback(lambda: np.sin(np.asarray(x)), x)

    for derivative in (nv.grad, nv.jacfwd, lambda f: nv.compile(nv.grad(f))):
        with pytest.raises(nv.Error, match=r"no derivative.*custom_function.*test_pure_callback\.py"):
            derivative(direct)(wide())
        with pytest.raises(nv.Error, match=r"reads 'x'.*pass it as an argument"):
            derivative(captured)(wide())
    close(nv.grad(lambda x: x * direct(nv.stop_gradient(x)))(wide()), np.sin(wide().item()))


@pytest.mark.parametrize(
    ("method", "shapes"),
    [(None, [((), ())] * 6), ("expand_dims", [((2, 1), (1, 3))]), ("broadcast_all", [((2, 3), (2, 3))])],
)
def test_vmap_calls_it_for_each_example_or_for_all(method, shapes):
    seen = []

    def f(a, b):
        seen.append((a.shape, b.shape))
        return a - b

    mapped = nv.vmap(nv.vmap(lambda a, b: nv.pure_callback(f, a, a, b, vmap_method=method), (None, 0)), (0, None))
    close(mapped(wide(2), wide(3)), np.subtract.outer(np.asarray(wide(2)), np.asarray(wide(3))))
    assert seen == shapes


def test_it_runs_once_a_call_and_not_in_a_branch_that_is_not_taken():
    f = Counted(np.negative)
    compiled = nv.compile(lambda x: nv.cond(x > 0, lambda: nv.pure_callback(f, x, x), lambda: x))
    assert [compiled(nv.array(x)).item() for x in (1.0, -2.0, 3.0)] == [-1, -2, -3]
    assert (f.runs, compiled.cache_info().misses) == (2, 1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        nv.vmap,
        nv.compile,
        nv.custom_function,
        lambda f: lambda x: nv.scan(lambda c, x: (c, f(x)), 0, x)[1],
    ],
)
def test_a_sweep_over_what_it_reads_gives_each_setting_its_result(transform):
    setting, results = {}, []
    f = transform(lambda x: nv.pure_callback(lambda x: x * setting["scale"], x, x))
    for setting["scale"] in range(70):
        results.append(f(nv.ones(1)))
    assert [x.item() for x in results] == list(range(70))


@pytest.mark.parametrize("wrapper", [lambda f: f, nv.compile])
def test_what_it_gives_is_checked(wrapper):
    for value, like, message in [
        (np.ones(3), nv.ones(2), r"float64 \(3,\) .* does not fit float32 \(2,\)"),
        (1j, 0.0, "complex128"),
        (0.5, 0, "does not fit int64"),
        (300, nv.zeros((), nv.int8), "does not fit int8"),
        (None, 0.0, "gives None"),
        (1.0, (0.0, 0.0), "should have a tuple"),
        (1.0, nv.float32, "`like` must hold arrays"),
    ]:
        with pytest.raises(nv.Error, match=f"pure_callback: .*{message}"):
            nv.eval(wrapper(lambda value=value, like=like: nv.pure_callback(lambda: value, like))())
    with pytest.raises(ZeroDivisionError):
        wrapper(lambda: nv.pure_callback(lambda: 1 / 0, 0.0))().item()
