"""As many busy processes as cores, each with all its threads, beside one process with one thread."""

import multiprocessing
import statistics
import time

import nuvec as nv
from bench import cases
from bench.peers import with_nuvec

CASES = ("small_mlp", "large_mlp", "softmax", "rnn", "transformer")
_SECONDS, _ROUNDS = 0.4, 3


def _serve(pipe):
    """Answers a case and a number of threads with the mean seconds of a call."""
    built = {}
    while request := pipe.recv():
        name, threads, seconds = request
        if name not in built:
            weights, (inputs,) = cases.make_data(name, 1)
            built[name] = with_nuvec.build(name, list(map(nv.array, weights))), list(map(with_nuvec.convert, inputs))
        (function, inputs), calls, start = built[name], 0, time.perf_counter()
        nv.set_num_threads(threads)
        while not calls or time.perf_counter() < start + seconds:
            function(*inputs)
            calls += 1
        pipe.send((time.perf_counter() - start) / calls)


def _slowest(pipes, name, threads, seconds=_SECONDS):
    for pipe in pipes:
        pipe.send((name, threads, seconds))
    return max(pipe.recv() for pipe in pipes)


def table(names=CASES):
    cores, context = nv.get_num_threads(), multiprocessing.get_context("spawn")
    pipes, other_ends = zip(*(context.Pipe() for _ in range(cores)), strict=True)
    for end in other_ends:
        context.Process(target=_serve, args=(end,), daemon=True).start()
    ways = {
        f"1 process, {cores} threads": (pipes[:1], cores),
        f"{cores} processes, 1 thread each": (pipes, 1),
        f"{cores} processes, {cores} threads each": (pipes, cores),
    }
    yield f"| Slowest process's time / one-thread time | {' | '.join(ways)} |\n|---|---:|---:|---:|"
    for name in names:
        for _ in range(2):  # the first call traces, and the second makes the fast path
            _slowest(pipes, name, cores, 0)
        rounds = []
        for _ in range(_ROUNDS):
            alone = _slowest(pipes[:1], name, 1)
            rounds.append([_slowest(some, name, threads) / alone for some, threads in ways.values()])
        ratios = (f"{statistics.median(column):.2f}" for column in zip(*rounds, strict=True))
        yield f"| {cases.CASES[name].title} | {' | '.join(ratios)} |"
    for pipe in pipes:
        pipe.send(None)
