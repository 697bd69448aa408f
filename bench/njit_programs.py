"""Simulations and likelihoods as Numba's users write them. The tests check their derivatives too."""

import math

import numpy as np
from numba import njit, prange


@njit
def garch(params, returns):
    omega, alpha, beta = params[0], params[1], params[2]
    variance = omega / (1.0 - alpha - beta)
    nll = 0.0
    for r in returns:
        nll += 0.5 * (math.log(2 * math.pi) + math.log(variance) + r * r / variance)
        variance = omega + alpha * r**2 + beta * variance
    return nll


@njit
def hmm(transition, emission, initial, observations):
    states = len(initial)
    alpha = initial * emission[:, observations[0]]
    following = np.empty(states)
    log_likelihood = 0.0
    for t in range(1, len(observations)):
        total = np.sum(alpha)
        log_likelihood += np.log(total)
        for j in range(states):
            s = 0.0
            for i in range(states):
                s += alpha[i] * transition[i, j]
            following[j] = s / total * emission[j, observations[t]]
        alpha, following = following, alpha
    return log_likelihood + np.log(alpha.sum())


@njit
def thomas(lower, diagonal, upper, rhs):
    """Solves in place, into `rhs`, and spoils `diagonal`."""
    n = len(rhs)
    for i in range(1, n):
        w = lower[i - 1] / diagonal[i - 1]
        diagonal[i] -= w * upper[i - 1]
        rhs[i] -= w * rhs[i - 1]
    rhs[-1] /= diagonal[-1]
    for i in range(n - 2, -1, -1):
        rhs[i] = (rhs[i] - upper[i] * rhs[i + 1]) / diagonal[i]


@njit
def tridiagonal(lower, diagonal, upper, rhs):
    x = rhs.copy()
    thomas(lower, diagonal.copy(), upper, x)
    return x


@njit
def nearest_image(d, box):
    if d > box / 2:
        return d - box
    if d < -box / 2:
        return d + box
    return d


@njit
def lennard_jones(positions, sigma, box, cutoff):
    n = positions.shape[0]
    forces = np.zeros_like(positions)
    energy = 0.0
    for i in range(n):
        for j in range(i + 1, n):
            dx = nearest_image(positions[i, 0] - positions[j, 0], box)
            dy = nearest_image(positions[i, 1] - positions[j, 1], box)
            dz = nearest_image(positions[i, 2] - positions[j, 2], box)
            r2 = dx * dx + dy * dy + dz * dz
            if r2 > cutoff**2:
                continue
            s6 = (sigma * sigma / r2) ** 3
            energy += 4 * (s6 * s6 - s6)
            f = 24 * (2 * s6 * s6 - s6) / r2
            for k, d in enumerate((dx, dy, dz)):
                forces[i, k] += f * d
                forces[j, k] -= f * d
    return energy, forces


@njit
def reaction_diffusion(start, diffusion, growth, steps):
    u, new = start.copy(), start.copy()
    for _ in range(steps):
        for i in range(1, len(u) - 1):
            new[i] = u[i] + diffusion * (u[i - 1] - 2 * u[i] + u[i + 1]) + growth * u[i] * (1 - u[i])
        u, new = new, u
    return u


@njit
def distance_to_scene(x, y, z, spheres):
    best = y + 1.0  # the floor
    for sphere in spheres:
        best = min(best, math.sqrt((x - sphere[0]) ** 2 + (y - sphere[1]) ** 2 + (z - sphere[2]) ** 2) - sphere[3])
    return best


@njit
def ray_march(spheres, width):
    image = np.zeros((width, width))
    for row in prange(width):
        for column in range(width):
            dx, dy = (column + 0.5) / width - 0.5, 0.5 - (row + 0.5) / width
            norm = math.sqrt(dx * dx + dy * dy + 1)
            depth, steps = 0.0, 0
            while steps < 64:
                d = distance_to_scene(depth * dx / norm, depth * dy / norm, depth / norm, spheres)
                depth += d
                if d < 1e-3 or depth > 20:
                    break
                steps += 1
            image[row, column] = math.exp(-0.2 * depth)
    return image


@njit
def sir_slopes(y, infection, recovery):
    s, i, _ = y
    return np.array([-infection * s * i, infection * s * i - recovery * i, recovery * i])


@njit
def epidemic(rates, steps, dt):
    y = np.array([0.99, 0.01, 0.0])
    infected = np.empty(steps)
    for t in range(steps):
        k1 = sir_slopes(y, rates[0], rates[1])
        k2 = sir_slopes(y + dt / 2 * k1, rates[0], rates[1])
        k3 = sir_slopes(y + dt / 2 * k2, rates[0], rates[1])
        k4 = sir_slopes(y + dt * k3, rates[0], rates[1])
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        infected[t] = y[1]
    return infected


@njit
def soft_dtw(a, b, gamma):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0.0
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            up, left, both = cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1]
            least = min(up, left, both)
            total = np.exp((least - up) / gamma) + np.exp((least - left) / gamma) + np.exp((least - both) / gamma)
            cost[i, j] = (a[i - 1] - b[j - 1]) ** 2 + least - gamma * np.log(total)
    return cost[-1, -1]


def cases(scale=1):
    """Each function with its arguments, and how many of those, from the first, are differentiated."""
    rng = np.random.default_rng(0)
    states, n, side = 3 if scale == 1 else 8, 6 * scale, 2 if scale == 1 else 8
    grid = np.stack(np.meshgrid(*[np.arange(side)] * 3), -1).reshape(-1, 3) * 1.2
    few, cells = (6, 8) if scale == 1 else (200, 1000)
    spheres = np.array([[0.0, 0.0, 4.0, 1.0], [1.5, -0.3, 5.0, 0.7], [-1.2, 0.4, 3.5, 0.5]])
    model = [rng.dirichlet(np.ones(size), count) for size, count in ((states, states), (5, states), (states, None))]
    bands = [rng.uniform(-1, 1, n - 1), rng.uniform(3, 4, n), rng.uniform(-1, 1, n - 1), rng.normal(size=n)]
    return {
        "garch": (garch, [np.array([0.1, 0.1, 0.8]), rng.normal(size=n)], 1),
        "hmm": (hmm, [*model, rng.integers(0, 5, max(6, scale))], 3),
        "tridiagonal": (tridiagonal, bands, 4),
        "lennard_jones": (lennard_jones, [grid + rng.normal(0, 0.03, grid.shape), 1.0, side * 1.2 + 0.5, 2.0], 2),
        "stencil": (reaction_diffusion, [rng.uniform(0, 1, cells), 0.2, 0.05, few], 3),
        "ray_march": (ray_march, [spheres, 4 if scale == 1 else 64], 1),
        "epidemic": (epidemic, [np.array([0.5, 0.1]), 5 if scale == 1 else 2000, 0.1], 1),
        "soft_dtw": (soft_dtw, [rng.normal(size=few), rng.normal(size=few - 1), 0.5], 2),
    }
