"""Probability distributions, with SciPy's names and parameters, that can be differentiated, batched and compiled."""

from nuvec.stats.continuous import beta, cauchy, expon, gamma, laplace, lognorm, norm, t, uniform
from nuvec.stats.discrete import bernoulli, binom, nbinom, poisson
from nuvec.stats.multivariate import dirichlet, multivariate_normal

__all__ = [
    "bernoulli", "beta", "binom", "cauchy", "dirichlet", "expon", "gamma", "laplace", "lognorm", "multivariate_normal",
    "nbinom", "norm", "poisson", "t", "uniform",
]  # fmt: skip
__dir__ = __all__.copy
