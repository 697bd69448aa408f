"""Times the value and gradient of `@njit` functions, beside the functions themselves and beside JAX.

    python -m bench.njit_gradients [--seconds 2] [name ...]

All is in float64, and the loss is a weighted sum of the results. JAX's models use `scan` for the sequential axis, and
whole arrays for the others; where there are two spellings, the faster counts. The three take turns, times are the
best ones, and the gradients must agree.
"""

import argparse
from statistics import geometric_mean

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import scan

import nuvec as nv
from bench.njit_programs import cases
from bench.weights import best_times


def garch(params, returns):
    omega, alpha, beta = params
    _, variances = scan(lambda v, r: (omega + alpha * r**2 + beta * v, v), omega / (1 - alpha - beta), returns)
    return 0.5 * (jnp.log(2 * jnp.pi) + jnp.log(variances) + returns**2 / variances).sum()


def hmm(transition, emission, initial, observations):
    def step(alpha, likelihoods):
        return alpha @ transition / alpha.sum() * likelihoods, alpha.sum()

    likelihoods = emission.T[observations]
    alpha, totals = scan(step, initial * likelihoods[0], likelihoods[1:])
    return jnp.log(totals).sum() + jnp.log(alpha.sum())


def tridiagonal(lower, diagonal, upper, rhs):
    def down(before, row):
        w = row[0] / before[0]
        return (row[1] - w * row[2], row[3] - w * before[1]), before

    def up(x, row):
        return (row[1] - row[2] * x) / row[0], x

    (d, b), rows = scan(down, (diagonal[0], rhs[0]), (lower, diagonal[1:], upper, rhs[1:]))
    first, rest = scan(up, b / d, (*rows, upper), reverse=True)
    return jnp.append(first, rest)


def _pairs(d, sigma, box, cutoff):
    d = [x - box * jnp.round(x / box) for x in d]
    r2 = sum(x * x for x in d)
    is_near = (r2 > 0) & (r2 <= cutoff**2)
    r2 = jnp.where(is_near, r2, 1)
    s6 = jnp.where(is_near, (sigma * sigma / r2) ** 3, 0)
    f = 24 * (2 * s6 * s6 - s6) / r2
    return 2 * (s6 * s6 - s6).sum(), jnp.stack([(f * x).sum(-1) for x in d], -1)


def lennard_jones(positions, *constants):
    columns = positions.T
    energies, forces = scan(lambda _, p: (None, _pairs(p[:, None] - columns, *constants)), None, positions)[1]
    return energies.sum(), forces


def lennard_jones_at_once(positions, *constants):
    return _pairs([x[:, None] - x for x in positions.T], *constants)


def stencil(start, diffusion, growth, steps):
    def step(u, _):
        inner = u[1:-1]
        return u.at[1:-1].set(inner + diffusion * (u[:-2] - 2 * inner + u[2:]) + growth * inner * (1 - inner)), None

    return scan(step, start, length=steps)[0]


def ray_march(spheres, width):
    dx, dy = jnp.meshgrid((jnp.arange(width) + 0.5) / width - 0.5, 0.5 - (jnp.arange(width) + 0.5) / width)
    norm = jnp.sqrt(dx * dx + dy * dy + 1)

    def step(state, _):
        depth, is_done = state
        x, y, z = depth * dx / norm, depth * dy / norm, depth / norm
        d = y + 1
        for s in spheres:
            d = jnp.minimum(d, jnp.sqrt((x - s[0]) ** 2 + (y - s[1]) ** 2 + (z - s[2]) ** 2) - s[3])
        depth = jnp.where(is_done, depth, depth + d)
        return (depth, is_done | (d < 1e-3) | (depth > 20)), None

    return jnp.exp(-0.2 * scan(step, (jnp.zeros_like(dx), jnp.zeros(dx.shape, bool)), length=64)[0][0])


def epidemic(rates, steps, dt):
    def slopes(y):
        return jnp.array([-rates[0] * y[0] * y[1], rates[0] * y[0] * y[1] - rates[1] * y[1], rates[1] * y[1]])

    def step(y, _):
        k2 = slopes(y + dt / 2 * (k1 := slopes(y)))
        k4 = slopes(y + dt * (k3 := slopes(y + dt / 2 * k2)))
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y[1]

    return scan(step, jnp.array([0.99, 0.01, 0.0]), length=steps)[1]


def soft_dtw(a, b, gamma):
    """By antidiagonals, each of which is one array."""
    far, i = 1e30, jnp.arange(1, len(a) + 1)
    j = jnp.arange(2, len(a) + len(b) + 1)[:, None] - i
    costs = jnp.where((j >= 1) & (j <= len(b)), (a - b[jnp.clip(j - 1, 0, len(b) - 1)]) ** 2, far)

    def step(earlier, cost):
        older, last = earlier
        least = -gamma * jax.nn.logsumexp(jnp.stack([last[:-1], last[1:], older[:-1]]) / -gamma, 0)
        return (last, jnp.append(far, cost + least)), None

    blank = jnp.full(len(a) + 1, far)
    return scan(step, (blank.at[0].set(0), blank), costs)[0][1][-1]


MODELS = {f.__name__: [f] for f in (garch, hmm, tridiagonal, lennard_jones, stencil, ray_march, epidemic, soft_dtw)}
MODELS["lennard_jones"].append(lennard_jones_at_once)


def _parts(result):
    return result if isinstance(result, tuple) else (result,)


def timed(name, function, args, count, seconds):
    """The seconds of the function, of our value and gradient, and of JAX's."""
    rng = np.random.default_rng(1)
    weights = [rng.normal(size=np.shape(part)) for part in _parts(function(*args))]

    def loss_of(model):
        return lambda xs: sum((x * w).sum() for x, w in zip(_parts(model(*xs, *args[count:])), weights, strict=True))

    ours, point = nv.compile(nv.value_and_grad(loss_of(function))), [nv.array(np.asarray(x)) for x in args[:count]]
    runs, theirs_point = [lambda: function(*args), lambda: nv.eval(ours(point))], [*map(jnp.asarray, args[:count])]
    for model in MODELS[name]:
        theirs = jax.jit(jax.value_and_grad(loss_of(model)))
        for mine, its in zip(ours(point)[1], theirs(theirs_point)[1], strict=True):
            np.testing.assert_allclose(mine, its, 1e-7, 1e-9 * np.abs(its).max(), err_msg=name)
        runs.append(lambda theirs=theirs: jax.block_until_ready(theirs(theirs_point)))
    plain, derived, *peers = best_times(dict(enumerate(runs)), seconds).values()
    return plain, derived, min(peers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*MODELS])
    parser.add_argument("--seconds", type=float, default=2)
    options, programs, ratios = parser.parse_args(), cases(scale=10_000), []
    jax.config.update("jax_enable_x64", True)
    print("| Program | The function, µs | Value and gradient, µs | Times the function | JAX, µs | Speed-up over JAX |")
    print("|---|---:|---:|---:|---:|---:|")
    for name in options.names:
        plain, derived, peer = (1e6 * x for x in timed(name, *programs[name], options.seconds))
        ratios.append((derived / plain, peer / derived))
        print(f"| {name} | {plain:.0f} | {derived:.0f} | {derived / plain:.1f} | {peer:.0f} | {peer / derived:.1f} |")
    print("| Geometric mean | | | {:.1f} | | {:.1f} |".format(*map(geometric_mean, zip(*ratios, strict=True))))


if __name__ == "__main__":
    main()
