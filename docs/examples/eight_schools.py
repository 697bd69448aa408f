"""The No-U-Turn sampler (Hoffman and Gelman, 2014) on Rubin's (1981) study of coaching in eight schools.

Trajectories are built without recursion, and sampled in proportion to their points' densities (Betancourt, 2017). So a
whole chain, with its warm-up, gradients and random draws, is one compiled loop, and `vmap` runs four.
"""

from typing import NamedTuple

import numpy as np

import nuvec as nv

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

CHAINS, SAMPLES = 4, 5000
WARM_UP, WINDOWS = 1000, (75, 100, 150, 250, 450, 950)  # each window between these steps estimates the variances
MAX_DEPTH, MAX_ENERGY_ERROR, TARGET_ACCEPTANCE = 10, 1000, 0.8


def parameters(position):
    """The mean effect, its spread, and each school's effect. Standard scores avoid a funnel at a small spread."""
    mean, spread = position[..., :1], nv.exp(position[..., 1:2])
    return mean, spread, mean + spread * position[..., 2:]


def log_posterior(position):
    mean, spread, effects = parameters(position)
    prior = nv.stats.norm.logpdf(mean, 0, 5) + nv.stats.cauchy.logpdf(spread, 0, 5) + position[1]  # with the Jacobian
    return prior[0] + nv.sum(nv.stats.norm.logpdf(position[2:]) + nv.stats.norm.logpdf(EFFECTS, effects, ERRORS))


class Point(NamedTuple):
    position: nv.Array
    momentum: nv.Array
    log_density: nv.Array
    gradient: nv.Array


class Path(NamedTuple):
    """A run of leapfrog steps."""

    end: Point
    proposal: Point
    log_weight: nv.ArrayLike
    momentum_sum: nv.Array
    steps: nv.ArrayLike
    acceptance_sum: nv.ArrayLike
    has_turned: nv.ArrayLike
    has_diverged: nv.ArrayLike


def pick(condition, first, second):
    return nv.tree.map(lambda a, b: nv.where(condition, a, b), first, second)


def transition(log_density, start, step_size, variances):
    """The next point of a chain, the mean chance of accepting a step on the way, and whether one diverged.

    `variances` are the diagonal of the inverse mass matrix.
    """

    def energy(point):
        return nv.sum(variances * point.momentum**2) / 2 - point.log_density

    def leapfrog(point, step):
        momentum = point.momentum + step / 2 * point.gradient
        position = point.position + step * variances * momentum
        value, gradient = nv.value_and_grad(log_density)(position)
        return Point(position, momentum + step / 2 * gradient, value, gradient)

    def turns(first, last, total):
        return (nv.sum(variances * first * total, -1) <= 0) | (nv.sum(variances * last * total, -1) <= 0)

    def subtree(origin, step, length):
        """Any aligned run of 2, 4, 8, ... leaves may turn. A row for each size has its first momentum and their sum."""
        sizes = 2 ** np.arange(1, MAX_DEPTH)

        def add_leaf(state):
            path, firsts, sums = state
            point = leapfrog(path.end, step)
            gain = nv.nan_to_num(start_energy - energy(point), nan=-nv.inf)
            log_weight = nv.logaddexp(path.log_weight, gain)
            proposal = pick(nv.random.uniform() < nv.exp(gain - log_weight), point, path.proposal)
            begins, ends = (path.steps & (sizes - 1) == 0)[:, None], (path.steps + 1) & (sizes - 1) == 0
            firsts, sums = nv.where(begins, point.momentum, firsts), nv.where(begins, 0, sums) + point.momentum
            totals = path.momentum_sum + point.momentum, path.steps + 1, path.acceptance_sum + nv.exp(gain).clip(0, 1)
            has_turned = nv.any(ends & turns(firsts, point.momentum, sums))
            return Path(point, proposal, log_weight, *totals, has_turned, gain < -MAX_ENERGY_ERROR), firsts, sums

        empty = Path(origin, origin, -nv.inf, nv.zeros_like(variances), 0, 0.0, False, False)
        rows = nv.zeros((len(sizes), len(variances)))
        return nv.while_loop(lambda state: goes_on(state[0], length), add_leaf, (empty, rows, rows))[0]

    def goes_on(path, length):
        return (path.steps < length) & ~path.has_turned & ~path.has_diverged

    def double(state):
        """Adds a subtree as long as the path, at one end or the other."""
        path, other_end, step = state
        origin, other_end, step = pick(nv.random.bernoulli(), (other_end, path.end, -step), (path.end, other_end, step))
        new = subtree(origin, step, path.steps + 1)
        moves = ~new.has_turned & ~new.has_diverged & (nv.random.uniform() < nv.exp(new.log_weight - path.log_weight))
        proposal, log_weight = pick(moves, new.proposal, path.proposal), nv.logaddexp(path.log_weight, new.log_weight)
        totals = path.momentum_sum + new.momentum_sum, path.steps + new.steps, path.acceptance_sum + new.acceptance_sum
        has_turned = new.has_turned | turns(other_end.momentum, new.end.momentum, totals[0])
        return Path(new.end, proposal, log_weight, *totals, has_turned, new.has_diverged), other_end, step

    start = start._replace(momentum=nv.random.normal(variances.shape) / nv.sqrt(variances))
    start_energy, path = energy(start), Path(start, start, 0.0, start.momentum, 0, 0.0, False, False)
    path = nv.while_loop(lambda state: goes_on(state[0], 2**MAX_DEPTH - 1), double, (path, start, step_size))[0]
    return path.proposal, path.acceptance_sum / path.steps, path.has_diverged


class Tuning(NamedTuple):
    """The state of Nesterov's dual averaging of the step size's logarithm, with Hoffman and Gelman's constants."""

    log_step: nv.Array
    average: nv.Array
    centre: nv.Array
    shortfall: nv.Array
    updates: nv.Array

    @classmethod
    def starting_at(cls, log_step):
        return cls(log_step, log_step, log_step + np.log(10), nv.zeros(()), nv.zeros(()))

    def after(self, acceptance):
        count = self.updates + 1
        shortfall = self.shortfall + (TARGET_ACCEPTANCE - acceptance - self.shortfall) / (count + 10)
        log_step = self.centre - nv.sqrt(count) / 0.05 * shortfall
        return Tuning(log_step, self.average + (log_step - self.average) * count**-0.75, self.centre, shortfall, count)


def chain(log_density, position):
    """The positions after the warm-up, and for each the mean chance of acceptance and whether it diverged."""
    no_moments = nv.zeros(()), nv.zeros_like(position), nv.zeros_like(position)

    def adapt(number, position, acceptance, tuning, variances, moments):
        count, mean, squares = moments  # Welford's
        count, offset = count + 1, position - mean
        moments = count, mean + offset / count, squares + offset**2 * (count - 1) / count
        estimate = (moments[2] * count / (count - 1) + 5e-3) / (count + 5)  # shrunk a little towards 1e-3
        tuning, is_boundary = tuning.after(acceptance), nv.isin(number + 1, WINDOWS)
        renewed = Tuning.starting_at(tuning.log_step), estimate
        tuning, variances = pick(is_boundary & (number >= WINDOWS[0]), renewed, (tuning, variances))
        return tuning, variances, pick(is_boundary, no_moments, moments)

    def step(state, number):
        point, (tuning, variances, _) = state
        step_size = nv.exp(nv.where(number < WARM_UP, tuning.log_step, tuning.average))
        point, acceptance, has_diverged = transition(log_density, point, step_size, variances)
        adapted = pick(number < WARM_UP, adapt(number, point.position, acceptance, *state[1]), state[1])
        return (point, adapted), (point.position, acceptance, has_diverged)

    point = Point(position, nv.zeros_like(position), *nv.value_and_grad(log_density)(position))
    state = point, (Tuning.starting_at(0.0), nv.ones_like(position), no_moments)
    return [rows[WARM_UP:] for rows in nv.scan(step, state, nv.arange(WARM_UP + SAMPLES))[1]]


@nv.compile
@nv.vmap
def sample(key):
    with nv.default_dtype(nv.float64), nv.random.using(key):
        return chain(log_posterior, nv.random.uniform(-2, 2, 2 + len(EFFECTS)))


if __name__ == "__main__":
    positions, acceptance, has_diverged = sample(nv.random.split(nv.random.key(0), CHAINS))
    draws = nv.concat(parameters(positions), -1)
    print(f"{acceptance.size} draws, acceptance {acceptance.mean():.2f}, {has_diverged.sum():d} divergent")
    for name, values in zip(["mean", "spread", *(f"school {x}" for x in "ABCDEFGH")], draws.T, strict=True):
        print(f"{name:9}{values.mean():6.2f} +- {values.std():.2f}")
