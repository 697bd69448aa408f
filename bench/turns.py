"""Keeps each peer's pytest-benchmark session open in a process of its own, so that peers can take short turns."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import pytest

_SETTLE_SECONDS = 0.12  # until the last peer's threads have stopped spinning; OpenBLAS's take the longest


class _OnRequest:
    """A pytest plugin that runs a case whenever the pipe names it."""

    def __init__(self, pipe):
        self._pipe, self._answer = pipe, None

    def pytest_runtestloop(self, session):
        items = {item.callspec.id: item for item in session.items}
        while case := self._pipe.recv():
            self._answer = None
            items[case].ihook.pytest_runtest_protocol(item=items[case], nextitem=None)
            self._pipe.send(self._answer)
        return True

    def pytest_runtest_makereport(self, item, call):
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            self._answer = str(call.excinfo.getrepr(style="short"))
        elif call.when == "call" and not call.excinfo:
            benchmark = item.funcargs["benchmark"]
            self._answer = {"seconds": benchmark.stats.stats.median, **benchmark.extra_info}


def _serve(pipe, peer, cases, seconds):
    os.environ.update(BENCH_PEER=peer, BENCH_CASES=" ".join(cases))
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    timing = [f"--benchmark-max-time={seconds}", "--benchmark-min-time=0.0005", "--benchmark-min-rounds=1"]
    pytest.main([str(Path(__file__).with_name("test_speed.py")), "-Wignore", *timing], [_OnRequest(pipe)])


class Peer:
    def __init__(self, name, cases, seconds):
        context = multiprocessing.get_context("spawn")
        self.name, (self._pipe, other_end) = name, context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, name, cases, seconds))
        self._process.start()
        other_end.close()

    def turn(self, case):
        """The median `seconds`, sampled `values` and least `bytes` of a case, or None if the peer sits it out."""
        self._pipe.send(case)
        answer = self._pipe.recv()
        if isinstance(answer, str):
            sys.exit(f"{self.name} failed on {case}:\n{answer}")
        time.sleep(_SETTLE_SECONDS if answer else 0)
        return answer

    def close(self):
        if self._process.is_alive():
            self._pipe.send(None)
        self._process.join()
