"""Derivatives of ODE solutions where the state's own steps would not do: at rest, stiff, and across jumps."""

import json

import mpmath as mp
import numpy as np
import pytest
from helpers import assert_same
from scipy.integrate import solve_ivp

import nuvec as nv
from nuvec.autograd import Graph, tracked


def last(f, y0, *times):
    return nv.odeint(f, y0, nv.stack(times).astype(y0.dtype))[-1]


def exact(closed_form, point, order):
    """The gradient or the Hessian, by mpmath."""
    units, point = np.eye(len(point), dtype=int), [float(x) for x in point]
    counts = units if order == 1 else units[:, None] + units
    with mp.workdps(40):
        return np.apply_along_axis(lambda n: float(mp.diff(closed_form, point, tuple(n))), -1, counts)


def assert_right(derivative, closed_form, points, order=1, dtype=np.float64):
    tolerance, compiled = 2e-6 if dtype is np.float64 else 2e-3, nv.compile(derivative)
    for point in np.array(points, dtype):
        want = exact(closed_form, point, order)
        np.testing.assert_allclose(compiled(point), want, rtol=tolerance, atol=tolerance / 100, err_msg=str(point))


def relaxation(p):
    start, rate, level, amplitude = p
    return last(lambda y, t: rate * (level - y) + amplitude * nv.sin(30 * t), start, 0, 10)


def exact_relaxation(start, rate, level, amplitude):
    forced = (rate * mp.sin(300) - 30 * mp.cos(300) + 30 * mp.exp(-10 * rate)) / (rate**2 + 900)
    return level + (start - level) * mp.exp(-10 * rate) + amplitude * forced


RELAXATIONS = [
    (0, 50, 0, 0),  # at rest
    (3, 200, 3, 0),  # at a stable equilibrium
    (0, -4, 0, 0),  # at an unstable one
    (1, 5, 0, 0),  # decayed below atol
    (100, 0.01, 0, 0),  # slow, with fast forcing that only the derivative sees
]
MODES = {"reverse": nv.grad, "forward": nv.jacfwd}
both_modes = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def cases(named, *quick):
    """Each takes a second or more to compile, so most are among the long tests."""
    return [
        pytest.param(case, id=name, marks=[] if name in quick else pytest.mark.long) for name, case in named.items()
    ]


@both_modes
@pytest.mark.parametrize("dtype", cases({"float32": np.float32, "float64": np.float64}, "float64"))
def test_where_the_state_shows_no_error(mode, dtype):
    assert_right(mode(relaxation), exact_relaxation, RELAXATIONS, dtype=dtype)


NESTS = {f"{a.__name__} of {b.__name__}": (a, b) for a in (nv.jacfwd, nv.jacrev) for b in MODES.values()}


@pytest.mark.parametrize("nest", cases(NESTS, "jacfwd of grad"))
def test_second_derivatives_where_the_state_shows_no_error(nest):
    assert_right(nest[0](nest[1](relaxation)), exact_relaxation, RELAXATIONS, order=2)


@pytest.mark.long
def test_uncompiled_and_mapped_have_the_same_bits_and_the_plain_value():
    points, both = np.array(RELAXATIONS, float), nv.value_and_grad(relaxation)
    values, gradients = nv.vmap(both)(points)
    assert_same((values[-1], gradients[-1]), both(points[-1]))
    assert_same(values, nv.vmap(relaxation)(points))
    assert_same(nv.jvp(relaxation, (points[-1],), (points[0],))[0], values[-1])
    np.testing.assert_allclose(gradients, [exact(exact_relaxation, p, 1) for p in points], rtol=2e-6, atol=2e-8)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_tangent_or_cotangent_may_have_any_scale(scale):
    point = np.array(RELAXATIONS[-1], float)
    want = exact(exact_relaxation, point, 1)
    np.testing.assert_allclose(nv.grad(lambda p: scale * relaxation(p))(point), scale * want, rtol=2e-6)
    np.testing.assert_allclose(nv.jvp(relaxation, (point,), (scale * np.eye(4)[3],))[1], scale * want[3], rtol=2e-6)


@pytest.mark.long
@both_modes
def test_a_fast_oscillator_at_rest_by_a_complex_state(mode):
    def turned(p):
        return nv.real(nv.odeint(lambda y, t: 1j * p[2] * y, p[0] + 1j * p[1], np.array([0, 10.0]))[-1])

    assert_right(mode(turned), lambda a, b, w: a * mp.cos(10 * w) - b * mp.sin(10 * w), [(0, 0, 20), (1, 2, 3)])


@both_modes
def test_a_pulse_of_height_zero(mode):
    def total(p):
        return last(lambda y, t: p[0] + p[1] * nv.exp(-nv.square(20 * (t - 6.3))), 0 * p[0], 0, 10)

    assert_right(mode(total), lambda slope, height: 10 * slope + height * mp.sqrt(mp.pi) / 20, [(1, 0)])


@pytest.mark.parametrize("mode", cases(MODES, "reverse"))
def test_a_root_of_a_state_that_starts_at_zero(mode):
    def filled(p):
        return last(lambda y, t: nv.stack([p[0], y[0] ** p[1]]), 0 * p, 0, 1)[1]

    assert_right(mode(filled), lambda rate, power: rate**power / (power + 1), [(2, 0.5), (2, 0.7)])


def test_many_parameters_of_which_one_is_infinite():
    def left(logits):
        return nv.odeint(lambda y, t: -nv.exp(logits).sum() * y, np.float64(1), np.array([0, 1.0]))[-1]

    logits = np.append(np.linspace(-4, -1, 20), -np.inf)
    want = -np.exp(logits - np.exp(logits).sum())
    np.testing.assert_allclose(nv.grad(lambda x: 1e200 * left(x))(logits), 1e200 * want, rtol=1e-6)


def test_a_narrow_parameter_does_not_hold_up_a_tight_solve():
    def decayed(rate):
        return nv.odeint(lambda y, t: -rate * y, np.float64(1), np.array([0, 4.0]), rtol=1e-12, max_steps=300)[-1]

    np.testing.assert_allclose(nv.grad(decayed)(np.float32(0.5)), -4 * np.exp(-2), rtol=1e-6)


@pytest.mark.parametrize("mode", cases({"reverse": nv.jacrev, "forward": nv.jacfwd}, "reverse"))
def test_robertsons_stiff_system_against_scipys_sensitivities(mode):
    stoichiometry, rates = np.array([[-1.0, 0, 1], [1, -1, -1], [0, 1, 0]]), np.array([0.04, 3e7, 1e4])
    start, times = np.array([1.0, 0, 0]), np.array([0, 0.4, 4])

    def with_sensitivities(t, z):
        """By the logarithms of the rates."""
        (a, b, c), by_rates = z[:3], z[3:].reshape(3, 3)
        flows, jacobian = rates * [a, b * b, b * c], rates[:, None] * [[1, 0, 0], [0, 2 * b, 0], [0, c, b]]
        return np.append(stoichiometry @ flows, stoichiometry @ (jacobian @ by_rates + np.diag(flows)))

    def solve(k):
        return nv.odeint(lambda y, t: stoichiometry @ (k * nv.stack([y[0], y[1] ** 2, y[1] * y[2]])), start, times)

    want = solve_ivp(with_sensitivities, (0, 4), np.append(start, [0] * 9), "LSODA", times, rtol=1e-11, atol=1e-15)
    got = nv.compile(mode(solve))(rates) * rates
    np.testing.assert_allclose(got, want.y[3:].T.reshape(3, 3, 3), rtol=1e-5, atol=1e-9)


def test_a_derivative_that_needs_too_many_steps_says_so_and_a_nan_stays_one():
    def stiff(y0):
        return nv.odeint(lambda y, t: -1e6 * y, y0, np.array([0, 1.0]), max_steps=100)[-1]

    for derivative in MODES.values():
        with pytest.raises(nv.Error, match=r"the derivative needs more than max_steps=100 steps on the way to t\[1\]"):
            derivative(stiff)(np.float64(0)).eval()
    assert np.isnan(nv.grad(lambda p: np.nan * relaxation(p))(np.ones(4)).tolist()).all()


def infusion(listed):
    def level(p):
        return last(lambda y, t: nv.where(t < p[0], p[1], 0) - p[2] * y, 0 * p[0], 0, *listed(p[0]), 8)

    return level


def exact_infusion(stop, dose, rate):
    return dose / rate * (1 - mp.exp(-rate * stop)) * mp.exp(-rate * (8 - stop))


LISTINGS = {"listed": lambda stop: [stop], "listed as a constant": lambda stop: [2], "not listed": lambda stop: []}


@both_modes
@pytest.mark.parametrize("listed", cases(LISTINGS, "listed"))
def test_by_a_switching_time(listed, mode):
    assert_right(mode(infusion(listed)), exact_infusion, [(2, 10, 0.1), (2, 1e-3, 1)])


@pytest.mark.long
def test_second_derivatives_by_a_switching_time_even_of_a_zero_dose():
    assert_right(nv.hessian(infusion(LISTINGS["listed"])), exact_infusion, [(2, 10, 0.1), (2, 0, 0.1)], order=2)


@pytest.mark.long
def test_a_listed_time_does_not_move_a_fixed_switch():
    def level(listed):
        return last(lambda y, t: nv.where(t < 2, 10, 0) - 0.1 * y, 0 * listed, 0, listed, 8)

    np.testing.assert_allclose(nv.grad(level)(np.float64(2)), 0, atol=1e-7)


@pytest.mark.long
def test_a_late_switch_from_rest_in_float32():
    def level(start):
        return last(lambda y, t: 10 * (t >= start) - 0.1 * y, 0 * start, 0, start, 30)

    np.testing.assert_allclose(nv.value_and_grad(level)(20.0), [100 - 100 / np.e, -10 / np.e], rtol=1e-4)


def stairs(a, b):
    return (a * a + 3 * (b * b - a * a) + 7 * (16 - b * b)) / 2


def faster_past(a, b):
    """From -b, at speed a up to zero and then at a + 1."""
    return (a + 1) * (4 - b / a)


# The slope, from the state, the time and two parameters; and the solution at t = 4 from y = -b.
JUMPS = {
    "two masks": (lambda y, t, a, b: nv.where(y < 0, a, 0) + nv.where(y >= 0, a + 1, 0), faster_past),
    "sign": (lambda y, t, a, b: a + 0.5 + nv.sign(y) / 2, faster_past),
    "copysign": (lambda y, t, a, b: a + 0.5 + nv.copysign(0.5, y), faster_past),
    "signbit": (lambda y, t, a, b: a + 1 - nv.signbit(y), faster_past),
    "argmax": (lambda y, t, a, b: a + nv.stack([0 * y, y]).argmax(), faster_past),
    "searchsorted": (
        lambda y, t, a, b: t * nv.array([1, 3, 7])[nv.searchsorted(nv.stack([a, b]), t)],
        lambda a, b: stairs(a, b) - b,
    ),
    "nested cond": (
        lambda y, t, a, b: nv.cond(t < a, lambda: t, lambda: nv.cond(t < b, lambda: 3 * t, lambda: 7 * t)),
        lambda a, b: stairs(a, b) - b,
    ),
    "scan": (
        lambda y, t, a, b: nv.scan(lambda x, s: (x + nv.where(t > s, t, 0), None), 0 * t, nv.stack([a, b]))[0],
        lambda a, b: (32 - a * a - b * b) / 2 - b,
    ),
    "remainder": (lambda y, t, a, b: nv.where(t % b < a, t, 0), lambda a, b: a * a + a * b - b),
    "atan2": (
        lambda y, t, a, b: nv.arctan2(nv.sin(a * t), nv.cos(a * t)),
        lambda a, b: (4 * a - 2 * mp.pi) ** 2 / (2 * a) - b,
    ),
}


@pytest.mark.parametrize("case", cases(JUMPS, "two masks"))
def test_jumps_that_move(case):
    slope, closed_form = case
    assert_right(nv.grad(lambda p: last(lambda y, t: slope(y, t, *p), -p[1], 0, 4)), closed_form, [(1.2, 2.5)])


@pytest.mark.long
def test_switches_at_one_time_each_get_their_own_gradient():
    def total(stops):
        return last(lambda y, t: (t < stops) * nv.array([1, 3]) - y, 0 * stops, 0, 2, 3).sum()

    assert_right(nv.grad(total), lambda a, b: (mp.exp(a) + 3 * mp.exp(b) - 4) * mp.exp(-3), [(2, 2)])


def test_a_kink_is_a_jump_to_the_second_derivative():
    def grown(p):
        return last(lambda y, t: p[0] + nv.maximum(y, 0), p[1], 0, 3)

    assert_right(nv.jacfwd(nv.jacfwd(grown)), lambda a, b: a * (mp.exp(3 + b / a) - 1), [(2, -1)], order=2)


def test_a_saved_graph_keeps_its_step_control(tmp_path):
    point, path = np.array(RELAXATIONS[0], float), tmp_path / "ode.nvgraph"
    want = exact(exact_relaxation, point, 1)
    Graph.trace(relaxation, point).save(path)
    np.testing.assert_allclose(nv.grad(Graph.load(path))(point), want, rtol=2e-6, atol=2e-8)


@pytest.mark.long
def test_a_saved_second_derivative_and_a_damaged_one(tmp_path):
    point, path = np.array(RELAXATIONS[0], float), tmp_path / "ode.nvgraph"
    x = tracked(point)
    Graph([x], nv.jvp(nv.grad(relaxation), (x,), (np.eye(4)[1],))[1]).save(path)
    np.testing.assert_allclose(Graph.load(path)(point), exact(exact_relaxation, point, 2)[1], rtol=2e-6, atol=2e-8)

    content = path.read_bytes()
    for field, change in (("leaves", "2"), ("parameters", "0")):
        text = json.dumps({field: 0}, separators=(",", ":"))[1:-2].encode()
        place = content.index(text) + len(text)
        path.write_bytes(content[:place] + change.encode() + content[place + 1 :])
        with pytest.raises(nv.Error, match="odeint"):
            Graph.load(path)
