"""Checks random programs, and prints each fault, shrunk, and then what was tried. Ctrl-C ends it early."""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from itertools import takewhile

import hypothesis
from hypothesis.stateful import run_state_machine_as_test
from op_table import ROWS

from fuzz.checks import check, shrunk
from fuzz.histories import Histories
from fuzz.recipes import RECIPES, SETTINGS, drawn_recipes, without_source_constants
from nuvec._backends.cpu.checked import CHECKED


def run_programs(count, seed, size, seconds, **ways):
    counts = Counter()
    with suppress(KeyboardInterrupt):
        for recipe in takewhile(lambda _: time.process_time() < seconds, drawn_recipes(count, seed, size)):
            recipe = recipe._replace(**ways)
            try:
                counts += check(recipe).counts
            except Exception as error:
                counts["faults"] += 1
                print("=" * 80)
                traceback.print_exception(shrunk(recipe, error), limit=-4, file=sys.stdout, chain=False)
                sys.stdout.flush()
            counts["programs"] += 1
    counts["programs in the checked mode"] = counts["programs"] * CHECKED
    counts[f"of the op table's {len(ROWS)} rows"] = sum(name.startswith("row ") for name in counts)
    return counts


def run_histories(count, seed):
    settings = hypothesis.settings(SETTINGS, max_examples=count, stateful_step_count=20)
    with suppress(KeyboardInterrupt), without_source_constants():
        run_state_machine_as_test(hypothesis.seed(seed)(Histories), settings=settings)
    return Histories.counts


def main():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("count", type=int, help="how many to run")
    parser.add_argument("--histories", action="store_true", help="of a compiled step, in place of programs")
    parser.add_argument("--shapeless", action="store_true", help="run each program at other sizes, with one trace")
    parser.add_argument("--onnx", action="store_true", help="export each program, and run it in ONNX Runtime")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", choices=RECIPES, default="full", help="short programs have fewer steps")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this much CPU time")
    parser.add_argument("--details", action="store_true", help="count each row, kind of step and refusal too")
    options = parser.parse_args()
    gc.freeze()  # walking all that is imported, again and again, would take a twentieth of the time
    if options.histories:
        counts = run_histories(options.count, options.seed)
    else:
        ways = {"shapeless": options.shapeless, "exported": options.onnx}
        counts = run_programs(options.count, options.seed, options.size, options.seconds, **ways)
    for name, count in sorted(counts.items()):
        if options.details or name.split()[0] not in ("row", "step", "refused"):
            print(f"{count:8} {name}")
    print(f"{time.process_time():8.0f} seconds of processor time, {counts['faults']} faults")
    return bool(counts["faults"])


if __name__ == "__main__":
    sys.exit(main())
