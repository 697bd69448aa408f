"""The time to build and evaluate an op outside `compile`, beside NumPy."""

import itertools
import time

import numpy as np

import nuvec as nv
from nuvec import nn

# Each is Python source, over `xp` (nuvec or NumPy) and the names that `_operands` gives. `a` is always NumPy's.
SMALL = (
    *("x + y", "x * 0.5", "x * next(ticks)", "x + row", "x > 0", "-x", "x ** 2", "xp.maximum(x, 0)", "xp.tanh(x)"),
    *("xp.exp(x)", "xp.where(mask, x, 0.0)", "x.astype(xp.float64)", "x.reshape(-1)", "x.T", "x[1]", "x[:, 1:]"),
    *("x[next(ticks) % 8, None]", "x[places]", "x.sum()", "x.sum(0)", "x.mean()", "x.mean(axis=1, keepdims=True)"),
    *("x.max(1)", "x.argmax()", "x @ y", "x @ row", "xp.concatenate([x, y])", "x + a", "a * x", "x @ a"),
)
LARGE = (
    *("x + y", "x * 0.5", "x + row", "x - y[:, :1]", "x.T + y.T", "x > 0", "-x", "abs(x)", "x / y", "x ** 2"),
    *("xp.maximum(x, y)", "xp.clip(x, -1, 1)", "xp.where(mask, x, y)", "xp.tanh(x)", "xp.exp(x)", "xp.sin(x)"),
    *("xp.isnan(x)", "x.astype(xp.int32)", "x.sum()", "x.sum(0)", "x.sum(1)", "x.mean(0)", "x.var(1)", "x.max(1)"),
    *("x.min()", "x.argmax()", "x.argmax(1)", "x.argmin(0)", "mask.sum()", "mask.any(1)", "x.cumsum(1)", "x.cumsum(0)"),
    *("xp.concatenate([x, y])", "xp.concatenate([x, y], 1)", "xp.stack([x, y], -1)", "x.T.reshape(-1)", "x[places]"),
    *("x[mask]", "xp.roll(x, 1, 1)", "xp.pad(x, 1)", "xp.sort(x)", "x + a"),
    *("xp.median(x)", "xp.partition(x, x.shape[1] // 2)[:, x.shape[1] // 2]"),
    "xp.partition(x.reshape(-1), x.size // 2)[x.size // 2]",
)
LARGE_TYPES = (((2048, 2048), "float32"), ((1001, 777), "float64"), ((300_007, 3), "float32"))
_SMALL, _BATCH = (8, 8), 100


def _operands(shape, dtype="float32"):
    """The same values as NumPy's arrays and as nuvec's."""
    rng = np.random.default_rng(0)
    x, y, row = (rng.standard_normal(size).astype(dtype) for size in (shape, shape, shape[1]))
    arrays = {"x": x, "y": y, "row": row, "mask": x > y, "places": rng.permutation(shape[0])}
    return [
        {name: xp.array(array) for name, array in arrays.items()} | {"xp": xp, "a": y, "ticks": itertools.count()}
        for xp in (np, nv)
    ]


def best_seconds(functions, rounds):
    """The functions take turns, so that a machine that drifts treats them alike."""
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for number, function in enumerate(functions):
            start = time.perf_counter()
            function()
            best[number] = min(best[number], time.perf_counter() - start)
    return best


def _check(source, theirs, ours):
    ours["ticks"], theirs["ticks"] = itertools.count(), itertools.count()
    found, expected = np.asarray(eval(source, ours)), eval(source, theirs)
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3 * np.abs(expected).max(initial=1))


def _batch(source, names):
    return eval(f"lambda: [{source} for _ in range({_BATCH})]", names | {"np": np})


def _row(title, seconds, count):
    return f"| {title} | {' | '.join('' if time is None else f'{time / count * 1e6:.1f}' for time in seconds)} |"


def small():
    yield f"| Op on 8 x 8, µs | `.eval()` | `np.asarray` | {_BATCH} evaluated together | NumPy |"
    yield "|---|---:|---:|---:|---:|"
    theirs, ours = _operands(_SMALL)
    for source in SMALL:
        _check(source, theirs, ours)
        pending = _batch(source, ours)
        ways = [_batch(f"({source}).eval()", ours), _batch(f"np.asarray({source})", ours)]
        ways += [lambda pending=pending: nv.eval(*pending()), _batch(source, theirs)]
        yield _row(f"`{source}`", best_seconds(ways, 20), _BATCH)
    ways = [_batch("x.sum().item()", names) for names in (ours, theirs)]
    own, other = best_seconds(ways, 20)
    yield _row("`x.sum().item()`", [own, None, None, other], _BATCH)
    ways = [lambda: _chain(nv, ours["x"], ours["y"]).eval(), lambda: _chain(np, theirs["x"], theirs["y"])]
    np.testing.assert_allclose(*(way() for way in ways), atol=1e-4)
    yield _row("a chain: `x = tanh(x * y + x) - y`", [None, None, *best_seconds(ways, 100)], _BATCH)


def _chain(xp, x, y):
    for _ in range(_BATCH // 4):
        x = xp.tanh(x * y + x) - y
    return x


def gradients():
    yield "| Uncompiled `value_and_grad`, batch 32 | Primitives, both passes | µs | µs each |\n|---|---:|---:|---:|"
    x, layers = nv.random.normal((32, 32)).eval(), [nn.Linear(32, 32) for _ in range(8)]

    def loss(layers):
        hidden = x
        for layer in layers:
            hidden = nv.tanh(layer(hidden))
        return ((hidden - x) ** 2).mean()

    step = nv.value_and_grad(loss)
    for model in (layers[:2], layers):
        nv.eval(model)
        with nv.profile() as profile:
            nv.eval(step(model))
        count = sum(record.calls for record in profile.records)
        (seconds,) = best_seconds([lambda model=model: nv.eval(step(model))], 100)
        yield f"| an MLP of {len(model)} layers | {count} | {seconds * 1e6:.0f} | {seconds / count * 1e6:.1f} |"


def large(sources=LARGE):
    titles = " | ".join(f"{rows:,} x {columns:,}, {dtype}" for (rows, columns), dtype in LARGE_TYPES)
    yield f"| NumPy's time / nuvec's | {titles} |\n|---|{'---:|' * len(LARGE_TYPES)}"
    operands = [_operands(*kind) for kind in LARGE_TYPES]
    for source in sources:
        ratios = []
        for theirs, ours in operands:
            _check(source, theirs, ours)
            own, other = best_seconds([eval(f"lambda: ({source}).eval()", ours), eval(f"lambda: {source}", theirs)], 7)
            ratios.append(f"{other / own:.2f}")
        yield f"| `{source}` | {' | '.join(ratios)} |"
