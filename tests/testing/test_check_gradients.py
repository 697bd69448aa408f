"""`check_gradients` passes right derivatives, and names what is wrong with others."""

import numpy as np
import pytest
from helpers import assert_same, noise

import nuvec as nv
from nuvec.testing import check_gradients

X = noise(3, dtype=np.float64)


def square_with(jvp=lambda x, t: 2 * x * t, vjp=lambda x, g, _: 2 * x * g):
    return nv.custom_function(lambda x: x * x).jvp(jvp).vjp(vjp)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_right_derivatives_pass_and_one_off_by_a_few_percent_does_not(dtype):
    x = noise(3, dtype=dtype) + 3
    check_gradients(square_with(), x)
    with pytest.raises(AssertionError, match=r"forward mode, order 1.*argument 0.*the result at \[0\]") as caught:
        check_gradients(square_with(jvp=lambda x, t: 2.05 * x * t), x)
    assert isinstance(caught.value, nv.Error)
    with pytest.raises(AssertionError, match="reverse mode, order 1"):
        check_gradients(square_with(vjp=lambda x, g, _: 2.1 * x * g), x)


def test_modes_order_and_tolerances_can_be_chosen():
    wrong_vjp = square_with(vjp=lambda x, g, _: 2.001 * x * g)
    check_gradients(wrong_vjp, X, modes="forward")
    check_gradients(wrong_vjp, X, rtol=1e-2)
    with pytest.raises(AssertionError):
        check_gradients(wrong_vjp, X, modes=["rev"])
    flat_rule = square_with(vjp=lambda x, g, _: 2 * nv.stop_gradient(x) * g)
    check_gradients(flat_rule, X, order=1)
    with pytest.raises(AssertionError, match="forward over reverse mode, order 2"):
        check_gradients(flat_rule, X)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_error_names_the_leaf(mode):
    tree = {"good": X, "inner": [X, X]}
    with pytest.raises(AssertionError, match=r"respect to argument 1\.inner\.1 is"):
        check_gradients(
            lambda a, t: a * t["good"] * t["inner"][0] * nv.stop_gradient(t["inner"][1]), X, tree, modes=mode
        )


def test_frozen_and_integer_leaves_are_left_out_and_ties_are_kept():
    tied = nv.Param(X)

    def f(tree, label):
        assert tree["a"] is tree["b"] and tree["frozen"].frozen and label == "static"
        return {"y": tree["a"] * tree["b"] * nv.stop_gradient(tree["frozen"]), "n": tree["n"]}

    check_gradients(f, {"a": tied, "b": tied, "frozen": nv.Param(X, frozen=True), "n": nv.arange(3)}, "static")


def test_a_drawing_function_gets_the_same_draws_and_the_key_stays():
    nv.random.seed(5)
    before = nv.random.get_state()
    check_gradients(lambda x: x * x * nv.random.uniform(shape=(3,), dtype=nv.float64), X, order=1)
    assert_same(nv.random.get_state(), before)


def test_a_function_that_changes_its_argument_leaves_the_callers_alone():
    def f(x):
        x *= x
        return x

    x = X.copy()
    check_gradients(f, x, order=1)
    assert_same(x, X)


def test_infinities_are_skipped_but_nans_fail():
    check_gradients(lambda x: x + x, np.array([1.0, -np.inf, 2.0]))
    for mode in ("forward", "reverse"):
        with pytest.raises(AssertionError, match="nan"):
            check_gradients(lambda x: x * np.nan, X, modes=mode)


def test_large_values_still_move():
    with pytest.raises(AssertionError):
        check_gradients(nv.stop_gradient, np.float32([1e6, 1e7, 1e8]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check_gradients(nv.negative, nv.arange(3)), "no float"),
        (lambda: check_gradients(lambda x: x > 0, X), "returns no float"),
        (lambda: check_gradients(nv.negative, X, modes="both"), "modes"),
        (lambda: check_gradients(nv.negative, X, order=0), "order"),
        (lambda: check_gradients(nv.negative, X, eps=0), "eps"),
    ],
)
def test_a_check_of_nothing_is_refused(call, message):
    with pytest.raises(nv.Error, match=message):
        call()
