"""Whole programs: both modes to second order, and under the other transforms."""

import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv
from bench.njit_programs import cases, epidemic, garch, thomas
from njit.differences import Probe
from njit.generator import random_program

CASES = cases()


@pytest.mark.parametrize("name", CASES)
def test_derivatives_match_finite_differences(name):
    Probe(*CASES[name]).check()


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    random_program(seed).check()


def test_transforms_nest_and_keep_the_bits():
    params, returns = CASES["garch"][1]
    batch, both = params * np.array([[1.0], [0.9], [0.8]]), nv.value_and_grad(garch)
    each = [both(row, returns) for row in batch]
    assert [float(value) for value, _ in each] == [garch(row, returns) for row in batch]
    gradients = nv.stack([gradient for _, gradient in each])
    assert_same(nv.compile(nv.vmap(both, (0, None)))(batch, returns)[1], gradients)
    assert_same(nv.grad(lambda rows: nv.vmap(garch, (0, None))(rows, returns).sum())(batch), gradients)
    assert_same(nv.compile(nv.grad(garch), shapeless=True)(params, returns), gradients[0])
    assert_same(nv.array(nv.njit(nv.grad(garch), params, returns)(params, returns)), gradients[0])
    steps = 1e-6 * np.eye(3)
    rows = [(both(params + h, returns)[1] - both(params - h, returns)[1]) / 2e-6 for h in steps]
    np.testing.assert_allclose(nv.hessian(garch)(params, returns), np.array(rows), 1e-6)


def test_a_simulation_is_fitted_in_one_compiled_loop():
    observed = epidemic(np.array([0.5, 0.1]), 40, 0.5)

    def residuals(rates):
        return epidemic(rates, 40, 0.5) - observed

    fit = nv.compile(lambda start: nv.optimize.least_squares(residuals, start).x)
    np.testing.assert_allclose(fit(np.array([0.4, 0.2])), [0.5, 0.1], 1e-6)


def test_a_function_that_works_in_place_changes_our_arrays():
    lower, diagonal, upper, rhs = CASES["tridiagonal"][1]
    matrix = np.diag(diagonal) + np.diag(lower, -1) + np.diag(upper, 1)

    def total(b):
        x = b.copy()
        assert thomas(lower, nv.array(diagonal), upper, x) is None
        return x.sum()

    value, gradient = nv.compile(nv.value_and_grad(total))(rhs)
    np.testing.assert_allclose(value, np.linalg.solve(matrix, rhs).sum())
    np.testing.assert_allclose(gradient, np.linalg.solve(matrix.T, np.ones(len(rhs))))
