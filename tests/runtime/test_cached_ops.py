"""An op that is repeated is replayed from a tape. No call can tell whether it is the first or the thousandth."""

import math
import threading
from typing import NamedTuple

import numpy as np
import pytest
from helpers import assert_same, noise
from op_table import ROWS
from promotion import COMPILES_AT_ONCE, NEVER, TRACES_AT_ONCE, hot_at

import nuvec as nv
from nuvec import autograd, nn
from nuvec._core.base.errors import NanError
from nuvec._core.graph.node import SMALL_OP
from nuvec._runtime import cached_op, runners

_QUICK = {"add", "divide", "less", "where", "maximum", "sum", "mean", "matmul", "concat", "reshape", "take", "power"}
_QUICK |= {"linalg.norm", "linalg.solve", "fft.fft"}


@pytest.fixture
def cold_and_hot():
    """Calls a function with nothing memoized, and then twice with every op memoized at once."""

    def run(function):
        with hot_at(NEVER):
            first = function()
        with hot_at(TRACES_AT_ONCE):
            return [first, function(), function()]

    return run


class Raised(NamedTuple):
    when: str
    kind: type
    message: str


def outcome(function):
    when = "at the call"
    try:
        result, when = function(), "when read"
        nv.eval(result)
    except Exception as error:
        return Raised(when, type(error), str(error))
    return result


def assert_same_outcome(got, want):
    if isinstance(want, Raised) or isinstance(got, Raised):
        assert got == want
    else:
        assert_same(got, want)


def assert_alike(cold_and_hot, function):
    first, *later = cold_and_hot(lambda: outcome(function))
    for result in later:
        assert_same_outcome(result, first)
    return later[-1]


@np.errstate(all="ignore")  # some rows are NumPy's own operators when all operands are
def check_row(row, cold_and_hot):
    dtype = next(dtype for dtype in (nv.float32, nv.int32, *row.dtypes) if dtype in row.dtypes)
    for first, rest in ((nv.array, nv.array), (nv.Param, nv.Param), (nv.array, np.array), (np.array, np.array)):
        for args in row.samples(dtype):
            operands = [first(args[0]), *map(rest, args[1:])]
            assert_alike(cold_and_hot, lambda operands=operands: row.function(*operands))
    if (smooth := row.smooth_sample()) is not None:
        gradient = nv.grad(lambda args: sum(nv.real(y).sum() for y in nv.tree.leaves(row.function(*args))))
        assert_alike(cold_and_hot, lambda: gradient([*map(nv.array, smooth)]))
    for call, _ in row.invalid:
        assert_alike(cold_and_hot, call)


@pytest.mark.parametrize("row", [row for row in ROWS if row.name in _QUICK], ids=repr)
def test_an_op_gives_the_same_when_memoized(row, cold_and_hot):
    check_row(row, cold_and_hot)


@pytest.mark.long
def test_every_op_gives_the_same_when_memoized(cold_and_hot):
    for row in ROWS:
        check_row(row, cold_and_hot)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "uint64", "float16", "bfloat16", "float32", "complex64"])
def test_one_cached_op_serves_all_numbers_that_fit(dtype, cold_and_hot):
    x = nv.array([[0, 1, 3]]).astype(dtype)
    numbers = [0, 1, -1, 127, 128, -128, -129, 255, 256, 2**24 + 1, 2**63 - 1, -(2**63), 2**63, 2**1024]
    numbers += [0.0, -0.0, 0.1, 1 + 2**-8 + 2**-30, 1e-45, 1e39, math.inf, math.nan, True, np.float32(-0.0)]
    calls = [lambda n: x * n, lambda n: n < x, lambda n: x == n, lambda n: nv.Param(x) + n]
    first, _, last = cold_and_hot(lambda: [outcome(lambda: f(n)) for f in calls for n in numbers])  # noqa: B023
    for got, want in zip(last, first, strict=True):
        assert_same_outcome(got, want)


def test_a_kernel_takes_a_changing_number(cold_and_hot):
    x = noise(3, 5)
    for n, result in enumerate(cold_and_hot(lambda: [nv.maximum(x, low) for low in (0.0, 0.25, 0.5)])[-1]):
        np.testing.assert_array_equal(result, np.maximum(np.asarray(x), np.float32(n / 4)))


def test_arguments_that_compare_equal_are_told_apart(cold_and_hot):
    x = nv.array([1, 0])
    calls = [lambda v=v: nv.where(x, x, v) for v in (0, 0.0, -0.0, False, np.int8(0), np.float64(0), np.float64(-0.0))]
    assert_alike(cold_and_hot, lambda: [call() for call in calls])


def test_a_memoized_op_is_one_lazy_node(cold_and_hot):
    x = noise(4, 4)
    y = cold_and_hot(lambda: x.mean(1, keepdims=True))[-1]
    assert y._node.prim is SMALL_OP and y._node.value is None
    np.testing.assert_allclose(y, np.asarray(x).mean(1, keepdims=True), rtol=1e-5)


def test_settings_are_part_of_the_key(cold_and_hot):
    x = nv.arange(3)

    def halves():
        with nv.default_dtype(nv.float64):
            wide = x / 2
        return wide, x / 2

    assert [half.dtype for half in assert_alike(cold_and_hot, halves)] == [nv.float64, nv.float32]


def test_numpy_operands_are_copied_or_shared_as_asked(cold_and_hot):
    x = nv.array([1.0, 2.0])

    def changed_afterwards():
        given = np.ones(2, np.float32)
        results = x + given, nv.array(given), nv.asarray(given, copy=False)
        given[:] = 5
        return [result.tolist() for result in results]

    assert cold_and_hot(changed_afterwards) == [[[2, 3], [1, 1], [5, 5]]] * 3


def test_a_bad_index_names_its_own_line(cold_and_hot):
    x, good, bad = noise(4), nv.array([0, 3]), nv.array([0, 4])

    def one():
        return x[good, None], x[bad, None]

    def other():
        return x[bad, None]

    messages = {assert_alike(cold_and_hot, call)[2] for call in (one, other, lambda: x[np.array([0, 4]), None])}
    first, _, last = cold_and_hot(lambda: [outcome(one), outcome(other)])
    assert len(messages) == 3 and last == first


def test_failures_and_nans_are_found_when_memoized(cold_and_hot):
    x = nv.array(1.0)
    with nv.deferred_errors():
        failure = nv.ones(2) + nv.ones(3)
    assert all(y.is_failed() for y in cold_and_hot(lambda: (x + x) + failure))

    def watched():
        zero = x - x
        with nv.debug.nans():
            return zero / zero

    assert assert_alike(cold_and_hot, watched)[:2] == ("at the call", NanError)


def test_transforms_and_variables_see_every_primitive(cold_and_hot):
    x, layer = noise(3, 4), nn.Linear(4, 4)

    def loss(layer, x):
        return (nv.tanh(layer(x)) * 0.5 + x[0]).mean()

    def by_variables():
        layer.zero_grad()
        loss(layer, autograd.tracked(x)).backward()
        return nv.array(layer.weight.grad)

    want = nv.compile(nv.grad(loss))(layer, x)
    assert_same(assert_alike(cold_and_hot, lambda: nv.grad(loss)(layer, x)), want)
    assert_same(assert_alike(cold_and_hot, lambda: nv.compile(nv.grad(loss))(layer, x)), want)
    assert_alike(cold_and_hot, by_variables)
    assert_alike(cold_and_hot, lambda: nv.vmap(lambda row: row.sum() * 2)(x))


def test_a_memoized_backward_pass_takes_new_values(cold_and_hot):
    def loss(pair, scale, rate):
        pair[1] += 1
        return (pair[0] * scale * rate).sum(), pair[0] * 2

    def steps():
        pair, step = [nv.array([1.0, 2.0]), nv.array([3.0])], nv.value_and_grad(loss, has_aux=True)
        return [step(pair, nv.array([n, -n]), rate) for n in (1.0, 2.0) for rate in (0.0, -0.0, 3.0)], pair

    results, pair = assert_alike(cold_and_hot, steps)
    assert [x.tolist() for x in results[-1][1]] == [[6, -6], [0]] and pair[1].item() == 9
    assert assert_alike(cold_and_hot, lambda: nv.grad(nv.grad(lambda x: x**3))(2.0)).item() == 12


def test_a_much_used_cached_op_becomes_one_program(cold_and_hot, monkeypatch):
    monkeypatch.setattr(cached_op, "_STEPS_PER_WORK", 1)
    x, places = noise(4, 4), [nv.array([0, -1]), nv.array([0, 4])]
    assert_alike(cold_and_hot, lambda: [nv.mean(view).eval() for view in (x, x.T, x[::-1])])
    first, _, last = cold_and_hot(lambda: [outcome(lambda i=i: nv.take(x, i, 0)) for i in places])
    assert_same(last[0], first[0])
    assert last[1] == first[1]


def test_large_ops_give_the_same_when_fused(cold_and_hot):
    x = noise(150, 130)
    assert_alike(cold_and_hot, lambda: [nv.clip(x, -1, 1), nv.clip(x.T, -1, 1), nv.pad(x, 1), (x > 0).sum()])
    assert cold_and_hot(lambda: nv.clip(x, -1, 1))[-1]._node.prim.name == "clip"


def test_large_transposed_operands(monkeypatch):
    monkeypatch.setattr(runners, "_THREADED_ELEMENTS", 16)
    x, y = noise(5, 7), noise(7, 5, seed=1)
    a, b = np.asarray(x), np.asarray(y)
    for heat in (NEVER, COMPILES_AT_ONCE):
        with hot_at(heat):
            for program in (lambda x, y: x.T * x.T - 2, lambda x, y: x.T + y, lambda x, y: x.T.reshape(-1)):
                np.testing.assert_array_equal(program(x, y), program(a, b))


def test_a_trace_may_capture_a_joined_node_of_another_thread(cold_and_hot):
    x = noise(3)

    def f(y):
        made = []
        thread = threading.Thread(target=lambda: made.append(x * 2))
        thread.start()
        thread.join()
        return y + made[0]

    assert_alike(cold_and_hot, lambda: nv.compile(f)(x))


_INDICES = [(), 1, -2, None, ..., (1, 2), (..., 0), (None, -1, None), np.s_[::-1, 1:], np.s_[5:2], np.s_[: 1 << 70]]
_INDICES += [2, (0, 3), (0, 0, 0), (..., ...), np.s_[::0], 1 << 70, np.s_[:1.5], True, (None,) * 64]
_INDICES += [np.array(places) for places in ([1, -2], [[0], [1]], 1, [0, 2, -3], [True, False], np.zeros(0, int))]


@pytest.mark.parametrize("index", _INDICES, ids=lambda index: repr(index)[:30])
def test_plain_indices_give_the_same_as_one_node(index):
    x = noise(2, 3)
    for given in (index, nv.array(index)) if isinstance(index, np.ndarray) else (index,):
        got, want = (outcome(lambda array=array, given=given: array[given]) for array in (x, nv.Param(x)))
        assert_same_outcome(got, want)


def test_a_numpy_index_is_copied():
    places = np.array([0, 1])
    picked = nv.array([5, 6])[places]
    places[:] = 7
    assert picked.tolist() == [5, 6]
