"""The bodies of loops and branches: their tiny stretches, and those that wait until a run reaches them."""

import numpy as np
from helpers import assert_same, noise

import nuvec as nv
from nuvec._compiler import planner
from nuvec._core.control.loop import all_equations
from nuvec._core.control.rare import rare
from nuvec._frontend.arrays.array import wrap


def test_a_tiny_stretch_between_large_ops_is_one_scalar_kernel_with_the_same_bits():
    def step(x, _):
        few = x.reshape(3, 100).sum(1)
        few = few / abs(few).max()
        return x * (few - few.mean()).min(), None

    x, steps = noise(300), nv.compile(lambda x: nv.scan(step, x, length=2)[0])
    assert_same(steps(x), step(step(x, None)[0], None)[0])
    assert steps.explain(x).count("scalar over") == 1


def test_each_subject_of_rare_code_is_planned_when_a_run_first_reaches_it(monkeypatch):
    plan, planned = planner._plan, []

    def spy(tape, *args):
        planned.append({equation.name for equation in all_equations(tape)} & {"sin", "tanh"})
        return plan(tape, *args)

    @nv.compile
    def f(x):
        x = nv.cond(x[0] > 0, lambda: nv.sin(wrap(rare(x._read(), "first"))), lambda: x)
        return nv.cond(x[1] > 0, lambda: nv.tanh(wrap(rare(x._read(), "second"))), lambda: x)

    monkeypatch.setattr(planner, "_plan", spy)
    for x in np.array([[-1.0, -1], [-1, 1], [-1, 1], [1, 1], [-1, -1]]):
        first = np.sin(x) if x[0] > 0 else x
        np.testing.assert_allclose(f(x), np.tanh(first) if x[1] > 0 else first)
    assert planned == [set(), {"tanh"}, {"sin", "tanh"}]
