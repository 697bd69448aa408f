"""Random numbers from Threefry. A key is a uint32 array of shape (2,); without one, a draw uses the global key."""

from nuvec.random.counts import binomial, multinomial, poisson
from nuvec.random.discrete import bernoulli, bits, categorical, choice, geometric, permutation, rademacher, randint
from nuvec.random.distributions import *
from nuvec.random.gamma_family import beta, chisquare, dirichlet, gamma, t
from nuvec.random.keys import fold_in, get_state, key, next_key, seed, set_state, split, using

__all__ = [
    "bernoulli", "beta", "binomial", "bits", "categorical", "cauchy", "chisquare", "choice", "dirichlet", "exponential",
    "fold_in", "gamma", "geometric", "get_state", "gumbel", "key", "laplace", "logistic", "lognormal", "multinomial",
    "multivariate_normal", "next_key", "normal", "permutation", "poisson", "rademacher", "randint", "seed", "set_state",
    "split", "t", "truncated_normal", "uniform", "using",
]  # fmt: skip
__dir__ = __all__.copy
