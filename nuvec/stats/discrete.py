"""Distributions of counts. Their masses and tails are gamma and beta densities and tails, with the count as a shape."""

from __future__ import annotations

import math

from nuvec._core.primitives import special as sp
from nuvec._core.primitives.transcendental import nudged
from nuvec._frontend import ops
from nuvec._frontend.arrays.array import Array, ArrayLike
from nuvec._frontend.trees.fields import define
from nuvec.special.functions import applied, xlog1py, xlogy
from nuvec.stats.base import Discrete, from_tails
from nuvec.stats.continuous import beta_tail, gamma_tail


@define
class poisson(Discrete):
    """The Poisson distribution with mean `mu`.

    >>> nv.stats.poisson.logpmf([0, 0.5], 2.0)
    array([ -2., -inf], dtype=float32)
    """

    mu: ArrayLike
    loc: ArrayLike = 0

    def _is_valid(self) -> ArrayLike:
        return self.mu >= 0

    def _vanishes(self, z: Array) -> ArrayLike:
        return ((z > 0) & (self.mu == 0)) | (self.mu == math.inf)

    def _log_density(self, z: Array) -> Array:
        return applied(sp.log_gamma_density, z + 1, self.mu)

    def _density(self, z: Array) -> Array:
        return applied(sp.gamma_density, z + 1, self.mu)

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        return gamma_tail(ops.floor(z) + 1, self.mu, not upper, in_logs)


@define
class bernoulli(Discrete):
    """1 with probability `p`, and otherwise 0."""

    p: ArrayLike
    loc: ArrayLike = 0

    def _is_valid(self) -> ArrayLike:
        return (self.p >= 0) & (self.p <= 1)

    def _last(self) -> float:
        return 1

    def _vanishes(self, z: Array) -> ArrayLike:
        return self.p == 1 - z

    def _log_density(self, z: Array) -> Array:
        return ops.where(z == 1, ops.log(self.p), ops.log1p(-self.p))

    def _density(self, z: Array) -> Array:
        return ops.where(z == 1, self.p, 1 - self.p)

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        return from_tails(self.p, 1 - self.p, in_logs) if upper else from_tails(1 - self.p, self.p, in_logs)


@define
class binom(Discrete):
    """The number of successes in `n` trials, each with probability `p`."""

    n: ArrayLike
    p: ArrayLike
    loc: ArrayLike = 0

    def _is_valid(self) -> ArrayLike:
        return (self.n >= 0) & (self.n == ops.floor(self.n)) & (self.p >= 0) & (self.p <= 1)

    def _last(self) -> ArrayLike:
        return self.n

    def _vanishes(self, z: Array) -> ArrayLike:
        return ((z > 0) & (self.p == 0)) | ((z < self.n) & (self.p == 1))

    def _log_density(self, z: Array) -> Array:
        usual = applied(sp.log_beta_density, z + 1, self.n - z + 1, self.p) - ops.log1p(self.n)
        # Only at the ends can the probability be close to 1, where its logarithm needs more digits than that leaves.
        at_ends = xlogy(z, self.p) + xlog1py(self.n - z, -self.p)
        return applied(nudged, usual, ops.where((z == 0) | (z == self.n), at_ends, usual))

    def _density(self, z: Array) -> Array:
        return ops.divide(applied(sp.beta_density, z + 1, self.n - z + 1, self.p), self.n + 1)

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        return beta_tail(ops.floor(z) + 1, self.n - ops.floor(z), self.p, not upper, in_logs)


@define
class nbinom(Discrete):
    """The number of failures before the `n`th success, each with probability `p`. `n` need not be whole."""

    n: ArrayLike
    p: ArrayLike
    loc: ArrayLike = 0

    def _is_valid(self) -> ArrayLike:
        return (self.n > 0) & (self.p > 0) & (self.p <= 1)

    def _vanishes(self, z: Array) -> ArrayLike:
        return (z > 0) & (self.p == 1)

    def _log_density(self, z: Array) -> Array:
        usual = applied(sp.log_beta_density, self.n, z + 1, self.p) + ops.log(self.p / (self.n + z))
        return applied(nudged, usual, ops.where(z == 0, self.n * ops.log(self.p), usual))

    def _density(self, z: Array) -> Array:
        return ops.multiply(applied(sp.beta_density, self.n, z + 1, self.p), self.p / (self.n + z))

    def _tail(self, z: Array, upper: bool, in_logs: bool) -> Array:
        return beta_tail(self.n, ops.floor(z) + 1, self.p, upper, in_logs)
