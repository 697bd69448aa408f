"""The stiff method and the choice of it, against order conditions, SciPy's Radau and sensitivity equations."""

import itertools
import math
import re

import numba
import numpy as np
import pytest
from helpers import assert_same
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import nuvec as nv
from nuvec._frontend.ode import rosenbrock

long = pytest.mark.long


def trees(order):
    """The rooted trees of that many nodes, each as the tuple of its branches."""
    if order == 1:
        return {()}
    return {tuple(sorted((*a, b))) for size in range(1, order) for a in trees(order - size) for b in trees(size)}


def test_the_coefficients_meet_the_order_conditions_and_are_l_stable():
    stages, count = rosenbrock.STAGES, len(rosenbrock.STAGES)
    a, c = (np.array([[*x[i], *[0] * (count - len(x[i]))] for x in stages]) for i in (2, 3))
    gamma = np.linalg.inv(np.eye(count) / rosenbrock.GAMMA - c)
    alpha, result = a @ gamma, np.array(rosenbrock.RESULT) @ gamma
    np.testing.assert_allclose([alpha.sum(1), gamma.sum(1)], np.transpose([x[:2] for x in stages]), atol=1e-13)

    def weights(tree):  # the Jacobian stands in only at a node with one branch
        return math.prod([(alpha + gamma * (len(tree) == 1)) @ weights(x) for x in tree], start=np.ones(count))

    def size(tree):
        return 1 + sum(map(size, tree))

    def density(tree):
        return size(tree) * math.prod(map(density, tree))

    def meets(b, order, x=1):
        return all(abs(b @ weights(t) - x**order / density(t)) < 1e-12 for t in trees(order))

    assert [len(trees(order)) for order in range(1, 7)] == [1, 1, 2, 4, 9, 20]
    assert [meets(result, order) for order in range(1, 7)] == [True] * 5 + [False]
    assert [meets(result - gamma[-1], order) for order in range(1, 6)] == [True] * 4 + [False]
    for x, order in itertools.product((0.2, 0.5, 0.9), range(1, 5)):
        assert meets([x, x * (1 - x), x * x * (1 - x), (x * (1 - x)) ** 2] @ rosenbrock.TERMS @ gamma, order, x)

    def growth(z):
        return abs(1 + z * result @ np.linalg.solve(np.eye(count) - z * (alpha + gamma), np.ones(count)))

    assert max(growth(1j * y) for y in np.logspace(-2, 4, 200)) <= 1 + 1e-12
    assert growth(-1e9) < 1e-7


def robertson(y, t, k, xp=nv):
    a, b, c = k[0] * y[0], k[1] * y[1] * y[1], k[2] * y[1] * y[2]
    return xp.stack([c - a, a - b - c, b])


def van_der_pol(y, t, k, xp=nv):
    return xp.stack([y[1], k[0] * (1 - y[0] * y[0]) * y[1] - y[0]])


def hires(y, t, k, xp=nv):
    bound = k[3] * y[5] * y[7]
    return xp.stack([
        -k[0] * y[0] + k[1] * y[1] + k[2] * y[2] + 0.0007, k[0] * y[0] - 8.75 * y[1],
        -10.03 * y[2] + k[1] * y[3] + 0.035 * y[4], k[2] * y[1] + k[0] * y[2] - 1.12 * y[3],
        -1.745 * y[4] + k[1] * (y[5] + y[6]), -bound + 0.69 * y[3] + k[0] * y[4] - k[1] * y[5] + 0.69 * y[6],
        bound - 1.81 * y[6], 1.81 * y[6] - bound,
    ])  # fmt: skip


RATES, START, TIMES = np.array([0.04, 3e7, 1e4]), np.array([1.0, 0, 0]), np.array([0, 0.4, 40, 1e5])
PROBLEMS = {
    "robertson": (robertson, START, TIMES, RATES),
    "van der pol": (van_der_pol, np.array([2.0, 0]), np.array([0, 500, 1000.0]), np.array([1000.0])),
    "hires": (
        hires,
        np.array([1, 0, 0, 0, 0, 0, 0, 0.0057]),
        np.array([0, 5, 321.8]),
        np.array([1.71, 0.43, 8.32, 280]),
    ),
}
# In its jump the sensitivity grows a millionfold and shrinks again, which costs any solver as many digits.
OPTIONS = {"van der pol": {"rtol": 1e-12, "atol": 1e-14}}


def with_sensitivities(f, y0, times, k):
    """The solution, and its derivatives by the logarithms of `k`. Complex steps give the equations for those."""

    def slopes(t, z):
        y, *dots = z.reshape(-1, len(y0))
        moved = [
            f(y + 1e-30j * dot, t, k + 1e-30j * step, np).imag * 1e30
            for dot, step in zip(dots, np.diag(k), strict=True)
        ]
        return np.concatenate([f(y, t, k, np), *moved])

    first = np.append(y0, np.zeros(len(y0) * len(k)))
    found = solve_ivp(slopes, times[[0, -1]], first, "LSODA", times, rtol=1e-13, atol=1e-15).y.T
    found = found.reshape(len(times), -1, len(y0))
    return found[:, 0], found[:, 1:].swapaxes(1, 2)


@pytest.mark.parametrize(
    "name", ["robertson", pytest.param("van der pol", marks=long), pytest.param("hires", marks=long)]
)
def test_the_default_solves_stiff_problems_with_their_gradients(name):
    f, y0, times, k = PROBLEMS[name]
    weights = np.random.default_rng(0).uniform(1, 2, (len(times), len(y0)))

    def loss(k):
        solution = nv.odeint(f, y0, times, k, full_output=True, **OPTIONS.get(name, {}))
        return (weights * solution.y).sum(), solution

    (_, solution), gradient = nv.compile(nv.value_and_grad(loss, has_aux=True))(k)
    y, by_k = with_sensitivities(f, y0, times, k)
    np.testing.assert_allclose(solution.y, y, rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(gradient * k, np.tensordot(weights, by_k), rtol=3e-6)
    assert 0 < solution.stiff_steps < solution.steps < (20_000 if name in OPTIONS else 1000)


@long
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_stiff_method_alone_against_radau_and_in_forward_mode(name):
    f, y0, times, k = PROBLEMS[name]
    y, dots = nv.jvp(
        lambda k: nv.odeint(f, y0, times, k, method="rodas5p", **OPTIONS.get(name, {})), (k,), (k * np.eye(len(k))[0],)
    )
    radau = solve_ivp(lambda t, y: f(y, t, k, np), times[[0, -1]], y0, "Radau", times, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(y, radau.y.T, rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(dots, with_sensitivities(f, y0, times, k)[1][..., 0], rtol=1e-5, atol=1e-8)


@long
def test_robertson_in_float32():
    y0, times, k = map(np.float32, (START, TIMES, RATES))
    value, gradient = nv.value_and_grad(lambda k: nv.odeint(robertson, y0, times, k)[-1, 0])(k)
    y, by_k = with_sensitivities(robertson, START, TIMES, RATES)
    np.testing.assert_allclose([value, *(gradient * k)], [y[-1, 0], *by_k[-1, 0]], rtol=2e-3)


@long
def test_the_heat_equation_on_100_cells():
    matrix = 101**2 * (np.eye(100, k=1) - 2 * np.eye(100) + np.eye(100, k=-1))
    y0 = (np.arange(100) >= 50) * 1.0

    def heat(y, t, k):
        return k * 101**2 * nv.diff(nv.pad(y, 1), 2)

    def middle(k):
        solution = nv.odeint(heat, y0, np.array([0, 0.5]), k, full_output=True)
        return solution.y[-1, 50], solution.steps

    (value, steps), slope = nv.value_and_grad(middle, has_aux=True)(np.float64(1))
    end = expm(0.5 * matrix) @ y0
    np.testing.assert_allclose([value, slope], [end[50], 0.5 * (matrix @ end)[50]], rtol=1e-6)
    assert steps < 2000  # the explicit method needs 6,000


def pulled_to_cosine(y, t, k):
    """From 1, the solution is cos(t) whatever the rate, which is k[0] before t = 5 and k[1] after it."""
    return -nv.where(t < 5, k[0], k[1]) * (y - nv.cos(t)) - nv.sin(t)


def test_it_changes_method_both_ways_for_each_example_with_the_same_bits():
    def solve(k):
        return nv.odeint(pulled_to_cosine, np.float64(1), np.array([0, 5, 50.0]), k, full_output=True)

    rates = np.array([[1, 1], [1e7, 1], [1, 1e7]], float)
    batch, alone = nv.compile(nv.vmap(solve))(rates), nv.compile(solve)
    np.testing.assert_allclose(batch.y, np.cos([[0, 5, 50]] * 3), atol=1e-7)
    assert batch.stiff_steps[0] == 0 and 0 < batch.stiff_steps[1] < 50 and batch.stiff_steps[2] > 0
    assert batch.steps.max() < 1000
    for number in (0, 1, 2, 0):  # before the stiff method is compiled, and after
        assert_same(alone(rates[number]).y, batch.y[number])


@numba.njit
def _robertson(y, k, out):
    a, b, c = k[0] * y[0], k[1] * y[1] * y[1], k[2] * y[1] * y[2]
    out[0], out[1], out[2] = c - a, a - b - c, b


WITHOUT_SLOPES = {
    "stop_gradient": lambda y, t, k: robertson(nv.stop_gradient(y), t, k),
    "kernel": lambda y, t, k: nv.kernel(_robertson)(y, k),
    "callback": lambda y, t, k: nv.pure_callback(lambda y, k: robertson(y, 0, k, np), y, y, k),
}


@pytest.mark.parametrize("name", ["stop_gradient", *(pytest.param(x, marks=long) for x in ("kernel", "callback"))])
def test_a_function_whose_derivative_is_missing_or_not_its_slope(name):
    solution = nv.odeint(WITHOUT_SLOPES[name], START, TIMES, nv.array(RATES), full_output=True)
    np.testing.assert_allclose(solution.y, with_sensitivities(robertson, START, TIMES, RATES)[0], rtol=1e-6, atol=1e-9)
    assert solution.steps < 1000


@long
def test_a_tree_of_complex_numbers_with_a_function_that_is_not_holomorphic():
    def f(y, t):
        return {"a": -1e6 * (nv.real(y["a"]) - nv.real(y["b"])) - 1j * nv.imag(y["a"]), "b": -y["b"]}

    end = nv.odeint(f, {"a": np.complex128(2j), "b": np.complex128(1)}, np.array([0, 3.0]))["a"][-1]
    np.testing.assert_allclose(end, np.exp(-3) * (1e6 / (1e6 - 1) + 2j), rtol=1e-7)


@long
@pytest.mark.parametrize("start", [0, 1e-30, 1e-15])
def test_a_jacobian_that_holds_only_at_the_start_does_not_stall_the_state(start):
    root = 0.5  # which it reaches at this time
    times = np.array([0, -2 * (root + np.log(1 - root))])
    end = nv.odeint(lambda y, t: 1 - nv.sqrt(y), np.float64(start), times, method="rodas5p")[-1]
    np.testing.assert_allclose(end, root**2, rtol=1e-6)


@long
def test_second_derivatives_of_a_stiff_system():
    def solved(p):
        return nv.odeint(lambda y, t: -p[0] * 1e6 * (y - nv.cos(p[1] * t)), 0 * p[0], np.array([0, 2.0]))[-1]

    def exact(p):
        rate = p[0] * 1e6
        return rate * (rate * nv.cos(2 * p[1]) + p[1] * nv.sin(2 * p[1])) / (rate**2 + p[1] ** 2)

    point = np.array([0.1, 1.5])
    np.testing.assert_allclose(nv.hessian(solved)(point), nv.hessian(exact)(point), rtol=1e-5, atol=1e-8)


def temporaries(f, *args):
    return int(re.search(r"with (\d+) bytes of temporaries", nv.compile(f).explain(*args))[1])


def test_memory_follows_neither_max_steps_nor_a_jacobian_that_is_not_needed():
    def gradient(max_steps):
        return nv.grad(lambda y0: nv.odeint(lambda y, t: -y, y0, [0, 1], max_steps=max_steps)[-1])

    assert temporaries(gradient(10**9), np.float64(1)) == temporaries(gradient(10**4), np.float64(1)) < 1 << 20
    assert temporaries(lambda y0: nv.odeint(lambda y, t: -y, y0, [0, 1]), np.ones(1000)) < 40 * 8000


def test_reverse_mode_over_more_steps_than_it_stores(monkeypatch):
    monkeypatch.setattr("nuvec._frontend.ode.adjoint.affordable_steps", lambda y: 3)

    def turned(w):  # over 600 runs, so the checkpoints run out too
        path = nv.odeint(lambda y, t: (w * y[1], -w * y[0]), (0 * w, 1), np.array([0, 2.0]), hmax=1e-3, method="dopri5")
        return path[0][-1]

    np.testing.assert_allclose(nv.grad(turned)(np.float64(3)), 2 * np.cos(6), rtol=1e-9)


def test_with_throw_false_only_the_example_that_fails_is_nan():
    def end(rate):
        solution = nv.odeint(lambda y, t: rate * y * y, 1.0, np.arange(3.0), throw=False, full_output=True)
        return solution.y[-1], solution

    rates = np.array([-1, 0.7, np.nan, 0.25])
    (_, found), slopes = nv.compile(nv.vmap(nv.value_and_grad(end, has_aux=True)))(rates)
    assert found.success.tolist() == [True, False, False, True]
    want = [[1, 1 / 2, 1 / 3], [1, 1 / 0.3, np.nan], [np.nan] * 3, [1, 4 / 3, 2]]
    np.testing.assert_allclose(found.y, want, rtol=1e-6)
    np.testing.assert_allclose(slopes, [2 / 9, np.nan, np.nan, 8], rtol=1e-6)


def test_the_explicit_method_names_the_stiff_one_when_it_runs_out_of_steps():
    with pytest.raises(nv.Error, match=r'max_steps=500 steps.* use method="rodas5p"'):
        nv.odeint(robertson, START, TIMES, RATES, method="dopri5", max_steps=500).eval()
