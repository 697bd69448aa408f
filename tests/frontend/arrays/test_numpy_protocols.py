"""NumPy's functions and operators on nuvec arrays: differentiable, or a clear error. Also pickling and copying."""

import copy
import math
import pickle
import re
from functools import partial

import numpy as np
import pytest
from helpers import assert_same, noise
from scipy import special

import nuvec as nv
from nuvec import nn, optim

WEIGHTS = np.array([1.0, -2.0, 3.0])

DIFFERENTIABLE = {
    "operator": lambda x: WEIGHTS * x + np.float64(2) / x - WEIGHTS @ x,
    "ufunc": lambda x: np.maximum(np.exp(x), 2) + np.abs(-x),
    "SciPy's ufunc": special.expit,
    "reduction": lambda x: np.sum(x * x, 0, None, None, True) + np.std(x, ddof=1),
    "joining": lambda x: np.concatenate([x, WEIGHTS, np.stack([x, x]).ravel()]) ** 2,
    "where": lambda x: np.where(x > 1, x, np.zeros_like(x)) * np.shape(x)[0],
    "arrays by name": lambda x: np.clip(a=x, a_min=0.7, a_max=None) * np.atleast_2d(x),
    "linalg": np.linalg.norm,
}


@pytest.mark.parametrize("f", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_numpy_calls_stay_differentiable(f):
    x = np.array([0.5, 1.5, 2.0])
    slopes = [(f(x + step).sum() - f(x - step).sum()) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(np.asarray(nv.grad(lambda x: f(x).sum())(x)), slopes, rtol=1e-6, atol=1e-8)
    assert_same(nv.compile(lambda x: f(x))(x), f(nv.array(x)))


def added_in_place(x):
    total = np.zeros(3)
    total += x
    return total


def assigned(index):
    def assign(x):
        target = np.zeros(3)
        target[index] = x[index]
        return target

    return assign


LOSSY = {
    "asarray": np.asarray,
    "array of arrays": lambda x: np.array([x[0], x[1]]),
    "DLPack": np.from_dlpack,
    "float": lambda x: float(x[0]),
    "complex": lambda x: complex(x[0]),
    "math": lambda x: math.exp(x[0]),
    "item": lambda x: x[0].item(),
    "item at an index": lambda x: x.item(1),
    "tolist": lambda x: x.tolist(),
    "a NumPy scalar": lambda x: np.float64(x[0]),
    "tobytes": lambda x: np.frombuffer(x.tobytes()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "SciPy": special.logsumexp,
    "+=": added_in_place,
    "out": lambda x: np.exp(x, out=np.zeros(3)),
    "a slice assigned": assigned(slice(None)),
    "an element assigned": assigned(0),
    "a ufunc that nuvec lacks": special.y0,
    "a ufunc's method": np.add.accumulate,
    "a function that nuvec lacks": np.i0,
    "an option that nuvec lacks": lambda x: np.gradient(x, edge_order=2),
}


@pytest.mark.parametrize("f", LOSSY.values(), ids=LOSSY)
def test_what_would_lose_a_gradient_raises(f):
    x = nv.array(WEIGHTS)
    np.testing.assert_array_equal(f(x), f(WEIGHTS), strict=True)
    for transformed in (nv.grad(lambda x: nv.sum(f(x * 2))), lambda x: nv.jvp(f, (x,), (x,)), partial(nv.vjp, f)):
        with pytest.raises(ValueError) as raised:
            transformed(x)
        assert re.search("gradient would be lost.*nv.stop_gradient", f"{raised.value} {raised.value.__cause__}")


def test_values_that_carry_no_gradient_can_be_read_under_grad():
    def f(x):
        seen = np.asarray(nv.stop_gradient(x) * 1), np.asarray(x > 0), np.asarray(x.argmax()), int(x[0]), bool(x[0])
        assert (f"{x[0]:.1f}", str(x), x.argmax().item()) == ("1.0", str(nv.array(WEIGHTS)), 2)
        assert np.allclose(x, seen[0])
        return (x * seen[0]).sum()

    assert nv.grad(f)(WEIGHTS).tolist() == WEIGHTS.tolist()


def test_a_custom_function_may_call_numpy():
    bessel = nv.custom_function(lambda x: nv.array(special.j0(np.asarray(x))))
    with pytest.raises(nv.Error, match="would be lost"):  # so far it has no rule
        nv.grad(lambda x: bessel(x).sum())(WEIGHTS)
    bessel.vjp(lambda x, cotangent, result: -cotangent * special.j1(np.asarray(x)))
    np.testing.assert_array_equal(nv.grad(lambda x: bessel(x).sum())(WEIGHTS), -special.j1(WEIGHTS))


def test_in_place_calls_write_where_they_say():
    host, x = np.ones(3), nv.ones(3)
    same = host
    host += x
    np.multiply(x, 3, out=x)
    assert (host is same, host.tolist(), x.tolist()) == (True, [2] * 3, [3] * 3)
    for write in (
        lambda: np.add.at(x, [0], 1),
        lambda: np.copyto(x, 0),
        lambda: np.put_along_axis(x, np.arange(1), 0, 0),
    ):
        with pytest.raises((TypeError, ValueError)):
            write()
    assert x.tolist() == [3] * 3


def test_numpy_calls_keep_their_meaning():
    def add(a, b):
        return a - b

    x = nv.ones(2)
    assert np.zeros_like(x, dtype=float).dtype is nv.float64
    assert np.frompyfunc(add, 2, 1)(x, x).tolist() == [0, 0]
    for check in (np.testing.assert_array_equal, np.testing.assert_almost_equal, np.testing.assert_allclose):
        check(x, np.ones(2))
        check(x[0], 1)
        with pytest.raises(AssertionError):
            check(x, np.arange(2))


def test_libraries_that_convert_get_numpy_values():
    x = nv.ones(2)
    assert (type(np.atleast_1d(x)), type(np.copy(x)), np.allclose(x, 1), np.iscomplexobj(x)) == (
        np.ndarray,
        np.ndarray,
        True,
        False,
    )


@pytest.mark.parametrize("dtype", [nv.bool_, nv.float16, nv.bfloat16, nv.complex64])
def test_every_kind_of_dtype_travels(dtype):
    host = np.array([[0, 1.5], [2, 0]]).astype(dtype)
    x = nv.array(host).T

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    for other in (np.asarray(x), nv.from_dlpack(Foreign()), pickle.loads(pickle.dumps(x))):
        assert (other.dtype, other.tolist()) == (dtype, host.T.tolist())
    assert complex(x[1, 0]) == x.item(2) == host.item(1)
    assert f"dtype={dtype}" in repr(x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda tree: pickle.loads(pickle.dumps(tree))])
def test_trees_are_cloned_with_their_ties_and_flags(clone):
    first, second, opt = nn.Linear(2, 2), nn.Linear(2, 2), optim.Adam(0.1)
    second.weight, first.bias.frozen = first.weight, True
    model = nn.Sequential(first, nn.Dropout(0.5), second).eval()
    opt.init(model)
    tree = {"model": model, "opt": opt, "plain": noise(2, 3).T}
    other = clone(tree)
    assert nv.tree.structure(other) == nv.tree.structure(tree)
    assert_same(other, tree)
    for leaf in nv.tree.leaves(other):
        leaf.assign(7)
    assert all(7 not in leaf for leaf in nv.tree.leaves(tree))


def test_numpy_computes_what_our_op_refuses_unless_a_gradient_is_at_stake():
    assert np.histogram(nv.array(WEIGHTS), "auto")[0].tolist() == np.histogram(WEIGHTS, "auto")[0].tolist()
    assert np.tril(nv.array(WEIGHTS)).tolist() == np.tril(WEIGHTS).tolist()
    with pytest.raises(nv.Error, match="tril"):
        nv.grad(lambda x: np.tril(x).sum())(WEIGHTS)
    with pytest.raises(nv.Error, match="reshape"):
        np.reshape(nv.ones(3), (2, 2))


ON_INTEGERS = {
    "a ufunc": np.log,
    "SciPy's ufunc": special.gammaln,
    "with a Python float": lambda n: np.subtract(n, 1700000000.5),
    "with float32": lambda n: np.hypot(n, np.float32([1, 2, 3])),
    "a quotient": lambda n: np.divide(n, 3),
    "mean": np.mean,
    "std": np.std,
    "of bools": lambda n: np.mean(n > 1700000001),
    "norm": np.linalg.norm,
    "a product with float32": lambda n: np.dot(n, np.float32([1, -1, 0])),
    "joined with float32": lambda n: np.concatenate([n, np.float32([1])], axis=np.int64(0)),
    "staying integers": lambda n: np.maximum(np.cumsum(n), 5),
}


@pytest.mark.parametrize("f", ON_INTEGERS.values(), ids=ON_INTEGERS)
def test_numpy_keeps_its_precision_on_integers(f):
    n = np.array([1700000001, 1700000003, 1700000010])
    for got in (f(nv.array(n)), nv.compile(lambda n: f(n))(n)):
        np.testing.assert_allclose(np.asarray(got), f(n), rtol=1e-9, strict=True)


def test_an_operator_promotes_alike_from_either_side():
    a, n = np.ones(2, np.float32), nv.arange(2)
    assert (a * n).dtype == (n * a).dtype == np.where(n > 0, 1.0, 0.0).dtype == nv.float32


def test_an_out_of_integers_takes_no_floats():
    n = nv.arange(2)
    with pytest.raises(nv.Error, match="cannot hold"):
        np.add(n, 0.5, out=n)
    assert n.tolist() == [0, 1]


class Overriding:
    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return "theirs"

    def __array_function__(self, function, types, args, options):
        return "theirs"

    def __array__(self, dtype=None, copy=None):
        return np.ones(2)


class WithUnits(Overriding, np.ndarray):
    pass


class Refusing(np.ndarray):
    __array_ufunc__ = None

    def __rmul__(self, other):
        return "theirs"


def test_other_libraries_get_their_turn():
    x, with_units, refusing = nv.ones(2), np.ones(2).view(WithUnits), np.ones(2).view(Refusing)
    for other in (Overriding(), with_units):
        assert np.add(x, other) == np.add(x, 1, out=(other,)) == np.concatenate([x, other]) == "theirs"
    assert x * with_units == x * refusing == "theirs"
    for other in (with_units, refusing):
        with pytest.raises(nv.Error, match="its own arithmetic"):
            x *= other


MASKED = {
    "array": nv.array,
    "shared": lambda m: nv.asarray(m, copy=False),
    "DLPack": nv.from_dlpack,
    "in a list": lambda m: nv.array([m, m]),
    "the masked constant": lambda m: nv.array([1.0, m[1]]),
    "an operand": lambda m: nv.ones(2) + m,
    "a ufunc": lambda m: np.add(m, nv.ones(2)),
    "a function": lambda m: np.concatenate([nv.ones(2), m]),
    "assigned": lambda m: nv.ones(2).assign(m),
    "an index": lambda m: nv.ones(200)[m.astype(int)],
    "a mask": lambda m: nv.ones(2)[m > 0],
    "differentiated": nv.grad(nv.sum),
    "mapped": nv.vmap(nv.sin),
    "compiled": nv.compile(nv.sum),
}


@pytest.mark.parametrize("f", MASKED.values(), ids=MASKED)
def test_a_masked_array_never_loses_its_mask(f):
    for _ in range(12):  # repeated calls take other paths
        f(np.array([1.0, 100.0]))
    f(np.ma.array([1.0, 100.0]))
    with pytest.raises(nv.Error, match="lose its mask"):
        f(np.ma.array([1.0, 100.0], mask=[False, True]))


def test_a_masked_array_on_the_left_keeps_its_mask():
    assert (np.ma.array([1.0, 100.0], mask=[False, True]) * nv.full(2, 3.0)).tolist() == [3, None]
