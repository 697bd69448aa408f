"""The time to trace and compile long tapes, for each op. It stays level if the whole is linear."""

import time

import nuvec as nv
from nuvec import optim

SIZES = (2_000, 20_000)


def _chain(x, ops):
    for _ in range(ops // 2):
        x = nv.tanh(x) + x
    return x


def _layers(x, ops):
    for _ in range(ops // 2):
        x = nv.tanh(x @ x)
    return x.sum()


def _wide(x, ops):
    branches = [nv.tanh(x * float(i + 2)) for i in range(ops // 4)]
    return [branch.sum() for branch in branches]


def _stacked(x, ops):
    return nv.stack([x[i % 32] * x[0] for i in range(ops // 4)])


def _writes(x, ops):
    x = x + 1
    for i in range(ops // 4):
        x[i % 32] = x[(i + 1) % 32] * 0.5
    return x


def _of_one_array(program, transform=lambda f: f, share=1):
    return lambda ops: (nv.compile(transform(lambda x: program(x, ops // share))), [nv.ones((32, 32))])


def _many_parameters(ops):
    weights, optimizer = [nv.Param(nv.ones(32)) for _ in range(ops // 10)], optim.SGD(0.01, momentum=0.9)
    optimizer.init(weights)

    @nv.compile_mut
    def step(state, x):
        state[1].update(state[0], nv.grad(lambda weights: sum((w * x).sum() for w in weights))(state[0]))

    return step, [(weights, optimizer), nv.ones(32)]


PROGRAMS = {
    "a chain of element-wise ops": _of_one_array(_chain),
    "the gradient of a chain of matmuls": _of_one_array(_layers, nv.grad, share=4),
    "many independent branches": _of_one_array(_wide),
    "a stack of many parts": _of_one_array(_stacked),
    "many writes to one array": _of_one_array(_writes),
    "a step with many parameters": _many_parameters,
}


def _first_calls_seconds(build, ops):
    """Two calls, since the second generates the fast path."""
    function, arguments = build(ops)
    nv.eval(arguments)
    start = time.perf_counter()
    for _ in range(2):
        function(*arguments)
    return time.perf_counter() - start


def table(names=PROGRAMS):
    columns = " | ".join(f"about {size:,} ops" for size in SIZES)
    yield f"| Trace and compile, µs an op | {columns} | Growth |\n|---|---:|---:|---:|"
    for name in names:
        # The better of two turns, since the first at each size may compile machine code, which is not what grows.
        turns = [[_first_calls_seconds(PROGRAMS[name], size) / size * 1e6 for size in SIZES] for _ in range(2)]
        short, long = map(min, *turns)
        yield f"| {name} | {short:.0f} | {long:.0f} | {long / short:.2f} |"
