"""Runs programs at one and at ten times a size, beside NumPy. A linear cost grows tenfold, a quadratic one 100-fold.

python -m bench.growth [rows]
"""

import sys
import time
import tracemalloc

import numpy as np

import nuvec as nv

WIDTH = 1000


def assigned(xp, x):
    y = xp.zeros_like(x)
    for i in range(len(x)):
        y[i] = x[i]
    return y


def added(xp, x):
    y = xp.ones_like(x)
    for i in range(len(x)):
        y[i] += x[i]
    return y


def set_by_at(xp, x):
    if xp is np:
        return assigned(np, x)
    y = nv.zeros_like(x)
    for i in range(len(x)):
        y = y.at[i].set(x[i])
    return y


def recurrence(xp, x):
    y = x + 0
    for i in range(1, len(x)):
        y[i] = y[i - 1] + 1
    return y


def gradient_over_rows(xp, x):
    if xp is np:
        return np.stack([2 * row for row in x])
    return nv.grad(lambda x: sum((x[i] * x[i]).sum() for i in range(len(x))))(x)


def gradient_of_a_recurrence(xp, x):
    if xp is np:
        return np.stack([np.full(WIDTH, len(x) * (i == 0), x.dtype) for i in range(len(x))])
    return nv.grad(lambda x: recurrence(nv, x).sum())(x)


def categorical(xp, x):
    """The mean of as many draws as there are classes, to one decimal."""
    count = 100 * len(x)
    if xp is np:
        return np.round(np.random.default_rng(0).choice(count, count, p=np.full(count, 1 / count)).mean() / count, 1)
    return nv.round(nv.random.categorical(nv.zeros(count), num_samples=count).mean() / count, 1)


def unread_means(xp, x):
    """Each batch has 1 MiB. The memory should not grow at all."""
    return xp.stack([xp.mean(np.full((512, 512), i % 8, np.float32)) for i in range(len(x))])


COMPILED = [assigned, added, set_by_at, recurrence, gradient_over_rows, gradient_of_a_recurrence]


def measured(run):
    """The result, the seconds of the fastest of three calls, and the most memory that one call takes anew."""
    result, seconds = np.asarray(run()), []
    for _ in range(3):
        start = time.perf_counter()
        np.asarray(run())
        seconds.append(time.perf_counter() - start)
    tracemalloc.start()
    np.asarray(run())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, min(seconds), peak


def compared(program, rows, compiles):
    given = np.random.default_rng(0).random((rows, WIDTH), np.float32)
    x, ours = nv.array(given), (nv.compile if compiles else lambda f: f)(lambda x: program(nv, x))
    (got, seconds, peak), (want, numpys, _) = measured(lambda: ours(x)), measured(lambda: program(np, given))
    np.testing.assert_allclose(got, want, rtol=1e-6)
    return seconds, peak, numpys


def main(rows=1000):
    """Shorter loops fit the tables of remembered ops, which makes their rows cheaper and the growth seem steeper."""
    print(f"| Program | {rows} rows, ms | {10 * rows} rows, ms | Growth | NumPy's time over ours | New memory, MiB |")
    print("|---|---:|---:|---:|---:|---:|")
    for compiles, programs in ((False, [*COMPILED, categorical, unread_means]), (True, COMPILED)):
        for program in programs:
            (short, least, _), (long, most, numpys) = (compared(program, n, compiles) for n in (rows, 10 * rows))
            name = program.__name__.replace("_", " ") + ", compiled" * compiles
            times = f"{short * 1e3:.1f} | {long * 1e3:.1f} | {long / short:.1f} | {numpys / long:.2f}"
            print(f"| {name} | {times} | {least / 2**20:.0f}, {most / 2**20:.0f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
