"""Seeded random loop programs, checked against finite differences: `python -m njit.generator COUNT [FIRST_SEED]`."""

import math
import random
import sys
from collections import Counter

import numba
import numpy as np

from njit.differences import Probe

SIZES = 5, 5, 19  # of each vector, and of each side of the matrix; the last is enough for loops on vectors
FLOATS, VECTORS = ["a", "b", "c"], ["u", "v", "w"]
# Each keeps moderate numbers moderate, so that differences stay accurate.
UNARY = ["math.sin({})", "np.tanh({})", "abs({})", "-({})", "math.sqrt(1 + ({}) ** 2)", "math.log(2 + np.cos({}))"]
BINARY = [
    "({} + {}) / 2",
    "({} - {})",
    "{} * math.sin({})",
    "{} / (2 + ({}) ** 2)",
    "min({}, {} + 0.1)",
    "max({}, {} - 0.1)",
]


class Writer:
    def __init__(self, rng, helper):
        self.rng, self.helper, self.lines, self.counters, self.names = rng, helper, [], [], 0

    def pick(self, *choices):
        return self.rng.choice(choices)

    def index(self):
        i = self.pick(*self.counters, *self.counters, "k", str(self.rng.randrange(min(SIZES))))
        return self.pick(i, i, f"{i} - 1", f"-1 - {i}", f"({i} + k) % n")

    def vector(self):
        return self.pick(*VECTORS, *VECTORS, f"m[{self.index()}]", f"m[:, {self.index()}]", "u[::-1]")

    def number(self, depth=2):
        roll = self.rng.random()
        if depth and roll < 0.25:
            return self.pick(*UNARY).format(self.number(depth - 1))
        if depth and roll < 0.7:
            return f"({self.pick(*BINARY).format(self.number(depth - 1), self.number(depth - 1))})"
        if depth and roll < 0.75:
            return f"({self.number(0)} if {self.test(0)} else {self.number(0)})"
        if roll > 0.95:
            return self.pick(f"np.sum({self.vector()}) / n", "np.dot(x, y) / n", f"{self.vector()}[1:].mean()")
        elements = [f"{own}[{self.index()}]" for own in (*VECTORS, "x", "y")]
        return self.pick(*FLOATS, *FLOATS, *elements, f"m[{self.index()}, {self.index()}]", f"{self.rng.random():.2f}")

    def test(self, depth=1):
        if depth and self.rng.random() < 0.3:
            return f"({self.test(0)} {self.pick('and', 'or', 'and not')} {self.test(0)})"
        return self.pick(f"{self.number(depth)} > {self.rng.uniform(-0.5, 0.5):.4f}", f"({self.index()}) % 2 == 0")

    def emit(self, indent, line):
        self.lines.append("    " * indent + line)

    def block(self, indent, count):
        for _ in range(count):
            self.statement(indent)

    def statement(self, indent):
        roll, (p, q) = self.rng.random(), self.rng.sample(VECTORS, 2)
        if indent < 4 and roll < 0.22:
            self.loop(indent)
        elif indent < 5 and roll < 0.4:
            self.branch(indent)
        elif roll < 0.55:
            self.emit(indent, f"{self.pick(*FLOATS)} {self.pick('=', '=', '+= 0.3 *')} {self.number()}")
        elif roll < 0.75:
            self.emit(indent, f"{self.vector()}[{self.index()}] {self.pick('=', '-= 0.3 *')} {self.number()}")
        else:
            self.emit(indent, self.other(p, q))

    def other(self, p, q):
        calls = [f"{self.pick(*FLOATS)} = helper(x, y, {p}, {self.pick(*VECTORS)}, m, {self.number(1)})"] * self.helper
        return self.pick(
            f"{p}, {q} = {q}, {p}",
            f"{p} = {q}",
            f"{p} = {self.pick(q, 'x')}.copy()",
            f"{p} = np.full(n, 1.0 * {self.number(1)})",
            f"{p} = np.sin({q} * {self.number(0)}) + 0.5 * {self.vector()}",
            f"{p} *= 0.5 + 0.3 * math.sin({self.number(0)})",
            f"{p}[1:] = {self.pick(*VECTORS)}[:-1]",
            f"for j in range(1, n - 1): {p}[j] = 0.3 * ({q}[j - 1] + {q}[j + 1] * x[j] - {self.pick(p, q)}[j] * y[0])",
            f"a, b = b, {self.number(1)}",
            f"k = (k + 1 + int({self.test(0)})) % n",
            *calls,
            *calls,
        )

    def branch(self, indent):
        self.emit(indent, f"if {self.test()}:")
        self.block(indent + 1, self.rng.randint(1, 2))
        if self.counters and self.rng.random() < 0.5:
            self.emit(indent + 1, self.pick("break", "continue", "break", "continue", self.result()))
        if self.rng.random() < 0.4:
            self.emit(indent, self.pick("else:", f"elif {self.test()}:"))
            self.block(indent + 1, self.rng.randint(1, 2))

    def loop(self, indent):
        i, self.names = f"i{self.names}", self.names + 1
        if (roll := self.rng.random()) < 0.25:
            self.emit(indent, f"{i} = 0")
            self.emit(indent, f"while {i} < n - 1{self.pick('', f' and {self.test(0)}')}:")
            self.emit(indent + 1, f"{i} += 1")
        elif roll < 0.4:
            self.emit(indent, f"for {i}, {self.pick(*FLOATS)} in enumerate({self.vector()}):")
        else:
            start = self.pick(*self.counters, "k", "1")
            self.emit(indent, f"for {i} in range({self.pick('n', '2', f'{start}, n', 'n - 1, -1, -1', '0, n, 2')}):")
        self.counters.append(i)
        self.block(indent + 1, self.rng.randint(1, 4))
        self.counters.pop()
        if self.rng.random() < 0.1:
            self.emit(indent, "else:")
            self.block(indent + 1, 1)

    def result(self):
        return "return a + b * c" + " + (u * v).sum() + w[k] + (m * m).sum() / n" * self.helper


def source_of(seed):
    rng = random.Random(seed)
    helper, main = Writer(rng, False), Writer(rng, True)
    helper.lines = ["def helper(x, y, u, v, m, a):", "    n, k, b, c, w = len(x), 1, 0, y[0], np.zeros(len(x))"]
    main.lines = ["def main(x, y, z, a):", "    n, k, b, c = len(x), 0, 0, x[0]"]
    main.emit(1, "u, v, w, m = x.copy(), y * x, np.zeros(n), z.copy()")
    for writer, count in ((helper, 2), (main, 3)):
        writer.block(1, count)
        writer.loop(1)
        writer.emit(1, writer.result())
    return "\n".join([*helper.lines, *main.lines])


def random_program(seed):
    """At a point where it is smooth, as far as two step sizes can tell, or None."""
    scope, rng = {"math": math, "np": np}, np.random.default_rng(seed)
    exec(source_of(seed), scope)
    scope["helper"], main = numba.njit(scope["helper"]), numba.njit(scope["main"])
    size = SIZES[seed % len(SIZES)]
    for _ in range(50):
        probe = Probe(main, [rng.uniform(-1, 1, shape) for shape in (size, size, (size, size), ())], seed=seed)
        if np.allclose(probe.second(), probe.second(3e-4), 1e-5, 1e-5) and np.allclose(
            probe.first(), probe.first(1e-5), 1e-7
        ):
            return probe
    return None


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    outcomes = Counter()
    for seed in range(first, first + count):
        try:
            if probe := random_program(seed):
                probe.check()
            outcomes["passed" if probe else "smooth at no point that was tried"] += 1
        except Exception as error:
            outcomes["failed"] += 1
            print(f"seed {seed}: {type(error).__name__}: {error}\n{source_of(seed)}", flush=True)
        print(dict(outcomes), end="\r", flush=True)
    print()
    sys.exit(bool(outcomes["failed"]))
