"""Callbacks, printing and the search for the first NaN; also the per-thread defaults."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv

COMPILING = pytest.mark.parametrize("compiled", [lambda f: f, nv.compile], ids=["uncompiled", "compiled"])


class Log(list):
    def note(self, x):
        nv.debug.callback(lambda value: self.append(value.tolist()), x)
        return x


@COMPILING
def test_print_formats_values_at_each_call(compiled, capsys):
    @compiled
    def f(x):
        nv.debug.print("{:.1f} of {all}", x[0], all=x, ordered=True)
        nv.debug.print("plain", x[1])
        nv.debug.print(x)

    for n in range(4):
        f(nv.array([n, 9.0]))
        assert capsys.readouterr().out == f"{n}.0 of [{n}. 9.]\nplain 9.0\n[{n}. 9.]\n"


def test_a_format_that_does_not_fit_is_named():
    with pytest.raises(ValueError, match=r"debug\.print.*'\{missing\}'"):
        nv.debug.print("{missing}", nv.ones(1))


@COMPILING
def test_a_callback_gets_trees_of_its_own_numpy_arrays(compiled):
    seen = []

    def keep(tree, *, f):
        seen.append((tree["x"].copy(), tree["label"], f))
        tree["x"][:] = -1

    @compiled
    def g(x):
        nv.debug.callback(keep, {"x": (y := (x + 1).T), "label": "text"}, f=3)
        return y

    for n in range(4):
        assert g(nv.array([[n, 5]])).tolist() == [[n + 1], [6]]
    assert [(type(x), x.tolist(), *rest) for x, *rest in seen] == [
        (np.ndarray, [[n], [6]], "text", 3) for n in range(1, 5)
    ]
    assert not hasattr(g, "cache_info") or g.cache_info().misses == 1


@COMPILING
def test_callbacks_run_in_program_order_and_only_where_the_program_goes(compiled):
    log = Log()

    @compiled
    def f(x):
        log.note(x)
        nv.fori_loop(0, 3, lambda i, _: nv.cond(i == 1, lambda: log.note(-i), lambda: log.note(i * 10)), x)
        nv.while_loop(lambda y: y < x + 2, lambda y: log.note(y + 1), x)
        nv.scan(lambda _, row: (None, log.note(row)), None, nv.arange(2), reverse=True)
        nv.fori_loop(0, 0, lambda i, _: log.note(i), x)
        nv.debug.callback(log.append, "end")

    for _ in range(4):
        f(nv.array(100))
    assert log == [100, 0, -1, 20, 101, 102, 1, 0, "end"] * 4


@COMPILING
def test_under_vmap_a_callback_runs_for_each_example_of_what_is_mapped(compiled):
    log = Log()

    def f(x):
        log.note(nv.array(-1))
        return nv.cond(log.note(x) > 1, lambda: log.note(x * 10), lambda: x)

    assert compiled(nv.vmap(f))(nv.arange(1, 4)).tolist() == [1, 20, 30]
    assert log == [-1, 1, 2, 3, 20, 30]


def twice(body):
    return lambda x: nv.fori_loop(0, 2, lambda i, x: body(x), x)


@COMPILING
@pytest.mark.parametrize("derivative", [nv.grad, nv.jacfwd, nv.hessian])
@pytest.mark.parametrize(
    ("around", "want"),
    [
        (lambda f: f, [2]),
        (nv.checkpoint, [2]),
        (nv.custom_function, [2]),
        (twice, [2, 4]),
        (lambda f: nv.checkpoint(twice(f)), [2, 4]),
        (lambda f: twice(twice(f)), [2, 4, 16, 256]),
        (lambda f: twice(lambda x: nv.cond(x > 3, f, nv.square, x)), [4]),
        (lambda f: lambda x: nv.while_loop(lambda x: x < 5, f, x, max_steps=4), [2, 4]),
    ],
    ids=["plain", "checkpoint", "custom", "loop", "checkpointed-loop", "nested", "cond", "while"],
)
def test_a_derivative_does_not_repeat_a_callback(around, want, derivative, compiled):
    log = Log()
    got = compiled(derivative(around(lambda x: log.note(x) * x)))(nv.array(2.0))
    assert got.item() > 0
    assert log == want


@COMPILING
@pytest.mark.parametrize(
    ("around", "want"),
    [
        (lambda f: f, [1]),
        (twice, [1, 3]),
        (lambda f: lambda x: nv.cond(x > 0, twice(f), nv.negative, x), [1, 3]),
        (lambda f: lambda x: nv.vmap(f)(nv.stack([x, x])) @ nv.array([5.0, 6.0]), [5, 6]),
    ],
    ids=["plain", "loop", "cond", "vmap"],
)
def test_a_custom_rule_can_show_the_backward_pass(around, want, compiled):
    log = Log()
    spy = nv.custom_function(lambda x: x * 3).vjp(lambda x, cotangent, y: log.note(cotangent) * 3)
    compiled(nv.grad(around(spy)))(nv.array(1.0)).eval()
    assert log == want


def test_an_error_in_a_callback_stops_the_step_and_leaves_the_state():
    def below_three(value):
        if value >= 3:
            raise OverflowError("three")

    @nv.compile_mut
    def step(count):
        count += 1
        nv.debug.callback(below_three, count)

    count = nv.array(-2)
    for _ in range(4):
        step(count)
    with pytest.raises(OverflowError, match="three"):
        step(count)
    assert count.item() == 2


def logarithm(x):
    shifted = x - 2
    bad = nv.log(shifted)  # here
    return bad * 2


def steep(x):
    shifted = x - 1
    power = (shifted - 2) ** (shifted + 2)  # here
    return power * 2


def marked_line(f):
    lines, first = inspect.getsourcelines(f)
    return f"test_debug.py:{first + next(n for n, line in enumerate(lines) if '# here' in line)})"


AROUND = pytest.mark.parametrize(
    "around",
    [
        lambda f: f,
        nv.checkpoint,
        nv.vmap,
        lambda f: lambda x: nv.scan(lambda x, _: (x, f(x)), x, length=2)[1],
        lambda f: lambda x: nv.while_loop(lambda y: y[0] == 1, f, x, max_steps=2),
        lambda f: lambda x: nv.cond(x[0] > 0, f, nv.negative, x),
    ],
    ids=["plain", "checkpoint", "vmap", "scan", "while", "cond"],
)


@COMPILING
@AROUND
@pytest.mark.parametrize("size", [2, 70])
def test_nans_names_the_op_and_line_in_the_forward_pass(size, around, compiled):
    with nv.debug.nans(), pytest.raises(FloatingPointError, match="first NaN") as caught:
        compiled(around(logarithm))(nv.ones(size))
    assert isinstance(caught.value, nv.Error) and caught.value.op_name == "log"
    assert str(caught.value).endswith(marked_line(logarithm))


@COMPILING
@AROUND
def test_nans_names_the_op_and_line_in_the_backward_pass(around, compiled):
    with nv.debug.nans():
        assert np.unique(compiled(around(steep))(nv.ones(2))).tolist() == [8]
        with pytest.raises(FloatingPointError, match=r"power: .*backward pass") as caught:
            compiled(nv.grad(lambda x: around(steep)(x).sum()))(nv.ones(2))
    assert str(caught.value).endswith(marked_line(steep))


@COMPILING
def test_nans_names_a_forward_mode_derivative(compiled):
    with nv.debug.nans(), pytest.raises(FloatingPointError, match=r"power: .*forward-mode") as caught:
        compiled(nv.jacfwd(twice(steep)))(nv.ones(2))
    assert str(caught.value).endswith(marked_line(steep))


def test_nans_applies_to_a_function_that_was_compiled_before_and_only_in_its_block():
    compiled, bad, good = nv.compile(logarithm), nv.ones(2), nv.full(2, 5.0)
    for _ in range(2):
        assert all(np.isnan(compiled(bad)).all() for _ in range(4))
        with nv.debug.nans():
            for _ in range(4):
                assert_same(compiled(good), logarithm(good))
            with pytest.raises(FloatingPointError, match="log"):
                compiled(bad)
            with nv.debug.nans(False):
                assert np.isnan(logarithm(bad)).all()


@COMPILING
def test_nans_ignores_infinities_and_branches_not_taken(compiled):
    f = compiled(nv.value_and_grad(lambda x: nv.cond(x[0] > 2, logarithm, lambda x: x / 0, x).sum()))
    with nv.debug.nans():
        assert f(nv.ones(2))[0].item() == np.inf


def test_nans_finds_none_inside_an_op_whose_result_has_none():
    x = nv.array([-np.inf, -np.inf, 0, 1])
    with nv.debug.nans():
        assert nv.logcumsumexp(x)[1] == nv.quantile(x, 0.1) == -np.inf
        assert nv.sinc(x[2]) == 1 and nv.nn.losses.kl_div_loss(x, x) == 0
        assert nv.linalg.cond(nv.zeros((2, 2))) == np.inf


def test_defaults_belong_to_their_thread_and_blocks_restore_them():
    def defaults():
        return nv.array(1.0).dtype, nv.array(1.0).device

    stream = nv.Stream(nv.gpu(0))
    with pytest.raises(KeyError), nv.default_dtype(nv.float64), nv.stream(stream), ThreadPoolExecutor(1) as pool:
        assert (*defaults(), nv.default_stream()) == (nv.float64, nv.gpu(0), stream)
        assert pool.submit(defaults).result() == (nv.float32, nv.cpu())
        raise KeyError
    assert defaults() == (nv.float32, nv.cpu())
    assert nv.default_stream(nv.gpu(0)) is not stream
