"""Variables and saved graphs have the CPU's bits."""

import tempfile
from pathlib import Path

from helpers import assert_same

import nuvec as nv
from gpu.targets import on_gpu
from nuvec.autograd import Graph, tracked, trained


def steps(device):
    x, w = tracked(nv.array([1.0, 2.0], device=device)), trained(nv.array([0.5, -1.0], device=device))
    loss = nv.nn.Dropout(0.25)(x * w * w).sum().eval_mode()
    loss.backward()
    w -= 0.1 * w.grad
    x.feed([3, 4])
    nv.random.seed(0)
    loss.train().forward().backward()
    nv.optim.SGD(0.1).update([w])
    with tempfile.TemporaryDirectory() as folder:
        Graph(x, loss).save(path := Path(folder) / "model.nvgraph")
        loaded = Graph.load(path, device=device)([5, 6])
    moved = trained(2.0)
    (moved.to_device(device) * x).sum().forward().backward()
    assert loaded.device is w.grad.device is device
    return nv.tree.to_device([loss.detach(), w.grad, w.detach(), loaded.detach(), moved.grad], nv.cpu())


@on_gpu
def test_training_and_saving():
    assert_same(steps(nv.gpu(0)), steps(nv.cpu()))
