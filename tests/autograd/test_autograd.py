"""Variables: `backward()`, replaying a built graph, and mixing with the rest of nuvec."""

import copy
import gc
import math
import pickle
import sys
import weakref

import numpy as np
import pytest
from helpers import assert_same, noise
from op_table import ROWS

import nuvec as nv
from nuvec import nn, optim
from nuvec.autograd import Graph, Op, Variable, guards, no_grad, programs, tracked, trained


def mlp(*middle):
    nv.random.seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle, nv.tanh, nn.Linear(4, 2))


def loss_of(model, x):
    return nv.square(model(x)).mean()


def grads_of(model):
    return {path: param.grad for path, param in model.trainable_parameters().items()}


def gradient(f, model, *args):
    return nv.tree.map(nv.array, nv.grad(f)(model, *args).trainable_parameters())


def values(tree):
    return nv.tree.map(nv.array, tree.parameters())


def test_the_first_example():
    x = trained([3, 5])
    z = x * x + 2
    assert isinstance(z, Variable) and z.tolist() == [11, 27] and x.grad is None
    z.backward()
    assert x.grad.tolist() == [6, 10] and type(z.detach()) is nv.Array
    assert [repr(v).split(" ")[0] for v in (tracked(1), x, z)] == ["tracked", "trainable", "computed"]


@pytest.mark.parametrize("row", [row for row in ROWS if row.smooth_sample() is not None], ids=repr)
def test_backward_gives_the_bits_of_grad(row):
    def total(args):
        results = [x for x in nv.tree.leaves(row.function(*args)) if x.dtype.kind in "fc"]
        return sum(nv.real(x * noise(*x.shape, dtype=np.float64)).sum() for x in results) + 0 * args[floats[0]].sum()

    args = [nv.array(x) for x in row.smooth_sample()]
    floats = [place for place, x in enumerate(args) if x.dtype.kind in "fc"]
    leaves = [trained(x) if place in floats else tracked(x) for place, x in enumerate(args)]
    total(leaves).backward()
    want = nv.grad(total)(args)
    for place in (place for place in floats if args[place].size):  # an empty one may take no part
        assert_same(leaves[place].grad, want[place])


def test_a_third_derivative():
    x = trained(np.array([0.3, 1.1]))
    y = nv.sin(x) * x
    for _ in range(3):
        x.grad = None
        y.backward(create_graph=True)
        y = x.grad
    for at in (np.array([0.3, 1.1]), np.array([2.0, -1.0])):
        x.feed(at)
        np.testing.assert_allclose(y.forward().detach(), -3 * np.sin(at) - at * np.cos(at), rtol=1e-14)


def test_leaves_add_up_and_the_others_are_overwritten():
    x, c = trained([1.0, 2.0]), tracked([3.0, 4.0])
    h, fixed = x * c, c + 1
    z = h * h + fixed
    z.backward()
    z.backward(seed=[2, 0])
    assert (x.grad.tolist(), h.grad.tolist(), z.grad.tolist()) == ([54, 64], [12, 0], [2, 0])
    assert c.grad is None and fixed.grad is None
    z.reset()
    assert x.grad.tolist() == h.grad.tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"seed must have shape \(2,\), not \(3,\)"):
        z.backward([1, 2, 3])


def test_several_roots_share_an_unrolled_rnn():
    def losses(w):
        h, found = nv.ones(3, nv.float64), []
        for _ in range(4):
            h = nv.tanh(w @ h)
            found.append((h * h).sum())
        return found

    w = trained(noise(3, 3, dtype=np.float64))
    for loss in losses(w):
        loss.backward()
    np.testing.assert_allclose(w.grad, nv.grad(lambda w: sum(losses(w)))(w.detach()), rtol=1e-12)


def test_constants_raise():
    x = trained(1.0)
    with no_grad():
        hidden = x * 2
    for constant in (hidden, x.detach(), tracked(1.0) * 2, x > 0):
        with pytest.raises(nv.Error, match="constant"):
            constant.backward()
    with pytest.raises(TypeError, match="int32 has no gradient"):
        trained(np.ones(2, np.int32))


@pytest.mark.parametrize("is_replayed", [False, True])
def test_a_consumed_graph_lets_go_and_raises(is_replayed):
    x = trained(noise(5))
    held = nv.exp(x)
    z = nv.tanh(nv.tanh(held)).sum()
    (z.forward() if is_replayed else z).eval()
    inner, alone = z._node.inputs[0], object()
    z.backward(retain_graph=False)
    assert sys.getrefcount(inner) == sys.getrefcount(alone) and not inner.inputs
    assert_same([x.grad, held], [nv.grad(lambda x: nv.tanh(nv.tanh(nv.exp(x))).sum())(noise(5)), nv.exp(noise(5))])
    for call in (z.backward, z.forward, (held * 2).backward):
        with pytest.raises(nv.Error, match="freed"):
            call()


def test_gradient_storage_is_freed_and_restored():
    x = trained([1.0, 2.0])
    h = x * 3
    z = h.sum().no_grad()
    for read in (lambda: x.grad, lambda: h.grad, z.backward):
        with pytest.raises(nv.Error, match="with_grad"):
            read()
    assert z.forward().item() == 9
    z.with_grad()
    assert x.grad.tolist() == h.grad.tolist() == [0, 0]
    z.backward()
    assert x.grad.tolist() == [3, 3]


def test_feeding_shows_only_after_forward():
    x, w = tracked([1.0, 2.0]), trained([1.0, 1.0])
    h = x * w
    z = h.sum()
    source = np.array([3, 4], np.float32)
    x.feed(source)
    source[:] = 0
    w += 1
    w *= 3
    w /= 2
    w -= nv.ones(2)
    assert (z.item(), w.tolist(), w.grad) == (3, [2, 2], None)
    kept = z.forward() + 0
    assert (z.item(), h.tolist()) == (14, [6, 8])
    x.feed([0, 1])
    assert (z.forward().item(), kept.item()) == (2, 14)
    z.backward()
    assert w.grad.tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"feed: .* shape \(2,\), not \(1,\)"):
        x.feed([1.0])
    with pytest.raises(TypeError, match="computed"):
        h.feed([1.0, 2.0])
    with pytest.raises(TypeError, match="cannot hold"):
        tracked([1]).feed([0.5])


def test_a_bad_index_in_forward_changes_nothing():
    w, index = trained([1.0, 2.0]), tracked(1)
    z = w[index] * 2
    index.feed(5)
    with pytest.raises(IndexError, match="index 5"):
        z.forward()
    assert z.item() == 4


def test_parameters_inputs_and_statistics():
    x, w, b = tracked(noise(2, 3)), trained(noise(3, 3)), nv.Param(noise(2, 3))
    z = nv.tanh(x @ w + b) @ w
    assert list(map(id, z.parameters())) == [id(w), id(b)] and list(map(id, z.inputs())) == [id(x), id(w), id(b)]
    assert z.statistics() == (7, 4, 6, 3, 15)


@pytest.mark.parametrize("way", ["replayed", "rebuilt", "consumed"])
def test_training_a_model_gives_the_bits_of_grad(way):
    models, optimizers = [mlp(nn.BatchNorm(4), nn.Dropout(0.25)) for _ in range(2)], [optim.Adam(0.1), optim.Adam(0.1)]
    x = tracked(noise(5, 3))
    loss = loss_of(models[0], x)
    loss_of(models[1], noise(5, 3))
    for step in range(11):
        nv.random.seed(step)
        x.feed(batch := noise(5, 3, seed=step))
        loss = loss.forward() if way == "replayed" else loss_of(models[0], x)
        loss.backward(retain_graph=way != "consumed")
        optimizers[0].update(models[0])
        assert models[0].zero_grad() is models[0]
        nv.random.seed(step)
        want, grads = nv.value_and_grad(loss_of)(models[1], batch)
        optimizers[1].update(models[1], grads)
        assert_same((loss, models[0], optimizers[0]), (want, models[1], optimizers[1]))
    assert not any(isinstance(leaf, Variable) for leaf in nv.tree.leaves((models, optimizers)))


def test_updates_by_hand_match_the_lazy_ops():
    for p in (trained(noise(4)), nv.Param(noise(4))):
        (nv.square(p) * tracked(1.0)).sum().backward()
        p -= 0.1 * p.grad
        p += p.grad * 1e39
        assert_same(nv.array(p), noise(4) - 0.1 * (2 * noise(4)) + 2 * noise(4) * 1e39)


def test_an_optimizer_follows_changes_to_the_model_and_users_schedules():
    rate = [0.0]
    for optimizer in (optim.SGD(0.0), optim.SGD(lambda step: rate[0])):
        model, rate[0] = {"a": trained([1.0]), "b": trained([1.0])}, 0.0
        with pytest.raises(nv.Error, match="backward"):
            optimizer.update(model)
        (model["a"] + model["b"]).backward()
        for _ in range(5):
            optimizer.update(model)
        rate[0] = 1.0
        if optimizer._schedule is None:
            optimizer.learning_rate = 1.0
        optimizer.update(model)
        old, model["b"] = model["b"], trained([5.0])
        (model["b"] * 2).backward()
        optimizer.update(model)
        assert [x.item() for x in (*model.values(), old)] == [-1, 3, 0]


@pytest.mark.parametrize("wrapper", [lambda f: f, nv.compile, nv.checkpoint])
def test_dropout_draws_anew_and_switches(wrapper):
    x = trained(nv.ones(200))
    out = wrapper(nn.Dropout(0.5))(x)
    total = out.sum()
    masks = [np.array(out.detach()), *(np.array(total.forward() is total and out.detach()) for _ in range(2))]
    assert len({mask.tobytes() for mask in masks}) == 3
    total.backward()
    np.testing.assert_array_equal(x.grad, masks[-1])
    out.eval_mode()
    assert total.forward().item() == 200 and out.tolist() == [1] * 200
    assert set(out.train().forward().tolist()) == {0, 2}


def test_a_graph_built_for_evaluation_can_train_and_other_draws_stay():
    fixed = nv.random.normal((50,))
    out = nn.Dropout(0.5).eval()(tracked(1.0) * fixed)
    before = nv.random.get_state()
    assert_same([out.forward(), nv.random.get_state()], [fixed, before])
    assert 0 in out.train().forward().tolist()


def test_eval_mode_uses_the_running_statistics():
    model = mlp(nn.BatchNorm(4))
    out = model(tracked(noise(5, 3))).forward().eval_mode()
    assert_same(out.forward(), model.eval()(noise(5, 3)))


def scanned(model, x):
    return nv.scan(lambda total, row: (total + loss_of(model, row), None), 0.0, x)[0]


def with_penalty(model, x):
    penalty = sum(nv.square(p).sum() for p in model.parameters().values())
    return penalty + loss_of(model, x) + nv.stop_gradient(penalty)


@pytest.mark.parametrize(
    "f",
    [
        nv.compile(loss_of),
        nv.checkpoint(loss_of),
        scanned,
        with_penalty,
        lambda model, x: nv.vmap(model)(x).sum(),
        lambda model, x: nv.compile(lambda x: loss_of(model, x), cache_capacity=0)(x),
        lambda model, x: nv.cond(x.sum() > 0, lambda: loss_of(model, x), lambda: x.sum()),
        lambda model, x: nv.square(nv.grad(lambda x: loss_of(model, x))(x)).sum(),
        lambda model, x: sum(g.sum() for g in nv.tree.leaves(nv.grad(loss_of)(model, x))),
        lambda model, x: nv.value_and_grad(loss_of)(model, x)[0],
    ],
)
def test_gradients_flow_through_transforms(f):
    model, x = mlp(), tracked(nv.abs(noise(5, 3)))
    for _ in range(3):  # so that a compiled function has its fast path
        f(model, x.detach())
    loss = f(model, x)
    for _ in range(2):
        loss.eval().backward()
        want = gradient(f, model, x.detach())
        nv.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), grads_of(model), want)
        optim.SGD(0.1).update(model)
        model.zero_grad()
        x.feed(x + 1)
        assert_same(loss.forward(), f(model, x.detach()))


def test_a_compiled_function_sees_a_captured_variable():
    holder = type("Holder", (), {"w": trained(2.0)})
    w = holder.w
    for f in (nv.compile(lambda x: x * holder.w), nv.compile(lambda x: x * w)):
        for _ in range(3):
            f(nv.array(3.0)).backward()
    assert w.grad.item() == 18


def test_a_mask_follows_what_is_fed_or_raises():
    x = trained([1.0, -2.0, 3.0])
    z = x[x > 0].sum()
    x.feed([-1.0, 2.0, 5.0])
    assert z.forward().item() == 7
    x.feed([1.0, 1.0, 1.0])
    with pytest.raises(ValueError, match="now selects 3 elements"):
        z.forward()


def test_params_are_told_apart_and_frozen_ones_left_out():
    model = mlp()
    twin, x = copy.deepcopy(model), noise(5, 3)
    with no_grad():
        target = twin(x + 1)
    model.layers[0].freeze()
    nv.square(model(tracked(x)) - target).sum().backward()
    assert_same(grads_of(model), gradient(lambda m: nv.square(m(x) - target).sum(), model))
    assert model.layers[0].weight.grad is None and set(grads_of(twin).values()) == {None}


def test_an_op_on_params_keeps_its_history_when_it_is_read():
    w, b = nv.Param([1.0, 2.0]), nv.Param(3.0)
    penalty = 0.5 * (w[None] * w).sum().eval() + nv.linalg.norm(b[None])
    assert penalty.item() == 5.5  # before there is a variable, or a replay would check this number
    loss = tracked(2.0) * penalty
    loss.backward()
    assert (w.grad.tolist(), b.grad.item()) == ([2, 4], 2)
    w *= 2
    assert loss.forward().item() == 26


def test_a_gradient_that_is_out_of_reach_is_refused():
    w, x = nv.Param([1.0, 2.0]), trained(1.0)
    square = nv.compile(nv.square)
    for make in [lambda w: (w * nv.array([1.0, 2.0])).eval()] + [square] * 3:
        loss = (make(w) * x).sum()
        for call in (loss.backward, loss.forward, lambda loss=loss: Graph([], loss)):
            with pytest.raises(nv.Error, match=r"history is gone.*stop_gradient.*test_autograd\.py"):
                call()
        frozen = nv.Param(w, frozen=True)
        for constant in (no_grad()(make)(w), nv.stop_gradient(make(w)).eval(), make(frozen)):
            x.grad = None
            (constant * x).sum().backward()
            assert x.grad.item() == 5 and w.grad is None


def test_plain_loops_over_params_keep_no_history():
    w, average, seen = nv.Param(noise(3)), nv.zeros(()), []
    for _ in range(200):
        average = (0.9 * average + 0.1 * w.sum()).eval()
        seen.append((w * w).eval())
        old = weakref.ref(w._node.value)
        w -= 0.1
        w.eval()
        assert old() is None
    assert average._node.note is None


def test_numbers_that_would_drop_a_gradient_are_refused():
    w, x = trained(2.0), tracked(3.0)
    for read in (float, math.exp, np.asarray, lambda v: np.array([v])):
        for v in (w, w * x, nv.Param(1.0) * x):
            with pytest.raises(nv.Error, match="gradient would be lost"):
                read(v)
    assert [float(v) for v in (x * 2, nv.stop_gradient(w * x), (w * x).detach(), (w > 0) * x)] == [6, 6, 6, 3]
    assert ((w * x).item(), f"{w * x:.1f}", int(w), bool(w)) == (6, "6.0", 2, True)
    by_numpy = nv.custom_function(lambda v: nv.array(np.square(np.asarray(v)))).vjp(lambda v, g, y: 2 * v * g)
    by_numpy(w).backward()
    assert w.grad.item() == 4


def test_graphs_are_not_built_or_run_inside_a_transform():
    x = trained(1.0)
    for inside in (lambda y: x.backward(), lambda y: tracked(y), lambda y: x.feed(y), lambda y: x.assign(y)):
        with pytest.raises(nv.Error, match=r"inside compile|changes"):
            nv.compile(inside)(nv.array(1.0))


def test_in_place_ops_extend_a_graph_but_not_a_buffer():
    x, total, slots, average = trained([1.0, 2.0]), nv.zeros(()), nv.zeros(3), nv.zeros(2)
    slots[1:] = x * x
    total += slots.sum()
    total *= 2
    total.backward()
    average += nv.stop_gradient(x)
    assert x.grad.tolist() == [4, 8] and type(average) is nv.Array


def test_variables_are_copied_and_saved(tmp_path):
    x = trained([1.0, 2.0])
    for other in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        (other * other).backward()
        assert other.grad.tolist() == [2, 4] and x.grad is None
    assert_same(pickle.loads(pickle.dumps(x * 2)), nv.array([2.0, 4.0]))
    nv.save(tmp_path / "x.safetensors", {"x": x, "y": x * 2})
    loaded = nv.load(tmp_path / "x.safetensors", like={"x": trained([0.0, 0.0]), "y": nv.zeros(2)})
    (loaded["x"] * loaded["y"]).backward()
    assert loaded["x"].grad.tolist() == [2, 4]


class Hypot(Op):
    def run(self, a, b):
        return nv.sqrt(a * a + b * b)

    def derive(self, a, b, grad):
        return grad * a / self.run(a, b), None


class NumpyPower(Op, name="numpy power"):
    def __init__(self, exponent):
        self.exponent = exponent

    def run(self, x):
        return np.asarray(x) ** self.exponent

    def derive(self, x, *, grad):
        return np.asarray(grad) * self.exponent * np.asarray(x) ** (self.exponent - 1)


def test_user_ops():
    a, b = trained(3.0), trained(4.0)
    z = NumpyPower(2)(Hypot.apply(a, b))
    z.backward()
    assert (z.item(), a.grad.item(), b.grad.item()) == (25, 6, 0)
    a.feed(0.0)
    assert z.forward().item() == 16
    slope = nv.grad(lambda a: Hypot()(a, 4.0))
    np.testing.assert_allclose(
        [slope(3.0), nv.grad(slope)(3.0), nv.jvp(Hypot(), (3.0, 4.0), (1.0, 0.0))[1]], [0.6, 0.128, 0.6], 1e-6
    )
    wrong = type("Wrong", (Op,), {"run": lambda self, x: x, "derive": lambda self, x, grad: nv.ones(3)})
    with pytest.raises(ValueError, match=r"Wrong: derive gave shape \(3,\)"):
        wrong()(a).backward()


def calls_to_differentiate(length):
    x = y = trained(np.float64(1.0))
    for _ in range(length // 2):
        y = y + x
    calls = [0]
    sys.setprofile(lambda *event: calls.__setitem__(0, calls[0] + 1))
    try:
        y.backward()
    finally:
        sys.setprofile(None)
    return calls[0]


def test_a_graph_of_100_000_nodes_takes_linear_work():
    assert calls_to_differentiate(2000) < 10.5 * calls_to_differentiate(200)
    x = y = trained(np.float64(1.0))
    for _ in range(100_000):
        y = y + x
    y.backward()
    assert x.grad.item() == y.item() == 100_001
    del x, y
    Graph.trace(lambda x: x + 1, np.float64(1))
    assert guards._kib_of(guards.reads_in_force([guards._state.log])) < 1000  # later graphs do not pay for it


@pytest.mark.parametrize(("rebuilds", "steps"), [(False, 10_000), (True, 1000)])
def test_training_holds_memory_flat(rebuilds, steps):
    model, optimizer, x = mlp(), optim.Adam(0.1), tracked(batch := np.array(noise(5, 3)))
    loss, blocks = loss_of(model, x), []
    gc.disable()  # a graph must go with its last variable
    try:
        for step in range(steps):
            loss = loss_of(model, tracked(batch)) if rebuilds else x.feed(batch) is x and loss.forward()
            loss.backward()
            optimizer.update(model)
            model.zero_grad()
            blocks += [len(gc.get_objects())] if step in (100, steps - 1) else []
    finally:
        gc.enable()
    assert blocks[1] - blocks[0] < 50


def test_a_model_and_its_optimizer_are_not_kept_alive():
    model, optimizer = mlp(), optim.Adam(0.1)
    for _ in range(4):
        loss_of(model, tracked(noise(5, 3))).backward()
        optimizer.update(model)
        model.zero_grad()
    held = [weakref.ref(x) for x in (model, optimizer, model.layers[0].weight)]
    del model, optimizer
    gc.collect()
    gc.collect()  # the compiled step goes after its optimizer
    assert [ref() for ref in held] == [None] * 3


def test_rebuilt_graphs_share_one_program(monkeypatch):
    compiled, runner = [], programs.runner
    monkeypatch.setattr(programs, "runner", lambda tape: compiled.append(tape) or runner(tape))
    for step in range(20):
        x = trained([float(step)] * 7)
        Hypot()(x, x * 0).backward()
    assert len(compiled) == 1 and x.grad.tolist() == [1] * 7
