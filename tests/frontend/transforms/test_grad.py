"""`grad` and the other derivatives, against closed forms in NumPy and finite differences."""

import copy
import itertools

import numpy as np
import pytest
from helpers import Counted, assert_same, close, noise
from transform_checks import assert_compiles, wide

import nuvec as nv
from nuvec import nn


@nv.define
class Mixed:
    weight: nv.Param
    frozen: nv.Param
    steps: nv.Array
    unused: nv.Array
    name: str = "mixed"
    power: float = nv.field(skip=True, default=2.0)


def test_the_gradient_has_the_arguments_structure_with_zeros_where_none_flows():
    model = Mixed(nv.Param(wide(3)), nv.Param(wide(3, seed=1), frozen=True), nv.array(4, nv.int32), noise(2))
    value, grads = assert_compiles(nv.value_and_grad(lambda m: (m.weight**m.power * m.frozen * m.steps).sum()), model)
    weight, frozen = np.asarray(model.weight), np.asarray(model.frozen)
    close(value, (weight**2 * frozen * 4).sum(), atol=1e-14)
    close(grads.weight, 8 * weight * frozen, atol=1e-14)
    assert nv.tree.structure(grads) == nv.tree.structure(model)
    assert_same(nv.tree.leaves(grads)[1:], [leaf.zeros_like() for leaf in nv.tree.leaves(model)[1:]])


def test_each_gradient_keeps_its_leafs_dtype():
    grads = nv.grad(lambda pair: (pair[0] * pair[1]).sum())((nv.array([2.0]), np.array([3.0])))
    assert_same(grads, (nv.array([3.0]), nv.array([2.0], nv.float64)))


def test_python_floats_become_arrays_and_other_numbers_stay_static():
    grads = nv.grad(lambda p: p["x"] ** p["n"])({"x": 2.0, "n": 3})
    assert (grads["x"].item(), grads["x"].dtype, grads["n"]) == (12, nv.float32, 3)
    with nv.default_dtype(nv.float64):
        assert nv.grad(lambda x: x * x)(0.1).item() == 0.2


@pytest.mark.parametrize("argument", [3, nv.arange(2), {"label": "x"}, None])
def test_an_argument_with_nothing_to_differentiate_is_refused(argument):
    with pytest.raises(TypeError, match="nothing is differentiable"):
        nv.grad(lambda _: nv.zeros(()))(argument)


def test_argnums_chooses_and_orders_the_arguments():
    def f(a, b, c, *, gain):
        return a * b * b * c * gain

    assert nv.grad(f, argnums=-1)(2.0, 3.0, 5.0, gain=nv.array(2.0)).item() == 36
    assert [g.item() for g in nv.grad(f, argnums=(1, 0))(2.0, 3.0, 5.0, gain=1)] == [60, 45]
    for argnums in (3, (0, -3)):
        with pytest.raises(ValueError, match="argnums"):
            nv.grad(f, argnums)(2.0, 3.0, 5.0, gain=1)


def test_aux_passes_through():
    def f(x):
        return x * x, {"next": x + 1, "label": "aux"}

    (value, aux), gradient = assert_compiles(nv.value_and_grad(f, has_aux=True), nv.array(3.0))
    assert (value.item(), aux["next"].item(), aux["label"], gradient.item()) == (9, 4, "aux", 6)
    assert_same(nv.grad(f, has_aux=True)(3.0), (gradient, aux))
    assert nv.grad(lambda x: nv.grad(f, has_aux=True)(x * 5)[1]["next"])(3.0).item() == 5
    with pytest.raises(TypeError, match=r"\(value, aux\)"):
        nv.grad(nv.sin, has_aux=True)(3.0)


def test_a_loss_that_is_no_float_scalar_is_described():
    with pytest.raises(ValueError, match=r"grad.*shape \(\), not float32 \(2, 3\).*sum"):
        nv.grad(nv.negative)(noise(2, 3))
    with pytest.raises(nv.Error, match=r"shape \(\).*'loss' of shape \(2, 3\).*has_aux"):
        nv.grad(lambda x: {"loss": x})(noise(2, 3))
    with pytest.raises(TypeError, match="not int64"):
        nv.grad(nv.argmax)(noise(3))


def test_python_control_flow_on_values_works_to_any_order():
    def f(x):
        while x < 10:
            x = x * x
        return x if int(x) < 50 else -x

    assert [nv.grad(f)(x).item() for x in (2.0, 3.0)] == [32, -108]
    assert nv.grad(nv.grad(f))(2.0).item() == 48
    assert nv.jvp(f, [2.0], [1.0])[1].item() == 32


def test_a_tied_param_gets_the_summed_gradient_and_a_plain_array_one_for_each_place():
    def f(pair):
        return pair[0] * 2 + pair[1] * 3

    param, plain = nv.Param(nv.array(1.0)), nv.array(1.0)
    assert [g.item() for g in (*nv.grad(f)([param, param]), *nv.grad(f)([plain, plain]))] == [5, 5, 2, 3]
    assert nv.grad(lambda x: x * plain)(plain).item() == 1


def test_nested_derivatives_do_not_mix_up_their_inputs():
    def by_forward(f):
        return lambda x: nv.jvp(f, [x], [1.0])[1]

    for outer, inner in itertools.product([nv.grad, by_forward], repeat=2):
        assert (
            assert_compiles(outer(lambda x, inner=inner: x * inner(lambda y: x * y + y * y)(x)), nv.array(2.0)).item()
            == 12
        )


def test_stop_gradient_takes_trees_and_holds_at_every_order():
    def f(x):
        return x * x * nv.stop_gradient({"k": [x]})["k"][0]

    assert (nv.grad(f)(3.0).item(), nv.grad(nv.grad(f))(3.0).item()) == (18, 6)
    assert nv.jvp(f, [3.0], [1.0])[1].item() == 18


@pytest.mark.parametrize(
    ("f", "at", "want"),
    [
        (lambda x: nv.where(x >= 0, x, nv.sqrt(-x)), 4.0, 1),
        (lambda x: nv.where(x > 0, nv.log(x), 0), 0.0, 0),
        (lambda x: (x ** nv.arange(4)).sum(), 0.0, 1),
        (lambda b: 0**b, 2.0, 0),
        (nv.linalg.norm, [0.0, 0.0, 0.0], [0, 0, 0]),
        (nv.max, [5.0, 5.0, 1.0], [0.5, 0.5, 0]),
        (nv.prod, [4.0, 0.0, 5.0], [0, 20, 0]),
        (nv.logsumexp, [0.0, -np.inf, 0.0], [0.5, 0, 0.5]),
        (lambda x: nv.softmax(x)[0], [0.0, -np.inf, 0.0], [0.25, 0, -0.25]),
        (nv.grad(lambda w: (w - 3) ** 2), 3.0, 2),
    ],
)
def test_gradients_at_edges(f, at, want):
    for derivative in assert_compiles(lambda x: (nv.grad(f)(x), nv.jacfwd(f)(x)), nv.array(at)):
        assert derivative.tolist() == want


def two_outputs(p, x):
    return {"y": nv.sin(p["w"] @ x), "n": nv.argmax(x), "s": (x * x).sum()}


def test_jvp_and_vjp_take_trees():
    w, x, dw, dx, dy = wide(2, 3), wide(3, seed=1), wide(2, 3, seed=2), wide(3, seed=3), wide(2, seed=4)
    value, tangent = assert_compiles(lambda *primals: nv.jvp(two_outputs, primals, ({"w": dw}, dx)), {"w": w}, x)
    of_p, of_x = assert_compiles(
        lambda *primals: nv.vjp(two_outputs, *primals)[1]({"y": dy, "n": None, "s": 2.0}), {"w": w}, x
    )
    assert_same(value, two_outputs({"w": w}, x))
    w, x, dw, dx, dy = map(np.asarray, (w, x, dw, dx, dy))
    close(tangent["y"], np.cos(w @ x) * (dw @ x + w @ dx), atol=1e-14)
    close(tangent["s"], 2 * x @ dx, atol=1e-14)
    assert tangent["n"].item() == 0
    close(of_p["w"], np.outer(dy * np.cos(w @ x), x), atol=1e-14)
    close(of_x, (dy * np.cos(w @ x)) @ w + 4 * x, atol=1e-14)


def test_a_pullback_can_be_reused_after_its_value_was_read_and_its_input_changed():
    counted, x = Counted(lambda x: x * x * x), nv.array([1.0, 2.0])
    value, pullback = nv.vjp(counted, x)
    assert value.tolist() == [1, 8]
    x += 1
    assert [pullback(nv.array(c))[0].tolist() for c in ([1.0, 0.0], [2.0, 1.0])] == [[3, 0], [6, 12]]
    assert nv.vmap(pullback)(nv.eye(2))[0].tolist() == [[3, 0], [0, 12]]
    assert nv.compile(pullback)(nv.ones(2))[0].tolist() == [3, 12]
    assert counted.runs == 1


def test_jvp_and_vjp_give_aux_last():
    def f(x):
        return x * x, x + 1

    assert [x.item() for x in nv.jvp(f, [3.0], [1.0], has_aux=True)] == [9, 6, 4]
    value, pullback, aux = nv.vjp(f, 3.0, has_aux=True)
    assert (value.item(), pullback(1.0)[0].item(), aux.item()) == (9, 6, 4)


def test_tangents_that_do_not_fit_are_named():
    with pytest.raises(nv.Error, match=r"jvp.*'0\.w' has shape \(3,\), but should have \(2, 3\)"):
        nv.jvp(two_outputs, ({"w": wide(2, 3)}, wide(3)), ({"w": wide(3)}, wide(3)))
    with pytest.raises(nv.Error, match=r"vjp.*keys \['y', 'n', 's'\]"):
        nv.vjp(two_outputs, {"w": wide(2, 3)}, wide(3))[1]({"y": wide(2)})
    with pytest.raises(TypeError, match="tuples or lists"):
        nv.jvp(nv.sin, wide(3), wide(3))


@pytest.mark.parametrize("jacobian", [nv.jacfwd, nv.jacrev])
def test_a_jacobian_has_the_outputs_tree_and_axes_outermost(jacobian):
    w, x = np.asarray(wide(2, 3)), np.asarray(wide(3, seed=1))
    blocks = assert_compiles(jacobian(two_outputs, argnums=(0, 1)), {"w": w}, x)
    close(blocks["y"][0]["w"], np.einsum("i,ij,k->ijk", np.cos(w @ x), np.eye(2), x), atol=1e-14)
    close(blocks["y"][1], np.cos(w @ x)[:, None] * w, atol=1e-14)
    close(blocks["s"][0]["w"], np.zeros((2, 3)), atol=1e-14)
    close(blocks["s"][1], 2 * x, atol=1e-14)
    close(blocks["n"][1], np.zeros(3), atol=1e-14)


@pytest.mark.parametrize("jacobian", [nv.jacfwd, nv.jacrev])
def test_jacobians_of_empty_arrays_and_with_aux(jacobian):
    assert jacobian(lambda x: x[:0])(nv.ones(3)).eval().shape == (0, 3)
    assert jacobian(lambda x: x.sum() + nv.ones(2))(nv.ones(0)).eval().shape == (2, 0)
    assert [x.item() for x in jacobian(lambda x: (x * x, x + 1), has_aux=True)(3.0)] == [6, 4]


def test_the_hessian_of_least_squares_is_right_at_its_minimum():
    design, best = np.asarray(wide(5, 3)), wide(3, seed=1)
    target = design @ best
    close(
        assert_compiles(nv.hessian(lambda w: ((design @ w - target) ** 2).sum()), best),
        2 * design.T @ design,
        atol=1e-14,
    )


def test_the_hessian_of_a_tree_is_a_tree_of_trees():
    blocks, aux = nv.hessian(lambda p: (p["a"] ** 2 * p["b"].sum(), p["a"]), has_aux=True)({"a": 3.0, "b": nv.ones(2)})
    found = {path: leaf.tolist() for path, leaf in nv.tree.flatten(blocks)}
    assert found == {"a.a": 4, "a.b": [6, 6], "b.a": [6, 6], "b.b": [[0, 0], [0, 0]]}
    assert aux.item() == 3


def changing(state):
    state["count"] += 1
    state["w"] *= 2
    state["last"] = state["w"] + 1
    return (state["w"] ** 2).sum()


@pytest.mark.parametrize(
    "derivative",
    [
        nv.grad(changing),
        nv.grad(nv.checkpoint(changing)),
        nv.jacfwd(changing),
        nv.jacrev(changing),
        lambda state: nv.vjp(changing, state)[1](1.0)[0],
        nv.compile_mut(nv.grad(changing)),
    ],
)
def test_changes_are_written_back_once_and_the_gradient_is_at_entry(derivative):
    w = nv.array([1.0, 3.0])
    state = {"w": w, "count": nv.array(0)}
    for calls in range(1, 5):
        entry = np.array(w)
        assert derivative(state)["w"].tolist() == list(8 * entry)
        assert state["w"] is w and w.tolist() == list(2 * entry)
        assert (state["count"].item(), state["last"].tolist()) == (calls, list(2 * entry + 1))


def test_written_back_changes_are_detached():
    def outer(x):
        state = {"w": x * 1, "count": nv.array(0)}
        nv.grad(changing)(state)
        return (state["w"] + state["last"] + x).sum()

    assert nv.grad(outer)(nv.ones(2)).tolist() == [1, 1]


def test_a_hessian_writes_back_once():
    state = {"w": nv.ones(2), "count": nv.array(0)}
    assert nv.hessian(changing)(state)["w"]["w"].tolist() == [[8, 0], [0, 8]]
    assert (state["count"].item(), state["w"].tolist()) == (1, [2, 2])


def test_batch_statistics_move_as_in_a_plain_call():
    model, x = nn.BatchNorm(5), noise(24, 5)
    plain = copy.deepcopy(model)
    nv.grad(lambda m: (m(x) * x).sum())(model)
    plain(x)
    assert_same(model, plain)


def test_a_function_that_raises_changes_nothing():
    state = {"w": nv.ones(2), "count": nv.array(0)}
    with pytest.raises(ValueError, match="shape"):
        nv.grad(lambda s: changing(s) * s["w"])(state)
    assert_same(state, {"w": nv.ones(2), "count": nv.array(0)})


def test_changing_an_array_that_is_passed_twice_is_refused():
    w = nv.ones(2)
    with pytest.raises(nv.Error, match=r"changes 'w' in place.*twice"):
        nv.grad(changing)({"w": w, "again": w, "count": nv.array(0)})


def test_a_failed_array_fails_the_derivatives():
    with nv.deferred_errors():
        bad = nv.ones(3).reshape(2)
        results = [nv.value_and_grad(lambda x: (x @ nv.ones(2)).sum())(nv.ones(3))]
    results += [nv.grad(nv.sum)(bad), nv.jvp(lambda x: x * bad, [1.0], [1.0]), nv.hessian(nv.sum)(bad)]
    assert [leaf.is_failed() for leaf in nv.tree.leaves(results)] == [True] * 6


def test_a_deep_chain_needs_no_recursion():
    def f(x):
        for _ in range(5000):
            x = x + 1
        return x

    assert [x.item() for x in (*nv.value_and_grad(f)(0.0), *nv.jvp(f, [0.0], [2.0]))] == [5000, 1, 5000, 2]


def test_eval_shape_computes_draws_and_changes_nothing():
    def f(state, x, *, rows):
        nv.debug.callback(pytest.fail, "ran")
        return {"loss": changing(state), "big": nv.random.normal((rows, rows)) * x[nv.array(9)], "rows": rows}

    state, key = {"w": nv.ones(2), "count": nv.array(0)}, nv.random.get_state()
    shapes = nv.eval_shape(f, state, np.ones(3), rows=60_000)
    assert (shapes["big"].shape, shapes["big"].dtype, shapes["rows"]) == ((60_000, 60_000), nv.float64, 60_000)
    assert_same((state, nv.random.get_state()), ({"w": nv.ones(2), "count": nv.array(0)}, key))
    with pytest.raises(nv.Error, match="no value"):
        shapes["loss"].item()


def test_results_of_eval_shape_can_go_in_again():
    with nv.debug.nans():
        model = nv.eval_shape(nn.Linear, 7, 2)
        grads = nv.eval_shape(nv.grad(lambda m, x: m(x).sum()), model, nv.ones((4, 7)))
    assert [(type(leaf), leaf.shape) for leaf in nv.tree.leaves(grads)] == [(nv.Param, (2, 7)), (nv.Param, (2,))]
    with pytest.raises(ValueError, match="matmul"):
        nv.eval_shape(nv.matmul, model.weight, model.weight)
    with nv.deferred_errors():
        assert nv.eval_shape(nv.matmul, model.weight, model.weight).is_failed()


def test_the_sign_of_a_zero_gradient_does_not_depend_on_compiling():
    gradient = assert_compiles(
        nv.grad(lambda x, factor, weight: x * factor * weight), *(nv.full((), v) for v in (1.0, -2.0, 0.0))
    )
    assert gradient.item() == 0


def test_argnames_are_differentiated_as_in_mlx():
    def f(a, b, c, d):
        return a * b * c["x"] * d, d

    options = {"c": {"x": 5.0}, "d": 7.0}
    for argnums, want in [(None, None), (-1, 70), ((0, 1), (105, 70))]:
        slopes, aux = nv.grad(f, argnums, has_aux=True, argnames="c")(2.0, 3.0, **options)
        assert nv.tree.map(float, slopes) == (want, {"c": {"x": 42}}) and aux == 7
    both = nv.compile(nv.value_and_grad(f, has_aux=True, argnames=["d", "b"]))
    assert nv.tree.map(float, both(2.0, b=nv.array(3.0), **options)[1]) == (None, {"d": 30, "b": 70})
    with pytest.raises(nv.Error, match="grad: argnames has 'b', but the call has no keyword argument"):
        nv.grad(f, argnames="b")(2.0, 3.0, **options)
