"""The oracle: central differences of the function as Numba itself runs it."""

import numpy as np

import nuvec as nv


def flat(result, xp=np):
    parts = result if isinstance(result, tuple) else [result]
    return xp.concatenate([xp.ravel(xp.asarray(part, dtype=np.float64)) for part in parts])


class Probe:
    """A function of its first `count` arguments, along random directions and under random weights."""

    def __init__(self, function, args, count=None, op=None, seed=0):
        count = len(args) if count is None else count
        self.rng, self.function, self.op, self.rest = (
            np.random.default_rng(seed),
            function,
            op or function,
            args[count:],
        )
        self.point = [np.asarray(x, np.float64) for x in args[:count]]
        self.u, self.v = ([self.rng.normal(size=x.shape) for x in self.point] for _ in range(2))
        self.weights = self.rng.normal(size=self.plain(0, 0).shape)

    def plain(self, a, b):
        moved = [(x + a * u + b * v)[()] for x, u, v in zip(self.point, self.u, self.v, strict=True)]
        return flat(self.function(*moved, *(x.copy() if isinstance(x, np.ndarray) else x for x in self.rest)))

    def first(self, h=1e-6):
        return (self.plain(h, 0) - self.plain(-h, 0)) / (2 * h)

    def second(self, h=1e-4):
        corners = self.plain(h, h) - self.plain(h, -h) - self.plain(-h, h) + self.plain(-h, -h)
        return self.weights @ corners / (4 * h * h)

    def traced(self, xs):
        return flat(self.op(*(x.copy() for x in xs), *self.rest), nv)

    def loss(self, xs):
        return (self.traced(xs) * self.weights).sum()

    def forward(self, f, direction):
        return lambda xs: nv.jvp(f, (xs,), (direction,))[1]

    def reverse(self, f, direction):
        return lambda xs: sum((g * d).sum() for g, d in zip(nv.grad(f)(xs), direction, strict=True))

    def check(self, order=2, tolerance=1e-6):
        xs, slope = [*map(nv.array, self.point)], self.first()
        np.testing.assert_array_equal(self.traced(xs), self.plain(0, 0))
        size = np.abs(slope).max() + np.abs(self.plain(0, 0)).max() * 1e-2
        np.testing.assert_allclose(
            pushed := np.asarray(self.forward(self.traced, self.u)(xs)), slope, 0, tolerance * size
        )
        np.testing.assert_allclose(self.reverse(self.loss, self.u)(xs), self.weights @ pushed, 0, 1e-11 * size)
        if order > 1:
            modes = self.forward, self.reverse
            found = [float(outer(inner(self.loss, self.u), self.v)(xs)) for outer in modes for inner in modes]
            np.testing.assert_allclose(found, found[0], 1e-9, 1e-10 * size)
            np.testing.assert_allclose(found[0], self.second(), 100 * tolerance, 100 * tolerance * size)
