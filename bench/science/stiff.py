"""Gradients through Robertson's stiff reactions, at equal error.

Each peer has its fastest setting whose value and gradient are within 1e-5 of SciPy's, which `search` finds.
"""

import os
import timeit
from functools import partial
from itertools import product

import numpy as np

from bench.case import Case

_RATES, _TIMES = np.array([0.04, 3e7, 1e4]), np.array([0, 0.4, 4, 40, 400, 4e3, 1e5])
_WEIGHTS, _DIFFUSION, _ERROR = np.array([1, 1e4, 2]), 1e-3, 1e-5
# For each number of cells: nuvec's rtol; and Diffrax's, with its method, root finder and mode.
_SETTINGS = {
    1: (1e-7, (1e-7, "Kvaerno4", "Chord", "forward")),
    3: (1e-5, (1e-6, "Kvaerno4", "Chord", "forward")),
    10: (1e-5, (3e-6, "Kvaerno3", "VeryChord", "forward")),
    40: (1e-7, (3e-6, "Kvaerno4", "Chord", "forward")),
}


def _start(cells):
    return np.array([1.0, 0, 0]) if cells == 1 else np.outer([1, 0, 0], np.linspace(1, 0.2, cells))


def _slopes(xp, y, k):
    a, b, c = k[0] * y[0], k[1] * y[1] * y[1], k[2] * y[1] * y[2]
    reactions = xp.stack([c - a, a - b - c, b])
    if y.ndim == 1:
        return reactions
    padded = xp.concatenate([y[:, :1], y, y[:, -1:]], 1)
    return reactions + _DIFFUSION * (padded[:, 2:] - 2 * y + padded[:, :-2])


def _total(y):
    """Of the states at all times."""
    return (y.reshape(len(_TIMES), 3, -1) * _WEIGHTS[:, None]).sum()


def _by_nuvec(cells, rtol):
    import nuvec as nv

    def loss(logs):
        rates, options = _RATES * nv.exp(logs), {"rtol": rtol, "atol": rtol / 100, "throw": False}
        return _total(nv.odeint(lambda y, t: _slopes(nv, y, rates), _start(cells), _TIMES, **options))

    return nv.value_and_grad(loss)


def _by_diffrax(cells, rtol, method, finder, mode):
    os.environ["EQX_ON_ERROR"] = "nan"  # it is faster without the callbacks that raise
    import diffrax
    import jax
    import optimistix

    root_finder = diffrax.with_stepsize_controller_tols(getattr(diffrax, finder, None) or getattr(optimistix, finder))()

    def loss(logs):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, rates: _slopes(jax.numpy, y, rates)),
            getattr(diffrax, method)(root_finder=root_finder),
            *(0, _TIMES[-1], None, _start(cells), _RATES * jax.numpy.exp(logs)),
            saveat=diffrax.SaveAt(ts=_TIMES),
            stepsize_controller=diffrax.PIDController(rtol, rtol / 100),
            adjoint=diffrax.ForwardMode() if mode == "forward" else diffrax.RecursiveCheckpointAdjoint(1024),
            throw=False,
        )
        return _total(solution.ys)

    if mode == "forward":
        return lambda logs: jax.jacfwd(lambda logs: (loss(logs),) * 2, has_aux=True)(logs)[::-1]
    return jax.value_and_grad(loss)


def _by_scipy(cells, logs):
    """With the sensitivity equations, which complex steps give."""
    from scipy.integrate import solve_ivp

    rates, start = _RATES * np.exp(logs), _start(cells)

    def slopes(t, z):
        y, *dots = z.reshape(4, *start.shape)
        moved = (_slopes(np, y + 1e-30j * a, rates + 1e-30j * b) for a, b in zip(dots, np.diag(rates), strict=True))
        return np.ravel([_slopes(np, y, rates), *(x.imag * 1e30 for x in moved)])

    first = np.append(start, np.zeros(3 * start.size))
    found = solve_ivp(slopes, _TIMES[[0, -1]], first, "LSODA", _TIMES, rtol=1e-9, atol=1e-12).y
    return [_total(block.T) for block in np.split(found, 4)]


def _draws(random, count=1):
    return [0.1 * random.standard_normal(3 if count == 1 else (count, 3))]


def stiff_gradient(cells=1, count=1):
    """To t = 1e5, by the logarithms of the rates, for `count` sets of them under `vmap`. Diffusion joins the cells."""
    if cells not in _SETTINGS:
        raise ValueError(f"stiff_gradient has settings for {list(_SETTINGS)} cells")
    rtol, settings = _SETTINGS[cells]

    def with_nuvec():
        import nuvec as nv

        one = _by_nuvec(cells, rtol)
        return nv.compile(one if count == 1 else nv.vmap(one))

    def with_jax():
        import jax

        one = _by_diffrax(cells, *settings)
        return jax.jit(one if count == 1 else jax.vmap(one))

    what = "a stiff ODE" if count == 1 else f"{count} stiff ODEs"
    title = f"value and gradient of {what}, {3 * cells} states, beside Diffrax"
    peers, inputs = {"nuvec": with_nuvec, "jax": with_jax}, partial(_draws, count=count)
    return Case(title, peers, inputs, target=5, kind="science", dtype=np.float64, tolerance=2 * _ERROR)


def search(cells):
    """Prints the loosest tolerance that suffices, and its time, for each peer, method, root finder and mode."""
    import jax

    import nuvec as nv

    jax.config.update("jax_enable_x64", True)
    random = np.random.default_rng(0)
    points = [_draws(random)[0] for _ in range(4)]  # those that are timed
    wanted = np.array([_by_scipy(cells, logs) for logs in points])
    runs = {"nuvec": nv.compile(lambda logs, rtol: _by_nuvec(cells, rtol)(logs))}
    for choice in product(("Kvaerno3", "Kvaerno4", "Kvaerno5"), ("VeryChord", "Chord"), ("forward", "reverse")):
        runs[choice] = jax.jit(lambda logs, rtol, choice=choice: _by_diffrax(cells, rtol, *choice)(logs))

    def results(run, rtol):
        return np.array([np.append(*run(logs, np.array(rtol))) for logs in points])

    for name, run in runs.items():
        for rtol in (float(f"{digit}e-{power}") for power in range(4, 13) for digit in (3, 1)):
            if (error := abs(results(run, rtol) / wanted - 1).max()) < _ERROR:
                seconds = min(timeit.repeat(partial(results, run, rtol), number=1, repeat=2)) / len(points)
                print(f"{name}: rtol {rtol}, error {error:.0e}, {1e3 * seconds:.2f} ms", flush=True)
                break


CASES = [stiff_gradient]
OTHER_SIZES = [f"stiff_gradient:{size}" for size in ("count=100", "cells=3", "cells=10", "cells=40")]
