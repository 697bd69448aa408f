"""The ODE solver, against SciPy's and against solutions in closed form."""

import numpy as np
import pytest
from helpers import Counted, assert_same, noise
from scipy.integrate import solve_ivp

import nuvec as nv
from nuvec.testing import check_gradients

RATES, START, TIMES = np.array([0.55, 0.028, 0.8, 0.024]), np.array([30.0, 4.0]), np.linspace(0, 12, 7)


def predation(y, t, rates, xp=nv):
    meetings = y[0] * y[1]
    return xp.stack([rates[0] * y[0] - rates[1] * meetings, rates[3] * meetings - rates[2] * y[1]])


def forced_van_der_pol(y, t, rates, xp=nv):
    return xp.stack([y[1], 3 * (1 - y[0] * y[0]) * y[1] - y[0] + rates[0] * xp.cos(t)])


def reference(f, y0, times):
    span = (times[0], times[-1])
    return solve_ivp(lambda t, y: f(y, t, RATES, np), span, y0, "DOP853", times, rtol=1e-13, atol=1e-13).y.T


def decay(y, t):
    return -y


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.float64, 1e-6)])
@pytest.mark.parametrize(
    ("f", "y0", "times"),
    [(predation, START, TIMES), (predation, START, TIMES[::-1]), (forced_van_der_pol, [2.0, 0.0], TIMES)],
)
def test_it_agrees_with_scipy(f, y0, times, dtype, tolerance):
    got = nv.odeint(f, dtype(y0), times, dtype(RATES))
    assert (got.dtype, got.shape) == (dtype, (7, 2))
    np.testing.assert_allclose(got, reference(f, y0, times), rtol=tolerance, atol=tolerance)


def test_errors_follow_the_tolerance_at_about_the_cost_of_scipys_method():
    calls = []

    def counted(y, t):
        nv.debug.callback(calls.append, t)
        return predation(y, t, RATES)

    ends, exact = TIMES[[0, -1]], reference(predation, START, TIMES)[-1]
    for rtol in (1e-4, 1e-7, 1e-10):
        calls.clear()
        np.testing.assert_allclose(nv.odeint(counted, START, ends, rtol=rtol, atol=0)[1], exact, rtol=30 * rtol)
        theirs = solve_ivp(lambda t, y: predation(y, t, RATES, np), ends, START, rtol=rtol, atol=0).nfev
        assert len(calls) < 1.2 * theirs + 24
        assert 0 <= min(calls) <= max(calls) <= 12 + 1e-14


def test_tree_states_numbers_and_lists():
    def spring(state, t, stiffness):
        return {"x": state["v"], "v": -stiffness * state["x"], "clock": [1]}

    path = nv.odeint(spring, {"x": 0.1, "v": 0, "clock": [0]}, TIMES, 4)
    assert path["x"].dtype == nv.float64 and path["x"][0].item() == 0.1
    np.testing.assert_allclose(path["x"], 0.1 * np.cos(2 * TIMES), atol=1e-7)
    np.testing.assert_allclose(path["clock"][0], TIMES)
    assert nv.odeint(decay, 1.0, [0, 1]).dtype == nv.float32
    widened = nv.odeint(lambda y, t, rate: -rate * y, nv.ones(()), [0, 0.1], np.float64(1))
    np.testing.assert_allclose(widened, np.exp([0, -0.1]), rtol=1e-9)


def test_times_may_repeat_turn_back_or_be_far_from_zero():
    times = np.array([1.0, 1.0, 2.0, 2.0, 0.5, 0.5 + 1e-15, 3.0])
    np.testing.assert_allclose(nv.odeint(decay, 1.0, times), np.exp(1 - times), rtol=1e-7)
    assert nv.odeint(decay, 1.0, [5.0]).tolist() == [1]
    np.testing.assert_allclose(nv.odeint(decay, nv.ones(()), 1e9 + np.arange(3.0)), np.exp(-np.arange(3)), rtol=1e-4)
    slopes = nv.jacrev(lambda t: nv.odeint(decay, 1.0, t)[3])(times)
    np.testing.assert_allclose(slopes, np.exp(-1) * np.array([1, 0, 0, -1, 0, 0, 0]), atol=1e-7)


def test_hmax_finds_a_short_pulse():
    def pulse(y, t):
        return nv.exp(-nv.square((t - 7.3) * 50))

    np.testing.assert_allclose(nv.odeint(pulse, 0.0, TIMES[::6], hmax=0.05)[1], np.sqrt(np.pi) / 50, rtol=1e-6)


def test_a_trial_step_that_meets_a_nan_is_retried():
    def level(start):
        return nv.odeint(lambda y, t: -nv.sqrt(y), start, np.array([0, 1.9]), rtol=1e-3, atol=0)[1]

    value, slope = nv.value_and_grad(level)(np.float64(1))
    np.testing.assert_allclose([value, slope], [0.05**2, 0.05], rtol=2e-2)


@pytest.mark.parametrize("size", [2, 40])
def test_compiled_and_batched_have_the_same_bits(size):
    def solve(y0, rate, end):
        return nv.odeint(lambda y, t: rate * nv.tanh(y[::-1]) - y, y0, nv.stack([0, end / 2, end]))

    batch = (noise(3, size), nv.array([0.5, -3.0, 20.0]), nv.array([1.0, -0.5, 4.0]))
    looped = nv.stack([solve(*example) for example in zip(*batch, strict=True)])
    assert_same(nv.vmap(solve)(*batch), looped)
    assert_same(nv.compile(nv.vmap(solve))(*batch), looped)
    assert_same(nv.compile(solve)(*(x[2] for x in batch)), looped[2])


@pytest.mark.parametrize("size", [1, 16])
def test_a_small_system_is_one_scalar_kernel(size):
    f = Counted(lambda y, t, rate: rate * nv.sin(y[::-1]) - y * t)
    solve = nv.compile(lambda y0, t, rate: nv.odeint(f, y0, t, rate))
    plan = solve.explain(noise(size), nv.linspace(0, 1, 1000), nv.array(2.0)).partition("kernels: ")[2]
    assert plan.startswith("1,") and "scalar over" in plan
    assert f.runs == 1


def test_derivatives_in_everything_to_second_order():
    def solve(y0, times, rate, captured):
        return nv.odeint(lambda y, t, r: r * y * y + captured * t, y0, times, rate, rtol=1e-11, max_steps=100)

    check_gradients(solve, *map(np.float64, (0.7, [0.2, 0.6, 1.0], -0.8, 0.3)), eps=1e-4)


def test_a_compiled_hessian_is_that_of_the_closed_form():
    def solved(x):
        return nv.odeint(lambda y, t: x[0] * y * (1 - y), x[1], x[2:], rtol=1e-10)[1]

    def exact(x):
        return 1 / (1 + (1 / x[1] - 1) * nv.exp(-x[0] * (x[3] - x[2])))

    x = np.array([1.5, 0.2, 0.1, 1.3])
    np.testing.assert_allclose(nv.compile(nv.hessian(solved))(x), nv.hessian(exact)(x), rtol=1e-5)


def test_gradients_reach_a_modules_weights():
    layer = nv.nn.Linear(3, 3, dtype=nv.float64)
    y0 = noise(8, 3, dtype=np.float64)
    check_gradients(lambda m: nv.odeint(lambda y, t: nv.tanh(m(y)), y0, [0, 1]), layer, order=1, eps=1e-4)


@pytest.mark.parametrize("size", [1, 40])
@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (lambda y, t: -1000 * y, {"max_steps": 20}, r"has not reached t\[1\] after max_steps=20 steps"),
        (lambda y, t: y * nv.sqrt(0.7 - t), {}, r"met a NaN or an infinity on the way to t\[2\]"),
        (lambda y, t: y / t, {}, r"met a NaN or an infinity on the way to t\[0\]"),
        (lambda y, t: y * y, {}, r"the step size fell to nothing on the way to t\[2\]"),
    ],
)
def test_a_failure_names_odeint_and_the_time(f, options, message, size):
    def solve(y0):
        return nv.odeint(f, y0, [0, 0.5, 2], **options)

    with pytest.raises(nv.Error, match=f"^odeint: {message}.*test_odeint.py"):
        nv.compile(solve)(np.ones(size))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nv.odeint(decay, 1.0, [0, np.nan]).eval(), r"NaN .* t\[1\]"),
        (lambda: nv.odeint(decay, 1.0, [0, np.inf]).eval(), r"infinity .* t\[1\]"),
        (lambda: nv.odeint(decay, np.nan, [0, 1]).eval(), r"NaN .* t\[0\]"),
        (lambda: nv.odeint(decay, 1.0, 2.0), r"one axis, not have shape \(\)"),
        (lambda: nv.odeint(decay, 1.0, []), "one or more times"),
        (lambda: nv.odeint(decay, None, TIMES), "y0 holds no array"),
        (lambda: nv.odeint(decay, 1.0, TIMES, rtol=-1), "rtol"),
        (lambda: nv.odeint(decay, 1.0, TIMES, atol=[1, 2]), "atol"),
        (lambda: nv.odeint(decay, 1.0, TIMES, rtol=0, atol=0), "rtol and atol"),
        (lambda: nv.odeint(decay, 1.0, TIMES, hmax=0), "hmax"),
        (lambda: nv.odeint(decay, 1.0, TIMES, max_steps=0), "max_steps"),
        (lambda: nv.odeint(lambda y, t: {"a": t}, {"a": START}, TIMES), r"'a'.*shape \(2,\), but .* gives \(\)"),
        (lambda: nv.odeint(predation, [30, 4], TIMES, RATES), "like y0, should have a list"),
        (lambda: nv.odeint(lambda y, t: y if t > 1 else -y, 1.0, TIMES), "traced array cannot be read"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(nv.Error, match=f"^odeint: .*{message}"):
        call()


def test_a_trial_step_that_overflows_leaves_no_nan_in_a_matrix_gradient():
    def settled(matrix):
        return nv.odeint(lambda y, t: 1 - (matrix @ y) ** 5, np.full(1, 3.0), [0, 300], max_steps=2000)[1, 0]

    np.testing.assert_allclose(nv.grad(settled)(np.full((1, 1), 2.0)), -1 / 2**2, rtol=1e-4)


def test_a_state_at_rest_still_gets_its_derivative():
    _, slopes = nv.jvp(lambda y0: nv.odeint(decay, y0, TIMES), (np.float64(0),), (np.float64(1),))
    np.testing.assert_allclose(slopes, np.exp(-TIMES), rtol=1e-6)
    assert nv.odeint(decay, 0.0, [0, 1], max_steps=10).tolist() == [0, 0]


def test_gradients_batch_with_the_same_bits():
    gradient = nv.grad(lambda rate: nv.odeint(lambda y, t: -rate * y * y, 1.0, [0, 1, 2]).sum())
    rates = nv.array([0.5, 4.0, 30.0])
    looped = nv.stack([gradient(rate) for rate in rates])
    assert_same(nv.compile(nv.vmap(gradient))(rates), looped)
    np.testing.assert_allclose(looped, -1 / (1 + rates) ** 2 - 2 / (1 + 2 * rates) ** 2, rtol=1e-3)


def test_a_failed_array_gives_a_failed_solution():
    with nv.deferred_errors():
        bad = nv.ones(2) + nv.ones(3)
    for y0, t, rate in [(bad, TIMES, 1), (START, bad, 1), (START, TIMES, bad)]:
        (path,) = nv.odeint(lambda y, t, rate: [rate * y[0]], [y0], t, rate)
        with pytest.raises(nv.Error, match="do not broadcast"):
            path.check()


def test_the_function_draws_the_same_numbers_at_every_call():
    def solve():
        return nv.odeint(lambda y, t: nv.random.normal((2,)), nv.zeros(2), [0, 1])[1]

    want = [nv.random.normal((2,)) for _ in range(2)]
    nv.random.seed(0)
    np.testing.assert_allclose([solve(), solve()], want, rtol=1e-5)
