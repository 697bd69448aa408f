"""Symbolic numbers against Python's own, on random programs."""

import math
import operator
import random

import pytest

from nuvec._core.base.sizes import Symbols, estimate, largest
from nuvec._core.base.templates import Later, Template, guard_test

_BINARY = ["add", "sub", "mul", "mul", "floordiv", "floordiv", "mod", "truediv", "lt", "ge", "eq", "ne"]
STEPS = [getattr(operator, name) for name in _BINARY] + [min, largest]
STEPS += [lambda x, y: abs(x), lambda x, y: math.ceil(x), lambda x, y: x**2, lambda x, y: (y, x)[bool(x)]]


def program(seed, a, b):
    rng, numbers, truths = random.Random(seed), [a, b, 3, -4, 64, 1, 0, 2], []
    for _ in range(12):
        step, x, y = rng.choice(STEPS), rng.choice(numbers), rng.choice(numbers)
        try:
            result = (max if step is largest and isinstance(x + y, float) else step)(x, y)
        except ZeroDivisionError:
            result = 7
        (truths if type(result) is bool else numbers).append(result)
    return numbers, truths


def test_sizes_that_pass_the_guards_give_what_python_gives():
    passed = 0
    for seed in range(400):
        with Symbols([2 + seed % 11, 2 + seed % 7], "ab", "trace") as symbols:
            results = program(seed, *symbols.sizes)
        template, broken = Template(results, symbols), guard_test(symbols)
        for values in ((a, b) for a in range(2, 13) for b in range(2, 13, 2) if broken(a, b) is None):
            assert repr(template.filled(values)) == repr(program(seed, *values)), (seed, values)
            passed += 1
    assert passed > 400 * 66 / 2


def test_equal_polynomials_are_one_object_and_need_no_guard():
    with Symbols([6, 10], "ab", "plan") as symbols:
        a, b = symbols.sizes
        assert (a + 1) * b * 64 // (b * 8) is 8 * a + 8
        assert (a * b - a * b % 16) // 16 is a * b // 16
        assert a * (b - 1) % a == 0 and a * b >= 4
    assert not symbols.guards


def test_guards_on_like_sizes_merge():
    with Symbols([20], "n", "trace") as symbols:
        (n,) = symbols.sizes
        assert n > 3 and 4 * n + 1 > 30 and -n > -100 and n < 50 and n != 70
    assert [(guard.relation, guard.bound) for guard in symbols.guards.values()] == [(operator.ge, 8), (operator.le, 49)]


def test_ties_are_solved():
    with Symbols([5, 6, 5, 9, 4], "abcde", "trace") as symbols:
        a, b, c, d, e = symbols.sizes
        assert c + 1 == b and a == c and d == 9 and a * e == 20
    assert symbols.roots() == [(0, 0), (0, 1), (0, 0), (None, 9), (4, 0)]


def test_a_template_shares_what_does_not_vary():
    with Symbols([5], "n", "plan") as symbols:
        (n,), fixed = symbols.sizes, [1, 2]
        value = {"fixed": fixed, "shape": (n, 2 * n), "later": Later([n + 1]), "guess": estimate(n)}
    filled = Template(value, symbols).filled([7])
    assert filled["fixed"] is fixed and (filled["shape"], filled["later"].value, filled["guess"]) == ((7, 14), [8], 5)
    with pytest.raises(AssertionError, match="not filled in"):
        range(n)
