"""The time to build and evaluate an op outside `compile`, beside NumPy."""

import time

import numpy as np

import nuvec as nv

OPS = {
    "x + y": lambda xp, x, y, row: x + y,
    "x * 0.5": lambda xp, x, y, row: x * 0.5,
    "x + row": lambda xp, x, y, row: x + row,
    "x > 0": lambda xp, x, y, row: x > 0,
    "-x": lambda xp, x, y, row: -x,
    "maximum(x, y)": lambda xp, x, y, row: xp.maximum(x, y),
    "tanh(x)": lambda xp, x, y, row: xp.tanh(x),
    "exp(x)": lambda xp, x, y, row: xp.exp(x),
    "x.astype(float64)": lambda xp, x, y, row: x.astype(xp.float64),
    "x.sum()": lambda xp, x, y, row: x.sum(),
    "x.sum(0)": lambda xp, x, y, row: x.sum(0),
    "x.max(1)": lambda xp, x, y, row: x.max(1),
    "x @ y": lambda xp, x, y, row: x @ y,
    "concat([x, y])": lambda xp, x, y, row: xp.concatenate([x, y]),
}
VIEWS = {
    "x.reshape(-1)": lambda xp, x, y, row: x.reshape(-1),
    "x.T": lambda xp, x, y, row: x.T,
    "x[1]": lambda xp, x, y, row: x[1],
    "x[:, 1:]": lambda xp, x, y, row: x[:, 1:],
}
_SMALL, _LARGE, _BATCH = 8, 2048, 100


def _operands(size):
    """The same values as NumPy's arrays and as nuvec's."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in ((size, size), (size, size), size)]
    return arrays, [nv.array(array) for array in arrays]


def _best_seconds(functions, rounds):
    """The functions take turns, so that a machine that drifts treats them alike."""
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for number, function in enumerate(functions):
            start = time.perf_counter()
            function()
            best[number] = min(best[number], time.perf_counter() - start)
    return best


def _check(op, theirs, ours):
    np.testing.assert_allclose(op(nv, *ours), op(np, *theirs), rtol=1e-3, atol=1e-2)


def small():
    yield f"| Op on {_SMALL} x {_SMALL} | Evaluated at once, µs | {_BATCH} evaluated together, µs each | NumPy, µs |"
    yield "|---|---:|---:|---:|"
    theirs, ours = _operands(_SMALL)
    for name, op in (OPS | VIEWS).items():
        _check(op, theirs, ours)
        ways = [
            lambda op=op: [op(nv, *ours).eval() for _ in range(_BATCH)],
            lambda op=op: nv.eval(*[op(nv, *ours) for _ in range(_BATCH)]),
            lambda op=op: [op(np, *theirs) for _ in range(_BATCH)],
        ]
        yield f"| `{name}` | {' | '.join(f'{seconds / _BATCH * 1e6:.1f}' for seconds in _best_seconds(ways, 30))} |"
    ways = [lambda: _chain(nv, *ours[:2]).eval(), lambda: _chain(np, *theirs[:2])]
    np.testing.assert_allclose(*(way() for way in ways), atol=1e-4)
    own, other = (seconds / _BATCH * 1e6 for seconds in _best_seconds(ways, 100))
    yield f"| a chain: `x = tanh(x * y + x) - y` | | {own:.1f} | {other:.1f} |"


def _chain(xp, x, y):
    for _ in range(_BATCH // 4):
        x = xp.tanh(x * y + x) - y
    return x


def large():
    yield f"| Op on {_LARGE} x {_LARGE} | nuvec, ms | NumPy, ms | NumPy / nuvec |\n|---|---:|---:|---:|"
    theirs, ours = _operands(_LARGE)
    for name, op in OPS.items():
        _check(op, theirs, ours)
        if name == "x @ y":  # the main table has it, with each library's threads in a process of their own
            continue
        own, other = _best_seconds([lambda op=op: op(nv, *ours).eval(), lambda op=op: op(np, *theirs)], 12)
        yield f"| `{name}` | {own * 1e3:.2f} | {other * 1e3:.2f} | {other / own:.2f} |"
