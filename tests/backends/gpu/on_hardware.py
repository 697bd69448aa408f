"""The GPU's tests and benchmark, within a time limit. It uses what is installed, and needs no network.

The tests run side by side, the most telling first, and in many processes, since a faulty kernel ruins its own. The
benchmark then has the GPU to itself, and tests that were cut short get what time is left. With NUMBA_ENABLE_CUDASIM=1
this is a rehearsal in the simulator. The exit status is 1 if something failed, and 2 if something was not reached.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from itertools import count, groupby
from pathlib import Path

ROOT = Path(__file__).parents[3]
TESTS = ["tests/backends/gpu", "tests/kernels/test_builder.py"]
PYTEST = ["-m", "pytest", "-p", "no:cacheprovider", "--color=no"]
# Parts of the tests' names: whole training steps, the driver, each form of kernel, and at the end the thousands of ops.
ORDER = ["training", "_driver", "_programs", "_kernels", "_in_place", "_exchange", "_sorting"]
LAST = "op_table"
BATCH = 4  # tests for a process; the first and the last are slow, and get one each
TESTS_SHARE = 0.55  # of the time, before the benchmark
FIRST_KERNEL = """
import nuvec as nv
try:
    assert nv.compile(lambda x: x * x + 1)(nv.arange(3, device=nv.gpu(0))).tolist() == [1, 2, 5]
except nv.DeviceError as error:
    raise SystemExit(error)
"""


class Runner:
    """Runs Python commands, each with a log of its own."""

    def __init__(self, folder):
        self._folder, self._numbers = folder, count(1)
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        settings = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        self._environment = os.environ | settings

    def run(self, commands, deadline, width=1):
        """For each command, its status and its output. The status is None unless it ended by the deadline."""
        waiting, started = list(commands), []
        try:
            while time.monotonic() < deadline:
                running = sum(process.poll() is None for process, _ in started)
                if waiting and running < width:
                    started.append(self._start(waiting.pop(0)))
                elif running:
                    time.sleep(0.02)
                else:
                    break
            statuses = [process.poll() for process, _ in started]
        finally:
            for process, _ in started:
                process.kill()  # with no wait, since a process can be stuck in the driver
        texts = [log.read_text(encoding="utf-8", errors="replace") for _, log in started]
        return [*zip(statuses, texts, strict=True), *[(None, "")] * len(waiting)]

    def _start(self, command):
        log = self._folder / f"{next(self._numbers):03}.log"
        with log.open("wb") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
            return subprocess.Popen([sys.executable, *command], cwd=ROOT, env=self._environment, **streams), log


def batches(tests):
    def rank(test):
        return LAST in test, next((place for place, part in enumerate(ORDER) if part in test), len(ORDER))

    for (is_last, place), group in groupby(sorted(tests, key=rank), rank):
        alike, size = list(group), 1 if is_last or not place else BATCH
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def run_tests(runner, tests, deadline, width):
    """The outcomes of the tests that ended, and the error of each that failed."""
    outcomes, errors, groups = {}, {}, list(batches(tests))
    commands = [[*PYTEST, "-vv", "--tb=short", *group] for group in groups]
    for group, (status, output) in zip(groups, runner.run(commands, deadline, width), strict=True):
        for test in group:
            if found := re.search(rf"{re.escape(test)}(?: <- \S+)? (PASSED|SKIPPED|FAILED|ERROR)", output):
                outcomes[test] = "failed" if found[1] == "ERROR" else found[1].lower()
                summary = re.search(rf"^{found[1]} {re.escape(test)} - (.*)", output, re.MULTILINE)
                errors[test] = summary[1] if summary else ""
            elif status is not None:  # those after it get another process
                outcomes[test], errors[test] = "failed", f"its process ended with status {status}"
                break
    return outcomes, errors


def word_for(status):
    return "not reached" if status is None else "failed" if status else "passed"


def check(runner, options, end):
    """The outcome of each test and step, and the errors."""
    is_simulated = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")
    chosen = ["-k", f"simulator and ({options.k})"] if is_simulated else ["-m", "gpu", "-k", options.k]
    collect = [*PYTEST, "-q", "--collect-only", *chosen, *TESTS]
    (_, machine), first, collected = runner.run([["-m", "nuvec"], ["-c", FIRST_KERNEL], collect], end, 3)
    print(machine, flush=True)
    if first[0] != 0:
        sys.exit(f"{first[1][-2000:]}\nThe first kernel: {word_for(first[0])}. Nothing else was tried.")
    if collected[0] != 0:
        print(collected[1].partition("\n\n")[2][-3000:] or collected[1][-3000:])
    tests = re.findall(r"^tests/\S+::.*", collected[1], re.MULTILINE)
    outcomes, errors = {"collecting the tests": word_for(collected[0])} | dict.fromkeys(tests, "not reached"), {}

    def test_until(deadline):
        while (left := [test for test in tests if outcomes[test] == "not reached"]) and time.monotonic() < deadline:
            print(f"Running {len(left)} tests, for at most {deadline - time.monotonic():.0f} s", flush=True)
            ended, messages = run_tests(runner, left, deadline, options.workers)
            outcomes.update(ended)
            errors.update(messages)

    test_until(time.monotonic() + TESTS_SHARE * (end - time.monotonic()))
    limit = max(0, 0.9 * (end - time.monotonic()))
    print(f"\nRunning the benchmark, for at most {limit:.0f} s", flush=True)
    rehearsal = ["--dry-run", "--seconds", "0"] if is_simulated else []
    ((status, output),) = runner.run([["-m", "bench.gpu", "--limit", f"{limit:.1f}", *rehearsal]], end)
    outcomes["the benchmark"] = "cut short" if status == 2 else word_for(status)
    print(output[-4000:], flush=True)
    test_until(end)
    return outcomes, errors


def main():
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python run.py gpu", description=__doc__, formatter_class=layout)
    parser.add_argument("--seconds", type=float, default=460, help="the time limit (default: 460)")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 16), help="processes for the tests")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "gpu", help="a folder (default: build/gpu)")
    parser.add_argument("-k", default="test", help="only the tests that match, as in pytest")
    options, start = parser.parse_args(), time.monotonic()
    if not (options.seconds > 0 and options.workers > 0):
        parser.error("--seconds and --workers must be above 0")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no child is left on the GPU
    folder = options.logs / time.strftime("%Y%m%d-%H%M%S")
    folder.mkdir(parents=True, exist_ok=True)
    outcomes, errors = check(Runner(folder), options, start + options.seconds)

    for kind in ("skipped", "cut short", "not reached", "failed"):
        names = [name for name, outcome in outcomes.items() if outcome == kind]
        for function, group in groupby(names, lambda name: name.partition("[")[0]):
            first, *others = group
            more = f" ({1 + len(others)} cases)" if others else ""
            print(f"{kind}: {function.rpartition('/')[2]}{more} {errors.get(first, '')[:200]}".rstrip())
    counts = Counter(outcomes.values())
    totals = ", ".join(f"{number} {kind}" for kind, number in counts.most_common())
    print(f"{totals}, in {time.monotonic() - start:.0f} s. The logs are in {folder}.")
    return 1 if counts["failed"] else 2 if counts["not reached"] + counts["cut short"] else 0


if __name__ == "__main__":
    sys.exit(main())
