"""`nv.stats` against SciPy, and in the tails and for derivatives against mpmath."""

import pickle

import mpmath as mp
import numpy as np
import pytest
import scipy.stats
from helpers import assert_same, close
from special.derivatives import assert_derivatives, by_each
from tools.measure_special import beta_tails, betaln, gamma_tails

import nuvec as nv
from nuvec import stats

inf, nan = np.inf, np.nan
POINTS = [-inf, -30, -1, 0, 1e-4, 0.25, 0.5, 1, 2, 3, 10, 30.5, 200, inf, nan]
SHAPES, CHANCES = [-1, 0, 0.5, 1, 2, 10, 200, nan], [-1, 0, 0.3, 1, 2, nan]
CONTINUOUS = {"t": [[*SHAPES, inf]], "gamma": [SHAPES], "beta": [SHAPES, SHAPES], "lognorm": [SHAPES]}
CONTINUOUS |= {name: [] for name in ("norm", "expon", "cauchy", "laplace", "uniform")}
DISCRETE = {"poisson": [SHAPES], "bernoulli": [CHANCES], "binom": [SHAPES, CHANCES], "nbinom": [SHAPES, CHANCES]}


@pytest.mark.parametrize("name", CONTINUOUS | DISCRETE)
def test_every_method_is_scipys_on_a_grid_with_edges_and_bad_parameters(name):
    grid = [*CONTINUOUS[name], [0, -1], [1, 2, 0]] if name in CONTINUOUS else [*DISCRETE[name], [0, -1]]
    args = np.array(np.meshgrid(POINTS, *grid)).reshape(len(grid) + 1, -1)
    density = "pdf" if name in CONTINUOUS else "pmf"
    methods = [density, f"log{density}", "cdf", "sf", "logcdf", "logsf"]
    results = nv.compile(lambda *args: [getattr(getattr(stats, name), method)(*args) for method in methods])(*args)
    for method, got in zip(methods, map(np.asarray, results), strict=True):
        with np.errstate(all="ignore"):
            want = getattr(getattr(scipy.stats, name), method)(*args)
            if method == "logcdf":  # beyond a discrete support, it overlooks bad parameters
                want[np.isnan(getattr(scipy.stats, name).cdf(*args))] = nan
        # SciPy's logarithms underflow early, and its densities at infinity are NaN.
        is_lost = (want < -700) & (got < -700) & np.isfinite(args[0]) & (method in ("logcdf", "logsf"))
        is_far = (args[0] == inf) & np.isnan(want) & np.isin(got, (0, -inf)) & (density in method)
        kept = ~is_lost & ~is_far
        np.testing.assert_allclose(got[kept], want[kept], 1e-10, 1e-14 if "log" in method else 1e-300, err_msg=method)


def log_tail(tails, upper):
    def exact(*args):
        both = tails(*args)
        return mp.log(both[upper]) if both[upper] < 0.5 else mp.log1p(-both[not upper])

    return exact


def t_tails(x, df):
    beyond = beta_tails(df / 2, mp.mpf(0.5), df / (df + x * x))[0] / 2
    return (beyond, 1 - beyond) if x < 0 else (1 - beyond, beyond)


T = [(-1e6, 0.3), (-40, 1000), (1e-3, 4), (2, 16), (3, 1e5)]
GAMMA = [(1e-5, 0.01), (0.3, 2), (7, 8), (1e4, 3), (1e6 + 500, 1e6)]
EXACT = {
    "t.logpdf": (lambda x, df: -betaln(df / 2, 0.5) - mp.log(df) / 2 - (df + 1) / 2 * mp.log1p(x * x / df), T, None),
    "t.logcdf": (log_tail(t_tails, False), T[:4], None, 1),
    "gamma.logpdf": (lambda x, a: (a - 1) * mp.log(x) - x - mp.loggamma(a), GAMMA, None),
    "gamma.logsf": (log_tail(lambda x, a: gamma_tails(a, x), True), GAMMA[:4], None),
    "beta.pdf": (
        lambda x, a, b: x ** (a - 1) * (1 - x) ** (b - 1) / mp.beta(a, b),
        [(1e-5, 0.1, 3), (0.3, 2, 2), (0.99, 3, 2), (0.45, 500, 600)],
        None,
    ),
    "norm.logsf": (lambda x, loc, scale: mp.log(mp.ncdf(-x, -loc, scale)), [(81, 1, 2), (-9, 0, 1), (0, 1, 3)], None),
    "cauchy.logcdf": (lambda x: mp.log(mp.atan2(1, -x) / mp.pi), [-1e20, 0, 1e9], None),
    "expon.logcdf": (lambda x: mp.log(-mp.expm1(-x)), [1e-12, 0.7, 30], None),
    "poisson.logpmf": (lambda k, mu: k * mp.log(mu) - mu - mp.loggamma(k + 1), [(0, 1e-9), (1e12, 1e12 + 1e6)], [1]),
    "binom.logpmf": (
        lambda k, n, p: mp.log(mp.binomial(n, k)) + k * mp.log(p) + (n - k) * mp.log1p(-p),
        [(0, 10, 1e-12), (9, 10, 0.999), (4e8 + 1e5, 1e9, 0.4)],
        [2],
    ),
    "nbinom.logpmf": (
        lambda k, n, p: mp.log(mp.binomial(n + k - 1, k)) + n * mp.log(p) + k * mp.log1p(-p),
        [(0, 0.01, 0.999), (9, 4, 0.4), (3, 1e6, 1 - 1e-6)],
        [1, 2],
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_two_orders_of_derivatives_in_the_tails_and_by_shapes(name):
    family, method = name.split(".")
    assert_derivatives(getattr(getattr(stats, family), method), *EXACT[name])


def test_float32_keeps_its_digits_where_large_terms_cancel():
    k, mu = np.array([[1e6 + 500, 3], [1e6, 2]], np.float32)
    close(stats.poisson.logpmf(k, mu), scipy.stats.poisson.logpmf(k.astype(float), mu.astype(float)), 1e-6)
    close(stats.t.logpdf(k / mu, mu), scipy.stats.t.logpdf((k / mu).astype(float), mu.astype(float)), 1e-6)
    assert stats.binom.logpmf(10**8 - 1, 10**8, 1.0) == -inf  # float32 would make the counts equal


def test_slopes_where_a_density_vanishes():
    k, zeros = np.arange(3.0), np.zeros(3)
    close(by_each(stats.poisson.pmf, [1])(k, zeros)[0], [-1, 1, 0])
    close(by_each(stats.poisson.logpmf, [1])(k, zeros)[0], [-1, 0, 0])
    close(by_each(stats.binom.logpmf, [2])(k, zeros + 2, zeros + 1)[0], [0, 0, 2])
    close(by_each(stats.beta.pdf, [0])(np.array([0, 1, 2.0]), zeros + 2, zeros + 2)[0], [6, -6, 0])
    close(by_each(stats.gamma.logpdf, [1])(np.array([-1, 0, inf]), zeros + 2)[0], zeros)
    close(by_each(stats.lognorm.pdf, [1])(np.array([-1, 0, inf]), zeros + 2)[0], zeros)


def test_a_bad_parameter_spoils_the_gradient_too():
    assert nv.isnan(nv.grad(stats.norm.logpdf, 2)(1.0, 0.0, -1.0))


def test_a_frozen_distribution_is_a_tree():
    x, prior = nv.array([1.0, 2.0]), stats.norm(nv.array([0.0, 1.0]), scale=nv.array([1.0, 4.0]))
    want = stats.norm.logpdf(x, prior.loc, prior.scale)
    for logpdf in (nv.compile, nv.vmap):
        assert_same(logpdf(lambda prior, x: prior.logpdf(x))(prior, x), want)
    assert_same(pickle.loads(pickle.dumps(prior)).logpdf(x=x), want)
    close(nv.grad(lambda prior: prior.logpdf(x).sum())(prior).loc, [1, 1 / 16])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.t.logpdf(1.0), "t.logpdf: takes x, df, loc, scale; missing .* 'df'"),
        (lambda: stats.norm.cdf([1, 2], [1, 2, 3]), "do not broadcast"),
        (lambda: stats.poisson(1j).pmf(k=1), "needs real numbers"),
        (lambda: stats.dirichlet.logpdf([0.5], [1, 2, 3]), "as many components"),
        (lambda: stats.multivariate_normal.logpdf([1, 2, 3], [0, 0]), "does not match mean and cov"),
    ],
)
def test_bad_calls_name_their_cause(call, message):
    with pytest.raises(nv.Error, match=message):
        call()


def test_dirichlet():
    x, alpha = np.array([[0.2, 0], [0.3, 0.5], [0.5, 0.5]]), np.array([1, 2, 3.0])
    want = scipy.stats.dirichlet.logpdf(x, alpha)
    close(stats.dirichlet.logpdf(x, alpha), want)
    close(stats.dirichlet(alpha).pdf(x[:2]), np.exp(want))
    close(stats.dirichlet.logpdf(nv.array(x, nv.bfloat16), alpha), want, 0.01)  # its sum is not quite 1
    assert stats.dirichlet.logpdf(x * 1.001, alpha).tolist() == [-inf, -inf]
    assert nv.isnan(stats.dirichlet.logpdf(x, alpha - 1)).all()


def test_multivariate_normal():
    x, mean, cov = np.array([[1, 2.0], [0, -3], [4, 4]]), np.array([0.5, 1]), np.array([[2, 1], [1, 3.0]])
    logpdf, theirs = stats.multivariate_normal.logpdf, scipy.stats.multivariate_normal.logpdf
    for args in [(x, mean, cov), (x, mean, np.diag(cov)), (x, mean, 2.0), (x[:, 0],)]:
        close(logpdf(*args), theirs(*args))
    covs = np.array([cov, 2 * cov, -cov])
    close(logpdf(x, mean, covs), [theirs(x[0], mean, cov), theirs(x[1], mean, 2 * cov), nan])
    by_mean, by_factor = nv.grad(lambda mean, factor: logpdf(x[0], mean, factor * cov), (0, 1))(mean, np.float64(1))
    close(by_mean, np.linalg.solve(cov, x[0] - mean))
    close(by_factor, (x[0] - mean) @ np.linalg.solve(cov, x[0] - mean) / 2 - 1)
