"""A replayed graph gives what building it again would, or raises."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from helpers import noise

import nuvec as nv
from nuvec import nn, optim
from nuvec.autograd import Graph, Op, no_grad, tracked, trained

CHANGED = r"while the graph was built (has|may have) changed.*nv\.where"


@pytest.mark.parametrize(
    ("build", "same", "other"),
    [
        (lambda x, w: x * 2 if x > 0 else x * 3, 5.0, -1.0),
        (lambda x, w: w * 2 if x else w * 3, 5.0, 0.0),
        (lambda x, w: x * 2 if w * x > 0 else x * 3, 5.0, -1.0),
        (lambda x, w: w * int(x), 1.5, 2.0),
        (lambda x, w: x / (x * x).item(), -1.0, 2.0),
        (lambda x, w: w * np.abs(np.asarray(x)), 1.0, 2.0),
        (lambda x, w: nv.repeat(w[None], x.astype(int)[None]).sum(), 1.5, 2.0),
        (lambda x, w: nv.grad(lambda w: w * w if x > 0 else w * w * w)(w) * x, 5.0, -1.0),
        (lambda x, w: w + x[None][x[None] < 0].sum(), 5.0, -1.0),
    ],
)
def test_a_replay_follows_python_or_raises(build, same, other, tmp_path):
    x, w = tracked(1.0), trained(2.0)
    y = build(x, w)
    Graph(x, y).save(tmp_path / "y.nvgraph")
    graph, want = Graph.load(tmp_path / "y.nvgraph"), build(tracked(same), trained(2.0)).item()
    x.feed(same)
    assert y.forward().item() == graph(same).item() == want
    x.feed(other)
    for run in (y.forward, lambda: graph(other).item(), lambda: no_grad()(graph)(other)):
        with pytest.raises(nv.Error, match=f"{CHANGED}|now selects 1 elements"):
            run()
    assert y.item() == want


def test_reads_of_parameters_masks_and_modes_are_checked():
    w = trained(1.0)
    scaled = w * w.item()
    scaled.backward()
    optim.SGD(0.1).update([w])
    h = nn.Dropout(0.5)(tracked(nv.ones(64)))
    masked = h / h.tolist().count(0)
    h = nn.Dropout(0.5)(tracked(nv.ones(64)))
    branched = (h * 2 if h.min() == 0 else h).forward().eval_mode()
    x = tracked(1.0)
    gone = x * 2 if x > tracked(0.0) else x
    gone.forward()
    x.feed(-1.0)
    for y in (scaled, masked, branched, gone):
        with pytest.raises(nv.Error, match=CHANGED):
            y.forward()


@pytest.mark.parametrize(
    "build",
    [
        lambda x, p: x * p[0] if p[0] > 0 else x,
        lambda x, p: x * p[1] * float(p[0]),
        lambda x, p: x * p[1] / nv.tanh(p).sum().item(),
        lambda x, p: x * p[1] * int(p.min()),
    ],
)
def test_a_number_read_from_a_param_is_checked(build):
    p = nv.Param([1.0, 2.0])
    x = tracked(1.0)
    y = build(x, p)
    x.feed(3.0)
    assert y.forward().item() == Graph(x, y)(3.0).item() == build(nv.array(3.0), p).item()
    p[0] = -1.0
    for run in (y.forward, lambda: Graph(x, y)(3.0).item()):
        with pytest.raises(nv.Error, match=CHANGED):
            run()


def test_looking_at_a_param_stops_no_replay():
    p = nv.Param([1.0, 2.0])
    first = p[0].item()
    x = tracked(1.0)
    before = np.array(p)
    with no_grad():
        assert p.min() > 0
    y = (x * p).sum()
    for step in range(1, 4):
        p -= 1.0
        assert (p[0].item(), y.forward().item()) == (first - step, (before - step).sum())


@pytest.mark.parametrize("take", [lambda p: p[0], lambda p: p[:1].sum() * 1])
def test_reading_a_value_of_a_param_does_not_change_what_it_is(take):
    def gradient(look):
        p = nv.Param([1.0, 2.0])
        old = take(p)
        look(old)
        p -= 1.0
        try:
            (tracked(1.0) * (p.sum() + old)).backward()
        except nv.Error:
            return None
        return p.grad.tolist()

    assert gradient(float) == gradient(nv.eval)


def test_a_gradient_as_a_graph_has_the_reads_of_its_function_only():
    x = trained(1.0)
    y = x * x if x > 0 else x * x * x
    y.item()
    y.backward(create_graph=True)
    x.feed(3.0)
    assert x.grad.forward().item() == 6
    x.feed(-1.0)
    with pytest.raises(nv.Error, match=CHANGED):
        x.grad.forward()


def test_a_branch_on_a_replayed_value_is_checked():
    x = tracked(1.0)
    h = x * 2
    h.item()
    x.feed(2.0)
    y = h + 1 if h.forward() > 3 else h
    apart = trained(1.0) * (2 if h > 3 else 3)
    assert (y.forward().item(), apart.forward().item()) == (5, 2)
    x.feed(1.0)
    for root in (y, apart):
        with pytest.raises(nv.Error, match=CHANGED):
            root.forward()


def test_logging_stops_no_replay():
    model, optimizer, data = nn.Linear(3, 1), optim.SGD(0.1), [noise(4, 3, seed=seed) for seed in range(3)]
    x, held_out = tracked(data[0]), tracked(data[1])

    def loss_of(x):
        return nv.square(model(x)).mean()

    for batch in data:  # built again at each step
        loss = loss_of(x.feed(batch))
        loss.backward()
        loss.item()
        optimizer.update(model)
    loss_of(tracked(data[2])).item()
    out = model(x)
    assert repr(out) and f"{out.sum():.2f}"
    loss = nv.square(out).mean()
    loss.item()
    validation = loss_of(held_out)
    for batch in data * 100:
        x.feed(batch)
        loss.forward().backward()
        optimizer.update(model.zero_grad())
        got = loss.item(), validation.forward().item()
    np.testing.assert_allclose(got, [loss_of(data[2]).item(), loss_of(data[1]).item()], 1e-6)


@pytest.mark.parametrize("other", ["nothing", "another graph's input", "a later update"])
def test_a_read_survives_many_later_ones(other):
    x, w, z = tracked(1.0), trained(1.0), tracked(1.0)
    if other == "another graph's input":
        (z * 2).item()
    sign = 1 if x > 0 else -1
    with no_grad():
        data = nv.ones(1 << 17)
    for scale in range(40):
        (w * (data + scale)).sum().item()
    if other == "a later update":
        w.feed(2.0)
    y = x * sign
    y.forward()
    x.feed(-1.0)
    with pytest.raises(nv.Error, match=CHANGED):
        y.forward()


@pytest.mark.parametrize("leaf", [tracked, np.asarray])
def test_reads_keep_no_graph_and_little_memory(leaf):
    (trained(1.0) * nv.ones(1 << 24).eval()).sum().item()  # one large read must not raise the bound for later ones
    w = trained(np.ones(1 << 15))
    tracemalloc.start()
    for step in range(300):
        (w * leaf(np.full(1 << 15, step, float))).sum().item()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gone = weakref.ref(w)
    del w
    gc.collect()
    assert held < 16 << 20 and gone() is None


@pytest.mark.parametrize("wrapper", [lambda f: f, nv.compile, lambda f: lambda x: nv.cond(x > 0, f, f, x)])
def test_forward_repeats_callbacks(wrapper):
    seen, x = [], tracked(1.0)

    def f(x):
        nv.debug.callback(lambda value: seen.append(value.item()), x * 2)
        return x * x

    wrapper(f)(x)
    y = wrapper(f)(x) + 1
    x.feed(3.0)
    assert y.forward().item() == 10 and seen == [2, 2, 6]


def test_noise_that_a_replay_would_repeat_is_refused():
    early = nv.random.normal((3,)) * 2
    x, w = tracked(nv.ones(3)), nv.Param(nv.ones(3))
    data = nv.random.normal((3,))
    for y in (x * early, x + data, x + 2 * data, x + nv.random.normal((3,)).eval(), nn.Linear(3, 3)(x)):
        assert y.tolist() == y.forward().tolist()
    for y in (x + nv.random.normal((3,)), x * (data + nv.random.uniform(shape=(3,))), x @ (w + nv.random.normal((3,)))):
        for run in (y.forward, lambda y=y: Graph(x, y)):
            with pytest.raises(nv.Error, match=r"random draw as a constant.*feed"):
                run()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_graph_moves_running_statistics_as_its_layer_does(is_loaded, tmp_path):
    x, batches = tracked(noise(5, 2)), [noise(5, 2, seed=seed) * 3 + 1 for seed in range(5)]
    ours, theirs = nn.BatchNorm(2, momentum=0.3), nn.BatchNorm(2, momentum=0.3)
    graph = Graph(x, ours(2 * ours(x)))
    if is_loaded:
        graph.save(tmp_path / "norm.nvgraph")
        graph = Graph.load(tmp_path / "norm.nvgraph")
    graph(batches[0])
    no_grad()(graph)(batches[1])
    nv.grad(lambda graph: graph(batches[2]).sum())(graph)
    nv.compile_mut(lambda graph, x: graph(x))(graph, batches[3])
    graph.inputs[0].feed(batches[4])
    graph.outputs[0].forward()
    for batch in (noise(5, 2), *batches):
        theirs(2 * theirs(batch))
    want = theirs.eval()(2 * theirs(batches[0]))
    for _ in range(2):
        np.testing.assert_allclose(no_grad()(graph.eval_mode())(batches[0]), want, 1e-5)
        np.testing.assert_allclose(graph(batches[0]).detach(), want, 1e-5)


@pytest.mark.parametrize("wrapper", [nv.checkpoint, lambda f: lambda m, x: nv.vjp(f, m, x)[0], nv.compile_mut])
def test_layers_inside_a_transform_never_keep_their_state_unseen(wrapper):
    x, call = tracked(noise(5, 2)), wrapper(lambda layer, x: layer(x))
    out = call(nn.BatchNorm(2), x)
    for run, message in ((out.forward, "cannot move its running statistics"), (out.eval_mode, "training mode only")):
        with pytest.raises(nv.Error, match=message):
            run()
    with pytest.raises(nv.Error, match="evaluation mode only"):
        call(nn.BatchNorm(2).eval(), x).forward().eval_mode().train()
    with pytest.raises(nv.Error, match="evaluation mode only"):
        Graph.trace(nn.Dropout(0.5).eval(), x).train()


def test_a_buffer_that_took_a_value_of_the_graph_is_checked():
    x, centre = tracked([1.0, 3.0]), nv.zeros(1)
    centre[:] = nv.stop_gradient(x.mean())
    y = x - centre
    x.feed([5.0, 7.0])
    with pytest.raises(nv.Error, match=CHANGED):
        y.forward()


STRENGTH = {"number": 1.0, "numpy": np.ones((), np.float32)}


class Reversed(Op):
    def run(self, x):
        return x

    def derive(self, x, grad):
        return -STRENGTH["number"] * grad * STRENGTH["numpy"]


@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize(
    "op", [Reversed(), nv.custom_function(lambda x: x).vjp(lambda x, g, y: Reversed().derive(x, g))]
)
def test_rules_see_python_state_as_it_is(op, is_replayed, monkeypatch):
    w = trained(1.0)
    y = op(w) * 2
    for step in range(40):
        monkeypatch.setitem(STRENGTH, "number", 1.0 + step // 12)
        monkeypatch.setitem(STRENGTH, "numpy", np.array(1 + step // 35, np.float32))
        w.grad = None
        (y.forward() if is_replayed else op(w) * 2).backward()
        assert w.grad.item() == -2 * STRENGTH["number"] * STRENGTH["numpy"]


@pytest.mark.parametrize("array", [nv.asarray, np.asarray])
def test_what_run_saves_reaches_its_own_derive(array):
    class Relu(Op):
        def run(self, x):
            self.is_kept = array(x) > 0
            return array(x) * self.is_kept

        def derive(self, x, grad):
            return array(grad) * self.is_kept

    for step in range(12):
        w = trained([(-1.0) ** step, 1.0])
        Relu()(w).backward()
        assert w.grad.tolist() == [1 - step % 2, 1]
    assert nv.grad(lambda x: nv.vmap(Relu())(x).sum())(nv.array([-1.0, 1.0])).tolist() == [0, 1]


def test_an_op_is_not_served_by_one_that_was_equal_to_it():
    class Scale(Op):
        def __init__(self, factors):
            self.factors = factors

        def run(self, x):
            return x

        def derive(self, x, grad):
            return grad * self.factors[0]

    first, w = Scale([2.0]), trained(1.0)
    first(w).backward()
    first.factors[0] = 100.0
    Scale([2.0])(w).backward()
    assert w.grad.item() == 4


@pytest.mark.parametrize("factor", [lambda: STRENGTH["number"], nv.random.uniform, lambda: np.random.rand(1)])
def test_a_run_that_would_give_another_result_is_not_replayed(factor, monkeypatch):
    class Scale(Op):
        def run(self, x):
            return x * factor()

    class Steady(Op):
        def run(self, x):
            return nv.custom_function(nv.sin)(x) * np.ones(1, np.float32)

    x = tracked([1.0])
    y, steady = Scale()(x), Steady()(x)
    monkeypatch.setitem(STRENGTH, "number", 2.0)
    x.feed([0.0])
    assert steady.forward().item() == 0
    with pytest.raises(nv.Error, match=r"Scale\.run draws random numbers, or reads Python state that has changed"):
        y.forward()


@pytest.mark.parametrize("draw", [nv.random.uniform, np.random.rand])
def test_a_mask_that_run_draws_is_never_another_in_derive(draw):
    class Noisy(Op):
        def run(self, x):
            self.factor = draw()
            return x * self.factor

        def derive(self, x, grad):
            return grad * self.factor

    with pytest.raises(nv.Error, match="draws"):
        Noisy()(trained(1.0)).backward()
