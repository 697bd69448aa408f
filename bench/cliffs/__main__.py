"""Lists each compiled case that costs over four times its neighbour for the same work.

Every new kernel takes a compile, so the whole hunt is slow on an empty cache. Narrow it by names and families.
With NUVEC_NUM_THREADS=1 other work on the machine disturbs it less.
"""

import argparse
import re
from functools import cache

import numpy as np

import nuvec as nv
from bench.cliffs.cases import DTYPES, SHAPE, Program, laid_out, pairs, with_gradients
from bench.cliffs.subjects import FAMILIES, FLOATS, subjects

VARIED = ("dtype", "layout", "short", "size", "threshold")
_GLANCE, _CLOSE_LOOK, _ROUNDS = 0.0005, 0.002, 3  # seconds for each side, and turns of the close look


@cache
def least_cost():
    """Seconds for a byte of work in a plain map. A neighbour that only makes a view is charged this much."""
    plain = Program(nv.negative, [np.ones(SHAPE, np.float32)], "dense")
    return plain.seconds(0.02) / plain.work


def ratio(case, neighbour, seconds, neighbour_seconds):
    return seconds / case.work / max(neighbour_seconds / neighbour.work, least_cost())


def is_comparable(case, neighbour, one, other):
    """A row that could not grow on both axes has another size in each shape."""
    return case.shape == neighbour.shape or 1 / 3 < one.work / other.work < 3


def hunt(subject, function, cases, limit):
    """Gives, for each pair that can be built, a line if it is a cliff and else None."""
    arguments_for = cache(subject.arguments)

    @cache
    def program(case):
        arguments = arguments_for(*case.shape, case.dtype)
        if not arguments or (case.layout != "dense" and not laid_out(arguments, case.layout)):
            return None
        try:
            nv.random.seed(0)
            return Program(function, arguments, case.layout)
        except nv.Error:  # the op does not take this dtype or shape
            return None

    @cache
    def glance(program):
        return program.seconds(_GLANCE)

    for case, neighbour in cases:
        both = program(case), program(neighbour)
        if not all(both) or not is_comparable(case, neighbour, *both):
            continue
        if case.layout in ("transposed", "strided", "far strided", "reversed"):
            for ours, theirs in zip(both[0].results, both[1].results, strict=True):
                np.testing.assert_array_equal(ours.astype(complex), theirs.astype(complex), f"{subject.name}, {case}")
        times = list(map(glance, both))
        if ratio(*both, *times) > limit / 2:  # a disturbed neighbour could hide a cliff
            times = np.min([[side.seconds(_CLOSE_LOOK) for side in both] for _ in range(_ROUNDS)], 0)
        if (found := ratio(*both, *times)) <= limit:
            yield None
            continue
        sides = [case.apart_from(neighbour), neighbour.apart_from(case)]
        text = ", ".join(f"{side} {time * 1e6:.0f} us" for side, time in zip(sides, times, strict=True))
        yield found, f"{case.dtype} {text}" if case.dtype == neighbour.dtype else text


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.cliffs", description=__doc__)
    parser.add_argument("names", nargs="*", help="regular expressions, one of which must match a whole name")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES, metavar="F", help=str(FAMILIES))
    parser.add_argument("--vary", nargs="+", choices=VARIED, default=VARIED)
    parser.add_argument(
        "--dtypes", nargs="+", choices=("usual", *DTYPES), default=("usual", "bfloat16"), help="of layouts and sizes"
    )
    parser.add_argument("--passes", nargs="+", choices=("forward", "gradient"), default=("forward", "gradient"))
    parser.add_argument("--limit", type=float, default=4, help="the ratio above which a case is listed")
    options = parser.parse_args()

    compared, cliffs, untimed = 0, 0, []
    for subject in (subject for family in options.families for subject in subjects(family)):
        if options.names and not any(re.fullmatch(name, subject.name) for name in options.names):
            continue
        before = compared
        for name in options.passes if subject.is_smooth else {"forward"} & set(options.passes):
            cases, function = pairs(subject, options.vary, options.dtypes), subject.function
            if name == "gradient":
                cases, function = (pair for pair in cases if pair[0].dtype in FLOATS), with_gradients(function)
            for found in hunt(subject, function, cases, options.limit):
                compared, cliffs = compared + 1, cliffs + bool(found)
                if found:
                    print(f"{found[0]:6.1f}x  {subject.name}, {name}: {found[1]}", flush=True)
        if compared == before:
            untimed.append(subject.name)
    print(f"{cliffs} cliffs in {compared} comparisons" + (f"; none for {', '.join(untimed)}" if untimed else ""))


if __name__ == "__main__":
    main()
