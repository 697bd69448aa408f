"""`custom_function`. Rules that are wrong on purpose show that the rule was used and not the body."""

import numpy as np
import pytest
from helpers import assert_same
from transform_checks import assert_compiles, assert_maps, summed, wide

import nuvec as nv


@nv.custom_function
def product(w, x):
    return w * nv.sin(x), nv.argmax(x)


@product.vjp
def _(primals, cotangents, outputs):
    w, x = primals
    return cotangents[0] * nv.sin(x), cotangents[0] * w * nv.cos(x)


@product.jvp
def _(primals, tangents):
    (w, x), (dw, dx) = primals, tangents
    return dw * nv.sin(x) + w * nv.cos(x) * dx, None


@nv.custom_function
def marked(x):
    return x * 2


marked.vjp(lambda x, cotangent, output: cotangent * 3)
marked.jvp(lambda x, tangent: tangent * 5)

ARGS = wide(70), wide(70, seed=1)


def test_the_value_is_the_bodys():
    assert_same(assert_compiles(product, *ARGS), product.__wrapped__(*ARGS))
    assert product.__name__ == "product"


@pytest.mark.parametrize("f", [product, nv.custom_function(product.__wrapped__)], ids=["rules", "no-rules"])
def test_derivatives_match_finite_differences_to_second_order(f):
    nv.testing.check_gradients(f, *ARGS, order=2)
    nv.testing.check_gradients(nv.vmap(f, (None, 0)), ARGS[0], wide(3, 70), order=2)


@pytest.mark.parametrize("f", [product, nv.grad(summed(product), (0, 1))], ids=["value", "gradient"])
def test_vmap_over_each_axis_equals_a_python_loop(f):
    assert_maps(f, *ARGS)


@pytest.mark.parametrize(
    "around",
    [
        lambda f: f,
        nv.compile,
        nv.checkpoint,
        nv.custom_function,
        lambda f: lambda x: nv.vmap(nv.vmap(f))(x.reshape(1, 1))[0, 0],
        lambda f: lambda x: nv.fori_loop(0, 1, lambda i, x: f(x), x),
        lambda f: lambda x: nv.cond(x > 0, f, nv.negative, x),
    ],
    ids=["alone", "compile", "checkpoint", "custom", "vmap", "loop", "cond"],
)
def test_rules_hold_inside_every_transform(around):
    def all_modes(x):
        f = around(marked)
        return f(x), nv.grad(f)(x), nv.jacrev(f)(x), nv.jvp(f, [x], [x])[1], nv.jacfwd(f)(x)

    assert [x.item() for x in assert_compiles(all_modes, nv.array(1.0))] == [2, 3, 3, 5, 5]


def one_sided(mode):
    """`w * sin(x)`, whose body has no slope at all."""
    f = nv.custom_function(lambda w, x: nv.stop_gradient(product.__wrapped__(w, x)))
    return getattr(f, mode)(product._rules[mode])


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_one_rule_serves_both_modes(mode):
    nv.testing.check_gradients(one_sided(mode), *ARGS, order=2)
    nv.testing.check_gradients(nv.vmap(one_sided(mode), (None, 0)), ARGS[0], wide(3, 70), order=2)


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_one_rule_serves_both_modes_in_a_loop_that_it_captures_from(mode):
    def step(x, w):
        rules = {"jvp": lambda x, tangent: tangent * w, "vjp": lambda x, cotangent, y: cotangent * w}
        return getattr(nv.custom_function(lambda x: nv.round(x * w)), mode)(rules[mode])(x), None

    def repeated(x):
        return nv.scan(step, x, nv.array([3.0, 4.0]))[0]

    assert [nv.compile(derivative(repeated))(nv.array(1.0)).item() for derivative in (nv.grad, nv.jacfwd)] == [12, 12]


@pytest.mark.parametrize(
    "bend",
    [lambda g: nv.clip(g, -1, 1), lambda g: 2 * nv.sign(g), lambda g: nv.where(g > 0, g, 0), lambda g: g * g, nv.tanh],
)
def test_a_rule_that_is_not_linear_is_not_transposed(bend):
    with pytest.raises(nv.Error, match=r"no jvp rule.*not linear.*\.jvp"):
        nv.jacfwd(nv.custom_function(lambda x: x).vjp(lambda x, cotangent, y: bend(cotangent)))(1.0)
    with pytest.raises(nv.Error, match=r"no vjp rule.*not linear.*\.vjp"):
        nv.grad(nv.custom_function(lambda x: x).jvp(lambda x, tangent: bend(tangent)))(1.0)


def test_a_rule_may_be_made_by_a_transform():
    def smooth(x):
        return nv.scan(lambda c, _: (nv.tanh(c) * c / 2, None), nv.maximum(x, 0.1), None, length=2)[0] ** 2

    forward = nv.custom_function(smooth).jvp(lambda x, tangent: nv.jvp(smooth, [x], [tangent])[1])
    reverse = nv.custom_function(smooth).vjp(lambda x, cotangent, y: nv.vjp(smooth, x)[1](cotangent))
    np.testing.assert_allclose([nv.grad(forward)(2.0), nv.jacfwd(reverse)(2.0)], nv.grad(smooth)(2.0), 1e-5)


def test_a_rule_may_use_the_output_at_any_order():
    exp = nv.custom_function(lambda x: nv.exp(nv.stop_gradient(x))).vjp(lambda x, cotangent, y: cotangent * y)
    assert_same(nv.grad(nv.grad(nv.grad(exp)))(1.0), nv.exp(1.0))


def test_rules_see_trees_statics_and_keywords():
    @nv.custom_function
    def f(tree, power, *, gain):
        return {"y": tree["a"] ** power * gain + tree["b"]}

    @f.vjp
    def _(primals, cotangent, output, *, gain):
        tree, power = primals
        return {"a": cotangent["y"] * power * gain + output["y"] + tree["b"], "b": None}, None

    grads = nv.grad(lambda tree: f(tree, 2, gain=10)["y"])({"a": 3.0, "b": 1.0})
    assert (grads["a"].item(), grads["b"].item()) == (112, 0)


def test_on_a_method_the_instance_is_a_primal():
    @nv.define
    class Gain:
        factor: nv.Param

        @nv.custom_function
        def apply(self, x):
            return self.factor * x

        @apply.vjp
        def _apply_vjp(primals, cotangent, output):
            return Gain(cotangent * primals[1] * 10), None

    assert nv.grad(lambda gain: gain.apply(nv.array(3.0)))(Gain(nv.Param(2.0))).factor.item() == 30


def test_the_body_may_leave_nuvec():
    cube_root = nv.custom_function(lambda x: nv.array(np.cbrt(np.asarray(x))))
    cube_root.vjp(lambda x, cotangent, y: cotangent / (3 * y * y))
    nv.testing.check_gradients(cube_root, np.array([8.0, -1.0]), modes="reverse")


def test_a_vmap_rule_gets_batches_and_axes():
    seen = []

    @nv.custom_function
    def scale(x, factor):
        return x * factor

    @scale.vmap
    def _(primals, axes):
        seen.append((primals[0].shape, axes))
        return primals[0].T * primals[1] + 100, 1

    scale.vjp(lambda primals, cotangent, output: (cotangent * 7, cotangent.sum()))
    mapped, x = nv.vmap(scale, (1, None)), nv.arange(6.0).reshape(2, 3)
    assert_same(assert_compiles(mapped, x, nv.array(2.0)), x.T * 2 + 100)
    assert seen[0] == ((3, 2), (0, None))
    assert_same(nv.grad(lambda *args: mapped(*args).sum(), (0, 1))(x, 2.0), (nv.full((2, 3), 7.0), nv.array(6.0)))


def scaled_by(w):
    return nv.custom_function(lambda x: x * w).vjp(lambda x, c, y: c * w).jvp(lambda x, t: t * w)


@pytest.mark.parametrize("derivative", [nv.grad, nv.jacfwd, lambda f: nv.compile(nv.grad(f))])
def test_a_gradient_that_a_rule_would_drop_is_an_error(derivative):
    with pytest.raises(nv.Error, match="captures an array that is being differentiated"):
        derivative(lambda w: scaled_by(w)(nv.array(2.0)))(nv.array(3.0))
    assert derivative(lambda w: scaled_by(nv.stop_gradient(w))(w))(nv.array(3.0)).item() == 3


def test_a_capture_that_is_not_differentiated_is_fine():
    def slope(w):
        return nv.grad(scaled_by(w))(2.0)

    assert nv.vmap(slope)(nv.array([3.0, 4.0])).tolist() == [3, 4]
    assert nv.compile(slope)(nv.array(3.0)).item() == 3


def test_a_rule_may_use_what_is_mapped_or_carried_around_it():
    def each(w, x):
        return scaled_by(w)(x)

    def repeated(x):
        return nv.scan(lambda x, w: (each(w, x), None), x, nv.array([3.0, 4.0]))[0]

    assert nv.grad(lambda x: nv.vmap(each)(nv.array([3.0, 4.0]), x).sum())(nv.ones(2)).tolist() == [3, 4]
    assert nv.grad(repeated)(1.0).item() == 12
    assert nv.grad(nv.compile(each), 1)(nv.array(3.0), 1.0).item() == 3
    assert nv.compile(nv.jacfwd(repeated))(nv.array(1.0)).item() == 12


def test_a_rule_gets_traced_keyword_arguments():
    masked = nv.custom_function(lambda x, *, mask: x).vjp(lambda x, c, y, *, mask: nv.where(mask, c, 0))
    mapped = nv.compile(nv.vmap(lambda x, mask: masked(x, mask=mask)))
    for mask in ([True, False], [False, True]):
        assert nv.grad(lambda x, mask: mapped(x, mask).sum())(nv.ones(2), nv.array(mask)).tolist() == mask


def wrong(kind, rule):
    def pair(tree):
        return {"out": tree["in"] * 2}

    return getattr(nv.custom_function(pair), kind)(rule)


@pytest.mark.parametrize(
    ("transform", "f", "message"),
    [
        (nv.jacrev, wrong("vjp", lambda *_: {"in": nv.ones(4)}), r"vjp rule.*'in' has shape \(4,\).*\(2, 3\)"),
        (nv.jacrev, wrong("vjp", lambda *_: nv.ones((2, 3))), r"vjp rule.*a dict with keys \['in'\]"),
        (nv.jacfwd, wrong("jvp", lambda *_: {"out": nv.ones(4)}), r"jvp rule.*'out' has shape \(4,\).*\(2, 3\)"),
        (nv.vmap, wrong("vmap", lambda *_: ({"out": nv.ones(4)}, 0)), r"vmap rule.*'out' is.*\(4,\).*\(2, 3\)"),
        (nv.vmap, wrong("vmap", lambda tree, axes: tree), r"\(output, axes\)"),
    ],
)
def test_a_wrong_rule_is_named(transform, f, message):
    with pytest.raises(nv.Error, match=f"pair: .*{message}"):
        transform(f)({"in": nv.ones((2, 3))})
