"""Special functions and distributions, on arrays whose neighbours are unrelated."""

from functools import reduce

import numpy as np

from bench.case import Case

LINE, POSITIVE, SHAPE, UNIT, COUNT = (-8, 8), (0.1, 20), (0.5, 20), (0.01, 0.99), (0, 20)
_FUNCTIONS = {
    **dict.fromkeys(("erfcx", "ndtr", "log_ndtr", "expit", "erf", "erfc"), (LINE,)),
    **dict.fromkeys(("gamma", "gammaln", "digamma", "entr", "i0", "i0e", "i1", "i1e", "j0", "j1"), (POSITIVE,)),
    **dict.fromkeys(("ndtri", "logit", "erfinv"), (UNIT,)),
    **dict.fromkeys(("beta", "betaln", "gammainc", "gammaincc", "xlogy", "xlog1py", "rel_entr"), (SHAPE, POSITIVE)),
    "betainc": (SHAPE, SHAPE, UNIT),
    "zeta": ((1.5, 8), POSITIVE),
}
_DISTRIBUTIONS = {
    **dict.fromkeys(("norm", "cauchy", "laplace"), (LINE, LINE, SHAPE)),
    "t": (LINE, SHAPE),
    "gamma": (POSITIVE, SHAPE),
    "beta": (UNIT, SHAPE, SHAPE),
    "poisson": (COUNT, POSITIVE),
    "binom": (COUNT, (20, 40), UNIT),
    "nbinom": (COUNT, SHAPE, UNIT),
}
_NOT_IN_JAX = {"erfcx", "j0", "j1", "t.cdf", "t.logcdf"}
_IN_TORCH = {"erfcx", "ndtr", "log_ndtr", "expit", "erf", "erfc", "gammaln", "digamma", "entr", "i0", "i0e", "i1"}
_IN_TORCH |= {"i1e", "ndtri", "logit", "erfinv", "gammainc", "gammaincc", "xlogy", "xlog1py", "zeta"}


def _found(library, name):
    return reduce(getattr, name.split("."), library.stats if "." in name else library.special)


def _case(title, name, program, size, bits, parameters):
    family, _, method = name.partition(".")
    ranges = (_DISTRIBUTIONS if method else _FUNCTIONS)[family]

    def draw(rng):
        columns = [rng.uniform(*limits, size) for limits in ranges]
        counts = {"poisson": 1, "nbinom": 1, "binom": 2}.get(family, 0)
        points, *others = (x.astype(f"float{bits}") for x in (*np.floor(columns[:counts]), *columns[counts:]))
        return [points, *(x[:1].reshape(()) if parameters == "shared" else x for x in others)]

    if name in _NOT_IN_JAX:
        del program["jax"]
    dtype = np.dtype(f"float{bits}").type
    title = f"{title} of {size:,}{' with shared parameters' * (parameters == 'shared')}, float{bits}"
    return Case(title, program, draw, flops=size, kind="science", dtype=dtype)


def special(name="log_ndtr", size=10**6, bits=64, parameters="each"):
    """`name` is a function of `special`, or a method in `stats` such as "t.logpdf"."""

    def with_nuvec():
        import nuvec as nv

        return nv.compile(_found(nv, name))

    def with_jax():
        import jax.scipy.stats

        return jax.jit(_found(jax.scipy, name))

    def with_torch():
        import torch

        return _found(torch, name)

    def with_scipy():
        import scipy

        return _found(scipy, name)

    program = {"nuvec": with_nuvec, "jax": with_jax, "scipy": with_scipy}
    return _case(name, name, program | ({"torch": with_torch} if name in _IN_TORCH else {}), size, bits, parameters)


def likelihood_gradient(name="nbinom.logpmf", size=10**6, bits=64, parameters="each"):
    """By every parameter that is not a count."""

    def transformed(library, f):
        def gradient(*args):
            places = tuple(range(2 if name.startswith("binom") else 1, len(args)))
            return library.grad(lambda *args: f(*args).sum(), places)(*args)

        return gradient

    def with_nuvec():
        import nuvec as nv

        return nv.compile(transformed(nv, _found(nv, name)))

    def with_jax():
        import jax.scipy.stats

        return jax.jit(transformed(jax, _found(jax.scipy, name)))

    return _case(f"Gradient of {name}", name, {"nuvec": with_nuvec, "jax": with_jax}, size, bits, parameters)


CASES = [special, likelihood_gradient]
OTHER_SIZES = [
    *(f"special:name={name}" for name in ("gamma", "betaln", "gammainc", "betainc", "ndtri", "i0e", "j0", "zeta")),
    *(f"special:name={name}" for name in ("t.logpdf", "t.cdf", "gamma.logpdf", "poisson.logpmf", "binom.logpmf")),
    *(f"likelihood_gradient:name={name}" for name in ("t.logpdf", "beta.logpdf", "norm.logcdf", "gamma.cdf")),
    "likelihood_gradient:name=beta.logpdf,parameters=shared",
    "special:bits=32",
]
