"""Two one-thread ranks against one, on the transformer step with a batch for each rank.

python -m bench.distributed [rounds]

The three ways take short turns in one job, so that they meet the same drift of the machine's speed. Two ranks that
never communicate show what the machine allows.
"""

import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from functools import partial

import numpy as np

import nuvec as nv
from bench import cases
from bench.peers.with_nuvec import _XP, convert
from nuvec import distributed, optim

_STEPS_PER_TURN = 5
_ALONE, _INDEPENDENT, _TOGETHER = "one rank", "two independent ranks", "two ranks that average gradients"


def _trainer(weights, group):
    state = [nv.Param(convert(weight)) for weight in weights], optim.SGD(cases.RATE, momentum=cases.MOMENTUM)
    state[1].init(state[0])
    loss_of = partial(cases.CASES["transformer"].program, _XP)

    @nv.compile_mut
    def step(state, x, y):
        weights, optimizer = state
        loss, grads = nv.value_and_grad(loss_of)(weights, x, y)
        optimizer.update(weights, distributed.average_gradients(grads, group))
        return loss

    return partial(step, state), state[0]


def _check(weights, alone, together):
    """The first step moves by the gradient, so the joint one must land at the mean of the separate ones."""
    for start, own, joint in zip(weights, alone, together, strict=True):
        every = np.asarray(distributed.all_gather(nv.stack([own, joint])[None]), np.float64)
        assert (every[0, 1] == every[1, 1]).all(), "the ranks differ"
        np.testing.assert_allclose(every[0, 1], every[:, 0].mean(0), atol=3e-7 * max(np.abs(start).max(), 0.01))


def _seconds_per_step(step, batch):
    """Of the slower rank. A rank without a step sleeps."""
    distributed.all_sum(0)
    if step is None:
        time.sleep(_STEPS_PER_TURN * batch)
    start = time.perf_counter()
    for _ in range(_STEPS_PER_TURN if step else 0):
        step(*batch)
    return distributed.all_max(np.float64(time.perf_counter() - start)).item() / _STEPS_PER_TURN


def _measure(world, rounds):
    nv.set_num_threads(1)
    weights, batches = cases.make_data("transformer")
    batch = [convert(array) for array in batches[world.rank()]]
    (own_step, own), (joint_step, joint) = _trainer(weights, world.split(world.rank())), _trainer(weights, world)
    own_step(*batch), joint_step(*batch)
    _check(weights, own, joint)
    seconds = {_ALONE: [], _INDEPENDENT: [], _TOGETHER: []}
    for turn in range(rounds):
        seconds[_INDEPENDENT].append(latest := _seconds_per_step(own_step, batch))
        seconds[_TOGETHER].append(_seconds_per_step(joint_step, batch))
        is_idle = turn % 2 != world.rank()
        seconds[_ALONE].append(_seconds_per_step(None, latest) if is_idle else _seconds_per_step(own_step, batch))
    for way, times in seconds.items() if world.rank() == 0 else ():
        low, middle, high = statistics.quantiles([a / b for a, b in zip(seconds[_ALONE], times, strict=True)])
        efficiency = "" if way == _ALONE else f", efficiency {middle:.0%} (quartiles {low:.0%} and {high:.0%})"
        print(f"{way}: {statistics.median(times) * 1e3:.1f} ms a step{efficiency}")


if __name__ == "__main__":
    if distributed.init().size() == 1:
        mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
        sys.exit(subprocess.run([mpiexec, "-n", "2", sys.executable, "-m", __spec__.name, *sys.argv[1:]]).returncode)
    _measure(distributed.init(), int(sys.argv[1]) if sys.argv[1:] else 20)
