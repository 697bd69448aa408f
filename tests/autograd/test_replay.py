"""A replayed graph gives what building it again would, or raises."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from helpers import noise

import nuvec as nv
from nuvec import nn, optim
from nuvec.autograd import Graph, no_grad, tracked, trained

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
    assert y.forward().item() == 5
    x.feed(1.0)
    with pytest.raises(nv.Error, match=CHANGED):
        y.forward()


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


def test_a_read_survives_many_later_ones():
    x, w = tracked(1.0), trained(1.0)
    sign = 1 if x > 0 else -1
    with no_grad():
        data = nv.ones(1 << 17)
    for scale in range(40):
        (w * (data + scale)).sum().item()
    y = x * sign
    y.forward()
    x.feed(-1.0)
    with pytest.raises(nv.Error, match=CHANGED):
        y.forward()


@pytest.mark.parametrize("leaf", [tracked, np.asarray])
def test_reads_keep_no_graph_and_little_memory(leaf):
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
