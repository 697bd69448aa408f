from functools import partial

import nuvec as nv
from bench import cases
from bench.peers import namespace, nuvec_models
from nuvec import nn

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


def build(name, weights):
    """On the CPU, a compiled call has finished when it returns."""
    case = cases.find(name)
    if case.sizes:
        return nuvec_models.build(case, weights)
    program = partial(case.program, _XP)
    if case.kind == "per_example":
        return partial(nv.compile(nv.vmap(nv.grad(program), in_axes=(None, 0, 0))), weights)
    if case.kind == "step":
        return nuvec_models.trainer(program, [nv.Param(weight) for weight in weights])
    return nv.compile(program)
