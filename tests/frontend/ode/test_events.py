"""Events, jump times and dense output, against closed forms."""

import mpmath as mp
import numpy as np
import pytest
from helpers import assert_same

import nuvec as nv
from nuvec.autograd import Graph, tracked

long = pytest.mark.long
MODES = [pytest.param(nv.jacrev, id="reverse"), pytest.param(nv.jacfwd, id="forward", marks=long)]


def assert_derivatives(derivative, closed_form, point, order=1):
    units = np.eye(len(point), dtype=int)
    with mp.workdps(40):
        counts = units if order == 1 else units[:, None] + units
        want = np.apply_along_axis(lambda n: float(mp.diff(closed_form, point, tuple(n))), -1, counts)
    np.testing.assert_allclose(nv.compile(derivative)(np.array(point, float)), want, rtol=2e-6, atol=1e-7)


def bounced(p, **options):
    height, gravity, elasticity, floor, start, end = p
    bounce = nv.OdeEvent(lambda y, t: y[0] - floor, lambda y, t: (y[0], -elasticity * y[1]))
    times = nv.stack([start, (start + end) / 2, end])
    return nv.odeint(lambda y, t: (y[1], -gravity), (height, 0), times, events=bounce, full_output=True, **options)


def exact_bounces(height, gravity, elasticity, floor, start, end):
    """The last height, and the times of the bounces."""
    speed = mp.sqrt(2 * gravity * (height - floor))
    times = [start + speed / gravity]
    while (later := times[-1] + 2 * (speed := speed * elasticity) / gravity) < end:
        times.append(later)
    return floor + speed * (end - times[-1]) - gravity * (end - times[-1]) ** 2 / 2, times


BALL = (10, 9.81, 0.8, 1, 0.5, 9)


def test_a_bouncing_ball_alone_and_in_a_batch():
    points = np.array([BALL, (3, 2, 0.95, 0, 0, 40)], float)
    batch = nv.compile(nv.vmap(bounced))(points)
    for number, point in enumerate(points):
        height, times = exact_bounces(*point)
        count = len(times)
        np.testing.assert_allclose(batch.y[0][number, -1], float(height), rtol=1e-9)
        np.testing.assert_allclose(batch.event_t[number, : count + 1], [*map(float, times), np.nan], rtol=1e-11)
        np.testing.assert_allclose(batch.event_y[0][number, :count], point[3], atol=1e-12)
        assert batch.event_index[number, : count + 1].tolist() == [0] * count + [-1]
    assert_same(bounced(points[0]).event_t, batch.event_t[0])


def ball_loss(p):
    solution = bounced(p)
    return solution.y[0][-1] + 2 * solution.event_t[2]


def exact_ball_loss(*p):
    height, times = exact_bounces(*p)
    return height + 2 * times[2]


@pytest.mark.parametrize("mode", MODES)
def test_derivatives_through_bounces_and_of_their_times(mode):
    assert_derivatives(mode(ball_loss), exact_ball_loss, BALL)


@long
@pytest.mark.parametrize("outer", [nv.jacfwd, nv.jacrev])
def test_second_derivatives_through_bounces(outer):
    assert_derivatives(outer(nv.grad(ball_loss)), exact_ball_loss, BALL, order=2)


def test_a_ball_that_comes_to_rest_does_not_fall_through_the_floor():
    solve = nv.compile(lambda p: bounced(p, max_events=300).y)
    for elasticity, floor in [(0.5, 0), (0.5, 1), (0.1, 0), (0, 0), (0, 1)]:
        with pytest.raises(nv.Error, match=r"more than max_events=300 events on the way to t\[1\]"):
            solve(np.array([10, 9.81, elasticity, floor, 0, 20]))


@long
def test_too_many_events_are_nan_with_throw_false():
    solution = bounced(np.array(BALL, float), max_events=3, throw=False)
    assert not solution.success and np.isnan(solution.y[0].tolist()).tolist() == [False, False, True]


def decayed_to(p, **options):
    rate, level, end = p
    below = nv.OdeEvent(lambda y, t, rate: y - level)
    times = nv.stack([0, 0.5, end, end + 1])
    return nv.odeint(lambda y, t, rate: -rate * y, 1.0, times, rate, events=[below], full_output=True, **options)


@pytest.mark.parametrize("method", ["auto", pytest.param("rodas5p", marks=long)])
def test_a_terminal_event_holds_the_state_and_the_time(method):
    solve = nv.compile(lambda p: decayed_to(p, method=method))
    found = solve(np.array([0.5, 0.25, 10]))
    np.testing.assert_allclose(found.y, [1, np.exp(-0.25), 0.25, 0.25], rtol=1e-8)
    np.testing.assert_allclose(found.t, [0, 0.5, *[2 * np.log(4)] * 2], rtol=1e-7)
    never = solve(np.array([0.5, 0.25, 1]))
    assert never.t.tolist() == [0, 0.5, 1, 2] and never.event_index.tolist() == [-1] and never.success


@long
@pytest.mark.parametrize("mode", MODES)
def test_derivatives_of_the_last_time_with_and_without_the_event(mode):
    derivative = mode(lambda p: (found := decayed_to(p)).t[-1] + found.y[-1])
    assert_derivatives(derivative, lambda rate, level, end: level - mp.log(level) / rate, (0.5, 0.25, 10))
    assert_derivatives(derivative, lambda rate, level, end: end + 1 + mp.exp(-rate * (end + 1)), (0.5, 0.25, 1))


@long
@pytest.mark.parametrize("mode", MODES)
def test_an_event_on_the_very_surface_where_the_function_jumps(mode):
    def reached(p):
        def f(y, t):
            return nv.where(y > p[1], -p[0] * y, -7)

        return nv.odeint(f, 1.0, np.array([0, 9.0]), events=nv.OdeEvent(lambda y, t: y - p[1]), full_output=True).t[-1]

    for level in np.linspace(0.1, 0.9, 5):
        assert_derivatives(mode(reached), lambda rate, level: -mp.log(level) / rate, (0.5, level))


def crossings(f, y0, times, *conditions, direction=0):
    events = [nv.OdeEvent(condition, lambda y, t: y, direction) for condition in conditions]
    found = nv.odeint(f, y0, np.array(times, float), events=events, full_output=True)
    is_used = np.asarray(found.event_index) >= 0
    return np.asarray(found.event_t)[is_used], np.asarray(found.event_index)[is_used].tolist()


def test_crossings_that_one_step_would_hide_and_those_at_one_time_or_a_listed_one():
    conditions = [
        lambda y, t: (y - 7.3) ** 2 - 1e-6,
        lambda y, t: t - 5,
        lambda y, t: y - 5,
        lambda y, t: nv.sin(9 * y),
    ]
    times, numbers = crossings(lambda y, t: 1, 0.0, [0, 5, 10], *conditions)
    for number, want in enumerate([[7.299, 7.301], [5], [5], np.arange(1, 29) * np.pi / 9]):
        np.testing.assert_allclose(times[np.equal(numbers, number)], want, rtol=1e-10)


@long
@pytest.mark.parametrize(("direction", "turns"), [(1, [2]), (-1, [1, 3]), (0, [1, 2, 3])])
@pytest.mark.parametrize("sign", [1, -1])
def test_directions(direction, turns, sign):
    times, _ = crossings(lambda y, t: (y[1], -y[0]), (0, sign), [0, 10 * sign], lambda y, t: y[0], direction=direction)
    np.testing.assert_allclose(times, sign * np.pi * np.array(turns), rtol=1e-7)


@long
def test_a_neuron_that_fires_and_is_reset_in_float32():
    def last_spike(current):
        spike = nv.OdeEvent(lambda v, t: v - 1, lambda v, t: 0, direction=1)
        return nv.odeint(lambda v, t: current - v, 0.0, [0, 100], events=spike, full_output=True).event_t[99]

    np.testing.assert_allclose(nv.value_and_grad(last_spike)(2.0), [100 * np.log(2), -50], rtol=2e-4)


def dosed(p, **options):
    """The doses come out of order. One is at the start, one at an output time, and two are outside."""
    rate, amount, when = p
    times, amounts = nv.stack([when, 0, 4, -1, 20]), amount * nv.arange(1, 6)
    outputs = np.array([0, 4, 8.0])
    return nv.odeint(
        lambda y, t: -rate * y, 0.0, outputs, jump_times=times, jump=lambda y, t, i: y + amounts[i], **options
    )


def exact_dosed(t, rate, amount, when):
    return sum(n * amount * mp.exp(rate * (at - t)) for n, at in [(1, when), (2, 0), (3, 4)] if at < t)


DOSES = (0.3, 5, 2.5)


@pytest.mark.parametrize("mode", MODES)
def test_doses_and_derivatives_by_their_times(mode):
    np.testing.assert_allclose(dosed(np.array(DOSES)), [float(exact_dosed(t, *DOSES)) for t in (0, 4, 8)], rtol=1e-7)
    assert_derivatives(mode(lambda p: dosed(p).sum()), lambda *p: exact_dosed(4, *p) + exact_dosed(8, *p), DOSES)


@long
def test_jump_times_alone_find_a_short_infusion_and_work_backwards_in_time():
    def infused(y, t):
        return nv.where((t > 7) & (t < 7.001), 1000, 0)

    for times, want in [([0, 10.0], [0, 1]), ([10, 0.0], [0, -1])]:
        np.testing.assert_allclose(nv.odeint(infused, 0.0, np.array(times), jump_times=[7, 7.001]), want, rtol=1e-9)


QUERIES = np.array([7.9, 0, 1, 2.5, 2.6, 4, 8, 5])


def test_dense_output_across_doses():
    solution = nv.compile(lambda p: dosed(p, dense=True))(np.array(DOSES))
    np.testing.assert_allclose(solution(QUERIES), [float(exact_dosed(t, *DOSES)) for t in QUERIES], rtol=1e-7)
    assert solution(3.0).shape == () and np.isnan(solution([[-0.1, 8.1, np.nan]]).tolist()).all()


@long
@pytest.mark.parametrize("mode", MODES)
def test_derivatives_of_dense_output(mode):
    def loss(p):
        return dosed(p[:3], dense=True)(nv.stack([7.9, p[3], 1, 2.7])).sum()

    assert_derivatives(mode(loss), lambda *p: sum(exact_dosed(t, *p[:3]) for t in (7.9, p[3], 1, 2.7)), (*DOSES, 5))


@long
def test_dense_output_with_events_in_a_batch():
    times = np.linspace(2, 9, 30)
    heights = nv.vmap(lambda p: bounced(p, dense=True)(times)[0])(np.array([BALL, BALL], float))
    np.testing.assert_allclose(heights[1], [float(exact_bounces(*BALL[:-1], t)[0]) for t in times], rtol=1e-8)


@long
def test_dense_output_inside_the_long_steps_of_a_stiff_system():
    solution = nv.odeint(lambda y, t: -1e9 * (y - nv.cos(t)) - nv.sin(t), 1.0, np.array([0, 300.0]), dense=20_000)
    times = np.linspace(0, 300, 10_001)
    np.testing.assert_allclose(solution(times), np.cos(times), atol=1e-7)


@long
def test_a_saved_graph_with_events_and_dense_output(tmp_path):
    def loss(p):
        return (solution := bounced(p, dense=True))(9.0)[0] + 2 * solution.event_t[2]

    x, path = tracked(np.array(BALL, float)), tmp_path / "ball.nvgraph"
    Graph([x], loss(x)).save(path)
    np.testing.assert_allclose(Graph.load(path)(np.array(BALL, float)), float(exact_ball_loss(*BALL)), rtol=1e-8)
    np.testing.assert_allclose(
        nv.grad(Graph.load(path))(np.array(BALL, float))[:4], nv.grad(ball_loss)(np.array(BALL, float))[:4], rtol=1e-6
    )


def solve(t=(0, 1), **options):
    return nv.odeint(lambda y, t: -y, nv.ones(2), t, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: solve(method="radau"), "method must be one of"),
        (lambda: solve(events=lambda y, t: y), r"must be nv.OdeEvent\(condition\), not a function"),
        (lambda: solve(events=nv.OdeEvent(lambda y, t: y)), r"one float that crosses zero.*\(2,\)"),
        (lambda: solve(events=nv.OdeEvent(lambda y, t: y[0] < 0.5)), "one float that crosses zero.*bool"),
        (lambda: solve(events=nv.OdeEvent(lambda y, t: t, direction=2)), "direction must be"),
        (lambda: solve(events=nv.OdeEvent(lambda y, t: t, lambda y, t: t)), r"but an event's update gives \(\)"),
        (lambda: solve(events=nv.OdeEvent(lambda y, t: t), max_events=0), "max_events must be at least 1"),
        (lambda: solve(jump=lambda y, t, i: y), "jump needs jump_times"),
        (lambda: solve(jump_times=[0.5], jump=lambda y, t: y), r"it calls jump with \(y, t, i, \*args\)"),
        (lambda: solve(jump_times=0.5), "jump_times must lie along one axis"),
        (lambda: solve(jump_times=[0.5], jump=lambda y, t, i: 1j * y), "complex numbers for a real state"),
        (lambda: solve([0, 2, 1], jump_times=[0.5]).eval(), "must all rise or all fall"),
        (lambda: solve(full_output=True)(0.5), "solve with dense=True"),
        pytest.param(lambda: solve(jump_times=[np.nan]).eval(), "NaN", marks=long),
        pytest.param(lambda: solve(dense=3)(0.5).eval(), "needs more than 3 steps", marks=long),
        pytest.param(lambda: solve(events=nv.OdeEvent(lambda y, t: nv.log(y[0] - 2))).eval(), "NaN", marks=long),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(nv.Error, match=f"^odeint: .*{message}"):
        call()
