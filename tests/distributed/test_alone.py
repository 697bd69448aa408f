import numpy as np
import pytest
from helpers import assert_same, noise, run_python

import nuvec as nv
from nuvec import distributed as dist
from nuvec import nn
from nuvec.distributed.job import share_of_cores


def test_a_process_without_a_launcher_is_a_group_of_one_and_loads_no_mpi():
    script = """
        import sys
        import nuvec as nv
        world = nv.distributed.init()
        print(world, world.split(3), nv.distributed.all_sum(2).item(), "mpi4py" in sys.modules)
        sys.modules["mpi4py"] = None
        print(nv.distributed.is_available())
    """
    assert run_python(script) == "Group(rank=0, size=1) Group(rank=0, size=1) 2 False\nFalse\n"


def test_collectives_give_their_argument():
    x = noise(2, 3)
    for op in (dist.all_sum, dist.all_max, dist.all_min, dist.all_gather, dist.sum_scatter):
        assert_same(op(x, stream=nv.cpu()), x)
        assert_same(nv.grad(lambda x, op=op: nv.sum(op(x)))(x), nv.ones_like(x))
    model = nn.Linear(2, 2)
    for op in (dist.broadcast, nn.average_gradients):
        assert_same(op({"model": model}), {"model": model})
    assert dist.all_gather(np.float32(2)).shape == (1,) and nn.average_gradients is dist.average_gradients


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dist.init(strict=True), "distributed.init: this process is no rank of a job"),
        (lambda: dist.init(backend="nccl"), "must be 'any' or 'mpi', not 'nccl'"),
        (lambda: dist.all_sum(1, group=0), "all_sum: group must come from"),
        (lambda: dist.all_max(1j), "all_max: .*complex"),
        (lambda: dist.sum_scatter(1.0), r"sum_scatter: the first axis of shape \(\)"),
        (lambda: dist.broadcast(1, root=1), "broadcast: root=1 is no rank of a group of 1"),
        (lambda: dist.send(1, 0), "send: dst=0 is this rank itself"),
        (lambda: dist.recv(2, nv.int8, -1), "recv: src=-1 is no rank"),
        (lambda: dist.recv_like(1, 0.5), "recv_like: src must be an integer"),
        (lambda: dist.init().split("a"), "split: color must be an integer"),
        (lambda: nv.compile(lambda: dist.init().split(0))(), "cannot be split while a function is traced"),
    ],
)
def test_bad_arguments_raise_even_where_errors_are_deferred(call, message):
    with pytest.raises(nv.Error, match=message), nv.deferred_errors():
        call()


def test_the_share_of_cores_minds_affinity_and_quota():
    assert share_of_cores(range(8), [range(8)] * 3, None) == 2
    assert share_of_cores(range(4), [range(4, 8)], None) == 4  # each is bound to cores of its own
    assert share_of_cores(range(6), [range(6), range(6), range(6, 12)], None) == 2  # bound to sockets
    assert share_of_cores(range(64), [range(64)], 6) == 3
    assert share_of_cores(range(2), [range(2)] * 2, None) < 1
