from functools import partial

import nuvec as nv
from bench import cases
from bench.peers import namespace, nuvec_models
from nuvec import nn, optim

_XP = namespace(
    nv,
    scan=nv.scan,
    relu=nn.relu,
    cross_entropy=nn.losses.cross_entropy,
    halving_conv=lambda x, weight, bias: nv.conv2d(x, weight, 2, 1) + bias,
    segment_sum=lambda values, ids, count: nv.zeros((count, *values.shape[1:]), values.dtype).at[ids].add(values),
)


def convert(array):
    return nv.array(array, dtype=array.dtype)


def _trainer(loss_of, weights):
    state = [nv.Param(weight) for weight in weights], optim.SGD(cases.RATE, momentum=cases.MOMENTUM)
    state[1].init(state[0])

    @nv.compile_mut
    def step(state, x, y):
        weights, optimizer = state
        loss, grads = nv.value_and_grad(loss_of)(weights, x, y)
        optimizer.update(weights, grads)
        return loss

    return partial(step, state)


def build(name, weights):
    """On the CPU, a compiled call has finished when it returns."""
    case = cases.find(name)
    if case.sizes:
        return nuvec_models.build(case, weights)
    program = partial(case.program, _XP)
    if case.kind == "per_example":
        return partial(nv.compile(nv.vmap(nv.grad(program), in_axes=(None, 0, 0))), weights)
    return _trainer(program, weights) if case.kind == "step" else nv.compile(program)
