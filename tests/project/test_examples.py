"""The examples in the docs run, and what they print is right."""

import runpy
from pathlib import Path

import numpy as np
from helpers import assert_same
from scipy import stats
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import nuvec as nv

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_hare_and_lynx_fit_agrees_with_one_by_scipy_alone(capsys):
    example = run("hare_and_lynx.py")
    years, pelts = example["YEARS"], example["PELTS"]
    values, errors = (np.array([float(x) for x in example[name].values()]) for name in ("values", "errors"))

    def residuals(logs):
        a, b, c, d, *first = np.exp(logs)

        def growth(t, y):
            return [(a - b * y[1]) * y[0], (d * y[0] - c) * y[1]]

        path = solve_ivp(growth, years[[0, -1]], first, "DOP853", years, rtol=1e-10, atol=1e-10).y.T
        return np.log(path / pelts).ravel()

    found = least_squares(residuals, np.log([0.5, 0.025, 0.8, 0.025, 30, 5]), diff_step=1e-6, ftol=1e-12)
    noise = np.sqrt(np.mean(found.fun**2))
    np.testing.assert_allclose(values, [*np.exp(found.x), noise], rtol=1e-4)
    # The Gauss-Newton covariance leaves out the curvature of the residuals, which is small here.
    relative = noise * np.sqrt(np.diag(np.linalg.inv(found.jac.T @ found.jac)))
    np.testing.assert_allclose((errors / values)[:-1], relative, rtol=0.1)
    np.testing.assert_allclose(errors[-1], noise / np.sqrt(2 * pelts.size), rtol=1e-3)
    assert "hare_birth      0.5402 +- 0.0548" in capsys.readouterr().out


def test_nuts_finds_the_posterior_of_the_eight_schools_that_quadrature_gives():
    example = run("eight_schools.py")
    y, errors = example["EFFECTS"], example["ERRORS"]
    # Given their mean and spread the effects are normal, which leaves two axes for the midpoint rule.
    mean, spread = np.arange(-30, 30, 0.5)[:, None, None], np.arange(0.05, 150, 0.1)[:, None]
    weights = stats.norm.pdf(y, mean, np.hypot(errors, spread)).prod(-1, keepdims=True)
    weights *= stats.norm.pdf(mean, 0, 5) * stats.halfcauchy.pdf(spread, 0, 5)
    variances = 1 / (errors**-2 + spread**-2)
    effects = variances * (y / errors**2 + mean / spread**2)

    def expected(*values):
        return np.hstack([(weights * x).sum((0, 1)) for x in values]) / weights.sum()

    means = expected(mean, spread, effects)
    deviations = np.sqrt(expected(mean**2, spread**2, effects**2 + variances) - means**2)
    draws = np.asarray(example["draws"]).reshape(20_000, 10)
    np.testing.assert_allclose((draws.mean(0) - means) / deviations, 0, atol=0.035)  # four standard errors
    np.testing.assert_allclose(draws.std(0), deviations, rtol=0.05)
    np.testing.assert_allclose(np.mean(draws[:, 1] < 1), expected(spread < 1), atol=0.015)
    assert 0.75 < example["acceptance"].mean() < 0.95 and example["has_diverged"].mean() < 0.002


def test_the_pharmacokinetic_fit_agrees_with_one_by_scipy_alone():
    example = run("pharmacokinetics.py")
    hours, measured, truth = example["HOURS"], np.asarray(example["measured"]), example["TRUTH"]
    values, errors = (np.array([float(example[name][key]) for key in truth]) for name in ("values", "errors"))

    def residuals(logs):
        lag, absorption, volume, fastest, half = np.exp(logs)

        def flows(t, y):
            return [-absorption * y[0], absorption * y[0] - fastest * y[1] / (half * volume + y[1])]

        y, starts, found = np.zeros(2), example["DOSE_HOURS"] + lag, []
        for start, end, dose in zip(starts, [*starts[1:], hours[-1]], example["DOSES"].tolist(), strict=True):
            path = solve_ivp(flows, (start, end), y + np.array([dose, 0]), "DOP853", dense_output=True, rtol=1e-10)
            y, found = path.y[:, -1], [*found, *path.sol(hours[(start < hours) & (hours <= end)])[1]]
        return np.log(np.array(found) / volume / measured)

    found = least_squares(residuals, np.log(list(truth.values())), "3-point", diff_step=1e-4, ftol=1e-12)
    variances = np.diag(np.linalg.inv(found.jac.T @ found.jac)) * 2 * found.cost / (len(hours) - 5)
    np.testing.assert_allclose(values, np.exp(found.x), rtol=1e-4)
    np.testing.assert_allclose(errors / values, np.sqrt(variances), rtol=1e-3)
    assert (abs(values - list(truth.values())) < 3 * errors).all()


def test_each_model_of_the_ensemble_learns_as_it_would_alone():
    example = run("ensemble.py")
    models, losses = example["models"], np.asarray(example["losses"])
    assert losses.shape == (32, 500) and len(set(losses[:, 0])) == 32
    assert losses[:, -50:].mean(1).max() < 0.02 < losses[:, 0].min()
    alone, _ = example["train"](nv.random.split(nv.random.key(0), 32)[5])
    assert_same(nv.tree.unstack(models)[5], alone)
    x = np.linspace(-2, 2, 9, dtype=np.float32)
    np.testing.assert_allclose(example["predict"](models, x)[0], np.sin(2 * x), atol=0.05)
