"""Times one peer, named by BENCH_PEER, on BENCH_CASES, so that no other library's threads are in the process."""

import os
from functools import lru_cache
from itertools import cycle

import numpy as np
import pytest

from bench import peers
from bench.cases import CASES, find, make_data

_SAMPLES = 1024


def _flat(result):
    arrays = result if isinstance(result, list | tuple) else [result]
    return np.concatenate([np.asarray(array).ravel() for array in arrays])


@lru_cache(1)
def _prepared(peer, name):
    """The call to time, values from all over its first results, and the least bytes that it must move."""
    convert, build = peers.load(peer)
    weights, batches = make_data(name)
    run = build(name, [convert(array) for array in weights]) if peer in (find(name).peers or [peer]) else None
    if run is None:
        pytest.skip("not compared with this peer")
    inputs, values = [[convert(array) for array in batch] for batch in batches], []
    for batch in inputs:  # a step's later losses depend on its updates, so comparing them checks those too
        result = _flat(run(*batch))
        values += result[np.linspace(0, len(result) - 1, min(_SAMPLES, len(result))).astype(int)].tolist()
    assert np.isfinite(values).all()
    passes = 4 if find(name).kind == "step" else 1  # weights and velocities are read and written
    moved = sum(array.nbytes for array in (result, *batches[0], *weights * passes))
    upcoming = cycle(inputs).__next__
    return lambda: run(*upcoming()), values, moved


@pytest.mark.parametrize("case", os.environ.get("BENCH_CASES", "").split() or CASES)
def test_speed(benchmark, case):
    call, values, moved = _prepared(os.environ.get("BENCH_PEER", "nuvec"), case)
    benchmark(call)
    benchmark.extra_info.update(values=values, bytes=moved)
